"""Lowering the ops that work on whole arrays: shapes, selection, products and reductions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tape.compiler import arguments
from tape.compiler.assembly import Value
from tape.compiler.entrywise import Entrywise
from tape.compiler.program import positions
from tape.compiler.sources import Sources
from tape.core import Tensor
from tape.graph import Graph
from tape.kernels.machine import Op
from tape.ops import checks


class Arraywise(Entrywise):
    def __init__(self, sources: Sources, training: bool) -> None:
        super().__init__(sources, training)
        self._numbered: dict[tuple[int, ...], Tensor] = {}

    def _moved(self, op: str, x: Any, *args: Any, **options: Any) -> Any:
        """Run the op itself on the entries' positions, to see where each goes."""
        x = self._value(x)
        if x.shape not in self._numbered:
            self._numbered[x.shape] = Tensor(positions(x.shape), dtype=float)
        moved = getattr(Graph(record=False), op)(self._numbered[x.shape], *args, **options)
        return arguments.mapped(lambda y: self._p.take(x, y.data.astype(np.intp)), moved)

    def reshape(self, x: Any, shape: Any) -> Any:
        return self._moved("reshape", x, shape)

    def transpose(self, x: Any, axes: Any = None) -> Any:
        return self._moved("transpose", x, axes)

    def broadcast_to(self, x: Any, shape: Any) -> Any:
        return self._moved("broadcast_to", x, shape)

    def split(self, x: Any, *args: Any, **options: Any) -> Any:
        return self._moved("split", x, *args, **options)

    def index(self, x: Any, key: Any) -> Any:
        if not arguments.stand_ins(key):
            return self._moved("index", x, key)
        arguments.require_static(key)
        x = self._value(x)
        where = arguments.derived(positions(x.shape).__getitem__, key)
        return self._p.lookup(x.shaped(x.size, 1), self._sources.integers(where))

    def concat(self, xs: Any, axis: int = -1) -> Value:
        values = [self._value(x) for x in xs]
        return self._p.join(values, int(axis) % len(values[0].shape))

    def stack(self, xs: Any, axis: int = 0) -> Value:
        values = [self._value(x) for x in xs]
        shape = list(values[0].shape)
        shape.insert(axis := int(axis) % (len(shape) + 1), 1)
        if len(values) == 1:
            return values[0].shaped(*shape)
        return self._p.join([x.shaped(*shape) for x in values], axis)

    def _ids(self, op: str, what: str, ids: Any, count: int, mask: Any = None) -> Value:
        keep = None if mask is None else self._value(mask)
        return self._p.checked(self._sources.integers(ids), count, keep, (op, what))

    def lookup(self, table: Any, ids: Any) -> Value:
        table = self._value(table)
        return self._p.lookup(table, self._ids("lookup", "id", ids, table.shape[0]))

    def one_hot(self, labels: Any, classes: int, mask: Any = None, dtype: Any = None) -> Value:
        count = int(classes)
        return self._p.one_hot(self._ids("one_hot", "label", labels, count, mask), count)

    def matmul(self, a: Any, b: Any) -> Value:
        a, b = self._value(a), self._value(b)
        if len(b.shape) == 1:
            return self._p.product(b, a.shaped(math.prod(a.shape[:-1]), b.size), transposed=True)
        if len(b.shape) == 2:
            return self._p.product(a, b, transposed=False)
        stack, left, right = (
            np.broadcast_shapes(a.shape[:-2], b.shape[:-2]),
            a.shape[-2:],
            b.shape[-2:],
        )
        a, b = self._p.broadcast(a, stack + left), self._p.broadcast(b, stack + right)
        if not math.prod(stack):
            return a.shaped(0)  # type: ignore[no-any-return]
        pairs = [
            (a.part(i * math.prod(left), left), b.part(i * math.prod(right), right))
            for i in range(math.prod(stack))
        ]
        return self.concat([self._p.product(u, v, transposed=False) for u, v in pairs], 0)

    def linear(self, x: Any, weight: Any, bias: Any = None) -> Value:
        y = self._p.product(self._value(x), self._value(weight), transposed=True)
        return y if bias is None else self.add(y, bias)

    def vdot(self, a: Any, b: Any) -> Value:
        return self.sum(self.mul(a, b))

    def _along(self, x: Any, axis: Any, keepdims: bool = False) -> tuple[Value, tuple[int, ...]]:
        bool(keepdims)  # refuses a stand-in: the result's shape would depend on it
        x = self._value(x)
        return x, checks.some_axes("compile", axis, Tensor(np.empty((1,) * len(x.shape))))

    def sum(self, x: Any, axis: Any = None, keepdims: bool = False) -> Value:
        return self._p.sum(*self._along(x, axis, keepdims))

    def mean(self, x: Any, axis: Any = None, keepdims: bool = False) -> Value:
        x, axes = self._along(x, axis, keepdims)
        return self.div(self._p.sum(x, axes), math.prod(x.shape[one] for one in axes))

    def max(self, x: Any, axis: Any = None, keepdims: bool = False) -> Value:
        x, axes = self._along(x, axis, keepdims)
        shape = [1 if one in axes else size for one, size in enumerate(x.shape)]
        rows = self._p.take(x, np.moveaxis(positions(x.shape), axes, range(-len(axes), 0)))
        rows = rows.shaped(math.prod(shape), math.prod(x.shape[one] for one in axes))
        return self._p.lookup(rows.shaped(x.size, 1), self._p.argmax(rows)).shaped(*shape)

    def _exponentials(self, x: Any, axis: Any) -> tuple[Value, ...]:
        """As in `ops.normalization`: x − top, its exp, their sum, the top, and the rows of −inf."""
        top = self.max(self.stop_gradient(x), axis)
        banned = self._test(Op.EQUAL, top, -np.inf)
        shifted = self.sub(x, self.where(banned, 0, top))
        shares = self.exp(shifted)
        return shifted, shares, self.add(self.sum(shares, axis), banned), top, banned

    def softmax(self, x: Any, axis: Any = -1) -> Value:
        _, shares, mass, _, _ = self._exponentials(x, axis)
        return self.div(shares, mass)

    def log_softmax(self, x: Any, axis: Any = -1) -> Value:
        shifted, _, mass, _, banned = self._exponentials(x, axis)
        return self.where(banned, -np.inf, self.sub(shifted, self.log(mass)))

    def logsumexp(self, x: Any, axis: Any = None, keepdims: bool = False) -> Value:
        _, _, mass, top, _ = self._exponentials(*self._along(x, axis, keepdims))
        return self.where(self._test(Op.EQUAL, top, np.inf), top, self.add(top, self.log(mass)))

    def instance_norm(self, x: Any, axis: Any = -1, eps: Any = 1e-5) -> Value:
        centred = self.sub(x, self.mean(x, axis))
        centred = self.sub(centred, self.mean(centred, axis))  # what rounding left of the mean
        variance = self.mean(self.mul(centred, centred), axis)
        return self.div(centred, self.sqrt(self.add(variance, float(eps))))

    def softmax_cross_entropy(self, logits: Any, target: Any, mask: Any = None) -> Value:
        z = self._value(logits)
        if np.shape(arguments.present(target)) != z.shape:
            labels = self._ids("softmax_cross_entropy", "label", target, z.shape[-1], mask)
            return self._p.cross_entropy(z, labels)
        if mask is not None:
            keep = self._value(mask).shaped(*z.shape[:-1], 1)
            z, target = self.where(keep, z, 0), self.where(keep, target, 0)
        surprise = self.neg(self.log_softmax(z))
        void = self.mul(self._test(Op.EQUAL, target, 0), self._test(Op.EQUAL, surprise, np.inf))
        return self.sum(self.mul(target, self.where(void, 0, surprise)), -1)
