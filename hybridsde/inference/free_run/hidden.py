"""Learn hidden states without physics: a linear subspace model, to which soft bends are added one at a time.

A *bend* is √(1 + z²) of a linear function z of the states and inputs: a parabola near zero, and |z| far from it. It
enters every state's drift, or one sensor. Since it grows only linearly, no free run can diverge in finite time.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.data.run import Run, median_step
from hybridsde.errors import DataError, FitError
from hybridsde.inference.filtering.uncertainty import with_covariance
from hybridsde.inference.free_run.bounded import stays_bounded
from hybridsde.inference.free_run.horizon import HorizonFit, Penalty
from hybridsde.inference.free_run.refit import maximise
from hybridsde.inference.free_run.subspace import subspace_fit
from hybridsde.inference.least_squares import outside, span
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.inference.likelihoods.rollout import RolloutLikelihood
from hybridsde.inference.optimiser import NoiseScales
from hybridsde.inference.problem import Estimate, Selection
from hybridsde.inference.zero_order_hold import zero_order_hold_cost
from hybridsde.model.chain import StateChain
from hybridsde.model.drift import Drift
from hybridsde.model.drift_terms import Term
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.noise import ConstantNoise
from hybridsde.model.parameters import Parameter
from hybridsde.model.sensors import Sensors
from hybridsde.model.variables import Variables
from hybridsde.progress import progress
from hybridsde.symbolic.functions import call

_MOST_BENDS = 4
_DIRECTIONS = 12
_STRIDES = (1, 3)
_STEPS = 30
_WEIGHT_SD = 100  # of a bend's weight on a variable, in inverse spreads: only to keep it finite


class HiddenFit:
    """Learns hidden states beside the measured ones, for forecasts of `horizon` rows.

    Args:
        measured: the measured states and the inputs.
        sds: each column's measurement error, or None to estimate it.
    """

    def __init__(self, measured: Variables, sds: Sequence[float | None], runs: list[Run], horizon: int) -> None:
        self.measured, self.sds, self.runs, self.dt = measured, sds, runs, median_step(runs)
        self.fit = HorizonFit(runs, horizon, NoiseScales())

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
        """One from each subspace fit. That on every third row sees slow modes better."""
        for stride in _STRIDES:
            with suppress(FitError, np.linalg.LinAlgError, *([DataError] * (stride > 1 or hidden > 1))):
                model = self._from_subspace(hidden, stride)
                self._set_scales(model)
                model = self.fit.with_noise(model)
                for _ in range(2):
                    found = maximise(self.fit.likelihood(model), model, self.fit.scales, _STEPS // 2)
                    model = self.fit.with_noise(found.model)
                if np.isfinite(found.criterion):
                    yield model

    def _from_subspace(self, hidden: int, stride: int) -> StateSpaceModel:
        names, columns = self.measured.names, len(self.measured.states)
        prefix = _unused("h", names)
        variables = Variables.of(names[:columns], self.measured.inputs, 1, [f"{prefix}{i + 1}" for i in range(hidden)])
        symbols, d = variables.symbols, columns + hidden
        a, b, c, extent = subspace_fit(self.fit.sample, d, stride)
        known = StateChain([float(a[i, i + columns]) for i in range(hidden)], variables)
        found = {Term(i, u): b[i, j] for i in range(d) for j, u in enumerate(symbols[d:-1])}
        found |= {
            Term(i, x): v
            for i in range(hidden, d)
            for x, v in zip([sympy.S.One, *symbols], [c[i], *a[i]], strict=False)
        }
        terms = sorted(found, key=lambda term: term.state)
        inputs = np.concatenate([run.inputs for run in self.runs])
        model = StateSpaceModel.of(
            Drift(known, terms),
            noise=(noise := ConstantNoise(variables)),
            observation=(sensors := Sensors.direct(variables, self.sds)),
            extent=extent,
            step=self.dt / np.clip(np.ceil(self.dt * np.abs(np.linalg.eigvals(a)).max() / 0.75), 1, 4),
            held_inputs=not zero_order_hold_cost(inputs, held=True),
        )
        model = model.with_values(model.drift, np.array([found[term] for term in terms]))
        model = model.with_values(sensors, sensors.first_values(self.runs))
        return model.with_values(noise, 0.1 * extent[1] * np.sqrt(np.abs(np.linalg.eigvals(a)).mean()))

    def _set_scales(self, model: StateSpaceModel) -> None:
        """A noise is large if it moves its state by the state's spread in a step."""
        sizes = dict(zip(model.noise.symbols, model.extent[1] ** 2 / self.dt, strict=True))
        first = model.observation.first_values(self.runs) ** 2
        self.fit.scales = NoiseScales(sizes | dict(zip(model.observation.symbols, first, strict=True)))

    def _is_better(self, model: StateSpaceModel, rival: StateSpaceModel) -> bool:
        """Compare by BIC, with the larger of the two numbers of independent errors."""
        likelihoods = [self.fit.likelihood(each) for each in (model, rival)]
        count = max(likelihood.count for likelihood in likelihoods)
        own, other = (
            count * np.log(likelihood.mean_squares(each, each.repeated(1))).sum() + np.log(count) * _size(each)
            for likelihood, each in zip(likelihoods, (model, rival), strict=True)
        )
        return bool(own < other)

    def with_bends(self, model: StateSpaceModel, rng: np.random.Generator) -> StateSpaceModel:
        """Add the bend that helps most, in the drift or in a sensor, for as long as one pays for itself."""
        self._set_scales(model)
        model = self.fit.choose_input_curve(model)
        for number in progress(range(1, _MOST_BENDS + 1), "Adding nonlinearities"):
            likelihood, name = self.fit.likelihood(model), _unused("w", self.measured.names) + str(number)
            starts = [_drift_bend(model, likelihood, name, rng), _sensor_bend(model, likelihood, name)]
            trials = [maximise(likelihood, start, self.fit.scales, _STEPS // 4) for start in starts]
            trials.sort(key=lambda trial: trial.criterion + np.log(likelihood.count) * _size(trial.model))
            for trial in trials:
                with suppress(FitError):
                    found = self.fit.with_noise(trial.model)
                    found = self.fit.with_noise(
                        maximise(self.fit.likelihood(found), found, self.fit.scales, _STEPS).model
                    )
                    if self._is_better(found, model) and stays_bounded(found, self.runs):
                        model = found
                        break
            else:
                break
            if number == 1:
                model = self.fit.choose_input_curve(model)
        return model

    def by_filter(self, model: StateSpaceModel, selection: Selection, penalty: Penalty) -> Estimate:
        """Finish by the filter's likelihood, for a fit that is to be good one step ahead."""
        likelihood = FilterLikelihood(model, self.runs)
        best = maximise(likelihood, model, self.fit.scales)
        deviance = float(likelihood.deviances(best.model, best.model.repeated(1))[0])
        return Estimate(
            *(with_covariance(best, likelihood.measurements, 1), selection, "filter", likelihood.count, deviance),
            criterion=deviance + penalty(model, selection.support, likelihood.count),
            reason="some states are hidden",
            likelihood_settings={"substep": model.step},
        )


def _size(model: StateSpaceModel) -> int:
    return int(np.sum(~model.space.is_sd))


def _unused(prefix: str, names: Sequence[str]) -> str:
    """Lengthen `prefix` until no name is it followed by a digit."""
    while any(name.startswith(prefix) and name[len(prefix) :][:1].isdigit() for name in names):
        prefix += "_"
    return prefix


def _bend(z: Expr) -> Expr:
    return call("sqrt", 1 + z**2)


def _gains(likelihood: RolloutLikelihood, wide: StateSpaceModel, groups: list[Array]) -> list[float]:
    """By how much each group of new values should lower −2 ln L, if the old ones move too."""
    quadratic = likelihood.quadratic(wide, np.empty(0))
    basis = span(np.delete(quadratic.design, np.concatenate(groups), axis=1))
    return [np.sum((span(outside(basis, quadratic.design[:, own])).T @ quadratic.target) ** 2) for own in groups]


def _drift_bend(
    model: StateSpaceModel, likelihood: RolloutLikelihood, name: str, rng: np.random.Generator
) -> StateSpaceModel:
    """Add a bend at zero strength, along the most promising of each variable and some random directions."""
    points, drift = likelihood.typical_points(model)[:-1], model.drift
    symbols, d, spreads = model.variables.symbols[:-1], len(drift.expressions), points.std(axis=1) + 1e-300
    sizes, axes = np.linalg.eigh(np.cov(points / spreads[:, None]))
    random = rng.standard_normal((_DIRECTIONS, len(sizes))) / np.sqrt(sizes.clip(0) + 1e-2) @ axes.T
    weights = np.vstack([np.eye(len(sizes)), random]) / spreads
    weights *= 2 / ((weights @ points).std(axis=1, keepdims=True) + 1e-300)
    levels = np.array([np.quantile(z, rng.uniform(0.2, 0.8)) for z in weights @ points])
    rows = np.column_stack([weights, -levels])

    def terms(row: Sequence[Expr | float]) -> list[Term]:
        return [Term(i, _bend(sympy.Add(*[w * x for w, x in zip(row, [*symbols, 1], strict=True)]))) for i in range(d)]

    candidates = [term for row in rows.tolist() for term in terms(row)]
    wide = model.with_parts(drift=drift.with_terms([*drift.terms, *candidates], drift.constants))
    groups = np.split(wide.drift.coefficients.stop - len(candidates) + np.arange(len(candidates)), len(rows))
    best = rows[np.argmax(_gains(likelihood, wide, groups))]
    sds = [*(_WEIGHT_SD / spreads), np.inf]
    constants = [
        Parameter(f"{name}_{j}", float(value), sd) for j, (value, sd) in enumerate(zip(best, sds, strict=True))
    ]
    own = terms([constant.symbol for constant in constants])
    return model.with_parts(drift=drift.with_terms([*drift.terms, *own], [*drift.constants, *constants]))


def _sensor_bend(model: StateSpaceModel, likelihood: RolloutLikelihood, name: str) -> StateSpaceModel:
    """Add a bend at zero strength to the most promising column, at the most promising level of its state."""
    sensors, points = model.observation, likelihood.typical_points(model)
    assert isinstance(sensors, Sensors)
    declared = [p for p in sensors.parameters if not p.generated]

    def bent(places: list[tuple[int, float, float]], is_free: bool) -> tuple[StateSpaceModel, list[Parameter]]:
        rows, added, strengths = list(sensors.sensors), [], []
        for k, (column, level, width) in enumerate(places):
            strength = Parameter(f"{name}_{k}", 0, 10 * abs(width))
            knee = Parameter(f"{name}_level", level, 10 * abs(width) * is_free)
            slope = Parameter(f"{name}_slope", 1 / width, _WEIGHT_SD / abs(width) * is_free)
            state = model.variables.symbols[column]
            z = slope.symbol * (state - knee.symbol) if is_free else (state - level) / width
            # One-sided, so that the sensor still shows its state on the side where most of the data lies.
            rows[column] = rows[column]._replace(expression=rows[column].expression + strength.symbol * (z + _bend(z)))
            added += [strength, *([knee, slope] if is_free else [])]
            strengths.append(strength)
        return model.with_parts(observation=Sensors(model.variables, rows, [*declared, *added])), strengths

    places = [
        (column, float(np.quantile(points[column], share)), float(np.sign(share - 0.49) * points[column].std() / 3))
        for column in range(len(sensors.columns))
        for share in (0.1, 0.3, 0.5, 0.7, 0.9)
    ]
    wide, strengths = bent(places, is_free=False)
    gains = _gains(likelihood, wide, [wide.space.index([strength]) for strength in strengths])
    return bent([places[np.argmax(gains)]], is_free=True)[0]
