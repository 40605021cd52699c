"""Compiled sample paths of `Equations`.

Within a substep the noise is a constant force G ΔW / Δt, and the resulting ODE takes one Runge–Kutta
step. With constant G this has weak order 2 and strong order 1, and order 4 as the noise vanishes.
Its first stage alone is the Euler–Maruyama step.
"""

import os
from concurrent.futures import ThreadPoolExecutor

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

    def advance(first: int, generator: np.random.Generator) -> None:
        block = slice(first, first + _PATHS_PER_BLOCK)
        registers = make_registers(tape, len(equations.drift.variables.names), values[block])
        _advance(
            tape.code,
            tape.outputs,
            registers,
            noise,
            forcing,
            change,
            substeps,
            SCHEMES[scheme],
            generator,
            paths[block],
        )

    # A generator for each block keeps the result the same on any number of cores.
    blocks = range(0, len(starts), _PATHS_PER_BLOCK)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(progress(pool.map(advance, blocks, rng.spawn(len(blocks))), "Simulating", len(blocks)))
    return paths


@compiled
def _advance(
    code: Array,
    outputs: Array,
    registers: Array,
    noise: Array,
    forcing: Array,
    change: Array,
    substeps: Array,
    stages: Array,
    rng: np.random.Generator,
    paths: Array,
) -> None:
    lanes, _, d = paths.shape
    state = paths[:, 0].T.copy()
    kick, move, total = np.zeros((3, d, lanes))
    for k in range(len(substeps)):
        dt = change[k, -1] / substeps[k]
        for substep in range(substeps[k]):
            _draw_kick(noise, np.sqrt(dt), rng, kick, move)
            total[:] = 0
            for stage in range(len(stages)):
                along, weight = stages[stage, 0], stages[stage, 1]
                for j in range(forcing.shape[1]):
                    value = forcing[k, j] + change[k, j] * (substep + along) / substeps[k]
                    for lane in range(lanes):
                        registers[d + j, lane] = value
                for i in range(d):
                    for lane in range(lanes):
                        registers[i, lane] = state[i, lane] + along * move[i, lane]
                execute(code, registers)
                for i in range(d):
                    for lane in range(lanes):
                        move[i, lane] = registers[outputs[i], lane] * dt + kick[i, lane]
                        total[i, lane] += weight * move[i, lane]
            state += total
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
