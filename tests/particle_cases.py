"""Models with known numbers, and data from them, for the tests and the scripts of bounds and particles."""

from dataclasses import replace

import numpy as np

import hybridsde as hs
from hybridsde.api.plan import problem_of
from hybridsde.api.resolution import resolve_options
from hybridsde.api.specification import variables_of
from hybridsde.data.run import runs_of

SIR = {"S": "-2*S*I/10000", "I": "2*S*I/10000 - I", "R": "I"}
REACTIONS = {
    "S": "-sqrt(2*S*I/10000)*dW_infection",
    "I": "sqrt(2*S*I/10000)*dW_infection - sqrt(I)*dW_recovery",
    "R": "sqrt(I)*dW_recovery",
}


def model_of(drift, noise, step=0.1, stiff=False, columns=None, **given):
    """Build a model from equations without free parameters. By default every state is measured."""
    columns = columns or list(drift)
    options = resolve_options({"model": "physics", "physics": hs.Physics(drift), "noise": hs.Physics(noise)} | given)
    runs = runs_of(hs.Series(np.arange(10.0)[:, None] + np.ones(len(columns)), dt=1, names=columns), columns, ())
    return replace(problem_of(variables_of(columns, (), options), runs, options).blank, step=step, stiff=stiff)
