"""Reductions. `axis` is an axis, a tuple of them, or None for all. Sums are taken in float64."""

import math

import numpy as np

from tape import tracing
from tape.core import Operand, Tape, Tensor, op
from tape.kernels import Array
from tape.ops import checks
from tape.ops.checks import Axes
from tape.ops.normalization import shares, total


def _shaped(y: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    return y if keepdims else y.squeeze(axes)


@op
def sum(g: Tape, x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum. Every entry gets the dy of its sum.

    >>> Graph().sum([[1, 2], [3, 4]], axis=0).data.tolist()
    [4.0, 6.0]
    """
    (x,) = g.operands(x)
    axes = checks.some_axes("sum", axis, x, may_be_empty=True)
    y = total(x.data, axes)

    def backward(dy: Array) -> None:
        x.accumulate(np.full_like(x.data, dy.reshape(y.shape)), fresh=True)

    return g.record("sum", _shaped(y, axes, keepdims), (x,), backward)


@op
def mean(g: Tape, x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean of N entries. Each gets dy / N.

    >>> Graph().mean([[1, 2], [3, 4]]).item()
    2.5
    """
    (x,) = g.operands(x)
    axes = checks.some_axes("mean", axis, x)
    count = math.prod(x.shape[one] for one in axes)
    y = total(x.data, axes, count)

    def backward(dy: Array) -> None:
        x.accumulate(np.full_like(x.data, dy.reshape(y.shape) / count), fresh=True)

    return g.record("mean", _shaped(y, axes, keepdims), (x,), backward)


@op
def max(g: Tape, x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest entry, which gets all of dy. In a tie, the first does.

    >>> Graph().max([[1, 5], [3, 4]], axis=1).data.tolist()
    [5.0, 4.0]
    """
    (x,) = g.operands(x)
    axes = checks.some_axes("max", axis, x)
    y = tracing.largest(x.data, axes)

    def backward(dy: Array) -> None:
        together = range(axes[-1] + 1 - len(axes), axes[-1] + 1) if axes else range(0)
        moved = np.moveaxis(x.data, axes, together) if len(axes) > 1 else x.data
        before, after = moved.shape[: together.start], moved.shape[together.stop :]
        places = np.arange(math.prod(x.shape[one] for one in axes)).reshape(-1, *[1] * len(after))
        winners = tracing.first_largest(moved.reshape(*before, len(places), *after), len(before))
        dx = tracing.where(winners == places, dy.reshape(winners.shape), 0.0).reshape(moved.shape)
        x.accumulate(np.moveaxis(dx, together, axes).copy() if len(axes) > 1 else dx, fresh=True)

    return g.record("max", _shaped(y, axes, keepdims), (x,), backward)


@op
def logsumexp(g: Tape, x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """ln Σ eˣ, without overflow. dx = softmax(x)·dy. All −inf gives −inf, and no gradient.

    >>> Graph().logsumexp([1000, -np.inf]).item()
    1000.0
    """
    (x,) = g.operands(x)
    axes = checks.some_axes("logsumexp", axis, x)
    softmax, top, mass = shares(x.data, axes)
    y = np.where(top == np.inf, np.inf, top + np.log(mass)).astype(x.dtype)

    def backward(dy: Array) -> None:
        x.accumulate(softmax * dy.reshape(y.shape), fresh=True)

    return g.record("logsumexp", _shaped(y, axes, keepdims), (x,), backward)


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

    return g.record("cumsum", tracing.running_total(x.data, axis), (x,), backward)
