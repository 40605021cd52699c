"""The equations of the reference systems. Their parameters' values are in `conf/data`."""

from collections.abc import Callable

from hybridsde.errors import ConfigError


def _lorenz96(size: int) -> dict[str, str]:
    if size < 4:
        raise ConfigError(f"Lorenz-96 needs a size of at least 4, not {size}.")
    x = [f"x{i + 1}" for i in range(size)]
    return {x[i]: f"({x[(i + 1) % size]} - {x[i - 2]})*{x[i - 1]} - {x[i]} + forcing" for i in range(size)}


# From the number of states, which only Lorenz-96 lets one choose, to the drift of each.
SYSTEMS: dict[str, Callable[[int], dict[str, str]]] = {
    "lorenz": lambda _: {"x": "sigma*(y - x)", "y": "x*(rho - z) - y", "z": "x*y - beta*z"},
    "van_der_pol": lambda _: {"x": "y", "y": "mu*(1 - x**2)*y - x"},
    "ornstein_uhlenbeck": lambda _: {"x": "rate*(mean - x)"},
    "double_well": lambda _: {"x": "a*x - b*x**3"},
    "lorenz96": _lorenz96,
}
