"""A function's program, forward and backward, and what its inputs and outputs stand for."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tape import trees
from tape.core import Tape, Tensor, validation
from tape.kernels import Array
from tape.ops.selection import padding_row, set_padding_row
from tape.tracing import Traced
from tape.tracing.program import Node
from tape.transforms.recording import CompileError, Leaf, Recorder

Source = Any  # an argument's position, or a tensor that the function closes over


class Use(enum.Enum):
    STEP = "a whole step: forward, and backward at once from the loss"
    ENTRY = "one entry of a graph"
    CELL = "the body of a loop over time"


class Share(NamedTuple):
    """A part of a gradient that Python hands on, as `add(tensor, *values)`."""

    source: Source
    add: Callable[..., None]
    nodes: list[Node]


def add_whole(x: Tensor, dx: Array) -> None:
    x.accumulate(dx)


def add_rows(x: Tensor, ids: Array, rows: Array) -> None:
    x.accumulate(rows, at=ids)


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


class Recorded:
    """Runs `fn(g, stand_ins)` and its closures on `g`, for arguments as `caller` would take them.

    forward, backward  the nodes of each pass
    fed                by position, the input of each argument but the leaves that want a gradient
    leaves             by source, the input of each other tensor; these are read where they lie
    outputs            the tensors that `fn` returned, and then its traced arrays
    seeds              for each of those tensors, the input of its gradient, if it takes one
    totals             by source, a leaf's gradient as an input, and with this pass's shares added
    shares             all other gradients
    kept               results that `fn` has kept, as in `self.h = h`, and that have no values yet
    """

    def __init__(
        self,
        g: Recorder,
        fn: Callable[..., Any],
        name: str,
        args: list[Any],
        caller: Tape,
        use: Use,
    ) -> None:
        self.name, self.use, self.random = name, use, g.random
        self._node = g.program.node
        self._trace(g, fn, [_stand_in(g, x, caller) for x in args])
        g.finish()
        alive = (reference() for reference in g.results)
        self.kept = {x: g.data_of(x).value for x in alive if x is not None}
        del self._node

    def _trace(self, g: Recorder, fn: Callable[..., Any], stand_ins: list[Any]) -> None:
        nodes, node = g.program.nodes, self._node
        self.fed = {i: node(g.data_of(x)) for i, x in enumerate(stand_ins) if type(x) is not Leaf}
        with g.guarding_data():
            with g:
                result = fn(g, stand_ins)
            with g.ops.inside():
                tensors = self._note_results(g, result)
                self.forward = nodes.copy()
                if self.use is Use.STEP and g.recording:
                    Tape.start_backward(g, loss_in(result, self.name), None)
                self.seeds = [g.seed(y) for y in tensors if self.use is not Use.STEP]
                g.trace_backward()
                leaves = {i: x for i, x in enumerate(stand_ins) if i not in self.fed}
                self._note_gradients({**leaves, **g.closed_over}, stand_ins)
        self.backward = nodes[len(self.forward) :]

    def _note_results(self, g: Recorder, result: Any) -> list[Tensor]:
        leaves, self.structure = trees.flatten(result)
        tensors = [g.ours(x) for x in leaves if isinstance(x, Tensor)]
        arrays = [x for x in leaves if isinstance(x, Traced)]
        self.outputs = [self._node(x) for x in [*[y.data for y in tensors], *arrays]]
        self.wanted = [y.requires_grad for y in tensors]
        self.others: list[tuple[int, Any]] = []  # by position: a value, or how to read an array
        for position, x in enumerate(leaves):
            if isinstance(x, Traced):
                self.others.append((position, np.ndarray.item if x.weak else _array_or_scalar))
            elif x is None or isinstance(x, np.ndarray | np.generic | int | float | str):
                self.others.append((position, copy.copy(x)))
            elif not isinstance(x, Tensor):
                raise CompileError(
                    f"tape.compile: cannot return a {type(x).__name__}; return tensors, arrays "
                    "and numbers, in tuples, lists or dicts"
                )
        return tensors

    def _note_gradients(self, leaves: dict[Source, Leaf], stand_ins: list[Any]) -> None:
        shares: list[Any] = []
        for position in self.fed:
            x = stand_ins[position]
            if isinstance(x, Tensor) and (x.has_grad or (self.use is Use.CELL and x.requires_grad)):
                shares.append((position, add_whole, [x.grad]))
        for source, x in leaves.items():
            if x.rows:
                shares.append((source, add_rows, x.piled_rows()))
                x.rows = []
            if x.products and self.use is Use.STEP:
                _ = x.grad
            elif x.products:  # they wait for those of the graph's other entries, or of other steps
                pairs = x.products if self.use is Use.CELL else [piled(x.products, x.shape)]
                shares += [(source, Tensor.accumulate_product, pair) for pair in pairs]
        node = self._node
        self.shares = [Share(source, add, list(map(node, xs))) for source, add, xs in shares]
        self.leaves = {source: node(x.data) for source, x in leaves.items()}
        self.totals = {
            source: (node(x.earlier_gradient), node(x.total))
            for source, x in leaves.items()
            if x.earlier_gradient is not None
        }

    def forget_nodes(self) -> None:
        """They take more memory than a plan that is made from them."""
        del self.forward, self.backward, self.fed, self.leaves, self.outputs
        del self.seeds, self.totals, self.shares, self.kept

    def rebuilt(self, tensors: list[Any], arrays: list[Array]) -> Any:
        """What the function returned, with these tensors and arrays in it."""
        for position, x in self.others:
            tensors.insert(position, x(arrays.pop(0)) if callable(x) else copy.copy(x))
        return trees.rebuild(self.structure, iter(tensors))


def piled(factors: Any, shape: tuple[int, ...]) -> Any:
    if len(factors) == 1:
        return factors[0]
    sides = zip(zip(*factors, strict=True), shape, strict=True)
    return [np.concatenate(side, None).reshape(-1, width) for side, width in sides]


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


def _array_or_scalar(array: Array) -> Any:
    return array[()]
