"""A recorded function with its plan: what goes in at each call, and what comes out."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tape import trees
from tape.core import Tape, Tensor, gradients, validation
from tape.graph import Graph
from tape.kernels import Array
from tape.machine import Plan, Regions, Stage
from tape.ops.selection import padding_row, set_padding_row
from tape.tracing import Traced
from tape.tracing.program import Node
from tape.transforms.recording import CompileError, Leaf, Recorder

FINISHED = Tape(record=False)  # whose results are constants to any graph
FORWARD, BACKWARD = 0, 1


class _Binding(NamedTuple):
    """A leaf that a plan uses where it lies, and what the plan takes it to be."""

    source: Tensor | int  # a tensor that the function closes over, or an argument's position
    region: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    requires_grad: bool


def loss_in(result: Any, name: str) -> Tensor:
    """What a function that runs backward must return first."""
    loss = result[0] if isinstance(result, tuple | list) and result else result
    if not isinstance(loss, Tensor) or loss.size != 1:
        found = f"shape {loss.shape}" if isinstance(loss, Tensor) else type(loss).__name__
        raise CompileError(
            f"tape.compile: {name} must return a scalar loss, or a tuple that starts "
            f"with one, not {found}. For inference, pass backward=False"
        )
    return loss


class Recording:
    """Records `fn(g, *arguments)`, and runs for any arguments of the same shapes and dtypes.

    `caller` is the graph that it is to be one entry of. Without one, a run is a whole step:
    forward, and backward at once from the loss.
    """

    def __init__(
        self, g: Recorder, fn: Callable[..., Any], name: str, args: list[Any], caller: Graph | None
    ) -> None:
        self._name, self._random = name, g.random
        stand_ins = [_stand_in(g, x, caller or FINISHED) for x in args]
        fed = {
            i: g.program.node(g.data_of(x)) for i, x in enumerate(stand_ins) if type(x) is not Leaf
        }
        with g.guarding_data():
            with g:
                result = fn(g, stand_ins)
            with g.ops.inside():
                forward = self._note_results(g, result)
                count = len(g.program.nodes)
                seeds = self._trace_backward(g, result, caller is None)
                leaves: dict[Any, Leaf] = {i: x for i, x in enumerate(stand_ins) if i not in fed}
                leaves |= g.closed_over
                shares = self._shares(g, leaves, {i: stand_ins[i] for i in fed}, caller is None)
                data = {source: g.program.node(x.data) for source, x in leaves.items()}
        before = {
            s: x.earlier_gradient.value for s, x in leaves.items() if x.earlier_gradient is not None
        }
        updates = {g.program.node(leaves[source].total): node for source, node in before.items()}
        g.finish()
        del result, stand_ins, leaves
        g.closed_over.clear()

        # A result that the function has kept, as in `self.h = h`, gets the first run's values.
        kept = {x: g.data_of(x).value for x in (ref() for ref in g.results) if x is not None}
        nodes = g.program.nodes
        stages = [Stage("forward", nodes[:count], [*forward, *kept.values()])]
        if nodes[count:] or shares or updates:
            stages.append(Stage("backward", nodes[count:], [x for _, _, xs in shares for x in xs]))
        pointed = [*data.values(), *before.values()]
        plan = self._plan = Plan(stages, pointed, updates, repeatable=caller is not None)
        self._has_backward, self._regions = len(stages) > 1, plan.regions
        self._arena = plan.new_arena() if caller is None else None
        self._bindings = [
            _Binding(s, plan.region[x], x.shape, x.dtype, _tensor(s, args).requires_grad)
            for s, x in data.items()
        ]
        self._receivers = [(s, plan.region[x], x.shape, x.dtype) for s, x in before.items()]
        self._closed_over = tuple(source for source in data if isinstance(source, Tensor))
        self._tensor_args = [i for i, x in enumerate(args) if isinstance(x, Tensor)]
        self._feeds = [
            (v, i, i in self._tensor_args) for i, x in fed.items() if (v := self._viewer(x))
        ]
        self._seeds: list[Any] = [seed and self._viewer(seed) for seed in seeds]
        self._outputs = [self._viewer(node) for node in forward]
        self._passed_on = [(s, add, list(map(self._viewer, xs))) for s, add, xs in shares]
        self._kept = [(x, self._viewer(node)) for x, node in kept.items()]

    def _viewer(self, node: Node) -> Any:
        viewer = self._plan.viewer(node)
        if viewer is None or self._arena is None:
            return viewer
        view = viewer(self._arena)
        return lambda _: view

    def _note_results(self, g: Recorder, result: Any) -> list[Node]:
        """The nodes of the tensors that the function returned, and then of its arrays."""
        leaves, self._structure = trees.flatten(result)
        tensors = [g.ours(x) for x in leaves if isinstance(x, Tensor)]
        arrays = [x for x in leaves if isinstance(x, Traced)]
        self._wanted = [y.requires_grad for y in tensors]
        self._others: list[tuple[int, Any]] = []  # by position: a value, or how to read an array
        for position, x in enumerate(leaves):
            if isinstance(x, Traced):
                self._others.append((position, np.ndarray.item if x.weak else _array_or_scalar))
            elif x is None or isinstance(x, np.ndarray | np.generic | int | float | str):
                self._others.append((position, copy.copy(x)))
            elif not isinstance(x, Tensor):
                raise CompileError(
                    f"tape.compile: cannot return a {type(x).__name__}; return tensors, arrays "
                    "and numbers, in tuples, lists or dicts"
                )
        return [g.program.node(x) for x in [*[y.data for y in tensors], *arrays]]

    def _trace_backward(self, g: Recorder, result: Any, is_whole_step: bool) -> list[Node | None]:
        """Returns the input that takes each result's gradient, if it takes one."""
        seeds: list[Node | None] = []
        if is_whole_step and g.recording:
            Tape.start_backward(g, loss_in(result, self._name), None)
        elif not is_whole_step:
            for y in [g.ours(x) for x in trees.flatten(result)[0] if isinstance(x, Tensor)]:
                dy = g.program.input(y.shape, y.dtype) if y.requires_grad else None
                seeds.append(None if dy is None else dy.value)
                if dy is not None:
                    y.accumulate(dy)
        g.trace_backward()
        return seeds

    def _shares(
        self, g: Recorder, leaves: dict[Any, Leaf], fed: dict[int, Any], is_whole_step: bool
    ) -> list[tuple[Any, Callable[..., None], list[Node]]]:
        """The gradients that Python hands on: to whom, how, and their nodes."""
        shares: list[Any] = [
            (i, None, [x.grad]) for i, x in fed.items() if isinstance(x, Tensor) and x.has_grad
        ]
        for source, x in leaves.items():
            if x.rows:
                shares.append((source, _add_rows, x.piled_rows()))
                x.rows = []
            if x.products and not is_whole_step:  # they wait for those of the graph's other entries
                sides = [np.concatenate(side, None) for side in zip(*x.products, strict=True)]
                if sides[0].size != x.shape[0]:
                    sides = [side.reshape(-1, n) for side, n in zip(sides, x.shape, strict=True)]
                shares.append((source, Tensor.accumulate_product, sides))
            elif x.products:
                _ = x.grad
        return [(source, add, list(map(g.program.node, xs))) for source, add, xs in shares]

    def bind(self, args: list[Any]) -> bool:
        """Find the leaves' data. False means that one has changed too much for this plan."""
        regions = self._regions
        for source, region, shape, dtype, requires_grad in self._bindings:
            tensor: Any = args[source] if type(source) is int else source
            data = tensor.data
            if tensor.requires_grad != requires_grad:
                return False
            if data is not regions.arrays[region]:  # a copy made here is made again at each call
                if data.shape != shape or data.dtype != dtype:
                    return False
                if regions is self._regions:  # which an earlier call's closure may need as it is
                    regions = regions.copy()
                regions.point(region, np.asarray(data, order="C"))
        self._regions = regions
        return True

    def run(self, args: list[Any], g: Graph) -> Any:
        """Forward, drawing from g's generator. No gradient has changed if that raises."""
        arena, regions = self._arena, self._regions
        if is_entry := arena is None:
            arena = self._plan.new_arena()
        assert arena is not None
        for view, position, is_tensor in self._feeds:
            view(arena)[...] = args[position].data if is_tensor else args[position]
        self._random.append(g)
        try:
            self._plan.run(FORWARD, arena, regions)
        finally:
            self._random.clear()
        while self._kept:
            x, view = self._kept.pop()
            x.data, x.total, x.products = view(arena).copy(), None, ()
        values = [view(arena).copy() for view in self._outputs]
        count = len(self._wanted)
        if is_entry:
            ys = list(self._record(g, tuple(values[:count]), args, arena, regions))
        else:
            ys = [FINISHED.wrap(value) for value in values[:count]]
            if self._has_backward:
                _exclusively(self, args, arena, regions)
        for position, x in self._others:
            ys.insert(position, x(values.pop(count)) if callable(x) else copy.copy(x))
        return trees.rebuild(self._structure, iter(ys))

    def _record(
        self, g: Graph, values: tuple[Array, ...], args: list[Any], arena: Array, regions: Regions
    ) -> tuple[Tensor, ...]:
        def backward(*dys: Array) -> None:
            for seed, dy in zip(self._seeds, dys, strict=True):
                if seed:
                    seed(arena)[...] = dy
            if self._has_backward:
                self._run_backward(args, arena, regions)

        inputs = (*[args[i] for i in self._tensor_args], *self._closed_over)
        ys = g.record(self._name, values, inputs, backward)
        if False in self._wanted:
            for y, wanted in zip(ys, self._wanted, strict=True):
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
        for source, add, views in self._passed_on:
            x = args[source] if type(source) is int else source
            if len(views) == 1:
                x.accumulate(views[0](arena))
            else:
                add(x, views[0](arena), views[1](arena))

    def __str__(self) -> str:
        return f"{len(self._bindings)} tensors, {self._plan}"


_exclusively = gradients.exclusive(Recording._run_backward)


def _stand_in(g: Recorder, x: Any, caller: Tape) -> Any:
    """What the function gets in place of one of its arguments."""
    if isinstance(x, Tensor):
        wanted = validation.wants_gradient(caller, x) and g.recording
        y = g.stand_in(x, wanted, Leaf) if wanted and x.is_leaf else g.stand_in(x, wanted)
        set_padding_row(y, padding_row(x))
        return y
    array = np.asarray(x)
    traced = g.program.input(array.shape, array.dtype)
    traced.weak, traced.writable = type(x) in (bool, int, float), False
    return traced


def _tensor(source: Any, args: list[Any]) -> Tensor:
    return args[source] if type(source) is int else source  # type: ignore[no-any-return]


def _add_rows(x: Tensor, ids: Array, rows: Array) -> None:
    x.accumulate(rows, at=ids)


def _array_or_scalar(array: Array) -> Any:
    return array[()]
