"""Arithmetic, entry by entry, with NumPy's broadcasting.

`@unary_op` and `@broadcasting_op` are the mark `@op`, made quicker for one operand and for two.
`plus`, `minus`, `times` and `over` are NumPy's `+`, `-`, `*` and `/`, on threads for large arrays.
"""

import functools
from typing import Any

import numpy as np

from tape import tracing
from tape.core import Operand, Tape, Tensor, unary_op, views
from tape.kernels import Array
from tape.ops.checks import broadcasting_op
from tape.tracing import formula, minus, negative, over, plus, times


@broadcasting_op
def add(g: Tape, a: Operand, b: Operand) -> Tensor:
    """a + b. Each side gets dy.

    >>> Graph().add([[1, 2], [3, 4]], [10, 20]).data.tolist()
    [[11.0, 22.0], [13.0, 24.0]]
    """
    a, b = g.operands(a, b)

    def backward(dy: Array) -> None:
        a.accumulate(dy, broadcast=True)
        b.accumulate(dy, broadcast=True)

    return g.record("add", plus(a.array, b.array), (a, b), backward)


@broadcasting_op
def sub(g: Tape, a: Operand, b: Operand) -> Tensor:
    """a − b. da = dy and db = −dy.

    >>> Graph().sub(1, [0.25, 2]).data.tolist()
    [0.75, -1.0]
    """
    a, b = g.operands(a, b)

    def backward(dy: Array) -> None:
        a.accumulate(dy, broadcast=True)
        if b.requires_grad:
            b.accumulate(negative(dy), fresh=True, broadcast=True)

    return g.record("sub", minus(a.array, b.array), (a, b), backward)


@broadcasting_op
def mul(g: Tape, a: Operand, b: Operand) -> Tensor:
    """a ⊙ b. da = b ⊙ dy and db = a ⊙ dy.

    >>> Graph().mul([1, 2], [3, 4]).data.tolist()
    [3.0, 8.0]
    """
    a, b = g.operands(a, b)

    def backward(dy: Array) -> None:
        if a.requires_grad:
            a.accumulate(times(b.array, dy, like=a.array), fresh=True, broadcast=True)
        if b.requires_grad:
            b.accumulate(times(a.array, dy, like=b.array), fresh=True, broadcast=True)

    return g.record("mul", times(a.array, b.array), (a, b), backward)


@broadcasting_op
def div(g: Tape, a: Operand, b: Operand) -> Tensor:
    """a / b. da = dy / b and db = −y ⊙ dy / b.

    >>> Graph().div([1, 3], 2).data.tolist()
    [0.5, 1.5]
    """
    a, b = g.operands(a, b)
    y = over(a.array, b.array)

    def backward(dy: Array) -> None:
        share = over(dy, b.array)
        if b.requires_grad:
            b.accumulate(times(negative(y), share), fresh=True, broadcast=True)
        a.accumulate(share, fresh=True, broadcast=True)

    return g.record("div", y, (a, b), backward)


@unary_op
def neg(g: Tape, x: Operand) -> Tensor:
    """−x. dx = −dy.

    >>> Graph().neg([1, -2]).data.tolist()
    [-1.0, 2.0]
    """
    (x,) = g.operands(x)

    def backward(dy: Array) -> None:
        x.accumulate(negative(dy), fresh=True)

    return g.record("neg", negative(x.array), (x,), backward)


@broadcasting_op
def power(g: Tape, a: Operand, b: Operand) -> Tensor:
    """a to the power b. da = b·a^(b−1)·dy, or 0 where b is 0; db = y·ln a·dy, or 0 where a is 0.

    >>> Graph().power([2, -3], 2).data.tolist()
    [4.0, 9.0]
    """
    number: Any = b if type(b) in (int, float) and b != 1 else None  # x¹ would be x itself
    a, b = g.operands(a, b)
    y = _raised(a.array, number) if number else tracing.power(a.array, b.array)

    def backward(dy: Array) -> None:
        if number:
            a.accumulate(times(times(b.array, _raised(a.array, number - 1)), dy), fresh=True)
        elif a.requires_grad:
            flat = (b.array == 0) & ~(np.abs(a.array) >= np.finfo(a.dtype).tiny)  # not 0·inf
            da = b.array * np.where(flat, 1, a.array) ** (b.array - 1) * dy
            a.accumulate(da, fresh=True, broadcast=True)
        if b.requires_grad:
            db = y * np.log(np.where(a.array == 0, 1, a.array)) * dy
            b.accumulate(db, fresh=True, broadcast=True)

    return g.record("power", y, (a, b), backward)


def _raised(x: Array, n: float) -> Array:
    """xⁿ, by multiplying if n is small and whole: `np.power` is very slow on a negative base."""
    if n in (0.5, -0.5):
        x, n = np.sqrt(x), 2 * n
    if n == 0 or n not in range(-8, 9):
        return np.power(x, np.asarray(n, x.dtype))  # type: ignore[no-any-return]
    return functools.reduce(times, [x if n > 0 else 1 / x] * int(max(n, -n)))


_abs_slope = formula(lambda x, dy: np.sign(x) * dy)


@unary_op
def abs(g: Tape, x: Operand) -> Tensor:
    """|x|. dx = sign(x) ⊙ dy, which is 0 at the kink.

    >>> Graph().abs([-2, 3]).data.tolist()
    [2.0, 3.0]
    """
    (x,) = g.operands(x)

    def backward(dy: Array) -> None:
        x.accumulate(_abs_slope(x.array, dy), fresh=True)

    return g.record("abs", tracing.absolute(x.array), (x,), backward)


@unary_op
def stop_gradient(g: Tape, x: Operand) -> Tensor:
    """The values of x as a constant: no gradient flows back through it.

    >>> Graph().stop_gradient(Tensor(2)).requires_grad
    False
    """
    x = x if isinstance(x, Tensor) else g.operands(x)[0]
    return views.record(g, "stop_gradient", g.data_of(x), (), None, x)
