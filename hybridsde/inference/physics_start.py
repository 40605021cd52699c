"""Starting values for the parameters of physics and of noise laws, found without asking for any.

Parameters that enter linearly are solved for. The others are scanned over values that the data's own
scales suggest, so the units do not matter, and the best few are polished by least squares.
"""

from dataclasses import replace

import numpy as np
import sympy

from hybridsde.arrays import Array
from hybridsde.data.increments import Chunk, Increments
from hybridsde.errors import FitError, listing
from hybridsde.inference.least_squares import span, unit_columns
from hybridsde.inference.optimiser import Objective, Quadratic
from hybridsde.inference.problem import Problem
from hybridsde.model.formulas import Formulas
from hybridsde.model.parameters import Parameter, ParameterSpace
from hybridsde.symbolic.functions import TINY

_SAMPLE = 2000
_DRAWS = 150
_POLISHED = 4
_ITERATIONS, _TOLERANCE = 60, 1e-6
_CONSTANTS = 3
_LARGEST_PROJECTED_LIBRARY = 200


def starting_values(problem: Problem, increments: Increments) -> list[Array]:
    """One start from the physics alone, and one with the library free to take what the physics lacks."""
    known = problem.known
    if problem.start:
        return [problem.start.physics]
    if known.linear.all() or not known.is_symbolic:  # a module brings its own start
        return [known.space.neutral]
    sample = increments.thinned(_SAMPLE).whole()
    others = [np.empty((len(sample.dt), 0))]
    if 0 < len(problem.library.terms) <= _LARGEST_PROJECTED_LIBRARY:
        others.append(span(np.nan_to_num(problem.library.tape(sample.start) * np.sqrt(sample.dt)).T))
    return scanned(known, sample, others, _frequencies(increments), problem.seed)


def scanned(formulas: Formulas, sample: Chunk, bases: list[Array], hints: Array, seed: int) -> list[Array]:
    """The values at which `formulas` best match the rates of `sample`, beside each of the `bases`."""
    neutral, rng = formulas.space.neutral, np.random.default_rng(seed)
    pools = {int(j): _pool(formulas.free[j], formulas, sample, hints) for j in np.flatnonzero(~formulas.linear)}
    with np.errstate(all="ignore"):
        return [_Misfit(formulas, sample, basis).minimum(neutral, pools, rng) for basis in bases]


def _pool(parameter: Parameter, formulas: Formulas, sample: Chunk, hints: Array) -> Array:
    """Values to try for a parameter that enters non-linearly."""
    low, high = parameter.low, parameter.high
    if np.isfinite(parameter.sd):
        values = parameter.mean + parameter.sd * np.linspace(-3, 3, 61)
    else:
        used = set().union(*(row.free_symbols for row in formulas.expressions))
        rows = sample.start[[symbol in used for symbol in formulas.variables.symbols]]
        spreads = rows.std(axis=1)[rows.std(axis=1) > 0]
        scales = np.concatenate([[1], spreads, 1 / spreads, spreads**2, spreads**-2.0])
        # A constant such as Boltzmann's changes the scale of a parameter that it stands beside.
        numbers = [abs(float(n)) for row in formulas.expressions for n in row.atoms(sympy.Float, sympy.Integer)]
        extreme = np.array(sorted({number for number in numbers if number > TINY and not 0.1 < number < 10}))
        scales = np.outer([1, *extreme[:_CONSTANTS], *1 / extreme[:_CONSTANTS]], scales).ravel()
        times = np.geomspace(np.median(sample.dt), max(np.ptp(sample.start[-1]), sample.dt.max()), 8)
        sizes = np.concatenate([np.outer(scales, np.geomspace(1 / 16, 16, 17)).ravel(), times, 1 / times])
        places = np.quantile(rows, np.linspace(0.05, 0.95, 9), axis=1).ravel()
        values = np.concatenate([sizes, -sizes[::2], places, hints])
    if np.isfinite(high - low):
        values = np.append(values, np.linspace(low, high, 101))
    return np.unique(np.clip(values, low, high))


def _frequencies(increments: Increments) -> Array:
    """The strongest line in each state's rate, as ω, frequency and period: no scan would hit these."""
    steps = increments.whole()
    time, dt = steps.start[-1] - steps.start[-1].min(), np.median(steps.dt)
    bins = np.minimum(np.round(time / dt), 2**18).astype(int)
    size = 8 * (bins.max() + 1)
    peaks = [1 + np.argmax(np.abs(np.fft.rfft(np.bincount(bins, rate - rate.mean()), size))[1:]) for rate in steps.rate]
    cycles = np.array(peaks) / (size * dt)
    return np.concatenate([2 * np.pi * cycles, cycles, 1 / cycles])


class _Misfit:
    """Euler residuals of the physics on a sample, less their part in the span of `basis`."""

    def __init__(self, formulas: Formulas, sample: Chunk, basis: Array) -> None:
        self.known, self.sample, self.basis = formulas, sample, basis
        root_dt = np.sqrt(sample.dt)
        sizes = np.sqrt(np.mean((sample.rate * root_dt) ** 2, axis=1, keepdims=True))
        self.weights = root_dt / np.where(sizes > 0, sizes, np.inf)
        self.mean, self.sd, (self.low, self.high) = formulas.space.mean, formulas.space.sd, formulas.space.limits

    def minimum(self, neutral: Array, pools: dict[int, Array], rng: np.random.Generator) -> Array:
        draws = np.tile(neutral, (max(1, _DRAWS * len(pools), *map(len, pools.values())), 1))
        for j, pool in pools.items():
            draws[:, j] = rng.permutation(np.resize(pool, len(draws)))  # every value is tried
        ranked = sorted(map(self._profiled, np.unique(draws, axis=0)), key=self._cost)
        starts = [self._scanned(start, pools) for start in ranked[:_POLISHED]]
        results = [self._polished(start) for start in starts if np.isfinite(self._cost(start))]
        if not results:
            raise FitError(
                f"An equation is undefined on the data for every value of {listing(p.name for p in self.known.free)} "
                "that was tried. Check its roots, logarithms and divisions, or give bounds or priors."
            )
        # Mirror images and aliases fit equally well; the positive and smallest is the one meant.
        best = min(map(self._cost, results))
        ties = [values for values in results if self._cost(values) <= best + 0.1]
        return min(ties, key=lambda values: (np.sum(values[list(pools)] < 0), np.abs(values[list(pools)]).sum()))

    def _scanned(self, values: Array, pools: dict[int, Array]) -> Array:
        for j, pool in pools.items() if len(pools) > 1 else ():
            trials = np.tile(values, (len(pool), 1))
            trials[:, j] = pool
            values = min([values, *map(self._profiled, trials)], key=self._cost)
        return values

    def _residuals(self, values: Array) -> Array:
        rows = self._projected((self.known.tape(self.sample.start, values) - self.sample.rate) * self.weights)
        return np.append(rows, (values - self.mean) / self.sd)

    def _jacobian(self, values: Array) -> Array:
        slopes = self.known.slopes_at(self.sample.start, values)
        rows = self._projected(slopes * self.weights[:, None]).transpose(0, 2, 1).reshape(-1, len(values))
        return np.nan_to_num(np.vstack([rows, np.diag(1 / self.sd)]), posinf=0, neginf=0)

    def _projected(self, rows: Array) -> Array:
        return rows - (rows @ self.basis) @ self.basis.T if self.basis.size else rows

    def _cost(self, values: Array) -> float:
        mirrored = np.sum(values[~self.known.linear] < 0)
        return float(self._squares(values[None])[0] + 0.01 * mirrored)

    def _profiled(self, values: Array) -> Array:
        """`values` with the best linear parameters for its non-linear ones."""
        values = np.where(self.known.linear, self.mean, values)
        residuals = self._residuals(values)
        if self.known.linear.any() and np.isfinite(residuals).all():
            unit, lengths = unit_columns(self._jacobian(values)[:, self.known.linear])
            values[self.known.linear] -= np.linalg.lstsq(unit, residuals)[0] / lengths
        return np.clip(values, self.low, self.high)

    def _polished(self, values: Array) -> Array:
        def quadratic(at: Array) -> Quadratic:
            residuals = self._residuals(at)
            return Quadratic.of_rows(self._squares(at[None])[0], self._jacobian(at), -np.nan_to_num(residuals))

        flat = ParameterSpace(replace(parameter, sd=np.inf) for parameter in self.known.free)  # the residuals hold them
        return Objective(flat, self._squares, quadratic).minimise(values, _ITERATIONS, tolerance=_TOLERANCE).values

    def _squares(self, rows: Array) -> Array:
        return np.nan_to_num([np.sum(self._residuals(row) ** 2) for row in rows], nan=np.inf, posinf=np.inf)
