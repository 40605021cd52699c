"""The manual's code runs as pasted, and its worked examples agree with the published values."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import hybridsde as hs
from hybridsde.cli.main import main
from tests.cases import FINDINGS, assert_parameters, coefficients

ROOT = Path(__file__).parents[1]
GALLERY = ROOT / "docs" / "gallery.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, kind):
    return re.findall(f"```{kind}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def programs(page):
    """Each block stands alone, except in the tutorial, whose blocks build on each other."""
    return ["\n".join(blocks(page, "python"))] if page.name == "tutorial.md" else blocks(page, "python")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


BLOCKS = [pytest.param(code, id=page.name) for page in PAGES if page != GALLERY for code in programs(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


@pytest.mark.parametrize("code", BLOCKS)
def test_a_code_block_runs_in_an_empty_folder_without_a_warning(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})


@pytest.mark.parametrize("name", ["command-line.md", "scale.md"])
def test_the_commands_run_in_an_empty_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in "".join(blocks(ROOT / "docs" / name, "sh")).splitlines():
        assert main(shlex.split(line, comments=True)[1:]) == 0, line


def test_the_gallery_quotes_its_scripts():
    """Its data is not in the checkout, so the scripts are run in place of the blocks."""
    studies = re.findall(r"```python\n(.*?)```.*?\]\((examples/\w+\.py)\)", GALLERY.read_text("utf-8"), re.DOTALL)
    assert len(studies) == len(blocks(GALLERY, "python"))
    for code, script in studies:
        lines = [line.strip() for line in (GALLERY.parent / script).read_text("utf-8").splitlines()]
        assert [line for line in code.splitlines() if line.strip() not in lines] == [], script


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"^::: hybridsde\.(\w+)$", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE)
    assert {*listed, "__version__"} == set(hs.__all__)


def test_the_citation_has_the_version():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text("utf-8"))["version"] == hs.__version__


def test_the_hydra_example_runs_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (config,), (commands,) = (blocks(ROOT / "docs" / "lightning.md", kind) for kind in ("yaml", "sh"))
    Path("ude.yaml").write_text(config)
    fitting, simulating = (line.split()[1:] for line in commands.splitlines())
    assert main([*fitting, "trainer.max_steps=5"]) == main(simulating) == 0
    assert len(pd.read_csv("runs/ude/simulation.csv")) == 51


@pytest.fixture
def example(real_data, monkeypatch):
    def run(name, data):
        monkeypatch.setattr(sys, "argv", [name, str(real_data / data)])
        return runpy.run_path(str(ROOT / "docs" / "examples" / name))

    return run


@pytest.mark.filterwarnings("ignore:.*correlated_residuals")  # slightly, as real data do
def test_the_pendulum(example):
    fit = example("pendulum.py", "pendulum.mat")["fit"]
    assert coefficients(fit)["theta_dot", "sin(theta)"] == pytest.approx(64.22, rel=0.01)


def test_the_lynx_and_hare(example):
    fit = example("lynx_hare.py", "lynx_hare.csv")["fit"]
    assert_parameters(fit, {"alpha": 0.55, "beta": 0.028, "gamma": 0.80, "delta": 0.024}, errors=2)


@pytest.mark.filterwarnings(FINDINGS)
def test_the_cascaded_tanks(example):
    assert example("cascaded_tanks.py", "cascaded_tanks.csv")["rmse"] < 0.3  # the best published baseline has 0.396


@pytest.mark.filterwarnings(FINDINGS)
def test_theophylline(example):
    values = example("theophylline.py", "theophylline.csv")["fit"].parameters.value
    assert list(np.log(values[["ke", "ka", "Cl"]])) == pytest.approx([-2.455, 0.466, -3.227], abs=0.05)
    assert list(values[["sd[ka]", "sd[Cl]"]]) == pytest.approx([0.644, 0.167], abs=0.05)


def test_the_dose_study(example):
    fit = example("dose_study.py", "phenobarbital.dta")["fit"]
    values = fit.parameters.value
    assert np.all(
        np.abs(values[["CL", "V", "theta"]] - [0.004696, 0.9843, 0.159]) < np.array([0.00021, 0.027, 0.084]) / 4
    )
    variances = values[["sd[CL]", "sd[V]", "measurement_sd[DV]"]] ** 2
    assert list(variances) == pytest.approx([0.02935, 0.02791, 0.01324], rel=0.05)
    assert not fit.diagnose()


def test_the_epidemic(example):
    values = example("epidemic.py", "boarding_school_flu.csv")["fit"].parameters.value
    assert list(values[["beta", "gamma"]]) == pytest.approx([1.735, 0.542], abs=0.022)


@pytest.mark.filterwarnings(FINDINGS)
def test_the_filmed_bead(example):
    fit = example("filmed_bead.py", "trapped_bead.txt")["fit"]
    assert coefficients(fit)["x", "x"] == pytest.approx(-55, abs=3)
