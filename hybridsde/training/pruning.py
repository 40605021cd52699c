"""Let an Optuna study stop a training that lags behind its others."""

from typing import Any

import optuna
from pytorch_lightning import Callback, Trainer

from hybridsde.training.optimization import MONITOR


class Pruning(Callback):
    """Reports each epoch's validation score to `trial`, and ends the fit if the study says so."""

    def __init__(self, trial: optuna.Trial) -> None:
        self.trial = trial

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        """Report the last epoch's score."""
        if MONITOR in trainer.callback_metrics:
            self.trial.report(float(trainer.callback_metrics[MONITOR]), trainer.current_epoch)
            if self.trial.should_prune():
                raise optuna.TrialPruned
