"""A user's YAML file, read so that `no`, `on` and `1:30` stay text and `1e-3` is a number."""

import json
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from hybridsde.errors import ConfigError
from hybridsde.files import decoded, encoding_of


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                raise yaml.YAMLError(f"the key {key!r} is given twice")
        return super().construct_mapping(node, deep)


for _kind, _pattern in {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|\.?inf)",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"({_pattern})$"), None)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a file that holds one mapping."""
    try:
        raw = path.expanduser().read_bytes()
        text = decoded(raw, encoding_of(raw)).replace("\N{NO-BREAK SPACE}", " ")  # as copied from a page
        content = json.loads(json.dumps(yaml.load(text, _Loader)))  # plain data, and none that holds itself
    except OSError as error:
        raise ConfigError(f"Cannot open {path}: {error.strerror}. Check the path.") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise ConfigError(
            f"{path} is not valid YAML: {error}\nIndent with spaces, and quote text with ` or : in it."
        ) from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold keys and their values, such as `equations:`.")
    return content
