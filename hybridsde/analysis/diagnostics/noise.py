"""Checks of the noise's size: overall, along each variable, between states, and among runs."""

from collections.abc import Iterator

import numpy as np
from scipy.special import chdtrc

from hybridsde.analysis.diagnostics.statistics import CHANCE, normalised, quantile_bins
from hybridsde.analysis.diagnostics.subject import Subject
from hybridsde.analysis.finding import Finding
from hybridsde.arrays import Array
from hybridsde.inference.selection.variance_terms import dispersion

_BINS, _UNEVEN = 6, 1.5  # the ratio of the largest G to the smallest
_OTHER_LEVEL = 1.3
_CORRELATED = 0.3  # at which the sd of a sum or a difference is a fifth off


def noise_level(subject: Subject) -> Iterator[Finding]:
    """Check the residuals' size. A fitted G suits its own data, but a fixed law need not, nor need other data."""
    for name, residuals in zip(subject.measured, subject.steps.standardized, strict=True):
        if len(residuals := residuals[np.isfinite(residuals)]) < 2 or not residuals.any():
            continue
        # With and without the outliers, whichever is nearer to 1.
        sizes = np.sqrt(np.mean(residuals**2)), np.abs(residuals).sum() / np.abs(normalised(residuals)).sum()
        size = float(np.clip(1, min(sizes), max(sizes)))
        least = max(_OTHER_LEVEL, np.exp(4 / np.sqrt(len(residuals))))
        if size > least or size < 1 / least:
            yield Finding(
                "noise_level",
                f"The residuals of {name!r} are {size:.2g} times the model's noise, so its bands are too "
                f"{'narrow' if size > 1 else 'wide'}. Leave the noise's size free, or fit this data anew.",
                serious=size > 1 or not subject.is_filtered,  # the filter never assumes less than a floor
            )
            return


def uneven_noise(subject: Subject) -> Iterator[Finding]:
    """Compare the residuals' size among bins of each variable, and among runs. The likeliest cause is reported."""
    found, names, steps = [], subject.variables.names, subject.steps
    groupings = [quantile_bins(values, _BINS) for values in steps.points]
    groupings += [subject.run_of_step] * (len(subject.runs) > 1)
    for column, residuals in enumerate(steps.standardized):
        if (seen := np.isfinite(residuals)).sum() < 10 * _BINS:
            continue
        squares = np.clip(normalised(residuals[seen]) ** 2, 1e-4, 16)
        for along, groups in enumerate(groupings):
            ratio, chance, gain = _unevenness(squares, groups[seen], by_extremes=along < len(names))
            if ratio > _UNEVEN and chance < CHANCE / (len(groupings) * len(steps.standardized)):
                # A state that moves with time explains nearly as much as time does, and is the likelier cause.
                found.append((gain / (2 if along == len(names) - 1 else 1), ratio, column, along))
    if not found:
        return
    _, ratio, column, along = max(found)
    name = subject.measured[column]
    if along == len(names):
        yield Finding(
            "runs_differ",
            f"The noise of {name!r} differs among the runs by a factor of {ratio:.1f}, so the bands are too narrow "
            f"for some and too wide for others. {_remedy_for_runs(subject, column)}.",
        )
        return
    yield Finding(
        "state_dependent_noise",
        f"The noise of {name!r} changes with {names[along]!r} by a factor of {ratio:.1f} that the model lacks, so "
        f"standard errors and bands are too narrow in places. {_remedy(subject, column, along)}.",
    )


def _remedy_for_runs(subject: Subject, column: int) -> str:
    state, space = subject.driven_state(column), subject.model.space
    names = [] if state is None else [f"G[{subject.variables.states[state]}]", "G"]
    if subject.steps.measurement_share[column] > 0.5:
        names = [f"measurement_sd[{subject.measured[column]}]"]
    remedies = [{"vary": [name]} for name in names if name in space.names]
    return subject.advisor.advise(*remedies, otherwise="Fit each run alone")


def _remedy(subject: Subject, column: int, along: int) -> str:
    """Blame the sensor if most of a residual is its error, and that grows with what it reads; else the noise law."""
    steps, noise, advise = subject.steps, subject.model.noise, subject.advisor.advise
    look = "Look for a fault of the equations or of the sensor there"
    if steps.measurement_share[column] > 0.5:
        # The row before stands for the level, since it owes nothing to this row's error.
        level, squares = np.abs(subject.column(column)[steps.rows - 1]), steps.standardized[column] ** 2
        is_high = level > np.nanmedian(level)
        families = ["poisson", "negative_binomial"] if subject.is_counts(column) else ["proportional"]
        remedies = subject.other_errors(column, *families)
        if remedies and np.nanmean(squares[is_high]) > np.nanmean(squares[~is_high]):
            return advise(*remedies, otherwise=look)
    if subject.options.get("noise") == "none" or not subject.advisor.accepts({"noise": "state"}):
        return look
    own_law = f"Write a noise law that follows {subject.variables.names[along]!r}"
    # A selected law neither reads the time, nor keeps a correlation between the states.
    is_selectable = noise.is_constant and noise.structure != "full" and subject.variables.names[along] != "t"
    return advise({"noise": "state"}, otherwise=own_law) if is_selectable else own_law


def _unevenness(squares: Array, groups: Array, by_extremes: bool) -> tuple[float, float, float]:
    """Run Bartlett's test of the groups' variances.

    It returns the ratio of a large RMS among the groups to a small one, the p-value, and the gain in AIC.
    The ratio is of the extremes; or, as suits many small groups, it spans two sds of what is beyond chance.
    """
    counts = np.bincount(groups)
    means, full = np.bincount(groups, squares) / np.maximum(counts, 1), counts > (10 if by_extremes else 3)
    if full.sum() < 2 or (ratio := np.sqrt(means[full].max() / means[full].min())) <= _UNEVEN:
        return 1.0, 1.0, 0.0
    spread = 2 * dispersion(np.sqrt(squares / means[groups]))  # within the groups, since their difference adds to it
    logs = np.log(means[full] / np.average(means[full], weights=counts[full]))
    statistic = -2 * counts[full] @ logs / spread / (1 + np.mean(1 / counts[full]))  # Bartlett's
    if not by_extremes:
        ratio = min(ratio, np.exp(np.sqrt(max(logs.var(ddof=1) - np.mean(spread / counts[full]), 0))))
    return float(ratio), float(chdtrc(full.sum() - 1, statistic)), float(statistic - 2 * full.sum())


def correlated_noise(subject: Subject) -> Iterator[Finding]:
    """Check that the columns' residuals correlate no more than the model expects."""
    whitened = np.array([np.clip(normalised(row), -4, 4) for row in subject.steps.whitened])
    if len(whitened) < 2:
        return
    seen, filled = np.isfinite(whitened).astype(float), np.nan_to_num(whitened)
    products, squares = filled @ filled.T, filled**2 @ seen.T
    correlations = np.tril(np.nan_to_num(products / np.sqrt(squares * squares.T)), -1)
    evidence = np.nan_to_num(products**2 / (filled**2 @ filled.T**2))
    correlations[chdtrc(1, evidence) > CHANCE / (len(whitened) * (len(whitened) - 1) / 2)] = 0
    j, i = np.unravel_index(np.argmax(np.abs(correlations)), correlations.shape)
    if abs(correlation := correlations[j, i]) > _CORRELATED:
        remedy = "Write a noise law in which they share a source, as in a*x*dW_1 and b*y*dW_1 + c*y*dW_2"
        if subject.model.noise.is_constant and subject.options.get("noise") != "none":
            remedy = subject.advisor.advise({"noise": "full"}, otherwise=remedy)
        yield Finding(
            "correlated_noise",
            f"The noises of {subject.measured[i]!r} and {subject.measured[j]!r} correlate by {correlation:+.2f}, which "
            f"the model lacks. Simulations make their {'difference' if correlation > 0 else 'sum'} "
            f"{1 / np.sqrt(max(1 - abs(correlation), 1e-4)):.1f} times too noisy. {remedy}.",
        )
