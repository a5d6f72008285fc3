"""Softmax and its kin, along an axis (or a tuple of axes, or None for the whole array)."""

import math
from typing import Any, NamedTuple

import numpy as np

from tape import tracing
from tape.core import Operand, Tape, Tensor, op
from tape.kernels import Array
from tape.ops import checks
from tape.ops.checks import Axes


def total(x: Array, axes: tuple[int, ...], divisor: int = 1) -> Array:
    """A sum that keeps its axes and its dtype, added up in float64."""
    sums: Array = tracing.total(x, axes)
    return (sums if divisor == 1 else sums / divisor).astype(x.dtype, copy=False)


class Exponentials(NamedTuple):
    """The steps of a softmax. The last three have size 1 along its axes."""

    softmax: Array
    shifted: Array  # x − shift
    shift: Array  # the largest entry, so that nothing overflows
    mass: Array  # Σ exp(shifted)
    banned: Array  # the rows of only −inf, where shift is taken as 0 and mass as 1


def exponentials(x: Array, axes: tuple[int, ...]) -> Exponentials:
    top = x.max(axes, keepdims=True)
    banned = top == -np.inf
    shift = np.where(banned, 0, top).astype(x.dtype, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        shifted = x - shift
    shares = tracing.exp(shifted)
    mass = total(shares, axes) + banned
    return Exponentials(shares / mass, shifted, shift, mass, banned)


@op
def softmax(g: Tape, x: Operand, axis: Axes = -1) -> Tensor:
    """eˣ / Σ eˣ. dx = y ⊙ (dy − Σ y ⊙ dy). A row of only −inf gives zeros.

    >>> Graph().softmax([[7, 7], [0, -np.inf]]).data.tolist()
    [[0.5, 0.5], [1.0, 0.0]]
    """
    (x,) = g.operands(x)
    axes = checks.some_axes("softmax", axis, x)
    y = exponentials(x.data, axes).softmax

    def backward(dy: Array) -> None:
        x.accumulate(y * (dy - total(y * dy, axes)))

    return g.record("softmax", y, (x,), backward)


@op
def log_softmax(g: Tape, x: Operand, axis: Axes = -1) -> Tensor:
    """x − ln Σ eˣ. dx = dy − softmax(x)·Σ dy. A row of only −inf stays so, with no gradient.

    >>> Graph().log_softmax([0, 200]).data.tolist()
    [-200.0, 0.0]
    """
    (x,) = g.operands(x)
    axes = checks.some_axes("log_softmax", axis, x)
    probabilities, shifted, _, mass, banned = exponentials(x.data, axes)

    def backward(dy: Array) -> None:
        dy = np.where(banned, 0, dy)
        x.accumulate(dy - probabilities * total(dy, axes))

    return g.record("log_softmax", shifted - np.log(mass), (x,), backward)


@op
def instance_norm(g: Tape, x: Operand, axis: Axes = -1, eps: float = 1e-5) -> Tensor:
    """(x − mean) / s, with s = √(variance + eps) and the variance divided by N.

    dx = (dy − mean(dy) − y·mean(y ⊙ dy)) / s.

    >>> Graph().instance_norm([1, 5], eps=0).data.tolist()
    [-1.0, 1.0]
    """
    (x,) = g.operands(x)
    axes = checks.some_axes("instance_norm", axis, x)
    eps = checks.setting("instance_norm", "eps", eps, low=0)
    count = math.prod(x.shape[one] for one in axes)
    centred = x.data - x.data.mean(axes, np.float64, keepdims=True)
    scale: Any = 1.0
    if x.dtype == np.float64:  # no wider dtype holds its squares; a power of 2 scales exactly
        size = np.abs(centred).max(axes, keepdims=True) + math.sqrt(eps)
        scale = np.where(size > 1e100, 2.0**-600, np.where(size < 1e-100, 2.0**600, 1.0))
        centred = centred * scale
    spread = np.sqrt(total(centred * centred, axes, count) + eps * scale * scale)
    y, spread = (centred / spread).astype(x.dtype, copy=False), (spread / scale).astype(x.dtype)

    def backward(dy: Array) -> None:
        x.accumulate((dy - total(dy, axes, count) - y * total(y * dy, axes, count)) / spread)

    return g.record("instance_norm", y, (x,), backward)  # type: ignore[no-any-return]
