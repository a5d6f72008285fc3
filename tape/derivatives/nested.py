"""A graph inside a graph, whose backward pass is itself on a tape.

On the inner graph each array is traced, and each primitive runs as the matching op of the outer
graph. So whatever a closure computes can be differentiated again.

An op's *result*, though, goes on the outer graph with the op's own closure, and not by way of the
primitives that computed it. The closure is the truth at every level: one that passes the gradient
straight through a rounding still does so in a second derivative.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from tape import callers, trees
from tape.core import Entry, Operand, Tape, Tensor, Watcher, arrays, long_sums, validation
from tape.core.arrays import Index
from tape.core.deferred import Deferred
from tape.core.fields import Fields
from tape.core.stand_ins import StandIn
from tape.core.watching import is_inspected
from tape.graph import Graph
from tape.kernels import Array
from tape.ops import indexing, matching
from tape.state.snapshot import Snapshot
from tape.tracing import Traced, Untraceable
from tape.tracing.trace import Primitive, Trace, is_left_over


class _OnGraph(Trace):
    """An array's value is a tensor of the outer graph, or if constant one of its arrays."""

    runs_kernels = False

    def __init__(self, outer: Graph) -> None:
        self.depth = outer.trace.depth + 1 if isinstance(outer, InnerGraph) else 1
        self._outer = weakref.proxy(outer)  # whose closures refer to us
        self.is_recording = True  # until the end, when closures may serve the outer graph
        self.undo: list[Callable[[], None]] | None = None
        self.closure_inputs: Sequence[Tensor] = ()

    @property
    def is_over(self) -> bool:
        return not self.is_recording and self.undo is None

    def traced(self, value: Any) -> Traced:
        if not isinstance(value, Tensor | Traced):
            value = np.asarray(value)
        return Traced(self, value, value.shape, value.dtype)

    def outer_value(self, x: Any) -> Any:
        if isinstance(x, Traced) and x.trace is self:
            return x.value
        return np.asarray(x) if is_left_over(x) else x

    def array(self, x: Any) -> Any:
        """What the outer graph's ops compute with."""
        value = self.outer_value(x)
        if not isinstance(value, Tensor):
            return value
        return self._outer.data_of(value) if self.is_recording else value.array

    def _has_slope(self, value: Any) -> bool:
        return self.is_recording and isinstance(value, Tensor) and value.requires_grad

    def concrete(self, value: Any) -> Any:
        return None if self._has_slope(value) else self.array(value)

    def note_write(self, undo: Callable[[], None]) -> None:
        if self.undo is not None:
            self.undo.append(undo)

    def apply(self, primitive: Primitive, inputs: Sequence[Any], params: dict[str, Any]) -> Any:
        values = [self.outer_value(x) for x in inputs]
        if any(map(self._has_slope, values)) and primitive.name not in matching.PIECEWISE_CONSTANT:
            if primitive.twin is not None:
                return primitive.twin(*inputs, **params)
            form = primitive.infer(*inputs, **params)
            if form and (type(form) is list or form[1].kind not in "biu"):
                if (op := matching.op_for(primitive)) is None:
                    name = getattr(params.get("function"), "__name__", f"np.{primitive.name}")
                    raise Untraceable(name)
                return self.traced(op(self._outer, *values, **params))
        y = primitive(*map(self.array, values), **params)
        return trees.mapped(self.traced, y) if y is not None else None


class _Inner(StandIn):
    """A tensor of the inner graph. Its values are those of `outer`."""

    outer: Tensor
    trace: _OnGraph
    data = vars(Fields)["array"]  # it cannot be written to, so it needs no loan
    defers_rows = True
    was_read = False  # as a Python number, since an op last took it

    def grad_buffer(self, known: Array | None = None) -> Array:
        self._require_listed()
        return super().grad_buffer()

    def accumulate(
        self, dx: ArrayLike, at: Index = None, fresh: bool = False, broadcast: bool = False
    ) -> None:
        if self.requires_grad:
            self._require_listed()
        if self.trace.is_recording:
            super().accumulate(dx, at, broadcast=broadcast)
        elif self.requires_grad:
            dx, at = trees.mapped(self.trace.array, (dx, at))
            self.outer.accumulate(dx, at, broadcast=broadcast)

    def accumulate_product(self, left: Array, right: Array) -> None:
        if self.requires_grad:
            self._require_listed()
        if self.trace.is_recording:
            super().accumulate_product(left, right)
        elif self.requires_grad:
            self.outer.accumulate_product(self.trace.array(left), self.trace.array(right))

    def _require_listed(self) -> None:
        if self.trace.undo is not None and self not in self.trace.closure_inputs:
            raise Untraceable("the gradient of a tensor that it did not list among its inputs")

    def item(self) -> float:
        self.was_read = True
        return float(self.array.item() if self.trace.undo is not None else self.outer.item())

    def __bool__(self) -> bool:
        return bool(self.outer)

    def __repr__(self) -> str:
        return repr(self.outer)


class _Forwarding(Watcher):
    """Tells the outer graph's watcher when we are inside an op."""

    def __init__(self, watcher: Any) -> None:
        self.call = watcher.call  # type: ignore[method-assign]


class InnerGraph(Graph):
    """Differentiates by its `argument`s alone. Its gradients are results of `outer`."""

    is_nested = True

    def __init__(self, outer: Graph, training: bool | None = None, rng: Any = None) -> None:
        super().__init__(training=outer.training if training is None else training, rng=rng)
        self.result_type = _Inner
        self.outer, self.trace, self._own_rng = outer, _OnGraph(outer), rng
        self.watcher = _Forwarding(outer.watcher) if is_inspected(outer) else None
        self._varying: set[Tensor] = set()  # what depends on the arguments
        self._stand_ins: dict[Tensor, _Inner] = {}  # for the outer tensors that are closed over

    @property
    def rng(self) -> np.random.Generator:
        return self._own_rng or self.outer.rng

    def draw(self, function: Callable[..., Any], *settings: Any) -> Any:
        if (rng := self._own_rng) is None:
            return self.outer.draw(function, *settings)
        return self.outer.draw(lambda _, *given: function(rng, *given), *settings)

    def argument(self, x: Tensor, everywhere: bool = False) -> Tensor:
        """A stand-in for an operand of the outer graph, to differentiate by.

        With `everywhere`, it also serves each op that is given `x` itself, as a module's ops are.
        """
        y = self._standing_for(x, True)
        if everywhere:
            self._stand_ins[x] = y
        y.padding_idx = indexing.padding_row(x)
        self._varying.add(y)
        return y

    def is_varying(self, x: Tensor) -> bool:
        return x in self._varying

    def outer_tensor(self, x: Any) -> Any:
        """What one of our tensors or arrays is to the outer graph. An array is a constant."""
        return x.outer if self._is_ours(x) else self.trace.array(x) if type(x) is Traced else x

    def _is_ours(self, x: Any) -> bool:
        return isinstance(x, _Inner) and x.trace is self.trace

    def _standing_for(self, x: Tensor, requires_grad: bool) -> _Inner:
        y: Any = self.wrap(self.trace.traced(x), requires_grad)  # type: ignore[arg-type]
        y.outer, y.trace, y.name, y.array.writable = x, self.trace, x.name, False
        return y  # type: ignore[no-any-return]

    def data_of(self, x: Any) -> Any:
        return x.array if self._is_ours(x) else self.outer.data_of(x)

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        given = [x if isinstance(x, Tensor) else _as_array(x) for x in values]
        tensors = self.outer.operands(*map(self.outer_tensor, given))
        return tuple(map(self._operand_for, values, tensors))

    def _operand_for(self, given: Any, x: Tensor) -> Tensor:
        if self._is_ours(given):
            given.was_read = False
            if given.outer is x:
                return given  # type: ignore[no-any-return]
            if given in self._varying:  # to the outer graph it is a constant, and took its dtype
                return matching.cast(self, given, x.dtype)
        if x not in self._stand_ins:
            self._stand_ins[x] = self._standing_for(x, x.requires_grad and self.outer.recording)
        return self._stand_ins[x]

    def record(self, name: str, value: Any, inputs: Any, backward: Any) -> Any:
        inputs = validation.listed(name, inputs)
        for x in inputs:
            if not self._is_ours(x) and validation.wants_gradient(self.outer, x):
                raise Untraceable("an input that it did not take from g.operands", name)
            if self._is_ours(x) and x.was_read and x.outer.requires_grad:
                raise Untraceable("float() or .item() of an input", name)
        ours = tuple(x for x in inputs if self._is_ours(x))
        trace, outputs, closure = self.trace, list[_Inner](), _repeatable(backward)

        def on_outer_graph(*dys: Array) -> None:
            with _serving_outer_graph(trace, (*ours, *outputs)), reporting("backward", name):
                _run(trace, Entry(name, ours, tuple(outputs), closure), dys, _wanted_outside)

        on_outer_graph.__wrapped__ = backward  # type: ignore[attr-defined]  # for the viewers
        values = trees.mapped(lambda y: _own_copy(trace.array(y)), value)
        results = self.outer.record(name, values, tuple(x.outer for x in ours), on_outer_graph)
        varies = any(x in self._varying for x in ours)
        for y in results if type(value) is tuple else [results]:
            outputs.append(self._standing_for(y, varies or y.requires_grad))
        if varies:
            self._varying.update(outputs)
            self._entries.append(Entry(name, ours, tuple(outputs), closure))
        return tuple(outputs) if type(value) is tuple else outputs[0]

    def gradients(self, seeds: Sequence[tuple[Tensor, Any]], xs: Sequence[Tensor]) -> list[Tensor]:
        """The gradient for each argument in `xs`, given that of some results. It may repeat."""
        for y, dy in seeds:
            if y in self._varying:
                y.accumulate(self.trace.traced(dy))
        for entry in long_sums.last_to_first(list(self)):
            if any(y.has_grad for y in entry.outputs):
                with reporting("grad", entry.name):
                    _run(self.trace, entry, [y.grad for y in entry.outputs], self.is_varying)
        found = [self.trace.outer_value(x.grad) for x in xs]
        for x in self._varying:
            _clear(x)
        outer = [self.outer_tensor(x) for x in xs]
        return [matching.gradient(self.outer, *pair) for pair in zip(found, outer, strict=True)]

    def close(self) -> None:
        """Take no more gradients. Any traced array that an op has kept becomes a constant."""
        self.trace.is_recording = False

    def start_backward(self, *_: Any) -> NoReturn:
        raise RuntimeError("grad: fn must return its result, and leave backward to the transform")


def _as_array(x: Any) -> Any:
    """A list may hold traced numbers."""
    if isinstance(x, list | tuple) and any(type(one) is Traced for one in trees.flatten(x)[0]):
        return arrays.real(x)
    return x


def _own_copy(y: Any) -> Any:
    """Primitives may give a view of a constant."""
    return y.copy() if type(y) is np.ndarray and not y.flags.carray else y


def _wanted_outside(x: Any) -> bool:
    return x.outer.requires_grad  # type: ignore[no-any-return]


def _clear(x: Any) -> None:
    x.total, x.deferred = None, Deferred()


def _repeatable(backward: Any) -> Callable[..., None]:
    """A closure that each time finds its variables and its plain arrays as it did the first time.

    The plain tape runs it once, so it may spoil them. Here it runs at each level.
    """
    first: Snapshot | None = None

    def closure(*dys: Array) -> None:
        nonlocal first
        if first is None:
            (first := Snapshot()).keep(backward, is_wanted=_is_saved)
        else:
            first.restore()
        backward(*dys)

    return backward if callers.is_built_in(backward) else closure  # ours spoil nothing


def _is_saved(x: Any) -> bool:
    """A trace takes back the writes to its own arrays, and `_run` those to gradients."""
    return not issubclass(type(x), Tensor | Traced)


def _run(trace: _OnGraph, entry: Entry, dys: Any, wants: Callable[[Tensor], bool]) -> None:
    """Run a closure for the inputs that want it, and take back its writes to what it had saved."""
    inputs: Any = dict.fromkeys(entry.inputs)
    flags = [x.requires_grad for x in inputs]
    for y, dy in zip(entry.outputs, dys, strict=True):
        y.total = dy if trace.is_recording else trace.traced(dy)  # type: ignore[attr-defined]
    trace.undo, trace.closure_inputs = [], {*inputs, *entry.outputs}  # type: ignore[assignment]
    try:
        for x in inputs:
            x.requires_grad = wants(x)
        entry.backward(*[y.grad.copy() for y in entry.outputs])
        for x in inputs:
            x.total = x.total.copy() if x.requires_grad and x.total is not None else None
            if x.total is not None and not trace.is_recording:
                x.outer.accumulate(trace.array(x.total))  # it wrote to `.grad` by hand
    finally:
        for undo in reversed(trace.undo):
            undo()
        trace.undo = None
        for x, flag in zip(inputs, flags, strict=True):
            x.requires_grad = flag


@contextlib.contextmanager
def _serving_outer_graph(trace: _OnGraph, tensors: Sequence[Tensor]) -> Iterator[None]:
    before, trace.is_recording = trace.is_recording, False
    try:
        yield
    finally:
        trace.is_recording = before
        for x in tensors:
            _clear(x)


@contextlib.contextmanager
def reporting(caller: str, op: str | None = None) -> Iterator[None]:
    """Turn a refusal of a traced array into an error that names the op."""
    try:
        yield
    except Untraceable as refusal:
        place = callers.users_line(refusal)
        what, name = (*refusal.args, op or _function_of_a_graph(refusal))[:2]
        raise TypeError(
            f"{caller}: {name!r} has no higher derivative, because it uses {what}, which cannot be "
            f"traced. See {place or 'the traceback'}"
        ).with_traceback(refusal.__traceback__) from None


def _function_of_a_graph(error: BaseException) -> str:
    """The name of the user's innermost function that takes a graph, where this was raised."""
    for frame, place in callers.stack(error):
        arguments = map(frame.f_locals.get, frame.f_code.co_varnames[:2])
        if place and any(isinstance(x, Tape) for x in arguments):
            return frame.f_code.co_name
    return ""
