"""What a model leaves unexplained in single steps of the data, in one form for every likelihood."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.increments import Chunk, Increments
from hybridsde.data.run import Run
from hybridsde.inference.quadrature import EndCorrection, centres, kicks
from hybridsde.inference.residuals import negligible_variances
from hybridsde.model.model import Model
from hybridsde.solvers.smoother import filtered

_MOST_STEPS, _MOST_FILTERED_IN_NUMPY = 20_000, 1000
_BLOCK = 200
_AROUND = np.arange(-50, 51)


class Method(NamedTuple):
    """How a model was fitted; `lag` is as in an `Estimate`."""

    likelihood: str
    lag: float = 0.0


@dataclass(frozen=True)
class Steps:
    """A model's residuals in a sample of the data's steps.

    Arrays end in the axis of the steps. NaN marks what was not measured, or is too small to mean anything.

    Attributes:
        standardized: for each measured column, the residual over its standard deviation.
        whitened: the same, less the correlation between columns that the model expects.
        excess, excess_sd: for each state, the rate by which the data moved it beyond the drift, and that rate's sd.
        points: the model's variables, as far as they were known before the step's noise.
        drift: the model's, there.
        rows, t: the row at which the step ends, counted through all runs, and the time there.
        measurement_share: for each measured column, the share of a residual's variance that is measurement error.
    """

    standardized: Array
    whitened: Array
    excess: Array
    excess_sd: Array
    points: Array
    drift: Array
    rows: Array
    t: Array
    measurement_share: Array


def steps_of(model: Model, runs: list[Run], method: Method) -> Steps:
    """The residuals of `model` on `runs`, under the likelihood that fitted it."""
    return _filtered(model, runs) if method.likelihood == "filter" else _Exact(model, runs, method).steps()


class _Exact:
    def __init__(self, model: Model, runs: list[Run], method: Method) -> None:
        self.model, self.equations, self.likelihood = model, model.equations, method.likelihood
        self.increments = replace(Increments.along(runs), held_inputs=self.equations.held_inputs)
        self.correction = None
        if method.likelihood == "trapezoid" and model.network is None:
            self.correction = EndCorrection(self.equations, self.increments.thinned(5000).whole(), method.lag)

    def steps(self) -> Steps:
        sample = self._sample()
        chunk = sample.whole()
        left, points = self._kicks(chunk), self._centres(chunk)
        sds = self._sds(points) * np.ones_like(left)
        negligible = negligible_variances(left, chunk, sample.first(), self.correction)[1]
        left[np.mean(left**2, axis=1) <= negligible] = np.nan
        amplitude = self.equations.noise.amplitude
        return Steps(
            standardized=left / sds,
            whitened=_whitened(left / sds, (amplitude @ amplitude.T)[None]),
            excess=left / np.sqrt(chunk.dt),
            excess_sd=sds / np.sqrt(chunk.dt),
            points=points,
            drift=self.model.drift(points),
            rows=sample.first() + 1,
            t=chunk.end[-1],
            measurement_share=np.zeros(len(left)),
        )

    def _sample(self) -> Increments:
        """Blocks spread over long data, and for each state one around its sharpest kink, where an outlier would be."""
        if len(whole := self.increments) <= _MOST_STEPS:
            return whole
        sharpest, places, seen = np.zeros(whole.states), np.zeros(whole.states, dtype=int), 0
        for chunk in whole.chunks():
            kinks = np.abs(np.diff(chunk.rate, prepend=chunk.rate[:, :1])) * np.sqrt(chunk.dt)
            places = np.where(kinks.max(axis=1) > sharpest, seen + kinks.argmax(axis=1), places)
            sharpest, seen = np.maximum(sharpest, kinks.max(axis=1)), seen + len(chunk.dt)
        around = whole.first(np.clip(np.add.outer(places, _AROUND), 0, len(whole) - 1).ravel())
        return whole.only(np.union1d(whole.first(_scattered_blocks(len(whole))), around))

    def _sds(self, points: Array) -> Array:
        noise = self.equations.noise
        return noise.profile(points) * np.linalg.norm(noise.amplitude, axis=1)[:, None]

    def _centres(self, chunk: Chunk) -> Array:
        if self.model.network is None or self.likelihood == "euler":
            return centres(self.equations, chunk, self.likelihood)
        expected = chunk.start[: len(chunk.rate)] + self.model.drift(chunk.start) * chunk.dt / 2
        return np.vstack([expected, (chunk.start + chunk.end)[len(expected) :] / 2])

    def _kicks(self, chunk: Chunk) -> Array:
        if self.model.network is None:
            return kicks(self.equations, chunk, self.likelihood, self.correction)
        mean = start = self.model.drift(chunk.start)
        if self.likelihood != "euler":  # Simpson's rule, on the cubic through both ends
            end, middle = self.model.drift(chunk.end), (chunk.start + chunk.end) / 2
            middle[: len(start)] += (start - end) * chunk.dt / 8
            mean = (start + 4 * self.model.drift(middle) + end) / 6
        return (chunk.rate - mean) * np.sqrt(chunk.dt)


def _filtered(model: Model, runs: list[Run]) -> Steps:
    runs = _first_rows(runs, 5 * _MOST_STEPS if model.is_symbolic else _MOST_FILTERED_IN_NUMPY)
    moments, measured = filtered(model, runs), np.concatenate([run.values for run in runs])
    forcing = np.concatenate([np.column_stack([run.filled_inputs(), run.t]) for run in runs])
    rows, m = np.flatnonzero(moments.transition.any(axis=(1, 2))), measured.shape[1]
    before, after = (np.einsum("kii->ki", part[rows]) for part in (moments.predicted, moments.covariance))
    errors = measured[rows] - moments.predicted_mean[rows, :m]
    of_sensor = model.equations.noise.measurement_sd[:m] ** 2
    standardized = (errors / np.sqrt(before[:, :m] + of_sensor)).T
    # Without noise the innovations lie far below the variance that the filter assumes at the least.
    is_clean = np.nansum(standardized**2, axis=1) < 0.01 * np.isfinite(standardized).sum(axis=1)
    standardized[is_clean], dt = np.nan, forcing[rows, -1] - forcing[rows - 1, -1]
    sds = np.sqrt(np.where((before > after) & ~is_clean.all(), before - after, np.nan)).T / dt
    excess = (moments.mean - moments.predicted_mean)[rows].T / dt + 0 * sds
    points = np.hstack([moments.mean[rows - 1] + moments.predicted_mean[rows], forcing[rows - 1] + forcing[rows]]).T / 2
    return Steps(
        standardized=standardized,
        whitened=_whitened(standardized, moments.predicted[rows, :m, :m] + np.diag(of_sensor)),
        excess=excess,
        excess_sd=sds,
        points=points,
        drift=model.drift(points),
        rows=rows,
        t=forcing[rows, -1],
        measurement_share=np.median(of_sensor / (before[:, :m] + of_sensor), axis=0),
    )


def _whitened(standardized: Array, covariances: Array) -> Array:
    """`standardized` (m, n) times the inverse root of the correlation in `covariances`, (n or 1, m, m)."""
    if len(standardized) == 1:
        return standardized
    sds = np.sqrt(np.einsum("kii->ki", covariances))[..., None]
    sizes, directions = np.linalg.eigh(np.nan_to_num(covariances / (sds * sds.mT)))
    roots = directions / np.sqrt(np.maximum(sizes, 1e-9))[:, None] @ directions.mT
    return (roots @ np.nan_to_num(standardized).T[..., None])[..., 0].T + 0 * standardized


def _scattered_blocks(count: int) -> Array:
    """Blocks of consecutive steps, one at random in each part of the data. Evenly spaced, they would alias a period."""
    edges = np.linspace(0, count, _MOST_STEPS // _BLOCK + 1).astype(int)
    starts = np.random.default_rng(0).integers(edges[:-1], edges[1:] - _BLOCK, endpoint=True)
    return np.add.outer(starts, np.arange(_BLOCK)).ravel()


def _first_rows(runs: list[Run], most: int) -> list[Run]:
    firsts = np.cumsum([0, *map(len, runs)])
    return [run[: most - first] for run, first in zip(runs, firsts, strict=False) if first < most - 1]
