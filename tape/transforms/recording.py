"""Writing a function down as a program, by running it and its closures on traced arrays."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from tape import tracing
from tape.core import Entry, Operand, Tensor, Watcher, replay, validation
from tape.graph import Graph
from tape.kernels import Array
from tape.sparse import SparseTensor
from tape.tracing import Traced, Untraceable
from tape.tracing.program import Node, Program
from tape.transforms.stand_ins import StandIn

TENSOR_VALUE, DRAW = "the value of a tensor", "g.rng"  # what a recording refuses outside an op
_DATA = vars(Tensor)["data"]
_one_at_a_time = threading.RLock()


class CompileError(RuntimeError):
    """A compiled function did something that a recording cannot repeat."""


class NotCompilable(BaseException):
    """Stops a recording: the function must run on the plain tape, for this reason."""


class OpWatcher(Watcher):
    """Knows whether a marked op is running, and notes the first op that records outside one."""

    def __init__(self) -> None:
        self.is_inside = False
        self.obstacle: str | None = None

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        before, self.is_inside = self.is_inside, True
        try:
            yield
        finally:
            self.is_inside = before

    def call(self, function: Callable[..., Any], g: Any, args: Any, kwargs: Any) -> Any:
        if self.is_inside:
            return function(g, *args, **kwargs)
        # A generator runs the caller's code, which is not inside this op.
        args, kwargs = [*map(drained, args)], {key: drained(x) for key, x in kwargs.items()}
        with self.inside(), _blaming(function):
            return function(g, *args, **kwargs)

    def recorded(self, entry: Entry) -> Entry:
        if not self.is_inside and self.obstacle is None:
            self.obstacle = f"the op {entry.name!r} is not marked with @tape.op"
        return entry


def drained(x: Any) -> Any:
    return list(x) if isinstance(x, Iterable) and not hasattr(x, "__len__") else x


@contextlib.contextmanager
def _blaming(function: Any, name: str | None = None) -> Iterator[None]:
    """Add the name of a user's op to a refusal inside it. Ours refuse only what they were given."""
    try:
        yield
    except Untraceable as refusal:
        if not str(getattr(function, "__module__", "")).startswith("tape."):
            refusal.args += (name or function.__name__,)
        raise


class Leaf(StandIn):
    """A tensor whose values are read, and whose gradient is added to, where they lie."""

    earlier_gradient: Traced | None = None

    def start(self) -> Array:
        if self.total is None:
            self.earlier_gradient = _DATA.__get__(self).trace.input(self.shape, self.dtype)
            self.total = self.earlier_gradient.copy()
        return self.total  # type: ignore[no-any-return]


class _Draws:
    """`g.rng` inside an op: each of its methods is called again at each run."""

    def __init__(self, g: Recorder) -> None:
        self._g = g

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **options: self._g.draw(
            lambda rng, *given: getattr(rng, name)(*given, **options), *args
        )


class Recorder(Graph):
    """A graph whose tensors hold the nodes of a program, and no values."""

    def __init__(self, record: bool, training: bool) -> None:
        super().__init__(record=record, training=training)
        self.program, self.result_type = Program(), StandIn
        self.watcher = self.ops = OpWatcher()
        self.closed_over: dict[Tensor, Leaf] = {}
        self.results: list[weakref.ref[Any]] = []
        self.modules: dict[int, tuple[Any, dict[str, Any]]] = {}  # with their attributes before
        self.random: list[Any] = []  # during a run, holds the graph to draw from

    def wrap(self, array: Array, requires_grad: bool = False) -> Tensor:
        data = self.program.traced(self.program.node(array))
        data.writable = False
        y = super().wrap(data, requires_grad)  # type: ignore[arg-type]
        self.results.append(weakref.ref(y))
        return y

    def stand_in(self, x: Tensor, requires_grad: bool, kind: type[StandIn] = StandIn) -> Any:
        """A tensor whose values each run is given."""
        self.result_type = kind
        try:
            return self.wrap(self.program.input(x.shape, x.dtype), requires_grad)  # type: ignore[arg-type]
        finally:
            self.result_type = StandIn

    def ours(self, x: Any) -> Any:
        """The stand-in for a tensor that the function closes over. All else stays as it is."""
        if not isinstance(x, Tensor) or validation.is_result_of(self, x):
            return x
        if not x.is_leaf:  # the next call will likely have another
            raise NotCompilable(
                f"it closes over an op's result {x.shape}; pass that as an argument"
            )
        if x not in self.closed_over:
            self.closed_over[x] = self.stand_in(x, x.requires_grad and self.recording, Leaf)
            self.closed_over[x].rows = [] if isinstance(x, SparseTensor) else None
        return self.closed_over[x]

    def data_of(self, x: Any) -> Any:
        return _DATA.__get__(self.ours(x)) if isinstance(x, Tensor) else x

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        with self.ops.inside():
            return super().operands(*map(self.ours, values))

    def record(self, name: str, value: Any, inputs: Any, backward: Any) -> Any:
        result = super().record(name, value, inputs, backward)
        if not all(validation.is_result_of(self, x) for x in inputs):
            raise NotCompilable(f"the op {name!r} does not take its inputs from g.operands")
        if self.ops.obstacle:
            raise NotCompilable(self.ops.obstacle)
        return result

    def call_module(self, module: Any, args: Any, kwargs: Any) -> Any:
        if id(module) not in self.modules:
            self.modules[id(module)] = module, dict(vars(module))
        return super().call_module(module, args, kwargs)

    @property
    def rng(self) -> Any:
        if not self.ops.is_inside:
            raise Untraceable(DRAW)
        return _Draws(self)

    def draw(self, function: Callable[..., Any], *settings: Any) -> Any:
        random = self.random

        @functools.wraps(function, updated=())
        def draw(*given: Any) -> Any:
            return function(random[0].rng, *given)

        example = functools.partial(function, np.random.default_rng(0))
        return tracing.call(draw, *settings, trace=self.program, example=example)

    def start_backward(self, *_: Any) -> NoReturn:
        raise CompileError("tape.compile: return the loss; the compiled call runs backward itself")

    def seed(self, y: Tensor) -> Node | None:
        """Give a result a gradient that is an input, if it takes one."""
        if not y.requires_grad:
            return None
        dy: Any = self.program.input(y.shape, y.dtype)
        y.accumulate(dy)
        return self.program.node(dy)

    def trace_backward(self) -> None:
        """Run the closures, from the gradients that some results have been given."""
        for name, _, outputs, backward in reversed(self._entries):
            with _blaming(backward, name):
                replay(outputs, backward)

    def finish(self) -> None:
        """Let go of all results. Any that the function has kept is a constant from now on."""
        self._entries.clear()
        self.closed_over.clear()
        self._pass.finished, self._gc_pause = True, None

    @contextlib.contextmanager
    def guarding_data(self) -> Iterator[None]:
        """Put a guard in front of `Tensor.data`, for this thread, while the function runs.

        A parameter that it closes over is an ordinary tensor, so only the class can see it being
        read, which would freeze its values unnoticed. The core pays nothing at other times.
        """
        thread = threading.get_ident()

        def is_guarded(tensor: Tensor) -> bool:
            try:
                data = _DATA.__get__(tensor)
            except AttributeError:  # it is being made
                return False
            is_inner = type(data) is Traced and data.trace.depth > 0
            return not is_inner and threading.get_ident() == thread

        def read(tensor: Tensor) -> Any:
            if not is_guarded(tensor):
                return _DATA.__get__(tensor)
            if not self.ops.is_inside:
                raise Untraceable(TENSOR_VALUE)
            return self.data_of(tensor)

        def write(tensor: Tensor, data: Any) -> None:
            if is_guarded(tensor):
                raise Untraceable(TENSOR_VALUE)
            _DATA.__set__(tensor, data)

        with _one_at_a_time:
            if vars(Tensor)["data"] is not _DATA:
                raise CompileError(
                    "tape.compile: inside a compiled function, call another with `g`"
                )
            try:
                type.__setattr__(Tensor, "data", property(read, write))
                yield
            finally:
                type.__setattr__(Tensor, "data", _DATA)
