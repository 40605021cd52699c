"""Expressions flattened to a list of instructions, the one form in which they are evaluated.

NumPy and torch run a tape here, and the compiled solvers run it in `solvers.compiled.kernel`. So a new model
needs no compilation, and no text is ever turned into code.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache, cached_property, reduce
from types import ModuleType
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.symbolic.functions import COMPARISONS, FUNCTIONS, call

_ARITHMETIC: dict[str, tuple[Callable[..., Any], int]] = {
    "multiply_add": (lambda a, b, c: a * b + c, 3),
    "multiply": (operator.mul, 2),
    "add": (operator.add, 2),
    "divide": (operator.truediv, 2),
    "power": (operator.pow, 2),
}
OPERATIONS = (*_ARITHMETIC, *FUNCTIONS)
ARITIES = (*(arity for _, arity in _ARITHMETIC.values()), *(function.arity for function in FUNCTIONS.values()))


class Tape:
    """Computes `outputs` from `arguments`, each shared subexpression once.

    Registers hold the arguments first, then constants and results in the order of their making.

    Attributes:
        code: one row an instruction: the operation, the register written, and three registers read.
        constants: the value of each constant's register.
        outputs: the register of each output.
    """

    def __init__(self, outputs: Sequence[Expr], arguments: Sequence[sympy.Symbol]) -> None:
        self.size = len(arguments)
        self.constants: dict[int, float] = {}
        self._instructions: list[tuple[int, ...]] = []
        self._registers: dict[Any, int] = {symbol: i for i, symbol in enumerate(arguments)}
        self.outputs = np.array([self._register(output) for output in outputs], dtype=np.int64)
        self.code = np.array(self._instructions, dtype=np.int64).reshape(-1, 5)

    def run(self, arguments: Sequence[Any], library: ModuleType, constant: Callable[[float], Any]) -> list[Any]:
        """The outputs, in `library`'s arrays. Those that are constant come back as scalars."""
        registers = [*arguments, *[None] * (self.size - len(arguments))]
        for register, value in self.constants.items():
            registers[register] = constant(value)
        functions = _functions(library)
        for (operation, target, *sources), spent in zip(self._instructions, self._last_reads, strict=True):
            function, arity = functions[operation]
            registers[target] = function(*[registers[source] for source in sources[:arity]])
            for register in spent:  # its memory serves the next result, while it is still in the cache
                registers[register] = None
        return [registers[output] for output in self.outputs]

    @cached_property
    def _last_reads(self) -> list[list[int]]:
        """For each instruction, the registers that nothing reads after it."""
        last = {source: i for i, (_, _, *sources) in enumerate(self._instructions) for source in sources}
        spent: list[list[int]] = [[] for _ in self._instructions]
        for register in last.keys() - set(self.outputs.tolist()):
            spent[last[register]].append(register)
        return spent

    def broadcast(self, arguments: Sequence[Any], shape: tuple[int, ...]) -> Array:
        """Array (*shape, outputs), from `arguments` that each broadcast to `shape`."""
        with np.errstate(all="ignore"):
            outputs = self.run(arguments, np, np.float64)
        return np.stack([np.broadcast_to(output, shape) for output in outputs], axis=-1)

    def __call__(self, points: Array, parameters: Sequence[float] | Array = ()) -> Array:
        """Array (outputs, n) from `points` (variables, n) and the remaining, scalar arguments."""
        result = np.empty((len(self.outputs), points.shape[1]))
        with np.errstate(all="ignore"):
            outputs = self.run([*points, *np.asarray(parameters, dtype=float)], np, np.float64)
        for row, output in zip(result, outputs, strict=True):
            row[:] = output
        return result

    def _register(self, expression: Expr) -> int:
        if expression not in self._registers:
            self._registers[expression] = self._translate(expression)
        return self._registers[expression]

    def _translate(self, expression: Expr) -> int:
        if expression.is_number:
            self.constants[self.size] = float(expression)
            self.size += 1
            return self.size - 1
        if expression.is_Add:
            return reduce(self._accumulate, expression.args[1:], self._register(expression.args[0]))
        if expression.is_Pow and not expression.exp.is_Integer:
            return self._emit("power", *map(self._register, expression.args))
        if expression.is_Mul or expression.is_Pow:
            above, below = self._factors(expression)
            top = self._product(above)
            return self._emit("divide", top, self._product(below)) if below else top
        if comparison := COMPARISONS.get(expression.func.__name__):
            return self._register(comparison(call("sign", expression.args[0] - expression.args[1])))
        return self._emit(expression.func.__name__, *map(self._register, expression.args))

    def _accumulate(self, total: int, term: Expr) -> int:
        above, below = self._factors(term)
        if len(above) < 2 or below:
            return self._emit("add", total, self._register(term))
        return self._emit("multiply_add", self._product(above[:-1]), above[-1], total)

    def _factors(self, product: Expr) -> tuple[list[int], list[int]]:
        """The registers above and below the fraction bar, sorted so that products share their starts."""
        above: list[int] = []
        below: list[int] = []
        for factor in sympy.Mul.make_args(product):
            base, count = factor.args if factor.is_Pow and factor.exp.is_Integer else (factor, 1)
            (above if count > 0 else below).extend([self._register(base)] * abs(int(count)))
        return sorted(above), sorted(below)

    def _product(self, factors: list[int]) -> int:
        if not factors:
            return self._register(sympy.S.One)
        return reduce(lambda a, b: self._emit("multiply", a, b), factors)

    def _emit(self, operation: str, *sources: int) -> int:
        key = (operation, *sources)
        if key not in self._registers:
            self._instructions.append((OPERATIONS.index(operation), self.size, *(*sources, 0, 0)[:3]))
            self._registers[key] = self.size
            self.size += 1
        return self._registers[key]


@cache
def _functions(library: ModuleType) -> list[tuple[Callable[..., Any], int]]:
    named = [(getattr(library, function.array_name), function.arity) for function in FUNCTIONS.values()]
    return [*_ARITHMETIC.values(), *named]
