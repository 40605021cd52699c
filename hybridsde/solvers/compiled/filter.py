"""The compiled continuous-discrete extended Kalman filter, for many vectors of values (lanes) at once."""

from typing import NamedTuple, Self

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.observation import Innovations
from hybridsde.solvers.compiled.block_tapes import BlockTapes, block_tapes
from hybridsde.solvers.compiled.dynamics import Dynamics, dynamics_of
from hybridsde.solvers.compiled.features import feature_layers
from hybridsde.solvers.compiled.filter_program import FilterProgram
from hybridsde.solvers.compiled.jumps import JumpInputs, update_with_jumps
from hybridsde.solvers.compiled.kernel import Count, Flag, in_place, inlined, make_registers
from hybridsde.solvers.compiled.prediction import Interval, predict, predict_few, rescale
from hybridsde.solvers.compiled.simd import WIDTH, aligned_empty, aligned_zeros, block_at, minimum, padded
from hybridsde.solvers.compiled.stiff import predict_stiff
from hybridsde.solvers.compiled.update import Sensing, update
from hybridsde.solvers.filter_inputs import FilterInputs

WIDE_PRIOR = 10  # spreads, for a state that is measured in a first row
_CREDIT = 2000  # steps that a stiff model may halve at first
_INSTANT = 1e-6  # of an exposure: a first row has no past, so its averages are those of a moment


class Moments(NamedTuple):
    """For each row: the state before and after its measurements, and the step's transition matrix."""

    predicted_mean: Array
    predicted: Array
    mean: Array
    covariance: Array
    transition: Array

    @classmethod
    def empty(cls, rows: int, d: int) -> Self:
        """Allocate zeros for a filter to fill. A restart keeps its zero transition."""
        return cls(*(np.zeros((rows, *[d] * axes)) for axes in (1, 2, 1, 2, 2)))


class _Prior(NamedTuple):
    """The extent (2, d, lanes), the `InitialState.moments`, and for each column the state that it shows, or −1."""

    extent: Array
    stated: Array
    shown: Array


class _Parts(NamedTuple):
    """What the compiled loop reads and writes. `inputs` holds fields of `FilterInputs`, and `moments` of `Moments`."""

    dynamics: Dynamics
    tapes: BlockTapes
    sensing: Sensing
    prior: _Prior
    exposure: Array
    inputs: tuple
    mean: Array
    covariance: Array
    moments: tuple
    room: tuple


class Filter:
    """Runs along the `inputs`, a range of rows at a time, with a lane for each row of `values`.

    Args:
        extents: (lanes, 2, d), if the lanes differ in them.
        recording: whether to keep the first lane's `moments`.

    Attributes:
        mean, covariance: of the state after the last row that was read, (d, lanes) and (d, d, lanes).
    """

    def __init__(
        self,
        model: StateSpaceModel,
        values: Array,
        inputs: FilterInputs,
        extents: Array | None = None,
        recording: bool = False,
    ) -> None:
        program, observation, self._lanes = FilterProgram.of(model), model.observation, len(values)
        self.inputs, self.observation, self.of_observation = inputs, observation, model.values_of(observation, values)
        self._jumps = JumpInputs.of(model, values, inputs) if model.jumps.states else None
        self._credit = np.array([_CREDIT]) if model.stiff else None
        values = padded(values)
        size, lanes, of_observation = program.size, len(values), model.values_of(observation, values)
        mean, covariance = aligned_zeros(size, lanes), aligned_zeros(size, size, lanes)
        self.mean, self.covariance = mean[..., : self._lanes], covariance[..., : self._lanes]
        self.moments = Moments.empty(len(inputs.measured) * recording, program.size)
        prior = _Prior(
            model.extent[..., None].repeat(lanes, axis=-1).astype(float)
            if extents is None
            else _by_lane(padded(extents)),
            model.initial.moments(inputs.forcing[inputs.starts >= 0], model.values_of(model.initial, values)),
            np.array([observation.shown.get(column, -1) for column in range(len(observation.columns))]),
        )
        # Without uncertainty only the mean has to move, unless the transition matrices are to be recorded.
        starts_certain = model.initial.is_stated.all() and not prior.stated[1].any() and not recording
        # The residual is dear, so with explicit steps the lanes that only pad a block do without.
        residual = feature_layers(model.drift, lanes if model.stiff else self._lanes)
        dynamics = dynamics_of(model, program, values, bool(starts_certain), residual)
        tape = program.sensing
        sensing = Sensing(
            *(tape.code, tape.outputs, make_registers(tape, program.first_value, values), program.direct),
            np.array(observation.variance_function(of_observation), dtype=float, order="C"),
            inputs.zero_variances,
            np.array(observation.scale_mixture(of_observation), dtype=float, order="C"),
            *(aligned_zeros(size, lanes), aligned_zeros(3, lanes), bool(program.direct.min() < 0)),
        )
        measured = self._jumps.without_own(inputs.measured) if self._jumps else inputs.measured
        self._parts = _Parts(
            *(dynamics, block_tapes(*dynamics[:3], program.is_fixed, dynamics.rate_length), sensing, prior),
            np.array(observation.exposure_time(of_observation), dtype=float),
            *((measured, *inputs[1:6], inputs.spline_coefficients), mean, covariance, tuple(self.moments)),
            (np.zeros((3, inputs.forcing.shape[1])), np.zeros((0, 0)), *aligned_zeros(3, lanes)),
        )

    def innovations(self, first: int, last: int, as_normal: bool = False) -> Innovations:
        """Read the rows from `first` up to `last`, which must follow those read before.

        `as_normal` is as in `JumpInputs`.
        """
        found = aligned_empty(last - first, self.inputs.measured.shape[1], 3, self._parts.mean.shape[1])
        jumps = self._jumps._replace(as_normal=as_normal) if self._jumps else None
        _run(self._parts, self._credit, jumps, first, found)
        return Innovations(*found[..., : self._lanes].transpose(2, 0, 1, 3))

    def advance(self, first: int, last: int) -> tuple[Array, Array]:
        """Filter these rows, and return the errors and variances of `Observation.as_normal`.

        Each is an array (scored measurements, lanes).
        """
        found, scored = self.innovations(first, last, as_normal=True), self.inputs.scored[first:last]
        with np.errstate(all="ignore"):
            scaled, normal = self.inputs.measured[first:last], self.observation.is_normal
            errors, variances = found[:2] if normal else self.observation.as_normal(scaled, found, self.of_observation)
        own = slice(None) if scored.all() else np.flatnonzero(scored)  # a slice copies nothing
        return errors.reshape(-1, self._lanes)[own], variances.reshape(-1, self._lanes)[own]


def _by_lane(rows: Array) -> Array:
    return np.array(np.moveaxis(rows, 0, -1), dtype=float, order="C")


@in_place
def _run(parts: _Parts, credit: Array | None, jumps: JumpInputs | None, first: int, found: Array) -> None:
    """Filter the rows from `first` on, with unrolled loops for two or three states.

    Only a stiff model gives a `credit`. With None there or for `jumps`, Numba does not compile their code.
    """
    size = len(parts.mean)
    is_plain = len(parts.dynamics.residual.layers) == 0 and len(parts.moments[0]) == 0
    if credit is None and jumps is None:
        if is_plain and size == 2:
            return _run_rows(np.int64(2), is_plain, parts, credit, jumps, first, found)
        if is_plain and size == 3:
            return _run_rows(np.int64(3), is_plain, parts, credit, jumps, first, found)
    return _run_rows(size, np.bool_(False), parts, credit, jumps, first, found)


@inlined
def _run_rows(
    size: Count, is_few: Flag, parts: _Parts, credit: Array | None, jumps: JumpInputs | None, first: int, found: Array
) -> None:
    dynamics, tapes, sensing, prior, exposure, inputs, mean, covariance, moments, room = parts
    measured, forcing, change, substeps, guesses, starts, spline = inputs
    lanes, d, recording = mean.shape[1], guesses.shape[1], not is_few and len(moments[0]) > 0
    rates, transition, zeros, closed, opened = room
    for k in range(first, first + len(found)):
        row, count = (k - 1, substeps[k]) if substeps[k] else (k, 1)
        if recording:
            transition = moments[4][k]
            for i in range(size if substeps[k] else 0):
                transition[i, i] = 1
        if substeps[k] == 0:
            _restart(prior, starts[k], measured[k], guesses[k], mean, covariance)
            rates.fill(0)
            for lane in range(lanes):
                opened[lane] = _INSTANT * exposure[lane]
        else:
            dt = change[row, -1]
            for j in range(forcing.shape[1]):
                a, b = (spline[row, 0, j], spline[row, 1, j]) if len(spline) else (0.0, 0.0)
                rates[0, j], rates[1, j], rates[2, j] = (change[row, j] + a) / dt, (b - a) / dt**2, -b / dt**3
            for lane in range(0, lanes, WIDTH):
                block = block_at(lane)
                opened[block,] = minimum(exposure[block,], dt)
                closed[block,] = dt - opened[block,]
            interval = Interval(forcing[row], rates, zeros, closed, count)
            if is_few:
                predict_few(size, dynamics, tapes, interval, mean, covariance)
            else:
                _predict(dynamics, tapes, interval, mean, covariance, transition, credit)
        if size > d:  # the shutter opens: integrate the signals afresh, and divide by the time
            rescale(d, zeros, mean, covariance, transition)
            interval = Interval(forcing[row], rates, closed, opened, count)
            _predict(dynamics, tapes, interval, mean, covariance, transition, credit)
            for lane in range(lanes):
                opened[lane] = 1 / opened[lane]
            rescale(d, opened, mean, covariance, transition)
        if recording:
            _store(mean, covariance, moments[0][k], moments[1][k])
        update(size, sensing, measured[k], forcing[k], mean, covariance, found[k - first])
        if jumps is not None:
            update_with_jumps(jumps, k, mean, covariance, found[k - first], moments)
        if recording:
            _store(mean, covariance, moments[2][k], moments[3][k])


@inlined
def _predict(
    dynamics: Dynamics,
    tapes: BlockTapes,
    interval: Interval,
    mean: Array,
    covariance: Array,
    transition: Array,
    credit: Array | None,
) -> None:
    if credit is None:
        predict(dynamics, tapes, interval, mean, covariance, transition)
    else:
        forcing, rates, begin, length, substeps = interval
        predict_stiff(dynamics, forcing, rates, begin, length, substeps, mean, covariance, transition, credit)


@in_place
def _restart(prior: _Prior, start: int, measured: Array, guess: Array, mean: Array, covariance: Array) -> None:
    extent, stated, shown = prior
    mean.fill(0)
    covariance.fill(0)
    for i in range(len(guess)):
        width = 1
        for column in range(len(shown)):
            if shown[column] == i and not np.isnan(measured[column]):
                width = WIDE_PRIOR
        for lane in range(mean.shape[1]):
            if start >= 0 and not np.isnan(stated[0, start, i, lane]):
                mean[i, lane], covariance[i, i, lane] = stated[0, start, i, lane], stated[1, start, i, lane]
            else:
                mean[i, lane] = extent[0, i, lane] if np.isnan(guess[i]) else guess[i]
                covariance[i, i, lane] = (width * extent[1, i, lane]) ** 2


@in_place
def _store(mean: Array, covariance: Array, mean_out: Array, covariance_out: Array) -> None:
    for i in range(len(mean)):
        mean_out[i] = mean[i, 0]
        for j in range(len(mean)):
            covariance_out[i, j] = covariance[i, j, 0]
