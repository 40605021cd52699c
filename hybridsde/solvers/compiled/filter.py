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
from hybridsde.solvers.compiled.prediction import Interval, apply_event, predict, predict_few, rescale
from hybridsde.solvers.compiled.simd import WIDTH, aligned_empty, aligned_zeros, block_at, maximum, minimum, padded
from hybridsde.solvers.compiled.stiff import predict_stiff
from hybridsde.solvers.compiled.update import Sensing, update
from hybridsde.solvers.filter_inputs import FilterInputs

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


class _Parts(NamedTuple):
    """What the compiled loop reads and writes. `moments` holds the fields of `Moments`.

    Attributes:
        events: the code, the outputs and the registers of their tape.
        exposure: each lane's time, the observation's `fills_intervals`, and its `count_steps`.
    """

    dynamics: Dynamics
    tapes: BlockTapes
    sensing: Sensing
    events: tuple
    exposure: tuple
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
        self.model, self.inputs = model, inputs
        self._jumps = JumpInputs.of(model, values, inputs) if model.jumps.states else None
        self._credit = np.array([_CREDIT]) if model.stiff else None
        self._values = values = padded(values)
        size, lanes, of_observation = program.size, len(values), model.values_of(observation, values)
        mean, covariance = aligned_zeros(size, lanes), aligned_zeros(size, size, lanes)
        self.mean, self.covariance = mean[..., : self._lanes], covariance[..., : self._lanes]
        self.moments = Moments.empty(len(inputs.measured) * recording, program.size)
        self._extents = model.extent[None].repeat(lanes, axis=0) if extents is None else padded(extents)
        # Without uncertainty only the mean has to move, unless the transition matrices are to be recorded.
        starts_certain = model.initial.is_certain and not recording
        # The residual is dear, so with explicit steps the lanes that only pad a block do without.
        residual = feature_layers(model.drift, lanes if model.stiff else self._lanes)
        dynamics = dynamics_of(model, program, values, bool(starts_certain), residual)
        tape = program.sensing
        sensing = Sensing(
            *(tape.code, tape.outputs, make_registers(tape, program.first_value, values), program.direct),
            np.array(observation.variance_function(of_observation), dtype=float, order="C"),
            inputs.zero_variances.copy(),
            np.array(observation.scale_mixture(of_observation), dtype=float, order="C"),
            *(aligned_zeros(size, lanes), aligned_zeros(4, lanes), bool(program.direct.min() < 0)),
        )
        events = (
            program.events.code,
            program.events.outputs,
            make_registers(program.events, program.first_value, values),
        )
        exposure = np.array(observation.exposure_time(of_observation), dtype=float)
        self._parts = _Parts(
            *(dynamics, block_tapes(*dynamics[:3], program.is_fixed, dynamics.rate_length), sensing, events),
            (exposure, observation.fills_intervals, observation.count_steps()),
            *(mean, covariance, tuple(self.moments)),
            (np.zeros((3, inputs.forcing.shape[1])), np.zeros((0, 0)), *aligned_zeros(4, lanes)),
        )
        self._of_values = [*(dynamics.registers, dynamics.least, dynamics.process, events[2], exposure)]
        self._of_values += [sensing.registers, sensing.variance_function, sensing.mixture]

    @classmethod
    def along_each(cls, model: StateSpaceModel, values: Array, each: list[FilterInputs]) -> list[tuple[Array, Array]]:
        """Return what `advance` finds in each of several inputs, with its own lanes of `values` (inputs, lanes, ·).

        For short runs, setting up a filter costs more than running it. So one is set up for all their lanes at once.
        """
        found, blocks = [], np.array([padded(own) for own in values])
        every, running = cls(model, np.concatenate(blocks), each[0]), cls(model, np.abs(values).max(axis=0), each[0])
        for run, (inputs, own) in enumerate(zip(each, blocks, strict=True)):
            for target, source in zip(running._of_values, every._of_values, strict=True):
                target[:] = source[..., run * len(own) : (run + 1) * len(own)]
            running._parts.sensing.zero_variances[:] = inputs.zero_variances
            running.inputs, running._values, running._credit = inputs, own, np.array([_CREDIT]) if model.stiff else None
            found.append(running.advance(0, len(inputs.measured)))
        return found

    @property
    def of_observation(self) -> Array:
        """The observation's values in each lane."""
        return self.model.values_of(self.model.observation, self._values[: self._lanes])

    def innovations(self, first: int, last: int, as_normal: bool = False) -> Innovations:
        """Read the rows from `first` up to `last`, which must follow those read before.

        `as_normal` is as in `JumpInputs`.
        """
        found = aligned_empty(last - first, self.inputs.measured.shape[1], 3, self._parts.mean.shape[1])
        inputs, jumps = self.inputs, self._jumps._replace(as_normal=as_normal) if self._jumps else None
        restarts = first + np.flatnonzero(inputs.substeps[first:last] == 0)
        measured = jumps.without_own(inputs.measured, slice(first, last)) if jumps else inputs.measured[first:last]
        rows = (measured, inputs.edges, inputs.priors(self.model, restarts, self._values, self._extents))
        schedule = (inputs.forcing, inputs.change, inputs.spline_coefficients, inputs.substeps, inputs.fires)
        _run(self._parts, (*rows, *schedule, inputs.shutter), self._credit, jumps, first, found)
        return Innovations(*found[..., : self._lanes].transpose(2, 0, 1, 3))

    def advance(self, first: int, last: int) -> tuple[Array, Array]:
        """Filter these rows, and return the errors and variances of `Observation.as_normal`.

        Each is an array (scored measurements, lanes).
        """
        found, scored = self.innovations(first, last, as_normal=True), self.inputs.scored[first:last]
        errors, variances = self.inputs.as_normal(
            self.model.observation, found, self.of_observation, slice(first, last)
        )
        own = slice(None) if scored.all() else np.flatnonzero(scored)  # a slice copies nothing
        return errors.reshape(-1, self._lanes)[own], variances.reshape(-1, self._lanes)[own]


@in_place
def _run(
    parts: _Parts, inputs: tuple, credit: Array | None, jumps: JumpInputs | None, first: int, found: Array
) -> None:
    """Filter the rows from `first` on, with unrolled loops for two or three states.

    `inputs` holds the measurements and the restarts' priors of these rows alone, and other fields of `FilterInputs`.
    Only a stiff model gives a `credit`. With None there or for `jumps`, Numba does not compile their code.
    """
    size = len(parts.mean)
    is_plain = len(parts.dynamics.residual.layers) == 0 and len(parts.moments[0]) == 0
    if credit is None and jumps is None:
        if is_plain and size == 2:
            return _run_rows(np.int64(2), is_plain, parts, inputs, credit, jumps, first, found)
        if is_plain and size == 3:
            return _run_rows(np.int64(3), is_plain, parts, inputs, credit, jumps, first, found)
    return _run_rows(size, np.bool_(False), parts, inputs, credit, jumps, first, found)


@inlined
def _run_rows(
    size: Count,
    is_few: Flag,
    parts: _Parts,
    inputs: tuple,
    credit: Array | None,
    jumps: JumpInputs | None,
    first: int,
    found: Array,
) -> None:
    dynamics, tapes, sensing, events, (exposure, fills_intervals, count_steps), mean, covariance, moments, room = parts
    measured, edges, priors, forcing, change, spline, substeps, fires, shutter = inputs
    lanes, d, recording = mean.shape[1], priors.shape[2], not is_few and len(moments[0]) > 0
    (rates, transition, zeros, closed, opened, factors), restarts = room, 0
    for k in range(first, first + len(found)):
        row, count, dt = (k - 1, substeps[k], change[k - 1, -1]) if substeps[k] else (k, 1, 0.0)
        until, span = (shutter[k, 0], shutter[k, 1]) if size > d else (0.0, dt)
        if recording:
            transition = moments[4][k]
            for i in range(size if substeps[k] else 0):
                transition[i, i] = 1
        if substeps[k] == 0:
            _restart(priors[restarts], mean, covariance)
            restarts += 1
            rates.fill(0)
            for lane in range(lanes):
                opened[lane] = _INSTANT * exposure[lane]
        for event in range(fires.shape[1] if substeps[k] else 0):
            if fires[row, event]:
                apply_event(dynamics, events, event, forcing[row], mean, covariance, transition)
        if dt > 0:
            for j in range(forcing.shape[1]):
                a, b = (spline[row, 0, j], spline[row, 1, j]) if len(spline) else (0.0, 0.0)
                rates[0, j], rates[1, j], rates[2, j] = (change[row, j] + a) / dt, (b - a) / dt**2, -b / dt**3
            for lane in range(0, lanes, WIDTH):
                block = block_at(lane)
                window = minimum(maximum(exposure[block,], span * fills_intervals), span)
                opened[block,] = maximum(minimum(window - until, dt), 0)
                closed[block,] = dt - opened[block,]
            interval = Interval(forcing[row], rates, zeros, closed, count)
            if is_few:
                predict_few(size, dynamics, tapes, interval, mean, covariance)
            else:
                _predict(dynamics, tapes, interval, mean, covariance, transition, credit)
        if size > d and (
            dt > 0 or substeps[k] == 0
        ):  # the shutter opens: integrate the signals, and divide by the time
            for lane in range(lanes):  # an integral goes on only if the shutter opened before a row that was added
                window = span if fills_intervals else min(exposure[lane], span)
                factors[lane] = window - until > dt * (1 + 1e-9)
            for i in range(d, size):
                rescale(i, factors, mean, covariance, transition)
            interval = Interval(forcing[row], rates, closed, opened, count)
            _predict(dynamics, tapes, interval, mean, covariance, transition, credit)
            for i in range(d, size if until == 0 else 0):
                for lane in range(lanes):
                    window = span if fills_intervals else min(exposure[lane], span)
                    factors[lane] = 1 / (opened[lane] if dt == 0 else count_steps[i - d] or window)
                rescale(i, factors, mean, covariance, transition)
        if recording:
            _store(mean, covariance, moments[0][k], moments[1][k])
        update(size, sensing, measured[k - first], edges[k : k + 1], forcing[k], mean, covariance, found[k - first])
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
def _restart(prior: Array, mean: Array, covariance: Array) -> None:
    mean.fill(0)
    covariance.fill(0)
    for i in range(prior.shape[1]):
        for lane in range(mean.shape[1]):
            mean[i, lane], covariance[i, i, lane] = prior[0, i, lane], prior[1, i, lane]


@in_place
def _store(mean: Array, covariance: Array, mean_out: Array, covariance_out: Array) -> None:
    for i in range(len(mean)):
        mean_out[i] = mean[i, 0]
        for j in range(len(mean)):
            covariance_out[i, j] = covariance[i, j, 0]
