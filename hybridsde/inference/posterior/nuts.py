"""Pyro's no-U-turn sampler on a `Potential`, and its measures of convergence."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.infer import MCMC, NUTS
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from hybridsde.arrays import Array
from hybridsde.errors import FitError
from hybridsde.inference.posterior.potential import Potential
from hybridsde.progress import progress_bar

_WARM_UP = 200  # the coordinates are whitened already, so it only has to find the step
_LONGEST_TREE = 7
_SCATTER = (2, 1, 0.5, 0.1, 0)  # of the first points, in standard errors: as wide as the model is defined


class Chains(NamedTuple):
    """Arrays (chains, draws, unknowns) and (chains, draws)."""

    samples: Array
    diverging: Array


def sample(potential: Potential, draws: int, chains: int, seed: int) -> Chains:
    with progress_bar("Sampling", chains * (_WARM_UP + draws)) as bar, torch.random.fork_rng([]), torch.enable_grad():
        found = [
            _chain(potential, draws, rng, lambda *_: bar.update()) for rng in np.random.default_rng(seed).spawn(chains)
        ]
    return Chains(*map(np.stack, zip(*found, strict=True)))


def convergence(samples: Array) -> tuple[Array, Array]:
    """Split R-hat and the effective sample size of each unknown."""
    spread = samples.std(axis=(0, 1))
    scaled = torch.tensor((samples - samples.mean(axis=(0, 1))) / np.where(spread > 0, spread, 1))
    r_hat, sizes = split_gelman_rubin(scaled).numpy(), effective_sample_size(scaled).numpy()
    # Chains that alternate about the mean can make the estimate boundless or negative.
    most = samples[..., 0].size * np.log10(samples[..., 0].size)
    return np.nan_to_num(r_hat, nan=np.inf), np.nan_to_num(np.where((sizes < 0) | (sizes > most), most, sizes))


def _chain(potential: Potential, draws: int, rng: np.random.Generator, hook: Callable[..., Any]) -> tuple[Array, Array]:
    def energy(point: dict[str, Tensor]) -> Tensor:
        z = point["z"]
        value, gradient = potential(z.detach().numpy())
        return (z - z.detach()) @ torch.from_numpy(gradient) + value

    torch.manual_seed(int(rng.integers(2**62)))
    normal = rng.standard_normal(len(potential.centre))
    first = next((width * normal for width in _SCATTER if np.isfinite(potential(width * normal)[0])), None)
    if first is None:
        raise FitError("The likelihood is undefined beside the fitted values. Give the parameters bounds.")
    kernel = NUTS(potential_fn=energy, step_size=0.5, adapt_mass_matrix=False, max_tree_depth=_LONGEST_TREE)
    sampler = MCMC(kernel, draws, _WARM_UP, {"z": torch.tensor(first)}, hook_fn=hook, disable_progbar=True)
    sampler.run()
    diverging = np.isin(np.arange(draws), sampler.diagnostics()["divergences"]["chain 0"])
    return potential.unknowns(sampler.get_samples()["z"].numpy()), diverging
