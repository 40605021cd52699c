import contextlib
import math

import numpy as np
import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybridsde import ConfigError
from hybridsde.model.vector_field import run_tape
from hybridsde.solvers.compiled.kernel import execute, make_registers
from hybridsde.symbolic.functions import FUNCTIONS, derivative
from hybridsde.symbolic.notation import to_latex, to_sympy, to_text
from hybridsde.symbolic.parser import parse
from hybridsde.symbolic.tape import Tape

SYMBOLS = sympy.symbols("x y")
POINTS = np.random.default_rng(0).uniform(0.2, 0.9, size=(2, 9))
EACH_OPERATION = [
    *(f"{name}({'x*y - 0.03' if function.arity == 1 else 'x, y'})" for name, function in FUNCTIONS.items()),
    *["x**y", "x**2.5", "3*x**3*y - x/y**2 + 1", "1/(x + y)", "2**x", "pi*x", "abs(x - y)"],
]
FORMULAS = st.recursive(
    st.sampled_from(["x", "y", "2", "0.5", "1e-1"]),
    lambda parts: st.one_of(
        st.tuples(parts, st.sampled_from("+-*"), parts).map(lambda p: f"({p[0]}{p[1]}{p[2]})"),
        st.tuples(st.sampled_from(["sin({})", "-{}", "({})**2", "1/(2+cos({}))", "abs({})"]), parts).map(
            lambda p: p[0].format(p[1])
        ),
    ),
    max_leaves=8,
)


def evaluate(expression, points=POINTS):
    return Tape([expression], SYMBOLS)(points)[0]


@given(FORMULAS)
def test_values_are_pythons_and_survive_printing(text):
    expected = [eval(text, {"sin": math.sin, "cos": math.cos, "x": x, "y": y}) for x, y in POINTS.T]
    expression = parse(text, "xy")
    np.testing.assert_allclose(evaluate(expression), expected, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(evaluate(parse(to_text(expression), "xy")), expected, rtol=1e-9, atol=1e-12)


@given(st.text("xy0129.e+-*/^(), _`'[]sinθ", max_size=20) | st.text(max_size=10))
def test_any_text_gives_an_expression_or_our_error(text):
    with contextlib.suppress(ConfigError):
        assert parse(text, "xy").free_symbols <= set(SYMBOLS)


@pytest.mark.parametrize("text", EACH_OPERATION)
def test_numpy_torch_and_the_kernel_agree_with_sympy(text):
    expression = parse(text, "xy")
    expected = [float(to_sympy(expression).subs(zip(SYMBOLS, point, strict=True))) for point in POINTS.T]
    tape = Tape([expression], SYMBOLS)
    registers = make_registers(tape, 0, POINTS.T)
    execute(tape.code, registers)
    for found in (tape(POINTS)[0], run_tape(tape, torch.tensor(POINTS.T))[:, 0], registers[tape.outputs[0]]):
        np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize("text", EACH_OPERATION)
def test_derivatives_match_finite_differences(text):
    expression = parse(text, "xy")
    for symbol, shift in zip(SYMBOLS, 1e-6 * np.eye(2)[:, :, None], strict=True):
        expected = (evaluate(expression, POINTS + shift) - evaluate(expression, POINTS - shift)) / 2e-6
        np.testing.assert_allclose(evaluate(derivative(expression, symbol)), expected, rtol=1e-6, atol=1e-8)


def test_a_guarded_root_has_a_finite_slope():
    slope = derivative(parse("sqrt(max(x, 0))", "xy"), SYMBOLS[0])
    assert evaluate(slope, np.array([[-1.0, 0, 4], [0, 0, 0]])).tolist() == [0, 0, 0.25]


@pytest.mark.parametrize("name", ["gamma", "beta", "S", "N", "E", "I", "lambda", "θ", "µ", "pi", "exp", "x (mm)"])
def test_any_name_is_only_a_name(name):
    expression = parse(f"2*`{name}`^2", [name])
    assert expression == 2 * sympy.Symbol(name) ** 2
    assert parse(to_text(expression), [name]) == expression


def test_an_odd_name_needs_no_backticks_unless_it_reads_as_something_else():
    a, b, both, x = map(sympy.Symbol, ["a", "b", "a-b", "x (mm)"])
    assert parse("-a*x (mm)^2 + sin(`x (mm)`)", ["a", "x (mm)"]) == parse(
        "-a*`x (mm)`^2 + sin(`x (mm)`)", ["a", x.name]
    )
    assert parse("2*a-b", ["a-b"]) == 2 * both
    assert parse("2*a-b", ["a", "b", "a-b"]) == 2 * a - b


def test_a_sum_may_be_as_long_as_the_text():
    assert parse("x-y+" * 1200 + "x", "xy") == 1201 * SYMBOLS[0] - 1200 * SYMBOLS[1]


def test_names_stay_text_in_latex():
    assert to_latex(sympy.Symbol(r"5% \a_b")) == r"\text{5\% \textbackslash{}a\_b}"
    assert to_latex(sympy.Symbol("theta")) == r"\theta"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').getcwd()", "not allowed"),
        ("x.real", "not allowed"),
        ("open(x)", "Unknown function 'open'"),
        ("x*z", "Unknown name 'z'"),
        ("2x", r"every product with \*"),
        ("sin(x, y)", "takes 1"),
        ("9**9**9**9", "Exponents"),
        ("(x**60)**60", "Exponents"),
        ("(9**60)**60", "too large"),
        ("sqrt(-1)", "imaginary"),
        ("x/0", "divides by zero"),
        ("sin(" * 60 + "x" + ")" * 60, "nested"),
        ("x+" * 3000 + "x", "longer than"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_say_why(text, message):
    with pytest.raises(ConfigError, match=message):
        parse(text, "xy")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 + 2*(x < 5)", [3, 1, 1]),
        ("x >= 5", [0, 1, 1]),
        ("step(x - 5)", [0, 1, 1]),
        ("4 < x <= 5", [0, 1, 0]),
        ("x == 4 or x > 5 and x != 7", [1, 0, 1]),
        ("(2 > 1)*x", [4, 5, 6]),
    ],
)
def test_a_comparison_is_one_or_zero_and_reads_back(text, expected):
    x, expression = sympy.Symbol("x"), parse(text, ["x"])
    assert Tape([expression], [x])(np.array([[4.0, 5, 6]]))[0].tolist() == expected
    assert [to_sympy(expression).subs(x, value) for value in (4, 5, 6)] == expected
    assert parse(to_text(expression), ["x"]) == expression
