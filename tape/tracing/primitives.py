"""The primitives that NumPy's own functions come down to.

Inputs are arrays or symbols; all else is a hashable keyword. Reductions keep their axes. The inputs
of an entrywise primitive broadcast, and already have the dtypes that it computes in.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tape.kernels import Array, entrywise, rows
from tape.kernels.matmul import product
from tape.tracing import shapes
from tape.tracing.shapes import ARRAY as ARRAY
from tape.tracing.shapes import Key as Key
from tape.tracing.trace import Form, Primitive, Shape, Symbol, Untraceable, as_array

BOOL, INTEGER = np.dtype(bool), np.dtype(np.intp)
_NOTHING = np.dtype([])  # entries that take no memory, for finding a result's shape


def common_shape(inputs: tuple[Any, ...]) -> Shape:
    first, *others = [x.shape for x in inputs if x.shape] or [()]
    return first if all(shapes.same(first, x) for x in others) else shapes.common(first, *others)


@functools.cache
def of_ufunc(ufunc: np.ufunc) -> Primitive:
    """The entrywise primitive for any ufunc of one result."""

    def infer(*xs: Any) -> Form:
        return common_shape(xs), ufunc.resolve_dtypes((*[x.dtype for x in xs], None))[-1]

    return Primitive(ufunc.__name__, ufunc, infer, ufunc if ufunc in entrywise.ON_VECTORS else None)


where = Primitive("where", np.where, lambda *xs: (common_shape(xs), xs[1].dtype), np.where)
cast = Primitive("cast", lambda x, dtype: x.astype(dtype), lambda x, dtype: (x.shape, dtype))


def _broadcast(x: Array, shape: Shape) -> Any:
    try:
        return np.broadcast_to(x, shape)
    except Untraceable:  # x is plain, but a size is not
        return shapes.sizes_in(shape)[0].trace.apply(broadcast, [x], {"shape": shape})


def _transposed_form(x: Any, axes: Shape) -> Form:
    order = np.empty(tuple(range(len(x.shape)))).transpose(axes).shape  # NumPy checks the axes
    return tuple(x.shape[axis] for axis in order), x.dtype


reshape = Primitive(
    "reshape",
    lambda x, shape: x.reshape(shape),
    lambda x, shape: (shapes.reshaped(x.shape, shape), x.dtype),
)
transpose = Primitive("transpose", lambda x, axes: x.transpose(axes), _transposed_form)
broadcast = Primitive(
    "broadcast", _broadcast, lambda x, shape: (shapes.stretched(x.shape, shape), x.dtype)
)
concatenate = Primitive(
    "concatenate",
    lambda *xs, axis: np.concatenate(xs, axis),
    lambda *xs, axis: (shapes.joined([x.shape for x in xs], axis % len(xs[0].shape)), xs[0].dtype),
)


def changes_nothing(primitive: Primitive, inputs: Any, params: dict[str, Any]) -> bool:
    """Whether this call only gives an array the shape that it has."""
    return primitive in (reshape, broadcast) and shapes.same(inputs[0].shape, params["shape"])


def split_key(given: Any) -> tuple[Key, list[Any]]:
    """An index as a hashable key, and the arrays in it."""
    key: list[Any] = []
    arrays = []
    for part in given if isinstance(given, tuple) else (given,):
        if isinstance(part, slice):
            bounds = part.start, part.stop, part.step
            key.append(tuple(None if one is None else shapes.whole(one) for one in bounds))
        elif part is None or part is Ellipsis:
            key.append(part)
        elif issubclass(type(part), int | np.integer) and type(part) is not bool:
            key.append(int(part))
        else:
            array = as_array(part)
            if array.dtype == BOOL:  # the result's shape depends on its values
                array = np.asarray(array)
            key.append(ARRAY)
            arrays.append(
                array if array.dtype.kind in "biu" or array.size else array.astype(INTEGER)
            )
    return tuple(key), arrays


def joined_key(key: Key, arrays: Any) -> tuple[Any, ...]:
    """The index that `split_key` took apart."""
    rest = iter(arrays)
    return tuple(
        next(rest) if part is ARRAY else slice(*part) if type(part) is tuple else part
        for part in key
    )


def _index_form(x: Any, *arrays: Any, key: Key) -> Form:
    if shapes.sizes_in([x.shape, key, *[a.shape for a in arrays]]):
        return shapes.indexed(x.shape, key, arrays), x.dtype
    examples = [np.zeros(a.shape, a.dtype) if isinstance(a, Symbol) else a for a in arrays]
    return np.shape(np.empty(x.shape, _NOTHING)[joined_key(key, examples)]), x.dtype


index = Primitive("index", lambda x, *arrays, key: x[joined_key(key, arrays)], _index_form)


def updating(name: str, update: Callable[..., None]) -> Primitive:
    """A primitive that gives its first input with some change, which `update` makes in place."""

    def function(x: Array, *others: Array, **params: Any) -> Array:
        update(y := np.array(x, order="C"), *others, **params)
        return y

    return Primitive(name, function, lambda x, *_, **__: (x.shape, x.dtype), update=update)


# The values have the shape of x[key].
put = updating("put", lambda x, y, *arrays, key: operator.setitem(x, joined_key(key, arrays), y))
add_at = updating("add_at", lambda x, y, *arrays, key: rows.add_at(x, joined_key(key, arrays), y))


def _reduced(x: Array, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


sum = Primitive(
    "sum",
    lambda x, axes, dtype: np.add.reduce(x, axes, dtype, keepdims=True),
    lambda x, axes, dtype: (_reduced(x, axes), dtype),
)
max = Primitive(
    "max",
    lambda x, axes: np.maximum.reduce(x, axes, keepdims=True),
    lambda x, axes: (_reduced(x, axes), x.dtype),
)
argmax = Primitive(
    "argmax",
    lambda x, axis: x.argmax(axis, keepdims=True),
    lambda x, axis: (_reduced(x, (axis,)), INTEGER),
)
cumsum = Primitive("cumsum", lambda x, axis: x.cumsum(axis), lambda x, axis: (x.shape, x.dtype))


def _matmul_form(a: Array, b: Array) -> Form:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"matmul: the inner sizes of {a.shape} and {b.shape} differ")
    return (*shapes.common(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype


matmul = Primitive("matmul", product, _matmul_form)  # of matrices, or stacks of them
