"""The two cross-entropies."""

from typing import Any

import numpy as np

from tape.core import Operand, Tensor
from tape.core.watching import composite
from tape.graph import Graph
from tape.losses import domains
from tape.losses.batch import Batch, Reduction, prepare
from tape.losses.logits import logits_of, require_unrounded, share
from tape.ops import checks


@composite
def cross_entropy(
    g: Graph,
    prediction: Operand,
    target: Operand,
    *,
    weights: Operand | None = None,
    mask: Operand | None = None,
    reduction: Reduction = "mean",
    from_logits: bool = True,
    label_smoothing: float = 0.0,
    eps: float | None = None,
) -> Tensor:
    """−Σ w·y·log_softmax(z), one term for each example, for logits z of shape (..., K).

    The target is integer labels (...), or dense (..., K) with any row sum. `label_smoothing` makes
    y into (1 − ε)·y + ε/K. With `from_logits=False` the prediction holds probabilities, which
    `eps` clips to [eps, 1 − eps]. With no `eps`, those that come straight from `softmax` give way
    to its logits; among others, a target's probability that has been rounded to 0 is an error.

    >>> tape.losses.cross_entropy(Graph(), [[0, 200], [0, 200]], [0, 1]).item()
    100.0
    """
    name = "cross_entropy"
    (z,) = g.operands(prediction)
    has_labels = (shape := z.shape) != () and checks.shape_of(target) == shape[:-1]
    fused = has_labels and weights is None and from_logits is True and label_smoothing == 0
    if fused and mask is None and eps is None and reduction in ("mean", "sum"):  # as most calls are
        terms = g.softmax_cross_entropy(z, target)
        return (g.mean if reduction == "mean" else g.sum)(terms) if shape[1:] else terms

    _check_settings(name, from_logits, label_smoothing, eps)
    if not from_logits and eps is None and (found := logits_of(g, z, "softmax")) is not None:
        prediction, z, from_logits = found, found, True
    if has_labels:
        batch = Batch(g, name, z, weights, mask, reduction, per_example=True)
        if fused:
            return batch.reduce(g.softmax_cross_entropy(z, target, mask=batch.mask))
        labels: Any = target
        z, y = batch.inputs(z, g.one_hot(labels, z.shape[-1], mask=batch.mask, dtype=z.dtype))
    elif checks.shape_of(target) == z.shape:
        z, y, batch = prepare(
            g, name, prediction, target, weights, mask, reduction, per_example=True
        )
        batch.require("dense target", y, domains.NON_NEGATIVE)
    else:
        raise ValueError(
            f"{name}: a prediction of shape {z.shape} needs labels of shape {z.shape[:-1]} or a "
            f"dense target of shape {z.shape}, but the target has shape {checks.shape_of(target)}"
        )

    y = batch.weigh(_smoothed(g, y, label_smoothing, classes=z.shape[-1]))
    if from_logits:
        return batch.reduce(g.softmax_cross_entropy(z, y))
    batch.require("prediction", z, domains.PREDICTED_PROBABILITY)
    return batch.reduce(g.sum(_surprise(g, name, y, z, eps), axis=-1))


@composite
def binary_cross_entropy(
    g: Graph,
    prediction: Operand,
    target: Operand,
    *,
    from_logits: bool,
    weights: Operand | None = None,
    mask: Operand | None = None,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    eps: float | None = None,
) -> Tensor:
    """−y·ln p − (1 − y)·ln(1 − p) for each entry, with y between 0 and 1.

    `from_logits` has no default, because either mistake would train on quietly. If true, the
    prediction is z with p = σ(z), and a term equals softplus(z) − y·z. If false it is p, which is
    treated as in `cross_entropy`, with `sigmoid` for `softmax`. `label_smoothing` makes y into
    (1 − ε)·y + ε/2.

    >>> tape.losses.binary_cross_entropy(Graph(), [-20], [1], from_logits=True).item()
    20.0
    """
    name = "binary_cross_entropy"
    _check_settings(name, from_logits, label_smoothing, eps)
    if not from_logits and eps is None and (z := logits_of(g, prediction, "sigmoid")) is not None:
        prediction, from_logits = z, True
    a, y, batch = prepare(g, name, prediction, target, weights, mask, reduction)
    batch.require("target", y, domains.ZERO_TO_ONE)
    y = _smoothed(g, y, label_smoothing, classes=2)
    with g:
        if from_logits:  # two positive parts: softplus(z) − y·z would round a small loss to 0
            return batch.reduce(share(g, y, g.softplus(-a)) + share(g, 1 - y, g.softplus(a)))
        batch.require("prediction", a, domains.PREDICTED_PROBABILITY)
        not_y, not_a = batch.inputs(1 - y, 1 - a)  # which are 0 under the mask
        return batch.reduce(_surprise(g, name, y, a, eps) + _surprise(g, name, not_y, not_a, eps))


def _check_settings(
    name: str, from_logits: bool, label_smoothing: float, eps: float | None
) -> None:
    checks.flag(name, "from_logits", from_logits)
    checks.setting(name, "label_smoothing", label_smoothing, 0, 1)
    if eps is not None:
        checks.setting(name, "eps", eps, 0, 0.5)


def _smoothed(g: Graph, y: Tensor, amount: float, classes: int) -> Tensor:
    return g.add(g.mul(y, 1 - amount), amount / classes) if amount else y


def _surprise(g: Graph, name: str, y: Tensor, p: Tensor, eps: float | None) -> Tensor:
    """−y·ln p, with p clipped. By default that touches only entries where y is 0."""
    if eps is None:
        eps = float(np.finfo(p.dtype).tiny)
        cure = "Pass logits and from_logits=True, or give eps= to clip on purpose"
        require_unrounded(g, name, y, p, cure)
    return g.neg(g.xlogy(y, g.clip(p, eps, 1 - eps)))
