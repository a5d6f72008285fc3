"""`RNN`, `GRU`, `LSTM` and `MinGRU`: stacks of ops over whole sequences, with PyTorch's shapes.

Each is called as `y, state = layer(g, x, state=None, lengths=None)`. With L layers and D
directions:

    x        (T, B, input_size), or ids (T, B) if `table=` gives their (V, input_size) table
    state    h (L·D, B, H), or for the LSTM (h, c); None is zeros
    lengths  B integers from 0 to T. Later steps are padding, and affect nothing
    y        (T, B, D·H), the top layer's h at each step; 0 at padding

With `batch_first`, x and y are (B, T, ...), and the state stays as it is. One example may come
without the batch axis. `dropout` acts between layers.
"""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, Generic

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tape import callers
from tape.core import Operand, Tensor
from tape.graph import Graph
from tape.nn.building import Builder, Seed
from tape.nn.inputs import GivenState, State, batch_axes, parts_of, real_steps, state_of, swapped
from tape.nn.module import Module
from tape.ops import checks, indexing
from tape.ops.checks import shape_of


class _Stack(Module, Generic[State]):
    """The weights of each layer and direction, and the loop over them."""

    _gates: ClassVar[int]
    _sources: ClassVar[tuple[str, ...]] = "ih", "hh"  # the gates read the input and the state
    _state_names: ClassVar[tuple[str, ...]] = ("h",)

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1,
        *, bias: bool = True, dropout: float = 0.0, bidirectional: bool = False,
        batch_first: bool = False, rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = Builder(self, rng, dtype)
        self._build(
            build, input_size, hidden_size, num_layers, bias, dropout, bidirectional, batch_first
        )

    def _build(
        self, build: Builder, input_size: int, hidden_size: int, num_layers: int,
        bias: bool, dropout: float, bidirectional: bool, batch_first: bool,
    ) -> None:  # fmt: skip
        self.input_size = build.size("input_size", input_size)
        self.hidden_size = H = build.size("hidden_size", hidden_size)
        self.num_layers = build.size("num_layers", num_layers)
        self.bias = build.flag("bias", bias)
        self.dropout = checks.setting(build.layer, "dropout", dropout, 0, 1)
        if self.dropout and self.num_layers == 1:
            callers.warn(
                f"{build.layer}: dropout acts between layers, so with num_layers=1 it does "
                "nothing. Leave it out, and apply g.dropout to the output"
            )
        self.bidirectional = build.flag("bidirectional", bidirectional)
        self.batch_first = build.flag("batch_first", batch_first)
        self._names: list[list[str]] = []  # of the weights, for each row of the state
        rows, suffixes = self._gates * H, ("", "_reverse")[: 1 + self.bidirectional]
        for layer in range(self.num_layers):
            width = len(suffixes) * H if layer else self.input_size
            shapes: dict[str, tuple[int, ...]] = {
                f"weight_{source}": (rows, width if source == "ih" else H)
                for source in self._sources
            }
            if bias:
                shapes |= {f"bias_{source}": (rows,) for source in self._sources}
            for suffix in suffixes:
                self._names.append([f"{name}_l{layer}{suffix}" for name in shapes])
                for name, shape in zip(self._names[-1], shapes.values(), strict=True):
                    setattr(self, name, build.uniform(name, shape, H))

    def forward(
        self, g: Graph, x: Operand, state: GivenState = None, lengths: ArrayLike | None = None,
        *, table: Operand | None = None,
    ) -> tuple[Tensor, State]:  # fmt: skip
        firsts, op = self._first_state(g, state, shape_of(x), table), self._op(g)
        swaps = self.batch_first and len(shape_of(x)) == 2 + (table is None)
        if swaps and table is None:  # a constant takes the layer's dtype
            x = swapped(g, g.operands(x, getattr(self, self._names[0][0]))[0])
        elif swaps:
            x = swapped(g, checks.integers(type(self).__name__, "id", x))
        lasts: list[tuple[Tensor, ...]] = []  # for each row of the state, its parts
        for layer in range(self.num_layers):
            if layer and self.dropout:
                x = g.dropout(x, self.dropout)
            outputs = []
            for reverse in (False, True)[: 1 + self.bidirectional]:
                row = len(lasts)
                weights = [getattr(self, name) for name in self._names[row]]
                first = state_of([g.index(part, row) for part in firsts]) if firsts else None
                y, last = op(
                    x, *weights, state=first, lengths=lengths, reverse=reverse, table=table
                )
                outputs.append(y)
                lasts.append(last if isinstance(last, tuple) else (last,))
            x = y = g.concat(outputs) if self.bidirectional else outputs[0]
            table = None  # the layers above the first read no ids
        y = swapped(g, y) if swaps else y
        return y, state_of([_stacked(g, rows) for rows in zip(*lasts, strict=True)])

    def _op(self, g: Graph) -> Callable[..., tuple[Tensor, State]]:
        """The op that runs one layer in one direction."""
        raise NotImplementedError

    def _first_state(
        self, g: Graph, state: GivenState, shape: tuple[int, ...], table: Operand | None
    ) -> list[Tensor]:
        """The parts of a state, once it and an x of this shape are seen to fit."""
        if isinstance(table, Module):
            raise TypeError(f"{type(self).__name__}: table= takes a matrix: `embedding.weight`")
        steps = shape[:-1] if table is None else shape
        if table is None and (len(steps) not in (1, 2) or shape[-1] != self.input_size):
            raise ValueError(
                f"{type(self).__name__}: x has shape {shape}, but it must be "
                f"({batch_axes(self.batch_first)}, {self.input_size}) or (time, {self.input_size})"
            )
        parts, batch = [], steps[:-1] if self.batch_first else steps[1:]
        for part in parts_of(self, state, self._state_names):
            if shape_of(part) != (needed := (len(self._names), *batch, self.hidden_size)):
                raise ValueError(
                    f"{type(self).__name__}: a state has shape {shape_of(part)}, but x of shape "
                    f"{shape} needs {needed}, with a row for each layer and direction"
                )
            if not isinstance(part, Tensor):  # a constant takes the layer's dtype
                part, _ = g.operands(part, getattr(self, self._names[0][0]))
            parts.append(part)
        return parts


def _stacked(g: Graph, rows: tuple[Tensor, ...]) -> Tensor:
    return g.stack(rows) if len(rows) > 1 else g.reshape(rows[0], (1, *rows[0].shape))  # quicker


class RNN(_Stack[Tensor]):
    """h = φ(W_ih x + b_ih + W_hh h + b_hh) over a sequence, where φ is "tanh" or "relu".

    >>> y, h = tape.nn.RNN(3, 4, num_layers=2)(Graph(), np.ones((10, 5, 3)))
    >>> y.shape, h.shape
    ((10, 5, 4), (2, 5, 4))
    """

    _gates = 1

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1,
        *, nonlinearity: str = "tanh", bias: bool = True, dropout: float = 0.0,
        bidirectional: bool = False, batch_first: bool = False, rng: Seed = None,
        dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = Builder(self, rng, dtype)
        self._build(
            build, input_size, hidden_size, num_layers, bias, dropout, bidirectional, batch_first
        )
        self.nonlinearity = build.choice("nonlinearity", nonlinearity, ("tanh", "relu"))

    def _op(self, g: Graph) -> Callable[..., tuple[Tensor, Tensor]]:
        return partial(g.rnn, nonlinearity=self.nonlinearity)


class GRU(_Stack[Tensor]):
    """The equations of `GRUCell` over a sequence.

    >>> y, h = tape.nn.GRU(3, 4, bidirectional=True)(Graph(), np.ones((10, 3)))
    >>> y.shape, h.shape
    ((10, 8), (2, 4))
    """

    _gates = 3

    def _op(self, g: Graph) -> Callable[..., tuple[Tensor, Tensor]]:
        return g.gru


class MinGRU(_Stack[Tensor]):
    """The minimal GRU (Feng et al. 2024). Its gate does not read h, so time is one `linear_scan`.

        z, u = σ and the identity of (W_ih x + b_ih)
        h = (1 − z) ⊙ h + z ⊙ u

    This is the paper's plain form; its form in logarithms also makes u positive.

    >>> y, h = tape.nn.MinGRU(3, 4, num_layers=2)(Graph(), np.ones((10, 2, 3)), lengths=[10, 0])
    >>> y.shape, h.shape
    ((10, 2, 4), (2, 2, 4))
    """

    _gates, _sources = 2, ("ih",)

    def _op(self, g: Graph) -> Callable[..., tuple[Tensor, Tensor]]:
        return partial(_min_gru, g)


def _min_gru(
    g: Graph, x: Operand, *weights: Tensor,
    state: Tensor | None, lengths: ArrayLike | None, reverse: bool, table: Operand | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """One layer in one direction. At padding z is 0, which passes the state on."""
    steps = shape_of(x)[: -1 if table is None else None]
    if len(steps) not in (1, 2) or not steps[0]:
        raise ValueError(
            f"MinGRU: x has shape {shape_of(x)}, but it needs at least one step, "
            "and at most one batch axis"
        )
    real = None if lengths is None else real_steps(g, "MinGRU", lengths, steps[0], steps[1:])
    if table is not None:
        ids = checks.integers("MinGRU", "id", x)
        ids = ids if real is None else np.where(real, ids, 0)
        row, table = indexing.padding_row(table), g.operands(table, weights[0])[0]
        x = indexing.padded_lookup(g, table, ids, row)

    def unpadded(y: Tensor) -> Tensor:
        return y if real is None else g.where(real[..., None], y, 0)

    def in_order(y: Tensor) -> Tensor:
        return g.flip(y, 0) if reverse else y

    z, u = g.split(g.linear(unpadded(g.operands(x, weights[0])[0]), *weights), 2)
    z = unpadded(g.sigmoid(z))
    h = g.linear_scan(in_order(g.sub(1, z)), in_order(g.mul(z, u)), state)
    return unpadded(in_order(h)), g.index(h, -1)


class LSTM(_Stack[tuple[Tensor, Tensor]]):
    """The equations of `LSTMCell` over a sequence. `forget_bias` starts the forget gates' bias.

    >>> y, (h, c) = tape.nn.LSTM(3, 4)(Graph(), np.ones((10, 2, 3)), lengths=[10, 7])
    >>> y.shape, h.shape, c.shape
    ((10, 2, 4), (1, 2, 4), (1, 2, 4))
    """

    _gates, _state_names = 4, ("h", "c")

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1,
        *, bias: bool = True, dropout: float = 0.0, bidirectional: bool = False,
        batch_first: bool = False, forget_bias: float | None = None, rng: Seed = None,
        dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = Builder(self, rng, dtype)
        self._build(
            build, input_size, hidden_size, num_layers, bias, dropout, bidirectional, batch_first
        )
        for names in self._names:
            biases = [getattr(self, name) for name in names[2:]] or [None, None]
            build.set_forget_bias(forget_bias, *biases)

    def _op(self, g: Graph) -> Callable[..., tuple[Tensor, tuple[Tensor, Tensor]]]:
        return g.lstm
