"""Matrix products: mat-vec both ways, and a register-tiled product with a packed right side.

BLAS repacks its right-hand matrix at every call, which for the few rows of one time step costs
as much as the arithmetic. `pack` does that once, and `multiply` can then be called many times.
"""

from typing import Any

import numpy as np

from tape.kernels import Array, workspace
from tape.kernels.jit import inlined, kernel
from tape.kernels.vector import BYTES, entry, lanes, load, load_whole, splat, store, total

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
def _finish(row: Array, j: int, sums: Array, adding: bool) -> None:
    store(row, j, load(row, j) + sums if adding else sums)


@inlined
def _tile(
    height: Any, rows: int, left: Any, panel: Array, c: Array, i: int, j: int, add: Any
) -> None:
    """c[i : i+rows, j : j+lanes] (+)= some rows of the left side @ panel.

    `left` is an array, the flat index to start at, and the steps to the next row and column.
    `height` ≥ `rows` is a constant at each call, so the branches on it compile away and the sums
    stay in registers.
    """
    a, at, down, across = left
    second, fourth = min(1, rows - 1) * down, min(3, rows - 1) * down
    s0 = s1 = s2 = s3 = s4 = s5 = splat(a, 0)
    for p in range(len(panel)):
        v = load_whole(panel, p * lanes(a))
        s0 += entry(a, at) * v
        s1 += entry(a, at + second) * v
        if height > 2:
            s2 += entry(a, at + 2 * down) * v
            s3 += entry(a, at + fourth) * v
        if height > 4:
            s4 += entry(a, at + 4 * down) * v
        if height > 5:
            s5 += entry(a, at + 5 * down) * v
        at += across
    _finish(c[i], j, s0, add)
    if rows > 1:
        _finish(c[i + 1], j, s1, add)
    if height > 2:
        _finish(c[i + 2], j, s2, add)
    if height > 2 and rows > 3:
        _finish(c[i + 3], j, s3, add)
    if height > 4:
        _finish(c[i + 4], j, s4, add)
    if height > 5:
        _finish(c[i + 5], j, s5, add)


@inlined
def _tiles(a: Array, down: Any, across: Any, panels: Array, c: Array, adding: Any) -> None:
    m, k = len(c), panels.shape[1]
    for first in range(0, m, _ROWS):
        block = min(_ROWS, m - first)
        tiles = (block + _TILE - 1) // _TILE
        least, taller = block // tiles, block % tiles  # even heights: 25 rows are 5 tiles of 5
        for start in range(0, k, _DEPTH):
            add = adding or start > 0
            for index in range(len(panels)):
                panel, i, j = panels[index, start : start + _DEPTH], first, index * lanes(a)
                for tile in range(tiles):
                    rows = least + (tile < taller)
                    left = a, i * down + start * across, down, across
                    if rows == 6:
                        _tile(np.intp(6), rows, left, panel, c, i, j, add)
                    elif rows == 5:
                        _tile(np.intp(5), rows, left, panel, c, i, j, add)
                    elif rows > 2:
                        _tile(np.intp(4), rows, left, panel, c, i, j, add)
                    else:
                        _tile(np.intp(2), rows, left, panel, c, i, j, add)
                    i += rows


@kernel
def multiply(a: Array, panels: Array, c: Array, adding: np.bool_) -> None:
    """c = a @ b, or c += a @ b, where `panels` is b packed. The inner size is at least 1."""
    _tiles(a, a.shape[1], np.intp(1), panels, c, adding)


@kernel
def add_outer_products(left: Array, right: Array, panels: Array, c: Array) -> None:
    """c += leftᵀ @ right, packing `right` into `panels`. For a `left` that fits in the cache."""
    pack(right, np.False_, panels)
    _tiles(left, np.intp(1), left.shape[1], panels, c, ADD)
