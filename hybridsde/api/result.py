"""`Fit`: a fitted model and what can be asked of it."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hybridsde.analysis import tables, writing
from hybridsde.api import storage
from hybridsde.api.record import Record
from hybridsde.arrays import Array
from hybridsde.errors import ConfigError, doubt, require_integer
from hybridsde.model.equations import Equations
from hybridsde.model.variables import per_row, time_grid

if TYPE_CHECKING:
    from hybridsde.model.sde import HybridSDE

Inputs = Mapping[str, Any] | None


class Fit:
    """A fitted SDE, in the units and names of its data. `hs.fit` and `hs.load` make one."""

    def __init__(self, equations: Equations, covariance: Array, record: Record) -> None:
        self._equations = equations
        self._covariance = covariance
        self._record = record
        self._variables = equations.drift.variables

    def __str__(self) -> str:
        record = self._record
        physics = tables.physics_parameters(self._equations, self._covariance)
        estimates = [f"{name} = {writing.with_error(*row)}" for name, row in physics.iterrows()]
        method = f"Likelihood: {record.likelihood}, on {record.count:,} steps, because {record.reason}."
        return "\n".join([*writing.as_text(self._equations, self._covariance), *estimates, method])

    __repr__ = __str__

    def _repr_latex_(self) -> str:
        return f"$${self.to_latex()}$$"

    def to_latex(self) -> str:
        """The printed equations as an `aligned` environment."""
        return writing.as_latex(self._equations, self._covariance)

    def to_sympy(self) -> writing.Symbolic:
        """The matrices `states`, `drift` and `diffusion` (G), at full precision."""
        return writing.as_sympy(self._equations)

    @property
    def terms(self) -> pd.DataFrame:
        """The sparse part: `state, term, coefficient, stderr`."""
        return tables.terms(self._equations, self._covariance)

    @property
    def parameters(self) -> pd.DataFrame:
        """The physics and noise parameters by name: `value, stderr`."""
        physics = tables.physics_parameters(self._equations, self._covariance)
        return pd.concat([physics, tables.noise_parameters(self._equations, self._record.count)])

    @property
    def measurement_sd(self) -> Array:
        """The measurement error of each state; zero where the likelihood takes the data as exact."""
        return np.zeros(len(self._variables.states))

    @cached_property
    def sde(self) -> "HybridSDE":
        """A torch module for `torchsde.sdeint`. Changing it leaves this `Fit` as it is."""
        from hybridsde.model.sde import HybridSDE  # torch is slow to import

        return HybridSDE(self._equations)

    def drift(self, x: Any, t: Any = None, inputs: Inputs = None) -> Array:
        """The drift at the states `x`, as an (n, d) array."""
        rows = self._variables.state_rows(x, "x")
        if t is None and self._equations.drift.uses_time:
            raise ConfigError("This drift depends on time. Pass t=, one number or one a row.")
        times = per_row(0 if t is None else t, len(rows), "t")
        points = np.column_stack([rows, self._variables.input_rows(inputs, len(rows)), times])
        drift = self._equations.drift.tape(points.T, self._equations.values).T
        if undefined := np.count_nonzero(~np.isfinite(drift).all(axis=1)):
            doubt(f"The drift is undefined or infinite at {undefined} of the {len(rows)} states.")
        return drift

    def diffusion(self, x: Any, t: Any = None, inputs: Inputs = None) -> Array:
        """G at the states `x`, as an (n, d, d) array. The covariance per unit time is G Gᵀ."""
        return np.tile(self._equations.noise, (len(self._variables.state_rows(x, "x")), 1, 1))

    def simulate(
        self,
        x0: Any,
        t: Any,
        paths: int = 1,
        seed: int = 0,
        *,
        inputs: Inputs = None,
        substeps: int | None = None,
    ) -> Array:
        """Sample paths at the fitted values, as an array (paths, len(t), d).

        A path that diverges is NaN from there on, with a warning.

        Args:
            x0: the state at `t[0]`, or one for each path.
            t: rising, absolute times.
            inputs: for each input, a constant or its values at `t`.
            substeps: solver steps between two times. By default, as many as the model's speed needs.
        """
        from hybridsde.analysis.paths import sample_paths, starts_for  # Numba is slow to import

        times = time_grid(t)
        starts = starts_for(self._variables.state_rows(x0, "x0"), require_integer("paths", paths, 1), times)
        rng = np.random.default_rng(require_integer("seed", seed, 0))
        signals = self._variables.input_rows(inputs, len(times))
        return sample_paths(self._equations, starts, times, signals, rng, substeps)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `model.json` and `weights.safetensors` into `folder`."""
        storage.save(Path(folder).expanduser(), self._equations, self._covariance, self._record)


def load(folder: str | os.PathLike[str]) -> Fit:
    """Open a model from `Fit.save` or from a run folder."""
    return Fit(*storage.load(Path(folder).expanduser()))
