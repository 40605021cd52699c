"""Forecasts of held-out rows, by which runs of any mode on the same data are compared."""

import hashlib
from typing import NamedTuple

from hybridsde.analysis.metrics import Trial, forecast_windows, summary, surviving
from hybridsde.api.refitting import refitted_beside_residual, refitted_terms
from hybridsde.api.result import FitResult
from hybridsde.data.held_out import Stretch, split_held_out, without_rows
from hybridsde.data.run import Run
from hybridsde.data.series import Series
from hybridsde.errors import DataError, FitError
from hybridsde.inference.filtering.refit import refit_from_optimum
from hybridsde.model.model import StateSpaceModel

_LONGEST_HORIZON = 50
_FEWEST_FORECASTS = 12  # about; a few long ones would compare models by chance


class HeldOut(NamedTuple):
    """Forecasts beside what was measured.

    Attributes:
        trials: the forecasts in which some path stayed finite.
        scores: the `summary` of all forecasts.
        how: a sentence on what the forecasting model has seen of these rows.
        is_unseen: whether the rows were kept from it.
        rows: a short hash of the rows. Runs on the same data that share it can be compared.
    """

    trials: list[Trial]
    scores: dict[str, float]
    how: str
    is_unseen: bool
    rows: str


def held_out_forecasts(result: FitResult, series: Series) -> HeldOut:
    """Forecast the rows of `series` that training holds out; or all its rows, if the model was fitted to others.

    A model that was not trained has seen every row, so its terms are fitted again without the held-out ones.
    """
    runs = result.runs_of(series)
    whole = [(run, slice(0, len(run))) for run in runs]
    if not result.was_fitted_to(runs):
        return _forecast(result.model, whole, "The model was fitted to other data.", True)
    kept, held = split_held_out(runs, result.options.training.held_out)
    is_solved = (result.info.training or {}).get("is_solved", True)  # else the closed form is another model
    has_residual = result.model.drift.feature_residual and result.model.is_compiled and is_solved
    if held and has_residual and (model := refitted_beside_residual(result, kept)):
        return _forecast(model, held, "The same terms and features were fitted again without these rows.", True)
    if result.info.held_out:
        how = "Training held these rows out, though they chose when to stop, and "
        if not (result.is_latent or result.options.is_for_horizon):
            return _forecast(result.model, held or whole, how + "the first likelihood fit saw them.", bool(held))
        # An encoder or a horizon needs longer stretches, or whole runs.
        own = [(runs[place], slice(first, last)) for place, first, last in result.info.held_out]
        how += "guided the size." if result.is_latent else "set the noise."
        return _forecast(result.model, own, how, True)
    if held and (model := _refit(result, runs, kept, held)):
        return _forecast(model, held, "The same terms were fitted again without these rows.", True)
    return _forecast(result.model, held or whole, "The fit has seen these rows: none could be held out.", False)


def _refit(result: FitResult, runs: list[Run], kept: list[Run], held: list[Stretch]) -> StateSpaceModel | None:
    """Refit the model without the `held` rows. Returns None if that fails, or would take as long as the fit."""
    model = result.model
    has_module = any(function.is_module for function in model.functions.values())
    if result.options.is_trained or result.options.is_for_horizon or has_module or model.particles:
        return None
    try:
        if result.info.likelihood != "filter":
            return refitted_terms(result, kept)
        if not model.is_compiled:
            return None
        # A run that has a stated start, or parameters of its own, must stay in one piece.
        is_whole = model.initial.stated or model.variation.varying
        return refit_from_optimum(model, without_rows(runs, held) if is_whole else kept, result.substep)
    except (DataError, FitError):
        return None


def _forecast(model: StateSpaceModel, stretches: list[Stretch], how: str, is_unseen: bool) -> HeldOut:
    spans = [(float(run.t[rows.start]), int(rows.stop - rows.start)) for run, rows in stretches]
    digest = hashlib.sha256(repr(spans).encode()).hexdigest()[:8]
    horizon = min(max(sum(length for _, length in spans) // _FEWEST_FORECASTS, 1), _LONGEST_HORIZON)
    trials = forecast_windows(model, stretches, horizon=horizon)
    return HeldOut(surviving(trials), summary(trials), how, is_unseen, digest)
