"""The wide search's regression, against integrals in closed form and dense matrices."""

from dataclasses import replace

import numpy as np
import pytest

from hybridsde.data.increments import Increments
from hybridsde.data.run import Run
from hybridsde.inference.selection.wide import shapes
from hybridsde.inference.selection.wide.shapes import Extent
from hybridsde.inference.selection.wide.terms import Factor
from hybridsde.inference.selection.wide.weak_form import Mix, WeakForm, trace_path

T = np.cumsum(np.random.default_rng(0).uniform(0.03, 0.09, 200))
STATES = np.column_stack([np.sin(T), np.cos(T)])


def oscillator(points):
    return np.array([points[1], -points[0]])


def form_of(measured, state, order):
    run = Run(T, STATES, np.empty((len(T), 0)))
    path = trace_path(Increments.along([run]), oscillator, 0.02, False, order)
    return path, WeakForm.of(path, T, measured, state, order, np.ones(1), np.zeros(1))


@pytest.mark.parametrize(("state", "order"), [(0, 1), (1, 2)])
def test_the_true_drift_leaves_nothing_even_across_gaps(state, order):
    measured = np.where(np.arange(len(T)) % 7 == 3, np.nan, STATES[:, 0])
    path, form = form_of(measured, state, order)
    assert len(form) == np.isfinite(measured).sum() - order
    np.testing.assert_allclose(form.quadrature @ oscillator(path.points)[state], form.differences, atol=1e-6)


def test_whitening_and_its_adjoint_match_a_dense_covariance():
    path, form = form_of(STATES[:, 0], 0, 1)
    form, steps = form.with_mix(Mix(measurement=5)), np.diff(np.eye(len(T)), axis=0)
    covariance = np.diag(np.diff(T) / np.diff(T).mean()) + 5 * steps @ steps.T / 2
    values = np.array([path.points[0] ** 3, np.exp(path.points[1])])
    integrals, columns = form.quadrature @ values.T, form.columns(values)
    np.testing.assert_allclose(columns.T @ columns, integrals.T @ np.linalg.solve(covariance, integrals))
    np.testing.assert_allclose(values @ form.adjoint(columns), columns.T @ columns)
    np.testing.assert_allclose(form.squared_lengths(values, np.ones_like(values[:1]))[0], np.sum(columns**2, axis=0))


@pytest.mark.parametrize("proportional", [False, True])
def test_the_kind_of_measurement_error_is_recognised(proportional):
    errors = 0.05 * np.random.default_rng(1).normal(size=len(T)) * (STATES[:, 0] if proportional else 1)
    path, form = form_of(STATES[:, 0] + errors, 0, 1)
    mix = form.tuned(path.points[1])[0].mix
    assert mix.measurement > 100
    assert (mix.proportional > 0.9) == proportional


@pytest.mark.parametrize("low", [-2.0, -0.02, 0.001, 0.5, 400.0])
def test_no_shape_has_a_pole_on_the_data_within_its_bounds(low):
    extents = [Extent.of(np.linspace(low, low + 3, 4001), 0.01), Extent.of(np.linspace(2, -1, 4001) ** 3, 0.01)]
    extents = [replace(extent, frequencies=((3.0, 0.0),)) for extent in extents]
    for shape in shapes.OF_STATES:
        places = (0, 1)[: len(shape.arguments)]
        for values, bounds in shape.grid(*(extents[j] for j in places))[:1]:
            for ends in [values, *np.nan_to_num(np.array(bounds).T, posinf=1, neginf=-1)]:
                table = Factor(shape, places, tuple(ends), bounds).at(extents)[0]
                assert np.isfinite(table).all(), shape.formula
                if shape is not shapes.SIGN:  # a pole would show as a leap between neighbouring points
                    assert np.abs(np.diff(table)).max() <= 0.3 * np.abs(table).max(), (shape.formula, ends)
