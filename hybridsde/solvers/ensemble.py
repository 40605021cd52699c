"""Sample paths of any model, by the solver that suits it."""

from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.model import Model
from hybridsde.progress import progress
from hybridsde.solvers.compiled.simulation import Members, TimeGrid, simulate, spans
from hybridsde.solvers.schemes import Solver

_NETWORK_COST = 5  # against a step of a compiled equation


class Ensemble(NamedTuple):
    """A model and a solver. If `uncertain`, the members differ in values and noise, and each draws its own weights."""

    model: Model
    solver: Solver = Solver()
    uncertain: bool = False

    def paths(self, members: Members, grid: TimeGrid, rng: np.random.Generator) -> Array:
        """Array (paths, times, d). A path that overflows is NaN from there on."""
        if self.model.is_symbolic and self.solver.name == "builtin":
            return simulate(self.model.equations, members, grid, rng)
        return self._by_torch(members, grid, rng)

    def _by_torch(self, members: Members, grid: TimeGrid, rng: np.random.Generator) -> Array:
        import torch

        from hybridsde.model.vector_field import Diffusion
        from hybridsde.solvers.torch.rollout import Integrator, Noise

        sde, (count, d) = self.model.sde, members.starts.shape
        generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
        draws = count if self.uncertain else 1  # paths that share a draw share its matrix products
        field = sde.field(
            torch.tensor(members.draws.values[:draws]), sde.draw_weights(draws, generator) if self.uncertain else None
        )
        noise: Noise = torch.tensor(members.draws.amplitudes[:draws])
        if sde.law:
            noise = Diffusion(sde.law, torch.tensor(members.draws.law_values[:draws]))
        forcing = torch.tensor(np.column_stack([grid.inputs, grid.t])).expand(draws, count // draws, -1, -1)
        integrator = Integrator(np.inf, grid.scheme, sde.held_inputs, self.solver)
        paths = np.empty((count, len(grid.t), d))
        paths[:, 0] = members.starts
        states = torch.tensor(members.starts).reshape(draws, -1, d)
        for first, last in progress(spans(grid.substeps, count * _NETWORK_COST), "Simulating"):
            part = forcing[:, :, first : last + 1]
            found = integrator.rollout(field, states, part, noise, generator, grid.substeps[first:last]).detach()
            found = found.where(found.isfinite().all(-1, keepdim=True).cummin(2).values, np.nan)
            states, paths[:, first + 1 : last + 1] = found[:, :, -1], found[:, :, 1:].flatten(0, 1).numpy()
        return paths
