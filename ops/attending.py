"""Attention, time first. Both ops are composed from others, and so need no backward."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tape.core import Operand, Tape, Tensor, arrays, op
from tape.ops import checks, reductions
from tape.ops.arithmetic import mul, where
from tape.ops.normalization import softmax
from tape.ops.products import matmul
from tape.ops.shape import broadcast_to, reshape, stack, transpose


@op
def attention(
    g: Tape, values: Operand | Sequence[Operand], weights: Operand | Sequence[Operand]
) -> Tensor:
    """Σₛ weights[s]·values[s]: values (S, ..., D) or a list of S, weights (S, ...), y (..., D).

    >>> Graph().attention([[1, 0], [0, 1]], [0.25, 0.75]).data.tolist()
    [0.25, 0.75]
    """
    v, w = g.operands(_stacked(g, values), _stacked(g, weights))
    if v.ndim < 2 or v.shape[:-1] != w.shape or len(v) == 0:
        raise ValueError(
            f"attention: the values have shape {v.shape} and the weights {w.shape}, "
            "but they must be (S, ..., D) and (S, ...) with S at least 1"
        )
    return reductions.sum(g, mul(g, v, reshape(g, w, (*w.shape, 1))), axis=0)


def _stacked(g: Tape, xs: Any) -> Any:
    """A list of tensors or arrays as one value. Plain numbers wait for the other side's dtype."""
    has_dtypes = isinstance(xs, list | tuple) and any(arrays.own_dtype(x) is not None for x in xs)
    return stack(g, xs) if has_dtypes else xs


@op
def dot_product_attention(
    g: Tape,
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Any = None,
    causal: bool = False,
    time_axis: int = 0,
) -> Tensor:
    """softmax(q·kᵀ/√D)·v, for q (T, ..., D) and k, v (S, ..., D); the middle is batch and heads.

    `mask` broadcasts to (..., T, S), and true means "may attend". `causal` lets query t see keys
    0 to t. A query with nothing to attend to gives zeros. `time_axis=-2` is PyTorch's layout.
    A step that no query may see can hold anything; a NaN in v that one may see reaches them all.

    >>> x = [[1.0], [3.0]]
    >>> Graph().dot_product_attention([[0], [0]], x, x, causal=True).data.tolist()
    [[1.0], [2.0]]
    """
    name = "dot_product_attention"
    q, k, v = g.operands(q, k, v)
    problem = f"{name}: q, k and v have shapes {q.shape}, {k.shape} and {v.shape}"
    axis = checks.one_axis(name, time_axis, q.ndim)
    if not q.ndim == k.ndim == v.ndim or axis == q.ndim - 1:
        raise ValueError(f"{problem}, but each needs the same axes: time, any others, and features")
    if q.shape[-1] != k.shape[-1] or k.shape[axis] != v.shape[axis] or 0 in (q.size, k.size):
        raise ValueError(f"{problem}, but q and k need one width and k and v one length, above 0")
    others = [one for one in range(q.ndim - 1) if one != axis]
    order = [*others, axis, q.ndim - 1]
    batches = [tuple(x.shape[one] for one in others) for x in (q, k, v)]
    checks.common_shape(problem, *batches)
    T, S = q.shape[axis], k.shape[axis]

    allowed: Any = np.tri(T, S, dtype=bool) if causal else None
    if mask is not None:
        mask = _as_allowed(g, mask, (*np.broadcast_shapes(*batches[:2]), T, S))
        allowed = mask if allowed is None else where(g, allowed, mask, 0)
    q, k, v = (transpose(g, x, order) for x in (q, k, v))  # (..., time, D)
    if allowed is not None:  # padding may hold NaN, which a weight of 0 would let through
        asking = reductions.max(g, allowed, axis=-1, keepdims=True)
        seen = reductions.max(g, allowed, axis=-2)
        seen = reshape(g, seen, (*seen.shape, 1))
        q, k, v = where(g, asking, q, 0), where(g, seen, k, 0), where(g, seen, v, 0)

    keys = transpose(g, k, [*range(k.ndim - 2), -1, -2])
    scores = mul(g, matmul(g, q, keys), 1 / math.sqrt(q.shape[-1]))
    if allowed is not None:
        scores = where(g, allowed, scores, -np.inf)
    y = matmul(g, softmax(g, scores), v)
    return transpose(g, y, [order.index(one) for one in range(y.ndim)])


def _as_allowed(g: Tape, mask: Any, shape: tuple[int, ...]) -> Any:
    checks.check_values(g, _require_boolean, mask)
    ones = where(g, mask, 1, 0)
    if checks.common_shape("dot_product_attention's mask", ones.shape, shape) != shape:
        raise ValueError(f"dot_product_attention: the mask {ones.shape} does not fit {shape}")
    return broadcast_to(g, ones, shape)


def _require_boolean(mask: Any) -> None:
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError("dot_product_attention: the mask must be boolean, true for 'may attend'")
