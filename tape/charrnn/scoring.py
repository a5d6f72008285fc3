"""How surprised a network is by a text or by items, in nats."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tape import Graph, Tensor
from tape.charrnn import windows
from tape.charrnn.feeds import Listed, Part
from tape.charrnn.network import Network
from tape.charrnn.symbols import Encoded, Symbols
from tape.charrnn.text import Ids


def surprise(
    g: Graph, network: Network, part: Part, state: Any, masks: Any = None
) -> tuple[Tensor, Ids, Tensor]:
    """The loss at each step that is no padding, the targets of those, and the last state."""
    logits, state = network(g, part.inputs, state, masks, part.lengths)
    targets = part.targets
    if part.lengths is not None:
        targets = targets[part.real]
    return g.softmax_cross_entropy(logits, targets), targets, state


def mean_loss(network: Network, text: Encoded, symbols: Symbols, most: int | None = None) -> float:
    """Nats per character, over the windows that `scoring_windows` makes."""
    total, count, start = 0.0, 0, symbols.first_id(None)
    state: Any = None
    for inputs, targets, counts in windows.scoring_windows(*text, start, most, len(symbols)):
        state = network.zero_state(inputs.shape[1]) if state is None else state
        with np.errstate(all="ignore"):  # the caller looks at the result
            losses, _, state = surprise(
                Graph(record=False), network, Part(inputs, targets, None, None), state
            )
        total += losses.data[counts].sum(dtype=float)
        count += int(symbols.sizes[targets[counts]].sum())
    return float(total / count)


def item_losses(network: Network, listed: Listed, chosen: Ids) -> NDArray[np.float64]:
    """The total for each of the chosen items."""
    totals = np.zeros(len(chosen))
    for part in listed.parts(chosen, listed.firsts[chosen]):
        with np.errstate(all="ignore"):
            losses, *_ = surprise(
                Graph(record=False), network, part, network.zero_state(len(part.lanes))
            )
        _, lanes = np.nonzero(part.real)
        totals[part.lanes] = np.bincount(lanes, losses.data)
    return totals
