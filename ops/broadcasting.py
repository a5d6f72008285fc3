"""Broadcasting, forward and backward. A value that was used many times gets the sum of its dy."""

from collections.abc import Callable

from tape import tracing
from tape.core import Tensor
from tape.kernels import Array
from tape.ops import checks


def broadcast(op: str, function: Callable[[Array, Array], Array], a: Tensor, b: Tensor) -> Array:
    """function(a, b) on the values, with an error that names `op` if the shapes do not fit."""
    try:
        return function(a.data, b.data)
    except ValueError:
        checks.common_shape(op, a.shape, b.shape)
        raise


def accumulate(x: Tensor, dy: Array, fresh: bool = False) -> None:
    """Add `dy` to the gradient of `x`, summed over the axes along which x was broadcast."""
    shape = x.data.shape
    if dy.shape != shape and x.requires_grad:
        new = dy.ndim - len(shape)
        stretched = [new + axis for axis, size in enumerate(shape) if size != dy.shape[new + axis]]
        dy = tracing.total(dy, (*range(new), *stretched)).reshape(shape).astype(dy.dtype)
    x.accumulate(dy, None, fresh)
