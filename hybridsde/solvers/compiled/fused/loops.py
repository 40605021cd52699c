"""The Runge–Kutta loops for one draw, forwards and backwards. Arrays of states are (d, lanes), a lane a window.

`schedule` holds the forcing and its change (intervals, inputs + 1, lanes), the substeps of each interval, and the
scheme's stages. `machine` is a tape's code, outputs and registers. A network without weights is absent.
"""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.solvers.compiled.fused.perceptron import add_drift, add_gradients, layers_of, pull_back
from hybridsde.solvers.compiled.kernel import compiled, execute, in_place

_ROWS_IN_CACHE = 256  # after so many, their part of the gradients is taken


@compiled
def forwards(
    machine: tuple, network: tuple, schedule: tuple, kicks: Array, memory: tuple, trials: Array, paths: Array
) -> None:
    """Fills `paths` (lanes, times, d) from their first states. With room in `trials`, every evaluation is kept."""
    (code, outputs, registers), (_, change, substeps, stages) = machine, schedule
    (scales, weights), (lanes, _, d) = network, paths.shape
    layers, work = _prepared(network, memory, lanes, d)
    state = paths[:, 0].T.copy()
    begun, move, step, evaluation = state.copy(), np.zeros((d, lanes)), 0, 0
    for k in range(len(substeps)):
        for substep in range(substeps[k]):
            _copy(state, begun)
            for stage in range(len(stages)):
                along, weight = stages[stage, 0], stages[stage, 1]
                for i in range(d):
                    for lane in range(lanes):
                        registers[i, lane] = begun[i, lane] + along * move[i, lane] if along else begun[i, lane]
                _force(registers, d, schedule, k, substep + along)
                execute(code, registers)
                for i in range(d):
                    for lane in range(lanes):
                        move[i, lane] = registers[outputs[i], lane]
                if len(weights):
                    add_drift(scales, layers, memory, evaluation * lanes, registers, work, move)
                if len(trials):
                    _copy(registers, trials[evaluation])
                    evaluation += 1
                for i in range(d):
                    for lane in range(lanes):
                        dt = change[k, -1, lane] / substeps[k]
                        move[i, lane] = move[i, lane] * dt + (np.sqrt(dt) * kicks[step, lane, i] if len(kicks) else 0)
                        state[i, lane] += weight * move[i, lane]
            step += 1
        for lane in range(lanes):
            for i in range(d):
                paths[lane, k + 1, i] = state[i, lane]


@compiled
def backwards(
    machine: tuple,
    network: tuple,
    schedule: tuple,
    memory: tuple,
    trials: Array,
    errors: tuple,
    by_paths: Array,
    found: tuple,
) -> None:
    """`machine` runs `Drift.pullback_tape`. Fills `found`: the derivatives by the starts, values, weights and kicks."""
    (code, outputs, registers), (forcing, change, substeps, stages) = machine, schedule
    (scales, weights), (by_starts, by_values, by_weights, by_kicks), (lanes, _, d) = network, found, by_paths.shape
    layers, work = _prepared(network, memory, lanes, d)
    by_drift = registers[d + forcing.shape[1] + len(by_values) :][:d]
    by_state, by_end, by_trial = np.zeros((d, lanes)), np.zeros((d, lanes)), np.zeros((d, lanes))
    step, evaluation, summed = substeps.sum(), len(trials), len(trials) * lanes
    gradients = _prepared((scales, by_weights), memory, lanes, d)[0]
    for k in range(len(substeps) - 1, -1, -1):
        for lane in range(lanes):
            for i in range(d):
                by_state[i, lane] += by_paths[lane, k + 1, i]
        for substep in range(substeps[k] - 1, -1, -1):
            _copy(by_state, by_end)
            step, onward = step - 1, 0.0
            for stage in range(len(stages) - 1, -1, -1):
                evaluation -= 1
                for i in range(d):
                    for lane in range(lanes):
                        dt = change[k, -1, lane] / substeps[k]
                        by_move = stages[stage, 1] * by_end[i, lane] + (onward * by_trial[i, lane] if onward else 0)
                        registers[i, lane], by_drift[i, lane] = trials[evaluation, i, lane], by_move * dt
                        if len(by_kicks):
                            by_kicks[step, lane, i] += by_move * np.sqrt(dt)
                onward = stages[stage, 0]
                _force(registers, d, schedule, k, substep + onward)
                execute(code, registers)
                for i in range(d):
                    for lane in range(lanes):
                        by_trial[i, lane] = registers[outputs[i], lane]
                for j in range(len(by_values)):
                    for lane in range(lanes):
                        by_values[j] += registers[outputs[d + j], lane]
                if len(weights):
                    pull_back(scales, layers, memory, errors, evaluation * lanes, by_drift, work, by_trial)
                    if evaluation == 0 or summed - evaluation * lanes >= _ROWS_IN_CACHE:
                        add_gradients(memory, errors, slice(evaluation * lanes, summed), gradients)
                        summed = evaluation * lanes
                for i in range(d):
                    for lane in range(lanes):
                        by_state[i, lane] += by_trial[i, lane]
    for lane in range(lanes):
        for i in range(d):
            by_starts[lane, i] = by_state[i, lane] + by_paths[lane, 0, i]
    if len(weights):
        _copy(gradients[2].T, layers_of(by_weights, len(scales[0]), memory[2].shape[2], len(memory[2]), d)[2])


@compiled
def _prepared(network: tuple, memory: tuple, lanes: int, d: int) -> tuple[tuple, tuple]:
    """The layers, with the last one transposed, and room for one evaluation's sums and outputs."""
    (scales, weights), (depth, _, width) = network, memory[2].shape
    padded = weights if len(weights) else np.zeros(2 * d, np.float32)  # the biases of a network of no width
    entry, middle, last, linear = layers_of(padded, len(scales[0]), width, depth, d)
    return (entry, middle, last.T.copy(), linear), (
        np.empty((lanes, width), np.float32),
        np.empty((lanes, d), np.float32),
    )


@in_place
def _force(registers: Array, d: int, schedule: tuple, k: int, substep: float) -> None:
    forcing, change, substeps, _ = schedule
    for j in range(forcing.shape[1]):
        for lane in range(registers.shape[1]):
            registers[d + j, lane] = forcing[k, j, lane] + substep / substeps[k] * change[k, j, lane]


@in_place
def _copy(source: Array, target: Array) -> None:
    for i in range(len(target)):
        for lane in range(target.shape[1]):
            target[i, lane] = source[i, lane]
