"""Attention, time first. Dot-product attention is a kernel, with a composed twin."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from tape import tracing
from tape.core import Operand, Tape, Tensor, arrays, op
from tape.core.arrays import Arrays
from tape.kernels import Array, one_query, rows
from tape.kernels import attention as many_queries
from tape.ops import checks, reductions
from tape.ops.arithmetic import add, mul
from tape.ops.noise import dropout
from tape.ops.normalization import softmax
from tape.ops.products import matmul
from tape.ops.selection import where
from tape.ops.shape import reshape, stack, transpose
from tape.tracing import shapes

_NAME = "dot_product_attention"
_CURE = "Pass an additive mask as bias=, and any other as booleans"
_LONG = 1 << 16  # steps. Even in blocks, float32 sums of more could drift

_Shape = tuple[int, ...]


@op
def attention(
    g: Tape, values: Operand | Sequence[Operand], weights: Operand | Sequence[Operand]
) -> Tensor:
    """Σₛ weights[s]·values[s]: values (S, ..., D) or a list of S, weights (S, ...), y (..., D).

    >>> Graph().attention([[1, 0], [0, 1]], [0.25, 0.75]).data.tolist()
    [0.25, 0.75]
    """
    v, w = g.operands(_stacked(g, values), _stacked(g, weights))
    if v.ndim < 2 or v.shape[:-1] != w.shape or v.shape[0] == 0:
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
    mask: Operand | None = None,
    causal: bool = False,
    time_axis: int = 0,
    bias: Operand | None = None,
    scale: float | None = None,
    offset: int | None = None,
) -> Tensor:
    """softmax(scale·q·kᵀ + bias)·v, for q (T, ..., D) and k, v (S, ..., D). `scale` is 1/√D.

    The middle axes are batch and heads; `time_axis=-2` is PyTorch's layout. `bias` and the boolean
    `mask` broadcast to (..., T, S), and true means "may attend". `causal` lets query t see keys
    0 to t + `offset`, which is required if T and S differ. A query with nothing to attend to gives
    zeros. A step that no query may see can hold anything; a NaN in v that one may see reaches all.

    >>> x = [[1.0], [3.0]]
    >>> Graph().dot_product_attention([[0], [0]], x, x, causal=True).data.tolist()
    [[1.0], [2.0]]
    >>> Graph().dot_product_attention([[0]], x, x, causal=True, offset=1).data.tolist()
    [[2.0]]
    """
    arguments = _checked(g, (q, k, v), mask, causal, time_axis, bias, scale, offset)
    q, _, v, *_ = arguments[0]
    if tracing.runs_kernels(q.array) and v.size:
        return _fused(g, *arguments)
    return _composed(g, *arguments)[0]


def attention_with_weights(
    g: Tape, q: Operand, k: Operand, v: Operand, mask: Operand | None, causal: bool,
    *, bias: Operand | None, offset: int | None, rate: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`dot_product_attention`, and its weights (..., T, S), which get dropout at this `rate`."""
    return _composed(g, *_checked(g, (q, k, v), mask, causal, 0, bias, None, offset), rate)


def _checked(
    g: Tape, given: tuple[Operand, ...], mask: Operand | None, causal: bool, time_axis: int,
    bias: Operand | None, scale: float | None, offset: int | None,
) -> tuple[tuple[Tensor, ...], int, Array | None, float, int | None]:  # fmt: skip
    """The arguments that `_fused` and `_composed` take."""
    q, k, v, *biases = inputs = g.operands(*given, *(() if bias is None else (bias,)))
    axis = checks.one_axis(_NAME, time_axis, q.ndim)
    runs_kernels = tracing.runs_kernels(q.array)  # or else a size may be unknown, and so no key
    scores = (_scores_shape if runs_kernels else _scores_shape.__wrapped__)(
        q.shape, k.shape, v.shape, axis
    )
    if biases:
        if arrays.own_dtype(bias) == np.dtype(bool):
            raise TypeError(f"{_NAME}: the bias is added to the scores; pass booleans as mask=")
        _require_fit("bias", biases[0].shape, scores)
    if mask is not None:
        _require_fit("mask", checks.shape_of(mask), scores)
        mask = np.atleast_2d(boolean_mask(g, mask))
    scale = q.shape[-1] ** -0.5 if scale is None else checks.setting(_NAME, "scale", scale)
    return inputs, axis, mask, scale, _checked_offset(causal, offset, *scores[-2:])


def _fused(
    g: Tape, inputs: tuple[Tensor, ...], axis: int, mask: Array | None, scale: float,
    offset: int | None,
) -> Tensor:  # fmt: skip
    """Attention on checked q, k, v and perhaps a bias. It is causal if there is an `offset`."""
    q, k, v, *biases = inputs
    T, S, D, E = q.shape[axis], k.shape[axis], q.shape[-1], v.shape[-1]
    dtype = np.dtype(float) if max(T, S) > _LONG or max(D, E) > rows.LONG else q.dtype
    most = float(np.finfo(q.dtype).max)  # stands for +inf, which the kernel could not subtract
    bias = np.minimum(np.atleast_2d(biases[0].array), most) if biases else np.empty((0, 0))
    mask = np.empty((0, 0), bool) if mask is None else mask
    batch, heads = _heads(q.shape, k.shape, v.shape, axis, bias.shape[:-2], mask.shape[:-2])
    xs = [tracing.dense(x.array, dtype).reshape(_around(x.shape, axis)) for x in (q, k, v)]
    offset = S if offset is None else min(max(offset, -T), S)
    settings = _by_key(bias, dtype), _by_key(mask, mask.dtype), heads, np.array([scale]), offset

    def shape(steps: int, width: int) -> _Shape:
        return *batch[:axis], steps, *batch[axis:], width

    def empty(steps: int, width: int) -> Array:
        return tracing.empty(_around(shape(steps, width), axis), xs[0])

    kernels = one_query if T == 1 else many_queries
    softmaxes = tracing.empty((len(heads), 1, S) if T == 1 else (len(heads), 2, T), xs[0])
    y = empty(T, E)
    shared = *xs, *settings, softmaxes, y
    work = len(heads) * max(T, 16) * S * (D + E)

    def part(more: Arrays, writes: Arrays, first: int, last: int) -> tracing.Launch:
        scratch = tracing.empty((kernels.scratch_size(S, D, E),), y, True)
        return (*shared, *more, scratch, first, last), (*writes, scratch)

    forward_part = functools.partial(part, (), (softmaxes, y))
    tracing.launch_parts(kernels.forward, forward_part, len(heads), work, y)

    def backward(dy: Array) -> None:
        dy = tracing.dense(dy, dtype).reshape(y.shape)
        dxs, dbiases = (empty(T, D), empty(S, D), empty(S, E)), {}
        learns_bias = biases and biases[0].requires_grad

        def backward_part(first: int, last: int) -> tracing.Launch:
            dbiases[first] = tracing.zeros(settings[0].shape if learns_bias else (0, 0, 0), y)
            written = *dxs, dbiases[first]
            return part((dy, *written), written, first, last)

        tracing.launch_parts(kernels.backward, backward_part, len(heads), 2 * work, y)
        for x, dx in zip(inputs, dxs, strict=False):
            x.accumulate(dx.reshape(shape(dx.shape[1], dx.shape[3])), fresh=True, broadcast=True)
        if learns_bias:  # in a fixed order, so that rounding repeats
            dbias = functools.reduce(np.add, [dbiases[first] for first in sorted(dbiases)])
            biases[0].accumulate(dbias.swapaxes(1, 2).reshape(biases[0].shape))

    return g.record(_NAME, y.reshape(shape(T, E)).astype(q.dtype, copy=False), inputs, backward)


def _around(shape: _Shape, axis: int) -> _Shape:
    """(outer, time, inner, width)."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 : -1]), shape[-1]


def _by_key(x: Array, dtype: np.dtype[Any]) -> Array:
    """A bias or mask (..., T, S) as a new (count, S, T)."""
    return x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]).swapaxes(1, 2).astype(dtype, "C")


@functools.lru_cache(16)
def _heads(q: _Shape, k: _Shape, v: _Shape, axis: int, *others: _Shape) -> tuple[_Shape, Array]:
    """The result's batch axes, and for each entry of those its place in each input's."""
    batches = [*[x[:axis] + x[axis + 1 : -1] for x in (q, k, v)], *others]
    places = np.broadcast_arrays(*[np.arange(math.prod(one)).reshape(one) for one in batches])
    return places[0].shape, np.stack(places, -1).reshape(-1, len(batches))


def _composed(
    g: Any, inputs: tuple[Tensor, ...], axis: int, mask: Array | None, scale: float,
    offset: int | None, rate: float = 0.0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The same from other ops, for higher derivatives; and all T × S weights, which it holds."""
    *order, last = (one for one in range(inputs[0].ndim) if one != axis)
    order += [axis, last]
    q, k, v = (transpose(g, x, order) for x in inputs[:3])
    T, S = q.shape[-2], k.shape[-2]
    if offset is not None:
        earlier = tracing.arange(S) <= tracing.arange(T)[:, None] + offset
        mask = earlier if mask is None else mask & earlier
    if mask is not None:  # padding may hold NaN, which a weight of 0 would let through
        asking, seen = (np.expand_dims(mask.any(axis), -1) for axis in (-1, -2))
        q, k, v = where(g, asking, q, 0), where(g, seen, k, 0), where(g, seen, v, 0)
    keys = transpose(g, k, [*range(k.ndim - 2), -1, -2])
    scores = matmul(g, mul(g, q, scale), keys)  # scaled afterwards, it would overflow sooner
    for bias in inputs[3:]:
        scores = add(g, scores, bias)
    if mask is not None:
        scores = where(g, mask, scores, -np.inf)
    weights = dropout(g, softmax(g, scores), rate) if rate else softmax(g, scores)
    y = matmul(g, weights, v)
    return transpose(g, y, [order.index(one) for one in range(y.ndim)]), weights


@functools.lru_cache(16)
def _scores_shape(q: _Shape, k: _Shape, v: _Shape, axis: int) -> _Shape:
    """(..., T, S), if the three shapes fit together."""

    def refuse(need: str) -> NoReturn:
        raise ValueError(f"{_NAME}: q, k and v have shapes {q}, {k} and {v}, but {need}") from None

    if not len(q) == len(k) == len(v) or axis == len(q) - 1:
        refuse("each needs the same axes: time, any others, and features")
    if q[-1] != k[-1] or k[axis] != v[axis] or 0 in q + k:
        refuse("q and k need one width and k and v one length, above 0")
    batches = [x[:axis] + x[axis + 1 : -1] for x in (q, k, v)]
    try:
        shapes.common(*batches)
    except ValueError:
        refuse("one cannot broadcast their batch axes, whose sizes must be equal or 1")
    return *shapes.common(*batches[:2]), q[axis], k[axis]


def _checked_offset(causal: bool, offset: int | None, T: int, S: int) -> int | None:
    if offset is not None and not causal:
        raise ValueError(f"{_NAME}: offset= shifts the causal mask, so it needs causal=True")
    if causal and offset is None and T != S:
        raise ValueError(
            f"{_NAME}: causal=True with {T} queries and {S} keys needs to know how they line up. "
            "If the queries are the last steps, as with cached keys, pass offset=keys - queries; "
            "if they are the first, pass offset=0"
        )
    return checks.whole_number(_NAME, "offset", 0 if offset is None else offset) if causal else None


def boolean_mask(g: Tape, mask: Operand) -> Array:
    """An attention mask as booleans, unless it may have been meant to be added to the scores."""
    values = arrays.real(g.data_of(mask))
    if values.dtype != bool:
        checks.check_values(g, _require_boolean, values)
    return values.astype(bool)


def _require_fit(what: str, shape: _Shape, scores: _Shape) -> None:
    if checks.common_shape(f"{_NAME}'s {what}", shape, scores) != scores:
        raise ValueError(f"{_NAME}: the {what} {shape} does not fit the scores {scores}")


def _require_boolean(mask: Array) -> None:
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError(f"{_NAME}: the mask must be boolean, true for 'may attend'. {_CURE}")
    if mask.dtype.kind == "f" and not mask.any():
        raise ValueError(
            f"{_NAME}: a mask of float zeros hides every key if it is read as booleans, and none "
            f"if it is added to the scores. {_CURE}"
        )
