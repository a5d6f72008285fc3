"""Losses on the distance between a prediction a and a target y."""

from tape.core import Tensor
from tape.graph import Graph
from tape.losses import domains
from tape.losses.batch import loss


@loss("mean")
def mse(g: Graph, a: Tensor, y: Tensor) -> Tensor:
    """Mean squared error: (a − y)².

    >>> tape.losses.mse(Graph(), [1, 3], [0, 0]).item()
    5.0
    """
    error = a - y
    return error * error


@loss("batchmean")
def l2(g: Graph, a: Tensor, y: Tensor) -> Tensor:
    """(a − y)², by default summed over the outputs and averaged over the examples.

    >>> tape.losses.l2(Graph(), [1, 3], [0, 0]).item()
    10.0
    """
    error = a - y
    return error * error


@loss("mean")
def mae(g: Graph, a: Tensor, y: Tensor) -> Tensor:
    """Mean absolute error: |a − y|. The slope is 0 where a = y.

    >>> tape.losses.mae(Graph(), [1, -3], [0, 0]).item()
    2.0
    """
    return abs(a - y)


@loss("batchmean")
def l1(g: Graph, a: Tensor, y: Tensor) -> Tensor:
    """|a − y|, by default summed over the outputs. PyTorch's `l1_loss` is `mae`.

    >>> tape.losses.l1(Graph(), [1, -3], [0, 0]).item()
    4.0
    """
    return abs(a - y)


@loss("mean", predictions=domains.PREDICTED_ABOVE_MINUS_ONE, targets=domains.ABOVE_MINUS_ONE)
def msle(g: Graph, a: Tensor, y: Tensor) -> Tensor:
    """Mean squared logarithmic error: ln²((1 + a) / (1 + y)), for a and y above −1.

    >>> tape.losses.msle(Graph(), [3], [1]).item()
    0.48045...
    """
    error = g.log1p(a) - g.log1p(y)
    return error * error


@loss("mean", targets=domains.NON_ZERO)
def mape(g: Graph, a: Tensor, y: Tensor) -> Tensor:
    """Mean absolute percentage error: 100·|(y − a) / y|, for y other than 0.

    >>> tape.losses.mape(Graph(), [3, 4], [2, 4]).item()
    25.0
    """
    return 100 * abs((y - a) / y)
