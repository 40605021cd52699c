"""The compiled continuous-discrete extended Kalman filter, for many vectors of values (lanes) at once."""

from typing import NamedTuple, Self

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.observation import Innovations
from hybridsde.solvers.compiled.dynamics import Dynamics, dynamics_of
from hybridsde.solvers.compiled.features import feature_layers
from hybridsde.solvers.compiled.filter_program import FilterProgram
from hybridsde.solvers.compiled.jumps import JumpInputs, update_with_jumps
from hybridsde.solvers.compiled.kernel import in_place, make_registers
from hybridsde.solvers.compiled.prediction import predict, rescale
from hybridsde.solvers.compiled.simd import aligned_zeros, padded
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
        """Zeros, which a filter fills. A restart keeps its zero transition."""
        return cls(*(np.zeros((rows, *[d] * axes)) for axes in (1, 2, 1, 2, 2)))


class _Prior(NamedTuple):
    """The extent (2, d, lanes), the `InitialState.moments`, and for each column the state that it shows, or −1."""

    extent: Array
    stated: Array
    shown: Array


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
        values = padded(values)
        size, lanes, of_observation = program.size, len(values), padded(self.of_observation)
        self._mean, self._covariance = aligned_zeros(size, lanes), aligned_zeros(size, size, lanes)
        self.mean, self.covariance = self._mean[..., : self._lanes], self._covariance[..., : self._lanes]
        self.moments = Moments.empty(len(inputs.measured) * recording, program.size)
        self._jumps = JumpInputs.of(model, values[: self._lanes], inputs)
        self._rows = (self._jumps.without_own(inputs.measured), *inputs[1:6], inputs.bends)
        self._exposure = np.array(observation.exposure_time(of_observation), dtype=float)
        self._prior = _Prior(
            _by_lane(np.tile(model.extent, (lanes, 1, 1)) if extents is None else padded(extents)),
            model.initial.moments(inputs.forcing[inputs.starts >= 0], model.values_of(model.initial, values)),
            np.array([observation.shown.get(column, -1) for column in range(len(observation.columns))]),
        )
        starts_certain = model.initial.is_stated.all() and not self._prior.stated[1].any()
        self._dynamics = dynamics_of(model, program, values, bool(starts_certain))
        if not model.stiff:  # the residual is dear, and the lanes that only pad a block do without
            self._dynamics = self._dynamics._replace(residual=feature_layers(model.drift, self._lanes))
        self._credit = np.array([_CREDIT]) if model.stiff else None
        tape = program.sensing
        self._sensing = Sensing(
            *(tape.code, tape.outputs, make_registers(tape, program.first_value, values), program.direct),
            np.array(observation.variance_function(of_observation), dtype=float, order="C"),
            np.array(observation.scale_mixture(of_observation), dtype=float, order="C"),
            *(aligned_zeros(size, lanes), aligned_zeros(3, lanes), bool(program.direct.min() < 0)),
        )

    def innovations(self, first: int, last: int, as_normal: bool = False) -> Innovations:
        """Read the rows from `first` up to `last`, which must follow those read before.

        `as_normal` is as in `JumpInputs`.
        """
        found = aligned_zeros(last - first, 3, self.inputs.measured.shape[1], self._mean.shape[1])
        parts = (self._dynamics, self._sensing, self._prior, self._exposure, self._credit)
        jumps = self._jumps._replace(as_normal=as_normal) if len(self._jumps.places) else None
        room = (np.zeros((3, self.inputs.forcing.shape[1])), np.zeros((0, 0)), *aligned_zeros(3, found.shape[-1]))
        _run(*parts, jumps, self._rows, first, self._mean, self._covariance, found, tuple(self.moments), room)
        return Innovations(*np.moveaxis(found[..., : self._lanes], 1, 0))

    def advance(self, first: int, last: int) -> tuple[Array, Array]:
        """Like `innovations`, but `Observation.as_normal`, and (scored measurements, lanes) each."""
        found, scored = self.innovations(first, last, as_normal=True), self.inputs.scored[first:last]
        with np.errstate(all="ignore"):
            scaled, normal = self.inputs.measured[first:last], self.observation.is_normal
            errors, variances = found[:2] if normal else self.observation.as_normal(scaled, found, self.of_observation)
        return errors[scored], variances[scored]


def _by_lane(rows: Array) -> Array:
    return np.array(np.moveaxis(rows, 0, -1), dtype=float, order="C")


@in_place
def _run(
    dynamics: Dynamics,
    sensing: Sensing,
    prior: _Prior,
    exposure: Array,
    credit: Array | None,
    jumps: JumpInputs | None,
    inputs: tuple,
    first: int,
    mean: Array,
    covariance: Array,
    found: Array,
    moments: tuple,
    room: tuple,
) -> None:
    measured, forcing, change, substeps, guesses, starts, bends = inputs
    (size, lanes), d, recording = mean.shape, guesses.shape[1], len(moments[0]) > 0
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
                a, b = (bends[row, 0, j], bends[row, 1, j]) if len(bends) else (0.0, 0.0)
                rates[0, j], rates[1, j], rates[2, j] = (change[row, j] + a) / dt, (b - a) / dt**2, -b / dt**3
            for lane in range(lanes):
                opened[lane] = min(exposure[lane], dt)
                closed[lane] = dt - opened[lane]
            _predict(dynamics, forcing[row], rates, zeros, closed, count, mean, covariance, transition, credit)
        if size > d:  # the shutter opens: integrate the signals afresh, and divide by the time
            rescale(d, zeros, mean, covariance, transition)
            _predict(dynamics, forcing[row], rates, closed, opened, count, mean, covariance, transition, credit)
            for lane in range(lanes):
                opened[lane] = 1 / opened[lane]
            rescale(d, opened, mean, covariance, transition)
        if recording:
            _store(mean, covariance, moments[0][k], moments[1][k])
        update(sensing, measured[k], forcing[k], mean, covariance, found[k - first])
        if jumps is not None:  # which is decided when compiling
            update_with_jumps(jumps, k, mean, covariance, found[k - first], moments)
        if recording:
            _store(mean, covariance, moments[2][k], moments[3][k])


@in_place
def _predict(
    dynamics: Dynamics,
    forcing: Array,
    rates: Array,
    begin: Array,
    length: Array,
    substeps: int,
    mean: Array,
    covariance: Array,
    transition: Array,
    credit: Array | None,
) -> None:
    """A stiff model gives a `credit`. With None, Numba does not even compile the implicit steps."""
    if credit is None:
        predict(dynamics, forcing, rates, begin, length, substeps, mean, covariance, transition)
    else:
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
