"""All that a program takes from outside at each call: tensors, arguments, draws and checks."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tape import rules
from tape.compiler import arguments
from tape.compiler.arguments import Argument, NotLowered, Recipe
from tape.compiler.assembly import Value, new
from tape.compiler.program import Program
from tape.core import Tape, Tensor, _wrap
from tape.sparse import SparseTensor

_NO_GRAPH = rules.Pass(finished=True)


class Binding(NamedTuple):
    """A tensor whose data is read, and whose gradient is added to, where they lie."""

    source: Tensor | int  # a tensor that the function closes over, or an argument's position
    value: Value
    dtype: np.dtype[Any]
    requires_grad: bool


def wants_gradient(x: Tensor, graph: Tape | None) -> bool:
    """Whether an argument is a leaf, or a result of the calling graph, that wants a gradient."""
    return x.requires_grad and not rules.is_foreign(x, _NO_GRAPH if graph is None else graph._pass)


def require_leaf(x: Tensor) -> None:
    """Refuse to freeze a closed-over result: the next call will likely have another."""
    if x._origin is not None:
        raise NotLowered(f"it closes over an op's result {x.shape}; pass that as an argument")


class Sources:
    """Turns whatever an op was given into a value of the program."""

    def __init__(self, tape: Tape) -> None:
        self.program = Program()
        self.values: dict[Tensor, Value] = {}
        self.bindings: list[Binding] = []
        self.inputs: list[tuple[int, Value, np.dtype[Any]]] = []  # a graph's results, by position
        self.feeds: list[tuple[Value, Recipe]] = []  # copied in before each run
        self.draws: list[tuple[Value, Callable[..., Any], Recipe]] = []
        self.checks: list[tuple[Callable[..., None], list[Value | Recipe]]] = []
        self._pass, self._recording = tape._pass, tape.recording
        self._fed: dict[tuple[int, bool], tuple[Argument, Value]] = {}

    def stand_in(self, position: int, x: Any, graph: Tape | None) -> Any:
        """What the function gets in place of its flattened argument `x`, in a call on `graph`."""
        if not isinstance(x, Tensor):
            return Argument(x, operator.itemgetter(position))
        twin = _wrap(x.data, wants_gradient(x, graph), self._pass)
        wanted = twin.requires_grad and self._recording
        if wanted and x._origin is None:
            self._bind(twin, position)
            return twin
        value = self._feed(x.shape, False, lambda args: args[position].data)
        value = self.values[twin] = value._replace(wanted=wanted)
        if wanted:
            self.inputs.append((position, value, x.dtype))
        return twin

    def floats(self, x: Any) -> Value:
        if isinstance(x, Tensor):
            return self.values.get(x) or self._bind(x, x)
        return self._given(x, integer=False)

    def integers(self, x: Any) -> Value:
        return self._given(x, integer=True)

    def draw(self, function: Callable[..., Any], shape: tuple[int, ...], *settings: Any) -> Value:
        """function(rng, shape, *settings), drawn anew at each call."""
        value = new(shape)
        value.buffer.pinned = True
        self.draws.append((value, function, arguments.recipe((shape, *settings))))
        return value

    def check(self, rule: Callable[..., None], values: tuple[Any, ...]) -> None:
        """Run `rule` at each call, between the forward and the backward pass."""
        parts: list[Value | Recipe] = []
        for x in values:
            parts.append(self.kept(x) if isinstance(x, Tensor) else arguments.recipe(x))
        if any(isinstance(x, Tensor) for x in values) or arguments.stand_ins(values):
            self.checks.append((rule, parts))

    def kept(self, x: Tensor) -> Value:
        """The value of `x`, for Python to read after a run."""
        value = self.floats(x)
        value.buffer.pinned = True
        return value

    def _bind(self, x: Tensor, source: Tensor | int) -> Value:
        if x is source:
            require_leaf(x)
        value = self.values[x] = new(x.shape, x.requires_grad and self._recording)
        value.buffer.region = 1 + 2 * len(self.bindings)
        value.buffer.shape, value.buffer.sparse = x.shape, x is source and type(x) is SparseTensor
        self.bindings.append(Binding(source, value, x.dtype, x.requires_grad))
        return value

    def _feed(self, shape: tuple[int, ...], integer: bool, recipe: Recipe) -> Value:
        value = new(shape, integer=integer)
        value.buffer.pinned = True
        self.feeds.append((value, recipe))
        return value

    def _given(self, x: Any, integer: bool) -> Value:
        if type(x) is not Argument:
            if not arguments.stand_ins(x):
                return self.program.constant(x, integer)
            x = arguments.derived(np.array, x)
        root, key = x._root, (id(x._root), integer)
        if key not in self._fed:
            self._fed[key] = root, self._feed(root.shape, integer, root._recipe)
        whole, where = self._fed[key][1], x._positions
        if integer and (np.diff(where.ravel()) != 1).any():  # the machine gathers floats alone
            return self._feed(x.shape, integer, x._recipe)
        return self.program.take(whole, where) if x.size else new(x.shape, integer=integer)
