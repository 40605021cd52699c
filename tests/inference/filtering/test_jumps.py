import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from scipy.stats import norm, poisson

import hybridsde as hs
from tests.cases import assert_parameters
from tests.finding_cases import DECAY, jumping, relaxing

TRUTH = {"G[x]": 1, "jump_rate[x]": 0.4, "jump_mean[x]": 0.5, "jump_sd[x]": 1.2}


@pytest.fixture(scope="module")
def series():
    return hs.Series(jumping(np.random.default_rng(0)), dt=0.05)


@pytest.fixture(scope="module")
def fit(series):
    return hs.fit(series, **DECAY, jumps=True, measurement_sd=0)


def test_the_likelihood_and_the_probabilities_are_the_poisson_mixtures(fit, series):
    k, noise, rate, mean, sd = fit.parameters.value
    x, keep, counts = series.values[0][:, 0], np.exp(-0.05 * k), np.arange(8)[:, None]
    left, variance = (1 - keep) / (0.05 * k), noise**2 * (1 - keep**2) / (2 * k)
    sds = np.sqrt(variance + counts * (left * sd) ** 2)
    parts = poisson.pmf(counts, 0.05 * rate) * norm.pdf(x[1:], keep * x[:-1] + counts * left * mean, sds)
    assert fit.log_likelihood == pytest.approx(np.log(parts.sum(axis=0)).sum(), abs=0.02)
    assert np.allclose(fit.jump_probabilities().x[1:], 1 - parts[0] / parts.sum(axis=0), atol=1e-3)
    assert_parameters(fit, TRUTH | {"k": 1}, errors=3)


def test_jumps_are_told_from_measurement_error_and_only_where_they_are():
    rng = np.random.default_rng(3)
    values = np.column_stack([relaxing(rng), jumping(rng)]) + 0.15 * rng.normal(size=(5000, 2))
    values[rng.random(values.shape) < 0.1] = np.nan
    fit = hs.fit(hs.Series(values, dt=0.05, names=["calm", "x"]), jumps=True, degree=1)
    assert_parameters(fit, TRUTH | {"measurement_sd[x]": 0.15}, errors=3)
    assert fit.parameters.value["jump_rate[calm]"] == 0
    assert not fit.jump_probabilities().calm.any()
    assert "dW_x + dJ_x" in str(fit)
    assert "No jumps were found in 'calm'" in str(fit)
    assert fit.diagnose() == []


def test_simulations_and_forecasts_have_the_cumulants_of_the_jumps(fit, series):
    k, noise, rate, mean, sd = fit.parameters.value
    ends = fit.simulate([0], [0, 10], paths=20_000)[:, 1, 0]
    variance, third = (noise**2 + rate * (mean**2 + sd**2)) / (2 * k), rate * (mean**3 + 3 * mean * sd**2) / (3 * k)
    assert ends.mean() == pytest.approx(rate * mean / k, abs=4 * np.sqrt(variance / 20_000))
    assert ends.var() == pytest.approx(variance, rel=0.06)
    assert np.mean((ends - ends.mean()) ** 3) == pytest.approx(third, abs=0.15)
    assert fit.forecast(series, [260], paths=5000).paths.var() == pytest.approx(variance, rel=0.15)
    assert fit.spectrum([0], dt=0).x.iloc[0] == pytest.approx(4 * variance / k)


class Decay(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.k = torch.nn.Parameter(torch.tensor(1.0))

    def forward(self, h):
        return -self.k * h


def test_a_module_with_jumps_is_fitted_and_simulated_as_its_equations_are(series):
    short, module = hs.Series(series.values[0][:600], dt=0.05), {"physics": hs.Physics(Decay(), trainable=True)}
    fit, found = (hs.fit(short, **each, jumps=True, measurement_sd=0) for each in (DECAY, DECAY | module))
    assert (np.abs(found.parameters.value - fit.parameters.value) < 0.2 * fit.parameters.stderr).all()
    k, noise, rate, mean, sd = found.parameters.value
    ends, variance = found.simulate([0], [0, 5], paths=10_000)[:, 1, 0], (noise**2 + rate * (mean**2 + sd**2)) / (2 * k)
    assert ends.mean() == pytest.approx(rate * mean / k, abs=4 * np.sqrt(variance / 10_000))
    assert ends.var() == pytest.approx(variance, rel=0.08)


def test_lightning_trains_by_the_mixtures_likelihood(fit, series):
    data = hs.SDEDataModule(series)
    module = hs.SDEModule.from_data(data, **DECAY, jumps=True, measurement_sd=0)
    batch, assessor = module.assessor.cut(torch.arange(0, 4998, 2)[None], 2), module.assessor
    scores = assessor.scored_paths(module.sde, module.sde.field(), batch, assessor.integrator, None)[1]()
    rows = int((~batch.targets.isnan()).sum())  # a window ends where the held-out rows begin
    assert scores.sum().item() / rows == pytest.approx(fit.log_likelihood / 4999, abs=0.003)


def test_the_smoother_keeps_a_jump_sharp():
    rng = np.random.default_rng(2)
    x = jumping(rng, 3000, sd=3)
    series = hs.Series(x + 0.3 * rng.normal(size=len(x)), dt=0.05)
    smoothed, large = hs.fit(series, **DECAY, jumps=True).smooth(series), np.flatnonzero(np.abs(np.diff(x)) > 2)
    errors = (smoothed.mean[0][:, 0] - x) / smoothed.sd[0][:, 0]
    assert np.std(errors) == pytest.approx(1, abs=0.1)
    assert np.std(errors[np.append(large, large + 1)]) < 1.4


def test_jumps_are_saved_and_refused_where_they_cannot_work(fit, series, tmp_path):
    fit.save(tmp_path)
    loaded = hs.load(tmp_path)
    assert str(loaded) == str(fit)
    assert np.array_equal(loaded.simulate([0], series.t[0]), fit.simulate([0], series.t[0]))
    with pytest.raises(hs.ConfigError, match="builtin"):
        fit.simulate([0], [0, 1], solver="torchsde")
    for options in [{"order": 2}, {"model": "latent"}, {"likelihood": "euler"}]:
        with pytest.raises(hs.ConfigError, match="jumps"):
            hs.fit(series, jumps=True, **options)


def leaping(rng, rate=1.0, jump_rate=0.6, n=400):
    """A run whose jumps come at any time within a step, and then relax as the state does."""
    jumps = (rng.random(10 * n) < jump_rate * 0.005) * rng.normal(0.5, 1.5, 10 * n)
    faded = lfilter([np.exp(-rate * 0.0025)], [1, -np.exp(-rate * 0.005)], jumps)[::10]
    return relaxing(rng, n, 0.05, rate, 0.3) + faded


@pytest.mark.parametrize(("name", "keyword"), [("k", "rate"), ("jump_rate[x]", "jump_rate")])
def test_runs_with_jumps_may_differ(name, keyword):
    truth = {"k": 1, "G[x]": 0.3, "jump_rate[x]": 0.6, "jump_mean[x]": 0.5, "jump_sd[x]": 1.5}
    rng, effects = np.random.default_rng(0), 0.6 * norm.ppf((np.arange(8) + 0.5) / 8)
    own = truth[name] * np.exp(effects)
    series = hs.Series([leaping(rng, **{keyword: value}) for value in own], dt=0.05)
    fit = hs.fit(series, **DECAY, jumps=True, vary=[name], measurement_sd=0)
    assert_parameters(fit, truth | {f"sd[{name}]": effects.std()}, errors=3)
    assert np.abs((fit.run_parameters[name] - own) / fit.run_parameters[f"stderr[{name}]"]).max() < 3.5
