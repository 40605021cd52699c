"""Checks of the options that say what was measured, and from which start."""

from collections.abc import Mapping
from typing import Any

from hybridsde.config import mapping
from hybridsde.errors import ConfigError, is_number, require_choice, require_positive
from hybridsde.model.observation import Observation

ERRORS = ("normal", "proportional", "lognormal", "student", "poisson", "negative_binomial")


def observe(name: str, given: Any) -> dict[str, str] | Observation:
    """An expression for some columns, or an observation of the user's own kind."""
    if isinstance(given, Observation):
        return given
    return {str(column): _expression(f"{name}.{column}", text) for column, text in mapping(name, given).items()}


def error(name: str, given: Any) -> str | list[str] | dict[str, str]:
    """One family, or one for each column."""
    if isinstance(given, Mapping):
        return {str(column): require_choice(name, family, ERRORS) for column, family in given.items()}
    if isinstance(given, list | tuple):
        return [require_choice(name, family, ERRORS) for family in given]
    return require_choice(name, given, ERRORS)


def measurement_sd(name: str, given: Any) -> float | list[float] | dict[str, float]:
    """One size, or one for each column."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, Mapping):
        return {str(state): require_positive(name, sd, or_zero=True) for state, sd in given.items()}
    if isinstance(given, list | tuple):
        return [require_positive(name, sd, or_zero=True) for sd in given]
    return require_positive(name, given, or_zero=True)


def exposure(name: str, given: Any) -> float | str:
    """A share of the step, or `fit`."""
    if given != "fit" and not (is_number(given) and 0 <= given <= 1):
        raise ConfigError(f"{name} is the share of a step, from 0 to 1, or 'fit'; not {given!r}.")
    return given if given == "fit" else float(given)


def initial(name: str, given: Any) -> dict[str, Any]:
    """For some states an expression, or a list of two; and under `t` a number."""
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


def _expression(name: str, given: Any) -> str:
    if not isinstance(given, str) and not is_number(given):
        raise ConfigError(f"{name} must be a number or an expression, such as '2*x', not {given!r}.")
    return str(given)
