"""The network that is trained for a horizon."""

import math

import numpy as np
import torch
from torch import Tensor

from hybridsde.arrays import Array
from hybridsde.model.features import Features
from hybridsde.model.network import Network
from hybridsde.model.residual import FeatureResidual, Layer
from hybridsde.model.variables import Variables

_NAMED = 0.5  # of the strongest: the variables that a layer is said to depend on


class SineNetwork(Network):
    """A perceptron whose first layer is all sines. It grows only linearly, so no free run diverges in finite time."""

    share_of_sines = 1.0

    def log_prior(self) -> Tensor:
        """Compute the log prior density of the means."""
        return -self.mean.square().sum() / 2

    def imitate(self, points: Tensor, drifts: Tensor, error: float) -> None:
        """Fit the last layer and the linear path to `drifts` (n, d) at `points`, by ridge regression."""
        if not drifts.any():
            return
        d, count = self.sizes[-1], sum(map(math.prod, self.shapes[-2:]))
        with torch.no_grad():
            # One draw for each row of those two matrices gives that row's feature.
            weights = self.weights().repeat(count // d, 1)
            weights[:, -count:] = torch.eye(count // d).repeat_interleave(d, dim=1) * self.prior_sd[-count:]
            state = int(self.output_scale.argmax())
            design = self.function(weights)(points.expand(len(weights), -1, -1))[..., state] / self.output_scale[state]
            gram = design @ design.T / len(points) + error * torch.eye(len(design))
            targets = (drifts / self.output_scale).nan_to_num(0, 0, 0)
            self.mean[-count:] = torch.linalg.solve(gram, design @ targets / len(points)).flatten()

    @torch.no_grad()
    def as_residual(self, variables: Variables, values: int, points: Array, weights: Array) -> FeatureResidual:
        """Write a network of one hidden layer as the built-in residual, beside a drift of so many `values`.

        Its last layer gets the posterior spread that `points` (variables, n) leave, if each shows the drift within
        1/`weights` (d,). Independent weights would not let the band grow beyond the data.
        """
        inputs, width, d = self.sizes
        first, count = (inputs + 1) * width, len(variables.names)
        entry = self.weights()[0, :first].view(inputs + 1, width).double().numpy()
        mean, scales = (each[first:].view(-1, d).double().numpy() for each in (self.mean, self.prior_sd))
        # The rows of those are the sines, a constant, the linear path, and a constant again.
        slopes = np.vstack([entry[:-1].T, np.zeros(inputs), np.eye(inputs + 1, inputs)])
        phases, linear = np.r_[entry[-1], 1, np.zeros(inputs), 1], np.arange(len(slopes)) >= width
        centre, spread = np.pad(self.centre.numpy(), (0, count - inputs)), self.spread.numpy()
        amplitudes = np.append(self.amplitudes.numpy(), np.ones(inputs + 2)) * scales[:, 0]
        features = Features(centre, np.pad(slopes / spread, [(0, 0), (0, count - inputs)]), phases, amplitudes, linear)
        layers, gram = [], (design := features(points)).T @ design
        for state in np.flatnonzero(self.output_scale.numpy()).tolist():
            powers = (mean[:width, state] * amplitudes[:width]) ** 2 + 1e-300
            turns = np.sqrt(powers @ slopes[:width] ** 2 / powers.sum())
            lengths = np.append(
                np.where(turns > _NAMED * turns.max(), spread / turns, np.inf), [np.inf] * (count - inputs)
            )
            scale = float(self.output_scale[state])
            root = np.linalg.cholesky(np.linalg.inv(np.eye(len(gram)) + (scale * weights[state]) ** 2 * gram))
            posterior = mean[:, state].copy(), root, np.zeros((len(mean), values))
            layers.append(Layer(state, features.scaled(scale), *posterior, lengths, None))
        return FeatureResidual(layers, variables)
