"""Sweeps of the filter for many states, forwards and backwards, a block of rows at a time.

Only the state before each block is kept from the first sweep. Later ones make the block's trace again.
"""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from sympy.core.function import AppliedUndef

from hybridsde.arrays import Array
from hybridsde.model.drift import Drift
from hybridsde.model.model import StateSpaceModel
from hybridsde.progress import progress
from hybridsde.solvers.capabilities import needs_of, obstacle
from hybridsde.solvers.compiled.adjoint import MIDPOINT, Adjoints, Rows, System, Trace, backward, forward
from hybridsde.solvers.compiled.kernel import make_registers
from hybridsde.solvers.filter_inputs import FilterInputs
from hybridsde.solvers.schemes import SCHEMES
from hybridsde.symbolic.expansion import Expansion, polynomial_part, sparse_slopes
from hybridsde.symbolic.functions import COMPARISONS, derivative
from hybridsde.symbolic.tape import Tape

_BLOCK = 200_000  # substeps times d², which keeps a trace within some 10 MB


class DriftProgram:
    """The sparse derivatives of a drift.

    Attributes:
        is_smooth: whether it is free of kinks, which only the filter with lanes softens.
    """

    def __init__(self, drift: Drift) -> None:
        d = len(drift.expressions)
        self._drift, self._states = drift, drift.variables.symbols[:d]
        self._arguments = drift.variables.symbols + drift.symbols
        self._smooth = [polynomial_part(row, self._states) for row in drift.expressions]
        self.expansion = Expansion(drift.expressions, self._smooth, self._states)
        self.further, further = sparse_slopes(self.expansion.outputs[d:], self._states)
        self.further[0] += d
        self.tape = Tape(self.expansion.outputs + further, self._arguments)
        self.is_smooth = not any(
            call.func.__name__ in ("sign", *COMPARISONS) and call.has_free(*self._states)
            for row in self.expansion.outputs
            for call in row.atoms(AppliedUndef)
        )

    @cached_property
    def by_values(self) -> tuple[Array, Expansion, Tape]:
        """The derivatives of the drift by its values: the state and the value of each, their expansion, its tape."""
        places, rows = sparse_slopes(self._drift.expressions, self._drift.symbols)
        smooth = [derivative(self._smooth[state], self._drift.symbols[value]) for state, value in places.T]
        expansion = Expansion(rows, smooth, self._states)
        return places, expansion, expansion.tape(self._arguments)


program_of = lru_cache(maxsize=8)(DriftProgram)


def can_sweep(model: StateSpaceModel) -> bool:
    """Tell whether a `Sweep` can filter the model: it has the capabilities `adjoint`, and needs a smooth drift."""
    return not obstacle("adjoint", needs_of(model)) and program_of(model.drift).is_smooth


class Block(NamedTuple):
    """Some rows, and the points of their substeps with only the inputs and time filled in."""

    rows: Rows
    forcing: Array


def blocks_of(model: StateSpaceModel, inputs: FilterInputs) -> list[Block]:
    """Cut the `inputs` into blocks, for models with the observation and the extent of `model`."""
    (count, d), substeps = inputs.guesses.shape, inputs.substeps
    prior = inputs.priors(model, np.arange(count), model.repeated(1), model.extent[None])[..., 0]
    h = np.append(0, inputs.change[:-1, -1]) / np.maximum(substeps, 1)
    whole = Rows(inputs.measured, inputs.scored.astype(float), substeps, h, prior)
    length, blocks = max(int(_BLOCK / d**2 / max(substeps.mean(), 1)), 16), []
    for first in range(0, count, length):
        rows = Rows(*(each[first : first + length] for each in whole))
        blocks.append(Block(rows, _forcing(inputs, first, rows.substeps)))
    return blocks


def _forcing(inputs: FilterInputs, first: int, substeps: Array) -> Array:
    """Return the inputs and time at each stage of each substep, (substeps, 4, ·)."""
    own = np.repeat(np.arange(len(substeps)), substeps)
    done = np.arange(len(own)) - (np.cumsum(substeps) - substeps)[own]
    share, row = ((done[:, None] + SCHEMES["rk4"][:, 0]) / substeps[own, None])[..., None], first + own - 1
    forcing = inputs.forcing[row, None] + share * inputs.change[row, None]
    if len(inputs.spline_coefficients):
        a, b = inputs.spline_coefficients[row, :1], inputs.spline_coefficients[row, 1:]
        forcing += share * (1 - share) * (a + share * b)
    return forcing


class Sweep:
    """One pass of the filter over the `blocks`, for a model that it `can_sweep`.

    Attributes:
        errors, variances: the innovations that are scored.
    """

    def __init__(self, model: StateSpaceModel, blocks: list[Block]) -> None:
        program, observation, d = program_of(model.drift), model.observation, len(model.variables.states)
        tape, expansion = program.tape, program.expansion
        self.blocks = blocks
        self.system = System(
            *(tape.code, tape.outputs, make_registers(tape, len(model.variables.names), model.drift_values[None])),
            *(expansion.slopes, expansion.hessian_entries, program.further),
            process=model.amplitude.diagonal() ** 2,
            noise=observation.variance_function(model.values_of(observation)[None])[0, :, 0].copy(),
            shown=np.array([observation.shown[column] for column in range(len(observation.columns))]),
        )
        mean, covariance, found = np.zeros(d), np.zeros((d, d)), []
        self._before = []
        for block in progress(blocks, "Filtering"):
            self._before.append((mean.copy(), covariance.copy()))
            trace = self._trace(block, mean, covariance)
            found.append(np.array([trace.errors, trace.variances])[:, block.rows.scored > 0])
        self.errors, self.variances = np.hstack(found)

    def _trace(self, block: Block, mean: Array, covariance: Array) -> Trace:
        n, d, shape = len(block.forcing), len(mean), block.rows.measured.shape
        trace = Trace(
            np.concatenate([np.empty((n, 4, d)), block.forcing], axis=2),
            *map(np.empty, [(n, 4, len(self.system.outputs)), (n, d, d), (n, 2, d, d), (*shape, d), shape, shape]),
        )
        forward(self.system, block.rows, mean, covariance, trace)
        return trace

    def forwards(self) -> Iterator[tuple[Rows, Trace]]:
        """Yield each block's rows and trace."""
        for block, (mean, covariance) in zip(self.blocks, self._before, strict=True):
            yield block.rows, self._trace(block, mean.copy(), covariance.copy())

    def backwards(self) -> Iterator[tuple[Rows, Trace, Adjoints]]:
        """Yield each block with the derivatives of the whole −2 ln L, from the last block to the first."""
        d = len(self.system.process)
        by_mean, by_covariance = np.zeros(d), np.zeros((d, d))
        for block, (mean, covariance) in zip(self.blocks[::-1], self._before[::-1], strict=True):
            trace = self._trace(block, mean.copy(), covariance.copy())
            n, shape = len(block.forcing), block.rows.scored.shape
            found = Adjoints(*map(np.zeros, [(n, 4, d), (n, d, d), (n, d), shape, (d,), shape[1:]]))
            backward(self.system, block.rows, trace, by_mean, by_covariance, found)
            yield block.rows, trace, found

    def term_scores(
        self, expansion: Expansion, tape: Tape, values: Array, block: tuple[Rows, Trace, Adjoints]
    ) -> Array:
        """Return a block's part in the score test of each row of `expansion` in each state.

        That is the derivative of −2 ln L by the new term's coefficient, (rows, d).
        """
        (rows, trace, by), d = block, len(self.system.process)
        scores = np.zeros((expansion.size, d))
        for stage in range(4):
            terms, slopes, hessians = expansion.split(tape(np.ascontiguousarray(trace.points[:, stage].T), values))
            scores += terms @ by.rates[:, stage]
            if stage != MIDPOINT:
                continue
            for state in range(d):
                own = expansion.slopes[1] == state
                scores[expansion.slopes[0, own]] += slopes[own] @ np.ascontiguousarray(by.jacobian[:, :, state])
            row, j, k = expansion.hessian_entries
            of_noise = np.outer((j == k) * self.system.process[j] / 3, np.repeat(rows.h, rows.substeps))
            np.add.at(scores, row, (hessians * (trace.spread[:, 0, j, k].T + of_noise)) @ by.curvature)
        return scores
