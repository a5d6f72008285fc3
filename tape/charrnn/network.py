"""The network: an embedding, a stack of recurrent layers, and a linear read-out."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tape
from tape import Graph, Tensor, nn
from tape.charrnn.data.text import Ids

Floats = NDArray[np.floating]
State = Floats | Tensor


class Cell(NamedTuple):
    """A choice of `--cell`, with what it takes to know a layer's size before building it."""

    build: Callable[..., nn.Module]
    fused: bool  # whether it is a layer over a whole sequence, and not a cell
    states: int  # arrays in its state
    weights: tuple[int, int, int]  # how many it has of H×input matrices, H×H matrices and vectors
    kept: int  # about how many H-vectors a training step keeps for each character


CELLS = {
    "lstm": Cell(nn.LSTM, True, 2, (4, 4, 8), 14),
    "gru": Cell(nn.GRU, True, 1, (3, 3, 6), 14),
    "mingru": Cell(nn.MinGRU, True, 1, (2, 0, 2), 22),
    "gru-reset-before": Cell(partial(nn.GRUCell, reset_after=False), False, 1, (3, 3, 6), 50),
    "rnn": Cell(nn.RNN, True, 1, (1, 1, 2), 7),
    "mlstm": Cell(nn.MultiplicativeLSTMCell, False, 2, (5, 5, 8), 60),
    "nested-lstm": Cell(nn.NestedLSTMCell, False, 3, (4, 12, 16), 100),
    "nested-mlstm": Cell(
        partial(nn.NestedLSTMCell, multiplicative=True), False, 3, (5, 15, 16), 115
    ),
    "norm-lstm": Cell(nn.LayerNormLSTMCell, False, 2, (4, 4, 18), 100),
    "slstm": Cell(nn.SLSTMCell, False, 4, (4, 4, 8), 75),
    "delta": Cell(nn.DeltaRNNCell, False, 1, (1, 1, 5), 35),
    "indrnn": Cell(nn.IndRNNCell, False, 1, (1, 0, 2), 15),
}


class Shape(NamedTuple):
    """All that fixes the sizes of the weights."""

    cell: str
    layers: int
    hidden: int
    embedding: int
    vocabulary: int  # its symbols
    labels: int = 0

    def weight_count(self) -> int:
        H, (from_input, from_hidden, vectors) = self.hidden, CELLS[self.cell].weights
        inputs = self.embedding + (self.layers - 1) * H
        recurrent = H * (from_input * inputs + self.layers * (from_hidden * H + vectors))
        return recurrent + self.vocabulary * (self.embedding + H + 1) + self.labels * self.embedding


class Network(nn.Module):
    """`logits, state = network(g, ids, state)`, for ids (T, B) and logits (T, B, V).

    The state is one array: the parts of each layer's state, stacked. `masks` (layers, B, H)
    multiply each layer's output at every step; that is dropout. With `lengths`, logits has a row
    for each step that is no padding, and no other. The last state is then that of the lanes with no
    padding; the others' is of no use, and more lanes may follow them.
    """

    def __init__(self, shape: Shape, rng: np.random.Generator) -> None:
        self.shape, cell = shape, CELLS[shape.cell]
        self.embedding = nn.Embedding(shape.vocabulary + shape.labels, shape.embedding, rng=rng)
        sizes = [shape.embedding] + [shape.hidden] * (shape.layers - 1)
        self.layers: list[Any] = [cell.build(size, shape.hidden, rng=rng) for size in sizes]
        if not cell.fused:
            self.layers = [tape.compile(layer, strict=True) for layer in self.layers]
        self.read_out = nn.Linear(shape.hidden, shape.vocabulary, rng=rng)

    def zero_state(self, batch_size: int) -> Floats:
        parts = self.shape.layers * CELLS[self.shape.cell].states
        return np.zeros((parts, batch_size, self.shape.hidden), np.float32)

    def forward(
        self,
        g: Graph,
        ids: Ids,
        state: State,
        masks: Floats | None = None,
        lengths: Ids | None = None,
    ) -> tuple[Tensor, Tensor]:
        cell = CELLS[self.shape.cell]
        lasts: list[Tensor] = []
        if lengths is not None and not cell.fused:  # a cell is recorded anew for each width
            wider = np.arange(1 << (len(lengths) - 1).bit_length()) % len(lengths)
            ids, state = ids[:, wider], state[:, wider]
            masks = None if masks is None else masks[:, wider]
        x = ids if cell.fused else self.embedding(g, ids)
        for depth in range(len(self.layers)):
            table = self.embedding.weight if cell.fused and not depth else None
            x, last = self.layer(g, depth, x, state, lengths, table)
            lasts += last
            if lengths is not None and depth == len(self.layers) - 1:
                steps, lanes = np.nonzero(np.arange(len(x))[:, None] < lengths)
                x = g.lookup(g.reshape(x, (-1, x.shape[-1])), steps * x.shape[1] + lanes)
                masks = None if masks is None else masks[:, lanes]
            if masks is not None:
                x = g.mul(x, g.index(masks, depth))
        return self.read_out(g, x), g.concat(lasts, axis=0) if cell.fused else g.stack(lasts)

    def layer(
        self, g: Graph, depth: int, x: Tensor | Ids, state: State, lengths: Ids | None = None,
        table: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:  # fmt: skip
        """One layer's outputs for x (T, B, features), and the parts of its last state.

        `state` is that of all layers. A fused layer also takes ids as x, with their `table`.
        """
        cell, layer = CELLS[self.shape.cell], self.layers[depth]
        rows = range(depth * cell.states, (depth + 1) * cell.states)
        parts = tuple(g.index(state, slice(i, i + 1) if cell.fused else i) for i in rows)
        first = parts if cell.states > 1 else parts[0]
        if cell.fused:
            y, last = layer(g, x, first, lengths, table=table)
        else:
            y, last = nn.Recurrent(layer)(g, x, first)
        return y, last if cell.states > 1 else (last,)

    def expect(self, counts: NDArray[np.intp]) -> None:
        """Set the read-out's bias to predict each symbol by its count, plus one."""
        logs = np.log1p(counts)
        self.load_state_dict(self.state_dict() | {"read_out.bias": np.float32(logs - logs.mean())})

    def inherit(self, parent: "Network", rows: list[int]) -> None:
        """Take another network's weights. Its symbols, and then its labels, are `rows` here."""
        weights = self.state_dict()
        for name, values in parent.state_dict().items():
            weights[name][... if name.startswith("layers.") else rows[: len(values)]] = values
        self.load_state_dict(weights)
