"""`hybridsde demo`."""

from hybridsde.cli import fit


def main(arguments: list[str]) -> int | None:
    chosen = any(argument.startswith("data=") for argument in arguments)
    return fit.main(arguments if chosen else ["data=lorenz", *arguments])
