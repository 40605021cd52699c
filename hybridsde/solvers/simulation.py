"""Compiled sample paths of `Equations`.

Within a substep the noise is a constant force G ΔW / Δt, and the resulting ODE takes one Runge–Kutta
step. With constant G this has weak order 2 and strong order 1, and order 4 as the noise vanishes.
Its first stage alone is the Euler–Maruyama step.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.equations import Equations
from hybridsde.progress import progress
from hybridsde.solvers.kernel import compiled, execute, make_registers

# For each stage: how far along the step it is evaluated, and its weight.
SCHEMES = {
    "euler": np.array([[0.0, 1.0]]),
    "rk4": np.array([[0.0, 1 / 6], [0.5, 1 / 3], [0.5, 1 / 3], [1.0, 1 / 6]]),
}
_PATHS_PER_BLOCK = 64
_STEPS_PER_SPAN = 2e6


def substep_counts(t: Array, step: float) -> Array:
    return np.maximum(np.ceil(np.diff(t) / step - 1e-3), 1).astype(np.int64)


def simulate(
    equations: Equations,
    starts: Array,
    t: Array,
    inputs: Array,
    substeps: Array,
    rng: np.random.Generator,
    values: Array | None = None,
    scheme: str = "rk4",
) -> Array:
    """Array (paths, len(t), d) from `starts` (paths, d). A path that overflows is NaN from there on.

    `inputs` is (len(t), inputs) and `substeps` has one count an interval. `values` may give each path
    drift values of its own.
    """
    tape = equations.drift.tape
    values = np.tile(equations.values, (len(starts), 1)) if values is None else values
    forcing = np.column_stack([inputs, t])
    change = np.diff(forcing, axis=0)
    if equations.held_inputs:
        change[:, :-1] = 0
    paths = np.empty((len(starts), len(t), starts.shape[1]))
    paths[:, 0] = starts
    noise = np.array(equations.noise, order="C")

    blocks = [slice(first, first + _PATHS_PER_BLOCK) for first in range(0, len(starts), _PATHS_PER_BLOCK)]
    generators = rng.spawn(len(blocks))  # one a block keeps the result the same on any number of cores
    schedule = (forcing, change, substeps, SCHEMES[scheme])

    def advance(span: tuple[int, int], block: slice, generator: np.random.Generator) -> None:
        registers = make_registers(tape, len(equations.drift.variables.names), values[block])
        _advance(tape.code, tape.outputs, registers, noise, schedule, span, generator, paths[block])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for span in progress(_spans(substeps, len(starts)), "Simulating"):
            list(pool.map(partial(advance, span), blocks, generators))
    return paths


def _spans(substeps: Array, paths: int) -> list[tuple[int, int]]:
    """Ranges of intervals that each take a moment, so that progress shows and Ctrl-C is heard."""
    length = max(int(_STEPS_PER_SPAN / (paths * substeps.max(initial=1))), 1)
    return [(first, min(first + length, len(substeps))) for first in range(0, len(substeps), length)]


@compiled
def _advance(
    code: Array,
    outputs: Array,
    registers: Array,
    noise: Array,
    schedule: tuple[Array, Array, Array, Array],
    span: tuple[int, int],
    rng: np.random.Generator,
    paths: Array,
) -> None:
    forcing, change, substeps, stages = schedule
    lanes, _, d = paths.shape
    state = paths[:, span[0]].T.copy()
    kick, move, begun = np.zeros((d, lanes)), np.zeros((d, lanes)), np.zeros((d, lanes))
    for k in range(span[0], span[1]):
        dt = change[k, -1] / substeps[k]
        for substep in range(substeps[k]):
            _draw_kick(noise, np.sqrt(dt), rng, kick, move)
            for i in range(d):
                for lane in range(lanes):
                    begun[i, lane] = state[i, lane]
            for stage in range(len(stages)):
                along, weight = stages[stage, 0], stages[stage, 1]
                for j in range(forcing.shape[1]):
                    value = forcing[k, j] + change[k, j] * (substep + along) / substeps[k]
                    for lane in range(lanes):
                        registers[d + j, lane] = value
                for i in range(d):
                    for lane in range(lanes):
                        registers[i, lane] = begun[i, lane] + along * move[i, lane]
                execute(code, registers)
                for i in range(d):
                    for lane in range(lanes):
                        move[i, lane] = registers[outputs[i], lane] * dt + kick[i, lane]
                        state[i, lane] += weight * move[i, lane]
        _record(state, paths, k + 1)


@compiled
def _draw_kick(noise: Array, root_dt: float, rng: np.random.Generator, kick: Array, normal: Array) -> None:
    d, lanes = kick.shape
    for i in range(d):
        for lane in range(lanes):
            normal[i, lane] = root_dt * rng.standard_normal()
            kick[i, lane] = 0
        for j in range(i + 1):
            if noise[i, j] != 0:
                for lane in range(lanes):
                    kick[i, lane] += noise[i, j] * normal[j, lane]


@compiled
def _record(state: Array, paths: Array, k: int) -> None:
    d, lanes = state.shape
    for lane in range(lanes):
        finite = True
        for i in range(d):
            finite &= np.isfinite(state[i, lane])
        for i in range(d):
            paths[lane, k, i] = state[i, lane] = state[i, lane] if finite else np.nan
