"""`Posterior`: draws of a fit's unknowns, and what can be asked of them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic, TypeVar

from hybridsde.api.draws_summary import DrawsSummary
from hybridsde.api.plan import problem_of
from hybridsde.api.refitting import sparse_options
from hybridsde.api.result import FitResult
from hybridsde.api.running import refit_with_terms
from hybridsde.api.sampled import Sampled
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, require_choice, require_integer

_DRAWS, _CHAINS = 1000, 4
_MOST_CHAINS = 1000

Face = TypeVar("Face")


class Posterior(DrawsSummary, Generic[Face]):
    """`Fit.posterior` makes one. A coefficient is named as in `dy: x*z`, and a parameter as in `Fit.parameters`.

    Args:
        result: a result that has draws.
        wrap: turns the result of a refit into what the caller is given, which is a `Fit`.
    """

    def __init__(self, result: FitResult, wrap: Callable[[FitResult], Face]) -> None:
        assert result.draws is not None
        super().__init__(result.draws)
        self.result, self._wrap = result, wrap

    def sparse(
        self, statistic: str = "median", threshold: float | None = None, *, series: Series | None = None
    ) -> Face:
        """Refit the terms whose `mean` or `median` passes a threshold, which is tuned for BIC unless given."""
        from hybridsde.inference.posterior.terms import thresholded

        result = self.result
        column = {"mean": "mean", "median": "50%"}[require_choice("statistic", statistic, ["mean", "median"])]
        if self._sampled.terms != "all":
            raise ConfigError(
                "These draws hold only the selected terms. Draw fit.posterior(terms='all') to choose among all."
            )
        series = result.own_data(series, "a refit")
        runs = result.runs_of(series)
        problem = problem_of(result.variables, runs, sparse_options(result, select="threshold", threshold=threshold))
        chosen = thresholded(
            self._sampled.model, self._summary[column].to_numpy()[self._terms], problem, result.info.count
        )
        terms = problem.library.chosen(chosen.support)
        return self._wrap(refit_with_terms(result, series, terms, threshold=chosen.threshold, path=chosen.path))


def with_draws(
    result: FitResult, draws: int | None, chains: int | None, seed: int | None, terms: str | None, series: Series | None
) -> FitResult:
    """Copy `result` with new posterior draws. The arguments are those of `Fit.posterior`."""
    draws = require_integer("draws", _DRAWS if draws is None else draws, 10)
    chains = require_integer("chains", _CHAINS if chains is None else chains, 1)
    if chains > _MOST_CHAINS:
        raise ConfigError(f"The posterior takes at most {_MOST_CHAINS:,} chains, not {chains:,}. Lower chains.")
    terms, seed = (
        require_choice("terms", terms or "selected", ["selected", "all"]),
        require_integer("seed", seed or 0, 0),
    )
    series = result.own_data(series, "the posterior")
    from hybridsde.api.sampling import draw_posterior  # Pyro is slow to import

    return replace(
        result, series=series, draws=draw_posterior(result, result.runs_of(series), draws, chains, terms, seed)
    )


def draws_for(result: FitResult, posterior: Any) -> Sampled | None:
    """Find the draws that a forecast's `posterior` argument asks for: none, those of `result`, or a `Posterior`'s."""
    if posterior is False or posterior is None:
        return None
    owner = result if posterior is True else posterior.result if isinstance(posterior, Posterior) else None
    if owner is None or owner.draws is None or owner.variables != result.variables:
        raise ConfigError(
            "There are no posterior draws of this model. Call fit.posterior(), or hybridsde posterior RUN."
        )
    return owner.draws
