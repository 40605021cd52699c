"""A model's equations with their error bars, in pieces between which a line may break."""

import sympy
from markupsafe import Markup

from hybridsde.analysis import writing
from hybridsde.analysis.report.mathml import estimate, factor, tag, typeset
from hybridsde.model.model import StateSpaceModel

_D = Markup('<mspace width="0.17em"/><mi mathvariant="normal">d</mi>')


def equations_of(model: StateSpaceModel) -> list[list[Markup]]:
    """Typeset each state's equation, and then the side equations."""
    symbols, equations = model.variables.symbols[: len(model.variables.states)], []
    rows = zip(symbols, writing.unwritten(model), writing.noise_terms(model), strict=True)
    for state, (symbol, rest, noise) in enumerate(rows):
        pieces = [_D + typeset(symbol) + _operator("=") + _operator("["), *_drift(model, state, rest)]
        pieces.append(_operator("]") + _D + tag("mi", "t"))
        for size, source in noise:
            sign, unsigned = ("−", -size) if size.could_extract_minus_sign() else ("+", size)
            pieces.append(_operator(sign) + factor(unsigned) + _increment("W", source))
        if state in model.jumps.places:
            pieces.append(_operator("+") + _increment("J", symbol))
        equations.append(pieces)
    for name, expression, remark in writing.side_equations(model):
        pieces = [typeset(name) + _operator("="), typeset(expression)]
        equations.append([*pieces, tag("mtext", f",\N{NO-BREAK SPACE}{remark}")] if remark else pieces)
    return equations


def _increment(process: str, state: sympy.Symbol) -> Markup:
    return _D + tag("msub", tag("mi", process), typeset(state))


def _drift(model: StateSpaceModel, state: int, unwritten: list[sympy.Expr]) -> list[Markup]:
    """Typeset the summands of a state's drift. The physics keeps its parameters' names, which a table explains."""
    physics = model.drift.known.as_written()[0][state]
    errors = model.errors[model.drift.coefficients]
    signed = [(part.could_extract_minus_sign(), part) for part in physics.as_ordered_terms() if part != 0]
    pieces = [(is_negative, typeset(-part if is_negative else part)) for is_negative, part in signed]
    for term, value, error in zip(model.drift.terms, model.coefficients, errors, strict=True):
        if term.state == state:
            shape = Markup() if term.expression == 1 else factor(term.expression)
            pieces.append((value < 0, estimate(value, error) + shape))
    pieces += [(False, typeset(part)) for part in unwritten]
    return [
        (_operator("−") if is_negative else _operator("+") if number else Markup()) + piece
        for number, (is_negative, piece) in enumerate(pieces or [(False, tag("mn", "0"))])
    ]


def _operator(sign: str) -> Markup:
    space = "0.05em" if sign in "[]" else "0.22em"
    return Markup('<mo stretchy="false" lspace="{0}" rspace="{0}">{1}</mo>').format(space, sign)
