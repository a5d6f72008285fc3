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

import numpy as np
from numba.extending import overload

from tape.kernels import Array, elementary
from tape.kernels.jit import inlined, kernel
from tape.kernels.jit.codegen import (
    BOOL,
    Memory,
    Pointer,
    Scalar,
    Variable,
    VectorType,
    branch,
    intrinsic,
    on_vectors,
)
from tape.kernels.vector import BYTES, Vector, power, select, sqrt

Formula = Callable[..., object]
_Operand = Array | float
_Inputs = tuple[Memory | Scalar, ...]
_Index = tuple[Scalar, Scalar, Scalar]

ON_VECTORS: dict[Formula, Formula] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.negative: operator.neg,
    np.absolute: abs,
    np.sqrt: sqrt,
    np.power: power,
    np.sin: lambda x: x.apply("sin"),
    np.cos: lambda x: x.apply("cos"),
    np.exp: elementary.exp,
    np.expm1: elementary.expm1,
    np.log: elementary.log,
    np.log1p: elementary.log1p,
    np.tanh: elementary.tanh,
    np.maximum: lambda a, b: select((a >= b) | (a != a), a, b),
    np.minimum: lambda a, b: select((a <= b) | (a != a), a, b),
    np.sign: lambda x: select(x > 0, 1, select(x < 0, -1, abs(x))),
    np.isnan: lambda x: x != x,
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
for _function, _body in ON_VECTORS.items():
    on_vectors(_function, _body)


def define(function: Formula, compiled: Formula) -> None:
    """Let a formula call `function`, by saying what compiled code it is on vectors."""

    def implement(*given):  # type: ignore[no-untyped-def]  # Numba compares the two signatures
        return (lambda *given: compiled(*given)) if VectorType in map(type, given) else None

    overload(function, jit_options={"forceinline": True, "_nrt": False})(implement)


@intrinsic
def _lanes(y: Memory, xs: _Inputs) -> int:
    """As many as a vector holds of the widest dtype."""
    dtypes = [x.dtype for x in (y, *xs) if isinstance(x, Memory)]
    return BYTES // max(4 if dtype == BOOL else dtype.itemsize for dtype in dtypes)


def _locate(x: Memory, at: _Index) -> tuple[Pointer, Scalar]:
    """Where the entry at the last few of three indices is, and whether its row repeats it."""
    if len(x.shape) == 1:
        return x.data.after(at[-1]), Scalar.of(False)
    steps = [(n == 1).select(0, stride) for n, stride in zip(x.shape, x.strides, strict=True)]
    offset = sum(map(operator.mul, at[-len(steps) :], steps), Scalar.of(0))
    return x.data.after_bytes(offset), steps[-1] == 0


@intrinsic
def _read(y: Memory, xs: _Inputs, at: _Index, left: Scalar) -> tuple[Vector, ...]:
    """A vector of each input. A number takes the dtype of `y`."""
    count = _lanes(y, xs)

    def read(x: Memory) -> Vector:
        pointer, repeats = _locate(x, at)
        result = Variable(Vector.full(count, 0, x.dtype))
        with branch(repeats) as (one_entry, consecutive):
            with one_entry:
                result.value = Vector.full(count, pointer.read(), x.dtype)
            with consecutive:
                result.value = pointer.load(count, left)
        return result.value

    return tuple(read(x) if isinstance(x, Memory) else Vector.full(count, x, y.dtype) for x in xs)


@intrinsic
def _write(y: Memory, value: Vector, at: _Index, left: Scalar) -> None:
    _locate(y, at)[0].store(value, left)


@functools.cache
def loop(formula: Formula, arity: int) -> Callable[..., None]:
    """The kernel `(y, *inputs)` that writes `formula(*inputs)` into y. It takes up to 5 inputs."""
    function = inlined(formula) if inspect.isfunction(formula) else formula

    @inlined
    def run(y: Array, xs: tuple[_Operand, ...]) -> None:
        n = y.shape[-1]
        for block in range(len(y) if y.ndim == 3 else 1):
            for row in range(y.shape[y.ndim - 2] if y.ndim > 1 else 1):
                for i in range(0, n, _lanes(y, xs)):
                    at = block, row, i
                    _write(y, function(*_read(y, xs, at, n - i)), at, n - i)

    # Numba takes several times as long to call a function of *args.
    def unary(y: Array, a: _Operand) -> None:
        run(y, (a,))

    def binary(y: Array, a: _Operand, b: _Operand) -> None:
        run(y, (a, b))

    def ternary(y: Array, a: _Operand, b: _Operand, c: _Operand) -> None:
        run(y, (a, b, c))

    def quaternary(y: Array, a: _Operand, b: _Operand, c: _Operand, d: _Operand) -> None:
        run(y, (a, b, c, d))

    def quinary(y: Array, a: _Operand, b: _Operand, c: _Operand, d: _Operand, e: _Operand) -> None:
        run(y, (a, b, c, d, e))

    forms: list[Callable[..., None]] = [unary, binary, ternary, quaternary, quinary]
    return kernel(forms[arity - 1])
