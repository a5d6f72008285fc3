"""Softmax and standardisation along the middle axis of x (a, b, c), by the strips of `arrays`.

A strip stays in the cache for all its passes. y is like x, and the other results are (a, c).
A kernel does the columns from `first` to `last`, which are multiples of 16 or the end.
"""

import functools
from collections.abc import Callable

import numpy as np

from tape.kernels import Array, elementary
from tape.kernels.arrays import fetch_next, store_strip, strip, strip_max, strip_total
from tape.kernels.jit import inlined, kernel
from tape.kernels.vector import (
    Vector,
    by_dtype,
    keep_first,
    lanes,
    load,
    load_or,
    narrowed,
    prefetch,
    select,
    splat,
    sqrt,
    store,
    store_first,
    widened,
)

_CACHED = 2048  # entries


@inlined
def _shifted(x: Vector, shift: Vector) -> Vector:
    """x − shift, with ∞ − ∞ as 0."""
    return select(x == np.inf, 0, x - shift)


@inlined
def _of_strip(results: Array, k: int) -> Vector:
    """Each lane's entry of one block's reduced results."""
    return splat(results, results[0]) if len(results) == 1 else load(results, k)


@inlined
def _softmax(x: Array, k: int, log: bool, y: Array, tops: Array, masses: Array) -> None:
    """One strip of each block. A pass goes over all, so that none waits for the one before."""
    for i in range(len(x)):
        store(tops[i], k, strip_max(x[i], k))
    for i in range(len(x)):
        xs, ys, top = x[i], y[i], _of_strip(tops[i], k)
        shift, sums = select(top == -np.inf, 0, top), widened(splat(x, 0))
        ahead = x.size if x.shape[2] == 1 else 2 * lanes(x)
        for j in strip(xs, k):
            share = elementary.exp_negative(_shifted(load_or(xs, j, -np.inf), shift))
            sums += widened(share)
            prefetch(xs, j + ahead)
            prefetch(ys, j + ahead)
            if not log:
                store_strip(ys, k, j, share)
        store(masses[i], k, select(top == -np.inf, 1, narrowed(strip_total(xs, sums), x)))
    for i in range(len(x)):
        xs, ys, top, mass = x[i], y[i], _of_strip(tops[i], k), _of_strip(masses[i], k)
        shift, factor = select(top == -np.inf, 0, top), elementary.log(mass) if log else 1 / mass
        for j in strip(xs, k):
            value = _shifted(load(xs, j), shift) - factor if log else load(ys, j) * factor
            store_strip(ys, k, j, value)


@kernel
def softmax(
    x: Array, log: bool, y: Array, tops: Array, masses: Array, first: int, last: int
) -> None:
    """Or its logarithm. A mass is Σ exp(x − top), or 1 if the top is −inf."""
    for i in range(len(x)):
        for k in range(first, last, lanes(x)):
            _softmax(x[i : i + 1], k, log, y[i:], tops[i:], masses[i:])


@kernel
def softmax_of_rows(
    x: Array, log: bool, y: Array, tops: Array, masses: Array, first: int, last: int
) -> None:
    """The same if c is 1, which the compiler then knows, by as many rows as stay in the cache."""
    if x.shape[2] == 1 == tops.shape[1] == masses.shape[1] == y.shape[2]:
        count = 1 + _CACHED // (x.shape[1] + 1)
        for i in range(0, len(x), count):
            _softmax(x[i : i + count], 0, log, y[i:], tops[i:], masses[i:])


@inlined
def _moment(x: Array, k: int, centre: Vector, scale: Vector, squared: bool) -> Vector:
    """The mean of (x − centre)·scale or of its square, in float64."""
    sums = splat(centre, 0)
    for j in strip(x, k):
        terms = keep_first((widened(load(x, j)) - centre) * scale, x.size - j)
        sums += terms * terms if squared else terms
    return strip_total(x, sums) / len(x)


@inlined
def _safe_scale(x: Array, k: int, mean: Vector, eps: float) -> Vector:
    """A power of 2 that keeps the squares of (x − mean) within float64."""
    sizes = splat(mean, 0)
    for j in strip(x, k):
        sizes += keep_first(abs(widened(load(x, j)) - mean), x.size - j)
    size = strip_total(x, sizes) + np.sqrt(eps)
    return select(size > 1e100, 2.0**-600, select(size < 1e-100, 2.0**600, splat(mean, 1)))


@kernel
def standardize(x: Array, eps: float, y: Array, spreads: Array, first: int, last: int) -> None:
    """y = (x − mean) / spread, with spread = √(variance + eps)."""
    one = widened(splat(x, 1))
    for i in range(len(x)):
        xs, ys = x[i], y[i]
        for k in range(first, last, lanes(x)):
            mean, scale = _moment(xs, k, splat(one, 0), one, False), one
            if by_dtype(x, False, True):  # no wider dtype absorbs its rounding or its squares
                mean += _moment(xs, k, mean, one, False)
                scale = _safe_scale(xs, k, mean, eps)
            spread = sqrt(_moment(xs, k, mean, scale, True) + eps * scale * scale)
            inverse = 1 / spread
            for j in strip(xs, k):
                store_strip(ys, k, j, (widened(load(xs, j)) - mean) * scale * inverse)
                fetch_next(xs, j)
                fetch_next(ys, j)
            store_first(spreads[i], k, spread / scale, lanes(x))


@functools.cache
def slope(formula: Callable[..., Vector]) -> Callable[..., None]:
    """The kernel that writes dx = formula(y, dy, Σ dy / count, Σ y ⊙ dy / count, saved).

    The compiler drops a sum that the formula does not use.
    """

    def normalized_slope(
        y: Array, dy: Array, count: int, saved: Array, dx: Array, first: int, last: int
    ) -> None:
        for i in range(len(y)):
            ys, dys = y[i], dy[i]
            for k in range(first, last, lanes(y)):
                plain = weighted = widened(splat(y, 0))
                for j in strip(ys, k):
                    plain += widened(load(dys, j))
                    weighted += widened(load(dys, j) * load(ys, j))
                mean = narrowed(strip_total(ys, plain) * (1 / count), y)
                inner = narrowed(strip_total(ys, weighted) * (1 / count), y)
                kept = _of_strip(saved[i], k)
                for j in strip(ys, k):
                    value = formula(load(ys, j), load(dys, j), mean, inner, kept)
                    store_strip(dx[i], k, j, value)
                    fetch_next(ys, j)
                    fetch_next(dys, j)
                    fetch_next(dx[i], j)

    return kernel(normalized_slope)
