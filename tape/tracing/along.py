"""Work along some axes: a kernel on plain float arrays, and NumPy code on traced ones.

The axes come in order. Results keep them, with size 1.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy import ndarray

from tape.kernels import Array, arrays, normalization
from tape.tracing.fused import SMALL, by_rows, copied
from tape.tracing.trace import Shape

_FLOATS = np.dtype(np.float32), np.dtype(np.float64)
_SHORT = 12  # entries of a row, up to which a softmax or a norm repays transposing
_empty = np.empty


@functools.lru_cache(1024)
def _layout(shape: Shape, axes: Shape, short: int = 0) -> tuple[Shape, Shape, Shape | None]:
    """The shape as a kernel sees it, a result's shape, and any new order that the axes need.

    Many rows that are `short` become columns, which fill a vector.
    """
    axes = tuple(axis % len(shape) for axis in axes)
    others = [axis for axis in range(len(shape)) if axis not in axes]
    before = [axis for axis in others if not axes or axis < axes[-1]]
    if before and math.prod(shape[len(before) :]) <= short and math.prod(shape) > 16 * SMALL:
        before = []
    order = (*before, *axes, *others[len(before) :])
    groups = before, axes, others[len(before) :]
    blocks = tuple(math.prod(shape[axis] for axis in group) for group in groups)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return blocks, kept, None if order == tuple(sorted(order)) else order


def _blocks(x: Array, blocks: Shape, order: Shape | None) -> Array:
    return (x if order is None else copied(x.transpose(order))).ravel().reshape(blocks)


def _restored(y: Array, shape: Shape, order: Shape | None) -> Array:
    if order is None:
        return y.reshape(shape)
    return copied(y.reshape([shape[axis] for axis in order]).transpose(np.argsort(order)))


def _reduced(kernel: Any, axes: Shape, dtype: Any, x: Array, weights: Any = None) -> Array:
    blocks, kept, order = _layout(x.shape, axes)
    y = _empty(blocks[::2], dtype)
    if weights is None:
        kernel(_blocks(x, blocks, order), y)
    else:
        kernel(_blocks(x, blocks, order), _blocks(weights, blocks, order), y)
    return y.reshape(kept)


def has_kernels(x: Any) -> bool:
    """Whether x is a plain array of floats."""
    return type(x) is ndarray and x.dtype in _FLOATS


def total(x: Any, axes: Shape, weights: Any = None) -> Array:
    """The sum of x, or of x ⊙ weights for an array like it, in float64."""
    if weights is None:
        if not has_kernels(x) or (x.size <= SMALL and len(axes) == x.ndim):
            return np.add.reduce(x, axes, np.float64, keepdims=True)
    elif not (has_kernels(x) and has_kernels(weights)):
        return total(x * weights, axes)
    if len(axes) > 1 and axes[-1] - axes[0] >= len(axes):  # one at a time, and none need move
        return total(total(x, axes[-1:], weights), axes[:-1])
    kernel = arrays.sum if weights is None else arrays.weighted_sum
    return _reduced(kernel, axes, _FLOATS[1], x, weights)


def divided_total(x: Any, axes: Shape, count: int = 1, weights: Any = None) -> Array:
    """`total` divided by a count, in the dtype of x."""
    sums = total(x, axes, weights)
    return (sums if count == 1 else sums / count).astype(x.dtype, copy=False)


def largest(x: Any, axes: Shape) -> Array:
    """`x.max`, along axes that are not empty."""
    if x.size > SMALL and has_kernels(x):
        return _reduced(arrays.max, axes, x.dtype, x)
    return x.max(axes, keepdims=True)  # type: ignore[no-any-return]


def first_largest(x: Any, axis: int) -> Array:
    """`x.argmax`, likewise."""
    if x.size > SMALL and has_kernels(x) and axis < x.ndim - 1:  # NumPy vectorises the last
        return _reduced(arrays.argmax, (axis,), np.intp, x)
    return x.argmax(axis, keepdims=True)  # type: ignore[no-any-return]


def running_total(x: Any, axis: int, reverse: bool = False) -> Array:
    """`x.cumsum`, or the same from the other end, added up in float64."""
    if not has_kernels(x):
        ends = (axis,) if reverse else ()
        return np.flip(np.flip(x, ends).cumsum(axis, np.float64), ends).astype(x.dtype)  # type: ignore[no-any-return]
    blocks, _, _ = _layout(x.shape, (axis,))
    y = _empty(x.shape, x.dtype)
    arrays.cumsum(_blocks(x, blocks, None), reverse, _empty(blocks[2]), y.reshape(blocks))
    return y


def normalized(kernel: Any, x: Array, axes: Shape, setting: Any, count: int) -> list[Array]:
    """Run one of `kernels.normalization` on a plain array: y, and `count` reduced results."""
    blocks, kept, order = _layout(x.shape, axes, _SHORT)
    y, others = _empty(blocks, x.dtype), [_empty(blocks[::2], x.dtype) for _ in range(count)]
    by_rows(kernel, _blocks(x, blocks, order), setting, y, *others)
    return [_restored(y, x.shape, order), *[other.reshape(kept) for other in others]]


def normalized_slope(
    formula: Any, y: Any, dy: Any, axes: Shape, saved: Any, count: int = 1, uses: str = "both"
) -> Array:
    """formula(y, dy, Σ dy / count, Σ y ⊙ dy / count, saved), where `saved` is reduced too.

    If it `uses` only the "plain" sum or only the "weighted", the other may be anything.
    """
    if not (has_kernels(y) and has_kernels(dy) and y.dtype == dy.dtype):
        plain = saved if uses == "weighted" else divided_total(dy, axes, count)
        weighted = saved if uses == "plain" else divided_total(dy, axes, count, y)
        return formula(y, dy, plain, weighted, saved)  # type: ignore[no-any-return]
    blocks, _, order = _layout(y.shape, axes, _SHORT)
    dx, given = _empty(blocks, y.dtype), (_blocks(y, blocks, order), _blocks(dy, blocks, order))
    by_rows(normalization.slope(formula), *given, count, saved.reshape(blocks[::2]), dx)
    return _restored(dx, y.shape, order)
