"""Noise with memory, as a model with more states.

A state x gains a hidden one, w, that takes its noise and passes it on over the memory time τ:

    dx = (drift + w/τ) dt        dw = −(w/τ) dt + G dW

The force w/τ is an Ornstein–Uhlenbeck process. As τ vanishes it becomes the white noise G dW, so G keeps its meaning.
"""

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.model.parameters import Parameter
from hybridsde.model.variables import Variables


def memory_times(variables: Variables) -> list[Parameter]:
    """Make a memory-time parameter for each state whose noise has memory."""
    return [Parameter(f"memory_time[{name}]", low=variables.shortest_memory) for name in variables.remembering]


def with_memory(rows: list[Expr], variables: Variables) -> list[Expr]:
    """Extend the drift's `rows`, which lack the memory's states, to all of `variables`."""
    rows, added = list(rows), []
    for (name, own), time in zip(variables.remembering.items(), memory_times(variables), strict=True):
        rows[variables.states.index(name)] += sympy.Symbol(own) / time.symbol
        added.append(-sympy.Symbol(own) / time.symbol)
    return rows + added


def delayed_amplitude(amplitude: Array, variables: Variables) -> Array:
    """Build G for all of `variables` from that of the white noise, which then drives the memory's states."""
    sources = [variables.remembering.get(name, name) for name in variables.states[: len(amplitude)]]
    places, whole = [variables.states.index(name) for name in sources], np.zeros((len(variables.states),) * 2)
    whole[np.ix_(places, places)] = amplitude
    return np.tril(whole + np.triu(whole, 1).T)
