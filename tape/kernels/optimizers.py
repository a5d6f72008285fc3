"""Each optimizer's update as one pass that also zeroes the gradient, and the passes of clipping.

The pass is written once, in `update_by`. An optimizer adds a *rule*: given a vector `d` of
gradients and the place `at` of their moments, it updates those, and returns what to subtract from
the weights. Its step `t` counts from 1. What it computes from numbers alone, the compiler moves out
of the loop.

An average that gets no gradient decays into the denormals, where a CPU can be a hundred times
slower. So gradients and averages are flushed to zero, and what is too small to square counts as 0.
An average that overflowed would stay infinite and stop its weight for good. So what is too large to
square is brought down to a bound.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from tape.kernels import Array
from tape.kernels.elementary import flushed
from tape.kernels.jit import addresses, inlined, kernel
from tape.kernels.vector import (
    Vector,
    by_dtype,
    copysign,
    lanes,
    load,
    load_whole,
    power,
    select,
    splat,
    sqrt,
    store,
    total,
)

Settings = tuple[float, ...]
Place = tuple[Array, int, int]  # all the moments, a row, and an index in it
Rule = Callable[[Vector, Place, float, int, Settings], Vector]


@functools.cache
def update_by(rule: Rule) -> Callable[..., None]:
    """The kernel that updates some `rows` of `weights` (R, n). A dense tensor is one row, or a few.

    `grads` (len(rows), n) are those rows' gradients, and `moments` (count, R, n) the averages.
    """
    change = inlined(rule)

    @kernel
    def update(
        weights: Array, grads: Array, moments: Array, rows: Array,
        shared: Settings, settings: Settings, t: int, lr: float,
    ) -> None:  # fmt: skip
        maximize, weight_decay, l1_decay, decoupled = shared
        shrink, weight_decay = (1 - lr * weight_decay, 0.0) if decoupled else (1.0, weight_decay)
        # Once the compiler knows this, a loop looks for the end of one array and not of each.
        if weights.shape[1] != grads.shape[1] or weights.shape[1] != moments.shape[2]:
            raise ValueError("the rows of weights, gradients and moments differ in length")
        for k, row in enumerate(rows):
            w, dw = weights[row], grads[k]
            for i in range(0, w.size, lanes(w)):
                value, d = load(w, i), load(dw, i)
                store(dw, i, 0)
                if (maximize != 0) | (weight_decay != 0) | (l1_decay != 0):
                    d = (-d if maximize else d) + l1_decay * _sign(value)
                    d = d + weight_decay * value if weight_decay else d
                if shrink != 1:
                    value = flushed(shrink * value)
                store(w, i, value - change(d, (moments, row, i), lr, t, settings))

    return update


@functools.cache
def unchecked(rule: Rule, dtype: DTypeLike, settings: int) -> Callable[..., None]:
    """An update's compiled code, for that many settings. See `addresses.unchecked`."""
    matrix, rows = np.empty((0, 0), dtype), np.empty(0, np.intp)
    examples = matrix, matrix, matrix[None], rows, (0.0,) * 4, (0.0,) * settings, 1, 0.0
    return addresses.unchecked(update_by(rule), *examples)


@inlined
def _sign(x: Vector) -> Vector:
    return select(x > 0, 1, select(x < 0, -1, 0))


@inlined
def _least_root(like: Vector) -> float:
    """A thousandth of this number's square is still normal. It is also the least eps."""
    return by_dtype(like, 1e-17, 1e-152)  # type: ignore[no-any-return]


@inlined
def _bounded(d: Vector, part: float) -> Vector:
    """d, flushed, and within a `part` of the range in which it has a square. Infinity becomes NaN.

    A step divides d by a root of its squares, so the bound hardly changes it.
    """
    d, bound = flushed(d), splat(d, part * by_dtype(d, 1e19, 1e154))
    return select(abs(d) > bound, copysign(bound, d) + 0 * d, d)


@inlined
def _moment(at: Place, k: int) -> Vector:
    moments, row, i = at
    return load(moments[k, row], i)


@inlined
def _stored(at: Place, k: int, value: Vector) -> Vector:
    moments, row, i = at
    store(moments[k, row], i, value)
    return value


@inlined
def _average(at: Place, k: int, keep: float, share: float, d: Vector) -> Vector:
    """m ← keep·m + share·d, for the moment number k."""
    return _stored(at, k, flushed(keep * _moment(at, k) + share * d))


@inlined
def _average_square(at: Place, k: int, keep: float, share: float, d: Vector) -> Vector:
    """v ← keep·v + share·d². Its root is what counts, so it is flushed much later than m."""
    d = select(abs(d) < _least_root(d), 0, d)
    mean = keep * _moment(at, k) + (share * d) * d
    return _stored(at, k, select(mean < by_dtype(d, 2e-38, 4e-308), 0, mean))


def sgd(d: Vector, at: Place, lr: float, t: int, settings: Settings) -> Vector:
    """With an exponent other than 1 this is Powerball."""
    momentum, dampening, nesterov, exponent = settings
    if exponent != 1:
        size = sqrt(abs(d)) if exponent == 0.5 else power(abs(d), splat(d, exponent))
        d = select(abs(d) > 0, copysign(size, d), d)
    d = flushed(d)
    if momentum:
        velocity = _average(at, 0, momentum, 1 - dampening if t > 1 else 1.0, d)
        d = d + momentum * velocity if nesterov else velocity
    return lr * d


def adagrad(d: Vector, at: Place, lr: float, t: int, settings: Settings) -> Vector:
    lr_decay, initial, eps = settings
    d = _bounded(d, 1e-3)  # room for a million squares
    squares = initial + _average_square(at, 0, 1.0, 1.0, d)
    return lr / (1 + (t - 1) * lr_decay) * (d / (sqrt(squares) + max(eps, _least_root(d))))


def rmsprop(d: Vector, at: Place, lr: float, t: int, settings: Settings) -> Vector:
    alpha, eps, momentum, centered = settings
    d = _bounded(d, 1.0)
    spread = _average_square(at, 0, alpha, 1 - alpha, d)
    if centered:
        mean = _average(at, -1, alpha, 1 - alpha, d)
        mean = select(abs(mean) < _least_root(d), 0, mean)
        spread = spread - mean * mean
        spread = select(spread < 0, 0, spread)  # rounding can take it below
    d = d / (sqrt(spread) + max(eps, _least_root(d)))
    if momentum:
        d = _average(at, 1, momentum, 1.0, d)
    return lr * d


def adadelta(d: Vector, at: Place, lr: float, t: int, settings: Settings) -> Vector:
    rho, eps = settings
    d, eps = _bounded(d, 1.0), max(eps, _least_root(d) ** 2)
    d = d * (sqrt(_moment(at, 1) + eps) / sqrt(_average_square(at, 0, rho, 1 - rho, d) + eps))
    _average_square(at, 1, rho, 1 - rho, d)
    return lr * d


def adam(d: Vector, at: Place, lr: float, t: int, settings: Settings) -> Vector:
    beta1, beta2, eps, amsgrad = settings
    lr, unbias = lr / (1 - beta1 ** float(t)), 1 / math.sqrt(1 - beta2 ** float(t))
    d = _bounded(d, 1.0)
    mean = _average(at, 0, beta1, 1 - beta1, d)
    square = _average_square(at, 1, beta2, 1 - beta2, d)
    if amsgrad:
        peak = _moment(at, 2)
        square = _stored(at, 2, select(peak > square, peak, square))
    return lr * (mean / (sqrt(square) * unbias + max(eps, _least_root(d))))  # type: ignore[no-any-return]


def sign_agreement(d: Vector, at: Place, lr: float, t: int, settings: Settings) -> Vector:
    """PowerSign and AddSign: one factor each for sign(d)·sign(m) = −1, 0 and +1."""
    beta, opposed, neutral, agreed = settings
    d = flushed(d)
    agreement = _sign(d) * _average(at, 0, beta, 1 - beta, d)
    return lr * select(agreement > 0, agreed, select(agreement < 0, opposed, neutral)) * d


@kernel
def sum_of_squares(x: Array, wide: Array) -> float:
    """In float64, where no float32 overflows or underflows. `wide` is a float64 workspace."""
    first = second = splat(wide, 0)
    for start in range(0, x.size, wide.size):
        part = x[start : start + wide.size]
        for i in range(part.size):
            wide[i] = part[i]
        wide[part.size :] = 0
        for i in range(0, part.size, 2 * lanes(wide)):
            a, b = load_whole(wide, i), load_whole(wide, i + lanes(wide))
            first, second = first + a * a, second + b * b
    return total(first + second)  # type: ignore[no-any-return]


@kernel
def scale(x: Array, factor: float) -> None:
    """The product is taken in float64, because the factor may be too small for float32."""
    for i in range(x.size):
        x[i] = np.float64(x[i]) * factor


@kernel
def clamp(x: Array, limit: float) -> int:
    """Bring each entry within ±limit, and count those that were outside. NaN stays."""
    count, bound = 0, by_dtype(x, np.float32(limit), limit)
    for i in range(x.size):
        value = x[i]
        count += abs(value) > bound
        x[i] = bound if value > bound else -bound if value < -bound else value
    return count
