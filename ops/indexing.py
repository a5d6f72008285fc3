"""Picking entries by index, and rows by id. Backward adds dy where each came from."""

import copy
import inspect
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tape import tracing
from tape.core import Operand, Tape, Tensor, arrays, op, views
from tape.core.arrays import Index
from tape.core.lending import WORTH_SHARING
from tape.core.writes import Backward
from tape.kernels import Array
from tape.kernels.rows import all_below
from tape.ops import checks
from tape.ops.selection import where
from tape.tracing.shapes import is_one

_WHOLE = int, np.int64, np.int32
_BASIC = {*_WHOLE, slice, type(None), type(...)}
_MANY = WORTH_SHARING // 8  # entries


@op
def index(g: Tape, x: Operand, key: Index) -> Tensor:
    """x[key], for any index that NumPy takes. An entry picked twice gets both shares of dy.

    >>> Graph().index([[1, 2], [3, 4]], np.s_[:, 0]).data.tolist()
    [1.0, 3.0]
    """
    (x,) = g.operands(x)
    is_view = type(x.strided) is np.ndarray and x.strided.size >= _MANY and _is_basic(key)
    try:
        y = x.strided[key] if is_view else tracing.picked(x.array, key)
    except (IndexError, TypeError) as error:
        raise type(error)(f"index: for shape {x.shape}, {error}") from None
    key = _kept(key)

    def backward(dy: Array) -> None:
        x.accumulate(dy, at=key)

    if is_view:
        return views.record(g, "index", y, (x,), backward, x)
    return g.record("index", y, (x,), backward)


def _is_basic(key: Index) -> bool:
    """Whether NumPy answers it with a view."""
    return all(type(part) in _BASIC for part in (key if type(key) is tuple else (key,)))


@op
def take_along_axis(g: Tape, x: Operand, ids: ArrayLike, axis: int = -1) -> Tensor:
    """The entries that `ids` picks along one axis. `ids` has as many axes as x, and broadcasts.

    >>> Graph().take_along_axis([[1, 2], [3, 4]], [[1], [0]], 1).data.tolist()
    [[2.0], [3.0]]
    """
    (x,) = g.operands(x)
    name = "take_along_axis"
    axis, picks = checks.one_axis(name, axis, x.ndim), checks.integers(name, "id", ids)
    if picks.ndim != x.ndim:
        raise ValueError(f"{name}: ids of shape {picks.shape} need the axes of x, {x.shape}")
    others = [(*one[:axis], 1, *one[axis + 1 :]) for one in (x.shape, picks.shape)]
    checks.common_shape(name, *others)
    size, strides = x.shape[axis], [math.prod(x.shape[i + 1 :]) for i in range(x.ndim)]
    if tracing.is_traced(picks) or type(size) is not int or not all_below(picks.ravel(), size):
        picks = picks + size * ((picks < 0) & (picks >= -size))
        picks = checks.ids_below(name, "id", picks, size)
    starts = [i * n for i, n in zip(tracing.indices(others[0]), strides, strict=True)]
    rest = sum(starts[1:], starts[0])  # where each row of picks starts
    flat = (picks if is_one(strides[axis]) else picks * strides[axis]) + rest

    def backward(dy: Array) -> None:
        dx = tracing.scattered(dy, flat, x.size, repeats=flat.size // max(rest.size, 1))
        x.accumulate(dx.reshape(x.shape), fresh=True)

    return g.record(name, tracing.take_rows(x.array.ravel(), flat), (x,), backward)


@op
def sort(g: Tape, x: Operand, axis: int | None = -1) -> Tensor:
    """The entries in rising order along an axis, or for None all of them in one vector.

    Each gets the dy of the place that it went to. Equal entries keep their order, and NaN is last.

    >>> Graph().sort([[3, 1, 2], [0, np.nan, -1]]).data.tolist()
    [[1.0, 2.0, 3.0], [-1.0, 0.0, nan]]
    """
    (x,) = g.operands(x)
    values = x.array.ravel() if axis is None else x.array
    last = checks.one_axis("sort", -1 if axis is None else axis, values.ndim)
    lines = values.swapaxes(last, -1)
    count, length = math.prod(lines.shape[:-1]), lines.shape[-1]
    rows = lines.reshape(count, length)
    flat = tracing.sorting_order(rows) + length * tracing.arange(count)[:, None]

    def backward(dy: Array) -> None:
        dx = tracing.scattered(dy.swapaxes(last, -1).reshape(rows.shape), flat, x.size, repeats=1)
        dx = tracing.copied(dx.reshape(lines.shape).swapaxes(last, -1))
        x.accumulate(dx.reshape(x.shape), fresh=True)

    y = tracing.take_rows(rows.ravel(), flat).reshape(lines.shape)
    return g.record("sort", tracing.copied(y.swapaxes(last, -1)), (x,), backward)


def _kept(key: Index) -> Index:
    """An index that stays as it is, though the caller may reuse the arrays in it."""
    return key if type(key) in _WHOLE else (None,) if key is None else copy.deepcopy(key)


@op
def put(g: Tape, x: Operand, key: Index, values: Operand) -> Tensor:
    """A copy of x with x[key] = values. Where `key` picks an entry twice, the last value wins.

    dy goes to whichever supplied each entry.

    >>> Graph().put([1, 2, 3], np.s_[1:], 0).data.tolist()
    [1.0, 0.0, 0.0]
    """
    x, values = g.operands(x, values)
    y, key = tracing.copied(x.array), _kept(key)
    try:
        picked = y[key].shape
        padded = (1,) * (values.ndim - len(picked)) + picked  # as NumPy allows
        y[key] = np.broadcast_to(values.array, padded).reshape(picked)
    except (IndexError, TypeError, ValueError) as error:
        raise type(error)(f"put: for shapes {x.shape} and {values.shape}, {error}") from None

    def backward(dy: Array) -> None:
        if x.requires_grad:
            dx = tracing.copied(dy)
            dx[key] = 0
            x.accumulate(dx, fresh=True)
        if values.requires_grad:
            values.accumulate(tracing.last_picks(dy, key).reshape(padded), broadcast=True)

    return g.record("put", y, (x, values), backward)


@op
def lookup(g: Tape, table: Operand, ids: ArrayLike) -> Tensor:
    """A copy of the rows of a (V, size) table, for one id or an array: (*ids.shape, size).

    Backward adds dy into those rows, at their cost alone.

    >>> Graph().lookup([[0, 1], [2, 3]], [1, 1, 0]).data.tolist()
    [[2.0, 3.0], [2.0, 3.0], [0.0, 1.0]]
    """
    source = None if isinstance(table, np.ndarray) else g.operands(table)[0]  # which would copy it
    data: Any = table if source is None else source.array
    if data.ndim != 2:
        raise ValueError(f"lookup: the table must be (vocabulary, size), not {data.shape}")
    rows = checks.ids_below("lookup", "id", ids, data.shape[0])
    y = tracing.take_rows(data, rows)
    if source is None:
        return g.record("lookup", arrays.floats(y), (), None)

    def backward(dy: Array) -> None:
        source.accumulate(dy, rows[()])

    return g.record("lookup", y, (source,), backward)


def padded_lookup(g: Tape, table: Tensor, ids: ArrayLike, padding_idx: int | None) -> Tensor:
    """As `lookup`, but one row gets no gradient this way."""
    rows = lookup(g, table, ids)
    if padding_idx is None or not g.recording:
        return rows
    learns = np.expand_dims(tracing.as_array(ids) != padding_idx, -1)
    return where(g, learns, rows, _padding(g, rows))


@op
def _padding(g: Tape, rows: Tensor) -> Tensor:
    return as_padding(g, g.data_of(rows).copy())


def as_padding(g: Tape, values: Array) -> Tensor:
    """Record a constant that stands in for padding, which no nudge of `gradcheck` will move."""
    return g.record("padding", values, (), _no_gradient)


def _no_gradient(dy: Array) -> None:
    """The closure of padding, by which it is known."""


def is_padding(backward: Backward) -> bool:
    """Whether this closure is that of `as_padding`, on this graph or on one inside it."""
    return backward is not None and inspect.unwrap(backward) is _no_gradient


def padding_row(table: object) -> int | None:
    """The `padding_idx` of the embedding whose weight this is, if there is one."""
    return getattr(table, "padding_idx", None)


@op
def one_hot(
    g: Tape,
    labels: ArrayLike,
    classes: int,
    mask: Operand | None = None,
    dtype: DTypeLike = np.float32,
) -> Tensor:
    """A constant (*labels.shape, classes), with a 1 at each label and 0 elsewhere.

    Where `mask` (of the labels' shape) is false, the row is all 0 and the label may be anything.

    >>> Graph().one_hot([2, -1], 3, mask=[True, False]).data.tolist()
    [[0.0, 0.0, 1.0], [0.0, 0.0, 0.0]]
    """
    classes = checks.whole_number("one_hot", "classes", classes, least=1)
    keep = None if mask is None else checks.booleans(g, mask)
    ids = checks.ids_below("one_hot", "label", labels, classes, keep)
    y = tracing.one_hot(ids, classes, arrays.float_dtype(dtype))
    return g.record("one_hot", y, (), None)
