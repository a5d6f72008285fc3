"""The few primitives that every op is lowered to.

A program is a tape of its own. Each primitive records two closures, but these compute nothing:
`forward` and `backward` emit the instructions that will.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tape.compiler.assembly import Assembler, Buffer, Value, new
from tape.kernels import Array
from tape.kernels.machine import Op

Steps = list[tuple[Op, Value]]


class Node(NamedTuple):
    inputs: tuple[Value, ...]
    output: Value
    forward: Callable[[Assembler], None]
    backward: Callable[[Assembler, Value], None] | None = None
    transposed: bool | None = None  # set for a product alone


class _Runs(NamedTuple):
    """Flat positions, as equally long runs that each move by `step` from one of `starts`."""

    starts: Value
    length: int
    step: int

    def emit(self, a: Assembler, op: Op, spread: Value, dense: Value) -> None:
        a.emit(op, spread, self.starts, dense, m=self.starts.size, n=self.length, k=self.step)


def positions(shape: tuple[int, ...]) -> Array:
    """Each entry's flat index."""
    return np.arange(math.prod(shape)).reshape(shape)


class Program:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._known: dict[Any, Any] = {}  # constants, runs and gathers, so that each is made once

    def constant(self, array: Any, integer: bool = False) -> Value:
        content = np.array(array, np.intp if integer else np.float64, order="C")
        buffer = Buffer(content.size, integer, content.ravel(), pinned=True)
        return Value(self._known.setdefault((integer, content.tobytes()), buffer), 0, content.shape)

    def broadcast(self, x: Value | float, shape: tuple[int, ...]) -> Value:
        if isinstance(x, Value) and x.size == math.prod(shape):
            return x.shaped(*shape)
        if (x, shape) not in self._known:
            source = x if isinstance(x, Value) else self.constant(x)
            where = np.broadcast_to(positions(source.shape), shape)
            if (content := source.buffer.content) is None:
                self._known[x, shape] = self.take(source, where)
            else:
                self._known[x, shape] = self.constant(content[source.start + where])
        return self._known[x, shape]  # type: ignore[no-any-return]

    def alike(self, *xs: Value | float) -> list[Value]:
        """The values, broadcast to one shape."""
        shapes = {x.shape for x in xs if isinstance(x, Value)}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        return [self.broadcast(x, shape) for x in xs]

    def entrywise(self, op: Op, inputs: Sequence[Value], *rules: Callable[[Value], Steps]) -> Value:
        """An instruction on values of one shape. With no rules, the result is a constant.

        An input's rule(y) gives the steps from dy to its gradient, such as [(Op.DIV, x)] for ln x.
        They are the op's own steps: a slope worked out beforehand, 1/x, could overflow.
        """
        y = new(inputs[0].shape, bool(rules) and any(x.wanted for x in inputs))
        chains: list[tuple[Value, Steps]] = []

        def backward(a: Assembler, dy: Value) -> None:
            for x, steps in chains:
                dx = dy
                for step, operand in steps:
                    dx = a.computed(step, dx, operand)
                a.give(x, dx)

        self.nodes.append(Node(tuple(inputs), y, lambda a: a.emit(op, *inputs, y), backward))
        for x, rule in zip(inputs, rules, strict=False):
            if x.wanted:
                chains.append((x, rule(y.fixed)))
        return y

    def activation(self, op: Op, x: Value, *settings: float) -> Value:
        y, given = new(x.shape, x.wanted), self.constant([*settings, 0, 0][:2])
        saved = y if op in (Op.TANH, Op.SIGMOID) else x

        def backward(a: Assembler, dy: Value) -> None:
            a.emit(Op[f"{op.name}_BACKWARD"], saved, dy, a.gradient(x), given)

        self.nodes.append(Node((x,), y, lambda a: a.emit(op, x, y, given), backward))
        return y

    def where(self, condition: Value, first: Value | float, second: Value | float) -> Value:
        inputs = condition, u, v = tuple(self.alike(condition.fixed, first, second))
        y = new(u.shape, u.wanted or v.wanted)

        def backward(a: Assembler, dy: Value) -> None:
            zeros = self.broadcast(0.0, y.shape)
            if u.wanted:
                a.give(u, a.computed(Op.WHERE, condition, dy, zeros))
            if v.wanted:
                a.give(v, a.computed(Op.WHERE, condition, zeros, dy))

        self.nodes.append(Node(inputs, y, lambda a: a.emit(Op.WHERE, *inputs, y), backward))
        return y

    def take(self, x: Value, where: Array) -> Value:
        """The entries of x at fixed flat positions. If they lie in a row, nothing is copied."""
        runs = self._runs(where)
        if runs.starts.size == 1 and runs.step == 1:
            return x.part(int(where.flat[0]), where.shape)
        if (x, runs) not in self._known:
            y = self._known[x, runs] = new(where.shape, x.wanted)

            def backward(a: Assembler, dy: Value) -> None:
                runs.emit(a, Op.SCATTER_ADD, a.gradient(x), dy)

            self.nodes.append(Node((x,), y, lambda a: runs.emit(a, Op.GATHER, x, y), backward))
        return self._known[x, runs].shaped(*where.shape)  # type: ignore[no-any-return]

    def join(self, xs: Sequence[Value], axis: int) -> Value:
        """Concatenation."""
        shape = list(xs[0].shape)
        shape[axis] = sum(x.shape[axis] for x in xs)
        y = new(tuple(shape), any(x.wanted for x in xs))
        outer = math.prod(shape[:axis])
        parts, start = [], 0
        for x in xs:
            length = x.size // max(outer, 1)
            starts = self.constant(np.arange(outer) * (y.size // max(outer, 1)), integer=True)
            parts.append((x, start, _Runs(starts, length, 1)))
            start += length

        def forward(a: Assembler) -> None:
            for x, start, runs in parts:
                runs.emit(a, Op.SCATTER, y.part(start, ()), x)

        def backward(a: Assembler, dy: Value) -> None:
            for x, start, runs in parts:
                if x.wanted and outer == 1:
                    a.give(x, dy.part(start, x.shape))
                elif x.wanted:
                    runs.emit(a, Op.GATHER_ADD, dy.part(start, ()), a.gradient(x))

        self.nodes.append(Node(tuple(xs), y, forward, backward))
        return y

    def sum(self, x: Value, axes: tuple[int, ...]) -> Value:
        """A sum that keeps its axes."""
        y = new(tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)), x.wanted)
        if y.size == x.size:
            return x.shaped(*y.shape)
        runs = self._runs(np.broadcast_to(positions(y.shape), x.shape))

        def forward(a: Assembler) -> None:
            a.emit(Op.ZERO, y)
            runs.emit(a, Op.SCATTER_ADD, y, x)

        def backward(a: Assembler, dy: Value) -> None:
            runs.emit(a, Op.GATHER, dy, dx := new(x.shape))
            a.give(x, dx)

        self.nodes.append(Node((x,), y, forward, backward))
        return y

    def argmax(self, x: Value) -> Value:
        """The flat position of the largest entry in each row of a matrix."""
        (m, n), y = x.shape, new(x.shape[:1], integer=True)
        self.nodes.append(Node((x,), y, lambda a: a.emit(Op.ARGMAX, x, y, m=m, n=n)))
        return y

    def checked(self, ids: Value, count: int, mask: Value | None, about: tuple[str, str]) -> Value:
        """The ids, which stop the run unless they are below `count`; −1 where the mask is 0."""
        inputs = self.broadcast(1.0, ids.shape) if mask is None else mask, ids
        y = new(ids.shape, integer=True)

        def forward(a: Assembler) -> None:
            a.emit(Op.CHECK_IDS, *inputs, y, m=y.size, k=count, about=about)

        self.nodes.append(Node(inputs, y, forward))
        return y

    def one_hot(self, ids: Value, count: int) -> Value:
        y = new((*ids.shape, count))
        self.nodes.append(
            Node((ids,), y, lambda a: a.emit(Op.ONE_HOT, y, ids, m=ids.size, n=count))
        )
        return y

    def lookup(self, table: Value, ids: Value) -> Value:
        k, n = table.shape
        y = new((*ids.shape, n), table.wanted)

        def forward(a: Assembler) -> None:
            a.emit(Op.LOOKUP, table, ids, y, m=ids.size, n=n, k=k)

        def backward(a: Assembler, dy: Value) -> None:
            if table.buffer.sparse and table.buffer.shape == table.shape:
                a.sparse_rows.append((table, ids, dy.shaped(*y.shape)))
            else:
                a.emit(Op.LOOKUP_BACKWARD, a.gradient(table), ids, dy, m=ids.size, n=n, k=k)

        self.nodes.append(Node((table, ids), y, forward, backward))
        return y

    def cross_entropy(self, logits: Value, labels: Value) -> Value:
        y, slopes = new(labels.shape, logits.wanted), new(logits.shape)
        m, n = labels.size, logits.shape[-1]

        def forward(a: Assembler) -> None:
            a.emit(Op.CROSS_ENTROPY, logits, labels, y, slopes, m=m, n=n)

        def backward(a: Assembler, dy: Value) -> None:
            a.emit(Op.CROSS_ENTROPY_BACKWARD, slopes, labels, dy, a.gradient(logits), m=m, n=n)

        self.nodes.append(Node((logits, labels), y, forward, backward))
        return y

    def product(self, x: Value, w: Value, transposed: bool) -> Value:
        """x @ w, or x @ wᵀ, for x (..., k) and a matrix w."""
        rows = x.shaped(math.prod(x.shape[:-1]), x.shape[-1])
        y = new((rows.shape[0], w.shape[0 if transposed else 1]), x.wanted or w.wanted)

        def forward(a: Assembler) -> None:
            a.multiply(rows, w, transposed, y, adding=False)

        def backward(a: Assembler, dy: Value) -> None:
            if x.wanted:
                a.multiply(dy, w, not transposed, a.gradient(rows), adding=True)
            if w.wanted:
                a.defer_outer_products(w, *((dy, rows) if transposed else (rows, dy)))

        self.nodes.append(Node((rows, w), y, forward, backward, transposed))
        return y.shaped(*x.shape[:-1], y.shape[1])

    def _runs(self, where: Array) -> _Runs:
        flat = where.ravel()
        steps = np.diff(flat)
        step = int(steps[0]) if steps.size else 1
        breaks = np.flatnonzero(steps != step) + 1
        length = int(np.gcd.reduce(breaks, initial=flat.size)) or 1
        return _Runs(self.constant(flat[::length], integer=True), length, step if length > 1 else 1)

    def assemble(self, a: Assembler, seeds: list[tuple[Value, Value]]) -> int:
        """Emit the forward pass, and the backward from `seeds`. Return the first's length."""
        for node in self.nodes:
            node.forward(a)
            for x in node.inputs:
                x.buffer.uses += x.wanted and node.output.wanted
        forward = len(a.instructions)
        for y, _ in seeds:
            y.buffer.uses += 1
        for y, dy in seeds:
            a.give(y, dy)
        for node in reversed(self.nodes):
            a.settle(node.output.buffer)
            if node.backward and node.output.buffer.gradient is not None:
                node.backward(a, a.gradient(node.output))
        a.settle_all()
        return forward
