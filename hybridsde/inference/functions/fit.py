"""The fit of a problem whose physics calls unknown functions.

Each function starts as a line, for which the usual search finds the other parameters and any hidden states. That
gives the range of its arguments and its scale, and so its basis. Meanwhile every state has process noise, which takes
up what the function still lacks, so that the filter stays near the data as multiple shooting would. Then the noise
becomes what the problem asks for. Throughout, fits of the values alternate with choices of the priors.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import sympy

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.data.sampling import stretches
from hybridsde.errors import FitError, listing
from hybridsde.inference.filtering.fit import completed, estimate_of
from hybridsde.inference.filtering.fitter import FilterFit
from hybridsde.inference.filtering.memory import with_memory
from hybridsde.inference.filtering.start import best_starts, with_hidden_extent
from hybridsde.inference.functions.confounding import open_starts
from hybridsde.inference.functions.evidence import with_first_prior, with_prior_by_evidence
from hybridsde.inference.functions.stand_ins import StandIns, range_of
from hybridsde.inference.likelihoods.maximum import Optimum
from hybridsde.inference.optimiser import NoiseScales
from hybridsde.inference.problem import Estimate, Problem
from hybridsde.inference.search.improve import Decision
from hybridsde.inference.starts.filter import blank_model
from hybridsde.model.curve import Curve, arguments_at, calls_of
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.parameters import ParameterSpace
from hybridsde.model.unknown_function import SIZES, UnknownFunction
from hybridsde.progress import progress
from hybridsde.solvers.smoother import filtered, smoothed

_START_ROWS, _PRIOR_ROWS, _STRETCH = 2000, 20_000, 500
_LOOSE_ROUNDS, _ROUNDS = 2, 6
_STEPS = 20  # of the optimiser, in a round
_MOVED = 0.3  # of an argument's half-width: past this, the basis follows the range
_CROWDED = 0.5  # of the basis: with more weights determined, it is doubled
_LARGEST = 100
_SETTLED = 1.0  # the change in Occam's factor at which the priors stand
_QUIETER = 4  # the factor by which the noise falls in a round
_EFFECTS = 2.5  # sds of a random effect that the basis covers
_SEEN = 60


@np.errstate(all="ignore")  # a poor trial overflows, and its infinite deviance says so
def fit_with_functions(problem: Problem, runs: list[Run], fit: Callable[[Problem, list[Run]], Estimate]) -> Estimate:
    """Fit `problem` with no start. `fit` completes a problem that has one, by the likelihood that suits the data."""
    is_whole = bool(problem.initial.stated or problem.vary)
    few, many = (stretches(runs, rows, _STRETCH, is_whole) for rows in (_START_ROWS, _PRIOR_ROWS))
    problem = _without_stand_ins(problem, few)
    model = _loose_fit(problem.without_memory(), few)
    white = replace(problem.without_memory().with_functions(model.functions.values()), shaped=None, shaped_cost=0)
    fitter = FunctionFit(white, many, NoiseScales.of(blank_model(white, many)))
    found = completed(fitter, fitter.maximise(model))
    best = fitter.with_priors(found.optimum, _ROUNDS)
    problem, model = problem.with_functions(best.model.functions.values()), best.model
    if many is runs and problem.likelihood in ("auto", "filter") and not (problem.white or problem.shaped):
        fitter.problem, forced = problem, Decision("likelihood", "filter", reason="the physics has an unknown function")
        estimate = estimate_of(fitter, replace(fitter.select(best), decisions=(forced, *found.decisions)))
    else:
        model = with_memory(problem, model, fitter.dt) if problem.white else model
        if shaped := problem.shaped:
            terms = [*model.drift.terms, *shaped.terms]
            model = model.with_parts(drift=model.drift.with_terms(terms, shaped.constants))
        estimate = fit(replace(problem, start=model), runs)
    decisions = (*_held_parameters(model), *fitter.shapes, *estimate.decisions)
    warnings = (*estimate.warnings, *open_starts(fitter, best))
    return replace(estimate, decisions=decisions, warnings=warnings)


def _held_parameters(model: StateSpaceModel) -> list[Decision]:
    """Record which parameters are held, if any."""
    held = [
        f"{p.name} = {p.mean:g}" + f", sd[{p.name}] = {p.spread:g}" * bool(p.spread)
        for function in model.functions.values()
        for p in function.held
    ]
    names = " and ".join(name for name, function in model.functions.items() if function.held)
    reason = f"{names} can stand in for {'them' if ', ' in ', '.join(held) else 'it'}"
    return [Decision("held", ", ".join(held), reason=reason)] if held else []


def _without_stand_ins(problem: Problem, runs: list[Run]) -> Problem:
    """Make each function a line about its arguments' centre, and hold or withdraw what it can stand in for."""
    white = problem.without_memory()
    blank = blank_model(white, runs)
    points = FilterFit(white, runs, NoiseScales.of(blank)).likelihood(blank).typical_points(blank)
    declared = [UnknownFunction.declared(name, each.constraints()) for name, each in white.blank.functions.items()]
    model = white.blank.with_functions(declared)
    tests, lines = StandIns(model, points), list[UnknownFunction]()
    unseen = [*model.space.symbols, *map(sympy.Symbol, model.variables.hidden)]
    for name, function in model.functions.items():
        held = tests.held(function, problem.vary, [each.name for line in lines for each in line.held])
        is_unseen = _uses(model, name, unseen)
        seen = tests.model.functions[name].ranges
        ranges = tuple((0.0, 1.0) if hidden else own for hidden, own in zip(is_unseen, seen, strict=True))
        labels = tuple(np.flatnonzero(_uses(model, name, [sympy.Symbol(p.name) for p in held if p.spread])).tolist())
        lines.append(replace(function, ranges=ranges, held=held, labels=labels))
    library, allowed = problem.library, problem.library.allowed.copy()
    allowed[: len(model.variables.states)] &= ~tests.imitated(white.library)
    return replace(problem, library=replace(library, allowed=allowed | library.kept)).with_functions(lines)


def _uses(model: StateSpaceModel, name: str, symbols: list[sympy.Symbol]) -> Array:
    """Mark the arguments of a function in which some call has one of the `symbols`."""
    return np.any([[x.has_free(*symbols) for x in each.args] for each in calls_of(model, name)], axis=0)


def _loose_fit(problem: Problem, runs: list[Run]) -> StateSpaceModel:
    """Find the functions' rough shapes, with a constant noise in each state, and no terms beside a function."""
    library, weights = problem.library, [each.symbol for each in problem.known.free if each.is_weight]
    has_function = np.array([[row.has_free(*weights)] for row in problem.known.expressions])
    library = replace(library, allowed=library.allowed & ~has_function | library.kept)
    noise_kind = "diagonal" if problem.noise_kind == "none" else problem.noise_kind
    loose = replace(problem, library=library, noise_kind=noise_kind, law=None, shaped=None)
    blank = blank_model(loose, runs)
    fitter = FunctionFit(loose, runs, NoiseScales.of(blank))
    return fitter.with_priors(best_starts(fitter, blank)[0], _LOOSE_ROUNDS).model


class FunctionFit(FilterFit):
    """The stages of a fit by the filter, with those that choose the functions' bases and priors.

    Attributes:
        shapes: the last choice among the priors of each function.
    """

    shapes: tuple[Decision, ...] = ()

    def with_priors(self, best: Optimum, rounds: int) -> Optimum:
        """Choose the bases and the priors, and fit the values again, until they stay."""
        for _ in progress(range(rounds), "Choosing the functions' priors"):
            if not best.model.functions:
                break
            if (model := self._with_new_bases(best)) is not best.model:
                best = self._improved(model)
            before, measurements = best.model.functions, self.likelihood(best.model).measurements
            chosen = [with_prior_by_evidence(each, best, measurements) for each in before.values()]
            functions, self.shapes = zip(*chosen, strict=True)
            best = self._improved(best.model.with_functions(functions))
            if all(abs(each.occam - before[each.name].occam) < _SETTLED for each in functions):
                break
        if best.model.variables.hidden and not best.model.initial.is_stated.all():
            return with_hidden_extent(self, best)
        return best if best.settled else self.maximise(best.model)

    def without_extra_noise(self, model: StateSpaceModel) -> Optimum:
        """Take away by degrees the noise that only served the start, as long as the fit would be lost without it."""
        noise = self.problem.constant_noise(self.problem.noisy)
        extra = [each for each in model.noise.free if each not in noise.space and each.role == "process_sd"]
        for _ in range(_ROUNDS):
            if (
                self.deviance(model.with_parts(noise=noise))
                < self.deviance(model) + self.likelihood(model).measurements
            ):
                break
            limits = dict(zip(extra, model.values[model.space.index(extra)] / _QUIETER, strict=True))
            space = ParameterSpace(replace(each, high=limits.get(each, each.high)) for each in model.space.parameters)
            objective = replace(self.scoring(model).objective(model), space=space)
            model = model.at(objective.minimise(np.clip(model.values, *space.limits), _STEPS, tolerance=1).values)
        return super().without_extra_noise(model)

    def with_variation(self, best: Optimum) -> Optimum:
        """Tilt each function along any argument that is to vary, since nothing would move it from being flat there."""
        model, varying = best.model, [sympy.Symbol(name) for name in self.problem.vary]
        for name, function in best.model.functions.items():
            is_varying = _uses(model, name, varying)
            if function.size and is_varying.any():
                arguments = np.array(function.seen).T
                values = Curve(function)(arguments, model.values[model.space.index(function.weights)])
                tilts = np.random.default_rng(0).uniform(-1, 1, len(values))
                arguments += np.outer(is_varying * np.array(function.ranges)[:, 1], tilts)
                model = _with_weights_for(model, function, arguments, values * (1 + tilts / 2))
        return super().with_variation(best._replace(model=model))

    def _improved(self, model: StateSpaceModel) -> Optimum:
        """Take one round of steps from `model`."""
        best = self.scoring(model).maximise(model, _STEPS, tolerance=0.1)
        if not np.isfinite(best.criterion):
            raise FitError(
                f"The filter diverged while it learned {listing(model.functions)}. Constrain the function, as by "
                "positive or through, or give the parameters priors or bounds."
            )
        return best

    def _arguments(self, best: Optimum, name: str) -> Array:
        """Return a function's arguments along the smoothed states, with any random effects scattered over the rows."""
        model, inputs = best.model, self.likelihood(best.model).inputs
        points = np.column_stack([smoothed(filtered(model, self.runs))[0], inputs.forcing[inputs.data_rows]]).T
        scores = np.outer(np.linspace(-_EFFECTS, _EFFECTS, points.shape[1]), np.ones(len(model.variation.varying)))
        scores = np.random.default_rng(0).permuted(scores, axis=0)
        effects = scores * model.variation.sds(model.values_of(model.variation))
        return arguments_at(model, name, points, model.of_run(model.repeated(len(effects)), effects).T)

    def _with_new_bases(self, best: Optimum) -> StateSpaceModel:
        """Give a new basis to each function that has none, whose arguments have moved, or that fills its own."""
        model = best.model
        for name, old in best.model.functions.items():
            arguments = self._arguments(best, name)
            ranges = range_of(arguments)
            has_moved = np.any(np.abs(np.subtract(ranges, old.ranges)).sum(axis=1) > _MOVED * np.array(ranges)[:, 1])
            is_crowded = old.freedom > _CROWDED * old.size and 2 * old.size <= _LARGEST
            if old.size and not has_moved and not is_crowded:
                continue
            arguments = _sample(arguments)
            values = Curve(old)(arguments, best.model.values[best.model.space.index(old.weights)])
            size = old.size * (1 + is_crowded) or SIZES[len(ranges) - 1]
            scale = old.scale if old.size else self._scale(best, old, arguments, values)
            new = replace(old, ranges=ranges, size=size, scale=scale, seen=tuple(map(tuple, arguments.T.tolist())))
            model = _with_weights_for(model, new, arguments, values)
        return model

    def _scale(self, best: Optimum, line: UnknownFunction, arguments: Array, values: Array) -> float:
        """Return the size of a fitted line, or if that is small, the size that one measurement could just show."""
        own = best.model.space.index(line.weights)
        effect = np.sqrt(np.mean(Curve(line).slopes(arguments, best.model.values[own])[:, 0] ** 2))
        precision = np.linalg.norm(best.quadratic.design[:, own[0]]) / np.sqrt(self.likelihood(best.model).count)
        return float(np.hypot(np.sqrt(np.mean(values**2)), effect / precision if precision else 0)) or 1.0


def _sample(arguments: Array) -> Array:
    """Choose some of the rows: at even ranks of each argument, and at even steps through its range."""
    chosen = []
    for row in arguments:
        steps, order = np.linspace(0, 1, _SEEN // len(arguments)), np.argsort(row)
        places = np.append(np.quantile(row, steps), row.min() + steps * np.ptp(row))
        chosen.append(order[np.searchsorted(row[order], places).clip(max=len(row) - 1)])
    return arguments[:, np.unique(chosen)]


def _with_weights_for(
    model: StateSpaceModel, function: UnknownFunction, arguments: Array, values: Array
) -> StateSpaceModel:
    """Put `function` into the model, under its first prior and with weights that follow `values`."""
    function = with_first_prior(function)
    model = model.with_functions([function])
    values = np.maximum(values, 1e-3 * function.scale) if function.positive else values
    model.values[model.space.index(function.weights)] = Curve(function).weights_for(arguments, values)
    return model
