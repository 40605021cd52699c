"""Score every candidate term at once, with its constants on a coarse grid.

A candidate is a multiplier times a factor. Its products with a few vectors come from the weak form's adjoint, so the
table of all candidates is never held.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy.fft import next_fast_len, rfft
from scipy.linalg import qr, solve_triangular

from hybridsde.arrays import Array
from hybridsde.inference.least_squares import DEPENDENT, outside, unit_columns
from hybridsde.inference.residuals import are_smooth
from hybridsde.inference.selection.wide import shapes
from hybridsde.inference.selection.wide.projection import Regression
from hybridsde.inference.selection.wide.shapes import Extent, Shape
from hybridsde.inference.selection.wide.terms import Factor, Term

_DISTINCT = 1e-12  # of a candidate's squared length must lie outside the span of the terms that it joins
_FEW_VARIABLES = 4  # with more, a multiplier is at most linear
_REBATE = 0.8
_OWN_STARTS = 4
_LINES = 2
_MOST_BINS = 2**15
_POWER_OF = {shape: n for n, shape in shapes.POWERS.items()}
_SIMPLE = (*shapes.CIRCULAR, shapes.TANGENT, shapes.COTANGENT, shapes.INVERSE)
_LEADING = (shapes.SINE, shapes.COSINE, shapes.INVERSE)


class Catalogue(NamedTuple):
    """The shapes to try.

    Attributes:
        own: a user's terms that have constants, each with the places of its variables.
        coarse: whether two points of each grid must do, and multipliers of the first degree.
    """

    of_states: Sequence[Shape] = shapes.OF_STATES
    of_time: Sequence[Shape] = shapes.OF_TIME
    own: Sequence[tuple[Shape, tuple[int, ...]]] = ()
    coarse: bool = False


class Proposal(NamedTuple):
    """The terms of an equation to try, and its score with the constants on the grid."""

    score: float
    plain: tuple[int, ...]
    shaped: tuple[Term, ...]


def grid_factors(regression: Regression, residuals: Array, catalogue: Catalogue) -> list[Factor]:
    """List the shapes that apply to a state's variables and to time, at each point of their grids."""
    variables, weights = regression.offer.variables, regression.form.adjoint(residuals[:, None])[:, 0]
    time = len(regression.extents) - 1
    needed = {*variables, time, *(j for _, places in catalogue.own for j in places)}
    extents = {j: with_frequencies(regression.extents[j], weights) for j in needed if regression.extents[j].sd}
    # A coefficient may follow a period, as a seasonal rate does. Smooth residuals show such lines by chance.
    for j in variables if time in extents and not are_smooth(residuals[None], np.arange(len(residuals))) else ():
        lines = with_frequencies(extents[time], weights * (extents[j].values - extents[j].values.mean())).frequencies
        extents[time] = replace(extents[time], frequencies=extents[time].frequencies + lines[:1])
    named = [*catalogue.own, *((shape, (time,)) for shape in catalogue.of_time)]
    factors = [
        Factor(shape, places, *point)
        for shape, places in named
        if extents.keys() >= set(places)
        for point in shape.grid(*(extents[j] for j in places))
    ]
    for shape in catalogue.of_states:
        for chosen in combinations(variables, len(shape.arguments)):
            grid = shape.grid(*(extents[j] for j in chosen))
            if catalogue.coarse and len(grid) > 2:  # the last points of a wave's grid are the strongest lines
                lines_of_wave = grid[-_LINES:] if shape is shapes.WAVE else []
                grid = [grid[1], grid[len(grid) // 2 + 1], *lines_of_wave]
            factors += [Factor(shape, chosen, *point) for point in grid]
            if shape in shapes.CIRCULAR and all(extents[j].angle for j in chosen):
                factors.append(Factor(shape, chosen, (1.0,), ((1.0, 1.0),)))
    return factors


def with_frequencies(extent: Extent, weights: Array) -> Extent:
    """Add to `extent` the strongest spectral lines of `weights` along its variable. No grid would hit a fast wave."""
    bins = int(np.clip(len(weights), 64, _MOST_BINS))
    width = (extent.high - extent.low) / (bins - 1)
    sums = np.bincount(np.rint((extent.values - extent.low) / width).astype(int), weights, bins)
    size, move = next_fast_len(4 * bins), np.median(np.abs(np.diff(extent.values)))
    # A wave that turns by over a radian between two points cannot be followed.
    spectrum = rfft(sums, size)[: int(size * width / max(2 * np.pi * move, 4 * width)) + 1]
    power = np.abs(spectrum)
    peaks = 1 + np.flatnonzero((power[1:-1] > power[:-2]) & (power[1:-1] >= power[2:]))
    lines = []
    for peak in peaks[np.argsort(-power[peaks])[:_LINES]]:
        frequency = 2 * np.pi * peak / (size * width)
        phase = np.angle(spectrum[peak]) + np.pi / 2 - frequency * (extent.low - extent.origin)
        lines.append((float(frequency), float((phase + np.pi / 2) % np.pi - np.pi / 2)))
    return replace(extent, frequencies=tuple(lines))


class _Block(NamedTuple):
    """The candidates of one multiplier: its values, the places of its factors, and the columns' squared lengths."""

    values: Array
    places: Array
    lengths: Array


class Screen:
    """The candidates of one state: `factors` times monomials up to `degree`, and simple factors times each other."""

    def __init__(self, regression: Regression, factors: list[Factor], degree: int) -> None:
        self.regression = regression
        table = np.array([factor.at(regression.extents)[0] for factor in factors])
        table = table.reshape(len(factors), len(regression.offer.known))
        finite = np.abs(table).max(axis=1, initial=0) < 1e100
        self.factors = [factor for factor, usable in zip(factors, finite, strict=True) if usable]
        self.table = table if finite.all() else table[finite]
        # Constants are not charged in full, since fitting them will gain more than the grid does.
        rebate = _REBATE * np.log(regression.charges.steps)
        self.charges = np.array([regression.charges.of_factor(f) - rebate * len(f.free) for f in self.factors])
        groups: dict[object, int] = {}
        # A user's term has a crude grid, so it is proposed from several of its points.
        keys = [(f.form, j % _OWN_STARTS * f.shape.is_own) for j, f in enumerate(self.factors)]
        self.groups = [groups.setdefault(key, len(groups)) for key in keys]
        variables = regression.offer.variables
        degree = min(degree, 1) if len(variables) > _FEW_VARIABLES else degree
        monomials = [Term(each) for n in range(degree + 1) for each in combinations_with_replacement(variables, n)]
        simple = np.flatnonzero([factor.shape in _SIMPLE and not factor.free for factor in self.factors])
        leading = [Term((), (self.factors[j],)) for j in simple if self.factors[j].shape in _LEADING]
        self.blocks = self._blocks(leading, simple) | self._blocks(monomials)
        self._grown: dict[Term, _Block] = {}

    def proposals(
        self, plain: tuple[int, ...], shaped: tuple[Term, ...], count: int, drops: int = 1, like: Term | None = None
    ) -> list[Proposal]:
        """Propose the `count` best equations that add a candidate to these terms, and drop up to `drops` of them.

        A candidate may also be one of the terms times a further factor. With `like`, the candidates are only the
        shapes of that term's variables that have constants, alone or times its monomial.
        """
        regression = self.regression
        basis, triangle, order = _factorised(regression.design(plain, shaped))
        residual, inside = outside(basis, regression.target), basis.T @ regression.target
        blocks = self._like(like) if like else self.blocks | self._growing(shaped)
        terms = [(multiplier, j) for multiplier, block in blocks.items() for j in block.places.tolist()]
        if not terms:
            return []
        weights = regression.form.adjoint(np.column_stack([regression.given, basis, residual]))
        products = np.vstack([self._products(block, weights) for block in blocks.values()])
        lengths = np.concatenate([block.lengths for block in blocks.values()])
        beside, products = lengths - np.sum(products[:, :-1] ** 2, axis=1), products[:, regression.given.shape[1] :]
        own = solve_triangular(triangle, np.eye(len(order))).T if len(order) else triangle
        costs = [*regression.offer.penalties[list(plain)], *(regression.charges.of_terms([term]) for term in shaped)]
        dropped = [list(chosen) for n in range(drops + 1) for chosen in combinations(range(len(order)), n)]
        scores = np.empty((len(dropped), len(terms)))
        for row, chosen in zip(scores, dropped, strict=True):
            freed = np.linalg.qr(own[:, chosen])[0] if chosen else own[:, :0]
            lost, regained = freed.T @ inside, products[:, :-1] @ freed
            room = beside + np.sum(regained**2, axis=1)
            gains = (products[:, -1] + regained @ lost) ** 2 / np.where(room > _DISTINCT * lengths, room, np.inf)
            squares = np.maximum(residual @ residual + lost @ lost - gains, 0)
            kept_cost = sum(costs[j] for j in np.delete(order, chosen))
            row[:] = np.where(gains > 0, regression.deviance(squares), np.inf) + kept_cost
        charges = [regression.charges.of_terms([by]) + self.charges[block.places] for by, block in blocks.items()]
        best, found = scores.min(axis=0) + np.concatenate(charges), []
        for j in self._varied(terms, best, count):
            kept, (multiplier, place) = np.delete(order, dropped[int(scores[:, j].argmin())]).tolist(), terms[j]
            others = [term for i, term in enumerate(shaped, len(plain)) if i in kept]
            new = Term(multiplier.monomial, (*multiplier.factors, self.factors[place]))
            found.append(Proposal(best[j], tuple(m for i, m in enumerate(plain) if i in kept), (*others, new)))
        return found

    def _products(self, block: _Block, weights: Array) -> Array:
        weighted, few = weights * block.values[:, None], 4 * len(block.places) < len(self.factors)
        return self.table[block.places] @ weighted if few else (self.table @ weighted)[block.places]

    def _blocks(self, multipliers: list[Term], places: Array | None = None) -> dict[Term, _Block]:
        """Build each multiplier's block of candidates: its products with all factors, or with those at `places`."""
        if not multipliers or not self.factors:
            return {}
        table, places = (self.table, np.arange(len(self.factors))) if places is None else (self.table[places], places)
        values, blocks = np.array([multiplier.at(self.regression.extents) for multiplier in multipliers]), {}
        squares = self.regression.form.squared_lengths(table, values)
        for multiplier, row, lengths in zip(multipliers, values, squares, strict=True):
            new = np.array([self._combines(multiplier, self.factors[j]) for j in places], dtype=bool)
            blocks[multiplier] = _Block(row, places[new], lengths[new])
        return blocks

    def _growing(self, shaped: tuple[Term, ...]) -> dict[Term, _Block]:
        terms = [term for term in shaped if len(term.factors) == 1 and _may_grow(term.factors[0])]
        self._grown |= self._blocks([term for term in terms if term not in self._grown])
        return {term: self._grown[term] for term in terms if term in self._grown}

    def _like(self, term: Term) -> dict[Term, _Block]:
        variables = {j for factor in term.factors for j in factor.variables}
        alike = np.array([bool(factor.free) and variables.issuperset(factor.variables) for factor in self.factors])
        blocks = {by: self.blocks[by] for by in (Term(()), Term(term.monomial)) if by in self.blocks}
        return {by: _Block(b.values, b.places[alike[b.places]], b.lengths[alike[b.places]]) for by, b in blocks.items()}

    def _combines(self, multiplier: Term, factor: Factor) -> bool:
        """Tell whether the product is a new term, and not another spelling of a monomial or of a simpler term."""
        first, monomial = factor.variables[0], multiplier.monomial
        if factor.shape.is_own:
            return not monomial and not multiplier.factors
        if first == len(self.regression.extents) - 1:
            return len(monomial) <= (factor.shape is not shapes.OF_TIME[0]) and not multiplier.factors
        if factor.shape in _POWER_OF:
            degree, highest = _POWER_OF[factor.shape] + len(monomial), self.regression.offer.degrees.max(initial=0)
            leading = all(monomial.count(j) <= _POWER_OF[factor.shape] for j in monomial)
            return degree > highest and first not in monomial and leading and not multiplier.factors
        if factor.shape is shapes.INVERSE or factor.shape.constants == ("p",):
            return first not in monomial or len(factor.variables) > 1
        return all(other.form != factor.form for other in multiplier.factors)

    def _varied(self, terms: list[tuple[Term, int]], scores: Array, count: int) -> Iterator[int]:
        """Yield the best candidates: one grid point for each form, and up to two multipliers for a factor's form."""
        taken: dict[int, list[Term]] = {}
        for j in np.argsort(scores).tolist():
            multiplier, place = terms[j]
            if count == 0 or not np.isfinite(scores[j]):
                return
            if len(used := taken.setdefault(self.groups[place], [])) < 2 and multiplier not in used:
                used.append(multiplier)
                count -= 1
                yield j


def _factorised(design: Array) -> tuple[Array, Array, Array]:
    """Factorise by pivoted QR.

    Returns a basis of the independent columns, its triangle, and those columns' places in that order.
    """
    if not design.size:
        return design, design[:0], np.arange(0)
    basis, triangle, order = qr(unit_columns(design)[0], mode="economic", pivoting=True, check_finite=False)
    rank = int(np.sum(np.abs(triangle.diagonal()) > DEPENDENT))
    return basis[:, :rank], triangle[:rank, :rank], order[:rank]


def _may_grow(factor: Factor) -> bool:
    return not factor.shape.is_own and factor.shape not in (*shapes.OF_TIME, *_POWER_OF)
