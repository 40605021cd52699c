"""Sample paths of any model, by the solver that suits it, and what its sensors would measure along them."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.inputs import InputCurve
from hybridsde.errors import ConfigError
from hybridsde.model.bounds import FREE
from hybridsde.model.model import StateSpaceModel
from hybridsde.progress import progress
from hybridsde.solvers.compiled.simulation import Members, TimeGrid, bounds_along, simulate, spans
from hybridsde.solvers.compiled.stiff_simulation import simulate_stiff
from hybridsde.solvers.event_paths import through_events
from hybridsde.solvers.schemes import Solver

_NETWORK_COST = 5  # against a step of a compiled equation
_SHUTTER_STEPS = 6


class Ensemble(NamedTuple):
    """A model and a solver. If `uncertain`, the members differ in values and noise, and each draws its own weights.

    `shared_draws` may give a number of equal groups of members that share a draw, and the seed of their weights.
    """

    model: StateSpaceModel
    solver: Solver = Solver()
    uncertain: bool = False
    shared_draws: tuple[int, int] | None = None

    def paths(self, members: Members, grid: TimeGrid, rng: np.random.Generator) -> Array:
        """States (paths, times, d). A path that overflows is NaN from there on."""
        model = self.model
        if self.uncertain and model.drift.undetected:
            return self._replace(model=replace(model, drift=model.drift.with_undetected)).paths(members, grid, rng)
        if self.uncertain and (rivals := model.drift.rivals):
            own, rest = np.hsplit(members.values, [len(model.drift.free)])
            members = members._replace(values=np.hstack([own, rivals.draw(len(own), rng), rest]))
            return self._replace(model=model.with_parts(drift=model.drift.with_drawn_rivals)).paths(members, grid, rng)
        is_compiled = model.drift.is_compiled and model.noise.is_symbolic and members.paces is None
        if not is_compiled or self.solver.name != "builtin":
            is_split = self.uncertain and (model.events or not np.diff(grid.t).all())  # a path keeps its weights
            shared = self.shared_draws or ((len(members.starts), int(rng.integers(2**62))) if is_split else None)
            by_torch = partial(Ensemble._by_torch, self._replace(shared_draws=shared), rng=rng)
            return through_events(by_torch, model, members, grid)
        if self.uncertain and (residual := model.drift.feature_residual):
            offsets = model.values_of(model.drift, members.values) - model.drift_values
            draws, seed = self.shared_draws or (len(offsets), None)
            of_weights = rng if seed is None else np.random.default_rng(seed)
            weights = residual.draw(offsets[:: len(offsets) // draws], of_weights)
            members = members._replace(weights=np.repeat(weights, len(offsets) // draws, axis=0))
        simulator = partial(simulate_stiff if model.stiff else simulate, model, rng=rng)
        return through_events(simulator, model, members, grid)

    def measurements(self, members: Members, grid: TimeGrid, rng: np.random.Generator, known: Any = None) -> Array:
        """Array (paths, times, names) for the observation's `reported` names: the columns, with their errors.

        `known` is the row that was measured at the first time.
        """
        model, observation = self.model, self.model.observation
        values = model.values_of(observation, members.values)
        exposure = float(observation.exposure_time(model.values_of(observation)[None])[0])
        window = np.inf if observation.fills_intervals else exposure
        fine = _with_shutter(grid, window, model.input_curve) if exposure else grid
        states = self.paths(members, fine, rng)
        forcing = np.tile(np.column_stack([fine.inputs, fine.t]), (len(states), 1, 1))
        means = observation.mean(np.concatenate([states, forcing], axis=-1), values[:, None])
        if exposure:
            opened = means[:, 1:].reshape(len(means), -1, _SHUTTER_STEPS + 1, means.shape[-1])
            averages = (opened[:, :, 1:] + opened[:, :, :-1]).mean(axis=2) / 2
            steps, dt = observation.count_steps(), np.diff(grid.t)[:, None]
            averages *= np.where(steps, dt / np.where(steps, steps, 1), 1)
            states, means = states[:, :: _SHUTTER_STEPS + 1], np.concatenate([means[:, :1], averages], axis=1)
            means = means[:, np.searchsorted(grid.t, grid.t)]  # rows at one time share their exposure
        others = [model.variables.states.index(name) for name in observation.reported[len(observation.columns) :]]
        measured = observation.persisting(observation.sample(means, values, rng), means, grid.t, known)
        found = np.concatenate([measured, states[..., others]], axis=-1)
        if not np.isfinite(found).all():
            found[~np.logical_and.accumulate(np.isfinite(found).all(axis=-1), axis=1)] = np.nan
        return found

    def _by_torch(self, members: Members, grid: TimeGrid, rng: np.random.Generator) -> Array:
        if self.model.jumps.states and self.solver.name != "builtin":
            raise ConfigError("Only the builtin solver can simulate jumps. Leave out solver.")
        if self.model.stiff and self.solver.name != "builtin":
            raise ConfigError("This model is stiff, and only the built-in solver takes implicit steps. Use that.")
        import torch

        from hybridsde.model.sde import HybridSDE
        from hybridsde.solvers.torch.latent_filter import at_pace
        from hybridsde.solvers.torch.rollout import Integrator

        model, sde, (count, d) = self.model, HybridSDE(self.model).requires_grad_(False), members.starts.shape
        generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
        draws = count if self.uncertain else 1  # paths that share a draw share its matrix products
        draws, seed = self.shared_draws or (draws, None)
        rows = members.values[:: count // draws]
        of_weights = generator if seed is None else torch.Generator().manual_seed(seed)
        values = torch.tensor(model.values_of(model.drift, rows))
        field = sde.field(values, sde.draw_weights(draws, of_weights, values) if self.uncertain else None)
        noise = sde.diffusion_for(model.noise, model.values_of(model.noise, rows))
        forcing = torch.tensor(np.column_stack([grid.inputs, grid.t])).expand(draws, count // draws, -1, -1)
        if members.paces is not None:
            forcing = at_pace(forcing, torch.tensor(members.paces).view(draws, -1))
        integrator = replace(Integrator.of(model), scheme=grid.scheme, solver=self.solver)
        if (is_bounded := bounds_along(model, members, grid) != FREE).any():
            integrator = replace(integrator, nonnegative=is_bounded)
        if model.jumps.states:
            table = model.jumps.table(model.values_of(model.jumps, members.values)).mT @ np.eye(d)[model.jumps.places]
            integrator = replace(integrator, jumps=torch.tensor(table).view(3, draws, -1, d))
        paths = np.empty((count, len(grid.t), d))
        paths[:, 0] = members.starts
        states = torch.tensor(members.starts).reshape(draws, -1, d)
        for first, last in progress(spans(grid.substeps, count * _NETWORK_COST), "Simulating"):
            part = forcing[:, :, first : last + 1]
            found = integrator.rollout(field, states, part, noise, generator, grid.substeps[first:last]).detach()
            found = found.where(found.isfinite().all(-1, keepdim=True).cummin(2).values, np.nan)
            states, paths[:, first + 1 : last + 1] = found[:, :, -1], found[:, :, 1:].flatten(0, 1).numpy()
        return paths


def _with_shutter(grid: TimeGrid, exposure: float, curve: InputCurve) -> TimeGrid:
    """The grid with, in each interval, the time at which the shutter opens and even steps from there to its end."""
    opens = 1 - np.minimum(np.minimum(exposure, np.diff(grid.t)) / np.diff(grid.t).clip(1e-300), 1 - 1e-9)
    shares = np.column_stack([np.zeros(len(opens)), np.linspace(opens, 1, _SHUTTER_STEPS + 1, axis=1)])
    places = np.append((np.arange(len(opens))[:, None] + shares[:, :-1]).ravel(), len(opens))
    t = np.interp(places, np.arange(len(grid.t)), grid.t)
    inputs, is_row = curve.at(t, grid.t, grid.inputs), np.arange(len(t)) % (_SHUTTER_STEPS + 1) == 0
    inputs[is_row] = grid.inputs
    substeps = np.ceil(grid.substeps[:, None] * np.diff(shares)).astype(np.int64).ravel()
    return TimeGrid(t, inputs, substeps, grid.scheme, is_row=is_row)
