from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import hybridsde as hs
from hybridsde.cli.arguments import rewrite
from hybridsde.cli.config import configs
from hybridsde.cli.yaml_file import read_yaml
from hybridsde.files import as_yaml
from tests.cases import exact_ou

PHYSICS = "# µ\nequations:\n  x: -k*x\nparameters:\n  k: [1, 1e-1]\n"
NAMES = [
    "1e3",
    "None",
    "null",
    "no",
    "inf",
    "???",
    "${a",
    "${oc.env:HOME}",
    "a.b",
    "007",
    "1",
    "~",
    "'",
    "a: b",
    "θ #1",
]


def frame(name, rows=slice(None)):
    series = exact_ou()
    return pd.DataFrame({"t": series.t[0], name: series.values[0][:, 0]})[rows]


@pytest.mark.parametrize("name", ["θ (°)", "${v.x"])
def test_an_odd_name_goes_through_the_fit_and_its_config(command, name):
    frame(name).to_csv("T=300, (é).csv", sep=";", decimal=",")
    printed = command(f"fit 'T=300, (é).csv' 'data.states=[{name}]' 'keep.{name}=[{name}^3]' out=a")
    assert printed.startswith(f"Data: 1 run; {len(frame(name)):,} rows; states {name!r}; step 0.05; no missing values")
    assert len(hs.load("a").terms) == 2
    command("fit experiment=a/config.yaml out=b")
    assert Path("a/fingerprint").read_text() == Path("b/fingerprint").read_text()


def test_any_name_survives_a_saved_config(tmp_path):
    path, config = tmp_path / "config.yaml", {"data": {"states": NAMES}, "keep": {name: [name] for name in NAMES}}
    path.write_text(as_yaml(config), encoding="utf-8")
    assert configs("fit", rewrite([f"experiment={path}"]).overrides) == [config]


def test_several_files_then_one_of_another_type(command):
    for part in range(2):
        frame("x", slice(500 * part, 500 * part + 500)).to_excel(f"part {part}.xlsx", sheet_name="data")
    for files in ("'part 0.xlsx' 'part 1.xlsx'", "part*.xlsx"):
        assert "2 runs; 1,000 rows" in command(f"fit {files} data.sheet=data out=a")
    frame("X", slice(50)).to_csv("later.csv")
    assert "50 samples" in command("simulate a later.csv")
    assert "Lower paths" in command("simulate a paths=100000", 2)


@pytest.mark.parametrize(
    "content",
    [
        *(PHYSICS.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        PHYSICS.replace("\n", "\r\n").encode(),
        PHYSICS.replace(": ", ":\u00a0").encode(),
    ],
    ids=["BOM", "UTF-16", "Windows-1252", "CRLF", "no-break spaces"],
)
def test_a_physics_file_as_people_save_it(tmp_path, content):
    (tmp_path / "p.yaml").write_bytes(content)
    assert read_yaml(tmp_path / "p.yaml") == {"equations": {"x": "-k*x"}, "parameters": {"k": [1, 0.1]}}


@pytest.mark.parametrize("content", [PHYSICS.replace("  x", "\tx"), "a: &a [*a]", "a: !!python/name:os.getcwd", ""])
def test_a_broken_physics_file_is_named(command, content):
    Path("p.yaml").write_text(content, encoding="utf-8")
    assert "p.yaml" in command("fit data=lorenz physics=p.yaml", 2)


def test_a_long_table_whose_input_is_read_less_often_is_fitted_and_forecast(command):
    table = frame("x", slice(300)).assign(u=lambda rows: (rows.t % 2).where(rows.index % 4 == 0))
    table.melt("t").dropna().to_csv("long.csv", index=False)
    assert "inputs 'u'" in command("fit long.csv data.long=variable,value data.inputs=u degree=1 out=a")
    command("forecast a long.csv horizon=10 holdout=true paths=20")
    assert pd.read_csv("a/forecast.csv").t.tolist() == table.t[-10:].tolist()


def test_a_simulation_of_a_file_delays_its_input_once(command):
    u = np.repeat(np.random.default_rng(0).normal(size=30), 10)
    x = lfilter([0] * 6 + [0.1], [1, -0.9], u) + np.random.default_rng(1).normal(0, 1e-3, 300).cumsum()
    pd.DataFrame({"t": np.arange(300), "x": x, "u": u}).to_csv("late.csv", index=False)
    command("fit late.csv data.inputs=u delay.u=5 degree=1 out=a")
    command("simulate a late.csv")
    np.testing.assert_allclose(pd.read_csv("a/simulation.csv").x[40:], x[40:], atol=0.1)
