"""Matrix products: mat-vec both ways, and a register-tiled product with a packed right side.

BLAS repacks its right-hand matrix at every call, which for the few rows of one time step costs
as much as the arithmetic. `pack` does that once, and `multiply` can then be called many times.
"""

import functools

import numpy as np

from tape.kernels import Array, Shape, threads, workspace
from tape.kernels.jit import addresses, inlined, kernel
from tape.kernels.jit.codegen import DType
from tape.kernels.jit.denormals import flush_denormals, restore
from tape.kernels.rows import add, copy, fill
from tape.kernels.tile import tiles, totals, transpose_square
from tape.kernels.vector import (
    BYTES,
    entry,
    fits_one_register,
    lanes,
    load,
    load_whole,
    prefetch,
    splat,
    store,
)

ASSIGN, ADD = np.False_, np.True_

# A tile has 6 rows. With AVX-512's 32 registers it is 4 vectors wide, which takes 24 for its sums.
# Elsewhere a vector is several registers, and one is as wide as fits.
_HEIGHT = 6
_multiply_tile = tiles(
    with_avx512=((1, 4), (4, 4), (5, 4), (6, 4), (6, 2), (1, 1), (4, 1), (5, 1), (6, 1)),
    without=((1, 4), (1, 1), (4, 1), (5, 1), (6, 1)),
)
# A block takes so much of the inner axis, and so many rows of the left side. One panel then stays
# in the first-level cache. Four do not, and then it is best to go deeper: with AVX-512 the
# second-level cache is large enough for that.
_DEPTH, _DEEPER, _ROWS = 256, 512, 96
_SHALLOW, _PAGE = 128, 4096  # rows that are a page apart compete for one set of the cache
PIECES = 8


@kernel
def matvec(matrix: Array, x: Array, y: Array) -> None:
    """y = matrix @ x."""
    before = flush_denormals()
    _matvec(matrix, x, y)
    restore(before)


@inlined
def _matvec(matrix: Array, x: Array, y: Array) -> None:
    """Four rows share each load of x.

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
        y[i], y[i1], y[i2], y[i3] = totals(s0, s1, s2, s3)


@kernel
def add_vecmat(x: Array, matrix: Array, y: Array) -> None:
    """y += x @ matrix."""
    before = flush_denormals()
    _add_vecmat(x, matrix, y)
    restore(before)


@inlined
def _add_vecmat(x: Array, matrix: Array, y: Array) -> None:
    """Four rows, one from each quarter, share each load and store of y."""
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
    fill(y, 0.0)
    add_vecmat(x, matrix, y)


@functools.lru_cache(256)
def panels_shape(k: int, n: int, dtype: DType) -> tuple[int, int, int]:
    """The shape of a packed (k, n) matrix: panels of k rows, each one vector wide."""
    width = BYTES // dtype.itemsize
    return -(-n // width), k, width


def packed(matrix: Array, transposed: bool) -> Array:
    """`matrix`, or its transpose, packed as the right side of `multiply`."""
    k, n = matrix.shape[::-1] if transposed else matrix.shape
    panels = workspace.empty(panels_shape(k, n, matrix.dtype), matrix.dtype)
    job = functools.partial(pack_some, matrix, transposed, panels)
    threads.split(job, len(panels), matrix.size * threads.PER_ENTRY // 2)
    return panels


@kernel
def pack_some(matrix: Array, transposed: bool, panels: Array, first: int, last: int) -> None:
    width = lanes(matrix)
    if transposed:
        pack(matrix[first * width : last * width], transposed, panels[first:last])
    else:
        _pack_columns(matrix, first * width, panels[first:last])


@kernel
def _pack_columns(matrix: Array, column: int, panels: Array) -> None:
    width = lanes(matrix)
    for first in range(0, len(matrix), 8):  # a few rows at a time: both sides are then read in runs
        for panel in range(len(panels)):
            for p in range(first, min(first + 8, len(matrix))):
                prefetch(matrix, (p + 16) * matrix.shape[1] + column + panel * width)
                store(panels[panel], p * width, load(matrix[p], column + panel * width))


@kernel
def pack(matrix: Array, transposed: bool | np.bool_, panels: Array) -> None:
    """Cut `matrix`, or its transpose, into panels. Columns past its edge are zeros."""
    count, k, _ = panels.shape
    width = lanes(matrix)
    if not transposed:
        _pack_columns(matrix, 0, panels)
        return
    for panel in range(count):
        target, first = panels[panel], panel * width
        columns = min(width, len(matrix) - first)
        whole = columns == width and k >= width
        for p in range(0, k if whole else 0, width):  # the last square may overlap the one before
            start = min(p, k - width)
            transpose_square(matrix, first * k + start, k, target, start * width)
        for p in range(0 if whole else k):
            if columns < width:
                store(target, p * width, 0)
            for column in range(columns):
                target[p, column] = entry(matrix, (first + column) * k + p)


@kernel
def _block(a: Array, left: Shape, panels: Array, right: Shape, c: Array, rows: Shape) -> None:
    """Some rows of c (+)= those of the left side @ some panels, for a part of the inner axis.

    `right` is the first panel, the end of the panels, and the start and depth of that part.
    `rows` is the first, their count, and whether to add. They come in groups: `left` is where the
    first starts in `a`, the steps to the next row, column and group, and the size of a group.
    """
    (at, down, across, leap, group), (i, count, adding) = left, rows
    (panel, end, start, depth), gap = right, panels.shape[1] * lanes(a)
    has_lone_row, before = count % group == 1, flush_denormals()
    while panel < end:
        width = min(end - panel, 4 if fits_one_register() or count == 1 else 1)
        width = width if width == 4 else 2 if width > 1 and not has_lone_row else 1
        first, turn = panel * gap + start * lanes(a), 0
        # While these panels are in use, the first few tiles each fetch one of those that come next.
        following = first + width * gap
        if panel + width == len(panels):
            following = (start + depth) % panels.shape[1] * lanes(a)
        for done in range(0, count, group):
            size = min(group, count - done)
            parts, row = (size + _HEIGHT - 1) // _HEIGHT, 0
            for number in range(parts):  # their heights are even: 25 rows are 5 of 5
                height = size // parts + (number < size % parts)
                x = at + done // group * leap + row * down, down, across
                y = first, gap, depth, following + turn * gap if turn < width else first
                z = i + done + row, panel * lanes(a), height, adding
                _multiply_tile(width, a, x, panels, y, c, z)
                row, turn = row + height, turn + 1
        panel += width
    restore(before)


@kernel
def multiply(a: Array, panels: Array, c: Array, adding: np.bool_) -> None:
    """c = a @ b, or c += a @ b, where `panels` is b packed. The inner size is at least 1."""
    multiply_some(a, panels, c, adding, 0, len(panels))


@kernel
def multiply_plus(a: Array, panels: Array, c: Array, bias: Array) -> None:
    """c = a @ b + bias. Each block of rows gets the bias while it is still cached."""
    for i in range(0, len(c), _ROWS):
        multiply(a[i : i + _ROWS], panels, c[i : i + _ROWS], ASSIGN)
        for row in range(i, min(i + _ROWS, len(c))):
            add(bias, c[row])


@kernel
def multiply_some(
    a: Array, panels: Array, c: Array, adding: np.bool_, first: int, end: int
) -> None:
    """`multiply`, for the panels from `first` to `end`."""
    k, depth = a.shape[1], _depth(a.shape[1])
    for i in range(0, len(c), _ROWS):
        for start in range(0, k, depth):
            left = i * k + start, k, 1, 0, _ROWS
            rows = i, min(_ROWS, len(c) - i), int(adding or start > 0)
            _block(a, left, panels, (first, end, start, min(depth, k - start)), c, rows)


# A product with few rows waits for its matrix, and a matrix a little too large for the cache is
# gone from it whenever it is read again in the same order. So these read its pieces backwards at
# every other turn, starting with those that are still there. The turn never changes a result.


@inlined
def _order(number: int, turn: int, first: int, last: int) -> int:
    return first + last - 1 - number if turn % 2 else number


@inlined
def _piece(count: int, number: int) -> tuple[int, int]:
    """The bounds of a piece of range(count), which are multiples of 4."""
    size = (count + 4 * PIECES - 1) // (4 * PIECES) * 4
    first = min(size * number, count)
    return first, min(first + size, count)


@kernel
def multiply_in_turn(
    a: Array, panels: Array, c: Array, adding: np.bool_, turn: int, first: int, last: int
) -> None:
    if len(c) > 2 * _HEIGHT:
        multiply_some(a, panels, c, adding, first, last)
        return
    for number in range(PIECES):
        start, end = _piece(last - first, _order(number, turn, 0, PIECES))
        multiply_some(a, panels, c, adding, first + start, first + end)


@kernel
def multiply_again(a: Array, panels: Array, c: Array, turns: Array, first: int, last: int) -> None:
    """Those panels of c = a @ b. `turns` has one entry, which counts the calls from anywhere."""
    turns[0] += 1
    multiply_in_turn(a, panels, c, ASSIGN, turns[0], first, last)


@kernel
def matvec_again(matrix: Array, x: Array, y: Array, turns: Array) -> None:
    turns[0] += 1
    before = flush_denormals()
    for number in range(PIECES):
        first, end = _piece(len(matrix), _order(number, turns[0], 0, PIECES))
        _matvec(matrix[first:end], x, y[first:end])
    restore(before)


@kernel
def vecmat_again(
    x: Array, matrix: Array, parts: Array, turns: Array, first: int, last: int
) -> None:
    """The shares of some pieces in x @ matrix. Each has a row of `parts`, for `add_parts`."""
    turns[0] += 1
    before = flush_denormals()
    for number in range(first, last):
        piece = _order(number, turns[0], first, last)
        start, end = _piece(len(matrix), piece)
        fill(parts[piece], 0.0)
        _add_vecmat(x[start:end], matrix[start:end], parts[piece])
    restore(before)


@kernel
def add_parts(parts: Array, y: Array) -> None:
    copy(parts[0], y)
    for number in range(1, PIECES):
        add(parts[number], y)


@kernel
def pack_and_multiply(a: Array, b: Array, transposed: bool, panels: Array, c: Array) -> None:
    pack(b, transposed, panels)
    multiply(a, panels, c, ASSIGN)


@inlined
def _depth(size: int) -> int:
    """Of equal blocks along an inner axis of this size."""
    most = _DEEPER if fits_one_register() else _DEPTH
    parts = (size + most - 1) // most
    return (size + parts - 1) // parts


@functools.lru_cache(256)
def outer_products_scratch(k: int, n: int, dtype: DType) -> list[Shape]:
    """The shapes of the two arrays that `add_outer_products` packs into."""
    return [panels_shape(min(k, _DEEPER), columns, dtype) for columns in (_ROWS, n)]


@kernel
def add_outer_products(
    left: Array, right: Array, lefts: Array, rights: Array, c: Array, first: int, last: int
) -> None:
    """Rows first..last of c += leftᵀ @ right. Both sides are packed, a batch of rows at a time.

    A left side whose rows are shorter than a page is read where it lies, a few rows at a time.
    """
    width, m = lanes(c), left.shape[1]
    is_packed = m * left.itemsize >= _PAGE
    depth = _depth(len(left)) if is_packed else _SHALLOW
    flat = addresses.array_at(lefts.ctypes.data, (1, lefts.size), c.dtype)  # so one `_block` serves
    for start in range(0, len(left), depth):
        batch = left[start : start + depth]
        _pack_columns(right[start : start + depth], 0, rights)
        for i in range(first, last, _ROWS):
            count, part = min(_ROWS, last - i), (0, len(rights), 0, len(batch))
            if is_packed:
                _pack_columns(batch, i, lefts[: (count + width - 1) // width])
                layout = 0, 1, width, lefts.shape[1] * width, width
                _block(flat, layout, rights, part, c, (i, count, 1))
            else:
                layout = i, 1, m, 0, _ROWS
                _block(batch, layout, rights, part, c, (i, count, 1))
