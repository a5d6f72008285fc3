"""Choosing the memory of each result, and emitting calls of kernels on it.

Three general rules spare the copies that a traced program is full of. A change of shape or a slice
is a view. A result overwrites an input that nothing else will read. And a value that is going to be
concatenated is computed in its place in the whole.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tape.kernels import arrays, entrywise, threads
from tape.kernels.jit import Kernel, team
from tape.kernels.vector import Vector
from tape.machine.memory import ARENA, WHOLE, Buffer, View, collapsed
from tape.tracing import foreign, primitives
from tape.tracing.primitives import BOOL, INTEGER, Key
from tape.tracing.program import Node

FLOATS = np.dtype(np.float32), np.dtype(np.float64)
DTYPES = *FLOATS, INTEGER, BOOL  # that kernels take
_copy_in_python = functools.partial(np.copyto, casting="unsafe")


PER_ENTRY = 16  # multiply-adds that take as long as an entry of a plain pass
Arguments = tuple[View | int, ...]


class Call(NamedTuple):
    """One step of a plan: a kernel on views and whole numbers, or else Python on arrays."""

    name: str
    function: Kernel
    arguments: Arguments
    layout: str = "C"  # of a kernel's arrays, as Numba calls it; "" for Python
    explain: Kernel | None = None  # raises the error, if the kernel returns False
    is_entrywise: bool = False  # its arguments are matrices of one shape, and it writes the first
    parts: tuple[Sequence["Call"], ...] = ()  # of a fork: the calls that each thread makes

    @property
    def views(self) -> list[View]:
        return [x for x in self.arguments if isinstance(x, View)]


def forked(parts: Sequence[Sequence[Call]]) -> Sequence[Call]:
    """Calls that threads share. None may fail, or read what another part writes."""
    if len(parts) == 1:
        return parts[0]
    name = f"{'+'.join(dict.fromkeys(call.name for call in parts[0]))} on {len(parts)} threads"
    views = dict.fromkeys(x for part in parts for call in part for x in call.views)
    return [Call(name, _same, tuple(views), parts=tuple(parts))]


def _same(x: Vector) -> Vector:
    return x


class Emitter:
    """Collects `calls`. `until` has the position of the last node that reads each one."""

    def __init__(self, nodes: list[Node], until: dict[Node, float], thread_count: int) -> None:
        self.calls: list[Call] = []
        self.views: dict[Node, View] = {}
        self._until, self._now, self._threads = until, 0, thread_count
        self._homes: dict[Node, tuple[Node, Key]] = {}  # the concatenation, and the key in it
        self._targets: dict[Node, View] = {}
        self._offered: set[Buffer] = set()
        self._dense: dict[Node, View] = {}
        for node in nodes:
            if node.primitive is primitives.concatenate:
                for x, key in pieces(node):
                    self._homes.setdefault(_unshaped(x), (node, key))

    # Where results go

    def compute_in(self, node: Node, view: View) -> None:
        """Offer a dense view that nothing reads as the place for a node's result."""
        view.buffer.until = math.inf
        self._offered.add(view.buffer)
        source = _unshaped(node)
        self._targets.setdefault(source, view.dense(*source.shape))

    def write_back(self, updates: list[tuple[Node, View]]) -> None:
        """Copy nodes into views, which may hold each other's values."""
        targets, copies = {view.buffer for _, view in updates} - self._offered, []
        for node, target in updates:
            view = self.views[node]
            if view.buffer in targets and not (view.buffer is target.buffer and view.is_dense):
                view = self._copied(view)
            copies.append((view, target))
        for view, target in copies:
            self.copy(view, target)

    def _target(self, node: Node, dense: bool = True) -> View:
        """Memory for a node's result."""
        inside = [node]  # each is a piece of the next
        while inside[-1] not in self._targets and inside[-1] in self._homes:
            inside.append(self._homes[inside[-1]][0])
        for piece in reversed(inside):
            if piece not in self._targets:
                view = None
                if piece in self._homes:
                    whole, key = self._homes[piece]
                    view = self._targets[whole].sliced(key).reshaped(piece.shape)
                if view is None or (dense and piece is node and not view.is_dense):
                    view = View.like(piece)
                self._targets[piece] = view
        return self._targets[node]

    def _is_spent(self, view: View) -> bool:
        """Whether the present node is the last to read it, and so may overwrite it."""
        return view.buffer.until <= self._now and view.is_dense

    def _writable(self, node: Node, position: int) -> View:
        """One of a node's inputs, or a copy of it, for the node to change."""
        x = node.inputs[position]
        if x.primitive is foreign.unset:
            return View.like(x)
        view = self.views[x]
        is_shared = sum(self.views[one].buffer is view.buffer for one in node.inputs) > 1
        return view if self._is_spent(view) and not is_shared else self._copied(view)

    def _copied(self, x: View) -> View:
        self.copy(x, y := View.like(x))
        return y

    def dense(self, node: Node) -> View:
        if self.views[node].is_dense:
            return self.views[node].dense(*node.shape)
        if node not in self._dense:
            self._dense[node] = self._copied(self.views[node])
            self._dense[node].buffer.until = self._until[node]
        return self._dense[node]

    def _emit(self, kernel: Kernel, *arguments: View | int, explain: Kernel | None = None) -> None:
        self.calls.append(Call(kernel.__name__, kernel, arguments, explain=explain))

    def _share(
        self, kernel: Kernel, work: int, count: int, part: Callable[[int, int], Arguments],
        layout: str = "C",
    ) -> None:  # fmt: skip
        """Emit `kernel(*part(first, last))` on parts of range(count), as many as repay it."""
        bounds = threads.bounds(count, max(min(self._threads, count, work // team.WORTH_A_SEAT), 1))
        self.calls += forked([[Call(kernel.__name__, kernel, part(*x), layout)] for x in bounds])

    def _share_rows(
        self, kernel: Kernel, work: int, *arguments: View | int, layout: str = "C"
    ) -> None:
        """As `threads.by_rows`: the arrays that are as long as the first are cut."""
        count = next(x for x in arguments if isinstance(x, View)).shape[0]

        def part(first: int, last: int) -> Arguments:
            return tuple(
                x.rows(first, last) if isinstance(x, View) and x.shape[:1] == (count,) else x
                for x in arguments
            )

        self._share(kernel, work, count, part, layout)

    # Entry by entry

    def _try_loop(self, name: str, formula: entrywise.Formula, y: View, xs: list[View]) -> bool:
        """Emit y = formula(*xs), unless the strides are not those that a loop takes."""
        if not y.size:
            return True
        if (views := collapsed([y, *[x.broadcast(y.shape) for x in xs]], 2)) is None:
            return False
        if views[0].strides[1] != 1 or any(view.strides[1] not in (0, 1) for view in views):
            return False
        loop = entrywise.loop(formula, len(xs))
        self.calls.append(Call(name, loop, tuple(views), "A", is_entrywise=True))
        return True

    def _loop(self, name: str, formula: entrywise.Formula, y: View, xs: list[View]) -> None:
        if self._try_loop(name, formula, y, xs):
            return
        xs = [x if x.size == 1 else x.broadcast(y.shape) for x in xs]
        result = y if y.is_dense else View.like(y)
        self._try_loop(name, formula, result, [x if x.is_dense else self._copied(x) for x in xs])
        self.copy(result, y)

    def copy(self, x: View, y: View) -> None:
        """y[...] = x, for any dtypes and strides."""
        x = x.broadcast(y.shape)
        is_dense = x.is_dense and y.is_dense
        if x == y or (is_dense and (x.buffer, x.start) == (y.buffer, y.start)) or not y.size:
            return
        if x.dtype not in DTYPES or y.dtype not in DTYPES or not (views := collapsed([x, y], 4)):
            self.calls.append(Call("copy", _copy_in_python, (y, x), layout=""))
        elif x.dtype != y.dtype and is_dense:
            self._emit(arrays.convert, x.dense(x.size), y.dense(y.size))
        elif x.dtype != y.dtype or not self._try_loop("copy", _same, y, [x]):
            axis = next((axis for axis, size in enumerate(views[0].shape) if size > 1), 0)
            order = [axis, *range(axis), *range(axis + 1, 4)]  # the axes of size 1 may go anywhere
            self._share_rows(
                arrays.copy, y.size * PER_ENTRY, *[x.permuted(order) for x in views], layout="A"
            )

    def keep(self, node: Node) -> View:
        """A node's value in the arena, where Python can read it after a run."""
        if (view := self.dense(node)).buffer.region != ARENA:
            view = self._copied(view)
        view.buffer.pinned = True
        return view


def _unshaped(node: Node) -> Node:
    return node.inputs[0] if node.primitive is primitives.reshape else node


def pieces(node: Node) -> list[tuple[Node, Key]]:
    """The inputs of a concatenation, each with its key in the result."""
    pieces, start, axis = [], 0, node.params["axis"]
    for x in node.inputs:
        pieces.append((x, (*[WHOLE] * axis, (start, start + x.shape[axis], None))))
        start += x.shape[axis]
    return pieces
