"""The filter's likelihood in torch, on windows of the data. It serves every model that the filter can fit."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from hybridsde.arrays import Array
from hybridsde.data.run import Run, median_step
from hybridsde.errors import FitError
from hybridsde.inference.filtering.refit import refit_from_optimum
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.module_parts import ModuleNoise
from hybridsde.model.noise import ConstantNoise
from hybridsde.model.observation import Innovations
from hybridsde.model.sde import HybridSDE
from hybridsde.model.vector_field import Part, VectorField, signals_along
from hybridsde.solvers.compiled.jumps import JumpInputs
from hybridsde.solvers.filter_inputs import filter_inputs
from hybridsde.solvers.particle_filter import filtered_moments
from hybridsde.solvers.run_effects import placed
from hybridsde.solvers.schemes import substep_counts
from hybridsde.solvers.smoother import filtered
from hybridsde.solvers.torch.filter import Rows, State, filter_steps
from hybridsde.solvers.torch.filter_model import FilterModel
from hybridsde.solvers.torch.jumps import components, jump_counts
from hybridsde.solvers.torch.rollout import Integrator
from hybridsde.training.assessment import Assessor
from hybridsde.training.snapshots import with_drift_of
from hybridsde.training.windows import Batch, Windows, evenly

_WORST_NATS = 50  # for each value of a diverged window
_POINTS = 4000
_GAIN_RATE = 0.2  # the likelihood fit knows the noise nearly, so its gains move slowly
_EXACT_WINDOW, _ROUGH_WINDOW, _QUIET_WINDOW = 2, 4, 16
_SLACK = 0.02  # of a state's spread, in a step
_DIFFERENCE_STEP = 1e-4  # of an innovation's sd or variance
_VALIDATED = 16_000  # steps


class NoiseGains(nn.Module):
    """Trained factors on the rows of a constant G, and on the sd of each normal error that was estimated."""

    def __init__(self, model: StateSpaceModel, is_normal: bool) -> None:
        super().__init__()
        rows = 1 if model.noise.structure == "scalar" else len(model.variables.states)
        errors = int(model.space.has_role("measurement_sd").sum())
        has_rows = isinstance(model.noise, ConstantNoise) and bool(model.noise.free)
        self.of_rows = nn.Parameter(torch.zeros(rows, 1, dtype=torch.float64), has_rows)
        self.of_errors = nn.Parameter(torch.zeros(errors, dtype=torch.float64), errors > 0 and is_normal)

    def forward(self) -> tuple[Tensor, Tensor]:
        """Compute the factors on G's rows (d or 1, 1), and on the measurement sds."""
        return (_GAIN_RATE * self.of_rows).exp(), (_GAIN_RATE * self.of_errors).exp()


class FilterAssessor(Assessor):
    """Scores a window by the filter's likelihood, from the filtered state at its first row.

    Those states, and each run's random effects, are refreshed once an epoch, and no gradient passes into them. That
    costs some efficiency, and no bias: under the right model each row's score has mean zero, given any state that was
    filtered before it.

    Args:
        model: at the start of training.
        fitted: the likelihood fit, which filters the first states.

    Attributes:
        starts: for each row, the filtered mean, the flattened covariance, how far its run's values lie from the
            model's if they vary, and the row's number.
    """

    starts: Tensor
    error_basis: Tensor

    def __init__(self, model: StateSpaceModel, fitted: StateSpaceModel, runs: list[Run], is_held_out: Array) -> None:
        starts, d = _starts(fitted, runs, model), len(model.variables.states)
        self.inputs = inputs = filter_inputs(model, runs)
        # Windows run over the filter's rows, among which are any at the times of a start or an event.
        ends = inputs.data_rows[np.cumsum([len(run) for run in runs[:-1]], dtype=int) - 1] + 1
        tables = inputs.forcing[:, -1], inputs.measured, inputs.forcing[:, :-1], starts[:, :d].numpy()
        *columns, states = (np.split(each, ends) for each in tables)
        following = np.searchsorted(inputs.data_rows, np.arange(len(starts)))
        windows = Windows(list(map(Run, *columns)), states, is_held_out[following], len(model.measured))
        windows.stretches = Windows(runs, [run.t[:, None] for run in runs], is_held_out, len(model.measured)).stretches
        super().__init__(windows, model)
        self.runs, self.parts = runs, self._parts_at(model.repeated(1))
        self.jumps = JumpInputs.of(model, model.repeated(1), inputs) if model.jumps.states else None
        self.is_normal = model.observation.is_normal and not len(inputs.edges)
        self.is_complete = model.is_exact and not windows.targets.isnan().any() and not model.variation.varying
        self.register_buffer("starts", starts, persistent=not self.is_complete)
        self.register_buffer("error_basis", _error_basis(model), persistent=False)

    def sde(self) -> HybridSDE:
        """Make the model to train, which learns the sizes of its noise too."""
        sde = HybridSDE(self.start)
        sde.gains = NoiseGains(self.start, self.is_normal)
        return sde

    def usual_length(self) -> int:
        """Choose the steps in a window. Without process noise, a step shows in many later rows."""
        return _EXACT_WINDOW if self.is_complete else _ROUGH_WINDOW if self.start.amplitude.any() else _QUIET_WINDOW

    def cut(self, first: Tensor, length: int) -> Batch:
        """Cut the windows, with the filter's `starts`."""
        return self.windows.cut(first, length)._replace(starts=self.starts[first])

    def validated_rows(self) -> Tensor:
        """Pick the first rows of the windows to validate on."""
        return evenly(self.windows.held_out, _VALIDATED // self.usual_length())[None]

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
        d, shape = len(sde.noise), batch.starts.shape[:2]
        if self.start.variation.varying:  # each window is then a lane, with its run's values
            batch = Batch(*(each.flatten(0, 1)[:, None] for each in batch))
        mean, covariance, offsets, first = batch.starts.tensor_split([d, d + d * d, -1], dim=-1)
        parts = self._parts_of(sde, field, offsets[:, 0])
        extra, covariance = (0, parts.size - d), covariance.unflatten(-1, (d, d))
        state = State(nn.functional.pad(mean, extra), nn.functional.pad(covariance, extra * 2), parts.process)
        first = first.long()
        steps = self.windows.remaining[first].minimum(torch.arange(batch.forcing.shape[2]).to(first))
        places = (first + steps).cpu().numpy()
        scores, means = self.filtered(parts, state, self._rows(batch, places), places, generator)
        paths, scores = torch.stack([state.mean, *means], dim=2)[..., :d].view(*shape, -1, d), scores.view(shape)
        return paths.where(scores.isfinite()[..., None, None], np.nan), lambda: scores

    def filtered(
        self, parts: FilterModel, state: State, rows: Rows, places: Array, generator: torch.Generator | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the log density (lanes, n) of the `rows` from a `state`, and the mean after each row."""
        steps = list(filter_steps(parts, state, rows))
        innovations = torch.stack([step.innovations for step in steps], dim=2)
        scores = self.log_densities(rows.measured, places[..., 1:], *innovations.unbind(3)).sum((2, 3))
        return scores, [step.filtered.mean for step in steps]

    def _rows(self, batch: Batch, places: Array) -> Rows:
        """Lay out the windows for the filter. `places` (lanes, n, length + 1) stand still where one ends early."""
        inputs, before, after, forcing = self.inputs, places[..., :-1], places[..., 1:], batch.forcing
        substeps = substep_counts(inputs.change[before, -1], self.integrator.step) * (after > before)
        tables = [
            (inputs.spline_coefficients, before),
            (inputs.fires, before),
            (inputs.shutter, after),
            (inputs.edges, after),
        ]
        further = [torch.tensor(table[rows], device=forcing.device) if len(table) else None for table, rows in tables]
        further.append(self.jumps and jump_counts(self.jumps, after, batch.targets.shape[-1]).to(forcing))
        moves = forcing[:, :, :-1], self.integrator.changes(forcing), forcing[:, :, 1:]
        return Rows(batch.targets, *moves, torch.tensor(substeps, device=forcing.device), None, *further)

    def log_densities(
        self, targets: Tensor, rows: Array, errors: Tensor, variances: Tensor, of_signals: Tensor
    ) -> Tensor:
        """Compute each measurement's log density from its `Innovations`.

        That of an interval, or of an error that is not normal, is the observation's own, with slopes by differences.
        """
        observation, seen = self.start.observation, ~targets.isnan()
        of_jumps = errors.new_zeros(())
        if self.jumps:
            counts = jump_counts(self.jumps, rows, targets.shape[-1]).to(errors)
            of_jumps = components(counts, errors, variances)[0].logsumexp(-1).where(seen, 0)
        if self.is_normal:
            return of_jumps - (errors**2 / variances + variances.log() + seen * math.log(2 * math.pi)) / 2
        by_error, by_variance = (_DIFFERENCE_STEP * each.detach() for each in (variances.sqrt(), variances))
        moves = [errors.new_tensor(each) for each in ([0, 1, -1, 0], [0, 0, 0, 1], [0, 0, 0, 1])]
        moved = zip((errors, variances, of_signals), (by_error, by_variance, by_variance), moves, strict=True)
        lanes = [
            (at[..., None] + step[..., None] * move).detach().flatten(0, 2).cpu().numpy() for at, step, move in moved
        ]
        values, flat = self.start.values_of(observation, self.start.repeated(4)), cast(slice, rows.ravel())
        with np.errstate(all="ignore"):
            error, variance = self.inputs.as_normal(observation, Innovations(*lanes), values, flat)
            found = errors.new_tensor(-(error**2 / variance + np.log(2 * np.pi * variance)) / 2)
        at, above, below, wider = found.view(*errors.shape, 4).where(seen[..., None], 0).unbind(-1)
        along_error = (above - below) / (2 * by_error) * (errors - errors.detach())
        return of_jumps + at + along_error + (wider - at) / by_variance * (of_signals - of_signals.detach())

    def _parts_at(self, values: Array) -> FilterModel:
        """Convert the model at rows of `values`, less the parts that are trained as modules."""
        return replace(FilterModel.of(self.start, values), takes_euler_steps=self.integrator.scheme == "euler")

    def _parts_of(self, sde: HybridSDE, field: VectorField, offsets: Tensor) -> FilterModel:
        """Assemble the filter's model, with the drawn drift, the trained noise, and any `offsets` (lanes, values)."""
        model, drawn, base = self.start, field.drawn[0], self.parts
        values = torch.cat([drawn, base.values.to(drawn)[:, drawn.shape[1] :].expand(len(drawn), -1)], dim=1)
        nonsymbolic = [_by_draw(field.parts["network"], len(drawn))] if "network" in field.parts else []
        if model.variation.varying:
            base = self._parts_at(model.values + offsets.cpu().numpy())
            values = values.repeat_interleave(len(offsets) // len(drawn), dim=0) + offsets
        if sde.external is not None:
            nonsymbolic.append(sde.external.function(values[:, : len(sde.form.known.free)]))
        base, (of_rows, of_errors) = base.to(drawn.device), sde.gains()
        return replace(
            base,
            values=values,
            nonsymbolic=nonsymbolic,
            diffusion=sde.noise_module,
            least=of_rows * base.least * of_rows.T,
            variance_function=base.variance_function * (1 + self.error_basis @ (of_errors**2 - 1)[:, None]),
        )

    def refit_noise(self, averaged: HybridSDE, sde: HybridSDE) -> None:
        """Note the present size of the noise, and filter the states anew under `averaged`."""
        model = self.snapshot(averaged)
        averaged.noise.copy_(sde.noise.copy_(torch.tensor(model.amplitude)))
        if not self.is_complete:
            with suppress(FitError):  # the earlier states serve until the model can follow the data
                self.starts.copy_(_starts(model, self.runs, model))

    @torch.no_grad()
    def validation(self, sde: HybridSDE, batch: Batch) -> tuple[float, float]:
        """Compute −ln L of the held-out rows, in nats, and the mean squared error in their windows."""
        paths, scores = self.scored_paths(sde, sde.field(), batch, self.integrator, None)
        lost, length = self.diverged(paths), batch.targets.shape[2]
        worst = scores()[~lost].sum() / max(int((~lost).sum()), 1) - _WORST_NATS * batch.targets[0, 0].numel()
        nats = -scores().where(~lost, worst).mean() * len(self.windows.held_out) / length
        paths = self.integrator.rollout(sde.field(), batch.starts[..., : len(sde.noise)], batch.forcing)
        errors = signals_along(self.start, paths, batch.forcing, sde.values())[:, :, 1:] - batch.targets
        return float(nats), float(errors[~self.diverged(paths)].square().nanmean())

    @torch.no_grad()
    def snapshot(self, sde: HybridSDE) -> StateSpaceModel:
        """Build the model that `sde` now stands for, on the CPU."""
        of_rows, of_errors = (each.cpu().numpy() for each in sde.gains())
        model, values = self.start, self.start.values.copy()
        values[model.space.has_role("measurement_sd")] *= of_errors
        if isinstance(model.noise, ConstantNoise):
            values[model.index(model.noise)] = model.noise.values_for(of_rows * model.amplitude)
        model = with_drift_of(model.at(values), sde)
        if sde.noise_module is None:
            return model
        points = self.windows.points(evenly(self.windows.trainable, _POINTS)).cpu().numpy().T
        module = copy.deepcopy(sde.noise_module).cpu().requires_grad_(True)
        module.constrain()
        noise = ModuleNoise(module, model.variables, model.amplitude.diagonal())
        return model.with_parts(noise=noise.scaled_to(points, np.empty(0)))

    def finished(self, sde: HybridSDE) -> StateSpaceModel:
        """Take the snapshot, and fit under it the values that no window trains, such as those of the start."""
        model = self.snapshot(sde)
        is_trained = model.space.has_role("measurement_sd") & self.is_normal
        is_trained[model.index(model.drift)] = is_trained[model.index(model.noise)] = True
        with suppress(FitError):
            return refit_from_optimum(model, self.runs, model.step, free=~is_trained)
        return model


def with_slack(model: StateSpaceModel, runs: list[Run]) -> StateSpaceModel:
    """Give an ODE a little process noise, so that its filter follows the data under a drift that is still wrong."""
    if model.amplitude.any():
        return model
    sizes = _SLACK * model.extent[1] * model.variables.noisy / median_step(runs) ** 0.5
    return model.with_constant_noise(np.diag(sizes))


def _starts(filtering: StateSpaceModel, runs: list[Run], model: StateSpaceModel) -> Tensor:
    """Make the rows of `FilterAssessor.starts` for `model`, by the filter of another or the same."""
    own, found = slice(len(model.variables.states)), []
    groups = [[run] for run in runs] if model.variation.varying else [runs]
    for group, moved in zip(groups, placed(filtering, runs), strict=False):
        offsets = np.zeros(len(model.values) if model.variation.varying else 0)
        for parameter in model.variation.varying:
            (value,), (median,) = (each.values[each.space.index([parameter])] for each in (moved, filtering))
            offsets[model.space.index([parameter])] = value - median
        if moved.particles:
            mean, covariance = filtered_moments(moved, group)
        else:
            moments = filtered(with_slack(moved, runs), group).moments
            mean, covariance = moments.mean[:, own], moments.covariance[:, own, own]
        found.append(np.hstack([mean, covariance.reshape(len(mean), -1), np.tile(offsets, (len(mean), 1))]))
    table = np.vstack(found)
    return torch.tensor(np.column_stack([table, np.arange(len(table))]))


def _by_draw(part: Part, draws: int) -> Part:
    """Let a part of so many `draws` take points whose lanes are a multiple of those."""
    return lambda points: part(points.reshape(draws, -1, points.shape[-1])).reshape(*points.shape[:2], -1)


def _error_basis(model: StateSpaceModel) -> Tensor:
    """Compute each measurement sd's share in the observation's variance function, (3, columns, 1, sds)."""
    is_sd = model.space.has_role("measurement_sd")
    doubled = model.values * np.where(np.eye(len(is_sd), dtype=bool)[is_sd], np.sqrt(2), 1)
    found = model.observation.variance_function(model.values_of(model.observation, np.vstack([doubled, model.values])))
    return (torch.tensor(found[..., :-1]) / torch.tensor(found[..., -1:]) - 1).nan_to_num(0)[:, :, None]
