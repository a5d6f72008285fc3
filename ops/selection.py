"""Choosing among values, entry by entry. The gradient goes to the one that was chosen."""

from collections.abc import Iterable

import numpy as np

from tape import tracing
from tape.core import Operand, Tape, Tensor, op
from tape.kernels import Array
from tape.ops import checks
from tape.ops.checks import broadcasting_op


def _choose(g: Tape, op: str, first: Array, a: Tensor, b: Tensor) -> Tensor:
    """a where `first` holds and b elsewhere. dy goes to whichever was chosen."""

    def backward(dy: Array) -> None:
        if a.requires_grad:
            a.accumulate(tracing.where(first, dy, 0.0), fresh=True, broadcast=True)
        if b.requires_grad:
            b.accumulate(tracing.where(first, 0.0, dy), fresh=True, broadcast=True)

    return g.record(op, tracing.where(first, a.array, b.array), (a, b), backward)


@op
def where(g: Tape, condition: Operand, a: Operand, b: Operand) -> Tensor:
    """a where the condition is true (not zero), and b elsewhere. dy goes to the side chosen.

    The other side gets a gradient of 0, which its own op may still turn into NaN. Make the
    *input* safe: write `sqrt(where(x > 0, x, 1))`, and not only `where(x > 0, sqrt(x), 0)`.

    >>> Graph().where([True, False], [1, np.nan], 0).data.tolist()
    [1.0, 0.0]
    """
    a, b = g.operands(a, b)
    first = checks.booleans(g, condition)
    checks.common_shape("where", first.shape, a.shape, b.shape)
    return _choose(g, "where", first, a, b)


@broadcasting_op
def maximum(g: Tape, a: Operand, b: Operand) -> Tensor:
    """The larger of a and b, which gets all of dy. A tie goes to a.

    >>> Graph().maximum([1, 5], 2).data.tolist()
    [2.0, 5.0]
    """
    a, b = g.operands(a, b)
    first = (a.array >= b.array) | np.isnan(a.array)
    return _choose(g, "maximum", first, a, b)


@broadcasting_op
def minimum(g: Tape, a: Operand, b: Operand) -> Tensor:
    """The smaller of a and b, which gets all of dy. A tie goes to a.

    >>> Graph().minimum([1, 5], 2).data.tolist()
    [1.0, 2.0]
    """
    a, b = g.operands(a, b)
    first = (a.array <= b.array) | np.isnan(a.array)
    return _choose(g, "minimum", first, a, b)


@op
def clip(g: Tape, x: Operand, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """x held within [low, high]; None is no bound. dy goes to x, even on a bound, or to the bound.

    >>> Graph().clip([-2, 0.5, 2], -1, 1).data.tolist()
    [-1.0, 0.5, 1.0]
    """
    x, floor, ceiling = g.operands(
        x, -np.inf if low is None else low, np.inf if high is None else high
    )
    checks.common_shape("clip", x.shape, floor.shape, ceiling.shape)
    tracing.check(_require_ordered, floor.array, ceiling.array)
    below, above = x.array < floor.array, x.array > ceiling.array

    def backward(dy: Array) -> None:
        for source, chosen in ((x, ~(below | above)), (floor, below), (ceiling, above)):
            if source.requires_grad:
                source.accumulate(tracing.where(chosen, dy, 0.0), fresh=True, broadcast=True)

    y = np.clip(x.array, floor.array, ceiling.array)
    return g.record("clip", y, (x, floor, ceiling), backward)


def _require_ordered(low: Array, high: Array) -> None:
    if (low > high).any():
        raise ValueError(f"clip: low ({low}) must not be above high ({high})")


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
