"""The LightningModule that trains any combination of physics, sparse terms, network and codec."""

import copy
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from hybridsde.model.network import Network
from hybridsde.model.sde import HybridSDE
from hybridsde.model.vector_field import VectorField
from hybridsde.solvers.torch.rollout import Integrator
from hybridsde.training import objectives
from hybridsde.training.assessment import Assessor
from hybridsde.training.windows import Batch

_STEPS_PER_DRAW = 256  # of all windows together
_FEWEST_WINDOWS = 12
_FIRST_LENGTH = 2
_GROWTH = 0.9  # the share of the run over which windows grow
_AVERAGING = 0.98
_PATIENCE = 400  # steps without a good validation after which it stops; in a long run, 40% of it
_LEARNING_RATE = 0.05
_WEIGHT_DECAY = 0.15  # of a full prior; the PAC-Bayes penalty is weak on few windows, and empirical Bayes has none
_LARGEST_SD = 0.03  # of the prior's. Left to widen, independent weights drown the network's signal.
_EVIDENCE = 3.0  # nats on held-out time: a smaller difference between two models may well be chance


@dataclass(frozen=True)
class Plan:
    """Attributes:
    length: the steps in a window, once it has grown.
    starts_fitted: whether the initial model is a likelihood fit, which is kept unless it is clearly beaten.
    """

    objective: str
    length: int
    steps: int
    seed: int
    starts_fitted: bool


class SDEModule(LightningModule):
    """Trains `sde`, validates a running average of it, and keeps the best such average.

    All of that is in the state dict, and each step's draws come from (seed, step, rank). So a run resumed
    from a checkpoint continues exactly.
    """

    best_nats: Tensor
    best_step: Tensor

    def __init__(self, sde: HybridSDE, assessor: Assessor, integrator: Integrator, plan: Plan) -> None:
        super().__init__()
        self.sde, self.assessor, self.integrator, self.plan = sde, assessor, integrator, plan
        self.windows = assessor.windows
        self.averaged = copy.deepcopy(sde).requires_grad_(False)
        self.best = copy.deepcopy(self.averaged)
        nats = assessor.validation(self.averaged, plan.length)[0] - _EVIDENCE * plan.starts_fitted
        self.register_buffer("best_nats", torch.tensor(nats, dtype=torch.float64))
        self.register_buffer("best_step", torch.tensor(0))
        self.history: dict[str, list[float]] = defaultdict(list)  # of the steps in this epoch
        self.figures: dict[str, float] = {}  # of the last epoch

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam([p for p in self.parameters() if p.requires_grad], _LEARNING_RATE, (0.9, 0.99))
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, self._rate)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _rate(self, step: int) -> float:
        return min((step + 1) / 20, 0.01 + math.cos(math.pi / 2 * min(step / self.plan.steps, 1)) ** 2)

    @property
    def length(self) -> int:
        grown = min(self.global_step / (_GROWTH * self.plan.steps), 1)
        return min(round(_FIRST_LENGTH + grown * (self.plan.length - _FIRST_LENGTH)), self.plan.length)

    def training_step(self, *_: Any) -> Tensor:
        (seed,) = np.random.SeedSequence([self.plan.seed, self.global_step, self.global_rank]).generate_state(1)
        generator = torch.Generator().manual_seed(int(seed))
        terms = self.objective(self._batch(generator), generator)
        for name, value in terms.items():
            self.history[name].append(value.item())
        return -terms["objective"] / self.length

    def _batch(self, generator: torch.Generator) -> Batch:
        # Empirical Bayes averages over the draws within a window; PAC-Bayes can give each draw its own.
        draws, shared = self.assessor.draws, self.plan.objective == "empirical_bayes" or self.assessor.pools_draws
        shape = (1 if shared else draws, max(_STEPS_PER_DRAW // self.length, _FEWEST_WINDOWS))
        picks = torch.randint(len(self.windows.trainable), shape, generator=generator).to(self.device)
        return self.assessor.cut(self.windows.trainable[picks].expand(draws, -1), self.length)

    def objective(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        """The objective to maximise, and its terms."""
        sde, (draws, offered, length, _) = self.sde, batch.targets.shape
        free = len(sde.form.known.free)
        normal = torch.randn(draws, free, generator=generator, dtype=torch.float64).to(self.device)
        values = sde.values(nn.functional.pad(normal, (0, len(sde.shift) - free)))
        field = sde.field(values, sde.draw_weights(draws, generator))
        batch, paths = self._stable_rollout(field, batch, generator)
        terms = {"diverged": values.new_tensor(1 - paths.shape[1] / offered)}
        if paths.shape[1] == 0:
            return terms | {"objective": 0 * sde.shift.sum()}
        scores = self.assessor.scores(sde, paths, batch)
        count = max(len(self.windows.trainable) // (length * self.assessor.stride), 1)
        regularised = self.plan.objective == "pac_bayes"
        with torch.set_grad_enabled(regularised):
            terms["path_kl"] = self._path_kl(field, values, paths, batch)
            terms["weight_kl"] = sde.network.kl() if sde.network else values.new_zeros(())
            terms["penalty"] = objectives.pac_penalty(terms["path_kl"] + terms["weight_kl"], count)
        terms["log_likelihood"] = scores.mean() if regularised else objectives.empirical_bayes(scores)
        # A window counts each step's evidence (length + 1)/2 times, so the prior must count as often.
        prior = self._log_prior() * (length + 1) / 2 / count
        return terms | {"objective": terms["log_likelihood"] + prior - regularised * terms["penalty"]}

    def _stable_rollout(self, field: VectorField, batch: Batch, generator: torch.Generator) -> tuple[Batch, Tensor]:
        """Windows that diverge are dropped and the rest redone: masking would leave NaN in the gradient."""
        while batch.starts.shape[1]:
            paths = self.assessor.paths(self.sde, field, batch, self.integrator, generator)
            stable = ~self.assessor.diverged(paths).any(0)
            if stable.all():
                return batch, paths
            batch = Batch(*(tensor[:, stable] for tensor in batch))
        return batch, batch.targets

    def _path_kl(self, field: VectorField, values: Tensor, paths: Tensor, batch: Batch) -> Tensor:
        """The prior process has the same physics, and the sparse terms at their first fit."""
        added = {
            "sparse": self.sde.field(values - self.sde.centre).parts.get("sparse"),
            "network": field.parts.get("network"),
        }
        parts = {name: part for name, part in added.items() if part}
        if not parts:
            return values.new_zeros(())
        excess = VectorField(parts, ())
        return objectives.path_kl(
            lambda points: excess(points) / self.sde.profile(points), paths, batch.forcing, self.sde.noise
        )

    def _log_prior(self) -> Tensor:
        known, values = self.sde.form.known, self.sde.values()
        mean, sd = (values.new_tensor(known.field(name)) for name in ("mean", "sd"))
        weights = [part.mean for part in self.sde.modules() if isinstance(part, Network) and part.mean.requires_grad]
        decay = _WEIGHT_DECAY * sum(mean.square().sum() for mean in weights)
        return -(((values[: len(mean)] - mean) / sd).square().sum() + decay) / 2

    def on_before_optimizer_step(self, *_: Any) -> None:
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0, 0, 0)  # a finite path can have an infinite slope, as at √0

    def on_train_batch_end(self, *_: Any) -> None:
        if self.sde.network:
            self.sde.network.log_sd.detach().clamp_(max=math.log(_LARGEST_SD))
        weight = max(1 - _AVERAGING, 2 / (self.global_step + 1))
        for average, current in zip(self.averaged.parameters(), self.sde.parameters(), strict=True):
            average.lerp_(current.detach(), min(weight, 1))

    @torch.no_grad()
    def on_train_epoch_end(self) -> None:
        if not self.history:  # a resumed run may have ended already
            return
        self.assessor.refit_noise(self.averaged, self.sde)
        nats, mse = self.assessor.validation(self.averaged, self.plan.length)
        # Once training has helped, later weights are better unless held-out time clearly says otherwise.
        if nats < self.best_nats + _EVIDENCE * bool(self.best_step or not self.plan.starts_fitted):
            self.best.load_state_dict(self.averaged.state_dict())
            self.best_nats.clamp_(max=nats)
            self.best_step.fill_(self.global_step)
        self.figures = {f"train/{name}": float(np.mean(values)) for name, values in self.history.items()}
        self.figures["train/window"] = self.length
        self.figures |= {"validation/nll": nats / len(self.windows.held_out), "validation/mse": mse}
        self.history.clear()
        self.log_dict(self.figures, logger=False)
        self._stop_if_stalled()

    def facts(self) -> dict[str, Any]:
        """About the training so far, as plain data."""
        return {
            "steps": self.global_step,
            "best_step": int(self.best_step),
            "window": self.plan.length * self.assessor.stride,
            "shares": self.assessor.shares(self.best),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Close the epoch that was saved. Lightning would add a step to it, and so shift every later validation."""
        loop = checkpoint["loops"]["fit_loop"]
        batches = loop["epoch_loop.batch_progress"]
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
        for epochs in loop["epoch_progress"].values():
            epochs["completed"] = epochs["processed"]

    def on_train_start(self) -> None:
        self._stop_if_stalled()

    def _stop_if_stalled(self) -> None:
        if self.global_step >= int(self.best_step) + max(_PATIENCE, 0.4 * self.plan.steps):
            self.trainer.should_stop = True
