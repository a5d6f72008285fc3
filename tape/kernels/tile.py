"""The steps of a matrix product that stay in registers: a tile of sums, and a transposition."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tape.kernels.vector import Vector, _repeat, _transfer, intrinsic

_WORD, _I32 = ir.IntType(64), ir.IntType(32)
_BYTES = ir.IntType(8).as_pointer()


def _prefetch(builder: Any, pointer: Any) -> None:
    """Into the second-level cache. Any address is safe."""
    kind = ir.FunctionType(ir.VoidType(), [_BYTES, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(pointer, _BYTES), _I32(0), _I32(2), _I32(1)])


def _entry(context: Any, builder: Any, array: Any, index: Any, span: int) -> Any:
    if context.enable_boundscheck:
        for entry in (index, builder.add(index, _WORD(span - 1))):
            cgutils.do_boundscheck(context, builder, entry, array.nitems)
    return builder.gep(array.data, [index])


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to fetch the entry at a flat index, which need not exist."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _prefetch(
            builder,
            builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]]),
        )
        return context.get_dummy_value()

    return types.none(array, types.intp), emit


def _transposing(n: int) -> Iterator[tuple[int, list[list[int]]]]:
    """The rounds that transpose n vectors. Each makes two rows of two that are a gap apart.

    Shuffles across quarters of a vector are slow unless they move whole quarters. So the first
    rounds interleave within quarters, which transposes each small square, and the rest swap those.
    """
    q = n // 4
    for gap in (2, 1) if q == 4 else (1,):
        yield (
            gap,
            [
                [i // q * q + start + i % q // 2 + i % 2 * n for i in range(n)]
                for start in (0, q // 2)
            ],
        )
    for gap in q, 2 * q:
        yield (
            gap,
            [[(i & ~gap) + start + (n if i & gap else 0) for i in range(n)] for start in (0, gap)],
        )


@intrinsic
def transpose_square(_: Any, source: Any, at: Any, down: Any, target: Any, to: Any) -> Any:
    """Transpose a square that is one vector wide, from rows `down` apart into consecutive ones."""
    vector = Vector(source.dtype)
    n = vector.count

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def place(kind: Any, array: Any, first: Any, step: Any, row: int) -> Any:
            index = builder.add(first, builder.mul(step, _WORD(row)))
            pointer = _entry(
                context, builder, context.make_array(kind)(context, builder, array), index, n
            )
            return builder.bitcast(pointer, context.get_value_type(vector).as_pointer())

        rows = [
            builder.load(place(source, args[0], args[1], args[2], row), align=1) for row in range(n)
        ]
        for gap, picks in _transposing(n):
            low, high = (ir.VectorType(_I32, n)(pick) for pick in picks)
            for i in (i for i in range(n) if not i & gap):
                pair = rows[i], rows[i + gap]
                rows[i], rows[i + gap] = (builder.shuffle_vector(*pair, x) for x in (low, high))
        for number, row in enumerate(rows):
            builder.store(row, place(target, args[3], args[4], _WORD(n), number), align=1)
        return context.get_dummy_value()

    return types.none(source, types.intp, types.intp, target, types.intp), emit


@functools.cache
def tile(height: int, width: int) -> Callable[..., None]:
    """`(a, left, panels, right, c, where)` does c[rows, vectors] (+)= a[rows] @ `width` panels.

    The three tuples hold flat indices and steps:

        left   where a's first row starts, and the steps to the next row and the next column
        right  where the first panel starts, the step to the next, the depth, and where to prefetch
        where  c's first row and first column, how many of the `height` rows count, whether to add
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = Vector(signature.args[0].dtype)
        kind, lanes = context.get_value_type(vector), _WORD(vector.count)
        a, b, c = (
            context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 2, 4)
        )
        (at, down, across), (start, gap, depth, ahead), (i, j, rows, adding) = (
            cgutils.unpack_tuple(builder, args[i]) for i in (1, 3, 5)
        )
        n = builder.extract_value(c.shape, 1)

        def place(array: Any, first: Any, count: Any, step: Any, span: int = 1) -> Any:
            return _entry(
                context, builder, array, builder.add(first, builder.mul(count, step)), span
            )

        # A row that does not count repeats the first, and is never stored.
        counts = [builder.icmp_signed(">", rows, _WORD(r)) for r in range(height)]
        starts = [
            builder.select(counts[r], builder.add(at, builder.mul(down, _WORD(r))), at)
            for r in range(height)
        ]
        sums = [[cgutils.alloca_once(builder, kind) for _ in range(width)] for _ in range(height)]
        corner = builder.add(builder.mul(i, n), j)
        for r, row in enumerate(sums):
            for w, total in enumerate(row):
                builder.store(kind(None), total)
                offset = builder.add(builder.mul(n, _WORD(r)), _WORD(w * vector.count))
                _prefetch(builder, builder.gep(c.data, [builder.add(corner, offset)]))

        with cgutils.for_range(builder, depth) as loop:
            _prefetch(
                builder, builder.gep(b.data, [builder.add(ahead, builder.mul(loop.index, lanes))])
            )
            firsts = [builder.add(start, builder.mul(gap, _WORD(w))) for w in range(width)]
            pointers = [place(b, first, loop.index, lanes, vector.count) for first in firsts]
            rights = [
                builder.load(builder.bitcast(p, kind.as_pointer()), align=1) for p in pointers
            ]
            for first, row in zip(starts, sums, strict=True):
                x = _repeat(
                    builder, builder.load(place(a, first, loop.index, across)), vector.count
                )
                for right, total in zip(rights, row, strict=True):
                    product = builder.fmul(x, right, flags=("contract",))
                    builder.store(
                        builder.fadd(builder.load(total), product, flags=("contract",)), total
                    )

        for r, row in enumerate(sums):
            with builder.if_then(counts[r], likely=True):
                for w, total in enumerate(row):
                    column = _WORD(w * vector.count)
                    pointer = place(c, builder.add(corner, column), _WORD(r), n)
                    # Only the last panel can reach past c's edge.
                    left = builder.sub(n, builder.add(j, column)) if w == width - 1 else lanes
                    with builder.if_then(cgutils.is_not_null(builder, adding)):
                        old = _transfer(context, builder, vector, pointer, left, kind(None), False)
                        builder.store(builder.fadd(old, builder.load(total)), total)
                    _transfer(context, builder, vector, pointer, left, builder.load(total), True)
        return context.get_dummy_value()

    def typed(_: Any, a: Any, left: Any, panels: Any, right: Any, c: Any, where: Any) -> Any:
        three, four = (types.UniTuple(types.intp, count) for count in (3, 4))
        return types.none(a, three, panels, four, c, four), emit

    return intrinsic(typed)
