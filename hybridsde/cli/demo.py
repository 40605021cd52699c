"""`hybridsde demo`."""

from hybridsde.cli import fit


def main(arguments: list[str]) -> int | None:
    """Fit a simulated system, by default Lorenz's."""
    chosen = any(argument.startswith("data=") for argument in arguments)
    return fit.main(arguments if chosen else ["data=lorenz", *arguments])
