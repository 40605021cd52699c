"""The prior costs: what a model pays, in −2 ln L, for each thing that it claims. A cost of 6 is odds of 20 to 1.

Two rules set most of them. A fitted number costs BIC's ln n, and naming one choice among m costs 2 ln m.
"""

import math

import numpy as np

from hybridsde.arrays import Array

EULER_STEPS = 10  # measured processes are continuous in time
ROUGH_TRAPEZOID = 20  # of the trapezoid on data that needs the filter, where its standard errors do not hold
INPUTS_AGAINST_THEIR_LOOK = 20  # holding a smooth input, or joining the samples of a jumping one
SPLINE_INPUTS = 10  # against straight lines, which never overshoot
MEASUREMENT_ERROR = 2  # for each column: a sensor is expected to have some, so this is less than ln n
NEGATIVE_PARAMETER = 3.5  # parameters are mostly written to be positive
LAW = 6  # of leaving the polynomials, where the user has not asked for that
NETWORK = 6  # of a network beside a law, which was chosen to explain the same misfit
ADAPTATION = 6  # of another error or noise than the usual one, where the user has not asked for that
ANY_ORIGIN = 3  # of an equation whose variables' zeros mean nothing, so that each term brings its divisors
NETWORK_LAYER = 10  # about what the priors of a kernel and a gain charge
ONE_STEP_FIT = 3  # in percent of the squared error, against the fit for a horizon that the user asked for
DIVERGENCE = 2 * math.log(1.1)  # for each measurement: a bounded free run is worth a tenth more noise
DISPLACING = 0.1  # for each row: terms that take over a parameter of the physics must explain a tenth of the noise

CLOSE = 6  # a rival within this of the best fits about as well
CLEARLY_BETTER = 100  # a lead that neither a search for terms nor further rows would make up
SHARE_IN_BANDS = 0.1  # see `in_bands`
_FAINT = 40  # the χ² of a term that is only just clear of the cut

_EVEN_ODDS_ROWS = 1500  # up to which the prior of a network's gain charges all that the gain costs
_COMMON_SHAPES = 10  # naming a shape costs as much as naming one among so many for each variable
SHAPE_OVER_MONOMIAL = 1.5  # beyond the monomial that a shape could imitate
SHARED_SHAPE = 2.0  # of a shape that another term has already paid for
TURNING_BACK = 4.0  # of a force that grows with a variable and then fades again: saturation is the commoner law
ROUND_CONSTANT = 1.0  # of a constant that is fixed at a round value other than 1


def of_numbers(numbers: float, rows: int) -> float:
    """Return the cost of so many fitted `numbers`."""
    return numbers * math.log(rows)


def of_freedom(numbers: float) -> float:
    """Return Akaike's allowance for what so many further `numbers` gain by chance, with as much again to spare."""
    return 2 * numbers


def of_naming(choices: float) -> float:
    """Return the cost of naming one among so many `choices`."""
    return 2 * math.log(choices)


def of_monomial(degree: Array | int, as_simple: Array | int, rows: int) -> Array:
    """Return the cost of a term and its coefficient, among `as_simple` candidates of at most its `degree`.

    Each degree past the first costs 2 more, which gives a close call to the lower degree.
    """
    return np.log(rows) + 2 * np.log(as_simple) + 2 * np.maximum(degree - 1, 0)


def of_shape(variables: int, arguments: int) -> float:
    """Return the cost of naming a shape of the wide library, and its `arguments` among so many `variables`."""
    return of_naming(_COMMON_SHAPES * max(math.comb(variables, arguments), 1))


def of_network(rows: int, states: int, beside_law: bool) -> float:
    """Return the cost of a network in one of so many `states`, beyond what its evidence charges.

    Its gain costs ln n like any number, of which the gain's own prior charges a part. The odds are never better than
    even, so no network is kept against its Bayes factor.
    """
    gain = max(math.log(rows / _EVEN_ODDS_ROWS) + of_naming(max(states / 2, 1)), 0)
    return gain + (NETWORK if beside_law else 0)


def in_bands(cost: float, numbers: int, strength: float) -> float:
    """Return what counts, in a rival's weight in a band, of the `cost` of its so many further `numbers`.

    The costs are set to keep false terms out, and true ones just under the cut are commoner than they imply. How
    common depends on the `strength` of the terms that were found, their mean χ²: among faint ones, others are to be
    expected. So each number pays Occam's factor for a term of that size against a faint one, and of the usual cost
    only a small share counts.
    """
    return min(cost, SHARE_IN_BANDS * cost + max(numbers, 0) * math.log1p(strength / _FAINT))


def of_input_curves(look_smooth: Array, stated: str) -> dict[str, int]:
    """Return the cost of each way to read the inputs between their samples, or just the `stated` way unless `auto`.

    Held and linear inputs differ by a lag of half a step, which a time constant can absorb. So the likelihood must
    clearly overrule the reading that a smooth signal moves and a jumping one is held. A spline rings at every jump, so
    one input that does not `look_smooth` speaks against it.
    """
    is_odd = {"held": bool(look_smooth.any()), "linear": not look_smooth.any(), "spline": not look_smooth.all()}
    found = {name: INPUTS_AGAINST_THEIR_LOOK * odd + SPLINE_INPUTS * (name == "spline") for name, odd in is_odd.items()}
    return found if stated == "auto" else {stated: 0}
