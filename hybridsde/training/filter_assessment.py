"""Training through the filter: for a user's module on rough data, and for a diffusion that is a module."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from hybridsde.data.run import Run
from hybridsde.errors import FitError
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.module_parts import ModuleNoise
from hybridsde.model.noise import ConstantNoise
from hybridsde.model.sde import HybridSDE
from hybridsde.model.vector_field import VectorField
from hybridsde.solvers.smoother import filtered
from hybridsde.solvers.torch.filter import Rows, State, filter_steps
from hybridsde.solvers.torch.filter_model import FilterModel
from hybridsde.solvers.torch.rollout import Integrator, window_splines
from hybridsde.training.assessment import Assessor
from hybridsde.training.snapshots import with_drift_of
from hybridsde.training.windows import Batch, Windows, evenly

_WORST_NATS = 50  # for each value of a diverged window
_POINTS = 4000
_GAIN_RATE = 0.2  # the likelihood fit knows the noise nearly, so its gains move slowly


class NoiseGains(nn.Module):
    """Trained factors on the rows of a constant G, and on each measurement sd that the likelihood fit estimated."""

    def __init__(self, model: StateSpaceModel) -> None:
        super().__init__()
        rows = 1 if model.noise.structure == "scalar" else len(model.variables.states)
        errors = int(model.space.has_role("measurement_sd").sum())
        is_constant = isinstance(model.noise, ConstantNoise)
        self.of_rows = nn.Parameter(torch.zeros(rows, 1, dtype=torch.float64), requires_grad=is_constant)
        self.of_errors = nn.Parameter(torch.zeros(errors, dtype=torch.float64), requires_grad=errors > 0)

    def forward(self) -> tuple[Tensor, Tensor]:
        """Compute the factors on G's rows (d or 1, 1), and on the measurement sds."""
        return (_GAIN_RATE * self.of_rows).exp(), (_GAIN_RATE * self.of_errors).exp()


class FilterAssessor(Assessor):
    """Scores a window by the filter's likelihood, from the filtered state at its first row.

    Those states are refreshed once an epoch, and no gradient passes into them. That costs some efficiency, and no
    bias: under the right model each row's score has mean zero, given any state that was filtered before it.

    Args:
        model: at the start of training.
        start: the likelihood fit, which filters the first states.

    Attributes:
        moments: for each row, the filtered mean and then the flattened covariance.
    """

    moments: Tensor
    error_basis: Tensor

    def __init__(self, model: StateSpaceModel, start: StateSpaceModel, runs: list[Run], windows: Windows) -> None:
        scheme, step = model.as_fitted
        integrator = Integrator(step, scheme, model.held_inputs, smooth_inputs=model.smooth_inputs)
        super().__init__(windows, integrator, model)
        self.model, self.runs = model, runs
        self.parts = replace(
            FilterModel.of(model, model.repeated(1)), nonsymbolic=[], takes_euler_steps=scheme == "euler"
        )
        self.is_complete = model.is_exact and not windows.targets.isnan().any()
        self.register_buffer("moments", _filtered_moments(start, runs), persistent=not self.is_complete)
        self.register_buffer("error_basis", _error_basis(model), persistent=False)

    def cut(self, first: Tensor, length: int) -> Batch:
        """Cut the windows, and take their `starts` from the rows of `moments`."""
        return self.windows.cut(first, length)._replace(starts=self.moments[first])

    def repeats(self, length: int) -> float:
        """Count each step's evidence once, as the filter does."""
        return 1

    def scored_paths(
        self,
        sde: HybridSDE,
        field: VectorField,
        batch: Batch,
        integrator: Integrator,
        generator: torch.Generator | None,
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        """Filter the windows. Returns the filtered means, and a function that gives the targets' log density."""
        parts, d = self._parts_of(sde, field), len(sde.noise)
        mean, covariance = batch.starts[..., :d], batch.starts[..., d:].unflatten(-1, (d, d))
        extra = (0, parts.size - d)
        state = State(nn.functional.pad(mean, extra), nn.functional.pad(covariance, extra * 2), parts.process)
        change = self.integrator.changes(batch.forcing)
        substeps = (change[..., -1] / self.integrator.step - 1e-3).ceil().clamp(1).long() * (change[..., -1] > 0)
        spline = torch.cat([window_splines(each[None]) for each in batch.forcing]) if self.model.smooth_inputs else None
        rows = Rows(
            batch.targets,
            batch.forcing[:, :, :-1],
            change,
            batch.forcing[:, :, 1:],
            substeps,
            spline_coefficients=spline,
        )
        steps = list(filter_steps(parts, state, rows))
        errors, variances, _ = torch.stack([step.innovations for step in steps], dim=2).unbind(3)
        constants = ~batch.targets.isnan() * math.log(2 * math.pi)
        scores = -(errors**2 / variances + variances.log() + constants).sum((2, 3)) / 2
        paths = torch.stack([mean, *(step.filtered.mean[..., :d] for step in steps)], dim=2)
        return paths.where(scores.isfinite()[..., None, None], np.nan), lambda: scores

    def _parts_of(self, sde: HybridSDE, field: VectorField) -> FilterModel:
        """Assemble the filter's model, with the drawn drift and the trained noise of `sde`."""
        base, values = self.parts.to(sde.noise.device), field.drawn[0]
        others = base.values[:, values.shape[1] :].expand(len(values), -1)
        nonsymbolic = [field.parts["network"]] if "network" in field.parts else []
        if sde.external is not None:
            nonsymbolic.append(sde.external.function(values[:, : len(sde.form.known.free)]))
        of_rows, of_errors = sde.gains()
        return replace(
            base,
            values=torch.cat([values, others], dim=1),
            nonsymbolic=nonsymbolic,
            diffusion=sde.noise_module,
            least=of_rows * base.least * of_rows.T,
            variance_function=base.variance_function + self.error_basis @ (of_errors**2 - 1)[:, None],
        )

    def refit_noise(self, averaged: HybridSDE, sde: HybridSDE) -> None:
        """Note the present size of the noise, and filter the states anew under `averaged`."""
        model = self.snapshot(averaged)
        averaged.noise.copy_(sde.noise.copy_(torch.tensor(model.amplitude)))
        if not self.is_complete:
            with suppress(FitError):  # the earlier states serve until the model can follow the data
                self.moments.copy_(_filtered_moments(model, self.runs))

    @torch.no_grad()
    def validation(self, sde: HybridSDE, batch: Batch) -> tuple[float, float]:
        """Compute −ln L of the held-out rows, in nats, and the mean squared error in their windows."""
        paths, scores = self.scored_paths(sde, sde.field(), batch, self.integrator, None)
        lost, length = self.diverged(paths), batch.targets.shape[2]
        worst = scores()[~lost].sum() / max(int((~lost).sum()), 1) - _WORST_NATS * batch.targets[0, 0].numel()
        nats = -scores().where(~lost, worst).mean() * len(self.windows.held_out) / length
        return float(nats), self._forecast_error(sde, batch)

    def _forecast_error(self, sde: HybridSDE, batch: Batch) -> float:
        """Compute the mean squared error of noise-free paths from the filtered means, in columns that show a state."""
        paths = self.integrator.rollout(sde.field(), batch.starts[..., : len(sde.noise)], batch.forcing)
        shown = self.model.observation.shown
        errors = paths[:, :, 1:, list(shown.values())] - batch.targets[..., list(shown)]
        return float(errors[~self.diverged(paths)].square().nanmean())

    @torch.no_grad()
    def snapshot(self, sde: HybridSDE) -> StateSpaceModel:
        """Build the model that `sde` now stands for, on the CPU."""
        of_rows, of_errors = (each.cpu().numpy() for each in sde.gains())
        model, values = self.model, self.model.values.copy()
        values[model.space.has_role("measurement_sd")] *= of_errors
        if isinstance(model.noise, ConstantNoise):
            values[model.index(model.noise)] = model.noise.values_for(of_rows * model.amplitude)
        model = with_drift_of(model.at(values), sde)
        if sde.noise_module is None:
            return model
        points = self.windows.points(evenly(self.windows.trainable, _POINTS)).cpu().numpy().T
        module = copy.deepcopy(sde.noise_module).cpu().requires_grad_(True)
        noise = ModuleNoise(module, model.variables, model.amplitude.diagonal())
        return model.with_parts(noise=noise.scaled_to(points, np.empty(0)))


def _filtered_moments(model: StateSpaceModel, runs: list[Run]) -> Tensor:
    found, own = filtered(model, runs), slice(len(model.variables.states))
    rows = found.inputs.data_rows
    mean, covariance = found.moments.mean[rows, own], found.moments.covariance[rows, own, own]
    return torch.tensor(np.hstack([mean, covariance.reshape(len(rows), -1)]))


def _error_basis(model: StateSpaceModel) -> Tensor:
    """Compute what each measurement sd adds to the observation's variance function, (3, columns, 1, sds)."""
    is_sd = model.space.has_role("measurement_sd")
    doubled = model.values * np.where(np.eye(len(is_sd), dtype=bool)[is_sd], np.sqrt(2), 1)
    found = model.observation.variance_function(model.values_of(model.observation, np.vstack([doubled, model.values])))
    return torch.tensor(found[..., :-1] - found[..., -1:])[:, :, None]
