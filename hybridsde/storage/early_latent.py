"""The observation of a latent model that was saved in format 2 or 3. It reads such a model, and none is made anew.

That model has no filter. Its encoder reads the state, and a regression the pace, off the last few rows alone.
"""

from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import ndtr, ndtri, softmax

from hybridsde.arrays import Array
from hybridsde.data.run import Run, bridged
from hybridsde.errors import DataError
from hybridsde.model.decoder import Decoder
from hybridsde.model.network_term import with_weights
from hybridsde.model.observation import Observation
from hybridsde.model.part import Saved, Surroundings
from hybridsde.model.variables import Variables

# The saved numbers were fitted under these constants, so none may change.
_WIDTH, _START_SD, _LEAST_SD, _STEEPEST = 64, 0.1, 1e-3, 4
_LEADING, _HARMONICS, _TURN, _SURPRISE, _PACE_PRECISION = 4, 12, 0.3, 3, 200


class EarlyDecoder(Decoder, saved_as="decoder"):
    """Each of its maps is linear plus a network. Its `encoder` is only the shape that was saved."""

    def __init__(self, shape: Any, weights: dict[str, Array], variables: Variables) -> None:
        self.encoder, self.weights, self.variables, self.columns = shape, weights, variables, tuple(shape["channels"])
        self.centre, self.spread = (weights[name][: len(self.columns)] for name in ("centre", "spread"))
        self.rows_read = shape["frames"]

    def variance_function(self, values: Array) -> Array:
        sds = (np.exp(self.weights["log_sd"]) + _LEAST_SD) * self.spread
        return np.multiply.outer(np.outer([1, 0, 0], sds**2), np.ones(len(values)))

    def decoded(self, states: Array) -> Array:
        return self.centre + self.spread * (states @ self.weights["readout"] + self._network("decoder", states))

    def sample(self, means: Array, values: Array, rng: np.random.Generator) -> Array:
        return means + self.measurement_sd(values) * rng.standard_normal(means.shape)

    persisting = Observation.persisting

    def read(self, run: Run) -> tuple[Array, Array]:
        """Encode each row into the state's mean and sd."""
        scaled = self._scaled(self._summaries(run))
        correction, log_sd = np.hsplit(self._network("encoder", scaled), 2)
        sd = np.where(np.isnan(run.values).all(axis=1, keepdims=True), 1, np.minimum(_START_SD * np.exp(log_sd), 1))
        return scaled @ self.weights["projection"] + correction, sd

    def read_last(self, history: Run, count: int, rng: np.random.Generator) -> tuple[Array, Array | None]:
        """Draw the state at the last row, and any pace: from a mixture of two normals, given the pace's reading."""
        mean, sd = self.read(history)
        states = mean[-1] + sd[-1] * rng.standard_normal((count, mean.shape[1]))
        if not self.encoder["paced"]:
            return states, None
        reading = self._pace_reading(self._summaries(history)[-1])
        offset, gain, sd, centre, spread = groups = self.weights["pace.calibration"].T
        first = softmax(-(((reading - centre) / spread) ** 2) / 2 - np.log(spread))[0] if np.diff(groups).any() else 1
        level = ndtr(ndtri((rng.permutation(count) + rng.random(count)) / count))
        group = (level >= first).astype(int)
        within = (level - group * first) / np.where(group, 1 - first, first)
        return states, np.exp((offset + gain * reading)[group] + sd[group] * ndtri(within.clip(1e-12, 1 - 1e-12)))

    def _summaries(self, run: Run) -> Array:
        """Fit a line through each channel's last rows up to each row, and return its level and slope."""
        if len(run) < (frames := self.rows_read):
            raise DataError(f"This model reads {frames} rows, but the data has {len(run)}. Give more, or fit again.")
        filled = bridged(run.t, run.values)
        filled = np.where(np.isnan(filled), self.centre, filled)
        t, values = (sliding_window_view(rows, frames, axis=0) for rows in (run.t, filled))
        t, levels = t - t.mean(axis=1, keepdims=True), values.mean(axis=-1)
        slopes = np.einsum("kcf,kf->kc", values - values[..., :1], t) / (t**2).sum(axis=1, keepdims=True)
        early = levels[0] + np.outer(run.t[: frames - 1] - run.t[frames - 1], slopes[0])
        return np.hstack([np.vstack([early, levels]), np.pad(slopes, [(frames - 1, 0), (0, 0)], "edge")])

    def _scaled(self, summaries: Array) -> Array:
        levels, slopes = np.hsplit((summaries - self.weights["centre"]) / self.weights["spread"], 2)
        return np.hstack([levels, slopes.clip(-_STEEPEST, _STEEPEST)])

    def _network(self, name: str, rows: Array) -> Array:
        import torch

        from hybridsde.model.network import Network

        own = {key.removeprefix(f"{name}."): each for key, each in self.weights.items() if key.startswith(f"{name}.")}
        network = with_weights(Network([rows.shape[1], _WIDTH, len(own["output_scale"])], fades=True), own)
        return network.function(network.weights().detach())(torch.tensor(rows)[None])[0].numpy()

    def _pace_reading(self, summary: Array) -> float:
        """Estimate the pace less 1 by generalised least squares, with what is usual blended from nearby anchors."""
        own = {key.removeprefix("pace."): each for key, each in self.weights.items() if key.startswith("pace.")}
        cues, place = summary / self.weights["spread"], (self._scaled(summary) @ self.weights["projection"])[:_LEADING]
        if self.encoder.get("phased"):
            phase, orders = np.arctan2(*(np.append(cues, 1) @ own["phase.plane"])[::-1]), np.arange(_HARMONICS + 1)
            for _ in range(2):  # Gauss–Newton steps towards the nearest point of the usual cycle
                waves = np.outer([1, 1j], np.exp(1j * orders * phase)) * [np.ones_like(orders), orders]
                values, slopes = np.hstack([waves.real, waves.imag[:, 1:]])
                weights, cycle = slopes @ own["phase.weighted"], own["phase.cycle"]
                phase += np.clip(weights @ (cues - values @ cycle) / (slopes @ cycle @ weights), -_TURN, _TURN)
            place = np.array([np.cos(phase), np.sin(phase)])
        shares = softmax(-np.square((place - own["anchors"]) / own["bandwidth"]).sum(axis=1) / 2)
        usual, shifts, filters = (shares @ own[name] for name in ("usual", "shifts", "filters"))
        sensitivity = usual * np.repeat([0, 1], len(self.columns)) + shifts
        precision = max(filters @ sensitivity, 0) + _PACE_PRECISION
        return float(filters @ (cues - usual).clip(-_SURPRISE, _SURPRISE) / precision)

    def saved(self) -> Saved:
        return {"shape": self.encoder, "weights": self.weights}

    @classmethod
    def restored(cls, saved: Saved, surroundings: Surroundings) -> Self:
        return cls(saved["shape"], saved["weights"], surroundings.variables)
