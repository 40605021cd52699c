"""The compiled continuous-discrete extended Kalman filter, for many parameter vectors (lanes) at once.

In a substep h the mean takes a Runge–Kutta step, plus h/2 ∇²f : P for the polynomial part of the drift f.
With Φ = exp(J h/2) at the midpoint, the covariance follows Simpson's rule for the noise Q = G Gᵀ:

    P ← Φ (Φ (P + hQ/6) Φᵀ + 4hQ/6) Φᵀ + hQ/6

A noise law raises Q's diagonal to its expected variances at the midpoint.
Each measured value then makes one scalar update. Arrays end in the lane axis.
"""

from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.equations import Equations
from hybridsde.model.unknowns import Draws
from hybridsde.solvers.compiled.filter_program import FilterProgram
from hybridsde.solvers.compiled.kernel import compiled, execute, make_registers
from hybridsde.solvers.filter_inputs import FilterInputs
from hybridsde.solvers.schemes import SCHEMES

WIDE_PRIOR = 10  # spreads, for a state that is measured in a first row


class Lanes(NamedTuple):
    """A row for each lane: the drift's and law's values, Q, measurement variances, the states' place and spread."""

    values: Array
    process: Array
    measurement: Array
    centre: Array
    spread: Array

    @classmethod
    def of(cls, equations: Equations, draws: Draws) -> "Lanes":
        law = equations.noise.law
        process = (
            np.tile(np.diag(law.floor**2), (len(draws.values), 1, 1)) if law else draws.amplitudes @ draws.amplitudes.mT
        )
        measurement = draws.measurement_sd[:, : len(equations.drift.variables.measured)] ** 2
        extent = np.repeat(equations.extent[:, None], len(process), axis=1)
        return cls(np.hstack([draws.values, draws.law_values]), process, measurement, *extent)


class Moments(NamedTuple):
    """For each row: the state before and after its measurements, and the step's transition matrix."""

    predicted_mean: Array
    predicted: Array
    mean: Array
    covariance: Array
    transition: Array

    @classmethod
    def empty(cls, rows: int, d: int) -> "Moments":
        return cls(*(np.zeros((rows, *[d] * axes)) for axes in (1, 2, 1, 2, 2)))


class Filter:
    """Runs along a track, a range of rows at a time."""

    def __init__(
        self, program: FilterProgram, lanes: Lanes, track: FilterInputs, moments: Moments | None = None
    ) -> None:
        count, d = len(lanes.values), program.d
        self.track, self.moments = track, moments or Moments.empty(0, d)
        self.machine = (
            program.tape.code,
            program.tape.outputs,
            make_registers(program.tape, program.first_value, lanes.values),
            program.places,
        )
        self.model = tuple(np.array(np.moveaxis(array, 0, -1), order="C") for array in [*lanes[1:], lanes.process])
        self.state = (np.zeros((d, count)), np.zeros((d, d, count)))

    def advance(self, first: int, last: int) -> Array:
        """The innovations and their variances, (2, values, lanes): 0 and 1 where nothing is scored."""
        result = np.empty((2, last - first, self.track.measured.shape[1], self.state[0].shape[1]))
        _run(
            self.machine, self.model, tuple(self.track), self.state, SCHEMES["rk4"], first, result, tuple(self.moments)
        )
        return result.reshape(2, -1, result.shape[-1])


@compiled
def _run(
    machine: tuple, model: tuple, track: tuple, state: tuple, stages: Array, first: int, result: Array, moments: tuple
) -> None:
    least, measurement, centre, spread, process = model
    _, outputs, registers, _ = machine
    measured, forcing, change, substeps, guesses = track
    mean, covariance = state
    d, lanes = mean.shape
    begun, slope = np.zeros((d, lanes)), np.zeros((d, lanes))
    half, flow, work = np.zeros((d, d, lanes)), np.zeros((d, d, lanes)), np.zeros((d, d, lanes))
    recording = len(moments[0]) > 0
    for k in range(first, first + result.shape[1]):
        for i in range(d if recording and substeps[k] else 0):
            moments[4][k, i, i] = 1
        if substeps[k] == 0:
            _restart(measured[k], guesses[k], centre, spread, mean, covariance)
        for substep in range(substeps[k]):
            h = change[k - 1, -1] / substeps[k]
            place = (k - 1, substep, substeps[k])
            _step_mean(machine, stages, forcing, change, place, process, mean, covariance, begun, slope, half)
            for i in range(len(outputs) - d * (d + 2)):
                for lane in range(lanes):
                    process[i, i, lane] = max(least[i, i, lane], registers[outputs[d * (d + 2) + i], lane])
            _exponential(half, flow)
            _spread(flow, process, h / 6, 4 * h / 6, covariance, work)
            _spread(flow, process, 0.0, h / 6, covariance, work)
            if recording:
                _carry(flow, moments[4][k])
        if recording:
            _store(mean, covariance, moments[0][k], moments[1][k])
        for i in range(measured.shape[1]):
            if not np.isnan(measured[k, i]):
                _update(i, measured[k, i], measurement, mean, covariance, slope, result, k - first)
            if np.isnan(measured[k, i]) or substeps[k] == 0:
                for lane in range(lanes):
                    result[0, k - first, i, lane], result[1, k - first, i, lane] = 0, 1
        if recording:
            _store(mean, covariance, moments[2][k], moments[3][k])


@compiled
def _restart(measured: Array, guess: Array, centre: Array, spread: Array, mean: Array, covariance: Array) -> None:
    d, lanes = mean.shape
    for i in range(d):
        width = WIDE_PRIOR if i < len(measured) and not np.isnan(measured[i]) else 1
        for lane in range(lanes):
            mean[i, lane] = centre[i, lane] if np.isnan(guess[i]) else guess[i]
            for j in range(d):
                covariance[i, j, lane] = (width * spread[i, lane]) ** 2 if i == j else 0


@compiled
def _step_mean(
    machine: tuple,
    stages: Array,
    forcing: Array,
    change: Array,
    place: tuple[int, int, int],
    process: Array,
    mean: Array,
    covariance: Array,
    begun: Array,
    slope: Array,
    half: Array,
) -> None:
    """Also leaves J h/2 in `half`."""
    code, outputs, registers, (drift_length, first_covariance) = machine
    (row, substep, substeps), (d, lanes) = place, mean.shape
    h = change[row, -1] / substeps
    for i in range(d):
        for lane in range(lanes):
            begun[i, lane], slope[i, lane] = mean[i, lane], 0
        for j in range(i + 1):
            for lane in range(lanes):
                registers[first_covariance + i * d + j, lane] = covariance[i, j, lane] + h / 2 * process[i, j, lane]
    for stage in range(4):
        along, weight = stages[stage, 0], stages[stage, 1] * h
        for j in range(forcing.shape[1]):
            value = forcing[row, j] + change[row, j] * (substep + along) / substeps
            for lane in range(lanes):
                registers[d + j, lane] = value
        for i in range(d):
            for lane in range(lanes):
                registers[i, lane] = begun[i, lane] + along * h * slope[i, lane]
        execute(code if stage == 2 else code[:drift_length], registers)
        for i in range(d):
            for lane in range(lanes):
                slope[i, lane] = registers[outputs[i], lane]
                mean[i, lane] += weight * slope[i, lane]
        for i in range(d if stage == 2 else 0):
            for lane in range(lanes):
                mean[i, lane] += h * registers[outputs[d + d * d + i], lane]
            for j in range(d):
                for lane in range(lanes):
                    half[i, j, lane] = h / 2 * registers[outputs[d + i * d + j], lane]


@compiled
def _exponential(matrix: Array, result: Array) -> None:
    """To second order."""
    d, _, lanes = matrix.shape
    for i in range(d):
        for j in range(d):
            for lane in range(lanes):
                result[i, j, lane] = (i == j) + matrix[i, j, lane]
            for k in range(d):
                for lane in range(lanes):
                    result[i, j, lane] += matrix[i, k, lane] * matrix[k, j, lane] / 2


@compiled
def _spread(flow: Array, process: Array, before: float, after: float, covariance: Array, work: Array) -> None:
    """P ← Φ (P + before Q) Φᵀ + after Q. One triangle is computed and mirrored, so P stays symmetric."""
    d, _, lanes = flow.shape
    for i in range(d):
        for j in range(d):
            for lane in range(lanes):
                work[i, j, lane] = flow[i, 0, lane] * (covariance[0, j, lane] + before * process[0, j, lane])
            for k in range(1, d):
                for lane in range(lanes):
                    work[i, j, lane] += flow[i, k, lane] * (covariance[k, j, lane] + before * process[k, j, lane])
    for i in range(d):
        for j in range(i + 1):
            for lane in range(lanes):
                covariance[i, j, lane] = after * process[i, j, lane] + work[i, 0, lane] * flow[j, 0, lane]
            for k in range(1, d):
                for lane in range(lanes):
                    covariance[i, j, lane] += work[i, k, lane] * flow[j, k, lane]
            for lane in range(lanes if j < i else 0):
                covariance[j, i, lane] = covariance[i, j, lane]


@compiled
def _update(
    i: int, value: float, measurement: Array, mean: Array, covariance: Array, gain: Array, result: Array, row: int
) -> None:
    d, lanes = mean.shape
    for lane in range(lanes):
        result[0, row, i, lane] = value - mean[i, lane]
        result[1, row, i, lane] = covariance[i, i, lane] + measurement[i, lane]
    for j in range(d):
        for lane in range(lanes):
            gain[j, lane] = covariance[i, j, lane] / result[1, row, i, lane]
            mean[j, lane] += gain[j, lane] * result[0, row, i, lane]
    for j in range(d):
        for k in range(d):
            for lane in range(lanes if j != i and k != i else 0):
                covariance[j, k, lane] -= gain[j, lane] * gain[k, lane] * result[1, row, i, lane]
    # As a product, this row does not cancel to rounding error when the measurement is nearly exact.
    for j in range(d):
        for lane in range(lanes):
            covariance[i, j, lane] = covariance[j, i, lane] = gain[j, lane] * measurement[i, lane]


@compiled
def _carry(flow: Array, transition: Array) -> None:
    """transition ← Φ Φ transition, for the first lane."""
    d = len(transition)
    for _ in range(2):
        before = transition.copy()
        for i in range(d):
            for j in range(d):
                transition[i, j] = 0
                for k in range(d):
                    transition[i, j] += flow[i, k, 0] * before[k, j]


@compiled
def _store(mean: Array, covariance: Array, mean_out: Array, covariance_out: Array) -> None:
    for i in range(len(mean)):
        mean_out[i] = mean[i, 0]
        for j in range(len(mean)):
            covariance_out[i, j] = covariance[i, j, 0]
