"""One run of the function, written down: every op call, its values, and the line that made it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tape.checking.problem import Float64Graph, Problem, as_tuple
from tape.checking.report import Finding
from tape.core import Operand, Tensor
from tape.kernels import Array
from tape.viewing.frames import Place, callers

_MOST_CALLERS = 3


@dataclass(eq=False)
class Call:
    """One `record`. Values go by number: the checked tensors first, then each result in turn."""

    name: str
    index: int  # among all calls
    position: int | None  # on the tape, which omits ops on constants alone
    places: tuple[Place, ...]  # the user's lines, innermost first
    inputs: list[int | None]  # None for a leaf that is not checked, or for plain data
    constants: dict[int, Array]  # by slot, the inputs that the tape does not trace to a checked one
    varying: dict[int, int]  # for each other input, the `operands` calls made until it is read
    outputs: list[int]
    epsilon: float  # of the dtype in which the op gave its result

    def finding(self, kind: str, message: str) -> Finding:
        return Finding(kind, message, self.name, self.position, self.places)

    def slot(self, number: int) -> str:
        """How to speak of one of the inputs."""
        if len(self.inputs) == 1:
            return "its input"
        return f"its input {self.inputs.index(number)}"


class RunLog(Float64Graph):
    """Runs the function at `point`, and keeps its `calls` and a copy of all their `values`."""

    def __init__(self, problem: Problem, point: list[Array]) -> None:
        super().__init__(problem)
        self.calls: list[Call] = []
        self.tensors, self.values = list(problem.tensors), list(point)
        self.live = set(range(len(point)))  # what the tape traces to a checked tensor
        self.overwritten: Finding | None = None
        self._numbers = {x: number for number, x in enumerate(self.tensors)}
        self._asked: list[tuple[Tensor, ...]] = []  # the `operands` calls since the last `record`
        self.outputs = problem.run(self, point)
        self.results = [y.data.astype(np.float64) for y in self.outputs]
        self._notice_write(tuple(self.tensors), None)

    def number(self, x: Tensor) -> int | None:
        return self._numbers.get(x)

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        tensors = super().operands(*values)
        self._notice_write(tensors, None)
        self._asked.append(tensors)
        return tensors

    def record(self, name: str, value: Any, inputs: Any, backward: Any) -> Any:
        position = len(self)
        result = super().record(name, value, inputs, backward)
        outputs, first = as_tuple(result), len(self.tensors)
        numbers = [self.number(x) for x in inputs]
        varying, constants = {}, {}
        for slot, (number, x) in enumerate(zip(numbers, inputs, strict=True)):
            if number in self.live:
                asks = [i + 1 for i, ask in enumerate(self._asked) if any(x is one for one in ask)]
                varying[number] = max(asks, default=0)
            else:
                constants[slot] = x.data
        coarse = any(getattr(y, "dtype", None) == np.float32 for y in as_tuple(value))
        call = Call(
            name, len(self.calls), position if len(self) > position else None, _user_lines(),
            numbers, constants, varying, list(range(first, first + len(outputs))),
            float(np.finfo(np.float32 if coarse else np.float64).eps),
        )  # fmt: skip
        self._notice_write(tuple(inputs), call)
        self.calls.append(call)
        self.tensors += outputs
        self.values += [y.data.copy() for y in outputs]
        self._numbers.update(zip(outputs, call.outputs, strict=True))
        self.live.update(call.outputs if varying else ())
        self._asked = []
        return result

    def _notice_write(self, tensors: tuple[Tensor, ...], call: Call | None) -> None:
        """Closures read recorded values, so after a write any of them may seem wrong."""
        for x in tensors:
            number = self.number(x)
            if self.overwritten or number not in self.live or same(x.data, self.values[number]):
                continue
            cure = "Earlier closures still need the old values: write to a copy."
            if call is not None and call.varying[number]:
                message = f"Its forward pass overwrites {call.slot(number)}. {cure}"
                self.overwritten = call.finding("overwrites", message)
            else:
                message = f"Something wrote to the `.data` of a tensor of shape {x.shape}. {cure}"
                self.overwritten = Finding("written", message, places=_user_lines())


def same(a: Array, b: Array) -> bool:
    """Whether two arrays are equal, with NaN equal to itself."""
    return a.shape == b.shape and bool((a == b).all() or np.array_equal(a, b, equal_nan=True))


def _user_lines() -> tuple[Place, ...]:
    """The innermost lines of the function under test, or else the one that called `gradcheck`."""
    places: list[Place] = []
    most = _MOST_CALLERS
    for code, place in callers():
        most = 1 if code is Problem.run.__code__ else most
        if len(places) >= most:
            break
        if place:
            places.append(place)
    return tuple(places)
