"""Scratch arrays for the fused ops, pooled so that a training step causes no page faults.

A large array from NumPy is new memory, which the system must map and zero page by page, at every
step. A block from here goes back to the pool when the last view of it dies. Only private arrays
belong in the pool, never one that a user will see.
"""

import contextlib
import ctypes
import functools
import math
import sys
import weakref
from collections import deque

import numpy as np

from tape.kernels import Array, Shape
from tape.kernels.jit.addresses import address
from tape.kernels.jit.codegen import DType

_SMALL = 1 << 17  # bytes; the allocator reuses smaller arrays well enough
_MOST_IDLE = 1 << 29  # bytes kept for reuse
_ALIGNMENT, _WORTH_ALIGNING = 64, 1 << 15  # bytes

# A deque's append and pop are atomic, so threads and finalizers need no lock.
_idle: deque[Array] = deque(maxlen=64)


def empty(shape: Shape, dtype: DType) -> Array:
    """An uninitialised array. A large one starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALL:
        return np.empty(shape, dtype)
    block = _take(size)
    lease = np.frombuffer(block.data[:size], dtype)  # every view of the result keeps this alive
    weakref.finalize(lease, _give_back, block).atexit = False
    return lease.reshape(shape)


def zeros(shape: Shape, dtype: DType) -> Array:
    """An array to keep, such as a weight. A large one starts on a cache line.

    NumPy's own seldom do, and then each load of a vector reads two lines.
    """
    if (size := math.prod(shape)) * dtype.itemsize < _WORTH_ALIGNING:
        return np.zeros(shape, dtype)
    return _on_a_line(np.zeros(size + _ALIGNMENT // dtype.itemsize, dtype), size).reshape(shape)


def _on_a_line(raw: Array, size: int) -> Array:
    keep_the_heap()
    start = -address(raw) % _ALIGNMENT // raw.itemsize
    return raw[start : start + size]


def aligned(array: Array) -> Array:
    """A large array's values on a cache line. A small one stays as it is."""
    if array.nbytes < _WORTH_ALIGNING:
        return array
    keep_the_heap()
    return copied(array) if address(array) % _ALIGNMENT else array


def copied(array: Array) -> Array:
    """A copy to keep, in memory from `zeros`."""
    copy = zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


@functools.cache
def keep_the_heap() -> None:
    """Once arrays are large, stop the results of a step from faulting in anew each time.

    Results cannot be pooled, and glibc hands the top of its heap back to the system as soon as
    twice the largest block that it has seen freed is idle there. So let it see the largest block
    that counts, which is never touched and takes no memory.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t((1 << 25) - (1 << 13)))))


def release() -> None:
    """Give all idle memory back to the system."""
    _idle.clear()


def _take(size: int) -> Array:
    for _ in range(len(_idle)):
        try:
            block = _idle.pop()
        except IndexError:  # another thread was quicker
            break
        if size <= block.size <= size + size // 4:
            return block
        _idle.appendleft(block)
    with contextlib.suppress(IndexError):
        _idle.popleft()  # sizes have changed: let a block go, or the pool would keep one of each
    return _on_a_line(np.empty(size + _ALIGNMENT, np.uint8), size)


def _give_back(block: Array) -> None:
    if block.size + sum(idle.size for idle in _idle.copy()) <= _MOST_IDLE:
        _idle.append(block)
