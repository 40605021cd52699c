"""The options that concern training. Their defaults are in `conf/options`, and nothing here imports torch."""

from dataclasses import dataclass
from typing import Any

from hybridsde.config import Check, Section, choice, group_defaults, integer, mapping, option, optional, positive, share
from hybridsde.errors import ConfigError, require_flag, unknown

OPTIMIZERS = ("adam", "adamw", "rmsprop", "sgd")
SCHEDULERS = ("cosine", "constant")
HELD_OUT: float = group_defaults("training")["training"]["held_out"]
DELTA: float = group_defaults("training")["training"]["delta"]
TRAINER: dict[str, Any] = group_defaults("training")["trainer"]
LATENT_SIZES = range(2, 7)  # among which the data chooses
_MAX_WEIGHTS = 20_000_000


def trainer_arguments(name: str, given: Any) -> dict[str, Any]:
    """Merge the Trainer's arguments over their defaults. The default limit of steps yields to one of epochs."""
    given = {key: value for key, value in mapping(name, given).items() if value is not None}
    has_epochs = given.get("max_epochs", -1) != -1
    return {key: value for key, value in TRAINER.items() if not (key == "max_steps" and has_epochs)} | given


def _factory(names: tuple[str, ...]) -> Check:
    """Make a check for one of `names`, or a function. A mapping with `_target_` has become a function by now."""

    def check(name: str, value: Any) -> Any:
        if callable(value) or (isinstance(value, str) and value in names):
            return value
        other = " Or give a class, a functools.partial or a mapping with _target_."
        raise ConfigError(unknown(name, value, names) + other)

    return check


@dataclass(frozen=True)
class TrainingOptions(Section):
    """How Lightning trains. Where an option is None, the model and the data choose it.

    Attributes:
        lr: the highest learning rate.
        batch_size: the windows in a step, for each draw and each process.
        window: the steps in a window, once it has grown.
        draws: of the weights and the physics parameters, in a step.
        particles: for each window and draw; for a model that is not trained, in each of its particle filters.
        delta: the δ of the PAC-Bayes penalty.
        patience: the validations without a kept model after which training stops.
        held_out: the share of the rows that is held out for validation.
        optimizer: a name, a function of `(parameters, lr=)` such as a class, or a mapping with `_target_`.
        scheduler: a name, a function of the optimiser, or a mapping with `_target_`.
    """

    KEY = "training"

    lr: float | None = option(optional(positive()))
    batch_size: int | None = option(optional(integer(1)))
    window: int | None = option(optional(integer(1)))
    draws: int | None = option(optional(integer(1)))
    particles: int | None = option(optional(integer(1)))
    delta: float = option(share)
    patience: int | None = option(optional(integer(1)))
    held_out: float = option(share)
    optimizer: Any = option(_factory(OPTIMIZERS))
    scheduler: Any = option(_factory(SCHEDULERS))


@dataclass(frozen=True)
class NetworkOptions(Section):
    """The shape of the built-in residual network."""

    KEY = "network"

    width: int = option(integer(0))
    depth: int = option(integer(1))
    time: bool = option(require_flag)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width**2 * self.depth > _MAX_WEIGHTS:
            raise ConfigError(f"The network would have over {_MAX_WEIGHTS:,} weights. Lower network.width or depth.")


@dataclass(frozen=True)
class LatentOptions(Section):
    """The latent state of `model=latent`. What is None is chosen from the data."""

    KEY = "latent"

    size: int | None = option(optional(integer(1, 1000)))
    frames: int | None = option(optional(integer(2)))
    drift: str = option(choice("hybrid", "neural"))
    horizon: int | None = option(optional(integer(1)))
    pace: bool | None = option(optional(require_flag))
    encoder: Any = option(lambda _, given: given)  # the codec checks it, once its sizes are known
    decoder: Any = option(lambda _, given: given)

    @property
    def modules(self) -> dict[str, Any]:
        """The user's own modules, by their key."""
        return {key: getattr(self, key) for key in ("encoder", "decoder") if getattr(self, key) is not None}
