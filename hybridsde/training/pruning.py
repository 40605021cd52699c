"""Let an Optuna study stop a training that lags behind its others."""

from typing import Any

import optuna
from pytorch_lightning import Callback, Trainer


class Pruning(Callback):
    def __init__(self, trial: optuna.Trial) -> None:
        self.trial = trial

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        if module.figures:
            self.trial.report(module.figures["validation/nll"], trainer.current_epoch)
            if self.trial.should_prune():
                raise optuna.TrialPruned
