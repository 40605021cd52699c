import itertools

import numpy as np
import pytest
from scipy import stats

import hybridsde as hs
from hybridsde.data.run import runs_of
from hybridsde.inference.likelihoods.transition import TransitionLikelihood
from hybridsde.inference.posterior.potential import Potential
from hybridsde.inference.subsets import Candidates, inclusion
from tests.cases import blurred, coefficients, exact_ou, sampled

pytestmark = pytest.mark.filterwarnings("ignore:The posterior may be wrong")  # the chains here are short
LINEAR = {"degree": 0, "keep": {"x": ["x"]}, "forbid": {"x": ["1"]}}


def assert_moments(row, mean, sd):
    assert abs(row["mean"] - mean) < 4 * sd / np.sqrt(row.ess)
    assert abs(row.sd / sd - 1) < 4 / np.sqrt(min(row.ess, 300))


@pytest.fixture(scope="module")
def series():
    return sampled("van_der_pol", parameters={"mu": 2}, noise=0.3, start=[2, 0], n=1000, dt=0.03)


@pytest.fixture(scope="module")
def whole(series):
    return hs.fit(series).posterior(100, 2, terms="all")


def test_euler_gives_the_conjugate_posterior():
    """On few steps, with flat priors on the coefficient and on G: a Student's t, and an inverse gamma for G²."""
    series = exact_ou(n=16, dt=0.25)
    x, rates = series.values[0][:-1, 0], np.diff(series.values[0][:, 0]) / 0.25
    slope = x @ rates / (x @ x)
    squares, freedom = 0.25 * np.sum((rates - slope * x) ** 2), len(x) - 2
    table = hs.fit(series, likelihood="euler", **LINEAR).posterior(600, 1).summary()
    assert_moments(table.loc["dx: x"], slope, stats.t(freedom).std() * np.sqrt(squares / freedom / (0.25 * x @ x)))
    variance = stats.invgamma(freedom / 2, scale=squares / 2)
    assert_moments(table.loc["G[x]"], mean := variance.expect(np.sqrt), np.sqrt(variance.mean() - mean**2))


def test_a_prior_and_a_bound_are_honoured():
    series = exact_ou(n=2000)
    free = hs.fit(series, model="physics", physics=hs.Physics({"x": "-k*x"}, {"k": None})).parameters.loc["k"]
    precision = free.stderr**-2 + 0.1**-2
    mean, sd = (free.value / free.stderr**2 + 1.4 / 0.1**2) / precision, precision**-0.5
    physics = hs.Physics({"x": "-k*x"}, {"k": (1.4, 0.1)}, bounds={"k": (mean - sd / 2, None)})
    posterior = hs.fit(series, model="physics", physics=physics).posterior(500, 1)
    cut = stats.truncnorm(-0.5, np.inf, mean, sd)
    assert_moments(posterior.summary().loc["k"], cut.mean(), cut.std())
    assert posterior.samples.k.min() > mean - sd / 2


def test_the_filters_posterior_matches_its_standard_errors():
    fit = hs.fit(blurred(exact_ou(n=500, dt=0.2), 0.3), likelihood="filter", measurement_sd=0.3, **LINEAR)
    table = fit.posterior(150, 1).summary()
    assert list(table.index) == ["dx: x", "G[x]"]
    assert_moments(table.loc["dx: x"], *fit.terms.iloc[0, 2:])


@pytest.mark.parametrize(
    "options",
    [
        {"noise": "full"},
        {"noise": "scalar", "physics": hs.Physics({"x": "a*y", "y": "-a*x"}, {"a": (1, 0.1)})},
        {"physics": hs.Physics({"x": "a*tanh(y/a)"}, {"a": (30, 3)}, bounds={"a": (20, 35)})},
        {"noise": hs.Physics({"y": "q*exp(r*x)"}, {"q": None, "r": None})},
    ],
    ids=["full", "linear physics", "curved physics", "law"],
)
def test_the_gradient_matches_finite_differences(series, options):
    model = hs.fit(series, likelihood="trapezoid", **options).result.model
    potential = Potential(model, TransitionLikelihood(model, runs_of(series, "xy", ""), "trapezoid").density(model))
    z = np.random.default_rng(0).normal(size=len(model.values))
    slopes = [(potential(z + e)[0] - potential(z - e)[0]) / 2e-4 for e in 1e-4 * np.eye(len(z))]
    assert potential(z)[1] == pytest.approx(slopes, abs=1e-4)
    assert np.linalg.norm(potential.root, axis=1)[-1] == pytest.approx(np.linalg.norm(model.root[-1]), rel=0.1)


def test_the_steps_are_folded_away_when_the_noise_is_constant(series):
    model = hs.fit(series).result.model
    assert TransitionLikelihood(model, runs_of(series, "xy", ""), "euler").density(model).residuals.shape == (2, 5)


def test_inclusion_matches_a_sum_over_all_subsets():
    rng = np.random.default_rng(1)
    columns = rng.normal(size=(30, 7))
    columns[:, 1] = columns[:, 0] + 0.2 * columns[:, 1]  # a close call
    target, penalties = columns[:, :2].mean(axis=1) + 0.5 * columns[:, 4] + rng.normal(size=30), np.linspace(4, 7, 7)
    marks = np.array(list(itertools.product([False, True], repeat=7)))
    misfits = [np.sum((target - columns[:, m] @ np.linalg.lstsq(columns[:, m], target)[0]) ** 2) for m in marks]
    weights = np.exp(-(misfits + marks @ penalties) / 2)
    found = inclusion(Candidates(columns, penalties, np.ones(7), columns[:, :0]), target)
    assert found == pytest.approx(weights @ marks / weights.sum(), abs=2e-3)
    assert 0.1 < found[0] < 0.9


@pytest.mark.parametrize("statistic", ["mean", "median"])
def test_the_whole_library_leads_back_to_the_true_terms(whole, statistic):
    table = whole.summary()
    assert set(table.index[table.inclusion > 0.5]) == {"dx: y", "dy: x", "dy: y", "dy: x**2*y"}
    assert set(coefficients(whole.sparse(statistic))) == {("x", "y"), ("y", "x"), ("y", "y"), ("y", "x**2*y")}


def test_draws_are_saved_and_feed_a_forecast(series, whole, tmp_path):
    hs.Fit(whole.result).save(tmp_path)
    loaded, far = hs.load(tmp_path), hs.Series([[6, 6]], dt=1)
    assert loaded.posterior().samples.equals(whole.samples)
    # Far from the data, the terms that selection leaves out are very uncertain.
    selected, drawn = (loaded.forecast(far, [1e-3], posterior=flag).paths.std(axis=0) for flag in (False, True))
    assert drawn[0, 0] > 1.5 * selected[0, 0]


def test_plots_and_export(whole):
    assert len(whole.plot_corner(["dy: y", "dy: x**2*y"]).axes[2].collections) == 1
    assert [len(axes.lines) for axes in whole.plot_trace().axes[::2]] == [2] * 8
    with pytest.raises(hs.ConfigError, match="Did you mean 'dy: y'"):
        whole.plot_trace("dy:y")
    pytest.importorskip("arviz")
    assert np.array_equal(whole.to_arviz().posterior["dy: y"], whole.samples["dy: y"].unstack())


def test_short_chains_are_doubted_and_seeded():
    fit = hs.fit(exact_ou(n=1000))
    with pytest.warns(hs.FitWarning, match="effective draws"):
        first = fit.posterior(10, 1, seed=3)
    assert fit.posterior(10, 1, seed=3).samples.equals(first.samples)


def test_what_is_refused(lorenz_fit, series, tmp_path):
    lorenz_fit.save(tmp_path)
    loaded = hs.load(tmp_path)
    with pytest.raises(hs.DataError, match="series="):
        loaded.posterior(20)
    with pytest.raises(hs.DataError, match="not the data"):
        loaded.posterior(20, series=hs.Series(np.random.default_rng(0).normal(size=(50, 3)), dt=1))
    with pytest.raises(hs.ConfigError, match="no posterior draws"):
        hs.fit(series).forecast(series, [40], posterior=True)
    with pytest.raises(hs.ConfigError, match="at least 10"):
        lorenz_fit.posterior(0)
