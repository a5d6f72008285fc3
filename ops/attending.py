"""Attention, time first. Both ops are composed from others, and so need no backward."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tape.core import Operand, Tape, Tensor, arrays, op
from tape.kernels import Array
from tape.ops import checks, reductions
from tape.ops.arithmetic import add, mul, where
from tape.ops.normalization import softmax
from tape.ops.products import matmul
from tape.ops.shape import reshape, stack, transpose

_NAME = "dot_product_attention"
_CURE = "Pass an additive mask as bias=, and any other as booleans"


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
    bias: Operand | None = None,
    scale: float | None = None,
    offset: int | None = None,
) -> Tensor:
    """softmax(scale·q·kᵀ + bias)·v, for q (T, ..., D) and k, v (S, ..., D). `scale` is 1/√D.

    The middle axes are batch and heads; `time_axis=-2` is PyTorch's layout. `bias` and the boolean
    `mask` broadcast to (..., T, S), and true means "may attend". `causal` lets query t see keys
    0 to t + `offset`. A query with nothing to attend to gives zeros. A step that no query may see
    can hold anything; a NaN in v that one may see reaches them all.

    >>> x = [[1.0], [3.0]]
    >>> Graph().dot_product_attention([[0], [0]], x, x, causal=True).data.tolist()
    [[1.0], [2.0]]
    >>> Graph().dot_product_attention([[0]], x, x, causal=True, offset=1).data.tolist()
    [[2.0]]
    """
    q, k, v, *biases = g.operands(q, k, v, *(() if bias is None else (bias,)))
    order, scores = _checked_layout(q, k, v, time_axis)
    if biases:
        if arrays.own_dtype(bias) == np.dtype(bool):
            raise TypeError(f"{_NAME}: the bias is added to the scores; pass booleans as mask=")
        _require_fit("bias", biases[0].shape, scores)
    mask = None if mask is None else _checked_mask(g, mask, scores)
    scale = q.shape[-1] ** -0.5 if scale is None else checks.setting(_NAME, "scale", scale)
    offset = _checked_offset(causal, offset, *scores[-2:])
    q, k, v = (transpose(g, x, order) for x in (q, k, v))
    y = _composed(g, q, k, v, *biases, mask=mask, scale=scale, offset=offset)
    return transpose(g, y, [order.index(one) for one in range(y.ndim)])


def _composed(
    g: Tape, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None,
    *, mask: Array | None, scale: float, offset: int | None,
) -> Tensor:  # fmt: skip
    """Attention on checked arguments (..., time, D). It is causal if there is an `offset`."""
    T, S = q.shape[-2], k.shape[-2]
    if offset is not None:
        earlier = np.arange(S) <= np.arange(T)[:, None] + offset
        mask = earlier if mask is None else mask & earlier
    if mask is not None:  # padding may hold NaN, which a weight of 0 would let through
        asking, seen = (np.expand_dims(mask.any(axis), -1) for axis in (-1, -2))
        q, k, v = where(g, asking, q, 0), where(g, seen, k, 0), where(g, seen, v, 0)
    keys = transpose(g, k, [*range(k.ndim - 2), -1, -2])
    scores = matmul(g, mul(g, q, scale), keys)  # scaled afterwards, it would overflow sooner
    if bias is not None:
        scores = add(g, scores, bias)
    if mask is not None:
        scores = where(g, mask, scores, -np.inf)
    return matmul(g, softmax(g, scores), v)


def _checked_layout(
    q: Tensor, k: Tensor, v: Tensor, time_axis: int
) -> tuple[list[int], tuple[int, ...]]:
    """The order of axes that gives (..., time, D), and the scores' shape (..., T, S)."""
    problem = f"{_NAME}: q, k and v have shapes {q.shape}, {k.shape} and {v.shape}"
    axis = checks.one_axis(_NAME, time_axis, q.ndim)
    if not q.ndim == k.ndim == v.ndim or axis == q.ndim - 1:
        raise ValueError(f"{problem}, but each needs the same axes: time, any others, and features")
    if q.shape[-1] != k.shape[-1] or k.shape[axis] != v.shape[axis] or 0 in (q.size, k.size):
        raise ValueError(f"{problem}, but q and k need one width and k and v one length, above 0")
    others = [one for one in range(q.ndim - 1) if one != axis]
    batches = [tuple(x.shape[one] for one in others) for x in (q, k, v)]
    checks.common_shape(problem, *batches)
    scores = *np.broadcast_shapes(*batches[:2]), q.shape[axis], k.shape[axis]
    return [*others, axis, q.ndim - 1], scores


def _checked_offset(causal: bool, offset: int | None, T: int, S: int) -> int | None:
    if offset is not None and not causal:
        raise ValueError(f"{_NAME}: offset= shifts the causal mask, so it needs causal=True")
    if causal and offset is None and T != S:
        checks.warn(
            f"{_NAME}: causal=True with unequal numbers of queries and keys lets query t see keys "
            "0 to t. If the queries are the last steps, as with cached keys, pass "
            "offset=keys - queries; if they are the first, pass offset=0"
        )
    return checks.whole_number(_NAME, "offset", 0 if offset is None else offset) if causal else None


def _checked_mask(g: Tape, mask: Any, scores: tuple[int, ...]) -> Array:
    """The mask as booleans (..., T or 1, S or 1)."""
    values = arrays.real(g.data_of(mask))
    _require_fit("mask", values.shape, scores)
    if values.dtype != bool:
        checks.check_values(g, _require_boolean, values)
    if values.dtype.kind == "f":
        checks.warn(f"{_NAME}: a mask of floats is read as booleans, so 0 hides a key. {_CURE}")
    return np.atleast_2d(values.astype(bool))


def _require_fit(what: str, shape: tuple[int, ...], scores: tuple[int, ...]) -> None:
    if checks.common_shape(f"{_NAME}'s {what}", shape, scores) != scores:
        raise ValueError(f"{_NAME}: the {what} {shape} does not fit the scores {scores}")


def _require_boolean(mask: Array) -> None:
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError(f"{_NAME}: the mask must be boolean, true for 'may attend'. {_CURE}")
