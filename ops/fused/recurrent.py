"""Fused recurrent layers: a whole sequence is one entry on the tape.

All three ops take the same arguments, in PyTorch's shapes and gate order, with G gates:

    x                    (T, B, I), or (T, I) for one example
    weight_ih, weight_hh (G·H, I) and (G·H, H)
    bias_ih, bias_hh     (G·H,), or None
    state                h (B, H), or for the LSTM (h, c); None is zeros
    lengths              B integers from 0 to T. Later steps are padding: their outputs are 0,
                         and what they hold affects no result and no gradient
    reverse              read each example from its last step to its first
    table                (V, I). Then x holds ids (T, B), and stands for `lookup(table, x)`; each
                         row that occurs is multiplied by weight_ih just once. An `Embedding`'s
                         weight keeps its `padding_idx`: that row gets no gradient from here

They return y (T, B, H) and the last state. States and gradients smaller than 1e-30 (1e-290 in
float64) become 0, because denormal numbers would slow late training.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tape import tracing
from tape.core import Operand, Tape, Tensor, op
from tape.kernels import Array, recurrent
from tape.ops import checks, indexing
from tape.ops.fused import sequence, unrolled


@op
def rnn(
    g: Tape, x: Operand, weight_ih: Operand, weight_hh: Operand,
    bias_ih: Operand | None = None, bias_hh: Operand | None = None, state: Operand | None = None,
    *, lengths: ArrayLike | None = None, reverse: bool = False, table: Operand | None = None,
    nonlinearity: str = "tanh",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """h = φ(W_ih x + b_ih + W_hh h + b_hh) at each step, where φ is "tanh" or "relu".

    >>> y, h = Graph().rnn([[1], [2]], [[1]], [[10]], nonlinearity="relu")
    >>> y.data.tolist()
    [[1.0], [12.0]]
    """
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"rnn: nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
    kind = recurrent.TANH if nonlinearity == "tanh" else recurrent.RELU
    weights = weight_ih, weight_hh, bias_ih, bias_hh
    y, h = _layer(g, "rnn", kind, x, weights, (state,), lengths, reverse, table)
    return y, h


@op
def gru(
    g: Tape, x: Operand, weight_ih: Operand, weight_hh: Operand,
    bias_ih: Operand | None = None, bias_hh: Operand | None = None, state: Operand | None = None,
    *, lengths: ArrayLike | None = None, reverse: bool = False, table: Operand | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Gates r and z; n = tanh(W_in x + b_in + r ⊙ (W_hn h + b_hn)); h = (1 − z) ⊙ n + z ⊙ h.

    >>> y, h = Graph().gru(np.zeros((2, 1)), np.zeros((3, 1)), np.zeros((3, 1)), state=[1])
    >>> y.data.tolist()
    [[0.5], [0.25]]
    """
    weights = weight_ih, weight_hh, bias_ih, bias_hh
    y, h = _layer(g, "gru", recurrent.GRU, x, weights, (state,), lengths, reverse, table)
    return y, h


@op
def lstm(
    g: Tape, x: Operand, weight_ih: Operand, weight_hh: Operand,
    bias_ih: Operand | None = None, bias_hh: Operand | None = None,
    state: tuple[Operand, Operand] | None = None,
    *, lengths: ArrayLike | None = None, reverse: bool = False, table: Operand | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:  # fmt: skip
    """Gates i, f, candidate u and gate o; c = f ⊙ c + i ⊙ u; h = o ⊙ tanh c.

    >>> y, (h, c) = Graph().lstm(np.ones((5, 2, 3)), np.ones((16, 3)), np.ones((16, 4)))
    >>> y.shape, h.shape, c.shape
    ((5, 2, 4), (2, 4), (2, 4))
    """
    if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
        raise TypeError(f"lstm: the state must be a pair (h, c), not {type(state).__name__}")
    weights, pair = (weight_ih, weight_hh, bias_ih, bias_hh), state or (None, None)
    y, h, c = _layer(g, "lstm", recurrent.LSTM, x, weights, pair, lengths, reverse, table)
    return y, (h, c)


def _layer(
    g: Tape, op: str, kind: int, x: Operand, weights: tuple[Any, ...],
    state: tuple[Operand | None, ...], lengths: Any, reverse: bool, table: Operand | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    optional = (*weights[2:], *state)
    given = [one for one in optional if one is not None]
    source, *parameters = g.operands(x if table is None else table, *weights[:2], *given)
    weight_ih, weight_hh, *rest = parameters
    bias_ih, bias_hh, *states = [None if one is None else rest.pop(0) for one in optional]
    ids = None if table is None else checks.integers(op, "id", x)
    steps = _check_input(op, source, ids)
    H = _check_weights(op, recurrent.GATES[kind], source, weight_ih, weight_hh, bias_ih, bias_hh)
    for one in states:
        if one is not None and one.shape != (*steps[1:], H):
            raise ValueError(f"{op}: a state has shape {one.shape}; this x needs {(*steps[1:], H)}")
    T, B = steps[0], steps[1] if len(steps) == 2 else 1
    lengths = None if lengths is None else _checked_lengths(op, lengths, T, B)
    valid = None if lengths is None else tracing.arange(T)[:, None] < lengths
    if ids is not None:
        ids = checks.ids_below(op, "id", ids.reshape(T, B), source.shape[0], valid)
        ids = ids if valid is None else np.where(valid, ids, np.maximum(ids.max(), 0))
        if g.recording and (padding := indexing.padding_row(table)) is not None:
            picked = np.arange(len(source))
            if len(source) >= T * B:  # a table of just the rows that the steps read
                picked, ids = ids.ravel(), np.arange(T * B).reshape(T, B)
            source = indexing.padded_lookup(g, source, picked, padding)
    if not tracing.runs_kernels(source.array):
        weights = weight_ih, weight_hh, bias_ih, bias_hh
        return unrolled.layer(g, kind, source, ids, steps, weights, states, valid, bool(reverse))
    if lengths is None:
        layout = sequence.unpadded(T, B, bool(reverse))
    else:
        layout = sequence.packed(T, lengths, bool(reverse))
    rows, index, used = _input_rows(source.array, ids, None if lengths is None else layout.places)
    if layout.has_spare_rows:  # they may be padding, which can hold anything
        rows = np.where((np.arange(T * B) < layout.lengths.sum())[:, None], rows, 0)

    def values(one: Tensor | None, *shape: int) -> Array:
        return np.zeros(shape, rows.dtype) if one is None else one.array.reshape(shape)

    run = sequence.Run(
        kind, layout, rows, index, weight_ih.array, weight_hh.array,
        values(bias_ih, len(weight_hh)), values(bias_hh, len(weight_hh)),
        [values(one, B, H) for one in states],
    )  # fmt: skip

    def backward(dy: Array, *dstates: Array) -> None:
        d = run.backward(dy.reshape(T * B, H), [dstate.reshape(B, H) for dstate in dstates])
        if source.requires_grad:
            drows = tracing.product(d.projected, weight_ih.array)
            if used is None:
                source.accumulate(drows.reshape(source.shape), fresh=True)
            else:
                source.accumulate(drows, at=used if source.ndim == 2 else (used // B, used % B))
        weight_ih.accumulate_product(d.projected, rows)
        weight_hh.accumulate_product(*d.weight_hh)
        for one, dx in zip(
            (bias_ih, bias_hh, *states), (d.bias_ih, d.bias_hh, *d.state), strict=True
        ):
            if one is not None and one.requires_grad:
                one.accumulate(dx.reshape(one.shape))

    results = run.y.reshape(*steps, H), *[last.reshape(*steps[1:], H) for last in run.state]
    return g.record(op, results, (source, *parameters), backward)


def _check_input(op: str, source: Tensor, ids: Array | None) -> tuple[int, ...]:
    """(T, B), or (T,) for one example."""
    if ids is not None and (source.ndim != 2 or ids.ndim not in (1, 2)):
        raise ValueError(
            f"{op}: the ids have shape {ids.shape} and the table {source.shape}, "
            "but they must be (time, batch) or (time,), and (vocabulary, size)"
        )
    steps = source.shape[:-1] if ids is None else ids.shape
    if len(steps) not in (1, 2):
        raise ValueError(
            f"{op}: x has shape {source.shape}, not (time, batch, features) or (time, features)"
        )
    if 0 in steps:
        raise ValueError(f"{op}: the sequence is empty: its length and batch size are {steps}")
    return steps


def _check_weights(
    op: str, gates: int, source: Tensor, weight_ih: Tensor, weight_hh: Tensor,
    *biases: Tensor | None,
) -> int:  # fmt: skip
    """The hidden size."""
    H = weight_hh.shape[-1] if weight_hh.ndim else 0
    if H == 0 or weight_hh.shape != (gates * H, H):
        raise ValueError(f"{op}: weight_hh has shape {weight_hh.shape}, not ({gates}·H, H)")
    if weight_ih.shape != (gates * H, source.shape[-1]):
        raise ValueError(
            f"{op}: the input has width {source.shape[-1]} and the hidden size is {H}, so "
            f"weight_ih must be {(gates * H, source.shape[-1])}, but it is {weight_ih.shape}"
        )
    for bias in biases:
        if bias is not None and bias.shape != (gates * H,):
            raise ValueError(f"{op}: a bias has shape {bias.shape}, not ({gates * H},)")
    return H


def _checked_lengths(op: str, lengths: ArrayLike, T: int, B: int) -> Array:
    counts = checks.integers(op, "length", lengths)
    if counts.ndim > 1 or counts.size != B:
        raise ValueError(f"{op}: lengths has shape {counts.shape}, but the batch size is {B}")
    tracing.check(checks.require_lengths, op, T, counts)
    return counts.reshape(B)


def _input_rows(
    source: Array, ids: Array | None, places: Array | None
) -> tuple[Array, Array | None, Array | None]:
    """The rows to project; which each step reads, if they are fewer; and where they are in source.

    `places` are the steps that are no padding, if there is any.
    """
    used = places
    if ids is None:
        source = source.reshape(math.prod(source.shape[:-1]), source.shape[-1])
    else:
        used = ids.ravel() if places is None else tracing.take_rows(ids.ravel(), places)
        if len(source) < len(used) and not tracing.is_traced(used):
            occurs = np.bincount(used, minlength=len(source)) > 0
            index, used = (occurs.cumsum() - 1)[used], np.flatnonzero(occurs)
            return tracing.take_rows(source, used), index, used
    return source if used is None else tracing.take_rows(source, used), None, used
