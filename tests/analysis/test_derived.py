import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import signal

import hybridsde as hs
from hybridsde.analysis.derived.passage import mean_passage_times
from tests.cases import FINDINGS, blurred, exact_ou, sampled
from tests.finding_cases import DOUBLE_WELL, filmed, heated, true_passage_time

DECAY = hs.Physics({"x": "-k*x"}, {"k": None})


@pytest.fixture(scope="module")
def well():
    return hs.fit(DOUBLE_WELL.sample())


@pytest.fixture(scope="module")
def relaxation():
    return hs.fit(blurred(exact_ou(n=3000, dt=0.2), 0.2), model="physics", physics=DECAY)


def test_a_double_well_has_its_fixed_points_and_barrier(well):
    table, (a, b) = well.fixed_points(), well.terms.coefficient
    assert list(table.stability) == ["stable", "unstable", "stable"]
    assert np.allclose(table.x, np.sqrt(-a / b) * np.array([-1, 0, 1]), atol=1e-9)
    assert np.allclose(np.concatenate(table.eigenvalues), [-2 * a, a, -2 * a])
    place, height = well.derive("sqrt(-`dx: x` / `dx: x**3`)"), well.derive("-`dx: x`**2 / (4*`dx: x**3`)")
    assert table.x_stderr[2] == pytest.approx(place.stderr, rel=0.1)
    assert table.barrier[0] == pytest.approx(height.value)
    assert table.barrier_stderr[0] == pytest.approx(height.stderr, rel=0.1)
    assert abs(height.value - 0.25) < 3 * height.stderr
    assert list(well.fixed_points({"x": (0.5, 9)}).stability) == ["stable"]


def test_lorenz_has_three_saddles(lorenz_fit):
    table = lorenz_fit.fixed_points()
    truth = [[-(72**0.5), -(72**0.5), 27], [0, 0, 0], [72**0.5, 72**0.5, 27]]
    assert np.all(
        np.abs(table[["x", "y", "z"]].to_numpy() - truth) <= 4 * table.filter(like="stderr").to_numpy() + 1e-9,
        axis=None,
    )
    assert set(table.stability) == {"saddle"}


def test_fixed_points_do_not_depend_on_units(well):
    series = hs.Series(1e-7 * DOUBLE_WELL.sample().values[0], dt=50)
    assert np.allclose(hs.fit(series).fixed_points().x / 1e-7, well.fixed_points().x, atol=1e-6)


def test_a_flat_well_is_one_stable_point():
    fit = hs.fit(sampled({"x": "-x**3"}, dt=0.05), model="physics", physics=hs.Physics({"x": "-k*x**3"}, {"k": None}))
    assert fit.fixed_points()[["x", "x_stderr", "stability"]].to_numpy().tolist() == [[0, 0, "stable"]]


def test_a_fixed_point_follows_the_input():
    fit = hs.fit(heated(np.random.default_rng(0), late=0))
    (row,) = fit.fixed_points(inputs={"u": 3}).itertuples()
    assert abs(row.x - 3) < 4 * row.x_stderr
    with pytest.raises(hs.ConfigError, match="inputs"):
        fit.fixed_points()


def test_a_random_walk_has_no_isolated_point_no_mean_passage_time_and_says_so():
    fit = hs.fit(sampled({"x": "0"}, substeps=1))
    assert "No drift was found for 'x'" in str(fit)
    with pytest.warns(hs.FitWarning, match="whole curve"):
        assert fit.fixed_points().empty
    with pytest.warns(hs.FitWarning, match="infinite"):
        assert fit.passage_time(0, 1).value == np.inf


def test_the_passage_time_is_the_double_integral_in_both_directions(well):
    (a, b), noise = well.terms.coefficient, well.parameters.value["G[x]"]
    found = well.passage_time(-1, 1)
    assert found.value == pytest.approx(
        true_passage_time(lambda x: a * x**2 / 2 + b * x**4 / 4, noise, -1, 1), rel=1e-3
    )
    assert found.low < true_passage_time(lambda x: x**2 / 2 - x**4 / 4, 0.7, -1, 1) < found.high
    assert well.passage_time(1, {"x": -1}).value == pytest.approx(found.value)


@pytest.mark.parametrize("variance", [1e-12, 1e-2, 1])
def test_a_constant_drift_takes_distance_over_speed_however_weak_the_noise(variance):
    ones = np.ones((1, 400))
    assert mean_passage_times(0.1 * ones[0], 2 * ones, variance * ones, 390) == pytest.approx(0.5, rel=1e-4)


def test_a_simulated_passage_time_agrees_with_quadrature():
    """y does not act on x, so x's passages are those of a lone state."""
    fit = hs.fit(sampled({"x": "-x", "y": "x - y"}, n=8000, dt=0.05), degree=1)
    exact = true_passage_time(lambda x: fit.terms.coefficient[0] * x**2 / 2, fit.parameters.value["G[x]"], 0, 1)
    found = fit.passage_time([0, 0], {"x": 1})
    assert found.value == pytest.approx(exact, rel=0.12)  # three standard errors of 1,000 paths
    assert found.low < true_passage_time(lambda x: -(x**2) / 2, 1, 0, 1) < found.high < 1.6 * found.value
    with pytest.raises(hs.ConfigError, match="one level"):
        fit.passage_time([0, 0], 1)


def test_a_relaxation_has_its_aliased_spectrum(relaxation):
    (k, noise, sd), f = relaxation.parameters.value, np.linspace(0, 2.5, 9)
    keep = np.exp(-0.2 * k)
    aliased = 0.4 * (noise**2 / (2 * k) * (1 - keep**2) / np.abs(1 - keep * np.exp(0.4j * np.pi * f)) ** 2 + sd**2)
    found = relaxation.spectrum(f)
    assert np.allclose(found.x, aliased, rtol=1e-9)
    assert np.all((found.x_low < found.x) & (found.x < found.x_high))
    assert np.allclose(relaxation.spectrum(10 * f, dt=0).x, 2 * noise**2 / (k**2 + (20 * np.pi * f) ** 2))
    with pytest.raises(hs.ConfigError, match="dt=0"):
        relaxation.spectrum([3])


def test_an_exposure_dims_the_spectrum_as_in_the_data():
    series = filmed(np.random.default_rng(0), exposure=1, n=4000)
    fit = hs.fit(series, model="physics", physics=DECAY, exposure=1, measurement_sd=0)
    f, power = signal.welch(series.values[0][:, 0], 1 / 0.3, nperseg=32, detrend=False)
    assert np.allclose(fit.spectrum(f[2:-1]).x, power[2:-1], rtol=0.27)  # four standard errors of 250 segments


def test_a_simulated_spectrum_is_welchs_of_the_fits_paths(well):
    paths = well.simulate([1], 0.05 * np.arange(40_000), paths=16)[..., 0]
    f, power = signal.welch(paths, 20, nperseg=2048, detrend=False)
    rows = [5, 20, 100, 800]
    found = well.spectrum(f[rows])
    assert np.allclose(found.x, power.mean(axis=0)[rows], rtol=0.2)  # each errs by 4%
    assert np.all((found.x_low < found.x) & (found.x_high < 1.6 * found.x))


def test_derive_takes_parameters_by_name_and_refuses_others(relaxation):
    (k, error), found = relaxation.parameters.loc["k"], relaxation.derive("log(2)/k")
    assert found == pytest.approx((np.log(2) / k, np.log(2) * error / k**2))
    assert relaxation.derive("G[x]**2/(2*k)").value == pytest.approx(0.5, rel=0.15)
    with pytest.raises(hs.ConfigError, match="Unknown name"):
        relaxation.derive("1/q")
    with pytest.warns(hs.FitWarning, match="far from linear"):
        relaxation.derive(f"1/(k - {k - error})")


@pytest.mark.filterwarnings(FINDINGS)
def test_a_network_has_fixed_points_a_passage_time_and_a_spectrum():
    fit = hs.fit(DOUBLE_WELL.sample(), model="neural", trainer={"max_steps": 2})
    table = fit.fixed_points({"x": (-1.5, 1.5)})
    assert np.all(np.abs(table.x - [-1, 0, 1]) < 4 * table.x_stderr)
    found = fit.passage_time(-1, 1)
    assert found.low < true_passage_time(lambda x: x**2 / 2 - x**4 / 4, 0.7, -1, 1) < found.high
    assert fit.spectrum([2]).x.iloc[0] == pytest.approx(2 * 0.49 / (4 * np.pi) ** 2, rel=0.2)
    assert abs(fit.log_likelihood - hs.fit(DOUBLE_WELL.sample()).log_likelihood) < 15


def test_several_states_have_no_potential(lorenz_fit):
    with pytest.raises(hs.ConfigError, match="phase"):
        lorenz_fit.plot("potential", Figure().subplots())
