"""Checks for single steps that no normal noise makes: jumps, outliers, and an angle that wraps."""

from collections.abc import Iterator

import numpy as np

from hybridsde.analysis.diagnostics.statistics import is_smooth, moving_mean, normalised
from hybridsde.analysis.diagnostics.subject import Subject
from hybridsde.analysis.finding import Finding
from hybridsde.arrays import Array
from hybridsde.data.run import median_step
from hybridsde.inference.likelihoods.steps import Steps
from hybridsde.model.bounds import VANISHING, bounds_of

_NEIGHBOURS, _JUMP, _JUMP_SHARE = 51, 5.5, 1e-3
_OUTLYING = 8  # standard deviations
_NEAR = 3  # standard deviations
_DOMINANT = 0.1
_LISTED, _JUDGED = 5, 50
_MOST_ROWS = 200_000
_PERIODS = {"2π": 2 * np.pi, "π": np.pi, "360": 360, "180": 180, "24": 24, "1": 1}


def wrapped_angle(subject: Subject) -> Iterator[Finding]:
    """Find a column that leaps between the two ends of its range, and would go on smoothly if they were joined."""
    for column, name in enumerate(subject.measured):
        parts = [run.values[: _MOST_ROWS // min(len(subject.runs), 100), column] for run in subject.runs[:1000]]
        steps, values = np.concatenate([np.diff(part[np.isfinite(part)]) for part in parts]), np.concatenate(parts)
        if len(steps) < 20:
            continue
        width = np.nanmax(values) - np.nanmin(values)
        leaps = np.abs(steps) > width / 2
        if not 0 < leaps.mean() < 0.3:
            continue
        usual = np.sqrt(np.mean(steps[~leaps] ** 2))
        period = next((text for text, size in _PERIODS.items() if size - 3 * usual < width <= size * 1.001), None)
        joined = np.abs(steps[leaps]) - _PERIODS.get(period or "", width)
        if usual < width / 8 and np.sqrt(np.mean(joined**2)) < 2.5 * usual and leaps.sum() >= (1 if period else 5):
            yield Finding(
                "heavy_tails",
                f"{name!r} leaps between the ends of its range {leaps.sum()} times, as an angle does that wraps at "
                f"{period or f'{width:.3g}'}. The fit takes each leap for motion. Read it with the option unwrap of "
                "hs.read, or pass it through numpy.unwrap.",
            )
            return


def heavy_tails(subject: Subject) -> Iterator[Finding]:
    """Find residuals that dwarf their neighbours, so that noise which swells and fades does not count."""
    sizes = np.array([_beside_neighbours(residuals) for residuals in subject.steps.standardized])
    sizes[_near_bound(subject) & (subject.steps.standardized > 0)] **= 1 / 2
    column = int(np.argmax(sizes.max(axis=1)))
    large, is_outlying = np.flatnonzero(sizes[column] > _JUMP), sizes.max() > _OUTLYING
    if not (is_outlying or len(large) >= max(3, _JUMP_SHARE * sizes.shape[1])):
        return
    large = large[np.argsort(-sizes[column, large])]
    times = ", ".join(_time_of(subject, step) for step in large[:_LISTED])
    more = f" and {len(large) - _LISTED} more times" * (len(large) > _LISTED)
    counts = subject.other_errors(column, "poisson") * subject.is_counts(column)
    if np.mean([_comes_back(subject, step, column) for step in large[:_JUDGED]]) >= 0.5:
        remedy = "It comes straight back, as from an outlier or a code for a missing value. "
        advice = subject.advisor.advise(*subject.other_errors(column, "contaminated"), *counts, otherwise="")
        remedy += f"{advice}, or replace them by NaN" if advice else "Replace them by NaN"
    else:
        remedy = "It stays where it lands. "
        remedy += subject.advisor.advise({"jumps": True}, *counts, otherwise="Split the run there")
    yield Finding(
        "heavy_tails",
        f"{subject.measured[column]!r} jumps by up to {sizes.max():.0f} standard deviations, at t = {times}{more}. "
        f"Such values can decide the whole fit, and the bands leave them out. {remedy}.",
    )


def _near_bound(subject: Subject) -> Array:
    """Mark the steps (columns, n) that start within a few of their own sds of a bound at zero.

    Such a step cannot go far down, and has an exponential tail upwards: z sds are as likely as about √z normal ones.
    """
    model, steps, d = subject.model, subject.steps, len(subject.variables.states)
    is_near, bounds = np.zeros(steps.standardized.shape, dtype=bool), bounds_of(model, steps.points[d:].T)
    if (bounds == VANISHING).any():
        sds = model.noise.sizes(steps.points, model.values_of(model.noise)) * np.sqrt(median_step(subject.runs))
        for column, state in model.observation.shown.items():
            is_near[column] = (bounds[state] == VANISHING) & (steps.points[state] < _NEAR * sds[state])
    return is_near


def is_dominated(steps: Steps) -> bool:
    """Return whether one step, or a few, hold so much of the residuals that nothing else can be judged."""
    squares = np.nan_to_num(steps.standardized) ** 2
    if np.any(squares.max(axis=1) > _DOMINANT * squares.sum(axis=1)):
        return True
    large = np.sum(squares * [_beside_neighbours(residuals) > _JUMP for residuals in steps.standardized], axis=1)
    return bool(np.any(large > 2 * _DOMINANT * squares.sum(axis=1))) and not is_smooth(steps.standardized)


def _time_of(subject: Subject, step: int) -> str:
    return f"{subject.steps.t[step]:.6g}" + f" in run {subject.run_of_step[step] + 1}" * (len(subject.runs) > 1)


def _comes_back(subject: Subject, step: int, column: int) -> bool:
    """Return whether the step is the way to a lone value, or the way back from one."""
    earlier, start, end, later = subject.values_near(step, column, [-2, -1, 0, 1])
    return bool(np.fmin(abs(later - start), abs(end - earlier)) < abs(end - start) / 2)


def _beside_neighbours(residuals: Array) -> Array:
    """Return each residual's size, in the standard deviation of those around it."""
    seen, sizes = np.isfinite(residuals), np.zeros(len(residuals))
    squares = normalised(residuals[seen]) ** 2
    if len(squares):
        local = np.maximum(moving_mean(np.minimum(squares, 16), _NEIGHBOURS), 1)
        local = np.maximum(moving_mean(np.minimum(squares, 9 * local), _NEIGHBOURS), 1)
        sizes[seen] = np.sqrt(squares / local)
    return sizes
