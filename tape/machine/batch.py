"""A log of calls of routines, run in one go. `records` says what a log and a slot are."""

import ctypes
import itertools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from tape.kernels import Array, Shape, threads, workspace
from tape.kernels.jit import team
from tape.kernels.jit.addresses import address
from tape.kernels.jit.codegen import DType
from tape.kernels.vector import BYTES
from tape.machine import executor, scheduler
from tape.machine.memory import Shaped
from tape.machine.plan import Plan, Regions
from tape.machine.records import SLOT, frames_size, read
from tape.machine.routine import LARGEST

T = TypeVar("T")
_BYTE = np.dtype(np.uint8)
_MEMORY = ctypes.c_char * (1 << 40)  # all from an address on, for a view to pick from


class Batch:
    """Runs forward when it is made.

    The log uses `count` slots. `arrays` has the values of those that no call fills, C-contiguous.
    `plan_at` gives the plan of the routine at an address.
    """

    def __init__(
        self, words: Sequence[int], pool: bytes, arrays: dict[int, Array], count: int,
        plan_at: Callable[[int], Plan],
    ) -> None:  # fmt: skip
        log = self._log = np.frombuffer(struct.pack(f"{len(words)}q", *words), np.int64)
        self._pool, self._arrays, self._plan_at = np.frombuffer(pool, _BYTE), arrays, plan_at
        self._frames = _scratch(frames_size(log))
        self._start = address(self._frames)
        slots = self._slots = np.zeros(count, SLOT)
        slots["value"][list(arrays)] = [address(array) for array in arrays.values()]
        calls, edges = np.zeros(count, scheduler.CALL), np.empty((len(log), 3), np.int64)
        count, linked, groups = read(log, self._start, calls, slots, edges)
        self._calls, self._groups = calls[:count], np.zeros(groups + 1, scheduler.GROUP)
        self._order, self._ends = scheduler.schedule(self._calls, edges[:linked], self._groups)
        self._bases = np.zeros(2 * len(log), np.int64)
        self._execute(self._order, self._ends, executor.FORWARD)

    def _execute(self, order: Array, ends: Array, direction: int) -> None:
        size, work = executor.reserve(self._calls, self._groups, order, ends, direction)
        job = np.full(10, threads.part_count(work, work), np.int64)
        threads.gather(job.item(0))
        scratch = _scratch(LARGEST + size)
        self._bases[2] = address(scratch)
        tables = self._log, self._pool, self._calls, self._slots, self._groups, order, ends
        memory, done = (self._bases, scratch[LARGEST:], team.board, job), -1
        while (done := executor.execute(*tables, direction, *memory, done)) >= 0:
            self._in_python(self._calls[order[ends[-2 - done if direction else done]]], direction)
        if done == executor.FAILED:
            raise IndexError("an op on a lazy graph has computed an index that is out of range")

    def _in_python(self, call: np.void, direction: int) -> None:
        plan, start = self._plan_at(int(call["routine"])), int(call["frame"]) - self._start
        bases = self._bases[: len(plan.regions.bases)].tolist()
        regions = Regions(list(map(_MEMORY.from_address, bases)), self._bases)
        with np.errstate(all="ignore"):  # as kernels are silent
            for stage in 2 * direction, 2 * direction + 1:
                plan.run(stage, self._frames[start:].view(np.float32), regions)

    def runs(self, direction: int) -> Iterator[tuple[list[int], bool]]:
        """In a pass's order: the numbers of each run's calls, and whether it packs a matrix."""
        executor.reserve(self._calls, self._groups, self._order, self._ends, direction)
        packs = (self._groups["panels"] != 0)[self._calls["group"]].tolist()
        runs = [self._order[a:b].tolist() for a, b in itertools.pairwise(self._ends.tolist())]
        return ((run, packs[run[0]]) for run in (runs[::-1] if direction else runs))

    def used_often(self, least: int) -> list[int]:
        """The slots that more than so many calls read."""
        if len(self._calls) <= least:
            return []
        is_input = self._log >= 0
        is_input[self._calls["inputs"] - 1] = is_input[self._calls["inputs"] - 2] = False
        return np.flatnonzero(np.bincount(self._log[is_input]) > least).tolist()

    def views(self, field: str, forms: Mapping[int, Shaped]) -> list[Array]:
        """The "value" or the "grad" of outputs, by slot."""
        column = self._slots[field]
        return [
            np.ndarray(form.shape, form.dtype, self._frames, column.item(slot) - self._start)
            for slot, form in forms.items()
        ]

    def pooled(self, source: int, shape: Shape, dtype: DType) -> Array:
        return np.ndarray(shape, dtype, self._pool, ~source)

    def marked(self, field: str, things: dict[int, T]) -> dict[int, T]:
        """Those whose slots have a "maker" or a "user", or that backward last "reached"."""
        column = self._slots[field]
        return {slot: thing for slot, thing in things.items() if column.item(slot)}

    def backward(
        self, seeds: dict[int, Array], sources: list[int], gradient: Callable[[int, bool], Array],
        only: int | None = None, heavy: dict[int, int] | None = None,
    ) -> list[tuple[int, int, Array, Array]]:  # fmt: skip
        """Run all calls backward, or `only` one, from the gradients of some outputs.

        `sources` are the slots that they read and do not fill, and `gradient` gives such a slot's
        array to add to, given whether anything reaches it. Returns the shares that remain: slot,
        whether they are rows, and the bytes of two arrays. The `heavy` slots, given with their
        sizes, are added up in float64.
        """
        order, ends, slots = self._order, self._ends, self._slots
        if only is not None:
            order, ends = np.array([only], np.int64), np.arange(2, dtype=np.int64)
        executor.clear(self._log, self._calls, slots, order)
        if any(dy.nbytes != slots["unset"].item(slot) for slot, dy in seeds.items()):
            raise RuntimeError("backward: a result changed shape or dtype after it was made")
        for view, dy in zip(self.views("grad", seeds), seeds.values(), strict=True):
            view[...] = dy
        slots["reached"][sources] = slots["unset"][[*seeds, *sources]] = 0
        slots["reached"][list(seeds)] = 1
        executor.reach(self._log, self._calls, slots, order)

        flags = zip(sources, slots[["directly", "reached"]][sources].tolist(), strict=True)
        grads = {slot: gradient(slot, reached) for slot, (directly, reached) in flags if directly}
        slots["grad"][list(grads)] = [address(grad) for grad in grads.values()]
        sizes = slots["shares"][sources]
        rooms = sizes + -sizes % BYTES
        starts, memory = rooms.cumsum().reshape(rooms.shape) - rooms, _scratch(int(rooms.sum()))
        slots["shares"][sources] = starts + address(memory)
        totals = {slot: np.zeros(size) for slot, size in (heavy or {}).items()}
        for slot, total in totals.items():
            slots[["wide", "entries", "uses"]][slot] = address(total), total.size, 0
        self._execute(order, ends, executor.BACKWARD)
        for slot, total in totals.items():
            slots["wide"][slot] = 0
            if slot in grads:
                grads[slot] += total.reshape(grads[slot].shape)
        return [
            (slot, kind, *[memory[at[i] : at[i] + size[i]] for i in (2 * kind, 2 * kind + 1)])  # type: ignore[misc]
            for slot, at, size in zip(sources, starts.tolist(), sizes.tolist(), strict=True)
            for kind in range(2)
            if size[2 * kind]
        ]


def _scratch(size: int) -> Array:
    """At least so many bytes. It has one of a few sizes, so that the pool serves any log."""
    return workspace.empty((size + -size % (1 << max(size.bit_length() - 2, 0)),), _BYTE)
