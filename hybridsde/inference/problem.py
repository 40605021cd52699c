"""What a likelihood fit is asked, and what it answers."""

from dataclasses import dataclass, field

from hybridsde.arrays import Array
from hybridsde.errors import DataError
from hybridsde.inference.selection.library import Library
from hybridsde.model.equations import Equations
from hybridsde.model.noise_law import LawForm
from hybridsde.model.physics import KnownDrift

Path = list[dict[str, float]]


@dataclass(frozen=True)
class Problem:
    """`law` is the form of a noise law, or the candidate terms of the variances; `noise_kind` is then diagonal."""

    library: Library
    known: KnownDrift
    noise_kind: str
    select: str
    threshold: float | None
    seed: int
    law: LawForm | Library | None = None

    def require_steps(self, steps: int, which: str) -> None:
        needed = max(len(self.library.terms) + -(-len(self.known.free) // len(self.library.allowed)) + 2, 8)
        if steps < needed:
            raise DataError(
                f"Too few rows: {steps} steps {which}, and this fit needs {needed}. "
                "Record more, leave out columns with many missing values, or use fewer terms."
            )


@dataclass(frozen=True)
class Selection:
    """A support, the steps that led to it (for TensorBoard), and the threshold if one was used.

    Attributes:
        ridge: shaped like the support: 1/sd of a normal prior that shrinks each coefficient towards zero.
    """

    support: Array
    path: Path = field(default_factory=list)
    threshold: float | None = None
    ridge: Array | None = None


@dataclass(frozen=True)
class Estimate:
    """A fitted model.

    Attributes:
        count: the n of the criterion.
        deviance: −2 ln L.
        criterion: the deviance with the priors and the terms' penalties; lower is better.
        doubts: reasons not to trust the fit, each worded for the user.
        rough: why the data needs the filter, if a closed form finds that it does.
        lag: 1/m, if the trapezoid allowed for a simulator's m Euler steps a sample.
        substep: that of the filter.
    """

    equations: Equations
    selection: Selection
    likelihood: str
    count: int
    deviance: float
    criterion: float
    reason: str = "it was asked for"
    doubts: tuple[str, ...] = ()
    rough: str | None = None
    lag: float = 0.0
    substep: float | None = None
