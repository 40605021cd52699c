"""A tape cut down, for each block of lanes, to the instructions that matter there.

A search perturbs each candidate term in one lane, so in any one block most coefficients are zero.
"""

from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.solvers.compiled.kernel import ADD, MULTIPLY, MULTIPLY_ADD, execute, in_place, inner
from hybridsde.solvers.compiled.simd import WIDTH
from hybridsde.symbolic.tape import ARITIES

_ARITIES = np.array(ARITIES)


class BlockTapes(NamedTuple):
    """The tapes of all blocks, laid end to end.

    Attributes:
        edges: (blocks, 3): where a block's code begins, where its first part ends, and where all of it ends.
        outputs: (blocks, outputs), the registers that hold them.
    """

    code: Array
    edges: Array
    outputs: Array


def block_tapes(code: Array, outputs: Array, registers: Array, is_fixed: Array, first_part: int) -> BlockTapes:
    """Cut down `code`, whose `first_part` instructions can also be run alone.

    `is_fixed` marks the registers that keep their values. Whatever follows from those alone is computed here, once.
    """
    execute(code, registers)
    is_zero = np.transpose(~registers.reshape(len(registers), -1, WIDTH).any(axis=-1))
    blocks = [_for_block(code.copy(), outputs.copy(), is_fixed.copy(), zeros.copy(), first_part) for zeros in is_zero]
    codes, firsts, kept_outputs = zip(*blocks, strict=True)
    bounds = np.cumsum([0, *map(len, codes)])
    edges = np.column_stack([bounds[:-1], bounds[:-1] + firsts, bounds[1:]])
    return BlockTapes(np.concatenate(codes), edges, np.array(kept_outputs))


def _for_block(
    code: Array, outputs: Array, is_fixed: Array, is_zero: Array, first_part: int
) -> tuple[Array, int, Array]:
    """Simplify a tape for one block of lanes.

    Returns the instructions that are left, how many of them belong to the first part, and the outputs' registers.
    """
    is_needed = np.zeros_like(is_fixed)
    _mark_needed(code, outputs, is_fixed, is_zero, np.arange(len(is_fixed)), is_needed)
    is_kept = (is_needed & ~is_fixed)[code[:, 1]]
    return code[is_kept], int(np.count_nonzero(is_kept[:first_part])), outputs


@in_place
def _mark_needed(
    code: Array, outputs: Array, is_fixed: Array, is_zero: Array, stand_in: Array, is_needed: Array
) -> None:
    """Rewrite the `code` and its `outputs`, and mark the registers that those then depend on."""
    for i in range(len(code)):
        _simplify(code[i], stand_in, is_fixed, is_zero)
    for k in range(len(outputs)):
        outputs[k] = stand_in[outputs[k]]
        is_needed[outputs[k]] = True
    for i in range(len(code) - 1, -1, -1):
        for k in range(2, 2 + _ARITIES[code[i, 0]]):
            is_needed[code[i, k]] |= is_needed[code[i, 1]]


@inner
def _simplify(row: Array, stand_in: Array, is_fixed: Array, is_zero: Array) -> None:
    """Rewrite one instruction, and note if its result is fixed or is just that of another register."""
    operation, out = row[0], row[1]
    # A result counts as fixed only if it is right as it stands, which takes the sources as they were.
    is_fixed[out] = True
    for k in range(2, 2 + _ARITIES[operation]):
        is_fixed[out] &= is_fixed[row[k]]
        row[k] = stand_in[row[k]]
    a, b, c = row[2], row[3], row[4]
    no_a, no_b, no_c = is_fixed[a] and is_zero[a], is_fixed[b] and is_zero[b], is_fixed[c] and is_zero[c]
    if operation == MULTIPLY and (no_a or no_b):
        stand_in[out] = a if no_a else b
    elif operation == ADD and (no_a or no_b):
        stand_in[out] = b if no_a else a
    elif operation == MULTIPLY_ADD and (no_a or no_b):
        stand_in[out] = c
    elif operation == MULTIPLY_ADD and no_c:
        row[0] = MULTIPLY
