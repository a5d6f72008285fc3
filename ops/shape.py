"""Ops that only move entries. Backward moves dy the other way. `views` spares large copies."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tape import tracing
from tape.core import Operand, Tape, Tensor, op, views
from tape.core.views import Add, accumulate
from tape.kernels import Array
from tape.ops import checks
from tape.tracing.shapes import larger

Shape = int | Sequence[int]


@op
def reshape(g: Tape, x: Operand, shape: Shape) -> Tensor:
    """The same entries in a new shape. One size may be −1, for whatever is left.

    >>> Graph().reshape([1, 2, 3, 4], (2, -1)).data.tolist()
    [[1.0, 2.0], [3.0, 4.0]]
    """
    (x,) = g.operands(x)
    try:
        y = x.array.reshape(shape)
    except (ValueError, TypeError) as error:
        raise type(error)(f"reshape: cannot turn shape {x.shape} into {shape}: {error}") from None

    return _reshaped(g, "reshape", x, y)


def _reshaped(g: Tape, name: str, x: Tensor, y: Array) -> Tensor:
    def backward(dy: Array, add: Add = accumulate) -> None:
        add(x, dy.reshape(x.strided.shape))

    return views.record(g, name, y, (x,), backward, x, passes=True)


@op
def expand_dims(g: Tape, x: Operand, axis: Shape) -> Tensor:
    """x with new axes of size 1, at these positions of the result.

    >>> Graph().expand_dims([1, 2], (0, -1)).shape
    (1, 2, 1)
    """
    (x,) = g.operands(x)
    axes = checks.whole_numbers("expand_dims", "axis", axis)
    axes = checks.distinct_axes("expand_dims", axes, x.ndim + len(axes))
    return _reshaped(g, "expand_dims", x, np.expand_dims(x.strided, axes))


@op
def squeeze(g: Tape, x: Operand, axis: checks.Axes = None) -> Tensor:
    """x without these axes of size 1, or without all such.

    >>> Graph().squeeze([[[1], [2]]], 0).shape
    (2, 1)
    """
    (x,) = g.operands(x)
    axes = None if axis is None else checks.some_axes("squeeze", axis, x, may_be_empty=True)
    if any(x.shape[one] != 1 for one in axes or ()):
        raise ValueError(f"squeeze: axis {axis} of shape {x.shape} does not have the size 1")
    return _reshaped(g, "squeeze", x, x.strided.squeeze(axes))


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
    return _transposed(g, "transpose", x, order)


@op
def swapaxes(g: Tape, x: Operand, a: int, b: int) -> Tensor:
    """x with two axes exchanged.

    >>> Graph().swapaxes(np.ones((2, 3, 4)), 0, -1).shape
    (4, 3, 2)
    """
    (x,) = g.operands(x)
    a, b = (checks.one_axis("swapaxes", axis, x.ndim) for axis in (a, b))
    return _transposed(g, "swapaxes", x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def _transposed(g: Tape, name: str, x: Tensor, order: list[int]) -> Tensor:
    def backward(dy: Array) -> None:
        dx = dy.transpose([order.index(axis) for axis in range(x.ndim)])
        x.accumulate(tracing.copied(dx), fresh=True)

    return views.record(g, name, x.strided.transpose(order), (x,), backward, x)


@op
def flip(g: Tape, x: Operand, axis: checks.Axes = None) -> Tensor:
    """x in reverse order along these axes, or along all.

    >>> Graph().flip([[1, 2], [3, 4]], 0).data.tolist()
    [[3.0, 4.0], [1.0, 2.0]]
    """
    (x,) = g.operands(x)
    axes = checks.some_axes("flip", axis, x, may_be_empty=True)

    def backward(dy: Array) -> None:
        x.accumulate(tracing.copied(np.flip(dy, axes)), fresh=True)

    return g.record("flip", tracing.copied(np.flip(x.array, axes)), (x,), backward)


@op
def roll(g: Tape, x: Operand, shift: Shape, axis: checks.Axes = None) -> Tensor:
    """x moved `shift` places along an axis. What leaves at one end comes back in at the other.

    Several shifts go with as many axes. With no axis, x is rolled as if it were flat.

    >>> Graph().roll([1, 2, 3, 4], 1).data.tolist()
    [4.0, 1.0, 2.0, 3.0]
    """
    (x,) = g.operands(x)
    shape = (x.size,) if axis is None else x.shape
    shifts = checks.whole_numbers("roll", "shift", shift)
    given = checks.whole_numbers("roll", "axis", 0 if axis is None else axis)
    axes = [checks.one_axis("roll", one, len(shape)) for one in given]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"roll: give one shift, or one for each axis; not {shift} for {axis}")

    def rolled(values: Array, sign: int) -> Array:
        y = values.reshape(shape)
        for places, one in np.broadcast(shifts, axes):
            last = sign * int(places) % larger(shape[one], 1)
            y = tracing.joined(_pieces(y, [shape[one] - last, last], int(one))[::-1], int(one))
        return y.reshape(values.shape) if shifts and axes else values.copy()

    def backward(dy: Array) -> None:
        x.accumulate(rolled(dy, -1), fresh=True)

    return g.record("roll", rolled(x.array, 1), (x,), backward)


_PAD_MODES = "constant", "edge", "reflect", "symmetric", "wrap"


@op
def pad(g: Tape, x: Operand, widths: Any, value: Operand = 0, *, mode: str = "constant") -> Tensor:
    """x with a border around it. `widths` is (before, after) for each axis, or one pair or number.

    The border holds `value`, unless `mode` fills it from x, as in NumPy: "edge" repeats the
    outermost entry, "reflect" mirrors x about that entry, "symmetric" mirrors that entry too,
    and "wrap" goes on from the other end. Each entry then gets the dy of all its copies.

    >>> Graph().pad([[1, 2]], [(0, 0), (1, 2)], 9).data.tolist()
    [[9.0, 1.0, 2.0, 9.0, 9.0]]
    >>> Graph().pad([1, 2, 3], (2, 1), mode="reflect").data.tolist()
    [3.0, 2.0, 1.0, 2.0, 3.0, 2.0]
    """
    if isinstance(value, str):
        raise TypeError(f"pad: the third argument is the value to pad with; write mode={value!r}")
    if mode not in _PAD_MODES:
        raise ValueError(f"pad: mode must be one of {_PAD_MODES}, not {mode!r}")
    if mode != "constant" and not (isinstance(value, int | float) and value == 0):
        raise ValueError(f"pad: mode={mode!r} fills the border from x, and so takes no value")
    x, value = g.operands(x, value)
    forms = (), (1,), (2,), (1, 2), (x.ndim, 1), (x.ndim, 2)
    if value.shape or checks.shape_of(widths) not in forms:
        raise ValueError(
            f"pad: shape {x.shape} needs widths (before, after) for each axis, and one value; "
            f"not {widths} and a value of shape {value.shape}"
        )
    sizes = np.broadcast_to(np.array(widths, object), (max(x.ndim, 1), 2))[: x.ndim]
    pairs = [checks.whole_numbers("pad", "each width", pair, least=0) for pair in sizes]
    if mode != "constant":
        return _padded_from_itself(g, x, pairs, mode)
    inside: Any = (*[slice(low, low + n) for (low, _), n in zip(pairs, x.shape, strict=True)], ...)
    shape = [sum(pair) + n for pair, n in zip(pairs, x.shape, strict=True)]
    y = tracing.padded(x.array, tuple(shape), inside, value.array)

    def backward(dy: Array) -> None:
        x.accumulate(tracing.copied(dy[inside]), fresh=True)
        if value.requires_grad:
            border = dy.copy()
            border[inside] = 0
            value.accumulate(border, broadcast=True)

    return g.record("pad", y, (x, value), backward)


def _sources(n: int, before: int, after: int, *, mode: str) -> Array:
    """`np.pad(np.arange(n), (before, after), mode)`, for an n that may not be known yet."""
    places = tracing.arange(-before, n + after)
    if mode in ("edge", "wrap"):
        return np.clip(places, 0, n - 1) if mode == "edge" else places % n
    period = 2 * n if mode == "symmetric" else larger(2 * n - 2, 1)
    places = places % period
    return np.minimum(places, period - places - (mode == "symmetric"))  # type: ignore[no-any-return]


def _padded_from_itself(g: Tape, x: Tensor, pairs: list[Any], mode: Any) -> Tensor:
    y, steps = x.array, []
    for axis, pair in enumerate(pairs):
        if any(pair):
            if not x.shape[axis]:
                raise ValueError(f"pad: axis {axis} of shape {x.shape} has no entry to pad with")
            sources = _sources(x.shape[axis], *pair, mode=mode)
            y = tracing.take_rows(y.swapaxes(0, axis), sources).swapaxes(0, axis)
            steps.append((axis, sources))

    def backward(dy: Array) -> None:
        for axis, sources in steps:
            shares = tracing.copied(dy.swapaxes(0, axis))
            sums = np.zeros_like(shares, shape=(x.shape[axis], *shares.shape[1:]))
            tracing.add_at(sums, sources, shares)
            dy = sums.swapaxes(0, axis)
        x.accumulate(tracing.copied(dy), fresh=True)

    return g.record("pad", tracing.copied(y), (x,), backward)


@op
def broadcast_to(g: Tape, x: Operand, shape: Shape) -> Tensor:
    """x repeated to fill `shape`. Each entry gets the sum of its copies' dy.

    >>> Graph().broadcast_to(7, (3,)).data.tolist()
    [7.0, 7.0, 7.0]
    """
    (x,) = g.operands(x)
    try:
        y = np.broadcast_to(x.strided, shape)
    except (ValueError, TypeError) as error:
        raise type(error)(f"broadcast_to: cannot stretch shape {x.shape} to {shape}") from None

    def backward(dy: Array) -> None:
        x.accumulate(dy, broadcast=True)

    return views.record(g, "broadcast_to", y, (x,), backward, x)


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
    if (ndim := inputs[0].ndim) == 0:
        raise ValueError("concat: a scalar has no axis to join along; use stack")
    axis = checks.one_axis("concat", axis, ndim)
    try:
        y = tracing.joined([x.array for x in inputs], axis)
    except ValueError:
        shapes = " and ".join(dict.fromkeys(str(x.shape) for x in inputs))
        raise ValueError(f"concat: the shapes {shapes} must agree on all but axis {axis}") from None

    def backward(dy: Array, add: Add = accumulate) -> None:
        sizes = [x.strided.shape[axis] for x in inputs]
        for x, dx in zip(inputs, _pieces(dy, sizes, axis), strict=True):
            add(x, dx)

    return views.record(g, "concat", y, inputs, backward, passes=True)


@op
def stack(g: Tape, xs: Iterable[Operand], axis: int = 0) -> Tensor:
    """Values of one shape joined along a new axis. Each gets its slice of dy.

    >>> Graph().stack([[1, 2], [3, 4]], axis=1).data.tolist()
    [[1.0, 3.0], [2.0, 4.0]]
    """
    inputs = checks.several("stack", g, xs)
    checks.equal_shapes("stack", inputs)
    values = [x.array for x in inputs]
    axis = checks.one_axis("stack", axis, values[0].ndim + 1)

    def backward(dy: Array, add: Add = accumulate) -> None:
        for x, dx in zip(inputs, np.moveaxis(dy, axis, 0) if axis else dy, strict=True):
            add(x, dx)

    if axis or (type(values[0]) is np.ndarray and values[0].size >= tracing.LARGE // 8):
        y = tracing.joined([x[(slice(None),) * axis + (None,)] for x in values], axis)
    else:
        y = tracing.as_array(values)  # which is quicker
    return views.record(g, "stack", y, inputs, backward, passes=True)


@op
def split(
    g: Tape, x: Operand, parts: int | None = None, axis: int = -1, *, sizes: Shape | None = None
) -> tuple[Tensor, ...]:
    """x cut along an axis into `parts` equal pieces, or into pieces of the given `sizes`.

    >>> [piece.data.tolist() for piece in Graph().split([1, 2, 3], sizes=[1, 2])]
    [[1.0], [2.0, 3.0]]
    """
    (x,) = g.operands(x)
    axis = checks.one_axis("split", axis, x.strided.ndim)
    pieces = _pieces(x.strided, _split_sizes(x.strided.shape[axis], parts, sizes), axis)

    def backward(*dys: Array) -> None:
        x.accumulate(tracing.joined(dys, axis), fresh=True)

    return views.record_pieces(g, "split", pieces, x, backward)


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
