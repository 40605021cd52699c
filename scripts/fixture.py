"""Save small models in the present format under `tests/fixtures`, with the numbers that they must open with.

python -m scripts.fixture [dated] [function] [latent]

Run it when the format is raised. A fixture of a format that has been released is never written again.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

import hybridsde as hs
from hybridsde.storage.migration import FORMAT
from tests import wide
from tests.cases import sampled


def dated() -> tuple[hs.Fit, dict[str, str]]:
    series = sampled({"x": "y + 2*sin(t)", "y": "-x - y"}, noise=0.3, dt=0.1, n=600)
    stamps = pd.date_range("2024-03-30 12:00", periods=600, freq="6min", tz="Europe/Berlin")
    with tempfile.TemporaryDirectory() as scratch:
        pd.DataFrame(series.values[0], stamps, series.names).to_csv(file := Path(scratch) / "run.csv")
        fit = hs.fit(hs.read(file, time_unit="h", timezone="Europe/Berlin"), degree=1, terms=["sin(t)"])
    return fit, {"date_at_24": str(stamps[240])}


def function() -> tuple[hs.Fit, dict[str, str]]:
    series = sampled({"x": "y", "y": "-x - tanh(3*y)"}, noise=0.5, dt=0.1, n=600)
    physics = hs.Physics({"x": "y", "y": "-x - a*f(y)"}, {"a": None}, functions={"f": {"through": {0: 0}}})
    return hs.fit(series, model="physics", physics=physics), {}


def latent() -> tuple[hs.Fit, dict[str, Any]]:
    series, small = wide.rhythm([0.95, 1.05, 1], 60), {"latent": {"size": 2}, "network": {"width": 8}}
    fit = hs.fit(series, model="latent", trainer={"max_steps": 5}, **small)
    history = hs.Series(series.values[0][:6], dt=wide.DT)
    found = {"history": history.values[0], "smoothed": fit.smooth(history).mean[0]}
    found["paths"] = fit.forecast(history, [1.0, 2.0], 3).paths
    return fit, {key: each.tolist() for key, each in found.items()}


def write(name: str, fit: hs.Fit, further: dict[str, Any]) -> None:
    folder = Path(__file__).parents[1] / "tests" / "fixtures" / f"format_{FORMAT}" / name
    fit.save(folder, overwrite=True)
    expected = {
        "drift": fit.drift([0.4, -0.7], t=2)[0].tolist(),
        "diffusion": fit.diffusion([0, 0])[0].tolist(),
        "measurement_sd": fit.measurement_sd.tolist(),
        "terms": fit.terms.to_numpy().tolist(),
        "parameters": fit.parameters.to_dict("index"),
    } | further
    (folder / "expected.json").write_text(json.dumps(expected, indent=None if "paths" in expected else 1) + "\n")


def main() -> None:
    models = {"dated": dated, "function": function, "latent": latent}
    for name in sys.argv[1:] or models:
        write(name, *models[name]())


if __name__ == "__main__":
    main()
