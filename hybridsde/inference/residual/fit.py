"""From a sparse fit to one with a residual beside its terms.

The likelihood is linearised at the sparse fit, and the evidence chooses each state's prior and terms. Gauss–Newton
steps then alternate with fits of the noise. If that has changed the fit much, the choice is made again from there.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky

from hybridsde.arrays import Array
from hybridsde.errors import FitError
from hybridsde.inference.filtering.uncertainty import run_parameters
from hybridsde.inference.likelihoods.likelihood import Method
from hybridsde.inference.likelihoods.transition import TransitionLikelihood
from hybridsde.inference.problem import Estimate
from hybridsde.inference.residual.by_filter import ByFilter
from hybridsde.inference.residual.by_transitions import ByTransitions
from hybridsde.inference.residual.candidates import TermCandidates
from hybridsde.inference.residual.choice import Choice, choose_prior
from hybridsde.inference.residual.evidence import StateEvidence
from hybridsde.inference.residual.kernels import Domain, Kernel
from hybridsde.inference.residual.linearisation import Coefficients, Linearisation
from hybridsde.inference.residual.posterior import solve_posterior
from hybridsde.inference.search import costs
from hybridsde.model.drift import integration_step
from hybridsde.model.features import Features
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.residual import FeatureResidual, Layer, Warp
from hybridsde.progress import progress

_SEARCHED_STEPS, _SOLVED_STEPS = 20_000, 100_000  # for two states; fewer for more
_FEWEST_STEPS = 3000
_CHOICES, _ITERATIONS = 3, 8
_MUCH = 0.1  # in −2 ln L for each step and pair of states: a gain after which the prior is chosen again
_SETTLED = 0.5  # in −2 ln L
_WORSE = 20  # a rise of −2 ln L that shows the linearisation to have failed
_JOINT = 4  # up to so many variables, the kernel over all of them is among the starts
_FAILED = (
    "The evidence points to a force beyond these equations, but the fit of the network failed, so it was left out. "
    "Sample faster, or give more of the physics."
)


class Shape(NamedTuple):
    """What the user has asked for: the `network` options, whether sparse terms remain, and the seed."""

    width: int
    depth: int
    with_time: bool
    keeps_terms: bool
    seed: int


def fit_residual(estimate: Estimate, shape: Shape) -> Estimate:
    """Return `estimate` with the residual that the evidence calls for; without one, its values are as they were."""
    fitter, warnings = _Fitter(estimate, shape), estimate.warnings
    best = estimate if shape.keeps_terms else replace(estimate, score=estimate.score.with_costs(network=np.inf))
    for attempt in range(_CHOICES):
        choices, active = fitter.choose(best.model)
        is_absent = not any(len(choice.features) for choice in choices)
        found = None if is_absent and shape.keeps_terms else fitter.settle(best, fitter.priors(choices), active)
        if not attempt:
            last = choices
        if found is None or found.score - best.score > _WORSE * (not attempt):
            warnings += () if attempt or is_absent else (_FAILED,)
            break
        gain, best, last = abs(best.score.deviance - found.score.deviance), found, choices
        if gain < _MUCH * estimate.count * max(sum(len(each.features) > 0 for each in choices) / 2, 1):
            break
    if not np.isfinite(best.score.total):
        raise FitError("The fit of the network diverged. Sample faster, give known physics, or use model=hybrid.")
    return replace(
        best,
        model=fitter.finish(best.model, last),
        selection=replace(estimate.selection, support=estimate.problem.library.support_of(best.model.drift.terms)),
        warnings=warnings,
        run_parameters=run_parameters(best.model, estimate.runs),
        rivals=(),
    )


def refit_last_layer(estimate: Estimate, trained: StateSpaceModel) -> StateSpaceModel:
    """Solve for the posterior on all rows again, under the features and the prior that training has learned."""
    residual, fitter = trained.drift.feature_residual, _Fitter(estimate, Shape(0, 1, True, True, 0))
    assert residual is not None
    start = replace(estimate, model=trained, score=estimate.score.with_costs(unscored=np.inf))
    found = fitter.settle(start, residual.layers, fitter.candidates.active_in(trained), residual.warp)
    if found is None or found.score.total > estimate.score.total + _WORSE:
        return estimate.model
    drift = found.model.drift
    drift = drift.with_residuals(*drift.residuals, undetected=estimate.model.drift.undetected)
    return replace(found.model, drift=drift)


class _Fitter:
    """The stages of a residual's fit. A model's score is −2 ln of its evidence, with the terms' costs.

    Attributes:
        searched, solved: the likelihood of the steps on which the prior is chosen, and the posterior is found.
    """

    def __init__(self, estimate: Estimate, shape: Shape) -> None:
        self.estimate, self.shape, self.variables = estimate, shape, estimate.model.variables
        self.candidates = TermCandidates(estimate, shape.keeps_terms)
        kind = ByFilter if estimate.likelihood == "filter" else ByTransitions
        share = 2 / max(len(self.variables.states), 2)
        few, many = (max(int(most * share), _FEWEST_STEPS) for most in (_SEARCHED_STEPS, _SOLVED_STEPS))
        self.searched = kind(estimate, few)
        self.solved = kind(estimate, many) if estimate.count > few else self.searched
        self.domain = Domain.of(self.searched.linearise(estimate.model).points, shape.with_time)
        self.empty = Features.empty(self.domain.centre)

    def linearise(
        self, likelihood: ByFilter | ByTransitions, model: StateSpaceModel
    ) -> tuple[Linearisation, Coefficients]:
        """Linearise the likelihood in the drift, and the drift in its unknowns."""
        own = model.drift.feature_residual
        linearisation = replace(likelihood.linearise(model), warp=own.warp if own else None)
        coefficients = self.candidates.at(model, linearisation)
        # The states' responses are summed, so those that have a parameter share its response.
        states = np.bincount(np.concatenate([each[0] for each in coefficients.slopes]), minlength=len(model.values))
        by_physics = linearisation.by_physics / np.maximum(states[: linearisation.by_physics.shape[1]], 1)
        return replace(linearisation, by_physics=by_physics), coefficients

    def choose(self, model: StateSpaceModel) -> tuple[list[Choice], Array]:
        """Choose each state's prior. Returns the choices, and marks for the active unknowns."""
        linearisation, coefficients = self.linearise(self.searched, model)
        with np.errstate(all="ignore"):
            sizes = np.sqrt(np.nan_to_num(np.mean(model.drift_at(linearisation.points) ** 2, axis=1), posinf=0))
        learned, active = np.flatnonzero(self.variables.learned).tolist(), coefficients.active.copy()
        is_beside_law = bool(self.estimate.problem.shaped) and self.shape.keeps_terms
        log_odds = -costs.of_network(self.searched.count, len(learned), is_beside_law) / 2
        choices = [Choice(self.empty, frozenset(), [], 0.0, self.empty)] * len(sizes)
        for state in progress(learned, "Choosing the residual's prior"):
            evidence = StateEvidence(linearisation, coefficients, state, sizes[state])
            hints, affine = self._hints(state), not self.shape.keeps_terms
            choice = choices[state] = choose_prior(evidence, self.domain, self.shape.width, hints, log_odds, affine)
            active[evidence.unknowns] &= ~coefficients.optional[evidence.unknowns]
            active[evidence.unknowns[list(choice.support)]] = True
            if len(choice.features) and np.count_nonzero(linearisation.coupling[state]) > 1:
                # What this choice explains is taken out of the residuals, so that the next state does not claim it too.
                alone = coefficients._replace(active=active & np.isin(range(len(active)), evidence.unknowns))
                change = solve_posterior(linearisation, alone, {state: choice.features}).changes[state]
                left = linearisation.residuals - np.outer(linearisation.coupling[state], change)
                linearisation = replace(linearisation, residuals=left)
        return choices, active

    def _hints(self, state: int) -> list[Kernel]:
        """Start from the variables of the sparse fit's terms, which stood in for the force, and from all variables."""
        terms = [term.expression for term in self.estimate.model.drift.terms if term.state == state]
        symbols, visible = self.variables.symbols, self.domain.visible
        groups = [
            tuple(j for j in visible if any(term.has_free(symbols[j]) for term in own))
            for own in (terms, [term for term in terms if not term.is_Symbol])
        ]
        return [Kernel.over(group, 1) for group in [*groups, visible if len(visible) <= _JOINT else ()] if group]

    def settle(self, start: Estimate, priors: list[Layer], active: Array, warp: Warp | None = None) -> Estimate | None:
        """Take Gauss–Newton steps with the features of these layers. Returns None if none succeeds.

        A step that makes the score clearly worse is tried again at a quarter of its length.
        """
        best, share = start, 1.0
        for _ in range(_ITERATIONS):
            try:
                found, length = self._step(best.model, priors, active, warp, share)
            except (FitError, np.linalg.LinAlgError):
                break
            if not found.score.total < best.score.total + _WORSE:
                share /= 4
                continue
            is_settled = length < _SETTLED or (best is not start and abs(found.score - best.score) < _SETTLED)
            best, share = found, min(2 * share, 1)
            if is_settled:
                break
        return None if best is start else best

    def _step(
        self, model: StateSpaceModel, priors: list[Layer], active: Array, warp: Warp | None, share: float
    ) -> tuple[Estimate, float]:
        """Fit this `share` of the residuals, and then the noise. Also returns the step's squared length in sds."""
        features = dict.fromkeys(range(len(self.variables.states)), self.empty)
        features |= {layer.state: layer.features for layer in priors}
        linearisation, coefficients = self.linearise(self.solved, model)
        linearisation = replace(linearisation, residuals=share * linearisation.residuals)
        posterior = solve_posterior(linearisation, coefficients._replace(active=active), features)
        layers = [layer._replace(**posterior.layers[layer.state]._asdict()) for layer in priors]
        residuals = [FeatureResidual(layers, self.variables, warp)] if layers else []
        drift = self.candidates.drift(active).with_residuals(*residuals)
        model = model.with_parts(drift=drift).with_values(drift, posterior.values, posterior.covariance)
        # Each state has lost the weights that the data has determined, and its share of the other values.
        determined = [len(layer.mean) - np.square(layer.root).sum() for _, layer in sorted(posterior.layers.items())]
        model = self.solved.fit_noise(model, np.array(determined) + len(drift.free) / len(determined))
        return self._scored(model, posterior.complexity), float(np.sum(np.square(list(posterior.changes.values()))))

    def priors(self, choices: list[Choice]) -> list[Layer]:
        """Make a layer, at its prior, for each state that has features."""
        layers = []
        for state, choice in enumerate(choices):
            scales, size = np.full(len(self.domain.spread), np.inf), len(choice.features)
            for variable, octave in (pair for kernel in choice.kernels for pair in kernel.octaves):
                scales[variable] = min(scales[variable], 2.0**octave * self.domain.spread[variable])
            weights = np.zeros(size), np.eye(size), np.zeros((size, 0))
            layers.append(Layer(state, choice.features, *weights, scales, choice.log_bayes_factor))
        return [layer for layer in layers if len(layer.features)]

    def _scored(self, model: StateSpaceModel, complexity: float) -> Estimate:
        sparse = self.estimate
        likelihood = Method(sparse.likelihood, sparse.likelihood_settings).on(model, sparse.runs)
        if isinstance(likelihood, TransitionLikelihood):
            likelihood.corrects_volume = False  # as in the sparse fit's criterion; it would cost a pass for each state
        with np.errstate(all="ignore"):
            deviance = float(likelihood.deviances(model, model.repeated(1))[0])
        score, delays = sparse.problem.score(model, sparse.score.key, deviance), sparse.score.costs.get("delays", 0)
        return replace(sparse, model=model, score=score.with_costs(network=complexity, delays=delays))

    def finish(self, model: StateSpaceModel, choices: list[Choice]) -> StateSpaceModel:
        """Add the residual that the data could not rule out and any deeper layers, and shorten the step as needed."""
        linearisation, coefficients = self.linearise(self.searched, model)
        residuals, step = model.drift.residuals, model.step
        if own := model.drift.feature_residual:
            step = integration_step(model.drift, model.drift_values, linearisation.points, step)
            residuals = [FeatureResidual(own.layers, self.variables, self._idle_warp())]
        undetected = self._undetected(linearisation, coefficients, choices)
        return replace(model, drift=model.drift.with_residuals(*residuals, undetected=undetected), step=step)

    def _undetected(
        self, linearisation: Linearisation, coefficients: Coefficients, choices: list[Choice]
    ) -> FeatureResidual | None:
        """Make layers of mean zero, with the second moment that their weights would have if they were fitted.

        They are not weighted by their probability. A real force is seldom exactly what the fit has, so the question
        for a band is how large the rest could be, and not whether there is any.
        """
        none, layers = np.zeros_like(coefficients.active), []
        held = coefficients._replace(active=none, values=0 * coefficients.values, residual=0 * coefficients.residual)
        features = {state: choice.undetected for state, choice in enumerate(choices) if len(choice.undetected)}
        for state, (mean, root, _) in sorted(solve_posterior(linearisation, held, features).layers.items()):
            root = cholesky(root @ root.T + np.outer(mean, mean), lower=True)
            weights = 0 * mean, root, np.zeros((len(mean), coefficients.active.sum()))
            scales = np.full_like(self.domain.spread, np.inf)
            layers.append(Layer(state, features[state], *weights, scales, choices[state].log_bayes_factor))
        return FeatureResidual(layers, self.variables) if layers else None

    def _idle_warp(self) -> Warp | None:
        """Make the layers that `network.depth` asks for. Until they are trained, they change nothing."""
        if self.shape.depth == 1:
            return None
        rng, count, width = np.random.default_rng(self.shape.seed), len(self.domain.spread), self.shape.width
        sizes = [count, *[width] * (self.shape.depth - 2)]
        matrices = [rng.normal(size=(size + 1, width)) / np.sqrt(size + 1) for size in sizes]
        spread = self.domain.spread * np.isin(range(count), self.domain.visible)
        return Warp(self.domain.centre, spread, [*matrices, np.zeros((width + 1, count))])
