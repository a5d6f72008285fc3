"""Turning a formula into a kernel: `loop(lambda a, b: a * np.tanh(b), 2)(y, a, b)`.

The formula is compiled for vectors, on which this file defines the NumPy functions in `ON_VECTORS`.
A loop's operands are flat C-contiguous arrays of one size. Or they all have two axes, or all three,
and a last stride of one entry or 0; then an input's axis of size 1 is broadcast. Any input may also
be a number.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import overload

from tape.kernels import Array, elementary, vector
from tape.kernels.jit import inlined, kernel
from tape.kernels.vector import BYTES, Vector, _repeat, _spread, _transfer, intrinsic, select

ON_VECTORS: dict[Any, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.negative: operator.neg,
    np.absolute: abs,
    np.power: vector.power,
    np.sqrt: vector.sqrt,
    np.sin: vector.sin,
    np.cos: vector.cos,
    np.exp: elementary.exp,
    np.expm1: elementary.expm1,
    np.log: elementary.log,
    np.log1p: elementary.log1p,
    np.tanh: elementary.tanh,
    np.maximum: inlined(lambda a, b: select((a >= b) | (a != a), a, b)),
    np.minimum: inlined(lambda a, b: select((a <= b) | (a != a), a, b)),
    np.sign: inlined(lambda x: select(x > 0, 1, select(x < 0, -1, abs(x)))),
    np.isnan: inlined(lambda x: x != x),
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.logical_and: operator.and_,
    np.logical_or: operator.or_,
    np.logical_not: operator.invert,
    np.where: select,
}


def define(function: Any, on_vectors: Callable[..., Any]) -> None:
    """Let compiled code call `function`, by saying what it is on vectors."""

    def implement(*given):  # type: ignore[no-untyped-def]  # Numba compares the two signatures
        return (lambda *given: on_vectors(*given)) if Vector in map(type, given) else None

    overload(function, jit_options={"forceinline": True, "_nrt": False})(implement)


for _function, _on_vectors in ON_VECTORS.items():
    define(_function, _on_vectors)


def _lane_count(y: Any, xs: Any) -> int:
    """As many as a vector holds of the widest dtype."""
    arrays = [x for x in (y, *xs) if isinstance(x, types.Array)]
    return BYTES * 8 // max(getattr(x.dtype, "bitwidth", 32) for x in arrays)


@intrinsic
def _lanes(_: Any, y: Any, xs: Any) -> Any:
    count = _lane_count(y, xs)
    return types.intp(y, xs), lambda context, *_: context.get_constant(types.intp, count)


def _locate(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> tuple[Any, Any]:
    """Where the entry at the last few of three indices is, and the stride along its row."""
    parts = context.make_array(kind)(context, builder, array)
    indices = cgutils.unpack_tuple(builder, at)[-kind.ndim :]
    if kind.ndim == 1:
        return builder.gep(parts.data, indices), None
    sizes, strides = (cgutils.unpack_tuple(builder, x) for x in (parts.shape, parts.strides))
    offset = zero = cgutils.intp_t(0)
    for index, size, stride in zip(indices, sizes, strides, strict=True):
        step = builder.select(builder.icmp_signed("==", size, size.type(1)), zero, stride)
        offset = builder.add(offset, builder.mul(index, step))
    return cgutils.pointer_add(builder, parts.data, offset), step


def _in_memory(dtype: Any, count: int) -> Vector:
    return Vector(types.int8 if dtype == types.boolean else dtype, count)


@intrinsic
def _read(_: Any, y: Any, xs: Any, at: Any, left: Any) -> Any:
    """A vector of each input. A number takes the dtype of `y`."""
    count = _lane_count(y, xs)
    results = types.Tuple([Vector(getattr(x, "dtype", y.dtype), count) for x in xs])

    def read(context: Any, builder: Any, kind: Any, x: Any, at: Any, left: Any) -> Any:
        if not isinstance(kind, types.Array):
            return _spread(context, builder, x, kind, Vector(y.dtype, count))
        stored = _in_memory(kind.dtype, count)
        zeros = context.get_value_type(stored)(None)
        pointer, stride = _locate(context, builder, kind, x, at)
        value = cgutils.alloca_once(builder, zeros.type)
        repeats = cgutils.false_bit if stride is None else cgutils.is_null(builder, stride)
        with builder.if_else(repeats) as (one_entry, consecutive):
            with one_entry:
                builder.store(_repeat(builder, builder.load(pointer), count), value)
            with consecutive:
                loaded = _transfer(context, builder, stored, pointer, left, zeros, storing=False)
                builder.store(loaded, value)
        if kind.dtype == types.boolean:
            return builder.icmp_signed("!=", builder.load(value), zeros)
        return builder.load(value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(xs, cgutils.unpack_tuple(builder, args[1]), strict=True)
        values = [read(context, builder, *pair, *args[2:]) for pair in pairs]
        return context.make_tuple(builder, results, values)

    return results(y, xs, at, types.intp), emit


@intrinsic
def _write(_: Any, y: Any, value: Any, at: Any, left: Any) -> Any:
    if value.dtype != y.dtype:
        return None
    stored = _in_memory(y.dtype, value.count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, _ = _locate(context, builder, y, args[0], args[2])
        lanes = builder.zext(args[1], context.get_value_type(stored))
        return _transfer(context, builder, stored, pointer, args[3], lanes, storing=True)

    return types.none(y, value, at, types.intp), emit


@functools.cache
def loop(formula: Callable[..., Any], arity: int) -> Callable[..., None]:
    """The kernel `(y, *inputs)` that writes `formula(*inputs)` into y. It takes up to 5 inputs."""
    function = inlined(formula) if inspect.isfunction(formula) else formula

    @inlined
    def run(y: Array, xs: Any) -> None:
        n = y.shape[-1]
        for block in range(len(y) if y.ndim == 3 else 1):
            for row in range(y.shape[y.ndim - 2] if y.ndim > 1 else 1):
                for i in range(0, n, _lanes(y, xs)):
                    at = block, row, i
                    _write(y, function(*_read(y, xs, at, n - i)), at, n - i)

    # Numba takes several times as long to call a function of *args.
    def unary(y: Array, a: Any) -> None:
        run(y, (a,))

    def binary(y: Array, a: Any, b: Any) -> None:
        run(y, (a, b))

    def ternary(y: Array, a: Any, b: Any, c: Any) -> None:
        run(y, (a, b, c))

    def quaternary(y: Array, a: Any, b: Any, c: Any, d: Any) -> None:
        run(y, (a, b, c, d))

    def quinary(y: Array, a: Any, b: Any, c: Any, d: Any, e: Any) -> None:
        run(y, (a, b, c, d, e))

    forms: list[Callable[..., None]] = [unary, binary, ternary, quaternary, quinary]
    return kernel(forms[arity - 1])
