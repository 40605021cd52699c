"""The entry point: pick the command, and turn mistakes into short messages."""

import io
import sys
import warnings
from importlib import import_module, metadata
from typing import Any

from hybridsde.cli.usage import COMMANDS, usage
from hybridsde.errors import ConfigError, DataError, FitError, FitWarning, UnsavedWarning, unknown


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks θ or ± must not end the run
        sys.stdout.reconfigure(errors="backslashreplace")
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command == "--version":
        print(f"hybridsde {metadata.version('hybridsde')}")
        return 0
    if command == "help" or {"--help", "-h"} & {command, *arguments}:
        print(usage(next((word for word in [command, *arguments] if word in COMMANDS), None)))
        return 0
    try:
        return _run(command, arguments)
    except (ConfigError, DataError, FitError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1 if isinstance(error, FitError) else 2
    except OSError as error:
        print(f"Error: {error}. Check the path, and that the disk has room.", file=sys.stderr)
        return 1
    except MemoryError:
        print("Error: Out of memory. Use fewer rows, terms or paths.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _run(command: str, arguments: list[str]) -> int:
    if command in ("--multirun", "-m") and arguments:
        command, arguments = arguments[0], [command, *arguments[1:]]
    if command not in COMMANDS:
        raise ConfigError(unknown("command", command, COMMANDS))
    shown: list[Warning | str] = []

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        shown.append(message)
        print(f"Warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("always", FitWarning)
        warnings.showwarning = show
        import_module(f"hybridsde.cli.{command}").main(arguments)
    return int(any(isinstance(message, UnsavedWarning) for message in shown))
