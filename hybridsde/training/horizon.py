"""Training for a horizon: the rollout likelihood in torch, and the network that it trains.

Single steps can mislead, as where the rows were smoothed or a state is missing. So the network learns from whole
windows alone, and starts at zero.
"""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hybridsde.arrays import Array
from hybridsde.data.run import Run, by_run
from hybridsde.errors import FitError
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.network_term import with_network
from hybridsde.model.sde import HybridSDE
from hybridsde.model.sine_network import SineNetwork
from hybridsde.model.vector_field import VectorField, signals_along
from hybridsde.solvers.smoother import filtered
from hybridsde.solvers.torch.rollout import Integrator
from hybridsde.training.assessment import Assessor
from hybridsde.training.network_start import Sample
from hybridsde.training.options import NetworkOptions
from hybridsde.training.snapshots import with_drift_of
from hybridsde.training.windows import Batch, Windows, evenly

_HISTORY = 20  # rows, before which the filter knows little of a state that is not measured
_STEPS = 25_000  # of all the windows on which errors are measured
_POINTS = 4000
_WORST = 100  # times the usual squared error, for a window that diverges
_FLOOR = 1e-4  # of a column's spread: smaller errors are the solver's
_IMITATION = 1e-6  # the squared error of an imitated drift, as a share of its size


class HorizonAssessor(Assessor):
    """Scores noise-free forecasts from the filter's states, each column in units of its mean squared error.

    Those errors are measured anew in each epoch, so training lowers the sum of their logarithms, as the fit of the
    terms for the horizon has done.

    Args:
        model: at the start of training, less its network.
        fitted: the fit for the horizon, which filters the first states.
    """

    draws, follows_noise = 1, False
    variances: Tensor

    def __init__(self, model: StateSpaceModel, fitted: StateSpaceModel, runs: list[Run], is_held_out: Array) -> None:
        windows = Windows(runs, _states(fitted, runs), is_held_out, len(model.measured), model.events)
        super().__init__(windows, model)
        self.runs, self.length, self.hides_states = runs, 1, len(model.observation.shown) < len(model.variables.states)
        self.register_buffer("variances", torch.tensor(np.nanvar(windows.targets.numpy(), axis=0)))
        if self.hides_states:  # they move with the drift, so a checkpoint must hold them
            windows.register_buffer("states", windows.states)

    def sample(self, fitted: StateSpaceModel, horizon: int) -> Sample:
        """Note the `horizon`, and return what `fitted` has beyond the model, weighted by what forecasts can tell.

        A wrong rate shows if it moves a state by as much as a forecast errs, and each window shows that once.
        """
        windows, sde, self.length = self.windows, HybridSDE(fitted), min(horizon, int(self.windows.remaining.max()))
        points, first = windows.points(evenly(windows.trainable, _POINTS)), self._spread(windows.trainable)
        ends = first + windows.remaining[first].clamp(max=self.length)
        with torch.no_grad():
            # The error of the rate along the data's own states, so that no state is blamed for another's error.
            rows = torch.minimum(first[0, :, None] + torch.arange(self.length + 1), ends[0, :, None])
            along = windows.points(rows)
            rates = sde.drift(along.flatten(0, 1)).view(*rows.shape, -1)
            missed = (along[:, -1] - along[:, 0])[:, : len(sde.noise)] - torch.trapezoid(rates, along[..., -1:], dim=1)
            sizes = (missed / (along[:, -1, -1:] - along[:, 0, -1:])).square().nanmean(0).sqrt()
        targets = torch.tensor((fitted.drift_at(points.numpy().T) - self.start.drift_at(points.numpy().T)).T)
        sizes = torch.fmax(sizes, _FLOOR * windows.spread / (self.length * windows.dt))
        sds = sizes * math.sqrt(self.length * len(points) / len(windows.trainable))
        self.shown = points.numpy().T, 1 / sds.numpy()
        return Sample(points, targets, (1 / sds).expand_as(targets), sizes.hypot(targets.square().mean(0).sqrt()))

    def _spread(self, rows: Tensor) -> Tensor:
        """Pick first rows (1, n) among `rows`, of windows that are as whole as can be."""
        remaining = self.windows.remaining[rows]
        whole = rows[remaining >= min(self.length, int(remaining.max()) // 2 + 1)]
        return evenly(whole, max(_STEPS // self.length, 4))[None]

    def validated_rows(self) -> Tensor:
        """Pick the first rows of the windows to validate on."""
        return self._spread(self.windows.held_out)

    def repeats(self, length: int) -> float:
        """Count a window's errors as one, since they move together."""
        return length

    def scored_paths(
        self, sde: HybridSDE, field: VectorField, batch: Batch, integrator: Integrator, generator: torch.Generator
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        """Roll out the paths. Also returns a function that gives their scores, up to a constant."""
        paths = self.paths(sde, field, batch, integrator, generator)
        return paths, lambda: -(self._errors(sde, paths, batch) ** 2 / self.variances).sum((2, 3)) / 2

    def _errors(self, sde: HybridSDE, paths: Tensor, batch: Batch) -> Tensor:
        signals = signals_along(self.start, paths, batch.forcing, sde.values())[:, :, 1:]
        return (signals - batch.targets.nan_to_num()).where(~batch.targets.isnan(), 0)

    @torch.no_grad()
    def _mean_squares(self, sde: HybridSDE, batch: Batch) -> Tensor:
        paths, seen = self.integrator.rollout(sde.field(), batch.starts, batch.forcing), ~batch.targets.isnan()
        lost = self.diverged(paths)[..., None, None]
        squares = self._errors(sde, paths, batch).square().where(~lost, _WORST * self.variances * seen)
        floor = _FLOOR**2 * (self.windows.targets - self.windows.targets.nanmean(0)).square().nanmean(0)
        return squares.sum((0, 1, 2)) / seen.sum((0, 1, 2)).clamp(1) + floor

    def refit_noise(self, averaged: HybridSDE, sde: HybridSDE) -> None:
        """Measure the errors anew under `averaged`, from states that it has filtered."""
        with suppress(FitError):  # the earlier states serve until the model can follow the data
            if self.hides_states:
                self.windows.states.copy_(torch.tensor(np.vstack(_states(self.snapshot(averaged), self.runs))))
        self.variances.copy_(self._mean_squares(averaged, self.cut(self._spread(self.windows.trainable), self.length)))

    def validation(self, sde: HybridSDE, batch: Batch) -> tuple[float, float]:
        """Compute −ln L of the held-out rows under normal errors of the forecasts, and their mean squared error."""
        squares = self._mean_squares(sde, batch)
        nats = (2 * math.pi * math.e * squares).log().sum() / 2 * len(self.windows.held_out)
        return float(nats), float(squares.mean())

    @torch.no_grad()
    def snapshot(self, sde: HybridSDE) -> StateSpaceModel:
        """Build the model that `sde` now stands for. One layer of sines becomes the built-in residual."""
        model, network = with_drift_of(self.start, sde), sde.network
        if isinstance(network, SineNetwork) and len(network.sizes) == 3:
            residual = copy.deepcopy(network).cpu().as_residual(model.variables, len(model.drift.free), *self.shown)
            return replace(model, drift=model.drift.with_residuals(residual))
        return model


def with_sine_network(model: StateSpaceModel, sample: Sample, shape: NetworkOptions, seed: int) -> StateSpaceModel:
    """Give `model` a network whose last layer is fitted to the `sample`."""
    inputs, d = sample.points[:, : None if shape.time else -1], len(model.variables.states)
    network = SineNetwork([inputs.shape[1], *[shape.width] * shape.depth, d], False, seed)
    network.scale_to(inputs, sample.sizes * torch.tensor(model.variables.noisy))
    network.imitate(sample.points, sample.targets, _IMITATION)
    return with_network(model, network)


def _states(model: StateSpaceModel, runs: list[Run]) -> list[Array]:
    """Return each run's filtered states, with NaN where too few rows have been read to know them."""
    inputs, moments, _ = filtered(model, runs)
    states = by_run(moments.mean[inputs.data_rows], runs)
    for own in states if len(model.observation.shown) < states[0].shape[1] and not model.initial.stated else ():
        own[: min(_HISTORY, len(own) // 4)] = np.nan
    return states
