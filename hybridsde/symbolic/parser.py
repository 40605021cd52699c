"""Text to expression, by a walk over an allow-list of syntax. Nothing in the text is ever run."""

import ast
import math
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial, reduce

import numpy as np
import sympy
from sympy import Expr

from hybridsde.errors import ConfigError, is_number, unknown
from hybridsde.symbolic.functions import COMPARISONS, FUNCTIONS, call

MAX_LENGTH = 5000
MAX_DEPTH = 40
MAX_EXPONENT = 64

NAME = r"[^\W\d]\w*"
_TOKEN = re.compile(rf"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|`([^`]+)`|({NAME})|([<>=!]=|\S)")
_SPELLINGS = {"^": "**", "−": "-", "·": "*", "×": "*", "≤": "<=", "≥": ">=", "≠": "!="}
_OPERATORS = {ast.Gt: ">", ast.Lt: "<", ast.GtE: ">=", ast.LtE: "<=", ast.Eq: "==", ast.NotEq: "!="}
ALIASES = {"ln": "log", "Abs": "abs", "arctan": "atan", "arcsin": "asin", "arccos": "acos"}
_SYNTAX = "Use numbers, names, + - * / **, comparisons and parentheses, and write every product with *."

Callables = Mapping[str, Callable[..., Expr]]


class _Refusal(Exception):
    pass


def parse(text: object, names: Collection[str], functions: Callables | None = None) -> Expr:
    """Parse an expression in `names`. Any name may stand between backticks, or without them.

    If `names` is a mapping, each name stands for its expression there. `functions` makes the calls of further ones.
    """
    if not isinstance(text, str) and not is_number(text):
        raise ConfigError(f"An expression must be text, such as 'x*y', not {text!r}.")
    text = str(text)
    try:
        if len(text) > MAX_LENGTH:
            raise _Refusal(f"It is longer than {MAX_LENGTH} characters. Shorten it.")
        return _expression(text, names, functions or {})
    except _Refusal as refusal:
        shown = text if len(text) <= 80 else text[:77] + "..."
        raise ConfigError(f"Cannot read {shown!r}. {refusal}") from None
    except RecursionError:
        raise ConfigError(f"Cannot read {text[:77]!r}...: it has too many parts. Shorten it.") from None


def _expression(text: str, names: Collection[str], functions: Callables) -> Expr:
    """Parse `text`.

    A name such as `x (mm)` or `a-b` is looked for without its backticks only if the text fails as it stands.
    """
    try:
        tree, words = _syntax_tree(text)
        return _Walk(words, names, functions).build(tree, 0)
    except _Refusal:
        odd = [name for name in names if re.search(NAME, name) and not re.fullmatch(NAME, name)]
        options = "|".join(map(re.escape, sorted(odd, key=len, reverse=True))) or "(?!)"
        marked = re.sub(rf"`[^`]*`|(?<!\w)({options})(?!\w)", lambda m: f"`{m[1]}`" if m[1] else m[0], text)
        if marked == text:
            raise
    tree, words = _syntax_tree(marked)
    return _Walk(words, names, functions).build(tree, 0)


def _syntax_tree(text: str) -> tuple[ast.expr, list[str]]:
    """Build Python's syntax tree of the text.

    Names become placeholders first, so that Python's keywords and Unicode rules do not apply.
    """
    words: list[str] = []

    def neutral(token: re.Match[str]) -> str:
        number, quoted, bare, mark = token.groups()
        if bare in ("and", "or") and re.search(r"[\w)`.]\s*$", text[: token.start()]):  # else it is a name
            return f" {bare} "
        if quoted or bare:
            words.append(quoted or bare)
            return f" _{len(words) - 1} "
        if mark and mark not in (*"+-*/(),", *_SPELLINGS, *COMPARISONS):
            raise _Refusal(f"{mark!r} is not allowed. {_SYNTAX}")
        return number or _SPELLINGS.get(mark, mark)

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SyntaxWarning)
            return ast.parse(" ".join(_TOKEN.sub(neutral, text).split()), mode="eval").body, words
    except (SyntaxError, MemoryError, ValueError):
        raise _Refusal(_SYNTAX) from None


class _Walk:
    def __init__(self, words: list[str], names: Collection[str], functions: Callables) -> None:
        self.words = words
        self.names = names
        self.functions = functions

    def build(self, node: ast.expr, depth: int) -> Expr:
        if depth > MAX_DEPTH:
            raise _Refusal(f"It is nested more than {MAX_DEPTH} deep. Simplify it.")
        return _bounded(self._convert(node, depth))

    def _convert(self, node: ast.expr, depth: int) -> Expr:
        match node:
            case ast.Constant(value=int(value)):
                return sympy.Integer(value)
            case ast.Constant(value=float(value)):
                return sympy.Float(value)
            case ast.Name():
                return self._symbol(self._word(node))
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
                value = self.build(operand, depth + 1)
                return -value if isinstance(sign, ast.USub) else value
            case ast.BinOp(left=left, op=ast.Pow(), right=right):
                return _power(self.build(left, depth + 1), self.build(right, depth + 1))
            case ast.BinOp(op=ast.Add() | ast.Sub()):
                return self._sum(node, depth)
            case ast.BinOp(left=left, op=ast.Mult() | ast.Div() as sign, right=right):
                first, second = self.build(left, depth), self.build(right, depth + 1)
                if isinstance(sign, ast.Div) and second.is_zero:
                    raise _Refusal("It divides by zero.")
                return first / second if isinstance(sign, ast.Div) else first * second
            case ast.Compare(left=left, ops=operators, comparators=rest):
                sides = [self.build(side, depth + 1) for side in (left, *rest)]
                return sympy.Mul(*map(_compared, (_OPERATORS[type(each)] for each in operators), sides, sides[1:]))
            case ast.BoolOp(op=operator, values=parts) if all(isinstance(p, ast.Compare | ast.BoolOp) for p in parts):
                truths = [self.build(part, depth + 1) for part in parts]
                return sympy.Mul(*truths) if isinstance(operator, ast.And) else reduce(partial(call, "max"), truths)
            case ast.Call(func=ast.Name() as function, args=arguments, keywords=[]):
                return _apply(self._word(function), [self.build(part, depth + 1) for part in arguments], self.functions)
        raise _Refusal(_SYNTAX)

    def _sum(self, node: ast.expr, depth: int) -> Expr:
        """Flatten a long sum, which leans left in the tree, so that it does not count as nested."""
        terms = []
        while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            term = self.build(node.right, depth + 1)
            terms.append(-term if isinstance(node.op, ast.Sub) else term)
            node = node.left
        return sympy.Add(self.build(node, depth), *reversed(terms))

    def _word(self, node: ast.Name) -> str:
        return self.words[int(node.id[1:])]

    def _symbol(self, name: str) -> Expr:
        if name in self.names:
            return self.names[name] if isinstance(self.names, Mapping) else sympy.Symbol(name)
        if name == "pi":
            return sympy.pi
        raise _Refusal(unknown("name", name, self.names))


def _compared(operator: str, a: Expr, b: Expr) -> Expr:
    return COMPARISONS[operator](sympy.sign(a - b)) if (a - b).is_number else call(operator, a, b)


def _apply(name: str, arguments: list[Expr], further: Callables) -> Expr:
    if name in further:
        return further[name](*arguments)
    if name == "step" and len(arguments) == 1:
        return _compared(">=", arguments[0], sympy.S.Zero)
    name = ALIASES.get(name, name)
    if name not in FUNCTIONS:
        raise _Refusal(unknown("function", name, [*further, *FUNCTIONS]) + " Write a product with *.")
    function = FUNCTIONS[name]
    if len(arguments) != function.arity:
        raise _Refusal(f"{name} takes {function.arity} argument(s), not {len(arguments)}.")
    if all(argument.is_number for argument in arguments):
        return _constant(function.array_name, arguments)
    return call(name, *arguments)


def _power(base: Expr, exponent: Expr) -> Expr:
    if not exponent.is_number:
        return base**exponent
    value = float(exponent)
    if abs(value) > MAX_EXPONENT:
        raise _Refusal(f"Exponents may be at most {MAX_EXPONENT} in size.")
    if value == int(value):
        return base ** int(value)
    return _constant("power", [base, exponent]) if base.is_number else base ** sympy.Float(value)


def _constant(array_name: str, arguments: list[Expr]) -> Expr:
    with np.errstate(all="ignore"):
        return sympy.Float(float(getattr(np, array_name)(*map(float, arguments))))


def _bounded(expression: Expr) -> Expr:
    """Refuse a huge or imaginary number. Every node is checked, so that SymPy never computes with one."""
    for term in sympy.Add.make_args(expression):
        for factor in sympy.Mul.make_args(term):
            if factor.is_number and not _is_double(factor):
                raise _Refusal("A number in it is infinite, imaginary, undefined or too large.")
            if factor.is_Pow and factor.exp.is_number and abs(factor.exp) > MAX_EXPONENT:
                raise _Refusal(f"Exponents may be at most {MAX_EXPONENT} in size.")
    return expression


def _is_double(number: Expr) -> bool:
    if number.is_Rational:
        return max(abs(number.p), number.q) < 1e308
    return bool(number.is_real) and math.isfinite(float(number))
