"""Shape rules that also hold for a size that is known only when a program runs.

Such a size is no `int`, so NumPy cannot take it, and comparing it ties the program to the answer.
So a rule compares sizes only where NumPy would otherwise raise. Code that merely saves work asks
`is_one` or `same`, which say no unless it is so at every size.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np

from tape.kernels import Array
from tape.tracing.trace import Shape, Symbol, Untraceable

Key = tuple[Any, ...]  # an index, with a slice as a triple and ARRAY in place of each array
ARRAY = "array"
Step = Callable[[list[Array], list[Array]], tuple[list[Array], list[Array]]]
_NOTHING = np.dtype([])  # entries that take no memory, for finding a result's shape


class Size(Symbol):
    """A traced whole number that may stand in a shape. Only an exported model has any."""

    __slots__ = ()

    def loop(
        self, step: Step, sequences: list[Array], state: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        """Run `outputs, state = step(entries, state)` along sequences of this length.

        Returns each output for all steps, and the last state. The Python of `step` runs once.
        """
        raise NotImplementedError


def is_size(n: object) -> TypeGuard[Size]:
    """Whether it is a size that is not known yet."""
    return issubclass(type(n), Size)


def sizes_in(x: object) -> list[Size]:
    """Those among nested tuples and lists."""
    if type(x) is tuple or type(x) is list:
        return [n for part in x if type(part) is not int for n in sizes_in(part)]
    return [x] if is_size(x) else []


def whole(n: Any) -> int:
    """`operator.index`, but that a `Size` stays one. To the type checker it is an `int`."""
    return n if is_size(n) else operator.index(n)  # type: ignore[return-value]


def is_one(n: object) -> bool:
    """Whether it is 1 at every size."""
    return not is_size(n) and n == 1


def same(a: Shape, b: Shape) -> bool:
    """Whether two shapes are equal at every size."""
    if len(a) != len(b):
        return False
    for m, n in zip(a, b, strict=True):
        if m is not n and (is_size(m) or is_size(n) or m != n):
            return False
    return True


def smaller(a: int, b: int) -> int:
    """`min`, without a comparison."""
    return np.minimum(a, b) if is_size(a) or is_size(b) else min(a, b)


def larger(a: int, b: int) -> int:
    """`max`, likewise."""
    return np.maximum(a, b) if is_size(a) or is_size(b) else max(a, b)


def common(*shapes: Shape) -> Shape:
    """`np.broadcast_shapes`."""
    try:
        return np.broadcast_shapes(*shapes)
    except Untraceable:
        result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, n in enumerate(shape, -len(shape)):
            if is_one(result[axis]):
                result[axis] = n
            elif not (is_one(n) or n == result[axis] or n == 1):
                if result[axis] != 1:
                    raise ValueError(f"the shapes {shapes} cannot be broadcast together")
                result[axis] = n
    return tuple(result)


def stretched(shape: Shape, wanted: Shape) -> Shape:
    """The shape that `np.broadcast_to` gives."""
    if not sizes_in((shape, wanted)):
        return np.broadcast_to(np.empty(shape, _NOTHING), wanted).shape
    pairs = zip(shape[::-1], wanted[::-1], strict=False)
    fits = len(shape) <= len(wanted) and all(is_one(m) or m == n or m == 1 for m, n in pairs)
    if not fits or any(n < 0 for n in wanted):
        raise ValueError(f"cannot broadcast shape {shape} to {wanted}")
    return wanted


def reshaped(shape: Shape, wanted: Shape) -> Shape:
    """The shape that `reshape` gives. A negative size stands for whatever is left."""
    if not sizes_in((shape, wanted)):
        return np.empty(shape, _NOTHING).reshape(wanted).shape
    size, given = math.prod(shape), [n for n in wanted if n >= 0]
    if len(given) == len(wanted) - 1 and (part := math.prod(given)) > 0:
        wanted = tuple(n if n >= 0 else size // part for n in wanted)
    if any(n < 0 for n in wanted) or math.prod(wanted) != size:
        raise ValueError(f"cannot reshape an array of shape {shape} into {wanted}")
    return wanted


def joined(shapes: Sequence[Shape], axis: int) -> Shape:
    """The shape that `np.concatenate` gives."""
    first = shapes[0]
    before, after = first[:axis], first[axis + 1 :]
    if any(len(x) != len(first) or x[:axis] != before or x[axis + 1 :] != after for x in shapes):
        raise ValueError("the shapes of arrays that are joined must agree on all other axes")
    return *before, sum(x[axis] for x in shapes), *after


def sliced(n: int, start: int | None, stop: int | None, step: int | None) -> tuple[int, int, int]:
    """The first place, the count and the step of a slice of n entries."""
    if (step := 1 if step is None else operator.index(step)) == 0:
        raise ValueError("slice step cannot be zero")

    def place(i: int) -> int:
        is_from_end = smaller(larger(-i, 0), 1)
        i += n * is_from_end
        return smaller(larger(i, 0), n) if step > 0 else smaller(larger(i, -1), n - 1)

    ends = (0, n) if step > 0 else (n - 1, -1)
    start, stop = (
        ends[0] if start is None else place(start),
        ends[1] if stop is None else place(stop),
    )
    span = stop - start if step > 0 else start - stop
    return start, (larger(span, 0) + abs(step) - 1) // abs(step), step


def axes_of_key(key: Key, arrays: Sequence[Any], ndim: int) -> list[tuple[int, Any]]:
    """Each part of an index with its axis. An array is itself, and a mask the ids that it picks.

    `...` becomes whole slices, and so do the axes that are left over.
    """
    rest, parts = iter(arrays), list[Any]()
    part: Any
    for part in key if any(part is Ellipsis for part in key) else (*key, ...):
        part = next(rest) if part is ARRAY else part
        parts += [*np.argwhere(part).T] if getattr(part, "dtype", None) == np.bool_ else [part]
    spare = ndim - sum(part is not None and part is not Ellipsis for part in parts)
    if spare < 0 or sum(part is Ellipsis for part in parts) > 1:
        raise IndexError(f"too many indices for an array of {ndim} axes")
    found, axis = [], 0
    for part in parts:
        for one in [(None, None, None)] * spare if part is Ellipsis else [part]:
            found.append((axis, one))
            axis += one is not None
    return found


def picks_stay(key: Key) -> bool:
    """Whether the axes of an index's arrays stay in place. They lead, if others stand between."""
    places = [i for i, part in enumerate(key) if part is ARRAY or type(part) is int]
    return not places or places[-1] - places[0] < len(places)


def indexed(shape: Shape, key: Key, arrays: Sequence[Any]) -> Shape:
    """The shape of x[key], where either has a `Size`."""
    if any(x.dtype.kind not in "biu" for x in arrays):
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    if any(x.dtype == bool and not x.shape for x in arrays):
        raise Untraceable("True or False as an index")
    parts = axes_of_key(key, arrays, len(shape))
    result, picks, at = list[int](), list[Shape](), None
    wholes = iter([n for x in arrays for n in (x.shape if x.dtype == bool else [None])])
    for axis, part in parts:
        if part is None or type(part) is tuple:
            result.append(1 if part is None else sliced(shape[axis], *part)[1])
            continue
        if type(part) is not int and (n := next(wholes)) is not None and n != shape[axis]:
            raise IndexError(f"a mask has {n} entries for axis {axis}, with size {shape[axis]}")
        if not isinstance(part, Symbol) and np.size(part):
            for i in int(np.min(part)), int(np.max(part)):
                if not -shape[axis] <= i < shape[axis]:
                    raise IndexError(
                        f"index {i} is out of bounds for axis {axis} with size {shape[axis]}"
                    )
        picks.append(np.shape(part))
        at = len(result) if at is None else at
    at = at if at is not None and picks_stay(key) else 0
    try:
        return *result[:at], *common((), *picks), *result[at:]
    except ValueError:
        raise IndexError(f"index arrays of shapes {picks} cannot be broadcast together") from None
