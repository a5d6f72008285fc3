"""Picking rows by id, and entries by size."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tape import tracing
from tape.core import Operand, Tape, Tensor, arrays, op
from tape.kernels import Array
from tape.ops import checks
from tape.ops.arithmetic import where
from tape.tracing.fused import SMALL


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
    rows = checks.ids_below("lookup", "id", ids, len(data))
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


def is_padding(backward: Callable[..., None] | None) -> bool:
    """Whether this closure is that of `as_padding`, on this graph or on one inside it."""
    return backward is not None and inspect.unwrap(backward) is _no_gradient


def padding_row(table: Any) -> int | None:
    """The `padding_idx` of the embedding whose weight this is, if there is one."""
    return getattr(table, "padding_idx", None)


@op
def one_hot(
    g: Tape, labels: ArrayLike, classes: int, mask: Any = None, dtype: DTypeLike = np.float32
) -> Tensor:
    """A constant (*labels.shape, classes), with a 1 at each label and 0 elsewhere.

    Where `mask` (of the labels' shape) is false, the row is all 0 and the label may be anything.

    >>> Graph().one_hot([2, -1], 3, mask=[True, False]).data.tolist()
    [[0.0, 0.0, 1.0], [0.0, 0.0, 0.0]]
    """
    classes = checks.whole_number("one_hot", "classes", classes, least=1)
    keep = None if mask is None else checks.booleans(g, mask)
    ids = checks.ids_below("one_hot", "label", labels, classes, keep)
    if ids.size * classes <= SMALL or tracing.is_traced(ids):
        y: Array = (ids[..., None] == np.arange(classes)).astype(arrays.float_dtype(dtype))
    else:
        y = np.zeros((*ids.shape, classes), arrays.float_dtype(dtype))
        y.reshape(-1, classes)[np.arange(ids.size), ids.ravel()] = ids.ravel() >= 0
    return g.record("one_hot", y, (), None)


@op
def maxout(g: Tape, xs: Iterable[Operand]) -> tuple[Tensor, Array]:
    """The largest of several values of one shape, entry by entry, and which of them won.

    The winner gets all of dy. In a tie, the first does.

    >>> y, winners = Graph().maxout([[1, 5], [3, 5]])
    >>> y.data.tolist(), winners.tolist()
    ([3.0, 5.0], [1, 0])
    """
    inputs = checks.several("maxout", g, xs)
    checks.equal_shapes("maxout", inputs)
    values = tracing.as_array([x.array for x in inputs])
    winners = tracing.first_largest(values, 0).reshape(values.shape[1:])

    def backward(dy: Array) -> None:
        for position, x in enumerate(inputs):
            x.accumulate(tracing.where(winners == position, dy, 0.0), fresh=True)

    y = tracing.largest(values, (0,)).reshape(winners.shape)
    return g.record("maxout", y, inputs, backward), winners.copy()
