"""The functions that equations may use.

In an expression they are opaque to SymPy, which would otherwise rewrite them as functions of a
complex variable. They become SymPy's own only on export.
"""

from collections.abc import Callable, Collection
from functools import lru_cache
from typing import NamedTuple

import sympy
from sympy import Expr
from sympy.core.function import AppliedUndef

TINY = sympy.Float(1e-300)  # keeps slopes finite where a root or a power meets zero
_HAIR = sympy.Float(1e-140)


class Function(NamedTuple):
    """A function that expressions may call: how to evaluate, export and differentiate it."""

    array_name: str  # in both NumPy and torch
    exported: Callable[..., Expr]
    slopes: Callable[..., list[Expr]]  # the derivative by each argument
    arity: int = 1


def call(name: str, *arguments: Expr) -> Expr:
    """Apply a function by name. It stays opaque, so SymPy does not rewrite it."""
    return sympy.Function(name)(*arguments)


def _exceeds(a: Expr, b: Expr) -> Expr:
    return (1 + call("sign", a - b)) / 2


FUNCTIONS = {
    "sin": Function("sin", sympy.sin, lambda a: [call("cos", a)]),
    "cos": Function("cos", sympy.cos, lambda a: [-call("sin", a)]),
    "tan": Function("tan", sympy.tan, lambda a: [1 + call("tan", a) ** 2]),
    "asin": Function("asin", sympy.asin, lambda a: [1 / call("sqrt", 1 - a**2)]),
    "acos": Function("acos", sympy.acos, lambda a: [-1 / call("sqrt", 1 - a**2)]),
    "atan": Function("atan", sympy.atan, lambda a: [1 / (1 + a**2)]),
    "sinh": Function("sinh", sympy.sinh, lambda a: [call("cosh", a)]),
    "cosh": Function("cosh", sympy.cosh, lambda a: [call("sinh", a)]),
    "tanh": Function("tanh", sympy.tanh, lambda a: [1 - call("tanh", a) ** 2]),
    "exp": Function("exp", sympy.exp, lambda a: [call("exp", a)]),
    "log": Function("log", sympy.log, lambda a: [1 / a]),
    "sqrt": Function("sqrt", sympy.sqrt, lambda a: [call("sign", a) / call("max", call("sqrt", a), TINY) / 2]),
    "abs": Function("abs", sympy.Abs, lambda a: [call("sign", a)]),
    "sign": Function("sign", sympy.sign, lambda a: [sympy.S.Zero]),
    "min": Function("minimum", sympy.Min, lambda a, b: [_exceeds(b, a), _exceeds(a, b)], 2),
    "max": Function("maximum", sympy.Max, lambda a, b: [_exceeds(a, b), _exceeds(b, a)], 2),
}
# A comparison is a call that is named by its operator. It is 1 or 0, and here written in the sign s of a − b.
COMPARISONS: dict[str, Callable[[Expr], Expr]] = {
    ">": lambda s: (s**2 + s) / 2,
    "<": lambda s: (s**2 - s) / 2,
    ">=": lambda s: 1 - (s**2 - s) / 2,
    "<=": lambda s: 1 - (s**2 + s) / 2,
    "==": lambda s: 1 - s**2,
    "!=": lambda s: s**2,
}


def comparisons_in(expression: Expr) -> list[Expr]:
    """List the comparisons that an expression holds."""
    return [each for each in expression.atoms(AppliedUndef) if each.func.__name__ in COMPARISONS]


def with_signs(expression: Expr, states: Collection[Expr]) -> Expr:
    """Write each inequality of the `states` as (1 ± sign)/2, for solvers that soften a sign.

    A shift by a hair settles a tie at zero as the inequality does.
    """

    def step(operator: str, a: Expr, b: Expr) -> Expr:
        excess = a - b if ">" in operator else b - a
        return (1 + call("sign", excess + (_HAIR if "=" in operator else -_HAIR))) / 2

    found = [each for each in comparisons_in(expression) if each.has_free(*states) and each.func.__name__[0] in "<>"]
    return expression.xreplace({each: step(each.func.__name__, *each.args) for each in found})


@lru_cache(maxsize=10_000)  # a search meets the same terms again and again
def derivative(expression: Expr, by: sympy.Symbol) -> Expr:
    """Differentiate an expression, opaque functions included."""
    if not expression.has_free(by) or expression.func.__name__ in COMPARISONS:
        return sympy.S.Zero
    if expression.is_Symbol:
        return sympy.S.One
    parts = expression.args
    inner = [derivative(part, by) for part in parts]
    if expression.is_Add:
        return sympy.Add(*inner)
    if expression.is_Mul:
        slopes = [sympy.Mul(*parts[:i], *parts[i + 1 :]) if inner[i] != 0 else 0 for i in range(len(parts))]
    elif expression.is_Pow:
        base, power = parts
        slopes = [power * base ** (power - 1), expression * call("log", call("max", base, TINY))]
    else:
        slopes = FUNCTIONS[expression.func.__name__].slopes(*parts)
    return sympy.Add(*[slope * change for slope, change in zip(slopes, inner, strict=True)])
