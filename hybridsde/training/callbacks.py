"""What surrounds the training loop: the progress bar, TensorBoard, and checkpoints."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch.utils.tensorboard import SummaryWriter

from hybridsde.analysis.plots import forecast_figure
from hybridsde.analysis.scores import trials_within
from hybridsde.files import write_together
from hybridsde.model.model import Model
from hybridsde.model.sde import HybridSDE
from hybridsde.progress import progress_bar
from hybridsde.symbolic.notation import to_text

_EPOCHS_PER_FIGURE = 15
_FLUSH_SECONDS = 2  # closing a writer that Ctrl-C caught in a write can wait this long


class Progress(Callback):
    """One bar over all steps, in place of Lightning's bar for each short epoch."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.bar = progress_bar("Training", module.plan.steps, trainer.global_step, shown=trainer.is_global_zero)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if module.figures:
            self.bar.set_postfix_str(f"validation NLL {module.figures['validation/nll']:.4g}", refresh=False)
        self.bar.update()

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()


class Board(Callback):
    """Writes each epoch's figures, and now and then a picture of held-out forecasts."""

    def __init__(self, folder: Path, snapshot: Callable[[HybridSDE], Model]) -> None:
        self.folder, self.snapshot = folder, snapshot

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        # Events past the checkpoint belong to an interrupted attempt.
        if trainer.is_global_zero:
            self.writer = SummaryWriter(
                str(self.folder),
                purge_step=trainer.global_step + 1,
                flush_secs=_FLUSH_SECONDS,
                filename_suffix=".training",
            )

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self._write_scalars(trainer, module)
        if trainer.current_epoch % _EPOCHS_PER_FIGURE == 1:
            self._draw(trainer, module, module.averaged)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._write_scalars(trainer, module)
        self._draw(trainer, module, module.best)
        self._close()

    def on_exception(self, *_: Any) -> None:
        self._close()

    def _close(self) -> None:
        if hasattr(self, "writer"):
            self.writer.close()

    def _write_scalars(self, trainer: Trainer, module: Any) -> None:
        if not module.figures or not trainer.is_global_zero:
            return
        sde, states = module.averaged, module.sde.variables.states
        names = [f"physics/{parameter.name}" for parameter in sde.form.known.free]
        names += [f"coefficients/{states[term.state]}: {to_text(term.expression)}" for term in sde.form.terms]
        scalars = module.figures | dict(zip(names, sde.values().tolist(), strict=True))
        sizes = (sde.noise if sde.law else sde.diffusion()).diagonal().tolist()
        scalars |= {f"noise/{state}": size for state, size in zip(states, sizes, strict=True)}
        scalars |= {f"share/{part}": share for part, share in module.assessor.shares(sde).items()}
        for name, value in scalars.items():
            self.writer.add_scalar(name, value, trainer.global_step)

    def _draw(self, trainer: Trainer, module: Any, sde: HybridSDE) -> None:
        if trainer.is_global_zero and (
            trials := trials_within(self.snapshot(sde), module.windows.stretches, 0, most=3)
        ):
            figure = forecast_figure([(forecast, forecast.t, measured) for forecast, measured in trials])
            self.writer.add_figure("validation/forecasts", figure, trainer.global_step, close=False)


class AtomicCheckpoints(TorchCheckpointIO):
    """Lightning stages a checkpoint in the system's temporary folder, from where a move may be a slow copy."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        content = io.BytesIO()
        torch.save(checkpoint, content)
        write_together({Path(path): content.getvalue()})
