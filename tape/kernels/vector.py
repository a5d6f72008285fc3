"""A SIMD vector for kernels, so that their loops vectorise by construction.

A vector is 64 bytes: 16 float32 or 8 float64. It is one of LLVM's portable vector types, and
becomes one AVX-512 register, two of AVX2, or four of SSE or NEON. Kernels loop like this:

    for i in range(0, x.size, lanes(x)):
        store(y, i, 2 * load(x, i) + 1)

`load` and `store` take a flat index and stop at the array's end, so a loop needs no tail.
`+ - * / & | ~`, `abs` and comparisons work lane by lane, and a number takes the vector's dtype. A
product and a sum may fuse into one instruction; no other liberty is taken with IEEE arithmetic.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _intrinsic
from numba.extending import lower_builtin, models, register_model, type_callable

BYTES = 64
Lanes = Any  # what a vector is to mypy: it exists only inside compiled code
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = _intrinsic
_I32 = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    """Numba's type for `count` lanes of `dtype`: numbers, or the booleans of a comparison."""

    def __init__(self, dtype: Any, count: int | None = None) -> None:
        self.dtype, self.count = dtype, count or BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.count})")


class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.count))


register_model(Vector)(_Model)


def _repeat(builder: Any, scalar: Any, count: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined)
    first = builder.insert_element(empty, scalar, _I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_I32, count), None))


def _spread(context: Any, builder: Any, value: Any, given: Any, vector: Vector) -> Any:
    """`value` as a `vector`: itself if it is one, or else a number in every lane."""
    if isinstance(given, Vector):
        return value
    return _repeat(builder, context.cast(builder, value, given, vector.dtype), vector.count)


def _call(builder: Any, name: str, vector: Vector, result: Any, *args: Any) -> Any:
    """Call the LLVM intrinsic `name`, where {} stands for the vector's type."""
    letter = "f" if isinstance(vector.dtype, types.Float) else "i"
    name = name.format(f"v{vector.count}{letter}{vector.dtype.bitwidth}")
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _address(context: Any, builder: Any, signature: Any, args: Any, span: int) -> tuple[Any, Any]:
    """Where `array[i]` is, and how many entries are left from there, for args (array, i, ...)."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    index = context.cast(builder, args[1], signature.args[1], types.intp)
    if context.enable_boundscheck:
        for entry in (index, builder.add(index, index.type(span - 1))):
            cgutils.do_boundscheck(context, builder, entry, array.nitems)
    return builder.gep(array.data, [index], inbounds=True), builder.sub(array.nitems, index)


def _first_lanes(builder: Any, left: Any, count: int) -> Any:
    numbers = ir.Constant(ir.VectorType(_I32, count), list(range(count)))
    return builder.icmp_signed("<", numbers, _repeat(builder, builder.trunc(left, _I32), count))


def _vector_of(array: Any) -> Vector:
    if array.layout != "C":
        raise TypeError("kernels take C-contiguous arrays")
    return Vector(array.dtype)


@intrinsic
def lanes(_: Any, array: Any) -> Any:
    """How many of the array's entries a vector holds."""
    count = Vector(array.dtype).count
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def fits_one_register(_: Any) -> Any:
    """Whether a vector is a single register, as with AVX-512. It is a constant to the compiler."""

    def emit(context: Any, *_: Any) -> Any:
        features = context.codegen().magic_tuple()[2].split(",")
        return context.get_constant(types.boolean, "+avx512f" in features)

    return types.boolean(), emit


@intrinsic
def splat(_: Any, like: Any, number: Any) -> Any:
    """`number` in every lane of a vector with the dtype of `like`, an array or a vector."""
    vector = like if isinstance(like, Vector) else Vector(like.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _spread(context, builder, args[1], number, vector)

    return vector(like, number), emit


def _converted(context: Any, builder: Any, value: Any, given: Vector, vector: Vector) -> Any:
    resize = "fpext" if vector.dtype.bitwidth > given.dtype.bitwidth else "fptrunc"
    instruction = resize if isinstance(vector.dtype, types.Float) else "fptosi"
    return getattr(builder, instruction)(value, context.get_value_type(vector))


@intrinsic
def widened(_: Any, x: Any) -> Any:
    """As many lanes in float64, for a long sum."""
    vector = Vector(types.float64, x.count)
    return vector(x), lambda context, builder, _, xs: _converted(context, builder, xs[0], x, vector)


@intrinsic
def narrowed(_: Any, x: Any, like: Any) -> Any:
    """Widened lanes, back in the dtype of `like`."""
    vector = Vector(like.dtype, x.count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _converted(context, builder, args[0], x, vector)

    return vector(x, like), emit


@intrinsic
def by_dtype(_: Any, like: Any, single: Any, double: Any) -> Any:
    """`single` if `like` holds float32, and `double` if it holds float64."""
    pick = 1 if like.dtype == types.float32 else 2
    return (like, single, double)[pick](like, single, double), lambda *call: call[-1][pick]


@intrinsic
def entry(_: Any, array: Any, index: Any) -> Any:
    """One number, by its flat index."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args, 1)[0])

    return _vector_of(array).dtype(array, index), emit


@intrinsic
def load_whole(_: Any, array: Any, index: Any) -> Any:
    """`load` for inner loops that know a whole vector to be there."""
    vector = _vector_of(array)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, _ = _address(context, builder, signature, args, vector.count)
        pointer = builder.bitcast(pointer, context.get_value_type(vector).as_pointer())
        return builder.load(pointer, align=1)

    return vector(array, index), emit


def _emit_transfer(context: Any, builder: Any, signature: Any, args: Any, storing: bool) -> Any:
    vector = Vector(signature.args[0].dtype)
    value = _spread(context, builder, args[2], signature.args[2], vector)
    place = _address(context, builder, signature, args, 1)
    return _transfer(context, builder, vector, *place, value, storing)


def _transfer(
    context: Any, builder: Any, vector: Vector, pointer: Any, left: Any, value: Any, storing: bool
) -> Any:
    """Load or store a vector, under a mask if fewer entries are `left`. `value` fills a load."""
    kind = value.type
    pointer = builder.bitcast(pointer, kind.as_pointer())
    result = cgutils.alloca_once(builder, kind)
    fits = builder.icmp_signed(">=", left, left.type(vector.count))
    with builder.if_else(fits, likely=True) as (whole, part):
        with whole:
            if storing:
                builder.store(value, pointer, align=1)
            else:
                builder.store(builder.load(pointer, align=1), result)
        with part:
            place = pointer, _I32(1), _first_lanes(builder, left, vector.count)
            if storing:
                _call(builder, "llvm.masked.store.{}.p0", vector, ir.VoidType(), value, *place)
            else:
                loaded = _call(builder, "llvm.masked.load.{}.p0", vector, kind, *place, value)
                builder.store(loaded, result)
    return context.get_dummy_value() if storing else builder.load(result)


@intrinsic
def load_or(_: Any, array: Any, index: Any, fill: Any) -> Any:
    """The vector that starts at a flat index, with `fill` in the lanes past the array's end."""
    return _vector_of(array)(array, index, fill), partial(_emit_transfer, storing=False)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The vector that starts at a flat index, with zeros past the array's end."""
    vector = _vector_of(array)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zero = context.get_constant(array.dtype, 0)
        filled = vector(array, index, array.dtype)
        return _emit_transfer(context, builder, filled, (*args, zero), storing=False)

    return vector(array, index), emit


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write a vector (or a number in every lane) at a flat index, as far as the array goes."""
    if not array.mutable or (isinstance(value, Vector) and value != _vector_of(array)):
        return None
    return types.none(array, index, value), partial(_emit_transfer, storing=True)


@intrinsic
def store_first(_: Any, array: Any, index: Any, value: Any, count: Any) -> Any:
    """`store`, of no more than `count` lanes, which are cast to the array's dtype."""
    vector = Vector(_vector_of(array).dtype, value.count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, left = _address(context, builder, signature, args, 1)
        left = builder.select(builder.icmp_signed("<", left, args[3]), left, args[3])
        lanes = _converted(context, builder, args[2], value, vector)
        return _transfer(context, builder, vector, pointer, left, lanes, storing=True)

    return types.none(array, types.intp, value, types.intp), emit


@intrinsic
def gather(_: Any, array: Any, index: Any, step: Any, count: Any) -> Any:
    """A vector of up to `count` entries, `step` apart, from a flat index."""
    vector = _vector_of(array)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes, one = context.get_value_type(vector)(None), args[3].type(1)
        for lane in range(vector.count):  # any lanes beyond `count` repeat the last entry
            fits = builder.icmp_signed(">", args[3], one.type(lane))
            nth = builder.select(fits, one.type(lane), builder.sub(args[3], one))
            at = args[0], builder.add(args[1], builder.mul(nth, args[2]))
            pointer, _ = _address(context, builder, signature, at, 1)
            lanes = builder.insert_element(lanes, builder.load(pointer), _I32(lane))
        return lanes

    return vector(array, types.intp, types.intp, types.intp), emit


@intrinsic
def keep_first(_: Any, x: Any, count: Any) -> Any:
    """x in the first `count` lanes, and 0 in any others."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        all_lanes = args[1].type(x.count)
        kept = builder.select(builder.icmp_signed("<", args[1], all_lanes), args[1], all_lanes)
        return builder.select(_first_lanes(builder, kept, x.count), args[0], args[0].type(None))

    return x(x, types.intp), emit


@intrinsic
def select(_: Any, condition: Any, yes: Any, no: Any) -> Any:
    """`yes` in the lanes where the comparison holds and `no` elsewhere. Either may be a number."""
    floats = Vector(types.float32 if condition.count * 4 == BYTES else types.float64)
    vector = next((side for side in (yes, no) if isinstance(side, Vector)), floats)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sides = [_spread(context, builder, args[i], signature.args[i], vector) for i in (1, 2)]
        return builder.select(args[0], *sides)

    return vector(condition, yes, no), emit


def _from_llvm(name: str, arity: int = 1) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, f"llvm.{name}.{{}}", signature.return_type, args[0].type, *args)

    def unary(_: Any, x: Any) -> Any:
        return x(x), emit

    def binary(_: Any, x: Any, y: Any) -> Any:
        return x(x, x), emit

    function = unary if arity == 1 else binary
    function.__name__ = name  # by which the cache tells them apart
    return intrinsic(function)


sqrt = _from_llvm("sqrt")
copysign = _from_llvm("copysign", 2)  # the magnitudes of one vector with the signs of another
# These call the C library for each lane.
sin, cos, power = _from_llvm("sin"), _from_llvm("cos"), _from_llvm("pow", 2)


@intrinsic
def shift_into_exponent(_: Any, x: Any) -> Any:
    """Move each lane's lowest bits into its exponent field, which builds a power of two."""
    bits = x.dtype.bitwidth

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integers = builder.bitcast(args[0], ir.VectorType(ir.IntType(bits), x.count))
        mantissa = _repeat(builder, ir.IntType(bits)(23 if bits == 32 else 52), x.count)
        return builder.bitcast(builder.shl(integers, mantissa), args[0].type)

    return x(x), emit


@intrinsic
def exponent_field(_: Any, x: Any) -> Any:
    """The exponent field of each positive lane, as a number."""
    bits = x.dtype.bitwidth

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integers = builder.bitcast(args[0], ir.VectorType(ir.IntType(bits), x.count))
        mantissa = _repeat(builder, ir.IntType(bits)(23 if bits == 32 else 52), x.count)
        fields = builder.lshr(integers, mantissa)
        return builder.sitofp(builder.trunc(fields, ir.VectorType(_I32, x.count)), args[0].type)

    return x(x), emit


def _fold(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine a vector's halves until one lane is left."""
    while (half := value.type.count // 2) > 0:
        picks = [ir.Constant(ir.VectorType(_I32, half), [*range(i, i + half)]) for i in (0, half)]
        value = combine(*(builder.shuffle_vector(value, value, pick) for pick in picks))
    return builder.extract_element(value, _I32(0))


@intrinsic
def total(_: Any, x: Any) -> Any:
    """The sum of the lanes."""
    return x.dtype(x), lambda _, builder, __, args: _fold(builder, args[0], builder.fadd)


@intrinsic
def largest(_: Any, x: Any) -> Any:
    """The largest lane, or NaN if there is one."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def larger(a: Any, b: Any) -> Any:
            wins = builder.or_(builder.fcmp_ordered(">", a, b), builder.fcmp_unordered("!=", a, a))
            return builder.select(wins, a, b)

        return _fold(builder, args[0], larger)

    return x.dtype(x), emit


def _define_binary(function: Any, instruction: str) -> None:
    """Teach Numba an operator: `instruction` is an LLVM mnemonic, or a comparison's symbol."""
    compares = not instruction.isidentifier()

    def result(a: Any, b: Any) -> Vector | None:
        vectors = {side for side in (a, b) if isinstance(side, Vector)}
        if len(vectors) != 1:
            return None
        vector = vectors.pop()
        return Vector(types.boolean, vector.count) if compares else vector

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = next(side for side in signature.args if isinstance(side, Vector))
        a, b = (_spread(context, builder, args[i], signature.args[i], vector) for i in (0, 1))
        if not isinstance(vector.dtype, types.Float):
            on_integers = partial(builder.icmp_signed, instruction)
            return (on_integers if compares else getattr(builder, instruction))(a, b)
        if compares:  # only != holds for NaN
            compare = builder.fcmp_unordered if instruction == "!=" else builder.fcmp_ordered
            return compare(instruction, a, b)
        return getattr(builder, f"f{instruction}")(a, b, flags=("contract",))

    type_callable(function)(lambda _: result)
    for sides in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *sides)(emit)


def _define_unary(function: Any, emit: Callable[[Any, Vector, Any], Any]) -> None:
    type_callable(function)(lambda _: lambda x: x if isinstance(x, Vector) else None)
    lower_builtin(function, Vector)(lambda _, builder, sig, args: emit(builder, *sig.args, *args))


for _name in ("add", "sub", "mul", "truediv"):
    for _form in (_name, f"i{_name}"):
        _define_binary(getattr(operator, _form), _name.removeprefix("true"))
_OTHERS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
for _name, _symbol in (_OTHERS | {"and_": "and_", "or_": "or_"}).items():
    _define_binary(getattr(operator, _name), _symbol)
_define_unary(operator.invert, lambda builder, _, x: builder.not_(x))
_define_unary(operator.neg, lambda builder, _, x: builder.fneg(x))
_define_unary(abs, lambda builder, vector, x: _call(builder, "llvm.fabs.{}", vector, x.type, x))
