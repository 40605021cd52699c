"""Maximise the filter's likelihood for one form of the drift, by Fisher scoring."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.filtering.guess import Guess
from hybridsde.inference.filtering.likelihood import Likelihood, Quadratic
from hybridsde.inference.problem import Problem
from hybridsde.inference.selection.search import unit_columns
from hybridsde.inference.solution import bounded_least_squares
from hybridsde.model.equations import Drift

_SETTLED = 0.02  # in −2 ln L
_NOISE_FACTOR = 20  # the most that a variance changes in one step
_NOISE_RIDGE = 1e-3  # holds a noise number that the data says nothing about
_FALLBACKS = [(0, 0.5), (0, 0.2), (0, 0.05), (1e-3, 1), (1e-2, 1), (0.1, 1), (1, 1), (10, 1)]  # damping, length


class Optimum(NamedTuple):
    """`quadratic` includes the priors, and `criterion` also the terms' penalties."""

    guess: Guess
    quadratic: Quadratic
    criterion: float
    settled: bool


@dataclass(frozen=True)
class Scorer:
    """Attributes:
    floors: the least of each variance among the noise numbers.
    ridge: as in a `Selection`.
    """

    problem: Problem
    likelihood: Likelihood
    floors: Array
    ridge: Array | None = None

    @property
    def count(self) -> int:
        return max(int(self.likelihood.scored.any(axis=1).sum()), 2)

    def penalty(self, support: Array) -> float:
        return float((support * self.problem.library.penalties(self.count)).sum())

    def with_support(self, guess: Guess, support: Array, drift: Drift | None = None) -> Guess:
        """New terms start at zero. `drift` may give the support's drift if it is already made."""
        if np.array_equal(support, guess.support):
            return guess
        values = np.append(guess.values[: len(self.problem.known.free)], guess.coefficients[support])
        drift = drift or Drift(self.problem.known, self.problem.library.chosen(support))
        return replace(guess, drift=drift, support=support, values=values)

    def deviances(self, guesses: list[Guess]) -> Array:
        return self.likelihood.deviances(guesses) + [self.prior_deviance(guess) for guess in guesses]

    def prior_deviance(self, guess: Guess) -> float:
        return float(np.sum(self._priors(guess)[1] ** 2))

    def quadratic(self, guess: Guess) -> Quadratic:
        """With a row for each prior."""
        found, (weights, pulls) = self.likelihood.quadratic(guess), self._priors(guess)
        design = np.vstack([found.design, np.diag(weights)[weights > 0]])
        return Quadratic(found.deviance + pulls @ pulls, design, np.append(found.target, pulls[weights > 0]))

    def _priors(self, guess: Guess) -> tuple[Array, Array]:
        """For each entry of a step: the weight of its prior, and the weighted step to that prior's mean."""
        known, law, terms = self.problem.known, guess.form.law, int(guess.support.sum())
        ridge = np.zeros(terms) if self.ridge is None else self.ridge[guess.support]
        weights = np.concatenate([1 / known.field("sd"), ridge, np.full(len(guess.noise), _NOISE_RIDGE)])
        steps = np.pad(np.pad(known.field("mean"), (0, terms)) - guess.values, (0, len(guess.noise)))
        if law:
            stated, last = np.isfinite(law.form.field("sd")), slice(guess.size - len(law.values), None)
            weights[last] = np.where(stated, law.errors / law.form.field("sd"), _NOISE_RIDGE)
            steps[last] = stated * (law.form.field("mean") - guess.form.law_values(guess.noise)) / law.errors
        return weights, weights * steps

    def step(self, guess: Guess, quadratic: Quadratic, damping: float = 0.0) -> Array:
        """To the minimum of the quadratic within the bounds, with Levenberg–Marquardt damping."""
        lengths = unit_columns(quadratic.design)[1]
        design = np.vstack([quadratic.design, np.diag(max(damping, 1e-8) * lengths)])
        low, high = np.full(len(guess.noise), -0.5), np.full(len(guess.noise), 0.5)
        variances = slice(len(self.floors))
        least = np.clip(self.floors, guess.noise[variances] / _NOISE_FACTOR, guess.noise[variances])
        low[variances] = (least - guess.noise[variances]) / guess.noise_units[variances]
        high[variances] = _NOISE_FACTOR - 1
        if law := guess.form.law:
            low[variances.stop :], high[variances.stop :] = (
                law.form.limits - guess.form.law_values(guess.noise)
            ) / law.errors
        limits = np.hstack([guess.drift.limits - guess.values, [low, high]])
        return bounded_least_squares(design, np.pad(quadratic.target, (0, guess.size)), limits, [])[0]

    def maximise(self, guess: Guess, iterations: int = 60, give_up_above: float = np.inf) -> Optimum:
        """It stops early once the criterion has no prospect of getting below `give_up_above`."""
        quadratic, penalty, settled = self.quadratic(guess), self.penalty(guess.support), False
        for _ in range(iterations if np.isfinite(quadratic.deviance) else 0):
            step = self.step(guess, quadratic)
            promise = quadratic.target @ quadratic.target - np.sum((quadratic.design @ step - quadratic.target) ** 2)
            if (settled := promise < _SETTLED) or quadratic.deviance + penalty - 10 * promise > give_up_above:
                break
            trial = guess.moved(step)
            after = self.quadratic(trial)
            if after.deviance > quadratic.deviance - promise / 4:
                others = [guess.moved(length * self.step(guess, quadratic, damping)) for damping, length in _FALLBACKS]
                deviances = self.deviances(others)
                if deviances.min() < after.deviance:
                    trial = others[int(np.argmin(deviances))]
                    after = self.quadratic(trial)
            gain = quadratic.deviance - after.deviance
            if gain > 0:
                guess, quadratic = trial, after
            if settled := gain < _SETTLED / 4:
                break
        return Optimum(guess, quadratic, quadratic.deviance + penalty, bool(settled))
