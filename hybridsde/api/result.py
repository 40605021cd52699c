"""`Fit`: a fitted model and what can be asked of it."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hybridsde.analysis import tables, writing
from hybridsde.analysis.finding import Finding
from hybridsde.api import storage
from hybridsde.api.fit_info import FitInfo
from hybridsde.api.provenance import own_series, refuse_latent, series_of
from hybridsde.api.sampled import Sampled
from hybridsde.arrays import Array, as_floats
from hybridsde.data.run import runs_of
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, require_choice, require_integer, warn
from hybridsde.files import write_together
from hybridsde.model.model import Model
from hybridsde.model.variables import per_row, time_grid
from hybridsde.solvers.schemes import Solver

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from hybridsde.analysis.diagnostics.context import DiagnosticContext
    from hybridsde.analysis.forecast import Forecast
    from hybridsde.analysis.states import Smoothed
    from hybridsde.api.certificate import Certificate
    from hybridsde.api.posterior import Posterior
    from hybridsde.model.sde import HybridSDE

Inputs = Mapping[str, Any] | None


class Fit:
    """A fitted SDE, in the units and names of its data. `hs.fit` and `hs.load` make one."""

    def __init__(
        self, model: Model, record: FitInfo, series: Series | None = None, sampled: Sampled | None = None
    ) -> None:
        self._series = series
        self._sampled = sampled
        self._evidence: DiagnosticContext | None = None
        self._model = model
        self._info = record
        self._equations = model.equations
        self._variables = model.variables

    def __str__(self) -> str:
        physics = tables.physics_parameters(self._equations)
        noise = tables.noise_parameters(self._equations).filter(regex=f"^(?!{tables.IN_EQUATIONS})", axis=0)
        shown = pd.concat([physics, noise])
        estimates = [f"{name} = {writing.with_error(*row)}" for name, row in shown.iterrows()]
        return "\n".join([*writing.as_text(self._model), *estimates, *self._info.method()])

    __repr__ = __str__

    def _repr_latex_(self) -> str:
        return f"$${self.to_latex()}$$"

    def to_latex(self) -> str:
        """The printed equations as an `aligned` environment."""
        return writing.as_latex(self._model)

    def to_sympy(self) -> writing.Symbolic:
        """The matrices `states`, `drift` and `diffusion` (G), at full precision."""
        return writing.as_sympy(self._model)

    @property
    def terms(self) -> pd.DataFrame:
        """The sparse part: `state, term, coefficient, stderr`."""
        return tables.terms(self._equations)

    @property
    def parameters(self) -> pd.DataFrame:
        """The physics and noise parameters by name: `value, stderr`."""
        physics = tables.physics_parameters(self._equations)
        return pd.concat([physics, tables.noise_parameters(self._equations)])

    @property
    def measurement_sd(self) -> Array:
        """The measurement error of each state; zero where it is taken as exact, or not measured.

        For `model=latent`, that of each channel about its decoded mean.
        """
        if self._model.codec:
            return self._model.codec.measurement_sd.detach().numpy()
        return self._equations.noise.measurement_sd.copy()

    @cached_property
    def sde(self) -> "HybridSDE":
        """A torch module for `torchsde.sdeint`. Changing it leaves this `Fit` as it is."""
        return self._model.new_sde()

    def drift(self, x: Any, t: Any = None, inputs: Inputs = None) -> Array:
        """The drift at the states `x`, as an (n, d) array."""
        drift = self._model.drift(self._points(x, t, inputs, self._model.uses_time)).T
        if undefined := np.count_nonzero(~np.isfinite(drift).all(axis=1)):
            warn(f"The drift is undefined or infinite at {undefined} of the {len(drift)} states.")
        return drift

    def diffusion(self, x: Any, t: Any = None, inputs: Inputs = None) -> Array:
        """G at the states `x`, as an (n, d, d) array. The covariance per unit time is G Gᵀ."""
        noise, names = self._equations.noise, self._variables.inputs
        found = noise.at(self._points(x, t, inputs if noise.uses(*names) else dict.fromkeys(names, 0), noise.uses("t")))
        if undefined := np.count_nonzero(~np.isfinite(found).all(axis=(1, 2))):
            warn(f"The noise law is undefined or infinite at {undefined} of the {len(found)} states.")
        return found

    def _points(self, x: Any, t: Any, inputs: Inputs, uses_time: bool) -> Array:
        rows = self._variables.state_rows(x, "x")
        if t is None and uses_time:
            raise ConfigError("This model depends on time. Pass t=, one number or one a row.")
        times = per_row(0 if t is None else t, len(rows), "t")
        return np.column_stack([rows, self._variables.input_rows(inputs, len(rows)), times]).T

    def simulate(
        self,
        x0: Any,
        t: Any,
        paths: int = 1,
        seed: int = 0,
        *,
        inputs: Inputs = None,
        substeps: int | None = None,
        solver: Any = None,
    ) -> Array:
        """Sample paths at the fitted values, as an array (paths, len(t), d).

        A path that diverges is NaN from there on, with a warning.

        Args:
            x0: the state at `t[0]`, or one for each path.
            t: rising, absolute times.
            inputs: for each input, a constant or its values at `t`.
            substeps: solver steps between two times. By default, as many as the model's speed needs.
            solver: `builtin`, `torchsde`, or a mapping with torchsde's `method`.
        """
        from hybridsde.analysis.paths import grid_for, report_divergence, starts_for  # Numba is slow to import
        from hybridsde.solvers.compiled.simulation import Members
        from hybridsde.solvers.ensemble import Ensemble

        times = time_grid(t)
        starts = starts_for(self._variables.state_rows(x0, "x0"), require_integer("paths", paths, 1), times)
        grid = grid_for(self._equations, times, self._variables.input_rows(inputs, len(times)), substeps)
        found = Ensemble(self._model, Solver.of(solver)).paths(
            Members.at_means(self._equations, starts), grid, _generator(seed)
        )
        report_divergence(found, times)
        return found

    def forecast(
        self,
        history: Series,
        t: Any,
        paths: int = 200,
        seed: int = 0,
        *,
        inputs: Inputs = None,
        solver: Any = None,
        posterior: "Posterior | bool" = False,
    ) -> "Forecast":
        """What may be measured at the absolute times `t`, from the end of the last run of `history`.

        Each path draws its own last state, parameters, weights and noise. `inputs` and `solver` are as in `simulate`.
        The parameters come from their standard errors, or from a `posterior`; `True` means this fit's latest.
        """
        from hybridsde.analysis.forecast import forecast
        from hybridsde.analysis.paths import report_divergence, require_room

        run, times = runs_of(history, self._model.measured, self._variables.inputs)[-1], time_grid(t)
        count = require_integer("paths", paths, 1)
        require_room(count, len(times), max(len(self._variables.states), len(self._model.measured)))
        signals = self._variables.input_rows(inputs, len(times))
        model, rows = self._drawn_from(posterior)
        found = forecast(model, run, times, signals, count, _generator(seed), Solver.of(solver), rows)
        report_divergence(found.paths, times)
        return found

    def _drawn_from(self, posterior: "Posterior | bool") -> tuple[Model, Array | None]:
        if posterior is False or posterior is None:
            return self._model, None
        sampled = self._sampled if posterior is True else getattr(posterior, "_sampled", None)
        if sampled is None or sampled.equations.drift.variables != self._variables:
            raise ConfigError(
                "There are no posterior draws of this model. Call fit.posterior(), or hybridsde posterior RUN."
            )
        return Model(sampled.equations), np.concatenate(sampled.samples)

    def posterior(
        self,
        draws: int | None = None,
        chains: int | None = None,
        seed: int | None = None,
        *,
        terms: str | None = None,
        series: Series | None = None,
    ) -> "Posterior":
        """Draw the coefficients and all parameters by NUTS. The draws stay with the fit, and are saved with it.

        With no argument it returns those that the fit has, if any.

        Args:
            draws, chains, seed: 1,000 draws in each of 4 chains, and seed 0.
            terms: `selected`, or `all` the candidates, which also gives their inclusion probabilities.
            series: the data again, for a fit that was loaded.
        """
        refuse_latent(self, "a posterior")
        from hybridsde.api.posterior import Posterior
        from hybridsde.api.sampling import draw_posterior  # Pyro is slow to import

        if self._sampled is not None and all(given is None for given in (draws, chains, seed, terms)):
            return Posterior(self, self._sampled)
        size = (
            require_integer("draws", 1000 if draws is None else draws, 10),
            require_integer("chains", 4 if chains is None else chains, 1),
        )
        which = require_choice("terms", terms or "selected", ["selected", "all"])
        runs = own_series(self, series, "the posterior")[1]
        self._sampled = draw_posterior(self, runs, *size, which, require_integer("seed", seed or 0, 0))
        self._series = self._series if series is None else series
        found = Posterior(self, self._sampled)
        for message in found._doubts():
            warn(message)
        return found

    def smooth(self, series: Series) -> "Smoothed":
        """Every state at the times of `series`, measured or not, with its standard deviation."""
        from hybridsde.analysis.states import smooth

        return smooth(self._model, runs_of(series, self._model.measured, self._variables.inputs))

    def decode(self, h: Any) -> Array:
        """For `model=latent`, the channels' means at latent states (..., d) such as those of `simulate` or `smooth`."""
        from hybridsde.analysis.latent import decoded  # torch is slow to import

        if not self._model.codec:
            raise ConfigError("This model's states are the measured ones. Only model=latent has any to decode.")
        return decoded(self._model.codec, as_floats(h, "h"))

    def diagnose(self, series: Series | None = None) -> list[Finding]:
        """What speaks against this fit, each with a `code` and a `message`: on its own data, or on `series`."""
        if series is None and self._info.findings is not None:
            return [Finding(*each) for each in self._info.findings]
        from hybridsde.api.checking import findings_of

        return findings_of(self, series_of(self, series, "a diagnosis"))

    def plot(
        self, kind: str, ax: "Axes | None" = None, *, state: str | None = None, series: Series | None = None
    ) -> "Axes":
        """One of the report's plots, on the Matplotlib axes `ax` or on a new pyplot figure's.

        Args:
            kind: `simulation`, `density`, `autocorrelation`, `drift`, `noise`, `residuals`, `residual_correlation`,
                `forecast`, `shares` or `selection`.
            state: by default the first.
            series: by default the fit's own data.
        """
        from hybridsde.api.plotting import KINDS, Plotter

        require_choice("plot", kind, KINDS)
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(layout="constrained")[1]
        Plotter(self, series).draw(kind, ax, state)
        if kind != "shares" and ax.get_legend_handles_labels()[0]:
            ax.legend(frameon=False)
        return ax

    def report(self, path: str | os.PathLike[str], series: Series | None = None) -> Path:
        """Write one self-contained HTML page, about the fit's own data or `series`."""
        from hybridsde.api.report import report_of

        write_together({(file := Path(path).expanduser()): report_of(self, series)})
        return file

    def distill(self, terms: Any = None, *, series: Series | None = None) -> "Fit":
        """A sparse fit that may also use the terms of a wider library, or else `terms`, where they pay their way."""
        from hybridsde.api.distillation import distilled

        refuse_latent(self, "distilling")
        return distilled(self, series_of(self, series, "distilling"), terms)

    def certificate(
        self, tolerance: float, horizon: int, delta: float = 0.05, *, seed: int = 0, series: Series | None = None
    ) -> "Certificate":
        """This kind of model fitted to half the data, with a bound from the other half on how often it misses.

        Args:
            tolerance: the Euclidean error, over the measured states, past which a forecast step is a miss.
            horizon: the steps in a forecast.
            delta: the probability that the bound fails.
        """
        from hybridsde.api.certificate import certify

        refuse_latent(self, "a certificate")
        runs = runs_of(series_of(self, series, "a certificate"), self._variables.measured, self._variables.inputs)
        return certify(self, runs, tolerance, horizon, delta, require_integer("seed", seed, 0))

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write `model.json` and `weights.safetensors` into `folder`; over another model only with `overwrite`."""
        storage.save(Path(folder).expanduser(), self._model, self._info, self._sampled, overwrite)


def load(folder: str | os.PathLike[str], physics: Any = None) -> Fit:
    """Open a model from `Fit.save` or from a run folder.

    Code is never saved. So if the model's physics was a torch module, or a `Fit` with a network, pass it again.
    """
    model, record, sampled = storage.load(Path(folder).expanduser(), physics)
    return Fit(model, record, sampled=sampled)


def _generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(require_integer("seed", seed, 0))
