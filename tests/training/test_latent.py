import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from pytorch_lightning import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import hybridsde as hs
from hybridsde.analysis import latent
from hybridsde.analysis.metrics import forecast_metrics
from hybridsde.api.options import Options
from hybridsde.cli.config import configs
from hybridsde.cli.main import main
from hybridsde.data.run import runs_of
from hybridsde.model.sensors import Sensors
from hybridsde.model.variables import Variables
from hybridsde.training.latent import start
from tests import wide

SERIES, STATES = wide.oscillator(runs=8, n=250)
SHORT = hs.Series(SERIES.values[0], dt=wide.DT)
QUICK = {"model": "latent", "latent": {"horizon": 6}, "training": {"batch_size": 4}, "trainer": {"max_steps": 2}}

DRAWS_REPORTS = True


@pytest.fixture(scope="module", autouse=True)
def short_first_fit():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(start, "_STEPS", 60)
        yield


@pytest.fixture(scope="module")
def fit():
    return hs.fit(SERIES, model="latent", trainer={"max_steps": 50})


def start_for(series, **shape):
    sensors = Sensors.direct(Variables(tuple(series.names), ()), [None] * len(series.names))
    options = Options.of({"model": "latent", "latent": shape})
    return start.start_from(runs_of(series, series.names, []), sensors, options, None)


def perceptron(inputs, outputs, activation=nn.Tanh):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 8), activation(), nn.Linear(8, outputs))


def test_forecasts_are_nearly_as_good_as_the_true_models(fit):
    unseen, states = wide.oscillator(runs=30, n=13, seed=1)
    truth = np.stack([states[:, 2] @ np.linalg.matrix_power(wide.STEP, k).T for k in range(1, 11)], axis=1)
    found = forecast_metrics(wide.trials(fit, unseen, 10))
    assert found["mse"] < 1.2 * np.mean((truth @ wide.MIXING - np.array(unseen.values)[:, 3:]) ** 2)
    assert found["coverage_90"] == pytest.approx(0.9, abs=0.08)  # some 60 independent errors: two standard errors


def test_the_drift_the_noise_and_the_states_are_the_true_ones_up_to_a_linear_map(fit):
    smoothed, states = fit.smooth(SHORT).mean[0], STATES[0]
    assert wide.explained([smoothed], [states]) > 0.99
    rates = np.linalg.eigvals(wide.affine_fit(smoothed, fit.drift(smoothed))[0])
    assert np.abs(rates.imag) == pytest.approx(wide.FREQUENCY, abs=0.1)  # the standard error is 0.025
    noise = wide.affine_fit(smoothed, states)[0].T @ fit.diffusion([0, 0])[0]
    assert np.linalg.norm(noise) == pytest.approx(np.sqrt(4 * wide.DAMPING), rel=0.25)
    assert fit.measurement_sd.mean() == pytest.approx(wide.ERROR, rel=0.15)
    assert np.std(fit.decode(smoothed) - states @ wide.MIXING) < wide.ERROR


def test_drift_sd_is_the_size_of_the_drifts_error(fit):
    assert 0.5 < np.sqrt(np.mean(wide.drift_scores(fit, SERIES, STATES) ** 2)) < 2  # of some 10 independent errors
    assert (fit.drift_sd([4, 4]) > 2 * fit.drift_sd([0, 0])).all()


def test_a_forecast_starts_from_one_row_and_gains_by_earlier_ones(fit):
    unseen, states = wide.oscillator(runs=12, n=8, seed=1)
    errors = {1: [], 8: []}
    for values, own in zip(np.array(unseen.values), states, strict=True):
        values[:, np.arange(20) != 7] = np.nan  # one channel shows only one of the states
        for rows, found in errors.items():
            forecast = fit.forecast(hs.Series(values[-rows:], t=unseen.t[0][-rows:]), [unseen.t[0][-1]], 30)
            found.append(forecast.mean[0] - own[-1] @ wide.MIXING)
    assert np.mean(np.square(errors[8])) < np.mean(np.square(errors[1])) / 1.5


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


def test_short_uneven_sequences_with_gaps_follow_their_covariate():
    fit = hs.fit(wide.sequences(60)[0], model="latent", trainer={"max_steps": 25})
    unseen = wide.sequences(10, seed=1)[0]
    found = forecast_metrics(wide.trials(fit, unseen, 10, seen=8))
    assert found["mse"] < np.nanvar(np.concatenate(unseen.values), axis=0).mean() / 3
    slopes = [
        np.diff(fit.drift([[0, 0], [0.5, 0], [0, 0.5]], inputs={"stiffness": each}), axis=0) for each in (2.5, 5.5)
    ]
    assert np.linalg.det(slopes[1]) > 1.3 * np.linalg.det(slopes[0]) > 0  # the squared frequencies


def test_spike_counts_give_their_state_and_are_forecast_as_counts():
    series, states = wide.spikes(4, 150)
    fit = hs.fit(series, error="poisson", **QUICK)
    first = hs.Series(series.values[0], dt=wide.DT)
    assert wide.explained(fit.smooth(first).mean, states[:1]) > 0.85
    paths = fit.forecast(first, [15, 15.1], 50).paths
    assert (paths % 1 == 0).all() and paths.mean() == pytest.approx(np.mean(series.values), rel=0.5)


def test_one_channel_may_hide_two_states():
    fit = hs.fit(hs.Series(np.array(SERIES.values)[:3, :, 7:8], dt=wide.DT), **QUICK | {"latent": {"size": 2}})
    assert wide.explained(fit.smooth(hs.Series(SHORT.values[0][:, 7], dt=wide.DT)).mean, STATES[:1]) > 0.7


def test_errors_differ_by_channel_and_a_given_size_is_kept():
    values = SHORT.values[0].copy()
    values[:, 0] = np.exp(values[:, 0])
    options = {"error": {"x1": "lognormal", "x2": "student", "x4": "contaminated"}, "measurement_sd": {"x3": 0.25}}
    options["noise"], values[::40, 3] = "full", 8
    series = hs.Series(values, dt=wide.DT)
    fit = hs.fit(series, rollout="sampled", objective="empirical_bayes", **options, **QUICK)
    assert fit.measurement_sd[2] == pytest.approx(0.25) and fit.measurement_sd[3] < 2 * wide.ERROR
    assert np.std(np.log(fit.decode(fit.smooth(series).mean[0])[:, 0] / values[:, 0])) < 1.5 * wide.ERROR
    assert (fit.forecast(series, [25], 50).paths[..., 0] > 0).all()


def test_without_noise_the_state_follows_an_ordinary_differential_equation():
    series = wide.rhythm([1], 150)
    fit = hs.fit(series, noise="none", likelihood="filter", **QUICK | {"latent": {"size": 2, "horizon": 6}})
    assert not fit.diffusion([0, 0]).any() and fit.drift_sd([1, 0]).all()
    assert forecast_metrics(wide.trials(fit, series, 10, seen=20))["mse"] < np.var(series.values) / 4


@pytest.mark.filterwarnings("ignore:Training only made")
def test_a_noise_law_is_trained():
    law = hs.Physics({"h1": "sqrt(a + b*h2**2)"}, {"a": None, "b": None}, bounds={"a": (0.01, None), "b": (0.01, None)})
    module = hs.SDEModule.from_data(data := hs.SDEDataModule(SHORT), model="latent", noise=law)
    module.training_step(next(iter(data.train_dataloader()))).backward()
    assert (module.sde.log_gain.grad != 0).all()
    module.sde.log_gain.data += 1
    sizes = module.to_fit().diffusion([[0, 0], [0, 2]])[:, 0, 0]
    assert sizes[1] > sizes[0] == pytest.approx(module.sde.g(0, torch.zeros(1, 2).double())[0, 0, 0].item())


def test_the_users_four_modules_are_trained_saved_and_asked_for_again(tmp_path):
    def modules(activation=nn.Tanh):
        return {"encoder": perceptron(20, 2), "decoder": perceptron(2, 20, activation)}

    own, codec = {"network": perceptron(2, 2), "noise": perceptron(2, 2)}, modules()
    fit = hs.fit(SHORT, **own, **QUICK | {"latent": {"size": 2, "horizon": 6} | codec}, out=tmp_path)
    assert torch.equal(codec["decoder"][0].weight, modules()["decoder"][0].weight)
    assert np.std(fit.decode(fit.smooth(SHORT).mean[0]) - SHORT.values[0]) < 0.5 * SHORT.values[0].std()
    assert fit.diffusion([0, 0])[0, 0, 0] != fit.diffusion([1, 1])[0, 0, 0]
    loaded, history = hs.load(tmp_path, **own, **modules()), hs.Series(SHORT.values[0][:4], dt=wide.DT)
    np.testing.assert_array_equal(*(each.forecast(history, [1], 5).paths for each in (fit, loaded)))
    with pytest.raises(hs.ConfigError, match=r"latent\.encoder\._target_"):
        hs.load(tmp_path, **own)
    with pytest.raises(hs.ConfigError, match="activations"):
        hs.load(tmp_path, **own, **modules(nn.ReLU))


def test_whole_runs_are_held_out_if_they_make_a_fair_share():
    held_out = start_for(wide.rhythm(np.ones(19), n=40)).windows.stretches
    assert [rows for _, rows in held_out] == [slice(0, 40)] * 3
    assert [rows for _, rows in start_for(SHORT).windows.stretches] == [slice(213, 250)]


def test_a_forecast_keeps_the_pace_of_its_history():
    paces = np.exp(np.linspace(-0.15, 0.15, 12))[np.random.default_rng(0).permutation(12)]
    fit = hs.fit(wide.rhythm(paces, 60), model="latent", latent={"size": 2, "horizon": 12}, trainer={"max_steps": 20})
    unseen = wide.rhythm([0.85, 1.15], 80, seed=1)
    for pace, (forecast, _) in zip([0.85, 1.15], wide.trials(fit, unseen, 40, seen=40), strict=True):
        h = fit.smooth(hs.Series(forecast.mean, t=forecast.t)).mean[0]
        turning = np.polyfit(forecast.t, np.unwrap(np.arctan2(*h.T)), 1)[0]
        assert abs(turning) == pytest.approx(wide.FREQUENCY * pace, rel=0.05)


def test_runs_that_follow_a_clock_have_no_pace():
    data = hs.SDEDataModule(wide.rhythm([1, 1], 70))
    assert not hs.SDEModule.from_data(data, model="latent", keep={"h1": ["sin(2*t)"]}).sde.codec.paced


def test_errors_that_persist_do_so_in_a_forecast_and_the_bands_allow_for_a_new_run():
    def offset(runs, seed):  # each run has its own offset in each channel
        cycles = np.array(wide.rhythm(np.ones(runs), 60, seed).values)
        return hs.Series(cycles + 0.2 * np.random.default_rng(seed).normal(size=(runs, 1, 12)), dt=wide.DT)

    fit = hs.fit(offset(5, 0), **QUICK | {"latent": {"size": 2, "horizon": 6}})
    assert fit.sde.codec.widening.median() > 1.3  # (4 + 1) / (4 − 1) for the mean of four training runs
    trials = wide.trials(fit, offset(6, 1), 2, seen=5)
    errors = np.array([forecast.mean[0] - measured[0] for forecast, measured in trials])
    assert errors.std() < 0.2  # the offsets alone


def test_a_transferred_drift_brings_its_coordinates_and_is_saved_with_the_model(fit, tmp_path):
    other = wide.oscillator(n=150, seed=2)[0]
    fit.save(tmp_path / "source")
    physics = {"run": tmp_path / "source", "gamma": [1, 0.5]}
    options = {"latent": {"drift": "neural", "horizon": 6}, "network": {"width": 0}}
    second = hs.fit(other, physics=physics, **QUICK | options)
    h = second.smooth(other).mean[0]
    assert np.std(h - fit.smooth(other).mean[0]) < 0.15
    np.testing.assert_allclose(second.drift(h), fit.drift(h) * [1, 0.5], atol=1e-5)
    second.save(tmp_path / "second")
    np.testing.assert_array_equal(hs.load(tmp_path / "second").drift(h), second.drift(h))
    with pytest.raises(hs.ConfigError, match=r"latent\.size"):
        hs.fit(other, model="latent", physics=fit, latent={"size": 3})
    with pytest.raises(hs.ConfigError, match="channels"):
        hs.fit(hs.Series(other.values[0][:, :9], dt=0.1), model="latent", physics=fit)


def test_saving_keeps_the_forecast_and_the_module_is_a_copy(fit, tmp_path):
    fit.save(tmp_path)
    loaded = hs.load(tmp_path)
    with torch.no_grad():
        loaded.sde.codec.spread.zero_()
    np.testing.assert_array_equal(
        *(each.forecast(hs.Series(SHORT.values[0][:5], dt=0.1), [1], 5).paths for each in (fit, loaded))
    )
    assert str(loaded) == str(fit)


@pytest.mark.parametrize("name", ["format_2", "format_3", "format_4"])
def test_a_model_of_each_format_gives_the_paths_and_states_that_it_gave(name):
    folder = Path(__file__).parents[1] / "fixtures" / name / "latent"
    fit, expected = hs.load(folder), json.loads((folder / "expected.json").read_text())
    history = hs.Series(np.array(expected["history"]), dt=0.1)
    np.testing.assert_allclose(fit.forecast(history, [1.0, 2.0], 3).paths, expected["paths"], atol=1e-5)
    np.testing.assert_allclose(fit.smooth(history).mean[0], expected["smoothed"], atol=1e-6)


def test_a_model_of_an_earlier_format_has_no_filter():
    fit = hs.load(Path(__file__).parents[1] / "fixtures" / "format_3" / "latent")
    with pytest.raises(hs.DataError, match="reads 3 rows"):
        fit.forecast(hs.Series(np.zeros((2, len(fit.measurement_sd))), dt=0.1), [1])
    with pytest.raises(hs.ConfigError, match="Fit it again"):
        hs.fit(wide.rhythm([1]), model="latent", physics=fit)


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
        (SHORT.values[0][:, [0] * 9], {"latent": {"size": 5}}, r"Lower latent\.size"),
        (SHORT.values[0], {"latent": {"sise": 2}}, "Did you mean 'size'"),
        (SHORT.values[0], {"order": 2}, "order cannot go"),
        (SHORT.values[0], {"error": "poisson"}, "Counts are whole"),
        (SHORT.values[0], {"latent": {"decoder": perceptron(2, 7)}}, r"to \(n, 20\), but for n = 3 it gives \(3, 7\)"),
        (SHORT.values[0], {"latent": {"encoder": perceptron(40, 2)}}, r"\(n, 20\) to \(n, 2\), but it failed"),
        (SHORT.values[0], {"model": "sparse", "latent": {"size": 2}}, "Use model=latent"),
    ],
)
def test_what_cannot_be_fitted_is_refused(values, options, message):
    with pytest.raises((hs.DataError, hs.ConfigError), match=message):
        hs.fit(hs.Series(values, dt=0.1), **{"model": "latent"} | options)


def test_what_cannot_be_decoded_is_refused(fit, lorenz_fit):
    with pytest.raises(hs.DataError, match="shape"):
        fit.decode(SHORT.values[0])
    with pytest.raises(hs.ConfigError, match="model=latent"):
        lorenz_fit.decode([1, 1, 1])


def test_what_needs_measured_states_says_so(fit):
    for call in (fit.posterior, fit.distill, lambda: fit.certificate(1, 5), lambda: fit.plot("drift", Figure().gca())):
        with pytest.raises(hs.ConfigError, match="no measured states"):
            call()


def test_a_backtest_gives_the_filter_a_long_history(fit, monkeypatch):
    lengths, steps = [], latent._steps
    monkeypatch.setattr(latent, "_steps", lambda model, run: lengths.append(len(run)) or steps(model, run[-2:]))
    fit.backtest(SHORT, 2, origins=3, paths=5)
    assert max(lengths) > 100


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


def test_horizon_sets_the_rows_in_a_window():
    task = hs.SDEModule.from_data(hs.SDEDataModule(wide.rhythm([1] * 2)), model="latent", horizon=20).task
    assert task.length * task.assessor.stride == 20
