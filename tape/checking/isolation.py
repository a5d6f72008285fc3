"""Every op taken alone, all of them in one run of the function.

An op cannot be called again by itself: a user's is any Python that ends in `g.record`. So the whole
function runs again, on a graph that nudges each op's inputs just before the op reads them, notes
what the op makes of them, and hands on the *original* result. No op feels another's nudge, and two
runs give a central difference for every op on the tape.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from tape.checking import differences
from tape.checking.differences import Judgement, Tolerance, Verdict, WeightedSum
from tape.checking.runs import Call, Closure, Float64Graph, Problem, RunLog, as_tuple, same
from tape.core import Operand, Tensor, gradients
from tape.kernels import Array

Values = dict[int, Array]  # by the numbers of a log


class _Finished(BaseException):
    """Ends a run early. No Exception, so that the function's own handlers let it through."""


class Isolated:
    """An op as it ran on inputs of our choosing. `backward` notes what else its closure does."""

    def __init__(
        self, problem: Problem, call: Call, inputs: tuple[Tensor, ...],
        outputs: tuple[Tensor, ...], backward: Any,
    ) -> None:  # fmt: skip
        self._problem, self._call, self._inputs, self._outputs = problem, call, inputs, outputs
        self.closure = Closure(backward)
        self._seen = [(x, x.data) for x in (*inputs, *outputs)]
        self.results = [y.data.copy() for y in outputs]

    def is_finite(self) -> bool:
        """Whether all that the op read and made is finite."""
        return all(np.isfinite(values).all() for _, values in self._seen)

    def backward(self, dys: list[Array], start: Values | None = None) -> Values:
        """Run the closure, once, on gradients that are clear or that hold `start`."""
        pairs = zip(self._call.inputs, self._inputs, strict=True)
        live = {number: x for number, x in pairs if number in self._call.varying}
        others = {}  # that a user's closure might reach, and should leave alone
        if self.closure.is_users:
            named = (self._problem.named | self.closure.tensors()).items()
            others = {x: name for x, name in named if x not in {*self._inputs, *self._outputs}}
        with gradients.lock:
            earlier = {x: x.grad.copy() for x in others if x.has_grad}  # the closure may read one
            for x, values in self._seen:
                x.data = values
                gradients.forget(x)
            before = {number: x.data.copy() for number, x in live.items()}
            for number, gradient in (start or {}).items():
                live[number].grad = gradient
            for y, dy in zip(self._outputs, dys, strict=True):
                y.grad = dy  # a closure may read this in place of its argument
            given = [y.grad for y in self._outputs]
            self._call.run(self.closure, *given)
        found = {number: x.grad for number, x in live.items()}
        self.changes_dy = not all(map(same, given, dys))
        kept = {x for x, grad in earlier.items() if same(x.grad, grad)}
        self.unlisted = [name for x, name in others.items() if x.has_grad and x not in kept]
        self.overwritten = [i for i, x in live.items() if not same(x.data, before[i])]
        for number, x in live.items():
            if number in self.overwritten:
                x.data[...] = before[number]
            gradients.forget(x)
        return found


class Rerun(Float64Graph):
    """A run in which the ops of `calls` read `values` in place of their inputs.

    It stops after the last of them, unless it is to be `complete`. It must be if closures are to
    run, as later code may spoil what they have saved, or bind their variables again.

    If `early`, the inputs hold `values` from the moment they exist. That is a second opinion on one
    suspect, which may have read them sooner than it seemed to, as by way of other ops.
    """

    def __init__(
        self, log: RunLog, calls: list[Call], values: Values, complete: bool, early: bool = False
    ) -> None:
        super().__init__(log.problem)
        self.ops: dict[int, Isolated] = {}  # by call index; one that could not run is missing
        self._log, self._values, self._early = log, values, early
        self._wanted = {call.index for call in calls}
        self._last = None if complete else max(self._wanted)
        self._tensors = list(log.problem.tensors)
        self._index, self._asks = 0, 0  # the next call, and its `operands` calls so far
        self._swapped: list[tuple[Tensor, Array]] = []
        point = log.values[: len(self._tensors)]
        with contextlib.suppress(_Finished, Exception):  # a nudge may leave an op's domain
            log.problem.run(self, [values.get(i, x) if early else x for i, x in enumerate(point)])

    def __enter__(self) -> Rerun:
        self._nudge()
        return super().__enter__()

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        tensors = super().operands(*values)
        self._asks += 1
        self._nudge()
        return tensors

    def record(self, name: str, value: Any, inputs: Any, backward: Any) -> Any:
        result = super().record(name, value, inputs, backward)
        call, outputs = self._log.calls[self._index], as_tuple(result)
        shapes = [self._log.values[number].shape for number in call.outputs]
        if name != call.name or shapes != [y.shape for y in outputs]:
            raise _Finished  # the function has taken another branch
        # If its constants are not as logged, the op is not to answer for the rise.
        is_steady = (same(inputs[slot].data, x) for slot, x in call.constants.items())
        if self._index in self._wanted and all(is_steady):
            self.ops[self._index] = Isolated(self.problem, call, tuple(inputs), outputs, backward)
        if self._index == self._last:
            raise _Finished
        while self._swapped:
            x, values = self._swapped.pop()
            x.data = values
        for number, y in zip(call.outputs, outputs, strict=True):
            if not self._early or number in self._values:
                y.data = np.array(self._values[number] if self._early else self._log.values[number])
        self._tensors += outputs
        self._index, self._asks = self._index + 1, 0
        self._nudge()
        return result

    def _nudge(self) -> None:
        if self._index in self._wanted and not self._early:
            for number, cue in self._log.calls[self._index].varying.items():
                if cue == self._asks:
                    x = self._tensors[number]
                    self._swapped.append((x, x.data))
                    x.data = np.asarray(self._values[number])


class Nudge(NamedTuple):
    """The `point` that ops read, the `direction` in which it is nudged, and the dy of each op."""

    point: Values
    direction: Values
    dys: dict[int, list[Array]]

    def noise(self, call: Call, op: Isolated, gradients: Values) -> float:
        """The rounding error of the op's weighted sum, from its results and from its inputs."""
        felt = [dy * y for dy, y in zip(self.dys[call.index], op.results, strict=True)]
        felt += [gradients[number] * self.point[number] for number in call.varying]
        return call.epsilon * differences.norm(felt)


class Suspect:
    """One op by itself, and the `verdict` on it. If that is WRONG, `error` says where."""

    error: tuple[int, WeightedSum, Judgement, int | None]  # which input, and which entry of it

    def __init__(
        self, log: RunLog, call: Call, nudge: Nudge, tolerance: Tolerance, early: bool
    ) -> None:
        self.rerun = functools.partial(Rerun, log, [call], early=early)
        self.call, self.dys, self._nudge = call, nudge.dys[call.index], nudge
        self._tolerance = tolerance.at(call.epsilon)
        self.inputs = {i: nudge.point[i] for i in call.varying}
        self.verdict, self.has_moved = Verdict.RIGHT, False
        for number in self.inputs:
            if (f := self.function(self.inputs, number, self.dys)) is None:
                self.verdict = Verdict.UNRESOLVED
                break
            found, flat = f.search_along(nudge.direction[number])
            self.has_moved |= f.has_moved
            self.verdict = self.verdict if found.verdict is Verdict.RIGHT else found.verdict
            if found.verdict is Verdict.WRONG:
                self.error = number, f, found, flat
                break

    def op(self, changed: Values | None = None, complete: bool = True) -> Isolated:
        """A new run, with some inputs changed. It raises `KeyError` if the op cannot take them."""
        return self.rerun(self.inputs | (changed or {}), complete).ops[self.call.index]

    def function(self, inputs: Values, number: int, dys: list[Array]) -> WeightedSum | None:
        """The op's weighted sum, as a function of one input."""
        if (start := self.rerun(inputs, True).ops.get(self.call.index)) is None:
            return None
        gradients = start.backward(dys)
        return WeightedSum(
            lambda x: self.op({**inputs, number: x}, complete=False).results,
            lambda dys: self.op(inputs).backward(dys)[number],
            inputs[number], start.results, dys, gradients[number],
            self._nudge.noise(self.call, start, gradients), self._tolerance,
        )  # fmt: skip
