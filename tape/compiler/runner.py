"""Running a recording: as a whole step, as one entry of a graph, or as a lazy graph's log."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from tape.compiler.recorder import reached
from tape.compiler.recording import Recording, Use
from tape.core import Tape, Tensor, gradients
from tape.graph import Graph
from tape.kernels import Array
from tape.machine import Plan, Regions, Stage
from tape.tracing import primitives
from tape.tracing.program import Node

FINISHED = Tape(record=False)  # whose results are constants to any graph
FORWARD, BACKWARD = 0, 1
_write_flag: Any = struct.Struct("?").pack_into


class Runner:
    """A whole step has one arena for all its calls. Any other call gets its own, for backward."""

    def __init__(self, found: Recording, tensor_args: Sequence[int]) -> None:
        inputs, count = found.inputs, len(found.wanted)
        shares = [(source, x, share) for source, x in inputs.items() for share in x.shares]
        totals = {source: x for source, x in inputs.items() if x.total}
        handed_on = [node for *_, share in shares for node in share.nodes]
        stages = [Stage("forward", found.forward, found.outputs)]
        if shares or totals or found.gradients:
            stages.append(
                Stage("backward", found.backward, [*handed_on, *found.gradients.values()])
            )
        pointed = {source: x.value for source, x in inputs.items() if x.in_place}
        updates: Any = [x.total[::-1] for x in inputs.values() if x.total]
        regions = [*pointed.values(), *[before for _, before in updates]]
        self._unread = {id(x) for x in only_looked_up(found) if type(x) is not int}
        plan = self._plan = Plan(
            stages, regions, updates, found.use is not Use.STEP, merges=found.use is not Use.LOG
        )
        self._has_backward, self._regions = len(stages) > 1, plan.regions
        self._may_draw = plan.has_python(FORWARD), plan.has_python(BACKWARD)
        self._arena = plan.new_arena() if found.use is Use.STEP else None
        self._bindings = [(source, plan.region[x]) for source, x in pointed.items()]
        self._moving, self._state, self._renewals = self._bindings, found.guard.early, -1
        self._receivers = [
            (source, plan.region[x.total[0]], x.value.shape, x.value.dtype, x.reach)  # type: ignore[index]
            for source, x in totals.items()
        ]
        self._closed_over = tuple(source for source in inputs if type(source) is not int)
        self._tensor_args = tensor_args
        self._feeds = [
            (view, at, at in tensor_args)
            for at, x in inputs.items()
            if not x.in_place and (view := self._viewer(x.value))
        ]
        self._seeds: list[Any] = [seed and self._viewer(seed) for seed in found.seeds]
        self._flags = [(mask, plan.place(x)) for mask, x in found.flags.items() if plan.viewer(x)]
        self._tensors = list(map(self._viewer, found.outputs[:count]))
        self._arrays = list(map(self._viewer, found.outputs[count:]))
        self._shares: list[Any] = [
            (source, x.reach, add, *map(self._viewer, nodes), None)[:5]
            for source, x, (add, nodes) in shares
        ]
        self.gradients = {at: self._viewer(node) for at, node in found.gradients.items()}
        self._found = found
        found.forget_nodes()

    def _viewer(self, node: Node) -> Any:
        viewer = self._plan.viewer(node)
        if viewer is None or self._arena is None:
            return viewer
        view = viewer(self._arena)
        return lambda _: view

    def forward(self, args: Sequence[Any], g: Any) -> tuple[list[Array], Array, Regions]:
        """The values of the tensors that it returns, and its memory. It draws from g."""
        regions = self._regions
        bindings = self._bindings
        if self._renewals == (renewals := self._state.renewals):  # the guard has seen the rest
            bindings = self._moving
        for source, region in bindings:
            array = (args[source] if type(source) is int else source).array
            if array is not regions.arrays[region]:
                if regions is self._regions:  # which an earlier call's closure may need as it is
                    regions = regions.copy()
                regions.point(region, np.asarray(array, order="C"))  # a copy is made at each call
        if self._renewals != renewals:
            self._moving = [(x, at) for x, at in bindings if type(x) is int or _is_strided(x)]
        self._regions, self._renewals = regions, renewals
        arena = self._plan.new_arena() if self._arena is None else self._arena
        for view, position, is_tensor in self._feeds:
            view(arena)[...] = args[position].array if is_tensor else args[position]
        if self._may_draw[FORWARD]:
            self._drawing(FORWARD, arena, regions, g)
        else:
            self._plan.run(FORWARD, arena, regions)
        return [view(arena).copy() for view in self._tensors], arena, regions

    def run(self, args: list[Any], g: Graph) -> Any:
        """What the function returns. No gradient has changed if the forward pass raises."""
        values, arena, regions = self.forward(args, g)
        arrays = self._arrays and [view(arena).copy() for view in self._arrays]
        if self._arena is None:
            return self._found.rebuilt(self._record(g, args, values, arena, regions), arrays, args)
        if self._has_backward:
            with gradients.lock:
                self.backward(args, (), -1, arena, regions, g)
        return self._found.rebuilt(list(map(FINISHED.wrap, values)), arrays)

    def _record(
        self, g: Graph, args: list[Any], values: list[Array], arena: Array, regions: Regions
    ) -> Sequence[Tensor]:
        found = self._found
        source = Graph(record=False, rng=g.rng) if self._may_draw[BACKWARD] else None  # no cycle

        def backward(*dys: Array) -> None:
            if found.guard.late.labels:
                found.guard.require_late(found.name)
            self.backward(args, dys, reached(ys), arena, regions, source)

        if self._unread:
            backward.unread = self._unread  # type: ignore[attr-defined]
        inputs = (*[args[i] for i in self._tensor_args], *self._closed_over)
        ys = g.record(found.name, tuple(values), inputs, backward)
        if False in found.wanted:
            for y, wanted in zip(ys, found.wanted, strict=True):
                y.requires_grad = wanted
        return ys

    def backward(
        self, args: Sequence[Any], dys: Sequence[Any], mask: int, arena: Array, regions: Regions,
        g: Any = None,
    ) -> None:  # fmt: skip
        """From the gradients of the outputs. `mask` has a bit for each that has been reached."""
        if not self._has_backward:
            return
        for seed, dy in zip(self._seeds, dys, strict=False):
            if seed:
                seed(arena)[...] = dy
        for bits, offset in self._flags:
            _write_flag(arena, offset, bits & mask)
        for source, region, shape, dtype, reach in self._receivers:
            x, known = args[source] if type(source) is int else source, regions.arrays[region]
            is_due = reach & mask and x.requires_grad  # it may have been frozen since
            grad = x.grad_buffer(known) if is_due else np.zeros(shape, dtype)
            if grad is not known:
                if grad.shape != shape or grad.dtype != dtype:
                    raise RuntimeError(
                        "backward: a tensor changed shape or dtype after it was used"
                    )
                regions.point(region, grad)
        if self._may_draw[BACKWARD]:
            self._drawing(BACKWARD, arena, regions, g)
        else:
            self._plan.run(BACKWARD, arena, regions)
        for source, reach, add, first, second in self._shares:
            x = args[source] if type(source) is int else source
            if reach & mask and second is None:
                x.accumulate(first(arena))
            elif reach & mask:
                add(x, first(arena), second(arena))

    def _drawing(self, stage: int, arena: Array, regions: Regions, g: Any) -> None:
        try:
            self._found.random.append(g)
            self._plan.run(stage, arena, regions)
        finally:
            self._found.random.clear()

    def __str__(self) -> str:
        return f"{len(self._bindings)} tensors, {self._plan}"


def _is_strided(x: Tensor) -> bool:
    return not np.asarray(x.array).flags.c_contiguous


def only_looked_up(found: Recording) -> list[Any]:
    """The sources from which rows are copied, and whose values backward never needs."""
    read = {
        x
        for node in (*found.forward, *found.backward)
        for x in node.inputs
        if node.primitive is not primitives.index or len(node.inputs) == 1
    }
    read.update(x for node in found.backward for x in node.inputs)
    read.update(node for x in found.inputs.values() for one in x.shares for node in one.nodes)
    return [source for source, x in found.inputs.items() if x.value not in read]
