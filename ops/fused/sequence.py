"""One recurrent layer over one batch of sequences, forward and backward, on arrays.

Only the product with the previous state must be done step by step. The inputs' product and the
weights' gradients are each one large product, outside the time loop. Padding costs nothing, as the
steps that count are packed into rows.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tape import tracing
from tape.kernels import Array, matmul, products, recurrent, threads

_ROWS_PER_THREAD = 4  # fewer would not fill a register tile


class Layout(NamedTuple):
    """Where each step of each example is; see `kernels.recurrent`."""

    starts: Array
    lengths: Array
    places: Array
    order: Array | None  # the examples, longest first; None if there is no padding
    has_spare_rows: bool = False  # at the end, as the sum of traced lengths is not known


@functools.lru_cache(16)
def unpadded(T: int, B: int, reverse: bool) -> Layout:
    """The rows are those of x itself."""
    starts = np.arange(T)[:: -1 if reverse else 1] * B
    return Layout(starts, np.full(B, T, np.intp), np.arange(T * B), None)


def packed(T: int, lengths: Array, reverse: bool) -> Layout:
    """The rows are the steps that are no padding."""
    order = np.argsort(-lengths, kind="stable")
    lengths, steps = lengths[order], np.arange(T)[:, None]
    counts = (is_step := steps < lengths).sum(1)
    times = np.where(is_step, lengths - 1 - steps if reverse else steps, 0)
    places = (times * len(order) + order).ravel()[np.argsort(~is_step.ravel(), kind="stable")]
    places = places[: tracing.at_most(counts.sum(), len(places))]
    return Layout(counts.cumsum() - counts, lengths, places, order, tracing.is_traced(lengths))


class Gradients(NamedTuple):
    """For `x`, the weights and the first state. That of `weight_hh` is leftᵀ @ right."""

    projected: Array  # of x @ weight_ihᵀ
    weight_hh: tuple[Array, Array]
    bias_ih: Array
    bias_hh: Array
    state: list[Array]


class Run:
    """A forward pass, which leaves `y` (T·B, H) and `state`, and keeps what `backward` needs.

    x has a row for each of the layout's. Or else it is a smaller table, which is projected once,
    and `index` picks from it.
    """

    def __init__(
        self, kind: int, layout: Layout, x: Array, index: Array | None, weight_ih: Array,
        weight_hh: Array, bias_ih: Array, bias_hh: Array, state: list[Array],
    ) -> None:  # fmt: skip
        starts, lengths, places, order, _ = self._layout = layout
        (width, H), N, B = weight_hh.shape, len(places), len(lengths)
        weight = self._weight = weight_hh.astype(x.dtype, "C", copy=False)
        self._kind, self._table_rows = kind, 0 if index is None else len(x)
        self._is_packed = matmul.repays_packing(N, B)
        hs = self._scratch(N + B, H)
        cs = self._scratch(N + B, H) if kind >= recurrent.GRU else hs
        saved = self._saved = self._scratch(N, width), hs, cs
        start = int(starts[0]) if order is None else 0
        for history, first in zip((hs, cs), state, strict=False):
            history[start : start + B] = self._sorted(first)
        if index is None:
            index = places if order is None else np.arange(N)
        self._shared = starts, lengths, places, index, weight, *saved

        inputs = tracing.product(x, weight_ih.T, self._scratch(len(x), width))
        bias = bias_ih + bias_hh
        if kind == recurrent.GRU:  # the reset gate scales one of the candidate's two biases
            bias = np.concatenate([bias[: 2 * H], bias_hh[2 * H :], bias_ih[2 * H :]])
        y = self.y = tracing.empty((len(starts) * B, H), weight)
        if order is not None:
            y.fill(0)
        args = *self._shared, self._panels(True), inputs, bias, y
        forward = recurrent.forward_of(kind, self._is_packed)
        self._launch(forward, lambda i, j: ((*args, i, j), (*saved, y)))
        self.state = [self._unsorted(history[N:]).copy() for history in (hs, cs)[: len(state)]]
        if order is not None:  # an example without a step keeps its state
            is_empty = self._unsorted(lengths == 0)[:, None]
            self.state = [np.where(is_empty, *pair) for pair in zip(state, self.state, strict=True)]

    def backward(self, dy: Array, dstate: list[Array]) -> Gradients:
        (gates, hs, _), is_gru = self._saved, self._kind == recurrent.GRU
        (N, width), dtype = gates.shape, gates.dtype
        dstate = [self._sorted(d).astype(dtype, "C") for d in dstate]
        dz = self._scratch(N, width)
        dx = self._scratch(N, width) if is_gru else dz
        arriving = dy.astype(dtype, "C", copy=False), dstate[0], dstate[-1]
        args = *self._shared, self._panels(False), *arriving, dz, dx
        backward = recurrent.backward_of(self._kind, self._is_packed)
        parts: dict[int, Array] = {}

        def part(first: int, last: int) -> tracing.Launch:
            totals = parts[first] = tracing.zeros((max(self._table_rows, 1) + 1, width), dz)
            return (*args, totals, first, last), (*dstate, dz, dx, totals)

        self._launch(backward, part)
        totals = parts.pop(0)
        for first in sorted(parts):  # in a fixed order, so that rounding repeats
            totals += parts[first]
        dbias = (totals[:-1].sum(0) if self._table_rows else totals[0]).astype(dtype)
        return Gradients(
            projected=totals[:-1].astype(dtype) if self._table_rows else dx,
            weight_hh=(dz, hs[:N]),
            bias_ih=dbias,
            bias_hh=totals[-1] if is_gru else dbias,
            state=list(map(self._unsorted, dstate)),
        )

    def _sorted(self, state: Array) -> Array:
        order = self._layout.order
        return state if order is None else tracing.take_rows(state, order)

    def _unsorted(self, state: Array) -> Array:
        order = self._layout.order
        return state if order is None else state[np.argsort(order)]

    def _panels(self, transposed: bool) -> Array:
        weight = self._weight
        if not self._is_packed:
            return np.empty((0, 0, 0), weight.dtype)
        k, n = weight.shape[::-1] if transposed else weight.shape
        panels = self._scratch(*products.panels_shape(k, n, weight.dtype))

        def part(first: int, last: int) -> tracing.Launch:
            return (weight, transposed, panels, first, last), (panels,)

        work = weight.size * threads.PER_ENTRY // 2
        tracing.launch_parts(products.pack_some, part, len(panels), work, weight)
        return panels

    def _scratch(self, *shape: int) -> Array:
        array = tracing.empty(shape, self._weight, True)
        if self._layout.has_spare_rows:  # spare rows must add nothing to a gradient
            array.fill(0)
        return array

    def _launch(
        self, kernel: Callable[..., None], part: Callable[[int, int], tracing.Launch]
    ) -> None:
        """On parts of the batch, which have about as many steps if the lengths are known."""
        _, lengths, places, order, _ = self._layout
        work = len(places) * self._weight.size
        if order is None or work < threads.WORTH_SPLITTING or tracing.is_traced(self._weight):
            tracing.launch_parts(kernel, part, len(lengths), work, self._weight, _ROWS_PER_THREAD)
            return
        before = lengths.cumsum() - lengths

        def by_steps(*bounds: int) -> None:
            first, last = before.searchsorted(bounds).tolist()
            if first < last:
                kernel(*part(first, last)[0])

        threads.split(by_steps, len(places), work)
