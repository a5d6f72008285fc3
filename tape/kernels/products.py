"""Matrix products: mat-vec both ways, and a register-tiled product with a packed right side.

BLAS repacks its right-hand matrix at every call, which for the few rows of one time step costs
as much as the arithmetic. `pack` does that once, and `multiply` can then be called many times.
"""

from typing import Any

import numpy as np

from tape.kernels import Array, workspace
from tape.kernels.jit import inlined, kernel
from tape.kernels.vector import (
    BYTES,
    entry,
    fits_one_register,
    lanes,
    load,
    load_whole,
    splat,
    store,
    total,
)

# For `multiply`. Numba would compile it anew for each of Python's own True and False.
ASSIGN, ADD = np.False_, np.True_

_TILE = 6  # rows of a tile: 12 AVX2 registers of sums, 2 of the right side and 1 of the left
_DEPTH = 256  # of the inner axis at a time, so that a panel stays in the first-level cache
_ROWS = 96  # of the left side at a time, so that they stay in the second


@kernel
def matvec(matrix: Array, x: Array, y: Array) -> None:
    """y = matrix @ x. Four rows share each load of x.

    They come from the four quarters of the matrix: long streams are what a CPU prefetches best.
    """
    m, n = matrix.shape
    step = lanes(x)
    whole = n - n % step
    q = (m + 3) // 4
    for i in range(q):
        i1, i2, i3 = min(i + q, m - 1), min(i + 2 * q, m - 1), min(i + 3 * q, m - 1)
        s0 = s1 = s2 = s3 = splat(x, 0)
        for j in range(0, whole, step):
            v = load_whole(x, j)
            s0 += v * load_whole(matrix, i * n + j)
            s1 += v * load_whole(matrix, i1 * n + j)
            s2 += v * load_whole(matrix, i2 * n + j)
            s3 += v * load_whole(matrix, i3 * n + j)
        if whole < n:
            v = load(x, whole)
            s0 += v * load(matrix[i], whole)
            s1 += v * load(matrix[i1], whole)
            s2 += v * load(matrix[i2], whole)
            s3 += v * load(matrix[i3], whole)
        y[i], y[i1], y[i2], y[i3] = total(s0), total(s1), total(s2), total(s3)


@kernel
def add_vecmat(x: Array, matrix: Array, y: Array) -> None:
    """y += x @ matrix. Four rows, one from each quarter, share each load and store of y."""
    m, n = matrix.shape
    step = lanes(x)
    whole = n - n % step
    tail = splat(x, 0)  # the last, partial vector of y: a masked store is slow, so do just one
    q = m // 4
    for i in range(q):
        x0, x1, x2, x3 = entry(x, i), entry(x, i + q), entry(x, i + 2 * q), entry(x, i + 3 * q)
        at, gap = i * n, q * n
        for j in range(0, whole, step):
            s = load_whole(y, j) + x0 * load_whole(matrix, at + j)
            s += x1 * load_whole(matrix, at + gap + j)
            s += x2 * load_whole(matrix, at + 2 * gap + j)
            store(y, j, s + x3 * load_whole(matrix, at + 3 * gap + j))
        if whole < n:  # lanes past the row's end hold another row, and are never stored
            at += whole
            pair = x0 * load(matrix, at) + x1 * load(matrix, at + gap)
            tail += pair + x2 * load(matrix, at + 2 * gap) + x3 * load(matrix, at + 3 * gap)
    for i in range(m - m % 4, m):
        for j in range(0, n, step):
            store(y, j, load(y, j) + entry(x, i) * load(matrix, i * n + j))
    if whole < n:
        store(y, whole, load(y, whole) + tail)


@kernel
def vecmat(x: Array, matrix: Array, y: Array) -> None:
    """y = x @ matrix."""
    for j in range(0, y.size, lanes(y)):
        store(y, j, 0)
    add_vecmat(x, matrix, y)


def panels_shape(k: int, n: int, dtype: np.dtype[np.floating]) -> tuple[int, int, int]:
    """The shape of a packed (k, n) matrix: panels of k rows, each one vector wide."""
    width = BYTES // dtype.itemsize
    return -(-n // width), k, width


def packed(matrix: Array, transposed: bool) -> Array:
    """`matrix`, or its transpose, packed as the right side of `multiply`."""
    k, n = matrix.shape[::-1] if transposed else matrix.shape
    panels = workspace.empty(panels_shape(k, n, matrix.dtype), matrix.dtype)
    pack(matrix, transposed, panels)
    return panels


@kernel
def pack(matrix: Array, transposed: bool | np.bool_, panels: Array) -> None:
    """Cut `matrix`, or its transpose, into panels. Columns past its edge are zeros."""
    count, k, _ = panels.shape
    width = lanes(matrix)
    if not transposed:
        for first in range(0, k, 8):  # a few rows at a time: both sides are then read in runs
            for panel in range(count):
                for p in range(first, min(first + 8, k)):
                    store(panels, (panel * k + p) * width, load(matrix[p], panel * width))
        return
    for panel in range(count):
        target, first = panels[panel], panel * width
        columns = min(width, len(matrix) - first)
        for p in range(k):
            if columns < width:
                store(target, p * width, 0)
            for column in range(columns):
                target[p, column] = entry(matrix, (first + column) * k + p)


@inlined
def _added(sums: Any, x: Any, right: Any) -> Any:
    return sums[0] + x * right[0], sums[1] + x * right[1]


@inlined
def _finish(row: Array, j: int, sums: Any, both: Any, adding: bool) -> None:
    store(row, j, load(row, j) + sums[0] if adding else sums[0])
    if both:
        j += lanes(row)
        store(row, j, load(row, j) + sums[1] if adding else sums[1])


@inlined
def _tile(height: Any, rows: int, left: Any, right: Any, c: Array, i: int, j: int) -> None:
    """c[i : i+rows, j:] (+)= some rows of the left side @ one panel or two.

    `left` is an array, the flat index to start at, and the steps to the next row and column.
    `right` is two panels, whether to use both, and whether to add. `both` and `height` ≥ `rows`
    are constants at each call, so unused sums compile away and the others stay in registers.
    """
    a, at, down, across = left
    panel, other, both, add = right
    second, fourth = min(1, rows - 1) * down, min(3, rows - 1) * down
    s0 = s1 = s2 = s3 = s4 = s5 = splat(a, 0), splat(a, 0)
    for p in range(len(panel)):
        v = load_whole(panel, p * lanes(a)), load_whole(other, p * lanes(a))
        s0 = _added(s0, entry(a, at), v)
        s1 = _added(s1, entry(a, at + second), v)
        if height > 2:
            s2 = _added(s2, entry(a, at + 2 * down), v)
            s3 = _added(s3, entry(a, at + fourth), v)
        if height > 4:
            s4 = _added(s4, entry(a, at + 4 * down), v)
        if height > 5:
            s5 = _added(s5, entry(a, at + 5 * down), v)
        at += across
    _finish(c[i], j, s0, both, add)
    if rows > 1:
        _finish(c[i + 1], j, s1, both, add)
    if height > 2:
        _finish(c[i + 2], j, s2, both, add)
    if height > 2 and rows > 3:
        _finish(c[i + 3], j, s3, both, add)
    if height > 4:
        _finish(c[i + 4], j, s4, both, add)
    if height > 5:
        _finish(c[i + 5], j, s5, both, add)


@inlined
def _column(left: Any, right: Any, c: Array, i: int, j: int) -> None:
    """The tiles of up to `_ROWS` rows from row i. Their heights are even: 25 rows are 5 of 5."""
    a, at, down, across = left
    block = min(_ROWS, len(c) - i)
    tiles = (block + _TILE - 1) // _TILE
    least, taller = block // tiles, block % tiles
    for tile in range(tiles):
        rows, left = least + (tile < taller), (a, at + i * down, down, across)
        if rows == 6:
            _tile(np.intp(6), rows, left, right, c, i, j)
        elif rows == 5:
            _tile(np.intp(5), rows, left, right, c, i, j)
        elif rows > 2:
            _tile(np.intp(4), rows, left, right, c, i, j)
        else:
            _tile(np.intp(2), rows, left, right, c, i, j)
        i += rows


@inlined
def _tiles(a: Array, down: Any, across: Any, panels: Array, c: Array, adding: Any) -> None:
    """Twelve registers of sums keep the multipliers busy. With AVX-512 that takes two panels."""
    count, k, _ = panels.shape
    paired = count - count % 2 if fits_one_register() else 0
    for i in range(0, len(c), _ROWS):
        for start in range(0, k, _DEPTH):
            left, add = (a, start * across, down, across), adding or start > 0
            stop = start + _DEPTH
            for index in range(0, paired, 2):
                one, other = panels[index, start:stop], panels[index + 1, start:stop]
                _column(left, (one, other, np.True_, add), c, i, index * lanes(a))
            for index in range(paired, count):
                one = panels[index, start:stop]
                _column(left, (one, one, np.False_, add), c, i, index * lanes(a))


@kernel
def multiply(a: Array, panels: Array, c: Array, adding: np.bool_) -> None:
    """c = a @ b, or c += a @ b, where `panels` is b packed. The inner size is at least 1."""
    _tiles(a, a.shape[1], np.intp(1), panels, c, adding)


@kernel
def add_outer_products(left: Array, right: Array, panels: Array, c: Array) -> None:
    """c += leftᵀ @ right, packing `right` into `panels`. For a `left` that fits in the cache."""
    pack(right, np.False_, panels)
    _tiles(left, np.intp(1), left.shape[1], panels, c, ADD)
