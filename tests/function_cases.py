"""Systems with an unknown function, simulated by SciPy and NumPy alone."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.integrate import solve_ivp
from scipy.special import expit

import hybridsde as hs

POPULATION = 10_000
PROCESS_NOISE = 0.02  # of a state's spread, in a step between rows


class Case(NamedTuple):
    """Data, the options that fit it, and the true function at each row."""

    series: hs.Series
    options: dict
    arguments: np.ndarray
    values: np.ndarray

    def error(self, found):
        return float(np.sqrt(np.mean((found - self.values) ** 2) / np.mean(self.values**2)))


class System(NamedTuple):
    """`rates` takes the two states and the function's value, and `argument` the states and the time."""

    equations: dict
    rates: Callable
    function: Callable
    argument: Callable
    positive: bool
    starts: list
    t: np.ndarray
    measured: list
    share: float

    def drift(self, t, h):
        return np.array(self.rates(*h, self.function(self.argument(*h, t))))

    def noisy_path(self, start, spreads, rng):
        """Take Heun's steps. States that must stay positive get noise in proportion to themselves."""
        h, path, dt = np.array(start, dtype=float), [start], (self.t[1] - self.t[0]) / 50
        for k in range(50 * (len(self.t) - 1)):
            kick = PROCESS_NOISE * (h if self.positive else spreads) * rng.normal(size=2) / np.sqrt(50)
            slope = self.drift(k * dt, h)
            h = h + kick + dt * (slope + self.drift((k + 1) * dt, h + kick + dt * slope)) / 2
            path += [h] * (k % 50 == 49)
        return np.array(path)

    def sampled(self, seed, variant="given"):
        """Simulate with the starts `given` or `unknown`, with process `noise`, or measured as `counts`."""
        rng, states, t = np.random.default_rng(seed), list(self.equations), self.t
        paths = np.array(
            [solve_ivp(self.drift, t[[0, -1]], x, t_eval=t, rtol=1e-9, atol=1e-12).y.T for x in self.starts]
        )
        spreads, columns = paths.std(axis=(0, 1)), [states.index(name) for name in self.measured]
        if variant == "noise":
            paths = np.array([self.noisy_path(start, spreads, rng) for start in self.starts])
        values = (paths + self.share * spreads * rng.normal(size=paths.shape))[..., columns]
        physics = hs.Physics(self.equations, functions={"f": {"positive": self.positive}})
        hidden = [name for name in states if name not in self.measured]
        options = {"model": "physics", "physics": physics, "noise": "diagonal" if variant == "noise" else "none"}
        options, names, inputs = options | {"hidden": hidden}, self.measured, {}
        if variant == "counts":
            values, names = rng.poisson(POPULATION * paths[..., columns]), [f"n_{name}" for name in self.measured]
            options |= {"error": "poisson", "observe": {f"n_{x}": f"{POPULATION}*{x}" for x in self.measured}}
        if variant != "unknown" and len(self.starts) == 1:
            options["initial"] = dict(zip(states, self.starts[0], strict=True))
        elif variant != "unknown":
            options["initial"] = {name: f"{name}0" for name in states}
            inputs = {f"{x}0": [np.full(len(t), start[i]) for start in self.starts] for i, x in enumerate(states)}
        series = hs.Series(list(values), t=[t] * len(paths), names=names, inputs=inputs)
        arguments = np.concatenate([self.argument(*path.T, t) for path in paths])
        return Case(series, options, arguments, self.function(arguments))


SYSTEMS = {
    "chemostat": System(
        {"X": "(f(S) - 0.25)*X", "S": "0.25*(8 - S) - 2*f(S)*X"},
        lambda x, s, f: ((f - 0.25) * x, 0.25 * (8 - s) - 2 * f * x),
        lambda s: 0.9 * s / (2 + s + s**2 / 6),
        lambda x, s, t: s,
        *(True, [(0.5, 1), (0.3, 4), (1, 8)], np.linspace(0, 40, 21), ["X", "S"], 0.03),
    ),
    "neuron": System(
        {"v": "f(v) - w + 0.5", "w": "0.08*(v + 0.7 - 0.8*w)"},
        lambda v, w, f: (f - w + 0.5, 0.08 * (v + 0.7 - 0.8 * w)),
        lambda v: 1.6 * np.tanh(1.5 * v) - 1.1 * v,
        lambda v, w, t: v,
        *(False, [(-1, 1)], np.linspace(0, 100, 201), ["v"], 0.05),
    ),
    "epidemic": System(
        {"S": "-f(t)*S*I", "I": "f(t)*S*I - 0.2*I"},
        lambda s, i, f: (-f * s * i, f * s * i - 0.2 * i),
        lambda t: 0.45 - 0.33 * expit((t - 18) / 2) + 0.25 * expit((t - 45) / 4),
        lambda s, i, t: t,
        *(True, [(0.998, 0.002)], np.linspace(0, 80, 81), ["I"], 0.05),
    ),
}
