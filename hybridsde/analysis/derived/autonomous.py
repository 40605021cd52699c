"""A model with its inputs held still, at its estimate and at draws from its uncertainty."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hybridsde.analysis.paths import grid_for
from hybridsde.arrays import Array
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.compiled.simulation import Members, TimeGrid
from hybridsde.solvers.ensemble import Ensemble
from hybridsde.symbolic.tape import Tape

_DRAWS, _DRAWS_OF_NETWORK, _LINEAR_DRAWS = 1000, 200, 400
_DIFFERENCE_STEP = 1e-3  # of a state's spread, which also suits a network in single precision
_STRAIGHT = 1e-7
_FEWEST_SUBSTEPS = 5


class LinearSystems(NamedTuple):
    """dh = J h dt + G dW, measured as H h plus an error. The first axis holds the estimate, and then the draws.

    Attributes:
        jacobians, covariances, readouts: J, G Gᵀ with what any jumps add, and H.
        error_variances, exposures: of each column, and the time over which the sensors average.
    """

    jacobians: Array
    covariances: Array
    readouts: Array
    error_variances: Array
    exposures: Array


@dataclass(frozen=True)
class AutonomousModel:
    """Arrays of states are (n, d), and those of draws have a first axis more.

    Attributes:
        forcing: the inputs, and the time at which the drift is taken and simulations begin.
        start: a state that the data visited.
    """

    model: StateSpaceModel
    forcing: Array
    start: Array
    seed: int = 0

    @property
    def names(self) -> tuple[str, ...]:
        """The states' names."""
        return self.model.variables.states

    @cached_property
    def extent(self) -> Array:
        """The centre and the spread of each state in the data, (2, d)."""
        centre, spread = self.model.extent
        return np.array([centre, np.where(spread > 0, spread, np.abs(centre) + (centre == 0))])

    @property
    def is_scalar_diffusion(self) -> bool:
        """Whether there is one state, which moves by noise, without jumps, and alike at all times."""
        model = self.model
        return len(self.names) == 1 and bool(model.amplitude.any()) and not (model.jumps.states or model.uses_time)

    @cached_property
    def _values(self) -> Array:
        count = _DRAWS if self.model.drift.with_undetected.is_symbolic else _DRAWS_OF_NETWORK
        return self.model.draw(count, np.random.default_rng(self.seed))

    def _points(self, states: Array) -> Array:
        return np.vstack([states.T, np.tile(self.forcing[:, None], len(states))])

    def drift(self, states: Array) -> Array:
        """Return the drift (n, d) at the estimate."""
        return self.model.drift_at(self._points(states)).T

    def jacobians(self, states: Array) -> Array:
        """Return the drift's derivative (n, d, d) by the states."""
        if self.model.drift.is_symbolic:
            return self.model.drift.jacobian(self._points(states), self.model.drift_values)
        steps = np.diag(_DIFFERENCE_STEP * self.extent[1])
        return np.stack([(self.drift(states + e) - self.drift(states - e)) / (2 * e.max()) for e in steps], axis=-1)

    def drift_draws(self, states: Array) -> Array:
        """Return the drift (draws, n, d) under each draw of the values, and of any network's weights."""
        drift, values = self.model.drift.with_undetected, self.model.values_of(self.model.drift, self._values)
        if drift.is_symbolic:
            return _for_rows(drift.tape, self._points(states), values)
        import torch

        from hybridsde.model.sde import HybridSDE

        sde, rows = HybridSDE(replace(self.model, drift=drift)).requires_grad_(False), torch.tensor(values)
        field = sde.field(rows, sde.draw_weights(len(rows), torch.Generator().manual_seed(self.seed), rows))
        return field(torch.tensor(self._points(states).T).expand(len(rows), -1, -1)).detach().numpy()

    def covariances(self, states: Array) -> Array:
        """Return G Gᵀ (n, d, d) at the estimate."""
        sizes = self.model.diffusion_at(self._points(states))
        return sizes @ sizes.mT

    def variance_draws(self, states: Array) -> Array:
        """Return the diagonal (draws, n, d) of G Gᵀ under each draw."""
        noise, points = self.model.noise, self._points(states)
        values = self.model.values_of(noise, self._values)
        if noise.is_constant:
            return np.repeat(np.sum(noise.amplitude(values) ** 2, axis=-1)[:, None], len(states), axis=1)
        if noise.is_symbolic:
            return _for_rows(noise.tape, points, values) ** 2
        return np.array([np.sum(noise.at(points, row) ** 2, axis=-1) for row in values])

    def linear_systems(self) -> LinearSystems | None:
        """Return the model as matrices; None unless the drift and the signals are affine, and all noise is constant."""
        model, observation, (centre, spread) = self.model, self.model.observation, self.extent
        values = np.vstack([model.values, self._values[:_LINEAR_DRAWS]])
        of_sensors, d = model.values_of(observation, values), len(centre)
        if not (model.is_symbolic and model.noise.is_constant and observation.is_normal):
            return None
        variances = observation.variance_function(of_sensors)
        offsets = np.vstack([np.zeros(d), np.eye(d), np.random.default_rng(0).normal(0, 3, (20, d))])
        points = self._points(centre + offsets * spread)
        drifts = _for_rows(model.drift.tape, points, model.values_of(model.drift, values))
        signals = observation.mean(np.tile(points.T, (len(values), 1, 1)), of_sensors[:, None])
        slopes = [each[:, 1 : d + 1] - each[:, :1] for each in (drifts, signals)]
        for each, slope in zip((drifts, signals), slopes, strict=True):
            errors = np.abs(each[0, :1] + offsets @ slope[0] - each[0])
            if not np.all(errors <= _STRAIGHT * np.abs(each[0]).max(axis=0)):
                return None
        if variances[1:].any() or not np.allclose(observation.scaled(np.full((1, len(model.measured)), 2.0)), 2):
            return None
        # In units of the spreads, so that the matrices are well scaled.
        amplitudes = model.noise.amplitude(model.values_of(model.noise, values)) / spread[:, None]
        of_jumps = model.jumps.variances(model.values_of(model.jumps, values), d) / spread**2
        return LinearSystems(
            jacobians=slopes[0].mT / spread[:, None],
            covariances=amplitudes @ amplitudes.mT + of_jumps[..., None] * np.eye(d),
            readouts=slopes[1].mT,
            error_variances=variances[0].T,
            exposures=observation.exposure_time(of_sensors),
        )

    def simulator(self, count: int, draws: int | None) -> Callable[[Array, float, int, Array], Array]:
        """Return a function that continues some of `count` paths.

        They share `draws` draws of the values, or else all have the estimate.

        From all their states, the step, the number of steps and the paths wanted, it makes (wanted, 1 + steps, d).
        """
        rng, (ensemble, values) = np.random.default_rng([self.seed, bool(draws)]), self._ensemble(count, draws)

        elapsed = 0.0

        def advance(states: Array, step: float, steps: int, wanted: Array) -> Array:
            nonlocal elapsed
            grid, elapsed = self._grid(step, steps + 1, elapsed), elapsed + step * steps
            if draws and not self.model.drift.with_undetected.is_symbolic:  # each group of paths must keep its weights
                return ensemble.paths(Members(states, values), grid, rng)[wanted]
            return ensemble.paths(Members(states[wanted], values[wanted]), grid, rng)

        return advance

    def measurements(self, count: int, draws: int | None, dt: float, rows: int, with_error: bool) -> Array:
        """Simulate the columns (count, rows, columns) from `start`: as measured, or else the bare signals."""
        rng, (ensemble, values) = np.random.default_rng([self.seed, bool(draws)]), self._ensemble(count, draws)
        members, grid = Members(np.tile(self.start, (count, 1)), values), self._grid(dt, rows)
        # Integrated noise needs substeps for its power at the highest frequencies.
        if not self.model.variables.noisy.all():
            grid = grid._replace(substeps=np.maximum(grid.substeps, _FEWEST_SUBSTEPS))
        if with_error:
            return ensemble.measurements(members, grid, rng)[..., : len(self.model.measured)]
        states, observation = ensemble.paths(members, grid, rng), self.model.observation
        points = np.concatenate([states, np.broadcast_to(self.forcing, (count, rows, len(self.forcing)))], axis=-1)
        return observation.mean(points, self.model.values_of(observation, values)[:, None])

    def _ensemble(self, count: int, draws: int | None) -> tuple[Ensemble, Array]:
        if not draws:
            return Ensemble(self.model), self.model.repeated(count)
        ensemble = Ensemble(self.model, uncertain=True, shared_draws=(draws, self.seed))
        return ensemble, np.repeat(self._values[:draws], count // draws, axis=0)

    def _grid(self, dt: float, rows: int, elapsed: float = 0.0) -> TimeGrid:
        t = self.forcing[-1] + elapsed + dt * np.arange(rows)
        return grid_for(self.model, t, np.tile(self.forcing[:-1], (rows, 1)))


def _for_rows(tape: Tape, points: Array, values: Array) -> Array:
    """Evaluate a tape (rows, n, outputs) at points (variables, n), for each row of `values`."""
    return tape.broadcast([*points, *values.T[..., None]], (len(values), points.shape[1]))
