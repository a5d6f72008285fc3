"""A fused recurrent op as one of ONNX's nodes `RNN`, `GRU` and `LSTM`, or else as a `Scan`."""

from typing import Any

import numpy as np

from tape import tracing
from tape.core import Tape, Tensor
from tape.kernels import Array, recurrent
from tape.onnx import loops, nodes
from tape.ops.fused import unrolled

# ONNX's node, where each of its gates is among ours, and its attributes.
_LAYERS: dict[int, tuple[str, list[int], dict[str, object]]] = {
    recurrent.TANH: ("RNN", [0], {"activations": ("Tanh",)}),
    recurrent.RELU: ("RNN", [0], {"activations": ("Relu",)}),
    recurrent.GRU: ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    recurrent.LSTM: ("LSTM", [0, 3, 1, 2], {}),
}


def layer(
    g: Tape, kind: int, source: Tensor, ids: Array | None, steps: tuple[int, ...],
    weights: tuple[Tensor, Tensor, Tensor | None, Tensor | None], states: list[Tensor | None],
    valid: Array | None, reverse: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """What `unrolled.layer` gives for the same arguments."""
    name, gates, attributes = _LAYERS[kind]
    T, B, H = steps[0], steps[1] if len(steps) == 2 else 1, int(weights[1].shape[1])

    def reordered(w: Tensor | None) -> Array:
        data = np.zeros(len(gates) * H, np.float32) if w is None else w.array
        return data.reshape(len(gates), H, *data.shape[1:])[gates].reshape(1, *data.shape)

    x = source.array if ids is None else tracing.take_rows(source.array, ids)
    W, R, *biases = map(reordered, weights)
    zeros = tracing.full((1, B, H), 0, np.float32)
    firsts = [zeros if one is None else one.array.reshape(1, B, H) for one in states]
    lengths = tracing.full((B,), T) if valid is None else np.maximum(valid.sum(0), 1)
    x = x.reshape(T, B, source.shape[-1])
    y, *lasts = nodes.layer(
        x, W, R, np.concatenate(biases, 1), lengths.astype(np.int32), *firsts,
        kind=name, hidden_size=H, direction="reverse" if reverse else "forward", **attributes,
    )  # fmt: skip
    spoiled = _spoiled(x, [W, R, *biases], firsts, valid, reverse)
    y = np.where(spoiled[:, None], np.nan, y)
    lasts = [np.where(spoiled.any(0), np.nan, last) for last in lasts]
    if valid is not None:  # ONNX leaves open what padding and an empty sequence give
        y = np.where(valid[:, None, :, None], y, 0)
        lasts = [np.where(valid[0, :, None], *pair) for pair in zip(lasts, firsts, strict=True)]
    results = y.reshape(*steps, H), *[last.reshape(*steps[1:], H) for last in lasts]
    return tuple(map(g.wrap, results))


def scanned(
    g: Any, kind: int, source: Tensor, ids: Array | None, steps: tuple[int, ...],
    weights: tuple[Tensor, Tensor, Tensor | None, Tensor | None], states: list[Tensor | None],
    valid: Array | None, reverse: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The same for float64, whose steps cannot be unrolled if their number is not known."""
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    T, B, H = steps[0], steps[1] if len(steps) == 2 else 1, weight_hh.shape[1]
    x = g.reshape(source if ids is None else g.lookup(source, ids), (T, B, source.shape[-1]))
    real = tracing.full((T, B, 1), True) if valid is None else valid[:, :, None]
    order, zeros = np.s_[:: -1 if reverse else 1], tracing.full((B, H), 0, source.dtype)

    def step(entries: list[Array], old: list[Array]) -> tuple[list[Array], list[Array]]:
        a, *state = map(g.wrap, (entries[0], *old))
        new = unrolled.step(g, kind, a, g.linear(state[0], weight_hh, bias_hh), *state)
        kept = [np.where(entries[1], x.array, before) for x, before in zip(new, old, strict=True)]
        return kept[:1], kept

    firsts = [zeros if one is None else one.array.reshape(B, H) for one in states]
    sequences = [g.linear(x, weight_ih, bias_ih).array[order], real[order]]
    (y,), lasts = loops.scanned(g.program, step, sequences, firsts)
    y = np.where(real, y[order], 0).reshape(*steps, H)
    return tuple(map(g.wrap, [y, *[last.reshape(*steps[1:], H) for last in lasts]]))


def _spoiled(
    x: Array, weights: list[Array], firsts: list[Array], valid: Array | None, reverse: bool
) -> Array:
    """Where a recurrent layer's y (T, B, H) is NaN. A runtime may clip a NaN away in a gate.

    One in x or h reaches all units at once. One in a weight or in c reaches its own unit at the
    first step, and all at the second.
    """
    (T, B, _), H = x.shape, firsts[0].shape[-1]
    real = tracing.full((T, B, 1), True) if valid is None else valid[:, :, None]

    def so_far(flags: Array) -> Array:
        return flags[::-1].cumsum(0)[::-1] if reverse else flags.cumsum(0)

    units = np.isnan(firsts[-1])
    for w in weights:
        units = units | np.isnan(w).reshape(w.shape[1] // H, H, -1).any((0, 2))
    by_input = so_far(real & np.isnan(x).any(-1, keepdims=True)) > 0
    by_state = np.isnan(firsts[0]).any(-1, keepdims=True)
    by_units = (so_far(real) > 1) & units.any(-1, keepdims=True)
    return real & (by_input | by_state | by_units) | real & units
