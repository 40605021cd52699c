"""Doses, harvests and resets, against closed forms."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hybridsde as hs
from hybridsde.cli.main import main
from tests.cases import FINDINGS, assert_parameters, assert_recovers
from tests.observed_cases import harvested, repeated_doses, unknown

DECAY = {"model": "physics", "noise": "none"}


@pytest.fixture(scope="module")
def study():
    case = repeated_doses(seed=0)
    return case, case.fit()


def oral(values, t, doses):
    """The concentration after `doses`, each an amount by its time."""
    ka, ke, volume = values[["ka", "ke", "V"]]
    since = np.maximum(np.subtract.outer(t, list(doses)), 0)
    return ka / (ka - ke) / volume * (np.exp(-ke * since) - np.exp(-ka * since)) @ list(doses.values())


def test_doses_have_the_likelihood_of_the_closed_form(study):
    case, fit = study
    assert_parameters(fit, case.truth)
    values = fit.parameters.value
    curve = oral(values, case.series.t[0], {0: 100, 12: 50, 24: 100})
    expected = stats.norm.logpdf(np.array(case.series.values)[..., 0], curve, values["measurement_sd[c]"]).sum()
    assert fit.log_likelihood == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("solver", ["builtin", "torchsde"])
def test_a_saved_model_simulates_doses_in_their_order(study, tmp_path, solver):
    study[1].save(tmp_path)
    fit, t = hs.load(tmp_path), np.array([0, 1, 3, 3, 3, 5.0])
    (path,) = fit.simulate([0, 0], t, inputs={"dose": [80, np.nan, 10, 30, 0, 0]}, solver=solver, substeps=30)
    np.testing.assert_allclose(path[:, 0], oral(fit.parameters.value, t, {0: 80, 3: 40}), rtol=5e-3)
    np.testing.assert_allclose(np.diff(path[2:5, 1]) * fit.parameters.value["V"], [10, 30])


@pytest.mark.parametrize(("first", "dose"), [(24, 0), (24, 100), (25, 0)])
def test_a_forecast_counts_the_last_dose_once_and_takes_future_ones(study, first, dose):
    series, fit = study[0].series, study[1]
    history = hs.Series(
        series.values[0][:10], t=series.t[0][:10], names="c", inputs={"dose": series.inputs["dose"][0][:10]}
    )
    t = np.array([first, 30, 33.0])
    forecast = fit.forecast(history, t, inputs={"dose": [dose, 200, 0]})
    expected = oral(fit.parameters.value, t, {0: 100, 12: 50, 24: 100, 30: 200})
    np.testing.assert_allclose(forecast.mean[:, 0], expected, atol=0.05)


def test_a_command_takes_doses(study, tmp_path, monkeypatch):
    series = study[0].series
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame({"t": series.t[0], "c": series.values[0][:, 0], "dose": series.inputs["dose"][0]})
    pd.concat([table, pd.DataFrame({"t": [50, 52], "dose": [100, None]})]).to_csv("study.csv", index=False)
    (tmp_path / "physics.yaml").write_text(json.dumps(study[0].options["physics"].arguments()))
    keys = "data.inputs=dose model=physics physics=physics.yaml noise=none hidden=gut initial.gut=0 initial.c=0"
    assert main(["fit", "study.csv", *keys.split(), "events.gut=dose/V", "limits.c=0.1,null", "out=run"]) == 0
    assert main(["forecast", "run", "study.csv"]) == 0
    expected = oral(hs.load("run").parameters.value, np.array([50, 52]), {0: 100, 12: 50, 24: 100, 50: 100})
    np.testing.assert_allclose(pd.read_csv("run/forecast.csv")["c"], expected, atol=0.1)


@pytest.mark.parametrize("options", [{"likelihood": "trapezoid"}, {"likelihood": "filter"}, {"horizon": 10}])
def test_each_likelihood_steps_across_a_harvest(options):
    case = harvested(seed=0)
    assert_parameters(case.fit(**options), {"k": 1, "m": 5})


def test_terms_are_selected_between_the_events():
    case = harvested(seed=1)
    assert_recovers(hs.fit(case.series, events=case.options["events"]), {("x", "1"): 5, ("x", "x"): -1})


def test_events_at_given_times_need_no_row_and_happen_once_among_replicates():
    t = np.repeat(np.arange(0.0, 12), 2)
    true = np.where(t > 8, 2 * np.exp(0.3 * (t - 8)), np.exp(0.3 * t) * np.where(t > 4.5, 0.4, 1))
    series = hs.Series(true * np.random.default_rng(0).lognormal(0, 0.03, len(t)), t=t)
    events = [{"when": "t == 4.5", "set": {"x": "kept*x"}}, {"when": "t == 8", "set": {"x": 2}}]
    fit = hs.fit(series, physics=unknown({"x": "r*x"}, "r", "kept"), events=events, error="lognormal", **DECAY)
    assert_parameters(fit, {"r": 0.3, "kept": 0.4})
    r, kept = fit.parameters.value[["r", "kept"]]
    np.testing.assert_allclose(fit.simulate([1], [0, 6, 10])[0, 1:, 0], [kept * np.exp(6 * r), 2 * np.exp(2 * r)], 1e-3)
    np.testing.assert_allclose(fit.smooth(series).mean[0][:, 0], true, rtol=0.05)


@pytest.mark.filterwarnings(FINDINGS)
def test_doses_that_are_read_as_a_rate_are_named():
    series = repeated_doses(seed=0, subjects=1).series
    series.inputs["dose"] = [np.nan_to_num(series.inputs["dose"][0])]
    fit = hs.fit(series, model="physics", physics=unknown({"c": "dose/V - k*c"}, "k", "V"))
    assert any(each.code == "dose_as_rate" and "events={'c': 'dose'}" in each.message for each in fit.diagnose())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"events": [{"when": "x > 1", "set": {"x": 0}}]}, "inputs and t alone"),
        ({"events": {"y": "share"}}, "Unknown state in events 'y'"),
        ({"events": {"x": "shares"}}, "Did you mean 'share'"),
        ({"events": [{"when": "share > 0"}]}, "Give doses as"),
        ({"delay": {"share": 1}}, "delay cannot move an event"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(hs.ConfigError, match=message):
        harvested(seed=0, rows=50).fit(**options)
