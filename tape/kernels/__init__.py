"""Numba kernels on plain arrays. Nothing here knows a `Tensor`.

A kernel takes C-contiguous arrays of one float dtype, writes into arrays that its caller
allocated, and checks nothing: shapes and ids are validated in Python first. Kernels are written on
the SIMD type of `vector`, and `jit` compiles them and runs them on threads.
"""

from typing import Any

from numpy.typing import NDArray

from tape.kernels.jit import threads as threads

Array = NDArray[Any]
Shape = tuple[int, ...]
