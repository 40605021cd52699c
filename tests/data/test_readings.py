"""Staircases and pile-ups are noticed, and ordinary data has neither."""

import numpy as np
import pytest

from hybridsde.data.readings import floor_of, may_be_counts, staircase_step
from tests.observed_cases import relaxing

RNG, T = np.random.default_rng(1), np.arange(2000.0)
WANDERING = relaxing(np.random.default_rng(0), 2000, 0.1, 1, 1)
COOLING = 20 + 60 * np.exp(-T / 100)

ORDINARY = {
    "noise": [WANDERING],
    "two decimals": [WANDERING.round(2)],
    "a slow sensor that is logged often": [WANDERING.round(3).repeat(4)],
    "a steady state": [COOLING],
    "a steady state in six decimals": [COOLING.round(6)],
    "a quick steady state": [(20 + 60 * np.exp(-T / 2)).round(6)],
    "runs from one start": [np.sqrt(T[:20]) * (1 + k / 7) for k in range(40)],
    "a rest before the input": [np.maximum(T - 300, 0) ** 0.9],
    "a period of twenty rows": [np.sin(T * np.pi / 10).round(6)],
    "births and deaths": [500.0 + RNG.choice([-1, 0, 1], 2000, p=[0.05, 0.9, 0.05]).cumsum()],
    "deaths alone": [np.sum(RNG.exponential(1000, (200, 1)) > T, axis=0) / 50],
    "a switch": [1.0 * (WANDERING > 0)],
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_data_has_no_staircase_floor_or_ceiling(name):
    columns = ORDINARY[name]
    assert staircase_step(columns) is None
    assert [floor_of([side * each for each in columns], may_rest=True) for side in (1, -1)] == [None, None]


@pytest.mark.parametrize("step", [1, 0.1, 0.0625, 0.3223])
def test_a_staircase_gives_its_step_and_no_floor_where_it_settles(step):
    readings = (np.round(COOLING / step / 10) * step + 0.2).round(2 if step > 0.3 else 4)
    assert staircase_step([readings]) == pytest.approx(step, rel=1e-3)
    assert floor_of([readings], may_rest=False) is None
    assert not may_be_counts([readings - 0.2])


@pytest.mark.parametrize("digits", [1, 8])
def test_a_floor_is_found_at_any_rounding(digits):
    assert floor_of([np.maximum(WANDERING, -0.3).round(digits + 1)], may_rest=False) == -0.3
