"""Where the training of a user's network starts: Laplace's posterior, under a prior that the evidence chooses.

Single steps give noisy values of the drift. Levenberg–Marquardt fits the weights to those, and between its steps the
prior variance of each group of weights follows MacKay's rule Σ w² / γ, where γ counts how many of them the data
determines. The data informs few directions, whatever the network's size. So the Gauss–Newton matrix is found on those
alone, by a subspace iteration that needs only forward and backward passes.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hybridsde.arrays import Array
from hybridsde.inference.likelihoods.steps import Steps
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.scaled_module import ModuleResidual

_FIRST_RANK, _MOST_RANK = 24, 384
_MOST_WORK, _FEWEST_STEPS = 1e7, 1000  # steps times weights
_FIRST_UPDATE = 3  # iterations under the first prior, so that no weight is pruned before it has found its use
_LARGEST_FACTOR = 1.6  # on a prior's sd, in one iteration
_INERTIA = 0.2, 0.01  # added to Σ w² and to γ of a group or of one weight, so that an idle one keeps its prior
_LEAST_INFORMATION = 0.02  # of the prior's, in a direction that is kept
_SETTLED = 0.1  # nats of evidence in an iteration


class Sample(NamedTuple):
    """Noisy values (n, d) of the residual at points (n, variables), and 1/sd for each; 0 where there is none.

    Attributes:
        sizes: (d,), how large each state's residual may be.
    """

    points: Tensor
    targets: Tensor
    weights: Tensor
    sizes: Tensor

    @classmethod
    def of(cls, steps: Steps, base: StateSpaceModel, chosen: Array) -> Self:
        """Collect what the steps of the `chosen` rows show beyond the drift of `base`.

        The filter corrects a hidden state only as far as it does a measured one, so only those count, if there are any.
        """
        missing, variables = steps.drift - base.drift_at(steps.points), base.variables
        is_known = np.isfinite(missing + steps.excess + steps.excess_sd) & (steps.excess_sd > 0)
        sds = np.ma.median(np.ma.masked_array(steps.excess_sd, ~is_known), axis=1).filled(0)
        is_known &= np.c_[variables.learned if variables.measured else variables.noisy]
        # A network is as large as what it replaces, or as a force that ten steps would just show.
        sizes = np.hypot(np.sqrt(np.mean(np.nan_to_num(missing) ** 2, axis=1)), sds / np.sqrt(10))
        arrays = (
            steps.points,
            np.where(is_known, missing + steps.excess, 0),
            1 / np.where(is_known, steps.excess_sd, np.inf),
        )
        own = chosen[steps.rows] & is_known.any(axis=0)
        points, targets, weights = (torch.tensor(array.T[own]) for array in arrays)
        return cls(points, targets, weights, torch.tensor(sizes))


class EvidenceFit:
    """Moves the `mean` and the prior of a `residual`, in whose coordinates that prior is standard normal.

    Args:
        groups: for each weight, the number of the group that shares its prior; −1 if that is to stay.
        adapts: whether the data sets the priors and the size of the errors.

    Attributes:
        log_bayes_factor: of the network against a residual of zero.
    """

    def __init__(self, residual: ModuleResidual, groups: Tensor, adapts: bool = True) -> None:
        self.residual, self.groups, self.adapts = residual, groups + 1, adapts
        self.inertia = _INERTIA[0]
        self.user, self.mean = residual.user.in_double(), residual.mean.detach().double().clone()
        self.generator, self.rank = torch.Generator().manual_seed(0), min(_FIRST_RANK, len(self.mean))
        self.axes, self.information = self.mean.new_zeros(0, len(self.mean)), self.mean.new_zeros(0)
        self.damping, self.iterations, self.log_bayes_factor, self.share = 1.0, 0, -np.inf, 1.0
        self.dispersion = torch.ones_like(residual.output_scale)  # of each state's steps, against what the model says

    @torch.no_grad()
    def improve(self, sample: Sample, iterations: int) -> None:
        """Take so many iterations, or fewer if the evidence settles."""
        stride = -(-len(sample.points) // max(int(_MOST_WORK / len(self.mean)), _FEWEST_STEPS))
        points, targets, first_weights = (each[::stride] for each in sample[:3])
        self.share, counts, probes, calm = len(points) / len(sample.points), (first_weights > 0).sum(0), None, 0
        for _ in range(iterations):
            weights, before = first_weights / self.dispersion.sqrt(), self.log_bayes_factor
            slopes = self._linearise(points, weights, (targets - self._drift(self.mean, points)) * weights, probes)
            probes = torch.linalg.qr(slopes.T).Q.T
            squares = self._step(points, targets, weights, slopes).square().sum(0) * self.dispersion
            gains = counts * ((targets * first_weights).square().sum(0) / squares).log().nan_to_num(0, 0, 0)
            self.log_bayes_factor = float(gains.sum() - self.mean @ self.mean - self.information.log1p().sum()) / 2
            determined = self.information / (1 + self.information)
            self._write()
            self.iterations += 1
            if self.adapts and self.iterations >= _FIRST_UPDATE:
                free = counts - (determined.sum() * counts / counts.sum()).clamp(max=counts / 2)
                self.dispersion = (squares / free).nan_to_num(1).clamp(1e-6)
                self._rescale(determined @ self.axes**2)
            self.rank = min(self.rank * (2 if determined.min() > 0.2 else 1), _MOST_RANK, len(self.mean))
            if (calm := (calm + 1) * (abs(self.log_bayes_factor - before) < _SETTLED)) > 2:
                break
        weights = first_weights / self.dispersion.sqrt()
        self._linearise(points, weights, (targets - self._drift(self.mean, points)) * weights, probes)
        self._write()

    def ungroup(self) -> None:
        """Give each weight of a group a prior of its own: automatic relevance determination."""
        self.groups, self.inertia = torch.arange(1, len(self.groups) + 1) * (self.groups > 0), _INERTIA[1]

    def _drift(self, mean: Tensor, points: Tensor) -> Tensor:
        return self.residual.function(self.residual.parameters_at(mean[None]), self.user)(points[None])[0]

    def _linearise(self, points: Tensor, weights: Tensor, errors: Tensor, probes: Tensor | None) -> Tensor:
        """Find the `axes` and `information` of JᵀJ, for the weighted Jacobian J. Returns J along each axis."""
        probes = errors.view(1, -1) if probes is None else torch.cat([errors.view(1, -1), probes[: self.rank - 2]])
        normal = torch.randn(max(self.rank - len(probes), 0), errors.numel(), generator=self.generator).double()
        with torch.enable_grad():
            mean = self.mean.clone().requires_grad_()
            scores = (self._drift(mean, points) * weights).flatten()
            rows = [torch.autograd.grad(scores, mean, probe, retain_graph=True)[0] for probe in (*probes, *normal)]
        basis = torch.linalg.qr(torch.stack(rows).nan_to_num(0, 0, 0).T).Q.T
        step = torch.finfo(self.user.like.dtype).eps ** 0.4
        slopes = torch.stack([(self._drift(self.mean + step * row, points) * weights).flatten() for row in basis])
        slopes = ((slopes - scores) / step).nan_to_num(0, 0, 0)
        information, turn = (each.flip(-1) for each in torch.linalg.eigh(slopes @ slopes.T))
        self.axes, self.information = turn.T @ basis, information.clamp(0)
        return turn.T @ slopes

    def _step(self, points: Tensor, targets: Tensor, weights: Tensor, slopes: Tensor) -> Tensor:
        """Take a step, with more damping until it raises the posterior. Returns the weighted errors after it."""
        errors, along = (targets - self._drift(self.mean, points)) * weights, self.axes @ self.mean
        pull, rest = slopes @ errors.flatten().nan_to_num() - along, self.mean - along @ self.axes
        for _ in range(12):
            moved = self.mean + pull / (self.information + 1 + self.damping) @ self.axes
            moved -= rest / (self.information[-1] + 1 + self.damping)
            after = (targets - self._drift(moved, points)) * weights
            if after.square().sum() + moved @ moved < errors.square().sum() + self.mean @ self.mean:
                self.mean, self.damping = moved, self.damping / 4
                return after
            self.damping = 4 * self.damping + 0.3
        return errors

    def _rescale(self, determined: Tensor) -> None:
        """Apply MacKay's rule, given how far the data determines each weight. The network stays as it is."""
        squares, counts = (self.groups.bincount(each) + self.inertia for each in (self.mean**2, determined))
        factors = (
            (squares / counts).sqrt().clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)[self.groups].where(self.groups > 0, 1)
        )
        self.residual.unit *= factors.to(self.residual.unit)
        self.mean /= factors

    def _write(self) -> None:
        """Give the residual the present posterior. Steps that were left out inform it as the others do."""
        is_kept = (self.information > _LEAST_INFORMATION) | self.residual.is_formula
        is_kept[0] = True
        self.residual.start_at(self.mean, (self.axes / (1 + self.information[:, None] / self.share).sqrt())[is_kept])
