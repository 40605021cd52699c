"""Rewrite what a person types into overrides that Hydra's grammar accepts. Rewriting twice changes nothing."""

import os
import re
from typing import NamedTuple

from hybridsde.cli.escape import escaped
from hybridsde.errors import ConfigError

GROUPS = ("data", "model", "physics", "noise", "solver", "network", "training", "trainer", "experiment")

_KEY = re.compile(r"\+{0,2}([^\W\d]\w*(?:\.(?:`[^`]*`|[^=])*)?)=(.*)", re.DOTALL)
_HYDRAS_OWN = re.compile(r"(\+{0,2}hydra[./][\w./]+|\+\w+(/\w+)+)=")  # its settings, and a nested group
_BY_NAME = re.compile(  # keys whose last part is a name of the user's
    r"(keep|forbid|inputs|delay|measurement_sd|observe|error|initial|limits|resolution|events(?!\.set\.)|events\.set"
    r"|\w+\.(?:equations|parameters|bounds|gamma|definitions))\.(.*)",
    re.DOTALL,
)
_LISTS = re.compile(  # keys for which a,b is a list
    r"terms|x0|hidden|vary|error|measurement_sd|(keep|forbid|limits)\..*|physics\.gamma"
    r"|data\.(states|inputs|long|names|missing|variable|axes|unwrap)"
)
_PATHS = ("out", "data.path", "physics.run")
_PLAIN = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_QUOTED = re.compile(r"'([^'\\]|\\.)*'|\"([^\"\\]|\\.)*\"", re.DOTALL)
_NUMBER_PAIR = re.compile(r"\(([-+.\deE\s]+,[-+.\deE\s]+)\)")


class Arguments(NamedTuple):
    """A command's files and folders, its `key=value` overrides in Hydra's grammar, and whether it is a sweep."""

    paths: list[str]
    overrides: list[str]
    multirun: bool


def rewrite(arguments: list[str]) -> Arguments:
    """Sort a command's arguments, and escape the text in its overrides."""
    multirun = bool({"--multirun", "-m"} & set(arguments))
    paths, overrides = [], []
    for argument in arguments:
        if _HYDRAS_OWN.match(argument):
            overrides.append(argument)  # Hydra's own, in its own grammar
        elif (match := _KEY.fullmatch(argument)) and not _is_path(argument):
            overrides.append(_override(_key(match[1]), match[2], multirun))
        elif not argument.startswith("-"):
            paths.append(argument)
        elif argument not in ("--multirun", "-m"):
            raise ConfigError(f"Unknown flag {argument!r}. Options are written key=value; see --help.")
    return Arguments(paths, overrides, multirun)


def _is_path(argument: str) -> bool:
    """Tell whether a `key=value` is a file, such as T=300.csv. A folder that is named like an option does not count."""
    return os.path.isfile(argument)  # noqa: PTH113  (Path fails on a long argument)


def _key(key: str) -> str:
    """Escape each part of a dotted key. A state's or a parameter's name is one part, whatever it holds."""
    match = _BY_NAME.fullmatch(key)
    parts = [*match[1].split("."), match[2].strip("`")] if match else key.split(".")
    return ".".join(map(escaped, parts))


def _text(text: str) -> str:
    """Escape a text, less any quotes around it. As in Hydra, a backslash escapes only before a quote."""
    if _QUOTED.fullmatch(text):
        text = re.sub(rf"(\\+)({text[0]}|\Z)", lambda m: m[1][: len(m[1]) // 2] + m[2], text[1:-1])
    return escaped(text)


def _override(key: str, value: str, multirun: bool) -> str:
    parts = _split(value)
    if key in _PATHS:
        value = _text(value)
    elif multirun:
        value = value if re.match(r"(range|choice|interval|tag)\(", value) else ",".join(map(_value, parts))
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
    if _PLAIN.fullmatch(text):
        return text
    if (text.startswith("[") and text.endswith("]")) or _NUMBER_PAIR.fullmatch(text):
        return "[" + ",".join(_value(part) for part in _split(text[1:-1]) if part) + "]"
    if text.startswith("{") and text.endswith("}"):
        pairs = [part.partition(":") for part in _split(text[1:-1]) if part]
        return "{" + ",".join(_text(key.strip().strip("`")) + ":" + _value(value) for key, _, value in pairs) + "}"
    return _text(text)


def _split(text: str) -> list[str]:
    """Split at the commas outside brackets and quotes. The prime in x' opens no quote."""
    parts, depth = [""], 0
    for token in re.finditer(rf"(?<![\w)'])(?:{_QUOTED.pattern})|`[^`]*`|.", text, re.DOTALL):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if token[0] == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token[0]
    return [part.strip() for part in parts]
