"""Matrix products of any size, and the one place that chooses how each is done.

A product goes to a kernel of `products` or to NumPy's BLAS. With AVX-512 our kernel is the faster
one, but for thin or strided matrices. With narrower vectors that holds only while the weight stays
in the cache. BLAS's own threads spin while they wait, which starves ours and any other process. So
for the length of a product it is held to one thread, and we split the rows ourselves.
"""

import functools
import os
import platform
from typing import Literal

import numpy as np
from numpy import ndarray

from tape.kernels import Array, Shape, products, stacks, threads, workspace
from tape.kernels.jit import addresses, blas, denormals, kernel
from tape.kernels.jit.codegen import FLOAT32, FLOAT64, DType
from tape.kernels.vector import fits_one_register

WORTH_PACKING = 6  # rows of separate products that repay packing their matrix, if they run as one
CACHED = 1 << 18  # bytes of a matrix that any second-level cache holds
_SC_LEVEL2_CACHE_SIZE = 191  # glibc's number, for which Python has no name
_SMALL = 1 << 16  # entries of a weight that stays in the cache
_FEW_ROWS = 3  # mat-vecs that cost less than packing the matrix
_UNTHREADED = 1 << 16  # multiply-adds below which BLAS starts no thread, and packing does not pay
_WORTH_LEAVING = 4 * threads.WORTH_SPLITTING  # multiply-adds for which a program stops for BLAS
_LONG = 1 << 14  # terms of a float32 sum beyond which its rounding errors could add up
_empty, _contiguous = np.empty, np.ascontiguousarray  # `np.` is slow

# A program's table has kernels for the first three and the last. Any other returns to Python.
Method = Literal[
    "by rows", "by column", "packed", "packed on threads", "small", "blas", "blas on threads",
    "in parts", "stack",
]  # fmt: skip
Caller = Literal["python", "program", "loop"]


@functools.lru_cache(4096)
def method(
    a: Shape, b: Shape, dtype: DType, a_is_dense: bool = True, b_is_dense: bool = True,
    caller: Caller = "python",
) -> Method:  # fmt: skip
    """How best to multiply arrays of these shapes. `b` counts as dense if its transpose is.

    A program prefers its kernels to a return to Python. The body of a loop always does, since the
    loop's own threads share its rows.
    """
    if a[-1] > _LONG and dtype == FLOAT32:
        return "in parts"
    if len(a) < 2 or len(b) < 2 or dtype not in (FLOAT32, FLOAT64):
        return "blas"
    if len(a) > 2 or len(b) > 2:
        is_small = 0 in a + b or (caller == "python" and stacks.work(a, b) < 2 * _UNTHREADED)
        return "small" if is_small else "stack"
    (m, k), n = a, b[1]
    work, in_python = m * k * n, caller == "python"
    if not work:
        return "small"
    if caller == "program" and work >= _WORTH_LEAVING and not _beats_blas(k, n, _SMALL):
        return "blas on threads"
    if b_is_dense and (m == 1 or (in_python and m <= _FEW_ROWS and work >= _UNTHREADED)):
        return "by rows"
    if n == 1 and m > 1:
        return "by column"
    if in_python and work < _UNTHREADED:
        return "small"
    if a_is_dense and b_is_dense and (work < threads.WORTH_SPLITTING or not in_python):
        return "packed"
    if a_is_dense and b_is_dense and _beats_blas(k, n, _SMALL):
        return "packed on threads"
    return "blas on threads"


def adds_outer_products(m: int, k: int, n: int, caller: Caller = "python") -> bool:
    """Whether a kernel should add a product to a matrix, given the left side as a transpose."""
    if not m * k * n or k > _LONG:
        return False
    is_ours = m * n <= _SMALL or _beats_blas(m, n, 4 * _SMALL)
    return is_ours or (caller != "python" and m * k * n < threads.WORTH_SPLITTING)


@functools.cache
def room_in_cache() -> int:
    """The bytes of weights that stay in one core's second-level cache, beside all else."""
    is_known = platform.libc_ver()[0] == "glibc"
    return max(os.sysconf(_SC_LEVEL2_CACHE_SIZE) * 3 // 4 if is_known else 0, CACHED)


def repays_packing(rows: int, batch: int) -> bool:
    """Whether to pack a weight for so many rows in all, which come `batch` at a time."""
    return rows >= (16 if batch > 1 else 64)


def _beats_blas(height: int, width: int, most: int) -> bool:
    """For a weight of this shape. Without AVX-512 it may have `most` entries."""
    return min(height, width) >= 32 and (height * width <= most or _has_avx512())


@kernel
def _has_avx512() -> bool:
    return fits_one_register()


def product(a: Array, b: Array, out: Array | None = None, bias: Array | None = None) -> Array:
    """a @ b + bias for matrices or stacks, of one dtype and any strides. `out` is C-contiguous."""
    flags = b.flags
    how = method(a.shape, b.shape, a.dtype, a.flags.c_contiguous, flags.forc)
    if how == "small":
        y = blas.matmul(a, b, out)
    elif how == "blas":
        y = _by_blas(a, b, out)
    elif how == "stack":
        y = stacks.product(a, b, out) if a.dtype == b.dtype else _by_blas(a, b, out)
    elif how == "in parts":
        y = _in_parts(a, b, out)
    else:
        (m, k), n, transposed = a.shape, b.shape[1], flags.f_contiguous
        y = _empty((m, n), a.dtype) if out is None else out
        if how == "by rows":
            for i in range(m):
                if transposed:
                    products.matvec(b.T, a[i].ravel(), y[i])
                else:
                    products.vecmat(a[i].ravel(), b, y[i])
        elif how == "packed":
            panels = workspace.empty(products.panels_shape(k, n, a.dtype), a.dtype)
            products.pack_and_multiply(a, b.T if transposed else b, transposed, panels, y)
        elif how == "by column":
            product(b.T, a.T, y.reshape(1, m))
        elif how == "packed on threads":
            return _on_threads(a, products.packed(b.T if transposed else b, transposed), bias, y)
        else:
            threads.split(lambda i, j: _by_blas(a[i:j], b, y[i:j]), m, m * k * n, least=16)
    return y if bias is None else np.add(y, bias, y)


def _on_threads(a: Array, panels: Array, bias: Array | None, y: Array) -> Array:
    def multiply(i: int, j: int) -> None:
        if bias is None:
            products.multiply(a[i:j], panels, y[i:j], products.ASSIGN)
        else:
            products.multiply_plus(a[i:j], panels, y[i:j], bias.copy())

    threads.split(multiply, len(a), y.size * a.shape[1])
    return y


def _by_blas(a: Array, b: Array, out: Array | None) -> Array:
    with blas.one_thread:
        return denormals.flushing(blas.matmul, a, b, out)


def _in_parts(a: Array, b: Array, out: Array | None) -> Array:
    """A product over a long inner axis, as a float64 sum of shorter ones."""
    parts = (slice(start, start + _LONG // 8) for start in range(0, a.shape[-1], _LONG // 8))
    total = sum((product(a[..., part], b[..., part, :]) for part in parts), np.zeros(1))
    y = _empty(total.shape, a.dtype) if out is None else out
    y[...] = total
    return y


# A cell that is written op by op calls the next two many times a step. To spare it a call, they
# also take traced arrays, and leave those to the operator.

_matvec = addresses.ByDtype(lambda: products.matvec, 2, 1, 1)
_add_vecmat = addresses.ByDtype(lambda: products.add_vecmat, 1, 2, 1)


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """x @ weightᵀ + bias, for a vector or a matrix x. The caller has checked sizes and dtypes."""
    if type(x) is not ndarray or type(weight) is not ndarray:
        y: Array = x @ weight.T
    elif x.ndim > 1:
        return product(x, weight.T, None, bias)
    elif x.size > _LONG:
        y = product(x[None], weight.T).ravel()
    else:
        y = _empty(len(weight), dtype := x.dtype)
        _matvec[dtype](_contiguous(weight), _contiguous(x), y)
    if bias is not None:
        y += bias
    return y


def add_vecmat(x: Array, matrix: Array, out: Array) -> None:
    """out += x @ matrix. `out` is C-contiguous."""
    if type(out) is not ndarray or matrix.shape != (x.size, out.size):
        out += x @ matrix
    elif x.size > _LONG or not x.dtype is matrix.dtype is (dtype := out.dtype):
        out += product(x[None], matrix)[0]
    else:
        _add_vecmat[dtype](_contiguous(x), _contiguous(matrix), out)


def add_product(a: Array, b: Array, out: Array) -> None:
    """out += a @ b. This is how a weight gets its gradient, and so `a` is usually a transpose."""
    (m, k), n = a.shape, b.shape[1]
    if not (a.flags.f_contiguous and adds_outer_products(m, k, n)):
        out += product(a, b, workspace.empty(out.shape, out.dtype))
        return
    left, right, shapes = a.T, _contiguous(b), products.outer_products_scratch(k, n, a.dtype)

    def add(first: int, last: int) -> None:
        lefts, rights = workspace.empty(shapes[0], a.dtype), workspace.empty(shapes[1], a.dtype)
        products.add_outer_products(left, right, lefts, rights, out, first, last)

    if m * k * n < threads.WORTH_SPLITTING:
        add(0, m)
    else:
        threads.split(add, m, m * k * n, least=16)
