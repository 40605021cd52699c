"""The shortcuts that make many states or many candidates cheap, against the plain computations."""

import tracemalloc
from itertools import combinations

import numpy as np
import pytest

import hybridsde as hs
from hybridsde.data.increments import Increments
from hybridsde.data.run import Run
from hybridsde.datasets.system import System
from hybridsde.inference.least_squares import independent
from hybridsde.inference.quadrature import log_volume
from hybridsde.inference.subsets import Candidates, search


def lorenz96_jacobian(x):
    i, jacobian = np.arange(len(x)), -np.eye(len(x))
    jacobian[i, (i + 1) % len(x)], jacobian[i, i - 2] = x[i - 1], -x[i - 1]
    jacobian[i, i - 1] = np.roll(x, -1) - x[i - 2]
    return jacobian


def test_the_volume_of_many_states_matches_every_determinant_in_little_memory():
    d, n, dt = 80, 2000, 0.01
    system = System("lorenz96", {"forcing": 8}, start=8, size=d, n=n, dt=dt, burn_in=5, substeps=1)
    series = system.sample()
    increments = Increments.along([Run(series.t[0], series.values[0], np.empty((n, 0)))])
    tracemalloc.start()
    found = log_volume(system.model, increments, "trapezoid")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    exact = np.mean([np.linalg.slogdet(np.eye(d) - lorenz96_jacobian(x) * dt / 2)[1] for x in series.values[0][1:]])
    assert 2 * n * abs(found - (exact - d * np.log(dt) / 2)) < 0.5  # in −2 ln L
    assert peak < 8 * n * d * d / 3  # a third of all the Jacobians


def test_a_ring_of_many_linear_states_is_recovered():
    d, rng = 40, np.random.default_rng(0)
    rates, x = -np.eye(d) + 0.8 * np.roll(np.eye(d), 1, axis=1), np.zeros((4000, d))
    for k in range(1, len(x)):
        x[k] = x[k - 1] + 0.1 * rates @ x[k - 1] + np.sqrt(0.1) * rng.normal(size=d)
    fit = hs.fit(hs.Series(x, dt=0.1), degree=1, likelihood="euler")
    assert set(zip(fit.terms.state, fit.terms.term, strict=True)) == {
        (f"x{i + 1}", f"x{j + 1}") for i, j in np.argwhere(rates)
    }


@pytest.mark.parametrize("seed", range(5))
def test_the_search_scores_subsets_as_least_squares_does_and_finds_the_best(seed):
    rng = np.random.default_rng(seed)
    columns, given = rng.normal(size=(30, 8)) + rng.normal(size=(30, 1)), rng.normal(size=(30, seed % 3))
    target, penalties = columns[:, [1, 4, 6]] @ [3, -2, 1] + rng.normal(size=30), 6 + rng.random(8)

    def score(subset):
        design = np.hstack([given, columns[:, list(subset)]])
        return np.sum((target - design @ np.linalg.lstsq(design, target)[0]) ** 2) + penalties[list(subset)].sum()

    scores = search(Candidates(columns, penalties, np.repeat([1, 2], 4), given), target, lambda misfit: misfit)
    assert scores == pytest.approx({subset: score(subset) for subset in scores})
    assert min(scores.values()) == pytest.approx(min(score(s) for k in range(9) for s in combinations(range(8), k)))


def test_only_a_later_combination_of_earlier_columns_is_dependent():
    a, b, c = np.random.default_rng(0).normal(size=(3, 10))
    assert independent(np.column_stack([a, 1e-20 * b]), c[:, None]).tolist() == [True, True]
    assert independent(np.column_stack([a, a - c, b]), c[:, None]).tolist() == [True, False, True]
