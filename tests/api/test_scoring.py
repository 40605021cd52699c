"""Runs of any mode can be compared: the same rows, finite scores, and TensorBoard's table of hyper-parameters."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

import hybridsde as hs
from hybridsde.analysis.forecast import Forecast
from hybridsde.analysis.metrics import summary
from hybridsde.api import scoring
from hybridsde.api.scoring import held_out_forecasts
from hybridsde.data.held_out import held_out_mask, split_held_out
from hybridsde.data.run import Run
from tests.cases import exact_ou


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    series, folder = exact_ou(n=1500), tmp_path_factory.mktemp("runs")
    modes = {
        "sparse": {"seed": 3},
        "physics": {"physics": hs.Physics({"x": "-k*x"}, {"k": None})},
        "neural": {"trainer": {"max_steps": 5}, "network": {"width": 8}},
    }
    for model, options in modes.items():
        with warnings.catch_warnings(action="ignore", category=hs.FitWarning):  # five steps learn nothing
            hs.fit(series, model=model, out=folder / model, **options)
    return {model: folder / model for model in modes}


def test_every_mode_is_scored_on_the_same_unseen_rows(folders):
    metrics = [json.loads((folder / "metrics.json").read_text()) for folder in folders.values()]
    assert len({(each["scored_rows"], each["forecasts"], each["horizon"]) for each in metrics}) == 1
    assert all(each["held_out"] for each in metrics)
    assert metrics[0]["crps"] == pytest.approx(metrics[1]["crps"], rel=0.02)  # the same model, found in two ways


def test_they_are_the_rows_that_training_held_out(folders):
    result, series = hs.load(folders["neural"]).result, exact_ou(n=1500)
    held = {t for _, first, last in result.info.held_out for t in series.t[0][first:last]}
    assert {t for forecast, _ in held_out_forecasts(result, series).trials for t in forecast.t} <= held


@pytest.mark.parametrize("model", ["sparse", "physics", "neural"])
def test_tensorboard_has_the_hyper_parameters_and_the_final_scores(folders, model):
    events = EventAccumulator(str(folders[model])).Reload()
    hparams = parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG]).hparams
    assert (hparams["model"].string_value, hparams["degree"].number_value) == (model, 3)
    assert ("network.width" in hparams) == (model == "neural")
    metrics = json.loads((folders[model] / "metrics.json").read_text())
    for name in ("nll", "crps", "mse", "log_likelihood"):
        assert events.Scalars(f"final/{name}")[-1].value == pytest.approx(metrics[name], rel=1e-5)


@pytest.mark.filterwarnings("ignore::hybridsde.FitWarning")
@pytest.mark.parametrize("initial", [{}, {"x": (0, 1)}])
def test_a_filter_fit_is_scored_without_what_the_held_out_rows_taught_it(initial):
    clean = exact_ou(n=900, dt=0.1)
    held = held_out_mask(len(clean.t[0]), 0.15)[:, None]
    values = clean.values[0] + np.random.default_rng(0).normal(size=held.shape) * np.where(held, 1, 0.1)
    options = {"model": "physics", "physics": hs.Physics({"x": "-k*x"}, {"k": None}), "initial": initial}
    fit, blind = (
        hs.fit(hs.Series(rows, t=clean.t[0]), likelihood="filter", adapt=[], **options)
        for rows in (values, np.where(held, np.nan, values))
    )
    runs = fit.result.runs_of(fit.result.series)
    again = scoring._refit(fit.result, runs, *split_held_out(runs, 0.15))
    expected = blind.result.model
    assert np.abs((fit.result.model.values - expected.values) / expected.errors).max() > 3
    assert np.abs((again.values - expected.values) / expected.errors).max() < 0.3


@given(st.lists(st.integers(2, 900), min_size=1, max_size=6), st.sampled_from([0.1, 0.15, 0.5]))
def test_the_split_agrees_with_the_mask(lengths, share):
    rows = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    kept, held = split_held_out([Run(t, t[:, None], np.empty((len(t), 0))) for t in rows], share)
    mask = held_out_mask(sum(lengths), share)
    assert all(mask[run.t[part]].all() for run, part in held)
    assert not any(mask[run.t].any() for run in kept)
    # Only a piece of one row, at the edge of a run or a block, is left out.
    assert sum(map(len, kept)) + sum(part.stop - part.start for _, part in held) >= sum(lengths) - 2 * len(lengths)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
@pytest.mark.parametrize("last", [1e4, 1e31, 1e200, np.inf, np.nan])
def test_a_path_on_its_way_to_infinity_counts_as_diverged(last, unit):
    rng, t = np.random.default_rng(0), np.arange(20.0)
    paths, measured = unit * rng.standard_normal((100, 20, 1)), unit * rng.standard_normal((20, 1))
    sound = summary([(Forecast(t, ("x",), paths[1:]), measured)])
    paths[0, -1] = unit * last
    found = summary([(Forecast(t, ("x",), paths), measured)])
    assert found["diverged"] == pytest.approx(0.01)
    assert found["crps"] == pytest.approx(sound["crps"], rel=0.02)


@pytest.mark.parametrize("share", [0.02, 0.3, 0.9])
def test_paths_that_diverge_are_charged(share):
    """The paths that diverge are those that were furthest off, so the rest alone would score better than all did."""
    rng, t = np.random.default_rng(0), np.arange(20.0)
    errors, measured = 0.2 * np.sort(rng.exponential(size=(200, 1, 1)), axis=0), rng.standard_normal((20, 1))
    whole = measured + errors - 0.02
    broken = np.where(np.arange(200)[:, None, None] < 200 * (1 - share), whole, np.nan)
    rest = broken[~np.isnan(broken[:, 0, 0])]
    sound, alone, found = (summary([(Forecast(t, ("x",), paths), measured)]) for paths in (whole, rest, broken))
    assert all(found[name] > sound[name] > alone[name] for name in ("mse", "path_mse", "crps"))
    assert found["nll"] > alone["nll"]
    assert found["coverage_90"] <= 1 - share + 1e-9
    kept = rest - measured
    expected = (1 - share) * np.mean(kept**2) + share * (abs(kept.mean()) + np.ptp(measured)) ** 2
    assert found["path_mse"] == pytest.approx(expected)


def test_a_backtest_charges_an_unstable_model_from_the_lead_at_which_it_diverges():
    """The two drifts agree near zero, but the cubic throws off a path that strays, and the rest look calmer."""
    series = exact_ou(n=600)
    with warnings.catch_warnings(action="ignore", category=hs.FitWarning):
        stable, unstable = (
            hs.fit(series, model="physics", physics=hs.Physics({"x": drift}), likelihood="trapezoid").backtest(
                series, 40, origins=40, paths=40
            )
            for drift in ("-x", "-x + x**9/20")
        )
    assert unstable.diverged.iloc[0] < unstable.diverged.iloc[-1] / 2 > 0.02
    assert (unstable.forecasts == stable.forecasts).all()
    assert (unstable.persistence_mse == stable.persistence_mse).all()
    assert unstable.crps.iloc[-1] > 1.2 * stable.crps.iloc[-1]


def test_forecasts_without_a_finite_path_count_too():
    trial = (Forecast(np.arange(2.0), ("x",), np.arange(8.0).reshape(4, 2, 1)), np.ones((2, 1)))
    lost = [(Forecast(np.arange(2.0), ("x",), np.full((1, 2, 1), np.nan)), np.ones((2, 1)))] * 3
    assert summary([trial, *lost])["diverged"] == 0.75
    assert summary([trial, *lost])["coverage_90"] == summary([trial])["coverage_90"] / 4
    assert summary(lost) == {"diverged": 1, "forecasts": 3}


@pytest.mark.filterwarnings("ignore::hybridsde.FitWarning")
def test_a_finite_runaway_does_not_decide_a_forecasts_mean():
    series = exact_ou(n=300)
    physics = hs.Physics({"x": "-k*x"}, {"k": None})
    result = hs.fit(series, model="physics", physics=physics, likelihood="trapezoid").result
    # One draw of k in 40 is negative, and grows exponentially without overflowing.
    unsure = result.model.with_values(result.model.drift, np.array([2.0]), np.eye(1))
    t = series.t[0][-1] + np.array([1, 150])
    forecast = hs.Fit(replace(result, model=unsure)).forecast(series, t, paths=400)
    assert 1 <= forecast.diverged <= 20
    assert np.isfinite(forecast.paths[:, 0]).all()
    assert np.nanmax(np.abs(forecast.paths)) < 1e7
