"""The loop behind `tape.compile`: it calls one kernel after another, with no Python in between.

A row of its table is the address of a *descriptor*, and then one word for each array. That word
holds a region's number above `REGION_SHIFT` and a byte offset below it. Region 0 is the arena, and
`bases` has the others' addresses. The descriptor holds all else, and is shared by like calls: the
address of an adapter for the kernel's signature, the row's length, the address of the kernel, and
each array's shape and strides or each number's value.

So any kernel is an instruction, and a program compiles only those that it uses. A kernel that
returns False stops the run.
"""

import functools
import itertools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from tape.kernels import Array
from tape.kernels.jit import inlined, kernel
from tape.kernels.vector import intrinsic

REGION_SHIFT = 40
_WORD, _BYTES = ir.IntType(64), ir.IntType(8).as_pointer()
_PLACES = (types.int64,) * 3  # what an adapter takes: the addresses of a row, the bases, the arena


def _word(builder: Any, address: Any, position: Any) -> Any:
    index = _WORD(position) if isinstance(position, int) else position
    return builder.load(builder.gep(builder.inttoptr(address, _WORD.as_pointer()), [index]))


def _call(context: Any, builder: Any, address: Any, result: Any, kinds: Any, args: Any) -> Any:
    """Call the compiled function at an address. Return whether it neither raised nor gave False."""
    callee = builder.inttoptr(
        address, context.call_conv.get_function_type(result, kinds).as_pointer()
    )
    status, value = context.call_conv.call_function(builder, callee, result, kinds, args)
    return builder.and_(status.is_ok, value) if result == types.boolean else status.is_ok


@intrinsic
def _step(_: Any, row: Any, bases: Any, arena: Any) -> Any:
    """Run the row at this address. Return its length, or 0 if it failed."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        descriptor = _word(builder, args[0], 0)
        adapter = _word(builder, descriptor, 0)
        succeeded = _call(context, builder, adapter, types.boolean, _PLACES, args)
        return builder.select(succeeded, _word(builder, descriptor, 1), _WORD(0))

    return types.int64(*_PLACES), emit


@kernel
def run(table: Array, bases: Array, arena: Array, first: int, last: int) -> int:
    """Run the rows between two positions in the table. Return −1, or where one failed."""
    while first < last:
        length = _step(table[first:].ctypes.data, bases.ctypes.data, arena.ctypes.data)
        if length == 0:
            return first
        first += length
    return -1


@inlined
def run_at(first: int, last: int, bases: Array, arena: int) -> bool:
    """`run`, for the rows between two addresses. Returns whether they succeeded."""
    while first < last:
        length = _step(first, bases.ctypes.data, arena)
        if length == 0:
            return False
        first += 8 * length
    return True


@kernel
def address(x: Array) -> int:
    """Several times as quick as NumPy's `x.ctypes.data`."""
    return x.ctypes.data


@inlined
def locate(word: int, bases: Array, arena: int) -> int:
    """The address that a word of the table stands for."""
    region = word >> REGION_SHIFT
    return (bases[region] if region else arena) + (word & (1 << REGION_SHIFT) - 1)


@intrinsic
def record_at(_: Any, address: Any, dtype: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(dtype.dtype))

    return dtype.dtype(types.int64, dtype), emit


@intrinsic
def array_at(_: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """`numba.carray` would need Numba's runtime."""
    kind = types.Array(dtype.dtype, len(shape), "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, sizes = (
            context.make_array(kind)(context, builder),
            cgutils.unpack_tuple(builder, args[1]),
        )
        strides = [_WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
        for size in sizes[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        data = builder.inttoptr(args[0], array.data.type)
        populate_array(array, data, sizes, strides, strides[-1], meminfo=None)
        return array._getvalue()

    return kind(types.int64, types.UniTuple(types.int64, len(shape)), dtype), emit


@intrinsic
def move(_: Any, source: Any, target: Any, size: Any) -> Any:
    """Copy bytes from one address to another."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source, target = (builder.inttoptr(address, _BYTES) for address in args[:2])
        cgutils.raw_memcpy(builder, target, source, args[2], 1)
        return context.get_dummy_value()

    return types.none(*_PLACES), emit


@intrinsic
def zero(_: Any, target: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cgutils.memset(builder, builder.inttoptr(args[0], _BYTES), args[1], 0)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64), emit


@intrinsic
def call_at(_: Any, address: Any, numbers: Any) -> Any:
    """Call the kernel at an address on a tuple of whole numbers."""
    kinds = (types.int64,) * len(numbers)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given = cgutils.unpack_tuple(builder, args[1])
        return _call(context, builder, args[0], types.none, kinds, given)

    return types.boolean(types.int64, types.UniTuple(types.int64, len(numbers))), emit


@kernel
def repeat(
    table: Array, bases: Array, arena: Array, first: int, last: int, steps: Array, count: int
) -> int:
    """`run` again and again, moving each region by its step. Return how many runs succeeded."""
    for done in range(count):
        if run(table, bases, arena, first, last) >= 0:
            return done
        for region in range(len(bases)):
            bases[region] += steps[region]
    return count


@functools.cache
def addresses(function: Any, signature: tuple[Any, ...]) -> tuple[int, int]:
    """Of the adapter and of the kernel, which is compiled for these types."""
    address, result = address_of(function, signature)
    return address_of(_adapter(signature, result), _PLACES)[0], address


def address_of(function: Any, signature: tuple[Any, ...]) -> tuple[int, Any]:
    """Of a kernel, which is compiled for these types; and the type that it returns."""
    function.compile(signature)
    found = function.overloads[signature]
    address = found.library.get_pointer_to_function(found.fndesc.llvm_func_name)
    return address, found.signature.return_type


@functools.cache
def _adapter(kinds: tuple[Any, ...], result: Any) -> Any:
    """The kernel that calls any of this signature on a row's arguments."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row, bases, arena = args
        descriptor = _word(builder, row, 0)
        places = (_word(builder, row, i) for i in itertools.count(1))
        facts = (_word(builder, descriptor, i) for i in itertools.count(2))

        def argument(kind: Any) -> Any:
            if not isinstance(kind, types.Array):
                return builder.trunc(next(facts), context.get_value_type(kind))
            region = builder.lshr(place := next(places), _WORD(REGION_SHIFT))
            is_arena = cgutils.is_null(builder, region)
            base = builder.select(is_arena, arena, _word(builder, bases, region))
            address = builder.add(base, builder.and_(place, _WORD((1 << REGION_SHIFT) - 1)))
            array = context.make_array(kind)(context, builder)
            shape, strides = ([next(facts) for _ in range(kind.ndim)] for _ in range(2))
            size = _WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
            data = builder.inttoptr(address, array.data.type)
            populate_array(array, data, shape, strides, size, meminfo=None)
            return array._getvalue()

        return _call(context, builder, next(facts), result, kinds, list(map(argument, kinds)))

    call = intrinsic(lambda _, row, bases, arena: (types.boolean(*_PLACES), emit))

    def adapter(row: int, bases: int, arena: int) -> Any:
        return call(row, bases, arena)

    return kernel(adapter)
