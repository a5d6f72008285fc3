"""Reductions. `axis` is an axis, a tuple of them, or None for all. Sums are taken in float64."""

import math

import numpy as np

from tape import tracing
from tape.core import Operand, Tape, Tensor, op
from tape.kernels import Array
from tape.ops import checks
from tape.ops.checks import Axes
from tape.tracing import formula, normalizing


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
    y = tracing.divided_total(x.array, axes)

    def backward(dy: Array) -> None:
        x.accumulate(tracing.filled(x.array, dy.reshape(y.shape)), fresh=True)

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
    y = tracing.divided_total(x.array, axes, count)

    def backward(dy: Array) -> None:
        x.accumulate(tracing.filled(x.array, dy.reshape(y.shape) / count), fresh=True)

    return g.record("mean", _shaped(y, axes, keepdims), (x,), backward)


@op
def prod(g: Tape, x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The product, taken in float64. Each entry gets dy times the product of the others.

    That is found without dividing, so all derivatives hold where entries are 0.

    >>> Graph().prod([[1, 2], [3, 4]], axis=0).data.tolist()
    [3.0, 8.0]
    """
    (x,) = g.operands(x)
    axes = checks.some_axes("prod", axis, x, may_be_empty=True)
    moved = np.moveaxis(x.array, axes, range(len(axes))).astype(np.float64, "C")
    factors = moved.reshape(math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :])
    before = tracing.running_product(factors)
    y = np.expand_dims(before[-1, ...].astype(x.dtype), axes)

    def backward(dy: Array) -> None:
        after = tracing.running_product(factors[::-1])[::-1]
        dx = (before[:-1] * after[1:] * dy.reshape(factors.shape[1:])).reshape(moved.shape)
        x.accumulate(np.moveaxis(dx, range(len(axes)), axes).astype(x.dtype, "C"), fresh=True)

    return g.record("prod", _shaped(y, axes, keepdims), (x,), backward)


@op
def max(g: Tape, x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest entry, which gets all of dy. In a tie, the first does.

    >>> Graph().max([[1, 5], [3, 4]], axis=1).data.tolist()
    [5.0, 4.0]
    """
    return _extreme(g, "max", x, axis, keepdims)


@op
def min(g: Tape, x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest entry, which gets all of dy. In a tie, the first does.

    >>> Graph().min([[1, 5], [3, 4]], axis=1).data.tolist()
    [1.0, 3.0]
    """
    return _extreme(g, "min", x, axis, keepdims)


def _extreme(g: Tape, name: str, x: Operand, axis: Axes, keepdims: bool) -> Tensor:
    (x,) = g.operands(x)
    axes = checks.some_axes(name, axis, x)
    values = x.array if name == "max" else tracing.as_array(-x.array)
    y = tracing.largest(values, axes)

    def backward(dy: Array) -> None:
        together = range(axes[-1] + 1 - len(axes), axes[-1] + 1) if axes else range(0)
        moved = np.moveaxis(values, axes, together) if len(axes) > 1 else values
        before, after = moved.shape[: together.start], moved.shape[together.stop :]
        places = np.arange(math.prod(x.shape[one] for one in axes)).reshape(-1, *[1] * len(after))
        winners = tracing.first_largest(moved.reshape(*before, len(places), *after), len(before))
        dx = tracing.where(winners == places, dy.reshape(winners.shape), 0.0).reshape(moved.shape)
        x.accumulate(np.moveaxis(dx, together, axes).copy() if len(axes) > 1 else dx, fresh=True)

    return g.record(name, _shaped(y if name == "max" else -y, axes, keepdims), (x,), backward)


@op
def logsumexp(g: Tape, x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """ln Σ eˣ, without overflow. dx = softmax(x)·dy. All −inf gives −inf, and no gradient.

    >>> Graph().logsumexp([1000, -np.inf]).item()
    1000.0
    """
    (x,) = g.operands(x)
    axes = checks.some_axes("logsumexp", axis, x)
    softmax, top, mass = normalizing.softmax(x.array, axes)
    y = np.where(top == np.inf, np.inf, top + np.log(mass)).astype(x.dtype)

    def backward(dy: Array) -> None:
        x.accumulate(tracing.times(softmax, dy.reshape(y.shape)), fresh=True)

    return g.record("logsumexp", _shaped(y, axes, keepdims), (x,), backward)


@formula
def _centred(x: Array, mean: Array, rest: Array) -> Array:
    return (x - mean) - rest  # type: ignore[no-any-return]


@op
def var(g: Tape, x: Operand, axis: Axes = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """Σ (x − mean)² / (N − ddof), accurate far from zero too. dx = 2(x − mean)·dy / (N − ddof).

    >>> Graph().var([1e6, 1e6 + 2]).item()
    1.0
    """
    (x,) = g.operands(x)
    axes = checks.some_axes("var", axis, x)
    count = math.prod(x.shape[one] for one in axes)
    divisor = _degrees_of_freedom("var", count, ddof)
    exact = tracing.total(x.array, axes) / count
    mean = exact.astype(x.dtype)
    centred = _centred(x.array, mean, exact - mean)
    y = (tracing.total(centred, axes, centred) / divisor).astype(x.dtype)

    def backward(dy: Array) -> None:
        x.accumulate(centred * (dy.reshape(y.shape) * (2 / divisor)), fresh=True)

    return g.record("var", _shaped(y, axes, keepdims), (x,), backward)


def _degrees_of_freedom(name: str, count: int, ddof: int) -> float:
    if count <= (taken := checks.setting(name, "ddof", 1 if ddof is True else ddof)):
        raise ValueError(f"{name}: ddof={ddof} must be below the number of entries, {count}")
    return count - taken


@op
def std(g: Tape, x: Operand, axis: Axes = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """The standard deviation, √var. dx = (x − mean)·dy / ((N − ddof)·y).

    Where all entries are equal it is exactly 0, and so are its derivatives.

    >>> Graph().std([[1, 5], [7, 7]], axis=1).data.tolist()
    [2.0, 0.0]
    """
    (x,) = g.operands(x)
    axes = checks.some_axes("std", axis, x)
    count = math.prod(x.shape[one] for one in axes)
    divisor = _degrees_of_freedom("std", count, ddof)
    values, unit = _safe_to_square(x.array, axes)
    # The mean of equal numbers may be rounded, but not that of their differences from the first.
    shifted = values - values[(*[slice(1 if i in axes else None) for i in range(x.ndim)], ...)]
    centred = tracing.as_array(shifted - tracing.total(shifted, axes) / count)
    return _root_of_squares(g, "std", x, centred, unit, divisor, axes, keepdims)


@op
def norm(g: Tape, x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The Euclidean length √Σ x², even if the squares would overflow or vanish. dx = x·dy / y.

    Where all entries are 0, so are its derivatives. The second argument is the axis, not an order.

    >>> Graph().norm([[3, 4], [0, 0]], axis=1).data.tolist()
    [5.0, 0.0]
    """
    (x,) = g.operands(x)
    axes = checks.some_axes("norm", axis, x, may_be_empty=True)
    values, unit = _safe_to_square(x.array, axes)
    return _root_of_squares(g, "norm", x, values, unit, 1, axes, keepdims)


def _safe_to_square(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array | float]:
    """x in float64, as multiples of a unit. That is a power of two, so nothing is rounded."""
    if x.dtype == np.float32 or not x.size:
        return x.astype(np.float64), 1.0
    top = tracing.largest(tracing.as_array(np.abs(x)), axes)
    unit = np.where(top > 2.0**300, 2.0**600, np.where(top < 2.0**-300, 2.0**-600, 1.0))
    return tracing.as_array(x / unit), unit


def _root_of_squares(
    g: Tape, name: str, x: Tensor, values: Array, unit: Array | float, divisor: float,
    axes: tuple[int, ...], keepdims: bool,
) -> Tensor:  # fmt: skip
    """unit·√(Σ values² / divisor), where the values are x / unit, less their mean or not."""
    square = tracing.total(values, axes, values) / divisor
    is_zero = square == 0
    root = np.sqrt(np.where(is_zero, 1.0, square))  # so that no derivative divides by 0
    y = np.where(is_zero, 0.0, root * unit).astype(x.dtype)

    def backward(dy: Array) -> None:
        weight = np.where(is_zero, 0.0, dy.reshape(y.shape))
        x.accumulate((values / (root * divisor) * weight).astype(x.dtype), fresh=True)

    return g.record(name, _shaped(y, axes, keepdims), (x,), backward)
