"""The entry point: pick the command, and turn mistakes into short messages."""

import io
import sys
from importlib import import_module
from importlib.util import find_spec

from hybridsde.cli.outcome import exit_code
from hybridsde.cli.usage import COMMANDS, usage
from hybridsde.errors import ConfigError, unknown
from hybridsde.version import __version__


def main(argv: list[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's own, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks θ or ± must not end the run
        sys.stdout.reconfigure(errors="backslashreplace")
    program = sys.modules["__main__"]
    if argv is None and program.__spec__ and program.__spec__.name == "__main__":
        # Lightning starts further processes by `python -m` and this name, which Windows' hybridsde.exe lacks.
        program.__spec__ = find_spec("hybridsde.__main__")
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command == "--version":
        print(f"hybridsde {__version__}")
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
