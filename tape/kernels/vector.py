"""A SIMD vector for kernels, so that their loops vectorise by construction.

A vector is 64 bytes: 16 float32 or 8 float64. It is one of LLVM's portable vector types, and
becomes one AVX-512 register, two of AVX2, or four of SSE or NEON. Kernels loop like this:

    for i in range(0, x.size, lanes(x)):
        store(y, i, 2 * load(x, i) + 1)

`load` and `store` take a flat index and stop at the array's end, so a loop needs no tail.
`+ - * / & | ~`, `abs` and comparisons work lane by lane, and a number takes the vector's dtype.
"""

import operator
from collections.abc import Callable
from typing import Any

from tape.kernels.jit.codegen import FLOAT32, FLOAT64, Memory, Scalar, context, intrinsic
from tape.kernels.jit.codegen import Vector as Vector

BYTES = 64


@intrinsic
def lanes(array: Memory) -> int:
    """How many of the array's entries a vector holds."""
    return BYTES // array.dtype.itemsize


@intrinsic
def fits_one_register() -> bool:
    """Whether a vector is a single register, as with AVX-512. It is a constant to the compiler."""
    return "+avx512f" in context().codegen().magic_tuple()[2].split(",")


@intrinsic
def by_dtype(like: Memory | Vector, single: object, double: object) -> Any:
    """`single` if `like` holds float32, and `double` if it holds float64."""
    return single if like.dtype == FLOAT32 else double


@intrinsic
def splat(like: Memory | Vector, number: Scalar) -> Vector:
    """`number` in every lane of a vector with the dtype of `like`."""
    if isinstance(like, Vector):
        return like.alike(number)
    return number if isinstance(number, Vector) else Vector.full(lanes(like), number, like.dtype)


@intrinsic
def widened(x: Vector) -> Vector:
    """As many lanes in float64, for a long sum."""
    return x.cast(FLOAT64)


@intrinsic
def narrowed(x: Vector, like: Memory) -> Vector:
    """Widened lanes, back in the dtype of `like`."""
    return x.cast(like.dtype)


@intrinsic
def entry(array: Memory, index: Scalar) -> Scalar:
    """One number, by its flat index."""
    return array.at(index).read()


@intrinsic
def load(array: Memory, index: Scalar) -> Vector:
    """The vector that starts at a flat index, with zeros past the array's end."""
    return load_or(array, index, 0)


@intrinsic
def load_or(array: Memory, index: Scalar, fill: Scalar) -> Vector:
    """`load`, with `fill` in the lanes past the array's end."""
    return array.at(index).load(lanes(array), array.size - index, fill)


@intrinsic
def load_whole(array: Memory, index: Scalar) -> Vector:
    """`load` for inner loops that know a whole vector to be there."""
    return array.at(index, lanes(array)).load(lanes(array))


@intrinsic
def gather(array: Memory, index: Scalar, step: Scalar, count: Scalar) -> Vector:
    """A vector of up to `count` entries, `step` apart. Any further lanes repeat the last."""
    x = splat(array, 0)
    for lane in range(x.count):
        x = x.with_lane(lane, entry(array, index + (count - 1).at_most(lane) * step))
    return x


@intrinsic
def prefetch(array: Memory, index: Scalar) -> None:
    """Start to fetch the entry at a flat index, which need not exist."""
    array.data.after(index).prefetch()


@intrinsic
def store(array: Memory, index: Scalar, value: Vector | Scalar) -> None:
    """Write a vector (or a number in every lane) at a flat index, as far as the array goes."""
    array.at(index, writing=True).store(splat(array, value), array.size - index)


@intrinsic
def store_first(array: Memory, index: Scalar, value: Vector, count: Scalar) -> None:
    """`store`, of no more than `count` lanes, which are cast to the array's dtype."""
    left = (array.size - index).at_most(count)
    array.at(index, writing=True).store(value.cast(array.dtype), left)


@intrinsic
def keep_first(x: Vector, count: Scalar) -> Vector:
    """x in the first `count` lanes, and 0 in any others."""
    return select(Vector.first_lanes(x.count, count.at_most(x.count)), x, 0)


@intrinsic
def select(condition: Vector, yes: Vector | Scalar, no: Vector | Scalar) -> Vector:
    """`yes` in the lanes where the comparison holds and `no` elsewhere. Either may be a number."""
    dtypes = [side.dtype for side in (yes, no) if isinstance(side, Vector)]
    floats = FLOAT32 if condition.count * 4 == BYTES else FLOAT64
    return condition.select(yes, no, dtypes[0] if dtypes else floats)


@intrinsic
def sqrt(x: Vector) -> Vector:
    return x.apply("sqrt")


@intrinsic
def copysign(x: Vector, signs: Vector) -> Vector:
    return x.apply("copysign", signs)


@intrinsic
def power(x: Vector, exponents: Vector) -> Vector:
    """This calls the C library for each lane."""
    return x.apply("pow", exponents)


@intrinsic
def total(x: Vector) -> Scalar:
    """The sum of the lanes."""
    return _folded(x, operator.add)


@intrinsic
def largest(x: Vector) -> Scalar:
    """The largest lane, or NaN if there is one."""
    return _folded(x, lambda a, b: select((a > b) | (a != a), a, b))


def _folded(x: Vector, combine: Callable[[Vector, Vector], Vector]) -> Scalar:
    """Combine a vector's halves until one lane is left."""
    while half := x.count // 2:
        x = combine(x.shuffled(range(half)), x.shuffled(range(half, 2 * half)))
    return x.lane(0)
