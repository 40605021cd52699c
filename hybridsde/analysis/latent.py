"""A latent model at work on measured channels: their states, and their future."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from hybridsde.analysis.finding import Finding
from hybridsde.arrays import Array
from hybridsde.data.run import Run, bridged
from hybridsde.errors import DataError, listing, warn
from hybridsde.model.codec import Codec
from hybridsde.model.model import Model
from hybridsde.model.pace import at_pace
from hybridsde.solvers.compiled.simulation import TimeGrid
from hybridsde.solvers.schemes import Solver
from hybridsde.solvers.torch.rollout import Integrator

_BLOCK = 10_000  # states decoded at once
_LEFT_OUT = 0.1  # of the channels' variance
_MEMORY = 100  # rows of history in which a missing value is looked for


def summaries(run: Run, frames: int, usual: Array) -> Array:
    """For each row, the level and the slope of a line through each channel's `frames` rows up to it.

    The first rows lie on the first line. Gaps are bridged, and a channel without any value takes its `usual` one.
    """
    filled = bridged(run.t, run.values)
    filled = np.where(np.isnan(filled), usual, filled)
    t, values = (sliding_window_view(rows, frames, axis=0) for rows in (run.t, filled))
    t = t - t.mean(axis=1, keepdims=True)
    levels = values.mean(axis=-1)
    slopes = np.einsum("kcf,kf->kc", values - values[..., :1], t) / (t**2).sum(axis=1, keepdims=True)
    early = levels[0] + np.outer(run.t[: frames - 1] - run.t[frames - 1], slopes[0])
    return np.hstack([np.vstack([early, levels]), np.pad(slopes, [(frames - 1, 0), (0, 0)], "edge")])


def encoded(codec: Codec, run: Run) -> tuple[Array, Array]:
    """The mean and the sd of the state at each row. Where nothing is measured, the sd is the state's whole spread."""
    with torch.no_grad():
        mean, sd = codec.encode(_read(codec, run))
    return mean.numpy(), np.where(np.isnan(run.values).all(axis=1, keepdims=True), 1, sd.numpy())


def decoded(codec: Codec, states: Array) -> Array:
    if states.shape[-1:] != (codec.size,) or not states.size:
        raise DataError(f"The latent states have shape {states.shape}. Give shape (..., {codec.size}).")
    with torch.no_grad():
        blocks = torch.tensor(states).reshape(-1, codec.size).split(_BLOCK)
        return torch.cat([codec.decode(block) for block in blocks]).view(*states.shape[:-1], -1).numpy()


def findings(codec: Codec, runs: list[Run]) -> list[Finding]:
    """Measurement error is new in each row. What decoding leaves and yet persists is motion that the state lacks."""
    spread = codec.spread[: len(codec.channels)].numpy()
    errors = [(run.values - decoded(codec, encoded(codec, run)[0])) / spread for run in runs if len(run) > codec.frames]
    # Rows further apart than the encoder reads share none of its error.
    products = np.concatenate([np.empty(0), *((e[codec.frames :] * e[: -codec.frames]).ravel() for e in errors)])
    if np.isnan(products).all():
        raise DataError(f"A diagnosis needs more than the {codec.frames} rows that the encoder reads. Give more.")
    message = (
        f"{np.nanmean(products):.0%} of a typical channel's variance is motion that the latent state leaves out, "
        "and that forecasts treat as measurement error. Try a larger latent.size."
    )
    return [Finding("latent_size", message, serious=False)] if np.nanmean(products) > _LEFT_OUT else []


@torch.no_grad()
def measured_paths(
    model: Model, history: Run, grid: TimeGrid, values: Array, rng: np.random.Generator, solver: Solver
) -> Array:
    """Array (paths, times, channels), with measurement error, for a path for each row of `values`.

    `course` begins at the last row of `history`.
    """
    sde, codec, count = model.sde, model.codec, len(values)
    assert codec is not None
    generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
    summary = _read(codec, history[-max(_MEMORY, codec.frames) :])[-1:]
    mean, sd = codec.encode(summary)
    starts = mean + sd * torch.tensor(rng.standard_normal((count, 1, codec.size)))
    forcing = torch.tensor(np.column_stack([grid.inputs, grid.t])).expand(count, 1, -1, -1)
    if codec.pace:
        forcing = at_pace(forcing, codec.pace.draw(*codec.pace_cues(summary), _strata(count, rng)))
    integrator = Integrator(model.equations.step, "rk4", sde.held_inputs, solver)
    field = sde.field(torch.tensor(values), sde.draw_weights(count, generator))
    paths = decoded(codec, integrator.rollout(field, starts, forcing, sde.diffusion(), generator)[:, 0].numpy())
    paths[~np.logical_and.accumulate(np.isfinite(paths).all(axis=-1), axis=1)] = np.nan
    return paths + codec.measurement_sd.numpy() * rng.standard_normal(paths.shape)


def _strata(count: int, rng: np.random.Generator) -> torch.Tensor:
    """Standard normals (count, 1), one from each slice of equal probability: the pace dominates a forecast's mean."""
    return torch.special.ndtri(torch.tensor((rng.permutation(count) + rng.random(count)) / count))[:, None]


def _read(codec: Codec, run: Run) -> torch.Tensor:
    if len(run) < codec.frames:
        raise DataError(f"The encoder reads {codec.frames} rows, but the data has {len(run)}. Give more of them.")
    if absent := [name for name, column in zip(codec.channels, run.values.T, strict=True) if np.isnan(column).all()]:
        warn(f"There is no value of {listing(absent, 5)} to encode. Its mean stands in, so the state may be off.")
    return torch.tensor(summaries(run, codec.frames, codec.centre[: len(codec.channels)].numpy()))
