"""The loss of a sequence of labels whose places in time are not known."""

import numpy as np
from numpy.typing import ArrayLike

from tape.core import Operand, Tensor
from tape.core.watching import composite
from tape.graph import Graph
from tape.losses.batch import Reduction, require_reduction
from tape.ops import checks


@composite
def ctc(
    g: Graph,
    log_probs: Operand,
    targets: ArrayLike,
    input_lengths: ArrayLike,
    target_lengths: ArrayLike,
    *,
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Connectionist temporal classification: −ln p(target), summed over all its alignments.

    log_probs is (T, B, K), or (T, K) for one example. Targets are padded (B, L) or concatenated.
    As in PyTorch, "mean" first divides each example's term by the length of its target, or by 1.
    An example that is too short for its target is an error. With `zero_infinity` its term is 0 and
    sends no gradient, and so is any other term that would be infinite.

    >>> log_probs = np.log([[[0.5, 0.5]], [[0.9, 0.1]]])
    >>> round(tape.losses.ctc(Graph(), log_probs, [[1]], [2], [1]).item(), 3)  # −ln 0.55
    0.598
    """
    require_reduction("ctc", reduction)
    terms = g.ctc(log_probs, targets, input_lengths, target_lengths, blank, zero_infinity)
    if reduction == "none":
        return terms
    if reduction == "mean":
        terms = g.div(terms, np.maximum(checks.integers("ctc", "length", target_lengths), 1))
    return g.sum(terms) if reduction == "sum" else g.mean(terms)
