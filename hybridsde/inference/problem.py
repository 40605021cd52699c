"""What a likelihood fit is asked, and what it answers."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.errors import DataError
from hybridsde.inference.library import Library
from hybridsde.inference.likelihoods.likelihood import Method
from hybridsde.inference.likelihoods.steps import Steps
from hybridsde.inference.search import costs
from hybridsde.inference.search.improve import Scored
from hybridsde.inference.search.score import Key, Score
from hybridsde.inference.term_regression import TermRegression
from hybridsde.model.drift import Drift
from hybridsde.model.drift_terms import DriftTerm, SparseTerms
from hybridsde.model.events import NO_EVENTS, Events
from hybridsde.model.formulas import with_functions
from hybridsde.model.initial import InitialState
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.noise import ConstantNoise
from hybridsde.model.noise_law import StateDependentDiffusion
from hybridsde.model.observation import Observation
from hybridsde.model.physics import KnownDrift
from hybridsde.model.sensors import Sensors
from hybridsde.model.unknown_function import UnknownFunction
from hybridsde.solvers.capabilities import Needs, needs_of
from hybridsde.symbolic.notation import to_text

Path = list[dict[str, Any]]  # for each set of terms: its size, its criterion, any setting, and a close rival's name


class PhysicsWithTerms(KnownDrift):
    """The physics plus sparse terms, as one part whose parameters are those of both. It is never saved."""

    def __init__(self, known: KnownDrift, terms: SparseTerms) -> None:
        rows = [own + added for own, added in zip(known.rows, terms.rows, strict=True)]
        DriftTerm.__init__(self, rows, [*known.parameters, *terms.parameters], known.variables)
        self.known, self.physics, self.is_symbolic, self.module = known, known.physics, known.is_symbolic, known.module

    def nonsymbolic(self, points: Array, values: Array) -> Array:
        return self.known.nonsymbolic(points, values[: len(self.known.free)])


@dataclass(frozen=True)
class Problem:
    """The parts that are given, and the candidates for those that are to be selected.

    Attributes:
        observation, initial: for the filter. The transition likelihoods take each row for the state.
        likelihood: `auto`, or the name of one.
        input_curves: the ways in which the inputs may move between their samples, each with its cost.
        law: a noise law, or the candidate terms of the variances; `noise_kind` is then diagonal.
        jumps: whether to look for jumps.
        white: if the noise has memory, a problem that holds the given parts for white noise. See `without_memory`.
        vary: the names of the parameters that differ among the runs.
        correlated: the pairs of those names whose effects correlate.
        shaped: terms from outside the library that the drift must have, with their constants.
        shaped_cost: what the score charges for those.
        adapted: the options, by name, that the data has overruled.
        adaptation_cost: what the score charges for those, and for a shift in level.
        start: a model of the same data whose values and terms replace the search for first guesses.
    """

    library: Library
    known: KnownDrift
    observation: Observation
    initial: InitialState
    noise_kind: str
    select: str
    threshold: float | None
    seed: int
    likelihood: str = "auto"
    input_curves: Mapping[str, float] = field(default_factory=lambda: {"held": 0.0})
    law: StateDependentDiffusion | Library | None = None
    jumps: bool = False
    white: "Problem | None" = None
    vary: tuple[str, ...] = ()
    shaped: SparseTerms | None = None
    shaped_cost: float = 0.0
    adapted: Mapping[str, Any] = field(default_factory=dict)
    adaptation_cost: float = 0.0
    start: StateSpaceModel | None = None
    correlated: tuple[tuple[str, str], ...] = ()
    events: Events = NO_EVENTS

    @property
    def noisy(self) -> Array:
        """Marks the states that have process noise."""
        if isinstance(self.law, StateDependentDiffusion):
            return np.array([not row.is_zero for row in self.law.rows])
        return self.known.variables.noisy & (self.noise_kind != "none")

    @property
    def first_curves(self) -> list[str]:
        """The input curves that a first fit tries. A spline that has rivals is left until those have been fitted."""
        return list(self.input_curves)[:2]

    @property
    def known_law(self) -> list[Array]:
        """The values of the noise law in the fit to start from, if that has this very law; else nothing."""
        return [self.start.values_of(self.start.noise)] if self.start and self.start.noise is self.law else []

    def constant_noise(self, noisy: Array) -> ConstantNoise:
        """Make a constant G of the problem's structure, for the states that `noisy` marks."""
        structure = "diagonal" if self.noise_kind == "none" else self.noise_kind
        return ConstantNoise(self.known.variables, structure, np.outer(noisy, noisy))

    @property
    def blank(self) -> StateSpaceModel:
        """The model of the given parts, with no term and no estimates."""
        noise = self.law if isinstance(self.law, StateDependentDiffusion) else self.constant_noise(self.noisy)
        given = {"observation": self.observation, "initial": self.initial, "events": self.events}
        return StateSpaceModel.of(Drift(self.known), noise=noise, **given).with_input_curve(self.first_curves[0])

    @cached_property
    def needs(self) -> Needs:
        """What the models that it allows need of a likelihood."""
        wanted = {"jumps": self.jumps, "vary": self.vary, "noise law": self.law}
        return needs_of(self.blank, *(need for need, is_wanted in wanted.items() if is_wanted))

    def require_steps(self, steps: int, which: str) -> None:
        """Refuse data with too few `steps`. `which` says what those do."""
        of_physics = math.ceil(np.sum(~self.known.space.is_weight) / len(self.library.allowed))
        needed = max(len(self.library.terms) + of_physics + 2, 8 if self.library.terms else 2)
        if steps < needed:
            raise DataError(
                f"Too few rows: {steps} steps {which}, and this fit needs {needed}. "
                "Record more, leave out columns with many missing values, or use fewer terms."
            )

    def score(self, model: StateSpaceModel, key: Key, deviance: float) -> Score:
        """Return the score of a model of this problem, whose −2 ln L is `deviance`."""
        support = self.library.support_of(model.drift.terms)
        numbers = model.noise.extra_parameters() + len(model.jumps.free) + len(model.variables.remembering)
        itemised = {
            "terms": self.library.cost(support[: len(self.library.allowed)], key.rows) + self.shaped_cost,
            "priors": float(model.space.prior_deviance(model.values)),
            "noise": costs.of_numbers(numbers, key.rows),
            "sensors": costs.MEASUREMENT_ERROR * int(model.space.has_role("measurement_sd").sum()),
            "functions": sum(function.occam for function in model.functions.values()),
            "adaptation": self.adaptation_cost,
            "steps": costs.EULER_STEPS if model.euler_step else self.input_curves.get(model.input_curve.name, 0),
        }
        return Score(key, deviance, itemised)

    def with_errors(self, errors: Sequence[str]) -> Self:
        """Return this problem with another family of error for each column."""
        assert isinstance(self.observation, Sensors)
        white = self.white and self.white.with_errors(errors)
        return replace(self, observation=self.observation.with_errors(errors), white=white)

    def with_functions(self, functions: Collection[UnknownFunction]) -> Self:
        """Return this problem with other forms of some unknown functions."""
        every = (self.blank.functions | {function.name: function for function in functions}).values()
        parts = {name: with_functions(getattr(self, name), every) for name in ("known", "law", "observation")}
        return replace(self, **parts, white=self.white and self.white.with_functions(functions))

    def with_noise_of(self, model: StateSpaceModel) -> "Problem":
        """Return this problem, or the one with white noise if that has won in `model`."""
        return self if model.variables.remembering else self.without_memory()

    def without_memory(self) -> "Problem":
        """Return this problem with white noise, and so without the memory's states."""
        if (white := self.white) is None:
            return self
        variables, library, shaped = white.known.variables, self.library, self.shaped
        d = len(variables.states)
        library = replace(library, variables=variables, allowed=library.allowed[:d], kept=library.kept[:d])
        shaped = shaped and SparseTerms(variables, shaped.terms, shaped.constants)
        parts = {name: getattr(white, name) for name in ("known", "law", "observation", "initial", "events")}
        return replace(self, library=library, shaped=shaped, white=None, **parts)

    def folded(self) -> Self:
        """Return this problem with its `shaped` terms in the physics, whose parameters every likelihood can fit."""
        known = PhysicsWithTerms(self.known, self.shaped) if self.shaped else self.known
        return replace(self, known=known, shaped=None, white=self.white and self.without_memory().folded())

    def fold(self, model: StateSpaceModel) -> StateSpaceModel:
        """Return a model of this problem as one of the `folded` problem."""
        if self.shaped is None:
            return model
        plain = [term for term in model.drift.terms if term not in self.shaped.terms]
        return model.with_parts(drift=Drift(PhysicsWithTerms(self.known, self.shaped), plain))

    def unfold(self, model: StateSpaceModel) -> StateSpaceModel:
        """Return a model of the `folded` problem as one of this problem."""
        if self.shaped is None:
            return model
        terms = sorted([*model.drift.terms, *self.shaped.terms], key=lambda term: term.state)
        return model.with_parts(drift=Drift(self.known, terms, self.shaped.constants))


@dataclass(frozen=True)
class Selection:
    """A support, the steps that led to it (for TensorBoard), and the threshold if one was used.

    Attributes:
        ridge: shaped like the support: 1/sd of a normal prior that shrinks each coefficient towards zero.
        is_abandoned: whether the search ran out of its allowance of work.
        regressions: those in which a search chose the terms, scaled to residuals of unit variance.
    """

    support: Array
    path: Path = field(default_factory=list)
    threshold: float | None = None
    ridge: Array | None = None
    is_abandoned: bool = False
    regressions: Sequence[TermRegression] = ()


@dataclass(frozen=True, kw_only=True)
class Estimate(Scored):
    """A fit of a `problem` to some `runs`, whose inputs are as they act.

    Attributes:
        likelihood, likelihood_settings: with which a `Method` makes the same likelihood again.
        warnings: reasons not to trust the fit, each worded for the user.
        findings: the code and the message of each finding that only the fit itself can make.
        run_parameters: for each parameter that varies, its value in each run, and then those values' errors.
        rough: why the data needs the filter, if a closed form finds that it does.
        hints_at_error: whether a closed form finds a sign of measurement error, which may yet be chance.
        dispersion: that of the `Library` under which the terms were selected.
        log_likelihood_error: the Monte Carlo standard error of ln L, if particles estimated it.
    """

    problem: Problem
    runs: list[Run]
    selection: Selection
    likelihood: str
    likelihood_settings: dict[str, float] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    findings: tuple[tuple[str, str], ...] = ()
    run_parameters: dict[str, list[list[float]]] | None = None
    rough: str | None = None
    hints_at_error: bool = False
    dispersion: float = 1.0
    log_likelihood_error: float = 0.0

    @property
    def count(self) -> int:
        """How many rows the likelihood scored."""
        return self.score.key.rows

    @cached_property
    def steps(self) -> Steps:
        """What the model leaves of single steps."""
        return Method(self.likelihood, self.likelihood_settings).on(self.model, self.runs).steps(self.model)


def name_of_input_curve(fit: Scored) -> str:
    """Word a fit's answer to the question of how inputs move between samples."""
    return fit.model.input_curve.name


def name_of_library(fit: Estimate) -> str:
    """Word a fit's answer to the question of its library, with the terms that are beyond the polynomials."""
    if (shaped := fit.problem.shaped) is None:
        return "polynomial"
    return f"wide, with {', '.join(dict.fromkeys(to_text(term.expression) for term in shaped.terms))}"
