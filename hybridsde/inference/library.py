"""The candidate terms, and which of them each state may or must have."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.data.sampling import one_in
from hybridsde.errors import ConfigError, listing, warn
from hybridsde.inference.search import costs
from hybridsde.model.drift_terms import Term
from hybridsde.model.variables import Variables
from hybridsde.symbolic.notation import as_number, round_within, to_text
from hybridsde.symbolic.parser import MAX_EXPONENT, NAME, parse
from hybridsde.symbolic.tape import Tape

MAX_TERMS = 2000
_STEPS_PER_TERM = 3
_USUAL_DEGREE = 3
_QUARTIC_TERMS = 70  # a variance may be of degree 4, the square of a quadratic G, in up to four variables
_FAR = 30  # spreads between zero and the mean
_SAMPLE_ROWS = 2000


@dataclass(frozen=True)
class Library:
    """A *support* marks the terms that each state has, in a boolean array (states, terms).

    Attributes:
        powers: for each monomial, the places of the variables that it multiplies, rising; None for any other term.
        degrees: of each term, rising. A user's own term counts as degree 1.
        allowed, kept: the largest and the smallest support.
        with_constants: the user's terms that have constants to fit. Only the wide search can choose them.
        dispersion: multiplies the penalties, where the rows are not independent evidence.
    """

    variables: Variables
    terms: list[Expr]
    powers: list[tuple[int, ...] | None]
    degrees: Array
    allowed: Array
    kept: Array
    with_constants: Sequence[Expr] = ()
    dispersion: float = 1.0

    @cached_property
    def tape(self) -> Tape:
        """Evaluates the terms at points (variables, n)."""
        return Tape(self.terms, self.variables.symbols)

    def penalties(self, count: int) -> Array:
        """Return what each term costs by itself, in a fit to `count` rows."""
        as_simple = np.searchsorted(self.degrees, self.degrees, side="right")
        return self.dispersion * costs.of_monomial(self.degrees, as_simple, count)

    def cost(self, support: Array, count: int) -> float:
        """Return what the terms of `support` cost together.

        Sparsity depends on the origin, but an equation in which each term brings all its divisors does not. Such an
        equation need not name the divisors, and pays only for their coefficients.
        """
        penalties, total = self.penalties(count), 0.0
        for has in support[support.any(axis=1)]:
            implied = [divisor for j in np.flatnonzero(has).tolist() for divisor in self.divisors[j]]
            naming = np.sum(penalties[list(set(implied))] - self.dispersion * costs.of_numbers(1, count))
            total += has @ penalties - (max(naming - costs.ANY_ORIGIN, 0) if has[implied].all() else 0)
        return float(total)

    @cached_property
    def divisors(self) -> list[list[int]]:
        """For each term, the places of the other monomials that divide it. Only a monomial has any."""
        places = {powers: j for j, powers in enumerate(self.powers) if powers is not None}
        factors = [powers or () for powers in self.powers]
        lower = [{part for n in range(len(own)) for part in itertools.combinations(own, n)} for own in factors]
        return [sorted(places[part] for part in parts if part in places) for parts in lower]

    def with_term(self, term: Expr) -> "Library":
        """Return this library with one more candidate for every state, which counts as a user's own."""
        place = int(np.searchsorted(self.degrees, 1, side="right"))
        return replace(
            self,
            terms=[*self.terms[:place], term, *self.terms[place:]],
            powers=[*self.powers[:place], None, *self.powers[place:]],
            degrees=np.insert(self.degrees, place, 1),
            allowed=np.insert(self.allowed, place, self.variables.learned, axis=1),
            kept=np.insert(self.kept, place, False, axis=1),
        )

    def narrowed(self, allowed: Array) -> "Library":
        """Return the library of the terms that `allowed` marks, (states, terms)."""
        is_used = np.ravel(allowed.any(axis=0))
        return replace(
            self,
            terms=list(itertools.compress(self.terms, is_used)),
            powers=list(itertools.compress(self.powers, is_used)),
            degrees=self.degrees[is_used],
            allowed=allowed[:, is_used],
            kept=self.kept[:, is_used],
        )

    def __contains__(self, expression: Expr) -> bool:
        return expression in self._places

    @cached_property
    def _places(self) -> dict[Expr, int]:
        return {term: place for place, term in enumerate(self.terms)}

    def support_of(self, terms: Sequence[Term]) -> Array:
        """Mark those of the `terms` that the library has. It is the inverse of `chosen`."""
        return self.table_of(terms, np.ones(len(terms))) != 0

    def table_of(self, terms: Sequence[Term], coefficients: Array) -> Array:
        """Lay out the coefficients of those `terms` that the library has as (states, terms); the rest are zero."""
        table = np.zeros(self.allowed.shape)
        for (state, expression), coefficient in zip(terms, coefficients, strict=True):
            if expression in self:
                table[state, self._places[expression]] = coefficient
        return table

    def chosen(self, support: Array) -> list[Term]:
        """List the terms that `support` marks, state by state."""
        return [Term(int(state), self.terms[j]) for state, j in np.argwhere(support)]


def build_library(
    variables: Variables,
    degree: int | None,
    steps: int,
    terms: Sequence[str] = (),
    keep: Mapping[str, Sequence[str]] | None = None,
    forbid: Mapping[str, Sequence[str]] | None = None,
    origins: Mapping[Expr, Expr] | None = None,
) -> Library:
    """Make the monomials up to `degree` (none for `None`), as far as `steps` increments carry them, and `terms`.

    In monomials past the first degree, each variable in `origins` is measured from its origin.
    """
    if (given := len(terms) + sum(map(len, (keep or {}).values()))) > MAX_TERMS:
        raise ConfigError(f"terms and keep list {given:,} terms, and the limit is {MAX_TERMS:,}. List fewer.")
    parsed = list(dict.fromkeys(_term(text, variables, "terms") for text in terms))
    own = [term for term in parsed if term.free_symbols <= set(variables.symbols)]
    kept, forbidden = _by_state(keep, variables, "keep"), _by_state(forbid, variables, "forbid")
    carried = -1 if degree is None else _carried_degree(variables, degree, len(own), steps)
    monomials, shifts = _monomials(variables, carried), {x: x - origin for x, origin in (origins or {}).items()}
    shifted = {term: term.xreplace(shifts) for term, factors in monomials.items() if shifts and len(factors) > 1}
    powers = {shifted.get(term, term): factors for term, factors in monomials.items()}
    degrees = {term: len(factors) for term, factors in powers.items()}
    degrees |= {term: min(degrees.get(term, 1), 1) for term in own}
    shared = set(degrees)
    degrees |= {term: 1 for _, term in kept if term not in degrees}
    ordered = sorted(degrees, key=degrees.__getitem__)
    allowed = np.outer(variables.learned, np.array([term in shared for term in ordered], dtype=bool))
    required = np.zeros_like(allowed)
    for state, term in kept:
        if variables.order == 2 and state < len(variables.measured):
            raise ConfigError(f"In keep: with order=2 the terms belong to {variables.states[state]}_dot.")
        allowed[state, ordered.index(term)] = required[state, ordered.index(term)] = True
    for state, term in forbidden:
        if (state, term) in kept:
            raise ConfigError(f"{to_text(term)!r} is in both keep and forbid. Remove it from one.")
        if (term := term if term in degrees else shifted.get(term, term)) in degrees:
            allowed[state, ordered.index(term)] = False
        elif degree_of(term, variables) == math.inf:
            raise ConfigError(
                f"In forbid: {to_text(term)!r} is not a candidate. They are: {listing(map(to_text, ordered))}."
            )
    with_constants = [term for term in parsed if not term.free_symbols <= set(variables.symbols)]
    orders = np.array([degrees[term] for term in ordered])
    return Library(variables, ordered, list(map(powers.get, ordered)), orders, allowed, required, with_constants)


def variance_library(variables: Variables, steps: int, terms: Sequence[str] = ()) -> Library:
    """Make the candidate terms of a variance: up to the fourth degree, as far as `steps` increments carry them."""
    visible = len(variables.names) - len(variables.hidden) - 1
    sizes = {degree: math.comb(visible + degree, degree) for degree in (1, 2, 4)}
    most = {1: math.inf, 2: min(MAX_TERMS / 2, steps / 5), 4: min(_QUARTIC_TERMS, steps / 20)}
    return build_library(variables, max(n for n in sizes if sizes[n] <= most[n]), steps, terms)


def far_origins(variables: Variables, runs: list[Run]) -> dict[Expr, Expr]:
    """Find a round number within the data, for each column so far from zero that its powers are nearly alike."""
    stride = sum(map(len, runs)) // _SAMPLE_ROWS + 1
    parts = [np.hstack([one_in(stride, run.values), one_in(stride, run.inputs)]) for run in runs[:_SAMPLE_ROWS]]
    sample = np.vstack(parts)
    origins = {}
    for name, column in zip((*variables.columns, *variables.inputs), sample.T, strict=True):
        column = column[~np.isnan(column)]
        if name in variables.names and len(column) and abs(column.mean()) > _FAR * column.std() > 0:
            origins[sympy.Symbol(name)] = as_number(round_within(column.mean(), column.std()))
    return origins


def _term(text: str, variables: Variables, option: str) -> Expr:
    try:
        term = parse(text, variables.names)
    except ConfigError as error:
        term = _with_constants(text, variables)
        if term is None or option != "terms":
            remedy = " To keep a term with constants, write it as physics." * (term is not None and option == "keep")
            raise ConfigError(f"In {option}: {error}{remedy}") from None
    if term.is_zero:
        raise ConfigError(f"In {option}: {text!r} is zero. Remove it.")
    return sympy.S.One if term.is_number else term.as_coeff_Mul()[1]  # the fit supplies the factor


def _with_constants(text: str, variables: Variables) -> Expr | None:
    """Parse the term, if its unknown names can only be constants.

    A name that resembles a variable's, or that merely scales or shifts the term, is more likely a slip.
    """
    names = set(re.findall(NAME, re.sub("`[^`]*`", " ", text))) - {*variables.names, "pi"}
    try:
        term = parse(text, [*variables.names, *names])
    except ConfigError:
        return None
    constants, lower_case = term.free_symbols - set(variables.symbols), [name.lower() for name in variables.names]
    outside = sympy.Mul.make_args(term) + sympy.Add.make_args(term)
    if any(part.free_symbols and part.free_symbols <= constants for part in outside):
        return None
    slips = (len(each.name) > 1 and get_close_matches(each.name.lower(), lower_case, cutoff=0.75) for each in constants)
    return None if any(slips) else term


def _by_state(given: Mapping[str, Sequence[str]] | None, variables: Variables, option: str) -> list[Term]:
    return [
        Term(variables.state_index(state, option), _term(text, variables, option))
        for state, texts in (given or {}).items()
        for text in texts
    ]


def _monomials(variables: Variables, degree: int) -> dict[Expr, tuple[int, ...]]:
    """List the monomials with the places of their factors. None has a hidden state, which only the physics defines."""
    visible = [symbol for symbol in variables.symbols[:-1] if symbol.name not in variables.hidden]
    return {
        sympy.Mul(*(visible[j] for j in factors)): factors
        for order in range(degree + 1)
        for factors in itertools.combinations_with_replacement(range(len(visible)), order)
    }


def degree_of(term: Expr, variables: Variables) -> float:
    """Return the degree of a monomial in the states and inputs; infinite for any other term."""
    powers = {} if term == 1 else term.as_powers_dict()
    is_monomial = all(base in variables.symbols[:-1] and n.is_Integer and n > 0 for base, n in powers.items())
    return int(sum(powers.values())) if is_monomial else math.inf


def _carried_degree(variables: Variables, degree: int, extra: int, steps: int) -> int:
    def size(order: int) -> int:
        return math.comb(len(variables.names) - len(variables.hidden) - 1 + order, order) + extra

    if degree > MAX_EXPONENT:
        raise ConfigError(f"degree={degree} is past the limit of {MAX_EXPONENT}. Lower degree.")
    if size(degree) > MAX_TERMS and (degree > _USUAL_DEGREE or size(1) > MAX_TERMS):
        raise ConfigError(
            f"degree={degree} makes {size(degree):,} candidate terms, and the limit is {MAX_TERMS:,}. "
            "Lower degree or use fewer states, and add the terms that you expect with terms=."
        )
    most = min(MAX_TERMS, steps // _STEPS_PER_TERM)
    carried = max((order for order in range(degree + 1) if size(order) <= most), default=0)
    if carried < degree:
        limit = f"the limit is {most:,}" if most == MAX_TERMS else f"{steps:,} steps carry at most {most}"
        warn(
            f"Lowered degree from {degree} to {carried}: it makes {size(degree):,} candidate terms, and "
            f"{limit}. Add any higher terms that you expect with terms=."
        )
    return carried
