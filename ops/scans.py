"""Ops in which each step along an axis builds on the one before."""

import numpy as np

from tape import tracing
from tape.core import Operand, Tape, Tensor, op
from tape.kernels import Array
from tape.ops import checks
from tape.tracing.normalizing import lowered


@op
def cumsum(g: Tape, x: Operand, axis: int) -> Tensor:
    """The running sum along an axis. dx is the running sum of dy from the other end.

    >>> Graph().cumsum([1, 2, 3], 0).data.tolist()
    [1.0, 3.0, 6.0]
    """
    (x,) = g.operands(x)
    axis = checks.one_axis("cumsum", axis, x.ndim)

    def backward(dy: Array) -> None:
        x.accumulate(tracing.running_total(dy, axis, reverse=True), fresh=True)

    return g.record("cumsum", tracing.running_total(x.array, axis), (x,), backward)


@op
def cumprod(g: Tape, x: Operand, axis: int) -> Tensor:
    """The running product along an axis, taken in float64.

    dx[t] = y[t−1] ⊙ r[t], where r[t] = dy[t] + x[t+1] ⊙ r[t+1]. Nothing is divided, so all
    derivatives hold where entries are 0.

    >>> Graph().cumprod([2, 3, 0, 4], 0).data.tolist()
    [2.0, 6.0, 0.0, 0.0]
    """
    (x,) = g.operands(x)
    axis = checks.one_axis("cumprod", axis, x.ndim)
    steps = x.array.swapaxes(0, axis).astype(np.float64, "C")
    products = tracing.running_product(steps)

    def backward(dy: Array) -> None:
        dx = products[:-1] * _from_the_end(steps, dy.swapaxes(0, axis).astype(np.float64, "C"))
        x.accumulate(dx.swapaxes(0, axis).astype(x.dtype, "C"), fresh=True)

    return g.record("cumprod", products[1:].swapaxes(0, axis).astype(x.dtype, "C"), (x,), backward)


@op
def linear_scan(g: Tape, a: Operand, b: Operand, h: Operand | None = None) -> Tensor:
    """Every h[t] = a[t] ⊙ h[t−1] + b[t], from `h` or zeros. a and b broadcast to (T, ...).

    db[t] = dy[t] + a[t+1] ⊙ db[t+1], and da[t] = db[t] ⊙ h[t−1].

    >>> Graph().linear_scan([2, 0, 2], [1, 5, 1], 10).data.tolist()
    [21.0, 5.0, 11.0]
    """
    a, b, *first = inputs = g.operands(a, b, *(() if h is None else (h,)))
    shape = checks.common_shape("linear_scan", a.shape, b.shape)
    if not shape or (
        first and checks.common_shape("linear_scan", first[0].shape, shape[1:]) != shape[1:]
    ):
        raise ValueError(
            f"linear_scan: a and b make the shape {shape}, which must be (time, ...), "
            "and h must fit one step of that"
        )
    gates = np.broadcast_to(a.array, shape)
    start = np.full_like(b.array, first[0].array if first else 0.0, shape=shape[1:])
    states = tracing.scan(gates, np.broadcast_to(b.array, shape), start)

    def backward(dy: Array) -> None:
        db = _from_the_end(gates, dy)
        if a.requires_grad:
            a.accumulate(tracing.times(db, states[:-1]), fresh=True, broadcast=True)
        if first and len(dy):
            first[0].accumulate(gates[0] * db[0], broadcast=True)
        b.accumulate(db, fresh=True, broadcast=True)

    return g.record("linear_scan", states[1:], inputs, backward)


def _from_the_end(a: Array, dy: Array) -> Array:
    """db[t] = dy[t] + a[t+1] ⊙ db[t+1], which is the same scan the other way."""
    return tracing.scan(a[1:], dy[:-1], dy[-1, ...], reverse=True) if len(dy) else dy.copy()


@op
def logcumsumexp(g: Tape, x: Operand, axis: int) -> Tensor:
    """ln of the running sum of eˣ, without overflow. dx[s] = Σ over t ≥ s of e^(x[s] − y[t])·dy[t].

    While all entries so far are −inf, so is y, and they get no gradient.

    >>> Graph().logcumsumexp([-np.inf, 1000, 0], 0).data.tolist()
    [-inf, 1000.0, 1000.0]
    """
    (x,) = g.operands(x)
    axis = checks.one_axis("logcumsumexp", axis, x.ndim)
    steps, most = tracing.copied(x.array.swapaxes(0, axis)), float(np.finfo(x.dtype).max)
    top = tracing.running_largest(np.maximum(steps, -most))  # by which each step's sum is divided
    with np.errstate(all="ignore"):
        shares = tracing.exp(lowered(steps, top))
        fading = tracing.exp(lowered(np.concatenate([top[:1], top[:-1]]), top))
        mass = tracing.scan(fading, shares, np.zeros_like(shares, shape=shares.shape[1:]))[1:]
        y = top + np.log(mass)

    def backward(dy: Array) -> None:
        dmass = dy.swapaxes(0, axis) / np.maximum(mass, 0.5)  # the mass is 0, or at least 1
        dshares = _from_the_end(fading, dmass)
        x.accumulate(tracing.copied((dshares * shares).swapaxes(0, axis)), fresh=True)

    return g.record("logcumsumexp", tracing.copied(y.swapaxes(0, axis)), (x,), backward)
