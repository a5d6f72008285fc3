"""How surprised a network is by a text or by items, in nats."""

from dataclasses import dataclass

import numpy as np

from tape import Graph, Tensor
from tape.charrnn.data.batches import Dataset, Minibatch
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
    """The loss at each step that is no padding, and the state to go on from."""
    if state is None or batch.lengths is not None:
        state = network.zero_state(len(batch.lanes))
    logits, last = network(g, batch.inputs, state, masks, batch.lengths)
    targets = batch.targets if batch.lengths is None else batch.targets[batch.counted]
    return g.softmax_cross_entropy(logits, targets), last


def evaluate(network: Network, data: Dataset, most: int | None = None) -> tuple[Floats, Floats]:
    """For each of the lanes of `data.scoring(most)`, its total loss and its characters."""
    state, sums = None, []
    for batch in data.scoring(most):
        with np.errstate(all="ignore"):  # the caller looks at the result
            losses, state = surprise(Graph(record=False), network, batch, state)
        counted = losses.data[batch.counted] if batch.lengths is None else losses.data
        nats = np.bincount(np.nonzero(batch.counted)[1], counted, len(batch.lanes))
        sizes = data.symbols.sizes[batch.targets]
        sums.append((batch.lanes, nats, sizes.sum(0, where=batch.counted)))
    lanes, nats, characters = map(np.concatenate, zip(*sums, strict=True))
    return np.bincount(lanes, nats).astype(float), np.bincount(lanes, characters).astype(float)
