"""The observation of a latent model: many channels, decoded from a small state. Only its methods import torch."""

from typing import Any, Self

import numpy as np

from hybridsde.arrays import Array
from hybridsde.errors import ConfigError
from hybridsde.model.network_term import given_again, weights_of, with_weights
from hybridsde.model.observation import Observation
from hybridsde.model.part import Saved, Surroundings
from hybridsde.model.variables import Variables

_BLOCK = 10_000  # states decoded at once


class Decoder(Observation, saved_as="latent_decoder"):
    """The channels scatter about a network's output. Its `encoder` is the whole `Codec`, which holds its numbers."""

    def __init__(self, codec: Any, variables: Variables) -> None:
        self.encoder, self.variables, self.columns = codec, variables, tuple(codec.error)
        self.families = codec.errors.families

    @property
    def reported(self) -> tuple[str, ...]:
        return self.columns

    def variance_function(self, values: Array) -> Array:
        errors = self.encoder.errors
        return np.multiply.outer(errors.coefficients(errors.values()).numpy(force=True), np.ones(len(values)))

    def mean(self, points: Array, values: Array) -> Array:
        states = points[..., : len(self.variables.states)].reshape(-1, len(self.variables.states))
        blocks = [self.decoded(states[first : first + _BLOCK]) for first in range(0, len(states), _BLOCK)]
        return np.concatenate(blocks).reshape(*points.shape[:-1], -1)

    def decoded(self, states: Array) -> Array:
        """Decode states (n, d) into the channels without their errors."""
        signals = self.encoder.decode(self.encoder.centre.new_tensor(states))
        return signals.exp().where(self.encoder.errors.marks("lognormal"), signals).numpy(force=True)

    def sample(self, means: Array, values: Array, rng: np.random.Generator) -> Array:
        columns = zip(self.families, means.T, self.encoder.errors.values().numpy(force=True).T, strict=True)
        return np.array([family.sample(mean, own[:, None], rng) for family, mean, own in columns]).T

    def persisting(self, measured: Array, means: Array, t: Array, known: Array | None) -> Array:
        """Let the errors that add to a signal follow Ornstein–Uhlenbeck processes, widened for an unseen run."""
        codec, elapsed = self.encoder, np.diff(t, prepend=t[0])[:, None]
        adds = codec.errors.marks("normal", "student", "contaminated").numpy(force=True)
        kept = np.exp(-elapsed / codec.log_memory.exp().numpy(force=True)) * (elapsed > 0)
        errors = (measured - means) * np.sqrt((1 - kept**2) * codec.widening.numpy(force=True))
        last = errors[:, 0] if known is None else np.where(np.isnan(known), errors[:, 0], known - means[:, 0])
        for k in range(1, len(t)):
            last = errors[:, k] = errors[:, k] + kept[k] * last
        return np.where(adds, means + errors, measured)

    def saved(self) -> Saved:
        shape = {key: getattr(self.encoder, key) for key in ("error", "size", "paced", "given")}
        return shape | {"weights": weights_of(self.encoder), "probe": _probe(self.encoder)}

    @classmethod
    def restored(cls, saved: Saved, surroundings: Surroundings) -> Self:
        from hybridsde.model.codec import Codec

        given = {role: given_again(role, surroundings) for role in saved["given"]}
        codec = Codec(saved["error"], saved["size"], saved["paced"], given)
        ours, theirs = ({key: each.size for key, each in own.items()} for own in (weights_of(codec), saved["weights"]))
        if ours != theirs or not np.allclose(_probe(with_weights(codec, saved["weights"])), saved["probe"], atol=1e-3):
            raise ConfigError("This encoder or decoder has other sizes or activations. Pass the one that was fitted.")
        return cls(codec, surroundings.variables)


def _probe(codec: Any) -> Array:
    """Run both networks from one point, so that a user's modules can be recognised again."""
    return codec.run("decoder", codec.run("encoder", codec.spread.cos())).numpy(force=True)
