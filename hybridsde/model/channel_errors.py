"""The measurement errors of a latent model's channels, in torch."""

import torch
from torch import Tensor, distributions, nn

from hybridsde.model.error_families import FAMILIES

_RANGE = 7  # of the logarithm of a value about its first one, so that an exact channel keeps a finite density
_LEAST_DISPERSION = 1e-6


class ChannelErrors(nn.Module):
    """Each channel's error family with its values, which are `first` times exp(`log_factors`) where they are `free`.

    As for other sensors, a *signal* is a channel's mean, or under `lognormal` the mean of its logarithm.
    """

    first: Tensor
    free: Tensor

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.names, self.families = names, [FAMILIES[name] for name in names]
        self.log_factors = nn.Parameter(torch.zeros(2 + ("contaminated" in names), len(names), dtype=torch.float64))
        for name in ("first", "free"):
            self.register_buffer(name, torch.ones_like(self.log_factors))

    def marks(self, *families: str) -> Tensor:
        """Mark the channels of these families."""
        return torch.tensor([name in families for name in self.names], device=self.first.device)

    def values(self) -> Tensor:
        """Compute each family's own parameters, (2 or 3, channels)."""
        return self.first * (self.free * self.log_factors).clamp(-_RANGE, _RANGE).exp()

    def coefficients(self, values: Tensor) -> Tensor:
        """Compute (a, b, c) as (3, channels): the error of a signal s has the variance a + b s + c s²."""
        found = values.new_zeros(3, len(self.names))
        for name in set(self.names):
            for row, value in enumerate(FAMILIES[name].variance_function(values)):  # type: ignore[arg-type]
                found[row] += self.marks(name) * torch.as_tensor(value, dtype=found.dtype, device=found.device)
        return found

    def log_density(self, scaled: Tensor, signals: Tensor, spread: Tensor | None = None) -> Tensor:
        """Compute the log density of each `scaled` measurement (..., channels), or 0 where it is missing.

        `spread` is the variance of an uncertain signal. It widens the error, and makes a count negative binomial. No
        gradient then reaches the errors' own values, which would take a share of the process noise.
        """
        values = self.values() if spread is None else self.values().detach()
        (a, b, c), seen = self.coefficients(values), scaled.nan_to_num()
        variance = a + signals * (b + c * signals) + (0 if spread is None else spread)
        found = _normal_density(seen - signals, variance)
        if (is_mixed := self.marks("contaminated")).any():
            found = torch.logaddexp(*_components(seen - signals, variance, values)).where(is_mixed, found)
        if (is_heavy := self.marks("student")).any():
            heavy = distributions.StudentT(values[1], signals, variance.sqrt(), validate_args=False)
            found = heavy.log_prob(seen).where(is_heavy, found)
        if (is_count := self.marks("poisson", "negative_binomial")).any():
            means = signals.where(is_count, 1)
            excess = (variance / means - 1).clamp(_LEAST_DISPERSION)
            counts = distributions.NegativeBinomial(means / excess, logits=excess.log(), validate_args=False)
            found = counts.log_prob(seen * is_count).where(is_count, found)
        return found.where(~scaled.isnan(), 0)

    def weights(self, errors: Tensor, variance: Tensor, spread: Tensor) -> Tensor:
        """Compute the share of its usual information that each reading gives a filter: little, if it is an outlier.

        The `errors` (n, channels) have the sensor's `variance`, and the `spread` of their prediction.
        """
        values, found = self.values().detach(), torch.ones_like(errors)
        if (is_heavy := self.marks("student")).any():
            found = ((values[1] + 1) / (values[1] + errors.square() / (variance + spread))).where(is_heavy, found)
        if (is_mixed := self.marks("contaminated")).any():
            outlying = _components(errors, variance + spread, values).softmax(0)[1]
            found = (1 - outlying * values[2] ** 2 / (variance + values[2] ** 2)).where(is_mixed, found)
        return found


def _normal_density(errors: Tensor, variance: Tensor) -> Tensor:
    return -(errors.square() / variance + (2 * torch.pi * variance).log()) / 2


def _components(errors: Tensor, variance: Tensor, values: Tensor) -> Tensor:
    """Stack the log densities of contaminated `errors` as usual readings and as outliers, each times its share."""
    share = values[1].clamp(max=0.5)
    usual, outlying = _normal_density(errors, variance), _normal_density(errors, variance + values[2] ** 2)
    return torch.stack([usual + (-share).log1p(), outlying + share.log()])
