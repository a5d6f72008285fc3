"""Multi-head attention, on `dot_product_attention`."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tape.core import Operand, Tensor
from tape.graph import Graph
from tape.nn import init
from tape.nn.building import Builder, Seed
from tape.nn.inputs import real_steps, swapped
from tape.nn.layers import Linear
from tape.nn.module import Module
from tape.ops import checks
from tape.ops.checks import shape_of
from tape.ops.fused.attention import attention_with_weights, boolean_mask

_NAME, _ROLES = "MultiheadAttention", ("query", "key", "value")


class MultiheadAttention(Module):
    """Attention in several heads (Vaswani et al. 2017), with PyTorch's parameters.

    `y, cache = layer(g, query, key=None, value=None, ...)`. Without `key` it is self-attention, and
    `value` defaults to `key`. One example may come without the batch axis.

        query, y    (T, B, embed_dim)
        key, value  (steps, B, kdim) and (steps, B, vdim)
        cache       the projected keys and values, each (S, B, heads, embed_dim / heads). The new
                    ones follow those of a cache that is passed in, unless `append` is false
        lengths     B integers from 0 to S. Later keys are padding; in self-attention y is 0 there
        mask, bias  (T, S), or four axes that broadcast to (B, heads, T, S). True is "may attend"
        causal      no query sees a later key; the queries are the last T of the S steps

    With `batch_first`, query, key, value and y are (B, steps, ...); the cache stays as it is.
    `need_weights=True` adds a third result: each head's weights, (B, heads, T, S). In training,
    `dropout` acts on those. Either holds all T × S weights in memory, which is otherwise avoided.

    >>> layer, g = tape.nn.MultiheadAttention(8, 2), Graph()
    >>> _, cache = layer(g, np.ones((5, 3, 8)), causal=True)
    >>> y, (keys, _) = layer(g, np.ones((1, 3, 8)), causal=True, cache=cache)
    >>> y.shape, keys.shape
    ((1, 3, 8), (6, 3, 2, 4))
    >>> layer(g, np.ones((5, 3, 8)), need_weights=True)[2].shape
    (3, 2, 5, 5)
    """

    def __init__(
        self, embed_dim: int, num_heads: int, *, dropout: float = 0.0, bias: bool = True,
        kdim: int | None = None, vdim: int | None = None, batch_first: bool = False,
        rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = Builder(self, rng, dtype)
        self.embed_dim = D = build.size("embed_dim", embed_dim)
        self.num_heads = build.size("num_heads", num_heads)
        if D % self.num_heads:
            raise ValueError(f"{_NAME}: num_heads ({num_heads}) must divide embed_dim ({D})")
        self.kdim = D if kdim is None else build.size("kdim", kdim)
        self.vdim = D if vdim is None else build.size("vdim", vdim)
        self.dropout = checks.setting(_NAME, "dropout", dropout, 0, 1)
        self.batch_first = build.flag("batch_first", batch_first)

        def weight(name: str, *shape: int) -> Tensor:
            return init.xavier_uniform(build.full(name, shape, 0), rng=build.rng)

        if self.kdim == self.vdim == D:
            self.in_proj_weight = weight("in_proj_weight", 3 * D, D)
        else:
            self.q_proj_weight = weight("q_proj_weight", D, D)
            self.k_proj_weight = weight("k_proj_weight", D, self.kdim)
            self.v_proj_weight = weight("v_proj_weight", D, self.vdim)
        has_bias = build.flag("bias", bias)
        self.in_proj_bias = build.full("in_proj_bias", (3 * D,), 0) if has_bias else None
        self.out_proj = Linear(D, D, has_bias, rng=build.rng, dtype=dtype)
        if self.out_proj.bias is not None:
            self.out_proj.bias.data[:] = 0

    def forward(
        self, g: Graph, query: Operand, key: Operand | None = None, value: Operand | None = None,
        *, lengths: ArrayLike | None = None, mask: Operand | None = None,
        bias: Operand | None = None, causal: bool = False,
        cache: tuple[Operand, Operand] | None = None, append: bool = True,
        need_weights: bool = False,
    ) -> tuple[Any, ...]:  # fmt: skip
        if not append and (cache is None or key is not None):
            raise TypeError(
                f"{_NAME}: append=False attends to the cache alone; pass it, and no key"
            )
        if key is None and value is not None:
            raise TypeError(f"{_NAME}: a value needs its key")
        is_self = append and key is None
        given = [query] if key is None else [query, key, key if value is None else value]
        xs = list(g.operands(self.out_proj.weight, *given)[1:])  # constants take the layer's dtype
        batch = self._batch(xs * 3 if is_self else xs, mask=mask, bias=bias)
        if swaps := self.batch_first and batch:
            xs = [swapped(g, x) for x in xs]
        old = 0 if cache is None else self._cached_steps(cache, batch)
        T, S = xs[0].shape[0], old + xs[-1].shape[0] * append
        if lengths is not None:
            real = real_steps(g, _NAME, lengths, S, batch)  # (S, B)
            new = real[old:, ..., None]
            for i in [0] if is_self else range(1, len(xs)):  # 0·NaN would spoil a weight's gradient
                xs[i] = g.where(new, xs[i], 0)
            seen = real.T.reshape(*batch, 1, 1, S)
            checks.common_shape(f"{_NAME}'s mask", shape_of(mask), seen.shape)
            mask = seen if mask is None else np.logical_and(seen, boolean_mask(g, mask))
        q, *pair = self._projected(g, xs * 3 if is_self else xs)
        if cache is not None:
            cached = g.operands(q, *cache)[1:]
            pair = [g.concat(x, 0) for x in zip(cached, pair, strict=True)] if append else [*cached]
        k, v = pair
        offset = S - T if causal else None
        rate = self.dropout if self.dropout and g.training else 0.0
        if checks.flag(_NAME, "need_weights", need_weights) or rate:
            y, weights = attention_with_weights(
                g, q, k, v, mask, causal, bias=bias, offset=offset, rate=rate
            )
        else:
            y = g.dot_product_attention(q, k, v, mask, causal, bias=bias, offset=offset)
        y = self.out_proj(g, g.reshape(y, (T, *batch, self.embed_dim)))
        if is_self and lengths is not None:
            y = g.where(new, y, 0)
            if need_weights:
                weights = g.where(real[old:].T.reshape(*batch, 1, T, 1), weights, 0)
        y = swapped(g, y) if swaps else y
        return (y, (k, v), weights) if need_weights else (y, (k, v))

    def _projected(self, g: Graph, xs: list[Tensor]) -> list[Tensor]:
        """Queries, and any keys and values: each (steps, B, heads, head size)."""
        if self.kdim == self.vdim == self.embed_dim:
            weights = [*g.split(self.in_proj_weight, 3, axis=0)]
        else:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        biases = [None] * 3 if self.in_proj_bias is None else g.split(self.in_proj_bias, 3)
        parts = [g.linear(x, weights[i], biases[i]) for i, x in enumerate(xs)]
        return [g.reshape(x, (*x.shape[:-1], self.num_heads, -1)) for x in parts]

    def _batch(self, xs: list[Tensor], **more: Operand | None) -> tuple[int, ...]:
        """The batch axis, if any, once nothing is seen to broadcast by mistake."""
        time = int(self.batch_first and xs[0].ndim > 2)  # its axis
        others = [x.shape[:time] + x.shape[time + 1 :] for x in xs]
        batch, widths = others[0][:-1][:1], (self.embed_dim, self.kdim, self.vdim)
        for name, x, found, width in zip(_ROLES, xs, others, widths, strict=False):
            if found != (*batch, width):
                axes = (*batch, "time") if time else ("time", *batch)
                needed = ", ".join(map(str, (*axes, width)))
                raise ValueError(
                    f"{_NAME}: the {name} has shape {x.shape}, but it needs ({needed})"
                )
        for name, scores in more.items():
            if batch and len(shape_of(scores)) == 3:
                raise ValueError(
                    f"{_NAME}: a {name} of shape {shape_of(scores)} could be for each example or "
                    "for each head; give it four axes, (batch or 1, heads or 1, queries, keys)"
                )
        return batch

    def _cached_steps(self, cache: object, batch: tuple[int, ...]) -> int:
        step = (*batch, self.num_heads, self.embed_dim // self.num_heads)
        shapes = [shape_of(x) for x in cache] if isinstance(cache, tuple | list) else []
        if len(shapes) != 2 or shapes[0] != shapes[1] or shapes[0][1:] != step:
            raise ValueError(
                f"{_NAME}: the cache must be a pair of keys and values, each of shape "
                f"{('steps', *step)}, not {shapes or type(cache).__name__}"
            )
        return shapes[0][0]
