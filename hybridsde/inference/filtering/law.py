"""A noise law under the filter, starting from the fit with a constant G."""

from dataclasses import dataclass, replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.filtering.guess import Guess
from hybridsde.inference.filtering.scoring import Optimum, Scorer
from hybridsde.inference.law_fit import fitted_law, floor_of, law_starts
from hybridsde.inference.selection.library import Library
from hybridsde.inference.selection.variance_terms import Trial, dispersion, select_variance
from hybridsde.model.noise_law import Law, LawForm

_SAMPLE = 5000


def with_law(scorer: Scorer, constant: Guess, states: Array) -> Optimum | None:
    """`states` are the smoothed ones. None if no variance is found to depend on anything."""
    points, kicks = _rough_kicks(scorer, constant, states)
    scorer = replace(scorer, floors=scorer.floors[constant.form.measurement])
    laws, wanted = _Laws(points[:, :: points.shape[1] // _SAMPLE + 1], floor_of(kicks)), scorer.problem.law
    if isinstance(wanted, LawForm):
        start = fitted_law(wanted, law_starts(wanted, points, kicks, scorer.problem.seed), points, kicks, laws.floor)
        return scorer.maximise(laws.put(constant, wanted, start.values))
    assert isinstance(wanted, Library)
    coefficients = np.zeros(wanted.allowed.shape)
    coefficients[:, 0] = np.mean(kicks**2, axis=1)
    columns, best = np.nan_to_num(wanted.tape(laws.points)).T, constant
    for state in np.flatnonzero(laws.floor).tolist():
        polynomial = _Polynomial(scorer, laws, wanted, coefficients, state)
        first = polynomial.refit(
            Trial(coefficients[state], 0, 1, best), coefficients[state] != 0, coefficients[[state], :1]
        )
        coefficients[state], _, _, best = select_variance(polynomial, first, wanted, columns, scorer.count)
        coefficients[coefficients != 0] = best.form.law_values(best.noise)
    return scorer.maximise(best) if coefficients[:, 1:].any() else None


def _rough_kicks(scorer: Scorer, guess: Guess, states: Array) -> tuple[Array, Array]:
    """Points, and kicks from the steps of the smoothed states. Smoothing shrinks those, so they are scaled up to G."""
    track = scorer.likelihood.track
    rows = np.flatnonzero(track.substeps[1:] > 0)
    start, end = (np.column_stack([states, track.forcing])[rows + offset].T for offset in (0, 1))
    dt, points = end[-1] - start[-1], (start + end) / 2
    kicks = np.nan_to_num((end - start)[: states.shape[1]] - guess.drift(points, guess.values) * dt) / np.sqrt(dt)
    sizes = guess.form.amplitudes(guess.noise[None])[0].diagonal()
    return points, kicks * (sizes / np.sqrt(np.maximum(np.mean(kicks**2, axis=1), 1e-300)))[:, None]


@dataclass(frozen=True)
class _Laws:
    points: Array
    floor: Array

    def put(self, guess: Guess, form: LawForm, values: Array) -> Guess:
        """`guess` with this law for its process noise."""
        sizes = np.fmax(np.abs(form.tape(self.points, values)), np.maximum(self.floor, 1e-300)[:, None])
        slopes = np.nan_to_num(np.abs(form.slopes_at(self.points, values) / sizes[:, None])).sum(axis=0).mean(axis=1)
        law = Law(form, values, np.diag(0.25 / np.where(slopes > 0, slopes, 1) ** 2), self.floor)
        kept = guess.form.measurement
        noise = np.append(guess.noise[kept], values)
        return replace(guess, form=replace(guess.form, law=law), noise=noise, roughness=guess.roughness[kept])


@dataclass(frozen=True)
class _Polynomial:
    """The `Variance` of one state, beside the terms that `coefficients` give the others. Its trials keep a `Guess`."""

    scorer: Scorer
    laws: _Laws
    library: Library
    coefficients: Array
    state: int

    def linearised(self, trial: Trial) -> tuple[Array, Array, Array]:
        (guess,), own = self._guesses(trial, np.ones(len(trial.coefficients), dtype=bool), trial.coefficients[None])
        quadratic = self.scorer.quadratic(guess)
        design = np.nan_to_num(quadratic.design)
        columns = design[:, own] / guess.noise_units[own[len(guess.values) :]]
        return columns, design[:, ~own], np.nan_to_num(quadratic.target) + columns @ trial.coefficients

    def refit(self, trial: Trial, support: Array, starts: Array) -> Trial:
        guesses, own = self._guesses(trial, support, starts)
        best, coefficients = (
            self.scorer.maximise(guesses[np.argmin(self.scorer.deviances(guesses))]),
            np.zeros(len(support)),
        )
        coefficients[support] = best.guess.noise[own[len(best.guess.values) :]]
        spread = dispersion(self.scorer.likelihood.scores(best.guess)) if np.isfinite(best.criterion) else 1.0
        return Trial(coefficients, best.quadratic.deviance, spread, best.guess)

    def _guesses(self, trial: Trial, support: Array, rows: Array) -> tuple[list[Guess], Array]:
        """One for each row of coefficients of `support`; and marks for the entries of a step that these are."""
        whole, tables = self.coefficients != 0, np.tile(self.coefficients, (len(rows), 1, 1))
        whole[self.state], tables[:, self.state, support] = support, rows
        form = LawForm.of_variances(self.library.terms, whole, self.library.variables)
        guesses = [self.laws.put(trial.fitted, form, table[whole]) for table in tables]
        return guesses, np.pad(np.nonzero(whole)[0] == self.state, (guesses[0].size - whole.sum(), 0))
