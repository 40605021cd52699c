"""All that comes before the drift: the rows to hold out, the coordinates, and the runs as seen in them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hybridsde.arrays import Array
from hybridsde.data.held_out import held_out_mask
from hybridsde.data.run import Run
from hybridsde.model.codec import Codec
from hybridsde.model.decoder import summaries
from hybridsde.training.latent.coordinates import fit_projection, fit_readout, in_coordinates_of, survey
from hybridsde.training.latent.pace_reading import fit_reader
from hybridsde.training.latent.pacing import paces_differ, period_of, run_paces
from hybridsde.training.options import HELD_OUT, LatentOptions
from hybridsde.training.windows import Windows

_STEPS_PER_MEMORY = 8  # of the likelihood fit: closer rows differ mostly by the encoder's error
_MEMORIES_PER_BLOCK = 60  # so that its held-out share holds a window or two
_WHOLE_RUNS = (0.53, 2)  # the multiples of the wanted share that may be held out as whole runs


@dataclass(frozen=True)
class Start:
    """Attributes:
    windows: whose `states` are what the encoder reads.
    paces: of each row's run; 1 without `latent.pace`.
    memory: the rows in which the channels decorrelate.
    period: the rows in a turn of any steady rhythm, or 0.
    """

    codec: Codec
    windows: Windows
    paces: Tensor
    memory: int
    period: int

    @torch.no_grad()
    def encoded_runs(self) -> list[Run]:
        """Encode the training rows as runs in the latent coordinates, thinned, and timed at pace 1."""
        windows, rows = self.windows, self.windows.trainable
        breaks = (rows + windows.remaining[rows]).diff().nonzero()[:, 0] + 1
        stretches = [part[:: max(self.memory // _STEPS_PER_MEMORY, 1)] for part in rows.tensor_split(breaks)]
        return [
            Run(
                (windows.forcing[part, -1] * self.paces[part]).numpy(),
                self.codec.encode(windows.states[part])[0].numpy(),
                windows.forcing[part, :-1].numpy(),
            )
            for part in stretches
            if len(part) > 1
        ]


@torch.no_grad()
def start_from(
    runs: list[Run],
    channels: tuple[str, ...],
    shape: LatentOptions,
    source: Codec | None,
    seed: int,
    held_out: float = HELD_OUT,
) -> Start:
    """Find the coordinates and the paces. With the codec of a `source`, the states mean the same in both models."""
    assert shape.frames is not None
    size, memory = survey(runs)
    windows = _windows(runs, shape.frames, memory, held_out)
    own = Codec(channels, source.size if source else shape.size or size, shape.frames, False, seed)
    fit_projection(own, windows, memory)
    fit_readout(own, windows)
    codec = in_coordinates_of(source, own, windows) if source else own
    paces = torch.ones(len(windows.states), dtype=torch.float64)
    owners = torch.repeat_interleave(torch.tensor([len(run) for run in runs]))
    if paces_differ(own, windows, owners, memory) if shape.pace is None else shape.pace:
        paces = run_paces(own, windows, owners, memory)
        codec.pace = fit_reader(codec, own, windows, paces, owners, seed)
    return Start(codec, windows, paces, memory, period_of(own, windows, memory))


def _windows(runs: list[Run], frames: int, memory: int, held_out: float) -> Windows:
    usual = np.nanmean(np.concatenate([run.values for run in runs]), axis=0)
    starts = [summaries(run, frames, usual) for run in runs]
    for run, rows in zip(runs, starts, strict=True):
        rows[: frames - 1] = rows[np.isnan(run.values).all(axis=1)] = np.nan
    return Windows(runs, starts, _held_out(runs, memory, held_out), runs[0].values.shape[1])


def _held_out(runs: list[Run], memory: int, share: float) -> Array:
    """Mark the rows to hold out: the last runs if they make a fair share, or else blocks.

    Whole runs are better, since a new run is what the encoder will meet.
    """
    ends = np.cumsum([len(run) for run in runs])
    first = ends[np.argmin(np.abs(ends / ends[-1] - (1 - share)))]
    if _WHOLE_RUNS[0] <= (1 - first / ends[-1]) / share <= _WHOLE_RUNS[1]:
        return np.arange(ends[-1]) >= first
    return held_out_mask(ends[-1], share, _MEMORIES_PER_BLOCK * memory)
