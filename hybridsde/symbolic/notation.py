"""Expression to text that the parser reads back, to SymPy's own functions, and to LaTeX."""

import re
from functools import lru_cache

import sympy
from sympy import Expr
from sympy.core.function import AppliedUndef
from sympy.printing.str import StrPrinter

from hybridsde.symbolic.functions import COMPARISONS, FUNCTIONS
from hybridsde.symbolic.parser import NAME

_LATEX_ESCAPES = {
    **{mark: "\\" + mark for mark in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
}


class _Text(StrPrinter):
    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return symbol.name if re.fullmatch(NAME, symbol.name) else f"`{symbol.name}`"

    def _print_Function(self, call: Expr) -> str:
        if (operator := call.func.__name__) in COMPARISONS:
            return f"({self.doprint(call.args[0])} {operator} {self.doprint(call.args[1])})"
        return str(super()._print_Function(call))

    def _print_Float(self, number: sympy.Float) -> str:
        return repr(float(number)).removesuffix(".0")


def round_within(value: float, tolerance: float) -> float:
    """Return the number with the fewest digits within `tolerance` of `value`."""
    return next(short for digits in range(17) if abs((short := float(f"{value:.{digits}e}")) - value) <= tolerance)


def as_number(value: float) -> Expr:
    """Convert `value` to an expression. A whole number is an integer, as the parser reads it."""
    return sympy.Integer(int(value)) if value == int(value) and abs(value) < 1e15 else sympy.Float(value)


@lru_cache(maxsize=10_000, typed=True)  # a search names the same terms again and again
def to_text(expression: Expr) -> str:
    """Write an expression as the parser reads it."""
    return _Text().doprint(expression)


def to_sympy(expression: Expr) -> Expr:
    """Replace the parser's opaque functions by SymPy's own. An unknown function stays as it is."""

    def exported(part: Expr) -> Expr:
        if (name := part.func.__name__) in COMPARISONS:
            return sympy.Piecewise((1, sympy.Rel(*part.args, name)), (0, True))
        return FUNCTIONS[name].exported(*part.args) if name in FUNCTIONS else part

    return expression.replace(lambda part: isinstance(part, AppliedUndef), exported)


def to_latex(expression: Expr) -> str:
    """Write an expression in LaTeX."""
    names = {symbol: _latex_name(symbol) for symbol in expression.free_symbols}
    return sympy.latex(to_sympy(expression), symbol_names=names)


def _latex_name(symbol: sympy.Symbol) -> str:
    """Typeset short and Greek names as mathematics, and any other as text."""
    if re.fullmatch(r"[A-Za-z]+_?[0-9]*(_dot)?", symbol.name) and not symbol.name.endswith("_"):
        typeset = sympy.latex(sympy.Symbol(re.sub(r"([A-Za-z]+)(.*)_dot$", r"\1dot\2", symbol.name)))
        stem = re.split(r"[^A-Za-z]", symbol.name)[0]
        if len(stem) == 1 or f"\\{stem}" in typeset:
            return typeset
    return latex_text(symbol.name)


def latex_text(text: str) -> str:
    """Typeset plain text."""
    return r"\text{" + "".join(_LATEX_ESCAPES.get(mark, mark) for mark in text) + "}"
