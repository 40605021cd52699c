"""Checks that the residuals are the independent normal noise that the model takes them for.

Like all checks, each asks for an effect that is both beyond chance and large enough to matter.
"""

from collections.abc import Iterator

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.special import chdtrc

from hybridsde.analysis.diagnostics.steps import Steps
from hybridsde.analysis.finding import Finding
from hybridsde.arrays import Array
from hybridsde.inference.residuals import lag_correlations
from hybridsde.inference.selection.variance_terms import dispersion
from hybridsde.model.model import Model

CHANCE = 1e-4  # of a false finding, in one check of a whole fit
_CORRELATED = 0.1
_MEMORY, _LINGERING = 20, 2.0  # steps, and the factor by which a sum of that many varies too much
_BINS, _UNEVEN = 6, 1.5  # the ratio of the largest G to the smallest
_NEIGHBOURS, _JUMP, _JUMP_SHARE = 51, 5.5, 1e-3
_OUTLYING = 8  # standard deviations
_OTHER_LEVEL = 1.3
_DOMINANT = 0.1
_LISTED = 5


def correlated(model: Model, steps: Steps, is_filtered: bool) -> Iterator[Finding]:
    scores = np.array([np.clip(_normalised(row), -4, 4) for row in steps.scores])  # an outlier is another finding
    (correlations, error), ratios = lag_correlations(scores, steps.rows), list(map(variance_ratio, scores))
    worst, slowest = int(np.argmax(np.abs(correlations))), int(np.argmax(ratios))
    if abs(correlations[worst]) > max(_CORRELATED, 4 * error):
        seen = f"correlate from one step to the next ({correlations[worst]:+.2f})"
    elif ratios[slowest] > max(_LINGERING, 1 + 6 * error * np.sqrt(2 * _MEMORY)):
        worst, seen = (
            slowest,
            f"correlate over many steps (sums of {_MEMORY} vary {ratios[slowest]:.1f} times too much)",
        )
    else:
        return
    cause = "memory, smoothed data, or a missing term or state. Try order=2, hidden states, or every tenth row"
    if correlations[worst] < -_CORRELATED and not is_filtered:
        cause = "measurement error. Try likelihood=filter"
    yield Finding(
        "correlated_residuals",
        f"The residuals of {model.variables.states[worst]!r} {seen}, so the model and its errors may be wrong. "
        f"That suggests {cause}.",
    )


def variance_ratio(scores: Array) -> float:
    """How much more sums of consecutive scores vary than those of independent ones."""
    scores = scores[np.isfinite(scores)]
    sums = scores[: len(scores) // _MEMORY * _MEMORY].reshape(-1, _MEMORY).sum(axis=1)
    return float(sums.var() / _MEMORY / scores.var()) if len(sums) > 1 and scores.var() > 0 else 1.0


def noise_level(model: Model, steps: Steps, is_filtered: bool) -> Iterator[Finding]:
    """A fitted G suits its own data by construction. A fixed law need not, nor need other data."""
    for name, scores in zip(model.variables.measured, steps.scores, strict=True):
        if len(scores := scores[np.isfinite(scores)]) < 2 or not scores.any():
            continue
        # With and without the outliers, whichever is nearer to 1.
        sizes = np.sqrt(np.mean(scores**2)), np.abs(scores).sum() / np.abs(_normalised(scores)).sum()
        size, least = float(np.clip(1, min(sizes), max(sizes))), max(_OTHER_LEVEL, np.exp(4 / np.sqrt(len(scores))))
        if size > least or size < 1 / least:
            yield Finding(
                "noise_level",
                f"The residuals of {name!r} are {size:.2g} times the model's noise, so its bands are too "
                f"{'narrow' if size > 1 else 'wide'}. Leave the noise's size free, or fit this data anew.",
                serious=size > 1 or not is_filtered,  # the filter never assumes less than a floor
            )
            return


def uneven_noise(model: Model, steps: Steps) -> Iterator[Finding]:
    found, names = [], model.variables.names
    bins = [quantile_bins(values, _BINS) for values in steps.points]
    for state, scores in enumerate(steps.scores):
        if (seen := np.isfinite(scores)).sum() < 20 * _BINS:
            continue
        squares = np.clip(_normalised(scores[seen]) ** 2, 1e-4, 16)
        for name, places in zip(names, bins, strict=True):
            ratio, chance = _unevenness(squares, places[seen])
            if ratio > _UNEVEN and chance < CHANCE / (len(names) * len(steps.scores)):
                found.append((name != "t", ratio, names[state], name))
    if found:
        _, ratio, state_name, name = max(found)
        law = "another law under noise=" if model.equations.noise.law else "noise=state, or a law of your own"
        yield Finding(
            "state_dependent_noise",
            f"The noise of {state_name!r} changes with {name!r} by a factor of {ratio:.1f} that the model lacks, so "
            f"standard errors and bands are too narrow in places. Try {law}{' that uses t' * (name == 't')}.",
        )


def _unevenness(squares: Array, places: Array) -> tuple[float, float]:
    """The ratio of the largest RMS in a bin to the smallest, and the chance of such bins under even noise."""
    counts = np.bincount(places)
    means, full = np.bincount(places, squares) / np.maximum(counts, 1), counts > 10
    if (ratio := np.sqrt(means[full].max() / means[full].min())) <= _UNEVEN:
        return ratio, 1.0
    spread = 2 * dispersion(np.sqrt(squares / means[places]))  # within the bins, since the dependence itself adds to it
    return ratio, chdtrc(full.sum() - 1, counts[full] @ np.log(means[full] / squares.mean()) ** 2 / spread)


def heavy_tails(model: Model, steps: Steps) -> Iterator[Finding]:
    """A residual is judged beside its neighbours, so that noise which swells and fades does not count."""
    sizes = np.array([_beside_neighbours(scores) for scores in steps.scores])
    state = int(np.argmax(sizes.max(axis=1)))
    jumps, is_outlier = np.flatnonzero(sizes[state] > _JUMP), sizes.max() > _OUTLYING
    if not (is_outlier or len(jumps) >= max(3, _JUMP_SHARE * sizes.shape[1])):
        return
    times = ", ".join(f"{t:.6g}" for t in steps.t[jumps[np.argsort(-sizes[state, jumps])[:_LISTED]]])
    more = f" and {len(jumps) - _LISTED} more times" * (len(jumps) > _LISTED)
    yield Finding(
        "heavy_tails",
        f"{model.variables.states[state]!r} jumps by up to {sizes.max():.0f} standard deviations, at t = {times}"
        f"{more}. Such values can decide the whole fit, and the bands leave them out. If they are outliers or codes "
        "for a missing value, replace them by NaN.",
    )


def is_dominated(steps: Steps) -> bool:
    """Whether one step holds so much of the residuals that nothing else about the fit can be judged."""
    squares = np.nan_to_num(steps.scores) ** 2
    return bool(np.any(squares.max(axis=1) > _DOMINANT * squares.sum(axis=1)))


def quantile_bins(values: Array, count: int) -> Array:
    """For each value, which of about equally full bins it falls in."""
    sample = np.sort(values[:: len(values) // 2000 + 1])
    return np.searchsorted(sample[np.arange(1, count) * len(sample) // count], values)


def _normalised(scores: Array) -> Array:
    """Over a standard deviation that a few outliers cannot inflate."""
    squares = scores[np.isfinite(scores)] ** 2
    if not squares.any():
        return scores
    variance = squares.mean()
    for _ in range(12):
        variance, before = np.minimum(squares, 25 * variance).mean(), variance
        if variance > 0.9 * before:
            break
    return scores / np.sqrt(variance)


def _beside_neighbours(scores: Array) -> Array:
    seen, sizes = np.isfinite(scores), np.zeros(len(scores))
    squares = _normalised(scores[seen]) ** 2
    if len(squares):
        local = np.maximum(uniform_filter1d(np.minimum(squares, 16), _NEIGHBOURS), 1)
        local = np.maximum(uniform_filter1d(np.minimum(squares, 9 * local), _NEIGHBOURS), 1)
        sizes[seen] = np.sqrt(squares / local)
    return sizes
