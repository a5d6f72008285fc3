"""Running an entrywise kernel of your own."""

from collections.abc import Callable

import numpy as np

from tape.kernels import Array


def apply(forward: Callable[..., None], x: Array, *settings: float) -> Array:
    """Run `forward(x, y, *settings)`, a kernel on flat arrays, on an array of any shape."""
    y = np.empty(x.shape, x.dtype)
    forward(x.ravel(), y.ravel(), *settings)
    return y
