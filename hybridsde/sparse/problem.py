"""What a likelihood fit is asked, and what it answers."""

from dataclasses import dataclass, field

import numpy as np

from hybridsde.arrays import Array
from hybridsde.errors import DataError
from hybridsde.model.equations import Equations
from hybridsde.model.physics import KnownDrift
from hybridsde.sparse.library import Library

Path = list[dict[str, float]]


@dataclass(frozen=True)
class Problem:
    library: Library
    known: KnownDrift
    noise_kind: str
    select: str
    threshold: float | None
    seed: int

    def require_steps(self, steps: int, which: str) -> None:
        needed = max(len(self.library.terms) + -(-len(self.known.free) // len(self.library.allowed)) + 2, 8)
        if steps < needed:
            raise DataError(
                f"Too few rows: {steps} steps {which}, and this fit needs {needed}. "
                "Record more, leave out columns with many missing values, or use fewer terms."
            )

    def prior_deviance(self, physics_values: Array) -> float:
        return float(np.sum(((physics_values - self.known.field("mean")) / self.known.field("sd")) ** 2))


@dataclass(frozen=True)
class Selection:
    """A support, the steps that led to it (for TensorBoard), and the threshold if one was used."""

    support: Array
    path: Path = field(default_factory=list)
    threshold: float | None = None


@dataclass(frozen=True)
class Estimate:
    """A fitted model.

    Attributes:
        count: the n of the criterion.
        deviance: −2 ln L.
        criterion: the deviance with the priors and the terms' penalties; lower is better.
        doubts: reasons not to trust the fit, each worded for the user.
        misfits: more such reasons, which say that the drift lacks something.
        rough: why the data needs the filter, if a closed form finds that it does.
    """

    equations: Equations
    selection: Selection
    likelihood: str
    count: int
    deviance: float
    criterion: float
    reason: str = "it was asked for"
    doubts: tuple[str, ...] = ()
    misfits: tuple[str, ...] = ()
    rough: str | None = None
