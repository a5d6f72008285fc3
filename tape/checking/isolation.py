"""Every op taken alone, all of them in one run of the function.

An op cannot be called again by itself: a user's is any Python that ends in `g.record`. So the whole
function runs again, on a graph that nudges each op's inputs just before the op reads them, notes
what the op makes of them, and hands on the *original* result. No op feels another's nudge, and two
runs give a central difference for every op on the tape.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tape.checking import differences
from tape.checking.differences import (
    Claim,
    Judgement,
    ScalarFunction,
    Tolerance,
    Verdict,
    claim_along,
)
from tape.checking.runs import Call, Closure, Float64Graph, Problem, RunLog, as_tuple, same
from tape.core import Operand, Tensor, gradients
from tape.kernels import Array

Values = dict[int, Array]  # by the numbers of a log


class _Finished(BaseException):
    """Ends a run early. No Exception, so that the function's own handlers let it through."""


class Effect(NamedTuple):
    """What a closure did."""

    gradients: Values
    overwritten: list[int]  # the inputs whose values it changed
    changes_dy: bool
    unlisted: list[str]  # the tensors that it gave a gradient, although they are no inputs
    rebound: list[str]  # its variables that were inputs, and now are something else


class Isolated:
    """An op as it ran on inputs of our choosing."""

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

    def rise(self, dys: list[Array], start: Isolated) -> float:
        """How much the weighted sum of the results exceeds that of another run."""
        triples = zip(dys, self.results, start.results, strict=True)
        return sum(differences.inner(dy, y - before) for dy, y, before in triples)

    def backward(self, dys: list[Array], start: Values | None = None) -> Effect:
        """Run the closure, once, on gradients that are clear or that hold `start`."""
        pairs = zip(self._call.inputs, self._inputs, strict=True)
        live = {number: x for number, x in pairs if number in self._call.varying}
        others = self._others()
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
        effect = Effect(
            {number: x.grad for number, x in live.items()}, [], not all(map(same, given, dys)),
            [name for x, name in others.items() if _has_gained(x, earlier.get(x))],
            [name for name in self.closure.rebound() if name in self._call.names],
        )  # fmt: skip
        for number, x in live.items():
            if not same(x.data, before[number]):
                x.data[...] = before[number]
                effect.overwritten.append(number)
            gradients.forget(x)
        return effect

    def _others(self) -> dict[Tensor, str]:
        """The tensors that a user's closure might reach, and should leave alone."""
        if not self.closure.is_users:
            return {}
        checked = dict(zip(self._problem.tensors, self._problem.names, strict=True))
        own = {*self._inputs, *self._outputs}
        return {x: name for x, name in (checked | self.closure.tensors()).items() if x not in own}


def _has_gained(x: Tensor, earlier: Array | None) -> bool:
    return x.has_grad if earlier is None else not same(x.grad, earlier)


class Rerun(Float64Graph):
    """A run in which the ops of `calls` read `values` in place of their inputs.

    It stops after the last of them, unless it is to be `complete`. It must be if closures are to
    run, as later code may spoil what they have saved, or bind their variables again.
    """

    def __init__(
        self, problem: Problem, log: RunLog, calls: list[Call], values: Values,
        complete: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(problem)
        self.ops: dict[int, Isolated] = {}  # by call index; one that could not run is missing
        self._problem, self._log, self._values = problem, log, values
        self._wanted = {call.index for call in calls}
        self._last = None if complete else max(self._wanted)
        self._tensors = list(problem.tensors)
        self._index, self._asks = 0, 0  # the next call, and its `operands` calls so far
        self._swapped: list[tuple[Tensor, Array]] = []
        with contextlib.suppress(_Finished, Exception):  # a nudge may leave an op's domain
            problem.run(self, self._start(log.values[: len(self._tensors)]))

    def _start(self, point: list[Array]) -> list[Array]:
        return point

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
        if self._index in self._wanted and _unchanged(call, inputs):
            self.ops[self._index] = Isolated(self._problem, call, tuple(inputs), outputs, backward)
        if self._index == self._last:
            raise _Finished
        while self._swapped:
            x, values = self._swapped.pop()
            x.data = values
        for number, y in zip(call.outputs, outputs, strict=True):
            y.data = self._handed_on(number, y.data)
        self._tensors += outputs
        self._index, self._asks = self._index + 1, 0
        self._nudge()
        return result

    def _handed_on(self, number: int, computed: Array) -> Array:
        return self._log.values[number].copy()

    def _nudge(self) -> None:
        if self._index in self._wanted:
            for number, cue in self._log.calls[self._index].varying.items():
                if cue == self._asks:
                    x = self._tensors[number]
                    self._swapped.append((x, x.data))
                    x.data = np.asarray(self._values[number])


class EarlyRerun(Rerun):
    """For one op, whose inputs hold `values` from the moment they exist.

    This is the second opinion on a suspect: an op may have read its inputs sooner than it seemed
    to, as when it computes its result with other ops and then records a closure of its own.
    """

    def _start(self, point: list[Array]) -> list[Array]:
        return [self._values.get(number, x) for number, x in enumerate(point)]

    def _handed_on(self, number: int, computed: Array) -> Array:
        return np.array(self._values[number]) if number in self._values else computed

    def _nudge(self) -> None:
        """There is nothing left to do at the op itself."""


def _unchanged(call: Call, inputs: tuple[Tensor, ...]) -> bool:
    """Whether the op's constants are as logged. If not, the op is not to answer for the rise."""
    return all(same(inputs[slot].data, values) for slot, values in call.constants.items())


class Perturbation:
    """The `point` that ops read, the `direction` in which it is nudged, and the dy of each op."""

    def __init__(self, point: Values, direction: Values, dys: dict[int, list[Array]]) -> None:
        self.point, self.direction, self.dys = point, direction, dys

    def inputs(self, call: Call) -> Values:
        return {number: self.point[number] for number in call.varying}

    def claim(self, gradients: Values) -> Claim:
        return claim_along(list(gradients.values()), [self.direction[i] for i in gradients])

    def noise(self, call: Call, op: Isolated, gradients: Values) -> float:
        """The rounding error of the op's weighted sum, from its results and from its inputs."""
        felt = [dy * y for dy, y in zip(self.dys[call.index], op.results, strict=True)]
        felt += [gradients[number] * self.point[number] for number in call.varying]
        return call.epsilon * differences.norm(felt)

    def rises(
        self, rerun: Callable[[Values], Rerun], start: Rerun, calls: list[Call]
    ) -> Callable[[Call, float], float]:
        """Each op's rise after a step along the line. All the ops share one run for each step."""

        @functools.cache
        def at(t: float) -> dict[int, float]:
            ops = rerun({i: x + t * self.direction[i] for i, x in self.point.items()}).ops
            shared = [call.index for call in calls if call.index in ops and call.index in start.ops]
            return {i: ops[i].rise(self.dys[i], start.ops[i]) for i in shared}

        return lambda call, t: at(t).get(call.index, math.nan)


class Suspect:
    """One op by itself, in runs of one `kind`. If it is judged wrong, `error` says where."""

    error: tuple[int, ScalarFunction, Judgement, int | None]  # which input, and which entry of it

    def __init__(
        self, kind: type[Rerun], problem: Problem, log: RunLog, call: Call, nudge: Perturbation,
        tolerance: Tolerance,
    ) -> None:  # fmt: skip
        self.rerun = functools.partial(kind, problem, log, [call])
        self.call, self.inputs, self.dys = call, nudge.inputs(call), nudge.dys[call.index]
        self.has_moved = False  # whether any nudge has reached its result
        self._nudge, self._tolerance = nudge, tolerance

    def judge(self) -> Verdict:
        verdict = Verdict.RIGHT
        for number in self.inputs:
            if (f := self.function(self.inputs, number, self.dys)) is None:
                return Verdict.UNRESOLVED
            found, flat = f.search_along(self._nudge.direction[number])
            if found.verdict is Verdict.WRONG:
                self.error = number, f, found, flat
                return found.verdict
            if found.verdict is not Verdict.RIGHT:
                verdict = found.verdict
        return verdict

    def op(self, changed: Values | None = None, complete: bool = True) -> Isolated:
        """A new run, with some inputs changed. It raises `KeyError` if the op cannot take them."""
        return self.rerun(self.inputs | (changed or {}), complete).ops[self.call.index]

    def function(self, inputs: Values, number: int, dys: list[Array]) -> ScalarFunction | None:
        """The op's weighted sum, as a function of one input."""
        try:
            start = self.op(inputs)
        except KeyError:
            return None
        gradients = start.backward(dys).gradients

        def rise(values: Array) -> float:
            try:
                found = self.op({**inputs, number: values}, complete=False).rise(dys, start)
            except KeyError:
                return math.nan
            self.has_moved |= abs(found) > 0
            return found

        noise = self._nudge.noise(self.call, start, gradients)
        return ScalarFunction(rise, inputs[number], gradients[number], noise, self._tolerance)
