"""The loop behind `tape.compile`: it calls one kernel after another, with no Python in between.

A row of its table is the address of a *descriptor*, and then one word for each array. That word
holds a region's number above `_SHIFT` and a byte offset below it. Region 0 is the arena, and
`bases` has the others' addresses. The descriptor holds all else, and is shared by like calls: the
address of an adapter for the kernel's parameters, the row's length, the address of the kernel, and
each array's shape and strides or each number's value.

So any kernel is an instruction, and a program compiles only those that it uses. A kernel that
returns False stops the run. A *fork* is a row that hands some smaller tables to other threads.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator

import numpy as np

from tape.kernels import Array, Shape, threads
from tape.kernels.jit import Kernel, addresses, inlined, kernel, team
from tape.kernels.jit.addresses import Parameter
from tape.kernels.jit.codegen import INT64, DType, Memory, Pointer, Scalar, intrinsic
from tape.machine.emitting import Call
from tape.machine.memory import View, dense_strides

_SHIFT = 40
_ADAPTER = (Parameter(INT64),) * 3  # the addresses of a row, the bases and the arena


def word(x: View) -> int:
    return x.buffer.region << _SHIFT | x.offset


class Table:
    """Calls of kernels, as the rows between the addresses `first` and `last`."""

    def __init__(self, calls: Iterable[Call]) -> None:
        words: list[int] = []
        self._descriptors: dict[int, Array] = {}  # by address, which alone keeps none alive
        self._fallible: dict[int, Call] = {}  # by position
        self._parts: list[Table] = []
        self._threads = 1
        for call in calls:
            if call.explain:
                self._fallible[len(words)] = call
            if call.parts:
                words.append(self._fork(call))
                continue
            forms = [x[1:4] if isinstance(x, View) else x for x in call.arguments]
            start, descriptor = _descriptor(call.function, call.layout, *forms)
            self._descriptors[start] = descriptor
            words += [start, *map(word, call.views)]
        self._words = np.array(words, np.int64)
        self.first = self._words.ctypes.data
        self.last = self.first + self._words.nbytes

    def _fork(self, call: Call) -> int:
        """Its descriptor has the board, the kernel for a part, and their count and bounds."""
        self._parts += (parts := list(map(Table, call.parts)))
        self._threads = max(self._threads, len(parts))
        fork, part = (addresses.address_of(x, _ADAPTER)[0] for x in (_fork, _run_part))
        bounds = [at for one in parts for at in (one.first, one.last)]
        descriptor = np.array(
            [fork, 1, team.board.ctypes.data, part, len(parts), *bounds], np.int64
        )
        self._descriptors[descriptor.ctypes.data] = descriptor
        return descriptor.ctypes.data

    def run(self, bases: Array, arena: Array) -> int:
        """Return 0, or the address of a row that failed."""
        if self._threads == 1:
            return _run(self.first, self.last, bases, arena)
        threads.gather(self._threads)
        return _run_with_team(self.first, self.last, bases, arena, team.board)

    def repeat(self, bases: Array, arena: Array, steps: Array, count: int) -> int:
        """`run` again and again, moving each region by its step. Return how many runs succeeded."""
        threads.gather(self._threads)
        return _repeat(self.first, self.last, bases, arena, steps, count)

    def call_at(self, row: int) -> Call | None:
        """The call at an address, if it can explain why it failed."""
        return self._fallible.get((row - self.first) // 8)


@functools.lru_cache(4096, typed=True)
def _descriptor(
    function: Kernel, layout: str, *arguments: tuple[DType, Shape, Shape] | int
) -> tuple[int, Array]:
    """And its address. An array is given by its dtype, shape and strides."""
    parameters, facts, length = [], [], 1
    for x in arguments:
        if isinstance(x, tuple):
            dtype, shape, strides = x
            parameters.append(Parameter(dtype, len(shape), layout))
            strides = strides if layout == "A" else dense_strides(shape)
            facts += [*shape, *[stride * dtype.itemsize for stride in strides]]
            length += 1
        else:
            parameters.append(Parameter(np.result_type(x)))
            facts.append(bool(x) if isinstance(x, np.bool_) else operator.index(x))
    compiled, result = addresses.address_of(function, tuple(parameters))
    adapter, _ = addresses.address_of(_adapter(tuple(parameters), result), _ADAPTER)
    descriptor = np.array([adapter, length, compiled, *facts], np.int64)
    return descriptor.ctypes.data, descriptor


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
def _run_part(bounds: int, bases: int, arena: int) -> bool:
    first, last = addresses.array_at(bounds, (2,), INT64)
    return run_rows(first, last, addresses.array_at(bases, (1,), INT64), arena) == 0


@kernel
def _fork(row: int, bases: int, arena: int) -> bool:
    """The adapter of a row whose parts threads share. The first is the caller's own."""
    start = addresses.array_at(row, (1,), INT64)[0]
    _, _, seats, part, count = addresses.array_at(start, (5,), INT64)
    board = addresses.array_at(seats, (team.SEATS + 1, 16), INT64)
    return team.share(board, count, part, start + 40, 16, bases, arena)


@kernel
def _run(first: int, last: int, bases: Array, arena: Array) -> int:
    return run_rows(first, last, bases, arena.ctypes.data)


@kernel
def _run_with_team(first: int, last: int, bases: Array, arena: Array, board: Array) -> int:
    team.want(board, 1)
    failed = run_rows(first, last, bases, arena.ctypes.data)
    team.want(board, -1)
    return failed


@kernel
def _repeat(first: int, last: int, bases: Array, arena: Array, steps: Array, count: int) -> int:
    for done in range(count):
        if run_rows(first, last, bases, arena.ctypes.data):
            return done
        for region in range(len(bases)):
            bases[region] += steps[region]
    return count
