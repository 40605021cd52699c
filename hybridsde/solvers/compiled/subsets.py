"""What least squares leaves of a target, for every subset of columns that is one move from a given one."""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.solvers.compiled.kernel import dot, in_place, inner


def moved_misfits(table: Array, members: Array, penalties: Array, shortest: float) -> tuple[Array, Array]:
    """Return the residual sums of squares and the penalties after each swap of columns.

    Both are arrays (member dropped, column added), and the last index of each axis stands for none.

    `table` has a row for each column, and then the target. A column cannot be added, and so has an infinite penalty,
    if it is a member or if less than the length `shortest` of it lies outside the span of the rest.
    """
    size, count = len(members), len(penalties)
    misfits, costs, *room = np.zeros((4, size + 1, count + 1))
    _fill_misfits(table.copy(), members, penalties, shortest, misfits, costs, (*room, np.zeros(size)))
    return misfits, costs


@in_place
def _fill_misfits(
    left: Array, members: Array, penalties: Array, shortest: float, misfits: Array, costs: Array, room: tuple
) -> None:
    (along, regained, own), size, count, whole = room, len(members), len(penalties), 0.0
    _orthogonalise(left, members, along)
    for drop in range(size):
        _own_direction(along, members, drop, own)
        for k in range(drop, size):
            for j in range(count + 1):
                regained[drop, j] += own[k] * along[k, j]  # by dropping that member
    for member in members:
        whole += penalties[member]
    for j in range(count, -1, -1):
        square, product, is_member = dot(left[j], left[j]), dot(left[j], left[count]), False
        for member in members:
            is_member |= member == j
        for drop in range(size + 1):
            length = square + regained[drop, j] ** 2
            if j == count:
                misfits[drop, j], costs[drop, j] = length, whole - (penalties[members[drop]] if drop < size else 0)
            elif is_member or not length > shortest**2:
                misfits[drop, j], costs[drop, j] = misfits[drop, count], np.inf
            else:
                gain = (product + regained[drop, j] * regained[drop, count]) ** 2 / length
                misfits[drop, j] = max(misfits[drop, count] - gain, 0)
                costs[drop, j] = costs[drop, count] + penalties[j]


@inner
def _orthogonalise(rows: Array, members: Array, along: Array) -> None:
    """Orthogonalise all other `rows` to each member by modified Gram–Schmidt, and note how far `along` it."""
    for k in range(len(members)):
        direction = rows[members[k]]
        length = along[k, members[k]] = np.sqrt(dot(direction, direction))
        for j in range(len(rows)):
            if j != members[k]:
                along[k, j] = dot(direction, rows[j]) / length
                row, share = rows[j], along[k, j] / length
                for i in range(len(row)):
                    row[i] -= share * direction[i]
        direction.fill(0)


@inner
def _own_direction(along: Array, members: Array, place: int, found: Array) -> None:
    """Return the unit direction that one member alone contributes: its row of the inverse of the members' triangle."""
    for k in range(place, len(members)):
        total = 1.0 if k == place else 0.0
        for i in range(place, k):
            total -= found[i] * along[i, members[k]]
        found[k] = total / along[k, members[k]]
    length = np.sqrt(dot(found[place:], found[place:]))
    for k in range(place, len(members)):
        found[k] /= length
