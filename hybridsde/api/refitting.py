"""The options for fitting a result's data again, as posteriors, distillation and held-out forecasts do."""

from dataclasses import replace
from typing import Any

import sympy

from hybridsde.api.options import TRAINING, Options
from hybridsde.api.result import FitResult
from hybridsde.inference.library import degree_of
from hybridsde.model.drift_terms import Term
from hybridsde.symbolic.notation import to_text

# Every other option describes the data or the model's parts, and so holds for a refit too.
_NOT_CARRIED = {"model", "select", "threshold", "latent", "out", "overwrite", *TRAINING}
_CHOSEN_BY_DATA = ("degree", "terms", "keep", "forbid", "library", "likelihood")


def sparse_options(result: FitResult, **changes: Any) -> Options:
    """The options of a sparse fit with the physics, candidates and likelihood of `result`, and these `changes`."""
    carried = {name: getattr(result.options, name) for name in Options.names() if name not in _NOT_CARRIED}
    if result.options.library != "polynomial" or result.model.drift.constants:
        carried["terms"] = list(dict.fromkeys([*carried["terms"], *_beyond_library(result)]))
    return Options.of(carried | {"likelihood": result.info.likelihood, "library": "polynomial"} | changes)


def _beyond_library(result: FitResult) -> list[str]:
    """The terms that the wide search found, with numbers in place of their constants."""
    model = result.model
    numbers = {c.symbol: sympy.Float(model.values[model.space.index([c])[0]]) for c in model.drift.constants}
    terms = [term.expression.xreplace(numbers) for term in model.drift.terms]
    kept = {text for texts in result.options.keep.values() for text in texts}
    found = [to_text(term) for term in terms if degree_of(term, result.variables) > result.options.degree]
    return [text for text in found if text not in kept]


def options_with_terms(result: FitResult, terms: list[Term]) -> Options:
    """The options of a sparse fit like `result` that has these terms and no others."""
    states = result.variables.states
    keep = {state: [to_text(term.expression) for term in terms if term.state == i] for i, state in enumerate(states)}
    forbid = {state: ["1"] for state in states if "1" not in keep[state]}
    return sparse_options(result, degree=0, terms=(), keep=keep, forbid=forbid)


def with_origin(derived: FitResult, parent: FitResult, **how: Any) -> FitResult:
    """Record the options from before the data chose the terms of `derived`, so that a certificate can choose again."""
    settings = parent.options.settings()
    origin = parent.info.origin or {"options": {key: settings[key] for key in _CHOSEN_BY_DATA if key in settings}}
    return replace(derived, info=replace(derived.info, origin=origin | how))
