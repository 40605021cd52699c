"""What a model needs of a likelihood or a back end, what each of those provides, and the first that serves.

The table lists what each *can* do. So a new kind of part is refused by name until it has been made to work.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from hybridsde.errors import ConfigError
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.observation import Observation

Needs = Mapping[str, str]  # from each need to the words that complete "… because"

# For each need, the most telling first: those words, and whether the model m has it.
_NEEDS: dict[str, tuple[str, Callable[[StateSpaceModel], object]]] = {
    "jumps": ("there may be jumps", lambda m: m.jumps.states),
    "memory": ("the noise may have memory", lambda m: m.variables.remembering),
    "hidden states": ("some states are hidden", lambda m: m.variables.without_memory().hidden),
    "velocities": ("the velocities are not measured", lambda m: m.variables.order == 2),
    "no noise": ("there is no process noise", lambda m: m.noise.is_constant and not m.noise.free),
    "observe": ("observe is given", lambda m: m.variables.observed or not _shows_states(m.observation)),
    "skewed error": ("the measurement error is not normal", lambda m: not m.observation.is_normal),
    "varying error": ("the measurement error depends on the signal", lambda m: _error_varies(m.observation)),
    "limits": ("some readings are past a limit", lambda m: m.observation.limits),
    "resolution": ("the readings are rounded", lambda m: m.observation.resolution),
    "exposure": ("exposure is given", lambda m: m.observation.averaged),
    "events": ("events is given", lambda m: m.events),
    "fitted events": ("an event has a free parameter", lambda m: m.events.free),
    "initial": ("initial is given", lambda m: m.initial.stated),
    "vary": ("vary is given", lambda m: m.variation.varying),
    "given error": ("measurement_sd is given", lambda m: any(p.role == "measurement_sd" for p in m.observation.fixed)),
    "shared noise": ("the drift and the noise share a parameter", lambda m: {*m.noise.symbols} & {*m.drift.symbols}),
    "quiet state": ("a state has no noise", lambda m: any(row.is_zero for row in m.noise.diagonal)),
    "noise law": ("the noise depends on the state", lambda m: not m.noise.is_constant),
    "full noise": ("the noise is correlated between states", lambda m: m.noise.structure == "full"),
    "sources": ("the noise law has sources", lambda m: m.noise.sources),
    "network": ("the drift has a network", lambda m: m.drift.residuals),
    "module": (
        "a part is a torch module",
        lambda m: not (m.drift.known.is_symbolic and m.noise.is_symbolic and m.observation.is_symbolic),
    ),
    "noise module": ("the noise is a torch module", lambda m: not m.noise.is_symbolic),
    "stiff": ("the model is stiff", lambda m: m.stiff),
    "spline": ("the inputs follow a spline", lambda m: m.smooth_inputs),
}
_ANY_NOISE = {"noise law", "full noise"}
_ANY_DRIFT = {"network", "module"}
_ANY_MEAN = {"spline", "observe", "initial", "events", "fitted events"}
_UNSEEN = {"memory", "hidden states", "velocities", "given error"}
_TRANSITIONS = _ANY_NOISE | _ANY_DRIFT | {"events", "noise module"}
_PROVIDES = {
    "trapezoid": _TRANSITIONS,
    "euler": _TRANSITIONS,
    "filter": set(_NEEDS),
    "particle": set(_NEEDS) - {"no noise"},
    "adjoint": {"given error", "velocities", "quiet state", "spline"},
    "rollout": _UNSEEN | _ANY_NOISE | _ANY_MEAN | {"no noise", "quiet state", "shared noise", "varying error"},
    "paths": _UNSEEN | _ANY_NOISE | _ANY_DRIFT | {"quiet state", "shared noise", "sources", "events", "spline"},
}


def needs_of(model: StateSpaceModel, *more: str) -> Needs:
    """Return what the model's parts need, and any `more` needs by name, the most telling first."""
    return {need: reason for need, (reason, has_it) in _NEEDS.items() if need in more or has_it(model)}


def _shows_states(observation: Observation) -> bool:
    return list(observation.shown.values()) == list(range(len(observation.columns)))


def _error_varies(observation: Observation) -> bool:
    return bool(observation.variance_function(np.full((1, len(observation.free)), 0.5))[1:].any())


def obstacle(provider: str, needs: Needs) -> str | None:
    """Say why `provider` cannot serve, if it cannot."""
    return next((reason for need, reason in needs.items() if need not in _PROVIDES[provider]), None)


def first_serving(providers: Sequence[str], needs: Needs, asked: str, remedy: str) -> str:
    """Return the first of the `providers` that meets the `needs`, or refuse the option that was `asked` for."""
    for provider in providers:
        if not obstacle(provider, needs):
            return provider
    raise ConfigError(f"{asked} cannot serve, because {obstacle(providers[-1], needs)}. {remedy}")


def require_plain_sensors(observation: Observation) -> None:
    """Refuse an observation under which a jump does not show as one normal innovation."""
    is_plain = observation.is_normal and not observation.averaged and not _error_varies(observation)
    is_direct = observation.shown and all(observation.signals[column].is_Symbol for column in observation.shown)
    if not (is_plain and is_direct):
        raise ConfigError(
            "jumps needs a state that is measured directly, with a normal error and no exposure. "
            "Leave out jumps, or error, exposure and observe."
        )
