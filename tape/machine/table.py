"""The loop behind `tape.compile`: it calls one kernel after another, with no Python in between.

A row of its table is the address of a *descriptor*, and then one word for each array. That word
holds a region's number above `_SHIFT` and a byte offset below it. Region 0 is the arena, and
`bases` has the others' addresses. The descriptor holds all else, and is shared by like calls: the
address of an adapter for the kernel's parameters, the row's length, the address of the kernel, and
each array's shape and strides or each number's value.

So any kernel is an instruction, and a program compiles only those that it uses. A kernel that
returns False stops the run.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from tape.kernels import Array
from tape.kernels.jit import Kernel, addresses, inlined, kernel
from tape.kernels.jit.addresses import Parameter
from tape.kernels.jit.codegen import INT64, Memory, Pointer, Scalar, intrinsic
from tape.machine.memory import View, dense_strides

_SHIFT = 40


def word(x: View) -> int:
    return x.buffer.region << _SHIFT | x.offset


def descriptor(function: Kernel, arguments: Sequence[View | int], layout: str) -> Array:
    parameters, facts, length = [], [], 1
    for x in arguments:
        if isinstance(x, View):
            parameters.append(Parameter(x.dtype, len(x.shape), layout))
            strides = x.strides if layout == "A" else dense_strides(x.shape)
            facts += [*x.shape, *[stride * x.dtype.itemsize for stride in strides]]
            length += 1
        else:
            parameters.append(Parameter(np.result_type(x)))
            facts.append(bool(x) if isinstance(x, np.bool_) else operator.index(x))
    adapter, compiled = _compiled(function, tuple(parameters))
    return np.array([adapter, length, compiled, *facts], np.int64)


@functools.cache
def _compiled(function: Kernel, parameters: tuple[Parameter, ...]) -> tuple[int, int]:
    """The addresses of the adapter and of the kernel."""
    compiled, result = addresses.address_of(function, parameters)
    return addresses.address_of(_adapter(parameters, result), [Parameter(INT64)] * 3)[0], compiled


@functools.cache
def _adapter(parameters: tuple[Parameter, ...], result: object) -> Kernel:
    """The kernel that calls any with these parameters on a row's arguments."""

    @intrinsic
    def call_on_row(row: Scalar, bases: Scalar, arena: Scalar) -> Scalar:
        places = _words(row)
        facts = _words(next(places), 2)

        def argument(form: Parameter) -> Scalar | Memory:
            if not form.layout:
                return next(facts).cast(form.dtype)
            start = locate(next(places), bases, arena)
            shape, strides = ([next(facts) for _ in range(form.ndim)] for _ in range(2))
            return addresses.strided_at(start, form, shape, strides)

        return addresses.call(next(facts), list(map(argument, parameters)), result)

    def adapter(row: int, bases: int, arena: int) -> object:
        return call_on_row(row, bases, arena)

    return kernel(adapter)


def _words(start: Scalar, first: int = 0) -> Iterator[Scalar]:
    return (Pointer.at(start, INT64).after(i).read() for i in itertools.count(first))


@intrinsic
def locate(place: Scalar, bases: Scalar, arena: Scalar) -> Scalar:
    """The address that a word of the table stands for, given those of the bases and the arena."""
    region = place >> _SHIFT
    base = (region == 0).select(arena, Pointer.at(bases, INT64).after(region).read())
    return base + (place & (1 << _SHIFT) - 1)


@intrinsic
def _step(row: Scalar, bases: Scalar, arena: Scalar) -> Scalar:
    """Run the row at this address. Return its length, or 0 if it failed."""
    facts = _words(next(_words(row)))
    return addresses.call(next(facts), (row, bases, arena)).select(next(facts), 0)


@inlined
def run_rows(first: int, last: int, bases: Array, arena: int) -> int:
    """Run the rows between two addresses. Return 0, or the address of one that failed."""
    while first < last:
        length = _step(first, bases.ctypes.data, arena)
        if length == 0:
            return first
        first += 8 * length
    return 0


@kernel
def run(first: int, last: int, bases: Array, arena: Array) -> int:
    return run_rows(first, last, bases, arena.ctypes.data)


@kernel
def repeat(first: int, last: int, bases: Array, arena: Array, steps: Array, count: int) -> int:
    """`run` again and again, moving each region by its step. Return how many runs succeeded."""
    for done in range(count):
        if run_rows(first, last, bases, arena.ctypes.data):
            return done
        for region in range(len(bases)):
            bases[region] += steps[region]
    return count


@kernel
def address(x: Array) -> int:
    """Several times as quick as NumPy's `x.ctypes.data`."""
    return x.ctypes.data
