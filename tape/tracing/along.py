"""Work along some axes: a kernel on plain float arrays, and NumPy code on traced ones.

The axes come in order. Results keep them, with size 1.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from tape.kernels import Array, arrays, scans, threads
from tape.tracing.foreign import LARGE, SMALL, Launch, by_rows, empty, launch_parts
from tape.tracing.formulas import formula
from tape.tracing.moving import copied, dense
from tape.tracing.shapes import is_one, is_size, same
from tape.tracing.trace import Shape, runs_kernels

_FLOATS = np.dtype(np.float32), np.dtype(np.float64)
_MANY = 64 * SMALL  # entries, from which NumPy slows down on short rows and at some alignments
_empty = np.empty
_JOINS: dict[object, Callable[..., None]] = {
    arrays.sum: arrays.sum,
    arrays.weighted_sum: arrays.sum,
    arrays.max: arrays.max,
}


class Blocks(NamedTuple):
    """An array as a kernel sees it: the axes before those that it works along, those, the rest."""

    shape: Shape
    sizes: Shape  # of the three
    kept: Shape  # of a reduced result
    order: Shape | None  # of the axes, if they must move

    @staticmethod
    @functools.lru_cache(1024)
    def of(shape: Shape, axes: Shape, short: int = 0) -> "Blocks":
        """Many rows that are `short` become columns, which fill a vector."""
        axes = tuple(axis % len(shape) for axis in axes)
        others = [axis for axis in range(len(shape)) if axis not in axes]
        before = [axis for axis in others if not axes or axis < axes[-1]]
        if before and math.prod(shape[len(before) :]) <= short and math.prod(shape) > 16 * SMALL:
            before = []
        groups = before, axes, others[len(before) :]
        order = tuple(axis for group in groups for axis in group)
        sizes = tuple(math.prod(shape[axis] for axis in group) for group in groups)
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        return Blocks(shape, sizes, kept, None if order == tuple(sorted(order)) else order)

    def view(self, x: Array) -> Array:
        x = x if self.order is None else copied(x.transpose(self.order))
        return x.ravel().reshape(self.sizes)

    def restored(self, y: Array) -> Array:
        if self.order is None:
            return y.reshape(self.shape)
        moved = y.reshape([self.shape[axis] for axis in self.order])
        return copied(moved.transpose(np.argsort(self.order)))


def _reduced(kernel: Callable[..., None], axes: Shape, dtype: DTypeLike, *xs: Array) -> Array:
    blocks = Blocks.of(xs[0].shape, axes)
    y, views = _empty(blocks.sizes[::2], dtype), [*map(blocks.view, xs)]
    if len(y) > 1 or xs[0].size < LARGE or kernel not in _JOINS:
        by_rows(kernel, *views, y)
        return y.reshape(blocks.kept)
    return _in_parts(kernel, views, y).reshape(blocks.kept)


def _in_parts(kernel: Callable[..., None], views: list[Array], y: Array) -> Array:
    """Threads each reduce a part of the one block, into an array like y."""
    parts = {}

    def reduce(first: int, last: int) -> None:
        parts[first] = np.empty_like(y)
        kernel(*[x[0, first:last][None] for x in views], parts[first])

    threads.split(reduce, views[0].shape[1], views[0].size * threads.PER_ENTRY)
    if len(parts) > 1:  # whose results are reduced in turn
        _JOINS[kernel](np.stack([parts[first] for first in sorted(parts)], 1), parts[0])
    return parts[0]


def has_kernels(x: Array) -> bool:
    """Whether x is a plain array of floats."""
    return type(x) is ndarray and x.dtype in _FLOATS


def total(x: Array, axes: Shape, weights: Array | None = None) -> Array:
    """The sum of x, or of x ⊙ weights for an array like it, in float64."""
    if weights is None:
        if not has_kernels(x) or (x.size <= SMALL and len(axes) == x.ndim):
            return np.add.reduce(x, axes, np.float64, keepdims=True)
    elif not (has_kernels(x) and has_kernels(weights)):
        return total(x * weights, axes)
    if len(axes) > 1 and axes[-1] - axes[0] >= len(axes):  # one at a time, and none need move
        return total(total(x, axes[-1:], weights), axes[:-1])
    if weights is None:
        return _reduced(arrays.sum, axes, _FLOATS[1], x)
    return _reduced(arrays.weighted_sum, axes, _FLOATS[1], x, weights)


def summed_to(x: Array, shape: Shape, weights: Array | None = None) -> Array:
    """x or x ⊙ weights, summed over the axes along which this shape was broadcast."""
    is_same = x.shape == shape if type(x) is ndarray else same(x.shape, shape)
    if (is_same or x.ndim < len(shape)) and weights is None:
        return x
    new = x.ndim - len(shape)
    stretched = [i for i, size in enumerate(shape, new) if is_one(size) and not is_one(x.shape[i])]
    sums = total(x, (*range(new), *stretched), weights)
    return sums.reshape(sums.shape[new:]).astype(x.dtype)


_times = formula(lambda a, b: a * b)


def times(a: Array, b: Array, like: Array | None = None) -> Array:
    """a * b. For the gradient of an array `like`, a large one is `summed_to` that in one pass."""
    if not type(a) is type(b) is ndarray or a.size + b.size <= _MANY:
        return a * b
    if a.dtype != b.dtype or not has_kernels(a):
        return a * b
    if like is not None and like.size < b.size and a.shape == b.shape:
        return summed_to(a, like.shape, b)
    return _times(a, b)


def dot(a: Array, b: Array) -> Array:
    """Σ a ⊙ b over all axes. As in the kernel, the products too are in float64."""
    wide = a if has_kernels(a) else a.astype(np.float64)
    return total(wide, tuple(range(a.ndim)), b).astype(a.dtype).reshape(())


def divided_total(x: Array, axes: Shape, count: int = 1, weights: Array | None = None) -> Array:
    """`total` divided by a count, in the dtype of x."""
    sums = total(x, axes, weights)
    return (sums if type(count) is int and count == 1 else sums / count).astype(x.dtype, copy=False)


def largest(x: Array, axes: Shape) -> Array:
    """`x.max`, along axes that are not empty."""
    if type(x) is ndarray and x.size > SMALL and has_kernels(x):
        return _reduced(arrays.max, axes, x.dtype, x)
    return x.max(axes, keepdims=True)  # type: ignore[no-any-return]


def first_largest(x: Array, axis: int) -> Array:
    """`x.argmax`, likewise."""
    if axis < x.ndim - 1 and has_kernels(x) and x.size > SMALL:  # NumPy vectorises the last
        return _reduced(arrays.argmax, (axis,), np.intp, x)
    return x.argmax(axis, keepdims=True)  # type: ignore[no-any-return]


def running_total(x: Array, axis: int, reverse: bool = False) -> Array:
    """`x.cumsum`, or the same from the other end, added up in float64."""
    if not has_kernels(x):
        ends = (axis,) if reverse else ()
        return np.flip(np.flip(x, ends).cumsum(axis, np.float64), ends).astype(x.dtype)
    blocks, y = Blocks.of(x.shape, (axis,)), _empty(x.shape, x.dtype)

    def run(xs: Array, ys: Array) -> None:
        arrays.cumsum(xs, reverse, _empty(blocks.sizes[2]), ys)

    by_rows(run, blocks.view(x), y.reshape(blocks.sizes))
    return y


def running(update: Callable[..., Array], first: Array, *sequences: Array) -> Array:
    """`first`, and then `update(last, *entries)` for each step of sequences of unknown length."""

    def step(entries: list[Array], state: list[Array]) -> tuple[list[Array], list[Array]]:
        return state, [update(*state, *entries)]

    T: Any = sequences[0].shape[0]
    # Each step gives out the state that it takes, so one more is needed. Then no loop is empty.
    longer = [np.concatenate([x, np.zeros_like(x, shape=(1, *x.shape[1:]))]) for x in sequences]
    return T.loop(step, longer, [first])[0][0]  # type: ignore[no-any-return]


def running_largest(x: Array) -> Array:
    """The largest of x[0] to x[t], for each t. It may write to x."""
    if is_size(x.shape[0]):
        return running(np.maximum, np.full_like(x, -np.inf, shape=x.shape[1:]), x)[1:]
    for gap in (1 << power for power in range((len(x) - 1).bit_length())):
        x[gap:] = np.maximum(x[gap:], x[:-gap])
    return x


def scan(a: Array, b: Array, h: Array, reverse: bool = False) -> Array:
    """h, and then a[t] ⊙ h + b[t] for each t: T + 1 steps. In `reverse`, h is the last of them.

    a and b are (T, ...), and h is one step of that.
    """
    T, width = a.shape[0], h.size
    if is_size(T):
        order = np.s_[:: -1 if reverse else 1]
        return running(lambda h, a, b: a * h + b, h, a[order], b[order])[order]
    if not runs_kernels(a):
        steps = [h[None]]
        for t in reversed(range(T)) if reverse else range(T):
            steps.append(a[t : t + 1] * steps[-1] + b[t : t + 1])
        return np.concatenate(steps[::-1] if reverse else steps)
    given = [dense(x, b.dtype).ravel().reshape(T, width) for x in (a, b)]
    y = empty((T + 1, width), a)
    carry = np.full_like(y, h.ravel(), float, shape=width)

    def part(first: int, last: int) -> Launch:
        return (*given, int(reverse), carry, y, first, last), (carry, y)

    launch_parts(scans.scan, part, width, T * width * threads.PER_ENTRY, y, least=256)
    return y.reshape(T + 1, *h.shape)


def running_product(x: Array) -> Array:
    """1, and then the product of x[0] to x[t] for each t: T + 1 steps."""
    one = np.ones_like(x, shape=x.shape[1:])
    if runs_kernels(x):
        return scan(x, np.zeros_like(x), one)
    if is_size(x.shape[0]):
        return running(np.multiply, one, x)
    y = np.concatenate([one[None], x])
    for gap in (1 << power for power in range((len(x) - 1).bit_length())):  # in log T steps
        y = np.concatenate([y[:gap], y[gap:] * y[:-gap]])
    return y
