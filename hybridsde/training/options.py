"""The `training` options. This file imports no torch, so that any command can check them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from hybridsde.errors import ConfigError, is_number, require_integer, require_known, require_positive, unknown

OPTIMIZERS = ("adam", "adamw", "rmsprop", "sgd")
SCHEDULERS = ("cosine", "constant")
HELD_OUT = 0.15
DELTA = 0.05


@dataclass(frozen=True)
class TrainingOptions:
    """How Lightning trains. Where an option is None, the model and the data choose it.

    Attributes:
        lr: the highest learning rate.
        batch_size: the windows in a step, for each draw and each process.
        window: the steps in a window, once it has grown.
        draws: of the weights and the physics parameters, in a step.
        delta: the δ of the PAC-Bayes penalty.
        patience: the validations without a kept model after which training stops.
        held_out: the share of the rows that is held out for validation.
        optimizer: a name, a function of `(parameters, lr=)` such as a class, or a mapping with `_target_`.
        scheduler: a name, a function of the optimiser, or a mapping with `_target_`.
    """

    lr: float | None = None
    batch_size: int | None = None
    window: int | None = None
    draws: int | None = None
    delta: float = DELTA
    patience: int | None = None
    held_out: float = HELD_OUT
    optimizer: Any = "adam"
    scheduler: Any = "cosine"

    @classmethod
    def of(cls, given: Any) -> Self:
        """The checked options, from a mapping or None. A key that is None keeps its default."""
        if isinstance(given, cls):
            return given
        if given is not None and not isinstance(given, Mapping):
            raise ConfigError(f"training must be a mapping, given in a command as training.KEY=value; got {given!r}.")
        require_known("key of training", given or {}, [field.name for field in fields(cls)])
        return cls(**{key: _checked(key, value) for key, value in (given or {}).items() if value is not None})


def _checked(key: str, value: Any) -> Any:
    name = f"training.{key}"
    if key == "lr":
        return require_positive(name, value)
    if key in ("delta", "held_out"):
        if not is_number(value) or not 0 < value < 1:
            raise ConfigError(f"{name} must be a number between 0 and 1, not {value!r}.")
        return float(value)
    if key in ("optimizer", "scheduler"):
        return _checked_factory(name, value, OPTIMIZERS if key == "optimizer" else SCHEDULERS)
    return require_integer(name, value, 1)


def _checked_factory(name: str, value: Any, names: tuple[str, ...]) -> Any:
    if isinstance(value, Mapping) and "_target_" in value:
        return dict(value)
    if callable(value) or (isinstance(value, str) and value in names):
        return value
    raise ConfigError(unknown(name, value, names) + " Or give a class, a functools.partial or a mapping with _target_.")
