"""Each primitive on a whole batch of examples at once, which is all that `vmap` needs to know.

A rule takes the batch size, the primitive, its inputs and its keywords. At least one input is
batched, and the result is. The arrays may be plain, or belong to an outer trace.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tape.kernels import Array
from tape.tracing import foreign, making, moving, primitives
from tape.tracing.primitives import ARRAY, BOOL, Key
from tape.tracing.trace import DType, Form, Primitive, Shape

_ALL = None, None, None  # a slice, in a key


class Examples(NamedTuple):
    """One array for all examples; or if it `is_batched`, one for each, along its first axis."""

    array: Array
    is_batched: bool

    @property
    def shape(self) -> Shape:
        """Of one example."""
        return self.array.shape[self.is_batched :]

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    def stacked(self, size: int) -> Array:
        """One for each example, even if they are the same."""
        if self.is_batched:
            return self.array
        return primitives.broadcast(self.array, shape=(size, *self.shape))

    def aligned(self, ndim: int) -> Array:
        """So that it broadcasts against batches whose examples have `ndim` axes."""
        if not self.is_batched or len(self.shape) == ndim:
            return self.array
        ones = (1,) * (ndim - len(self.shape))
        return primitives.reshape(self.array, shape=(self.array.shape[0], *ones, *self.shape))

    def at(self, i: int) -> Array:
        return self.array[i, ...] if self.is_batched else self.array


def batched(
    size: int, primitive: Primitive, xs: Sequence[Examples], params: dict[str, Any]
) -> Array | list[Array] | None:
    """What the primitive gives for each example, stacked."""
    is_entrywise = primitive.formula is not None or isinstance(primitive.function, np.ufunc)
    rule = _entrywise if is_entrywise else _RULES.get(primitive, _one_by_one)
    return rule(size, primitive, *xs, **params)


def has_rule(primitive: Primitive) -> bool:
    return primitive.formula is not None or primitive in _RULES


def _entrywise(size: int, primitive: Primitive, *xs: Examples, **params: Any) -> Array:
    ndim = max(len(x.shape) for x in xs)
    return primitive(*[x.aligned(ndim) for x in xs], **params)


def _along(size: int, primitive: Primitive, *xs: Examples, axis: int, **params: Any) -> Array:
    return primitive(*[x.stacked(size) for x in xs], axis=axis + 1, **params)


def _reduce(size: int, primitive: Primitive, x: Examples, axes: Shape, **params: Any) -> Array:
    return primitive(x.array, axes=tuple(axis + 1 for axis in axes), **params)


def _transpose(size: int, primitive: Primitive, x: Examples, axes: Shape) -> Array:
    return primitive(x.array, axes=(0, *[axis + 1 for axis in axes]))


def _reshape(size: int, primitive: Primitive, x: Examples, shape: Shape) -> Array:
    return primitive(x.array, shape=(size, *shape))


def _broadcast(size: int, primitive: Primitive, x: Examples, shape: Shape) -> Array:
    return primitive(x.aligned(len(shape)), shape=(size, *shape))


def _matmul(size: int, primitive: Primitive, a: Examples, b: Examples) -> Array:
    """With a matrix that all examples share, it is one tall product."""
    if b.array.ndim == 2:
        return _rows_times(a.array, b.array)
    if a.array.ndim == 2:
        return _rows_times(b.array.swapaxes(-1, -2), a.array.T).swapaxes(-1, -2)
    return _entrywise(size, primitive, a, b)


def _rows_times(stack: Array, matrix: Array) -> Array:
    rows = stack.reshape(math.prod(stack.shape[:-1]), stack.shape[-1])
    return primitives.matmul(rows, matrix).reshape(*stack.shape[:-1], matrix.shape[1])


def located(
    size: int, x: Examples, ids: Sequence[Examples], key: Key
) -> tuple[Key, list[Array], Shape]:
    """An index into `x.array` that picks each example's `x[key]`, as a key and its arrays.

    The third result is the order of axes that puts the batch first in what it picks, and each
    example's axes after it. NumPy puts the axes of the index arrays where those stand if they are
    neighbours, and otherwise in front.
    """
    whole: Key = (_ALL,) * x.is_batched + key
    like = [making.full(i.shape, 0) if i.is_batched else i.array for i in ids]
    ndim = len(primitives.index.infer(x, *like, key=key)[0])
    order = list(range(ndim + 1))
    if not ids:
        return whole, [], tuple(order)
    width = max(1 if i.array.dtype == BOOL else len(i.shape) for i in ids)  # of the arrays' axes
    places = [at for at, part in enumerate(key) if part is ARRAY or type(part) is int]
    are_neighbours = places[-1] - places[0] < len(places)
    after = key[places[-1] + 1 :]
    before = ndim - width - len(after) if Ellipsis in key[: places[0]] else places[0]
    before *= are_neighbours
    arrays = [i.aligned(width) for i in ids]
    if not any(i.is_batched for i in ids):
        order.insert(0, order.pop(0 if are_neighbours else width))
    elif not x.is_batched:
        order.insert(0, order.pop(before))
    else:  # the number of the example is one more index array, in front
        whole, arrays = (ARRAY, *key), [making.arange(size).reshape(size, *(1,) * width), *arrays]
        order[1 : 1 + width + before] = order[1 + width :][:before] + order[1 : 1 + width]
    return whole, arrays, tuple(order)


def placed(values: Array, order: Shape) -> Array:
    """A batch of values, with its axes as in what the index from `located` picks."""
    return values.transpose(tuple(map(order.index, range(len(order)))))


def _index(size: int, primitive: Primitive, x: Examples, *ids: Examples, key: Key) -> Array:
    key, arrays, order = located(size, x, ids, key)
    return primitive(x.array, *arrays, key=key).transpose(order)


def _update(
    size: int, primitive: Primitive, x: Examples, values: Examples, *ids: Examples, key: Key
) -> Array:
    x = Examples(x.stacked(size), True)
    key, arrays, order = located(size, x, ids, key)
    return primitive(x.array, placed(values.stacked(size), order), *arrays, key=key)


def for_each(size: int, function: Callable[..., Any], flags: Sequence[bool]) -> Callable[..., Any]:
    """A function of plain arrays that calls `function` on each example. `flags` mark batches."""

    def loop(*arrays: Any) -> Array:
        xs = list(map(Examples, arrays, flags))
        return np.array([function(*[x.at(i) for x in xs]) for i in range(size)])

    loop.__name__ = getattr(function, "__name__", "Python")
    return loop


def _python(
    size: int, primitive: Primitive, *xs: Examples, function: Any, form: Form | None
) -> Array:
    loop = for_each(size, function, [x.is_batched for x in xs])
    form = form and ((size, *form[0]), form[1])
    return primitive(*[x.array for x in xs], function=loop, form=form)


def _one_by_one(size: int, primitive: Primitive, *xs: Examples, **params: Any) -> Any:
    """For a kernel, which we cannot look into."""
    ys: list[Any] = [primitive(*[x.at(i) for x in xs], **params) for i in range(size)]
    return list(map(np.stack, zip(*ys, strict=True))) if type(ys[0]) is list else np.stack(ys)


_RULES: dict[Primitive, Callable[..., Any]] = {
    **dict.fromkeys([primitives.cast, moving.in_range], _entrywise),
    **dict.fromkeys([primitives.concatenate, primitives.cumsum, primitives.argmax], _along),
    **dict.fromkeys([primitives.sum, primitives.max], _reduce),
    **dict.fromkeys([primitives.put, primitives.add_at], _update),
    primitives.transpose: _transpose,
    primitives.reshape: _reshape,
    primitives.broadcast: _broadcast,
    primitives.matmul: _matmul,
    primitives.index: _index,
    foreign.python: _python,
}
