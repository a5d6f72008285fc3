"""Products of any size. The large ones go to NumPy's BLAS, on our threads.

BLAS's own threads spin while they wait, which starves ours and any other process. So for the
length of a product it is held to one thread, and we split the rows ourselves.
"""

import numpy as np

from tape.kernels import Array, products, threads, workspace
from tape.kernels.blas_threads import one_thread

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
        threads.split(lambda i, j: on_one_thread(a[i:j], b, y[i:j]), m, m * n * k, least=16)
    return y


def on_one_thread(a: Array, b: Array, out: Array | None = None) -> Array:
    """a @ b by BLAS, in the calling thread. Either may be a stack of matrices."""
    with one_thread:
        return np.matmul(a, b, out=out)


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
