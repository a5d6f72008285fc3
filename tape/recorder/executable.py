"""Running a traced function: as a whole step, as one entry of a graph, or as a lazy graph's log."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tape.core import Tape, Tensor, gradients
from tape.kernels import Array, threads
from tape.machine import Plan, Regions, Stage
from tape.plain_graph import PlainGraph
from tape.recorder.symbolic_graph import gradient_mask
from tape.recorder.traced_function import Add, Purpose, Source, TracedFunction
from tape.tracing.program import Node
from tape.tracing.trace import Shape

FINISHED = Tape(record=False)  # whose results are constants to any graph
RESHAPED = "backward: a tensor changed shape or dtype after it was used"
_FORWARD, _BACKWARD = 0, 1
_write_flag: Any = struct.Struct("?").pack_into
Viewer = Callable[[Array], Array]  # finds a value in an arena


class Executable:
    """A whole step has one arena for all its calls. Any other call gets its own, for backward.

    The values of the nodes in `kept` can be viewed once backward has run.
    """

    def __init__(self, traced: TracedFunction, kept: Sequence[Node] = ()) -> None:
        inputs, count = traced.inputs, len(traced.wanted)
        handed_on = [*[node for x in inputs.values() for node in x.handed_on], *kept]
        updates = [(x.total[1], x.total[0]) for x in inputs.values() if x.total]
        stages = [Stage("forward", traced.forward, traced.outputs)]
        if handed_on or updates:
            stages.append(Stage("backward", traced.backward, handed_on))
        pointed = {source: x.value for source, x in inputs.items() if x.in_place}
        regions = [*pointed.values(), *[before for _, before in updates]]
        is_step, merges = traced.purpose is Purpose.STEP, traced.purpose is not Purpose.LOG
        self._traced, self._unread = traced, traced.only_looked_up()
        plan = self._plan = Plan(
            stages,
            regions,
            updates,
            not is_step,
            merges=merges,
            thread_count=threads.get_num_threads(),
        )
        self._has_backward, self._regions = len(stages) > 1, plan.regions
        self._arena = plan.new_arena() if is_step else None

        # Going in: the tensors that are read where they lie, and the arguments that are copied.
        self._bindings: list[tuple[Any, int]] = [(at, plan.region[x]) for at, x in pointed.items()]
        self._moving, self._state, self._renewals = self._bindings, traced.guard.early, -1
        self._closed_over = [source for source in inputs if isinstance(source, Tensor)]
        self._feeds = [
            (self.viewer(x.value), at, at in traced.tensor_args)
            for at, x in inputs.items()
            if type(at) is int and not x.in_place and plan.viewer(x.value)
        ]
        self._seeds = [self.viewer(x) if x and plan.viewer(x) else None for x in traced.seeds]
        self._flags = [(mask, plan.place(x)) for mask, x in traced.flags.items() if plan.viewer(x)]

        # Coming out: the results, and the three ways in which a gradient is handed on.
        self._tensors = list(map(self.viewer, traced.outputs[:count]))
        self._arrays = list(map(self.viewer, traced.outputs[count:]))
        self._totals: list[tuple[Any, int, int, Shape, np.dtype[Any]]] = [
            (source, x.reach, plan.region[x.total[0]], x.value.shape, x.value.dtype)
            for source, x in inputs.items()
            if x.total
        ]
        self._gradients = [
            (at, x.reach, self.viewer(x.gradient))
            for at, x in inputs.items()
            if type(at) is int and x.gradient
        ]
        self._shares: list[tuple[Any, int, Add, Viewer, Viewer]] = [
            (source, x.reach, add, self.viewer(first), self.viewer(second))
            for source, x in inputs.items()
            for add, (first, second) in x.shares
        ]
        traced.forget_nodes()

    def viewer(self, node: Node) -> Viewer:
        viewer = self._plan.viewer(node)
        assert viewer is not None
        if self._arena is None:
            return viewer
        view = viewer(self._arena)
        return lambda _: view

    def forward(self, args: Sequence[Any]) -> tuple[list[Array], Array, Regions]:
        """The values of the tensors that it returns, and its memory."""
        regions, renewals = self._regions, self._state.renewals
        is_renewed = self._renewals != renewals  # or else the guard has seen all that do not move
        for source, region in self._bindings if is_renewed else self._moving:
            array = (args[source] if type(source) is int else source).array
            if array is not regions.arrays[region]:
                if regions is self._regions:  # which an earlier call's closure may need as it is
                    regions = regions.copy()
                regions.point(region, np.asarray(array, order="C"))  # a copy is made at each call
        if is_renewed:
            self._moving = [(x, at) for x, at in self._bindings if _may_move(x)]
        self._regions, self._renewals = regions, renewals
        arena = self._plan.new_arena() if self._arena is None else self._arena
        for view, position, is_tensor in self._feeds:
            view(arena)[...] = args[position].array if is_tensor else args[position]
        self._plan.run(_FORWARD, arena, regions)
        values = []
        for view in self._tensors:  # a comprehension would cost a call
            values.append(view(arena).copy())
        return values, arena, regions

    def run(self, args: Sequence[Any], g: PlainGraph) -> Any:
        """What the function returns. No gradient has changed if the forward pass raises."""
        traced = self._traced
        if traced.draws:
            traced.draws.rng = g.rng
        values, arena, regions = self.forward(args)
        arrays = [view(arena).copy() for view in self._arrays] if self._arrays else ()
        if self._arena is None:
            return traced.rebuilt(self._record(g, args, values, arena, regions), arrays, args)
        if self._has_backward:
            with gradients.lock:
                self.backward(args, (), -1, arena, regions)
        return traced.rebuilt(list(map(FINISHED.wrap, values)), arrays)

    def _record(
        self, g: PlainGraph, args: Sequence[Any], values: list[Array], arena: Array,
        regions: Regions,
    ) -> Sequence[Tensor]:  # fmt: skip
        traced = self._traced
        rng = g.rng if traced.draws else None  # to hold on to `g` would make a cycle

        def backward(*dys: Array) -> None:
            if traced.guard.late.places:
                traced.guard.require_late(traced.name)
            if traced.draws:
                traced.draws.rng = rng
            self.backward(args, dys, gradient_mask(ys), arena, regions)

        if self._unread:
            backward.unread = self._unread  # type: ignore[attr-defined]
        inputs = (*map(args.__getitem__, traced.tensor_args), *self._closed_over)
        ys = g.record(traced.name, tuple(values), inputs, backward)
        if False in traced.wanted:
            for y, wanted in zip(ys, traced.wanted, strict=True):
                y.requires_grad = wanted
        return ys

    def backward(
        self, args: Sequence[Tensor], dys: Sequence[Array | None], mask: int, arena: Array,
        regions: Regions,
    ) -> None:  # fmt: skip
        """From the gradients of the outputs. `mask` has a bit for each that has been reached."""
        if not self._has_backward:
            return
        for seed, dy in zip(self._seeds, dys, strict=False) if dys else ():
            if seed:
                seed(arena)[...] = dy
        for bits, offset in self._flags:
            _write_flag(arena, offset, bits & mask)
        for source, reach, region, shape, dtype in self._totals:
            x, known = args[source] if type(source) is int else source, regions.arrays[region]
            is_due = reach & mask and x.requires_grad  # it may have been frozen since
            grad = x.grad_buffer(known) if is_due else np.zeros(shape, dtype)
            if grad is not known:
                if grad.shape != shape or grad.dtype != dtype:
                    raise RuntimeError(RESHAPED)
                regions.point(region, grad)
        self._plan.run(_BACKWARD, arena, regions)
        for at, reach, view in self._gradients:
            if reach & mask:
                args[at].accumulate(view(arena))
        for source, reach, add, first, second in self._shares:
            if reach & mask:
                x = args[source] if type(source) is int else source
                add(x, first(arena), second(arena))

    def __str__(self) -> str:
        return f"{len(self._bindings)} tensors, {self._plan}"


def _may_move(source: Source) -> bool:
    """An argument may be another tensor at each call, and a strided array is copied at each."""
    return isinstance(source, int) or not np.asarray(source.array).flags.c_contiguous
