"""The catalogue of shapes: functions of one or two variables, with the constants that suit the data."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import NamedTuple, Self

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.symbolic.functions import derivative
from hybridsde.symbolic.notation import round_within
from hybridsde.symbolic.parser import parse
from hybridsde.symbolic.tape import Tape

_FAR = 8  # spreads between zero and the mean
_ANGLE = (0.15, 1000)  # the spreads of a variable that may be an angle in radians
_SAMPLE = 2000


@dataclass(frozen=True)
class Extent:
    """What the data shows of one variable.

    Attributes:
        size: the root mean square.
        clearance: the least distance between a pole and the data, so that the noise does not carry a path there.
        origin: a round number near the data if that lies far from zero, else 0. Shapes without a natural zero are
            written in the distance from it, which keeps exponentials finite and phases well determined.
        frequencies: the strongest lines in the residuals as a function of the variable, each with its phase.
    """

    values: Array
    low: float
    high: float
    sd: float
    size: float
    clearance: float
    origin: float
    frequencies: tuple[tuple[float, float], ...] = ()

    @classmethod
    def of(cls, values: Array, jitter: float) -> Self:
        """Summarise a variable from its `values`, and from `jitter`, the size of its noise in one step."""
        mean, sd = float(values.mean()), float(values.std())
        origin = round_within(mean, sd) if abs(mean) > _FAR * sd > 0 else 0.0
        return cls(values, values.min(), values.max(), sd, np.hypot(mean, sd), max(3 * jitter, sd / 50), origin)

    @property
    def positive(self) -> bool:
        """Whether the data keeps clear of zero, above it."""
        return self.low > self.clearance

    @property
    def amount(self) -> bool:
        """Whether it may be a quantity that only noise takes below zero."""
        return self.low > -max(2 * self.clearance, self.sd)

    @cached_property
    def signed(self) -> bool:
        """Whether a fair share of the data lies on either side of zero."""
        return bool(0.02 < np.mean(self.values > 0) < 0.98) and min(-self.low, self.high) > self.sd / 10

    @property
    def angle(self) -> bool:
        """Whether it may be an angle in radians."""
        return _ANGLE[0] < self.sd < _ANGLE[1]

    def clear_of(self, distance: Callable[[Array], Array]) -> bool:
        """Tell whether the data keeps away from the zeros of a function whose slope there is 1."""
        return bool(np.abs(distance(self.values)).min() > min(self.clearance, 1 if distance is not np.abs else np.inf))

    def places(self, count: int) -> Array:
        """List quantiles of the data and, since runs linger, as many values spread evenly over its range; rising."""
        shares = (np.arange(count) + 0.5) / count
        quantiles = np.quantile(self.values[:: len(self.values) // _SAMPLE + 1], shares)
        return np.sort(np.append(quantiles, self.low + shares * (self.high - self.low)))


class Constant(NamedTuple):
    """The bounds of a constant, and values from which to start. Beyond the bounds its shape turns into another."""

    low: float
    high: float
    grid: Iterable[float]


Grid = list[tuple[tuple[float, ...], tuple[tuple[float, float], ...]]]  # pairs of values and their bounds


@dataclass(frozen=True, eq=False)
class Shape:
    """A function of the variables z and w, and of constants.

    Attributes:
        grid: from the variables' extents, the constants to screen. It is empty where the shape does not apply.
        rarity: added to the charge of naming it.
        shifted: whether its variables are measured from their origins.
        fades: whether it falls to nothing on both sides of zero.
        round_values: for a constant, the values near a given one that need no fitting, such as a whole exponent.
    """

    formula: str | Expr
    constants: tuple[str, ...]
    grid: Callable[..., Grid]
    rarity: float = 0
    arguments: tuple[str, ...] = ("z",)
    shifted: bool = False
    fades: bool = False
    round_values: Mapping[str, Callable[[float], Sequence[float]]] = field(default_factory=dict)

    @property
    def is_own(self) -> bool:
        """Whether it is a user's term, and not one of the catalogue."""
        return not isinstance(self.formula, str)

    @cached_property
    def symbols(self) -> list[sympy.Symbol]:
        """Of the variables, then of the constants."""
        return [sympy.Symbol(name) for name in (*self.arguments, *self.constants)]

    @cached_property
    def expression(self) -> Expr:
        """The formula, in `symbols`."""
        return self.formula if self.is_own else parse(self.formula, [*self.arguments, *self.constants])

    @cached_property
    def tape(self) -> Tape:
        """Computes the value."""
        return Tape([self.expression], self.symbols)

    @cached_property
    def denominator_tape(self) -> Tape:
        """Computes whatever the formula divides by."""
        powers = sorted(self.expression.atoms(sympy.Pow), key=sympy.default_sort_key)
        return Tape([power.base for power in powers if power.exp.is_negative], self.symbols)

    @cached_property
    def slope_tape(self) -> Tape:
        """Computes the value, then its derivative by each constant."""
        slopes = [derivative(self.expression, symbol) for symbol in self.symbols[len(self.arguments) :]]
        return Tape([self.expression, *slopes], self.symbols)


def _grid(applies: bool, *constants: Constant) -> Grid:
    bounds = tuple((constant.low, constant.high) for constant in constants)
    inside = [[float(v) for v in constant.grid if constant.low < v < constant.high] for constant in constants]
    return [(values, bounds) for values in product(*inside)] if applies else []


def _rate(z: Extent, grid: Sequence[float], low: float = 0.05, high: float = 100) -> Constant:
    """Describe a constant that multiplies the variable. The grid and the bounds are in units of its inverse spread."""
    return Constant(low / z.sd, high / z.sd, np.divide(grid, z.sd))


def _half_point(z: Extent, grid: Sequence[float], low: float = 0) -> Constant:
    return Constant(max(z.size / 300, low), 10 * max(z.high, -z.low), np.multiply(grid, z.size))


def _place(z: Extent, count: int) -> Constant:
    return Constant(z.low - z.origin - z.sd, z.high - z.origin + z.sd, z.places(count) - z.origin)


def _wavenumber(z: Extent) -> Constant:
    lines = [frequency for frequency, _ in z.frequencies]
    return Constant(0.1 / z.sd, max([20 / z.sd, *np.multiply(lines, 2)]), [*np.divide(_WAVES, z.sd), *lines])


def _with_phase(z: Extent) -> Grid:
    number, phase = _wavenumber(z), Constant(-np.inf, np.inf, np.arange(4) * np.pi / 4)
    coarse = _grid(True, number._replace(grid=np.divide(_WAVES[:3], z.sd)), phase)
    return coarse + [(line, coarse[0][1]) for line in z.frequencies]


def _forcing(t: Extent) -> Grid:
    """List starts for a wave in time that has at least two periods in the data.

    A slower wave cannot be told from a trend, or from a function of the state.
    """
    slowest = 4 * np.pi / (t.high - t.low)
    return [(line, ((slowest, 2 * line[0]), (-np.inf, np.inf))) for line in t.frequencies if line[0] > slowest]


def _difference(z: Extent, w: Extent) -> Grid:
    return _grid(True, _wavenumber(Extent.of(z.values - w.values, 0))) if np.ptp(z.values - w.values) > 0 else []


def _radius(z: Extent, w: Extent) -> Grid:
    clear = np.hypot(z.values, w.values).min() > max(z.clearance, w.clearance)
    return _grid(z.signed and w.signed, Constant(-4 if clear else 0.1, 0.9, [-1.5, -0.5, 0.5]))


def _hill(z: Extent) -> Grid:
    return _grid(not z.origin, _half_point(z, [0.2, 0.4, 0.7, 1, 1.4, 2]), Constant(0.7, 16, [2, 4]))


def _logistic(z: Extent) -> Grid:
    return _grid(True, _rate(z, [2, 7]), _place(z, 3))


def _whole(value: float) -> list[float]:
    return [round(value)]


def _halves(value: float) -> list[float]:
    """Offer the nearest multiple of a half as a round value, unless that is a plain term's exponent."""
    return [half] if (half := round(2 * value) / 2) not in (0, 1, 2, 3) else []


def _turns(value: float) -> list[float]:
    """Offer round wavenumbers near `value`: of an angle in radians and its first harmonics, or in degrees or turns."""
    usual = np.array([1, 2, 3, np.pi / 180, 2 * np.pi])
    return usual[np.abs(np.log(usual / value)) < 0.1].tolist()


_WAVES = [0.5, 1, 1.6, 2.3, 3, 4]
_PAIR = ("z", "w")
_TURNS = {"k": _turns}

# Far from zero a fitted wavenumber would also serve as a phase, which `WAVE` pays for.
SINE = Shape("sin(k*z)", ("k",), lambda z: _grid(not z.origin, _wavenumber(z)), round_values=_TURNS)
COSINE = Shape("cos(k*z)", ("k",), lambda z: _grid(not z.origin, _wavenumber(z)), round_values=_TURNS)
SINE_OF_DIFFERENCE = Shape("sin(k*(z - w))", ("k",), _difference, 0, _PAIR, round_values=_TURNS)
COSINE_OF_DIFFERENCE = Shape("cos(k*(z - w))", ("k",), _difference, 2, _PAIR, round_values=_TURNS)
SQUARED_SINE = Shape("sin(k*z)**2", ("k",), lambda z: [], 2, round_values=_TURNS)
TANGENT = Shape("tan(z)", (), lambda z: _grid(z.angle and z.clear_of(np.cos)), 3)
COTANGENT = Shape("cos(z)/sin(z)", (), lambda z: _grid(z.angle and z.clear_of(np.sin)), 3)
INVERSE = Shape("1/z", (), lambda z: _grid(z.clear_of(np.abs) and not z.signed))
WAVE = Shape("sin(k*z + phase)", ("k", "phase"), _with_phase, 1, shifted=True, round_values=_TURNS)
TANH = Shape("tanh(k*z)", ("k",), lambda z: _grid(not z.origin, _rate(z, [0.5, 1, 2, 4, 10], 0.1, 60)))
LOG = Shape("log(z)", (), lambda z: _grid(z.low > max(z.clearance - z.sd / 50, z.sd / 500)))
ABS = Shape("abs(z)", (), lambda z: _grid(z.signed))
SIGN = Shape("sign(z)", (), lambda z: _grid(z.signed))
SATURATION = Shape(
    "1/(K + z)", ("K",), lambda z: _grid(z.amount, _half_point(z, [0.03, 0.1, 0.3, 1, 3], z.clearance - z.low))
)
# Each logistic of one variable, and the one of two that the search reaches from it by giving a second a weight.
LOGISTICS = {
    Shape(f"1/(1 + exp({sign}k*(z - c)))", ("k", "c"), _logistic, shifted=True): Shape(
        f"1/(1 + exp({sign}k*(z + a*w - c)))", ("k", "c", "a"), lambda z, w: [], 0, _PAIR, shifted=True
    )
    for sign in "-+"
}
POWERS = {n: Shape(f"z**{n}", (), lambda z: _grid(True), 2 * n - 4) for n in range(2, 6)}

# These are also screened with k = 1 for what may be an angle, and then multiply each other.
CIRCULAR = (SINE, COSINE, SQUARED_SINE, SINE_OF_DIFFERENCE, COSINE_OF_DIFFERENCE)

OF_STATES = (
    *CIRCULAR,
    WAVE,
    TANGENT,
    COTANGENT,
    INVERSE,
    SATURATION,
    Shape(
        "1/(K**2 + z**2)",
        ("K",),
        lambda z: _grid(True, _half_point(z, [0.1, 0.25, 0.5, 1, 2], z.clearance)),
        1,
        fades=True,
    ),
    Shape("abs(z)**n/(K**n + abs(z)**n)", ("K", "n"), _hill, round_values={"n": _whole}),
    Shape("1/(1 + (abs(z)/K)**n)", ("K", "n"), _hill, fades=True, round_values={"n": _whole}),
    Shape("exp(-k*z)", ("k",), lambda z: _grid(True, _rate(z, [0.3, 0.8, 2, 5], high=30)), shifted=True),
    Shape("exp(k*z)", ("k",), lambda z: _grid(True, _rate(z, [0.3, 0.8, 2], high=10)), 1, shifted=True),
    Shape("exp(-E/z)", ("E",), lambda z: _grid(z.positive, _arrhenius(z)), 4),
    *LOGISTICS,
    TANH,
    Shape("exp(-(z/s)**2)", ("s",), lambda z: _grid(z.signed, _half_point(z, [0.25, 0.5, 1, 2])), 2, fades=True),
    Shape(
        "exp(-((z - c)/s)**2)",
        ("c", "s"),
        lambda z: _grid(True, _place(z, 3), Constant(z.sd / 10, 5 * z.sd, [z.sd / 2])),
        3,
        shifted=True,
    ),
    ABS,
    SIGN,
    Shape("max(z - c, 0)", ("c",), lambda z: _grid(True, _kink(z)), 4, shifted=True),
    Shape("max(c - z, 0)", ("c",), lambda z: _grid(True, _kink(z)), 4, shifted=True),
    LOG,
    Shape("sqrt(abs(z))", (), lambda z: _grid(z.amount), 1),
    Shape("abs(z)**p", ("p",), lambda z: _grid(True, _exponent(z)), 1, round_values={"p": _halves}),
    Shape("(z**2 + w**2)**p", ("p",), _radius, 2, _PAIR, round_values={"p": _halves}),
    # The polynomial among those. It must compete at their price, or a wrong power would beat its many monomials.
    Shape("z**2 + w**2", (), lambda z, w: _grid(z.signed and w.signed), 3, _PAIR),
    *POWERS.values(),
)
# Between them these imitate any other well enough to show that a polynomial leaves something to find.
SCOUTS = (SINE, COSINE, SINE_OF_DIFFERENCE, WAVE, SATURATION, TANH, LOG, ABS, POWERS[4])
OF_TIME = (
    Shape("z", (), lambda t: _grid(True), 4, shifted=True),
    Shape("sin(omega*z + phase)", ("omega", "phase"), _forcing, 8, shifted=True),
)


def _arrhenius(z: Extent) -> Constant:
    """Describe the activation energy E of an Arrhenius factor.

    The factor's logarithm changes by about E sd/z² over the data, and must stay above −100.
    """
    unit = z.size**2 / z.sd
    return Constant(unit / 20, min(10 * unit, 100 * z.low), [unit / 2, 1.5 * unit])


def _kink(z: Extent) -> Constant:
    """Describe the place of a kink, which must be well inside the data: at the edge it would fit single rows."""
    places = z.places(10) - z.origin
    return Constant(places[0], places[-1], places[2::3])


def _exponent(z: Extent) -> Constant:
    return Constant(-8 if z.clear_of(np.abs) and not z.signed else 0.1, 8, [-2, -0.5, 0.3, 0.7, 1.5, 2.5])
