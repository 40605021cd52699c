import copy
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from pytorch_lightning import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hybridsde as hs
from hybridsde.analysis.metrics import forecast_metrics
from hybridsde.api.options import Options
from hybridsde.cli.config import configs
from hybridsde.cli.main import main
from hybridsde.data.run import runs_of
from hybridsde.training.latent.coordinates import in_coordinates_of
from hybridsde.training.latent.start import start_from
from hybridsde.training.options import LatentOptions
from tests import wide
from tests.cases import exact_ou

SERIES, STATES = wide.oscillator(runs=8, n=250)
SHORT = hs.Series(SERIES.values[0], dt=wide.DT)
QUICK = {"model": "latent", "degree": 1, "latent": {"horizon": 6}, "trainer": {"max_steps": 3}}

DRAWS_REPORTS = True


@pytest.fixture(scope="module")
def fit():
    return hs.fit(SERIES, model="latent", trainer={"max_steps": 50})


def start_for(series, **shape):
    return start_from(
        runs_of(series, series.names, []), tuple(series.names), LatentOptions.of({"frames": 3} | shape), None, 0
    )


def test_forecasts_are_nearly_as_good_as_the_true_models(fit):
    unseen, states = wide.oscillator(runs=30, n=13, seed=1)
    truth = np.stack([states[:, 2] @ np.linalg.matrix_power(wide.STEP, k).T for k in range(1, 11)], axis=1)
    found = forecast_metrics(wide.trials(fit, unseen, 10))
    assert found["mse"] < 1.2 * np.mean((truth @ wide.MIXING - np.array(unseen.values)[:, 3:]) ** 2)
    assert found["coverage_90"] == pytest.approx(0.9, abs=0.08)  # some 60 independent errors: two standard errors


def test_the_drift_the_noise_and_the_states_are_the_true_ones_up_to_a_linear_map(fit):
    smoothed, states = np.vstack(fit.smooth(SERIES).mean), np.vstack(STATES)
    assert np.std(states - smoothed @ np.linalg.lstsq(smoothed, states)[0]) < 0.15
    rates = np.linalg.eigvals(np.linalg.lstsq(smoothed, fit.drift(smoothed))[0])
    assert np.abs(rates.imag) == pytest.approx(wide.FREQUENCY, abs=0.1)  # the standard error is 0.025
    assert np.linalg.norm(fit.diffusion([0, 0])) == pytest.approx(np.sqrt(4 * wide.DAMPING), rel=0.25)
    assert fit.measurement_sd.mean() == pytest.approx(wide.ERROR, rel=0.15)
    assert np.std(fit.decode(smoothed) - states @ wide.MIXING) < wide.ERROR


def test_units_and_constant_or_repeated_channels_do_not_matter():
    values = np.column_stack([SHORT.values[0], SHORT.values[0][:, 0], np.zeros(250)])
    units = np.logspace(-9, 6, 22)
    paths = []
    for x, dt in [(values, 0.1), ((values + 5) * units, 100)]:
        fit = hs.fit(hs.Series(x, dt=dt), **QUICK)
        first = fit.smooth(hs.Series(x[:3], dt=dt)).mean[0][-1]
        paths.append(fit.decode(fit.simulate(first, dt * np.arange(6))) + fit.measurement_sd)
    np.testing.assert_allclose((paths[1] / units - 5)[..., :-1], paths[0][..., :-1], atol=1e-3)
    assert np.abs(paths[0][..., -1]).max() < 0.01


def test_gaps_uneven_times_and_an_input():
    rng = np.random.default_rng(0)
    kept = np.flatnonzero(rng.random(250) < 0.85)
    x, t = np.where(rng.random((250, 20)) < 0.1, np.nan, SHORT.values[0])[kept], SHORT.t[0][kept]
    x[40:45] = x[-1] = np.nan
    series = hs.Series(x, t=t, inputs={"u": np.sin(t)})
    fit = hs.fit(series, **QUICK | {"rollout": "sampled", "objective": "empirical_bayes", "noise": "full"})
    forecast = fit.forecast(series, [t[-1]], inputs={"u": 0})
    assert forecast.names == tuple(series.names)
    assert np.std(forecast.mean - SHORT.values[0][kept[-1]]) < 0.6
    assert (fit.smooth(series).sd[0][40:45] == 1).all()


def test_whole_runs_are_held_out_if_they_make_a_fair_share():
    held_out = start_for(wide.rhythm(np.ones(19), n=40)).windows.stretches
    assert [rows for _, rows in held_out] == [slice(0, 40)] * 3
    assert [rows for _, rows in start_for(SHORT).windows.stretches] == [slice(213, 250)]


def test_the_pace_is_measured_and_then_read_from_three_rows():
    paces = np.exp(np.linspace(-0.15, 0.15, 12))[np.random.default_rng(0).permutation(12)]
    start = start_for(wide.rhythm(paces), size=2, pace=True)
    np.testing.assert_allclose(start.paces[::120], paces / paces[:10].mean(), atol=0.01)
    fit = hs.fit(wide.rhythm(paces), **QUICK | {"latent": {"size": 2, "pace": True, "horizon": 6}})
    unseen = wide.rhythm([0.88, 1.12], seed=1)
    for pace, (forecast, _) in zip([0.88, 1.12], wide.trials(fit, unseen, 100), strict=True):
        h = fit.smooth(hs.Series(forecast.mean, t=forecast.t)).mean[0]
        turning = np.polyfit(forecast.t, np.unwrap(np.arctan2(*h.T)), 1)[0]
        assert abs(turning) == pytest.approx(wide.FREQUENCY * pace, rel=0.05)


@pytest.mark.parametrize(("spread", "expected"), [(0.1, True), (0.0, False)])
def test_the_data_chooses_whether_runs_have_a_pace(spread, expected):
    start = start_for(wide.rhythm(np.exp(spread * np.sin(np.arange(8)))), size=2)
    assert (start.codec.pace is not None) == expected


def test_an_encoder_of_other_channels_gives_way_to_one_that_agrees_with_it():
    own = start_for(wide.rhythm([1] * 4), size=2)
    source = copy.deepcopy(own.codec)
    source.projection.copy_(
        own.codec.projection.flip(1)
        + 0.3 * torch.randn(own.codec.projection.shape, generator=torch.Generator().manual_seed(0))
    )
    with torch.no_grad():
        found = in_coordinates_of(source, own.codec, own.windows)
        states = [each.encode(own.windows.states[own.windows.trainable])[0].numpy() for each in (found, source)]
    assert found.log_sd.numpy(force=True) == pytest.approx(own.codec.log_sd.numpy(force=True), abs=1e-6)
    agreement = states[0].T @ states[1]  # at the best rotation it is symmetric and positive definite
    assert agreement == pytest.approx(agreement.T) and np.linalg.eigvalsh(agreement).min() > 0


def test_a_transferred_drift_brings_its_coordinates(fit, tmp_path):
    other = wide.oscillator(n=300, seed=2)[0]
    fit.save(tmp_path / "source")
    physics = {"run": tmp_path / "source", "gamma": [1, 0.5]}
    options = {"latent": {"drift": "neural", "horizon": 6}, "network": {"width": 0}}
    second = hs.fit(other, physics=physics, **QUICK | options)
    h = second.smooth(other).mean[0]
    np.testing.assert_array_equal(h, fit.smooth(other).mean[0])
    np.testing.assert_allclose(second.drift(h), fit.drift(h) * [1, 0.5], atol=1e-6)
    second.save(tmp_path / "second")
    np.testing.assert_array_equal(hs.load(tmp_path / "second", hs.Physics(fit)).drift(h), second.drift(h))
    with pytest.raises(hs.ConfigError, match=r"latent\.size=2"):
        hs.fit(other, model="latent", physics=fit, latent={"size": 3})
    with pytest.raises(hs.ConfigError, match="channels"):
        hs.fit(hs.Series(other.values[0][:, :9], dt=0.1), model="latent", physics=fit)


def test_saving_keeps_the_forecast_and_the_module_is_a_copy(fit, tmp_path):
    fit.save(tmp_path)
    loaded = hs.load(tmp_path)
    with torch.no_grad():
        loaded.sde.codec.readout.zero_()
    np.testing.assert_array_equal(*(each.forecast(SHORT, [26, 27], 5).paths for each in (fit, loaded)))
    assert str(loaded) == str(fit)


def test_a_saved_model_still_decodes_and_forecasts_the_same():
    folder = Path(__file__).parents[1] / "fixtures" / "format_2" / "latent"
    fit, expected = hs.load(folder), json.loads((folder / "expected.json").read_text())
    history = hs.Series(np.array(expected["history"]), dt=0.1)
    np.testing.assert_allclose(fit.forecast(history, [1.0], 2000).mean[0], expected["forecast"], atol=0.05)


class Stop(Callback):
    armed = True

    def on_train_batch_start(self, trainer, *_):
        if self.armed and trainer.global_step == 51:
            raise KeyboardInterrupt


def test_a_run_folder_resumes_and_serves_the_commands(tmp_path, capsys):
    stop, out = Stop(), tmp_path / "run"
    options = QUICK | {"latent": {"horizon": 1}, "trainer": {"max_steps": 53, "callbacks": [stop]}}
    with pytest.raises(KeyboardInterrupt):
        hs.fit(SHORT, **options, out=out)
    stop.armed = False
    resumed, unbroken = hs.fit(SHORT, **options, out=out), hs.fit(SHORT, **options)
    assert "Resuming" in capsys.readouterr().err
    np.testing.assert_array_equal(*(each.forecast(SHORT, [26], 5).paths for each in (resumed, unbroken)))
    assert {"validation/mse", "noise/h1"} < set(EventAccumulator(str(out)).Reload().Tags()["scalars"])
    pd.DataFrame(SHORT.values[0], columns=SHORT.names).assign(t=SHORT.t[0]).to_csv(tmp_path / "a.csv", index=False)
    for command in ("forecast", "simulate"):
        assert main([command, str(out), str(tmp_path / "a.csv"), "horizon=4"]) == 0
    assert pd.read_csv(out / "forecast.csv").shape == (4, 1 + 3 * 20)
    assert "Held-out forecasts" in (out / "report.html").read_text()
    assert list(pd.read_csv(out / "simulation.csv")) == ["path", "t", "h1", "h2", *SHORT.names]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (SHORT.values[0][:50], {}, "Too few rows"),
        (np.random.default_rng(0).normal(size=(500, 9)), {}, "persists"),
        (SHORT.values[0] * ([np.nan] + [1] * 19), {}, "no values of 'x1'"),
        (SHORT.values[0][:, :2], {"latent": {"size": 5}}, r"Lower latent\.size"),
        (
            np.hstack([exact_ou(n=500, dt=0.3, seed=i).values[0] for i in range(9)]),
            {"latent": {"pace": True}},
            "rhythm",
        ),
        (SHORT.values[0], {"latent": {"sise": 2}}, "Did you mean 'size'"),
        (SHORT.values[0], {"order": 2}, "order has no effect"),
        (SHORT.values[0], {"noise": "state"}, "constant G"),
        (SHORT.values[0], {"model": "sparse", "latent": {"size": 2}}, "Use model=latent"),
    ],
)
def test_what_cannot_be_fitted_is_refused(values, options, message):
    with pytest.raises((hs.DataError, hs.ConfigError), match=message):
        hs.fit(hs.Series(values, dt=0.1), **{"model": "latent"} | options)


def test_what_cannot_be_encoded_or_decoded_is_refused(fit, lorenz_fit):
    with pytest.raises(hs.DataError, match="reads 3 rows"):
        fit.forecast(hs.Series(SHORT.values[0][:2], dt=0.1), [1])
    with pytest.warns(hs.FitWarning, match="no value of 'x1'"):
        fit.forecast(hs.Series(SHORT.values[0][:3] * ([np.nan] + [1] * 19), dt=0.1), [1])
    with pytest.raises(hs.DataError, match="shape"):
        fit.decode(SHORT.values[0])
    with pytest.raises(hs.ConfigError, match="model=latent"):
        lorenz_fit.decode([1, 1, 1])


def test_what_needs_measured_states_says_so(fit):
    for call in (fit.posterior, fit.distill, lambda: fit.certificate(1, 5), lambda: fit.plot("drift", Figure().gca())):
        with pytest.raises(hs.ConfigError, match="no measured states"):
            call()


def test_the_diagnosis_tells_of_motion_that_the_state_lacks(fit):
    assert fit.diagnose() == []
    other = hs.Series(SHORT.values[0][:60] + np.outer(np.sin(SHORT.t[0][:60]), [1, -1] * 10), dt=0.1)
    assert [finding.code for finding in fit.diagnose(other)] == ["latent_size"]


@pytest.mark.parametrize(
    "variant", ["", "_no_pace", "_e_bayes", "_e_pac_bayes", "_e_bayes_hybrid", "_e_pac_bayes_hybrid"]
)
def test_the_walking_experiments_are_what_their_names_say(variant):
    (keys,) = configs("fit", [f"experiment=mocap{variant}"])
    assert (keys.pop("physics", None) is not None) == ("hybrid" in variant)
    assert keys.pop("data")["part"] == "fit"
    options = Options.of(keys)
    assert (options.objective == "empirical_bayes") == variant.startswith("_e_bayes")
    assert (options.rollout == "sampled") == ("bayes" in variant)


def test_the_period_of_a_steady_rhythm_is_measured():
    assert start_for(wide.rhythm([1] * 4), size=2).period == round(2 * np.pi / (wide.FREQUENCY * wide.DT))
    wandering = np.random.default_rng(0).normal(size=(600, 2)).cumsum(axis=0) @ wide.MIXING
    assert start_for(hs.Series(wandering, dt=wide.DT), size=2).period == 0


def test_horizon_sets_the_rows_in_a_window():
    fit = hs.fit(wide.rhythm([1] * 4), model="latent", degree=1, horizon=20, trainer={"max_steps": 1})
    assert fit.result.info.training["window"] == 20
