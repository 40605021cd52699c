"""A fitted unknown function: its values with their uncertainty, and a sentence on its shape."""

from typing import Any, NamedTuple

import numpy as np

from hybridsde.analysis.writing import with_error
from hybridsde.arrays import Array, as_floats
from hybridsde.errors import ConfigError, DataError, require_choice
from hybridsde.inference.search import costs
from hybridsde.model.curve import Band, Curve, calls_of
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.unknown_function import UnknownFunction
from hybridsde.symbolic.notation import round_within, to_text

_DRAWS = 1000


class FunctionValues(NamedTuple):
    """An unknown function at some arguments, in their shape.

    Attributes:
        mean: the function with which the model is simulated.
        draws: from its posterior, along a first axis. Each meets the function's constraints.
        module: the trained copy of the user's torch module, if the function is one.
    """

    mean: Array
    draws: Array
    module: Any = None

    @property
    def sd(self) -> Array:
        """The standard deviation that the data leaves."""
        return self.draws.std(axis=0)

    def quantile(self, q: float | list[float]) -> Array:
        """Return the posterior's quantile `q`, or one for each of several along a first axis."""
        if not np.all(((shares := as_floats(q, "q")) >= 0) & (shares <= 1)):
            raise ConfigError(f"A quantile lies between 0 and 1, not at {q!r}.")
        return np.quantile(self.draws, shares, axis=0)


def function_named(model: StateSpaceModel, name: str | None) -> UnknownFunction:
    """Find an unknown function; by default the first."""
    if not (functions := model.functions):
        raise ConfigError("This fit has no unknown function. Declare one in the physics, as functions={'f': None}.")
    return functions[require_choice("function", next(iter(functions)) if name is None else name, functions)]


def function_values(
    model: StateSpaceModel, name: str, *arguments: object, draws: Array | None = None
) -> FunctionValues:
    """Evaluate a function at `arguments`, which are broadcast against each other.

    `draws` of the model's values come by default from their normal approximation.
    """
    function, given = function_named(model, name), [as_floats(each, f"an argument of {name}") for each in arguments]
    if len(given) != len(function.ranges) or not all(np.isfinite(each).all() for each in given):
        raise DataError(
            f"{signature(model, name)} takes {len(function.ranges)} argument(s), as finite numbers or arrays."
        )
    try:
        grid = np.array(np.broadcast_arrays(*given))
    except ValueError:
        raise DataError(f"The arguments of {name} have unlike shapes. Give arrays of one shape, or numbers.") from None
    own = model.space.index(function.weights)
    changes = np.random.default_rng(0).standard_normal((_DRAWS // 2, len(model.values))) @ model.root[own].T
    weights = model.values[own]
    rows = np.vstack([weights, weights + np.vstack([changes, -changes]) if draws is None else draws[:, own]])
    found = Curve(function).at_each(grid.reshape(len(grid), -1), rows).reshape(len(rows), *grid.shape[1:])
    return FunctionValues(found[0], found[1:])


def argument_names(model: StateSpaceModel, name: str) -> list[str]:
    """Name a function's arguments as its first call writes them."""
    return [to_text(each) for each in calls_of(model, name)[0].args]


def signature(model: StateSpaceModel, name: str) -> str:
    """Write a function with its arguments, as in `mu(S)`."""
    return f"{name}({', '.join(argument_names(model, name))})"


def described(model: StateSpaceModel, function: UnknownFunction) -> str:
    """Say what the data shows of a function, and where."""
    name, names, seen = function.name, argument_names(model, function.name), np.array(function.seen).T
    spans = " and ".join(f"{x} from {row.min():.4g} to {row.max():.4g}" for x, row in zip(names, seen, strict=True))
    if not (shape := _simple_shape(model, function, names)):
        along = np.tile(np.median(seen, axis=1)[:, None], 5)
        along[0] = _round_steps(*((0, function.period) if function.period else (seen[0].min(), seen[0].max())))
        values = function_values(model, name, *along)
        cells = zip(along.T, values.mean, np.where(values.sd > 1e-12 * function.scale, values.sd, 0), strict=True)
        shape = "a curve through " + ", ".join(
            f"{name}({', '.join([f'{x[0]:.12g}', *(f'{each:.4g}' for each in x[1:])])}) = {with_error(mean, sd)}"
            for x, mean, sd in cells
        )
    return f"For {spans}, the data shows {signature(model, name)}{', a torch module,' * function.is_module} as {shape}."


def _round_steps(low: float, high: float) -> Array:
    """Spread five round numbers from `low` to `high`."""
    return np.linspace(low, high, 5).round(2 - int(np.floor(np.log10(high - low or 1) + 0.5))) + 0.0


def _simple_shape(model: StateSpaceModel, function: UnknownFunction, names: list[str]) -> str | None:
    """Word the constant or the line that Wald's test cannot tell from the function, if there is one."""
    band, centres = Band.of(model, function, widened=False), np.array(function.ranges)[:, 0]
    rows = band.whitener @ np.column_stack([band.values**0, band.arguments.T - centres, band.values])
    for count in (1, 1 + len(centres)):
        inverse = np.linalg.pinv(rows[:, :count])
        level, *slopes = found = inverse @ rows[:, -1]
        if np.sum((rows[:, :count] @ found - rows[:, -1]) ** 2) < costs.CLOSE:
            if not slopes:
                return f"no more than a constant, {with_error(level, float(np.linalg.norm(inverse)))}"
            rises = "".join(
                f" {'-+'[int(b >= 0)]} {abs(b):.4g}*{x if x.isidentifier() else f'({x})'}"
                for b, x in zip(slopes, names, strict=True)
            )
            intercept = round_within(float(level - centres @ slopes), 1e-3 * band.values.std())
            intercept *= abs(intercept) > 1e-3 * band.values.std()
            return f"no more than a {'line' if count == 2 else 'plane'}, {intercept + 0.0:.12g}{rises}"
    return None
