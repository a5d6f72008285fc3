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
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.np.arrayobj import populate_array

from tape.kernels import Array
from tape.kernels.jit import kernel
from tape.kernels.vector import intrinsic

REGION_SHIFT = 40
_WORD = ir.IntType(64)
_WORDS = _WORD.as_pointer()
_ADAPTER = ir.FunctionType(_WORD, [_WORDS, _WORDS, _WORD])  # row, bases, arena → succeeded


def _word(builder: Any, words: Any, position: int) -> Any:
    return builder.load(builder.gep(words, [_WORD(position)]))


@intrinsic
def _step(_: Any, row: Any, bases: Any, arena: Any) -> Any:
    """Run the row at this address. Return its length, or 0 if it failed."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.inttoptr(args[0], _WORDS)
        descriptor = builder.inttoptr(builder.load(words), _WORDS)
        adapter = builder.inttoptr(builder.load(descriptor), _ADAPTER.as_pointer())
        succeeded = builder.call(adapter, [words, builder.inttoptr(args[1], _WORDS), args[2]])
        return builder.mul(succeeded, _word(builder, descriptor, 1))

    return types.int64(types.int64, types.int64, types.int64), emit


@kernel
def run(table: Array, bases: Array, arena: Array, first: int, last: int) -> int:
    """Run the rows between two positions in the table. Return −1, or where one failed."""
    while first < last:
        length = _step(table[first:].ctypes.data, bases.ctypes.data, arena.ctypes.data)
        if length == 0:
            return first
        first += length
    return -1


@functools.cache
def addresses(function: Any, signature: tuple[Any, ...]) -> tuple[int, int]:
    """Of the adapter and of the kernel, which is compiled for these types."""
    function.compile(signature)
    compiled = function.overloads[signature]
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return _adapter(signature, compiled.signature.return_type)[0], address


@functools.cache
@global_compiler_lock  # type: ignore[untyped-decorator]
def _adapter(signature: tuple[Any, ...], result: Any) -> tuple[int, Any]:
    """The address of code that calls a kernel on a row's arguments, and what keeps it alive."""
    context = cpu_target.target_context.subtarget(enable_nrt=False)
    library = context.codegen().create_library("adapter")
    module = library.create_ir_module("adapter")
    function = ir.Function(module, _ADAPTER, f"tape_adapter_{id(library)}")
    builder = ir.IRBuilder(function.append_basic_block())
    row, bases, arena = function.args
    descriptor = builder.inttoptr(builder.load(row), _WORDS)
    places = (_word(builder, row, i) for i in range(1, len(signature) + 1))
    facts = (_word(builder, descriptor, i) for i in range(2, 1 << 16))
    kind = context.call_conv.get_function_type(result, signature)
    callee = builder.inttoptr(next(facts), kind.as_pointer())

    def argument(kind: Any) -> Any:
        if not isinstance(kind, types.Array):
            return builder.trunc(next(facts), context.get_value_type(kind))
        place = next(places)
        region = builder.lshr(place, _WORD(REGION_SHIFT))
        base = builder.load(builder.gep(bases, [region]))
        base = builder.select(cgutils.is_null(builder, region), arena, base)
        address = builder.add(base, builder.and_(place, _WORD((1 << REGION_SHIFT) - 1)))
        array = context.make_array(kind)(context, builder)
        shape, strides = ([next(facts) for _ in range(kind.ndim)] for _ in range(2))
        size = _WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
        populate_array(
            array, builder.inttoptr(address, array.data.type), shape, strides, size, None
        )
        return array._getvalue()

    arguments = list(map(argument, signature))
    status, value = context.call_conv.call_function(builder, callee, result, signature, arguments)
    succeeded = builder.and_(status.is_ok, value) if result == types.boolean else status.is_ok
    builder.ret(builder.zext(succeeded, _WORD))
    library.add_ir_module(module)
    library.finalize()
    return library.get_pointer_to_function(function.name), library
