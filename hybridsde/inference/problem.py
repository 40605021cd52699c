"""What a likelihood fit is asked, and what it answers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.errors import DataError
from hybridsde.inference.library import Library
from hybridsde.model.initial import InitialState
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.noise_law import StateDependentDiffusion
from hybridsde.model.observation import Observation
from hybridsde.model.physics import KnownDrift

Path = list[dict[str, Any]]  # for each set of terms: its size, its criterion, any setting, and a close rival's name


class Start(NamedTuple):
    """Values to start a fit from, in place of a search for them: of the physics' parameters, and of a support.

    `like` is a fit of the same data with other terms, which supplies the rest.
    """

    physics: Array
    support: Array
    coefficients: Array
    like: StateSpaceModel


@dataclass(frozen=True)
class Problem:
    """The parts that are given, and the candidates for those that are to be selected.

    Attributes:
        observation, initial: for the filter. The transition likelihoods take each row for the state.
        law: a noise law, or the candidate terms of the variances; `noise_kind` is then diagonal.
        jumps: whether to look for jumps.
        white: if the noise has memory, the same problem without it.
        vary: the names of the parameters that differ among the runs.
    """

    library: Library
    known: KnownDrift
    observation: Observation
    initial: InitialState
    noise_kind: str
    select: str
    threshold: float | None
    seed: int
    law: StateDependentDiffusion | Library | None = None
    jumps: bool = False
    white: "Problem | None" = None
    vary: tuple[str, ...] = ()
    start: Start | None = None

    @property
    def noisy(self) -> Array:
        """Marks the states that have process noise."""
        if isinstance(self.law, StateDependentDiffusion):
            return np.array([not row.is_zero for row in self.law.rows])
        return self.known.variables.noisy & (self.noise_kind != "none")

    def require_steps(self, steps: int, which: str) -> None:
        """Refuse data with too few `steps`. `which` says what those do."""
        least = 8 if self.library.terms else 2
        needed = max(len(self.library.terms) + -(-len(self.known.free) // len(self.library.allowed)) + 2, least)
        if steps < needed:
            raise DataError(
                f"Too few rows: {steps} steps {which}, and this fit needs {needed}. "
                "Record more, leave out columns with many missing values, or use fewer terms."
            )

    def penalty(self, model: StateSpaceModel, support: Array, count: int) -> float:
        """What the criterion adds to −2 ln L on `count` steps: for the terms, the priors, and any noise law."""
        terms = (support * self.library.penalties(count)).sum()
        extra = model.noise.extra_parameters() + len(model.jumps.free) + len(model.variables.remembering)
        return float(terms + model.space.prior_deviance(model.values) + extra * np.log(count))


@dataclass(frozen=True)
class Selection:
    """A support, the steps that led to it (for TensorBoard), and the threshold if one was used.

    Attributes:
        ridge: shaped like the support: 1/sd of a normal prior that shrinks each coefficient towards zero.
        is_abandoned: whether the search ran out of its allowance of work.
    """

    support: Array
    path: Path = field(default_factory=list)
    threshold: float | None = None
    ridge: Array | None = None
    is_abandoned: bool = False


@dataclass(frozen=True)
class Estimate:
    """A fitted model.

    Attributes:
        count: the n of the criterion.
        deviance: −2 ln L.
        criterion: the deviance with the priors and the terms' penalties; lower is better.
        doubts: reasons not to trust the fit, each worded for the user.
        findings: the code and the message of each finding that only the fit itself can make.
        run_parameters: for each parameter that varies, its value in each run, and then those values' errors.
        rough: why the data needs the filter, if a closed form finds that it does.
        likelihood_settings: with which a `Method` makes the same likelihood again.
        dispersion: that of the `Library` under which the terms were selected.
        library, runners_up: as in a `FitInfo`.
    """

    model: StateSpaceModel
    selection: Selection
    likelihood: str
    count: int
    deviance: float
    criterion: float
    reason: str = "it was asked for"
    doubts: tuple[str, ...] = ()
    findings: tuple[tuple[str, str], ...] = ()
    run_parameters: dict[str, list[list[float]]] | None = None
    rough: str | None = None
    likelihood_settings: dict[str, float] = field(default_factory=dict)
    dispersion: float = 1.0
    library: str | None = None
    runners_up: tuple[dict[str, str], ...] = ()
