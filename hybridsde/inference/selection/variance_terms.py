"""Select the terms of one state's variance: search a quadratic approximation, and confirm on the likelihood."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.least_squares import outside, span, unit_columns
from hybridsde.inference.library import Library
from hybridsde.inference.subsets import Candidates, search

_ROUNDS = 10
_PROPOSALS = 4
_POSITIVE = 0.98  # of the data: a variance may touch zero, but not switch the noise off
_BURST = 50  # steps


class Trial(NamedTuple):
    """A coefficient for every candidate, zero if it is out; −2 ln L; and whatever the likelihood keeps of the fit."""

    coefficients: Array
    deviance: float
    dispersion: float
    fitted: Any = None


class Variance(Protocol):
    """A model of the noise's variance, as the selection of its terms sees it."""

    def linearised(self, trial: Trial) -> tuple[Array, Array, Array]:
        """Linearise −2 ln L near `trial` as least squares.

        Returns the columns of the coefficients, those of the other values, and a target.
        """

    def refit(self, trial: Trial, support: Array, starts: Array) -> Trial:
        """Fit `support` from the best of the rows of `starts`, which hold its coefficients."""


def dispersion(scores: Array) -> float:
    """Estimate the factor by which sums of squared standardised residuals vary more than independent normal ones.

    Heavy tails and bursts make a variance less certain by this factor: it divides evidence, and multiplies covariances.
    """
    squares = scores.T[np.isfinite(scores.T)] ** 2
    squares /= squares.mean()
    sums = squares[: len(squares) // _BURST * _BURST].reshape(-1, _BURST).sum(axis=1)
    bursts = sums.var() / _BURST * (1 - 3 * np.sqrt(2 / len(sums))) if len(sums) > 1 else 0  # at the least
    return float(max(squares.var(), bursts, 2) / 2)


def select_variance(variance: Variance, best: Trial, library: Library, columns: Array, count: int) -> Trial:
    """Select the terms of one state's variance, starting from `best`.

    `columns` (points, candidates) holds the candidates at points that stand for the `count` steps.
    """
    penalties, tried = library.penalties(count), {(best.coefficients != 0).tobytes()}
    for _ in range(_ROUNDS):
        design, given, target = variance.linearised(best)
        scale = np.sqrt(best.dispersion)
        scores = search(Candidates(design, penalties, library.degrees, given), target / scale, lambda misfit: misfit)
        for subset in sorted(filter(None, scores), key=scores.__getitem__)[:_PROPOSALS]:
            support = np.isin(range(len(penalties)), list(subset))
            if support.tobytes() in tried:
                continue
            tried.add(support.tobytes())
            wanted = _solved(design[:, support], given, target)
            found = variance.refit(best, support, _starts(wanted, columns[:, support], columns @ best.coefficients))
            gain = (best.deviance - found.deviance) / min(best.dispersion, found.dispersion)
            is_positive = np.mean(columns @ found.coefficients > 0) > _POSITIVE
            if is_positive and gain > penalties @ support - penalties @ (best.coefficients != 0):
                best = found
                break
        else:
            break
    return best


def _solved(design: Array, given: Array, target: Array) -> Array:
    unit, lengths = unit_columns(outside(span(given), design))
    return np.linalg.lstsq(unit, target)[0] / lengths


def _starts(wanted: Array, columns: Array, present: Array) -> Array:
    """Make starts that blend `wanted` with terms of one sign, since `wanted` may make the variance negative."""
    signs = 1.0 * (np.quantile(columns, 0.01, axis=0) >= 0) - (np.quantile(columns, 0.99, axis=0) <= 0)
    safe = signs * np.abs(present).mean() / np.abs(columns).mean(axis=0) / max(np.count_nonzero(signs), 1)
    return wanted + np.outer([0, 0.02, 0.1, 0.3, 1] if signs.any() else [0], safe - wanted)
