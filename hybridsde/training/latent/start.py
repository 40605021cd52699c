"""All that comes before the drift: the rows to hold out, the first states, and a codec that agrees with them."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hybridsde.arrays import Array
from hybridsde.data.held_out import held_out_mask
from hybridsde.data.run import Run
from hybridsde.model.codec import Codec, LatentSDE
from hybridsde.model.sensors import Sensors
from hybridsde.solvers.torch.latent_filter import filtered_run, smoothed
from hybridsde.solvers.torch.rollout import Integrator
from hybridsde.training.latent.coordinates import first_states, spread_of, survey
from hybridsde.training.windows import Windows, evenly

_STEPS_PER_MEMORY = 8  # of the likelihood fit: closer rows differ mostly by the error of the first states
_MEMORIES_PER_BLOCK = 60  # so that its held-out share holds a window or two
_WHOLE_RUNS = (0.53, 2)  # the multiples of the wanted share that may be held out as whole runs
_STEPS, _BATCH, _RATE, _RATE_OF_SOURCE = 500, 256, 0.01, 0.001  # of the codec's first fit
STATE_NOISE, _EMPHASIS = 0.15, 10  # in that fit: the noise on what is decoded, and the precision of what is encoded
_SAMPLE, _PARTS = 20_000, (2, 16)  # of a cross-validation: its most rows, and its fewest and most parts
_FIRST_ERROR, _CONSTANT_ERROR = 0.3, 1e-3  # of a channel's spread, and of 1


class Start(NamedTuple):
    """Attributes:
    windows: whose `states` are the first ones, and whose `targets` are on the scale of the signals.
    encoded: the training rows as runs of those states, thinned.
    memory: the rows in which the channels decorrelate.
    """

    codec: Codec
    windows: Windows
    encoded: list[Run]
    memory: int


def start_from(runs: list[Run], sensors: Sensors, options: Any, source: LatentSDE | None) -> Start:
    """Find the first states, and fit the codec to them. Only the size and the memory see the held-out rows.

    The smoother of a `source` gives the states, and its networks are the prior.
    """
    scaled, shape = [replace(run, values=sensors.scaled(run.values)) for run in runs], options.latent
    size, memory = survey(scaled)
    is_held_out = _held_out(runs, memory, options.training.held_out)
    windows = Windows(runs, [run.t[:, None] for run in runs], is_held_out, len(sensors.columns))  # states come later
    windows.targets, rows = torch.tensor(np.concatenate([run.values for run in scaled])), windows.trainable
    if source:
        codec, solver = copy.deepcopy(source.codec), Integrator(windows.dt)
        states = np.vstack([smoothed(filtered_run(source, solver, run)).mean[:, : codec.size] for run in scaled])
    else:
        states = first_states(scaled, rows.numpy(), windows.remaining.numpy(), shape.size or size, memory)
        codec = Codec({each.column: each.error for each in sensors.sensors}, states.shape[1], False, shape.modules)
        codec.centre = windows.targets[rows].nanmean(0).nan_to_num()
        codec.spread = torch.tensor(spread_of(windows.targets[rows].numpy()))
    windows.states, windows.spread = torch.tensor(states), torch.tensor(states.std(axis=0))
    _fit_codec(codec, sensors, windows, _RATE_OF_SOURCE if source else _RATE, options.seed)
    _describe_errors(codec, windows, evenly(rows, _SAMPLE))
    return Start(codec, windows, _encoded_runs(windows, max(memory // _STEPS_PER_MEMORY, 1)), memory)


@torch.no_grad()
def _describe_errors(codec: Any, windows: Windows, rows: Tensor) -> None:
    """Measure for each channel how long what decoding leaves persists, and how much larger it will be in a new run.

    For the latter the decoder's outputs are mixed anew by least squares, without each part of the `rows` in turn.
    """
    now, later = (windows.targets[own] - codec.decode(windows.states[own]) for own in (rows, rows + 1))
    correlation = ((now * later).nanmean(0) / now.square().nanmean(0)).nan_to_num().clamp(0.01, 0.99)
    codec.log_memory.data = (-windows.dt / correlation.log()).log()
    signals, errors = pad(codec.run("decoder", windows.states[rows]), (0, 1), value=1), now.nan_to_num()
    gram, squares = signals.T @ signals + torch.eye(signals.shape[1]), 0
    parts = int(np.clip(len((rows + windows.remaining[rows]).unique()), *_PARTS))
    for own, left in zip(signals.tensor_split(parts), errors.tensor_split(parts), strict=True):
        change = torch.linalg.solve(gram - own.T @ own, signals.T @ errors - own.T @ left)
        squares += (left - own @ change).square().sum(0)
    codec.widening = (squares / errors.square().sum(0)).nan_to_num(1).clamp(1)


def _encoded_runs(windows: Windows, every: int) -> list[Run]:
    rows, states, forcing = windows.trainable.numpy(), windows.states.numpy(), windows.forcing.numpy()
    t, stretches = forcing[:, -1], np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    kept = [part[np.unique(t[part], return_index=True)[1]][::every] for part in stretches]
    return [Run(t[part], states[part], forcing[part, :-1]) for part in kept if len(part) > 1]


@torch.enable_grad()
def _fit_codec(codec: Any, sensors: Sensors, windows: Windows, rate: float, seed: int) -> None:
    """Fit the decoder and the errors to the first states of the training rows, and the encoder to find those."""
    errors, rows, generator = codec.errors, windows.trainable, torch.Generator().manual_seed(seed)
    for i, (family, sensor) in enumerate(zip(errors.families, sensors.sensors, strict=True)):
        rough = _FIRST_ERROR * float(codec.spread[i]) or _CONSTANT_ERROR
        values = family.first_values(rough, float(codec.centre[i].hypot(codec.spread[i])) or 1)
        errors.first[: len(values), i], errors.free[0, i] = torch.tensor(values), sensor.sd is None
        if sensor.sd is not None:  # 0 is as exact as a density can be
            errors.first[0, i] = sensor.sd or _CONSTANT_ERROR * rough
    codec.prior_mean = torch.nn.utils.parameters_to_vector(codec.weights()).detach()
    scales = [*codec.parameters(recurse=False), errors.log_factors]
    trained = [each.requires_grad_() for each in (*codec.weights(), *scales)]
    optimiser = torch.optim.Adam([{"params": codec.weights()}, {"params": scales, "lr": 10 * _RATE}], rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _STEPS)
    for picked in rows[torch.randint(len(rows), (_STEPS, _BATCH), generator=generator)]:
        seen, states = windows.targets[picked], windows.states[picked]
        mean, variance = codec.encode(seen, generator)
        squares = (mean - states).square()
        loss = (_EMPHASIS * squares + squares.detach() / variance + variance.log()).sum() / 2
        decoded = codec.decode(states + STATE_NOISE * torch.randn(states.shape, generator=generator))
        loss -= errors.log_density(seen, decoded).sum()
        (loss / _BATCH - codec.log_prior() / len(rows)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()


def _held_out(runs: list[Run], memory: int, share: float) -> Array:
    """Mark the rows to hold out: the last runs if they make a fair share, or else blocks.

    Whole runs are better, since a new run is what the model will meet.
    """
    ends = np.cumsum([len(run) for run in runs])
    first = ends[np.argmin(np.abs(ends / ends[-1] - (1 - share)))]
    if _WHOLE_RUNS[0] <= (1 - first / ends[-1]) / share <= _WHOLE_RUNS[1]:
        return np.arange(ends[-1]) >= first
    return held_out_mask(ends[-1], share, _MEMORIES_PER_BLOCK * memory)
