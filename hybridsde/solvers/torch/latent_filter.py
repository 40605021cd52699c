"""The cubature Kalman filter of a latent model, which measures through the decoder; and its smoother."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hybridsde.data.run import Run
from hybridsde.model.codec import PACE_UNIT, Codec, LatentSDE
from hybridsde.model.vector_field import VectorField, matrix_of
from hybridsde.solvers.torch.rollout import Integrator

_REACH = 30  # standard deviations of a state, beyond which a point has diverged
_JITTER = 1e-10
_TAILS, _GRID = 3, 201  # of the paces' Student distribution: its degrees of freedom, and the points of its quadrature


class Belief(NamedTuple):
    """Normal distributions of the state and any pace: means (n, D) and covariances (n, D, D)."""

    mean: Tensor
    covariance: Tensor

    def at(self, normal: Tensor) -> Tensor:
        """Turn standard normals (..., D) into states (n, ..., D)."""
        root = torch.linalg.cholesky_ex(self.covariance + _JITTER * torch.eye(self.mean.shape[1]).to(self.mean)).L
        return self.mean[:, None] + normal @ root.mT


Step = tuple[Belief, Belief, Tensor]  # before a row and after it, and the state's covariance with that one row earlier


def at_pace(forcing: Tensor, pace: Tensor) -> Tensor:
    """Speed up each path's time by its `pace` (draws, n), in inputs and times (draws, n, times, inputs + 1)."""
    t = forcing[..., -1:]
    return torch.cat([forcing[..., :-1], t[:, :, :1] + pace[..., None, None] * (t - t[:, :, :1])], dim=-1)


def paths_of(solver: Integrator, field: VectorField, d: int, starts: Tensor, forcing: Tensor, *noise: Any) -> Tensor:
    """Integrate paths as `Integrator.rollout` does. A start of more than `d` numbers ends in its log pace."""
    if starts.shape[-1] == d:
        return solver.rollout(field, starts, forcing, *noise)
    log_pace = PACE_UNIT * starts[..., -1]
    forcing = at_pace(forcing, log_pace.detach().clamp(-1, 1).exp())
    paths = solver.rollout(field, starts[..., :-1], forcing, *noise)
    # The solvers do not differentiate by time. A faster clock moves a state along the drift, by the time elapsed.
    with torch.no_grad():
        rates = field(torch.cat([paths, forcing], dim=-1).flatten(1, 2)).view(paths.shape).nan_to_num(0, 0, 0)
    return paths + (log_pace - log_pace.detach())[..., None, None] * (forcing - forcing[:, :, :1])[..., -1:] * rates


def filtered(sde: LatentSDE, solver: Integrator, scaled: Tensor, forcing: Tensor, generator: Any = None) -> list[Step]:
    """Filter n histories of `scaled` measurements (n, rows, channels), from the encoder's reading of the first row.

    Any log pace starts standard normal, which is vague. The `generator` is for the encoder's noise in training.
    """
    codec, field, noise, n = sde.codec, sde.field(), sde.diffusion(), len(scaled)
    (mean, variance), identity = codec.encode(scaled[:, 0], generator), torch.eye(codec.size + codec.paced).to(scaled)
    belief = Belief(pad(mean, (0, codec.paced)), pad(variance, (0, codec.paced), value=1).diag_embed())
    unit, cross, steps = len(identity) ** 0.5 * torch.cat([identity, -identity]), belief.covariance, list[Step]()
    elapsed = pad(forcing[..., -1].diff(), (1, 0))
    # Of errors with memory, a row soon after another says little that is new. A replicate counts in full.
    fresh = (elapsed[..., None] / (2 * codec.log_memory.exp())).tanh().where(elapsed[..., None] > 0, 1)
    trust = codec.log_trust.exp() * fresh * ~scaled.isnan()
    a, b, c = codec.errors.coefficients(codec.errors.values().detach())
    for k, (row, weights) in enumerate(zip(scaled.nan_to_num().unbind(1), trust.unbind(1), strict=True)):
        if k:
            points, interval = belief.at(unit), forcing[None, :, k - 1 : k + 1].repeat_interleave(len(unit), 1)
            moved = paths_of(solver, field, codec.size, points.flatten(0, 1)[None], interval)[0, :, -1]
            moved = torch.cat([moved.view(n, len(unit), -1), points[..., codec.size :]], dim=-1)
            mean, after = _moments(moved.where(moved.abs() < _REACH, points))
            middle = torch.cat([(belief.mean + mean)[:, : codec.size] / 2, forcing[:, k - 1]], dim=-1)
            amplitude = noise if isinstance(noise, Tensor) else matrix_of(noise, middle[None])[0]
            added = pad(amplitude @ amplitude.mT * elapsed[:, k, None, None], (0, codec.paced) * 2)
            # No pause spreads a state beyond its range.
            belief = Belief(mean, after.mT @ after + added / added.detach().amax((1, 2), keepdim=True).clamp(1))
            cross = _moments(points)[1].mT @ after
        points = belief.at(unit)
        states, (signal, signals) = _moments(points)[1], _moments(codec.decode(points[..., : codec.size]))
        variance, errors = a + signal * (b + c * signal), row - signal
        weights = weights * codec.errors.weights(errors, variance, signals.square().sum(1))
        weighted = signals * (weights / variance)[:, None]
        gain = torch.linalg.solve_ex(weighted @ signals.mT + torch.eye(len(unit)).to(row), states).result
        updated = Belief(belief.mean + (errors[:, None] @ weighted.mT @ gain)[:, 0], states.mT @ gain)
        steps.append((belief, updated, cross))
        belief = updated
    return steps


def with_usual_pace(belief: Belief, codec: Codec) -> Belief:
    """Replace the vague prior of the pace, under which the filter found `belief`, by Student's t of the training runs.

    A short history then leaves the pace near the usual one, and a long one can still show that it is far from that.
    """
    if not codec.paced:
        return belief
    normal, variance = torch.linspace(-5, 5, _GRID).to(belief.mean), belief.covariance[:, -1, -1:]
    squares = (belief.mean[:, -1:] + variance.sqrt() * normal).square()
    usual = -(_TAILS + 1) / 2 * (squares / _TAILS / codec.log_pace_sd.exp().hypot(codec.least_pace_sd) ** 2).log1p()
    weights = (usual + (squares - normal**2) / 2).softmax(1)
    shift, gain = (weights @ normal)[:, None], belief.covariance[:, -1] / variance.sqrt()
    narrowing = (1 - (weights * (normal - shift).square()).sum(1))[:, None, None]
    return Belief(belief.mean + shift * gain, belief.covariance - narrowing * gain[:, None] * gain[..., None])


@torch.no_grad()
def filtered_run(sde: LatentSDE, solver: Integrator, scaled: Run) -> list[Step]:
    """Filter one run, whose values are on the scale of the signals."""
    forcing = torch.tensor(np.column_stack([scaled.filled_inputs(), scaled.t]))
    return filtered(sde, solver, torch.tensor(scaled.values)[None], forcing[None])


def smoothed(steps: list[Step]) -> Belief:
    """Condition each row of one history on the later rows too, by the recursion of Rauch, Tung and Striebel."""
    beliefs = [steps[-1][1]]
    for (_, own, _), (predicted, _, cross) in zip(steps[-2::-1], steps[:0:-1], strict=True):
        gain, later = cross @ torch.linalg.pinv(predicted.covariance, hermitian=True), beliefs[-1]
        mean = own.mean + (gain @ (later.mean - predicted.mean)[..., None])[..., 0]
        beliefs.append(Belief(mean, own.covariance + gain @ (later.covariance - predicted.covariance) @ gain.mT))
    return Belief(*map(torch.cat, zip(*beliefs[::-1], strict=True)))


def _moments(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of cubature points (n, points, ·), and deviations X for which XᵀX is their covariance."""
    mean = points.mean(1)
    return mean, (points - mean[:, None]) / points.shape[1] ** 0.5
