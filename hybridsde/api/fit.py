"""`Fit`: a fitted model and what can be asked of it."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hybridsde.analysis import functions, tables, writing
from hybridsde.analysis.finding import Finding
from hybridsde.analysis.outliers import outliers
from hybridsde.analysis.states import Smoothed, smooth
from hybridsde.api import comparison
from hybridsde.api.derived import DerivedQuantities
from hybridsde.api.diagnosis import findings_of, subject_of
from hybridsde.api.distillation import distill
from hybridsde.api.folder_guard import save_model
from hybridsde.api.posterior import Posterior
from hybridsde.api.prediction import Predictions
from hybridsde.api.result import FitResult
from hybridsde.api.sampling import draw_posterior
from hybridsde.api.text import describe
from hybridsde.arrays import Array
from hybridsde.data.clock import Clock, converted
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, require_integer, warn
from hybridsde.files import write_together
from hybridsde.inference.search.improve import Decision
from hybridsde.solvers.compiled.jumps import JumpInputs
from hybridsde.solvers.smoother import filtered

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from hybridsde.api.certificate import Certificate
    from hybridsde.model.sde import HybridSDE


class Fit(Predictions, DerivedQuantities):
    """A fitted SDE, in the units and names of its data. `hs.fit` and `hs.load` make one.

    `print(fit)` gives the equations and their estimates, and a notebook typesets them. `result` is not public.
    """

    def __init__(self, result: FitResult) -> None:
        self.result = result

    def __reduce__(self) -> tuple[type["Fit"], tuple[FitResult]]:
        return type(self), (self.result,)

    def __str__(self) -> str:
        return describe(self.result)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from hybridsde.api.report import notebook_view  # Matplotlib is slow to import

        return notebook_view(self.result)

    def _repr_latex_(self) -> str:
        return f"$${self.to_latex()}$$"

    def to_latex(self) -> str:
        """The printed equations as an `aligned` environment."""
        return writing.as_latex(self.result.model)

    def to_sympy(self) -> writing.Symbolic:
        """The matrices `states`, `drift` and `diffusion` (G), at full precision."""
        return writing.as_sympy(self.result.model)

    @property
    def terms(self) -> pd.DataFrame:
        """The sparse part: `state, term, coefficient, stderr`."""
        return tables.terms(self.result.model)

    @property
    def parameters(self) -> pd.DataFrame:
        """The physics and noise parameters by name: `value, stderr`."""
        return tables.parameters(self.result.model)

    @property
    def decisions(self) -> pd.DataFrame:
        """Each choice that the fit made: `question, chosen, rival, difference, reason`.

        The `difference` is by how much the rival's score is worse, in −2 ln L. Under 6 is a close call.
        """
        return pd.DataFrame(self.result.info.decisions, columns=Decision._fields).astype({"difference": float})

    @property
    def clock(self) -> Clock | None:
        """The `origin` and the `unit` of the model's t, if its data had dates or clock times."""
        return self.result.clock

    @property
    def measurement_sd(self) -> Array:
        """The measurement error of each state; zero where it is taken as exact, or not measured.

        For `model=latent`, that of each channel about its decoded mean.
        """
        return self.result.model.measurement_sd

    @property
    def log_likelihood(self) -> float:
        """ln p of the measurements under this model, given the first row of each run unless `initial` states it."""
        self.result.require_measured_states("a likelihood")
        self.result = comparison.with_own_likelihood(self.result)
        return self.result.info.log_likelihood

    @property
    def log_likelihood_error(self) -> float:
        """The Monte Carlo standard error of `log_likelihood`; zero unless particles estimated it."""
        return self.result.info.log_likelihood_error

    @property
    def bic(self) -> float:
        """−2 ln L plus ln n for every fitted parameter, and twice a network's KL from its prior. Lower is better."""
        self.result.require_measured_states("a likelihood")
        self.result = comparison.with_own_likelihood(self.result)
        return comparison.bic(self.result)

    @property
    def run_parameters(self) -> pd.DataFrame:
        """For each run of the data, its value of each parameter in `vary`, and that value's error as `stderr[name]`."""
        if not (found := self.result.info.run_parameters):
            raise ConfigError("No parameter of this fit differs among the runs. Fit with vary=[...].")
        columns = {name: own[0] for name, own in found.items()} | {f"stderr[{n}]": own[1] for n, own in found.items()}
        return pd.DataFrame(columns).rename_axis("run")

    def outliers(self, series: Series | None = None) -> pd.DataFrame:
        """The measurements that a `contaminated` or `student` error passes over: `run, t, column, value, expected`."""
        series = self.result.data(series, "a list of outliers")
        found = outliers(self.result.model, self.result.runs_of(series))
        return found.assign(t=converted(found["t"].to_numpy(), self.clock, series.clock))

    @cached_property
    def sde(self) -> "HybridSDE":
        """A torch module for `torchsde.sdeint`. Changing it leaves this `Fit` as it is."""
        from hybridsde.model.codec import sde_of  # torch is slow to import

        if self.result.model.jumps.states:
            warn("torchsde has no jumps, so fit.sde leaves them out. fit.simulate and fit.forecast include them.")
        if self.result.model.events:
            warn("torchsde has no events, so fit.sde leaves them out. fit.simulate and fit.forecast include them.")
        return sde_of(self.result.model)

    def function(self, name: str, *arguments: Any) -> functions.FunctionValues:
        """Evaluate an unknown function of the physics: its `mean`, `sd` and `quantile(q)` at the `arguments`."""
        found = functions.function_values(self.result.model, name, *arguments)
        return found._replace(module=self.result.modules.get(name))

    def posterior(
        self,
        draws: int | None = None,
        chains: int | None = None,
        seed: int | None = None,
        *,
        terms: str | None = None,
        series: Series | None = None,
    ) -> "Posterior[Fit]":
        """Draw the coefficients and all parameters. The draws stay with the fit, and are saved with it.

        With no argument it returns those that the fit has, if any.

        Args:
            draws, chains, seed: 1,000 draws in each of 4 chains, and seed 0.
            terms: `selected`, or `all` the candidates, which also gives their inclusion probabilities.
            series: the data again, for a fit that was loaded.
        """
        self.result.require_measured_states("a posterior")
        asked = {"draws": draws, "chains": chains, "seed": seed, "terms": terms}
        given: dict[str, Any] = {name: value for name, value in asked.items() if value is not None}
        if self.result.draws is not None and not given:
            return Posterior(self.result, Fit)
        series = self.result.own_data(series, "the posterior")
        self.result = replace(self.result, series=series, draws=draw_posterior(self.result, series, **given))
        found = Posterior(self.result, Fit)
        for message in found.warnings():
            warn(message)
        return found

    def jump_probabilities(self, series: Series | None = None) -> pd.DataFrame:
        """For each row, indexed by `run` and `t`, the probability that each state jumped since its last measurement."""
        series = self.result.data(series, "the probability of a jump")
        model, runs = self.result.model, self.result.runs_of(series)
        if not model.jumps.parameters:
            raise ConfigError("This fit did not look for jumps. Fit with jumps=True.")
        inputs, _, innovations = filtered(model, runs)
        found = JumpInputs.of(model, model.repeated(1), inputs).probabilities(innovations)[inputs.data_rows, :, 0]
        numbers = np.repeat(np.arange(len(runs)), list(map(len, runs)))
        index = pd.MultiIndex.from_arrays([numbers, np.concatenate(series.t)], names=["run", "t"])
        names = [name for name in model.variables.states if name in (*model.jumps.states, *model.jumps.absent)]
        return pd.DataFrame(found, index, list(model.jumps.states)).reindex(columns=names, fill_value=0.0)

    def smooth(self, series: Series) -> Smoothed:
        """Estimate every state at the times of `series`, measured or not, with its standard deviation."""
        return replace(smooth(self.result.model, self.result.runs_of(series)), t=list(series.t))

    def diagnose(self, series: Series | None = None) -> list[Finding]:
        """Check the fit against its own data, or `series`. Each finding has a `code` and a `message`."""
        if series is None and self.result.info.findings is not None:
            return list(self.result.info.findings)
        return findings_of(self.result, subject_of(self.result, self.result.data(series, "a diagnosis")))

    def plot(
        self, kind: str, ax: "Axes | None" = None, *, state: str | None = None, series: Series | None = None
    ) -> "Axes":
        """Draw one of the report's plots, on the Matplotlib axes `ax` or on a new pyplot figure's.

        Args:
            kind: `simulation`, `density`, `autocorrelation`, `drift`, `noise`, `residuals`, `residual_correlation`,
                `forecast`, `shares`, `selection`, `phase`, `potential`, `spectrum`, `network`, `function`,
                `run` (the first run's fit) or `quantiles`.
            state: by default the first. `phase` draws it against the next. For `function`, the function's name.
            series: by default the fit's own data.
        """
        from hybridsde.api.plotting import plot  # Matplotlib is slow to import

        return plot(self.result, kind, ax, state, series)

    def report(self, path: str | os.PathLike[str], series: Series | None = None) -> Path:
        """Write one self-contained HTML page, about the fit's own data or `series`."""
        from hybridsde.api.report import report_of

        write_together({(file := Path(path).expanduser()): report_of(self.result, series)})
        return file

    def distill(self, terms: Any = None, *, series: Series | None = None) -> "Fit":
        """Name what this fit has learned.

        Each unknown function becomes a formula, if one is as good. Sparse terms are fitted again, by `library="wide"`
        or with further `terms`, starting from this fit's drift.
        """
        self.result.require_measured_states("distilling")
        return Fit(distill(self.result, self.result.data(series, "distilling").on_clock(self.clock), terms))

    def certificate(
        self,
        tolerance: float,
        horizon: int,
        delta: float = 0.05,
        *,
        prior: float = 0.25,
        seed: int = 0,
        series: Series | None = None,
    ) -> "Certificate[Fit]":
        """Fit this kind of model to a part of the data, train it on the rest, and bound how often its forecasts miss.

        Args:
            tolerance: the Euclidean error, over the measured states, past which a forecast step is a miss.
            horizon: the steps in a forecast.
            delta: the probability that the bound fails.
            prior: the share of the data to which the prior is fitted.
        """
        from hybridsde.api.certificate import certify

        self.result.require_measured_states("a certificate")
        runs = self.result.runs_of(self.result.data(series, "a certificate"))
        return certify(self.result, runs, tolerance, horizon, delta, prior, require_integer("seed", seed, 0), Fit)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write `model.json` and `weights.safetensors` into `folder`; over another model only with `overwrite`."""
        self.result = comparison.with_own_likelihood(self.result)
        save_model(Path(folder).expanduser(), self.result, overwrite)
