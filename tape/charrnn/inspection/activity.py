"""The forward pass over an excerpt: what the network expects, and what its units hold."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import tape
from tape import Graph, Tensor, nn
from tape.charrnn.data.text import Ids
from tape.charrnn.inspection.excerpt import Excerpt
from tape.charrnn.network import CELLS, Floats, Network

_EXPECTED = 6  # likeliest symbols that are kept for each place

_H, _HC = ("hidden state",), ("hidden state", "cell")
_IFO, _RZ = ("input gate", "forget gate", "output gate"), ("reset gate", "update gate")
_NESTED = (*_HC, "inner cell"), (*_IFO, *(f"inner {gate}" for gate in _IFO))

# The parts of each cell's state, and its gates in the order in which it computes them.
_NAMES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "lstm": (_HC, _IFO),
    "gru": (_H, _RZ),
    "mingru": (_H, ("update gate",)),
    "gru-reset-before": (_H, _RZ),
    "rnn": (_H, ()),
    "mlstm": (_HC, _IFO),
    "nested-lstm": _NESTED,
    "nested-mlstm": _NESTED,
    "norm-lstm": (_HC, ("forget gate", "input gate", "output gate")),
    "slstm": ((*_HC, "normaliser", "stabiliser"), _IFO),
    "delta": (_H, ("update gate",)),
    "indrnn": (_H, ()),
}
# A fused op keeps its gates to itself. These cells have the same weights and equations.
_TWINS: dict[str, Callable[..., nn.Module]] = {"lstm": nn.LSTMCell, "gru": nn.GRUCell}


class Activity(NamedTuple):
    """A row for each place. Nothing is predicted where a sequence opens, and there they are 0."""

    surprise: Floats  # −ln of the chance that the network gave the symbol at that place
    ranks: Ids  # how many symbols it found likelier
    expected: Ids  # the likeliest symbols
    chances: Floats  # and their chances
    states: Floats  # (parts, N, H): the state once the symbol has been read


def run(network: Network, excerpt: Excerpt) -> Activity:
    """Read the excerpt a symbol at a time, since a layer returns only its last state."""
    N, K = len(excerpt.ids), min(_EXPECTED, network.shape.vocabulary)
    seen = Activity(
        np.zeros(N), np.zeros(N, int), np.zeros((N, K), int), np.zeros((N, K)),
        network.zero_state(N),
    )  # fmt: skip
    step = tape.compile(network.forward, backward=False, training=False, strict=True)
    state, logs = network.zero_state(1), np.zeros(0)
    for at, (symbol, depth) in enumerate(zip(*excerpt, strict=True)):
        if depth:
            seen.surprise[at], seen.ranks[at] = -logs[symbol], (logs > logs[symbol]).sum()
            seen.expected[at] = np.argsort(-logs, kind="stable")[:K]
            seen.chances[at] = np.exp(logs[seen.expected[at]])
        logits, last = step(np.array([[symbol]]), state if depth else network.zero_state(1))
        state = last.data
        if not (np.isfinite(logits.data).all() and np.isfinite(state).all()):
            raise FloatingPointError("the model's state overflows on this text")
        logs = Graph(record=False).log_softmax(logits.data.ravel().astype(float)).data
        seen.states[:, at] = state[:, 0]
    return seen


def before(states: Floats, excerpt: Excerpt, places: Ids) -> Floats:
    """The states from which these places are read."""
    return np.where(excerpt.depths[places, None] > 0, states[:, places - 1], 0)


def units(network: Network, excerpt: Excerpt, states: Floats) -> tuple[list[str], Floats]:
    """The kinds of unit in a layer, and each unit's values: (layers · kinds · H, N)."""
    parts, gates = _NAMES[network.shape.cell]
    earlier = before(states, excerpt, np.arange(len(excerpt.ids)))
    x = network.embedding(Graph(record=False), excerpt.ids).data
    found: list[Floats] = []
    for depth in range(network.shape.layers):
        rows = slice(depth * len(parts), (depth + 1) * len(parts))
        values = _gates(network, depth, x, earlier[rows]) if gates else []
        by_name = dict(zip(gates, values, strict=True))
        found += [*states[rows], *(by_name[gate] for gate in sorted(gates))]
        x = states[rows][0]
    return [*parts, *sorted(gates)], np.concatenate([values.T for values in found])


def _gates(network: Network, depth: int, x: Floats, state: Floats) -> list[Floats]:
    """Take each of a layer's steps again, all in one batch, and read the gates off the tape."""
    name, g = network.shape.cell, Graph()
    cell = _TWINS.get(name, CELLS[name].build)(x.shape[1], network.shape.hidden, rng=0)
    prefix, suffix = f"layers.{depth}.", "_l0" if name in _TWINS else ""
    weights = network.state_dict()
    cell.load_state_dict({key: weights[prefix + key + suffix] for key in cell.named_parameters()})
    if CELLS[name].fused and name not in _TWINS:  # it takes a sequence
        x, state = x[None], state[:, None]
    cell(g, Tensor(x), tuple(state) if len(state) > 1 else state[0])
    gates = (entry.outputs[0].data for entry in g if entry.name in ("sigmoid", "exp"))
    return [gate.reshape(-1, network.shape.hidden) for gate in gates]
