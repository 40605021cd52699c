import numpy as np
import pytest
import sympy

from hybridsde.solvers.compiled.block_tapes import block_tapes
from hybridsde.solvers.compiled.kernel import execute, make_registers
from hybridsde.solvers.compiled.simd import WIDTH
from hybridsde.symbolic.tape import Tape

x, y, a, b, c = SYMBOLS = sympy.symbols("x y a b c")
FIRST = [a * x * y + b * x**3 + c, sympy.sin(a * x) + sympy.exp(b + c) * y]
LATER = [a * y + 3 * b * x**2, x / (1 + c * y**2), a * b, sympy.S.Zero, y]
TAPE, FIRST_PART = Tape(FIRST + LATER, SYMBOLS), len(Tape(FIRST, SYMBOLS).code)


def cut(values):
    registers = make_registers(TAPE, 2, values)
    is_fixed = np.isin(np.arange(TAPE.size), [2, 3, 4, *TAPE.constants])
    return block_tapes(TAPE.code, TAPE.outputs, registers, is_fixed, FIRST_PART), registers


@pytest.mark.parametrize("is_whole", [True, False])
def test_each_blocks_tape_gives_what_sympy_does(is_whole):
    rng = np.random.default_rng(0)
    # Each block has another pattern of coefficients that are zero in all its lanes, or in all but the last.
    patterns = np.array(list(np.ndindex(3, 3, 3))).repeat(WIDTH, axis=0)
    is_last = np.arange(len(patterns))[:, None] % WIDTH == WIDTH - 1
    values = rng.uniform(0.5, 2, patterns.shape) * ((patterns == 2) | (patterns == 1) & is_last)
    tapes, registers = cut(values)
    registers[:2] = states = rng.normal(size=(2, len(values)))
    wanted = FIRST + LATER * is_whole
    expected = np.array(np.broadcast_arrays(*sympy.lambdify(SYMBOLS, wanted)(*states, *values.T)))
    for block, ((begin, middle, end), outputs) in enumerate(zip(tapes.edges, tapes.outputs, strict=True)):
        lanes = slice(block * WIDTH, (block + 1) * WIDTH)
        execute(tapes.code[begin : end if is_whole else middle], own := registers[:, lanes].copy())
        np.testing.assert_allclose(own[outputs[: len(wanted)]], expected[:, lanes], rtol=1e-12, atol=1e-14)


def test_coefficients_that_are_zero_cost_nothing():
    tapes, _ = cut(np.repeat([[1.0, 1, 1], [1, 0, 0]], WIDTH, axis=0))
    dense, sparse = tapes.edges[:, 2] - tapes.edges[:, 0]
    assert sparse < dense < len(TAPE.code)
