"""The checks of single options. Each takes the option's name and value, and returns the value in its normal form."""

import math
import os
from collections.abc import Mapping
from typing import Any

from hybridsde.config import mapping, texts
from hybridsde.errors import (
    ConfigError,
    is_number,
    require_choice,
    require_integer,
    require_known,
    require_positive,
    unknown,
)
from hybridsde.model.observation import Observation
from hybridsde.model.physics import Physics

ERRORS = ("normal", "proportional", "combined", "lognormal", "student", "poisson", "negative_binomial")
NOISES = ("diagonal", "scalar", "full", "state", "none")
MOST_HIDDEN = 12
_PHYSICS_KEYS = ("equations", "parameters", "gamma", "bounds", "trainable", "definitions", "functions")


def physics(_: str, given: Any) -> Physics | None:
    """Accept an `hs.Physics`, or what makes one: a mapping of its arguments, a torch module or a `Fit`."""
    if given is None or isinstance(given, Physics):
        return given
    if isinstance(given, Mapping) and "equations" in given:
        require_known("key of the physics", given, _PHYSICS_KEYS)
        return Physics(**given)
    if hasattr(given, "sde") or hasattr(given, "state_dict"):
        return Physics(given)
    raise ConfigError(
        "physics needs equations: hs.Physics({'x': '-k*x'}, {'k': None}) in Python, or a YAML file "
        f"with the keys equations and parameters. Got {given!r}."
    )


def noise(_: str, given: Any) -> str | Physics:
    """Accept a form of G, or a law written like physics."""
    if isinstance(given, Mapping) and "equations" in given:
        require_known("key of the noise law", given, _PHYSICS_KEYS)
        return Physics(**given)
    if not isinstance(given, Physics) and not (isinstance(given, str) and given in NOISES):
        raise ConfigError(unknown("noise", given, NOISES) + " Or write a law, in the form of physics.")
    return given


def order(name: str, given: Any) -> int:
    """Accept 1 or 2."""
    if (order := require_integer(name, given, 1)) > 2:
        raise ConfigError(f"order must be 1 or 2, not {order}. Write further derivatives as hidden states.")
    return order


def hidden(name: str, given: Any) -> list[str] | int:
    """Accept the names of the hidden states, or how many to learn."""
    if not is_number(given):
        return texts(name, given)
    if (count := require_integer(name, given, 0)) > MOST_HIDDEN:
        raise ConfigError(f"At most {MOST_HIDDEN} hidden states can be learned, not {count}. Lower hidden.")
    return count or []


def delay(name: str, given: Any) -> dict[str, float | None]:
    """Accept for some inputs a time, or None to estimate it."""
    if given is not None and not isinstance(given, Mapping):
        raise ConfigError(f"{name} must map inputs to times, as in {{'u': 2.5}}, or to None to estimate them.")
    return {
        str(key): time if time is None else require_positive(name, time, or_zero=True)
        for key, time in (given or {}).items()
    }


def memory(name: str, given: Any) -> int:
    """Accept 0 or 1."""
    if (memory := require_integer(name, given, 0)) > 1:
        raise ConfigError(f"memory must be 0 or 1, not {memory}. Write further time scales as hidden states.")
    return memory


def function(name: str, given: Any) -> Any:
    """Accept a function of the model's torch module."""
    if not callable(given):
        raise ConfigError(f"{name} must be a function of the sde module, or a mapping with _target_; not {given!r}.")
    return given


def folder(name: str, given: Any) -> str | os.PathLike[str]:
    """Accept the path of a folder."""
    if not isinstance(given, str | os.PathLike):
        raise ConfigError(f"{name} must be the path of a folder, not {given!r}.")
    return given


def observe(name: str, given: Any) -> dict[str, str] | Observation:
    """Accept an expression for some columns, or an observation of the user's own kind."""
    if isinstance(given, Observation):
        return given
    return {str(column): _expression(f"{name}.{column}", text) for column, text in mapping(name, given).items()}


def error(name: str, given: Any) -> str | list[str] | dict[str, str]:
    """Accept one family of error, or one for each column."""
    if isinstance(given, Mapping):
        return {str(column): require_choice(name, family, ERRORS) for column, family in given.items()}
    if isinstance(given, list | tuple):
        return [require_choice(name, family, ERRORS) for family in given]
    return require_choice(name, given, ERRORS)


def measurement_sd(name: str, given: Any) -> float | list[float] | dict[str, float]:
    """Accept one size, or one for each column."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, Mapping):
        return {str(state): require_positive(name, sd, or_zero=True) for state, sd in given.items()}
    if isinstance(given, list | tuple):
        return [require_positive(name, sd, or_zero=True) for sd in given]
    return require_positive(name, given, or_zero=True)


def exposure(name: str, given: Any) -> float | str:
    """Accept a share of the step, or `fit`."""
    if not (0 <= given <= 1 if is_number(given) else isinstance(given, str) and given == "fit"):
        raise ConfigError(f"{name} is the share of a step, from 0 to 1, or 'fit'; not {given!r}.")
    return given if given == "fit" else float(given)


def initial(name: str, given: Any) -> dict[str, Any]:
    """Accept for some states an expression, or a list [mean, sd]; and under `t` a number."""
    checked: dict[str, Any] = {}
    for state, value in mapping(name, given).items():
        key = f"{name}.{state}"
        if state == "t" and not is_number(value):
            raise ConfigError(f"{key} must be the time at which the initial values hold, not {value!r}.")
        if isinstance(value, list | tuple) and (len(value) != 2 or (is_number(value[1]) and value[1] < 0)):
            raise ConfigError(f"{key} is {value!r}. Give a number, an expression, or [mean, sd] with a positive sd.")
        if isinstance(value, list | tuple):
            checked[str(state)] = [_expression(key, each) for each in value]
        else:
            checked[str(state)] = float(value) if state == "t" else _expression(key, value)
    if list(checked) == ["t"]:
        raise ConfigError(f"{name} gives a time but no state. Add the states' values at that time.")
    return checked


def limits(name: str, given: Any) -> dict[str, list[float | None]]:
    """Accept for some columns a low and a high limit, either of which may be None or infinite."""
    checked = {}
    for column, pair in mapping(name, given).items():
        ends = (
            [None if end in (None, math.inf, -math.inf) else end for end in pair]
            if isinstance(pair, list | tuple)
            else []
        )
        known = [end for end in ends if end is not None]
        if len(ends) != 2 or not all(map(is_number, known)) or known != sorted(set(known)):
            raise ConfigError(
                f"{name}.{column} is {pair!r}. Give [low, high], with None or null for a side without a limit."
            )
        checked[str(column)] = [None if end is None else float(end) for end in ends]
    return checked


def resolution(name: str, given: Any) -> dict[str, float]:
    """Accept for some columns the step of their readings; 0 is none."""
    steps = mapping(name, given).items()
    return {str(column): require_positive(f"{name}.{column}", step, or_zero=True) for column, step in steps}


def events(name: str, given: Any) -> dict[str, str] | list[dict[str, Any]]:
    """Accept a list of `when` and `set`, or one of them; or for some states, the amounts of their doses."""
    if given and isinstance(given, Mapping) and not isinstance(given.get("set"), Mapping):
        return {str(state): _expression(f"{name}.{state}", dose) for state, dose in given.items()}
    given = [] if not given else given if isinstance(given, list | tuple) else [given]
    for each in given:
        if not (isinstance(each, Mapping) and set(each) == {"when", "set"} and mapping(f"{name}.set", each["set"])):
            raise ConfigError(
                f"{name} holds {each!r}. Give doses as {{state: input}}, or a list of events such as "
                "{'when': 'harvest > 0', 'set': {'n': 'n*(1 - harvest)'}}."
            )
    sets = [{str(state): _expression(f"{name}.set", text) for state, text in each["set"].items()} for each in given]
    return [
        {"when": _expression(f"{name}.when", each["when"]), "set": own} for each, own in zip(given, sets, strict=True)
    ]


def vary(name: str, given: Any) -> list[str | list[str]]:
    """Accept names, and lists of those whose effects correlate."""
    if not isinstance(given, list | tuple):
        return list(texts(name, given))
    return [texts(name, each) if isinstance(each, list | tuple) else str(each) for each in given]


def _expression(name: str, given: Any) -> str:
    if not isinstance(given, str) and not is_number(given):
        raise ConfigError(f"{name} must be a number or an expression, such as '2*x', not {given!r}.")
    return str(given)
