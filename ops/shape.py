"""Ops that only move entries. Backward moves dy the other way. Results are copies, never views."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tape import tracing
from tape.core import Operand, Tape, Tensor, op
from tape.kernels import Array, rows
from tape.ops import checks
from tape.tracing import primitives

Shape = int | Sequence[int]


@op
def reshape(g: Tape, x: Operand, shape: Shape) -> Tensor:
    """The same entries in a new shape. One size may be −1, for whatever is left.

    >>> Graph().reshape([1, 2, 3, 4], (2, -1)).data.tolist()
    [[1.0, 2.0], [3.0, 4.0]]
    """
    (x,) = g.operands(x)
    try:
        y = x.data.reshape(shape).copy()
    except (ValueError, TypeError) as error:
        raise type(error)(f"reshape: cannot turn shape {x.shape} into {shape}: {error}") from None

    def backward(dy: Array) -> None:
        x.accumulate(dy.reshape(x.shape))

    return g.record("reshape", y, (x,), backward)


@op
def transpose(g: Tape, x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """The axes in a new order: reversed, unless `axes` lists them.

    >>> Graph().transpose([[1, 2, 3]]).shape
    (3, 1)
    """
    (x,) = g.operands(x)
    given = range(x.ndim)[::-1] if axes is None else checks.whole_numbers("transpose", "axis", axes)
    order = [checks.one_axis("transpose", axis, x.ndim) for axis in given]
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"transpose: axes {axes} must name each axis of shape {x.shape} once")

    def backward(dy: Array) -> None:
        dx = dy.transpose([order.index(axis) for axis in range(x.ndim)])
        x.accumulate(tracing.copied(dx), fresh=True)

    return g.record("transpose", tracing.copied(x.data.transpose(order)), (x,), backward)


@op
def broadcast_to(g: Tape, x: Operand, shape: Shape) -> Tensor:
    """x repeated to fill `shape`. Each entry gets the sum of its copies' dy.

    >>> Graph().broadcast_to(7, (3,)).data.tolist()
    [7.0, 7.0, 7.0]
    """
    (x,) = g.operands(x)
    try:
        y = np.broadcast_to(x.data, shape).copy()
    except (ValueError, TypeError) as error:
        raise type(error)(f"broadcast_to: cannot stretch shape {x.shape} to {shape}") from None

    def backward(dy: Array) -> None:
        x.accumulate(dy, broadcast=True)

    return g.record("broadcast_to", y, (x,), backward)


def _pieces(x: Array, sizes: Iterable[int], axis: int) -> list[Array]:
    pieces, start, before = [], 0, (slice(None),) * axis
    for size in sizes:
        pieces.append(x[(*before, slice(start, start + size))] if axis else x[start : start + size])
        start += size
    return pieces


@op
def concat(g: Tape, xs: Iterable[Operand], axis: int = -1) -> Tensor:
    """The values joined along an axis that they have. Each gets its piece of dy.

    >>> Graph().concat([[1, 2], [3]]).data.tolist()
    [1.0, 2.0, 3.0]
    """
    inputs = checks.several("concat", g, xs)
    if inputs[0].ndim == 0:
        raise ValueError("concat: a scalar has no axis to join along; use stack")
    axis = checks.one_axis("concat", axis, inputs[0].ndim)
    try:
        y = np.concatenate([x.data for x in inputs], axis)
    except ValueError:
        shapes = " and ".join(dict.fromkeys(str(x.shape) for x in inputs))
        raise ValueError(f"concat: the shapes {shapes} must agree on all but axis {axis}") from None

    def backward(dy: Array) -> None:
        for x, dx in zip(inputs, _pieces(dy, [x.shape[axis] for x in inputs], axis), strict=True):
            x.accumulate(dx)

    return g.record("concat", y, inputs, backward)


@op
def stack(g: Tape, xs: Iterable[Operand], axis: int = 0) -> Tensor:
    """Values of one shape joined along a new axis. Each gets its slice of dy.

    >>> Graph().stack([[1, 2], [3, 4]], axis=1).data.tolist()
    [[1.0, 3.0], [2.0, 4.0]]
    """
    inputs = checks.several("stack", g, xs)
    checks.equal_shapes("stack", inputs)
    axis = checks.one_axis("stack", axis, inputs[0].ndim + 1)
    values = [x.data for x in inputs]

    def backward(dy: Array) -> None:
        for x, dx in zip(inputs, np.moveaxis(dy, axis, 0) if axis else dy, strict=True):
            x.accumulate(dx)

    y = np.stack(values, axis) if axis else tracing.as_array(values)  # which is quicker
    return g.record("stack", y, inputs, backward)


@op
def split(
    g: Tape, x: Operand, parts: int | None = None, axis: int = -1, *, sizes: Shape | None = None
) -> tuple[Tensor, ...]:
    """x cut along an axis into `parts` equal pieces, or into pieces of the given `sizes`.

    >>> [piece.data.tolist() for piece in Graph().split([1, 2, 3], sizes=[1, 2])]
    [[1.0], [2.0, 3.0]]
    """
    (x,) = g.operands(x)
    axis = checks.one_axis("split", axis, x.ndim)
    pieces = _pieces(x.data, _split_sizes(x.shape[axis], parts, sizes), axis)

    def backward(*dys: Array) -> None:
        x.accumulate(np.concatenate(dys, axis), fresh=True)

    return g.record("split", tuple([piece.copy() for piece in pieces]), (x,), backward)


def _split_sizes(length: int, parts: Any, sizes: Any) -> list[int]:
    if (parts is None) == (sizes is None) or isinstance(parts, (list, tuple)):
        raise TypeError("split: give either `parts`, a count, or `sizes=`, a list of lengths")
    if sizes is None:
        if length % checks.whole_number("split", "parts", parts, least=1):
            raise ValueError(f"split: cannot cut {length} into {parts} equal parts; give sizes=")
        return [length // parts] * parts
    lengths = list(checks.whole_numbers("split", "each size", sizes, least=0))
    if sum(lengths) != length or not lengths:
        raise ValueError(f"split: the sizes {lengths} must add up to the axis's length, {length}")
    return lengths


@op
def index(g: Tape, x: Operand, key: Any) -> Tensor:
    """x[key], for any index that NumPy takes. An entry picked twice gets both shares of dy.

    >>> Graph().index([[1, 2], [3, 4]], np.s_[:, 0]).data.tolist()
    [1.0, 3.0]
    """
    (x,) = g.operands(x)
    try:
        y = tracing.picked(x.data, key)
    except (IndexError, TypeError) as error:
        raise type(error)(f"index: for shape {x.shape}, {error}") from None
    key = _kept(key)

    def backward(dy: Array) -> None:
        x.accumulate(dy, at=key)

    return g.record("index", y, (x,), backward)


def _kept(key: Any) -> Any:
    """An index that stays as it is, though the caller may reuse the arrays in it."""
    return key if isinstance(key, int) else (None,) if key is None else copy.deepcopy(key)


@op
def put(g: Tape, x: Operand, key: Any, values: Operand) -> Tensor:
    """A copy of x with x[key] = values. Where `key` picks an entry twice, the last value wins.

    dy goes to whichever supplied each entry.

    >>> Graph().put([1, 2, 3], np.s_[1:], 0).data.tolist()
    [1.0, 0.0, 0.0]
    """
    x, values = g.operands(x, values)
    y, key = x.data.copy(), _kept(key)
    try:
        y[key] = np.broadcast_to(values.data, y[key].shape)
    except (IndexError, TypeError, ValueError) as error:
        raise type(error)(f"put: for shapes {x.shape} and {values.shape}, {error}") from None

    def backward(dy: Array) -> None:
        if x.requires_grad:
            dx = dy.copy()
            dx[key] = 0
            x.accumulate(dx, fresh=True)
        if values.requires_grad:
            values.accumulate(_last_picks(dy, key), broadcast=True)

    return g.record("put", y, (x, values), backward)


def _last_picks(dy: Array, key: Any) -> Array:
    """dy[key], with 0 for each pick of an entry that is picked again later."""
    parts = key if type(key) is tuple else (key,)
    _, ids = primitives.split_key(key)
    if all(x.dtype == bool for x in ids):
        return dy[key]  # type: ignore[no-any-return]
    reach = dy.ndim if any(map(tracing.is_traced, ids)) else rows.axes_reached(parts, dy.ndim)
    last = np.zeros_like(dy, np.intp, shape=dy.shape[:reach] + (1,) * (dy.ndim - reach))
    picks = np.arange(last[key].size).reshape(last[key].shape)
    last[key] = picks
    return tracing.where(last[key] == picks, dy[key], 0.0)
