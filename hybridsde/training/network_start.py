"""Where the training of a user's network starts: the mode of its posterior, under a prior that the evidence chooses.

Single steps give noisy values of the drift. Levenberg–Marquardt fits the network to those. Between its steps, each
weight's prior precision α follows MacKay's rule α ← γ / w², where γ = 1 − α Σ is how far the data determines the
weight (automatic relevance determination). That prunes what the data does not need, whatever the architecture.

Under the filter the steps are its corrections of the state. They are unbiased once the drift is right, so the steps
are taken anew between rounds.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, jacrev, vmap

from hybridsde.arrays import Array
from hybridsde.errors import ConfigError, FitError
from hybridsde.inference.likelihoods.steps import Steps
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.module_parts import ModuleTerm
from hybridsde.model.scaled_module import ModuleResidual
from hybridsde.progress import progress

_MOST_FITTED, _MOST_WEIGHTS = 700, 50_000
_ROUNDS, _ITERATIONS = 4, 16
_FIRST_UPDATE = 5  # iterations under the first prior, so that no weight is pruned before it has found its use
_LARGEST_FACTOR = 1.5  # on a precision, in one iteration
_HYPERPRIOR = 1e-3, 1e-6  # added to γ and to w², which bounds a precision
_BLOCK = 2048  # steps at a time
_GAIN = 3.0  # nats on held-out steps by which the network must beat a likelihood fit of the whole drift


class Sample(NamedTuple):
    """Noisy values (n, d) of the residual at points (n, variables), and 1/sd for each; 0 where there is none."""

    points: Tensor
    targets: Tensor
    weights: Tensor

    @classmethod
    def of(cls, steps: Steps, base: StateSpaceModel, chosen: Array) -> Self:
        """Collect what the steps of the `chosen` rows show beyond the drift of `base`."""
        targets, own = steps.drift + steps.excess - base.drift_at(steps.points), chosen[steps.rows]
        is_known = np.isfinite(targets + steps.excess_sd) & (steps.excess_sd > 0) & np.c_[base.variables.learned]
        arrays = steps.points, np.where(is_known, targets, 0), 1 / np.where(is_known, steps.excess_sd, np.inf)
        own = own & is_known.any(axis=0)
        return cls(*(torch.tensor(array.T[own]) for array in arrays))


def start_by_evidence(
    residual: ModuleResidual,
    base: StateSpaceModel,
    first: Steps,
    steps_of: Callable[[StateSpaceModel], Steps],
    is_held_out: Array,
    must_help: bool,
) -> bool:
    """Move `residual` to its start, and tell whether that was done.

    It is not for a formula, a very large network, or one that `vmap` cannot run; nor if it `must_help` on held-out
    steps and does not.

    Args:
        base: the model less the residual.
        first: the steps under the likelihood fit.
    """
    if residual.is_formula or not (names := _fitted_tensors(residual)):
        return False
    fit, steps = _RelevanceFit(residual, names), first
    try:
        for number in progress(range(_ROUNDS), "Starting the network"):
            if number:
                started = base.with_parts(drift=base.drift.with_residuals(ModuleTerm(fit.started(), base.variables)))
                with suppress(FitError):  # the filter may not yet follow the data under this drift
                    steps = steps_of(started)
            fit.improve(Sample.of(steps, base, ~is_held_out))
    except (ConfigError, RuntimeError):
        return False
    if must_help and not fit.gain_on(Sample.of(steps, base, is_held_out)) > _GAIN:
        return False
    residual.load_state_dict(fit.started().state_dict())
    residual.requires_grad_(True)
    return True


def _fitted_tensors(residual: ModuleResidual) -> list[str]:
    """Choose the smallest parameter tensors, as far as they fit in the budget.

    None are chosen unless they include the first and the last matrix.
    """
    sizes = {name: int(np.prod(shape)) for name, shape in residual.user.shapes.items()}
    ranked = sorted(sizes, key=sizes.__getitem__)
    chosen = {
        name for name, total in zip(ranked, np.cumsum(sorted(sizes.values())), strict=True) if total <= _MOST_FITTED
    }
    matrices = [name for name, shape in residual.user.shapes.items() if len(shape) > 1]
    serves = residual.size <= _MOST_WEIGHTS and chosen >= {*matrices[:1], *matrices[-1:]}
    return [name for name in sizes if name in chosen and serves]


class _RelevanceFit:
    """The state of the fit. Its `weights` are in units of 1/√fan-in, and their prior is N(0, 1/`precisions`)."""

    def __init__(self, residual: ModuleResidual, names: list[str]) -> None:
        self.residual, self.shapes = residual, {name: residual.user.shapes[name] for name in names}
        owners = [name for name, shape in residual.user.shapes.items() for _ in range(int(np.prod(shape)))]
        self.is_fitted = torch.tensor([name in self.shapes for name in owners])
        self.units = residual.unit[self.is_fitted].double()
        self.weights = residual.start[self.is_fitted] / self.units
        self.precisions, self.information = torch.ones_like(self.weights), torch.zeros_like(self.weights)
        self.dispersion = torch.ones_like(residual.output_scale)  # of each state's steps, against what the model says
        self.damping, self.iterations = 1.0, 0
        self.user = residual.user.in_double()  # the iterations amplify rounding, which differs with the data's units

    @torch.no_grad()
    def improve(self, sample: Sample) -> None:
        """Take a round of iterations."""
        for _ in range(_ITERATIONS):
            errors = (sample.targets - self._drift(sample.points, self.weights)) * sample.weights
            if self.iterations >= _FIRST_UPDATE:
                self.dispersion = (errors.square().sum(0) / (sample.weights > 0).sum(0)).nan_to_num(1).clamp(1e-6)
            scaled = sample._replace(weights=sample.weights / self.dispersion.sqrt())
            gram, pull = self._normal_equations(scaled, errors / self.dispersion.sqrt())
            if self.iterations >= _FIRST_UPDATE:
                self._update_precisions(gram)
            self._step(scaled, gram, pull)
            self.information, self.iterations = gram.diagonal(), self.iterations + 1

    def _normal_equations(self, sample: Sample, errors: Tensor) -> tuple[Tensor, Tensor]:
        """Accumulate JᵀJ and Jᵀe, for the weighted Jacobian J of the drift by the weights."""
        tensors, gram, pull = self._tensors(self.weights), self.units.new_zeros(()), self.units.new_zeros(())
        slopes_at = vmap(jacrev(lambda own, point: self._output(own, point[None])[0]), in_dims=(None, 0))
        for points, weights, own in zip(
            *(each.split(_BLOCK) for each in (sample.points, sample.weights, errors)), strict=True
        ):
            slopes = torch.cat([each.flatten(2) for each in slopes_at(tensors, points).values()], dim=2)
            rows = (slopes.double() * weights[..., None]).flatten(0, 1) * self.units
            gram, pull = gram + rows.T @ rows, pull + own.flatten() @ rows
        return gram, pull

    def _update_precisions(self, gram: Tensor) -> None:
        variances = torch.cholesky_inverse(torch.linalg.cholesky(gram + self.precisions.diag())).diagonal()
        wanted = (1 - self.precisions * variances + _HYPERPRIOR[0]) / (self.weights**2 + _HYPERPRIOR[1])
        self.precisions = wanted.clamp(self.precisions / _LARGEST_FACTOR, self.precisions * _LARGEST_FACTOR)

    def _step(self, sample: Sample, gram: Tensor, pull: Tensor) -> None:
        def deviance(weights: Tensor) -> Tensor:
            return self._misfit(sample, self._drift(sample.points, weights)) + self.precisions @ weights**2

        before = deviance(self.weights)
        for _ in range(12):
            root = torch.linalg.cholesky(gram + (self.precisions * (1 + self.damping)).diag())
            moved = self.weights + torch.cholesky_solve((pull - self.precisions * self.weights)[:, None], root)[:, 0]
            if deviance(moved) < before:
                self.weights, self.damping = moved, self.damping / 3
                return
            self.damping = 4 * self.damping + 0.01

    @torch.no_grad()
    def gain_on(self, sample: Sample) -> float:
        """Measure the nats by which the network raises the likelihood of `sample`."""
        sample = sample._replace(weights=sample.weights / self.dispersion.sqrt())
        return float(self._misfit(sample, 0) - self._misfit(sample, self._drift(sample.points, self.weights))) / 2

    def started(self) -> ModuleResidual:
        """Copy the residual at the present weights, with their prior, and their sds given all other weights."""
        sds = (self.information + self.precisions).rsqrt()
        in_own_units = (self.units * each for each in (self.weights, sds, self.precisions.rsqrt()))
        return self.residual.started_at(self.is_fitted, *in_own_units)

    @staticmethod
    def _misfit(sample: Sample, drift: Tensor | float) -> Tensor:
        return ((sample.targets - drift) * sample.weights).square().sum()

    def _drift(self, points: Tensor, weights: Tensor) -> Tensor:
        return self._output(self._tensors(weights), points)

    def _tensors(self, weights: Tensor) -> dict[str, Tensor]:
        blocks = (weights * self.units).to(self.user.like).split([int(np.prod(s)) for s in self.shapes.values()])
        return {
            f"module.{name}": block.view(shape)
            for (name, shape), block in zip(self.shapes.items(), blocks, strict=True)
        }

    def _output(self, tensors: dict[str, Tensor], points: Tensor) -> Tensor:
        residual = self.residual
        scaled = (points - residual.centre) / residual.spread
        return residual.output_scale * functional_call(self.user, tensors, (scaled,))
