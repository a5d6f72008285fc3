"""Losses on the distance between a prediction a and a target y."""

from tape.core import Operand, Tensor
from tape.core.watching import composite
from tape.graph import Graph
from tape.losses import domains
from tape.losses.batch import Reduction, loss, prepare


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


@composite
def huber(
    g: Graph, prediction: Operand, target: Operand, delta: Operand = 1.0,
    *, weights: Operand | None = None, mask: Operand | None = None, reduction: Reduction = "mean",
) -> Tensor:  # fmt: skip
    """½(a − y)² where |a − y| ≤ δ, and δ·(|a − y| − ½δ) beyond, so that no slope exceeds δ.

    `delta` is a number above 0, or one for each output.

    >>> tape.losses.huber(Graph(), [0.5, 3], [0, 0], reduction="none").data.tolist()
    [0.125, 2.5]
    """
    a, y, batch = prepare(g, "huber", prediction, target, weights, mask, reduction)
    bound = batch.setting(a, "delta", delta, domains.POSITIVE)
    with g:
        error = a - y
        slope = g.clip(error, -bound, bound)
        return batch.reduce(slope * (error - 0.5 * slope))


@composite
def quantile(
    g: Graph, prediction: Operand, target: Operand, q: Operand = 0.5,
    *, weights: Operand | None = None, mask: Operand | None = None, reduction: Reduction = "mean",
) -> Tensor:  # fmt: skip
    """The pinball loss: q·(y − a) where a is too low, and (1 − q)·(a − y) where it is too high.

    It is least where a is the q-quantile of y. `q` is a number from 0 to 1, or one for each output.
    The slope is 0 where a = y.

    >>> tape.losses.quantile(Graph(), [0, 8], [4, 4], q=0.75, reduction="none").data.tolist()
    [3.0, 1.0]
    """
    a, y, batch = prepare(g, "quantile", prediction, target, weights, mask, reduction)
    level = batch.setting(a, "quantile q", q, domains.ZERO_TO_ONE)
    with g:
        return batch.reduce(level * g.relu(y - a) + (1 - level) * g.relu(a - y))
