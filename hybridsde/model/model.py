"""The one model that every mode makes: its parts, and the values of their parameters."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.inputs import InputCurve
from hybridsde.data.run import Run
from hybridsde.model.drift import Drift
from hybridsde.model.events import NO_EVENTS, Events
from hybridsde.model.formulas import Formulas, with_functions
from hybridsde.model.initial import InitialState
from hybridsde.model.jumps import NO_JUMPS, Jumps
from hybridsde.model.noise import ConstantNoise, ProcessNoise
from hybridsde.model.observation import Observation
from hybridsde.model.parameters import Parameter, ParameterSpace, root_of
from hybridsde.model.part import Part
from hybridsde.model.sensors import Sensors
from hybridsde.model.unknown_function import UnknownFunction
from hybridsde.model.variables import Variables
from hybridsde.model.variation import NO_VARIATION, RunVariation

PARTS = ("drift", "noise", "observation", "initial", "jumps", "variation", "events")


@dataclass(frozen=True, eq=False)
class StateSpaceModel:
    """dh = drift(h, u, t) dt + G(h, u, t) dW + `jumps` from h₀ ~ `initial`, measured as y ~ `observation`(h, u, t).

    Attributes:
        values, covariance: the estimate of every free parameter, laid out by `space`: the drift's come first.
        extent: the centre and the spread of each state, (2, d): what a filter assumes of one that is not stated.
        step: the longest step with which to integrate.
        held_inputs: whether an input keeps its value until the next sample, or moves linearly towards it.
        euler_step: the step, if the model was fitted by Euler steps. Forecasts then take the same steps.
        smooth_inputs: whether inputs that are not held follow a cubic spline, in place of straight lines.
        delays: for each input that acts late, the delay and its standard error. Solvers take inputs as they act.
        stiff: whether it needs implicit steps.
        particles: how many a filter needs, if the model was fitted by particles. Its states are then found by them.
    """

    drift: Drift
    noise: ProcessNoise
    observation: Observation
    initial: InitialState
    values: Array
    covariance: Array
    extent: Array
    step: float = np.inf
    held_inputs: bool = True
    euler_step: float | None = None
    smooth_inputs: bool = False
    delays: dict[str, list[float]] = field(default_factory=dict)
    jumps: Jumps = NO_JUMPS
    stiff: bool = False
    particles: int = 0
    variation: RunVariation = NO_VARIATION
    events: Events = NO_EVENTS

    @classmethod
    def of(cls, drift: Drift, **given: Any) -> Self:
        """Build a model at its priors' means. Unless `given` otherwise, it has no noise and is measured exactly."""
        variables = drift.variables
        usual: dict[str, Any] = {
            "noise": ConstantNoise(variables, present=np.zeros((len(variables.states),) * 2, dtype=bool)),
            "observation": Sensors.direct(variables),
            "initial": InitialState(variables),
            "extent": np.outer([0.0, 1.0], np.ones(len(variables.states))),
        }
        form = cls(drift, values=np.empty(0), covariance=np.empty((0, 0)), **usual | given)
        return replace(form, values=form.space.neutral, covariance=np.zeros((len(form.space),) * 2))

    @property
    def parts(self) -> list[Part]:
        """The drift, the noise, the observation, the initial state, the jumps, how runs differ, and the events."""
        return [getattr(self, name) for name in PARTS]

    @property
    def variables(self) -> Variables:
        """The states, the inputs and time."""
        return self.drift.variables

    @property
    def formulas(self) -> list[Formulas]:
        """The parts that call unknown functions."""
        parts = self.drift.known, self.noise, self.observation
        return [part for part in parts if isinstance(part, Formulas) and part.functions]

    @property
    def functions(self) -> dict[str, UnknownFunction]:
        """The unknown functions, by name."""
        return {function.name: function for part in self.formulas for function in part.functions}

    @property
    def measured(self) -> tuple[str, ...]:
        """The columns of its data."""
        return self.observation.columns

    @cached_property
    def space(self) -> ParameterSpace:
        """The layout of `values`."""
        return _space_of(*self.parts)

    @property
    def errors(self) -> Array:
        """The standard error of each value."""
        return np.sqrt(self.covariance.diagonal())

    @cached_property
    def root(self) -> Array:
        """The Cholesky factor of the covariance. Its leading block is that of the drift's values alone."""
        return root_of(self.covariance)

    def index(self, part: Part) -> Array:
        """Find the places of a part's values."""
        return self.space.index(part.free)

    def values_of(self, part: Part, rows: Array | None = None) -> Array:
        """Pick a part's values, from this model's or from `rows` (..., size) of others."""
        return (self.values if rows is None else rows)[..., self.index(part)]

    def covariance_of(self, part: Part) -> Array:
        """Pick the covariance of a part's values."""
        return self.covariance[np.ix_(*[self.index(part)] * 2)]

    def repeated(self, count: int) -> Array:
        """Repeat the estimate in `count` rows."""
        return np.tile(self.values, (count, 1))

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Draw `count` rows of values from the normal approximation of their posterior."""
        return self.space.draw(self.values, self.root, count, rng)

    def of_run(self, rows: Array, effects: Array) -> Array:
        """Move `rows` of values to what they are in runs with these random `effects` (rows, varying)."""
        rows, varying = rows.copy(), self.space.index(self.variation.varying)
        rows[:, varying] = self.variation.moved(rows[:, varying], effects)
        return rows

    def at(self, values: Array) -> Self:
        """Copy this model with other values."""
        return replace(self, values=values)

    def with_parts(self, **parts: Part) -> Self:
        """Copy this model with other parts.

        Parameters that remain keep their estimates; new ones take the prior's mean.
        """
        space = _space_of(*(parts.get(name, getattr(self, name)) for name in PARTS))
        kept: list[Parameter] = [parameter for parameter in space.parameters if parameter in self.space]
        new, old = space.index(kept), self.space.index(kept)
        values, covariance = space.neutral, np.zeros((len(space),) * 2)
        values[new], covariance[np.ix_(new, new)] = self.values[old], self.covariance[np.ix_(old, old)]
        return replace(self, values=values, covariance=covariance, **parts)  # type: ignore[arg-type]

    def with_functions(self, functions: Collection[UnknownFunction]) -> Self:
        """Return this model with other forms of some unknown functions. Weights of the same name keep their values."""
        every = (self.functions | {function.name: function for function in functions}).values()
        parts = {name: with_functions(getattr(self, name), every) for name in ("noise", "observation")}
        known, drift = with_functions(self.drift.known, every), self.drift
        return self.with_parts(drift=Drift(known, drift.terms, drift.constants, drift.residuals), **parts)

    def with_values(self, part: Part, values: Array, covariance: Array | None = None) -> Self:
        """Copy this model with new values for one part. A new `covariance` makes those independent of the rest."""
        own, whole, joint = self.index(part), self.values.copy(), self.covariance
        whole[own] = values
        if covariance is not None:
            joint = joint.copy()
            joint[own] = joint[:, own] = 0
            joint[np.ix_(own, own)] = covariance
        return replace(self, values=whole, covariance=joint)

    def with_values_from(self, other: "StateSpaceModel") -> Self:
        """Copy this model with the values of `other` for the parameters that both have, moved inside its bounds."""
        shared, values = [each for each in self.space.parameters if each in other.space], self.values.copy()
        values[self.space.index(shared)] = other.values[other.space.index(shared)]
        return self.at(np.clip(values, *self.space.limits))

    def with_constant_noise(self, amplitude: Array, structure: str = "diagonal", count: float = np.inf) -> Self:
        """Copy this model with G = `amplitude`, as estimated from `count` residuals."""
        noise = ConstantNoise(self.variables, structure, amplitude != 0)
        values = noise.values_for(amplitude)
        return self.with_parts(noise=noise).with_values(noise, values, np.diag(noise.sampling_variances(values, count)))

    def without_terms(self) -> Self:
        """Copy this model without its sparse terms."""
        return self.with_parts(drift=self.drift.with_terms([]))

    @property
    def drift_values(self) -> Array:
        """The values of the physics, of the constants in terms, and of the coefficients."""
        return self.values[: len(self.drift.free)]

    @property
    def physics_values(self) -> Array:
        """The values of the physics' free parameters."""
        return self.values[: len(self.drift.known.free)]

    @property
    def coefficients(self) -> Array:
        """The coefficient of each sparse term."""
        return self.values[self.drift.coefficients]

    @property
    def amplitude(self) -> Array:
        """G (d, d), or its RMS over the data where it varies."""
        return self.noise.amplitude(self.values_of(self.noise))

    @property
    def measurement_sd(self) -> Array:
        """The size of the measurement error of each of the observation's `reported` names."""
        return self.observation.measurement_sd(self.values_of(self.observation))

    @property
    def uses_time(self) -> bool:
        """Whether the drift or the noise depends on t."""
        return self.drift.uses_time or self.noise.uses("t")

    @property
    def is_exact(self) -> bool:
        """Whether a complete row is the state."""
        return self.observation.is_exact(self.values_of(self.observation))

    @property
    def is_symbolic(self) -> bool:
        """Whether every part has a formula."""
        return self.drift.is_symbolic and self.noise.is_symbolic and self.observation.is_symbolic

    @property
    def is_compiled(self) -> bool:
        """Whether the compiled solvers can run the model."""
        return self.drift.is_compiled and self.noise.is_symbolic and self.observation.is_symbolic

    @property
    def as_fitted(self) -> tuple[str, float]:
        """The scheme and the step under which the model predicts its data."""
        return ("rk4", self.step) if self.euler_step is None else ("euler", self.euler_step)

    @property
    def input_curve(self) -> InputCurve:
        """How it reads its inputs."""
        delays = tuple(self.delays.get(name, [0.0])[0] for name in self.variables.inputs)
        return InputCurve(self.held_inputs, self.smooth_inputs, delays)

    def with_input_curve(self, name: str) -> Self:
        """Return this model with inputs that are `held`, `linear` or a `spline` between their samples."""
        return replace(self, held_inputs=name == "held", smooth_inputs=name == "spline")

    def as_read(self, runs: list[Run]) -> list[Run]:
        """Return `runs` with their events marked, and with a value that is past a limit at that limit."""
        if self.observation.limits:
            runs = [replace(run, values=self.observation.within_limits(run.values)) for run in runs]
        return self.events.marked_in(runs)

    def drift_at(self, points: Array) -> Array:
        """Evaluate the drift (d, n) at points (variables, n)."""
        return self.drift(points, self.drift_values)

    def diffusion_at(self, points: Array) -> Array:
        """Evaluate G (n, d, d) at points (variables, n)."""
        return self.noise.at(points, self.values_of(self.noise))

    def noise_profile(self, points: Array) -> Array:
        """Compute the factors (d, n) on the rows of `amplitude` that give G at `points`, kept away from zero."""
        return self.noise.profile(points, self.values_of(self.noise))


@lru_cache(maxsize=32)  # an optimiser moves through many models of the same parts
def _space_of(*parts: Part) -> ParameterSpace:
    return ParameterSpace(parameter for part in parts for parameter in part.free)
