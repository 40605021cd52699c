"""The compiled filter's tapes: the dynamics under a Gaussian state, and the observation's signals."""

from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr
from sympy.core.function import AppliedUndef

from hybridsde.model.drift import Drift
from hybridsde.model.events import Events
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.observation import Observation
from hybridsde.symbolic.expansion import polynomial_part
from hybridsde.symbolic.functions import TINY, call, derivative, with_signs
from hybridsde.symbolic.tape import Tape


class FilterProgram:
    """The filter's states are the model's, and then the integral of each signal that is averaged over an exposure.

    All tapes take those states, the inputs, time, and all of the model's values.

    Attributes:
        dynamics: the rates, their Jacobian, their curvature, any noise variances, and any covariances below G Gᵀ's
            diagonal. Its arguments end with the states' covariance P, of which it reads the lower triangle.
        rates: the rates alone, from the same arguments.
        places: how many of its instructions make the rates, which come first; and the first register of P.
        is_fixed: marks its registers that hold values or constants.
        sensing: the signals, and their Jacobian.
        events: for each event, the states after it and their Jacobian.
        direct: for each signal the state that it is, or −1.
    """

    def __init__(
        self,
        drift: Drift,
        variances: tuple[Expr, ...],
        covariances: tuple[Expr, ...],
        observation: Observation | None,
        events: Events,
        values: tuple[sympy.Symbol, ...],
    ) -> None:
        averages, averaged, signals = (
            (observation.averages, observation.averaged, observation.signals) if observation else ([], [], [])
        )
        own = len(drift.expressions)
        self._states = drift.variables.symbols[:own] + averages
        self.size = size = len(self._states)
        self.first_value = len(drift.variables.names) + size - own
        self._covariance = [sympy.Dummy("p") for _ in range(size * size)]
        arguments = [*self._states, *drift.variables.symbols[own:], *values]
        rows = [with_signs(row, self._states) for row in (*drift.expressions, *averaged)]
        rates = [self._softened(row) for row in rows]
        jacobian = [self._softened(derivative(row, state)) for row in rows for state in self._states]
        if covariances:  # both for all of the filter's states
            variances += (sympy.S.Zero,) * (size - own)
            covariances += (sympy.S.Zero,) * (size * (size - 1) // 2 - len(covariances))
        expected = [each + self._curvature(each) for each in variances + covariances]
        self.dynamics = Tape([*rates, *jacobian, *map(self._curvature, rows), *expected], arguments + self._covariance)
        self.rates = Tape(rates, arguments + self._covariance)
        self.places = (len(self.rates.code), len(arguments))
        self.is_fixed = np.zeros(self.dynamics.size, dtype=bool)
        self.is_fixed[[*range(self.first_value, len(arguments)), *self.dynamics.constants]] = True
        self.sensing = Tape([*signals, *(derivative(s, state) for s in signals for state in self._states)], arguments)
        maps = [[*rows, *averages] for rows in events.maps]
        with_slopes = [[*rows, *(derivative(row, state) for row in rows for state in self._states)] for rows in maps]
        self.events = Tape([output for outputs in with_slopes for output in outputs], arguments)
        self.direct = np.array([self._states.index(s) if s in self._states else -1 for s in signals], dtype=np.int64)

    @staticmethod
    def of(model: StateSpaceModel, observed: bool = True) -> "FilterProgram":
        """Return the program of `model`, or of its dynamics alone. It is made once for all models of the same form."""
        noise, observation = model.noise, model.observation if observed else None
        moments = tuple(noise.variances), tuple(noise.covariances)
        return _cached(model.drift, *moments, observation, model.events, tuple(model.space.symbols))

    def _contracted(self, matrix: list[list[Expr]]) -> Expr:
        """Return Σ Aᵢⱼ Pᵢⱼ, from the lower triangle of a symmetric A."""
        pairs = [(i, j) for i in range(self.size) for j in range(i + 1) if matrix[i][j] != 0]
        return sympy.Add(*[(2 - (i == j)) * matrix[i][j] * self._covariance[i * self.size + j] for i, j in pairs])

    def _curvature(self, function: Expr) -> Expr:
        """Return the second-order term ½ ∇²f : P of the polynomial summands.

        The curvature of a root is unbounded, and would throw the mean off.
        """
        smooth = polynomial_part(function, self._states)
        slopes = [derivative(smooth, state) for state in self._states]
        hessian = [[derivative(slope, state) for state in self._states[: i + 1]] for i, slope in enumerate(slopes)]
        return self._contracted(hessian) / 2

    def _softened(self, expression: Expr) -> Expr:
        """Replace each sign function by an approximation of its expectation.

        Otherwise the likelihood would jump wherever a state crosses a kink.
        """

        def expected(sign: Expr) -> Expr:
            slopes = [derivative(sign.args[0], state) for state in self._states]
            variance = self._contracted([[a * b for b in slopes] for a in slopes])
            return call("tanh", 0.85 * sign.args[0] / call("sqrt", call("max", variance, TINY))) if variance else sign

        signs = [each for each in expression.atoms(AppliedUndef) if each.func.__name__ == "sign"]
        return expression.xreplace({sign: expected(sign) for sign in signs})


_cached = lru_cache(maxsize=8)(FilterProgram)
