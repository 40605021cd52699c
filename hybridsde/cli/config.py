"""Compose overrides and config groups with Hydra, into plain dictionaries."""

import hashlib
from importlib import resources
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hybridsde.cli.arguments import GROUPS
from hybridsde.cli.escape import escaped, throughout, unescaped
from hybridsde.cli.yaml_file import read_yaml
from hybridsde.errors import ConfigError, unknown

PACKAGE = "hybridsde.conf"


def configs(name: str, overrides: list[str]) -> list[dict[str, Any]]:
    """One config for each job of a sweep. A user's `${…}` is text."""
    try:
        jobs = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(overrides), None)[0]
        with initialize_config_module(PACKAGE, version_base="1.3"):
            composed = [compose(name, [_with_group_resolved(override) for override in job]) for job in jobs]
    except (HydraException, OmegaConfBaseException) as error:
        cause = str(error).strip().splitlines()[0]
        place = getattr(error, "override", None) or "the options"
        raise ConfigError(unescaped(f"Cannot apply {place}: {cause}")) from None
    return [throughout(OmegaConf.to_container(config, resolve=False), unescaped) for config in composed]


def _with_group_resolved(override: str) -> str:
    """A group's value is one of its built-in names, or a YAML file, which is registered under a name."""
    group = override.partition("=")[0]
    if group not in GROUPS:
        return override
    value = throughout(OverridesParser.create().parse_override(override).value(), unescaped)
    if value is None and group in ("physics", "trainer", "experiment"):
        return override
    if not str(value).lower().endswith((".yaml", ".yml")):
        if value not in _choices(group):
            hint = {"data": " A data file is given as it is: hybridsde fit FILE.", "model": ""}
            raise ConfigError(unknown(group, value, _choices(group)) + hint.get(group, " Or give a .yaml file."))
        return f"{group}={value}"
    name = "file_" + hashlib.sha256(override.encode()).hexdigest()
    package = "_global_" if group in ("model", "experiment") else group
    content = read_yaml(Path(str(value)))
    defaults = {"defaults": content.pop("defaults")} if "defaults" in content else {}  # Hydra's own
    ConfigStore.instance().store(name, defaults | throughout(content, escaped), group, package)
    return f"{group}={name}"


def _choices(group: str) -> list[str]:
    folder = resources.files(PACKAGE) / group
    return sorted(file.name.removesuffix(".yaml") for file in folder.iterdir()) if folder.is_dir() else []
