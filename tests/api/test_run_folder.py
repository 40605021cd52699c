"""A run folder never mixes two results."""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

import hybridsde as hs
from hybridsde.api import folder_guard, pipeline
from hybridsde.cli.main import main
from hybridsde.cli.saved_run import SavedRun
from tests.cases import exact_ou

DATA = ["data=ornstein_uhlenbeck", "data.n=500"]
HOLDER = """
import pathlib, sys
from hybridsde.api.folder_guard import locked
with locked(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


@pytest.fixture(scope="module")
def series():
    return exact_ou(n=500)


def write_data(path, seed):
    """In kelvin, so that two such files have nearly the same sums."""
    series = exact_ou(n=300, noise=0.01, seed=seed)
    pd.DataFrame({"t": series.t[0], "x": 300 + series.values[0][:, 0]}).to_csv(path, index=False)


@pytest.fixture(scope="module")
def fitted_project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for seed, name in enumerate(["run.csv", "new.csv"]):
            write_data(name, seed)
        assert main(["fit", "run.csv", "degree=1", "out=run"]) == 0
    return folder


@pytest.fixture
def project(fitted_project, tmp_path, monkeypatch):
    """The working folder, with two files and the run folder of the first."""
    shutil.copytree(fitted_project, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def names(folder):
    return {path.name for path in folder.iterdir() if not path.name.startswith((".", "events"))}


def test_a_second_fit_is_refused_while_the_first_runs(series, tmp_path, monkeypatch):
    started, refused, finish = threading.Event(), threading.Event(), pipeline.finish
    monkeypatch.setattr(pipeline, "finish", lambda *given: [started.set(), refused.wait(60), finish(*given)][-1])
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(hs.fit, series, out=tmp_path)
        started.wait(60)
        with pytest.raises(hs.ConfigError, match="Another run is writing"):
            hs.fit(series, select="none", out=tmp_path, overwrite=True)
        refused.set()
    assert str(hs.load(tmp_path)) == str(first.result())


def test_a_kill_releases_the_lock(tmp_path, capsys):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as holder:
        holder.stdout.readline()
        assert main(["fit", *DATA, f"out={tmp_path}"]) == 2
        holder.kill()
    assert "Another run is writing" in capsys.readouterr().err
    assert main(["fit", *DATA, f"out={tmp_path}"]) == 0


def test_a_failed_fit_leaves_no_folder(series, tmp_path):
    with pytest.raises(hs.ConfigError):
        hs.fit(series, terms=["nonsense"], out=tmp_path / "a" / "b")
    assert not os.listdir(tmp_path)  # noqa: PTH208


def test_a_repeat_keeps_what_was_added_and_another_model_removes_only_that(tmp_path, monkeypatch):
    reported = []
    monkeypatch.setattr("hybridsde.api.report._without_data", lambda result: reported.append(result.draws) or [])
    monkeypatch.setattr("hybridsde.cli.posterior.as_png", lambda figure: b"picture")
    folder, fit = tmp_path / "run", ["fit", *DATA, f"out={tmp_path / 'run'}"]
    (tmp_path / "new.csv").write_text("t,x\n" + "".join(f"{k / 100},{k % 7 / 10}\n" for k in range(40)))
    assert main(fit) == 0
    fresh = names(folder)
    assert main(["posterior", str(folder), "draws=10", "chains=1"]) == 0
    assert main(["forecast", str(folder), str(tmp_path / "new.csv"), "horizon=5", "holdout=true"]) == 0
    assert main(["simulate", str(folder), "horizon=5", f"out={folder / 'mine.csv'}"]) == 0
    (folder / "simulation.csv").write_text("the user's own")
    (folder / "forecast.csv").write_text("edited")
    everything = names(folder)

    assert main(fit) == 0
    assert names(folder) == everything
    assert reported[-1] is not None
    assert "holdout" in json.loads((folder / "metrics.json").read_text())

    assert main([*fit, "select=none", "overwrite=true"]) == 0
    assert names(folder) == fresh | {"mine.csv", "simulation.csv", "forecast.csv"}
    assert reported[-1] is None
    assert "holdout" not in json.loads((folder / "metrics.json").read_text())


def test_saving_another_model_over_a_run_removes_the_run(series, tmp_path):
    hs.fit(series, out=tmp_path).save(tmp_path, overwrite=True)
    assert "report.html" in names(tmp_path)
    hs.fit(series, select="none").save(tmp_path, overwrite=True)
    assert names(tmp_path) == {"model.json", "weights.safetensors"}


def test_a_command_does_not_write_beside_a_model_that_replaced_its_own(series, tmp_path):
    hs.fit(series, out=tmp_path)
    saved = SavedRun("simulate", [str(tmp_path)], [], "simulation.csv")
    hs.fit(series, select="none", out=tmp_path, overwrite=True)
    with pytest.raises(hs.ConfigError, match="replaced the model"):
        saved.write(saved.fit.terms, "a table")
    assert "simulation.csv" not in names(tmp_path)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        *((f"fit {' '.join(DATA)} out=project", f"project/{name}") for name in folder_guard.BY_FIT),
        (f"fit {' '.join(DATA)} seed=0,1 --multirun out=project", "project/sweep.csv"),
        (f"tune {' '.join(DATA)} degree=1,2 out=project", "project/best.yaml"),
        ("forecast run new.csv out=figure.csv", "figure.png"),
        ("forecast run new.csv", "run/forecast.png"),
        ("forecast run new.csv horizon=5 holdout=true", "run/metrics.json"),
        ("simulate run", "run/simulation.csv"),
        ("report run", "run/report.html"),
        ("posterior run", "run/trace.png"),
    ],
)
def test_a_users_file_is_not_replaced_unasked(project, capsys, line, name):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("{}")
    before = {path: path.read_bytes() for path in project.rglob("[!.]*") if path.is_file()}
    assert main(line.split()) == 2
    assert str(Path(name)) in capsys.readouterr().err
    assert {path: path.read_bytes() for path in project.rglob("[!.]*") if path.is_file()} == before


def test_our_own_files_are_replaced_and_a_users_on_request(project):
    Path("run/report.html").write_text("mine")
    for line in ("simulate run horizon=3", "simulate run horizon=4", "report run overwrite=true", "report run"):
        assert main(line.split()) == 0
    assert len(Path("run/simulation.csv").read_text().splitlines()) == 6
    assert "<html" in Path("run/report.html").read_text(encoding="utf-8")


def test_a_copy_without_the_hidden_files_is_still_a_run(project):
    Path("run/.written.json").unlink()
    assert main(["fit", "run.csv", "degree=1", "out=run"]) == 0


def test_a_report_finds_the_runs_own_data_from_any_folder(project, monkeypatch, capsys):
    (project / "other").mkdir()
    write_data(project / "other/run.csv", seed=1)
    monkeypatch.chdir(project / "other")
    report = (project / "run/report.html").read_bytes()
    assert main(["report", "../run"]) == 0
    assert (project / "run/report.html").read_bytes() == report
    (project / "run.csv").unlink()
    assert main(["report", "../run"]) == 2
    assert "run.csv does not hold the data" in capsys.readouterr().err


@pytest.mark.parametrize("config", ["data:", "data: run.csv", "data: {path: }", "data: {dt: 1}", "data: [1]"])
def test_a_config_that_names_no_data(project, config):
    Path("run/config.yaml").write_text(config)
    assert main(["report", "run"]) == 2
    assert main(["fit", "experiment=run/config.yaml"]) == 2
    assert main(["simulate", "run", "new.csv"]) in (0, 2)


def test_without_flock_a_leftover_lock_blocks_nothing(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", unsupported)
    (tmp_path / ".lock").touch()
    with pytest.warns(RuntimeWarning, match="Cannot lock"), folder_guard.locked(tmp_path, wait=0):
        pass


def test_another_model_removes_an_old_forecast_though_the_lock_file_is_gone(project, series):
    hs.load("run").save("copy")
    assert main(["simulate", "copy", "horizon=3"]) == 0
    Path("copy/.lock").unlink()
    hs.fit(series, select="none").save("copy", overwrite=True)
    assert names(project / "copy") == {"model.json", "weights.safetensors"}


def test_a_file_that_is_open_elsewhere_is_to_be_closed(project, monkeypatch, capsys):
    def in_use(*_):
        raise PermissionError(errno.EACCES, "Access is denied")

    monkeypatch.setattr(Path, "replace", in_use)
    assert main(["simulate", "run", "horizon=3", "out=paths.csv"]) == 2
    assert "Close it" in capsys.readouterr().err
