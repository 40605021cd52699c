"""Checks for what drives a state besides the model's variables: time itself, a late input, or the run."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import sympy
from scipy import fft
from scipy.special import chdtrc, chdtri
from sympy import Expr

from hybridsde.analysis.diagnostics.regression import FEW_VARIABLES, HARMFUL, DriftRegression, Explanation, is_harmful
from hybridsde.analysis.diagnostics.statistics import CHANCE
from hybridsde.analysis.finding import Finding
from hybridsde.arrays import Array
from hybridsde.data.grid import typical_step
from hybridsde.inference.least_squares import outside, span
from hybridsde.symbolic.notation import to_text
from hybridsde.symbolic.tape import Tape

_MOST_SIGNALS = 3
_SEARCH_COST = 8  # in −2 ln L, for the best of all times of a step, or of all delays
_UNIT_ROOT_COST = 25  # a random walk mimics trends and steps; from the tails of the Dickey–Fuller family
_LONGEST_GRID = 2**20
_SPARSE, _PIECE = 5, 100  # times more rows than are sampled; steps
_NEIGHBOURS = 32  # frequencies that set the level of the spectrum beside a line
_SCREEN = 0.6  # of the hurdle
_CALENDAR = np.array([1, 7, 12, 24, 365.25, 1440, 86_400])  # days, weeks and years in the usual units of time
_DELAYS = 24
_RUNS_DIFFER = 0.25  # the sd of the drift among runs, as a share of its RMS


class _Signal(NamedTuple):
    """A function of time: in words, as terms, and as rows (k, n); with the score statistic that it must pass."""

    words: str
    terms: list[str]
    rows: Array
    hurdle: float


def time_dependence(regression: DriftRegression) -> Iterator[Explanation]:
    """Add trends, steps and periodic coefficients one at a time, while each is beyond chance."""
    if np.linalg.norm(regression.residuals) < HARMFUL / 2 * np.linalg.norm(regression.drift):
        return  # even all that is left would not matter
    found, factors = list[_Signal](), _factors(regression)
    while len(found) < _MOST_SIGNALS and (signal := _next_signal(regression, factors, found)):
        found.append(signal)
    if not found:
        return
    for k in range(len(found) - 1):  # the earlier ones were placed without the later
        found[k] = _next_signal(regression, factors, found[:k] + found[k + 1 :]) or found[k]
    columns = (np.vstack([signal.rows for signal in found]) * regression.weights).T
    gain, share = regression.effect(columns)
    if is_harmful(share, gain / len(columns)):
        terms = [term for signal in found for term in signal.terms]
        by_hand = f"Add {' and '.join(terms)} to the physics, each times a parameter"
        remedy = regression.subject.advisor.advise({"terms": terms}, otherwise=by_hand)
        message = (
            f"The drift of {regression.name!r} changes with time: it has {' and '.join(s.words for s in found)}. "
            f"Leaving that out moves the drift by about {share:.0%}. {remedy}, or give the cause as an input."
        )
        yield Explanation(Finding("time_dependence", message), gain - _SEARCH_COST * len(found), columns)


def _factors(regression: DriftRegression) -> dict[Expr, Array]:
    """Return the terms whose coefficients may follow a period, with their values at the steps.

    They are 1, the drift's own summands, and the variables about their means, since a coefficient whose mean is zero
    leaves no summand.
    """
    subject, points = regression.subject, regression.subject.steps.points
    symbols, terms = subject.variables.symbols, [sympy.S.One, *subject.summands(regression.state)[:FEW_VARIABLES]]
    for j in range(len(points) - 1) if len(points) <= FEW_VARIABLES else [regression.state]:
        if (spread := points[j].std()) > 0 and symbols[j].name not in subject.variables.hidden:
            centre = points[j].mean() * (abs(points[j].mean()) > spread / 2)
            terms.append(symbols[j] - sympy.Float(_rounded(centre, spread / 2)) if centre else symbols[j])
    terms = [term for term in dict.fromkeys(terms) if not term.has_free(symbols[-1])]
    return dict(zip(terms, np.nan_to_num(Tape(terms, symbols)(points), posinf=0, neginf=0), strict=True))


def _next_signal(regression: DriftRegression, factors: dict[Expr, Array], found: list[_Signal]) -> _Signal | None:
    """Return the signal that gains most beside those `found`, if that is beyond chance."""
    basis = regression.base
    if found:
        basis = span(np.hstack([basis, *((signal.rows * regression.weights).T for signal in found)]))
    left = outside(basis, regression.residuals)
    signals = [_trend(regression), *_step(regression, left, basis)]
    signals += [signal for factor in factors for signal in _line(regression, left, basis, factors, factor)]
    options = [(signal, (signal.rows * regression.weights).T) for signal in signals]
    gains = [np.sum((span(outside(basis, columns)).T @ left) ** 2) - signal.hurdle for signal, columns in options]
    signal, columns = options[int(np.argmax(gains))]
    return signal if max(gains) > 0 and regression.evidence(columns, basis) > signal.hurdle else None


def _unit_root_cost(regression: DriftRegression) -> float:
    return _UNIT_ROOT_COST * min(1, 15 / max(regression.relaxations, 1))


def _trend(regression: DriftRegression) -> _Signal:
    t = regression.subject.steps.points[-1]
    return _Signal("a trend", ["t"], (t - t.mean())[None], chdtri(1, CHANCE) + _unit_root_cost(regression) / 2)


def _step(regression: DriftRegression, left: Array, basis: Array) -> Iterator[_Signal]:
    """Find the best time for a step, from running sums in the order of time."""
    t = regression.subject.steps.points[-1]
    order = np.argsort(t, kind="stable")
    weights, t = regression.weights[order], t[order]
    whole = np.cumsum(weights**2)
    lengths = whole - np.sum(np.cumsum(basis[order] * weights[:, None], axis=0) ** 2, axis=1)
    inner = np.abs(np.arange(len(t)) / len(t) - 0.5) < 0.47  # at the ends a step is an outlier
    usable = np.flatnonzero(inner & (np.diff(t, append=t[-1]) > 0) & (lengths > 1e-6 * whole))
    if len(usable):
        k = usable[np.argmax(np.cumsum(left[order] * weights)[usable] ** 2 / lengths[usable])]
        time = _rounded((t[k] + t[k + 1]) / 2, (t[k + 1] - t[k]) / 4)
        rows = np.sign(regression.subject.steps.points[-1] - float(time))[None]
        term = f"sign(t + {time[1:]})" if time[0] == "-" else f"sign(t - {time})"
        hurdle = chdtri(1, CHANCE) + _SEARCH_COST + _unit_root_cost(regression)
        yield _Signal(f"a step at t = {time}", [term], rows, hurdle)


def _line(
    regression: DriftRegression, left: Array, basis: Array, factors: dict[Expr, Array], factor: Expr
) -> Iterator[_Signal]:
    """Find the frequency in the coefficient of `factor` that stands highest above its neighbours.

    The periodogram is that of the coefficient's score. Sums on a grid allow gaps, uneven steps and runs.
    """
    t, weights = regression.subject.steps.points[-1], factors[factor] * regression.weights
    weighted = left * weights
    if (step := typical_step(np.diff(t))) == 0 or (np.ptp(t) > _SPARSE * step * len(t) and _is_flat(weighted)):
        return
    places = np.rint((t - t.min()) / step).astype(int)
    grid = np.bincount(places[places < _LONGEST_GRID], weighted[places < _LONGEST_GRID])
    size = fft.next_fast_len(2 * len(grid), real=True)
    power = np.abs(fft.rfft(grid, size)) ** 2
    bands = max(len(power) // (4 * _NEIGHBOURS), 1)
    levels = np.median(power[: len(power) // bands * bands].reshape(bands, -1), axis=1) / np.log(2)
    band_of_bin = np.minimum(np.arange(len(power)) // (len(power) // bands), bands - 1)
    heights = 2 * power / np.maximum(levels, max(np.median(levels), 1e-300))[band_of_bin]
    heights[:3] = 0  # under a cycle and a half is a trend
    chance = CHANCE if factor == 1 else CHANCE / len(factors)
    hurdles, on_calendar = np.full(len(power), chdtri(2, chance / len(power))), np.rint(size * step / _CALENDAR)
    hurdles[on_calendar[on_calendar < len(power)].astype(int)] = chdtri(2, chance / len(_CALENDAR))
    # The periodogram understates a term that the drift's own terms partly mimic, so there it only screens.
    is_high = heights > hurdles * (1 if factor == 1 else _SCREEN)
    if not is_high.any():
        return
    peak = np.argmax(np.where(is_high, power, 0))
    centred, spacing = t - t.mean(), 2 * np.pi / (size * step)
    best = float(peak * spacing)
    for width in (spacing, spacing / 4, spacing / 16):
        tried = best + width * np.linspace(-1, 1, 9)
        best = tried[np.argmax([_line_gain(weights, left, basis, rate * centred) for rate in tried])]
    rate = _rounded(best, 0.01 / np.ptp(t))
    rows = factors[factor] * np.array([np.sin(float(rate) * centred), np.cos(float(rate) * centred)])
    hurdle = hurdles[peak] + (factor == 1) * _unit_root_cost(regression) / 2
    words, terms = f"a period of {2 * np.pi / best:.4g}", [f"sin({rate}*t)", f"cos({rate}*t)"]
    if factor != 1:
        text = f"({to_text(factor)})" if factor.is_Add else to_text(factor)
        words, terms = f"{words} in the coefficient of {to_text(factor)!r}", [f"{text}*{term}" for term in terms]
    yield _Signal(words, terms, rows, hurdle)


def _is_flat(values: Array) -> bool:
    """Return whether the mean spectrum of short pieces has no peak.

    It spares long data a transform of its whole span.
    """
    pieces = values[: len(values) // _PIECE * _PIECE].reshape(-1, _PIECE)
    if len(pieces) < _PIECE / 2:
        return False
    power = np.mean(np.abs(fft.rfft(pieces, 2 * _PIECE)) ** 2, axis=0)
    return bool(power.max() < np.median(power) * (1 + 5 / np.sqrt(len(pieces))))


def _line_gain(weights: Array, left: Array, basis: Array, phases: Array) -> float:
    columns = outside(basis, (np.array([np.sin(phases), np.cos(phases)]) * weights).T)
    moments = columns.T @ left
    return float(moments @ np.linalg.lstsq(columns.T @ columns, moments)[0])


def _rounded(value: float, precision: float) -> str:
    """Format the value with no more digits than `precision` needs."""
    return f"{round(value, int(np.ceil(-np.log10(precision)))):.15g}"


def delayed_input(regression: DriftRegression) -> Iterator[Explanation]:
    """Try each input as it was some rows earlier, on a coarse grid of delays and then near the best."""
    subject = regression.subject
    longest = min(max(map(len, subject.runs)) // 4, 2000)
    if not subject.variables.inputs or longest < 2:
        return
    left, steps = outside(regression.base, regression.residuals), subject.steps
    table = subject.runs[0].inputs if len(subject.runs) == 1 else np.vstack([run.inputs for run in subject.runs])
    table = np.nan_to_num(table - np.nanmean(table, axis=0)).T.copy()

    def earlier(column: int, lags: Array) -> Array:
        rows = np.maximum(steps.rows[:, None] - 1 - lags, subject.run_starts[subject.run_of_step, None])
        return table[column].take(rows) * regression.weights[:, None]

    def best_lag(column: int, lags: Array) -> int:
        columns = earlier(column, lags)
        whole, within = np.einsum("kl,kl->l", columns, columns), np.sum((regression.base.T @ columns) ** 2, axis=0)
        lengths = (1 + 1e-9) * whole - within + 1e-300
        return int(lags[np.argmax((left @ columns) ** 2 / lengths)])

    for column, name in enumerate(subject.variables.inputs):
        if name in (subject.options.get("delay") or {}):
            continue
        # An input that changes at every row shows only at its exact delay, so each short one is tried.
        coarse = np.union1d(np.arange(1, min(longest, 64)), np.geomspace(1, longest, _DELAYS).astype(int))
        lag = best_lag(column, coarse)
        lag = best_lag(column, np.unique(np.linspace(max(0.7 * lag, 1), 1.4 * lag, _DELAYS).astype(int)))
        columns = earlier(column, np.array([lag]))
        gain, share = regression.effect(columns)
        hurdle = chdtri(1, CHANCE) + _SEARCH_COST
        if is_harmful(share, gain / len(columns)) and regression.evidence(columns, regression.base) > hurdle:
            remedy = subject.advisor.advise({"delay": {name: None}}, otherwise="Shift that input in the data")
            message = (
                f"The input {name!r} acts on {regression.name!r} late, by about "
                f"{lag * typical_step(np.diff(steps.t)):.3g}. Leaving that out moves the drift by about "
                f"{share:.0%}. {remedy}."
            )
            yield Explanation(Finding("missing_drift", message), gain - _SEARCH_COST, columns)


def drift_differs_among_runs(regression: DriftRegression) -> Iterator[Explanation]:
    """Run a score test of a random effect on each fitted value, on the drift's rate, and on its level."""
    subject = regression.subject
    runs = subject.run_of_step
    counts = np.bincount(runs, regression.weights > 0)
    if np.count_nonzero(counts) < 2:
        return
    left = outside(regression.present, regression.residuals)
    # Each run is weighted by its own noise, pulled towards the common one where the run is short.
    variances = (np.bincount(runs, left**2) + 5 * np.sum(left**2) / counts.sum()) / (counts + 5)
    candidates = {"level": regression.weights, "rate": regression.drift} | regression.sensitivities
    found = []
    for name, slope in candidates.items():
        score, information = (np.bincount(runs, slope * other) / variances for other in (left, slope))
        if not information.any() or name in (subject.options.get("vary") or ()):
            continue
        score -= information * score.sum() / information.sum()
        size = information @ information / information.sum()
        freedom = information.sum() ** 2 / (information @ information)
        excess = score @ score - information.sum() + size
        shifts = np.divide(score, information, out=np.zeros_like(score), where=information > 0)
        gain, seen = float(score @ shifts), np.count_nonzero(information)
        chance = max(chdtrc(freedom, score @ score / size), chdtrc(seen - 1, gain))
        moved = max(excess, 0) / (information @ information) * (slope @ slope)
        share = np.sqrt(moved / max(regression.drift @ regression.drift, moved, 1e-300))
        if chance < CHANCE / len(candidates) and share > _RUNS_DIFFER:
            is_named = name in regression.sensitivities
            found.append((_gain_by_run(regression, slope) - 2 * seen + 4 * is_named, name, share, slope * shifts[runs]))
    if found:
        gain, name, share, column = max(found, key=lambda entry: entry[0])
        what = repr(name) if name in regression.sensitivities else f"its {name}"
        remedy = "Fit each run alone, or write the drift as physics and name the parameters that differ under vary"
        if name in subject.model.drift.known.space.names:
            remedy = subject.advisor.advise({"vary": [name]}, otherwise="Fit each run alone")
        message = (
            f"The drift of {regression.name!r} differs among the runs by about {share:.0%}, most of all in {what}. "
            f"One fit to them all describes none, and its standard errors are too small. {remedy}."
        )
        yield Explanation(Finding("runs_differ", message), gain, column[:, None])


def _gain_by_run(regression: DriftRegression, slope: Array) -> float:
    """Return the −2 ln L that a coefficient of `slope` for each run gains, with the shared values refitted."""
    runs, table = regression.subject.run_of_step, np.column_stack([regression.base, regression.residuals])
    lengths = np.maximum(np.bincount(runs, slope**2), 1e-300)
    rest = table - np.column_stack([(np.bincount(runs, slope * each) / lengths)[runs] * slope for each in table.T])
    left = outside(span(rest[:, :-1][:, np.linalg.norm(rest[:, :-1], axis=0) > 1e-6]), rest[:, -1])
    return float(regression.residuals @ regression.residuals - left @ left)
