"""p(y | h): what every kind of observation offers to the filter, to forecasts and to diagnostics."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.data.run import Run, bridged
from hybridsde.model.error_families import Innovations, Normal
from hybridsde.model.parameters import Parameter
from hybridsde.model.part import Part
from hybridsde.model.variables import Variables


class Observation(Part):
    """A column of the data is a *signal*, which is a function of the state, plus an error.

    A kind sets `variables`, `columns`, `signals` and `parameters`, and defines `variance_function`, `mean` and
    `sample`. Its `errors` are normal unless it sets them. `values` hold its free parameters, with a row for each lane.

    Attributes:
        signals: for each column, an expression in the variables and the free parameters; empty if there is no formula.
        averaged: what a sensor averages over its exposure. The signals then use the `averages` in place of states.
        is_normal: whether the filter's errors and variances are the whole likelihood.
        encoder: the networks of a latent model, which has a filter of its own.
        limits: for some columns, the lowest and the highest reading; either may be infinite.
        resolution: for some columns, the step to which readings are rounded.
        fills_intervals: whether each average is over the whole time since the row before, however long that is.
        rows_read: the fewest rows from which a forecast can start.
    """

    variables: Variables
    columns: tuple[str, ...]
    signals: Sequence[Expr] = ()
    averaged: Sequence[Expr] = ()
    is_normal = True
    encoder: Any = None
    limits: Mapping[int, tuple[float, float]] = {}
    resolution: Mapping[int, float] = {}
    fills_intervals = False
    rows_read = 1

    @cached_property
    def errors(self) -> list[tuple[Normal, list[Parameter]]]:
        """For each column, the family of its error and that family's parameters."""
        return [(Normal(), [])] * len(self.columns)

    @cached_property
    def families(self) -> list[Normal]:
        """The family of each column's error."""
        return [family for family, _ in self.errors]

    @cached_property
    def expressions(self) -> Sequence[Expr]:
        """What each column measures, in its own units and without any exposure."""
        return self.signals

    @property
    def is_symbolic(self) -> bool:
        """Whether the filter can run it."""
        return bool(self.signals)

    @property
    def averages(self) -> list[sympy.Symbol]:
        """The further states that the filter keeps for an exposure."""
        return [sympy.Symbol(f"`average {i}") for i in range(len(self.averaged))]

    @property
    def reported(self) -> tuple[str, ...]:
        """The names in a forecast: the columns, and then the states that no column is named after."""
        return (*self.columns, *(state for state in self.variables.states if state not in self.columns))

    @cached_property
    def shown(self) -> dict[int, int]:
        """For each column that shows a state itself, the state's index."""
        places = {symbol: i for i, symbol in enumerate(self.variables.symbols[: len(self.variables.states)])}
        return {column: places[row] for column, row in enumerate(self.expressions) if row in places}

    @abstractmethod
    def variance_function(self, values: Array) -> Array:
        """Return (a, b, c) as (3, columns, lanes): the error of a signal s has the variance a + b s + c s²."""

    @abstractmethod
    def mean(self, points: Array, values: Array) -> Array:
        """Return the columns (..., columns) without their errors, at points (..., variables) and values (..., free)."""

    @abstractmethod
    def sample(self, means: Array, values: Array, rng: np.random.Generator) -> Array:
        """Draw measurements shaped like `means` (paths, times, columns), with a row of `values` for each path."""

    def persisting(self, measured: Array, means: Array, t: Array, known: Array | None) -> Array:
        """Give any memory to the errors of a `sample` at the times `t`, at the first of which a row may be `known`."""
        return measured

    def _each(self, values: Array) -> list[tuple[Normal, Array]]:
        """Return each column's family, and that family's values (parameters, lanes)."""
        return [(family, self.space.pick(values, own)) for family, own in self.errors]

    def _by_column(self, method: str, scaled: Array, found: Innovations, values: Array) -> Array:
        results = [
            getattr(family, method)(scaled[:, i, None], Innovations(*(part[:, i] for part in found)), own)
            for i, (family, own) in enumerate(self._each(values))
        ]
        return np.stack(results, axis=-2)

    def within_limits(self, measured: Array) -> Array:
        """Return measurements (..., columns) with each that is past a limit at that limit."""
        ends = [self.limits.get(i, (-np.inf, np.inf)) for i in range(len(self.columns))]
        return np.clip(measured, *np.transpose(ends)) if self.limits else measured

    def scaled(self, measured: Array) -> Array:
        """Convert measurements (rows, columns) to the scale of the signals."""
        measured = self.within_limits(measured)
        for name, family, column in zip(self.columns, self.families, measured.T, strict=True):
            family.require_valid(name, column)
        return np.column_stack([family.scaled(each) for family, each in zip(self.families, measured.T, strict=True)])

    def unscaling(self, scaled: Array) -> Array:
        """Return the derivative of each measurement (rows, columns) by its `scaled` value."""
        return np.column_stack([family.unscaling(each) for family, each in zip(self.families, scaled.T, strict=True)])

    def scale_mixture(self, values: Array) -> Array:
        """Return a heavy-tailed error's weights and factors on the variance, (2, components, columns, lanes)."""
        mixtures = [family.scale_mixture(own) for family, own in self._each(values)]
        found = np.zeros((2, max(mixture.shape[1] for mixture in mixtures), len(mixtures), len(values)))
        for i, mixture in enumerate(mixtures):
            found[:, : mixture.shape[1], i] = mixture
        return found

    def information(self, values: Array) -> Array:
        """Return the information of one row about each of a vector of `values`, beyond what `as_normal` shows."""
        found: dict[Parameter, Array | float] = {}
        for (_, parameters), (family, own) in zip(self.errors, self._each(values[None]), strict=True):
            found |= zip(parameters, family.information(own[:, 0]), strict=False)
        return np.array([found.get(each, 0.0) for each in self.free])

    def exposure_time(self, values: Array) -> Array:
        """Return, for each lane, how long before a row's time its averages begin."""
        return np.zeros(len(values))

    def count_steps(self) -> Array:
        """Return, for each average that is a count, the time in which it counts the signal's mean; else 0."""
        return np.zeros(len(self.averaged))

    def edges(self, measured: Array, censored: Array | None) -> Array:
        """Return the interval (rows, columns, 2), on the scale of the signals, in which each measurement lies.

        It is NaN for one that is neither rounded nor `censored` nor at a limit. If all are such, there are no rows.
        """
        if not (self.limits or self.resolution) and (censored is None or not censored.any()):
            return np.empty((0, len(self.columns), 2))
        found = np.empty((*measured.shape, 2))
        for i, (family, values) in enumerate(zip(self.families, self.within_limits(measured).T, strict=True)):
            low, high = self.limits.get(i, (-np.inf, np.inf))
            sides = np.zeros(len(values)) if censored is None else censored[:, i]
            # A reading at a limit may have been rounded to it, whereas a cell such as <5 excludes the 5.
            half = np.where(sides, 0, (self.resolution.get(i) or family.is_count) / 2)
            is_below, is_above = (sides < 0) | (values <= low), (sides > 0) | (values >= high)
            lower = np.where(is_below, -np.inf, np.where(sides, np.nextafter(values, np.inf), values - half))
            ends = np.column_stack([lower, np.where(is_above, np.inf, values + half)])
            with np.errstate(all="ignore"):
                found[:, i] = np.fmax(family.scaled(ends), -np.inf)  # a logarithm has no edge below zero
            found[np.isnan(values) | ~(is_below | is_above | (i in self.resolution)), i] = np.nan
        return found

    def normal_scores(self, edges: Array, scaled: Array, found: Innovations, values: Array) -> Array:
        """Return Φ⁻¹ of the probability (rows, columns, lanes) of a measurement below `edges` (rows, columns)."""
        finite = np.where(np.isfinite(edges), edges, scaled)
        at_edges = found._replace(errors=found.errors + (finite - scaled)[..., None])
        scores = self._by_column("normal_scores", finite, at_edges, values)
        return np.where(np.isinf(edges)[..., None], edges[..., None], scores)

    def as_normal(self, scaled: Array, found: Innovations, values: Array) -> tuple[Array, Array]:
        """Return errors e and variances S for which N(e; 0, S) is each measurement's density, given those before it.

        They are in the units of the measurements, which differ from those of the signals by `unscaling`.
        """
        errors, variances = self._by_column("as_normal", scaled, found, values)
        return errors, variances

    def standardized(self, scaled: Array, found: Innovations, values: Array) -> Array:
        """Return residuals (rows, columns, lanes) that are standard normal if the model is right."""
        return self._by_column("standardized", scaled, found, values)

    def first_values(self, runs: list[Run]) -> Array:
        """Return starting values. Each sd is the one that would alone account for the data's roughness."""
        return self.space.neutral

    def measurement_sd(self, values: Array) -> Array:
        """Return the size of each `reported` name's error, from one vector of values."""
        sds = np.sqrt(self.variance_function(values[None])[0, :, 0])
        return np.pad(sds, (0, len(self.reported) - len(sds)))

    def is_exact(self, values: Array) -> bool:
        """Return whether a complete row is the state."""
        states = self.variables.symbols[: len(self.variables.states)]
        is_coarse = self.limits or self.resolution
        return list(self.signals) == states and not is_coarse and not self.variance_function(values[None]).any()

    def without(self, absent: Sequence[Parameter]) -> Self:
        """Remove the errors whose sds a fit found to be `absent`, as far as this observation can."""
        return self

    def described(self) -> list[tuple[str, Expr, str]]:
        """Describe the columns for the printed model: for each its name, what it measures, and a remark."""
        return [(column, signal, "") for column, signal in zip(self.columns, self.signals, strict=False)]

    def cleaned(self, run: Run) -> Run:
        """Return `run` as first guesses should see it: within the limits, and without outliers."""
        if self.is_normal and not self.limits:
            return run
        pairs = zip(self.families, self.within_limits(run.values).T, strict=True)
        return Run(run.t, np.column_stack([family.cleaned(column) for family, column in pairs]), run.inputs)

    def rough_states(self, run: Run, width: float = 0) -> Array:
        """Guess the states (rows, d), with NaN for a state that no column shows.

        They are the measurements, bridged and smoothed over `width` rows, and their slopes as velocities.
        """
        if not self.shown:
            return np.full((len(run), len(self.variables.states)), np.nan)
        whole, run = run, self.cleaned(run).without_replicates()
        variables, (columns, shown) = self.variables, np.array(list(self.shown.items()), dtype=int).reshape(-1, 2).T
        positions = bridged(run.t, run.values[:, columns])
        if width:
            from scipy.ndimage import gaussian_filter1d

            # Mirrored through its ends, a trend stays a trend.
            margin = min(int(4 * width) + 1, len(run) - 1)
            padded = np.pad(positions, [(margin, margin), (0, 0)], "reflect", reflect_type="odd")
            positions = gaussian_filter1d(padded, width, axis=0)[margin : margin + len(run)]
        states = np.full((len(run), len(variables.states)), np.nan)
        states[:, shown] = positions
        if variables.order == 2 and len(run) > 1:
            states[:, variables.velocities] = np.gradient(states[:, : len(variables.measured)], run.t, axis=0)
        return states[np.searchsorted(run.t, whole.t)] if len(run) < len(whole) else states
