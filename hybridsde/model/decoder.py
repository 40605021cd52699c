"""The observation of a latent model: many channels, decoded from a small state. Only its methods import torch."""

from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import ndtri

from hybridsde.arrays import Array
from hybridsde.data.run import Run, bridged
from hybridsde.errors import DataError, listing, warn
from hybridsde.model.network_term import weights_of, with_weights
from hybridsde.model.observation import Observation, Starts
from hybridsde.model.part import Saved, Surroundings
from hybridsde.model.variables import Variables

if TYPE_CHECKING:
    from torch import Tensor

    from hybridsde.model.codec import Codec

_BLOCK = 10_000  # states decoded at once
_MEMORY = 100  # rows of history in which a missing value is looked for


class Decoder(Observation, saved_as="decoder"):
    """The channels are normal about a network's output. Its `encoder` is the whole `Codec`."""

    encoder: "Codec"

    def __init__(self, codec: "Codec", variables: Variables) -> None:
        self.encoder, self.variables, self.columns = codec, variables, codec.channels

    @property
    def reported(self) -> tuple[str, ...]:
        return self.columns

    @property
    def rows_read(self) -> int:
        return self.encoder.frames

    def variance_function(self, values: Array) -> Array:
        found = np.zeros((3, len(self.columns), len(values)))
        found[0] = self.measurement_sd(values)[:, None] ** 2
        return found

    def measurement_sd(self, values: Array) -> Array:
        return self.encoder.measurement_sd.detach().numpy()

    def mean(self, points: Array, values: Array) -> Array:
        import torch

        with torch.no_grad():
            blocks = torch.tensor(points[..., : self.encoder.size]).reshape(-1, self.encoder.size).split(_BLOCK)
            return torch.cat([self.encoder.decode(block) for block in blocks]).view(*points.shape[:-1], -1).numpy()

    def sample(self, means: Array, values: Array, rng: np.random.Generator) -> Array:
        return means + self.measurement_sd(values) * rng.standard_normal(means.shape)

    def read(self, run: Run) -> tuple[Array, Array]:
        """Encode each row into the state's mean and sd.

        Where nothing is measured, the sd is the state's whole spread.
        """
        import torch

        with torch.no_grad():
            mean, sd = self.encoder.encode(self._summaries(run))
        return mean.numpy(), np.where(np.isnan(run.values).all(axis=1, keepdims=True), 1, sd.numpy())

    def read_last(self, history: Run, count: int, rng: np.random.Generator) -> Starts:
        codec = self.encoder
        summary = self._summaries(history[-max(_MEMORY, codec.frames) :])[-1:]
        mean, sd = (each.detach().numpy() for each in codec.encode(summary))
        states = mean + sd * rng.standard_normal((count, codec.size))
        if codec.pace is None:
            return Starts(states)
        # One normal from each slice of equal probability, since the pace dominates a forecast's mean.
        normal = summary.new_tensor(ndtri((rng.permutation(count) + rng.random(count)) / count))
        return Starts(states, codec.pace.draw(*codec.pace_cues(summary), normal).numpy())

    def _summaries(self, run: Run) -> "Tensor":
        codec = self.encoder
        if len(run) < codec.frames:
            raise DataError(f"The encoder reads {codec.frames} rows, but the data has {len(run)}. Give more of them.")
        if absent := [name for name, column in zip(self.columns, run.values.T, strict=True) if np.isnan(column).all()]:
            warn(f"There is no value of {listing(absent, 5)} to encode. Its mean stands in, so the state may be off.")
        return codec.centre.new_tensor(summaries(run, codec.frames, codec.centre[: len(self.columns)].numpy()))

    def saved(self) -> Saved:
        return {"shape": self.encoder.arguments(), "weights": weights_of(self.encoder)}

    @classmethod
    def restored(cls, saved: Saved, surroundings: Surroundings) -> Self:
        from hybridsde.model.codec import Codec

        return cls(with_weights(Codec(**saved["shape"]), saved["weights"]), surroundings.variables)


def summaries(run: Run, frames: int, usual: Array) -> Array:
    """Fit a line through each channel's `frames` rows up to each row, and return its level and slope.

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
