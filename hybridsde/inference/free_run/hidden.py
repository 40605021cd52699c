"""Learn hidden states: a linear subspace model, to which nonlinear units are added one at a time.

A *soft-abs unit* is √(1 + z²) of a linear function z of the states and inputs: a parabola near zero, and |z| far from
it. It enters every state's drift, or one sensor. Since it grows only linearly, no free run can diverge in finite time.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.data.checks import inputs_look_smooth
from hybridsde.data.run import Run, bridged
from hybridsde.data.sampling import stretches
from hybridsde.errors import FitError
from hybridsde.inference.filtering.uncertainty import with_covariance
from hybridsde.inference.free_run.bounded import stays_bounded
from hybridsde.inference.free_run.horizon import HorizonFit
from hybridsde.inference.free_run.subspace import LinearModel, chain_of_lags, column_rates, subspace_fit
from hybridsde.inference.least_squares import outside, span
from hybridsde.inference.library import build_library
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.inference.likelihoods.rollout import RolloutLikelihood
from hybridsde.inference.optimiser import NoiseScales
from hybridsde.inference.problem import Estimate, Problem, Selection
from hybridsde.inference.search import costs
from hybridsde.model.chain import StateChain
from hybridsde.model.drift import Drift
from hybridsde.model.drift_terms import Term
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.noise import ConstantNoise
from hybridsde.model.parameters import Parameter
from hybridsde.model.sensors import Sensors
from hybridsde.model.variables import Variables
from hybridsde.progress import progress
from hybridsde.solvers.smoother import filtered
from hybridsde.symbolic.functions import call

_MOST_UNITS = 4
_DIRECTIONS = 12
_STRIDES = (1, 3)
_STEPS = 30
_EXTENT_ROWS = 3000
_TRIAL_WORK = 1e6  # rows times values times trials, for the units in the drift that get a few steps each
_STRENGTH_SD = 0.5  # of a unit's coefficient, in the usual size of its state's rate
_WEIGHT_SD = 2  # of a unit's weight on a variable, in inverse spreads
_MIXED = 0.1  # the factor on that sd for an input in a unit of the states, and the reverse
_ROWS_PER_VALUE = 50


class HiddenFit(HorizonFit):
    """Learns hidden states beside the measured ones, for forecasts of `horizon` rows.

    Args:
        given: the measured states and the inputs, with any physics at its first values.
        sds: each column's measurement error, or None to estimate it.
    """

    def __init__(self, given: StateSpaceModel, sds: Sequence[float | None], runs: list[Run], horizon: int) -> None:
        super().__init__(runs, horizon, NoiseScales())
        self.given, self.measured, self.sds = given, given.variables, sds
        self._pace = float(column_rates(self.sample).mean())

    def with_noise(self, model: StateSpaceModel) -> StateSpaceModel:
        """Move the states' extent to where they now are, and the scales of the noise with it.

        Then fit the noise again.
        """
        states = filtered(model, stretches(self.sample, _EXTENT_ROWS, 500, bool(model.initial.stated))).moments.mean
        centre, spread = np.median(states, axis=0), np.ptp(np.quantile(states, [0.16, 0.84], axis=0), axis=0) / 2
        model = replace(model, extent=np.stack([centre, np.where(spread > 0, spread, model.extent[1])]))
        # A noise is large if it moves its state by the state's spread in a step.
        sizes = [*model.extent[1] ** 2 / self.dt, *model.observation.first_values(self.sample) ** 2]
        self.scales = NoiseScales(dict(zip([*model.noise.symbols, *model.observation.symbols], sizes, strict=True)))
        return super().with_noise(model)

    def ridge(self, model: StateSpaceModel) -> Array:
        """Shrink the coefficients of the soft-abs units.

        Each is expected to change its state's rate by a part of that rate's usual size.
        """
        ridge, spread = np.zeros(len(model.space)), model.extent[1]
        ridge[model.drift.coefficients] = [
            0 if term.expression.is_Atom else 1 / (_STRENGTH_SD * self._pace * spread[term.state])
            for term in model.drift.terms
        ]
        return ridge

    def linear(self, counts: list[int]) -> StateSpaceModel:
        """Return the best linear model among these `counts` of hidden states, tried until two more do not pay."""
        best, since = None, 0
        for count in progress(counts, "Learning hidden states"):
            since += 1
            for model in self._linear_fits(count):
                if best is None or self._is_better(model, best):
                    best, since = model, 0
            if since >= 2:
                break
        if best is None:
            raise FitError("No linear model with these hidden states follows the data. Lower hidden or horizon.")
        return best

    def _linear_fits(self, hidden: int) -> Iterator[StateSpaceModel]:
        """Yield a linear fit from each start.

        A subspace fit can fail where the inputs are very smooth, and plain lags then serve.
        """
        size = len(self.measured.states) + hidden
        starts = [partial(subspace_fit, self.sample, size, stride) for stride in _STRIDES]
        for start in [*starts, partial(chain_of_lags, self.sample, size)]:
            with suppress(FitError, np.linalg.LinAlgError):
                yield self.with_noise(self.lengthen(self.with_noise(self._model_of(start(), hidden))))

    def _model_of(self, linear: LinearModel, hidden: int) -> StateSpaceModel:
        names, columns = self.measured.names, len(self.measured.states)
        prefix = _unused("h", names)
        variables = Variables.of(names[:columns], self.measured.inputs, 1, [f"{prefix}{i + 1}" for i in range(hidden)])
        symbols, d = variables.symbols, columns + hidden
        a, b, c, extent = linear.less(self._linearised_physics())
        known = StateChain([float(a[i, i + columns]) for i in range(hidden)], variables, self.given.drift.known.physics)
        rates = np.abs(np.linalg.eigvals(linear.a))
        found = {Term(i, u): b[i, j] for i in range(d) for j, u in enumerate(symbols[d:-1])}
        found |= {
            Term(i, x): v
            for i in range(hidden, d)
            for x, v in zip([sympy.S.One, *symbols], [c[i], *a[i]], strict=False)
        }
        terms = sorted(found, key=lambda term: term.state)
        model = StateSpaceModel.of(
            Drift(known, terms),
            noise=(noise := ConstantNoise(variables)),
            observation=(sensors := Sensors.direct(variables, self.sds)),
            extent=extent,
            step=self.dt / np.clip(np.ceil(self.dt * rates.max() / 0.75), 1, 4),
            held_inputs=not inputs_look_smooth(self.runs),
        )
        model = model.with_values(model.drift, np.append(self.given.physics_values, [found[term] for term in terms]))
        model = model.with_values(sensors, sensors.first_values(self.runs))
        return model.with_values(noise, 0.1 * extent[1] * np.sqrt(rates.mean()))

    def _linearised_physics(self) -> Array:
        """Regress the physics on the columns, the inputs and a constant, as (columns, those)."""
        points = np.vstack(
            [np.column_stack([bridged(run.t, run.values), run.filled_inputs(), run.t]) for run in self.sample]
        )
        design = np.column_stack([points[:, :-1], np.ones(len(points))])
        return np.linalg.lstsq(np.nan_to_num(design), np.nan_to_num(self.given.drift_at(points.T).T))[0].T

    def with_errors(self, model: StateSpaceModel, errors: Sequence[str]) -> StateSpaceModel:
        """Give the sensors these families of error, and fit the noise under them."""
        assert isinstance(model.observation, Sensors)
        if (sensors := model.observation.with_errors(errors)).sensors == model.observation.sensors:
            return model
        model = model.with_parts(observation=sensors)
        first = np.where(sensors.space.is_named, model.values_of(sensors), sensors.first_values(self.runs))
        return self.with_noise(model.with_values(sensors, first))

    def _is_better(self, model: StateSpaceModel, rival: StateSpaceModel) -> bool:
        """Compare by AIC, which aims at forecasts, with the mean of the two numbers of independent errors."""
        likelihoods = [self.likelihood(each) for each in (model, rival)]
        count = np.mean([likelihood.count for likelihood in likelihoods])
        own, other = (
            count * np.log(likelihood.mean_squares(each, each.repeated(1))).sum() + 2 * _size(each)
            for likelihood, each in zip(likelihoods, (model, rival), strict=True)
        )
        return bool(own < other)

    def with_bends(self, model: StateSpaceModel, rng: np.random.Generator) -> StateSpaceModel:
        """Add the best soft-abs unit, in the drift or a sensor, while the data can carry more. Return the best fit."""
        best = model = self.choose_input_curve(self.with_noise(model))
        rows, prefix = sum(map(len, self.runs)) * len(self.sds), _unused("w", self.measured.names)
        for number in progress(range(1, _MOST_UNITS + 1), "Adding nonlinearities"):
            wider = self._with_unit(model, f"{prefix}{number}", rng)
            if wider is None or (number > 1 and _size(wider) > rows / _ROWS_PER_VALUE):
                break
            model = self.choose_input_curve(wider) if number == 1 else wider
            if self._is_better(model, best):
                best = model
            elif _size(model) > _size(best) + 2 * len(model.variables.names):  # about two units in vain
                break
        return best

    def _with_unit(self, model: StateSpaceModel, name: str, rng: np.random.Generator) -> StateSpaceModel | None:
        """Try several units in the drift briefly. Fit the best of them and a sensor's, and keep the better."""
        likelihood = self.likelihood(model)
        found: list[StateSpaceModel] = []
        affordable = _TRIAL_WORK / (len(likelihood.targets) * _size(model))
        starts = islice(_drift_units(model, likelihood, name, rng), int(np.clip(affordable, 2, 6)))
        trials = [self.maximise(likelihood, start, _STEPS if affordable > 20 else _STEPS // 3) for start in starts]
        in_drift = [trial.model for trial in sorted(trials, key=lambda trial: trial.criterion)[:3]]
        sensor = self.maximise(likelihood, _sensor_unit(model, likelihood, name), _STEPS // 3).model
        in_sensor = [sensor] if self._is_better(sensor, model) else []
        for candidates in (in_drift, in_sensor):
            found += islice(filter(None, map(self._settled, candidates)), 1)
        return found[-1] if len(found) == 2 and self._is_better(found[1], found[0]) else next(iter(found), None)

    def _settled(self, model: StateSpaceModel) -> StateSpaceModel | None:
        """Fit the model under its own gains. Returns None unless its free run then stays bounded."""
        with suppress(FitError):
            model = self.with_noise(model)
            model = self.with_noise(self.maximise(self.likelihood(model), model, _STEPS).model)
            return model if stays_bounded(model, self.runs) else None
        return None

    def finish(self, model: StateSpaceModel, by_filter: bool = False) -> Estimate:
        """Find the model's noise and covariance; `by_filter`, fit all its values to be good one step ahead."""
        nothing = build_library(model.variables, None, 0)
        problem = Problem(nothing, model.drift.known, model.observation, model.initial, "diagonal", "none", None, 0)
        if by_filter:
            likelihood = FilterLikelihood(model, self.runs)
            model = with_covariance(self.maximise(likelihood, model), likelihood.measurements, 1)
            found = self.scored_by_filter(problem, model, Selection(nothing.kept), "some states are hidden")
        else:
            found = self.estimate(problem, model, Selection(nothing.kept))
        return replace(found, score=found.score.with_costs(terms=costs.of_numbers(len(model.drift.free), found.count)))


def _size(model: StateSpaceModel) -> int:
    return int(np.sum(~model.space.is_sd))


def _unused(prefix: str, names: Sequence[str]) -> str:
    """Lengthen `prefix` until no name is it followed by a digit."""
    while any(name.startswith(prefix) and name[len(prefix) :][:1].isdigit() for name in names):
        prefix += "_"
    return prefix


def _soft_abs(z: Expr) -> Expr:
    return call("sqrt", 1 + z**2)


def _gains(likelihood: RolloutLikelihood, wide: StateSpaceModel, groups: list[Array]) -> list[float]:
    """Estimate by how much each group of new values would lower −2 ln L, if the old ones move too."""
    quadratic = likelihood.quadratic(wide, np.empty(0))
    basis = span(np.delete(quadratic.design, np.concatenate(groups), axis=1))
    return [np.sum((span(outside(basis, quadratic.design[:, own])).T @ quadratic.target) ** 2) for own in groups]


def _drift_units(
    model: StateSpaceModel, likelihood: RolloutLikelihood, name: str, rng: np.random.Generator
) -> Iterator[StateSpaceModel]:
    """Add a soft-abs unit at zero strength along each variable and some random directions, the best first."""
    points, drift = likelihood.typical_points(model)[:-1], model.drift
    symbols, d, spreads = model.variables.symbols[:-1], len(drift.expressions), points.std(axis=1) + 1e-300
    sizes, axes = np.linalg.eigh(np.cov(points[:d] / spreads[:d, None]))
    random = rng.standard_normal((_DIRECTIONS, d)) / np.sqrt(sizes.clip(0) + 1e-2) @ axes.T
    weights = np.vstack([np.eye(len(spreads)), np.pad(random, [(0, 0), (0, len(spreads) - d)])]) / spreads
    weights *= 2 / ((weights @ points).std(axis=1, keepdims=True) + 1e-300)
    levels = np.array([np.quantile(z, rng.uniform(0.2, 0.8)) for z in weights @ points])
    rows = np.column_stack([weights, -levels])

    def terms(row: Sequence[Expr | float]) -> list[Term]:
        z = sympy.Add(*[w * x for w, x in zip(row, [*symbols, 1], strict=True)])
        return [Term(i, _soft_abs(z)) for i in range(d)]

    candidates = [term for row in rows.tolist() for term in terms(row)]
    wide = model.with_parts(drift=drift.with_terms([*drift.terms, *candidates], drift.constants))
    groups = np.split(wide.drift.coefficients.stop - len(candidates) + np.arange(len(candidates)), len(rows))
    is_state = np.arange(len(spreads)) < d
    for row in rows[np.argsort(_gains(likelihood, wide, groups))[::-1]]:
        sds = [*(_WEIGHT_SD / spreads * np.where(is_state == row[:d].any(), 1, _MIXED)), np.inf]
        constants = [Parameter(f"{name}_{j}", 0, float(sd)) for j, sd in enumerate(sds)]
        own = terms([constant.symbol for constant in constants])
        wider = model.with_parts(drift=drift.with_terms([*drift.terms, *own], [*drift.constants, *constants]))
        wider.values[wider.space.index(constants)] = row
        yield wider


def _sensor_unit(model: StateSpaceModel, likelihood: RolloutLikelihood, name: str) -> StateSpaceModel:
    """Add a soft-abs unit at zero strength to the most promising column, at the most promising level of its state."""
    sensors, points = model.observation, likelihood.typical_points(model)
    assert isinstance(sensors, Sensors)
    declared = [p for p in sensors.parameters if not p.generated]

    def with_units(places: list[tuple[int, float, float]], is_free: bool) -> tuple[StateSpaceModel, list[Parameter]]:
        rows, added, strengths = list(sensors.sensors), [], []
        for k, (column, level, width) in enumerate(places):
            strength = Parameter(f"{name}_{k}", 0, 10 * abs(width))
            knee = Parameter(f"{name}_level", level, 10 * abs(width) * is_free)
            slope = Parameter(f"{name}_slope", 1 / width, _WEIGHT_SD / abs(width) * is_free)
            state = model.variables.symbols[column]
            z = slope.symbol * (state - knee.symbol) if is_free else (state - level) / width
            # One-sided, so that the sensor still shows its state on the side where most of the data lies.
            unit = strength.symbol * (z + _soft_abs(z))
            rows[column] = rows[column]._replace(expression=rows[column].expression + unit)
            added += [strength, *([knee, slope] if is_free else [])]
            strengths.append(strength)
        return model.with_parts(observation=Sensors(model.variables, rows, [*declared, *added])), strengths

    places = [
        (column, float(np.quantile(points[column], share)), float(np.sign(share - 0.49) * points[column].std() / 3))
        for column in range(len(sensors.columns))
        for share in (0.1, 0.3, 0.5, 0.7, 0.9)
    ]
    wide, strengths = with_units(places, is_free=False)
    gains = _gains(likelihood, wide, [wide.space.index([strength]) for strength in strengths])
    return with_units([places[np.argmax(gains)]], is_free=True)[0]
