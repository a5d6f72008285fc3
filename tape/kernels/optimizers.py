"""Each optimizer's update as one pass that also zeroes the gradient, and the passes of clipping.

An update takes `weights` (R, n), the gradients `grads` (len(rows), n) of the `rows` to update, and
its running averages in `moments` (count, R, n). A dense tensor is one row, or a few. `step` counts
from 1, and `shared` is (lr, +1 to descend or −1 to ascend, weight_decay, l1_decay).

An average that gets no gradient decays into the denormals, where a CPU can be a hundred times
slower. So gradients and averages are flushed to zero, and what is too small to square counts as 0.
An average that overflowed would stay infinite and stop its weight for good. So what is too large to
square is brought down to a bound.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from tape.kernels import Array
from tape.kernels.elementary import flushed
from tape.kernels.jit import inlined, kernel
from tape.kernels.vector import (
    Vector,
    by_dtype,
    copysign,
    lanes,
    load,
    load_whole,
    select,
    splat,
    sqrt,
    store,
    total,
)

Settings = tuple[float, ...]


@functools.cache
def unchecked(update: Any, dtype: np.dtype[Any], settings: int) -> Callable[..., None]:
    """An update's compiled code, for that many settings. A call then runs no Python at all.

    It also skips Numba's look at the arguments, which takes longer than a small update. So the
    arrays must be of `dtype` (`rows` of intp), C-contiguous, aligned and writable.
    """
    matrix = np.empty((0, 0), dtype)
    sample = matrix, matrix, matrix[None], np.empty(0, np.intp), 1, (0.0,) * 4, (0.0,) * settings
    update(*sample)
    return update.get_overload(tuple(map(numba.typeof, sample)))  # type: ignore[no-any-return]


@inlined
def _sign(x: Vector) -> Vector:
    return select(x > 0, 1, select(x < 0, -1, 0))


@inlined
def _require_one_width(weights: Array, grads: Array, moments: Array) -> None:
    """Once the compiler knows this, a loop looks for the end of one array and not of each."""
    if weights.shape[1] != grads.shape[1] or weights.shape[1] != moments.shape[2]:
        raise ValueError("the rows of weights, gradients and moments differ in length")


@inlined
def _take(dw: Array, i: int, w: Vector, shared: Settings) -> Vector:
    """The gradient with its decay terms, leaving zeros in its place."""
    _, direction, weight_decay, l1_decay = shared
    d = load(dw, i)
    store(dw, i, 0)
    if (direction > 0) & (weight_decay == 0) & (l1_decay == 0):
        return d
    d = direction * d + l1_decay * _sign(w)
    return d + weight_decay * w if weight_decay else d


@inlined
def _least_root(like: Vector | Array) -> float:
    """A thousandth of this number's square is still normal. It is also the least eps."""
    return by_dtype(like, 1e-17, 1e-152)  # type: ignore[no-any-return]


@inlined
def _bounded(d: Vector, part: float) -> Vector:
    """d, within a `part` of the range in which it has a square. An infinity becomes NaN.

    A step divides d by a root of its squares, so the bound hardly changes it.
    """
    bound = splat(d, part * by_dtype(d, 1e19, 1e154))
    return select(abs(d) > bound, copysign(bound, d) + 0 * d, d)


@inlined
def _average(m: Array, i: int, keep: float, share: float, d: Vector) -> Vector:
    """m ← keep·m + share·d."""
    mean = flushed(keep * load(m, i) + share * d)
    store(m, i, mean)
    return mean


@inlined
def _average_square(v: Array, i: int, keep: float, share: float, d: Vector) -> Vector:
    """v ← keep·v + share·d². Its root is what counts, so it is flushed much later than m."""
    d = select(abs(d) < _least_root(d), 0, d)
    mean = keep * load(v, i) + (share * d) * d
    mean = select(mean < by_dtype(d, 2e-38, 4e-308), 0, mean)
    store(v, i, mean)
    return mean


@inlined
def _signed_power(d: Vector, power: float, dw: Array, i: int) -> Vector:
    """sign(d)·|d|^power. Vectors have no general power, so the lanes pass through `dw`."""
    if power == 0.5:
        return _sign(d) * sqrt(abs(d))
    store(dw, i, d)
    for j in range(i, min(i + lanes(dw), dw.size)):
        if abs(dw[j]) > 0:
            dw[j] = math.copysign(np.float64(abs(dw[j])) ** power, np.float64(dw[j]))
    d = load(dw, i)
    store(dw, i, 0)
    return d


@kernel
def sgd(
    weights: Array, grads: Array, moments: Array, rows: Array, step: int, shared: Settings,
    settings: Settings,
) -> None:  # fmt: skip
    """With a power other than 1 this is Powerball."""
    lr = shared[0]
    momentum, dampening, nesterov, power = settings
    share = 1 - dampening if step > 1 else 1.0
    _require_one_width(weights, grads, moments)
    for k, row in enumerate(rows):
        w, dw = weights[row], grads[k]
        for i in range(0, w.size, lanes(w)):
            value = load(w, i)
            d = _take(dw, i, value, shared)
            d = flushed(d if power == 1 else _signed_power(d, power, dw, i))
            if momentum:
                velocity = _average(moments[0, row], i, momentum, share, d)
                d = d + momentum * velocity if nesterov else velocity
            store(w, i, value - lr * d)


@kernel
def adagrad(
    weights: Array, grads: Array, moments: Array, rows: Array, step: int, shared: Settings,
    settings: Settings,
) -> None:  # fmt: skip
    lr_decay, initial, eps = settings
    lr, eps = shared[0] / (1 + (step - 1) * lr_decay), max(eps, _least_root(weights))
    _require_one_width(weights, grads, moments)
    for k, row in enumerate(rows):
        w, dw, v = weights[row], grads[k], moments[0, row]
        for i in range(0, w.size, lanes(w)):
            value = load(w, i)
            d = _bounded(flushed(_take(dw, i, value, shared)), 1e-3)  # room for a million squares
            squares = initial + _average_square(v, i, 1.0, 1.0, d)
            store(w, i, value - lr * (d / (sqrt(squares) + eps)))


@kernel
def rmsprop(
    weights: Array, grads: Array, moments: Array, rows: Array, step: int, shared: Settings,
    settings: Settings,
) -> None:  # fmt: skip
    alpha, eps, momentum, centered = settings
    lr, eps = shared[0], max(eps, _least_root(weights))
    _require_one_width(weights, grads, moments)
    for k, row in enumerate(rows):
        w, dw, v = weights[row], grads[k], moments[0, row]
        for i in range(0, w.size, lanes(w)):
            value = load(w, i)
            d = _bounded(flushed(_take(dw, i, value, shared)), 1.0)
            spread = _average_square(v, i, alpha, 1 - alpha, d)
            if centered:
                mean = _average(moments[-1, row], i, alpha, 1 - alpha, d)
                mean = select(abs(mean) < _least_root(w), 0, mean)
                spread = spread - mean * mean
                spread = select(spread < 0, 0, spread)  # rounding can take it below
            d = d / (sqrt(spread) + eps)
            if momentum:
                d = _average(moments[1, row], i, momentum, 1.0, d)
            store(w, i, value - lr * d)


@kernel
def adadelta(
    weights: Array, grads: Array, moments: Array, rows: Array, step: int, shared: Settings,
    settings: Settings,
) -> None:  # fmt: skip
    rho, eps = settings
    lr, eps = shared[0], max(eps, _least_root(weights) ** 2)
    _require_one_width(weights, grads, moments)
    for k, row in enumerate(rows):
        w, dw, v, u = weights[row], grads[k], moments[0, row], moments[1, row]
        for i in range(0, w.size, lanes(w)):
            value = load(w, i)
            d = _bounded(flushed(_take(dw, i, value, shared)), 1.0)
            d = d * (sqrt(load(u, i) + eps) / sqrt(_average_square(v, i, rho, 1 - rho, d) + eps))
            _average_square(u, i, rho, 1 - rho, d)
            store(w, i, value - lr * d)


@kernel
def adam(
    weights: Array, grads: Array, moments: Array, rows: Array, step: int, shared: Settings,
    settings: Settings,
) -> None:  # fmt: skip
    """With `decoupled` this is AdamW, whose decay shrinks the weight and skips the moments."""
    lr, direction, weight_decay, l1_decay = shared
    beta1, beta2, eps, amsgrad, decoupled = settings
    shrink = 1 - lr * weight_decay if decoupled else 1.0
    shared = lr, direction, 0.0 if decoupled else weight_decay, l1_decay
    lr, eps = lr / (1 - beta1 ** float(step)), max(eps, _least_root(weights))
    unbias = 1 / math.sqrt(1 - beta2 ** float(step))
    _require_one_width(weights, grads, moments)
    for k, row in enumerate(rows):
        w, dw, m, v = weights[row], grads[k], moments[0, row], moments[1, row]
        for i in range(0, w.size, lanes(w)):
            value = load(w, i)
            d = _bounded(flushed(_take(dw, i, value, shared)), 1.0)
            mean = _average(m, i, beta1, 1 - beta1, d)
            square = _average_square(v, i, beta2, 1 - beta2, d)
            if amsgrad:
                peak = load(moments[2, row], i)
                square = select(peak > square, peak, square)
                store(moments[2, row], i, square)
            if shrink != 1:
                value = flushed(shrink * value)
            store(w, i, value - lr * (mean / (sqrt(square) * unbias + eps)))


@kernel
def sign_agreement(
    weights: Array, grads: Array, moments: Array, rows: Array, step: int, shared: Settings,
    settings: Settings,
) -> None:  # fmt: skip
    """PowerSign and AddSign: one factor each for sign(d)·sign(m) = −1, 0 and +1."""
    lr = shared[0]
    beta, opposed, neutral, agreed = settings
    _require_one_width(weights, grads, moments)
    for k, row in enumerate(rows):
        w, dw, m = weights[row], grads[k], moments[0, row]
        for i in range(0, w.size, lanes(w)):
            value = load(w, i)
            d = flushed(_take(dw, i, value, shared))
            agreement = _sign(d) * _average(m, i, beta, 1 - beta, d)
            factor = select(agreement > 0, agreed, select(agreement < 0, opposed, neutral))
            store(w, i, value - lr * factor * d)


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
