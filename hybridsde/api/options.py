"""The options of a fit: one vocabulary for Python and the command line.

To add one, give `Options` a field, and give its default and meaning one line in `conf/options`.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from types import FunctionType
from typing import Any, Self

from hybridsde.api import option_checks as checks
from hybridsde.config import Section, by_name, choice, group_defaults, integer, option, optional, positive, texts
from hybridsde.errors import ConfigError, require_choice, require_flag, require_known
from hybridsde.model.observation import Observation
from hybridsde.model.physics import Physics
from hybridsde.solvers.schemes import Solver
from hybridsde.training.options import LatentOptions, NetworkOptions, TrainingOptions, trainer_arguments

TRAINING = tuple(group_defaults("training"))
OF_THE_EXPERIMENT = ("observe", "error", "limits", "resolution", "exposure", "initial", "events", "vary")
UNTRAINED = ("sparse", "physics")  # unless an option calls for training
ADAPTED = tuple(group_defaults("common")["adapt"])
_OF_THE_EQUATIONS = ("order", "noise", "degree", "terms", "keep", "forbid", "select", "nonnegative")
_NOT_WITH_LEARNED_STATES = (*_OF_THE_EQUATIONS, *(name for name in OF_THE_EXPERIMENT if name != "error"))
_SIZE = positive(or_zero=True)
_TERMS_BY_STATE = by_name(texts, "states to lists of terms, as in {'y': ['x']}")


class IdleOptionError(ConfigError):
    """An option is set that would have no effect. A sweep drops it from those of its jobs that raise this."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option


@dataclass(frozen=True)
class Options(Section):
    """The options of `hs.fit`, checked and in their normal form. `conf/options` gives their defaults and meanings."""

    model: str = option(choice("sparse", "physics", "neural", "hybrid", "latent"))
    physics: Physics | None = option(checks.physics)

    library: str = option(choice("auto", "polynomial", "wide"))
    degree: int = option(integer(0))
    terms: list[str] = option(texts)
    keep: dict[str, list[str]] = option(_TERMS_BY_STATE)
    forbid: dict[str, list[str]] = option(_TERMS_BY_STATE)
    select: str = option(choice("search", "threshold", "lasso", "ridge", "elastic_net", "none"))
    threshold: float | None = option(optional(_SIZE))

    likelihood: str = option(choice("auto", "euler", "trapezoid", "filter", "particle"))
    noise: Any = option(checks.noise)
    measurement_sd: float | list[float] | dict[str, float] | None = option(optional(checks.for_columns(_SIZE)))
    order: int = option(integer(1, 2, "Write further derivatives as hidden states."))
    hidden: list[str] | int = option(checks.hidden)
    horizon: int | None = option(optional(integer(1)))
    delay: dict[str, float | None] = option(by_name(optional(_SIZE), "inputs to times or None, as in {'u': 2.5}"))
    input_curve: str = option(choice("auto", "held", "linear", "spline"))
    jumps: bool = option(require_flag)
    memory: int = option(integer(0, 1, "Write further time scales as hidden states."))
    observe: dict[str, str] | Observation = option(checks.observe)
    error: str | list[str] | dict[str, str] = option(checks.for_columns(choice(*checks.ERRORS)))
    limits: dict[str, list[float | None]] = option(by_name(checks.limits, "columns to their limits"))
    resolution: dict[str, float] = option(by_name(_SIZE, "columns to steps, as in {'x': 0.1}"))
    exposure: float | str = option(checks.exposure)
    initial: dict[str, Any] = option(checks.initial)
    events: dict[str, str] | list[dict[str, Any]] = option(checks.events)
    vary: list[str | list[str]] = option(checks.vary)
    nonnegative: list[str] = option(texts)
    adapt: list[str] = option(lambda name, given: [require_choice(name, each, ADAPTED) for each in texts(name, given)])

    objective: str = option(choice("pac_bayes", "empirical_bayes"))
    rollout: str = option(choice("marginal", "sampled"))
    penalty: Any = option(optional(checks.function))
    solver: Solver = option(lambda _, given: Solver.of(given))
    network: NetworkOptions = option(NetworkOptions.check)
    training: TrainingOptions = option(TrainingOptions.check)
    trainer: dict[str, Any] = option(trainer_arguments)
    latent: LatentOptions = option(LatentOptions.check)

    seed: int = option(integer(0))
    out: str | os.PathLike[str] | None = option(optional(checks.folder))
    overwrite: bool = option(require_flag)

    # Not an option: the mappings from which the objects above were built, by option.
    recipes: dict[str, Any] = field(default_factory=dict, compare=False)
    # Nor are these: the user's torch modules. `network` and `noise` then describe the likelihood fit before training.
    network_module: Any = field(default=None, compare=False)
    noise_module: Any = field(default=None, compare=False)

    @classmethod
    def of(cls, given: Any) -> Self:
        """Check the options, with any module for `network` or `noise` set apart from what the likelihood fit reads."""
        if isinstance(given, cls):
            return given
        keys = dict(given)
        require_known("option", keys, cls.names())
        modules = {f"{key}_module": keys[key] for key in ("network", "noise") if hasattr(keys.get(key), "state_dict")}
        if "network_module" in modules:
            keys["network"] = {}  # the module starts as a copy of the built-in residual
        if "noise_module" in modules:
            keys["noise"] = "state"  # a polynomial variance weights the rows nearly as the module will
        if ("noise_module" in modules or keys.get("penalty") is not None) and keys.get("model", "sparse") in UNTRAINED:
            keys.setdefault("network", {"width": 0})
        return cls(**keys, **modules)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_conflicts()
        self._refuse_for_free_runs()
        for name, why in self._without_effect():
            raise IdleOptionError(f"{name} has no effect {why}", name.partition(".")[0])

    def _given(self, *names: str) -> list[str]:
        """List those of these options that do not have their defaults."""
        return [name for name in names if not self.is_default(name)]

    def _refuse_conflicts(self) -> None:
        """Raise for options that cannot go together."""
        for name in self._given("memory", "horizon") if self.noise_module is not None else ():
            raise ConfigError(f"{name} cannot go with a noise module. Write the noise law as equations.")
        if self.jumps and self.order == 2:
            raise ConfigError("jumps needs order=1: a jump must show at once in a measured state.")
        if (self.jumps or self.memory) and ((self.horizon or 1) > 1 or self.learns_hidden):
            raise ConfigError("jumps and memory are fitted by the likelihood. Leave out horizon or hidden=N.")
        if self.memory and (self.observe or self.noise == "none"):
            raise ConfigError(
                "memory is for the noise of states that are measured directly, so it cannot go with observe or "
                "noise=none. Write the memory as a hidden state of the physics."
            )
        if self.likelihood == "particle" and self.is_for_horizon:
            raise ConfigError("likelihood=particle cannot go with horizon. Leave out either.")
        of_sensors = ("error", "limits", "resolution", "exposure", "measurement_sd")
        if isinstance(self.observe, Observation) and self._given(*of_sensors):
            raise ConfigError(f"An Observation brings its own errors. Leave out {', '.join(of_sensors)}.")
        if self.function_modules and self.is_trained:
            raise ConfigError("A module as an unknown function cannot go with a network. Use the built-in kind there.")
        if any(each.functions for each in self.written.values()) and (
            self.model == "latent" or "physics" in self.modules
        ):
            raise ConfigError("functions needs physics that is written as equations, and a model other than latent.")
        if self.model == "physics" and self.physics is None:
            raise ConfigError("model=physics needs physics=: the equations whose parameters to fit.")

    def _refuse_for_free_runs(self) -> None:
        """Raise for what cannot go with learned hidden states, or with a horizon."""
        if self.learns_hidden:
            if self.model not in ("sparse", "hybrid"):
                raise ConfigError("Hidden states are learned as terms. Use model=sparse or hybrid, or name them.")
            if self.physics and (self.physics.module is not None or self.physics.functions):
                raise ConfigError("Beside learned states, write the physics as equations with no unknown function.")
            for name in self._given(*_NOT_WITH_LEARNED_STATES):
                raise ConfigError(
                    f"{name} cannot go with hidden states that are learned, whose equations have a form of their "
                    "own. Remove it, or name the hidden states and give their physics."
                )
        if not self.is_for_horizon or self.model == "latent":  # for which a horizon only sets the windows
            return
        for name in self._given(*OF_THE_EXPERIMENT):
            if name not in ("observe", "initial", "events") or isinstance(self.observe, Observation):
                raise ConfigError(f"{name} cannot go with horizon, which fits plain forecast errors. Remove either.")
        if self.noise not in ("diagonal", "scalar", "full", "none"):
            raise ConfigError("horizon scales a constant G until the bands hold. Remove the noise law, or horizon.")

    def _without_effect(self) -> Iterator[tuple[str, str]]:
        """Yield each option that is set but would have no effect, with words that say when, and what to do."""
        if self.threshold is not None and self.select != "threshold":
            yield "threshold", "without select=threshold. Add that, or remove it."
        if self.library == "wide" and (not self.has_terms or self.model == "latent" or self.learns_hidden):
            yield "library", "here: library=wide needs model=sparse or hybrid, without learned hidden states."
        for name in () if self.has_terms else self._given("terms", "keep", "forbid"):
            yield name, f"on model={self.model}, which has no sparse terms. Use model=sparse."
        has_residual = self.network_module is not None or (self.is_trained and self.network.width)
        if has_residual and self.model in UNTRAINED:
            yield "network", f"on model={self.model}. Use model=hybrid or neural."
        if self.training.particles and self.likelihood not in ("auto", "particle") and self.rollout != "sampled":
            yield "training.particles", "without likelihood=particle or auto, or rollout=sampled."
        for name in self._given(*self._idle):
            if name != "training" or self.training != TrainingOptions.of({"particles": self.training.particles}):
                yield name, f"on model={self.model}. Use model={'latent' if name == 'latent' else 'hybrid or neural'}."

    @property
    def _idle(self) -> list[str]:
        """The options that this model does not read."""
        untrained = [name for name in TRAINING if name != "trainer" or not self.function_modules]
        return [*([] if self.is_trained else untrained), *([] if self.model == "latent" else ["latent"])]

    @property
    def learns_hidden(self) -> bool:
        """Whether `hidden` is a number or `auto`, and does not name the physics' states."""
        return isinstance(self.hidden, int) or (self.hidden == ["auto"] and self.physics is None)

    @property
    def named_hidden(self) -> list[str]:
        """The hidden states that the physics knows."""
        return self.hidden if isinstance(self.hidden, list) and not self.learns_hidden else []

    @property
    def is_for_horizon(self) -> bool:
        """Whether the drift is fitted for forecasts of several rows."""
        by_default = self.learns_hidden and self.error == "normal" and self.likelihood != "particle"
        return self.horizon > 1 if self.horizon else by_default

    @property
    def has_terms(self) -> bool:
        """Whether the drift has a sparse part."""
        return (self.latent.drift if self.model == "latent" else self.model) in ("sparse", "hybrid")

    @property
    def is_trained(self) -> bool:
        """Whether Lightning trains the model. `network.width=0` asks that for one that has no network."""
        has_code = self.noise_module is not None or self.penalty is not None
        return self.model not in UNTRAINED or has_code or not self.network.width

    @property
    def modules(self) -> dict[str, Any]:
        """The user's torch modules by their option's name, as `hs.load` needs them again."""
        physics = self.physics and self.physics.module
        given = {"physics": physics, "network": self.network_module, "noise": self.noise_module} | self.latent.modules
        return {name: module for name, module in given.items() if module is not None}

    @property
    def written(self) -> dict[str, Physics]:
        """The physics and the noise law, as far as they are given, by their option's name."""
        return {name: each for name in ("physics", "noise") if isinstance(each := getattr(self, name), Physics)}

    @property
    def function_modules(self) -> dict[str, Any]:
        """The user's torch modules that stand for unknown functions, by the functions' names."""
        return {name: module for source in self.written.values() for name, module in source.function_modules.items()}

    def settings(self) -> dict[str, Any]:
        """Collect the options that shape the result, as plain data.

        An object is only named, as in `<EarlyStopping>`.
        """
        left_out = {"out", "overwrite", *self._idle}
        given = {name: getattr(self, name) for name in self.names() if name not in left_out}
        given = ({"training": {"particles": self.training.particles}} if self.training.particles else {}) | given
        modules = {name: module for name, module in self.modules.items() if name in given}
        return _plain(given | modules | {"physics": self.physics})

    def config(self) -> dict[str, Any]:
        """Write the `settings` as a config that repeats the fit.

        An object built from a mapping is given as that mapping.
        """
        config = self.settings()
        for name, recipe in self.recipes.items():
            config[name] = (config[name] if name in ("training", "trainer", "latent") else {}) | _plain(recipe)
        return config


def _plain(value: Any) -> Any:
    """Convert to what JSON holds. A torch module is named with a hash of its numbers."""
    if isinstance(value, Physics):
        return _plain(value.arguments())
    if isinstance(value, Section | Solver) and is_dataclass(value):
        return {each.name: _plain(getattr(value, each.name)) for each in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, partial):
        return f"<{getattr(value.func, '__name__', 'partial')} {_plain(value.args)} {_plain(value.keywords)}>"
    if isinstance(value, type | FunctionType):
        return f"<{value.__name__}>"
    if hasattr(value, "named_parameters"):
        from hybridsde.model.external import numbers_of

        numbers = repr(numbers_of(value))
        return f"<{type(value).__name__} {hashlib.sha256(numbers.encode()).hexdigest()[:8]}>"
    return value.item() if hasattr(value, "item") else f"<{type(value).__name__}>"
