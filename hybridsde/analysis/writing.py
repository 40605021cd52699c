"""Equations written out as text, LaTeX and SymPy."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.model import notation
from hybridsde.model.equations import Equations

DIGITS = 4


class Symbolic(NamedTuple):
    """d states = drift dt + diffusion dW."""

    states: sympy.Matrix
    drift: sympy.Matrix
    diffusion: sympy.Matrix


def as_sympy(equations: Equations) -> Symbolic:
    drift = equations.drift
    return Symbolic(
        sympy.Matrix(drift.variables.symbols[: len(drift.expressions)]),
        sympy.Matrix([notation.to_sympy(row) for row in drift.written(equations.values)]),
        sympy.Matrix([[entry or 0 for entry in row] for row in equations.noise.tolist()]),
    )


def as_text(equations: Equations, covariance: Array | None = None) -> list[str]:
    """A line for each state. The part in parentheses can be parsed again."""
    return [
        f"d{state} = " + _sum([f"({drift}) dt", *(f"{size} dW_{source}" for size, source in noise)])
        for state, drift, noise in _rows(equations, covariance, notation.to_text)
    ]


def as_latex(equations: Equations, covariance: Array) -> str:
    lines = [
        rf"\mathrm{{d}}{state} &= "
        + _sum([rf"\left({drift}\right)\mathrm{{d}}t", *(rf"{g}\,\mathrm{{d}}W_{{{w}}}" for g, w in noise)])
        for state, drift, noise in _rows(equations, covariance, notation.to_latex)
    ]
    return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"


def with_error(value: float, error: float) -> str:
    """A value to the digits that its error supports."""
    if error == 0:
        return f"{value:.10g} (fixed)"
    digits = math.floor(math.log10(abs(value) or error)) - math.floor(math.log10(error)) + 2
    return f"{value:.{min(max(digits, 2), 12)}g} ± {error:.2g}"


def _rows(
    equations: Equations, covariance: Array | None, write: Callable[[Expr], str]
) -> list[tuple[str, str, list[tuple[str, str]]]]:
    """For each state: its name, its drift, and the size and source of each of its noises."""
    drift = equations.drift
    digits = np.full(len(equations.values), DIGITS) if covariance is None else _digits_needed(covariance)
    values = [_rounded(value, count) for value, count in zip(equations.values, digits, strict=True)]
    physics = dict(zip(drift.known.symbols, values, strict=False))
    parts = [[_tidied(row.xreplace(physics))] for row in drift.known.expressions]
    for term, coefficient in zip(drift.terms, values[len(physics) :], strict=True):
        parts[term.state].append(coefficient * term.expression)
    names = [write(symbol) for symbol in drift.variables.symbols[: len(parts)]]
    return [
        (
            name,
            _sum([write(part) for part in row if part != 0] or ["0"]),
            [(write(_rounded(size, DIGITS)), source) for size, source in zip(noise, names, strict=True) if size],
        )
        for name, row, noise in zip(names, parts, equations.noise, strict=True)
    ]


def _digits_needed(covariance: Array) -> Array:
    """More where terms nearly cancel, as powers of a state far from zero do."""
    if covariance.size == 0:
        return np.empty(0, dtype=int)
    errors = np.sqrt(covariance.diagonal())
    sizes, directions = np.linalg.eigh(covariance / np.outer(errors, errors))
    inflation = np.sqrt(directions**2 @ (1 / np.maximum(sizes, 1e-16)))
    return np.where(inflation > 1e6, 15, DIGITS + np.log10(np.maximum(inflation, 1)).astype(int))


def _rounded(value: float, digits: int) -> sympy.Float:
    return sympy.Float(float(f"{value:.{digits}g}"))


def _tidied(expression: Expr) -> Expr:
    """Products of rounded numbers would otherwise print with sixteen digits."""
    return expression.xreplace({number: _rounded(float(number), 8) for number in expression.atoms(sympy.Float)})


def _sum(parts: list[str]) -> str:
    return parts[0] + "".join(f" - {part[1:].lstrip()}" if part[0] == "-" else f" + {part}" for part in parts[1:])
