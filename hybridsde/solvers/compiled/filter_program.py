"""The compiled filter's tape: the drift, its Jacobian and curvature, and any law, under a Gaussian state."""

from functools import lru_cache

import sympy
from sympy import Expr
from sympy.core.function import AppliedUndef

from hybridsde.model.equations import Drift
from hybridsde.model.noise_law import LawForm
from hybridsde.symbolic.functions import TINY, call, derivative
from hybridsde.symbolic.tape import Tape


class FilterProgram:
    """The tape's arguments end with the state's covariance P, of which it reads the lower triangle.

    Attributes:
        places: how many instructions make the drift, which comes first; and the first register of P.
    """

    def __init__(self, drift: Drift, law: LawForm | None) -> None:
        self.d = d = len(drift.expressions)
        self.first_value = len(drift.variables.names)
        self._states = drift.variables.symbols[:d]
        self._covariance = [sympy.Dummy("p") for _ in range(d * d)]
        arguments = drift.variables.symbols + drift.symbols + (law.symbols if law else []) + self._covariance
        rates = [self._softened(row) for row in drift.expressions]
        jacobian = [self._softened(entry) for row in drift.gradients for entry in row[:d]]
        variances = [variance + self._curvature(variance) for variance in (law.variances if law else [])]
        self.tape = Tape([*rates, *jacobian, *map(self._curvature, drift.expressions), *variances], arguments)
        self.places = (len(Tape(rates, arguments).code), len(arguments) - d * d)

    @staticmethod
    @lru_cache(maxsize=8)
    def of(drift: Drift, law: LawForm | None) -> "FilterProgram":
        return FilterProgram(drift, law)

    def _contracted(self, matrix: list[list[Expr]]) -> Expr:
        """Σ Aᵢⱼ Pᵢⱼ, from the lower triangle of a symmetric A."""
        pairs = [(i, j) for i in range(self.d) for j in range(i + 1)]
        return sympy.Add(*[(2 - (i == j)) * matrix[i][j] * self._covariance[i * self.d + j] for i, j in pairs])

    def _curvature(self, function: Expr) -> Expr:
        """½ ∇²f : P, of the polynomial terms only: that of a root is unbounded, and would throw the mean."""
        smooth = sympy.Add(*[term for term in sympy.Add.make_args(function) if term.is_polynomial(*self._states)])
        slopes = [derivative(smooth, state) for state in self._states]
        return (
            self._contracted([[derivative(slope, s) for s in self._states[: i + 1]] for i, slope in enumerate(slopes)])
            / 2
        )

    def _softened(self, expression: Expr) -> Expr:
        """Each sign as its expectation, nearly: else the likelihood would jump wherever a state crosses a kink."""

        def expected(sign: Expr) -> Expr:
            slopes = [derivative(sign.args[0], state) for state in self._states]
            variance = self._contracted([[a * b for b in slopes] for a in slopes])
            return call("tanh", 0.85 * sign.args[0] / call("sqrt", call("max", variance, TINY))) if variance else sign

        return expression.xreplace(
            {f: expected(f) for f in expression.atoms(AppliedUndef) if f.func.__name__ == "sign"}
        )
