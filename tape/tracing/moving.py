"""Copying and picking entries, on plain and traced arrays alike."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy import ndarray

from tape.kernels import Array, rows, threads
from tape.kernels.arrays import transpose
from tape.tracing import making, primitives, shapes
from tape.tracing.foreign import LARGE, SMALL, by_rows
from tape.tracing.formulas import where
from tape.tracing.trace import DType, Primitive, Shape, Symbol, deepest


def _assigned(y: Array, x: Array) -> Array:
    """y, after y[...] = x for a plain array of as many axes."""
    by_rows(np.copyto, y, x)
    return y


def filled(like: Array, values: Array) -> Array:
    """`np.full_like`, for values of as many axes."""
    if not type(like) is type(values) is ndarray or like.size < LARGE:
        return np.full_like(like, values)
    return _assigned(np.empty(like.shape, like.dtype), values)


def joined(xs: Sequence[Array], axis: int) -> Array:
    """`np.concatenate`, for arrays of one dtype."""
    if type(xs[0]) is not ndarray or xs[0].size < LARGE // 8 or deepest(xs) is not None:
        return np.concatenate(xs, axis)
    return _joined_on_threads(xs, axis)


def _joined_on_threads(xs: Sequence[Array], axis: int) -> Array:
    before, after = xs[0].shape[:axis], xs[0].shape[axis + 1 :]
    if any(x.ndim != xs[0].ndim or x.shape[:axis] != before for x in xs):
        raise ValueError("the shapes of arrays that are joined must agree on all other axes")
    ends = [0, *itertools.accumulate(x.shape[axis] for x in xs)]
    y = np.empty((*before, ends[-1], *after), xs[0].dtype)

    def join(i: int, j: int) -> None:
        if axis:
            np.concatenate([x[i:j] for x in xs], axis, y[i:j])
        else:
            np.concatenate(xs[i:j], 0, y[ends[i] : ends[j]])

    threads.split(join, len(y) if axis else len(xs), y.size * threads.PER_ENTRY)
    return y


def padded(x: Array, shape: Shape, inside: tuple[Any, ...], value: Array) -> Array:
    """An array that has x at these slices, one for each axis, and `value` around it."""
    if not type(x) is type(value) is ndarray or x.size <= 16 * SMALL:
        y = np.full_like(value, value, shape=shape)
        y[inside] = x
        return y
    y = np.empty(shape, x.dtype)
    for axis in range(x.ndim):
        lines = y.swapaxes(0, axis)
        lines[: inside[axis].start] = lines[inside[axis].stop :] = value
    _assigned(y[inside], x)
    return y


def copied(x: Array) -> Array:
    """`x.copy()`, which for a large transposed array would miss the cache at every entry."""
    if type(x) is not ndarray or x.size <= 16 * SMALL:
        return x.copy()
    y, view = np.empty(x.shape, x.dtype), x.squeeze()
    if not 2 <= view.ndim <= 4 or view.strides[-1] == x.itemsize:
        return _assigned(y, x)
    order = np.argsort(view.strides)[::-1]
    if order[-1] == view.ndim - 1 or not (dense := view.transpose(order)).flags.c_contiguous:
        return _assigned(y, x)
    padding = (None,) * (4 - view.ndim)
    views = [np.moveaxis(one, order[-1], -2)[padding] for one in (view, y.squeeze())]
    x_steps, y_steps = (tuple(stride // x.itemsize for stride in one.strides) for one in views)
    transpose(dense.ravel(), views[0].shape, x_steps, y_steps, y.ravel())
    return y


def dense(x: Array, dtype: DType) -> Array:
    """For a kernel: contiguous, and not read-only, for which it would be compiled again."""
    return x.astype(dtype, "C", copy=type(x) is ndarray and not x.flags.carray)


def picked(x: Array, key: Any) -> Array:
    """A copy of x[key]."""
    if type(key) is int or type(key) is slice or type(x) is not ndarray:
        return x[key].copy()  # type: ignore[no-any-return]
    if x.size > 16 * SMALL and x.flags.carray and (found := rows.along_one_axis(x.shape, key)):
        blocks, ids, shape = found
        return x.reshape(blocks).take(ids, 1).reshape(shape)
    y = x[key]
    return y if y.base is None and y.flags.carray else y.copy()  # type: ignore[no-any-return]


def take_rows(table: Array, ids: Array) -> Array:
    """A copy of table[ids]. NumPy would not tell us of traced ids into a plain table."""
    if not type(table) is type(ids) is ndarray:
        return primitives.index(table, ids, key=(primitives.ARRAY,))
    size = ids.size * max(table.size // (len(table) or 1), 4) if ids.ndim else 0
    if (
        size < LARGE
        or not table.flags.c_contiguous
        or not rows.all_below(flat := ids.astype(np.intp).ravel(), len(table))
    ):
        return table.take(ids, 0)
    y = np.empty((len(flat), *table.shape[1:]), table.dtype)
    work = size * threads.PER_ENTRY
    threads.split(lambda i, j: table.take(flat[i:j], 0, y[i:j], "clip"), len(y), work)
    return y.reshape(ids.shape + y.shape[1:])


def add_at(out: Array, ids: Array, values: Array) -> None:
    """out[ids] += values, where a row that is picked several times gets every share."""
    (rows.add_at if type(out) is ndarray else np.add.at)(out, ids, values)


def scattered(values: Array, ids: Array, size: int, repeats: int) -> Array:
    """Zeros, with each value added at its id. The ids are in range; none comes more often."""
    y = np.zeros_like(values, shape=size)
    if type(y) is type(ids) is ndarray and values.size > SMALL and repeats <= rows.LONG:
        rows.add_rows(y.reshape(size, 1), ids.ravel(), dense(values, y.dtype).reshape(-1, 1))
    else:
        add_at(y, ids, values)
    return y


def one_hot(ids: Array, classes: int, dtype: DType) -> Array:
    """A 1 at each id, and 0 elsewhere. The row of an id of −1 is all 0."""
    if not (type(ids) is ndarray and type(classes) is int) or ids.size * classes <= SMALL:
        return (ids[..., None] == making.arange(classes)).astype(dtype)  # type: ignore[no-any-return]
    y = np.zeros((*ids.shape, classes), dtype)
    y.reshape(-1, classes)[np.arange(ids.size), ids.ravel()] = ids.ravel() >= 0
    return y


def last_picks(x: Array, key: Any) -> Array:
    """x[key], with 0 for each pick of an entry that is picked again later."""
    _, ids = primitives.split_key(key)
    if all(one.dtype == bool for one in ids):
        return x[key]  # type: ignore[no-any-return]
    parts = key if type(key) is tuple else (key,)
    reach = x.ndim if deepest(ids) else rows.axes_reached(parts, x.ndim)
    last = np.zeros_like(x, np.intp, shape=x.shape[:reach] + (1,) * (x.ndim - reach))
    picks = np.arange(last[key].size).reshape(last[key].shape)
    last[key] = picks
    return where(last[key] == picks, x[key], 0.0)


def at_most(count: Any, bound: int) -> int:
    """A size from 0 to `bound`. A traced one is not known yet, and so takes all the room."""
    return (
        bound if isinstance(count, Symbol) else shapes.larger(shapes.smaller(int(count), bound), 0)
    )


def _in_range(ids: Array, count: int, refuse: Callable[[int], NoReturn]) -> Array:
    if not rows.all_below(ids.ravel(), count):
        refuse(ids[(ids < 0) | (ids >= count)][0])
    return ids


in_range = Primitive("in_range", _in_range, lambda x, **_: (x.shape, x.dtype), effect=True)


def checked_ids(ids: Array, count: int, refuse: Callable[[int], NoReturn]) -> Array:
    """The ids, if all are in range(count). Otherwise `refuse` gets the first that is not."""
    if type(ids) is ndarray and type(count) is int:
        return _in_range(ids, count, refuse)
    if shapes.is_size(count) and type(ids) is ndarray:
        ids = np.zeros_like(count, ids.dtype) + ids  # traced, so that the check waits for the size
    return in_range(ids, count=count, refuse=refuse)
