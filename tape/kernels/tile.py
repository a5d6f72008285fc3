"""The steps of a matrix product that stay in registers: a tile of sums, and a transposition."""

import itertools
from collections.abc import Callable, Iterator

from tape.kernels.jit.codegen import Memory, Scalar, Variable, branch, counting, intrinsic, when
from tape.kernels.vector import Vector, entry, fits_one_register, lanes, load_whole, prefetch, splat

_Numbers = tuple[Scalar, ...]
_Sizes = tuple[tuple[int, int], ...]


def _transposing(n: int) -> Iterator[tuple[int, list[int], list[int]]]:
    """The rounds that transpose n vectors. Each makes two rows of two that are a gap apart.

    Shuffles across quarters of a vector are slow unless they move whole quarters. So the first
    rounds interleave within quarters, which transposes each small square, and the rest swap those.
    """
    q = n // 4
    for gap in (2, 1) if q == 4 else (1,):
        low = [i // q * q + i % q // 2 + i % 2 * n for i in range(n)]
        yield gap, low, [i + q // 2 for i in low]
    for gap in q, 2 * q:
        low = [(i & ~gap) + (n if i & gap else 0) for i in range(n)]
        yield gap, low, [i + gap for i in low]


@intrinsic
def transpose_square(source: Memory, at: Scalar, down: Scalar, target: Memory, to: Scalar) -> None:
    """Transpose a square that is one vector wide, from rows `down` apart into consecutive ones."""
    n = lanes(source)
    rows = [load_whole(source, at + down * i) for i in range(n)]
    for gap, low, high in _transposing(n):
        for i in (i for i in range(n) if not i & gap):
            a, b = rows[i], rows[i + gap]
            rows[i], rows[i + gap] = a.shuffled(low, b), a.shuffled(high, b)
    for i, row in enumerate(rows):
        target.at(to + n * i, n, writing=True).store(row)


@intrinsic
def totals(a: Vector, b: Vector, c: Vector, d: Vector) -> tuple[Scalar, ...]:
    """The `total` of each, in a third of the instructions: they share a vector as they shrink."""
    xs, n = [a, b, c, d], a.count
    for half in (n >> i for i in range(1, n.bit_length())):
        pairs = zip(xs[::2], xs[1::2], strict=True) if len(xs) > 1 else [(xs[0], None)]
        low = [i for i in range(n * 2 if len(xs) > 1 else xs[0].count) if not i & half]
        xs = [x.shuffled(low, y) + x.shuffled([i + half for i in low], y) for x, y in pairs]
    return tuple(map(xs[0].lane, range(4)))


def tiles(with_avx512: _Sizes, without: _Sizes) -> Callable[..., None]:
    """`(width, a, left, panels, right, c, where)` does c[rows, vectors] (+)= a[rows] @ panels.

    It has code for tiles of the heights and widths given, and takes the first that is `width`
    panels wide and high enough. The three tuples hold flat indices and steps:

        left   where a's first row starts, and the steps to the next row and the next column
        right  where the first panel starts, the step to the next, the depth, and where to prefetch
        where  c's first row and first column, the number of rows, and whether to add
    """

    @intrinsic
    def multiply_tile(
        width: Scalar, a: Memory, left: _Numbers, panels: Memory, right: _Numbers, c: Memory,
        where: _Numbers,
    ) -> None:  # fmt: skip
        def first_that_fits(size: tuple[int, int], *others: tuple[int, int]) -> None:
            if not others:
                _tile(*size, a, left, panels, right, c, where)
                return
            with branch((where[2] <= size[0]) & (width == size[1])) as (fits, otherwise):
                with fits:
                    first_that_fits(size)
                with otherwise:
                    first_that_fits(*others)

        first_that_fits(*(with_avx512 if fits_one_register() else without))

    return multiply_tile


def _tile(
    height: int, width: int, a: Memory, left: _Numbers, panels: Memory, right: _Numbers, c: Memory,
    where: _Numbers,
) -> None:  # fmt: skip
    (at, down, across), (start, gap, depth, ahead), (i, j, rows, adding) = left, right, where
    n, step = c.shape[1], lanes(a)
    cells = list(itertools.product(range(height), range(width)))
    sums = {cell: Variable(splat(a, 0)) for cell in cells}
    places = {(r, w): i * n + j + (n * r + w * step) for r, w in cells}
    for place in places.values():
        prefetch(c, place)
    # A row that does not count repeats the first, and is never stored.
    starts = [(rows > r).select(at + down * r, at) for r in range(height)]

    with counting(depth) as p:
        prefetch(panels, ahead + p * step)
        rights = [load_whole(panels, start + gap * w + p * step) for w in range(width)]
        for r in range(height):
            x = splat(a, entry(a, starts[r] + p * across))
            for w in range(width):
                sums[r, w].value += x * rights[w]

    for r in range(height):
        with when(rows > r, likely=True):
            for w in range(width):
                pointer = c.at(places[r, w], writing=True)
                room = n - (j + w * step) if w == width - 1 else None  # only the last can overhang
                with when(adding != 0):
                    sums[r, w].value += pointer.load(step, room)
                pointer.store(sums[r, w].value, room)
