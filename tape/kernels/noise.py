"""Normal noise."""

import numpy as np

from tape.kernels import Array, Shape
from tape.kernels.jit import kernel
from tape.kernels.jit.codegen import DType

_MANY = 1 << 12  # numbers, for which it pays to hand the generator to a kernel


@kernel
def _fill(rng: np.random.Generator, mean: float, std: float, y: Array) -> None:
    for i in range(len(y)):
        y[i] = rng.normal(mean, std)


def normal(rng: np.random.Generator, shape: Shape, dtype: DType, mean: float, std: float) -> Array:
    """The numbers of `rng.normal`, of which Numba's version takes a third of the time."""
    if type(rng) is not np.random.Generator or (y := np.empty(shape, dtype)).size < _MANY:
        return np.asarray(rng.normal(mean, std, shape), dtype)
    with rng.bit_generator.lock:
        _fill(rng, mean, std, y.ravel())
    return y
