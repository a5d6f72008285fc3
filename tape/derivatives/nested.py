"""A graph inside a graph, on which each array is traced. `inner` and `batched` are the two kinds.

Each op is also put on the outer graph, with its own closure, which then runs on traced arrays too.
The closure is the truth at every level: one that passes the gradient straight through a rounding
still does so in a second derivative, and in a batch.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from tape import callers, trees
from tape.core import Entry, Operand, Tape, Tensor, Watcher, arrays, validation
from tape.core.arrays import Index
from tape.core.deferred import Deferred
from tape.core.fields import Fields
from tape.core.randomness import GeneratorOf
from tape.core.stand_ins import StandIn
from tape.core.watching import is_inspected
from tape.graph import Graph
from tape.kernels import Array
from tape.ops import indexing
from tape.state.snapshot import Snapshot
from tape.tracing import Traced, Untraceable, shapes
from tape.tracing.trace import Trace


class NestedTrace(Trace):
    """The trace of a nested graph's arrays, which also knows whether a closure is running."""

    runs_kernels = False

    def __init__(self, outer: Graph) -> None:
        self.depth = outer.trace.depth + 1 if isinstance(outer, NestedGraph) else 1
        self.is_recording = True  # until the end, when closures may serve the outer graph
        self.undo: list[Callable[[], None]] | None = None  # while a closure runs
        self.closure_tensors: Collection[Any] = ()

    @property
    def is_over(self) -> bool:
        return not self.is_recording and self.undo is None

    def note_write(self, undo: Callable[[], None]) -> None:
        if self.undo is not None:
            self.undo.append(undo)


class NestedTensor(StandIn):
    """A tensor of a nested graph. Its values are those of `outer`."""

    outer: Tensor
    trace: Any
    data = vars(Fields)["array"]  # it cannot be written to, so it needs no loan
    defers_rows = True

    def traced(self, dy: Array) -> Array:
        """The gradient of `outer`, as this tensor's."""
        raise NotImplementedError

    def pass_on(self, dx: Any, at: Index = None, broadcast: bool = False) -> None:
        """`accumulate`, into the gradient of `outer`."""
        raise NotImplementedError

    def pass_on_product(self, left: Array, right: Array) -> None:
        raise NotImplementedError

    def grad_buffer(self, known: Array | None = None) -> Array:
        self._require_listed()
        return super().grad_buffer()

    def accumulate(
        self, dx: ArrayLike, at: Index = None, fresh: bool = False, broadcast: bool = False
    ) -> None:
        if self.requires_grad:
            self._require_listed()
            if not self.trace.is_recording:
                self.pass_on(dx, at, broadcast)
            elif self.total is None and at is None and self._is_like(dx):
                self.total = np.copy(dx)  # adding it to zeros would be one more op
            else:
                super().accumulate(dx, at, broadcast=broadcast)

    def _is_like(self, dx: Any) -> bool:
        is_ours = type(dx) is Traced and dx.trace is self.trace
        return is_ours and dx.dtype == self.dtype and shapes.same(dx.shape, self.shape)

    def accumulate_product(self, left: Array, right: Array) -> None:
        if self.requires_grad:
            self._require_listed()
            if self.trace.is_recording:
                super().accumulate_product(left, right)
            else:
                self.pass_on_product(left, right)

    def _require_listed(self) -> None:
        if self.trace.undo is not None and self not in self.trace.closure_tensors:
            raise Untraceable("the gradient of a tensor that it did not list among its inputs")

    def forget_gradient(self) -> None:
        self.total, self.deferred = None, Deferred()

    def __repr__(self) -> str:
        return repr(self.outer)


class _Forwarding(Watcher):
    """Tells the outer graph's watcher when we are inside an op."""

    def __init__(self, watcher: Any) -> None:
        self.call = watcher.call  # type: ignore[method-assign]


class NestedGraph(Graph):
    """It follows the outer graph's mode and generator, unless it is given its own."""

    is_nested = True
    trace: Any
    result_type: type[NestedTensor]

    def __init__(self, outer: Graph, training: bool | None, rng: Any, record: bool = True) -> None:
        mode = outer.training if training is None else training
        super().__init__(record=record, training=mode, rng=rng)
        self.outer = outer
        self.watcher = _Forwarding(outer.watcher) if is_inspected(outer) else None
        self.draws_batches: bool = getattr(outer, "draws_batches", False)
        self._stand_ins: dict[Tensor, Any] = {}  # for the outer tensors that are closed over

    @property
    def rng(self) -> Any:
        return GeneratorOf(self) if self.draws_batches else self._rng or self.outer.rng

    def draw(self, function: Callable[..., Any], *settings: Any) -> Any:
        if (rng := self._rng) is None:
            return self.outer.draw(function, *settings)
        return self.outer.draw(lambda _, *given: function(rng, *given), *settings)

    def is_ours(self, x: Any) -> bool:
        return isinstance(x, NestedTensor) and x.trace is self.trace

    def data_of(self, x: Any) -> Any:
        return x.array if self.is_ours(x) else self.outer.data_of(x)

    def standing_for(self, x: Tensor, array: Any, requires_grad: bool) -> Any:
        y: Any = self.wrap(array, requires_grad)
        y.outer, y.trace, y.name, y.array.writable = x, self.trace, x.name, False
        y.padding_idx = indexing.padding_row(x)
        return y

    def own_inputs(self, name: str, inputs: Any) -> tuple[Any, ...]:
        """Those of an op's inputs that are ours, as all must be that want a gradient."""
        inputs = validation.listed(name, inputs)
        for x in inputs:
            if not self.is_ours(x) and validation.wants_gradient(self.outer, x):
                raise Untraceable("an input that it did not take from g.operands", name)
        return tuple(x for x in inputs if self.is_ours(x))

    def record_outside(
        self, name: str, values: Any, inputs: tuple[Any, ...], outputs: list[Any], backward: Any
    ) -> Sequence[Tensor]:
        """Put an op on the outer graph. The caller then fills `outputs` with their stand-ins."""
        trace = self.trace

        def on_outer_graph(*dys: Array) -> None:
            entry = Entry(name, inputs, tuple(outputs), backward)
            before, trace.is_recording = trace.is_recording, False
            try:
                with reporting("backward", name):
                    traced = [y.traced(dy) for y, dy in zip(outputs, dys, strict=True)]
                    run_closure(trace, entry, traced, lambda x: x.outer.requires_grad)
            finally:
                trace.is_recording = before
                for x in (*inputs, *outputs):
                    x.forget_gradient()

        on_outer_graph.__wrapped__ = backward  # type: ignore[attr-defined]
        outside = tuple(x.outer for x in inputs)
        if type(values) is not tuple:
            return [self.outer.record(name, _own_copy(values, outside), outside, on_outer_graph)]
        copies = tuple(_own_copy(y, outside) for y in values)
        return self.outer.record(name, copies, outside, on_outer_graph)

    def close(self) -> None:
        """Any traced array that an op has kept becomes a constant."""
        self.trace.is_recording, self._gc_pause = False, None

    def start_backward(self, *_: Any) -> NoReturn:
        raise RuntimeError("fn must return its result, and leave backward to the transform")


def as_operand(x: Operand) -> Any:
    """A list may hold traced numbers."""
    if isinstance(x, list | tuple) and any(type(one) is Traced for one in trees.flatten(x)[0]):
        return arrays.real(x)
    return x


def _own_copy(y: Any, inputs: Sequence[Tensor]) -> Any:
    """Primitives may give a view of an input, or the input itself."""
    if type(y) is not np.ndarray:
        return y
    is_own = y.base is None and y.flags.carray and not any(y is x.array for x in inputs)
    return y if is_own else y.copy()


def is_users(backward: Any) -> bool:
    """Whether a closure is a user's, at whatever level. Ours are linear, and spoil nothing."""
    return backward is not None and not callers.is_built_in(inspect.unwrap(backward))


def repeatable(backward: Any) -> Callable[..., None]:
    """A closure that each time finds its variables and its plain arrays as it did the first time.

    The plain tape runs it once, so it may spoil them.
    """
    first: Snapshot | None = None

    def closure(*dys: Array) -> None:
        nonlocal first
        if first is None:
            (first := Snapshot()).keep(backward, is_wanted=_is_saved)
        else:
            first.restore()
        backward(*dys)

    closure.__wrapped__ = backward  # type: ignore[attr-defined]
    return backward if backward is None or callers.is_built_in(backward) else closure


def _is_saved(x: Any) -> bool:
    """A trace takes back the writes to its own arrays, and `run_closure` those to gradients."""
    return not issubclass(type(x), Tensor | Traced)


def run_closure(trace: NestedTrace, entry: Entry, dys: Any, wants: Callable[[Any], bool]) -> None:
    """Run a closure for the inputs that want it, and take back its writes to what it had saved."""
    inputs: Any = dict.fromkeys(entry.inputs)
    flags = [x.requires_grad for x in inputs]
    for y, dy in zip(entry.outputs, dys, strict=True):
        y.total = dy  # type: ignore[attr-defined]
    trace.undo, trace.closure_tensors = [], {*inputs, *entry.outputs}
    try:
        for x in inputs:
            x.requires_grad = wants(x)
        entry.backward(*[y.grad.copy() for y in entry.outputs])
        for x in inputs:
            x.total = x.total.copy() if x.requires_grad and x.total is not None else None
            if x.total is not None and not trace.is_recording:
                x.pass_on(x.total)  # it wrote to `.grad` by hand
    finally:
        for undo in reversed(trace.undo):
            undo()
        trace.undo, trace.closure_tensors = None, ()
        for x, flag in zip(inputs, flags, strict=True):
            x.requires_grad = flag


class Varies(Untraceable):
    """Python has asked for one value of an array that has one for each example."""


class NotLinear(Untraceable):
    """A closure has done what the transpose of a Jacobian would not."""


class TracingError(TypeError):
    """What a user sees of an `Untraceable`."""


@contextlib.contextmanager
def reporting(caller: str, op: str | None = None) -> Iterator[None]:
    """Turn a refusal of a traced array into an error that names the op and the line."""
    try:
        yield
    except Untraceable as refusal:
        place = callers.users_line(refusal) or "the traceback"
        what, name = (*refusal.args, op or _function_of_a_graph(refusal))[:2]
        if isinstance(refusal, Varies):
            text = (
                f"vmap: {name!r} needs a value that differs from example to example, for {what}, "
                "but its Python runs once for all. Choose with g.where, and compute with the ops"
            )
        elif isinstance(refusal, NotLinear):
            text = f"{caller}: {name!r} has no forward derivative: np.{what} is not linear in dy"
        else:
            lack = "cannot be batched" if caller == "vmap" else "has no higher derivative"
            text = f"{caller}: {name!r} {lack}, because it uses {what}, which cannot be traced"
        raise TracingError(f"{text}. See {place}").with_traceback(refusal.__traceback__) from None


def _function_of_a_graph(error: BaseException) -> str:
    """The name of the user's innermost function that takes a graph, where this was raised."""
    for frame, place in callers.stack(error):
        arguments = map(frame.f_locals.get, frame.f_code.co_varnames[:2])
        if place and any(isinstance(x, Tape) for x in arguments):
            return frame.f_code.co_name
    return ""
