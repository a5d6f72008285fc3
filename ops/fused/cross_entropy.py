"""Softmax and cross-entropy as one op, which is stable where the two apart are not."""

import numpy as np

from tape import tracing
from tape.core import Operand, Tape, Tensor, op
from tape.kernels import Array, cross_entropy
from tape.ops import checks, reductions
from tape.ops.arithmetic import mul, sub
from tape.ops.normalization import log_softmax
from tape.ops.selection import where

_OP = "softmax_cross_entropy"


@op
def softmax_cross_entropy(
    g: Tape, logits: Operand, target: Operand, mask: Operand | None = None
) -> Tensor:
    """−Σ t·log_softmax(z) for each row of z (..., K). dz = (softmax(z)·Σ t − t)·dy.

    A target of z's shape is dense, with any row sum; one of shape (...) holds integer labels.
    Rows where `mask` (...) is false give 0 and no gradient, whatever they and their targets hold.

    >>> Graph().softmax_cross_entropy([[0, 200], [0, 200]], [0, 1]).data.tolist()
    [200.0, 0.0]
    """
    given = logits
    (logits,) = g.operands(logits)
    shape, target_shape = logits.array.shape, checks.shape_of(target)
    if not shape or shape[-1] == 0 or target_shape not in (shape, shape[:-1]):
        raise ValueError(
            f"{_OP}: logits of shape {shape} need at least one class, and labels of shape "
            f"{shape[:-1]} or a dense target of shape {shape}; the target has shape {target_shape}"
        )
    keep = None if mask is None else checks.booleans(g, mask)
    if keep is not None and keep.shape != shape[:-1]:
        raise ValueError(f"{_OP}: the mask has shape {keep.shape}, not the rows' {shape[:-1]}")
    if target_shape == shape:
        logits, dense = g.operands(given, target)
        return _composed(g, logits, dense, keep)

    labels = checks.ids_below(_OP, "label", target, shape[-1], keep)
    if not tracing.runs_kernels(logits.array):
        (one_hot,) = g.operands(tracing.one_hot(labels, shape[-1], logits.dtype))
        return _composed(g, logits, one_hot, keep)
    labels = labels.ravel()
    rows = logits.array.ravel().reshape(len(labels), shape[-1])
    y, saved = tracing.empty(labels.shape, rows), tracing.empty((len(rows), 2), rows)
    tracing.launch(cross_entropy.forward, rows, labels, y, saved, writes=(y, saved), rowwise=True)

    def backward(dy: Array) -> None:
        dz, dy = tracing.empty(rows.shape, rows), dy.ravel().reshape(len(labels))
        tracing.launch(
            cross_entropy.backward, rows, labels, saved, dy, dz, writes=(dz,), rowwise=True
        )
        logits.accumulate(dz.reshape(shape), fresh=True)

    return g.record(_OP, y.reshape(shape[:-1]), (logits,), backward)


def _composed(g: Tape, logits: Tensor, target: Tensor, keep: Array | None) -> Tensor:
    """The twin, which also serves a dense target."""
    if keep is not None:
        logits, target = (where(g, keep[..., None], x, 0) for x in (logits, target))
    logs = log_softmax(g, logits)
    logs = where(g, (target.array == 0) & (logs.array == -np.inf), 0, logs)  # 0·(−inf) counts as 0
    return sub(g, 0, reductions.sum(g, mul(g, target, logs), -1))
