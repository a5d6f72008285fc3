"""One run of the function, written down: each op, and a copy of each value.

Values go by number, which means the same in every run: the checked tensors first, and then each
result in turn.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tape import trees
from tape.callers import SourceLine, is_built_in, stack
from tape.checking.differences import same
from tape.checking.problem import Float64Graph, Problem, as_tuple
from tape.checking.report import Finding
from tape.core import Operand, Tensor, arrays
from tape.core.writes import Backward
from tape.kernels import Array
from tape.ops.indexing import is_padding
from tape.state import references


@dataclass
class AdaptedBackward:
    """The closure of an adapter's op. It says what the user's own closure would have shown."""

    function: Callable[..., None]
    variables: dict[str, object]  # the inputs as the user calls them, and what forward has saved
    places: tuple[SourceLine, ...]  # the line of the user's backward, if it is known
    dy: str  # what that calls its first argument

    def __call__(self, *dys: Array) -> None:
        self.function(*dys)


class NoGradient(TypeError):
    """An adapter's op was given tensors that want a gradient, and the user's code has none."""

    def __init__(self, message: str, tensors: Iterable[Tensor] = ()) -> None:
        super().__init__(message)
        self.tensors = set(tensors)


class Closure:
    """An op's backward, and its `variables` as they were when the op was recorded."""

    def __init__(self, backward: Backward) -> None:
        self.function, self._cells = backward, references.cells(backward)
        self.is_users = backward is not None and not is_built_in(backward)
        self.variables = references.variables(backward)
        if isinstance(backward, AdaptedBackward):
            self.variables = backward.variables
        self.tensors = {x: name for name, x in self.variables.items() if isinstance(x, Tensor)}

    def rebound(self) -> list[str]:
        """The variables that have had another value bound to them since, or none."""
        return [
            name for name, cell in self._cells.items()
            if cell == references.EMPTY_CELL or cell.cell_contents is not self.variables[name]
        ]  # fmt: skip

    def restore(self) -> None:
        for name, cell in self._cells.items():
            cell.cell_contents = self.variables[name]


@dataclass(eq=False)
class BackwardError(Exception):
    """An op's closure has raised the cause of this."""

    op: LoggedOp
    rebound: list[str]


@dataclass(eq=False)
class LoggedOp:
    """One call of `record`."""

    name: str
    position: int | None  # on the tape, which omits ops on constants alone
    places: tuple[SourceLine, ...]  # the user's lines, innermost first
    inputs: list[int | None]  # None for a leaf that is not checked, or for plain data
    shapes: list[tuple[int, ...]]  # of the inputs
    names: list[str | None]  # what the closure calls them
    constants: dict[int, Array]  # by slot, the inputs that the tape does not trace to a checked one
    varying: dict[int, int]  # for each other input, the `operands` calls made until it is read
    outputs: range
    epsilon: float  # of the dtype in which the op seems to work
    unlisted: dict[int, str] | None  # other values that a user's op holds; None for a built-in
    is_adapted: bool

    @property
    def site(self) -> tuple[str, tuple[SourceLine, ...]]:
        """The same for each pass of a loop."""
        return self.name, self.places

    def run(self, closure: Closure, *dys: Array) -> None:
        """Call a closure of this op, so that an error in it names the op."""
        rebound = closure.rebound()
        try:
            closure.function(*dys)  # type: ignore[misc]  # None fails as on the plain tape
        except MemoryError:
            raise
        except Exception as error:
            raise BackwardError(self, rebound) from error

    def input(self, number: int) -> str:
        """How to speak of the input that is this value."""
        return self.input_in(self.inputs.index(number))

    def short(self, slot: int) -> str:
        """What to call an input in a formula or a list."""
        return self.names[slot] or ("x" if len(self.inputs) == 1 else f"x{slot}")

    def input_in(self, slot: int) -> str:
        name = self.names[slot]
        return "its input" + f" {slot}" * (len(self.inputs) > 1) + f" ({name})" * bool(name)

    def finding(self, kind: str, message: str, cause: str = "") -> Finding:
        return Finding(kind, message, self.name, self.position, self.places, cause=cause)

    def leaves_out(self, names: Iterable[str]) -> Finding:
        return self.finding(
            "unlisted",
            f"It leaves {', '.join(names)} out of the inputs that it gives to `record`. List each "
            "tensor that the result depends on: if all listed are constants, backward never runs.",
        )


def bound_again(names: list[str]) -> str:
    listed = ", ".join(f"`{name}`" for name in names)
    return (
        f"{listed} {'was' if len(names) == 1 else 'were'} bound again after the op was recorded, "
        "and a closure sees a variable's last value. Give the new value another name; in a loop, "
        "move the op into a function of its own."
    )


class RunLog(Float64Graph):
    """Runs the function at `point`, and keeps its `ops` and a copy of all their `values`."""

    def __init__(self, problem: Problem, point: list[Array]) -> None:
        super().__init__(problem)
        self.point, self.values, self.ops = point, list(point), list[LoggedOp]()
        self.numbers = {x: number for number, x in enumerate(problem.tensors)}
        self.live = set(range(len(point)))  # what the tape traces to a checked tensor
        self.overwritten: Finding | None = None
        self._asked: list[tuple[Tensor, ...]] = []  # the `operands` calls since the last `record`
        self.outputs = problem.run(self, point)
        self.results = [y.data.astype(np.float64) for y in self.outputs]
        self._notice_write(problem.tensors)

    @functools.cached_property
    def needed(self) -> list[LoggedOp]:
        """The ops that lead to an output, whatever their closures do. The last comes first."""
        wanted, found = {self.numbers.get(y) for y in self.outputs}, []
        for op in reversed(self.ops):
            if not wanted.isdisjoint(op.outputs):
                found.append(op)
                wanted.update(op.inputs)
        return found

    def gradients(self, dys: list[Array]) -> list[Array]:
        """Run backward from these gradients of the outputs, and give that of each value."""
        outputs = tuple(Float64Graph.operands(self, y)[0] for y in self.outputs)

        def seed(_: Array) -> None:
            for y, dy in zip(outputs, dys, strict=True):
                y.accumulate(dy)

        total = super().record("gradcheck", np.zeros(()), outputs, seed)
        if total.requires_grad:
            self.backward(total)
        return [x.grad.copy() for x in self.numbers]

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        tensors = super().operands(*values)
        self._notice_write(tensors)
        self._asked.append(tensors)
        return tensors

    def record(self, name: str, value: Any, inputs: tuple[Tensor, ...], backward: Backward) -> Any:
        position, closure = len(self), Closure(backward)
        reporting = backward if is_padding(backward) else lambda *dys: op.run(closure, *dys)
        result = super().record(name, value, inputs, reporting)
        outputs, numbers = as_tuple(result), [self.numbers.get(x) for x in inputs]
        asked = {x: count for count, ask in enumerate(self._asked, 1) for x in ask}
        varying = {self.numbers[x]: asked.get(x, 0) for x in inputs if self._is_live(x)}
        unlisted = None
        if closure.is_users:
            held = {x: self.problem.names.get(x, "a tensor") for x in asked} | closure.tensors
            others = {self.numbers[x]: label for x, label in held.items() if self._is_live(x)}
            unlisted = {number: label for number, label in others.items() if number not in varying}
            for x in closure.tensors:  # the closure may add to its gradient
                self.problem.promotion.add(x)
        results = [y.data.copy() for y in outputs]
        is_coarse = any(arrays.own_dtype(y) == np.float32 for y in as_tuple(value))
        is_coarse = is_coarse or _rounds(closure, [self.values[i] for i in varying], results)
        op: LoggedOp = LoggedOp(
            name, position if len(self) > position else None, _user_lines(backward),
            numbers, [x.shape for x in inputs], [closure.tensors.get(x) for x in inputs],
            constants={slot: x.data for slot, x in enumerate(inputs) if not self._is_live(x)},
            varying=varying, outputs=range(len(self.values), len(self.values) + len(outputs)),
            epsilon=float(np.finfo(np.float32 if is_coarse else np.float64).eps), unlisted=unlisted,
            is_adapted=isinstance(backward, AdaptedBackward),
        )  # fmt: skip
        self._notice_write(inputs, op)
        self.ops.append(op)
        self.values += results
        self.numbers.update(zip(outputs, op.outputs, strict=True))
        self.live.update(op.outputs if varying else ())
        self._asked = []
        return result

    def _is_live(self, x: Tensor) -> bool:
        return self.numbers.get(x) in self.live

    def _notice_write(self, tensors: Iterable[Tensor], op: LoggedOp | None = None) -> None:
        """Closures read recorded values, so after a write any of them may seem wrong."""
        cure = "Earlier closures still need the old values: write to a copy."
        for x in filter(self._is_live, tensors):
            if self.overwritten or same(x.data, self.values[number := self.numbers[x]]):
                continue
            if op is not None and op.varying[number]:
                message = f"Its forward pass overwrites {op.input(number)}. {cure}"
                self.overwritten = op.finding("overwrites", message)
            else:
                message = f"Something wrote to the `.data` of a tensor of shape {x.shape}. {cure}"
                self.overwritten = Finding("written", message, places=_user_lines())


def _rounds(closure: Closure, inputs: list[Array], results: list[Array]) -> bool:
    """Whether a user's op seems to round to float32 on the way to its float64 results."""

    def fits(x: Array, dtype: type) -> bool:
        return same(x, x.astype(dtype))

    if not (closure.is_users or isinstance(closure.function, AdaptedBackward)):
        return False
    saved = trees.flatten(closure.variables)[0]
    rounded = [x for x in saved if type(x) is np.ndarray and x.dtype == np.float32]
    if not all(fits(x, np.float32) for x in inputs):
        rounded += [y for y in results if fits(y, np.float32)]
    return not all(fits(x, np.float16) for x in rounded)  # as a mask does


def _user_lines(backward: Backward = None) -> tuple[SourceLine, ...]:
    """The innermost lines of the function under test, or else the one that called `gradcheck`."""
    own = backward.places if isinstance(backward, AdaptedBackward) else ()
    places, most = list(own), 3
    for frame, place in stack():
        most = 1 + len(own) if frame.f_code is Problem.run.__code__ else most
        if len(places) >= most:
            break
        if place:
            places.append(place)
    return tuple(places)
