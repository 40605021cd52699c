"""Random starting values at the scales of the data, for the closed forms and the filter alike.

Whatever the units, each piece of a sound model has a natural size. A summand of a drift moves its state by about its
spread in one of the data's time scales; a signal is about as large as its column; a function's argument is about 1;
and the summands of an inner sum are alike. These *balances* are nearly linear in the logarithms of the parameters,
so a least-squares solution for randomly chosen time scales gives a start in which every piece matters.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.model.parameters import ParameterSpace
from hybridsde.model.variables import Variables
from hybridsde.symbolic.functions import COMPARISONS
from hybridsde.symbolic.tape import Tape

_VAGUE = 10.0  # the sd of the logarithm of a parameter that nothing balances
_NEGATIVE = 0.15  # the share of the draws: parameters are mostly written so that they are positive
_SCALE_FREE = ("abs", "sqrt", "log", "sign")


class Scales(NamedTuple):
    """What the data says about the sizes of a model's expressions.

    Attributes:
        points: (variables, n), near the data.
        sizes: expressions, each with its typical size.
        rates: expressions, each with the distance that it covers in one of the data's time scales.
        times: the longest and the shortest of those time scales.
    """

    variables: Variables
    points: Array
    sizes: Sequence[tuple[Expr, float]]
    rates: Sequence[tuple[Expr, float]] = ()
    times: tuple[float, float] = (1, 1)


def drawn_values(space: ParameterSpace, scales: Scales, count: int, rng: np.random.Generator) -> Array:
    """Draw rows (count, parameters). A parameter comes from its prior if it has one, and else from the balances."""
    if not len(space):
        return np.empty((count, 0))
    mean, sd, (low, high) = space.mean, space.sd, space.limits
    has_prior, signs = np.isfinite(sd), np.where(high <= 0, -1, 1)
    ratios, is_rate = _balances(scales, set(space.symbols))
    sizes = _LogSizes(Tape(ratios, scales.variables.symbols + space.symbols), scales.points, signs)
    slowest, fastest = -np.log(scales.times)
    centre = np.log(np.where(has_prior, np.hypot(mean, np.where(has_prior, sd, 0) / 3), 1))
    weights = np.where(has_prior, 1e3, 1 / _VAGUE)
    logarithms, slopes = sizes.balanced(is_rate * (slowest + fastest) / 2, centre, weights)
    paces = (rng.random((count, 1)) - 0.5) * (fastest - slowest)
    changes = is_rate * paces + rng.normal(size=(count, len(ratios))) * rng.choice([0.5, 1.5], (count, 1))
    targets = np.hstack([changes, 0.2 * rng.normal(size=(count, len(space)))])
    values = signs * np.exp(logarithms + targets @ np.linalg.pinv(np.vstack([slopes, np.diag(weights)])).T)
    values *= np.where((low < 0) & (high > 0) & (rng.random(values.shape) < _NEGATIVE), -1, 1)
    values = np.where(has_prior, mean + np.where(has_prior, sd, 0) * rng.normal(size=values.shape), values)
    with np.errstate(all="ignore"):  # a draw outside its bounds is drawn again between them
        share = rng.random(values.shape)
        between = np.where(low > 0, low * (high / low) ** share, low + (high - low) * share)
    return np.clip(np.where(np.isfinite(between) & ((values < low) | (values > high)), between, values), low, high)


def _balances(scales: Scales, named: set[Expr]) -> tuple[list[Expr], Array]:
    """List the expressions that should be about 1 in size, and mark those that should instead be about a rate."""
    rates, others = (
        [part / sympy.Float(size) for row, size in own for part in _summands(row, named)]
        for own in (scales.rates, scales.sizes)
    )
    others += [ratio for whole in rates + others for ratio in _inner_balances(whole)]
    rates, others = ([ratio for ratio in dict.fromkeys(each) if ratio.free_symbols & named] for each in (rates, others))
    return rates + others, np.arange(len(rates) + len(others)) < len(rates)


def _summands(expression: Expr, named: set[Expr]) -> list[Expr]:
    """Split into summands. A product is multiplied out if just one of its factors is a sum that holds parameters."""
    if expression.is_Add:
        return [part for each in expression.args for part in _summands(each, named)]
    sums = [factor for factor in sympy.Mul.make_args(expression) if factor.is_Add and factor.free_symbols & named]
    if len(sums) != 1:
        return [expression]
    rest = sympy.Mul(*(factor for factor in expression.args if factor != sums[0]))
    return [rest * part for part in _summands(sums[0], named)]


def _inner_balances(expression: Expr) -> Iterator[Expr]:
    """Yield the ratios of the terms of each inner sum, the exponents, and the arguments of functions."""
    for node in sympy.preorder_traversal(expression):
        if node.is_Add or node.func.__name__ in ("min", "max", *COMPARISONS):
            yield from (each / node.args[0] for each in node.args[1:] if node.args[0] != 0)
        elif node.is_Pow:
            yield node.exp
        elif node.is_Function and node.func.__name__ not in _SCALE_FREE:
            yield from sympy.Add.make_args(node.args[0])


class _LogSizes:
    """The logarithm of the typical size of each balance, as a function of the logarithms of the parameters."""

    def __init__(self, ratios: Tape, points: Array, signs: Array) -> None:
        self.ratios, self.points, self.signs = ratios, points, signs

    def __call__(self, logarithms: Array) -> Array:
        with np.errstate(all="ignore"):
            sizes = np.abs(self.ratios(self.points, self.signs * np.exp(logarithms)))
            return np.log(np.quantile(sizes, 0.75, axis=1))

    def balanced(self, targets: Array, centre: Array, weights: Array) -> tuple[Array, Array]:
        """Solve for the logarithms that best meet `targets`, with a prior about `centre`. Return the Jacobian too."""
        logarithms = centre
        for _ in range(8):
            here = self(logarithms)
            with np.errstate(all="ignore"):
                slopes = np.column_stack([self(logarithms + e) - here for e in 1e-3 * np.eye(len(centre))]) / 1e-3
                # A size that has overflowed, or is exponentially far off, is left until the other balances hold.
                usable = np.isfinite(here + slopes.sum(axis=1)) & (np.abs(slopes).max(axis=1) < 10)
            slopes[~usable] = 0
            misfits = np.append(np.where(usable, targets - here, 0), weights * (centre - logarithms))
            step = np.linalg.lstsq(np.vstack([slopes, np.diag(weights)]), misfits)[0]
            logarithms = np.clip(logarithms + step, -200, 200)
        return logarithms, slopes
