"""From probabilities back to their logits, which still hold what rounding has taken away."""

import numpy as np

from tape import tracing
from tape.core import Operand, Tensor, validation
from tape.graph import Graph
from tape.kernels import Array


def logits_of(g: Graph, p: Operand, link: str) -> Tensor | None:
    """z, if p is what the op `link` has made of z on this graph, and both are as they were.

    A lazy graph records a loss on stand-ins, which have no logits. But a loss on probabilities
    checks their values, and so cannot wait: it is then called with the tensors themselves.
    """
    if not isinstance(p, Tensor) or not validation.is_result_of(g, p):
        return None
    if (found := getattr(p, "logits", None)) is None or found[0] != link:
        return None
    z: Tensor = found[1]
    if g.recording and z.requires_grad and not p.requires_grad:  # the gradient was cut on purpose
        return None
    if type(p) is Tensor and not tracing.is_traced(p.array):  # either may have been written to
        again = getattr(Graph(record=False), link)(z.array)
        return z if np.array_equal(again.array, p.array, equal_nan=True) else None
    return z


def require_unrounded(g: Graph, loss: str, y: Tensor, p: Tensor, cure: str) -> None:
    """For when the logits are out of reach."""

    def check(y: Array, p: Array) -> None:
        if y[p < np.finfo(p.dtype).tiny].any():
            raise ValueError(
                f"{loss}: the probability of a target has been rounded to 0, so its loss and "
                f"gradient are lost. {cure}"
            )

    g.check_values(check, y, p)


def share(g: Graph, y: Tensor, cost: Tensor) -> Tensor:
    """y·cost, with 0·∞ = 0."""
    return g.mul(y, g.where(y, cost, g.minimum(cost, float(np.finfo(cost.dtype).max))))
