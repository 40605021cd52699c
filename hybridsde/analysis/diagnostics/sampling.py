"""The check that the data is long enough, and fine enough, to show a drift."""

from collections.abc import Iterator

import numpy as np

from hybridsde.analysis.diagnostics.regression import DriftRegression
from hybridsde.analysis.diagnostics.replicas import autocorrelations
from hybridsde.analysis.finding import Finding
from hybridsde.inference.least_squares import outside, span

_HORIZON = 50  # steps
_ENOUGH = 50  # relaxation times, which give the rate to a fifth
_HARMFUL = 1.0  # relaxations within that horizon, over which a random walk's band is half as wide again


def too_short(regression: DriftRegression) -> Iterator[Finding]:
    """Find rows too far apart to be related, or a state without terms that may yet relax within a short forecast."""
    subject, name = regression.subject, regression.name
    has_no_drift = not regression.drift.any() or np.ptp(subject.steps.drift[regression.state]) == 0
    if name in subject.measured and not subject.variables.inputs:
        stretches = [run.values[None, :20_000, subject.measured.index(name)] for run in subject.runs[:200]]
        count = sum(int(np.isfinite(rows).sum()) for rows in stretches)
        pairs = sum(int(np.isfinite(np.diff(rows)).sum()) for rows in stretches)
        correlation = np.abs(autocorrelations(stretches, 4)[0, 1:]).max() * count / max(pairs, 1)
        if pairs > count / 2 and correlation < 3 / np.sqrt(pairs) and (has_no_drift or pairs > 200):
            yield Finding(
                "too_short",
                f"Consecutive values of {name!r} are unrelated, as far as {count:,} rows can tell. The data cannot "
                "show its drift, nor tell its noise from measurement error. Sample at least five times as often.",
            )
            return
    if not has_no_drift or subject.variables.order == 2 or subject.options.get("model") == "physics":
        return
    values = np.nan_to_num(subject.steps.points[regression.state])
    column = outside(span(regression.weights[:, None]), (values - values.mean()) * regression.weights)
    information, step = column @ column, np.median(np.abs(np.diff(subject.steps.t)))
    fastest = (2 * np.sqrt(information) - column @ regression.residuals) / max(information, 1e-300)
    if fastest * step * _HORIZON > _HARMFUL:
        time = float(f"{1 / fastest:.2g}")
        yield Finding(
            "too_short",
            f"No drift that depends on {name!r} was found, but the data is too short to rule one out: it may relax "
            f"within a time of {time:g}. Record for at least {_ENOUGH * time:g} in all. If you know that it "
            f"relaxes, try keep={ {name: ['1', name]} }.",
            serious=False,
        )
