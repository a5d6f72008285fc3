"""One recurrent layer over one sequence, forward and backward, on arrays.

Only the product with the previous state must be done step by step. The inputs' product and the
weights' gradients are each one large product, outside the time loop.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tape import tracing
from tape.kernels import Array, products, recurrent, threads

_ROWS_PER_THREAD = 4  # fewer would not fill a register tile
_WORTH_PACKING = 16  # rows over the whole sequence


class Gradients(NamedTuple):
    """For `x`, the weights and the first state. That of `weight_hh` is leftᵀ @ right."""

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
        (T, B), (width, H), self._like = index.shape, weight_hh.shape, weight_hh
        self._layout = kind, reverse, index, weight_hh.astype(x.dtype, "C", copy=False)
        self._table_rows = len(x) if shared else 0
        hs = self._scratch((T + 1, B, H))
        cs = self._scratch((T + 1, B, H)) if kind >= recurrent.GRU else hs
        self._saved = self._scratch((T, B, width)), hs, cs
        start, end = (T, 0) if reverse else (0, T)
        for history, first in zip((hs, cs), state, strict=False):
            history[start] = first

        inputs = tracing.product(x, weight_ih.T, self._scratch((len(x), width)))
        bias = bias_ih + bias_hh
        if kind == recurrent.GRU:  # the reset gate scales one of the candidate's two biases
            bias = np.concatenate([bias[: 2 * H], bias_hh[2 * H :], bias_ih[2 * H :]])
        self.y = tracing.empty((T, B, H), x)
        args = *self._layout, self._panels(True), *self._saved, inputs, bias, self.y
        written = *self._saved, self.y
        self._split(lambda i, j: tracing.launch(recurrent.forward, *args, i, j, writes=written))
        self.state = [history[end].copy() for history in (hs, cs)[: len(state)]]

    def backward(self, dy: Array, dstate: list[Array]) -> Gradients:
        kind, reverse, _, _ = self._layout
        gates, hs, _ = self._saved
        (T, B, width), H, dtype = gates.shape, hs.shape[2], gates.dtype
        dstate = [d.astype(dtype, "C") for d in dstate]
        dz = self._scratch(gates.shape)
        dx = self._scratch(gates.shape) if kind == recurrent.GRU else dz
        arriving = dy.astype(dtype, "C", copy=False), dstate[0], dstate[-1]
        args = *self._layout, self._panels(False), *self._saved, *arriving, dz, dx
        parts: dict[int, Array] = {}

        def run(first: int, last: int) -> None:
            totals = parts[first] = self._scratch((max(self._table_rows, 1) + 1, width))
            totals.fill(0)
            written = *dstate, dz, dx, totals
            tracing.launch(recurrent.backward, *args, totals, first, last, writes=written)

        self._split(run)
        totals = parts.pop(0)
        for first in sorted(parts):  # in a fixed order, so that rounding repeats
            totals += parts[first]
        dbias = totals[:-1].sum(0) if self._table_rows else totals[0]
        previous = hs[1:] if reverse else hs[:-1]
        return Gradients(
            projected=totals[:-1] if self._table_rows else dx.reshape(T * B, width),
            weight_hh=(dz.reshape(T * B, width), previous.reshape(T * B, H)),
            bias_ih=dbias,
            bias_hh=totals[-1] if kind == recurrent.GRU else dbias,
            state=tuple(dstate),
        )

    def _panels(self, transposed: bool) -> Array:
        _, _, index, weight = self._layout
        if index.shape[1] == 1 or index.size < _WORTH_PACKING:
            return np.empty((0, 0, 0), weight.dtype)
        k, n = weight.shape[::-1] if transposed else weight.shape
        panels = self._scratch(products.panels_shape(k, n, weight.dtype))
        tracing.launch(products.pack, weight, transposed, panels, writes=(panels,))
        return panels

    def _scratch(self, shape: tuple[int, ...]) -> Array:
        return tracing.empty(shape, self._like, scratch=True)

    def _split(self, job: Callable[[int, int], None]) -> None:
        """Run `job` on parts of the batch. A trace takes it whole."""
        _, _, index, weight = self._layout
        work = 0 if tracing.is_traced(weight) else index.size * weight.size
        threads.split(job, index.shape[1], work, _ROWS_PER_THREAD)
