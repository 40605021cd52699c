"""Random starting values at the scales of the data, for models whose states cannot be regressed.

Whatever the units, each piece of a sound model has a natural size. A summand of a drift moves its state by about its
spread in one of the data's time scales; a signal is about as large as its column; a function's argument is about 1;
and the summands of an inner sum are alike. These *balances* are nearly linear in the logarithms of the parameters,
so a least-squares solution for randomly chosen time scales gives a start in which every piece matters.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.parameters import Parameter
from hybridsde.symbolic.tape import Tape

_VAGUE = 10.0  # the sd of the logarithm of a parameter that nothing balances
_NEGATIVE = 0.15  # the share of the draws: parameters are mostly written so that they are positive
_SCALE_FREE = ("abs", "sqrt", "log", "sign")


def drawn_starts(
    likelihood: FilterLikelihood, blank: StateSpaceModel, options: Array, count: int, rng: np.random.Generator
) -> list[StateSpaceModel]:
    """`count` models, the most likely first. Each takes its noise from one of the rows of `options`."""
    named = [parameter for parameter in blank.space.parameters if not parameter.generated]
    rows = options[rng.integers(len(options), size=count)]
    rows[:, blank.space.index(named)] = _drawn_values(likelihood, blank, named, count, rng)
    # Nothing says yet how large a hidden state is.
    is_vague = np.isin(blank.variables.states, blank.variables.hidden) & ~blank.initial.is_stated
    factors = np.exp(rng.normal(size=(count, 1, len(is_vague))) * rng.choice([0, 2], (count, 1, 1)))
    extents = blank.extent * np.where(is_vague, factors, 1)
    deviances = likelihood.deviances(blank, rows, extents) + blank.space.prior_deviance(rows)
    return [replace(blank, values=rows[i], extent=extents[i]) for i in np.argsort(deviances) if deviances[i] < np.inf]


def _drawn_values(
    likelihood: FilterLikelihood, model: StateSpaceModel, named: list[Parameter], count: int, rng: np.random.Generator
) -> Array:
    """Rows (count, named): from the prior if there is one, and else balanced."""
    if not named:
        return np.empty((count, 0))
    mean, sd, low, high = np.array([(p.mean, p.sd, p.low, p.high) for p in named]).T
    has_prior, signs = np.isfinite(sd), np.where(high <= 0, -1, 1)
    ratios, is_rate = _balances(likelihood, model, {parameter.symbol for parameter in named})
    sizes = _LogSizes(ratios, model, named, likelihood.typical_points(model)[:, ::5], signs)
    steps = likelihood.inputs.change[:-1, -1][likelihood.inputs.substeps[1:] > 0]
    slowest, fastest = -np.log(steps.sum() / len(likelihood.runs)), -np.log(np.quantile(steps, 0.2))
    centre = np.log(np.where(has_prior, np.hypot(mean, np.where(has_prior, sd, 0) / 3), 1))
    weights = np.where(has_prior, 1e3, 1 / _VAGUE)
    logarithms, slopes = sizes.balanced(is_rate * (slowest + fastest) / 2, centre, weights)
    paces = (rng.random((count, 1)) - 0.5) * (fastest - slowest)
    changes = is_rate * paces + rng.normal(size=(count, len(ratios))) * rng.choice([0.5, 1.5], (count, 1))
    targets = np.hstack([changes, 0.2 * rng.normal(size=(count, len(named)))])
    values = signs * np.exp(logarithms + targets @ np.linalg.pinv(np.vstack([slopes, np.diag(weights)])).T)
    values *= np.where((low < 0) & (high > 0) & (rng.random(values.shape) < _NEGATIVE), -1, 1)
    values = np.where(has_prior, mean + np.where(has_prior, sd, 0) * rng.normal(size=values.shape), values)
    with np.errstate(all="ignore"):  # a draw outside its bounds is drawn again between them
        share = rng.random(values.shape)
        between = np.where(low > 0, low * (high / low) ** share, low + (high - low) * share)
    return np.clip(np.where(np.isfinite(between) & ((values < low) | (values > high)), between, values), low, high)


def _balances(likelihood: FilterLikelihood, model: StateSpaceModel, named: set[Expr]) -> tuple[list[Expr], Array]:
    """Expressions that should be about 1 in size; and marks for those that should instead be about a rate."""
    observation, initial, (centre, spread) = model.observation, model.initial, model.extent
    of_data = np.sqrt(np.nanmean(np.concatenate([run.values for run in likelihood.runs]) ** 2, axis=0))
    of_stated = np.hypot(centre, spread)[[model.variables.states.index(state) for state in initial.stated]]
    groups = [
        (model.drift.known.expressions, spread),
        (getattr(observation, "expressions", observation.signals), of_data),
        (initial.expressions, np.repeat(of_stated, 2)),
    ]
    rates, others = (
        [
            part / sympy.Float(size)
            for rows, sizes in own
            for row, size in zip(rows, sizes, strict=True)
            for part in _summands(row, named)
        ]
        for own in (groups[:1], groups[1:])
    )
    others += [ratio for whole in rates + others for ratio in _inner_balances(whole)]
    rates, others = ([ratio for ratio in dict.fromkeys(each) if ratio.free_symbols & named] for each in (rates, others))
    return rates + others, np.arange(len(rates) + len(others)) < len(rates)


def _summands(expression: Expr, named: set[Expr]) -> list[Expr]:
    """The summands, with a product multiplied out if just one of its factors is a sum that holds parameters."""
    if expression.is_Add:
        return [part for each in expression.args for part in _summands(each, named)]
    sums = [factor for factor in sympy.Mul.make_args(expression) if factor.is_Add and factor.free_symbols & named]
    if len(sums) != 1:
        return [expression]
    rest = sympy.Mul(*(factor for factor in expression.args if factor != sums[0]))
    return [rest * part for part in _summands(sums[0], named)]


def _inner_balances(expression: Expr) -> Iterator[Expr]:
    for node in sympy.preorder_traversal(expression):
        if node.is_Add or node.func.__name__ in ("min", "max"):
            yield from (each / node.args[0] for each in node.args[1:] if node.args[0] != 0)
        elif node.is_Pow:
            yield node.exp
        elif node.is_Function and node.func.__name__ not in _SCALE_FREE:
            yield from sympy.Add.make_args(node.args[0])


class _LogSizes:
    """The logarithm of the typical size of each balance, as a function of the logarithms of the parameters."""

    def __init__(
        self, ratios: list[Expr], model: StateSpaceModel, named: list[Parameter], points: Array, signs: Array
    ) -> None:
        self.tape, self.points, self.signs = Tape(ratios, model.variables.symbols + model.space.symbols), points, signs
        self.values, self.places = model.values.copy(), model.space.index(named)

    def __call__(self, logarithms: Array) -> Array:
        self.values[self.places] = self.signs * np.exp(logarithms)
        with np.errstate(all="ignore"):
            return np.log(np.quantile(np.abs(self.tape(self.points, self.values)), 0.75, axis=1))

    def balanced(self, targets: Array, centre: Array, weights: Array) -> tuple[Array, Array]:
        """The logarithms that best meet the `targets` beside a prior about `centre`, and the sizes' slopes there."""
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
