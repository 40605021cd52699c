"""The filter against a dense Gaussian over all rows of a linear SDE, and against finite differences."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.linalg import expm, solve_continuous_lyapunov

from hybridsde.data.run import Run
from hybridsde.datasets.system import System
from hybridsde.inference.filtering.guess import Guess, NoiseForm
from hybridsde.inference.filtering.likelihood import Likelihood
from hybridsde.model.model import Model
from hybridsde.model.noise import Noise
from hybridsde.solvers.compiled.filter import WIDE_PRIOR, Lanes, Moments
from hybridsde.solvers.filter_inputs import filter_inputs
from hybridsde.solvers.smoother import filtered, plain_filter, smoothed
from tests.cases import lorenz

A, G, SD = np.array([[-0.5, 2], [-2, -1]]), np.array([[0.8, 0], [0.3, 0.6]]), np.array([0.3, 0.2])
LINEAR = replace(
    System({"x": "-0.5*x + 2*y", "y": "-2*x - y"}).equations,
    noise=replace(Noise.of(G, "full"), measurement_sd=SD),
    step=0.002,
)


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


def guess_of(equations, kind, noise):
    d = len(equations.noise.amplitude)
    form = NoiseForm(kind, np.ones(d, dtype=bool), np.full(d, np.nan))
    return Guess(
        equations.drift,
        np.ones(len(equations.values), bool),
        equations.values,
        form,
        np.array(noise),
        equations.extent,
        np.array(noise),
    )


def test_the_likelihood_is_the_exact_one_of_a_linear_sde(run):
    mean, covariance = dense(run)
    covariance, y = covariance + np.diag(np.tile(SD**2, len(run))), run.values.ravel()
    seen = np.flatnonzero(~np.isnan(y))
    whole, first = (stats.multivariate_normal(mean[i], covariance[np.ix_(i, i)]).logpdf(y[i]) for i in (seen, seen[:2]))
    guess = guess_of(LINEAR, "full", [*G.diagonal() ** 2, *SD**2, G[1, 0] / G[1, 1]])
    (twice,) = Likelihood(filter_inputs([run, run], LINEAR.drift.variables, 0.002, True)).deviances([guess])
    assert twice == pytest.approx(-4 * (whole - first), rel=1e-5)


def test_the_smoother_is_the_exact_conditional(run):
    (mean, covariance), y = dense(run), run.values.ravel()
    seen = ~np.isnan(y)
    gain = covariance[:, seen] @ np.linalg.inv((covariance + np.diag(np.tile(SD**2, len(run))))[np.ix_(seen, seen)])
    found_mean, found_covariance = smoothed(filtered(Model(LINEAR), [run, run]))
    np.testing.assert_allclose(found_mean.ravel(), np.tile(mean + gain @ (y - mean)[seen], 2), atol=1e-5)
    expected = (covariance - gain @ covariance[seen]).diagonal()
    np.testing.assert_allclose(np.einsum("kii->ki", found_covariance).ravel(), np.tile(expected, 2), rtol=1e-4)


def test_the_numpy_filter_equals_the_compiled_one(run):
    equations = replace(System({"x": "y", "y": "-4*sin(x) - y + cos(t)"}).equations, noise=LINEAR.noise, step=0.1)
    model, moments = Model(equations), Moments.empty(len(run), 2)
    lanes = Lanes(*(part[None] for part in (equations.values, G @ G.T, SD**2, *equations.extent)))
    plain_filter(model, lanes, filter_inputs([run], model.variables, 0.1, True), moments)
    for found, expected in zip(moments, filtered(model, [run]), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("terms", ["true", "many"])
def test_the_gradient_matches_central_differences(terms):
    series = lorenz(n=300, dt=0.03)
    values = series.values[0] + 0.5 * np.random.default_rng(0).normal(size=(300, 3))
    extra = " + 1e-4*(1 + x*x + y*y + z*z + y*z + sin(x) + abs(y) + cos(t) + tanh(z))" * (
        terms == "many"
    )  # two threads
    rows = {"x": "9*(y - x)", "y": "x*(27 - z) - y", "z": "x*y - 3*z"}
    equations = System({state: row + extra for state, row in rows.items()}).equations
    guess = guess_of(equations, "diagonal", [2, 1, 3, 0.2, 0.3, 0.4])
    likelihood = Likelihood(
        filter_inputs([Run(series.t[0], values, np.empty((300, 0)))], equations.drift.variables, 0.01, True)
    )
    quadratic = likelihood.quadratic(guess)
    steps = np.diag(1e-3 / np.linalg.norm(quadratic.design, axis=0))
    up, down = (likelihood.deviances([guess.moved(sign * step) for step in steps]) for sign in (1, -1))
    np.testing.assert_allclose(-2 * quadratic.target @ quadratic.design @ steps, (up - down) / 2, rtol=1e-3, atol=1e-6)
    assert quadratic.deviance == pytest.approx(likelihood.deviances([guess])[0])
