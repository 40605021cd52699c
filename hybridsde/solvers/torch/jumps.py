"""Jumps in torch: the mixture of `solvers.compiled.jumps` for the filter, and their draws for a path."""

import numpy as np
import torch
from scipy.stats import poisson
from torch import Tensor

from hybridsde.arrays import Array
from hybridsde.solvers.compiled.jumps import JumpInputs


def jump_counts(jumps: JumpInputs, places: Array, columns: int) -> Tensor:
    """Tabulate what none, one, two or more jumps do before the rows at `places` (lanes or 1, n, rows).

    The result is (lanes, n, rows, columns, 3, 4): each count's probability, and the mean and variance that it adds.
    """
    rates, means, sds = jumps.table.mT[:, :, None, None, :, None]
    expected, fading = rates * jumps.spans[places][..., None], jumps.fading[places][..., None]
    few, rest = poisson.pmf(np.arange(3), expected), poisson.sf(2, expected)
    counts = np.concatenate([0 * few + np.arange(3), expected * poisson.sf(1, expected) / (rest + 1e-300)], axis=-1)
    own = np.concatenate([few, rest], axis=-1), counts * fading * means, counts * (fading * sds) ** 2
    table = np.zeros((*expected.shape[:3], columns, 3, 4))
    table[..., 0, 0], table[..., jumps.columns, :, :] = 1, np.stack(own, axis=-2)
    return torch.tensor(table)


def components(counts: Tensor, error: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Weigh the `counts` (..., 3, 4) by an innovation whose `variance` leaves the jumps out.

    For each count, returns ln of its share of the density over the density without jumps, its score and its precision.
    """
    (weights, shifts, added), error, variance = counts.unbind(-2), error[..., None], variance[..., None]
    precisions = 1 / (variance + added)
    squares = (error - shifts) ** 2 * precisions - error**2 / variance
    return weights.log() + ((variance * precisions).log() - squares) / 2, (error - shifts) * precisions, precisions


def drawn_jumps(table: Tensor, dt: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draw the sum of the jumps in a time `dt`, from a `table` (3, ..., d) of their rates, means and sds."""
    counts = torch.poisson(table[0] * dt, generator)
    return counts * table[1] + counts.sqrt() * table[2] * torch.randn(counts.shape, generator=generator)
