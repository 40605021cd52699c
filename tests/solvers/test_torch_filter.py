"""The torch filter against the compiled one, and its gradient against finite differences."""

from dataclasses import replace

import numpy as np
import pytest
import sympy
import torch

import hybridsde as hs
from hybridsde.data.run import Run
from hybridsde.datasets.system import System
from hybridsde.model.drift import Drift
from hybridsde.model.events import Event, Events
from hybridsde.model.initial import InitialState
from hybridsde.model.jumps import Jumps
from hybridsde.model.module_physics import known_drift
from hybridsde.model.sensors import Exposure, Sensor, Sensors
from hybridsde.solvers.compiled.filter import Filter
from hybridsde.solvers.filter_inputs import filter_inputs
from hybridsde.solvers.torch.chunked_filter import TorchFilter
from hybridsde.solvers.torch.filter import Rows, State, filter_steps
from hybridsde.solvers.torch.filter_model import FilterModel
from hybridsde.symbolic.parser import parse

DUFFING = {"x": "y", "y": "-4*x - x**3 - 0.5*y + x*y/4 + cos(t)"}
X, Y = sympy.symbols("x y")


class Duffing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.k = torch.nn.Parameter(torch.tensor(4.0))

    def forward(self, t, h):
        x, y = h.unbind(-1)
        return torch.stack([y, -self.k * x - x**3 - 0.5 * y + x * y / 4 + t[:, 0].cos()], dim=-1)


def measured(rows=DUFFING, noise=(0.3, 0.8), sensors=None, exposure=None):
    model = System(rows, noise=list(noise)).model
    sensors = sensors or [Sensor("x", X, sd=0.2), Sensor("y", Y, sd=0.3)]
    return replace(model.with_parts(observation=Sensors(model.variables, sensors, (), exposure)), step=0.04)


def with_module(model):
    return model.with_parts(drift=Drift(known_drift(hs.Physics(Duffing(), trainable=True), model.variables)))


def runs(counts=False):
    """Two runs of uneven times, with missing cells, a missing row, a pause and replicates."""
    rng = np.random.default_rng(0)
    t = np.cumsum(rng.uniform(0.02, 0.1, 150)) + 40 * (np.arange(150) > 70)
    t[20:23] = t[20]
    values = 0.7 * np.column_stack([np.sin(2 * t), 2 * np.cos(2 * t)]) + 0.2 * rng.normal(size=(150, 2))
    if counts:
        values[:, 0] = rng.poisson(20 * np.exp(values[:, 0]))
    values[rng.random(values.shape) < 0.1] = values[33] = np.nan
    return [Run(t[part], values[part], np.empty((150, 0))[part]) for part in (slice(110), slice(110, None))]


def results(kind, model, data, values=None):
    inputs = filter_inputs(model, data)
    running = kind(model, model.repeated(1) if values is None else values, inputs, recording=True)
    rows = len(inputs.measured)
    parts = zip(running.innovations(0, 17), running.innovations(17, rows), strict=True)
    return [*map(np.concatenate, parts), *running.moments, running.mean, running.covariance]


def assert_same(found, expected, tolerance):
    for own, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(own, other, rtol=tolerance, atol=tolerance)


def stated(model, sd):
    start = {"x": (sympy.Float(0.1), sympy.Float(sd)), "y": (sympy.Float(1), sympy.Float(sd))}
    return model.with_parts(initial=InitialState(model.variables, start))


def student(**more):
    model = measured(sensors=[Sensor("x", X, "student", **more), Sensor("y", Y, sd=0)])
    return model.with_values(model.observation, model.observation.first_values(runs()))


def with_events(model):
    """One that is not linear, in a stretch of rows; and one between two rows."""
    names = model.variables.names
    kick = Event(parse("3 < t < 3.2", names), {"y": parse("y + sin(x)", names), "x": parse("x*y/3", names)})
    return model.with_parts(events=Events(model.variables, [kick, Event(parse("t == 2", names), {"x": X / 2})]))


def with_jumps(model, states):
    jumps = Jumps(states, [-1.0] * len(states), 10.0)
    return model.with_parts(jumps=jumps).with_values(jumps, np.tile([2.0, 0.3, 0.8], len(states)))


MODELS = {
    "jumps in both states": lambda: with_jumps(measured(), {"x": 0, "y": 1}),
    "jumps beside an interval": lambda: with_jumps(
        measured(sensors=[Sensor("x", X, sd=0.2, limits=[-0.5, 0.6]), Sensor("y", Y, sd=0)]), {"y": 1}
    ),
    "plain": measured,
    "kinks and a noise law": lambda: measured({"x": "y", "y": "-4*sin(x) - sign(y)/4"}, (0.3, "0.5 + 0.3*x**2")),
    "counts": lambda: measured(
        sensors=[Sensor("n", 20 * sympy.exp(X), "poisson"), Sensor("y", Y, "proportional", 0.3)]
    ),
    "heavy tails": student,
    "exposure": lambda: measured(exposure=Exposure(0.5, 0.06)),
    "events": lambda: with_events(measured()),
    "events within an exposure": lambda: with_events(measured(exposure=Exposure(0.8, 0.06))),
    "counts over intervals": lambda: with_events(
        measured(
            sensors=[Sensor("n", 20 * sympy.exp(X), "poisson"), Sensor("y", Y, sd=0.3)], exposure=Exposure(1, 0.06)
        )
    ),
    "intervals": lambda: measured(
        sensors=[Sensor("x", X, sd=0.2, limits=[-0.5, 0.6]), Sensor("y", Y, sd=0.1, resolution=0.5)]
    ),
    "intervals with heavy tails": lambda: student(limits=[-0.5, None], resolution=1e-5),
    "a stated start": lambda: stated(measured({"x": "y", "y": "-4*x - y"}), 0.1),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_equals_the_compiled_filter(name):
    model, data = MODELS[name](), runs(name.startswith("counts"))
    data = [data[0][:70], data[1]] if "over intervals" in name else data  # nothing is counted across the pause
    values = model.values * np.array([[1], [1.1]])
    assert_same(results(TorchFilter, model, data, values), results(Filter, model, data, values), 1e-5)


def test_both_filters_give_jumps_the_same_density():
    model = MODELS["jumps beside an interval"]()
    inputs, values = filter_inputs(model, runs()), model.values * np.array([[1], [1.1]])
    found, expected = (kind(model, values, inputs).advance(0, 150) for kind in (TorchFilter, Filter))
    assert_same(found, expected, 1e-5)


def test_both_filters_pass_the_zeros_of_a_proportional_error():
    model = measured(sensors=[Sensor("x", X, "proportional", 0.3), Sensor("y", Y, "proportional", 0.3)])
    start = dict.fromkeys("xy", (sympy.Float(0), sympy.Float(0)))
    model, data = model.with_parts(initial=InitialState(model.variables, start)), runs()
    data[0].values[:5, 0] = 0
    found = results(Filter, model, data)
    assert all(np.isfinite(each).all() for each in found)
    assert_same(results(TorchFilter, model, data), found, 1e-5)


def test_a_filter_that_never_forgets_is_still_exact():
    model = stated(measured({"x": "y", "y": "-x"}, (1e-9, 1e-9)), 0)
    data = [runs()[0][:70]]
    assert_same(results(TorchFilter, model, data), results(Filter, model, data), 1e-6)


def test_a_module_filters_as_its_equations_do():
    assert_same(results(TorchFilter, with_module(measured()), runs()), results(Filter, measured(), runs()), 1e-4)


def test_a_diverged_lane_is_lost_and_leaves_the_others_alone():
    model = with_module(measured())
    values = model.repeated(2)
    values[1, 0] = 1e200
    errors = results(TorchFilter, model, runs(), values)[0]
    np.testing.assert_allclose(errors[..., :1], results(TorchFilter, model, runs())[0], atol=1e-5)
    assert not np.isfinite(errors[100:110, :, 1]).all()


def test_the_gradient_matches_finite_differences():
    model = with_module(measured())
    base, inputs = FilterModel.of(model, model.repeated(1)), filter_inputs(model, [runs()[0][:6]])
    columns = [inputs.measured[1:], inputs.forcing[:-1], inputs.change[:-1], inputs.forcing[1:], inputs.substeps[1:]]
    rows = Rows(*(torch.tensor(each)[None, None] for each in columns))

    def deviance(numbers):
        k, process, error = numbers[:1], numbers[1], numbers[2]
        changed = {"least": process * base.least, "variance_function": error * base.variance_function}
        parts = replace(base, nonsymbolic=[model.drift.known.module.function(k[None])], **changed)
        start = State(numbers.new_ones(1, 1, 2), 0.1 * torch.eye(2).to(numbers)[None, None], parts.process)
        found = torch.stack([step.innovations[0, 0] for step in filter_steps(parts, start, rows)])
        return (found[:, 0] ** 2 / found[:, 1] + found[:, 1].log()).sum()

    assert torch.autograd.gradcheck(deviance, torch.tensor([3.0, 1.2, 0.8], dtype=torch.float64, requires_grad=True))
