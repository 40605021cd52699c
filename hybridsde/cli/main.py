"""The entry point: pick the command, and turn mistakes into short messages."""

import sys
import warnings
from importlib import import_module, metadata
from typing import Any

from hybridsde.cli.usage import COMMANDS, usage
from hybridsde.errors import ConfigError, DataError, FitError, FitWarning, unknown


def main(argv: list[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command == "--version":
        print(f"hybridsde {metadata.version('hybridsde')}")
        return 0
    if command == "help" or {"--help", "-h"} & {command, *arguments}:
        print(usage(next((word for word in [command, *arguments] if word in COMMANDS), None)))
        return 0
    try:
        _run(command, arguments)
    except (ConfigError, DataError, FitError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1 if isinstance(error, FitError) else 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def _run(command: str, arguments: list[str]) -> None:
    if command in ("--multirun", "-m") and arguments:
        command, arguments = arguments[0], [command, *arguments[1:]]
    if command not in COMMANDS:
        raise ConfigError(unknown("command", command, COMMANDS))
    with warnings.catch_warnings():
        warnings.simplefilter("always", FitWarning)
        warnings.showwarning = _show_warning
        import_module(f"hybridsde.cli.{command}").main(arguments)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)
