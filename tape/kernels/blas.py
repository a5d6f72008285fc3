"""Products of any size. The large ones go to NumPy's BLAS, on our threads.

Our own kernel keeps the small ones, and those of a whole sequence with a small weight, where it is
as fast as BLAS with AVX2 and a sixth faster with AVX-512.

BLAS's own threads spin while they wait, which starves ours and any other process. So for the
length of a product it is held to one thread, and we split the rows ourselves.
"""

import numpy as np

from tape.kernels import Array, products, threads, workspace
from tape.kernels.blas_threads import one_thread

CACHED = 1 << 16  # entries of a left side that our own kernel can read transposed at full speed
_FEW_ROWS = 3  # mat-vecs that cost less than packing the matrix
_UNTHREADED = 1 << 16  # multiply-adds below which BLAS starts no thread, and packing does not pay
_BATCH = 256  # outer products that are packed and added at a time


def _is_small_weight(matrix: Array) -> bool:
    """Whether it stays in the cache, and is neither too thin for a tile nor too long for a run."""
    return matrix.size <= CACHED and min(matrix.shape) >= 32 and max(matrix.shape) <= 512


def product(a: Array, b: Array, out: Array | None = None) -> Array:
    """a @ b for matrices of one dtype and any strides. `out` must be C-contiguous."""
    (m, k), n = a.shape, b.shape[1]
    y = np.empty((m, n), a.dtype) if out is None else out
    by_rows = m == 1 or (m <= _FEW_ROWS and m * n * k >= _UNTHREADED)
    if by_rows and b.flags.f_contiguous:
        for i in range(m):
            products.matvec(b.T, a[i].ravel(), y[i])
    elif by_rows and b.flags.c_contiguous:
        for i in range(m):
            products.vecmat(a[i].ravel(), b, y[i])
    elif n == 1 and m > 1:
        product(b.T, a.T, y.reshape(1, m))
    elif m * n * k < _UNTHREADED:
        np.matmul(a, b, out=y)
    elif (
        (m * n * k < threads.WORTH_SPLITTING or _is_small_weight(b))
        and a.flags.c_contiguous
        and b.flags.forc
    ):
        transposed = b.flags.f_contiguous
        panels = products.packed(b.T if transposed else b, transposed)
        threads.split(
            lambda i, j: products.multiply(a[i:j], panels, y[i:j], products.ASSIGN), m, m * n * k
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
        _add_outer_products(a.T, b, out)
    elif _is_small_weight(out) and a.flags.f_contiguous:
        _add_in_batches(a.T, b, out)
    else:
        out += product(a, b, workspace.empty(out.shape, out.dtype))


def _add_outer_products(left: Array, right: Array, out: Array) -> None:
    panels = workspace.empty(products.panels_shape(len(right), out.shape[1], out.dtype), out.dtype)
    products.add_outer_products(left, np.ascontiguousarray(right), panels, out)


def _add_in_batches(left: Array, right: Array, out: Array) -> None:
    """out += leftᵀ @ right. Each thread sums its own rows of the two, a batch at a time."""
    sums: dict[int, Array] = {}

    def add(first: int, last: int) -> None:
        total = sums[first] = workspace.empty(out.shape, out.dtype)
        total.fill(0)
        for start in range(first, last, _BATCH):
            rows = slice(start, min(start + _BATCH, last))
            _add_outer_products(left[rows], right[rows], total)

    threads.split(add, len(left), len(left) * out.size)
    for first in sorted(sums):  # in a fixed order, so that rounding repeats
        out += sums[first]
