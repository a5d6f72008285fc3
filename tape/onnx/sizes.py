"""The sizes of dynamic axes, while a function is recorded.

Such a size is no `int`, and Python can get at its value in just one way: by a comparison. That has
the answer which it has for the examples. Unless it is so at every size, it is noted as a condition,
which the model tests whenever it runs. So a model is right, or raises, whatever the function does.
"""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Protocol

import numpy as np

from tape.callers import users_line
from tape.kernels import Array
from tape.onnx.polynomials import Condition, Polynomial, Variable, Variables
from tape.tracing import Traced, Untraceable, shapes
from tape.tracing.primitives import BOOL, INTEGER
from tape.tracing.program import Node, Program
from tape.tracing.trace import Primitive

SIZE = Primitive("size", NotImplemented, NotImplemented)  # the value of a `polynomial`
TRUTH = Primitive("truth", NotImplemented, NotImplemented)  # whether a `condition` holds
_ONE = Polynomial.number(1)


class NeedsNumber(Untraceable):
    """Python asked for the value of a `size`. Its argument says how."""

    size = ""


class Recording(Protocol):
    """What sizes need of the graph that records."""

    @property
    def program(self) -> Program: ...
    @property
    def is_in_our_op(self) -> bool: ...
    def loop(
        self, step: shapes.Step, sequences: list[Array], state: list[Array]
    ) -> tuple[list[Array], list[Array]]: ...


class Sizes:
    """All the sizes of one recording, and what it has taken for granted about them.

    An axis has at least one entry, unless it is among those that `may_be_empty`.
    """

    def __init__(self, g: Recording, examples: Mapping[str, int], may_be_empty: set[str]) -> None:
        self.g, self.examples = g, dict(examples)
        self.variables = Variables(Variable(x, (), int(x not in may_be_empty)) for x in examples)
        self.conditions: dict[Condition, str] = {}  # each with the user's line
        self.spelled_at: str | None = None  # the first line that made text of a size
        self._known: dict[Polynomial, Dynamic] = {}

    def axis(self, name: str) -> Any:
        return self.size(self.variables.polynomial(Variable(name, (), None)))

    def size(self, p: Polynomial) -> Any:
        """An `int`, or the one object that stands for this polynomial."""
        if not p.is_constant and p not in self._known:
            self._known[p] = Dynamic(self, p)
        return p.constant if p.is_constant else self._known[p]

    def node(self, primitive: Primitive, dtype: np.dtype[Any], **params: object) -> Node:
        self.g.program.nodes.append(node := Node(primitive, (), params, (), dtype))
        return node

    # Comparisons

    def _is_sure(self, p: Polynomial) -> bool:
        """Whether p ≥ 0 plainly follows from the conditions so far."""
        floors = [one.polynomial for one in self.conditions if one.relation == ">="]
        bounds = (self.variables.least(x) for x in (p, *[p - floor for floor in floors]))
        return any(bound is not None and bound >= 0 for bound in bounds)

    def _answer(self, condition: Condition) -> bool | None:
        """Whether it holds, if that is the same at all sizes that meet the conditions so far."""
        p, relation = condition
        if p.is_constant:
            return condition.holds([])
        if condition in self.conditions or condition.negated() in self.conditions:
            return condition in self.conditions
        if relation == ">=":
            return True if self._is_sure(p) else False if self._is_sure(-p - 1) else None
        return relation == "!=" if self._is_sure(p - 1) or self._is_sure(-p - 1) else None

    def compared(self, p: Polynomial, relation: str) -> Any:
        """A `bool`, or a `Truth` if it depends on the sizes."""
        is_turned = relation != ">=" and p.terms and p.terms[0][1] < 0
        answer = self._answer(condition := Condition(-p if is_turned else p, relation))
        return Truth(self, condition) if answer is None else answer

    def decided(self, condition: Condition) -> bool:
        """Whether it holds for the examples. From now on it must always be so."""
        if (answer := self._answer(condition)) is None:
            answer = condition.holds(self.variables.values(self.examples))
            self.conditions[condition if answer else condition.negated()] = users_line()
        return answer

    # Arithmetic that makes new variables

    def extreme(self, operation: str, a: Polynomial, b: Polynomial) -> Polynomial:
        for low, high in (a, b), (b, a):
            if self._is_sure(high - low):
                return low if operation == "min" else high
        bounds = [n for x in (a, b) if (n := self.variables.least(x)) is not None]
        least = max(bounds, default=None) if operation == "max" else min(bounds, default=None)
        is_known = operation == "max" or len(bounds) == 2
        operands = tuple(sorted((a, b), key=lambda x: x.terms, reverse=True))
        return self.variables.polynomial(Variable(operation, operands, least if is_known else None))

    def quotient(self, a: Polynomial, b: Polynomial) -> Polynomial:
        if not self.compared(b, "!="):
            raise ZeroDivisionError("integer division or modulo by zero")
        if not self.compared(b, ">="):
            a, b = -a, -b
        whole, rest = divmod(a, b)
        if self._is_sure(rest) and self._is_sure(b - rest - 1):
            return whole
        least = self.variables.least(rest)
        if least is not None:
            least = least // b.constant if b.is_constant else min(least, 0)
        return whole + self.variables.polynomial(Variable("//", (rest, b), least))


# For each ufunc that can stay among sizes: rule(sizes, *polynomials).
_RULES: dict[Any, Callable[..., Any]] = {
    np.add: lambda _, a, b: a + b,
    np.subtract: lambda _, a, b: a - b,
    np.multiply: lambda _, a, b: a * b,
    np.negative: lambda _, a: -a,
    np.positive: lambda _, a: a,
    np.absolute: lambda sizes, a: sizes.extreme("max", a, -a),
    np.minimum: lambda sizes, a, b: sizes.extreme("min", a, b),
    np.maximum: lambda sizes, a, b: sizes.extreme("max", a, b),
    np.floor_divide: Sizes.quotient,
    np.remainder: lambda sizes, a, b: a - b * sizes.quotient(a, b),
    np.power: lambda _, a, b: math.prod([a] * b.constant, start=_ONE),
    np.equal: lambda sizes, a, b: sizes.compared(a - b, "=="),
    np.not_equal: lambda sizes, a, b: sizes.compared(a - b, "!="),
    np.greater_equal: lambda sizes, a, b: sizes.compared(a - b, ">="),
    np.greater: lambda sizes, a, b: sizes.compared(a - b - 1, ">="),
    np.less_equal: lambda sizes, a, b: sizes.compared(b - a, ">="),
    np.less: lambda sizes, a, b: sizes.compared(b - a - 1, ">="),
}
# n ≥ 2.5 is n ≥ 3, and n > 2.5 is n > 2.
_ROUNDED: dict[Any, Callable[[float], int]] = {np.greater_equal: math.ceil, np.less: math.ceil}
_ROUNDED |= {np.greater: math.floor, np.less_equal: math.floor}


class _Number(Traced):
    """A Python number that depends on the sizes."""

    __slots__ = ("sizes",)

    def __init__(self, sizes: Sizes, node: Node) -> None:
        super().__init__(sizes.g.program, node, (), node.dtype)
        self.sizes, self.weak, self.writable = sizes, True, False

    @property
    def text(self) -> str:
        raise NotImplementedError

    def _concrete(self, call: str) -> NoReturn:
        refusal = NeedsNumber(call)
        refusal.size = self.text
        raise refusal

    def __eq__(self, other: object) -> Any:
        is_numeric = isinstance(other, numbers.Number) or hasattr(other, "dtype")
        return super().__eq__(other) if is_numeric else NotImplemented

    def __ne__(self, other: object) -> Any:
        is_numeric = isinstance(other, numbers.Number) or hasattr(other, "dtype")
        return super().__ne__(other) if is_numeric else NotImplemented

    def __hash__(self) -> NoReturn:
        self._concrete("hash(), which a set, a dict and a cache call")


class Truth(_Number):
    """A comparison of sizes. As an array it follows them, and `if` makes it a condition."""

    __slots__ = ("condition",)

    def __init__(self, sizes: Sizes, condition: Condition) -> None:
        super().__init__(sizes, sizes.node(TRUTH, BOOL, condition=condition))
        self.condition = condition

    @property
    def text(self) -> str:
        return self.condition.text(self.sizes.variables)

    def __bool__(self) -> bool:
        return self.sizes.decided(self.condition)


class Dynamic(_Number, shapes.Size):
    """A size, or a whole number that is worked out from sizes."""

    __slots__ = ("polynomial",)

    def __init__(self, sizes: Sizes, polynomial: Polynomial) -> None:
        super().__init__(sizes, sizes.node(SIZE, INTEGER, polynomial=polynomial))
        self.polynomial = polynomial

    @property
    def text(self) -> str:
        return self.sizes.variables.text(self.polynomial)

    def loop(
        self, step: shapes.Step, sequences: list[Array], state: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        return self.sizes.g.loop(step, sequences, state)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        given = list(inputs)
        if ufunc in _ROUNDED and type(given[1]) is float and math.isfinite(given[1]):
            given[1] = _ROUNDED[ufunc](given[1])
        is_plain = method == "__call__" and all(
            x == "out" and options[x][0] is self for x in options
        )
        is_whole = all(issubclass(type(x), Dynamic | int | np.integer) for x in given)
        is_root = ufunc is np.power and (type(given[1]) is not int or not 0 <= given[1] <= 4)
        if not (ufunc in _RULES and is_plain and is_whole) or is_root:
            return super().__array_ufunc__(ufunc, method, *inputs, **options)
        result = _RULES[ufunc](self.sizes, *map(polynomial_of, given))
        return self.sizes.size(result) if type(result) is Polynomial else result

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __format__(self, spec: str) -> str:
        """The example's size, for the message of an error. Any other use would fix that size."""
        sizes = self.sizes
        if sizes.spelled_at is None and not sizes.g.is_in_our_op:
            sizes.spelled_at = users_line()
        return format(self.polynomial.at(sizes.variables.values(sizes.examples)), spec)

    def __repr__(self) -> str:
        return format(self)

    __str__ = __repr__


def polynomial_of(n: Any) -> Polynomial:
    return n.polynomial if type(n) is Dynamic else Polynomial.number(int(n))


def key_of(x: Any) -> Any:
    """Nested tuples, with a hashable stand-in for each size."""
    if type(x) is tuple or type(x) is list:
        return tuple(map(key_of, x))
    return x.polynomial if type(x) is Dynamic else x
