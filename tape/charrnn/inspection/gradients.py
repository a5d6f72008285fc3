"""Which earlier symbols a prediction rests on: the length of its gradient at their embeddings.

This follows the "connectivity" of Madsen (Distill, 2019). We differentiate the log-probability.
Each prediction needs a backward pass of its own, so each gets a lane of a batch. The lane starts
from the true state some way back, which makes the gradient exact as far as it is followed.
"""

import numpy as np
from tqdm import tqdm

from tape import Graph, Tensor
from tape.charrnn.data.text import Ids
from tape.charrnn.inspection.activity import before
from tape.charrnn.inspection.excerpt import Excerpt
from tape.charrnn.network import CELLS, Floats, Network

_MOST_KEPT = 1 << 25  # numbers that a batch keeps for its backward pass
_MOST_LANES = 128


def norms(network: Network, excerpt: Excerpt, states: Floats, reach: int) -> Floats:
    """(N, reach): for each place, the gradient's length 1, 2, … places back, up to a factor."""
    shape, network = network.shape, _frozen(network)
    lengths = np.minimum(excerpt.depths, reach)
    waiting = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    kept = reach * shape.layers * shape.hidden * CELLS[shape.cell].kept + shape.vocabulary
    B = max(1, min(_MOST_KEPT // kept, _MOST_LANES, len(waiting)))
    found = np.zeros((len(lengths), reach))
    for start in tqdm(range(0, len(waiting), B), "gradients", leave=False, disable=None, delay=1):
        places = np.resize(waiting[start : start + B], B)  # filled up: a cell is recorded once
        with np.errstate(all="ignore"):  # the result is looked at below
            batch = _batch(network, excerpt, states, places, lengths[places])
        found[places, : batch.shape[1]] = batch
    if not np.isfinite(found).all():
        raise FloatingPointError(f"the gradient overflows within {reach} steps; lower --reach")
    return found


def _batch(network: Network, excerpt: Excerpt, states: Floats, places: Ids, lengths: Ids) -> Floats:
    """Each lane reads the symbols before its place. Padding comes last, and so affects nothing."""
    g, steps, lanes = Graph(), np.arange(lengths.max())[:, None], np.arange(len(places))
    ids = excerpt.ids[np.minimum(places - lengths + steps, places - 1)]
    x = embedded = Tensor(network.embedding(g, ids).data)
    state = before(states, excerpt, places - lengths)
    for depth in range(network.shape.layers):
        x, _ = network.layer(g, depth, x, state)
    logits = network.read_out(g, g.index(x, (lengths - 1, lanes)))
    g.backward(logits, _slope(logits.data, excerpt.ids[places]))
    sizes = np.linalg.norm(embedded.grad.astype(float), axis=-1)
    return np.where(steps < lengths, sizes[lengths - 1 - steps, lanes], 0).T


def _slope(logits: Floats, targets: Ids) -> Floats:
    """The gradient of ln p over 1 − p, which does not round to nothing where p is nearly 1."""
    if logits.shape[1] == 1:  # p is 1, whatever came before
        return np.zeros_like(logits)
    is_target = np.arange(logits.shape[1]) == targets[:, None]
    others = Graph(record=False).softmax(np.where(is_target, -np.inf, logits)).data
    return np.where(is_target, 1, -others)


def _frozen(network: Network) -> Network:
    """A copy whose weights take no gradient. That saves work, and leaves the model as it was."""
    copy = Network(network.shape, np.random.default_rng(0))
    copy.load_state_dict(network.state_dict())
    for weight in copy.parameters():
        weight.requires_grad = False
    return copy
