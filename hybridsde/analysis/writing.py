"""Equations written out as text, LaTeX and SymPy."""

import math
import re
from collections.abc import Callable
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


class Symbolic(NamedTuple):
    """d states = drift dt + diffusion dW."""

    states: sympy.Matrix
    drift: sympy.Matrix
    diffusion: sympy.Matrix


def as_sympy(model: StateSpaceModel) -> Symbolic:
    """The states, the drift and G as matrices, at full precision. Jumps are left out."""
    written = map(notation.to_sympy, model.drift.written(model.drift_values))
    return Symbolic(
        sympy.Matrix(model.variables.symbols[: len(model.variables.states)]),
        sympy.Matrix([row + sum(rest) for row, rest in zip(written, unwritten(model), strict=True)]),
        sympy.Matrix([[notation.to_sympy(entry) for entry in row] for row in diffusion(model, False)]),
    )


def as_text(model: StateSpaceModel) -> list[str]:
    """A line for each state, and then the `side_equations`. The written part of the drift can be parsed again."""
    write = notation.to_text
    lines = [
        f"d{state} = "
        + _sum([f"({drift}) dt", *(f"{size} dW_{source}" for size, source in noise)])
        + (f" + dJ_{state}" if place in model.jumps.places else "")
        for place, (state, drift, noise) in enumerate(_rows(model, write))
    ]
    return lines + [
        f"{write(name)} = {write(expression)}" + (f", {remark}" if remark else "")
        for name, expression, remark in side_equations(model)
    ]


def drift_as_text(model: StateSpaceModel) -> list[str]:
    """Each state's drift alone, as in `as_text`."""
    return [drift for _, drift, _ in _rows(model, notation.to_text)]


def as_latex(model: StateSpaceModel) -> str:
    """The printed equations as an `aligned` environment, with the values of the parameters that they name."""
    write = notation.to_latex
    lines = [
        rf"\mathrm{{d}}{state} &= "
        + _sum([rf"\left({drift}\right)\mathrm{{d}}t", *(rf"{g}\,\mathrm{{d}}W_{{{w}}}" for g, w in noise)])
        + (rf" + \mathrm{{d}}J_{{{state}}}" if place in model.jumps.places else "")
        for place, (state, drift, noise) in enumerate(_rows(model, write))
    ]
    lines += [
        f"{write(name)} &= {write(expression)}" + (rf"\quad{notation.latex_text(remark)}" if remark else "")
        for name, expression, remark in side_equations(model)
    ]
    named = {each.name for part in model.parts for each in part.parameters if not each.generated}
    for name, row in tables.unprinted_parameters(model).iterrows():
        value = re.sub(r"e([-+]\d+)", lambda power: rf" \cdot 10^{{{int(power[1])}}}", with_error(*row))
        value = value.replace("±", r"\pm").removesuffix(" (fixed)")
        if name in named:
            lines.append(f"{write(sympy.Symbol(name))} &= {value}")
    return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"


def side_equations(model: StateSpaceModel) -> list[tuple[Expr, Expr, str]]:
    """The physics' definitions, what the columns measure, initial values and events: each a name, a value, a remark."""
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
    """For each state, symbols such as `network_x` for the parts of its drift that have no formula."""
    parts = [part for part in model.drift.parts if not part.is_symbolic]
    states = enumerate(model.variables.states)
    return [[sympy.Symbol(f"{part.label}_{state}") for part in parts if part.states[i]] for i, state in states]


def with_error(value: float, error: float) -> str:
    """A value to the digits that its error supports."""
    if error == 0:
        return f"{value:.10g} (fixed)"
    digits = math.floor(math.log10(abs(value) or error)) - math.floor(math.log10(error)) + 2
    return f"{value:.{min(max(digits, 2), 12)}g} ± {error:.2g}"


def _rows(model: StateSpaceModel, write: Callable[[Expr], str]) -> list[tuple[str, str, list[tuple[str, str]]]]:
    """For each state: its name, its drift, and the size and source of each of its noises."""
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
    names = [write(symbol) for symbol in drift.variables.symbols[: len(parts)]]
    sources = [source.name if source.name.isdigit() else write(source) for source in sources_of(model)]
    return [
        (
            name,
            _sum([write(part) for part in row + rest if part != 0] or ["0"]),
            [(_as_factor(size, write), source) for size, source in zip(noise, sources, strict=True) if size != 0],
        )
        for name, row, rest, noise in zip(names, parts, unwritten(model), diffusion(model, True), strict=True)
    ]


def sources_of(model: StateSpaceModel) -> list[sympy.Symbol]:
    """Name the columns of G: by a law's sources, or else by the states."""
    return [sympy.Symbol(name) for name in model.noise.sources or model.variables.states]


def diffusion(model: StateSpaceModel, rounded: bool) -> list[list[Expr]]:
    """The rows of G in numbers. If those are `rounded`, the parameters that are listed apart keep their names."""

    def number(value: float, digits: int) -> Expr:
        return (_rounded(value, digits) if rounded else sympy.Float(value)) if value else sympy.S.Zero

    def written(entry: Expr) -> Expr:
        entry = _with_constants(entry.xreplace(numbers))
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


def _with_constants(expression: Expr) -> Expr:
    """A variance that is just a number is shown as its root."""
    return expression if expression.free_symbols else notation.to_sympy(expression)


def _as_factor(expression: Expr, write: Callable[[Expr], str]) -> str:
    return f"({write(expression)})" if expression.is_Add else write(expression)


def _digits_needed(covariance: Array) -> Array:
    """More where terms nearly cancel, as powers of a state far from zero do."""
    if not covariance.any():
        return np.full(len(covariance), DIGITS)
    errors = np.sqrt(covariance.diagonal())
    sizes, directions = np.linalg.eigh(covariance / np.outer(errors, errors))
    inflation = np.sqrt(directions**2 @ (1 / np.maximum(sizes, 1e-16)))
    return np.where(inflation > 1e6, 15, DIGITS + np.log10(np.maximum(inflation, 1)).astype(int))


def _rounded(value: float, digits: int) -> sympy.Float:
    return sympy.Float(float(f"{value:.{digits}g}"))


def _tidied(expression: Expr, digits: int = 8) -> Expr:
    """Products of rounded numbers would otherwise print with sixteen digits."""
    return expression.xreplace({number: _rounded(float(number), digits) for number in expression.atoms(sympy.Float)})


def _sum(parts: list[str]) -> str:
    return parts[0] + "".join(f" - {part[1:].lstrip()}" if part[0] == "-" else f" + {part}" for part in parts[1:])
