"""The options of a fit: one vocabulary and one set of defaults for Python and the command line."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from typing import Any, Self

from hybridsde.errors import (
    ConfigError,
    require_choice,
    require_flag,
    require_integer,
    require_known,
    require_positive,
    unknown,
)

NETWORK = {"width": 64, "depth": 1, "time": False}
LATENT = {"size": None, "frames": None, "drift": "hybrid", "horizon": None, "pace": False}
_TRAINING = ("objective", "rollout", "solver", "network", "trainer")
_NOISES = ("diagonal", "scalar", "full", "state")
_MAX_WEIGHTS = 20_000_000


def _option(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"meaning": meaning})


def _choice(*choices: str, meaning: str) -> Any:
    return field(default=choices[0], metadata={"meaning": f"{meaning}: {', '.join(choices)}", "choices": choices})


@dataclass
class Options:
    model: str = _choice("sparse", "physics", "neural", "hybrid", "latent", meaning="the parts of the drift")
    physics: Any = _option(None, "known physics: an hs.Physics; in a command, a YAML file, a name, or physics.run")
    degree: int = _option(3, "the highest degree of the candidate monomials")
    terms: Any = _option((), "more candidate terms, such as [sin(x),cos(x)]")
    keep: Any = _option(None, "terms forced in, by state, such as keep.y=[x]")
    forbid: Any = _option(None, "terms forced out, by state")
    likelihood: str = _choice("auto", "euler", "trapezoid", "filter", meaning="how steps are scored")
    select: str = _choice(
        "search", "threshold", "lasso", "ridge", "elastic_net", "none", meaning="how terms are chosen"
    )
    threshold: float | None = _option(None, "the cut of select=threshold; tuned unless given")
    noise: Any = _option("diagonal", f"the form of G: {', '.join(_NOISES)}, or a law written like physics")
    measurement_sd: Any = _option(None, "one number, or one for each measured state; estimated unless given")
    order: int = _option(1, "2 if only positions are measured; the velocity of x is x_dot")
    hidden: Any = _option((), "the states of the physics that are not measured")
    objective: str = _choice("pac_bayes", "empirical_bayes", meaning="what training maximises")
    rollout: str = _choice("marginal", "sampled", meaning="how training treats the noise")
    solver: Any = _option("builtin", "or torchsde, with solver.method and solver.adjoint")
    network: Any = _option(None, ", ".join(f"network.{key}={str(value).lower()}" for key, value in NETWORK.items()))
    trainer: Any = _option(None, "arguments of Lightning's Trainer, such as trainer.max_steps")
    latent: Any = _option(None, "for model=latent: " + ", ".join(f"latent.{key}" for key in LATENT))
    seed: int = _option(0, "for every random draw")
    out: Any = _option(None, "the run folder; a command defaults to runs/<name>-<hash>")
    overwrite: bool = _option(False, "replace another run's results in the run folder")

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        require_known("option", given, [option.name for option in fields(cls)])
        return cls(**given)

    def __post_init__(self) -> None:
        for option in fields(self):
            if "choices" in option.metadata:
                require_choice(option.name, getattr(self, option.name), option.metadata["choices"])
        self.degree = require_integer("degree", self.degree, 0)
        self.seed = require_integer("seed", self.seed, 0)
        self.terms = _texts(self.terms, "terms")
        self.keep, self.forbid = _texts_by_state(self.keep, "keep"), _texts_by_state(self.forbid, "forbid")
        if self.threshold is not None:
            self.threshold = require_positive("threshold", self.threshold, or_zero=True)
        if self.out is not None and not isinstance(self.out, str | os.PathLike):
            raise ConfigError(f"out must be the path of a folder, not {self.out!r}.")
        require_flag("overwrite", self.overwrite)
        self._check_measurement()
        self._check_training()
        self._check_latent()
        self._check_physics()
        self._check_combination()

    def _check_measurement(self) -> None:
        self.hidden = _texts(self.hidden, "hidden")
        if (order := require_integer("order", self.order, 1)) > 2:
            raise ConfigError(f"order must be 1 or 2, not {order}. Write further derivatives as hidden states.")
        self.order = order
        check = partial(require_positive, "measurement_sd", or_zero=True)
        given = self.measurement_sd.tolist() if hasattr(self.measurement_sd, "tolist") else self.measurement_sd
        if isinstance(given, Mapping):
            self.measurement_sd = {str(name): check(sd) for name, sd in given.items()}
        elif given is not None:
            self.measurement_sd = list(map(check, given)) if isinstance(given, list | tuple) else check(given)
        if self.filter_reason and self.likelihood in ("euler", "trapezoid"):
            raise ConfigError(
                f"likelihood={self.likelihood} cannot serve, because {self.filter_reason}. Use auto or filter."
            )

    @property
    def filter_reason(self) -> str | None:
        """Why these options need the filter, if they do."""
        if self.hidden or self.order == 2:
            return "some states are hidden" if self.hidden else "the velocities are not measured"
        return "measurement_sd is given" if self.measurement_sd else None

    def _check_training(self) -> None:
        from hybridsde.solvers.schemes import Solver  # not at the top, which keeps --help quick

        self.solver, self.trainer = Solver.of(self.solver), _mapping(self.trainer, "trainer")
        self.network = NETWORK | _mapping(self.network, "network")
        require_known("key of network", self.network, NETWORK)
        width = self.network["width"] = require_integer("network.width", self.network["width"], 0)
        depth = self.network["depth"] = require_integer("network.depth", self.network["depth"], 1)
        require_flag("network.time", self.network["time"])
        if width**2 * depth > _MAX_WEIGHTS:
            raise ConfigError(f"The network would have over {_MAX_WEIGHTS:,} weights. Lower network.width or depth.")

    def _check_latent(self) -> None:
        self.latent = shape = LATENT | _mapping(self.latent, "latent")
        require_known("key of latent", shape, LATENT)
        for key, least in {"size": 1, "frames": 2, "horizon": 1}.items():
            shape[key] = None if shape[key] is None else require_integer(f"latent.{key}", shape[key], least)
        require_choice("latent.drift", shape["drift"], ["hybrid", "neural"])
        require_flag("latent.pace", shape["pace"])
        if self.model != "latent" and shape != LATENT:
            raise ConfigError(f"latent has no effect on model={self.model}. Use model=latent.")

    def _check_physics(self) -> None:
        from hybridsde.model.physics import Physics

        if isinstance(self.noise, Mapping) and "equations" in self.noise:
            require_known("key of the noise law", self.noise, ["equations", "parameters", "gamma", "bounds"])
            self.noise = Physics(**self.noise)
        elif not isinstance(self.noise, Physics) and self.noise not in _NOISES:
            raise ConfigError(unknown("noise", self.noise, _NOISES) + " Or write a law, in the form of physics.")
        if isinstance(self.physics, Mapping) and "run" in self.physics:
            from hybridsde.api.result import load

            require_known("key of the physics", self.physics, ["run", "gamma"])
            self.physics = Physics(load(str(self.physics["run"])), gamma=self.physics.get("gamma"))
        elif isinstance(self.physics, Mapping) and "equations" in self.physics:
            require_known("key of the physics", self.physics, ["equations", "parameters", "gamma", "bounds"])
            self.physics = Physics(**self.physics)
        elif hasattr(self.physics, "sde") or hasattr(self.physics, "state_dict"):
            self.physics = Physics(self.physics)
        if self.physics is not None and not isinstance(self.physics, Physics):
            raise ConfigError(
                "physics needs equations: hs.Physics({'x': '-k*x'}, {'k': None}) in Python, or a YAML file "
                f"with the keys equations and parameters. Got {self.physics!r}."
            )

    def _check_combination(self) -> None:
        if self.threshold is not None and self.select != "threshold":
            raise ConfigError("threshold has no effect without select=threshold. Add that, or remove it.")
        for name in getattr(self.noise, "parameters", {}).keys() & getattr(self.physics, "parameters", {}).keys():
            raise ConfigError(
                f"The physics and the noise law both have a parameter {name!r}. They are fitted apart: rename one."
            )
        if self.model == "physics" and self.physics is None:
            raise ConfigError("model=physics needs physics=: the equations whose parameters to fit.")
        if not self.has_terms and (self.terms or self.keep or self.forbid):
            raise ConfigError(f"model={self.model} has no sparse terms for terms, keep or forbid. Use model=sparse.")
        if not self.is_trained:
            usual = Options(model="hybrid")
            for name in _TRAINING:
                if getattr(self, name) != getattr(usual, name):
                    raise ConfigError(f"{name} has no effect on model={self.model}. Use model=hybrid or neural.")

    @property
    def has_terms(self) -> bool:
        return (self.latent["drift"] if self.model == "latent" else self.model) in ("sparse", "hybrid")

    @property
    def is_trained(self) -> bool:
        return self.model in ("neural", "hybrid", "latent")

    def settings(self) -> dict[str, Any]:
        """Everything that shapes the result, as plain data."""
        idle = ["out", "overwrite", *([] if self.is_trained else _TRAINING), *["latent"] * (self.model != "latent")]
        given = vars(self) | {"physics": self.physics and self.physics._arguments(), "solver": asdict(self.solver)}
        given["noise"] = self.noise if isinstance(self.noise, str) else self.noise._arguments()
        return _plain({name: value for name, value in given.items() if name not in idle})


def _mapping(given: Any, option: str) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise ConfigError(f"{option} must be a mapping, given in a command as {option}.KEY=value; got {given!r}.")
    return dict(given or {})


def _plain(value: Any) -> Any:
    """Objects such as a physics module or a Lightning callback are named, and a module's numbers hashed."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or type(value) in (str, int, float, bool):
        return value
    if hasattr(value, "named_parameters"):
        numbers = repr([tensor.tolist() for tensor in [*value.parameters(), *value.buffers()]])
        return f"<{type(value).__name__} {hashlib.sha256(numbers.encode()).hexdigest()[:8]}>"
    return value.item() if hasattr(value, "item") else f"<{type(value).__name__}>"


def _texts(given: Any, option: str) -> list[str]:
    if isinstance(given, Mapping):
        raise ConfigError(f"{option} must be a list of terms, such as ['sin(x)'], not {given!r}.")
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [] if given is None else [str(term) for term in (given if several else [given])]


def _texts_by_state(given: Any, option: str) -> dict[str, list[str]]:
    if given is not None and not isinstance(given, Mapping):
        raise ConfigError(f"{option} must list terms by state, such as {{'y': ['x']}} or {option}.y=[x].")
    return {str(state): _texts(terms, option) for state, terms in (given or {}).items()}
