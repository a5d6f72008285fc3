"""Losses whose prediction a describes a distribution."""

import math

from tape.core import Operand, Tensor
from tape.core.watching import composite
from tape.graph import Graph
from tape.losses import domains
from tape.losses.batch import Reduction, loss, prepare
from tape.losses.logits import logits_of, require_unrounded, share
from tape.ops import checks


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


@composite
def gaussian_nll(
    g: Graph, prediction: Operand, target: Operand, variance: Operand,
    *, full: bool = False, eps: float = 1e-6, weights: Operand | None = None,
    mask: Operand | None = None, reduction: Reduction = "mean",
) -> Tensor:  # fmt: skip
    """½(ln v + (a − y)² / v): the negative log-likelihood of y under N(a, v), less ½ ln 2π.

    `full` adds that constant. The variance v (not its logarithm) has the prediction's shape, in
    which any size may be 1; or it is one number, or one for each example. A v below `eps` counts as
    `eps`, and so has a slope of 0.

    >>> tape.losses.gaussian_nll(Graph(), [3, 0], [1, 0], variance=1).item()
    1.0
    """
    name = "gaussian_nll"
    a, y, v = g.operands(prediction, target, variance)
    if v.ndim and v.shape == a.shape[:-1]:
        v = g.expand_dims(v, -1)
    if v.ndim and (v.ndim != a.ndim or checks.common_shape(name, v.shape, a.shape) != a.shape):
        raise ValueError(
            f"{name}: the variance has shape {checks.shape_of(variance)}, but a prediction of "
            f"shape {a.shape} needs that shape, in which any size may be 1, or {a.shape[:-1]} or ()"
        )
    a, y, batch = prepare(g, name, a, y, weights, mask, reduction)
    _, v = batch.inputs(a, g.broadcast_to(v, a.shape))
    batch.require("variance", v, domains.PREDICTED_NON_NEGATIVE)
    v = g.maximum(v, batch.setting(a, "eps", eps, domains.NON_NEGATIVE))
    with g:  # the error is scaled before it is squared, so that it overflows no sooner than it must
        z = (a - y) / g.sqrt(v)
        terms = 0.5 * z * z + 0.5 * g.log(v)
        is_full = checks.flag(name, "full", full)
        return batch.reduce(terms + 0.5 * math.log(2 * math.pi) if is_full else terms)
