"""The entry point: pick the command, and turn mistakes into short messages."""

import io
import sys
from importlib import import_module, metadata

from hybridsde.cli.outcome import exit_code
from hybridsde.cli.usage import COMMANDS, usage
from hybridsde.errors import ConfigError, unknown


def main(argv: list[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's own, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks θ or ± must not end the run
        sys.stdout.reconfigure(errors="backslashreplace")
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command == "--version":
        print(f"hybridsde {metadata.version('hybridsde')}")
        return 0
    if command == "help" or {"--help", "-h"} & {command, *arguments}:
        print(usage(next((word for word in [command, *arguments] if word in COMMANDS), None)))
        return 0
    return exit_code(lambda: _run(command, arguments))


def _run(command: str, arguments: list[str]) -> int | None:
    if command in ("--multirun", "-m") and arguments:
        command, arguments = arguments[0], [command, *arguments[1:]]
    if command not in COMMANDS:
        raise ConfigError(unknown("command", command, COMMANDS))
    return import_module(f"hybridsde.cli.{command}").main(arguments)
