"""What surrounds the training loop: early stopping, threads, the progress bar and pictures of forecasts."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import EarlyStopping
from pytorch_lightning.loggers import TensorBoardLogger

from hybridsde.analysis.metrics import forecast_windows, surviving
from hybridsde.analysis.plots import forecast_figure
from hybridsde.model.sde import HybridSDE
from hybridsde.progress import progress_bar
from hybridsde.training.optimization import MONITOR, STEPS_PER_EPOCH, planned_steps

KEPT_STEP = "validation/best_step"
_LEAST_PATIENCE = 8
_PATIENCE_SHARE = 0.4  # of the planned epochs
_EPOCHS_PER_FIGURE = 15
_SMALL = 50_000  # weights in a tensor


class Patience(EarlyStopping):
    """Stops after `training.patience` validations without a kept model: by default 8, or 40% of a longer run."""

    def __init__(self) -> None:
        super().__init__(KEPT_STEP, mode="max", strict=False, check_on_train_epoch_end=False)
        self.best_score = torch.tensor(0.0)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        """Set the patience. A run that had stopped stays stopped when it is resumed."""
        usual = max(_LEAST_PATIENCE, math.ceil(_PATIENCE_SHARE * planned_steps(trainer) / STEPS_PER_EPOCH))
        self.patience = module.training_options.patience or module.task.patience or usual
        trainer.should_stop |= self.wait_count >= self.patience


@contextmanager
def one_thread(wanted: bool = True) -> Iterator[None]:
    """Run torch on one thread, which is quicker for small tensors and gives the same sums on every machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if wanted else threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class FewThreads(Callback):
    """Trains a small model on one thread."""

    def __init__(self) -> None:
        self.stack = ExitStack()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        """Limit the threads."""
        self.stack.enter_context(one_thread(all(each.numel() < _SMALL for each in module.parameters())))

    def on_train_end(self, *_: Any) -> None:
        """Restore the threads."""
        self.stack.close()

    on_exception: Any = on_train_end


class Progress(Callback):
    """One bar over all steps, in place of Lightning's bar for each short epoch."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        """Open the bar."""
        self.step = trainer.global_step
        self.bar = progress_bar("Training", planned_steps(trainer), self.step, shown=trainer.is_global_zero)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        """Move the bar on, if the batch ended a step."""
        self.bar.update(trainer.global_step - self.step)
        self.step = trainer.global_step

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        """Show the last validation score."""
        if MONITOR in trainer.callback_metrics:
            self.bar.set_postfix_str(f"validation NLL {trainer.callback_metrics[MONITOR]:.4g}", refresh=False)

    def on_train_end(self, *_: Any) -> None:
        """Close the bar."""
        self.bar.close()


class ForecastFigures(Callback):
    """Now and then, gives each TensorBoard logger a picture of held-out forecasts."""

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        """Draw the running average."""
        if trainer.current_epoch % _EPOCHS_PER_FIGURE == 1:
            self._draw(trainer, module, module.averaged)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        """Draw the kept model."""
        self._draw(trainer, module, module.best)

    def _draw(self, trainer: Trainer, module: Any, sde: HybridSDE) -> None:
        boards = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
        if not boards or not trainer.is_global_zero:
            return
        if trials := surviving(forecast_windows(module.task.snapshot(sde), module.assessor.windows.stretches, most=3)):
            figure = forecast_figure([(forecast, forecast.t, measured) for forecast, measured in trials])
            for board in boards:
                board.experiment.add_figure("validation/forecasts", figure, trainer.global_step - 1, close=False)
