"""Fit a noise law to the kicks that a drift leaves, by Fisher scoring.

For kicks r of variance v, the gradient and the information of −2 ln L = Σ r²/v + ln v are those of least squares on
the rows [∂ ln v / √2 | (r²/v − 1) / √2]. A kick counts as at most four standard deviations: else a few jumps where the
noise is low would bend the whole law. On normal kicks that changes a variance by a ten-thousandth.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import qr

from hybridsde.arrays import Array
from hybridsde.data.increments import Chunk
from hybridsde.errors import FitError
from hybridsde.inference.physics_start import scanned
from hybridsde.inference.problem import Problem
from hybridsde.inference.selection.library import Library
from hybridsde.inference.selection.search import unit_columns
from hybridsde.inference.selection.variance_terms import Trial, dispersion, select_variance
from hybridsde.inference.solution import bounded_least_squares
from hybridsde.model.noise_law import Law, LawForm

LARGEST_SQUARE = 16.0
_SETTLED = 1e-3  # in −2 ln L
_QUIET_STEPS = 50
_FLOOR = 0.05  # of the kicks' RMS in the quietest stretches
_START_SAMPLE = 2000


def fit_law(problem: Problem, points: Array, kicks: Array) -> Law | None:
    """From kicks (d, n) at points (variables, n). None if no variance is found to depend on anything."""
    floor, wanted = floor_of(kicks), problem.law
    if isinstance(wanted, LawForm):
        return fitted_law(wanted, law_starts(wanted, points, kicks, problem.seed), points, kicks, floor)
    assert isinstance(wanted, Library)
    columns = np.nan_to_num(wanted.tape(points)).T
    coefficients = np.zeros(wanted.allowed.shape)
    for state in np.flatnonzero(floor):
        polynomial = _Polynomial(columns, kicks[state] ** 2, floor[state] ** 2)
        coefficients[state] = select_variance(
            polynomial, polynomial.constant(), wanted, columns, len(columns)
        ).coefficients
    if not coefficients[:, 1:].any():
        return None
    form = LawForm.of_variances(wanted.terms, coefficients != 0, wanted.variables)
    return fitted_law(form, [coefficients[coefficients != 0]], points, kicks, floor)


def law_cost(law: Law | None, count: int) -> float:
    """What a law adds to a criterion, beyond a constant for each state."""
    if law is None:
        return 0.0
    return float((len(law.values) - np.count_nonzero(law.floor)) * np.log(count) + law.form.prior_deviance(law.values))


def capped_deviance(squares: Array) -> Array:
    """The part r²/v of −2 ln L, from those squares. Past the cap it grows only with their logarithm."""
    return np.minimum(squares, LARGEST_SQUARE) + LARGEST_SQUARE * np.log(np.maximum(squares / LARGEST_SQUARE, 1))


def floor_of(kicks: Array) -> Array:
    """Well below the noise anywhere in the data, over however many decades that ranges."""
    firsts = np.arange(0, max(kicks.shape[1] - _QUIET_STEPS, 0) + 1, _QUIET_STEPS)
    stretches = np.add.reduceat(kicks**2, firsts, axis=1) / np.diff(firsts, append=kicks.shape[1])
    return _FLOOR * np.sqrt(np.maximum(np.quantile(stretches, 0.02, axis=1), 1e-16 * stretches.mean(axis=1)))


def law_starts(form: LawForm, points: Array, kicks: Array, seed: int) -> list[Array]:
    """A normal kick's mean size is √(2/π) G, so the law is first matched to the sizes as if they were a drift."""
    if not form.free:
        return [np.empty(0)]
    rows = np.random.default_rng(seed).permutation(points.shape[1])[:_START_SAMPLE]
    sample = Chunk(points[:, rows], points[:, rows], np.ones(len(rows)), np.abs(kicks[:, rows]) * np.sqrt(np.pi / 2))
    (start,) = scanned(form, sample, [np.empty((len(rows), 0))], np.empty(0), seed)
    # That match may pass through zero within the data, which the likelihood cannot undo.
    return list(np.unique([start, np.clip(np.where(form.linear, np.abs(start), start), *form.limits)], axis=0))


def fitted_law(form: LawForm, starts: list[Array], points: Array, kicks: Array, floor: Array) -> Law:
    noisy, names = floor > 0, [parameter.name for parameter in form.free]

    def slopes(values: Array) -> Array:
        both = 2 * form.tape(points, values)[:, None] * form.slopes_at(points, values)
        return both[noisy].transpose(0, 2, 1).reshape(-1, len(values))

    scoring = _Scoring(
        lambda values: form.tape(points, values)[noisy].ravel() ** 2,
        slopes,
        kicks[noisy].ravel() ** 2,
        np.repeat(floor[noisy] ** 2, points.shape[1]),
        np.vstack([form.limits, form.field("mean"), form.field("sd")]),
    )
    values = min(map(scoring.maximum, starts) if form.free else starts, key=scoring.deviance)
    if not np.isfinite(scoring.deviance(values)):
        raise FitError("The noise law is undefined or overflows on the data. Check its divisions and exponentials.")
    if not form.free:
        return Law(form, values, np.empty((0, 0)), floor)
    design, target = replace(scoring, dispersion=dispersion(scoring.scores(values))).rows(values)
    return Law(form, values, bounded_least_squares(design, 0 * target, (-np.inf, np.inf), [*names])[1], floor)


@dataclass(frozen=True)
class _Scoring:
    """Attributes:
    variance, slopes: from values to (n,) and (n, values).
    beliefs: for each value its lowest and highest, and its prior's mean and sd.
    """

    variance: Callable[[Array], Array]
    slopes: Callable[[Array], Array]
    squares: Array
    floor: Array | float
    beliefs: Array
    dispersion: float = 1.0

    def scores(self, values: Array) -> Array:
        return np.sqrt(np.minimum(self.squares / np.maximum(self.variance(values), self.floor), LARGEST_SQUARE))

    def deviance(self, values: Array) -> float:
        with np.errstate(all="ignore"):
            variance = np.maximum(self.variance(values), self.floor)
            prior = np.sum(((values - self.beliefs[2]) / self.beliefs[3]) ** 2)
            total = float(np.sum(capped_deviance(self.squares / variance) + np.log(variance)) + prior)
        return total if np.isfinite(total) else np.inf

    def rows(self, values: Array) -> tuple[Array, Array]:
        """The least-squares problem for a step from `values`, compressed to a triangle."""
        variance, (mean, sd) = self.variance(values), self.beliefs[2:]
        weights = (variance > self.floor) / np.maximum(variance, self.floor) / np.sqrt(2 * self.dispersion)
        excess = np.minimum(self.squares, LARGEST_SQUARE * variance) - variance
        rows = np.column_stack([self.slopes(values), excess]) * weights[:, None]
        priors = np.column_stack([np.eye(len(values)), mean - values]) / sd[:, None]
        (triangle,) = qr(np.vstack([np.nan_to_num(rows, posinf=0, neginf=0), priors]), mode="r")
        return triangle[: len(values) + 1, :-1], triangle[: len(values) + 1, -1]

    def maximum(self, values: Array, iterations: int = 60) -> Array:
        deviance = self.deviance(values)
        for _ in range(iterations if np.isfinite(deviance) else 0):
            design, target = self.rows(values)
            damped = np.vstack([design, np.diag(1e-8 * unit_columns(design)[1])])
            step = bounded_least_squares(damped, np.pad(target, (0, len(values))), self.beliefs[:2] - values, [])[0]
            trials = (np.clip(values + share * step, *self.beliefs[:2]) for share in 0.5 ** np.arange(20))
            better = next(((trial, score) for trial in trials if (score := self.deviance(trial)) < deviance), None)
            gain, (values, deviance) = deviance - better[1] if better else 0, better or (values, deviance)
            if gain < _SETTLED:
                break
        return values


@dataclass(frozen=True)
class _Polynomial:
    """The `Variance` of one state's kicks."""

    columns: Array
    squares: Array
    floor: float

    def constant(self) -> Trial:
        support = np.arange(self.columns.shape[1]) == 0
        return self.refit(None, support, np.array([[self.squares.mean()]]))

    def linearised(self, trial: Trial) -> tuple[Array, Array, Array]:
        design, target = self._scoring(self.columns).rows(trial.coefficients)
        return design, np.empty((len(design), 0)), target + design @ trial.coefficients

    def refit(self, _: Trial | None, support: Array, starts: Array) -> Trial:
        scoring, coefficients = self._scoring(self.columns[:, support]), np.zeros(len(support))
        coefficients[support] = values = scoring.maximum(min(starts, key=scoring.deviance))
        return Trial(coefficients, scoring.deviance(values), dispersion(scoring.scores(values)))

    def _scoring(self, columns: Array) -> _Scoring:
        flat = np.tile([[-np.inf], [np.inf], [0], [np.inf]], columns.shape[1])
        return _Scoring(columns.dot, lambda _: columns, self.squares, self.floor, flat)
