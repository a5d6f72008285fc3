"""Softmax and its kin, along an axis (or a tuple of axes, or None for the whole array)."""

import math

import numpy as np

from tape.core import Operand, Tape, Tensor, arrays, op
from tape.kernels import Array
from tape.ops import checks
from tape.ops.checks import Axes
from tape.tracing import formula, normalizing


@formula
def _softmax_slope(y: Array, dy: Array, _: Array, weighted: Array, __: Array) -> Array:
    return y * (dy - weighted)  # type: ignore[no-any-return]


@op
def softmax(g: Tape, x: Operand, axis: Axes = -1) -> Tensor:
    """eˣ / Σ eˣ. dx = y ⊙ (dy − Σ y ⊙ dy). A row of only −inf gives zeros.

    Entries of +inf share all the weight equally.

    >>> Graph().softmax([[7, 7], [0, -np.inf]]).data.tolist()
    [[0.5, 0.5], [1.0, 0.0]]
    """
    (x,) = g.operands(x)
    axes = checks.some_axes("softmax", axis, x)
    y, _, mass = normalizing.softmax(x.array, axes)

    def backward(dy: Array) -> None:
        dx = normalizing.slope(_softmax_slope, y, dy, axes, mass, uses="weighted")
        x.accumulate(dx, fresh=True)

    result = g.record("softmax", y, (x,), backward)
    if axes == (x.ndim - 1,):
        result.logits = "softmax", x  # for a loss, since y may have been rounded to 0
    return result


@formula
def _log_softmax_slope(y: Array, dy: Array, plain: Array, _: Array, top: Array) -> Array:
    return np.where(top == -np.inf, 0, dy - np.exp(y) * plain)


@op
def log_softmax(g: Tape, x: Operand, axis: Axes = -1) -> Tensor:
    """x − ln Σ eˣ. dx = dy − softmax(x)·Σ dy. A row of only −inf stays so, with no gradient.

    >>> Graph().log_softmax([0, 200]).data.tolist()
    [-200.0, 0.0]
    """
    (x,) = g.operands(x)
    axes = checks.some_axes("log_softmax", axis, x)
    y, top, _ = normalizing.softmax(x.array, axes, log=True)

    def backward(dy: Array) -> None:
        dx = normalizing.slope(_log_softmax_slope, y, dy, axes, top, uses="plain")
        x.accumulate(dx, fresh=True)

    return g.record("log_softmax", y, (x,), backward)


_scaled = formula(lambda x, gain, shift: x * gain + shift)


@formula
def _norm_slope(y: Array, dy: Array, mean: Array, weighted_mean: Array, spread: Array) -> Array:
    return (dy - mean - y * weighted_mean) / spread  # type: ignore[no-any-return]


@op
def instance_norm(
    g: Tape, x: Operand, axis: Axes = -1, eps: float = 1e-5, weight: Operand | None = None,
    bias: Operand | None = None,
) -> Tensor:  # fmt: skip
    """(x − mean) / s, with s = √(variance + eps) and the variance divided by N.

    For that y, dx = (dy − mean(dy) − y·mean(y ⊙ dy)) / s. Given a `weight` or a `bias`, the result
    is y ⊙ weight + bias.

    >>> Graph().instance_norm([1, 5], eps=0).data.tolist()
    [-1.0, 1.0]
    """
    is_plain = weight is None and bias is None
    extras = () if is_plain else (1 if weight is None else weight, 0 if bias is None else bias)
    x, *affine = inputs = g.operands(x, *extras)
    axes = checks.some_axes("instance_norm", axis, x)
    if affine and checks.common_shape("instance_norm", *[one.shape for one in inputs]) != x.shape:
        raise ValueError(f"instance_norm: the weight and the bias must not outgrow x, {x.shape}")
    eps = checks.setting("instance_norm", "eps", eps, low=0)
    count = math.prod(x.shape[one] for one in axes)
    y, spread = normalizing.standardized(x.array, axes, eps)

    def backward(dy: Array) -> None:
        if affine:
            gain, shift = affine
            if gain.requires_grad:
                gain.accumulate(arrays.summed_to(y, gain.shape, dy), fresh=True)
            shift.accumulate(dy, broadcast=True)
            dy = _scaled(dy, gain.array, 0.0)
        x.accumulate(normalizing.slope(_norm_slope, y, dy, axes, spread, count), fresh=True)

    result = _scaled(y, *[one.array for one in affine]) if affine else y
    return g.record("instance_norm", result, inputs, backward)
