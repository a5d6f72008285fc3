"""A graph that writes ops down as a program: they and their closures run on traced arrays."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from tape import tracing
from tape.callers import is_built_in
from tape.core import Entry, Operand, Tape, Tensor, Watcher, lending, long_sums, replay, validation
from tape.core.deferred import Deferred
from tape.core.randomness import GeneratorOf
from tape.core.stand_ins import StandIn
from tape.kernels import Array
from tape.ops.indexing import padding_row
from tape.plain_graph import PlainGraph
from tape.recorder.refusal import DRAW_WITH_OPS, Refusal
from tape.sparse import SparseTensor
from tape.tracing import Traced, Untraceable
from tape.tracing.program import Node, Program
from tape.tracing.trace import Shape

WITH_OPS = (
    "Compute with the graph's ops (g.where chooses, and g.stop_gradient makes a constant), "
    "or return the tensor and look at it after the call"
)


@dataclass(eq=False, slots=True)
class TensorSpec:
    """What a recording depends on in a tensor that it is given."""

    shape: Shape
    dtype: np.dtype[Any]
    wanted: bool  # whether it takes a gradient
    is_leaf: bool
    is_sparse: bool = False
    padding: int | None = None

    @staticmethod
    def of(x: Tensor, wanted: bool) -> TensorSpec:
        is_sparse = type(x) is SparseTensor
        return TensorSpec(x.shape, x.dtype, wanted, x.is_leaf, is_sparse, padding_row(x))


class Result(StandIn):
    """A tensor of a symbolic graph. Only ops and their closures may see its gradient."""

    is_leaf = False  # as the function sees it

    @property
    def has_grad(self) -> bool:
        _require_inside()
        return super().has_grad

    def grad_buffer(self, known: Array | None = None) -> Array:
        _require_inside()
        return super().grad_buffer()


def _require_inside() -> None:
    if (g := lending.recorder.get()) is not None and not g.ops.running:
        g.refuse("uses the gradient of a tensor", "Do that after the call")


class InPlace(Result):
    """A tensor whose values are read, and whose gradient is added to, where they lie."""

    earlier_gradient: Traced | None = None
    defers = True  # whether its products may wait for those of other recordings

    def grad_buffer(self, known: Array | None = None) -> Array:
        if self.total is None:
            self.earlier_gradient = self.array.trace.input(self.shape, self.dtype)  # type: ignore[attr-defined]
            self.total = self.earlier_gradient.copy()
        return super().grad_buffer()


class Ops(Watcher):
    """Knows which marked ops are `running`, outermost first."""

    def __init__(self) -> None:
        self.running: list[str] = []

    @contextlib.contextmanager
    def inside(self, name: str = "", function: object = None) -> Iterator[None]:
        """A refusal inside a user's op gets its name. Ours refuse only what they were given."""
        self.running.append(name)
        try:
            yield
        except Untraceable as refusal:
            if function and not is_built_in(function):
                refusal.args += (name,)
            raise
        finally:
            self.running.pop()

    def call(
        self, function: Callable[..., object], g: Tape, args: Sequence[object],
        kwargs: dict[str, object],
    ) -> object:  # fmt: skip
        if not self.running:  # a generator runs the caller's code, which is not inside this op
            args, kwargs = [*map(drained, args)], {key: drained(x) for key, x in kwargs.items()}
        with self.inside(function.__name__, function):
            return function(g, *args, **kwargs)

    def recorded(self, entry: Entry) -> Entry:
        if not self.running:
            raise unmarked(entry.name)
        return entry


def unmarked(name: str) -> Refusal:
    cure = "Mark it, if it is written in NumPy that can be traced"
    return Refusal(f"the op {name!r} is not marked with @tape.op", cure)


def gradient_mask(ys: Sequence[Tensor]) -> int:
    """A bit for each of these results that has a gradient."""
    mask = 0
    for y in reversed(ys):
        mask += mask + y.has_grad
    return mask


def drained(x: object) -> object:
    """A list in place of an iterator."""
    return list(x) if isinstance(x, Iterable) and not hasattr(x, "__len__") else x


class Draws(threading.local):
    """The generator from which a program draws. Whoever runs the program sets it first."""

    rng: np.random.Generator | None = None


class SymbolicGraph(PlainGraph):
    """A graph whose tensors hold the nodes of a program, and no values."""

    stands_for: type[PlainGraph] = PlainGraph  # the class in which a guard watches the ops

    def __init__(self, record: bool, training: bool) -> None:
        super().__init__(record=record, training=training)
        self.program, self.result_type = Program(), Result
        self.watcher = self.ops = Ops()
        self.closed_over: dict[Tensor, InPlace] = {}
        self.draws: Draws | None = None  # if the program makes any
        self.flags: dict[int, Traced] = {}  # see `trace_backward`
        self.was_asked_for_mode = False
        self._is_whole_step = False

    def record_from(self, run: Callable[[], None], hides_values: bool, is_whole_step: bool) -> None:
        """Call `run`, and then let go of all results. A whole step may run backward itself."""
        self._is_whole_step, self.program.hides_values = is_whole_step, hides_values
        context = contextvars.copy_context()  # so that not even Ctrl-C leaves the thread recording
        context.run(lending.recorder.set, self)
        try:
            context.run(run)
        finally:
            self.program.hides_values = False
            self._entries.clear()
            lending.remove_reader(self._writes)
            self._pass.finished, self._gc_pause = True, None

    @property
    def training(self) -> bool:
        self.was_asked_for_mode = True
        return self.mode

    @training.setter
    def training(self, value: bool) -> None:
        self.mode = value

    # What the function is given

    def tensor(self, spec: TensorSpec, in_place: bool) -> Any:
        """A tensor whose values each run is given."""
        self.result_type = InPlace if in_place else Result
        y: Any = self.wrap(self.program.input(spec.shape, spec.dtype), spec.wanted)  # type: ignore[arg-type]
        self.result_type, y.is_leaf = Result, spec.is_leaf
        y.defers_rows = spec.is_sparse and in_place
        y.padding_idx = spec.padding
        return y

    def data(self, example: ArrayLike) -> Traced:
        """An array, a number or a list of them that each run is given."""
        array = np.asarray(example)
        x = self.program.input(array.shape, array.dtype)
        x.weak = type(example) in (bool, int, float, list)
        x.writable = type(example) is np.ndarray and not array.shape  # or `+=` would hide a write
        return x.as_number() if isinstance(example, np.generic) else x

    def ours(self, x: Any) -> Any:
        """The stand-in for a tensor that the function closes over. All else stays as it is."""
        if not isinstance(x, Tensor) or validation.is_result_of(self, x):
            return x
        if not x.is_leaf:  # the next call will likely have another
            self.refuse(f"closes over an op's result {x.shape}", "Pass that as an argument")
        if x not in self.closed_over:
            spec = TensorSpec.of(x, x.requires_grad and self.recording)
            self.closed_over[x] = self.tensor(spec, in_place=True)
        return self.closed_over[x]

    # What it may do

    def refuse(self, did: str, cure: str) -> NoReturn:
        raise Refusal(did, cure)

    def lend(self, x: Tensor) -> object:
        """`x.data`, for anyone in this thread."""
        if not self.ops.running:
            self.refuse("uses the value of a tensor in Python", WITH_OPS)
        return self.data_of(x)

    def meet(self, other: Tape) -> None:
        """Hear of a new graph, whose ops would read the values of today."""
        if not (isinstance(other, PlainGraph) and other.is_nested):
            self.refuse("makes a graph of its own", "Pass `g` first to whatever it calls")

    def wrap(self, array: Array | np.generic, requires_grad: bool = False) -> Tensor:
        data = self.program.traced(self.program.node(array))
        data.writable = False
        return super().wrap(data, requires_grad)  # type: ignore[arg-type]

    def data_of(self, x: Any) -> Any:
        return self.ours(x).array if isinstance(x, Tensor) else x

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        return super().operands(*map(self.ours, values))

    def record(self, name: str, value: Any, inputs: Any, backward: Any) -> Any:
        result = super().record(name, value, inputs, backward)
        if not all(validation.is_result_of(self, x) for x in inputs):
            cure = "Start it with `(x,) = g.operands(x)`"
            self.refuse(f"the op {name!r} does not take its inputs from g.operands", cure)
        return result

    @property
    def rng(self) -> Any:
        if not self.ops.running:
            self.refuse("draws straight from g.rng", DRAW_WITH_OPS)
        return GeneratorOf(self)

    def draw(self, function: Callable[..., object], *settings: object) -> Any:
        draws = self.draws = self.draws or Draws()

        @functools.wraps(function, updated=())
        def draw(*given: object) -> object:
            return function(draws.rng, *given)

        example = functools.partial(function, np.random.default_rng(0))
        return tracing.call(draw, *settings, trace=self.program, example=example)

    def backward(self, output: Tensor | None = None, grad: ArrayLike | None = None) -> None:
        """The closures run once the function has returned, and it cannot tell."""
        if not self._is_whole_step:
            self.refuse("runs backward on its caller's graph", "Call it without a graph")
        with self.ops.inside():
            Tape.start_backward(self, output, grad)

    def start_backward(self, *_: object) -> NoReturn:
        self.refuse("steps through its backward pass", "Call g.backward")

    # Backward

    def seed(self, y: Tensor) -> Node | None:
        """Give a result a gradient that is an input, if it takes one."""
        if not y.requires_grad:
            return None
        dy: Any = self.program.input(y.shape, y.dtype)
        y.accumulate(dy)
        return self.program.node(dy)

    def trace_backward(self, seeded: dict[Tensor, int]) -> dict[Tensor, int]:
        """Run the closures. Returns, for each tensor, the results whose gradients lead to it.

        A set of results is a mask, with the bits that `seeded` gives. The plain tape passes over an
        op that no gradient has reached, even if its slope is NaN. Which results will get one is not
        known yet. So where only some lead to an op, its shares count only if one of `flags` is set.
        """
        reach, everything, makers, masks = dict(seeded), 0, dict[Tensor, int](), []
        for bits in seeded.values():
            everything |= bits
        for _, inputs, outputs, _ in reversed(self._entries):
            masks.append(mask := functools.reduce(int.__or__, [reach.get(y, 0) for y in outputs]))
            makers |= dict.fromkeys(outputs, mask)
            reach |= {x: reach.get(x, 0) | mask for x in inputs if x.requires_grad}
        entries = long_sums.last_to_first(self._entries)
        for entry, mask in zip(map(Entry._make, entries), masks, strict=True):
            wanted = dict.fromkeys(x for x in entry.inputs if x.requires_grad and mask)
            with contextlib.ExitStack() as stack:
                for x in wanted:
                    if makers.get(x, everything) != mask:
                        stack.enter_context(self._only_if(mask, x))
                with self.ops.inside(entry.name, entry.backward):
                    replay(entry.outputs, entry.backward)
        return reach

    @contextlib.contextmanager
    def _only_if(self, mask: int, x: Any) -> Iterator[None]:
        """Catch the shares that x gets inside this block, and pass them on under a flag."""
        kept, zeros, shares = (
            (x.total, x.deferred, x.defers_rows),
            np.zeros_like(x.array),
            Deferred(),
        )
        x.total, x.deferred, x.defers_rows = zeros.copy(), shares, True
        yield
        total, (x.total, x.deferred, x.defers_rows) = x.total, kept
        if mask not in self.flags:
            self.flags[mask] = self.program.input((), np.dtype(bool))
        if total.value is not zeros.value:
            x.accumulate(np.where(self.flags[mask], total, 0))
        for factors in shares.products:
            x.accumulate_product(*[np.where(self.flags[mask], one, 0) for one in factors])
        for ids, values in shares.rows:
            x.accumulate(np.where(self.flags[mask], values, 0), at=ids)
