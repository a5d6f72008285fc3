"""Losses whose prediction a describes a distribution."""

from tape.core import Operand, Tensor
from tape.core.watching import composite
from tape.graph import Graph
from tape.losses import domains
from tape.losses.batch import Reduction, loss, prepare
from tape.losses.logits import logits_of, require_unrounded, share


@loss("mean", predictions=domains.PREDICTED_NON_NEGATIVE, targets=domains.NON_NEGATIVE)
def poisson(g: Graph, a: Tensor, y: Tensor) -> Tensor:
    """a − y·ln a, for a rate a (not its logarithm) and a count y, with 0·ln 0 = 0.

    >>> tape.losses.poisson(Graph(), [1, 0], [3, 0]).item()
    0.5
    """
    return a - g.xlogy(y, a)


@composite
def kl_divergence(
    g: Graph,
    prediction: Operand,
    target: Operand,
    *,
    weights: Operand | None = None,
    mask: Operand | None = None,
    reduction: Reduction = "batchmean",
) -> Tensor:
    """y·ln(y / a), for probabilities a (not their logarithms) and y, with 0·ln 0 = 0.

    If a comes straight from `softmax`, ln a is taken from its logits. In another op's result, an
    a that has been rounded to 0 where y is not is an error.

    >>> tape.losses.kl_divergence(Graph(), [0.5, 0.5], [1, 0]).item()
    0.69314...
    """
    name = "kl_divergence"
    if (z := logits_of(g, prediction, "softmax")) is not None:
        log_a, y, batch = prepare(g, name, g.log_softmax(z), target, weights, mask, reduction)
        batch.require("target", y, domains.NON_NEGATIVE)
        with g:
            return batch.reduce(g.xlogy(y, y) + share(g, y, -log_a))
    a, y, batch = prepare(g, name, prediction, target, weights, mask, reduction)
    batch.require("target", y, domains.NON_NEGATIVE)
    batch.require("prediction", a, domains.PREDICTED_NON_NEGATIVE)
    if isinstance(prediction, Tensor) and not prediction.is_leaf:
        cure = "Pass the result of g.softmax straight in, or clip it on purpose"
        require_unrounded(g, name, y, a, cure)
    with g:
        return batch.reduce(g.xlogy(y, y) - g.xlogy(y, a))


@composite
def gaussian_kl(
    g: Graph,
    mean: Operand,
    log_variance: Operand,
    *,
    weights: Operand | None = None,
    mask: Operand | None = None,
    reduction: Reduction = "batchmean",
) -> Tensor:
    """½(μ² + exp λ − 1 − λ): the divergence of N(μ, exp λ) from N(0, 1), as in a VAE.

    >>> tape.losses.gaussian_kl(Graph(), [2, 0], [0, 0]).item()
    2.0
    """
    mu, log_var, batch = prepare(g, "gaussian_kl", mean, log_variance, weights, mask, reduction)
    with g:  # each part is halved by itself, so that no sum overflows before the result does
        return batch.reduce(0.5 * mu * mu + 0.5 * (g.expm1(log_var) - log_var))
