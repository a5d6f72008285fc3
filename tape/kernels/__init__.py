"""Numba kernels on plain arrays. Nothing here knows a `Tensor`, and nothing here is public.

A kernel takes C-contiguous arrays of one float dtype, writes into arrays that its caller
allocated, and checks nothing: shapes and ids are validated in Python first.
"""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
