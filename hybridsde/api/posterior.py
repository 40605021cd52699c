"""`Posterior`: draws of a fit's unknowns, and what can be asked of them."""

from collections.abc import Callable
from typing import Generic, TypeVar

from hybridsde.api.draws_summary import DrawsSummary
from hybridsde.api.estimation import problem_of
from hybridsde.api.refitting import sparse_options
from hybridsde.api.result import FitResult
from hybridsde.api.running import refit_with_terms
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, require_choice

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
        """The fit of the terms whose `mean` or `median` passes a threshold, which is tuned for BIC unless given."""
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
