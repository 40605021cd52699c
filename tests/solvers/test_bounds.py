import numpy as np
import pytest
from scipy.stats import ncx2

import hybridsde as hs
from hybridsde.analysis.paths import grid_for
from hybridsde.model.bounds import FREE, REFLECTED, VANISHING, bounds_of
from hybridsde.solvers.compiled.simulation import Members
from hybridsde.solvers.ensemble import Ensemble
from hybridsde.solvers.schemes import Solver
from tests.particle_cases import REACTIONS, SIR, model_of


def paths(model, start, t, count, solver="builtin"):
    members = Members.at_means(model, np.tile(np.array(start, dtype=float), (count, 1)))
    grid = grid_for(model, np.array(t, dtype=float), np.empty((len(t), 0)))
    return Ensemble(model, Solver.of(solver)).paths(members, grid, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("drift", "noise", "declared", "expected"),
    [
        ({"x": "1 - x"}, {"x": "sqrt(x)"}, [], [VANISHING]),
        ({"x": "-1 - x"}, {"x": "sqrt(x)"}, [], [FREE]),
        ({"x": "1 - x"}, {"x": "sqrt(x + 0.1)"}, [], [FREE]),
        ({"x": "1 - x"}, {"x": "1"}, ["x"], [REFLECTED]),
        ({"x": "y - x", "y": "-y"}, {"x": "x", "y": "1"}, [], [FREE, FREE]),
        ({"x": "y - x", "y": "-y"}, {"x": "x", "y": "y"}, [], [VANISHING, VANISHING]),
        (SIR, REACTIONS, [], [VANISHING, VANISHING, FREE]),
        (SIR, REACTIONS, ["R"], [VANISHING] * 3),
    ],
)
def test_which_states_are_bounded(drift, noise, declared, expected):
    assert bounds_of(model_of(drift, noise, nonnegative=declared), np.zeros((1, 1))).tolist() == expected


@pytest.mark.parametrize("stiff", [False, True])
def test_square_root_noise_that_touches_zero_has_its_exact_distribution(stiff):
    model, count = model_of({"v": "0.04 - v"}, {"v": "0.5*sqrt(v)"}, step=0.02, stiff=stiff), 4000
    found, scale = paths(model, [0.04], [0, 0.5, 1], count)[..., 0], 0.25 * (1 - np.exp(-1)) / 4
    assert found.min() == 0
    levels = np.array([0.3, 0.5, 0.7, 0.9, 0.97])
    shares = (found[:, -1:] < ncx2.ppf(levels, 0.64, 0.04 * np.exp(-1) / scale, scale=scale)).mean(axis=0)
    np.testing.assert_allclose(shares, levels, atol=4 * np.sqrt(0.25 / count))


@pytest.mark.parametrize(("stiff", "count"), [(False, 4000), (True, 1000)])
def test_an_outbreak_from_one_case_dies_out_as_often_as_theory_says(stiff, count):
    found = paths(model_of(SIR, REACTIONS, step=0.1, stiff=stiff), [9999, 1, 0], np.arange(7), count)
    assert found[..., :2].min() == 0
    is_over = found[..., 1] == 0
    assert np.all(is_over[:, 1:] >= is_over[:, :-1])
    # Feller's diffusion, with the growth rate 1 and the variance 3 I.
    assert is_over[:, -1].mean() == pytest.approx(np.exp(-2 / 3 / (1 - np.exp(-6))), abs=4 * np.sqrt(0.25 / count))
    np.testing.assert_allclose(found.sum(axis=-1), 10_000, atol=1)


def test_a_declared_state_with_constant_noise_is_reflected():
    found = paths(model_of({"x": "-x"}, {"x": "1"}, nonnegative=["x"], step=0.02), [0], [0, 4], 4000)[:, -1, 0]
    assert found.min() > 0
    assert found.mean() == pytest.approx(np.sqrt(1 / np.pi), abs=4 * found.std() / np.sqrt(4000))


def test_noise_that_vanishes_at_zero_leaves_a_negative_start_negative():
    assert paths(model_of({"x": "-x"}, {"x": "0.3*x"}, step=0.05), [-1], [0, 1], 50).max() < 0


@pytest.mark.parametrize("solver", ["builtin", "torchsde"])
def test_sources_give_their_covariance(solver):
    law = {"x": "0.4*x*dW_common", "y": "-0.3*y*dW_common + 0.2*y*dW_own + 0.1*y*dW_third"}
    count, model = 4000, model_of({"x": "0", "y": "0"}, law, step=0.05)
    logs = np.log(paths(model, [1, 1], [0, 1], count, solver)[:, -1])
    np.testing.assert_allclose(np.cov(logs.T), [[0.16, -0.12], [-0.12, 0.14]], atol=4 * 0.16 * np.sqrt(2 / count))
    np.testing.assert_allclose(logs.mean(axis=0), [-0.08, -0.07], atol=4 * 0.4 / np.sqrt(count))


def test_a_law_with_sources_is_fitted_printed_and_saved(tmp_path):
    drift = {"x": "1 - x", "y": "1 - y"}
    truth = model_of(drift, {"x": "0.3*x*dW_common", "y": "-0.2*y*dW_common + 0.1*y*dW_own"}, step=0.02)
    series = hs.Series(paths(truth, [1, 1], np.arange(800) * 0.1, 1)[0], dt=0.1, names=["x", "y"])
    law = hs.Physics({"x": "a*x*dW_common", "y": "b*y*dW_common + c*y*dW_own"}, dict.fromkeys("abc"))
    fit = hs.fit(series, model="physics", physics=hs.Physics(drift), noise=law, measurement_sd=0)
    (a, b, c), errors = fit.result.model.values, fit.result.model.errors
    assert np.all(np.abs([abs(a) - 0.3, b * np.sign(a) + 0.2, abs(c) - 0.1]) < 4 * errors)
    assert "b*y dW_common + c*y dW_own" in str(fit)
    assert not fit.diagnose()
    fit.save(tmp_path / "model")
    np.testing.assert_allclose(hs.load(tmp_path / "model").diffusion([2, 3])[0], [[2 * a, 0], [3 * b, 3 * c]])


def test_a_source_must_enter_linearly():
    with pytest.raises(hs.ConfigError, match="a size times one source"):
        model_of({"x": "-x"}, {"x": "x*dW_a + 1"})


def test_a_fit_to_square_root_noise_stays_positive_and_finds_no_jumps():
    rng, v, scale = np.random.default_rng(1), np.full(5000, 0.04), 0.25 * (1 - np.exp(-0.02)) / 4
    for k in range(1, len(v)):
        v[k] = scale * rng.noncentral_chisquare(0.64, v[k - 1] * np.exp(-0.02) / scale)
    fit = hs.fit(series := hs.Series(v, dt=0.02, names=["v"]), noise="state")
    assert fit.simulate([0.04], np.arange(250) * 0.02, paths=100).min() >= 0
    assert fit.forecast(series, 100 + np.arange(100) * 0.02).paths.min() >= 0
    assert "heavy_tails" not in [finding.code for finding in fit.diagnose()]
