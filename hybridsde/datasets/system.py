"""A known SDE, and series sampled from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from importlib import resources
from typing import Any

import numpy as np
import sympy
import yaml

from hybridsde.arrays import Array
from hybridsde.config import CONF, mapping
from hybridsde.data.series import Series
from hybridsde.datasets.catalogue import SYSTEMS
from hybridsde.errors import ConfigError, require_choice, require_integer, require_known, require_positive
from hybridsde.model.drift import Drift
from hybridsde.model.drift_terms import Term
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.noise_law import StateDependentDiffusion
from hybridsde.model.physics import KnownDrift, Physics, require_used
from hybridsde.model.variables import Variables, per_row
from hybridsde.solvers.compiled.simulation import Members, TimeGrid, simulate
from hybridsde.solvers.schemes import SCHEMES


@dataclass(frozen=True)
class System:
    """The `data.*` keys of a simulated system.

    Attributes:
        system: a name from the catalogue, or the drift of each state.
        noise: G's diagonal: one number or expression, or one a state.
        measurement_sd: the normal error that is added to each value: one number, or one a state.
        start: the state before the burn-in: one number, or one a state.
        n, dt, runs: rows in each run, their spacing, and the number of runs.
        substeps, scheme: steps a sample, by `rk4` or `euler`.
        burn_in: the time simulated and discarded before the first row.
        size: the number of states of Lorenz-96.
    """

    system: str | Mapping[str, str]
    parameters: Mapping[str, float] = field(default_factory=dict)
    noise: Any = 1.0
    measurement_sd: Any = 0.0
    start: Any = 0.0
    n: int = 10_000
    dt: float = 0.01
    runs: int = 1
    substeps: int = 40
    scheme: str = "rk4"
    burn_in: float = 0.0
    size: int = 8
    seed: int = 0

    @cached_property
    def model(self) -> StateSpaceModel:
        """The truth, multiplied out into the terms that a sparse fit should find."""
        rows = self.system
        if not isinstance(rows, Mapping):
            rows = SYSTEMS[require_choice("system", rows, SYSTEMS)](require_integer("size", self.size, 1))
        variables = Variables(tuple(rows))
        physics = Physics(rows, self.parameters)
        known = KnownDrift(physics, variables)
        require_used(physics.priors, known.rows)
        if known.free:
            raise ConfigError(f"A simulated system needs a number for {known.free[0].name!r}.")
        found = {
            Term(state, term): float(coefficient)
            for state, row in enumerate(known.expressions)
            for term, coefficient in sympy.expand(row).as_coefficients_dict().items()
            if coefficient != 0
        }
        terms = sorted(found, key=lambda term: (term.state, sympy.count_ops(term[1]), str(term[1])))
        drift = Drift(KnownDrift(None, variables), terms)
        model = StateSpaceModel.of(drift, step=self.dt).with_values(drift, np.array([found[term] for term in terms]))
        return self._with_noise(model)

    def _with_noise(self, model: StateSpaceModel) -> StateSpaceModel:
        states, sizes = model.variables.states, np.atleast_1d(np.array(self.noise, dtype=object))
        if not any(isinstance(size, str) for size in sizes):
            return model.with_constant_noise(np.diag(np.abs(per_row(self.noise, len(states), "noise"))))
        if len(sizes) not in (1, len(states)):
            raise ConfigError(f"noise has {len(sizes)} entries. Give one, or one for each of the {len(states)} states.")
        law = Physics(dict(zip(states, np.resize(sizes, len(states)), strict=True)))
        return model.with_parts(noise=StateDependentDiffusion.of_physics(law, law.scope(model.variables)))

    def sample(self) -> Series:
        """Simulate the runs."""
        states, rng = self.model.variables.states, np.random.default_rng(require_integer("seed", self.seed, 0))
        paths = self._paths(rng)
        if np.isnan(paths).any():
            raise ConfigError("The simulated system diverged. Raise substeps, or lower dt or noise.")
        errors = per_row(self.measurement_sd, len(states), "measurement_sd") * rng.standard_normal(paths.shape)
        return Series(list(paths + errors), dt=self.dt, names=states)

    def _paths(self, rng: np.random.Generator) -> Array:
        dt = require_positive("dt", self.dt)
        skipped = round(require_positive("burn_in", self.burn_in, or_zero=True) / dt)
        t = np.arange(-skipped, require_integer("n", self.n, 2)) * dt
        start = per_row(self.start, len(self.model.drift.expressions), "start")
        starts = np.tile(start, (require_integer("runs", self.runs, 1), 1))
        substeps = np.full(len(t) - 1, require_integer("substeps", self.substeps, 1))
        scheme = require_choice("scheme", self.scheme, SCHEMES)
        grid = TimeGrid(t, np.empty((len(t), 0)), substeps, scheme)
        return simulate(self.model, Members.at_means(self.model, starts), grid, rng)[:, skipped:]


def example(system: str | Mapping[str, str], **keys: Any) -> Series:
    """Simulate a known SDE, to have data whose truth is known.

    Args:
        system: `lorenz`, `van_der_pol`, `ornstein_uhlenbeck`, `double_well` or `lorenz96`; or the drift of each state,
            as in `{"x": "v", "v": "-x - v"}`.

    Keyword Args:
        parameters: values by name, in place of the system's own.
        noise: G's diagonal: one number or expression, or one for each state.
        measurement_sd: the normal error that is added to each value: one number, or one for each state.
        start, burn_in: the first state, and the time that is simulated from there before the first row.
        n, dt, runs: the rows in each run, their spacing, and the number of runs.
        substeps, scheme: the solver's steps between two rows, by `rk4` or `euler`.
        size: the number of states of Lorenz-96.
        seed: for every random draw.
    """
    require_known("keyword", keys, [key.name for key in fields(System)])
    usual: dict[str, Any] = {"system": system}
    if not isinstance(system, Mapping):
        file = resources.files(CONF) / "data" / f"{require_choice('system', system, SYSTEMS)}.yaml"
        usual = yaml.safe_load(file.read_text("utf-8"))
    keys["parameters"] = usual.get("parameters", {}) | mapping("parameters", keys.get("parameters"))
    return System(**usual | keys).sample()
