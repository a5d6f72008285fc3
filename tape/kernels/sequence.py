"""One recurrent layer over one sequence, forward and backward, on plain arrays.

Only the product with the previous state must be done step by step. The inputs' product and the
weights' gradients are each one large product, outside the time loop.
"""

from typing import NamedTuple

import numpy as np

from tape.kernels import Array, blas, products, recurrent, threads, workspace

_ROWS_PER_THREAD = 4  # fewer would not fill a register tile
_WORTH_PACKING = 16  # rows over the whole sequence


class Gradients(NamedTuple):
    """For `x`, the weights and the first state. Weights' gradients are (left, right) factors."""

    projected: Array  # of x @ weight_ihᵀ
    weight_hh: tuple[Array, Array]
    bias_ih: Array
    bias_hh: Array
    state: tuple[Array, ...]


class Run:
    """A forward pass, which leaves `y` and `state`, and keeps what `backward` needs.

    Step t of example b reads row `index[t, b]` of `x`. Either each step has its own row, in
    order, or (`shared`) `x` is a table that is smaller than the sequence, and is projected once.
    """

    def __init__(
        self, kind: int, x: Array, index: Array, shared: bool, weight_ih: Array, weight_hh: Array,
        bias_ih: Array, bias_hh: Array, state: list[Array], reverse: bool,
    ) -> None:  # fmt: skip
        (T, B), (width, H), dtype = index.shape, weight_hh.shape, x.dtype
        self._layout = kind, reverse, index, np.ascontiguousarray(weight_hh)
        self._table_rows = len(x) if shared else 0
        hs = workspace.empty((T + 1, B, H), dtype)
        cs = workspace.empty((T + 1, B, H), dtype) if kind >= recurrent.GRU else hs
        self._saved = workspace.empty((T, B, width), dtype), hs, cs
        start, end = (T, 0) if reverse else (0, T)
        for history, first in zip((hs, cs), state, strict=False):
            history[start] = first

        inputs = blas.product(x, weight_ih.T, workspace.empty((len(x), width), dtype))
        bias = bias_ih + bias_hh
        if kind == recurrent.GRU:  # the reset gate scales one of the candidate's two biases
            bias = np.concatenate([bias[: 2 * H], bias_hh[2 * H :], bias_ih[2 * H :]])
        self.y = np.empty((T, B, H), dtype)
        args = *self._layout, self._panels(True), *self._saved, inputs, bias, self.y
        work = T * B * width * H
        threads.split(lambda i, j: recurrent.forward(*args, i, j), B, work, _ROWS_PER_THREAD)
        self.state = [history[end].copy() for history in (hs, cs)[: len(state)]]

    def backward(self, dy: Array, dstate: list[Array]) -> Gradients:
        kind, reverse, _, _ = self._layout
        gates, hs, _ = self._saved
        (T, B, width), H, dtype = gates.shape, hs.shape[2], gates.dtype
        dstate = [np.array(d, dtype, order="C") for d in dstate]
        dz = workspace.empty(gates.shape, dtype)
        dx = workspace.empty(gates.shape, dtype) if kind == recurrent.GRU else dz
        arriving = np.ascontiguousarray(dy, dtype), dstate[0], dstate[-1]
        args = *self._layout, self._panels(False), *self._saved, *arriving, dz, dx
        parts: dict[int, Array] = {}

        def run(first: int, last: int) -> None:
            totals = parts[first] = workspace.empty((max(self._table_rows, 1) + 1, width), dtype)
            totals.fill(0)
            recurrent.backward(*args, totals, first, last)

        threads.split(run, B, T * B * width * H, _ROWS_PER_THREAD)
        totals = parts.pop(0)
        for first in sorted(parts):  # in a fixed order, so that rounding repeats
            totals += parts[first]
        dbias = totals[:-1].sum(0) if self._table_rows else totals[0]
        previous = hs[1:] if reverse else hs[:-1]
        return Gradients(
            projected=totals[:-1] if self._table_rows else dx.reshape(T * B, width),
            weight_hh=(dz.reshape(T * B, width).T, previous.reshape(T * B, H)),
            bias_ih=dbias,
            bias_hh=totals[-1] if kind == recurrent.GRU else dbias,
            state=tuple(dstate),
        )

    def _panels(self, transposed: bool) -> Array:
        _, _, index, weight = self._layout
        if index.shape[1] > 1 and index.size >= _WORTH_PACKING:
            return products.packed(weight, transposed)
        return np.empty((0, 0, 0), weight.dtype)
