"""The states of a latent model behind its channels, and its one check: whether there are enough of them."""

from dataclasses import replace

import numpy as np
import torch
from scipy.stats import norm, qmc

from hybridsde.analysis.finding import Finding
from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.model.codec import PACE_UNIT, LatentSDE
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.torch.latent_filter import Step, filtered_run, smoothed, with_usual_pace
from hybridsde.solvers.torch.rollout import Integrator
from hybridsde.storage.early_latent import EarlyDecoder

_LEFT_OUT = 0.1  # of the channels' variance
_LAG, _ROWS = 3, 300  # of the check: the rows between two errors, and about how many it reads


def smoothed_states(model: StateSpaceModel, run: Run) -> tuple[Array, Array]:
    """Estimate the mean and the sd (rows, d) of the state, given all rows."""
    if isinstance(model.observation, EarlyDecoder):
        return model.observation.read(run)
    (mean, covariance), size = smoothed(_steps(model, run)), len(model.variables.states)
    return mean[:, :size].numpy(), np.sqrt(np.einsum("kii->ki", covariance).clip(0))[:, :size]


def last_draws(model: StateSpaceModel, run: Run, count: int, rng: np.random.Generator) -> tuple[Array, Array | None]:
    """Draw the state (count, d) at the last row, and any pace (count,)."""
    if isinstance(model.observation, EarlyDecoder):
        return model.observation.read_last(run, count, rng)
    belief, size = with_usual_pace(_steps(model, run)[-1][1], model.observation.encoder), len(model.variables.states)
    # A Latin hypercube, since a pace that is drawn unevenly would shift the forecast's mean.
    normal = norm.ppf(qmc.LatinHypercube(belief.mean.shape[1], seed=rng).random(count))
    draws = belief.at(torch.tensor(normal))[0].numpy(force=True)
    return draws[:, :size], np.exp(PACE_UNIT * draws[:, size]) if model.observation.encoder.paced else None


def _steps(model: StateSpaceModel, run: Run) -> list[Step]:
    scaled = replace(run, values=model.observation.scaled(run.values))
    return filtered_run(LatentSDE(model).requires_grad_(False), Integrator.of(model), scaled)


def findings(model: StateSpaceModel, runs: list[Run]) -> list[Finding]:
    """Check whether the latent state is too small.

    Measurement error is new in each row, so what decoding leaves and yet persists is motion that the state lacks.
    Runs of a few rows cannot show that.
    """
    runs = [run[:_ROWS] for run in runs[:: sum(map(len, runs)) // (2 * _ROWS) + 1]]
    errors = [run.values - model.observation.mean(smoothed_states(model, run)[0], np.empty(0)) for run in runs]
    products = np.ma.masked_invalid(np.concatenate([each[_LAG:] * each[:-_LAG] for each in errors]))
    share = np.ma.filled((products / np.nanvar(np.concatenate([run.values for run in runs]), axis=0)).mean(), 0)
    message = (
        f"{share:.0%} of a typical channel's variance is motion that the latent state leaves out, "
        "and that forecasts treat as measurement error. Try a larger latent.size."
    )
    return [Finding("latent_size", message, serious=False)] if share > _LEFT_OUT else []
