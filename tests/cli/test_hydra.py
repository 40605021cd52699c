"""Hydra as its users know it: the whole config, its flags, references, `_target_` and sweeps."""

import json
import re
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from hydra import compose, initialize_config_module

import hybridsde as hs
from hybridsde.api.option_checks import NOISES
from hybridsde.api.options import Options
from hybridsde.api.resolution import resolve_options
from hybridsde.config import all_defaults
from tests.cases import exact_ou

OU = "data=ornstein_uhlenbeck data.n=900 data.dt=0.1"
MINE = """
import pytorch_lightning as pl

class Counter(pl.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_end(self, trainer, module):
        optimizer = trainer.optimizers[0]
        with open(self.path, "w") as file:
            print(trainer.global_step, type(optimizer).__name__, optimizer.defaults["momentum"], file=file)
"""


@pytest.fixture
def config(command):
    return lambda line: yaml.safe_load(command(f"fit {line} --cfg job"))


@pytest.fixture
def own_files(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


def test_each_option_has_one_default():
    assert sorted(all_defaults()) == sorted(Options.names())


def test_each_option_is_in_the_docstring_of_fit():
    described = re.findall(r"^ *([\w, ]+):", hs.fit.__doc__, re.MULTILINE)
    assert set(Options.names()) <= set(", ".join(described).split(", "))


@pytest.mark.parametrize("model", ["sparse", "neural", "hybrid", "latent"])
def test_the_composed_config_is_whole_and_makes_pythons_defaults(model):
    with initialize_config_module("hybridsde.conf", version_base="1.3"):
        composed = compose("fit", [f"model={model}"])
    settings = Options(model=model).settings()
    assert set(settings) == set(composed) - {"out", "overwrite"}
    assert Options.of(composed).settings() == settings
    assert resolve_options(composed).settings().keys() == settings.keys()


def test_cfg_job_prints_defaults_and_overrides_and_fits_nothing(config):
    found = config("absent.csv model=hybrid network.depth=2 'keep.θ (°)=[1]'")
    assert found["network"] == all_defaults()["network"] | {"depth": 2}
    assert (found["keep"], found["degree"], found["data"]) == ({"θ (°)": [1]}, 3, {"path": "absent.csv"})
    assert "network" not in config("model=sparse")
    assert (config("")["library"], config("degree=3")["library"]) == ("auto", "polynomial")
    assert config("model=neural network._target_=a.B")["network"] == {"_target_": "a.B"}
    assert not list(Path().iterdir())


def test_info_and_hydras_own_config(command):
    assert "options/training" in command("fit model=neural --info defaults")
    assert "pkg://hybridsde.conf" in command("fit --info model=neural")
    assert "JoblibLauncher" in command("fit hydra/launcher=joblib --cfg hydra")


def test_a_config_dir_adds_members_and_groups(config, command):
    files = {
        "experiment/mine": "# @package _global_\ndefaults: [override /model: neural]\nout: runs/w${network.width}",
        "network/tiny": "width: 3",
        "trainer/callbacks/stop": "stop: {_target_: a.B}",
        "site/big": "# @package trainer\ndevices: 4",
    }
    for name, text in files.items():
        (path := Path("it's mine", f"{name}.yaml")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    found = config('--config-dir "it\'s mine" experiment=mine network=tiny +trainer/callbacks=stop +site=big')
    assert (found["model"], found["out"]) == ("neural", "runs/w3")
    assert (found["trainer"]["devices"], found["trainer"]["callbacks"]) == (4, {"stop": {"_target_": "a.B"}})
    assert "Did you mean 'tiny'" in command('fit "--config-dir=it\'s mine" network=tini', 2)


def test_a_group_in_the_command_beats_a_runs_config(config):
    Path("old.yaml").write_text("model: sparse\nphysics: null\nnoise: diagonal\ndata: {n: 77}")
    found = config("experiment=old.yaml model=physics physics=lorenz noise=full data=lorenz")
    assert (found["model"], found["noise"], found["data"]["n"]) == ("physics", "full", 77)
    assert found["physics"]["equations"]["x"] == "sigma*(y - x)"


def test_every_form_of_noise_is_a_member_of_its_group(command):
    printed = command(f"fit noise={','.join(NOISES)} --multirun --cfg job")
    assert tuple(job["noise"] for job in yaml.safe_load_all(printed)) == NOISES


def test_null_chooses_no_member_of_a_group(config):
    found = config("model=hybrid physics=null network=null trainer=null experiment=null")
    assert found == config("model=hybrid")


def test_references_are_resolved_and_names_stay_text(config):
    found = config(
        "'${seed}.csv' seed=4 model=neural 'out=a/${model}-${seed}-${degree}' 'training.window=${seed}' "
        "'trainer.default_root_dir=${out}/x' 'terms=[${seed}]' 'data.states=[${seed}]'"
    )
    assert (found["out"], found["training"]["window"]) == ("a/neural-4-3", 4)
    assert found["trainer"]["default_root_dir"] == "a/neural-4-3/x"
    assert (found["terms"], found["data"]) == (["${seed}"], {"states": ["${seed}"], "path": "${seed}.csv"})


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("fit 'out=a${sed}' --cfg job", 0, "${sed} is not a key"),
        ("fit 'out=a${seed}' 'seed=${out}'", 2, "refers to itself"),
        ("fit --cfg", 2, "needs a value"),
        ("fit --cfg jbo", 2, "Did you mean 'job'"),
        ("fit --config-dir absent", 2, "not a folder"),
        ("fit 'seed=range(0)' -m", 2, "no jobs"),
        ("fit 'threshold=interval(0,1)' -m", 2, "only hybridsde tune"),
        (f"fit {OU} seed=0,1 trainer.max_steps=5 -m", 2, "no effect on model=sparse"),
        (f"fit {OU} model=neural network._target_=absent.Net", 2, "Cannot build network"),
        (f"fit {OU} model=neural trainer.logger._target_=torch.nn.Linear", 2, "Cannot build trainer.logger"),
    ],
)
def test_mistakes(command, line, code, message):
    assert message in command(line, code)


def test_targets_are_built_and_repeated_but_never_from_a_saved_run(command, own_files):
    Path("mine.py").write_text(MINE)
    command(
        f"fit {OU} model=neural network.width=4 out=a trainer.max_steps=3 "
        "trainer.callbacks.count._target_=mine.Counter 'trainer.callbacks.count.path=${out}.txt' "
        "trainer.logger._target_=pytorch_lightning.loggers.CSVLogger trainer.logger.save_dir=logs "
        "training.optimizer._target_=torch.optim.SGD training.optimizer.momentum=0.5 "
        "'training.scheduler={_target_:torch.optim.lr_scheduler.StepLR,step_size:2}'"
    )
    assert Path("a.txt").read_text() == "3 SGD 0.5\n"
    assert list(Path("logs").rglob("metrics.csv"))
    assert "_target_" not in Path("a/model.json").read_text()
    assert "other data or options" in command("fit experiment=a/config.yaml training.optimizer.momentum=0 out=a", 2)
    command("fit experiment=a/config.yaml out=b")
    assert Path("a/fingerprint").read_text() == Path("b/fingerprint").read_text()
    del sys.modules["mine"]
    command("simulate a horizon=3")
    assert hs.load("a").result.options.training.optimizer == "adam"
    assert "mine" not in sys.modules


def test_a_sweep_over_modes_ends_with_one_table(command):
    printed = command(f"fit {OU} model=sparse,hybrid trainer.max_steps=2,3 out=a --multirun")
    table = pd.read_csv("a/sweep.csv")
    assert table[["job", "model"]].to_numpy().tolist() == [[0, "sparse"], [2, "hybrid"], [3, "hybrid"]]
    assert table["trainer.max_steps"].fillna(0).tolist() == [0, 2, 3]
    assert table.scored_rows.nunique() == 1
    for row in table.itertuples():
        assert row.nll == pytest.approx(json.loads(Path(row.folder, "metrics.json").read_text())["nll"])
    assert f"{table.nll[2]:.6g}" in printed.split("3 of 3 jobs succeeded")[1]


def test_a_sweep_takes_its_folders_from_references_and_survives_a_failure(command):
    printed = command("fit data=ornstein_uhlenbeck data.n=5,900 'out=runs/n${data.n}' --multirun", 2)
    assert Path("runs/n900/model.json").exists()
    assert "failed" in printed.split("1 of 2 jobs succeeded")[1]


def test_python_takes_a_target_too_and_seeds_it():
    physics = {"_target_": "torch.nn.Linear", "in_features": 1, "out_features": 1, "gamma": [0.5]}
    first, again, other = (resolve_options({"physics": physics, "seed": seed}) for seed in (1, 1, 2))
    assert first.settings()["physics"] == again.settings()["physics"] != other.settings()["physics"]
    assert (first.physics.gamma, first.config()["physics"]) == ([0.5], physics)
    with pytest.raises(hs.ConfigError, match="Cannot build physics"):
        hs.fit(exact_ou(n=100), physics={"_target_": "torch.nn.Linear"})
