"""Hydra's flags: `--cfg`, `--info` and `--config-dir`."""

from pathlib import Path
from typing import NamedTuple

from hybridsde.errors import ConfigError, require_choice

SEARCH_PATH = "hydra.searchpath"
_CFG = ("job", "hydra", "all")
_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_SHORT = {"-c": "--cfg", "-i": "--info", "-cd": "--config-dir"}


class Flags(NamedTuple):
    """What to print in place of running, if anything; and the override that adds the user's config folders, if any."""

    cfg: str | None
    info: str | None
    search_path: list[str]


def split_flags(arguments: list[str]) -> tuple[Flags, list[str]]:
    """Return the flags, and the other arguments."""
    cfg = info = None
    folders, others, left = [], [], list(arguments)
    while left:
        argument = left.pop(0)
        flag, joined, value = argument.partition("=")
        flag = _SHORT.get(flag, flag)
        if flag in ("--cfg", "--config-dir") and not joined and not left:
            raise ConfigError(f"{flag} needs a value, as in --cfg job or --config-dir my_conf.")
        if flag == "--cfg":
            cfg = require_choice(flag, value if joined else left.pop(0), _CFG)
        elif flag == "--info":
            info = require_choice(flag, value if joined else left.pop(0) if left and left[0] in _INFO else "all", _INFO)
        elif flag == "--config-dir":
            folders.append(_existing_folder(value if joined else left.pop(0)))
        elif flag in ("--config-name", "-cn"):
            raise ConfigError("The primary config is fixed. Give yours as experiment=FILE.yaml.")
        elif argument != "--resolve":  # `--cfg job` always resolves
            others.append(argument)
    listed = ",".join(quoted(f"file://{folder}") for folder in folders)
    return Flags(cfg, info, [f"{SEARCH_PATH}=[{listed}]"] if folders else []), others


def quoted(text: str) -> str:
    """Quote `text` as a value in Hydra's own grammar."""
    return "'" + text.replace("'", "\\'").replace("${", "\\${") + "'"


def _existing_folder(given: str) -> Path:
    if not (folder := Path(given).expanduser().absolute()).is_dir():
        raise ConfigError(f"--config-dir needs a folder of config groups, but {given} is not a folder.")
    return folder
