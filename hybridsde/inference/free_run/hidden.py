"""Learn hidden states: a linear subspace model, to which nonlinear units are added one at a time.

A *soft-abs unit* is √(1 + z²) of a linear function z of the states and inputs: a parabola near zero, and |z| far from
it. It enters every state's drift, or one sensor. Since it grows only linearly, no free run can diverge in finite time.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, product

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.data.run import Run, bridged
from hybridsde.data.sampling import stretches
from hybridsde.errors import FitError
from hybridsde.inference.filtering.uncertainty import with_covariance
from hybridsde.inference.free_run.bounded import stays_bounded
from hybridsde.inference.free_run.horizon import MOST_COUNTED, HorizonFit
from hybridsde.inference.free_run.subspace import LinearModel, chain_of_lags, column_rates, subspace_fit
from hybridsde.inference.least_squares import outside, span
from hybridsde.inference.library import build_library
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.inference.likelihoods.maximum import Optimum, objective_of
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
from hybridsde.progress import expecting, progress
from hybridsde.solvers.smoother import filtered
from hybridsde.symbolic.functions import call

_MOST_UNITS = 4
_DIRECTIONS = 12
_STRIDES = (1, 3)
_STEPS, _PATIENCE = 30, 7
_FACTORS = np.array([1 / 3, 1, 3, 10, 100])  # on the last step's damping
_TRIAL_ROWS = 4000
_TRIAL_WORK = 4e5  # rows times values times trials of a unit in the drift
_STRENGTH_SD = 0.5  # of a unit's coefficient, in the usual size of its state's rate
_WEIGHT_SD = 2  # of a unit's weight on a variable, in inverse spreads
_MIXED = 0.01  # the factor on that sd for an input in a unit of the states, and the reverse
_COLLINEAR = 1e-4  # the least variance of a combination of the standardised states
_SEARCHES = 16  # fits of given states that take as long as a search for nonlinearities


class HiddenFit(HorizonFit):
    """Learns hidden states beside the measured ones, for forecasts of `horizon` rows.

    Args:
        given: the measured states and the inputs, with any physics at its first values.
        sds: each column's measurement error, or None to estimate it.
        curves: as in a `Problem`'s `input_curves`.
    """

    def __init__(
        self,
        given: StateSpaceModel,
        sds: Sequence[float | None],
        curves: Mapping[str, float],
        runs: list[Run],
        horizon: int,
    ) -> None:
        super().__init__(runs, horizon, NoiseScales())
        self.given, self.measured, self.sds, self.curves = given, given.variables, sds, curves
        self.few = stretches(self.sample, _TRIAL_ROWS, max(2 * self.horizon, 1000))
        self._pace = float(column_rates(self.sample).mean())

    def with_noise(self, model: StateSpaceModel) -> StateSpaceModel:
        """Move the states' extent to where they now are, and the scales of the noise with it.

        Then fit the noise again.
        """
        states = filtered(model, self.few).moments.mean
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

    def explore(self, likelihood: RolloutLikelihood, model: StateSpaceModel) -> Optimum:
        """Fit the values by the least damped steps that do not go far uphill, and return the best that were seen.

        A unit and the linear part trade off along a narrow, curved valley, in which steps that must descend only crawl.
        """
        objective = replace(objective_of(likelihood, model, self.scales), ridge=self.ridge(model))
        values, here, damping = model.values, objective.quadratic(model.values), 1.0
        best, idle = Optimum(model, here, here.deviance, False), 0
        for uphill in np.linspace(likelihood.count, -likelihood.count / 2, _STEPS).clip(0):
            if not np.isfinite(here.deviance) or idle > _PATIENCE or here.promise(objective.step(values, here)) < 0.01:
                break
            rows = np.array([objective.moved(values, objective.step(values, here, damping * k)) for k in _FACTORS])
            if not (is_low := objective.deviances(rows) < here.deviance + uphill).any():
                break
            values, damping = rows[is_low][0], damping * _FACTORS[is_low][0]
            here = objective.quadratic(values)
            idle = (idle + 1) * (here.deviance > best.criterion - likelihood.count / MOST_COUNTED)
            best = min(best, Optimum(model.at(values), here, here.deviance, False), key=lambda each: each.criterion)
        return best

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
        for i in range(hidden, d):
            found |= {Term(i, x): v for x, v in zip([sympy.S.One, *symbols], [c[i], *a[i]], strict=False)}
        terms = sorted(found, key=lambda term: term.state)
        model = StateSpaceModel.of(
            Drift(known, terms),
            noise=(noise := ConstantNoise(variables)),
            observation=(sensors := Sensors.direct(variables, self.sds)),
            extent=extent,
            step=self.dt / np.clip(np.ceil(self.dt * rates.max() / 0.75), 1, 4),
        ).with_input_curve(min(self.curves, key=self.curves.__getitem__))
        model = model.with_values(model.drift, np.append(self.given.physics_values, [found[term] for term in terms]))
        model = model.with_values(sensors, sensors.first_values(self.runs))
        return model.with_values(noise, 0.1 * extent[1] * np.sqrt(rates.mean()))

    def _linearised_physics(self) -> Array:
        """Regress the physics on the columns, the inputs and a constant, as (columns, those)."""
        tables = [np.column_stack([bridged(run.t, run.values), run.filled_inputs(), run.t]) for run in self.sample]
        points = np.vstack(tables)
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
            count * np.log(likelihood.mean_squares(each, each.repeated(1))).sum() + 2 * self._freedom(likelihood, each)
            for likelihood, each in zip(likelihoods, (model, rival), strict=True)
        )
        return bool(own < other)

    def _freedom(self, likelihood: RolloutLikelihood, model: StateSpaceModel) -> float:
        """Count the values that the data determines, and not their priors: the trace of the hat matrix."""
        priors = np.diag(np.hypot(1 / model.space.sd, self.ridge(model)))[~model.space.is_sd]
        basis = span(np.vstack([priors, likelihood.quadratic(model, np.empty(0)).design]))
        return float(np.sum(basis[len(priors) :] ** 2))

    def with_bends(self, model: StateSpaceModel, rng: np.random.Generator) -> StateSpaceModel:
        """Add the best soft-abs unit, in the drift or a sensor, while that pays."""
        prefix = _unused("w", self.measured.names)
        with expecting(_SEARCHES * self.expected_seconds(model)):
            model = self.choose_input_curve(self.with_noise(model), self.curves)
            for number in progress(range(1, _MOST_UNITS + 1), "Adding nonlinearities"):
                if (wider := self._with_unit(model, f"{prefix}{number}", rng)) is None:
                    break
                model = self.choose_input_curve(wider, self.curves) if number == 1 else wider
        return model

    def _with_unit(self, model: StateSpaceModel, name: str, rng: np.random.Generator) -> StateSpaceModel | None:
        """Try several units on a few rows. Return the best that still pays under its own gains, and stays bounded."""
        likelihood = RolloutLikelihood(model, self.few, self.horizon, MOST_COUNTED)
        affordable = _TRIAL_WORK / (len(likelihood.targets) * _size(model))
        starts = islice(_drift_units(model, likelihood, name, rng), int(np.clip(affordable, 2, 5)))
        sensor = self.explore(likelihood, _sensor_unit(model, likelihood, name, rng))
        sensor = sensor._replace(model=_with_noise_for(sensor.model, model, likelihood))
        trials = [sensor, *(self.explore(likelihood, start) for start in starts)]
        for trial in sorted(trials, key=lambda each: each.criterion + 2 * self._freedom(likelihood, each.model))[:3]:
            with suppress(FitError):
                found = self.with_noise(trial.model)
                found = self.with_noise(self.explore(self.likelihood(found), found).model)
                if self._is_better(found, model) and stays_bounded(found, self.runs):
                    return found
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


def _with_noise_for(model: StateSpaceModel, before: StateSpaceModel, likelihood: RolloutLikelihood) -> StateSpaceModel:
    """Shrink G as the errors have shrunk, and put those down to the sensors.

    The filter would otherwise trust a sensor where that has become flat, and so throw the state far off.
    """
    after, earlier = (np.sqrt(likelihood.mean_squares(each, each.repeated(1)))[:, 0] for each in (model, before))
    values = np.where(model.space.has_role("process_sd"), np.mean(after / earlier), 1) * model.values
    if (is_error := model.space.has_role("measurement_sd")).sum() == len(after):
        values[is_error] = after
    return model.at(values)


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
    """Add a soft-abs unit at zero strength along each variable, earlier unit and random direction, the best first.

    The states are nearly collinear, so directions and priors are in units of what each varies apart from the others.
    """
    points, drift = likelihood.typical_points(model)[:-1], model.drift
    symbols, d, spreads = model.variables.symbols[:-1], len(drift.expressions), points.std(axis=1) + 1e-300
    sizes, axes = np.linalg.eigh(np.cov(points[:d] / spreads[:d, None]))
    whitening = np.pad((axes / np.sqrt(sizes.clip(0) + _COLLINEAR)).T, [(0, 0), (0, len(spreads) - d)]) / spreads
    earlier = model.values[model.space.index(drift.constants)].reshape(-1, len(spreads) + 3)[:, :-3]
    weights = np.vstack([np.diag(1 / spreads), earlier, earlier, rng.standard_normal((_DIRECTIONS, d)) @ whitening])
    weights *= 2 / ((weights @ points).std(axis=1, keepdims=True) + 1e-300)
    levels = np.array([np.quantile(z, rng.uniform(0.1, 0.9)) for z in weights @ points])
    # A unit starts with no mean and no mean slope, so that the linear model need not change as the unit grows.
    sums = weights @ points - levels[:, None]
    tilts = -np.mean(sums / np.hypot(1, sums), axis=1)
    rows = np.column_stack([weights, -levels, tilts, -np.mean(np.hypot(1, sums) + tilts[:, None] * sums, axis=1)])

    def terms(row: Sequence[Expr | float]) -> list[Term]:
        *weights, tilt, offset = row
        z = sympy.Add(*[w * x for w, x in zip(weights, [*symbols, 1], strict=True)])
        return [Term(i, _soft_abs(z) + tilt * z + offset) for i in range(d)]

    candidates = [term for row in rows.tolist() for term in terms(row)]
    wide = model.with_parts(drift=drift.with_terms([*drift.terms, *candidates], drift.constants))
    groups = np.split(wide.drift.coefficients.stop - len(candidates) + np.arange(len(candidates)), len(rows))
    is_state, scales = np.arange(len(spreads)) < d, np.maximum(np.linalg.norm(whitening, axis=0), 1 / spreads)
    for row in rows[np.argsort(_gains(likelihood, wide, groups))[::-1]]:
        sds = [*(_WEIGHT_SD * scales * np.where(is_state == row[:d].any(), 1, _MIXED)), np.inf, 1, 10]
        # The priors are about the start: about zero, they would flatten a unit before it has any strength.
        constants = [Parameter(f"{name}_{j}", float(row[j]), float(sd)) for j, sd in enumerate(sds)]
        own = terms([constant.symbol for constant in constants])
        yield model.with_parts(drift=drift.with_terms([*drift.terms, *own], [*drift.constants, *constants]))


def _sensor_unit(
    model: StateSpaceModel, likelihood: RolloutLikelihood, name: str, rng: np.random.Generator
) -> StateSpaceModel:
    """Add a soft-abs unit at zero strength to the most promising column, low or high in its range.

    It is one-sided, so that the sensor still shows its state on the other side.
    """
    sensors, points, found = model.observation, likelihood.typical_points(model), []
    assert isinstance(sensors, Sensors)
    declared = [each for each in sensors.parameters if not each.generated]
    for column, side in product(range(len(sensors.columns)), (-1, 1)):
        rows, width = list(sensors.sensors), float(points[column].std() / 3)
        level = float(np.quantile(points[column], 0.5 + side * rng.uniform(0.2, 0.4)))
        strength, knee = Parameter(f"{name}_0", 0, 10 * width), Parameter(f"{name}_level", level, 10 * width)
        slope = Parameter(f"{name}_slope", side / width, _WEIGHT_SD / width)
        z = slope.symbol * (model.variables.symbols[column] - knee.symbol)
        rows[column] = rows[column]._replace(expression=rows[column].expression + strength.symbol * (z + _soft_abs(z)))
        wide = model.with_parts(observation=Sensors(model.variables, rows, [*declared, strength, knee, slope]))
        found.append((_gains(likelihood, wide, [wide.space.index([strength])])[0], wide))
    return max(found, key=lambda pair: pair[0])[1]
