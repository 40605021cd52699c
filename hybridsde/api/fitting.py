"""`fit`: from a series and options to a `Fit`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hybridsde.api.estimation import estimate, physics_doubts
from hybridsde.api.fit_info import FitInfo
from hybridsde.api.options import Options
from hybridsde.api.provenance import exactly, options_of, signature
from hybridsde.api.result import Fit
from hybridsde.api.run_folder import RunFolder
from hybridsde.arrays import Array
from hybridsde.data.checks import require_learnable
from hybridsde.data.run import Run, median_step, runs_of
from hybridsde.data.series import Series
from hybridsde.errors import DataError, warn
from hybridsde.inference.problem import Estimate
from hybridsde.inference.problem import Path as Visits
from hybridsde.model.equations import Term
from hybridsde.model.model import Model
from hybridsde.model.variables import Variables
from hybridsde.solvers.filter_inputs import rough_states
from hybridsde.training.ranks import is_follower

if TYPE_CHECKING:
    from hybridsde.training.train import Trained

_LONGEST_PATH = 500
_START_ROWS = 1000


def fit(series: Series, **options: Any) -> Fit:
    """Learn dh = [γ ∘ r(h, u, t) + C Θ(h, u, t) + f_θ(h, u)] dt + G dW from `series`.

    Keyword Args:
        model: `sparse` selects terms, `neural` trains a Bayesian network, and `hybrid` does one and then the
            other, each on top of any physics. `physics` fits the physics alone. `latent` trains a drift on a small
            state behind many channels.
        physics: an `hs.Physics`.
        degree, terms: the candidates: monomials up to this degree, and a list of more terms.
        keep, forbid: `{state: [terms]}` forced in or out.
        likelihood: `auto`, `euler`, `trapezoid` or `filter`.
        select: `search`, `threshold`, `lasso`, `ridge`, `elastic_net` or `none`.
        threshold: the cut of `select="threshold"`; tuned unless given.
        noise: the form of G: `diagonal`, `scalar` or `full` if it is constant; `state` to select a polynomial
            for each variance; or an `hs.Physics` whose equations give G's diagonal.
        measurement_sd: one number, or one for each measured state as a list or by name; estimated unless given.
        order, hidden: 2 if only positions are measured; the names of states that only the physics knows.
        objective, rollout: `pac_bayes` or `empirical_bayes`; `marginal` or `sampled`.
        solver: `builtin`, `torchsde`, or a mapping with torchsde's `method` and `adjoint`.
        network, trainer: mappings of `width`, `depth` and `time`; of the arguments of Lightning's Trainer.
        latent: a mapping of `size`, `frames`, `drift`, `horizon` and `pace`.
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
    if options.model != "latent":  # whose channels may well be constant, or repeat each other
        require_learnable(series)
    folder = None if options.out is None else RunFolder(Path(options.out), series, options, source)
    variables = Variables.of(series.names, list(series.inputs), options.order, options.hidden)
    runs = runs_of(series, variables.measured, variables.inputs)
    training: dict[str, Any] | None
    if options.model == "latent":
        from hybridsde.api.latent import fit_latent  # Lightning is slow to import

        found, (model, training, held_out), first = fit_latent(variables, runs, options, folder)
    else:
        found, first = estimate(variables, runs, options), None
        model, training, held_out = (
            _trained(found, runs, options, folder) if options.is_trained else (Model(found.equations), None, [])
        )
    result = checked(model, info_of(runs, options, found, training, held_out, first), series, options)
    if folder:
        folder.finish(result, held_out or [(run, slice(0, len(run))) for run in runs])
    return result if is_follower(options.trainer) else warned(result)


def checked(model: Model, record: FitInfo, series: Series, options: Options) -> Fit:
    """The `Fit`, with its findings and all doubts in its record."""
    from hybridsde.api.checking import findings_of  # Numba is slow to import

    result = Fit(model, record, series)
    findings = findings_of(result, series)
    doubts = [
        *record.doubts,
        *physics_doubts(model.equations, options),
        *(str(each) for each in findings if each.serious),
    ]
    result._info = replace(
        record, doubts=doubts, findings=[(each.code, each.message, each.serious) for each in findings]
    )
    return result


def warned(result: Fit) -> Fit:
    for message in result._info.doubts:
        warn(message)
    return result


def refitted(fit: Fit, series: Series, terms: list[Term], **facts: Any) -> Fit:
    """A sparse fit like `fit`, with exactly these terms. `facts` go into its record."""
    found = run(series, options_of(fit, **exactly(fit, terms)))
    return Fit(found._model, replace(found._info, reason=fit._info.reason, **facts), series)


def _trained(found: Estimate, runs: list[Run], options: Options, folder: RunFolder | None) -> "Trained":
    from hybridsde.training.train import Recipe, train  # Lightning is slow to import

    return train(found, runs, Recipe.of(options), options.has_terms, folder.begin() if folder else None)


def info_of(
    runs: list[Run],
    options: Options,
    found: Estimate,
    training: dict[str, Any] | None,
    held_out: list[tuple[Run, slice]],
    first: Array | None = None,
) -> FitInfo:
    """`first` is the state at the first row, if the data does not show it."""
    places = {id(run): place for place, run in enumerate(runs)}
    first = rough_states(runs[0][:_START_ROWS], found.equations.drift.variables)[0] if first is None else first
    return FitInfo(
        model=options.model,
        likelihood=found.likelihood,
        reason=found.reason,
        count=found.count,
        log_likelihood=-found.deviance / 2,
        criterion=found.criterion,
        threshold=found.selection.threshold,
        doubts=list(found.doubts),
        sampling_step=median_step(runs),
        start_time=float(runs[0].t[0]),
        start=np.where(np.isnan(first), found.equations.extent[0], first).tolist(),
        training=training,
        lag=found.lag,
        substep=found.substep,
        settings=options.settings(),
        signature=signature(runs),
        path=_shortened(found.selection.path),
        held_out=[(places[id(run)], int(rows.start), int(rows.stop)) for run, rows in held_out] or None,
    )


def _shortened(path: Visits) -> Visits:
    """The best visits, in their order."""
    return [path[i] for i in sorted(np.argsort([visit["criterion"] for visit in path])[:_LONGEST_PATH])]
