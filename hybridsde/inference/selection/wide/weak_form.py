"""A weak form of the SDE, in which any function of the state is one column of a linear regression.

For a measured state, y(t₁) − y(t₀) = ∫ f dt + noise. For a velocity, the change of the position's slope is the
integral of f under a hat. The integrals run along a *path* that a first fit supplies. The noise is the process noise
plus the differenced measurement error, so its covariance is banded, and the rows are whitened by it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.linalg import cholesky_banded, lapack

from hybridsde.arrays import Array
from hybridsde.data.increments import Chunk, Increments

Drift = Callable[[Array], Array]

_TWO_NODES = 0.5 + np.array([-0.5, 0.5]) / np.sqrt(3)  # of Gauss–Legendre quadrature, as shares of a step
_FEW_STEPS = 4000  # more get one node each
_MOST_SUBSTEPS = 8
_BLOCK = 200_000  # numbers, which keeps a block in the cache
_PROPORTIONAL = np.array([0, 0.7, 0.95, 0.995, 0.9999])
_INHERITED = np.array([0, 0.1, 1, 10, 100])
_WHITE = 0.15  # the most by which gaps that are noise correlate


class Path(NamedTuple):
    """Where the states were during the steps of the data.

    Attributes:
        points: (variables, steps × nodes), step by step.
        shares: the place of each node within its step.
        rows: the row of the joined runs at which each step starts.
        dt: the length of each step.
        remainders: (states, steps): what the quadrature misses of the first fit's drift. Adding it leaves an error
            only in the difference between a candidate and that fit.
        jitter: for each state, the root mean square of the noise in one step.
    """

    points: Array
    shares: Array
    rows: Array
    dt: Array
    remainders: Array
    jitter: Array


def trace_path(steps: Increments, drift: Drift, longest_step: float, euler: bool, order: int) -> Path:
    """Follow `drift` through each step, from the estimated state at its start.

    A point that shared the step's noise would bias the regression, as a Stratonovich integral differs from Itô's.
    So the path bends towards the step's end only as far as the gaps there are systematic, and not noise.
    """
    chunk, d = steps.whole(), steps.states
    shares = np.zeros(1) if euler else _TWO_NODES if len(steps) <= _FEW_STEPS or order == 2 else np.full(1, 0.5)
    with np.errstate(all="ignore"):
        nodes, ends = _euler_step(chunk, drift) if euler else _runge_kutta(chunk, drift, shares, longest_step)
        remainders = ends - chunk.start[:d] - chunk.dt * np.mean([drift(node) for node in nodes], axis=0)
        gaps = chunk.end[:d] - ends
        lost = ~np.all(np.abs(gaps) <= np.ptp(chunk.start[:d], axis=1)[:, None], axis=0)
    gaps[:, lost] = remainders[:, lost] = 0
    correlations = _lag_correlations(gaps, steps.first())
    systematic = np.maximum(correlations, 0) ** 2
    # A poor fit's choice of rule says nothing about how the data was made.
    if euler and np.abs(correlations).max() > _WHITE:
        return trace_path(steps, drift, longest_step, False, order)
    for share, node in zip(shares, nodes, strict=True):
        node[:d] += share * systematic[:, None] * gaps
        node[:, lost] = (chunk.start + share * (chunk.end - chunk.start))[:, lost]
    jitter = np.sqrt((1 - systematic) * np.mean(gaps**2, axis=1))
    points = np.stack(nodes, axis=2).reshape(len(chunk.start), -1)
    return Path(points, shares, steps.first(), chunk.dt, np.nan_to_num(remainders), jitter)


def inherited_variances(path: Path, drift: Drift) -> Array:
    """Estimate the variance (states, points) that the path's own error causes in the drift.

    It is large where the drift is steep.
    """
    here, variances = drift(path.points), np.zeros((len(path.jitter), path.points.shape[1]))
    for difference_step in np.eye(len(path.jitter), len(path.points)) * path.jitter[:, None]:
        variances += np.nan_to_num(drift(path.points + difference_step[:, None]) - here, posinf=0, neginf=0) ** 2
    return variances


def _euler_step(chunk: Chunk, drift: Drift) -> tuple[list[Array], Array]:
    return [chunk.start.copy()], chunk.start[: len(chunk.rate)] + chunk.dt * drift(chunk.start)


def _runge_kutta(chunk: Chunk, drift: Drift, shares: Array, longest_step: float) -> tuple[list[Array], Array]:
    """Integrate over each step by RK4. Returns the points at these `shares` of the step, and the states at its end."""
    d, point, reached = len(chunk.rate), chunk.start, []
    forcing = (chunk.end[d:] - chunk.start[d:]) / chunk.dt

    def flow(at: Array) -> Array:
        return np.vstack([drift(at), forcing])

    for leg in np.diff([0, *shares, 1]):
        count = int(np.clip(np.ceil(leg * np.median(chunk.dt) / longest_step), 1, _MOST_SUBSTEPS))
        h = chunk.dt * leg / count
        for _ in range(count):
            first = flow(point)
            second = flow(point + h / 2 * first)
            third = flow(point + h / 2 * second)
            point = point + h / 6 * (first + 2 * second + 2 * third + flow(point + h * third))
        reached.append(point)
    return reached[:-1], reached[-1][:d]


def _lag_correlations(gaps: Array, rows: Array) -> Array:
    """Correlate each state's gaps in consecutive steps."""
    before, after = (part[:, np.diff(rows) == 1] for part in (gaps[:, :-1], gaps[:, 1:]))
    sizes = np.sqrt(np.sum(before**2, axis=1) * np.sum(after**2, axis=1))
    return np.sum(before * after, axis=1) / np.where(sizes > 0, sizes, np.inf)


class Mix(NamedTuple):
    """The weights of a weak form's other noises against its process noise.

    Attributes:
        proportional: the share of the measurement error's variance that grows with the square of the value.
    """

    measurement: float = 0
    proportional: float = 0
    inherited: float = 0


@dataclass(frozen=True)
class WeakForm:
    """The rows `differences ≈ quadrature @ f(points)` of one state.

    Attributes:
        bands: the lower bands of the rows' covariance, each of mean variance 1: under the process noise, under a
            constant measurement error and one in proportion to the value, and under the error that the drift takes on
            from the path.
        factor: the bands of the Cholesky factor of that covariance.
    """

    quadrature: sparse.csr_array
    differences: Array
    bands: Array
    mix: Mix
    factor: Array

    @classmethod
    def of(cls, path: Path, t: Array, measured: Array, state: int, order: int, variances: Array, errors: Array) -> Self:
        """Build the weak form for the drift of `state`, which is `measured` at the times `t`.

        At order 2 its position is what is measured.

        `variances` are those of the process noise at the path's points, and `errors` those of the drift there, each
        up to a factor.
        """
        first, last, steps, interval = _intervals(path, measured)
        nodes = (steps[:, None] * len(path.shares) + np.arange(len(path.shares))).ravel()
        weights = np.repeat(path.dt / len(path.shares), len(path.shares))
        of_node, shape = np.repeat(interval, len(path.shares)), (len(first), len(weights))
        quadrature = sparse.csr_array((weights[nodes], (of_node, nodes)), shape)
        differencing = _selector(last, len(t)) - _selector(first, len(t))
        remainders: Array = np.bincount(interval, path.remainders[state, steps], len(first))
        if order == 2:
            lengths = t[last] - t[first]
            risen = (path.points[-1, nodes] - t[first][of_node]) / lengths[of_node]
            rising = sparse.csr_array((weights[nodes] * risen, (of_node, nodes)), shape)
            slopes, left = sparse.diags_array(1 / lengths) @ differencing, np.flatnonzero(last[:-1] == first[1:])
            quadrature = rising[left] + (quadrature - rising)[left + 1]
            differencing, remainders = slopes[left + 1] - slopes[left], np.zeros(len(left))
        process, inherited = (quadrature @ sparse.diags_array(v / weights) @ quadrature.T for v in (variances, errors))
        proportional = differencing @ sparse.diags_array(np.nan_to_num(measured) ** 2) @ differencing.T
        covariances = process, differencing @ differencing.T, proportional, inherited
        bands = np.array([_bands(each, order + 1) for each in covariances])
        differences = differencing @ np.nan_to_num(measured) - remainders
        return cls(quadrature, differences, bands, Mix(), cholesky_banded(bands[0], lower=True))

    def with_mix(self, mix: Mix) -> Self:
        """Copy this form, whitened for another `mix` of the noises."""
        weights = [1, mix.measurement * (1 - mix.proportional), mix.measurement * mix.proportional, mix.inherited]
        covariance = np.tensordot(weights, self.bands, 1)
        return replace(self, mix=mix, factor=cholesky_banded(covariance, lower=True, check_finite=False))

    def __len__(self) -> int:
        return len(self.differences)

    def columns(self, values: Array) -> Array:
        """Integrate the values (m, points) of m functions into whitened columns (rows, m)."""
        return self.whitened(self.quadrature @ values.T)

    def whitened(self, rows: Array) -> Array:
        """Transform `rows` (rows, m) so that their noise is white."""
        if not self.factor[1:].any() or not rows.size:
            return rows / self.factor[0][:, None]
        return lapack.dtbtrs(self.factor, rows, uplo="L")[0]

    def squared_lengths(self, table: Array, multipliers: Array) -> Array:
        """Compute the squared length of the column of each product of a row of `multipliers` and one of `table`.

        Returns (multipliers, functions).
        """
        if self.quadrature.nnz == len(self) and not self.factor[1:].any():  # each row is one point
            weighted = multipliers**2 * ((self.quadrature**2).T @ self.factor[0] ** -2)
            return np.hstack([weighted @ (block**2).T for block in _blocks(table)])
        lengths = [[np.einsum("ij,ij->j", c := self.columns(b * m), c) for b in _blocks(table)] for m in multipliers]
        return np.array([np.concatenate(row) for row in lengths])

    def adjoint(self, vectors: Array) -> Array:
        """Apply the transpose of `columns` to `vectors`.

        Returns weights (points, m), whose product with a function's values is that of `vectors` with its column.
        """
        if not self.factor[1:].any() or not vectors.size:
            return self.quadrature.T @ (vectors / self.factor[0][:, None])
        return self.quadrature.T @ lapack.dtbtrs(self.factor, vectors, uplo="L", trans="T")[0]

    def tuned(self, drift: Array) -> tuple[Self, float]:
        """Find the likeliest `mix`, given the drift at the points.

        Returns the form with it, and the gain in −2 ln L.
        """
        residuals, order = (self.differences - self.quadrature @ drift)[:, None], len(self.factor) - 1

        def deviance(form: WeakForm) -> float:
            squares = max(np.sum(form.whitened(residuals) ** 2), 1e-300)
            return float(len(self) * np.log(squares) + 2 * np.log(form.factor[0]).sum())

        # The whitening averages over about so many rows.
        memories = np.append(0, 2.0 ** np.arange(-2, np.log2(np.clip(len(self) / 8, 1, 500))))
        scans = [("measurement", memories ** (2 * order) * (2 if order == 1 else 9))]
        inherited = [("inherited", _INHERITED)] if self.bands[3].any() else []
        further = [("proportional", _PROPORTIONAL), *inherited, *scans]
        best, lowest = self, (before := deviance(self))
        for number, (name, weights) in enumerate(scans + further):
            if number == 1 and not best.mix.measurement and not self.bands[3].any():
                break
            for weight in weights:
                try:
                    form = best.with_mix(best.mix._replace(**{name: weight}))
                except np.linalg.LinAlgError:  # so long a memory is lost to rounding
                    break
                if (score := deviance(form)) < lowest:
                    best, lowest = form, score
                elif score > lowest + 50 and weight > getattr(best.mix, name):
                    break
        return best, before - lowest


def _intervals(path: Path, measured: Array) -> tuple[Array, Array, Array, Array]:
    """Find the stretches of the path between consecutive measurements.

    Returns their first and last rows, the steps that lie in them, and the stretch of each of those steps.
    """
    seen = np.flatnonzero(~np.isnan(measured))
    covered = np.diff(np.searchsorted(path.rows, seen)) == np.diff(seen)
    first, last = seen[:-1][covered], seen[1:][covered]
    interval = np.searchsorted(first, path.rows, side="right") - 1
    steps = np.flatnonzero((interval >= 0) & (path.rows < np.append(last, 0)[interval]))
    return first, last, steps, interval[steps]


def _blocks(table: Array) -> list[Array]:
    return np.array_split(table, table.size // _BLOCK + 1)


def _selector(rows: Array, width: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows)), (np.arange(len(rows)), rows)), (len(rows), width))


def _bands(matrix: sparse.csr_array, count: int) -> Array:
    bands = np.zeros((count, matrix.shape[0]))
    for offset in range(min(count, matrix.shape[0])):
        bands[offset, : matrix.shape[0] - offset] = matrix.diagonal(-offset)
    return bands / bands[0].mean() if bands.any() else bands
