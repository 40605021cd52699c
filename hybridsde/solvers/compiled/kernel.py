"""The compiled interpreter of tapes.

Each register is a row of *lanes*: independent evaluations, such as paths. An instruction is decoded
once for all lanes, and its loop vectorises.
"""

import numpy as np
from numba import config
from numba.extending import register_jitable

from hybridsde.arrays import Array
from hybridsde.solvers.compiled.cache import cached_njit
from hybridsde.solvers.compiled.linking import LinkOnly
from hybridsde.solvers.compiled.simd import WIDTH, aligned_zeros, block_at
from hybridsde.symbolic.tape import OPERATIONS, Tape

# With IEEE results in place of exceptions.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "forceinline": False, "no_cfunc_wrapper": True}
# For functions that Python calls. They are cached on disk, and free of the interpreter lock. One that makes no array
# is `in_place`: it counts no references, which would cost more than its arithmetic.
compiled = cached_njit(**_OPTIONS, nogil=True, _nrt=True)
in_place = cached_njit(**_OPTIONS, nogil=True, _nrt=False)
# For functions that only compiled code calls. They need no wrappers, which take longer to compile than most bodies.
# To call one from Python too, wrap it: `in_place(function)`.
inner = register_jitable(**_OPTIONS, pipeline_class=LinkOnly, _nrt=False)
allocating = register_jitable(**_OPTIONS, pipeline_class=LinkOnly, _nrt=True)
# For one that is copied into each call, where constant arguments let its loops unroll.
inlined = register_jitable(**_OPTIONS | {"forceinline": True}, pipeline_class=LinkOnly, _nrt=False)
# A sum vectorises only if it may be reordered.
summing = register_jitable(**_OPTIONS | {"fastmath": {"contract", "reassoc"}}, pipeline_class=LinkOnly, _nrt=False)

# Numba compiles a function anew for each literal that it is called with, so constants are passed as NumPy scalars.
Count = int | np.int64

# The cores that this process may use, unless the environment variable of this name says otherwise.
CORES: int = config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]

MULTIPLY_ADD, MULTIPLY, ADD, _DIVIDE, _POWER = range(5)
_SIN, _COS, _TAN, _ASIN, _ACOS, _ATAN, _SINH, _COSH, _TANH = range(5, 14)
_EXP, _LOG, _SQRT, _ABS, _SIGN, _MIN, _MAX = range(14, len(OPERATIONS))


def make_registers(tape: Tape, first_value: int, values: Array) -> Array:
    """Allocate a tape's registers, with a lane for each row of `values`.

    The values go in from register `first_value` on.
    """
    registers = aligned_zeros(tape.size, len(values))
    registers[first_value : first_value + values.shape[1]] = values.T
    for register, constant in tape.constants.items():
        registers[register] = constant
    return registers


@summing
def dot(first: Array, second: Array) -> float:
    """Return the inner product of two vectors."""
    total = 0.0
    for j in range(len(first)):
        total += first[j] * second[j]
    return total


@in_place
def execute(code: Array, registers: Array) -> None:
    """Run the instructions on all lanes."""
    lanes = registers.shape[1]
    for i in range(len(code)):
        operation = code[i, 0]
        out, a, b, c = np.uint64(code[i, 1]), np.uint64(code[i, 2]), np.uint64(code[i, 3]), np.uint64(code[i, 4])
        if operation == MULTIPLY_ADD:
            for lane in range(lanes):
                registers[out, lane] = registers[a, lane] * registers[b, lane] + registers[c, lane]
        elif operation == MULTIPLY:
            for lane in range(lanes):
                registers[out, lane] = registers[a, lane] * registers[b, lane]
        elif operation == ADD:
            for lane in range(lanes):
                registers[out, lane] = registers[a, lane] + registers[b, lane]
        else:
            for lane in range(lanes):
                registers[out, lane] = _apply(operation, registers[a, lane], registers[b, lane])


@inlined
def execute_block(code: Array, begin: int, end: int, registers: Array, first: int) -> None:
    """Run the instructions from `begin` up to `end` on the block of lanes from `first` on."""
    block = block_at(first)
    for i in range(np.uint64(begin), np.uint64(end)):
        operation, out, a, b = code[i, 0], code[i, 1], code[i, 2], code[i, 3]
        if operation == MULTIPLY_ADD:
            registers[out, block] = registers[a, block] * registers[b, block] + registers[code[i, 4], block]
        elif operation == MULTIPLY:
            registers[out, block] = registers[a, block] * registers[b, block]
        elif operation == ADD:
            registers[out, block] = registers[a, block] + registers[b, block]
        else:
            _apply_to_block(operation, out, a, b, registers, first)


@inner
def _apply_to_block(operation: int, out: int, a: int, b: int, registers: Array, first: int) -> None:
    if operation == _DIVIDE:
        block = block_at(first)
        registers[out, block] = registers[a, block] / registers[b, block]
        return
    x, y, value = np.nan, np.nan, np.nan
    for lane in range(first, first + WIDTH):
        if registers[a, lane] != x or registers[b, lane] != y:  # lanes that only pad the block are alike
            x, y = registers[a, lane], registers[b, lane]
            value = _apply(operation, x, y)
        registers[out, lane] = value


@inner
def _apply(operation: int, a: float, b: float) -> float:
    if operation == _DIVIDE:
        return a / b
    if operation == _POWER:
        return a**b
    if operation == _SIN:
        return np.sin(a)
    if operation == _COS:
        return np.cos(a)
    if operation == _TAN:
        return np.tan(a)
    if operation == _ASIN:
        return np.arcsin(a)
    if operation == _ACOS:
        return np.arccos(a)
    if operation == _ATAN:
        return np.arctan(a)
    if operation == _SINH:
        return np.sinh(a)
    if operation == _COSH:
        return np.cosh(a)
    if operation == _TANH:
        return np.tanh(a)
    if operation == _EXP:
        return np.exp(a)
    if operation == _LOG:
        return np.log(a)
    if operation == _SQRT:
        return np.sqrt(a)
    if operation == _ABS:
        return abs(a)
    if operation == _SIGN:
        return np.sign(a)
    return np.minimum(a, b) if operation == _MIN else np.maximum(a, b)
