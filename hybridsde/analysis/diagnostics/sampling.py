"""The check that the data is long enough, and fine enough, to show a drift."""

from collections.abc import Iterator

import numpy as np

from hybridsde.analysis.diagnostics.regression import DriftRegression
from hybridsde.analysis.finding import Finding
from hybridsde.arrays import Array
from hybridsde.data.grid import typical_step
from hybridsde.inference.least_squares import outside, span

_CLEAR = 9  # in −2 ln L
_FIRST_ROWS = 500
_HORIZON = 50  # steps
_ENOUGH = 50  # relaxation times, which give the rate to a fifth
_HARMFUL = 1.0  # relaxations within that horizon, over which a random walk's band is half as wide again


def too_short(regression: DriftRegression) -> Iterator[Finding]:
    """Find rows too far apart to be related, or a state without terms that may yet relax within a short forecast."""
    subject, name = regression.subject, regression.name
    has_no_drift = not regression.drift.any() or np.ptp(subject.steps.drift[regression.state]) == 0
    if name in subject.measured:
        steps, seen = subject.steps, regression.weights > 0
        previous, values = subject.column(subject.measured.index(name))[[steps.rows - 1, steps.rows]]
        seen &= ~np.isnan(values)
        known = np.array([previous, steps.points[regression.state], steps.drift[regression.state]])[:, seen]
        # The first rows mostly settle it, and spare sorting the rest.
        sizes, values = (_FIRST_ROWS, None), values[seen]
        # On white noise the filter's state is a running mean, which tends to lie opposite the later values.
        cues = list(zip(known, (-1, 0, -1), strict=True))
        gains = (_gain_over_white_noise(row[:size], values[:size], least) for size in sizes for row, least in cues)
        if (count := int(seen.sum())) > (2 if has_no_drift else 200) and not any(gain > _CLEAR for gain in gains):
            yield Finding(
                "too_short",
                f"Consecutive values of {name!r} are unrelated, as far as {count:,} steps can tell. The data cannot "
                "show its drift, nor tell its noise from measurement error. Sample at least five times as often.",
            )
            return
    if not has_no_drift or subject.variables.order == 2 or subject.options.get("model") == "physics":
        return
    values = np.nan_to_num(subject.steps.points[regression.state])
    column = outside(span(regression.weights[:, None]), (values - values.mean()) * regression.weights)
    information, step = column @ column, typical_step(np.diff(subject.steps.t))
    fastest = (2 * np.sqrt(information) - column @ regression.residuals) / max(information, 1e-300)
    if fastest * step * _HORIZON > _HARMFUL:
        time = float(f"{1 / fastest:.2g}")
        advice = subject.advisor.advise({"keep": {name: ["1", name]}}, otherwise="Add that to the physics")
        yield Finding(
            "too_short",
            f"No drift that depends on {name!r} was found, but the data is too short to rule one out: it may relax "
            f"within a time of {time:g}. Record for at least {_ENOUGH * time:g} in all. {advice}, if you "
            "know that it relaxes.",
            serious=False,
        )


def _gain_over_white_noise(known: Array, values: Array, least: float) -> float:
    """Return the −2 ln L that a regression of `values` on what was `known` before each of them gains.

    It is a regression of ranks, so that neither an outlier nor a skewed scale can hide a relation. A correlation below
    `least` counts as that.
    """
    ranks = np.array([np.searchsorted(np.sort(each), each) for each in (known, values)])
    return float(-len(values) * np.log1p(-(max(np.nan_to_num(np.corrcoef(ranks)[0, 1]), least) ** 2)))
