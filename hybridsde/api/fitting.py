"""`fit`: from a series and options to a `Fit`."""

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hybridsde.api.estimation import estimate, physics_doubts
from hybridsde.api.options import Options
from hybridsde.api.record import Record
from hybridsde.api.result import Fit
from hybridsde.api.run_folder import RunFolder
from hybridsde.data.checks import require_learnable
from hybridsde.data.run import Run, runs_of
from hybridsde.data.series import Series
from hybridsde.errors import DataError, doubt
from hybridsde.model.equations import Equations
from hybridsde.model.model import Model
from hybridsde.sparse.problem import Estimate

if TYPE_CHECKING:
    from hybridsde.training.train import Trained


def fit(series: Series, **options: Any) -> Fit:
    """Learn dh = [γ ∘ r(h, u, t) + C Θ(h, u, t) + f_θ(h, u)] dt + G dW from `series`.

    Keyword Args:
        model: `sparse` selects terms, `neural` trains a Bayesian network, and `hybrid` does one and then the
            other, each on top of any physics. `physics` fits the physics alone.
        physics: an `hs.Physics`.
        degree, terms: the candidates: monomials up to this degree, and a list of more terms.
        keep, forbid: `{state: [terms]}` forced in or out.
        likelihood: `auto`, `euler` or `trapezoid`.
        select: `search`, `threshold` or `none`.
        threshold: the cut of `select="threshold"`; tuned unless given.
        noise: the form of G: `diagonal`, `scalar` or `full`.
        objective, rollout: `pac_bayes` or `empirical_bayes`; `marginal` or `sampled`.
        solver: `builtin`, `torchsde`, or a mapping with torchsde's `method` and `adjoint`.
        network, trainer: mappings of `width`, `depth` and `time`; of the arguments of Lightning's Trainer.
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
    runs = runs_of(series, series.names, list(series.inputs))
    if options.is_trained:
        model, training, scored, doubts = _trained(found.equations, runs, options, folder)
    else:
        model, training, doubts = Model(found.equations), None, found.doubts
        scored = [(run, slice(0, len(run))) for run in runs]
    doubts += physics_doubts(model.equations, options)
    result = Fit(model, _record(series, options, found, training, doubts))
    if folder:
        folder.finish(result, found.selection.path, scored)
    for message in doubts:
        doubt(message)
    return result


def _trained(equations: Equations, runs: list[Run], options: Options, folder: RunFolder | None) -> "Trained":
    """`neural` too starts from a sparse fit, which sets the step and the physics, and then drops its terms."""
    from hybridsde.training.train import Recipe, train  # Lightning is slow to import

    recipe = Recipe(**{field.name: getattr(options, field.name) for field in fields(Recipe)})
    start = equations if options.has_terms else equations.without_terms()
    return train(start, runs, recipe, options.has_terms, folder.begin() if folder else None)


def _record(
    series: Series, options: Options, found: Estimate, training: dict[str, Any] | None, doubts: tuple[str, ...]
) -> Record:
    first = series.values[0]
    return Record(
        model=options.model,
        likelihood=found.likelihood,
        reason=found.reason,
        count=found.count,
        log_likelihood=-found.deviance / 2,
        criterion=found.criterion,
        threshold=found.selection.threshold,
        doubts=list(doubts),
        sampling_step=float(np.median(np.concatenate([np.diff(t) for t in series.t]))),
        start_time=float(series.t[0][0]),
        start=np.nan_to_num(first[np.argmax(~np.isnan(first), axis=0), range(first.shape[1])]).tolist(),
        training=training,
    )
