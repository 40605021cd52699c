"""The compiled interpreter of tapes.

Each register is a row of *lanes*: independent evaluations, such as paths. An instruction is decoded
once for all lanes, and its loop vectorises.
"""

import numpy as np
from numba import njit

from hybridsde.arrays import Array
from hybridsde.solvers.compiled.cache import CACHEABLE
from hybridsde.symbolic.tape import OPERATIONS, Tape

# Cached on disk, free of the interpreter lock, and with IEEE results in place of exceptions.
compiled = njit(cache=CACHEABLE, nogil=True, error_model="numpy", fastmath={"contract"})

_MULTIPLY_ADD, _MULTIPLY, _ADD, _DIVIDE, _POWER = range(5)
_SIN, _COS, _TAN, _ASIN, _ACOS, _ATAN, _SINH, _COSH, _TANH = range(5, 14)
_EXP, _LOG, _SQRT, _ABS, _SIGN, _MIN, _MAX = range(14, len(OPERATIONS))


def make_registers(tape: Tape, first_value: int, values: Array) -> Array:
    """Registers for one lane a row of `values`, which go in from register `first_value` on."""
    registers = np.zeros((tape.size, len(values)))
    registers[first_value : first_value + values.shape[1]] = values.T
    for register, constant in tape.constants.items():
        registers[register] = constant
    return registers


@compiled
def execute(code: Array, registers: Array) -> None:
    lanes = registers.shape[1]
    for i in range(len(code)):
        operation = code[i, 0]
        out, a, b, c = (
            np.uint64(code[i, 1]),
            np.uint64(code[i, 2]),
            np.uint64(code[i, 3]),
            np.uint64(code[i, 4]),
        )
        if operation == _MULTIPLY_ADD:
            for lane in range(lanes):
                registers[out, lane] = registers[a, lane] * registers[b, lane] + registers[c, lane]
        elif operation == _MULTIPLY:
            for lane in range(lanes):
                registers[out, lane] = registers[a, lane] * registers[b, lane]
        elif operation == _ADD:
            for lane in range(lanes):
                registers[out, lane] = registers[a, lane] + registers[b, lane]
        else:
            for lane in range(lanes):
                registers[out, lane] = _apply(operation, registers[a, lane], registers[b, lane])


@compiled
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
