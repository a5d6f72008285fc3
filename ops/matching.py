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
from tape.ops import (
    activations,
    arithmetic,
    elementary,
    indexing,
    products,
    reductions,
    scans,
    selection,
    shape,
)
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

    return g.record("cast", x.array.astype(dtype), (x,), backward)


@op
def add_at(g: Tape, x: Operand, key: Any, values: Operand) -> Tensor:
    """A copy of x with `values` added to x[key], every share of them. dx = dy."""
    x, values = g.operands(x, values)
    parts, ids = primitives.split_key(key)
    y: Array = primitives.add_at(x.array, values.array, *ids, key=parts)

    def backward(dy: Array) -> None:
        x.accumulate(dy)
        values.accumulate(dy[key])

    return g.record("add_at", y, (x, values), backward)


@op
def entrywise(g: Tape, function: Any, *operands: Operand) -> Tensor:
    """A ufunc that has no op of its own. Its derivatives are in `SLOPES`."""
    xs = g.operands(*operands)
    y: Array = function(*[x.array for x in xs])

    def backward(dy: Array) -> None:
        slopes = SLOPES[function.name](y, *[x.array for x in xs])
        for x, slope in zip(xs, slopes if len(xs) > 1 else [slopes], strict=True):
            x.accumulate((slope * dy).astype(dy.dtype), broadcast=True)

    return g.record(function.name, y, xs, backward)


@op
def gradient(g: Tape, dx: Operand, x: Tensor) -> Tensor:
    """dx, as a function of x even if it is constant, so that its derivative is 0 and no error."""
    dx, x = g.operands(dx, x)
    return g.record("gradient", dx.array.copy(), (dx, x), dx.accumulate)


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
    "sqrt": elementary.sqrt,
    "exp": elementary.exp,
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "logaddexp": elementary.logaddexp,
    "sin": elementary.sin,
    "cos": elementary.cos,
    "erf": elementary.erf,
    "maximum": selection.maximum,
    "minimum": selection.minimum,
    "where": selection.where,
    "tanh": activations.tanh,
    "sigmoid": activations.sigmoid,
    "softplus": activations.softplus,
    "cast": cast,
    "matmul": products.matmul,
    "sum": _sum,
    "max": lambda g, x, axes: reductions.max(g, x, axes, keepdims=True),
    "cumsum": scans.cumsum,
    "reshape": shape.reshape,
    "transpose": shape.transpose,
    "broadcast": shape.broadcast_to,
    "concatenate": lambda g, *xs, axis: shape.concat(g, xs, axis),
    "index": lambda g, x, *ids, key: indexing.index(g, x, _index(key, ids)),
    "put": lambda g, x, values, *ids, key: indexing.put(g, x, _index(key, ids), values),
    "add_at": lambda g, x, values, *ids, key: add_at(g, x, _index(key, ids), values),
}


def _index(key: Key, ids: Any) -> Any:
    parts = joined_key(key, ids)
    return parts[0] if len(parts) == 1 and parts[0] is not None else parts


def op_for(primitive: Any) -> Callable[..., Tensor] | None:
    """The op that computes what a primitive does, if there is one."""
    if primitive.name in SLOPES:
        return lambda g, *xs: entrywise(g, primitive, *xs)
    return OPS.get(primitive.name)


def _bell(x: Any) -> Any:
    return np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


_LOG_2, _HALF_ROOT_PI = math.log(2), math.sqrt(math.pi) / 2

# For the other ufuncs of NumPy and SciPy: the slope by each input, from the result and the inputs.
SLOPES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["positive", "conjugate"], lambda y, x: 1),
    **dict.fromkeys(["deg2rad", "radians"], lambda y, x: math.pi / 180),
    **dict.fromkeys(["rad2deg", "degrees"], lambda y, x: 180 / math.pi),
    "reciprocal": lambda y, x: -y * y,
    "cbrt": lambda y, x: 1 / (3 * y * y),
    "exp2": lambda y, x: y * _LOG_2,
    "log2": lambda y, x: 1 / (x * _LOG_2),
    "log10": lambda y, x: 1 / (x * math.log(10)),
    "tan": lambda y, x: 1 + y * y,
    "sinh": lambda y, x: np.cosh(x),
    "cosh": lambda y, x: np.sinh(x),
    "arcsin": lambda y, x: 1 / np.sqrt((1 - x) * (1 + x)),
    "arccos": lambda y, x: -1 / np.sqrt((1 - x) * (1 + x)),
    "arctan": lambda y, x: 1 / (1 + x * x),
    "arcsinh": lambda y, x: 1 / np.hypot(x, 1),
    "arccosh": lambda y, x: 1 / (np.sqrt(x - 1) * np.sqrt(x + 1)),
    "arctanh": lambda y, x: 1 / ((1 - x) * (1 + x)),
    "hypot": lambda y, a, b: (a / y, b / y),
    "arctan2": lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "logaddexp2": lambda y, a, b: [np.exp2(x - np.where(y == -np.inf, 0, y)) for x in (a, b)],
    **dict.fromkeys(["remainder", "fmod"], lambda y, a, b: (1, np.rint((y - a) / b))),
    **dict.fromkeys(["fmax", "fmin"], lambda y, a, b: (y == a, y != a)),
    "copysign": lambda y, a, b: (np.sign(y) * np.sign(a), 0),
    "expit": lambda y, x: y * tracing.sigmoid(-x),
    "log_expit": lambda y, x: tracing.sigmoid(-x),
    "logit": lambda y, x: 1 / (x * (1 - x)),
    "erfc": lambda y, x: -np.exp(-x * x) / _HALF_ROOT_PI,
    "erfinv": lambda y, x: np.exp(y * y) * _HALF_ROOT_PI,
    **dict.fromkeys(["ndtr", "normal_cdf"], lambda y, x: _bell(x)),
    "log_ndtr": lambda y, x: np.exp(-x * x / 2 - y) / math.sqrt(2 * math.pi),
    "ndtri": lambda y, x: 1 / _bell(y),
}
PIECEWISE_CONSTANT = {"sign", "rint", "floor", "ceil", "trunc", "floor_divide", "heaviside"}
