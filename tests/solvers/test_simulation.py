import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm, solve_continuous_lyapunov

from hybridsde.datasets.system import System
from hybridsde.solvers.compiled.simulation import Members, TimeGrid, simulate


def paths(model, start, t, count=1, substeps=1, **keys):
    t = np.array(t, dtype=float)
    starts, counts = np.tile(np.array(start, dtype=float), (count, 1)), np.full(len(t) - 1, substeps)
    grid = TimeGrid(t, np.empty((len(t), 0)), counts, **keys)
    return simulate(model, Members.at_means(model, starts), grid, np.random.default_rng(0))


@pytest.mark.parametrize(("scheme", "order"), [("euler", 1), ("rk4", 4)])
def test_order_without_noise(scheme, order):
    model = System({"x": "y", "y": "-sin(x) + cos(3*t)"}, noise=0).model
    exact = solve_ivp(lambda t, h: [h[1], np.cos(3 * t) - np.sin(h[0])], (1, 3), [1, 0], rtol=1e-12, atol=1e-12)
    coarse, fine = (
        np.linalg.norm(paths(model, [1, 0], [1, 3], substeps=n, scheme=scheme)[0, -1] - exact.y[:, -1])
        for n in (40, 80)
    )
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.15)


def test_moments_of_a_linear_system_with_full_noise():
    a, g, count = np.array([[-1.0, 2], [-2, -0.5]]), np.array([[1.0, 0], [0.7, 0.4]]), 40_000
    model = System({"x": "-x + 2*y", "y": "-2*x - 0.5*y"}).model.with_constant_noise(g, "full")
    ends = paths(model, [1, 0], [0, 1], count, substeps=16)[:, -1]
    stationary = solve_continuous_lyapunov(a, -g @ g.T)
    covariance = stationary - expm(a) @ stationary @ expm(a).T
    np.testing.assert_allclose(ends.mean(0), expm(a)[:, 0], atol=4 * np.sqrt(covariance.max() / count))
    np.testing.assert_allclose(np.cov(ends.T), covariance, atol=4 * covariance.max() * np.sqrt(2 / count))


def test_a_diverged_path_is_nan_in_every_state_from_there_on():
    path = paths(System({"x": "x**2", "y": "-y"}, noise=0).model, [1, 1], np.linspace(0, 2, 21), substeps=20)[0]
    assert np.isfinite(path[:10]).all()
    assert np.isnan(path[12:]).all()
