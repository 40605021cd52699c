"""Run the stages of a fit in their order, with its training and its run folder."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hybridsde.api import pipeline
from hybridsde.api.options import Options
from hybridsde.api.refitting import options_with_terms, with_origin
from hybridsde.api.result import FitResult
from hybridsde.api.run_folder import open_run_folder
from hybridsde.data.series import Series
from hybridsde.model.drift_terms import Term
from hybridsde.training.ranks import is_follower

if TYPE_CHECKING:
    from hybridsde.api.lightning import ResultModule


def run(
    series: Series, options: Options, source: dict[str, Any] | None = None, module: "type[ResultModule] | None" = None
) -> FitResult:
    """Fit `series`, write the run folder if `options` name one, and issue the fit's warnings.

    Args:
        source: the `data.*` keys that made the series, for the run folder's config.
        module: the class that Lightning trains, which the user's callbacks see; by default `ResultModule`.
    """
    series = series.on_clock(options.physics.clock if options.physics else None)
    with open_run_folder(series, options, source) as folder:
        if options.is_trained:
            from hybridsde.api import lightning  # slow to import

            result = lightning.train(module or lightning.ResultModule, series, options, folder)
        else:
            runs, estimate, library, _ = pipeline.prefit(series, options)
            result = pipeline.finish(pipeline.assemble(series, runs, options, estimate), library)
        if folder:
            folder.finish(result)
    if not is_follower(options.trainer):
        pipeline.issue_warnings(result)
    return result


def refit_with_terms(result: FitResult, series: Series, terms: list[Term], **facts: Any) -> FitResult:
    """Make a sparse fit like `result`, with exactly these terms. `facts` go into its `FitInfo`."""
    found = with_origin(run(series, options_with_terms(result, terms)), result)
    return replace(found, info=replace(found.info, reason=result.info.reason, **facts))
