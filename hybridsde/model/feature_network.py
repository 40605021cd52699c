"""The built-in residual in torch, as Lightning trains it. It starts at the closed-form posterior."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from hybridsde.arrays import Array
from hybridsde.model.residual import FeatureResidual, Layer, Warp

# Every parameter is in about its standard errors, so that one learning rate suits all. These are the others' units.
_LOG_UNIT = 0.1  # of the logarithms of the posterior's widths and of the gain
_STRETCH_UNIT = 0.01  # of the logarithm of a length scale
_WARP_UNIT = 0.02  # of the last warping layer's weights, in standard deviations of the data


class FeatureNetwork(nn.Module):
    """Trains each layer's posterior, its length scales and its prior's gain, and any warping layers.

    The posterior keeps the closed form's full covariance, and learns a factor on each column of its root.

    Attributes:
        precision: of the sines. Single precision is enough for gradients, and several times quicker.
    """

    def __init__(self, residual: FeatureResidual) -> None:
        super().__init__()
        self.variables, self.size = residual.variables, len(residual.mean)
        self.precision, self._sizes = torch.float64, [len(layer.mean) for layer in residual.layers]
        self.layers = nn.ModuleList(map(_TrainedLayer, residual.layers))
        self.warp = residual.warp and _TrainedWarp(residual.warp)

    def _layers(self) -> list["_TrainedLayer"]:
        return list(self.layers)  # type: ignore[arg-type]

    def weights(self, normal: Tensor | None = None, offset: Tensor | None = None) -> Tensor:
        """Return weights (draws, size): the mean alone, or a draw for each row of standard normals.

        `offset` (draws, values) is how far the drift's values lie from their estimate.
        """
        normals = [None] * len(self._sizes) if normal is None else normal.split(self._sizes, dim=-1)
        return torch.cat([layer.weights(own, offset) for layer, own in zip(self._layers(), normals, strict=True)], -1)

    def function(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the map from points (draws, n, variables) to drifts (draws, n, d) under these `weights`."""
        layers, count = self._layers(), len(self.variables.states)
        centre, placement = layers[0].centre, torch.eye(count).to(weights)[[layer.state for layer in layers]]
        frequencies, phases, amplitudes, linear = map(
            torch.cat, zip(*(each.about(centre) for each in layers), strict=True)
        )
        placement = placement.repeat_interleave(torch.tensor(self._sizes, device=weights.device), dim=0)
        scaled = (weights * amplitudes)[..., None] * placement
        slopes, levels = (frequencies.T * linear) @ scaled, (phases * linear)[None] @ scaled
        waves, phases, scaled = (each.to(self.precision) for each in (frequencies.T, phases, scaled * ~linear[:, None]))

        def residual(points: Tensor) -> Tensor:
            centred = (self.warp(points) if self.warp else points) - centre
            sines = torch.addmm(phases, centred.flatten(0, 1).to(self.precision), waves).sin()
            return (sines.unflatten(0, centred.shape[:2]) @ scaled + (centred @ slopes + levels)).to(points.dtype)

        return residual

    def kl(self) -> Tensor:
        """Return KL(q(w) ‖ p(w)), under the learned gains."""
        return torch.stack([layer.kl() for layer in self._layers()]).sum()

    def log_prior(self) -> Tensor:
        """Return what the evidence's lower bound adds to the expected log likelihood."""
        return -self.kl() + (self.warp.log_prior() if self.warp else 0)

    def constrain(self) -> None:
        """Do nothing: every value of the parameters is valid."""

    def figures(self) -> dict[str, float]:
        """Return the evidence and the prior's scales, by TensorBoard tag."""
        return self.fitted().figures()

    @torch.no_grad()
    def fitted(self, offset: Tensor | None = None) -> FeatureResidual:
        """Return the residual as trained, for an estimate of the drift's values that has moved by `offset`."""
        layers = [layer.fitted(offset) for layer in self._layers()]
        return FeatureResidual(layers, self.variables, self.warp.fitted() if self.warp else None)


class _TrainedLayer(nn.Module):
    centre: Tensor
    frequencies: Tensor
    phases: Tensor
    amplitudes: Tensor
    linear: Tensor
    mean: Tensor
    root: Tensor
    coupling: Tensor
    length_scales: Tensor

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        features, self.state, self._start = layer.features, layer.state, layer
        arrays = {name: getattr(features, name) for name in ("centre", "frequencies", "phases", "amplitudes", "linear")}
        arrays |= {name: getattr(layer, name) for name in ("mean", "root", "coupling", "length_scales")}
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array))
        shapes = {"shift": len(features), "log_widths": len(features), "stretch": len(features.centre), "log_gain": 1}
        self.shift, self.log_widths, self.stretch, self.log_gain = (
            nn.Parameter(torch.zeros(size, dtype=torch.float64)) for size in shapes.values()
        )

    def weights(self, normal: Tensor | None, offset: Tensor | None) -> Tensor:
        shift = self.shift.sinh()  # as that of `HybridSDE`
        whitened = shift[None] if normal is None else shift + (_LOG_UNIT * self.log_widths).exp() * normal
        weights = self.mean + whitened @ self.root.T
        return weights if offset is None else weights + offset @ self.coupling.T

    def about(self, centre: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the frequencies, the phases about another `centre`, the amplitudes, and marks for the linear path."""
        frequencies = self._stretched()
        return frequencies, self.phases + frequencies @ (centre - self.centre), self.amplitudes, self.linear

    def kl(self) -> Tensor:
        log_widths, log_gain = _LOG_UNIT * self.log_widths, _LOG_UNIT * self.log_gain[0]
        squares = self.weights(None, None).square().sum() + self.root.square().sum(0) @ (2 * log_widths).exp()
        log_det = (self.root.diagonal().log() + log_widths - log_gain).sum()
        return (squares * (-2 * log_gain).exp() - len(self.mean)) / 2 - log_det

    def _stretched(self) -> Tensor:
        return self.frequencies * (-_STRETCH_UNIT * self.stretch).exp()

    def fitted(self, offset: Tensor | None) -> Layer:
        """Fold the gain into the amplitudes, so that the weights' prior is standard normal again."""
        gain = (_LOG_UNIT * self.log_gain).exp()
        features = replace(
            self._start.features,
            **{name: _array(getattr(self, name)) for name in ("centre", "phases")},
            frequencies=_array(self._stretched()),
            amplitudes=_array(self.amplitudes * gain),
        )
        return self._start._replace(
            features=features,
            mean=_array(self.weights(None, offset)[0] / gain),
            root=_array(self.root * (_LOG_UNIT * self.log_widths).exp() / gain),
            coupling=_array(self.coupling / gain),
            length_scales=_array(self.length_scales * (_STRETCH_UNIT * self.stretch).exp()),
        )


class _TrainedWarp(nn.Module):
    """Its weights are point estimates, under normal priors of variance 1 over the number of a layer's inputs."""

    centre: Tensor
    spread: Tensor

    def __init__(self, warp: Warp) -> None:
        super().__init__()
        self.register_buffer("centre", torch.tensor(warp.centre))
        self.register_buffer("spread", torch.tensor(warp.spread))
        self._units = [len(matrix) ** -0.5 for matrix in warp.matrices]
        self._units[-1] *= _WARP_UNIT
        self.matrices = nn.ParameterList(torch.tensor(m / u) for m, u in zip(warp.matrices, self._units, strict=True))

    def _scaled(self) -> list[Tensor]:
        return [matrix * unit for matrix, unit in zip(self.matrices, self._units, strict=True)]

    def forward(self, points: Tensor) -> Tensor:
        values = (points - self.centre) / self.spread.where(self.spread > 0, np.inf)
        for depth, matrix in enumerate(self._scaled()):
            values = (values.tanh() if depth else values) @ matrix[:-1] + matrix[-1]
        return points + values * self.spread

    def log_prior(self) -> Tensor:
        return -torch.stack([matrix.square().sum() * len(matrix) for matrix in self._scaled()]).sum() / 2

    def fitted(self) -> Warp:
        return Warp(_array(self.centre), _array(self.spread), list(map(_array, self._scaled())))


def _array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().numpy().copy()
