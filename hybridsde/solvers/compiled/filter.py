"""The compiled continuous-discrete extended Kalman filter, for many vectors of values (lanes) at once."""

from typing import NamedTuple, Self

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.observation import Innovations
from hybridsde.solvers.compiled.block_tapes import BlockTapes, block_tapes
from hybridsde.solvers.compiled.dynamics import Dynamics, dynamics_of, least_covariance
from hybridsde.solvers.compiled.features import feature_layers
from hybridsde.solvers.compiled.filter_program import FilterProgram
from hybridsde.solvers.compiled.jumps import JumpInputs, update_with_jumps
from hybridsde.solvers.compiled.kernel import execute, in_place, inner, make_registers
from hybridsde.solvers.compiled.prediction import Interval, apply_event, predict, predict_few, rescale
from hybridsde.solvers.compiled.simd import WIDTH, aligned_empty, aligned_zeros, block_at, maximum, minimum, padded
from hybridsde.solvers.compiled.stiff import predict_stiff
from hybridsde.solvers.compiled.update import Sensing, update_row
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
        exposure: each lane's time, the observation's `fills_intervals`, and its `count_steps`.
        loads: if the runs have values of their own: each row's run; a table (runs, ·, lanes); and the arrays that its
            rows go to, one after the other, when a run begins.
    """

    dynamics: Dynamics
    tapes: BlockTapes
    sensing: Sensing
    exposure: tuple
    mean: Array
    covariance: Array
    moments: tuple
    room: tuple
    loads: tuple


class Filter:
    """Runs along the `inputs`, a range of rows at a time, with a lane for each row of `values`.

    Args:
        values: (lanes, size); or (runs, lanes, size), if each run has its own. Those may differ neither in the jumps
            nor in the measurement's error.
        extents: (lanes, 2, d), if the lanes differ in them.
        recording: whether to keep the first lane's `moments`.

    Attributes:
        values: those of the first run.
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
        program, observation, self._lanes = FilterProgram.of(model), model.observation, values.shape[-2]
        self.model, self.inputs = model, inputs
        self._by_run = padded(np.array(values, ndmin=3).swapaxes(0, 1)).swapaxes(0, 1)
        self.values, is_shared = self._by_run[0, : self._lanes], len(self._by_run) == 1
        self._jumps = JumpInputs.of(model, self.values, inputs) if model.jumps.states else None
        self._credit = np.array([_CREDIT]) if model.stiff else None
        values = self._by_run[0] if is_shared else np.abs(self._by_run).max(axis=0)  # zero only where all runs' are
        size, lanes = program.size, len(values)
        mean, covariance = aligned_zeros(size, lanes), aligned_zeros(size, size, lanes)
        self.mean, self.covariance = mean[..., : self._lanes], covariance[..., : self._lanes]
        self.moments = Moments.empty(len(inputs.measured) * recording, program.size)
        self._extents = model.extent[None].repeat(lanes, axis=0) if extents is None else padded(extents)
        # Without uncertainty only the mean has to move, unless the transition matrices are to be recorded.
        starts_certain = model.initial.is_certain and not recording
        # The residual is dear, so with explicit steps the lanes that only pad a block do without.
        residual = feature_layers(model.drift, lanes if model.stiff else self._lanes)
        dynamics = dynamics_of(model, program, values, bool(starts_certain), residual)
        is_plain = not (len(residual.layers) or model.events or model.stiff or self._jumps or observation.averaged)
        self._few = (0,) * size if is_plain and size in (2, 3) else None
        tape, (variance_function, mixture, exposure) = program.sensing, _of_sensors(model, values)
        sensing = Sensing(
            *(tape.code, tape.outputs, make_registers(tape, program.first_value, values), program.direct),
            *(variance_function, inputs.zero_variances.copy(), mixture),
            *(aligned_zeros(size, lanes), aligned_zeros(4, lanes), bool(program.direct.min() < 0)),
        )
        tape = program.events
        events = (tape.code, tape.outputs, make_registers(tape, program.first_value, values))
        own = slice(program.first_value, program.first_value + values.shape[1])
        registers = [dynamics.registers, sensing.registers, events[2]]
        self._of_values = [*registers, dynamics.least, dynamics.process, variance_function, mixture, exposure]
        places = [each[own] for each in registers] + [each.reshape(-1, lanes) for each in self._of_values[3:]]
        self._events = None if self._few else events
        self._parts = _Parts(
            *(dynamics, block_tapes(*dynamics[:3], program.is_fixed, dynamics.rate_length), sensing),
            (exposure, observation.fills_intervals, observation.count_steps()),
            *(mean, covariance, tuple(self.moments)),
            (np.zeros((3, inputs.forcing.shape[1])), np.zeros((0, 0)), *aligned_zeros(4, lanes)),
            (np.empty(0, np.int64), np.empty((0, 0, 0)), tuple(places)) if is_shared else self._loads(size, places),
        )

    def _loads(self, size: int, places: list[Array]) -> tuple[Array, Array, tuple]:
        """Return `_Parts.loads`: what the `places` of the values are to hold in each run."""
        (runs, lanes, _), values = self._by_run.shape, np.concatenate(self._by_run)
        least = least_covariance(self.model, size, values)
        held = [values.T, values.T, values.T, least, least, *_of_sensors(self.model, values)]
        table = np.vstack([each.reshape(-1, len(values)) for each in held]).reshape(-1, runs, lanes)
        return self.inputs.owners, np.array(table.swapaxes(0, 1), order="C"), tuple(places)

    @property
    def of_observation(self) -> Array:
        """The observation's values in each lane."""
        return self.model.values_of(self.model.observation, self.values)

    def innovations(self, first: int, last: int, as_normal: bool = False) -> Innovations:
        """Read the rows from `first` up to `last`, which must follow those read before.

        `as_normal` is as in `JumpInputs`.
        """
        found = aligned_empty(last - first, self.inputs.measured.shape[1], 3, self._parts.mean.shape[1])
        inputs, jumps = self.inputs, self._jumps._replace(as_normal=as_normal) if self._jumps else None
        restarts = first + np.flatnonzero(inputs.substeps[first:last] == 0)
        measured = jumps.without_own(inputs.measured, slice(first, last)) if jumps else inputs.measured[first:last]
        values = self._by_run[inputs.owners[restarts] if len(self._by_run) > 1 else 0]
        rows = (measured, inputs.edges, inputs.priors(self.model, restarts, values, self._extents))
        schedule = (inputs.forcing, inputs.change, inputs.spline_coefficients, inputs.substeps, inputs.fires)
        _run(
            self._parts, (*rows, *schedule, inputs.shutter), self._few, self._events, self._credit, jumps, first, found
        )
        return Innovations(*found[..., : self._lanes].transpose(2, 0, 1, 3))

    def advance(self, first: int, last: int) -> tuple[Array, Array]:
        """Filter these rows, and return the errors and variances of `Observation.as_normal`.

        Each is an array (scored measurements, lanes).
        """
        rows = slice(first, last)
        found, scored = self.innovations(first, last, as_normal=True), self.inputs.scored[rows]
        errors, variances = self.inputs.as_normal(self.model.observation, found, self.of_observation, rows)
        own = slice(None) if scored.all() else np.flatnonzero(scored)  # a slice copies nothing
        return errors.reshape(-1, self._lanes)[own], variances.reshape(-1, self._lanes)[own]


def _of_sensors(model: StateSpaceModel, values: Array) -> list[Array]:
    """Return the observation's variance function, its scale mixture and its exposure time, for rows of `values`."""
    observation, own = model.observation, model.values_of(model.observation, values)
    found = observation.variance_function(own), observation.scale_mixture(own), observation.exposure_time(own)
    return [np.array(each, dtype=float, order="C") for each in found]


@in_place
def _run(
    parts: _Parts,
    inputs: tuple,
    few: tuple | None,
    events: tuple | None,
    credit: Array | None,
    jumps: JumpInputs | None,
    first: int,
    found: Array,
) -> None:
    """Filter the rows from `first` on.

    `inputs` holds the measurements and the restarts' priors of these rows alone, and other fields of `FilterInputs`.
    Only a stiff model gives a `credit`. A plain one of two or three states gives a tuple of that length as `few`, for
    which the loops are unrolled. Any other gives `events`: their tape's code, outputs and registers. Numba compiles no
    code for what is None, so a plain model never waits for the general loops.
    """
    size = len(parts.mean) if few is None else len(few)
    dynamics, tapes, sensing, (exposure, fills_intervals, count_steps), mean, covariance, moments = parts[:7]
    measured, edges, priors, forcing, change, spline, substeps, fires, shutter = inputs
    lanes, d, recording = mean.shape[1], priors.shape[2], len(moments[0]) > 0
    (rates, transition, zeros, closed, opened, factors), restarts = parts.room, 0
    for k in range(first, first + len(found)):
        row, count, dt = (k - 1, substeps[k], change[k - 1, -1]) if substeps[k] else (k, 1, 0.0)
        until, span = (shutter[k, 0], shutter[k, 1]) if size > d else (0.0, dt)
        if recording:
            transition = moments[4][k]
            for i in range(size if substeps[k] else 0):
                transition[i, i] = 1
        if substeps[k] == 0:
            _load(parts.loads, k, dynamics.code, dynamics.registers)
            _restart(priors[restarts], mean, covariance)
            restarts += 1
            rates.fill(0)
            for lane in range(lanes):
                opened[lane] = _INSTANT * exposure[lane]
        for event in range(fires.shape[1] if substeps[k] else 0):
            if events is not None and fires[row, event]:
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
            if few is not None:
                predict_few(size, dynamics, tapes, interval, mean, covariance, transition)
            if events is not None:
                _predict(dynamics, tapes, interval, mean, covariance, transition, credit)
        # The shutter opens: integrate the signals, and divide by the time.
        if events is not None and size > d and (dt > 0 or substeps[k] == 0):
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
        update_row(size, sensing, measured[k - first], edges[k : k + 1], forcing[k], mean, covariance, found[k - first])
        if jumps is not None:
            update_with_jumps(jumps, k, mean, covariance, found[k - first], moments)
        if recording:
            _store(mean, covariance, moments[2][k], moments[3][k])


@inner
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


@inner
def _load(loads: tuple, k: int, code: Array, registers: Array) -> None:
    """Put in the values of the run that row k belongs to, and compute what the dynamics derive from those alone."""
    owners, table, places = loads
    if len(owners):
        row = 0
        for place in places:
            for i in range(len(place)):
                for lane in range(place.shape[1]):
                    place[i, lane] = table[owners[k], row + i, lane]
            row += len(place)
        execute(code, registers)


@inner
def _restart(prior: Array, mean: Array, covariance: Array) -> None:
    mean.fill(0)
    covariance.fill(0)
    for i in range(prior.shape[1]):
        for lane in range(mean.shape[1]):
            mean[i, lane], covariance[i, i, lane] = prior[0, i, lane], prior[1, i, lane]


@inner
def _store(mean: Array, covariance: Array, mean_out: Array, covariance_out: Array) -> None:
    for i in range(len(mean)):
        mean_out[i] = mean[i, 0]
        for j in range(len(mean)):
            covariance_out[i, j] = covariance[i, j, 0]
