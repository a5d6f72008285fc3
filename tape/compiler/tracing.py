"""Recording a function: each op runs as usual, which checks it, and is then lowered."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from tape import rules
from tape.compiler import arguments, lowering
from tape.compiler.arguments import CompileError, NotLowered, Unrecordable
from tape.compiler.assembly import Value
from tape.compiler.sources import Sources, require_leaf
from tape.core import Operand, Tensor, _wrap
from tape.watching import WatchedGraph

_SHAPE_READERS = {"shape", "ndim", "size", "dtype", "__len__"}
_WRITERS = {"__init__", "_wrap"}
_one_at_a_time = threading.RLock()


class Probe(WatchedGraph):
    """A plain graph that notes the first op that cannot be lowered."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.obstacle: str | None = None
        self._inside_op = False

    def around(self, name: str, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._inside_op or name in lowering.COMPOSED:
            return op(*args, **kwargs)
        if not hasattr(lowering.Lowering, name):
            self._meet(f"the op {name!r} is not lowered")
        elif kwargs.get("lengths") is not None:
            self._meet(f"the op {name!r} is not lowered when it has lengths")
        # A generator runs the caller's code, whose ops are not inside this one.
        args = tuple(map(_drained, args))
        kwargs = {key: _drained(x) for key, x in kwargs.items()}
        with self._inside():
            return self._run(name, op, args, kwargs)

    def record(self, name: str, value: Any, inputs: Any, backward: Any) -> Any:
        if not self._inside_op:
            self._meet(f"the op {name!r} is not lowered")
        return super().record(name, value, inputs, backward)

    def _meet(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def _run(self, name: str, op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return op(*args, **kwargs)

    @contextmanager
    def _inside(self) -> Iterator[None]:
        before, self._inside_op = self._inside_op, True
        try:
            yield
        finally:
            self._inside_op = before


class Tracer(Probe):
    """Builds a program from the ops that are called on it. Its random draws are thrown away."""

    def __init__(self, record: bool, training: bool) -> None:
        super().__init__(record=record, training=training, rng=np.random.default_rng(0))
        self.sources = Sources(self)
        self._lowering = lowering.Lowering(self.sources, training)
        self._computed_in: dict[np.dtype[Any], str] = {}  # the first op that gave each dtype

    def trace(self, function: Callable[..., Any], args: Any, named: dict[str, Any]) -> Any:
        with _one_at_a_time, self._guarding_data(), self:
            return function(self, *args, **named)

    def dtype(self) -> np.dtype[Any]:
        """The one dtype that the program computes in."""
        wanted = {b.dtype for b in self.sources.bindings if b.value.wanted}
        wanted |= {dtype for _, _, dtype in self.sources.inputs}
        found = wanted | set(self._computed_in) or {b.dtype for b in self.sources.bindings}
        widest = np.result_type(np.float32, *found)
        if wanted - {widest}:
            culprit = self._computed_in.get(widest)
            where = f"the op {culprit!r} computes in" if culprit else "others are"
            raise NotLowered(f"some tensors are float32 but {where} float64")
        return widest

    def _meet(self, obstacle: str) -> NoReturn:
        raise NotLowered(obstacle)

    def _run(self, name: str, op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = op(*arguments.present(args), **arguments.present(kwargs))
        values: list[Value] = []
        _flatten(getattr(self._lowering, name)(*args, **kwargs), values)
        lowered = iter(values)

        def note(y: Tensor) -> Tensor:
            if name not in lowering.EXACT:
                self._computed_in.setdefault(y.dtype, name)
            return self._standing_for(next(lowered).shaped(*y.shape), y)

        return arguments.mapped(note, result)

    def _standing_for(self, value: Value, y: Tensor) -> Tensor:
        """A new tensor like `y`: an op may have returned its own input."""
        wanted = y.requires_grad and not rules.is_foreign(y, self._pass)
        twin = _wrap(y.data, wanted, self._pass)
        self.sources.values[twin] = value if wanted else value.fixed
        return twin

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        for x in values:
            if isinstance(x, Tensor) and x._origin is not self._pass:
                require_leaf(x)
        if self._inside_op:
            return super().operands(*values)
        with self._inside():
            tensors = super().operands(*arguments.present(values))
            return tuple(
                y if y is x else self._standing_for(self.sources.floats(x), y)
                for x, y in zip(values, tensors, strict=True)
            )

    def check_values(self, rule: Any, *values: Any) -> None:
        with self._inside():
            super().check_values(rule, *arguments.present(values))
            self.sources.check(rule, values)

    @property
    def rng(self) -> np.random.Generator:
        if not self._inside_op:
            raise Unrecordable(
                "draws straight from g.rng",
                "Use g.random_normal, g.random_uniform or g.dropout, or draw before the call and "
                "pass the result in",
            )
        return super().rng

    def backward(self, *_: Any, **__: Any) -> NoReturn:
        raise CompileError("tape.compile: return the loss; the compiled call runs backward itself")

    @contextmanager
    def _guarding_data(self) -> Iterator[None]:
        """Put a guard in front of `Tensor.data`, for this thread, while the function runs.

        Parameters that the function closes over are ordinary tensors, so only their class can see
        it read them. The core then pays nothing for this at any other time.
        """
        slot, thread = vars(Tensor)["data"], threading.get_ident()

        def guard(allowed: set[str]) -> None:
            caller = sys._getframe(2)
            if self._inside_op or threading.get_ident() != thread:
                return
            if caller.f_code.co_name not in allowed or arguments.package_of(caller) != "tape":
                raise Unrecordable(
                    "uses the value of a tensor in Python",
                    "Compute with the graph's ops (g.where chooses, and g.stop_gradient makes a "
                    "constant), or return the tensor and look at it after the call",
                )

        def read(tensor: Tensor) -> Any:
            guard(_SHAPE_READERS)
            return slot.__get__(tensor)

        def write(tensor: Tensor, data: Any) -> None:
            guard(_WRITERS)
            slot.__set__(tensor, data)

        type.__setattr__(Tensor, "data", property(read, write))
        try:
            yield
        finally:
            type.__setattr__(Tensor, "data", slot)


def _drained(x: Any) -> Any:
    """A list in place of any other kind of iterable of operands."""
    known = Tensor, np.ndarray, np.generic, tuple, str, range, arguments.Argument
    return list(x) if not issubclass(type(x), known) and isinstance(x, Iterable) else x


def _flatten(tree: Any, values: list[Value]) -> None:
    if isinstance(tree, Value):
        values.append(tree)
    else:
        for item in tree:
            _flatten(item, values)
