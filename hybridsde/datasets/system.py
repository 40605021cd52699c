"""A known SDE, and series sampled from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import sympy

from hybridsde.arrays import Array
from hybridsde.data.series import Series
from hybridsde.datasets.catalogue import SYSTEMS
from hybridsde.errors import ConfigError, require_choice, require_integer, require_positive
from hybridsde.model.equations import Drift, Equations, Term
from hybridsde.model.noise import Noise
from hybridsde.model.noise_law import Law, LawForm
from hybridsde.model.physics import KnownDrift, Physics
from hybridsde.model.variables import Variables, per_row
from hybridsde.solvers.compiled.simulation import Members, TimeGrid, simulate
from hybridsde.solvers.schemes import SCHEMES


@dataclass(frozen=True)
class System:
    """The `data.*` keys of a simulated system.

    Attributes:
        system: a name from the catalogue, or the drift of each state.
        noise: G's diagonal: one number or expression, or one a state.
        start: the state before the burn-in: one number, or one a state.
        n, dt, runs: rows in each run, their spacing, and the number of runs.
        substeps, scheme: steps a sample, by `rk4` or `euler`.
        burn_in: the time simulated and discarded before the first row.
        size: the number of states of Lorenz-96.
    """

    system: str | Mapping[str, str]
    parameters: Mapping[str, float] = field(default_factory=dict)
    noise: Any = 1.0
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
    def equations(self) -> Equations:
        """The truth, multiplied out into the terms that a sparse fit should find."""
        rows = self.system
        if not isinstance(rows, Mapping):
            rows = SYSTEMS[require_choice("system", rows, SYSTEMS)](require_integer("size", self.size, 1))
        variables = Variables(tuple(rows))
        known = KnownDrift(Physics(rows, self.parameters), variables)
        if known.free:
            raise ConfigError(f"A simulated system needs a number for {known.free[0].name!r}.")
        found = {
            Term(state, term): float(coefficient)
            for state, row in enumerate(known.expressions)
            for term, coefficient in sympy.expand(row).as_coefficients_dict().items()
            if coefficient != 0
        }
        terms = sorted(found, key=lambda term: (term.state, sympy.count_ops(term[1]), str(term[1])))
        values, exact = np.array([found[term] for term in terms]), np.zeros((len(terms), len(terms)))
        return Equations(
            Drift(KnownDrift(None, variables), terms),
            values,
            exact,
            self._noise(variables),
            np.outer([0, 1], np.ones(len(rows))),
            self.dt,
        )

    def _noise(self, variables: Variables) -> Noise:
        d, sizes = len(variables.states), np.atleast_1d(np.array(self.noise, dtype=object))
        if not any(isinstance(size, str) for size in sizes):
            return Noise.of(np.diag(np.abs(per_row(self.noise, d, "noise"))))
        if len(sizes) not in (1, d):
            raise ConfigError(f"noise has {len(sizes)} entries. Give one, or one for each of the {d} states.")
        form = LawForm.of_physics(Physics(dict(zip(variables.states, np.resize(sizes, d), strict=True))), variables)
        return replace(Noise.of(np.eye(d)), law=Law(form, np.empty(0), np.empty((0, 0)), np.zeros(d)))

    def sample(self) -> Series:
        """Simulate the runs."""
        states = self.equations.drift.variables.states
        paths = self._paths(np.random.default_rng(require_integer("seed", self.seed, 0)))
        if np.isnan(paths).any():
            raise ConfigError("The simulated system diverged. Raise substeps, or lower dt or noise.")
        return Series(list(paths), dt=self.dt, names=states)

    def _paths(self, rng: np.random.Generator) -> Array:
        dt = require_positive("dt", self.dt)
        skipped = round(require_positive("burn_in", self.burn_in, or_zero=True) / dt)
        t = np.arange(-skipped, require_integer("n", self.n, 2)) * dt
        start = per_row(self.start, len(self.equations.drift.expressions), "start")
        starts = np.tile(start, (require_integer("runs", self.runs, 1), 1))
        substeps = np.full(len(t) - 1, require_integer("substeps", self.substeps, 1))
        scheme = require_choice("scheme", self.scheme, SCHEMES)
        grid = TimeGrid(t, np.empty((len(t), 0)), substeps, scheme)
        return simulate(self.equations, Members.at_means(self.equations, starts), grid, rng)[:, skipped:]
