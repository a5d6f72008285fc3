"""How surprised a network is by a text or by items, in nats."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from tape import Graph, Tensor
from tape.charrnn.data.batches import Dataset, Minibatch
from tape.charrnn.data.symbols import Symbols
from tape.charrnn.network import Floats, Network, State


@dataclass(frozen=True)
class Score:
    """How well a model predicts a text. `loss` is in nats per character; lower is better."""

    loss: float
    bits_per_char: float
    perplexity: float
    characters: int


def surprise(
    g: Graph, network: Network, batch: Minibatch, state: State | None, masks: Floats | None = None
) -> tuple[Tensor, Tensor]:
    """The loss at each step that is no padding, and the last state. None is a state of zeros."""
    if state is None:
        state = network.zero_state(len(batch.lanes))
    logits, last = network(g, batch.inputs, state, masks, batch.lengths)
    targets = batch.targets if batch.lengths is None else batch.targets[batch.counted]
    return g.softmax_cross_entropy(logits, targets), last


def evaluate(network: Network, data: Dataset, most: int | None = None) -> tuple[Floats, Floats]:
    """For each of the lanes of `data.scoring(most)`, its total loss and its characters."""
    return totals(data.scoring(most), data.symbols, partial(surprise, Graph(record=False), network))


def totals(
    batches: Iterable[Minibatch], symbols: Symbols,
    read: Callable[[Minibatch, State | None], tuple[Tensor, Tensor]],
) -> tuple[Floats, Floats]:  # fmt: skip
    """For each lane, its total loss and its characters. `read` gives a batch's `surprise`."""
    state, sums = None, []
    for batch in batches:
        with np.errstate(all="ignore"):  # the caller looks at the result
            losses, last = read(batch, state)
        going = np.flatnonzero(batch.goes_on)
        state = last.data.take(going, axis=1) if len(going) else None
        counted = losses.data[batch.counted] if batch.lengths is None else losses.data
        nats = np.bincount(np.nonzero(batch.counted)[1], counted, len(batch.lanes))
        sums.append((batch.lanes, nats, symbols.sizes[batch.targets].sum(0, where=batch.counted)))
    lanes, nats, characters = map(np.concatenate, zip(*sums, strict=True))
    return np.bincount(lanes, nats).astype(float), np.bincount(lanes, characters).astype(float)
