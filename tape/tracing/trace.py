"""A trace gives the primitives a meaning, and a symbol is an array that belongs to one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tape.kernels import Array
from tape.kernels import Shape as Shape
from tape.kernels.jit.codegen import DType as DType

Axis = int | Sequence[int] | None
Form = tuple[Shape, DType]


class Untraceable(BaseException):
    """Code asked a traced array for what it cannot give. The transform that made it reports this.

    It is no `Exception`, so that a handler in the traced code cannot carry on without the value.
    """


class Trace:
    """One interpreter of the primitives. Of nested traces, the deepest sees a call first."""

    depth = 0
    runs_kernels = True  # or else it needs each step as a primitive that it can differentiate
    hides_values = False  # even from `repr`, whose text the traced code might use
    runs_python = True  # or else it needs arithmetic on numbers as primitives too
    refusal = Untraceable  # what is raised when `concrete` has no array to give

    @property
    def is_over(self) -> bool:
        """Whether its arrays are mere constants by now, such as an op's running mean."""
        return False

    def apply(self, primitive: Primitive, inputs: Sequence[Any], params: dict[str, Any]) -> Any:
        """The result of a primitive, whose inputs are symbols and plain arrays."""
        raise NotImplementedError

    def concrete(self, value: Any) -> Any:
        """The array behind a symbol's value, or None if handing it out would lose something."""
        raise NotImplementedError

    def call_unknown(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The result of one of NumPy's functions that does not come down to primitives."""
        raise Untraceable

    def note_write(self, undo: Callable[[], None]) -> None:
        """Hear that an array is being written to, and how to take that back."""


class Symbol:
    """What the primitives need of a traced array. Only its trace knows what `value` is.

    A `weak` symbol stands for a Python number, and so takes the dtype of an array that it meets.
    """

    __slots__ = ("dtype", "shape", "trace", "weak")
    trace: Trace
    shape: Shape
    dtype: DType
    weak: bool
    value: Any


@dataclass(eq=False)
class Primitive:
    """One step of array work. It has no derivative: ops alone have those."""

    name: str
    function: Callable[..., Any]  # on plain arrays
    infer: Callable[..., Any]  # the result's form; a list of them for several results
    formula: Any = None  # if it is entrywise and has a kernel, what `kernels.entrywise` compiles
    twin: Callable[..., Any] | None = None  # the same, composed from other primitives
    update: Callable[..., Any] | None = None  # the same, in the memory of the first input
    effect: bool = False  # whether it must run even if its result is unused or known

    def __call__(self, *inputs: object, **params: object) -> Array:
        """To the type checker, as to ops, a traced array is an `Array`."""
        trace = deepest(inputs)
        y: Array = trace.apply(self, inputs, params) if trace else self.function(*inputs, **params)
        return y


def deepest(values: Sequence[Any]) -> Trace | None:
    """The innermost trace that any of the values belongs to."""
    found = None
    for x in values:
        if issubclass(type(x), Symbol) and (found is None or x.trace.depth > found.depth):
            found = x.trace
    return found


def is_traced(x: object) -> bool:
    """Whether `x` is a traced array."""
    return isinstance(x, Symbol)


def is_left_over(x: object) -> bool:
    return isinstance(x, Symbol) and x.trace.is_over


def runs_kernels(x: object) -> bool:
    """Whether `launch` can take `x`. If not, the op must be composed from others."""
    return not isinstance(x, Symbol) or x.trace.runs_kernels


def as_array(x: object) -> Array:
    """`np.asarray(x)`, but that a traced array stays one, and a list that holds any becomes one."""
    if isinstance(x, Symbol) and not x.trace.is_over:
        return np.copy(x) if x.weak else x  # type: ignore[call-overload, return-value]
    try:
        return np.asarray(x)
    except Untraceable:
        if not isinstance(x, list | tuple):
            raise
    return np.stack([as_array(item) for item in x])
