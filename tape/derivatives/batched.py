"""The nested graph of `vmap`. Its ops see one example, and the outer graph gets all of them.

A value that is the same for all examples, such as a weight, stays one array. `tracing.batching`
has the rule of each primitive.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tape import tracing, trees
from tape.core import Operand, Tensor, arrays
from tape.core.arrays import Index
from tape.derivatives import nested
from tape.derivatives.nested import NestedGraph, NestedTensor, NestedTrace, Varies
from tape.graph import Graph
from tape.kernels import Array
from tape.tracing import Traced, Untraceable, batching, primitives
from tape.tracing.batching import Examples
from tape.tracing.trace import Primitive


class _Batching(NestedTrace):
    """An array's value is its `Examples`."""

    refusal = Varies

    def __init__(self, outer: Graph, size: int) -> None:
        super().__init__(outer)
        self.size = size

    def traced(self, array: Any, is_batched: bool) -> Any:
        value = Examples(array if tracing.is_traced(array) else np.asarray(array), is_batched)
        return Traced(self, value, value.shape, value.array.dtype)

    def examples(self, x: Any) -> Examples:
        if type(x) is Traced and x.trace is self:
            return x.value  # type: ignore[no-any-return]
        return Examples(x if tracing.is_traced(x) and not x.trace.is_over else np.asarray(x), False)

    def concrete(self, value: Examples) -> Any:
        if value.is_batched and self.is_over:
            raise TypeError("vmap: a value of one example was kept after the call; return it")
        return None if value.is_batched else value.array

    def apply(self, primitive: Primitive, inputs: Sequence[Any], params: dict[str, Any]) -> Any:
        xs = list(map(self.examples, inputs))
        if not (is_batched := any(x.is_batched for x in xs)):
            y: Any = primitive(*[x.array for x in xs], **params)
        elif primitive.twin is not None and not batching.has_rule(primitive):
            return primitive.twin(*inputs, **params)
        else:
            y = batching.batched(self.size, primitive, xs, params)
        if type(y) is list:
            return [self.traced(one, is_batched) for one in y]
        return None if y is None else self.traced(y, is_batched)

    def call_unknown(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """NumPy itself works on each example."""
        leaves, structure = trees.flatten((args, kwargs))
        calls = []
        for i in range(self.size):
            own = [self._one(x, i) if type(x) is Traced else x for x in leaves]
            args, kwargs = trees.rebuild(structure, iter(own))
            ys, form = trees.flatten(function(*args, **kwargs))
            calls.append(ys)
        columns = list(zip(*calls, strict=True))
        if not columns or any(ys[0] is None or len({*map(np.shape, ys)}) > 1 for ys in columns):
            raise Untraceable
        return trees.rebuild(form, (self.traced(np.stack(ys), True) for ys in columns))

    def _one(self, x: Traced, i: int) -> Array:
        view = np.asarray(self.examples(x).at(i) if x.trace is self else x).view()
        view.flags.writeable = False  # a write to it would be lost
        return view


class _Example(NestedTensor):
    trace: _Batching

    @property
    def is_batched(self) -> bool:
        return self.trace.examples(self.array).is_batched

    def traced(self, dy: Array) -> Any:
        return self.trace.traced(dy, self.is_batched)

    def _shares(self, *parts: Any) -> tuple[list[Array], bool]:
        """The arrays of a share, and whether they hold one for each example.

        They do unless the whole op was run once for all, and so has been given the sum of their dy.
        """
        trace = self.trace
        found = list(map(trace.examples, parts))
        if any(x.is_batched for x in trace.closure_tensors):
            return [x.stacked(trace.size) for x in found], True
        if any(x.is_batched for x in found):
            raise Untraceable("a value of each example in its closure, but none in its result")
        return [x.array for x in found], False

    def pass_on(self, dx: Any, at: Index = None, broadcast: bool = False) -> None:
        key, ids = primitives.split_key(() if at is None else at)
        shape, _ = primitives.index.infer(self.array, *ids, key=key)
        dx = tracing.summed_to(arrays.real(dx), shape) if broadcast and self.is_batched else dx
        if self.is_batched or not broadcast:
            dx = arrays.fitting(dx, shape, "accumulate")
        (dx,), is_each = self._shares(dx)
        x, picks = self.trace.examples(self.array), list(map(self.trace.examples, ids))
        if at is None:
            self.outer.accumulate(dx, broadcast=broadcast or is_each)
            return
        if any(one.is_batched for one in (x, *picks)):
            key, ids, order = batching.located(self.trace.size, x, picks, key)
            dx = batching.placed(dx, order)
        else:
            dx, ids = tracing.summed_to(dx, shape), [one.array for one in picks]
        parts = primitives.joined_key(key, ids)
        self.outer.accumulate(dx, parts[0] if key == (primitives.ARRAY,) else parts)

    def pass_on_product(self, left: Array, right: Array) -> None:
        left, right = (x[None] if x.ndim == 1 else x for x in (left, right))
        if self.is_batched:
            self.pass_on(left.T @ right)
        else:  # the examples are just more rows
            rows = self._shares(left, right)[0]
            left, right = (x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in rows)
            self.outer.accumulate_product(left, right)

    def item(self) -> float:
        return float(self.array.item()) if self.is_batched else self.outer.item()

    def __bool__(self) -> bool:
        return bool(self.array if self.is_batched else self.outer)

    def __repr__(self) -> str:
        return f"{'Each example of ' * self.is_batched}{self.outer!r}"


class BatchedGraph(NestedGraph):
    """Runs each op for `size` examples at once, as one entry of `outer`."""

    trace: _Batching

    def __init__(
        self, outer: Graph, size: int, training: bool | None = None, rng: Any = None
    ) -> None:
        super().__init__(outer, training, rng, outer.recording)
        self.result_type, self.trace, self.draws_batches = _Example, _Batching(outer, size), True

    def each_of(self, x: Any) -> Any:
        """One example of a tensor or an array that has them along its first axis."""
        if isinstance(x, Tensor):
            return self._standing_for(self.outer.operands(x)[0], True)
        y = self.trace.traced(x, True).as_number()
        y.writable = False
        return y

    def all_of(self, y: Any) -> tuple[Any, bool]:
        """What a tensor or an array is to the outer graph, and whether that is batched."""
        if self.is_ours(y):
            return y.outer, y.is_batched
        return (y, False) if isinstance(y, Tensor) else self.trace.examples(y)

    def stacked(self, y: Any) -> Any:
        """A tensor or an array of the outer graph that holds `y` for each example."""
        whole, is_batched = self.all_of(y)
        broadcast_to: Any = self.outer.broadcast_to if isinstance(y, Tensor) else np.broadcast_to
        return whole if is_batched else broadcast_to(whole, (self.trace.size, *y.shape))

    def _standing_for(self, x: Tensor, is_batched: bool) -> Tensor:
        array = self.trace.traced(x.array, is_batched)
        return self.standing_for(x, array, x.requires_grad and self.recording)  # type: ignore[no-any-return]

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        given = list(map(nested.as_operand, values))
        outside = [self.all_of(x) if self.is_traced(x) else (x, False) for x in given]
        tensors = self.outer.operands(*[x for x, _ in outside])
        return tuple(
            x if self.is_ours(x) and x.outer is tensor else self._standing_for(tensor, is_batched)
            for x, tensor, (_, is_batched) in zip(given, tensors, outside, strict=True)
        )

    def is_traced(self, x: Any) -> bool:
        """Whether it is one of our tensors or arrays."""
        return isinstance(x, NestedTensor | Traced) and x.trace is self.trace

    def record(self, name: str, value: Any, inputs: Any, backward: Any) -> Any:
        """A user's closure need not be linear, and so gets each example's dy, and not their sum."""
        ours, outputs = self.own_inputs(name, inputs), list[Tensor]()
        ys = list(map(self.trace.examples, value if type(value) is tuple else [value]))
        is_batched = any(x.is_batched for x in (*ours, *ys)) or (
            any(x.requires_grad for x in ours) and nested.is_users(backward)
        )
        values: Any = tuple(y.stacked(self.trace.size) if is_batched else y.array for y in ys)
        values = values if type(value) is tuple else values[0]
        for y in self.record_outside(name, values, ours, outputs, nested.repeatable(backward)):
            outputs.append(self._standing_for(y, is_batched))
        return tuple(outputs) if type(value) is tuple else outputs[0]

    def draw(self, function: Callable[..., Any], *settings: Any) -> Any:
        """Each example draws its own."""
        given = [self.all_of(x) if self.is_traced(x) else (x, False) for x in settings]
        loop = batching.for_each(self.trace.size, function, [False, *[b for _, b in given]])
        return self.trace.traced(super().draw(loop, *[x for x, _ in given]), True)
