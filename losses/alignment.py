"""Losses on the product of a prediction a and a target y: they reward agreement in direction."""

from tape.core import Tensor
from tape.graph import Graph
from tape.losses import domains
from tape.losses.batch import loss

_LEAST_NORM = 1e-8


@loss("mean", targets=domains.SIGNS)
def hinge(g: Graph, a: Tensor, y: Tensor) -> Tensor:
    """max(0, 1 − y·a), for y of −1 or +1. The slope is 0 on the margin.

    >>> tape.losses.hinge(Graph(), [2, 0.5], [1, -1]).item()
    0.75
    """
    return g.relu(1 - y * a)


@loss("mean", targets=domains.SIGNS)
def squared_hinge(g: Graph, a: Tensor, y: Tensor) -> Tensor:
    """max(0, 1 − y·a)², for y of −1 or +1.

    >>> tape.losses.squared_hinge(Graph(), [2, 0.5], [1, -1]).item()
    1.125
    """
    shortfall = g.relu(1 - y * a)
    return shortfall * shortfall


@loss("mean")
def wasserstein(g: Graph, a: Tensor, y: Tensor) -> Tensor:
    """y·a, the critic's loss in a Wasserstein GAN: y is −1 for one source and +1 for the other.

    >>> tape.losses.wasserstein(Graph(), [3, 1], [1, -1]).item()
    1.0
    """
    return y * a


@loss("mean", per_example=True)
def cosine_proximity(g: Graph, a: Tensor, y: Tensor) -> Tensor:
    """−Σ w·y·a / (‖y‖·‖a‖), one term for each example. Each norm is at least 1e-8.

    >>> tape.losses.cosine_proximity(Graph(), [0, 2], [0, 5]).item()
    -1.0
    """
    return -_direction(g, y) * _direction(g, a)


def _direction(g: Graph, x: Tensor) -> Tensor:
    """x / ‖x‖, in units that keep the squares within range, and of which the result is free.

    The norm is below one unit only if that unit is the least norm. The floor comes before the root,
    whose slope at 0 is infinite.
    """
    largest = abs(g.stop_gradient(x)).max(axis=-1, keepdims=True)
    x = x / g.maximum(0.5 * largest, _LEAST_NORM)
    return x / g.sqrt(g.maximum((x * x).sum(axis=-1, keepdims=True), 1))
