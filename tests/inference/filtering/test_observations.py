"""What a column measures, and the family of its error."""

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import minimize
from scipy.signal import lfilter

import hybridsde as hs
from tests.cases import FINDINGS, LORENZ_TERMS, assert_parameters, assert_recovers, coefficients, lorenz
from tests.observed_cases import MEASURE, filmed, growth, relaxing, unknown, wandering, with_outliers

LOG_DENSITIES = {
    "normal": lambda y, mean, sd: stats.norm.logpdf(y, mean, sd),
    "proportional": lambda y, mean, sd: stats.norm.logpdf(y, mean, sd * mean),
    "lognormal": lambda y, mean, sd: stats.lognorm.logpdf(y, sd, scale=mean),
    "student": lambda y, mean, sd, dof: stats.t.logpdf(y, dof, mean, sd),
    "contaminated": lambda y, mean, sd, share, wide: np.log(
        (1 - share) * stats.norm.pdf(y, mean, sd) + share * stats.norm.pdf(y, mean, np.hypot(sd, wide))
    ),
    "poisson": lambda y, mean: stats.poisson.logpmf(y, mean),
    "negative_binomial": lambda y, mean, alpha: stats.nbinom.logpmf(y, 1 / alpha, 1 / (1 + alpha * mean)),
}


@pytest.mark.parametrize("error", MEASURE)
def test_the_likelihood_of_an_ode_is_that_of_its_closed_form(error):
    case = growth(error, seed=1)
    fit = case.fit()
    assert_parameters(fit, case.truth)
    values = fit.parameters.value
    mean = values["K"] / (1 + (values["K"] / values["n0"] - 1) * np.exp(-values["r"] * case.series.t[0]))
    expected = LOG_DENSITIES[error](case.series.values[0][:, 0], mean, *values.drop(list(case.truth))).sum()
    assert fit.log_likelihood == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("error", MEASURE)
def test_an_sde_is_recovered_under_each_error(error):
    case = wandering(error, seed=1, rows=3000)
    assert_parameters(case.fit(), case.truth)


@pytest.mark.filterwarnings(FINDINGS)
@pytest.mark.parametrize("seed", [0, 2, 55])
def test_a_faint_signal_in_counts_does_not_end_without_noise(seed):
    """These records have another optimum at G = 0, whose standard errors are tiny."""
    case = wandering("negative_binomial", seed)
    assert_parameters(case.fit(likelihood="filter"), case.truth)


def test_sparse_counts_are_fitted_and_forecast_as_counts(tmp_path):
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.exp(relaxing(rng, 3000, 0.1, 0.5, 0.6)))
    series, physics = hs.Series(counts, dt=0.1, names=["cases"]), unknown({"x": "-k*x"}, "k")
    given = {"observe": {"cases": "exp(x)"}, "error": "poisson", "likelihood": "filter"}
    fit = hs.fit(series, model="physics", physics=physics, **given)
    assert np.mean(counts == 0) > 0.3
    assert_parameters(fit, {"k": 0.5, "G[x]": 0.6})
    fit.save(tmp_path)
    drawn = hs.load(tmp_path).forecast(series, [320.0], paths=4000).paths[:, 0, 0]
    assert drawn.min() == 0 and not np.any(drawn % 1)
    assert np.mean(drawn == 0) == pytest.approx(np.mean(counts == 0), abs=0.05)


def test_the_likelihood_of_a_sum_of_states_is_the_dense_gaussian():
    rng, t = np.random.default_rng(0), 0.2 * np.arange(500)
    total = relaxing(rng, 500, 0.2, 0.2, 1) + relaxing(rng, 500, 0.2, 2, 3) + 0.5 * rng.normal(size=500)
    fit = hs.fit(
        hs.Series(total, t=t, names=["total"]),
        model="physics",
        physics=hs.Physics({"slow": "-0.2*slow", "fast": "-2*fast"}),
        observe={"total": "slow + fast"},
        initial={"slow": (0, 1.5), "fast": (0, 1.5)},
    )
    values = fit.parameters.value
    covariance = values["measurement_sd[total]"] ** 2 * np.eye(len(t))
    for rate, noise in [(0.2, values["G[slow]"]), (2, values["G[fast]"])]:
        stationary = noise**2 / (2 * rate)
        covariance += stationary * np.exp(-rate * np.abs(t - t[:, None]))
        covariance += (1.5**2 - stationary) * np.exp(-rate * (t + t[:, None]))
    assert fit.log_likelihood == pytest.approx(stats.multivariate_normal.logpdf(total, cov=covariance), abs=0.1)


def test_contaminated_errors_give_the_terms_the_sensors_sd_and_the_outliers():
    series, is_gross = with_outliers(lorenz(n=1000, dt=0.01), 0.02, seed=0)
    fit = hs.fit(series, error="contaminated", degree=2)
    assert_recovers(fit, LORENZ_TERMS)
    sds = 0.01 * lorenz(n=1000, dt=0.01).values[0].std(axis=0)
    assert_parameters(fit, {f"measurement_sd[{name}]": sd for name, sd in zip("xyz", sds, strict=True)})
    assert_parameters(fit, {f"outlier_share[{name}]": 0.02 for name in "xyz"})
    listed = fit.outliers()
    hits = is_gross[np.searchsorted(series.t[0], listed.t), list(map(series.names.index, listed.column))]
    assert hits.all() and len(hits) >= 0.9 * is_gross.sum()


@pytest.mark.parametrize(("share", "option"), [(0.25, 0.25), (1, 1), (0.5, "fit")])
def test_an_exposure_leaves_the_rate_and_the_noise_unbiased(share, option):
    fit = hs.fit(filmed(share, seed=0), degree=1, exposure=option)
    assert_recovers(fit, {("x", "x"): -56})
    assert_parameters(fit, {"G[x]": 1} | ({"exposure": share} if option == "fit" else {}))


@pytest.mark.filterwarnings(FINDINGS)
def test_without_the_exposure_the_rate_is_too_slow():
    assert coefficients(hs.fit(filmed(1, seed=0), degree=1))["x", "x"] > -48


def test_a_parameter_of_both_drift_and_noise_is_known_from_both():
    series = hs.Series(relaxing(np.random.default_rng(0), 3000, 0.05, 2 / 4, np.sqrt(2 / 4)), dt=0.05, names=["x"])
    physics = unknown({"x": "-2*x/friction"}, "friction")
    law = hs.Physics({"x": "sqrt(2/friction)"})
    shared = hs.fit(series, model="physics", physics=physics, noise=law, measurement_sd=0)
    assert_parameters(shared, {"friction": 4})
    assert shared.parameters.stderr["friction"] == pytest.approx(4 * np.sqrt(2 / 3000), rel=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"error": "poisson"}, "whole and not negative"),
        ({"error": "lognormal"}, "needs positive values"),
        ({"error": "cauchy"}, "student"),
        ({"exposure": 2}, "share of a step"),
        ({"observe": {"y": "x"}}, "column in observe"),
        ({"observe": {"x": "2"}}, "only physics can say"),
        ({"initial": {"t": 0}}, "no state"),
        ({"initial": {"y": 1}}, "In initial"),
        ({"initial": {"x": "x"}}, "uses a state"),
        ({"vary": ["G[x]"]}, "runs"),
    ],
)
def test_what_cannot_be_is_refused_with_its_cause(options, message):
    series = hs.Series(relaxing(np.random.default_rng(0), 200, 0.1, 1, 1), dt=0.1, names=["x"])
    with pytest.raises((hs.ConfigError, hs.DataError), match=message):
        hs.fit(series, **options)


@pytest.mark.parametrize(("begin", "initial", "first"), [(1, {"x": 0}, 0), (1, {"x": 0}, 0.005), (12, {}, 0)])
def test_a_proportional_error_may_start_from_zero(begin, initial, first):
    """The estimates are those of the rows after the zeros, which say nothing of the rate or of the error."""
    t = np.arange(100) * 0.2
    x = 5 * -np.expm1(-0.7 * np.maximum(t - begin, 0)) * (1 + 0.05 * np.random.default_rng(0).normal(size=100))
    later, x[0] = t > begin, first

    def deviance(values):
        mean = values[1] * -np.expm1(-values[0] * (t[later] - begin))
        return -stats.norm.logpdf(x[later], mean, values[2] * mean).sum()

    expected = minimize(deviance, [0.7, 5, 0.05], method="Nelder-Mead").x
    series = hs.Series(x, t=t, inputs={"u": 1.0 * (t >= begin)})
    physics = unknown({"x": "k*(top*u - x)"}, "k", "top")
    fit = hs.fit(series, model="physics", physics=physics, error="proportional", noise="none", initial=initial)
    assert np.abs((fit.parameters.value - expected) / fit.parameters.stderr).max() < 0.3
    assert fit.diagnose() == []
    assert np.isfinite(fit.smooth(series).mean[0]).all()


@pytest.mark.parametrize("step", [0.01, 60, 86_400])
def test_initial_values_on_another_clock_are_refused(step):
    x = np.exp(-0.1 * np.arange(40)) + 0.01 * np.random.default_rng(0).normal(size=40)
    stamped, t = hs.Series(x, t=1.7e9 + step * np.arange(40)), step * np.arange(40)
    options = {"model": "physics", "physics": unknown({"x": "-k*x"}, "k"), "initial": {"t": 0, "x": 1}}
    with pytest.raises(hs.DataError, match=r"initial\.t on the clock"):
        hs.fit(stamped, **options)
    if step < 1:
        with pytest.raises(hs.DataError, match=r"initial\.t on the clock"):
            hs.fit(hs.Series(x, t=t), **options).smooth(stamped)


@pytest.mark.parametrize("level", [0.002, 2000])
def test_a_network_learns_under_a_lognormal_error_in_any_units(level):
    rng = np.random.default_rng(0)
    u = np.repeat(rng.normal(size=60), 7)
    x = 20 + lfilter([0, 1 - np.exp(-0.2)], [1, -np.exp(-0.2)], 3 * u + 3 * rng.normal(size=420))
    series = hs.Series(level * x * rng.lognormal(0, 0.01, 420), dt=0.2, inputs={"u": u})
    drift = hs.fit(series, model="neural", error="lognormal").drift(level * x, inputs={"u": u})[:, 0] / level
    assert np.std(drift - (20 - x + 3 * u)) < 0.25 * np.std(20 - x + 3 * u)
