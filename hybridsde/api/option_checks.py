"""The checks of single options. Each takes the option's name and value, and returns the value in its normal form."""

import math
import os
from collections.abc import Mapping
from typing import Any

from hybridsde.config import Check, by_name, integer, mapping, texts
from hybridsde.errors import ConfigError, is_number, require_known, unknown
from hybridsde.model.error_families import FAMILIES
from hybridsde.model.observation import Observation
from hybridsde.model.physics import Physics

ERRORS = tuple(FAMILIES)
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


def hidden(name: str, given: Any) -> list[str] | int:
    """Accept the names of the hidden states, or how many to learn."""
    return (integer(0, MOST_HIDDEN)(name, given) or []) if is_number(given) else texts(name, given)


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
    return given if isinstance(given, Observation) else _expressions(name, given)


def for_columns(check: Check) -> Check:
    """Make a check for one value that `check` accepts, or one for each column, in a list or by name."""

    def check_each(name: str, given: Any) -> Any:
        given = given.tolist() if hasattr(given, "tolist") else given
        if isinstance(given, Mapping):
            return {str(column): check(name, value) for column, value in given.items()}
        return [check(name, value) for value in given] if isinstance(given, list | tuple) else check(name, given)

    return check_each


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


def limits(name: str, pair: Any) -> list[float | None]:
    """Accept a low and a high limit, either of which may be None or infinite."""
    ends = [None if end in (math.inf, -math.inf) else end for end in pair] if isinstance(pair, list | tuple) else []
    known = [end for end in ends if end is not None]
    if len(ends) != 2 or not all(map(is_number, known)) or known != sorted(set(known)):
        raise ConfigError(f"{name} is {pair!r}. Give [low, high], with None or null for a side without a limit.")
    return [None if end is None else float(end) for end in ends]


def events(name: str, given: Any) -> dict[str, str] | list[dict[str, Any]]:
    """Accept a list of `when` and `set`, or one of them; or for some states, the amounts of their doses."""
    if given and isinstance(given, Mapping) and not isinstance(given.get("set"), Mapping):
        return _expressions(name, given)
    given = [] if not given else given if isinstance(given, list | tuple) else [given]
    checked = []
    for each in given:
        if not (isinstance(each, Mapping) and set(each) == {"when", "set"} and mapping(f"{name}.set", each["set"])):
            raise ConfigError(
                f"{name} holds {each!r}. Give doses as {{state: input}}, or a list of events such as "
                "{'when': 'harvest > 0', 'set': {'n': 'n*(1 - harvest)'}}."
            )
        when, sets = _expression(f"{name}.when", each["when"]), _expressions(f"{name}.set", each["set"])
        checked.append({"when": when, "set": sets})
    return checked


def vary(name: str, given: Any) -> list[str | list[str]]:
    """Accept names, and lists of those whose effects correlate."""
    if not isinstance(given, list | tuple):
        return list(texts(name, given))
    return [texts(name, each) if isinstance(each, list | tuple) else str(each) for each in given]


def _expression(name: str, given: Any) -> str:
    if not isinstance(given, str) and not is_number(given):
        raise ConfigError(f"{name} must be a number or an expression, such as '2*x', not {given!r}.")
    return str(given)


_expressions = by_name(_expression, "names to expressions, as in {'x': '2*y'}")
