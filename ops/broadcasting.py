"""Broadcasting, forward and backward. A value that was used many times gets the sum of its dy."""

import numpy as np

from tape.core import Tensor
from tape.kernels import Array, rows
from tape.ops import checks


def broadcast(op: str, function: np.ufunc, a: Tensor, b: Tensor) -> Array:
    """function(a, b) on the values, with an error that names `op` if the shapes do not fit."""
    try:
        return function(a.data, b.data)  # type: ignore[no-any-return]
    except ValueError:
        checks.common_shape(op, a.shape, b.shape)
        raise


def accumulate(x: Tensor, dy: Array) -> None:
    """Add `dy` to the gradient of `x`, summed over the axes along which x was broadcast."""
    if dy.shape != x.data.shape and x.requires_grad:
        dy = _summed(dy, x.shape).astype(dy.dtype)
    x.accumulate(dy)


def _summed(dy: Array, shape: tuple[int, ...]) -> Array:
    new, totals = dy.ndim - len(shape), np.zeros(shape)
    if dy.shape[new:] == shape and totals.size > 1:  # as for a bias: whole rows were repeated
        rows.add_up(dy.ravel().reshape(-1, totals.size), totals.ravel())
        return totals
    stretched = [new + axis for axis, size in enumerate(shape) if size == 1]
    return np.reshape(dy.sum((*range(new), *stretched), np.float64), shape)
