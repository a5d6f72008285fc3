"""Randomness, drawn from `g.rng`. Dropout and noise act only while `g.training`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from tape import arrays
from tape.core import Operand, Tensor
from tape.kernels import Array
from tape.ops import checks
from tape.ops.shape import Shape

if TYPE_CHECKING:
    from tape.graph import Graph


def draw_dropout(rng: np.random.Generator, shape: Shape, dtype: Any, p: float) -> Array:
    """0 with chance p, and otherwise 1/(1 − p). The pattern does not depend on the dtype."""
    p = checks.setting("dropout", "p", p, 0, 1)
    if p == 0:
        return np.ones(shape, dtype)
    kept = rng.random(shape, np.float32) >= p
    return np.asarray(np.multiply(kept, 1 / (1 - p) if p < 1 else 0, dtype=dtype))


def draw_normal(
    rng: np.random.Generator, shape: Shape, dtype: Any, std: float = 1.0, mean: float = 0.0
) -> Array:
    std = checks.setting("gaussian_noise", "std", std, low=0)
    return np.asarray(rng.normal(checks.setting("gaussian_noise", "mean", mean), std, shape), dtype)


def draw_uniform(rng: np.random.Generator, shape: Shape, dtype: Any) -> Array:
    return np.asarray(rng.random(shape, dtype))


def _unchanged(g: Graph, op: str, x: Tensor) -> Tensor:
    """x as a result of this graph. A leaf is copied, or it would pass for a parameter."""
    return g.record(op, x.data.copy(), (x,), x.accumulate) if x._origin is None else x


def dropout(g: Graph, x: Operand, p: float) -> Tensor:
    """Each entry zeroed with chance p, and the rest scaled by 1/(1 − p). dy is treated alike.

    >>> set(Graph().dropout(np.ones(100), 0.5).data.tolist()) == {0.0, 2.0}
    True
    """
    (x,) = g.operands(x)
    if checks.setting("dropout", "p", p, 0, 1) == 0 or not g.training:
        return _unchanged(g, "dropout", x)
    scales = draw_dropout(g.rng, x.shape, x.dtype, p)

    def backward(dy: Array) -> None:
        x.accumulate(scales * dy)

    return g.record("dropout", scales * x.data, (x,), backward)


def gaussian_noise(g: Graph, x: Operand, std: float, mean: float = 0.0) -> Tensor:
    """x plus normal noise. dx = dy.

    >>> Graph(training=False).gaussian_noise([1, 2], std=0.1).data.tolist()
    [1.0, 2.0]
    """
    (x,) = g.operands(x)
    checks.setting("gaussian_noise", "std", std, low=0)
    checks.setting("gaussian_noise", "mean", mean)
    if not g.training:
        return _unchanged(g, "gaussian_noise", x)

    def backward(dy: Array) -> None:
        x.accumulate(dy)

    y = x.data + draw_normal(g.rng, x.shape, x.dtype, std, mean)
    return g.record("gaussian_noise", y, (x,), backward)


def random_uniform(g: Graph, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
    """A constant, uniform on [0, 1), in either mode.

    >>> bool((Graph().random_uniform((2, 3)) < 1).all())
    True
    """
    shape = checks.whole_numbers("random_uniform", "each size", shape, least=0)
    y = draw_uniform(g.rng, shape, arrays.float_dtype(dtype))
    return g.record("random_uniform", y, (), None)


def random_normal(g: Graph, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
    """A constant from the standard normal distribution, in either mode.

    >>> Graph().random_normal((2, 3)).shape
    (2, 3)
    """
    shape = checks.whole_numbers("random_normal", "each size", shape, least=0)
    y = draw_normal(g.rng, shape, arrays.float_dtype(dtype))
    return g.record("random_normal", y, (), None)
