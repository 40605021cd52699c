"""The filter against a dense Gaussian over all rows of a linear SDE, and against finite differences."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.linalg import expm, solve_continuous_lyapunov

from hybridsde.data.run import Run
from hybridsde.datasets.system import System
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.inference.optimiser import NoiseScales
from hybridsde.model.sensors import Sensors
from hybridsde.solvers.schedule import WIDE_PRIOR
from hybridsde.solvers.smoother import filtered, smoothed
from tests.cases import lorenz

A, G, SD = np.array([[-0.5, 2], [-2, -1]]), np.array([[0.8, 0], [0.3, 0.6]]), np.array([0.3, 0.2])


def measured(rows, amplitude, sds, step):
    model = System(rows).model.with_constant_noise(amplitude, "full")
    sensors = Sensors.direct(model.variables, [None] * len(sds))
    return replace(model.with_parts(observation=sensors).with_values(sensors, sds), step=step)


LINEAR = measured({"x": "-0.5*x + 2*y", "y": "-2*x - y"}, G, SD, 0.002)


@pytest.fixture(scope="module")
def run():
    """Uneven, with missing cells and a missing row."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(25, 2)) * 0.6
    values[[3, 7, 8, 15], [0, 1, 0, 1]] = values[11] = np.nan
    return Run(np.cumsum(rng.uniform(0.05, 0.4, 25)), values, np.empty((25, 0)))


def dense(run):
    """The mean and covariance of all states, the first row's prior being the filter's."""
    stationary, first = solve_continuous_lyapunov(A, -G @ G.T), WIDE_PRIOR**2 * np.eye(2)
    flows = [expm(A * (t - run.t[0])) for t in run.t]
    own = [stationary + flow @ (first - stationary) @ flow.T for flow in flows]
    rows = range(len(run))
    blocks = [[expm(A * (run.t[i] - run.t[j])) @ own[j] if i >= j else None for j in rows] for i in rows]
    covariance = np.block([[blocks[i][j] if i >= j else blocks[j][i].T for j in rows] for i in rows])
    return np.concatenate([flow @ run.values[0] for flow in flows]), covariance


def test_the_likelihood_is_the_exact_one_of_a_linear_sde(run):
    mean, covariance = dense(run)
    covariance, y = covariance + np.diag(np.tile(SD**2, len(run))), run.values.ravel()
    seen = np.flatnonzero(~np.isnan(y))
    whole, first = (stats.multivariate_normal(mean[i], covariance[np.ix_(i, i)]).logpdf(y[i]) for i in (seen, seen[:2]))
    (twice,) = FilterLikelihood(LINEAR, [run, run]).deviances(LINEAR, LINEAR.repeated(1))
    assert twice == pytest.approx(-4 * (whole - first), rel=1e-5)


def test_the_smoother_is_the_exact_conditional(run):
    (mean, covariance), y = dense(run), run.values.ravel()
    seen = ~np.isnan(y)
    gain = covariance[:, seen] @ np.linalg.inv((covariance + np.diag(np.tile(SD**2, len(run))))[np.ix_(seen, seen)])
    found_mean, found_covariance = smoothed(filtered(LINEAR, [run, run]))
    np.testing.assert_allclose(found_mean.ravel(), np.tile(mean + gain @ (y - mean)[seen], 2), atol=1e-5)
    expected = (covariance - gain @ covariance[seen]).diagonal()
    np.testing.assert_allclose(np.einsum("kii->ki", found_covariance).ravel(), np.tile(expected, 2), rtol=1e-4)


@pytest.mark.parametrize("terms", ["true", "many"])
def test_the_gradient_matches_central_differences(terms):
    series = lorenz(n=300, dt=0.03)
    values = series.values[0] + 0.5 * np.random.default_rng(0).normal(size=(300, 3))
    extra = " + 1e-4*(1 + x*x + y*y + z*z + y*z + sin(x) + abs(y) + cos(t) + tanh(z))" * (
        terms == "many"
    )  # two threads
    rows = {"x": "9*(y - x)", "y": "x*(27 - z) - y", "z": "x*y - 3*z"}
    rows = {state: row + extra for state, row in rows.items()}
    model = measured(rows, np.diag(np.sqrt([2, 1, 3])), np.sqrt([0.2, 0.3, 0.4]), 0.01)
    likelihood, space = FilterLikelihood(model, [Run(series.t[0], values, np.empty((300, 0)))]), model.space
    quadratic = likelihood.quadratic(model, NoiseScales().units(space, model.values))
    steps = np.diag(1e-3 / np.linalg.norm(quadratic.design, axis=0))
    up, down = (likelihood.deviances(model, space.unsquared(space.squared(model.values) + s * steps)) for s in (1, -1))
    np.testing.assert_allclose(-2 * quadratic.target @ quadratic.design @ steps, (up - down) / 2, rtol=1e-3, atol=1e-6)
    assert quadratic.deviance == pytest.approx(likelihood.deviances(model, model.repeated(1))[0])
