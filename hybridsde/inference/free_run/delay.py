"""Estimate after how long inputs act: scan whole rows by a linear model, then profile the fitted model's likelihood."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

import numpy as np
from scipy.optimize import minimize_scalar

from hybridsde.arrays import Array
from hybridsde.data.checks import inputs_look_smooth
from hybridsde.data.inputs import InputCurve
from hybridsde.data.run import Run, bridged, median_step
from hybridsde.errors import ConfigError
from hybridsde.inference.least_squares import outside, span
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.inference.likelihoods.filter_steps import first_rows
from hybridsde.inference.likelihoods.maximum import Optimum, maximise
from hybridsde.inference.optimiser import NoiseScales
from hybridsde.inference.problem import Estimate
from hybridsde.inference.search import costs
from hybridsde.model.model import StateSpaceModel
from hybridsde.progress import progress

_LONGEST = 1000  # rows
_ROWS = 20_000
_PAST = 8  # rows of the outputs in the scan's regression
_ROUNDS = 4


def fit_with_delays(
    fit: Callable[[list[Run]], Estimate], runs: list[Run], given: Mapping[int, float | None], names: tuple[str, ...]
) -> Estimate:
    """Fit by `fit` with the inputs of these indices delayed. Each delay of None is estimated in turn with it."""
    unknown, dt = [j for j, delay in given.items() if delay is None], median_step(runs)
    longest, held = max(run.t[-1] - run.t[0] for run in runs), not inputs_look_smooth(runs).any()
    for j in (j for j, delay in given.items() if delay and delay >= longest):
        raise ConfigError(
            f"The delay of {names[j]!r} is {given[j]:.4g}, but the longest run lasts {longest:.4g}, so the input would "
            "never act. Give the delay in the data's unit of time, or None to estimate it."
        )
    delays, errors = np.array([given.get(j) or 0.0 for j in range(len(names))]), np.zeros(len(names))
    head = first_rows(runs, _ROWS)  # no run loses its beginning, where an input's past would be lost
    for j in unknown * min(len(unknown), 2):
        delays[j] = dt * _scan(head, InputCurve(held, False, tuple(delays)), j, dt)
    curve, slopes = InputCurve(held, False, tuple(delays)), {}
    for _ in progress(range(_ROUNDS), "Finding the delay"):
        estimate = fit(curve.acting_in(runs))
        used, curve = curve, estimate.model.input_curve._replace(delays=curve.delays)
        if unknown and not estimate.model.is_symbolic:
            raise ConfigError("A delay cannot be estimated beside a torch module. Give it, or write equations.")
        for j in unknown:
            delays[j], errors[j], slopes[j] = _profile(estimate.model, head, curve, j, dt)
            curve = curve._replace(delays=tuple(delays))
        if used[:2] == curve[:2] and np.all(np.abs(delays - used.delays) <= errors / 4 + 0.01 * dt):
            break
    covariance = estimate.model.covariance + sum(np.outer(s, s) * errors[j] ** 2 for j, s in slopes.items())
    found = {names[j]: [float(used.delays[j]), float(errors[j])] for j in given}
    return with_delays(replace(estimate, model=replace(estimate.model, covariance=covariance)), found)


def with_delays(estimate: Estimate, delays: dict[str, list[float]]) -> Estimate:
    """Give a fit to delayed inputs its `delays`, each with its standard error, and their cost and warnings."""
    errors, dt = {name: error for name, (_, error) in delays.items() if error}, median_step(estimate.runs)
    warnings = [
        f"The data hardly determines the delay of {name!r}. Give it, or record with an input that changes faster."
        for name, error in errors.items()
        if error > max(delays[name][0], 2 * dt)
    ]
    score = estimate.score.with_costs(delays=costs.of_numbers(len(errors), estimate.count))
    model = replace(estimate.model, delays=delays)
    return replace(estimate, model=model, score=score, warnings=tuple(dict.fromkeys([*estimate.warnings, *warnings])))


def _scan(runs: list[Run], curve: InputCurve, j: int, dt: float) -> int:
    """Find the lag, in steps, at which input `j` best explains the outputs.

    It is added to a regression of the outputs on their own past and on the other inputs.
    """
    others = curve._replace(delays=tuple(0 if i == j else delay for i, delay in enumerate(curve.delays)))
    past, targets, known, signals = min(_PAST, max(map(len, runs)) // 4), [], [], []
    for run in (run for run in others.acting_in(runs) if len(run) > past):
        values, inputs, rows = bridged(run.t, run.values), run.filled_inputs(), np.arange(past, len(run))
        before = [values[rows - k] for k in range(1, past + 1)]
        targets.append(values[rows])
        known.append(np.column_stack([np.ones(len(rows)), *before, np.delete(inputs[rows - 1], j, axis=1)]))
        signals.append((run.t, inputs[:, j], run.t[rows - 1]))
    basis = span(np.nan_to_num(np.concatenate(known)))
    left = outside(basis, np.nan_to_num(np.concatenate(targets)))
    left /= np.linalg.norm(left, axis=0) + 1e-300

    def gain(lag: int) -> float:
        late = outside(basis, np.concatenate([np.interp(times - lag * dt, t, u) for t, u, times in signals]))
        return float(np.sum((late @ left) ** 2) / (late @ late + 1e-300))

    return max(range(min(max(map(len, runs)) // 3, _LONGEST) + 1), key=gain)


def _profile(
    model: StateSpaceModel, runs: list[Run], curve: InputCurve, j: int, dt: float
) -> tuple[float, float, Array]:
    """Maximise the profile likelihood in one delay. Returns it, its standard error, and the values' slope by it."""
    sds = np.flatnonzero(model.space.is_sd)
    scales = NoiseScales({model.space.symbols[i]: model.values[i] ** 2 + model.errors[i] ** 2 for i in sds})
    longest = max(run.t[-1] - run.t[0] for run in runs) / 2

    @cache
    def best_at(delay: float) -> Optimum:
        trial = curve._replace(delays=(*curve.delays[:j], delay, *curve.delays[j + 1 :]))
        return maximise(FilterLikelihood(model, trial.acting_in(runs)), model, scales, 20)

    def deviance(delay: float) -> float:
        return min(best_at(float(delay)).criterion, 1e100)

    # Walk downhill in strides that double, until the best is bracketed.
    best, stride = curve.delays[j], dt
    while True:
        low, high = max(best - stride, 0), min(best + stride, longest)
        if (lowest := min([best, low, high], key=deviance)) == best:
            break
        best, stride = lowest, 2 * stride
    inner = minimize_scalar(deviance, bounds=(low, high), method="bounded", options={"xatol": 0.004 * dt}).x
    best = min(best, float(inner), key=deviance)
    # The curvature is taken over a few standard errors, since the profile has small kinks at whole steps.
    for reach in dt * 2.0 ** np.arange(-6, 12):
        low, high = max(best - reach, 0), min(best + reach, longest)
        squares = (best - low) ** 2 + (high - best) ** 2
        if (rise := deviance(low) + deviance(high) - 2 * deviance(best)) > 4 or reach > longest:
            break
    slopes = (best_at(float(high)).model.values - best_at(float(low)).model.values) / (high - low)
    return best, float(np.sqrt(squares / max(rise, 1))), slopes
