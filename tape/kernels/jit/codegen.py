"""Writing LLVM's instructions as plain arithmetic.

An *intrinsic* is a Python function that runs while a kernel which calls it is compiled. It gets a
`Scalar`, a `Vector` or a `Memory` for each argument, and whatever it does with those is written
into the kernel. Its own loops, conditions and numbers are gone by the time that the kernel runs.

    @intrinsic
    def square(x: Vector) -> Vector:
        return x * x

A product and a sum may fuse into one instruction; no other liberty is taken with IEEE arithmetic.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, overload

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, registry
from numba.core.base import BaseContext
from numba.extending import lower_builtin, models, register_model, type_callable
from numba.np.numpy_support import as_dtype

DType = np.dtype[Any]
BOOL, INT8, INT32, INT64 = np.dtype("?"), np.dtype("i1"), np.dtype("i4"), np.dtype("i8")
FLOAT32, FLOAT64 = np.dtype("f4"), np.dtype("f8")
R = TypeVar("R")
V = TypeVar("V", bound="Value")

_writing: list[tuple[BaseContext, ir.IRBuilder]] = []  # Numba compiles in one thread at a time


def context() -> BaseContext:
    return _writing[-1][0]


def builder() -> ir.IRBuilder:
    """Of the kernel that is being compiled."""
    return _writing[-1][1]


def require(condition: bool, message: str) -> None:
    """Refuse to compile the kernel, unless this holds of its types."""
    if not condition:
        raise numba.TypingError(message)


def call_llvm(name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder().call(cgutils.get_or_insert_function(builder().module, kind, name), args)


def _llvm_type(dtype: DType, count: int = 0) -> ir.Type:
    lane = context().get_value_type(numba.from_dtype(dtype))
    return ir.VectorType(lane, count) if count else lane


# Values


def _operator(name: str, reflected: bool = False) -> Callable[[V, Value | float], V]:
    """A method, by LLVM's name for the instruction on integers or a comparison's symbol."""

    def method(self: V, other: Value | float) -> V:
        if isinstance(other, Vector) and not isinstance(self, Vector):
            return NotImplemented  # type: ignore[no-any-return]
        sides = [self.code, self.alike(other).code][:: -1 if reflected else 1]
        is_float, write = self.dtype.kind == "f", builder()
        if not name.isidentifier():  # only != holds for NaN
            on_floats = write.fcmp_unordered if name == "!=" else write.fcmp_ordered
            return type(self)((on_floats if is_float else write.icmp_signed)(name, *sides), BOOL)
        if is_float:
            return type(self)(getattr(write, f"f{name}")(*sides, flags=("contract",)), self.dtype)
        return type(self)(getattr(write, name)(*sides), self.dtype)

    return method


class Value:
    """What a kernel will hold in a register. In arithmetic, a number takes its dtype."""

    def __init__(self, code: ir.Value, dtype: DType) -> None:
        self.code, self.dtype = code, dtype
        self.count: int = code.type.count if isinstance(self, Vector) else 0  # of lanes

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__ = __rand__ = _operator("and_")
    __or__ = __ror__ = _operator("or_")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("only the kernel will know this value: use `select` or `branch`")

    def __neg__(self: V) -> V:
        return type(self)(builder().fneg(self.code), self.dtype)

    def __invert__(self: V) -> V:
        return type(self)(builder().not_(self.code), self.dtype)

    def alike(self: V, x: Value | float, dtype: DType | None = None) -> V:
        """x with as many lanes, and in this dtype unless another is given."""
        dtype = self.dtype if dtype is None else dtype
        if isinstance(x, Vector):
            require((x.dtype, x.count) == (dtype, self.count), "these vectors differ in dtype")
        else:
            x = Vector.full(self.count, x, dtype) if self.count else Scalar.of(x).cast(dtype)
        return type(self)(x.code, dtype)

    def cast(self: V, dtype: DType) -> V:
        """As NumPy's `astype`."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return _operator("!=")(self, 0)
        write, grows = builder(), dtype.itemsize > self.dtype.itemsize
        if self.dtype == BOOL:
            convert = write.uitofp if dtype.kind == "f" else write.zext
        elif self.dtype.kind == "f":
            convert = write.fptosi if dtype.kind != "f" else write.fpext if grows else write.fptrunc
        else:
            convert = write.sitofp if dtype.kind == "f" else write.sext if grows else write.trunc
        return type(self)(convert(self.code, _llvm_type(dtype, self.count)), dtype)

    def view(self: V, dtype: DType) -> V:
        """The same bits as another dtype."""
        return type(self)(builder().bitcast(self.code, _llvm_type(dtype, self.count)), dtype)

    def select(self: V, yes: Value | float, no: Value | float, dtype: DType = INT64) -> V:
        """`yes` where this comparison holds, and `no` elsewhere."""
        sides = self.alike(yes, dtype).code, self.alike(no, dtype).code
        return type(self)(builder().select(self.code, *sides), dtype)


class Scalar(Value):
    """A number. A kernel's whole numbers come as int64."""

    @staticmethod
    def of(x: Value | float) -> Scalar:
        if isinstance(x, Value):
            return Scalar(x.code, x.dtype)
        return Scalar(_llvm_type(dtype := np.dtype(type(x)))(x), dtype)

    def at_most(self, bound: Scalar | int) -> Scalar:
        return (self < bound).select(self, bound)


class Vector(Value):
    """`count` lanes of numbers, or of the booleans of a comparison."""

    @staticmethod
    def full(count: int, number: Value | float, dtype: DType) -> Vector:
        first = Vector(_llvm_type(dtype, count)(ir.Undefined), dtype).with_lane(0, number)
        return first.shuffled([0] * count)

    @staticmethod
    def first_lanes(count: int, chosen: Scalar) -> Vector:
        """A mask of `count` lanes, in which so many hold."""
        return Vector(_llvm_type(INT32, count)(list(range(count))), INT32) < chosen

    def lane(self, i: int) -> Scalar:
        return Scalar(builder().extract_element(self.code, ir.IntType(32)(i)), self.dtype)

    def with_lane(self, i: int, number: Value | float) -> Vector:
        code = Scalar.of(number).cast(self.dtype).code
        return Vector(builder().insert_element(self.code, code, ir.IntType(32)(i)), self.dtype)

    def shuffled(self, picks: Sequence[int], other: Vector | None = None) -> Vector:
        """The lanes with these numbers, where those of `other` follow our own."""
        second = self if other is None else other
        mask = _llvm_type(INT32, len(picks))(list(picks))
        return Vector(builder().shuffle_vector(self.code, second.code, mask), self.dtype)

    @property
    def suffix(self) -> str:
        """Its type, as LLVM's functions have it in their names."""
        return f"v{self.count}{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"

    def apply(self, name: str, *others: Value | float) -> Vector:
        """One of LLVM's mathematical functions."""
        args = self.code, *[self.alike(x).code for x in others]
        return Vector(call_llvm(f"llvm.{name}.{self.suffix}", self.code.type, *args), self.dtype)

    def __abs__(self) -> Vector:
        return self.apply("fabs")


# Memory


class Pointer:
    """To an entry of a dtype. A boolean takes a byte."""

    def __init__(self, code: ir.Value, dtype: DType) -> None:
        self.code, self.dtype = code, dtype
        self._stored = INT8 if dtype == BOOL else dtype

    @staticmethod
    def at(address: Scalar, dtype: DType) -> Pointer:
        entry = context().get_data_type(numba.from_dtype(dtype))
        return Pointer(builder().inttoptr(address.code, entry.as_pointer()), dtype)

    def after(self, entries: Scalar | int, inbounds: bool = False) -> Pointer:
        return Pointer(builder().gep(self.code, [Scalar.of(entries).code], inbounds), self.dtype)

    def after_bytes(self, size: Scalar) -> Pointer:
        return Pointer(cgutils.pointer_add(builder(), self.code, size.code), self.dtype)

    def read(self) -> Scalar:
        return Scalar(builder().load(self.code), self._stored).cast(self.dtype)

    def load(self, count: int, left: Scalar | None = None, fill: Scalar | float = 0) -> Vector:
        """`count` entries. If fewer are `left`, the other lanes get `fill`."""
        place = builder().bitcast(self.code, _llvm_type(self._stored, count).as_pointer())
        if left is None:
            return Vector(builder().load(place, align=1), self._stored).cast(self.dtype)
        result = Variable(filled := Vector.full(count, fill, self._stored))
        with branch(left >= count, likely=True) as (whole, part):
            with whole:
                result.value = Vector(builder().load(place, align=1), self._stored)
            with part:
                args = place, ir.IntType(32)(1), Vector.first_lanes(count, left).code, filled.code
                code = call_llvm(f"llvm.masked.load.{filled.suffix}.p0", filled.code.type, *args)
                result.value = Vector(code, self._stored)
        return result.value.cast(self.dtype)

    def store(self, x: Vector, left: Scalar | None = None) -> None:
        """Write a vector, but no more entries than are `left`."""
        require(x.dtype == self.dtype, f"cannot store {x.dtype} in an array of {self.dtype}")
        x = x.cast(self._stored)
        place = builder().bitcast(self.code, x.code.type.as_pointer())
        if left is None:
            builder().store(x.code, place, align=1)
            return
        with branch(left >= x.count, likely=True) as (whole, part):
            with whole:
                builder().store(x.code, place, align=1)
            with part:
                args = x.code, place, ir.IntType(32)(1), Vector.first_lanes(x.count, left).code
                call_llvm(f"llvm.masked.store.{x.suffix}.p0", ir.VoidType(), *args)

    def prefetch(self) -> None:
        """Into the second-level cache. Any address is safe."""
        place = builder().bitcast(self.code, cgutils.voidptr_t)
        call_llvm("llvm.prefetch.p0", ir.VoidType(), place, *map(ir.IntType(32), (0, 2, 1)))


class Memory:
    """An array, of Numba's type `kind`. Its strides count bytes."""

    def __init__(self, code: ir.Value, kind: types.Array) -> None:
        self.code, self.kind = code, kind
        self.dtype: DType = as_dtype(kind.dtype)
        field = functools.partial(context().data_model_manager[kind].get, builder(), code)
        self.data, self.size = Pointer(field("data"), self.dtype), Scalar(field("nitems"), INT64)
        self.shape, self.strides = (
            [Scalar(x, INT64) for x in cgutils.unpack_tuple(builder(), field(name))]
            for name in ("shape", "strides")
        )

    def at(self, index: Scalar, span: int = 1, writing: bool = False) -> Pointer:
        """To a flat index, from which `span` entries exist."""
        require(self.kind.layout == "C", "kernels take C-contiguous arrays")
        require(self.kind.mutable or not writing, "this array is read-only")
        index = index.cast(INT64)
        for end in (index, index + (span - 1)) if context().enable_boundscheck else ():
            cgutils.do_boundscheck(context(), builder(), end.code, self.size.code)
        return self.data.after(index, inbounds=True)


# Branches and loops


class Variable:
    """A vector that branches and loops can change."""

    def __init__(self, value: Vector) -> None:
        self._place, self._dtype = cgutils.alloca_once(builder(), value.code.type), value.dtype
        self.value = value

    @property
    def value(self) -> Vector:
        return Vector(builder().load(self._place), self._dtype)

    @value.setter
    def value(self, value: Vector) -> None:
        builder().store(value.code, self._place)


Block = contextlib.AbstractContextManager[None]


@contextlib.contextmanager
def branch(condition: Scalar, likely: bool | None = None) -> Iterator[tuple[Block, Block]]:
    """The blocks of an `if` and its `else`."""
    with builder().if_else(condition.code, likely) as blocks:
        yield blocks


@contextlib.contextmanager
def when(condition: Scalar, likely: bool | None = None) -> Iterator[None]:
    with builder().if_then(condition.code, likely):
        yield


@contextlib.contextmanager
def counting(stop: Scalar) -> Iterator[Scalar]:
    """The body of a loop over range(stop)."""
    with cgutils.for_range(builder(), stop.code) as loop:
        yield Scalar(loop.index, INT64)


# Teaching Numba


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: DType, count: int) -> None:
        self.lane, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        lane = manager.lookup(numba.from_dtype(vector.lane)).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.count))


register_model(VectorType)(_Model)


def _from_numba(kind: types.Type, code: ir.Value) -> object:
    if isinstance(kind, VectorType):
        return Vector(code, kind.lane)
    if isinstance(kind, types.Array):
        return Memory(code, kind)
    if isinstance(kind, types.BaseTuple):
        return tuple(map(_from_numba, kind, cgutils.unpack_tuple(builder(), code)))
    if isinstance(kind, types.DType):
        return as_dtype(kind.dtype)
    if isinstance(kind, types.Integer):
        return Scalar(context().cast(builder(), code, kind, types.int64), INT64)
    return Scalar(code, as_dtype(types.unliteral(kind)))


def to_numba(x: Memory | Value | float | tuple[Value, ...] | None) -> tuple[types.Type, ir.Value]:
    if x is None:
        return types.none, context().get_dummy_value()
    if isinstance(x, Memory):
        return x.kind, x.code
    if isinstance(x, Vector):
        return VectorType(x.dtype, x.count), x.code
    if isinstance(x, tuple):
        kinds, codes = zip(*map(to_numba, x), strict=True)
        return types.Tuple(kinds), context().make_tuple(builder(), types.Tuple(kinds), codes)
    return numba.from_dtype(Scalar.of(x).dtype), Scalar.of(x).code


def _write(
    body: Callable[..., Any], target: BaseContext, into: ir.IRBuilder, kinds: Sequence[types.Type],
    args: Sequence[ir.Value],
) -> tuple[types.Type, ir.Value]:  # fmt: skip
    _writing.append((target, into))
    try:
        return to_numba(body(*map(_from_numba, kinds, args)))
    finally:
        _writing.pop()


@functools.cache
def _result_type(body: Callable[..., object], kinds: tuple[types.Type, ...]) -> types.Type:
    """Numba asks for this first. It is found by writing the body into a function to throw away."""
    target = registry.cpu_target.target_context
    form = target.call_conv.get_function_type(types.none, ())
    draft = ir.Function(target.create_module("draft"), form, "draft")
    args = [target.get_value_type(kind)(ir.Undefined) for kind in kinds]
    return _write(body, target, ir.IRBuilder(draft.append_basic_block()), kinds, args)[0]


def _teach(function: object, body: Callable[..., object], forms: list[tuple[type, ...]]) -> None:
    """Make `body` what kernels mean by `function`, for arguments of these classes of type."""

    @functools.wraps(body)
    def typer(*kinds: types.Type) -> types.Type | None:
        fits = any(all(map(isinstance, kinds, form)) for form in forms)
        return _result_type(body, kinds) if fits else None

    def lower(target: BaseContext, into: ir.IRBuilder, call: Any, args: list[ir.Value]) -> ir.Value:
        return _write(body, target, into, call.args, args)[1]

    type_callable(function)(lambda _: typer)
    for form in forms:
        lower_builtin(function, *form)(lower)


def on_vectors(function: object, body: Callable[..., object]) -> None:
    """Say what an operator or a NumPy function does with vectors, or with vectors and numbers."""
    arity = len(inspect.signature(body).parameters)
    forms = itertools.product((VectorType, types.Number), repeat=arity)
    _teach(function, body, [form for form in forms if VectorType in form])


class _Intrinsic:
    def __init__(self, body: Callable[..., object]) -> None:
        functools.update_wrapper(self, body)
        self.py_func = body
        _teach(self, body, [(types.Type,) * len(inspect.signature(body).parameters)])

    def __call__(self, *args: object) -> object:
        if not _writing:
            raise RuntimeError(f"{self.py_func.__name__} can be called only inside a kernel")
        return self.py_func(*args)


@overload
def intrinsic(body: Callable[..., Scalar]) -> Callable[..., Any]: ...
@overload
def intrinsic(body: Callable[..., R]) -> Callable[..., R]: ...
def intrinsic(body: Callable[..., object]) -> Callable[..., object]:
    """Let kernels and other intrinsics call `body`. To a kernel, a `Scalar` is a plain number."""
    return _Intrinsic(body)


for _function in (
    operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, abs,
    operator.iadd, operator.isub, operator.imul, operator.itruediv,
    operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne,
    operator.and_, operator.or_, operator.invert,
):  # fmt: skip
    on_vectors(_function, _function)
