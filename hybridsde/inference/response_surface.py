"""Minimise a −2 ln L that has Monte Carlo noise and no gradient, by quadratic response surfaces.

Each iteration evaluates it at mirrored pairs of points, over a standard error from the estimate, and fits a quadratic
to those and to the earlier points. That far out the noise is small beside the rise, whose curvature gives the errors.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.model import StateSpaceModel
from hybridsde.progress import progress

Deviances = Callable[[Array], Array]  # from rows of values to their objective

_RADIUS, _INNER, _REACH = 1.6, 0.2, 2.0  # standard errors: of the points, of four near the centre, and of a first step
_PAIRS = (12, 36)  # the fewest, and the most unless there are more values
_CURVATURES, _CURVATURE_SD = (1 / 3, 25), 0.6  # the factors by which an iteration may change a precision; its prior
_ITERATIONS, _KEPT, _WIDENINGS, _SETTLED = 25, 5, 5, 3  # the most; those whose points count; and as in `minimised`
_SMALL_GAIN, _ASTRAY = 0.3, 5  # in −2 ln L: of a step that counts as settled, and of a last iterate that has lost
_MARGIN = 0.1  # standard errors inside a bound


class Frame:
    """Coordinates around an estimate, in which its errors are standard normal.

    Data determines products of powers, and logarithms make their ridges straight. So the standard errors, `units`,
    are those of the logarithms where `is_log` says so. `root` is that of the correlations.
    """

    def __init__(self, model: StateSpaceModel) -> None:
        space, (low, high) = model.space, model.space.limits
        errors, self.limits = np.minimum(model.errors, (high - low) / np.sqrt(12)), space.limits
        self.centre = np.clip(model.values, low + _MARGIN * errors, high - _MARGIN * errors)
        is_scale = (low >= 0) | (space.is_named & np.isinf(space.sd) & np.isinf(low))
        self.is_log = is_scale & (np.abs(self.centre) > errors)
        self.units = errors / np.where(self.is_log, self.centre, 1) + 1e-300
        self.root = model.root / np.maximum(model.errors, 1e-300)[:, None]

    def values_at(self, places: Array) -> Array:
        """Return the values (..., size) at these `places`, whatever their bounds."""
        steps = places @ self.root.T * self.units
        return np.where(self.is_log, self.centre * np.exp(self.is_log * steps), self.centre + steps)

    def reflected(self, rows: Array) -> Array:
        """Mirror values at their bounds. An optimum on a bound then lies inside a symmetric valley."""
        return np.clip(2 * np.clip(rows, *self.limits) - rows, *self.limits)


def pairs_for(size: int) -> int:
    """Count the mirrored pairs of an iteration in `size` values: whole sets of orthogonal directions."""
    return size * -(-int(np.clip(size * (size + 3) / 2, *_PAIRS)) // max(size, 1))


def minimised(deviances: Deviances, start: StateSpaceModel, seed: int, is_rough: bool) -> tuple[StateSpaceModel, bool]:
    """Iterate until some steps in a row have been small. Return the model there, and whether that came about.

    The covariance of the `start` sets the scales. For a rough fit one small step will do, but only once a direction
    without curvature has been widened a few times. The iterations can go astray where no quadratic holds, as on a bent
    ridge. The best place that they passed is then returned.
    """
    calm, widenings = (1, _WIDENINGS) if is_rough else (_SETTLED, 0)
    visited, size, reach, settled = [start], len(start.values), _REACH, 0
    rows, found, rng = np.empty((0, size)), np.empty(0), np.random.default_rng(seed)
    for iteration in progress(range(_ITERATIONS if size else 0), "Particles"):
        frame = Frame(visited[-1])
        turns = [np.linalg.qr(rng.standard_normal((size, size))).Q for _ in range(pairs_for(size) // size)]
        design = np.vstack([_RADIUS * np.vstack(turns), _INNER * turns[0][:2]])
        new, kept = frame.values_at(np.vstack([design, -design])), slice(-2 * _KEPT * len(design), None)
        rows, found = np.vstack([rows, new])[kept], np.append(found, deviances(frame.reflected(new)))[kept]
        if not np.isfinite(found).any():
            break
        with np.errstate(all="ignore"):
            offsets = np.where(frame.is_log, np.log(rows / frame.centre), rows - frame.centre) / frame.units
        slope, curvature = _fitted(np.nan_to_num(offsets, nan=1e3) @ np.linalg.pinv(frame.root).T, found)
        sizes, axes = np.linalg.eigh(curvature)
        sizes = np.clip(sizes, *_CURVATURES)
        # A step never trusts less curvature than was assumed, so that noise cannot lead it far along a flat direction.
        step = -axes @ (axes.T @ slope / np.maximum(sizes, 1)) / 2
        length = np.linalg.norm(step)
        step, reach = (step * reach / length, 1.5 * reach) if length > reach else (step, _REACH)
        is_sized = sizes.max() < 6 and (sizes.min() > _CURVATURES[0] or iteration >= widenings)
        settled = settled + 1 if -slope @ step / 2 < _SMALL_GAIN * (1 + bool(settled)) and is_sized else 0
        # Once they are small, the steps are mostly noise, and shorter ones average it.
        values = np.clip(frame.values_at(step / max(settled, 1)), *frame.limits)
        units = np.where(frame.is_log, values, 1) * frame.units
        root = units[:, None] * frame.root @ axes / sizes ** (0.25 if settled else 0.5)
        visited.append(replace(start, values=values, covariance=root @ root.T))
        if settled >= calm:
            break
    scores = deviances(np.array([each.values for each in visited]))
    is_astray = not scores[-1] < scores.min() + _ASTRAY
    return (visited[scores.argmin()], False) if is_astray else (visited[-1], settled >= calm or not size)


def _fitted(places: Array, deviances: Array) -> tuple[Array, Array]:
    """Fit a constant + slope · u + uᵀ curvature u to the `deviances` at the `places` u, and return the last two.

    The curvature is shrunk towards the identity, which it would be if the covariance were right. A point counts the
    less, the further out and the higher up it lies, since no quadratic holds there.
    """
    squares, rises = np.sum(places**2, axis=1), np.nan_to_num(deviances - np.nanmin(deviances), nan=1e3, posinf=1e3)
    rises = np.minimum(rises, max(30, 3 * np.median(rises)))  # past a cliff, only that it is high
    products, variances = places @ places.T, 1 + (0.1 * squares**1.5) ** 2 + (0.15 * rises) ** 2
    vague = 1 + np.median(rises) ** 2  # the prior variance of the slope
    # Ridge regression in its dual form, whose size is that of the points, however many values there are.
    kernel = 100 * vague + vague * products + (_CURVATURE_SD * products) ** 2
    weights = np.linalg.solve(kernel + np.diag(variances), rises - squares)
    return vague * weights @ places, np.eye(places.shape[1]) + _CURVATURE_SD**2 * (places.T * weights) @ places
