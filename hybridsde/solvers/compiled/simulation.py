"""Compiled sample paths of a model whose parts all have a compiled form.

Within a substep the noise is a constant force G ΔW / Δt, and the resulting ODE takes one Runge–Kutta
step. With constant G this has weak order 2 and strong order 1, and order 4 as the noise vanishes.
A G that depends on the state is taken where the drift alone leads in half a step, which keeps to Itô's rule.
The first stage alone, with G at the start, is the Euler–Maruyama step.
Near a bound at which it vanishes, a state's noise is skewed as in `nonnegative_draw`.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.bounds import FREE, REFLECTED, VANISHING, bounds_of
from hybridsde.model.model import StateSpaceModel
from hybridsde.progress import progress
from hybridsde.solvers.compiled.draws import nonnegative_draw
from hybridsde.solvers.compiled.features import FeatureLayers, add_residual, feature_layers
from hybridsde.solvers.compiled.jumps import draw_jumps
from hybridsde.solvers.compiled.kernel import CORES, execute, in_place, inner, make_registers
from hybridsde.solvers.schemes import SCHEMES

_PATHS_PER_BLOCK = 64
_STEPS_PER_SPAN = 2e6
_FAR = 1 / 25  # a step's variance over its squared mean, below which it all but never reaches zero


class TimeGrid(NamedTuple):
    """The times, the inputs at them (times, inputs), the substeps in each interval, and their scheme."""

    t: Array
    inputs: Array
    substeps: Array
    scheme: str = "rk4"
    spline_coefficients: Array | None = None  # of smooth inputs, if they are known as in a `Run`
    is_row: Array | None = None  # marks the times that were asked for, if others were added


class Members(NamedTuple):
    """A row for each path: its first state, its values, any factor on its clock, and any weights of the residual."""

    starts: Array
    values: Array
    paces: Array | None = None
    weights: Array | None = None

    @classmethod
    def at_means(cls, model: StateSpaceModel, starts: Array) -> Self:
        """Start paths from `starts` (paths, d), all with the estimated values."""
        return cls(starts, model.repeated(len(starts)))


def bounds_along(model: StateSpaceModel, members: Members, grid: TimeGrid) -> Array:
    """Return the model's `bounds_of`, but none for a state that is started below zero."""
    return np.where((members.starts < 0).any(axis=0), FREE, bounds_of(model, np.column_stack([grid.inputs, grid.t])))


def forcing_along(model: StateSpaceModel, grid: TimeGrid) -> tuple[Array, Array]:
    """Return the inputs and time at each row; and (intervals, 3, ·) their change and its two spline coefficients."""
    forcing = np.column_stack([grid.inputs, grid.t])
    change = np.zeros((len(forcing) - 1, 3, forcing.shape[1]))
    change[:, 0] = np.diff(forcing, axis=0)
    if model.held_inputs:
        change[:, 0, :-1] = 0
    elif model.smooth_inputs:
        change[:, 1:] = model.input_curve.spline_coefficients(grid.t, grid.inputs, grid.spline_coefficients)[:-1]
    return forcing, change


def simulate(model: StateSpaceModel, members: Members, grid: TimeGrid, rng: np.random.Generator) -> Array:
    """Simulate the states (paths, times, d). A path that overflows is NaN from there on."""
    tape, law, starts, substeps = model.drift.tape, model.noise.entry_tape, members.starts, grid.substeps
    forcing, change = forcing_along(model, grid)
    paths = np.empty((len(starts), len(grid.t), starts.shape[1]))
    paths[:, 0] = starts
    blocks = [slice(first, first + _PATHS_PER_BLOCK) for first in range(0, len(starts), _PATHS_PER_BLOCK)]
    generators = rng.spawn(len(blocks))  # one a block keeps the result the same on any number of cores
    schedule, bounds = (forcing, change, substeps, SCHEMES[grid.scheme]), bounds_along(model, members, grid)
    d, sources = starts.shape[1], len(model.noise.sources)
    entries = np.argwhere(np.ones((d, sources)) if sources else np.eye(d))[: len(law.outputs)].copy()

    def advance(span: tuple[int, int], block: slice, generator: np.random.Generator) -> None:
        of_drift, of_noise = (model.values_of(part, members.values[block]) for part in (model.drift, model.noise))
        drift = (tape.code, tape.outputs, make_registers(tape, len(model.variables.names), of_drift))
        sizes = (law.code, law.outputs, make_registers(law, len(model.variables.names), of_noise))
        constant = np.zeros((len(of_noise), d, sources)) if sources else model.noise.amplitude(of_noise)
        acting = entries if len(entries) else np.argwhere(constant.any(axis=0)).copy()
        noise = (np.array(np.moveaxis(constant, 0, -1), order="C"), entries, acting, bounds)
        weights = None if members.weights is None else members.weights[block]
        layers = feature_layers(model.drift, len(of_drift), weights)
        jumps = (model.jumps.places, model.jumps.table(model.values_of(model.jumps, members.values[block])))
        jumping, residual = jumps if model.jumps.states else None, layers if len(layers.layers) else None
        state, normal = paths[block, span[0]].T.copy(), np.zeros(noise[0].shape[1:])
        room = (state, normal, np.zeros(state.shape, bool), *np.zeros((4, *state.shape)), np.zeros((0, 0, 0)))
        _advance(drift, residual, sizes, noise, jumping, schedule, span, generator, paths[block], room)

    # A span is as long as suits one block, so that more paths do not cut each block's work into more pieces.
    pieces = spans(substeps, min(len(starts), _PATHS_PER_BLOCK))
    with ThreadPoolExecutor(CORES) as pool:
        finished = (done for span in pieces for done in pool.map(partial(advance, span), blocks, generators))
        list(progress(finished, "Simulating", len(pieces) * len(blocks)))
    return paths


def spans(substeps: Array, paths: int) -> list[tuple[int, int]]:
    """Split the intervals into ranges that each take a moment, so that progress shows and Ctrl-C is heard."""
    length = max(int(_STEPS_PER_SPAN / (paths * substeps.max(initial=1))), 1)
    return [(first, min(first + length, len(substeps))) for first in range(0, len(substeps), length)]


@in_place
def _advance(
    drift: tuple[Array, Array, Array],
    residual: FeatureLayers | None,
    law: tuple[Array, Array, Array],
    diffusion: tuple[Array, Array, Array, Array],
    jumps: tuple[Array, Array] | None,
    schedule: tuple[Array, Array, Array, Array],
    span: tuple[int, int],
    rng: np.random.Generator,
    paths: Array,
    room: tuple,
) -> None:
    """Advance the paths through a range of intervals.

    `drift` and `law` are each a tape's code, its outputs and its registers. `diffusion` holds G (d, sources, lanes),
    the places in it of the law's outputs and of all that may not be zero, and the states' bounds. `room` holds
    the states (d, lanes) at the range's start, and arrays to work in.
    """
    (_, outputs, registers), (forcing, change, substeps, stages) = drift, schedule
    (lanes, _, d), (amplitudes, entries, acting, bounds) = paths.shape, diffusion
    state, normal, is_spent, noise, move, begun, added, no_slopes = room
    for k in range(span[0], span[1]):
        dt = change[k, 0, -1] / substeps[k]
        for substep in range(substeps[k]):
            for i in range(d):
                for lane in range(lanes):
                    begun[i, lane] = state[i, lane]
            for stage in range(len(stages)):
                along, weight = stages[stage, 0], stages[stage, 1]
                _evaluate(drift, bounds, begun, move, along, forcing[k], change[k], (substep + along) / substeps[k])
                if residual is not None:  # which is decided when compiling
                    added.fill(0)
                    add_residual(residual, registers, d, added, no_slopes, added[0], (0, lanes))
                if stage == 0:
                    for i in range(d):
                        for lane in range(lanes):
                            move[i, lane] = (registers[outputs[i], lane] + added[i, lane]) * dt
                    if len(entries):
                        lead = 0.5 if len(stages) > 1 else 0.0
                        _evaluate(law, bounds, begun, move, lead, forcing[k], change[k], (substep + lead) / substeps[k])
                        for j in range(len(entries)):
                            for lane in range(lanes):
                                amplitudes[entries[j, 0], entries[j, 1], lane] = law[2][law[1][j], lane]
                    _draw_increment(amplitudes, acting, np.sqrt(dt), rng, noise, normal)
                    _skew(amplitudes, bounds, dt, begun, move, noise, is_spent)
                    if jumps is not None:
                        draw_jumps(jumps[0], jumps[1], dt, rng, noise)
                for i in range(d):
                    for lane in range(lanes):
                        move[i, lane] = (registers[outputs[i], lane] + added[i, lane]) * dt + noise[i, lane]
                        state[i, lane] += weight * move[i, lane]
            for i in range(d):
                for lane in range(lanes if bounds[i] != FREE else 0):
                    if is_spent[i, lane] or state[i, lane] < 0:
                        state[i, lane] = -state[i, lane] if bounds[i] == REFLECTED else 0.0
        _record(state, paths, k + 1)


@inner
def _evaluate(
    machine: tuple[Array, Array, Array],
    bounds: Array,
    begun: Array,
    move: Array,
    along: float,
    forcing: Array,
    change: Array,
    share: float,
) -> None:
    """Run a tape at the states `begun + along * move`, a `share` of the way through an interval."""
    (code, _, registers), (d, lanes) = machine, begun.shape
    for i in range(d):
        for lane in range(lanes):
            registers[i, lane] = begun[i, lane] + along * move[i, lane]
        for lane in range(lanes if bounds[i] != FREE else 0):
            registers[i, lane] = np.maximum(registers[i, lane], 0.0)
    for j in range(len(forcing)):
        level = forcing[j] + share * (change[0, j] + (1 - share) * (change[1, j] + share * change[2, j]))
        for lane in range(lanes):
            registers[d + j, lane] = level
    execute(code, registers)


@inner
def _draw_increment(
    amplitudes: Array, acting: Array, root_dt: float, rng: np.random.Generator, noise: Array, normal: Array
) -> None:
    for j in range(len(normal)):
        for lane in range(normal.shape[1]):
            normal[j, lane] = root_dt * rng.standard_normal()
    noise.fill(0)
    for entry in range(len(acting)):
        i, j = acting[entry, 0], acting[entry, 1]
        for lane in range(normal.shape[1]):
            noise[i, lane] += amplitudes[i, j, lane] * normal[j, lane]


@inner
def _skew(
    amplitudes: Array, bounds: Array, dt: float, begun: Array, move: Array, noise: Array, is_spent: Array
) -> None:
    """Change the noise of each `VANISHING` state so that it leads no lower than zero, and mark where it leads there.

    The states that share its sources follow, so that what one loses another gains.
    """
    d, sources, lanes = amplitudes.shape
    for i in range(d):
        for lane in range(lanes if bounds[i] == VANISHING else 0):
            mean, square = begun[i, lane] + move[i, lane], 0.0
            for k in range(sources):
                square += amplitudes[i, k, lane] ** 2
            is_spent[i, lane] = False
            if square * dt > _FAR * mean * mean:
                drawn = nonnegative_draw(mean, square * dt, noise[i, lane] / np.sqrt(square * dt))
                is_spent[i, lane], change = drawn == 0, drawn - mean - noise[i, lane]
                for j in range(d):
                    for k in range(sources):
                        noise[j, lane] += amplitudes[j, k, lane] * (amplitudes[i, k, lane] / square) * change


@inner
def _record(state: Array, paths: Array, k: int) -> None:
    d, lanes = state.shape
    for lane in range(lanes):
        finite = True
        for i in range(d):
            finite &= np.isfinite(state[i, lane])
        for i in range(d):
            paths[lane, k, i] = state[i, lane] = state[i, lane] if finite else np.nan
