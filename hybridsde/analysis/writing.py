"""Equations written out as text, LaTeX and SymPy."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import sympy
from sympy import Expr

from hybridsde.analysis import tables
from hybridsde.arrays import Array
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.noise_law import StateDependentDiffusion
from hybridsde.symbolic import notation
from hybridsde.symbolic.functions import COMPARISONS

DIGITS = 4

_Writer = Callable[[Expr], str]


class Symbolic(NamedTuple):
    """d states = drift dt + diffusion dW."""

    states: sympy.Matrix
    drift: sympy.Matrix
    diffusion: sympy.Matrix


def as_sympy(model: StateSpaceModel) -> Symbolic:
    """Return the states, the drift and G as matrices, at full precision. Jumps are left out."""
    written = map(notation.to_sympy, model.drift.written(model.drift_values))
    return Symbolic(
        sympy.Matrix(model.variables.symbols[: len(model.variables.states)]),
        sympy.Matrix([row + sum(rest) for row, rest in zip(written, unwritten(model), strict=True)]),
        sympy.Matrix([[notation.to_sympy(entry) for entry in row] for row in _diffusion(model, rounded=False)]),
    )


def as_text(model: StateSpaceModel) -> list[str]:
    """Write a line for each state, and then the `side_equations`. The written part of the drift can be parsed again."""
    write, lines = notation.to_text, []
    for state, drift, noises, has_jumps in _rows(model, write):
        pieces = [f"({drift}) dt", *(f"{size} dW_{source}" for size, source in noises), *[f"dJ_{state}"] * has_jumps]
        lines.append(f"d{state} = {_sum(pieces)}")
    for name, expression, remark in side_equations(model):
        lines.append(f"{write(name)} = {write(expression)}" + (f", {remark}" if remark else ""))
    return lines


def drift_as_text(model: StateSpaceModel) -> list[str]:
    """Write each state's drift alone, as in `as_text`."""
    return [drift for _, drift, *_ in _rows(model, notation.to_text)]


def as_latex(model: StateSpaceModel) -> str:
    """Write the printed equations as an `aligned` environment, with the values of the parameters that they name."""
    write, lines, d = notation.to_latex, [], r"\mathrm{d}"
    for state, drift, noises, has_jumps in _rows(model, write):
        pieces = [rf"\left({drift}\right){d}t", *(rf"{size}\,{d}W_{{{source}}}" for size, source in noises)]
        lines.append(f"{d}{state} &= " + _sum(pieces + [f"{d}J_{{{state}}}"] * has_jumps))
    for name, expression, remark in side_equations(model):
        lines.append(f"{write(name)} &= {write(expression)}" + rf"\quad{notation.latex_text(remark)}" * bool(remark))
    named = {each.name for part in model.parts for each in part.parameters if not each.generated}
    for name, row in tables.unprinted_parameters(model).iterrows():
        value = re.sub(r"e([-+]\d+)", lambda power: rf" \cdot 10^{{{int(power[1])}}}", with_error(*row))
        value = value.replace("±", r"\pm").removesuffix(" (fixed)")
        if name in named:
            lines.append(f"{write(sympy.Symbol(name))} &= {value}")
    return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"


def side_equations(model: StateSpaceModel) -> list[tuple[Expr, Expr, str]]:
    """List the definitions, what the columns measure, initial values and events: each a name, a value, a remark."""
    time = model.initial.time
    when = "at each run's start" if time is None else f"at t = {time:.12g}"
    lines = [(name, _tidied(expression), "") for name, expression in model.drift.known.as_written()[1].items()]
    lines += model.observation.described()
    for state, (mean, sd) in model.initial.stated.items():
        lines.append((state, mean, when))
        if not sd.is_zero:
            lines.append((f"sd_{state}", sd, when))
    for event, sets in model.events.events:
        condition = notation.to_text(event)
        condition = condition[1:-1] if event.func.__name__ in COMPARISONS else condition
        lines += [(state, expression, f"after each row with {condition}") for state, expression in sets.items()]
    return [(sympy.Symbol(name), expression, remark) for name, expression, remark in lines]


def unwritten(model: StateSpaceModel) -> list[list[Expr]]:
    """Make for each state symbols such as `network_x` for the parts of its drift that have no formula."""
    parts = [part for part in model.drift.parts if not part.is_symbolic]
    states = enumerate(model.variables.states)
    return [[sympy.Symbol(f"{part.label}_{state}") for part in parts if part.states[i]] for i, state in states]


def with_error(value: float, error: float) -> str:
    """Write a value and its error to the digits that the error supports."""
    if error == 0:
        return f"{value:.10g} (fixed)"
    digits = math.floor(math.log10(abs(value) or error)) - math.floor(math.log10(error)) + 2
    return f"{value:.{min(max(digits, 2), 12)}g} ± {error:.2g}"


def _rows(model: StateSpaceModel, write: _Writer) -> Iterator[tuple[str, str, Iterable[tuple[str, str]], bool]]:
    """Write for each state its name, its drift, and the size and source of each noise; and say whether it jumps."""
    drift, digits = model.drift, _digits_needed(model.covariance_of(model.drift))
    values = [_rounded(value, count) for value, count in zip(model.drift_values, digits, strict=True)]
    numbers = dict(zip(drift.symbols, values, strict=True))
    of_constants = dict(zip(drift.symbols[: drift.coefficients.start], digits, strict=False))
    parts = [[_tidied(row)] for row in drift.known.as_written()[0]]
    for term, coefficient in zip(drift.terms, values[drift.coefficients], strict=True):
        inner = [count for symbol, count in of_constants.items() if term.expression.has_free(symbol)]
        written = coefficient * term.expression.xreplace(numbers)
        # SymPy multiplies constants out, which would print sixteen digits.
        parts[term.state].append(_tidied(written, max(inner) + 1) if inner else written)
    for i, (row, rest, noises) in enumerate(zip(parts, unwritten(model), noise_terms(model), strict=True)):
        sizes = [f"({write(size)})" if size.is_Add else write(size) for size, _ in noises]
        sources = [source.name if source.name.isdigit() else write(source) for _, source in noises]
        text = _sum([write(part) for part in _collected(row, digits) + rest if part != 0] or ["0"])
        yield write(drift.variables.symbols[i]), text, zip(sizes, sources, strict=True), i in model.jumps.places


def _collected(parts: list[Expr], digits: Array) -> list[Expr]:
    """Add up the parts after the physics if they share several summands, as the units of a learned state do."""
    whole = sympy.Add(*parts[1:])
    is_shorter = len(sympy.Add.make_args(whole)) < sum(len(sympy.Add.make_args(part)) for part in parts[1:]) - 1
    return [parts[0], _tidied(whole, digits.max())] if is_shorter else parts


def noise_terms(model: StateSpaceModel) -> list[list[tuple[Expr, sympy.Symbol]]]:
    """List for each state the rounded entries of G that are not zero, each with its source: a law's, or a state."""
    sources = [sympy.Symbol(name) for name in model.noise.sources or model.variables.states]
    return [[(g, w) for g, w in zip(row, sources, strict=True) if g != 0] for row in _diffusion(model, rounded=True)]


def _diffusion(model: StateSpaceModel, rounded: bool) -> list[list[Expr]]:
    """Return the rows of G in numbers. If those are `rounded`, the parameters listed apart keep their names."""

    def number(value: float, digits: int) -> Expr:
        return (_rounded(value, digits) if rounded else sympy.Float(value)) if value else sympy.S.Zero

    def written(entry: Expr) -> Expr:
        entry = entry.xreplace(numbers)
        entry = entry if entry.free_symbols else notation.to_sympy(entry)  # which takes the root of a plain variance
        return _tidied(entry) if rounded else entry

    noise, values = model.noise, model.values_of(model.noise)
    digits = np.full(len(values), DIGITS) if noise.is_constant else _digits_needed(model.covariance_of(noise))
    numbers = dict(zip(noise.symbols, map(number, values.tolist(), digits), strict=True))
    if rounded:
        numbers = {p.symbol: numbers[p.symbol] for p in noise.free if tables.is_size_of_noise(p)}
    entries = noise.entries()
    if rounded and isinstance(noise, StateDependentDiffusion) and noise.functions:
        entries = noise.by_source(noise.rows)
    return [[entry if entry is sympy.S.Zero else written(entry) for entry in row] for row in entries]


def _digits_needed(covariance: Array) -> Array:
    """Choose the digits of each value: more where terms nearly cancel, as powers of a state far from zero do."""
    if not covariance.any():
        return np.full(len(covariance), DIGITS)
    errors = np.sqrt(covariance.diagonal())
    sizes, directions = np.linalg.eigh(covariance / np.outer(errors, errors))
    inflation = np.sqrt(directions**2 @ (1 / np.maximum(sizes, 1e-16)))
    return np.where(inflation > 1e6, 15, DIGITS + np.log10(np.maximum(inflation, 1)).astype(int))


def _rounded(value: float, digits: int) -> sympy.Float:
    return sympy.Float(float(f"{value:.{digits}g}"))


def _tidied(expression: Expr, digits: int = 8) -> Expr:
    """Round the numbers in an expression. Products of rounded ones would otherwise print with sixteen digits."""
    return expression.xreplace({number: _rounded(float(number), digits) for number in expression.atoms(sympy.Float)})


def _sum(parts: list[str]) -> str:
    return parts[0] + "".join(f" - {part[1:].lstrip()}" if part[0] == "-" else f" + {part}" for part in parts[1:])
