"""Copies and reductions, for the machine and for large arrays on the plain tape.

A reduction takes x (a, b, c) and reduces its middle axis into y (a, c). Most walk over *strips*, so
that one loop serves any axis. If c is 1, a strip is the b entries of one result, a vector at a
time, and its lanes are combined at the end. Otherwise it is a vector's width of the c columns, from
top to bottom, and each lane has a result of its own.
"""

import numpy as np

from tape.kernels import Array, Shape, rows
from tape.kernels.jit import inlined, kernel
from tape.kernels.vector import (
    Vector,
    gather,
    lanes,
    largest,
    load,
    load_or,
    prefetch,
    select,
    splat,
    store,
    store_first,
    total,
    widened,
)


@kernel
def convert(x: Array, y: Array) -> None:
    for i in range(y.size):
        y[i] = x[i]


@kernel
def copy(x: Array, y: Array) -> None:
    """For four axes, with any strides."""
    for i in range(y.shape[0]):
        for j in range(y.shape[1]):
            for k in range(y.shape[2]):
                for m in range(y.shape[3]):
                    y[i, j, k, m] = x[i, j, k, m]


@kernel
def transpose(x: Array, shape: Shape, x_steps: Shape, y_steps: Shape, y: Array) -> None:
    """Copy four axes by tiles, for flat x and y. x runs along the third axis, y along the last."""
    for i in range(shape[0]):
        for j in range(shape[1]):
            source, target = i * x_steps[0] + j * x_steps[1], i * y_steps[0] + j * y_steps[1]
            for top in range(0, shape[2], 32):
                for m in range(0, shape[3], lanes(x)):
                    for k in range(top, min(top + 32, shape[2])):
                        value = gather(x, source + k + m * x_steps[3], x_steps[3], shape[3] - m)
                        store_first(y, target + k * y_steps[2] + m, value, shape[3] - m)


@kernel
def take(table: Array, ids: Array, y: Array) -> bool:
    """y = table[ids], unless an id is out of range."""
    for i in range(len(ids)):
        if not -len(table) <= ids[i] < len(table):
            return False
        convert(table[ids[i]], y[i])
    return True


@inlined
def strip(x: Array, k: int) -> range:
    """The flat indices of the vectors in the strip of x (b, c) that starts at column k."""
    return range(k, x.size, lanes(x) if x.shape[1] <= 1 else x.shape[1])


@inlined
def store_strip(y: Array, k: int, j: int, value: Vector) -> None:
    store_first(y, j, value, lanes(y) if y.shape[1] == 1 else y.shape[1] - k)


@inlined
def fetch_next(x: Array, j: int) -> None:
    """Ask for the next strip's vector at this place, while there is arithmetic to do."""
    prefetch(x, j + (x.size if x.shape[1] == 1 else 2 * lanes(x)))


@inlined
def strip_total(x: Array, sums: Vector) -> Vector:
    """Each lane's result, from what it has added up along a strip."""
    return splat(sums, total(sums)) if x.shape[1] == 1 else sums


@inlined
def strip_max(x: Array, k: int) -> Vector:
    tops = nans = splat(x, -np.inf)
    for j in strip(x, k):  # two chains, each of one quick step
        value = load_or(x, j, -np.inf)
        tops, nans = select(value > tops, value, tops), select(value != value, value, nans)
    tops = select(nans != nans, nans, tops)
    return splat(x, largest(tops)) if x.shape[1] == 1 else tops


@inlined
def _term(x: Array, weights: Array | None, j: int, k: int) -> np.float64:
    return np.float64(x[j, k]) if weights is None else np.float64(x[j, k]) * weights[j, k]


@inlined
def _sum(x: Array, weights: Array | None, y: Array) -> None:
    """For one block. A wide one goes row by row, which is kinder to the cache in a single pass."""
    if x.shape[1] == 1:
        y[0] = rows.total(x, weights)
        return
    if x.shape[1] <= lanes(x):
        sums = widened(splat(x, 0))
        for j in strip(x, 0):
            terms = widened(load(x, j))
            sums += terms if weights is None else terms * widened(load(weights, j))
        store_first(y, 0, sums, len(y))
        return
    rows.fill(y, 0.0)
    whole = len(x) - len(x) % 4
    for j in range(0, whole, 4):  # which spares three in four of the writes
        for k in range(len(y)):
            first = _term(x, weights, j, k) + _term(x, weights, j + 1, k)
            y[k] += first + (_term(x, weights, j + 2, k) + _term(x, weights, j + 3, k))
    for j in range(whole, len(x)):
        for k in range(len(y)):
            y[k] += _term(x, weights, j, k)


@kernel
def sum(x: Array, y: Array) -> None:
    """y is float64."""
    for i in range(len(x)):
        _sum(x[i], None, y[i])


@kernel
def weighted_sum(x: Array, weights: Array, y: Array) -> None:
    for i in range(len(x)):
        _sum(x[i], weights[i], y[i])


@kernel
def max(x: Array, y: Array) -> None:
    for i in range(len(x)):
        for k in range(0, x.shape[2], lanes(x)):
            store(y[i], k, strip_max(x[i], k))


@kernel
def argmax(x: Array, y: Array) -> None:
    """The first largest entry, or the first NaN."""
    a, b, c = x.shape
    for i in range(a):
        for k in range(0, c, lanes(x)):
            tops = strip_max(x[i], k)
            if c == 1:
                j, top = 0, largest(tops)
                while j < b - 1 and x[i, j, 0] != top and x[i, j, 0] == x[i, j, 0]:
                    j += 1
                y[i, 0] = j
                continue
            first = widened(tops)
            for j in range(b - 1, -1, -1):
                value = load(x[i], j * c + k)
                first = select((value == tops) | (value != value), j, first)
            store_first(y[i], k, first, c - k)


@kernel
def cumsum(x: Array, reverse: bool, sums: Array, y: Array) -> None:
    """y is like x. `sums` (c,) is float64 scratch."""
    a, b, c = x.shape
    for i in range(a):
        steps = range(b - 1, -1, -1) if reverse else range(b)
        if c == 1:
            running = 0.0
            for j in steps:
                running += x[i, j, 0]
                y[i, j, 0] = running
            continue
        rows.fill(sums, 0.0)
        for j in steps:
            for k in range(c):
                sums[k] += x[i, j, k]
                y[i, j, k] = sums[k]
