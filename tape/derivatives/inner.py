"""The nested graph of a derivative, whose backward pass is itself on a tape.

Each primitive runs as the matching op of the outer graph. So whatever a closure computes can be
differentiated again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tape import trees
from tape.core import Entry, Operand, Tensor, long_sums
from tape.core.arrays import Index
from tape.derivatives import nested
from tape.derivatives.nested import NestedGraph, NestedTensor, NestedTrace, NotLinear
from tape.graph import Graph
from tape.kernels import Array
from tape.ops import matching
from tape.tracing import Traced, Untraceable
from tape.tracing.primitives import changes_nothing
from tape.tracing.trace import Primitive

Seeds = Sequence[tuple[Tensor, Any]]  # results, each with its gradient

_LINEAR = {"add", "subtract", "negative", "positive", "cast", "where", "sum", "cumsum", "index"}
_LINEAR |= {"put", "add_at", "reshape", "transpose", "broadcast", "concatenate"}
_LINEAR |= {"equal", "not_equal", "isnan", "isfinite", "isinf"}  # which only keep 0·inf away


class _OnGraph(NestedTrace):
    """An array's value is a tensor of the outer graph, or if constant one of its arrays."""

    def __init__(self, outer: Graph) -> None:
        super().__init__(outer)
        self.outer = weakref.proxy(outer)  # whose closures refer to us
        self.linear_in: Callable[[Any], bool] | None = None  # if set, tells what depends on dy

    def traced(self, value: Any) -> Traced:
        if type(value) is not Traced and not isinstance(value, Tensor):
            value = np.asarray(value)
        return Traced(self, value, value.shape, value.dtype)

    def outer_value(self, x: Any) -> Any:
        if type(x) is not Traced:
            return x
        return x.value if x.trace is self else np.asarray(x) if x.trace.is_over else x

    def array(self, x: Any) -> Any:
        """What the outer graph's ops compute with."""
        value = self.outer_value(x)
        if not isinstance(value, Tensor):
            return value
        return self.outer.data_of(value) if self.is_recording else value.array

    def _has_slope(self, value: Any) -> bool:
        return self.is_recording and isinstance(value, Tensor) and value.requires_grad

    def concrete(self, value: Any) -> Any:
        return None if self._has_slope(value) else self.array(value)

    def apply(self, primitive: Primitive, inputs: Sequence[Any], params: dict[str, Any]) -> Any:
        values = [self.outer_value(x) for x in inputs]
        if changes_nothing(primitive, values, params):
            return self.traced(values[0])
        if any(map(self._has_slope, values)):
            if primitive.twin is not None:
                return primitive.twin(*inputs, **params)
            if self.linear_in:
                _require_linear(primitive.name, list(map(self.linear_in, values)))
            form = primitive.infer(*inputs, **params)
            is_float = form and (type(form) is list or form[1].kind not in "biu")
            if is_float and primitive.name not in matching.PIECEWISE_CONSTANT:
                if (op := matching.op_for(primitive)) is None:
                    name = getattr(params.get("function"), "__name__", f"np.{primitive.name}")
                    raise Untraceable(name)
                return self.traced(op(self.outer, *values, **params))
        y: Any = primitive(*map(self.array, values), **params)
        return [*map(self.traced, y)] if type(y) is list else None if y is None else self.traced(y)


def _require_linear(name: str, varying: list[bool]) -> None:
    is_scaled = name in ("multiply", "matmul") or (name == "divide" and varying[0])
    if name not in _LINEAR and sum(varying) > is_scaled:
        raise NotLinear(name)


class _Inner(NestedTensor):
    trace: _OnGraph
    was_read = False  # as a Python number, since an op last took it

    def traced(self, dy: Array) -> Any:
        return self.trace.traced(dy)

    def pass_on(self, dx: Any, at: Index = None, broadcast: bool = False) -> None:
        dx, at = trees.mapped(self.trace.array, (dx, at))
        self.outer.accumulate(dx, at, broadcast=broadcast)

    def pass_on_product(self, left: Array, right: Array) -> None:
        self.outer.accumulate_product(self.trace.array(left), self.trace.array(right))

    def item(self) -> float:
        self.was_read = True
        return float(self.array.item() if self.trace.undo is not None else self.outer.item())

    def __bool__(self) -> bool:
        return bool(self.outer)


class InnerGraph(NestedGraph):
    """Differentiates by its `argument`s alone. Its gradients are results of `outer`."""

    trace: _OnGraph

    def __init__(self, outer: Graph, training: bool | None = None, rng: Any = None) -> None:
        super().__init__(outer, training, rng)
        self.result_type, self.trace = _Inner, _OnGraph(outer)
        self._varying: set[Any] = set()  # what depends on the arguments

    def argument(self, x: Tensor, everywhere: bool = False) -> Tensor:
        """A stand-in for an operand of the outer graph, to differentiate by.

        With `everywhere`, it also serves each op that is given `x` itself, as a module's ops are.
        """
        y = self._standing_for(x, True)
        if everywhere:
            self._stand_ins[x] = y
        self._varying.add(y)
        return y

    def is_varying(self, x: object) -> bool:
        return isinstance(x, Tensor) and x in self._varying

    def varying_size(self) -> int:
        """How many entries a backward pass gives a gradient."""
        return sum(x.size for x in self._varying)

    def outer_tensors(self) -> list[Tensor]:
        """All that the closures may read of the outer graph."""
        return [*self._stand_ins, *[x.outer for x in self._varying]]

    def outer_tensor(self, x: Any) -> Any:
        """What one of our tensors or arrays is to the outer graph. An array is a constant."""
        return x.outer if self.is_ours(x) else self.trace.array(x) if type(x) is Traced else x

    def _standing_for(self, x: Tensor, requires_grad: bool) -> Tensor:
        return self.standing_for(x, self.trace.traced(x), requires_grad)  # type: ignore[no-any-return]

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        tensors = self.outer.operands(*[self.outer_tensor(nested.as_operand(x)) for x in values])
        return tuple(map(self._operand_for, values, tensors))

    def _operand_for(self, given: Any, x: Tensor) -> Tensor:
        if self.is_ours(given):
            given.was_read = False
            if given.outer is x:
                return given  # type: ignore[no-any-return]
            if given in self._varying:  # to the outer graph it is a constant, and took its dtype
                return matching.cast(self, given, x.dtype)
        if x not in self._stand_ins:
            self._stand_ins[x] = self._standing_for(x, x.requires_grad and self.outer.recording)
        return self._stand_ins[x]  # type: ignore[no-any-return]

    def record(self, name: str, value: Any, inputs: Any, backward: Any) -> Any:
        ours = self.own_inputs(name, inputs)
        if any(x.was_read and x.outer.requires_grad for x in ours):
            raise Untraceable("float() or .item() of an input", name)
        outputs, closure = list[Tensor](), nested.repeatable(backward)
        array = self.trace.array
        values = tuple(map(array, value)) if type(value) is tuple else array(value)
        varies = any(x in self._varying for x in ours)
        for y in self.record_outside(name, values, ours, outputs, closure):
            outputs.append(self._standing_for(y, varies or y.requires_grad))
        if varies:
            self._varying.update(outputs)
            self._entries.append(Entry(name, ours, tuple(outputs), closure))
        return tuple(outputs) if type(value) is tuple else outputs[0]

    def gradients(
        self, seeds: Seeds, xs: Sequence[Tensor], on: Graph | None = None,
        linear_in: Callable[[Any], bool] | None = None,
    ) -> list[Tensor]:  # fmt: skip
        """The gradient for each argument in `xs`, given that of some results. It may repeat.

        The work goes `on` the outer graph, or on one that is nested in that, as the seeds may be.
        A user's closure raises if it is not linear in the values that `linear_in` picks.
        """
        trace, g = self.trace, on or self.outer
        before = trace.outer, trace.is_recording
        trace.outer, trace.is_recording = g, True
        try:
            for y, dy in seeds:
                if y in self._varying:
                    y.accumulate(trace.traced(dy))
            for entry in long_sums.last_to_first(list(self)):
                if any(y.has_grad for y in entry.outputs):
                    with nested.reporting("jvp" if linear_in else "grad", entry.name):
                        dys = [y.grad for y in entry.outputs]
                        if linear_in and nested.is_users(entry.backward):
                            trace.linear_in = linear_in
                        nested.run_closure(trace, entry, dys, self.is_varying)
                        trace.linear_in = None
                    for y in entry.outputs:
                        y.forget_gradient()  # type: ignore[attr-defined]
            found = [trace.outer_value(x.grad) for x in xs]
        finally:
            (trace.outer, trace.is_recording), trace.linear_in = before, None
            for x in self._varying:
                x.forget_gradient()
        return [matching.gradient(g, dx, x.outer) for dx, x in zip(found, xs, strict=True)]  # type: ignore[attr-defined]
