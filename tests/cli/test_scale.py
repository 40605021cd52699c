import os
import subprocess
import sys
import zipfile
from contextlib import redirect_stdout
from pathlib import Path

import optuna
import pandas as pd
import pytest
import yaml
from joblib.externals.loky import get_reusable_executor
from sqlalchemy.exc import OperationalError

import hybridsde as hs
from hybridsde.api.options import Options
from hybridsde.api.study import held_out_score, open_study
from hybridsde.cli.main import main
from hybridsde.cli.yaml_file import read_yaml
from tests.cases import exact_ou
from tests.processes import forked

WELL = ["data=double_well", "data.n=3000", "data.dt=0.1", "data.substeps=4"]


def test_workers_share_a_study_which_then_resumes(tmp_path, capsys):
    arguments = ["tune", *WELL, "degree=range(0,4)", "likelihood=trapezoid,euler", f"out={tmp_path / 'a b?'}"]
    reading, writing = os.pipe()

    def worker():
        with os.fdopen(writing, "w") as pipe, redirect_stdout(pipe):
            sys.exit(main([*arguments, "tune.trials=6"]))

    other = forked(worker)
    os.close(writing)
    with os.fdopen(reading) as printed:
        assert "Trial" in printed.readline() + printed.readline()  # so that both are at work at once
        assert main([*arguments, "tune.trials=6"]) == 0
        done = 1 + printed.read().count("Trial") + capsys.readouterr().out.count("Trial")
    other.join()
    assert other.exitcode == 0
    assert done in (6, 7)  # both may begin the last one
    assert main(arguments) == 0
    assert capsys.readouterr().out.count("Trial") == 8 - done
    assert len(pd.read_csv(tmp_path / "a b?" / "trials.csv").drop_duplicates(["degree", "likelihood"])) == 8
    assert yaml.safe_load((tmp_path / "a b?" / "best.yaml").read_text())["degree"] == 3


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_worker_that_loses_the_race_to_make_the_tables_tries_again(tmp_path, monkeypatch):
    def losing_once(*arguments, **keys):
        monkeypatch.undo()
        raise OperationalError("CREATE TABLE studies", None, Exception("table studies already exists"))

    monkeypatch.setattr(optuna.storages, "RDBStorage", losing_once)
    assert open_study(f"sqlite:///{tmp_path / 'study.db'}", "shared").study_name == "shared"


def test_a_lagging_training_is_pruned():
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=-1e9))
    study.optimize(lambda trial: held_out_score(exact_ou(n=800), Options(model="neural"), 5, trial), n_trials=1)
    assert study.trials[0].state.name == "PRUNED"
    assert list(study.trials[0].intermediate_values) == [1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", *WELL, "data.noise=1,2"], "cannot be tuned"),
        (["tune", *WELL, "degree=1,-1"], "at least 0"),
        (["tune", *WELL, "tune.storage=nonsense"], "Check tune.storage"),
        (["fit", *WELL, "hydra/launcher=joblib"], "Add --multirun"),
        (["fit", *WELL, "hydra/launcher=nowhere", "--multirun"], "The launchers are"),
    ],
)
def test_what_is_refused(arguments, message, tmp_path, capsys):
    assert main([*arguments, f"out={tmp_path}"]) == 2
    assert message in capsys.readouterr().err


def test_joblib_runs_every_job_though_one_fails(tmp_path, capfd):
    sweep = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "data.n=5,3000", "--multirun"]
    assert main(["fit", "data=ornstein_uhlenbeck", *sweep, f"out={tmp_path / 'θ, (1)'}"]) == 2
    get_reusable_executor().shutdown()  # joblib keeps its workers for later
    printed = capfd.readouterr().out
    assert "Too few rows" in printed
    assert "1 of 2 jobs succeeded" in printed
    assert list(hs.load(tmp_path / "θ, (1)" / "1").terms.term) == ["x"]


def test_the_slurm_config_composes():
    pytest.importorskip("submitit")
    from hydra import compose, initialize_config_module

    with initialize_config_module("hybridsde.conf", version_base="1.3"):
        launcher = compose("launch", ["hydra/launcher=slurm"], return_hydra_config=True).hydra.launcher
    assert launcher._target_.endswith("SlurmLauncher")
    assert launcher.cpus_per_task == 2


def test_with_two_devices_every_process_trains_the_same_trial(tmp_path, monkeypatch):
    (tmp_path / "witness.py").write_text(
        "import pytorch_lightning as pl\n"
        "class Witness(pl.Callback):\n"
        "    def on_train_start(self, trainer, module):\n"
        "        with open(f'rank{trainer.global_rank}.txt', 'a') as file:\n"
        "            print(trainer.world_size, [p.numel() for p in module.parameters()], "
        "trainer.optimizers[0].defaults['lr'], file=file)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    search = ["training.lr=tag(log,interval(1e-3,0.1))", "network.width=range(2,20)", "tune.trials=1"]
    trainer = ["trainer.devices=2", "trainer.max_steps=2", "trainer.callbacks._target_=witness.Witness"]
    assert main(["tune", "data=ornstein_uhlenbeck", "data.n=900", "model=neural", *search, *trainer, "out=a"]) == 0
    assert (tmp_path / "rank0.txt").read_text() == (tmp_path / "rank1.txt").read_text()
    (trial,) = pd.read_csv("a/trials.csv").to_dict("records")
    assert yaml.safe_load((tmp_path / "a/best.yaml").read_text())["training"]["lr"] == pytest.approx(
        trial["training.lr"]
    )


def test_under_a_launcher_a_job_on_two_devices_is_a_command_of_its_own(tmp_path, monkeypatch):
    def run(command, **_):
        job = read_yaml(Path(command[-1].removeprefix("experiment=")))
        started.append((job["data"]["n"], job["seed"], job["trainer"]["devices"], Path(job["out"])))
        return subprocess.CompletedProcess(command, job["seed"], b"")

    started = []
    monkeypatch.setattr(subprocess, "run", run)
    sweep = ["model=neural", "trainer.devices=2", "seed=0,1", "hydra/launcher=basic", "--multirun"]
    assert main(["fit", *WELL, *sweep, f"out={tmp_path / 'θ'}"]) == 1
    assert started == [(3000, seed, 2, tmp_path / "θ" / str(seed)) for seed in (0, 1)]


def test_lightning_can_repeat_a_program_that_is_a_zip_archive_as_on_windows(tmp_path):
    with zipfile.ZipFile(tmp_path / "hybridsde.exe", "w") as archive:
        archive.writestr("__main__.py", "from hybridsde.cli.main import main\nmain()\nprint(__spec__.name)")
    first = subprocess.check_output([sys.executable, tmp_path / "hybridsde.exe", "--version"], text=True).splitlines()
    again = subprocess.check_output([sys.executable, "-m", first[1], "--version"], text=True).strip()
    assert first[0] == again == f"hybridsde {hs.__version__}"
