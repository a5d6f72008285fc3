"""The op that matches each primitive, through which a backward pass is itself differentiated.

A few exist for that alone, and are no methods of `Graph`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tape import tracing
from tape.core import Operand, Tape, Tensor, op
from tape.kernels import Array
from tape.ops import activations, arithmetic, products, reductions, shape
from tape.tracing import primitives
from tape.tracing.primitives import Key, joined_key


@op
def cast(g: Tape, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """x in another float dtype. dx = dy."""
    if dtype not in (np.float32, np.float64):
        raise tracing.Untraceable(f"a cast to {dtype}")
    (x,) = g.operands(x)

    def backward(dy: Array) -> None:
        x.accumulate(dy.astype(x.dtype))

    return g.record("cast", x.data.astype(dtype), (x,), backward)


@op
def add_at(g: Tape, x: Operand, key: Any, values: Operand) -> Tensor:
    """A copy of x with `values` added to x[key], every share of them. dx = dy."""
    x, values = g.operands(x, values)
    parts, ids = primitives.split_key(key)
    y: Array = primitives.add_at(x.data, values.data, *ids, key=parts)

    def backward(dy: Array) -> None:
        x.accumulate(dy)
        values.accumulate(dy[key])

    return g.record("add_at", y, (x, values), backward)


@op
def arctan(g: Tape, x: Operand) -> Tensor:
    """arctan x. dx = dy / (1 + x²)."""
    (x,) = g.operands(x)

    def backward(dy: Array) -> None:
        x.accumulate(dy / (1 + x.data * x.data))

    return g.record("arctan", np.arctan(x.data), (x,), backward)


@op
def gradient(g: Tape, dx: Operand, x: Tensor) -> Tensor:
    """dx, as a function of x even if it is constant, so that its derivative is 0 and no error."""
    dx, x = g.operands(dx, x)
    return g.record("gradient", dx.data.copy(), (dx, x), dx.accumulate)


def _sum(g: Tape, x: Tensor, axes: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
    return reductions.sum(g, x if x.dtype == dtype else cast(g, x, dtype), axes, keepdims=True)


# Each is called as its primitive is, after a graph.
OPS: dict[str, Callable[..., Tensor]] = {
    "add": arithmetic.add,
    "subtract": arithmetic.sub,
    "multiply": arithmetic.mul,
    "divide": arithmetic.div,
    "negative": arithmetic.neg,
    "absolute": arithmetic.abs,
    "fabs": arithmetic.abs,
    "power": arithmetic.power,
    "sqrt": arithmetic.sqrt,
    "exp": arithmetic.exp,
    "expm1": arithmetic.expm1,
    "log": arithmetic.log,
    "log1p": arithmetic.log1p,
    "sin": arithmetic.sin,
    "cos": arithmetic.cos,
    "arctan": arctan,
    "erf": arithmetic.erf,
    "maximum": arithmetic.maximum,
    "minimum": arithmetic.minimum,
    "where": arithmetic.where,
    "tanh": activations.tanh,
    "sigmoid": activations.sigmoid,
    "softplus": activations.softplus,
    "cast": cast,
    "matmul": products.matmul,
    "sum": _sum,
    "max": lambda g, x, axes: reductions.max(g, x, axes, keepdims=True),
    "cumsum": reductions.cumsum,
    "reshape": shape.reshape,
    "transpose": shape.transpose,
    "broadcast": shape.broadcast_to,
    "concatenate": lambda g, *xs, axis: shape.concat(g, xs, axis),
    "index": lambda g, x, *ids, key: shape.index(g, x, _index(key, ids)),
    "put": lambda g, x, values, *ids, key: shape.put(g, x, _index(key, ids), values),
    "add_at": lambda g, x, values, *ids, key: add_at(g, x, _index(key, ids), values),
}


def _index(key: Key, ids: Any) -> Any:
    parts = joined_key(key, ids)
    return parts[0] if len(parts) == 1 and parts[0] is not None else parts


def _logaddexp(a: Any, b: Any) -> Any:
    larger, smaller = np.where(a >= b, a, b), np.where(a >= b, b, a)
    return larger + tracing.softplus(smaller - np.where(larger == -np.inf, 0, larger))


def _arctan2(y: Any, x: Any) -> Any:
    steep = abs(y) > abs(x)
    angle = np.arctan(np.where(steep, -x, y) / np.where(steep, y, x))
    return angle + np.where(steep, math.pi / 2, math.pi * (x < 0)) * np.where(y < 0, -1, 1)


def _arcsinh(x: Any) -> Any:
    sign = np.where(x < 0, -1, 1).astype(x.dtype)
    return sign * np.log1p(sign * x + x * x / (1 + np.sqrt(1 + x * x)))


# The ufuncs of NumPy and SciPy that come down to those.
COMPOSED: dict[str, Callable[..., Any]] = {
    "positive": lambda x: x * 1,
    "conjugate": lambda x: x * 1,
    "reciprocal": lambda x: 1 / x,
    "cbrt": lambda x: np.sign(x) * abs(x) ** (1 / 3),
    "hypot": lambda a, b: np.sqrt(a * a + b * b),
    "exp2": lambda x: np.exp(x * math.log(2)),
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "logaddexp": _logaddexp,
    "tan": lambda x: np.sin(x) / np.cos(x),
    "sinh": lambda x: (np.expm1(x) - np.expm1(-x)) / 2,
    "cosh": lambda x: (np.exp(x) + np.exp(-x)) / 2,
    "arcsin": lambda x: 2 * np.arctan(x / (1 + np.sqrt((1 - x) * (1 + x)))),
    "arccos": lambda x: 2 * np.arctan(np.sqrt((1 - x) / (1 + x))),
    "arctan2": lambda y, x: _arctan2(y, x).astype(x.dtype),
    "arcsinh": _arcsinh,
    "arccosh": lambda x: np.log(x + np.sqrt((x - 1) * (x + 1))),
    "arctanh": lambda x: (np.log1p(x) - np.log1p(-x)) / 2,
    "remainder": lambda a, b: a - b * (a // b),
    "copysign": lambda a, b: np.where(np.signbit(a) == np.signbit(b), a, -a),
    "expit": tracing.sigmoid,
    "erfc": lambda x: 1 - tracing.erf(x),
    "ndtr": tracing.normal_cdf,
}
PIECEWISE_CONSTANT = {"sign", "rint", "floor", "ceil", "trunc", "floor_divide", "heaviside"}
