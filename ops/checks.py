"""Checks of arguments, which layers and optimizers use too. An error starts with the op's name."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from tape import tracing, trees
from tape.core import Operand, Tape, Tensor, arrays, binary_op
from tape.core.operators import Axes as Axes
from tape.core.watching import F
from tape.kernels import Array
from tape.tracing.shapes import common, whole

_ONE_ID = (int, np.int64, np.int32)
_NUMBERS = {float, *_ONE_ID}


def check_values(g: Tape, rule: Callable[..., object], *values: Operand) -> None:
    """Call `rule` on the arrays behind `values`; it raises if they are outside their domain.

    Layers and losses look at values only through here, so that `tape.compile` can run the same
    rule again at every call.

    >>> def positive(x):
    ...     if (x <= 0).any():
    ...         raise ValueError("my_loss: the target must be positive")
    >>> Graph().check_values(positive, Tensor([1, 0]))
    Traceback (most recent call last):
    ValueError: my_loss: the target must be positive
    """
    tracing.check(rule, *[tracing.as_array(g.data_of(x)) for x in values])


def shape_of(x: Any) -> tuple[int, ...]:
    """As `np.shape`, without looking at a value: `tape.compile` records lists of traced numbers."""
    if type(x) in _NUMBERS:
        return ()
    if type(x) is np.ndarray or isinstance(x, Tensor):
        return x.shape
    if not isinstance(x, (list, tuple)) or not x:
        return np.shape(x)
    if _NUMBERS.issuperset(map(type, x)):
        return (len(x),)
    first, *others = map(shape_of, x)
    for other in others:
        if other != first:
            raise ValueError(
                f"the items of a list must have one shape, not {sorted([first, other])}"
            )
    return (len(x), *first)


def is_one_array(x: object, is_entry: Callable[[object], bool]) -> bool:
    """Whether nested lists and tuples hold only such entries, and are not ragged."""
    leaves, _ = trees.flatten(x, lambda part: isinstance(part, dict))
    if not all(map(is_entry, leaves)):
        return False
    try:
        shape_of(x)
    except ValueError:
        return False
    return True


def common_shape(op: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that these broadcast to."""
    try:
        return common(*shapes)
    except ValueError:
        raise ValueError(
            f"{op}: cannot broadcast shapes {' and '.join(map(str, shapes))}: "
            "counting from the last axis, sizes must be equal or 1"
        ) from None


def broadcasting_op(function: F) -> F:
    """`op` for a function of `(g, a, b)`, with a clear error if the two do not broadcast."""
    return binary_op(function, lambda op, a, b: common_shape(op, shape_of(a), shape_of(b)))


def whole_number(op: str, name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{op}: {name} must be a whole number, not {value!r}")
    number = value if type(value) is int else whole(value)
    if least is not None and number < least:
        raise ValueError(f"{op}: {name} must be at least {least}, not {number}")
    return number


def whole_numbers(op: str, name: str, values: Any, least: int | None = None) -> tuple[int, ...]:
    """A shape, or a list of sizes or axes. One number stands for a list of one."""
    given = values if np.iterable(values) else [values]
    return tuple([whole_number(op, name, value, least) for value in given])


def setting(
    op: str, name: str, value: Any, low: float = -math.inf, high: float = math.inf
) -> float:
    """A plain finite number that configures an op, and so gets no gradient."""
    if isinstance(value, np.ndarray | tracing.Traced) and value.ndim == 0:
        value = np.asarray(value)[()]
    if value is True or not isinstance(value, numbers.Real):  # False is 0, but True is no amount
        raise TypeError(f"{op}: {name} must be a plain number, not {type(value).__name__}")
    if not (low <= float(value) <= high and math.isfinite(value)):
        raise ValueError(
            f"{op}: {name} must be a finite number in [{low:g}, {high:g}], not {value}"
        )
    return float(value)


def flag(op: str, name: str, value: object) -> bool:
    """A switch. It may be 0 or 1, as in a saved state."""
    if type(value) is not bool and (shape_of(value) or value not in (0, 1)):
        raise TypeError(f"{op}: {name} must be True or False, not {value!r}")
    return bool(value)


def one_axis(op: str, axis: int, ndim: int) -> int:
    """`axis`, counted from the front."""
    if not -ndim <= whole_number(op, "axis", axis) < ndim:
        raise ValueError(f"{op}: axis {axis} is out of range for {ndim} axes")
    return int(axis) % ndim


def distinct_axes(op: str, given: Iterable[int], ndim: int) -> tuple[int, ...]:
    axes = tuple(sorted(one_axis(op, one, ndim) for one in given))
    if len(set(axes)) < len(axes):
        raise ValueError(f"{op}: axis {given} names an axis twice")
    return axes


def some_axes(op: str, axis: Axes, x: Tensor, *, may_be_empty: bool = False) -> tuple[int, ...]:
    """The axes of `x` that `axis` names, in order; None names all."""
    if axis is None and (may_be_empty or x.size):
        return tuple(range(x.ndim))
    given = range(x.ndim) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    axes = distinct_axes(op, given, x.ndim)
    if not may_be_empty and any(x.shape[one] == 0 for one in axes):
        raise ValueError(f"{op}: axis {axis} of shape {x.shape} is empty")
    return axes


def several(op: str, g: Tape, xs: Iterable[Operand]) -> tuple[Tensor, ...]:
    """The operands of an op that takes a list."""
    if isinstance(xs, Tensor) or not hasattr(xs, "__iter__"):
        raise TypeError(f"{op}: takes a list of tensors, not one {type(xs).__name__}")
    if not (tensors := g.operands(*xs)):
        raise ValueError(f"{op}: the list is empty")
    return tensors


def equal_shapes(op: str, xs: tuple[Tensor, ...]) -> None:
    for x in xs:
        if x.shape != xs[0].shape:
            raise ValueError(f"{op}: the shapes {xs[0].shape} and {x.shape} must be equal")


def booleans(g: Tape, condition: Operand) -> Array:
    """A copy of a condition or mask, true wherever it is not zero."""
    return arrays.real(g.data_of(condition)).astype(bool)


def integers(op: str, what: str, values: Operand) -> Array:
    """A copy of ids, labels or lengths, which must be of an integer type."""
    try:
        array = None if isinstance(values, Tensor) else tracing.as_array(values)
    except ValueError:
        raise ValueError(f"{op}: the rows of {what}s differ in length; pad them") from None
    if array is None or (array.dtype.kind not in "iu" and array.size):
        found = "a Tensor" if array is None else array.dtype
        raise TypeError(f"{op}: each {what} must be an integer, but got {found}")
    return array.astype(np.intp, "C")


def ids_below(op: str, what: str, values: Any, count: int, mask: Array | None = None) -> Array:
    """A copy of ids in range(count). Any that `mask` omits may be anything; they become −1."""
    if type(values) in _ONE_ID and mask is None and type(count) is int and 0 <= values < count:
        return np.array(values, np.intp)  # for op-by-op loops
    ids = integers(op, what, values)
    if mask is not None and mask.shape != ids.shape:
        raise ValueError(f"{op}: the mask has shape {mask.shape} and the {what}s {ids.shape}")
    refuse = functools.partial(_refuse_id, op, what, count)
    if mask is None:
        return tracing.checked_ids(ids, count, refuse)
    return np.where(mask, tracing.checked_ids(np.where(mask, ids, 0), count, refuse), -1)


def _refuse_id(op: str, what: str, count: int, wrong: int) -> NoReturn:
    raise IndexError(f"{op}: {what} {wrong} is out of range: it must be from 0 to {count - 1}")


def require_lengths(op: str, T: int, lengths: Array) -> None:
    """A rule for `check_values`: each example of a batch has from 0 to T steps."""
    counts = integers(op, "length", lengths)
    if (wrong := counts[(counts < 0) | (counts > T)]).size:
        raise ValueError(f"{op}: lengths must be from 0 to the {T} steps of x, not {wrong[0]}")
