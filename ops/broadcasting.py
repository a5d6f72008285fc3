"""Broadcasting, forward and backward. A value that was used many times gets the sum of its dy."""

import numpy as np

from tape.core import Tensor
from tape.kernels import Array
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
        new = dy.ndim - x.ndim
        stretched = [new + axis for axis, size in enumerate(x.shape) if size == 1]
        dy = dy.sum((*range(new), *stretched), np.float64).astype(dy.dtype).reshape(x.shape)
    x.accumulate(dy)
