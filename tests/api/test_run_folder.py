"""A run folder never mixes two results."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import hybridsde as hs
from hybridsde.api import pipeline
from hybridsde.api.options import Options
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


def test_the_command_of_an_older_version_may_be_repeated_in_its_folder(tmp_path, monkeypatch):
    series, settings = exact_ou(n=600), Options.settings
    with monkeypatch.context() as older:  # which had one option less
        older.setattr(Options, "settings", lambda self: {k: v for k, v in settings(self).items() if k != "noise"})
        hs.fit(series, out=tmp_path)
    for other, options in [(series, {"noise": "state"}), (series, {"seed": 1}), (exact_ou(n=601), {})]:
        with pytest.raises(hs.ConfigError, match="other data or options"):
            hs.fit(other, out=tmp_path, **options)
    hs.fit(series, out=tmp_path)
    assert hs.load(tmp_path).result.info.settings["noise"] == "diagonal"
