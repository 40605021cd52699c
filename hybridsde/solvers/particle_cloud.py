"""Particles as the lanes of the Kalman filter. Each is a small Gaussian, which a draw turns back into a point."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import sympy
from scipy.special import ndtri

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.model.bounds import FREE, VANISHING, bounds_of
from hybridsde.model.drift import Drift
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.noise import ProcessNoise
from hybridsde.model.observation import Observation
from hybridsde.solvers.compiled.draws import draw_in_turn, resample
from hybridsde.solvers.compiled.filter import Filter
from hybridsde.solvers.compiled.update import update
from hybridsde.solvers.filter_inputs import FilterInputs
from hybridsde.solvers.schedule import schedule_of
from hybridsde.symbolic.functions import derivative

_LATTICE = np.sqrt(np.array(list(sympy.primerange(2000)), dtype=float)) % 1  # Richtmyer's
_JUMPING = 0.1  # the least share of the particles that jump between two rows
_UNGUIDED = 0.15  # the share of the particles that ignore a guide, which bounds the weights
_PINNED = 0.1  # a guide's sd over the state's, below which the state's skew would make the draws miss
_RELINEARISATIONS, _REACH = 3, 2  # of a curved signal, and the sds by which each may move on from the last
_WIDEST = 3  # of a volatility's spread over the data: its first prior, if it hardly returns to a mean


class Cloud(Filter):
    """The particles of one `run`: a group of `count` for each row of `values`.

    The Kalman filter under it has a row at the end of each substep, and by itself neither measures nor jumps. Where
    runs differ, each particle draws effects of its own and hands them down to its children.

    Args:
        data: the rows of all the runs, which `measure` reads.
        count: a multiple of the vectors' width.
        streams: of random numbers, which the groups take in turn. Among groups that share one, the differences are
            smooth in the values.

    Attributes:
        values: (lanes, values), with each particle's effects. Among every `stride` lanes they are the same.
        intervals: for each of the run's rows in `data`, the filter's rows that lead to it.
        log_weights: (lanes,), since the last `resample`.
        is_conjugate: marks the columns that are linear in the states and have a normal error of a fixed size. An exact
            sensor counts too, by its tangent in the last substep, since no drawn state would match it.
        is_count: marks the columns of counts.
    """

    def __init__(
        self,
        model: StateSpaceModel,
        values: Array,
        data: FilterInputs,
        run: Run,
        count: int,
        rng: np.random.Generator,
        streams: int,
    ) -> None:
        self.data, self._rng, self._drawn, self.log_weights = data, rng, 0, np.zeros(len(values) * count)
        self._count, self._streams = count, streams
        roots = model.variation.roots(model.values_of(model.variation, values)).repeat(count, axis=0)
        effects = np.einsum("lij,jl->li", roots, np.tile(self._normals(roots.shape[1]), len(values) // streams))
        (inputs, self.intervals), self.stride = _by_substep(model, run, data), 1 if effects.size else count
        extents = np.repeat([_extent(model.at(row), data.forcing[0]) for row in values], count, axis=0)
        super().__init__(model, model.of_run(values.repeat(count, axis=0), effects), inputs, extents)
        self._jumps, dynamics, sensing = None, self._parts.dynamics, self._parts.sensing
        self._jumping, self._sensing = model.jumps.table(model.values_of(model.jumps, self.values)), sensing
        self._parts = self._parts._replace(sensing=sensing._replace(is_indirect=False))  # no signal at each substep
        self._nonlinear, self._is_linear = _linearity(model.drift, model.noise, model.observation)
        constant, self.is_count, square = np.count_nonzero(sensing.variance_function, axis=-1) > 0
        is_single = sensing.mixture[0, 0, :, 0] == 1
        self.is_conjugate = (self._is_linear & is_single | ~constant) & ~self.is_count & ~square
        # The average of a count cannot be negative.
        of_averages = np.where(self.is_count, VANISHING, FREE)[: len(model.observation.averaged)]
        self._bounds = np.append(bounds_of(model, data.forcing, data.guesses), of_averages)
        self._powers = np.append(_powers(model, data.forcing[0]), np.full(len(of_averages), 0.5))
        if not model.noise.is_constant:  # only an exact measurement needs the law's floor
            exact = [state for column, state in model.observation.shown.items() if not constant[column]]
            dynamics.least[np.isin(range(len(self.mean)), exact, invert=True)] = 0
            dynamics.process[:] = dynamics.least

    def move(self, interval: range) -> None:
        """Carry the particles through one of the `intervals`. The last substep is left undrawn.

        Between substeps, the states on which anything depends in a non-linear way are drawn. The rest stay Gaussian.
        """
        if not (self.inputs.substeps[interval.start] and (len(self._nonlinear) or self.model.jumps.states)):
            self.innovations(interval.start, interval.stop)
            return
        for row in interval:
            if row > interval.start:
                self.draw(self._nonlinear)
            self._jump(self.inputs.change[row - 1, -1] / 2, 2 * len(interval))
            if self.model.is_compiled:
                self.innovations(row, row + 1)
            else:
                from hybridsde.solvers.torch.filter import predict_lanes  # torch is slow to import

                state = self.mean, self.covariance, self._parts.dynamics.process, self._parts.dynamics.least
                predict_lanes(self.model, self.values[:: self.stride], self.inputs, row, state)
            self._jump(self.inputs.change[row - 1, -1] / 2, 2 * len(interval))

    def _jump(self, h: float, chances: int) -> None:
        """Draw how many jumps fall in the time `h`, which is one of so many in a row. Their sizes stay Gaussian.

        Rare jumps are drawn too often and weighted down, so that some particles have one where the data does.
        """
        for place, i in enumerate(self.model.jumps.states.values()):
            rate, mean, sd = self._jumping[:, place]
            proposed = max(float(np.nanmean(expected := rate * h)), _JUMPING / chances)
            counts = np.resize(self._rng.poisson(proposed, self._streams * self._count), len(rate))
            self.log_weights += counts * np.log(expected / proposed + 1e-300) + proposed - expected
            self.mean[i] += counts * mean
            self.covariance[i, i] += counts * sd**2

    def draw(self, states: Array | None = None) -> None:
        """Draw these `states`, by default all."""
        states = np.arange(len(self.mean)) if states is None else states
        draw_in_turn(states, self._bounds, self._powers, self._normals(len(states)), self.mean, self.covariance)

    def draw_near(self, mean: Array, covariance: Array) -> None:
        """Draw all states with normals that aim at these Gaussians, and correct the weights for that aim.

        The guide only chooses the normals, so a poor one adds no bias. A state keeps its bound and its skew, unless
        the guide pins it down. Its last substep is then normal, as for an exact measurement.
        """
        states, own, bounds = np.arange(len(mean)), (self.mean.copy(), self.covariance.copy()), self._bounds.copy()
        normals, log_ratio = np.tile(self._normals(len(mean) + 1), mean.shape[1] // self._streams // self._count), 0.0
        for i in states:
            sd = np.sqrt(own[1][i, i])
            shift, scale = (mean[i] - own[0][i]) / sd, np.sqrt(covariance[i, i]) / sd
            shift, scale = np.where((sd > 1e-12 * np.abs(mean[i])) & (scale > 0), [shift, scale], [[0], [1]])
            bounds[i] = FREE if np.mean(scale < _PINNED) > 0.5 else bounds[i]
            normals[i] = np.where(normals[-1] < ndtri(_UNGUIDED), normals[i], shift + scale * normals[i])
            of_guide = (normals[i] - shift) / scale
            log_ratio += (normals[i] ** 2 - of_guide**2) / 2 - np.log(scale)
            for normal, each in ((normals[i], own), (of_guide, (mean, covariance))):
                draw_in_turn(states[i : i + 1], np.full(len(mean), FREE), self._powers, normal[None], *each)
        draw_in_turn(states, bounds, self._powers, normals, self.mean, self.covariance)
        self.log_weights -= np.log(_UNGUIDED + (1 - _UNGUIDED) * np.exp(log_ratio))

    def _normals(self, count: int) -> Array:
        """Return normals (count, streams · particles) from a randomly shifted lattice over the particles' places.

        `resample` has sorted the particles, so they cover the joint distribution of state and noise more evenly than
        independent draws would.
        """
        steps = _LATTICE.take(self._drawn + np.arange(count), mode="wrap")[:, None, None]
        uniform = steps * np.arange(self._count) + self._rng.random((count, self._streams, 1))
        self._drawn += count
        return ndtri(uniform - np.floor(uniform)).reshape(count, self._streams * self._count)

    def measure(self, row: int, columns: Array, mean: Array, covariance: Array) -> Array:
        """Condition these Gaussians as the Kalman filter would, on the marked `columns` of a row of the `data`.

        A curved signal is linearised anew near the result, so that a sharp sensor is met. Returns the fields of
        `Innovations`, (3, columns, lanes).
        """
        found, data, sensing = np.empty((len(columns), 3, mean.shape[1])), self.data, self._sensing
        reading, rest = np.where(columns, data.measured[row], np.nan), (data.edges[row : row + 1], data.forcing[row])
        about, is_curved = mean, (columns & ~self._is_linear).any() and covariance.any()
        for _ in range(_RELINEARISATIONS if is_curved else 0):
            update(len(mean), sensing, reading, *rest, trial := mean.copy(), covariance.copy(), found)
            reach = _REACH * np.sqrt(np.einsum("iil->il", covariance).clip(0))
            about = np.clip(trial, about - reach, about + reach)
            update(len(mean), self._sensing, np.nan * reading, *rest, about, covariance, found)
            sensing = sensing._replace(is_indirect=False)  # so it keeps the tangents that this empty row has left
        update(len(mean), sensing, reading, *rest, mean, covariance, found)
        return found.swapaxes(0, 1)

    def resample(self) -> tuple[Array, Array, Array]:
        """Replace the particles by children of equal weights.

        Returns each group's log mean weight and effective number of particles, and each child's parent.
        """
        count, spreads = self._count, self.model.extent[1]
        log_weights = np.where(np.isfinite(self.log_weights), self.log_weights, -np.inf).reshape(-1, count)
        highest = log_weights.max(axis=1, keepdims=True)
        weights = np.where(highest > -np.inf, np.exp(log_weights - highest), 1)
        level, offsets = weights.mean(axis=1, keepdims=True), np.resize(self._rng.random(self._streams), len(weights))
        # Along the state that is most uncertain, close weights choose close particles.
        widest = np.argmax(np.nan_to_num(self.mean[: len(spreads), :count].std(axis=1) / spreads))
        parents = np.empty(weights.size, dtype=np.int64)
        resample(weights / level, self.mean[widest].reshape(-1, count).argsort(axis=1), offsets, parents)
        own = [*self._of_values, self.values.T, self._jumping] if self.stride == 1 else [self._parts.dynamics.process]
        for each in (self.mean, self.covariance, *own):
            each[:] = each.take(parents, axis=-1)
        self.log_weights, self._drawn = np.zeros(len(parents)), 0
        effective = count * level[:, 0] ** 2 / np.mean(weights**2, axis=1) * (highest[:, 0] > -np.inf)
        return (highest + np.log(level))[:, 0], effective, parents


def _by_substep(model: StateSpaceModel, run: Run, data: FilterInputs) -> tuple[FilterInputs, list[range]]:
    """Lay out `run` without measurements and with a row for each substep. Also group those by the rows they lead to."""
    rows = schedule_of(model, [run])
    ends = np.cumsum(np.maximum(rows.substeps, 1))
    stops = np.interp(np.setdiff1d(np.arange(1, ends[-1]), ends), ends, rows.forcing[:, -1])
    unread = np.full((ends[-1], len(model.measured)), np.nan)
    inputs = replace(data, **vars(schedule_of(model, [run], stops)), measured=unread, edges=data.edges[:0])
    return inputs, list(map(range, [0, *ends], ends))


def _extent(model: StateSpaceModel, forcing: Array) -> Array:
    """Return the model's extent, but for a volatility that moves by itself the distribution in which it settles.

    Its first value says something of its mean and its spread, which a prior that ignored the values would bias.
    """
    extent, states = model.extent.astype(float), model.variables.symbols[: len(model.variables.states)]
    for i, state in enumerate(states if model.variables.hidden and model.noise.diagonal else ()):
        sets_noise = any(row.has_free(state) for j, row in enumerate(model.noise.diagonal) if j != i)
        is_alone = model.drift.expressions[i].free_symbols & set(states) == {state}
        if state.name in model.variables.hidden and sets_noise and is_alone:
            point = np.append(extent[0], forcing)[:, None]
            if (slope := model.drift.jacobian(point, model.drift_values)[0, i, i]) < 0:
                point[i] -= model.drift_at(point)[i] / slope
                spread = model.noise.sizes(point, model.values_of(model.noise))[i, 0] / np.sqrt(-2 * slope)
                extent[:, i] = point[i, 0], min(spread, _WIDEST * extent[1, i])
    return extent


def _powers(model: StateSpaceModel, forcing: Array) -> Array:
    """Find the power of each state, at least a half, by which its noise grows at a typical size."""
    d, sizes = len(model.extent[0]), np.abs(model.extent).sum(axis=0)
    points = np.vstack([sizes[:, None] * (1 + np.eye(d, d + 1)), np.tile(forcing[:, None], d + 1)])
    noise = model.noise.sizes(points, model.values_of(model.noise)) + 1e-300
    return np.clip(np.nan_to_num(np.log2(noise.diagonal() / noise[:, -1])), 0.5, 2)


@lru_cache(maxsize=8)
def _linearity(drift: Drift, noise: ProcessNoise, observation: Observation) -> tuple[Array, Array]:
    """Find the states that a Gaussian cannot stand for between rows, and mark the signals that are linear.

    Given the former, the drift is linear in the other states, and the noise does not depend on them.
    """
    variables = drift.variables
    states = variables.symbols[: len(variables.states)]
    slopes = [derivative(row, state) for row in [*drift.expressions, *observation.averaged] for state in states]
    used = set().union(*(each.free_symbols for each in [*slopes, *noise.diagonal, *noise.covariances]))
    is_opaque = not (drift.is_symbolic and noise.is_symbolic)
    nonlinear = np.flatnonzero([is_opaque or each in used or each.name in variables.nonnegative for each in states])
    states += observation.averages
    is_linear = [not any(derivative(signal, by).has_free(*states) for by in states) for signal in observation.signals]
    return nonlinear, np.array(is_linear)
