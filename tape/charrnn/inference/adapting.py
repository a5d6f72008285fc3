"""Dynamic evaluation (Krause et al. 2018): a network learns from a text as it scores it.

The paper scales each weight's step by the size of its gradients over the training text. A model
file does not hold that text, so their size over the text scored so far stands in.
"""

import numpy as np

from tape import Graph, Tensor, optim
from tape.charrnn.data.batches import Dataset, Minibatch
from tape.charrnn.inference.scoring import surprise, totals
from tape.charrnn.network import Floats, Network, State

RATE = 0.0007
_STRETCH = 32  # symbols between updates
_PULL = 0.003  # the share of the way back to the trained weights that each update goes
_EPS = 3e-4  # large, so that a weight whose gradients are all tiny hardly moves


def evaluate_adapting(trained: Network, data: Dataset, lr: float) -> tuple[Floats, Floats]:
    """As `evaluate`, but in the text's order, by a copy that learns from what it has scored."""
    network = Network(trained.shape, np.random.default_rng(0))
    network.load_state_dict(trained.state_dict())
    homes = [(weight, weight.data.copy()) for weight in network.parameters()]
    optimizer = optim.Adam(network, lr=lr, betas=(0, 0.999), eps=_EPS)
    unlearnt = 0  # symbols whose gradients wait for an update; several short items may share one

    def read(batch: Minibatch, state: State | None) -> tuple[Tensor, Tensor]:
        nonlocal unlearnt
        if unlearnt >= _STRETCH:
            optimizer.step()
            for weight, home in homes:
                weight.data += _PULL * (home - weight.data)
            unlearnt = 0
        g = Graph()
        losses, last = surprise(g, network, batch, state)
        g.backward(g.sum(losses), 1 / _STRETCH)
        unlearnt += len(batch.targets)
        return losses, last

    return totals(data.in_order(_STRETCH), data.symbols, read)
