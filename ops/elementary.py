"""exp, log and the other elementary functions, entry by entry."""

import math

import numpy as np

from tape import tracing
from tape.core import Operand, Tape, Tensor, unary_op
from tape.kernels import Array
from tape.ops.checks import broadcasting_op
from tape.tracing import formula, over, plus, times


@unary_op
def exp(g: Tape, x: Operand) -> Tensor:
    """eˣ. dx = y ⊙ dy.

    >>> Graph().exp([0, -np.inf]).data.tolist()
    [1.0, 0.0]
    """
    (x,) = g.operands(x)
    y = tracing.exp(x.array)

    def backward(dy: Array) -> None:
        x.accumulate(times(y, dy), fresh=True)

    return g.record("exp", y, (x,), backward)


@unary_op
def expm1(g: Tape, x: Operand) -> Tensor:
    """eˣ − 1, accurate near 0. dx = eˣ ⊙ dy.

    >>> f"{Graph().expm1(1e-10):.1e}"
    '1.0e-10'
    """
    (x,) = g.operands(x)

    def backward(dy: Array) -> None:
        x.accumulate(times(tracing.exp(x.array), dy), fresh=True)

    return g.record("expm1", tracing.expm1(x.array), (x,), backward)


@unary_op
def log(g: Tape, x: Operand) -> Tensor:
    """ln x. dx = dy / x.

    >>> Graph().log(1).item()
    0.0
    """
    (x,) = g.operands(x)

    def backward(dy: Array) -> None:
        x.accumulate(over(dy, x.array), fresh=True)

    return g.record("log", tracing.log(x.array), (x,), backward)


_log1p_slope = formula(lambda x, dy: dy / (1 + x))


@unary_op
def log1p(g: Tape, x: Operand) -> Tensor:
    """ln(1 + x), accurate near 0. dx = dy / (1 + x).

    >>> f"{Graph().log1p(1e-10):.1e}"
    '1.0e-10'
    """
    (x,) = g.operands(x)

    def backward(dy: Array) -> None:
        x.accumulate(_log1p_slope(x.array, dy), fresh=True)

    return g.record("log1p", tracing.log1p(x.array), (x,), backward)


@broadcasting_op
def xlogy(g: Tape, a: Operand, b: Operand) -> Tensor:
    """a·ln b, with 0·ln 0 = 0. da = ln b·dy and db = a/b·dy; both are 0 where a = 0 and b ≤ 0.

    >>> Graph().xlogy([0, 2], [0, 1]).data.tolist()
    [0.0, 0.0]
    """
    a, b = g.operands(a, b)
    is_zero = (a.array == 0) & ((b.array <= 0) | (b.array == np.inf))
    safe = np.where(is_zero, b.dtype.type(1), b.array)
    logarithm = np.log(safe)

    def backward(dy: Array) -> None:
        if a.requires_grad:
            a.accumulate(logarithm * dy, fresh=True, broadcast=True)
        if b.requires_grad:
            b.accumulate(a.array / safe * dy, fresh=True, broadcast=True)

    return g.record("xlogy", a.array * logarithm, (a, b), backward)


@formula
def _gap(a: Array, b: Array) -> Array:
    """a − b, which is 0 for two equal infinities."""
    return np.where((a == b) & (np.abs(a) == np.inf), 0, a - b)


@formula
def _logaddexp(a: Array, b: Array) -> Array:
    return np.maximum(a, b) + tracing.softplus(-np.abs(_gap(a, b)))


_logaddexp_share = formula(lambda a, b: tracing.sigmoid(_gap(a, b)))


@formula
def _logaddexp_slope(a: Array, b: Array, dy: Array) -> Array:
    return np.where(a == -np.inf, 0, _logaddexp_share(a, b)) * dy


@broadcasting_op
def logaddexp(g: Tape, a: Operand, b: Operand) -> Tensor:
    """ln(eᵃ + eᵇ), without overflow. da = σ(a − b) ⊙ dy, and likewise db; −inf gets none.

    >>> Graph().logaddexp([1000, -np.inf], -np.inf).data.tolist()
    [1000.0, -inf]
    """
    a, b = g.operands(a, b)

    def backward(dy: Array) -> None:
        for x, other in (a, b), (b, a):
            if x.requires_grad:
                x.accumulate(_logaddexp_slope(x.array, other.array, dy), fresh=True, broadcast=True)

    return g.record("logaddexp", _logaddexp(a.array, b.array), (a, b), backward)


@unary_op
def sqrt(g: Tape, x: Operand) -> Tensor:
    """√x. dx = dy / 2y, which is infinite at 0.

    >>> Graph().sqrt([4, 9]).data.tolist()
    [2.0, 3.0]
    """
    (x,) = g.operands(x)
    y = tracing.sqrt(x.array)

    def backward(dy: Array) -> None:
        x.accumulate(over(dy, plus(y, y)), fresh=True)

    return g.record("sqrt", y, (x,), backward)


@unary_op
def sin(g: Tape, x: Operand) -> Tensor:
    """sin x. dx = cos x ⊙ dy.

    >>> Graph().sin(np.pi / 2).item()
    1.0
    """
    (x,) = g.operands(x)

    def backward(dy: Array) -> None:
        x.accumulate(times(tracing.cos(x.array), dy), fresh=True)

    return g.record("sin", tracing.sin(x.array), (x,), backward)


@unary_op
def cos(g: Tape, x: Operand) -> Tensor:
    """cos x. dx = −sin x ⊙ dy.

    >>> Graph().cos(np.pi).item()
    -1.0
    """
    (x,) = g.operands(x)

    def backward(dy: Array) -> None:
        x.accumulate(times(tracing.sin(x.array), -dy), fresh=True)

    return g.record("cos", tracing.cos(x.array), (x,), backward)


_erf_slope = tracing.formula(lambda x, dy: 2 / math.sqrt(math.pi) * np.exp(-x * x) * dy)


@unary_op
def erf(g: Tape, x: Operand) -> Tensor:
    """The error function. dx = 2/√π·exp(−x²) ⊙ dy.

    >>> Graph().erf([0, np.inf]).data.tolist()
    [0.0, 1.0]
    """
    (x,) = g.operands(x)

    def backward(dy: Array) -> None:
        x.accumulate(_erf_slope(x.array, dy), fresh=True)

    return g.record("erf", tracing.erf(x.array), (x,), backward)
