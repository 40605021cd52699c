"""What the filter would cost on a problem, and whether its gradients should come from a backward pass."""

from hybridsde.data.run import Run
from hybridsde.inference.problem import Problem
from hybridsde.model.drift import Drift
from hybridsde.model.drift_terms import Term
from hybridsde.solvers.capabilities import obstacle

_TORCH_COST = 100  # of a row of the filter, against the compiled one
_QUICK_LANES = 3e9  # operations: about a second a pass
_MANY_STATES = 5
_ADJOINT_COST = 125  # for each row and each cube of the states, in a fit that takes as long as one by lanes
_EFFICIENT = 20  # states: with fewer, the time of a matrix product falls only with their square


def lanes_work(problem: Problem, runs: list[Run]) -> float:
    """Count the operations in one pass over the whole library, with a lane of finite differences for each value."""
    d, values = len(problem.library.allowed), int(problem.library.allowed.sum()) + len(problem.known.free)
    lanes = values + 2 * d
    rows = sum(map(len, runs)) * (1 if problem.known.is_symbolic else _TORCH_COST)
    return rows * lanes * (8 * values + 5 * d**3 + d * lanes / 4)


def filter_work(problem: Problem, runs: list[Run]) -> float:
    """Estimate the work of one pass: `lanes_work`, or its equivalent in time if backward passes serve."""
    if not takes_adjoint(problem, runs):
        return lanes_work(problem, runs)
    d = len(problem.library.allowed)
    return min(_ADJOINT_COST * sum(map(len, runs)) * d**2 * max(d, _EFFICIENT), lanes_work(problem, runs))


def takes_adjoint(problem: Problem, runs: list[Run]) -> bool:
    """Tell whether the lanes would be slow, and backward passes can fit every model that the problem allows."""
    variables = problem.known.variables
    if len(variables.states) < _MANY_STATES or lanes_work(problem, runs) < _QUICK_LANES:
        return False
    if obstacle("adjoint", problem.needs) or (problem.select != "search" and problem.library.terms):
        return False
    from hybridsde.solvers.sweeps import can_sweep  # Numba is slow to import

    others = [Term(0, term) for term in problem.library.terms if not term.is_polynomial(*variables.symbols)]
    return can_sweep(problem.blank.with_parts(drift=Drift(problem.known, others)))
