"""A program with addresses: the layout of its arena, and its tables of instructions."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tape.kernels import Array, vector
from tape.kernels.jit.addresses import address
from tape.kernels.jit.codegen import FLOAT32, FLOAT64
from tape.machine import memory, passes, strips, table
from tape.machine.emitting import Call
from tape.machine.lowering import Lowering
from tape.machine.memory import ARENA, CONSTANTS, Buffer, View
from tape.machine.table import Table
from tape.tracing.program import INPUT, Node

_LISTED = 12  # calls of each stage that a description shows


class Stage(NamedTuple):
    """A part of a program that runs in one go, and the values that Python then reads."""

    name: str
    nodes: list[Node]
    outputs: list[Node]
    located: Sequence[Node] = ()  # outputs that need not be in the arena


class Regions:
    """The memory that a plan uses besides its arena."""

    __slots__ = ("arrays", "bases")

    def __init__(self, arrays: list[Any], bases: Array) -> None:
        self.arrays, self.bases = arrays, bases  # the first keeps alive what the second points to

    @staticmethod
    def with_constants(constants: list[tuple[Buffer, Array]], others: int) -> Regions:
        end = max([buffer.offset + buffer.size for buffer, _ in constants], default=0)
        regions = Regions([None] * (count := CONSTANTS + 1 + others), np.zeros(count, np.intp))
        regions.point(CONSTANTS, memory := np.zeros(end, np.uint8))
        for buffer, array in constants:
            np.ndarray(array.shape, array.dtype, memory, buffer.offset)[...] = array
        return regions

    def copy(self) -> Regions:
        return Regions(self.arrays.copy(), self.bases.copy())

    def point(self, region: int, array: Array) -> None:
        """`array` must be C-contiguous, and have the form of the region's node."""
        self.arrays[region], self.bases[region] = array, address(array)


class Plan:
    """Runs a program's stages. Python copies the inputs into an arena, and the outputs out of it.

    The inputs in `pointed` are read where they lie, each as a region. `updates` pair a node with
    the region that the last stage writes it into. If `repeatable`, a stage spoils no value of an
    earlier one, and so may run again. The body of a loop names the regions that are `fixed` while
    it is repeated: what is packed from those is packed in a stage before all others. What no
    later stage needs goes into the region `scratch`, if there is one, and not into the arena.
    It `merges` small products, unless that has been done. So many threads share its large calls.
    """

    def __init__(
        self, stages: Sequence[Stage], pointed: Sequence[Node], updates: list[tuple[Node, Node]],
        repeatable: bool = False, fixed: Sequence[Node] | None = None,
        scratch: Node | None = None, merges: bool = True, thread_count: int = 1,
    ) -> None:  # fmt: skip
        nodes = [node for stage in stages for node in stage.nodes]
        results = [node for stage in stages for node in (*stage.outputs, *stage.located)]
        results += [node for node, _ in updates]
        needed = passes.needed(nodes, results)
        orders = [[x for x in stage.nodes if x in needed] for stage in stages]
        orders = list(map(passes.merge_products, orders)) if merges else orders
        self.region = {node: i for i, node in enumerate(pointed, CONSTANTS + 1)}
        given = {x: View.like(x, self.region.get(x, ARENA)) for x in nodes if x.primitive is INPUT}
        lasting = [*results, *given.keys() - {target for _, target in updates}]
        until = _last_reads(orders, repeatable) | dict.fromkeys(lasting, math.inf)

        lowering = Lowering(
            [x for order in orders for x in order], until, given, fixed or (), thread_count
        )
        for node, target in updates:
            if target not in needed:
                lowering.compute_in(node, given[target])
        self._views = {x: view for x, view in given.items() if x in needed and x not in self.region}
        names, calls = ([], []) if fixed is None else (["once"], [lowering.once])
        for stage, order in zip(stages, orders, strict=True):
            names.append(stage.name)
            calls.append(lowering.calls)
            for node in order:
                lowering.lower(node)
            self._views |= {x: lowering.keep(x) for x in stage.outputs}
            self._views |= {x: lowering.dense(x) for x in stage.located if x not in self._views}
            if stage is stages[-1]:
                lowering.write_back([(node, given[target]) for node, target in updates])
            lowering.calls = []

        pinned = [view.buffer for view in self._views.values()]
        calls = strips.fused(calls, set(pinned), thread_count)
        self._lay_out(calls, pinned, repeatable or fixed is not None, scratch)
        self.regions = Regions.with_constants(lowering.constants, len(pointed))
        self._steps = [list(_steps(stage)) for stage in calls]
        lines = [line for pair in zip(names, calls, strict=True) for line in _described(*pair)]
        self._description = "\n".join([f"an arena of {self.size / 1000:,.1f} kB", *lines])
        self._dtype = FLOAT64 if any(x.dtype == FLOAT64 for x in self._views.values()) else FLOAT32

    def _lay_out(
        self, calls: list[list[Call]], pinned: list[Buffer], repeatable: bool, scratch: Node | None
    ) -> None:
        steps = [[x.buffer for x in call.views] for stage in calls for call in stage]
        if repeatable:
            used = (dict.fromkeys(x.buffer for call in one for x in call.views) for one in calls)
            pinned += [x for x, stages in Counter(itertools.chain(*used)).items() if stages > 1]
        pinned += [x for step in steps for x in step if x.pinned]
        for buffer in pinned:
            buffer.pinned = True
        self.size = self.scratch_size = memory.place(steps, pinned)
        if scratch:  # the pinned buffers come first
            self.size = max([x.offset + x.size for x in pinned if x.region == ARENA], default=0)
            for x in itertools.chain(*steps):
                if x.region == ARENA and not x.pinned:
                    x.region = self.region[scratch]

    def new_arena(self) -> Array:
        arena = np.empty((self.size + vector.BYTES) // self._dtype.itemsize, self._dtype)
        if self.size > 1 << 16:  # start on a cache line, where that repays finding one
            arena = arena[-address(arena) % vector.BYTES // arena.itemsize :]
        return arena

    def viewer(self, node: Node) -> Callable[[Array], Array] | None:
        """How to find an input or an output in an arena. None is for an input that is not used."""
        if (view := self._views.get(node)) is None:
            return None
        if len(view.shape) != 1 or view.dtype != self._dtype:
            strides = tuple(stride * view.dtype.itemsize for stride in view.strides)
            return lambda arena: np.ndarray(view.shape, view.dtype, arena, view.offset, strides)
        start = view.offset // view.dtype.itemsize  # a slice is quicker
        return operator.itemgetter(slice(start, start + view.size))

    def place(self, node: Node) -> int:
        """Of an output, as in the table. In the arena, that is its offset."""
        return table.word(self._views[node])

    def has_python(self, stage: int) -> bool:
        return stage < len(self._steps) and Call in map(type, self._steps[stage])

    def bounds(self, stage: int) -> tuple[int, int]:
        """Of the table of a stage that has no Python."""
        return next(((x.first, x.last) for x in self._steps[stage] if isinstance(x, Table)), (0, 0))

    def run(self, stage: int, arena: Array, regions: Regions) -> None:
        for step in self._steps[stage]:
            if isinstance(step, Call):
                step.function(*_arrays(step, arena, regions))
            elif failed := step.run(regions.bases, arena):
                if (call := step.call_at(failed)) and call.explain:
                    call.explain(*_arrays(call, arena, regions))
                raise RuntimeError("a kernel of a compiled function failed")

    def repeat(self, count: int, memory: Sequence[tuple[Array, bool]]) -> None:
        """Run a loop's body. Each region has an array, and whether its first axis is time."""
        arena, regions = self.new_arena(), self.regions.copy()
        steps = np.zeros_like(regions.bases)
        for region, (array, is_sequence) in enumerate(memory, CONSTANTS + 1):
            regions.point(region, array)
            steps[region] = array.strides[0] if is_sequence else 0
        self.run(0, arena, regions)
        done, body = 0, self._steps[1]
        if len(body) == 1 and isinstance(body[0], Table):
            done = body[0].repeat(regions.bases, arena, steps, count)
        for step in range(done, count):  # with Python between the kernels, or to raise an error
            for region, (array, is_sequence) in enumerate(memory, CONSTANTS + 1):
                regions.point(region, array[step, ...] if is_sequence else array)
            self.run(1, arena, regions)

    def __str__(self) -> str:
        return self._description


def _last_reads(stages: list[list[Node]], repeatable: bool) -> dict[Node, float]:
    """The position of the last node that reads each. A stage that may run again has no last."""
    nodes = itertools.chain(*stages)
    until: dict[Node, float] = {x: i for i, node in enumerate(nodes) for x in node.inputs}
    for own in map(set, stages[1:] if repeatable else ()):
        until |= {x: math.inf for node in own for x in node.inputs if x not in own}
    return until


def _steps(calls: list[Call]) -> Iterator[Table | Call]:
    """A table for each stretch of kernels, and Python's calls between."""
    for is_kernel, group in itertools.groupby(calls, lambda call: bool(call.layout)):
        stretch = list(group)
        yield from [Table(stretch)] if is_kernel else stretch


def _arrays(call: Call, arena: Array, regions: Regions) -> list[Array | int]:
    homes = [arena, *regions.arrays[1:]]
    return [x.array(homes[x.buffer.region]) if isinstance(x, View) else x for x in call.arguments]


def _described(stage: str, calls: list[Call]) -> Iterator[str]:
    names = [call.name if call.layout else f"{call.name} in Python" for call in calls]
    summary = ", ".join(f"{count} {name}" for name, count in Counter(names).most_common())
    yield f"{stage}: {len(calls)} instructions ({summary})"
    for name, call in zip(names[:_LISTED], calls, strict=False):
        yield f"  {name:<24}" + "  ".join(map(_spelled, call.arguments))
    if len(calls) > _LISTED:
        yield f"  ... and {len(calls) - _LISTED} more"


def _spelled(x: View | int) -> str:
    if not isinstance(x, View):
        return repr(x)
    homes = {ARENA: f"@{x.offset}", CONSTANTS: "constant"}
    return f"{homes.get(x.buffer.region, f'array{x.buffer.region - CONSTANTS - 1}')}{list(x.shape)}"
