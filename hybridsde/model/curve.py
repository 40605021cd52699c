"""An unknown function by itself: its values at given arguments, and the weights that follow given values."""

from typing import NamedTuple, Self

import numpy as np
import sympy

from hybridsde.arrays import Array
from hybridsde.model.formulas import with_fixed
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.unknown_function import UnknownFunction, calls_in, written_out
from hybridsde.symbolic.functions import derivative
from hybridsde.symbolic.tape import Tape

_CLOSENESS = 1e-4  # of the function's scale
_LEEWAY = 0.2  # of the band's sd
_WIDER = 30  # times the prior's sd
_FILLING = 50  # points for each argument


class Curve:
    """Evaluates a function at `arguments` (arguments, n)."""

    def __init__(self, function: UnknownFunction) -> None:
        symbols, weights = sympy.symbols(f"x:{len(function.ranges)}"), [each.symbol for each in function.weights]
        self.function, formula = function, function.formula(*symbols)
        self._tape = Tape([formula], [*symbols, *weights])
        self._slopes = Tape([derivative(formula, weight) for weight in weights], [*symbols, *weights])

    def __call__(self, arguments: Array, weights: Array) -> Array:
        """Return the values (n,)."""
        return self._tape(arguments, weights)[0]

    def at_each(self, arguments: Array, rows: Array) -> Array:
        """Return the values (rows, n) for each row of weights."""
        return self._tape.broadcast([*arguments, *rows.T[..., None]], (len(rows), arguments.shape[1]))[..., 0]

    def slopes(self, arguments: Array, weights: Array) -> Array:
        """Return the derivative (n, weights) of the values by the weights."""
        return self._slopes(arguments, weights).T

    def weights_for(self, arguments: Array, values: Array) -> Array:
        """Find the weights that follow `values` closely, and are otherwise small under their priors."""
        from scipy.optimize import least_squares  # slow to import

        sds, unit = np.array([each.sd for each in self.function.weights]), _CLOSENESS * self.function.scale

        def misfits(scores: Array) -> Array:
            return np.append((self(arguments, sds * scores) - values) / unit, scores)

        def jacobian(scores: Array) -> Array:
            return np.vstack([self.slopes(arguments, sds * scores) * sds / unit, np.eye(len(sds))])

        return sds * least_squares(misfits, np.zeros(len(sds)), jacobian, max_nfev=60).x


class Band(NamedTuple):
    """The normal posterior of a fitted function's `values` at `arguments` (arguments, n) that cover its range.

    Where it judges other shapes, only the data should rule those out. So it is usually `widened` in the directions
    that the prior decides.

    Attributes:
        root: of the covariance of all the model's values: `model.root`, and then the columns that widen it.
        responses: (n, columns of the root): how the function's values follow independent standard normals.
        leeway: the sd of a further, independent error of each value, for what the basis cannot resolve.
        whitener: turns differences from the values into independent standard normals.
    """

    function: UnknownFunction
    arguments: Array
    values: Array
    root: Array
    responses: Array
    leeway: Array
    whitener: Array

    @classmethod
    def of(cls, model: StateSpaceModel, function: UnknownFunction, widened: bool = True) -> Self:
        """Linearise the function about the model's values."""
        seen, own, curve = np.array(function.seen).T, model.space.index(function.weights), Curve(function)
        filling = np.linspace(seen.min(axis=1), seen.max(axis=1), _FILLING * len(seen), axis=1)
        arguments = np.hstack([seen, np.random.default_rng(0).permuted(filling, axis=1)])
        priors, wider = np.array(function.sds)[:, None], np.zeros((len(model.values), len(own)))
        axes, sizes, _ = np.linalg.svd(model.root[own] / priors, full_matrices=False)
        shares = np.minimum(sizes**2, 1)  # of the prior's variance that the data leaves
        wider[own] = priors * axes * shares / np.sqrt(1 - shares + _WIDER**-2)
        root = np.hstack([model.root, wider * widened])
        responses = curve.slopes(arguments, model.values[own]) @ root[own]
        sds = np.linalg.norm(responses[:, : len(root)], axis=1)
        leeway = _LEEWAY * (sds + 0.1 * np.median(sds)) + 1e-9 * function.scale
        whitener = np.linalg.inv(np.linalg.qr(np.vstack([responses.T, np.diag(leeway)])).R.T)
        return cls(function, arguments, curve(arguments, model.values[own]), root, responses, leeway, whitener)


def calls_of(model: StateSpaceModel, name: str) -> list[sympy.Expr]:
    """List the calls of a function, in all parts of the model."""
    return [each for each in calls_in(row for part in model.formulas for row in part.rows) if each.unknown.name == name]


def arguments_at(model: StateSpaceModel, name: str, points: Array, values: Array) -> Array:
    """Evaluate a function's arguments (arguments, n · calls) at points (variables, n), for `values` (size, n)."""
    calls, fixed = calls_of(model, name), [parameter for part in model.formulas for parameter in part.fixed]
    rows = [with_fixed(written_out(argument), fixed) for each in calls for argument in each.args]
    found = np.hstack(np.split(Tape(rows, model.variables.symbols + model.space.symbols)(points, values), len(calls)))
    return found[:, np.isfinite(found).all(axis=0)]
