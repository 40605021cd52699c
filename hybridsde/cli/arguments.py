"""Rewrite what a person types into overrides that Hydra's grammar accepts. Rewriting twice changes nothing."""

import re
from typing import NamedTuple

from hybridsde.errors import ConfigError

GROUPS = ("data", "model", "physics", "solver", "trainer", "experiment")

_KEY = re.compile(r"\+{0,2}([^\W\d][\w.]*)=(.*)", re.DOTALL)
_LISTS = re.compile(r"terms|x0|hidden|measurement_sd|(keep|forbid)\..*|data\.(states|inputs|names)|physics\.gamma")
_PATHS = ("out", "data.path")
_PLAIN = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_QUOTED = re.compile(r"'([^'\\]|\\.)*'|\"([^\"\\]|\\.)*\"", re.DOTALL)
_NUMBER_PAIR = re.compile(r"\(([-+.\deE\s]+,[-+.\deE\s]+)\)")


class Arguments(NamedTuple):
    paths: list[str]
    overrides: list[str]
    multirun: bool


def rewrite(arguments: list[str]) -> Arguments:
    multirun = bool({"--multirun", "-m"} & set(arguments))
    paths, overrides = [], []
    for argument in arguments:
        if match := _KEY.fullmatch(argument):
            overrides.append(_override(match[1], match[2], multirun))
        elif not argument.startswith("-"):
            paths.append(argument)
        elif argument not in ("--multirun", "-m"):
            raise ConfigError(f"Unknown flag {argument!r}. Options are written key=value; see --help.")
    return Arguments(paths, overrides, multirun)


def quoted(text: str) -> str:
    """In Hydra's grammar, backslashes are doubled only before a quote."""
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text) + "'"


def _override(key: str, value: str, multirun: bool) -> str:
    parts = _split(value)
    if key in _PATHS:
        value = value if _QUOTED.fullmatch(value) else quoted(value)
    elif multirun:
        value = value if re.match(r"(range|choice)\(", value) else ",".join(map(_value, parts))
    elif len(parts) > 1 and _LISTS.fullmatch(key):
        value = _value(f"[{value}]")
    elif len(parts) > 1 and all(_PLAIN.fullmatch(part) for part in parts):
        raise ConfigError(f"{key}={value} gives several values. Add --multirun, or put a list in brackets.")
    else:
        value = _value(value)
    # Any key may be set, since the commands check their keys and word the errors better.
    return f"{key}={value}" if key in GROUPS else f"++{key}={value}"


def _value(text: str) -> str:
    text = text.strip()
    if _PLAIN.fullmatch(text) or _QUOTED.fullmatch(text):
        return text
    if (text.startswith("[") and text.endswith("]")) or _NUMBER_PAIR.fullmatch(text):
        return "[" + ",".join(_value(part) for part in _split(text[1:-1]) if part) + "]"
    if text.startswith("{") and text.endswith("}"):
        pairs = [part.partition(":") for part in _split(text[1:-1]) if part]
        return "{" + ",".join(key.strip(" '\"") + ":" + _value(value) for key, _, value in pairs) + "}"
    return quoted(text)


def _split(text: str) -> list[str]:
    """At the commas outside brackets and quotes."""
    parts, depth = [""], 0
    for token in re.finditer(rf"{_QUOTED.pattern}|`[^`]*`|.", text, re.DOTALL):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if token[0] == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token[0]
    return [part.strip() for part in parts]
