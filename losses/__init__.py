"""Losses: `NAME(g, prediction, target, *, weights=None, mask=None, reduction=...)`.

The prediction is (..., K): the last axis holds one example's outputs, and every other axis counts
examples. A loss makes one term for each entry (`cross_entropy` and `cosine_proximity`, one for each
example), and then:

- `weights`, of length K, scales each output.
- `mask`, boolean or non-negative, scales each example or each entry. Where it is 0 the term is
  exactly 0 and sends no gradient, whatever the inputs hold there.
- `reduction` is "none" for the terms, "sum" for their sum, "mean" for that sum over the sum of the
  mask (or the count of terms), or "batchmean" for that sum over the number of examples.

`ctc` alone takes other arguments, PyTorch's. `ctc_decode`, in `decoding`, reads its model's labels.

Every loss is composed from the graph's ops, so none has a backward of its own. They are
in `regression`, `classification`, `distributions`, `alignment` and `sequences`. `batch` applies
weights, masks and reductions, `domains` checks values, and `logits` finds a probability's logits.
"""

from tape.losses.alignment import cosine_proximity, hinge, squared_hinge, wasserstein
from tape.losses.classification import binary_cross_entropy, cross_entropy
from tape.losses.decoding import ctc_decode
from tape.losses.distributions import gaussian_kl, gaussian_nll, kl_divergence, poisson
from tape.losses.regression import huber, l1, l2, mae, mape, mse, msle, quantile
from tape.losses.sequences import ctc

__all__ = [
    "binary_cross_entropy",
    "cosine_proximity",
    "cross_entropy",
    "ctc",
    "ctc_decode",
    "gaussian_kl",
    "gaussian_nll",
    "hinge",
    "huber",
    "kl_divergence",
    "l1",
    "l2",
    "mae",
    "mape",
    "mse",
    "msle",
    "poisson",
    "quantile",
    "squared_hinge",
    "wasserstein",
]

from tape.habits import explain_names as _explain_names

_explain_names(globals())
