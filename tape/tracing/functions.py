"""NumPy's ufuncs and functions on traced arrays, in terms of the primitives.

`FUNCTIONS` holds those that move or make entries; `reductions.py` has the others.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tape.kernels import Array
from tape.tracing import foreign, making, primitives, shapes
from tape.tracing.trace import Axis, Shape, Symbol, Untraceable, as_array, deepest

_PYTHON_TYPES: dict[str, Any] = {"b": primitives.BOOL, "i": int, "f": float}
# Python's arithmetic differs from NumPy's on booleans, large integers and negative powers.
_ON_NUMBERS: dict[Any, Any] = {np.add: operator.add, np.subtract: operator.sub}
_ON_NUMBERS |= {np.multiply: operator.mul, np.power: operator.pow, np.negative: operator.neg}
_ON_NUMBERS |= {np.divide: operator.truediv, np.floor_divide: operator.floordiv}
_ON_NUMBERS |= {np.remainder: operator.mod, np.invert: operator.invert}
_ON_NUMBERS |= {np.left_shift: operator.lshift, np.right_shift: operator.rshift}
_OTHER_OPERATORS: set[Any] = {np.abs, np.positive, np.bitwise_and, np.bitwise_or, np.bitwise_xor}
_OTHER_OPERATORS |= {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}
_SAME_AS: dict[Any, Any] = {np.bitwise_and: np.logical_and, np.bitwise_or: np.logical_or}
_SAME_AS |= {np.invert: np.logical_not}  # on booleans


def _is_number(x: Any) -> bool:
    return x.weak if isinstance(x, Symbol) else type(x) in (bool, int, float)


def cast(x: Any, dtype: Any) -> Any:
    """An array, number or symbol in this dtype."""
    if not isinstance(x, Symbol):
        x = x if _is_number(x) else as_array(x)
    if not isinstance(x, Symbol):
        return np.asarray(x, dtype)
    return x if x.dtype == dtype else primitives.cast(x, dtype=np.dtype(dtype))


def _typed(x: Any) -> Any:
    """What NumPy's promotion goes by: a dtype, or Python's own type for one of its numbers."""
    dtype = as_array(x).dtype if not isinstance(x, Symbol) else x.dtype
    return _PYTHON_TYPES[dtype.kind] if _is_number(x) else dtype


def result_type(*xs: Any) -> np.dtype[Any]:
    kinds = [_typed(x) if isinstance(x, Symbol | list | tuple) else x for x in xs]
    pairs = zip(xs, kinds, strict=True)
    return np.result_type(*[k() if isinstance(k, type) and k is not x else k for x, k in pairs])


def entrywise(ufunc: np.ufunc, *inputs: Any) -> Any:
    if all(map(_is_number, inputs)):
        return _on_numbers(ufunc, *inputs)
    if ufunc is np.float_power:
        ufunc, inputs = np.power, tuple(cast(x, np.float64) for x in inputs)
    if ufunc is np.power and type(inputs[1]) is int and inputs[1] == 2:
        ufunc, inputs = np.square, inputs[:1]
    *dtypes, result = ufunc.resolve_dtypes((*map(_typed, inputs), None))
    xs = [cast(x, dtype) for x, dtype in zip(inputs, dtypes, strict=True)]
    if ufunc is np.square:
        ufunc, xs = np.multiply, xs * 2
    return primitives.of_ufunc(_SAME_AS.get(ufunc, ufunc) if result.kind == "b" else ufunc)(*xs)


def masked(ufunc: np.ufunc, inputs: Any, mask: Any, others: Any) -> Any:
    """`ufunc(*inputs, where=mask)`. Where it is skipped, a zero must not make a slope NaN."""
    safe = [
        np.where(mask, x, 0.5) if _typed(x) in (np.float32, np.float64) and not _is_number(x) else x
        for x in inputs
    ]
    return np.where(mask, entrywise(ufunc, *safe), others)


def _on_numbers(ufunc: np.ufunc, *numbers: Any) -> Any:
    if (trace := deepest(numbers)) and not trace.runs_python:
        may_divide = ufunc is np.power and (isinstance(numbers[1], Symbol) or numbers[1] < 0)
        least = float if may_divide else int if ufunc in _ON_NUMBERS else bool
        y = entrywise(ufunc, *[as_array(cast(x, result_type(x, least))) for x in numbers])
        y.weak = ufunc in _ON_NUMBERS or ufunc in _OTHER_OPERATORS
        return y
    if ufunc is np.power and isinstance(numbers[1], Symbol):  # it may turn out negative
        if _typed(numbers[0]) is not float and _typed(numbers[1]) is not float:
            raise Untraceable("a whole number to its power, which may be whole or not")
        return foreign.call(math.pow, *numbers)
    if ufunc not in _ON_NUMBERS and ufunc not in _OTHER_OPERATORS:  # such as exp
        return foreign.call(ufunc, *numbers)  # whose result is NumPy's number, with a dtype
    return foreign.call(_ON_NUMBERS.get(ufunc) or (lambda *xs: ufunc(*xs).item()), *numbers)


def where(condition: Any, *sides: Any) -> Any:
    if not sides:
        return np.where(np.asarray(condition))
    dtype = result_type(*sides)
    return primitives.where(cast(condition, bool), *[cast(x, dtype) for x in sides])


def clip(
    a: Array, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Array:
    for function, *bounds in (np.maximum, a_min, min), (np.minimum, a_max, max):
        for bound in bounds:
            a = a if bound is None else function(a, bound)
    return a.copy()


def _sizes(given: Any) -> Shape:
    is_several = isinstance(given, tuple | list | range) or np.ndim(given)
    return tuple(map(shapes.whole, given if is_several else [given]))


def axes_of(x: Array, axis: Axis) -> Shape:
    """The axes that `axis` names, counted from the front; None names all."""
    axes = range(x.ndim) if axis is None else _sizes(axis)
    if not all(-x.ndim <= one < x.ndim for one in axes):
        raise np.exceptions.AxisError(f"axis {axis} is out of bounds for {x.ndim} axes")
    return tuple(one % x.ndim for one in axes)


def _like(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adding or dropping axes of size 1, as NumPy's own `function` does it."""

    def change(a: Array, *args: Any, **kwargs: Any) -> Array:
        others = [n for n in a.shape if not shapes.is_one(n)]
        example = np.empty([1 if shapes.is_one(n) else 0 for n in a.shape])
        found = function(example, *args, **kwargs).shape
        return a.reshape([n or others.pop(0) for n in found])

    return change


def squeeze(a: Array, axis: Axis = None) -> Array:
    axes = [i for i in axes_of(a, axis) if a.shape[i] == 1]
    if axis is not None and len(set(axes)) < len(axes_of(a, axis)):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return a.reshape([n for i, n in enumerate(a.shape) if i not in axes])


def reshaped(x: Any, shape: Any) -> Any:
    return primitives.reshape(x, shape=shapes.reshaped(x.shape, _sizes(shape)))


def transposed(x: Any, axes: Any) -> Any:
    return primitives.transpose(x, axes=axes_of(x, axes)[:: -1 if axes is None else 1])


def _reordering(function: Callable[..., Any]) -> Callable[..., Any]:
    """A change in the order of the axes, read off an array whose sizes are its axes' numbers."""
    return lambda a, *args, **kwargs: a.transpose(
        function(np.empty(tuple(range(a.ndim))), *args, **kwargs).shape
    )


def broadcast_to(array: Any, shape: Any) -> Any:
    y = array.as_view(primitives.broadcast(array, shape=_sizes(shape)))
    y.writable = False
    return y


def concatenate(arrays: Any, axis: Axis = 0) -> Array:
    xs = [as_array(x) if axis is not None else np.ravel(x) for x in arrays]
    dtype = np.result_type(*{x.dtype for x in xs})
    return primitives.concatenate(*[cast(x, dtype) for x in xs], axis=axes_of(xs[0], axis or 0)[0])


def stack(arrays: Any, axis: int = 0) -> Array:
    xs = [as_array(x) for x in arrays]
    if any(x.shape != xs[0].shape for x in xs):
        raise ValueError("all input arrays must have the same shape")
    return concatenate([np.expand_dims(x, axis) for x in xs], axis)


def _splitting(function: Callable[..., Any]) -> Callable[..., Any]:
    def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Any]:
        before = (slice(None),) * axes_of(ary, axis)[0]
        parts = function(np.arange(ary.shape[axis]), indices_or_sections)
        return [ary[(*before, slice(*(p[[0, -1]] + (0, 1) if len(p) else (0, 0))))] for p in parts]

    return split


def _moving(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that copies entries or puts zeros. On their numbers, it shows where each goes."""

    def move(x: Any, *args: Any, **kwargs: Any) -> Any:
        computes = np.any(kwargs.get("constant_values")) or kwargs.get("reflect_type") == "odd"
        if computes or kwargs.get("mode") not in _COPYING_MODES:
            raise Untraceable(f"np.{function.__name__} with these options")
        args = tuple(np.asarray(one) if isinstance(one, Symbol) else one for one in args)
        numbers = function(own := np.arange(1, x.size + 1).reshape(x.shape), *args, **kwargs)
        y = concatenate([np.zeros(1, x.dtype), x.ravel()])[numbers]
        return x.as_view(y) if np.may_share_memory(numbers, own) else y

    return move


_COPYING_MODES = None, "constant", "edge", "reflect", "symmetric", "wrap"


def pad(array: Array, pad_width: Any, mode: str = "constant", **options: Any) -> Any:
    if mode != "constant" or np.ndim(value := options.get("constant_values", 0)):
        return _moving(np.pad)(array, pad_width, mode=mode, **options)
    is_spelled_out = shapes.sizes_in(pad_width)  # as a pair for each axis
    widths = pad_width if is_spelled_out else np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    axes = [(low, n, high) for (low, high), n in zip(widths, array.shape, strict=True)]
    y = full_like(array, value, shape=[sum(sizes) for sizes in axes])
    y[tuple(slice(low, low + n) for low, n, _ in axes)] = array
    return y


def _diagonals(m: Array) -> Array:
    """How far each entry of a matrix is above the main diagonal. A vector is each row of one."""
    rows, columns = making.indices((m.shape[-2:][0], m.shape[-1]))
    return columns - rows


def flip(m: Array, axis: Axis = None) -> Array:
    return m[tuple(slice(None, None, -1 if i in axes_of(m, axis) else 1) for i in range(m.ndim))]


def take(a: Array, indices: Array, axis: int | None = None) -> Array:
    a, axis = (np.ravel(a), 0) if axis is None else (a, axes_of(a, axis)[0])
    key, arrays = primitives.split_key((*[slice(None)] * axis, indices))
    return primitives.index(a, *arrays, key=key)


def _along_axis(x: Array, indices: Array, axis: int) -> tuple[Any, ...]:
    key: list[Array] = making.indices(x.shape)
    key[axis] = indices
    return tuple(key)


def take_along_axis(arr: Array, indices: Array, axis: int = -1) -> Array:
    key, arrays = primitives.split_key(_along_axis(arr, indices, axis))
    return primitives.index(arr, *arrays, key=key)


def put_along_axis(arr: Array, indices: Array, values: Any, axis: int) -> None:
    arr[_along_axis(arr, indices, axis)] = values


def full_like(
    a: Any, fill_value: Any, dtype: DTypeLike | None = None, shape: Any = None, **_: Any
) -> Any:
    trace = deepest([a, fill_value])
    assert trace is not None
    value = cast(fill_value, a.dtype if dtype is None else dtype)
    shape = a.shape if shape is None else _sizes(shape)
    return trace.apply(primitives.broadcast, [value.copy()], {"shape": shape})


def _filled(value: int) -> Callable[..., Any]:
    return lambda a, dtype=None, **options: full_like(a, value, dtype, **options)


def round(a: Array, decimals: int = 0) -> Array:
    y = np.rint(a * 10.0**decimals) / 10.0**decimals if decimals else np.rint(a)
    return y.astype(a.dtype)


def _copy(a: Array, order: str = "K") -> Array:
    """An array, even of a number."""
    return a.reshape(a.shape).copy()


def diff(a: Array, n: int = 1, axis: int = -1) -> Array:
    for _ in range(n):
        x = np.moveaxis(a, axis, 0)
        a = np.moveaxis(x[1:] != x[:-1] if a.dtype == bool else x[1:] - x[:-1], 0, axis)
    return a


def _without_slope(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that gives ids or truths, which NumPy itself may work out."""
    return lambda *args, **options: foreign.call(functools.partial(function, **options), *args)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
    np.result_type: result_type,
    np.copy: _copy,
    np.where: where,
    np.clip: clip,
    np.round: round,
    np.around: round,
    np.reshape: lambda a, shape: a.reshape(shape),
    np.ravel: lambda a: a.reshape(-1),
    np.transpose: lambda a, axes=None: a.transpose(axes),
    np.broadcast_to: broadcast_to,
    np.broadcast_arrays: lambda *xs: [
        np.broadcast_to(x, shapes.common(*map(np.shape, xs))) for x in xs
    ],
    np.concatenate: concatenate,
    np.stack: stack,
    np.vstack: lambda xs: concatenate([np.atleast_2d(x) for x in xs]),
    np.hstack: lambda xs: concatenate([np.atleast_1d(x) for x in xs], int(np.ndim(xs[0]) > 1)),
    np.pad: pad,
    np.flip: flip,
    np.diff: diff,
    np.take: take,
    np.take_along_axis: take_along_axis,
    np.put_along_axis: put_along_axis,
    np.full_like: full_like,
    np.zeros_like: _filled(0),
    np.empty_like: _filled(0),
    np.ones_like: _filled(1),
    np.arange: making.arange,  # these three come here through `like=`
    np.full: lambda shape, fill_value, dtype=None, **_: making.full(shape, fill_value, dtype),
    np.ones: lambda shape, dtype=None, **_: making.full(shape, 1.0, dtype),
    np.tril: lambda m, k=0: np.where(_diagonals(m) <= k, m, np.zeros((), m.dtype)),
    np.triu: lambda m, k=0: np.where(_diagonals(m) >= k, m, np.zeros((), m.dtype)),
    np.squeeze: squeeze,
    **{f: _like(f) for f in (np.expand_dims, np.atleast_1d, np.atleast_2d)},
    **{f: _reordering(f) for f in (np.swapaxes, np.moveaxis)},
    **{f: _splitting(f) for f in (np.split, np.array_split)},
    **{f: _moving(f) for f in (np.roll, np.tile, np.repeat, np.diag, np.diagonal)},
    np.delete: _moving(np.delete),
    **{f: _without_slope(f) for f in (np.argsort, np.argpartition, np.searchsorted)},
    **{f: _without_slope(f) for f in (np.isclose, np.allclose)},
    np.sort: lambda a, axis=-1: take_along_axis(a, np.argsort(a, axis), axis),
}
