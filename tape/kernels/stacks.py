"""Products of stacks of matrices, which are read where they lie: transposed, sliced or broadcast.

A kernel takes each side as the flat run of memory that it spans, and its *steps*: in entries, along
the outer and the inner axis of the stack, down a column and across a row. It writes the matrices
from `first` to `last` of c (count, m, n), of which `inner` share each place on the outer axis.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tape.kernels import Array, Shape, threads
from tape.kernels.jit import Kernel, inlined, kernel
from tape.kernels.jit.codegen import DType
from tape.kernels.jit.denormals import flush_denormals, restore
from tape.kernels.tile import tiles, transpose_square
from tape.kernels.vector import (
    BYTES,
    entry,
    fits_one_register,
    keep_first,
    lanes,
    load,
    load_whole,
    splat,
    store,
    total,
)

_DEPTH, _PANELS = 256, 4  # of the block of the right side that is packed, and stays in the cache
_multiply_tile = tiles(((4, 4), (6, 4), (8, 3), (8, 2), (4, 1), (8, 1)), without=((4, 1), (6, 1)))


@inlined
def _pack(b: Array, at: int, down: int, across: int, depth: int, n: int, panel: Array) -> None:
    """Up to a vector's width of the `n` columns that start at `at`. Any others are zeros."""
    step = lanes(b)
    if across == 1:
        for p in range(depth):
            store(panel, p * step, keep_first(load(b, at + p * down), n))
    elif down == 1 and n >= step and depth >= step:
        for p in range(0, depth, step):  # the last square may overlap the one before
            start = min(p, depth - step)
            transpose_square(b, at + start, across, panel, start * step)
    else:
        for p in range(depth):
            store(panel, p * step, 0)
            for j in range(min(n, step)):
                panel[p, j] = entry(b, at + p * down + j * across)


@kernel
def _by_tiles(
    a: Array, b: Array, c: Array, scratch: Array, k: int, inner: int, a_outer: int, a_inner: int,
    a_down: int, a_across: int, b_outer: int, b_inner: int, b_down: int, b_across: int, first: int,
    last: int,
) -> None:  # fmt: skip
    (_, m, n), step, most = c.shape, lanes(c), _PANELS if fits_one_register() else 1
    gap, skip = (len(scratch) // step - 1) // _PANELS * step, -np.intp(scratch.ctypes.data) % BYTES
    panels = scratch[skip * step // BYTES :][: _PANELS * gap].reshape(_PANELS, gap // step, step)
    outer, place, before = first // inner, first % inner, flush_denormals()
    for number in range(first, last):
        left, right = outer * a_outer + place * a_inner, outer * b_outer + place * b_inner
        for start in range(0, k, panels.shape[1]):
            depth = min(panels.shape[1], k - start)
            for j in range(0, n, most * step):
                width, i = min((n - j + step - 1) // step, most), 0
                for w in range(width):
                    at = right + start * b_down + (j + w * step) * b_across
                    _pack(b, at, b_down, b_across, depth, n - j - w * step, panels[w])
                while i < m:
                    height = 8 if fits_one_register() and width < 4 else 6
                    height = min(m - i, 4 if m - i == 8 > height else height)
                    x = left + i * a_down + start * a_across, a_down, a_across
                    where = i, j, height, start > 0
                    _multiply_tile(width, a, x, panels, (0, gap, depth, 0), c[number], where)
                    i += height
        outer, place = (outer, place + 1) if place + 1 < inner else (outer + 1, 0)
    restore(before)


@kernel
def _by_dots(
    a: Array, b: Array, c: Array, _: Array, k: int, inner: int, a_outer: int, a_inner: int,
    a_down: int, a_across: int, b_outer: int, b_inner: int, b_down: int, b_across: int, first: int,
    last: int,
) -> None:  # fmt: skip
    """For one row on the left, if it and each column on the right are contiguous."""
    step, before = lanes(c), flush_denormals()
    whole = k - k % step
    for number in range(first, last):
        outer, place = number // inner, number % inner
        left, right = outer * a_outer + place * a_inner, outer * b_outer + place * b_inner
        tail = keep_first(load(a, left + whole), k - whole) if whole < k else splat(c, 0)
        for j in range(c.shape[2]):
            at, sums = right + j * b_across, splat(c, 0)
            for p in range(0, whole, step):
                sums += load_whole(a, left + p) * load_whole(b, at + p)
            if whole < k:
                sums += tail * keep_first(load(b, at + whole), k - whole)
            c[number, 0, j] = total(sums)
    restore(before)


@kernel
def _by_rows(
    a: Array, b: Array, c: Array, _: Array, k: int, inner: int, a_outer: int, a_inner: int,
    a_down: int, a_across: int, b_outer: int, b_inner: int, b_down: int, b_across: int, first: int,
    last: int,
) -> None:  # fmt: skip
    """For one row on the left, if each row on the right is contiguous."""
    n, step, before = c.shape[2], lanes(c), flush_denormals()
    for number in range(first, last):
        outer, place, y = number // inner, number % inner, c[number]
        left, right = outer * a_outer + place * a_inner, outer * b_outer + place * b_inner
        for start in range(0, k, 32):  # so that wide rows are read in a few long streams
            for j in range(0, n, 4 * step):
                s0 = s1 = s2 = s3 = splat(c, 0)
                for p in range(start, min(start + 32, k)):
                    x, at = entry(a, left + p * a_across), right + p * b_down + j
                    s0 += x * load(b, at)
                    if j + step < n:
                        s1 += x * load(b, at + step)
                    if j + 2 * step < n:
                        s2 += x * load(b, at + 2 * step)
                    if j + 3 * step < n:
                        s3 += x * load(b, at + 3 * step)
                for at, sums in (j, s0), (j + step, s1), (j + 2 * step, s2), (j + 3 * step, s3):
                    if at < n:
                        store(y, at, sums + load(y, at) if start else sums)
    restore(before)


class Route(NamedTuple):
    """The call `kernel(*sides, c, scratch, *numbers, first, last)`."""

    kernel: Kernel
    swaps: bool  # whether the sides change places, as a column is made as a row
    c: Shape
    scratch: int
    numbers: Shape


@functools.lru_cache(1024)
def route(a: Shape, a_steps: Shape, b: Shape, b_steps: Shape, dtype: DType) -> Route | None:
    """For two sides that are not empty. None if the axes of the stack do not merge into two."""
    axes = [(1, 0, 0)]  # each one's size, and the steps of both sides along it
    for axis in range(-3, -max(len(a), len(b)) - 1, -1):
        (size, left), (other, right) = (
            (shape[axis], steps[axis]) if -axis <= len(shape) and shape[axis] > 1 else (1, 0)
            for shape, steps in ((a, a_steps), (b, b_steps))
        )
        known, *steps = axes[-1]
        if known == 1:
            axes[-1] = max(size, other), left, right
        elif [left, right] == [known * step for step in steps]:
            axes[-1] = known * max(size, other), steps[0], steps[1]
        elif max(size, other) > 1:
            axes.append((max(size, other), left, right))
    if len(axes) > 2:
        return None
    inner, outer = [*axes, (1, 0, 0)][:2]
    (m, k), n = a[-2:], b[-1]
    lefts, rights = (outer[1], inner[1], *a_steps[-2:]), (outer[2], inner[2], *b_steps[-2:])
    if swaps := n == 1 < m:
        m, n, lefts, rights = n, m, *[(x[0], x[1], x[3], x[2]) for x in (rights, lefts)]
    function: Kernel = _by_tiles
    if m == 1 and k > 1 and lefts[3] == rights[2] == 1:
        function = _by_dots
    elif m == 1 and rights[3] == 1:
        function = _by_rows
    width = BYTES // dtype.itemsize
    depth = max(_DEPTH, _DEPTH * _PANELS * width // max(n, 2 * width))
    scratch = (_PANELS * -(-k // -(-k // depth)) + 1) * width  # with room to start on a cache line
    return Route(
        function, swaps, (outer[0] * inner[0], m, n), scratch, (k, inner[0], *lefts, *rights)
    )


def span(shape: Shape, steps: Shape) -> int:
    """How many entries lie from an array's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))


def product(a: Array, b: Array, out: Array | None) -> Array:
    """a @ b, for sides that are not empty. `out` is C-contiguous."""
    shape = _result(a.shape, b.shape)
    (left, a_steps), (right, b_steps) = _flat(a), _flat(b)
    if (how := route(a.shape, a_steps, b.shape, b_steps, a.dtype)) is None:
        a, b = (np.broadcast_to(x, shape[:-2] + x.shape[-2:]).copy() for x in (a, b))
        return product(a, b, out)
    y = np.empty(shape, a.dtype) if out is None else out
    arrays = *((right, left) if how.swaps else (left, right)), y.reshape(how.c)

    def multiply(first: int, last: int) -> None:
        how.kernel(*arrays, np.empty(how.scratch, y.dtype), *how.numbers, first, last)

    threads.split(multiply, how.c[0], work(a.shape, b.shape))
    return y


@functools.lru_cache(1024)
def _result(a: Shape, b: Shape) -> Shape:
    if a[-1] != b[-2]:
        raise ValueError(f"matmul: the inner sizes of {a} and {b} differ")
    return *np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1]


def work(a: Shape, b: Shape) -> int:
    """In multiply-adds. A thin matrix takes as long as one that fills a few vectors."""
    return math.prod(_result(a, b)[:-2]) * max(a[-2], 16) * max(a[-1], 16) * max(b[-1], 16)


def _flat(x: Array) -> tuple[Array, Shape]:
    steps, length = _layout(x.shape, x.strides, x.itemsize)
    if length < 0 or not x.flags.behaved:  # a read-only array would be compiled for again
        return _flat(x.copy())
    return as_strided(x, (length,), (x.itemsize,)) if length else x.ravel("K"), steps


@functools.lru_cache(1024)
def _layout(shape: Shape, strides: Shape, itemsize: int) -> tuple[Shape, int]:
    """The steps, and the `span`: 0 if the array fills it, and −1 if it must be copied."""
    steps = tuple(stride // itemsize * (n > 1) for n, stride in zip(shape, strides, strict=True))
    if any(
        n > 1 and (stride < 0 or stride % itemsize)
        for n, stride in zip(shape, strides, strict=True)
    ):
        return steps, -1
    filled = 1
    for step, size in sorted(zip(steps, shape, strict=True)):
        filled *= size if step == filled or size == 1 else 0
    return steps, 0 if filled else span(shape, steps)
