"""Running a recorded function, as a whole step or as one entry of a graph."""

from __future__ import annotations

from typing import Any

import numpy as np

from tape.core import Tape, Tensor, gradients
from tape.graph import Graph
from tape.kernels import Array
from tape.machine import Plan, Regions, Stage
from tape.tracing.program import Node
from tape.transforms.recorded import Recorded, Use

FINISHED = Tape(record=False)  # whose results are constants to any graph
FORWARD, BACKWARD = 0, 1


class Runner:
    """A whole step has one arena for all its calls. Each entry gets its own, for its closure."""

    def __init__(self, found: Recorded, args: list[Any]) -> None:
        stages = [Stage("forward", found.forward, [*found.outputs, *found.kept.values()])]
        if found.shares or found.totals:
            handed_on = [node for share in found.shares for node in share.nodes]
            stages.append(Stage("backward", found.backward, handed_on))
        pointed = [*found.leaves.values(), *[before for before, _ in found.totals.values()]]
        updates = [(after, before) for before, after in found.totals.values()]
        plan = self._plan = Plan(stages, pointed, updates, repeatable=found.use is Use.ENTRY)
        self._has_backward, self._regions = len(stages) > 1, plan.regions
        self._arena = plan.new_arena() if found.use is Use.STEP else None
        self._bindings = [
            (s, plan.region[x], x.shape, x.dtype, (args[s] if type(s) is int else s).requires_grad)
            for s, x in found.leaves.items()
        ]
        self._receivers = [
            (s, plan.region[x], x.shape, x.dtype) for s, (x, _) in found.totals.items()
        ]
        self._closed_over = tuple(source for source in found.leaves if type(source) is not int)
        self._tensor_args = [i for i, x in enumerate(args) if isinstance(x, Tensor)]
        feeds = [(self._viewer(x), i, i in self._tensor_args) for i, x in found.fed.items()]
        self._feeds = [feed for feed in feeds if feed[0]]
        self._seeds: list[Any] = [seed and self._viewer(seed) for seed in found.seeds]
        self._tensors, self._arrays = (
            list(map(self._viewer, found.outputs[part]))
            for part in (slice(len(found.wanted)), slice(len(found.wanted), None))
        )
        self._shares: list[Any] = [
            (s, add, *map(self._viewer, xs), None)[:4] for s, add, xs in found.shares
        ]
        self._kept = [(x, self._viewer(node)) for x, node in found.kept.items()]
        self._found = found
        found.forget_nodes()

    def _viewer(self, node: Node) -> Any:
        viewer = self._plan.viewer(node)
        if viewer is None or self._arena is None:
            return viewer
        view = viewer(self._arena)
        return lambda _: view

    def bind(self, args: list[Any]) -> bool:
        """Find the leaves' data. False means that one has changed too much for this plan."""
        regions = self._regions
        for source, region, shape, dtype, requires_grad in self._bindings:
            tensor: Any = args[source] if type(source) is int else source
            if tensor.requires_grad != requires_grad:
                return False
            if (data := tensor.data) is not regions.arrays[region]:
                if data.shape != shape or data.dtype != dtype:
                    return False
                if regions is self._regions:  # which an earlier call's closure may need as it is
                    regions = regions.copy()
                regions.point(region, np.asarray(data, order="C"))  # a copy is made at each call
        self._regions = regions
        return True

    def run(self, args: list[Any], g: Graph) -> Any:
        """Forward, drawing from g's generator. No gradient has changed if that raises."""
        found, regions = self._found, self._regions
        arena = self._plan.new_arena() if self._arena is None else self._arena
        for view, position, is_tensor in self._feeds:
            view(arena)[...] = args[position].data if is_tensor else args[position]
        found.random.append(g)
        try:
            self._plan.run(FORWARD, arena, regions)
        finally:
            found.random.clear()
        while self._kept:
            x, view = self._kept.pop()
            x.data, x.total, x.products = view(arena).copy(), None, ()
        arrays = self._arrays and [view(arena).copy() for view in self._arrays]
        if self._arena is None:
            return found.rebuilt(self._record(g, args, arena, regions), arrays)
        ys = [FINISHED.wrap(view(arena).copy()) for view in self._tensors]
        if self._has_backward:
            with gradients.lock:
                self._run_backward(args, arena, regions)
        return found.rebuilt(ys, arrays)

    def _record(self, g: Graph, args: list[Any], arena: Array, regions: Regions) -> list[Tensor]:
        def backward(*dys: Array) -> None:
            for seed, dy in zip(self._seeds, dys, strict=True):
                if seed:
                    seed(arena)[...] = dy
            if self._has_backward:
                self._run_backward(args, arena, regions)

        inputs = (*[args[i] for i in self._tensor_args], *self._closed_over)
        values = tuple([view(arena).copy() for view in self._tensors])
        ys = list(g.record(self._found.name, values, inputs, backward))
        if False in self._found.wanted:
            for y, wanted in zip(ys, self._found.wanted, strict=True):
                y.requires_grad = wanted
        return ys

    def _run_backward(self, args: list[Any], arena: Array, regions: Regions) -> None:
        for source, region, shape, dtype in self._receivers:
            known = regions.arrays[region]
            grad = gradients.receiving(args[source] if type(source) is int else source, known)
            if grad is not known:
                if grad.shape != shape or grad.dtype != dtype:
                    raise RuntimeError(
                        "backward: a tensor changed shape or dtype after it was used"
                    )
                regions.point(region, grad)
        self._plan.run(BACKWARD, arena, regions)
        for source, add, first, second in self._shares:
            x = args[source] if type(source) is int else source
            if second is None:
                x.accumulate(first(arena))
            else:
                add(x, first(arena), second(arena))

    def __str__(self) -> str:
        return f"{len(self._bindings)} tensors, {self._plan}"
