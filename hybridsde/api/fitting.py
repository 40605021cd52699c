"""`fit`: from a series and options to a `Fit`."""

from pathlib import Path
from typing import Any

import numpy as np

from hybridsde.api.estimation import estimate
from hybridsde.api.options import Options
from hybridsde.api.record import Record
from hybridsde.api.result import Fit
from hybridsde.api.run_folder import RunFolder
from hybridsde.data.checks import require_learnable
from hybridsde.data.series import Series
from hybridsde.errors import DataError, doubt
from hybridsde.sparse.problem import Estimate


def fit(series: Series, **options: Any) -> Fit:
    """Learn dh = [γ ∘ r(h, u, t) + C Θ(h, u, t)] dt + G dW from `series`.

    Keyword Args:
        model: `sparse` selects terms, on top of any physics; `physics` fits the physics alone.
        physics: an `hs.Physics`.
        degree, terms: the candidates: monomials up to this degree, and a list of more terms.
        keep, forbid: `{state: [terms]}` forced in or out.
        likelihood: `auto`, `euler` or `trapezoid`.
        select: `search`, `threshold` or `none`.
        threshold: the cut of `select="threshold"`; tuned unless given.
        noise: the form of G: `diagonal`, `scalar` or `full`.
        seed: for every random draw.
        out, overwrite: a folder for the results, and whether they may replace another run's.

    Raises:
        DataError, ConfigError, FitError: for bad data, a bad option, and a fit that failed.
    """
    if not isinstance(series, Series):
        raise DataError(
            f"fit needs a Series, not {type(series).__name__}. Use hs.Series(values, dt=...) or hs.read(path)."
        )
    return run(series, Options.of(options))


def run(series: Series, options: Options, source: dict[str, Any] | None = None) -> Fit:
    """`source` holds the `data.*` keys that made the series, for the run folder's config."""
    require_learnable(series)
    folder = None if options.out is None else RunFolder(Path(options.out), series, options, source)
    found = estimate(series, options)
    result = Fit(found.equations, found.covariance, _record(series, options, found))
    if folder:
        folder.finish(result, found.selection.path)
    for message in found.doubts:
        doubt(message)
    return result


def _record(series: Series, options: Options, found: Estimate) -> Record:
    first = series.values[0]
    return Record(
        model=options.model,
        likelihood=found.likelihood,
        reason=found.reason,
        count=found.count,
        log_likelihood=-found.deviance / 2,
        criterion=found.criterion,
        threshold=found.selection.threshold,
        doubts=list(found.doubts),
        sampling_step=float(np.median(np.concatenate([np.diff(t) for t in series.t]))),
        start_time=float(series.t[0][0]),
        start=np.nan_to_num(first[np.argmax(~np.isnan(first), axis=0), range(first.shape[1])]).tolist(),
    )
