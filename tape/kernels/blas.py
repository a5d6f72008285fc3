"""Products of any size. The large ones go to NumPy's BLAS, on our threads.

BLAS's own threads spin while they wait, which starves ours and any other process. So for the
length of a product it is held to one thread, and we split the rows ourselves.
"""

import functools
import os
import threading
from typing import Any

import numpy as np

from tape.kernels import Array, products, threads, workspace

CACHED = 1 << 16  # entries of a left side that our own kernel can read transposed at full speed
_FEW_ROWS = 3  # mat-vecs that cost less than packing the matrix
_UNTHREADED = 1 << 16  # multiply-adds below which BLAS starts no thread, and packing does not pay


def product(a: Array, b: Array, out: Array | None = None) -> Array:
    """a @ b for matrices of one dtype and any strides. `out` must be C-contiguous."""
    (m, k), n = a.shape, b.shape[1]
    y = np.empty((m, n), a.dtype) if out is None else out
    by_rows = m == 1 or (m <= _FEW_ROWS and m * n * k >= _UNTHREADED)
    if by_rows and b.flags.f_contiguous:
        for i in range(m):
            products.matvec(b.T, a[i].ravel(), y[i])
    elif by_rows and b.flags.c_contiguous:
        y.fill(0)
        for i in range(m):
            products.add_vecmat(a[i].ravel(), b, y[i])
    elif n == 1 and m > 1:
        product(b.T, a.T, y.reshape(1, m))
    elif m * n * k < _UNTHREADED:
        np.matmul(a, b, out=y)
    elif m * n * k < threads.WORTH_SPLITTING and a.flags.c_contiguous and b.flags.forc:
        transposed = b.flags.f_contiguous
        products.multiply(
            a, products.packed(b.T if transposed else b, transposed), y, products.ASSIGN
        )
    else:
        with one_thread:
            threads.split(lambda i, j: np.matmul(a[i:j], b, out=y[i:j]), m, m * n * k, least=16)
    return y


def stacked_product(a: Array, b: Array) -> Array:
    """a @ b, where either is a stack of matrices."""
    with one_thread:
        return np.matmul(a, b)  # type: ignore[no-any-return]


def add_product(a: Array, b: Array, out: Array) -> None:
    """out += a @ b. This is how a weight gets its gradient, and so `a` is usually a transpose."""
    if (
        0 < a.size <= CACHED
        and a.flags.f_contiguous
        and a.size * b.shape[1] < threads.WORTH_SPLITTING
    ):
        panels = workspace.empty(products.panels_shape(len(b), b.shape[1], b.dtype), b.dtype)
        products.add_outer_products(a.T, np.ascontiguousarray(b), panels, out)
    else:
        out += product(a, b, workspace.empty(out.shape, out.dtype))


@functools.cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _OneThread:
    """Holds BLAS to one thread from the first entry, by any thread, until the last exit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._found: list[tuple[Any, int]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                counts = [(library, library.get_num_threads()) for library in _libraries()]
                self._found = [(library, count) for library, count in counts if count != 1]
                for library, _ in self._found:
                    library.set_num_threads(1)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                for library, count in self._found:
                    library.set_num_threads(count)

    def after_fork(self) -> None:
        """The threads that were inside do not exist in the child."""
        self._lock = threading.Lock()
        if self._inside:
            self._inside = 1
            self.__exit__()


one_thread = _OneThread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=one_thread.after_fork)
