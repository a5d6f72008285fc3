"""Every op taken alone, all of them in one run of the function.

An op cannot be called again by itself: a user's is any Python that ends in `g.record`. So the whole
function runs again, on a graph that nudges each op's inputs just before the op reads them, notes
what the op makes of them, and hands on the *original* result. No op feels another's nudge, and two
runs give a central difference for every op on the tape.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tape.checking.differences import Tolerance, Verdict, WeightedSum, norm, same, signs
from tape.checking.log import AdaptedBackward, Closure, LoggedOp, RunLog, bound_again
from tape.checking.problem import Float64Graph, as_tuple, leaves_of
from tape.checking.report import Finding
from tape.core import Operand, Tensor, gradients
from tape.core.writes import Backward
from tape.kernels import Array

Values = dict[int, Array]  # by the numbers of a log


class _Finished(BaseException):
    """Ends a run early. No Exception, so that the function's own handlers let it through."""


class IsolatedOp:
    """An op as it ran on inputs of our choosing."""

    def __init__(
        self, op: LoggedOp, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...],
        backward: Backward, checked: dict[Tensor, str],
    ) -> None:  # fmt: skip
        self.op, self.closure, self._outputs = op, Closure(backward), outputs
        self.results = [y.data.copy() for y in outputs]
        self._seen = {x: x.data for x in (*inputs, *outputs)}
        self._live = {i: x for i, x in zip(op.inputs, inputs, strict=True) if i in op.varying}
        self._inputs, self._checked = inputs, checked

    def is_finite(self) -> bool:
        """Whether all that the op read and made is finite."""
        return all(np.isfinite(values).all() for values in self._seen.values())

    def arrays(self) -> dict[str, Array]:
        """By name, the floats that the closure could use: inputs, results, and what was saved."""
        op, saved = self.op, dict[str, Any]()
        for name, tree in self.closure.variables.items():
            saved.update(leaves_of(tree, name))
        saved = {k: self._seen.get(x) if isinstance(x, Tensor) else x for k, x in saved.items()}
        saved = {k: x for k, x in saved.items() if type(x) is np.ndarray and x.dtype.kind in "fb"}
        found = {op.short(slot): self._seen[x] for slot, x in enumerate(self._inputs)}
        y = "out" if "y" in found else "y"
        for k, result in enumerate(self.results):
            own = (name for name, x in saved.items() if name.isidentifier() and same(x, result))
            name = f"{y}[{k}]" if len(self.results) > 1 else y
            found.setdefault(name if op.is_adapted else next(own, name), result)
        return found | {name: x for name, x in saved.items() if name not in found}

    def backward(self, dys: list[Array], start: Values | None = None) -> Values:
        """Run the closure once, on gradients that are clear or that hold `start`.

        It notes what else the closure has done, for `side_effects`.
        """
        live = self._live
        reachable = self._checked | self.closure.tensors if self.closure.is_users else {}
        others = {x: name for x, name in reachable.items() if x not in self._seen}
        with gradients.lock:
            earlier = {x: x.grad.copy() for x in others if x.has_grad}  # the closure may read one
            for x, values in self._seen.items():
                x.data = values
                gradients.forget(x)
            before = {number: x.data.copy() for number, x in live.items()}
            for number, gradient in (start or {}).items():
                live[number].grad = gradient
            for y, dy in zip(self._outputs, dys, strict=True):
                y.grad = dy  # a closure may read this in place of its argument
            given = [y.grad for y in self._outputs]
            self.op.run(self.closure, *given)
        found = {number: x.grad for number, x in live.items()}
        self._changes_dy = not all(map(same, given, dys))
        kept = {x for x, grad in earlier.items() if same(x.grad, grad)}
        self._unlisted = [name for x, name in others.items() if x.has_grad and x not in kept]
        self._overwritten = [i for i, x in live.items() if not same(x.data, before[i])]
        for number, x in live.items():
            if number in self._overwritten:
                x.data[...] = before[number]
            gradients.forget(x)
        return found

    def side_effects(
        self, twin: IsolatedOp, dys: list[Array], dxs: Values, rng: np.random.Generator
    ) -> Iterator[Finding]:
        """What the closure did that it should not have, when it gave `dxs`. The gravest is first.

        Some mistakes spoil nothing until a value is used twice, so it runs again on gradients that
        are not clear. That takes a twin, as a closure may be good for one call only.
        """
        op = self.op
        start = {i: signs(rng, dx.shape) * (norm([dx]) or 1.0) for i, dx in dxs.items()}
        after = twin.backward(dys, start)
        rebound = [name for name in self.closure.rebound() if name in op.names]
        if rebound and (self._unlisted or self._changes_dy):
            yield op.finding("rebound", bound_again(rebound))
        if self._unlisted:
            yield op.leaves_out(self._unlisted)
        if self._changes_dy:
            dy = f.dy if isinstance(f := self.closure.function, AdaptedBackward) else "dy"
            yield op.finding(
                "overwrites",
                f"It changes `{dy}` in place. A backward that changes its argument spoils it for "
                f"whoever reads it next: work on `{dy}.copy()`, or make a new array.",
            )
        for number in self._overwritten:
            fact = f"It overwrites the values of {op.input(number)}"
            yield op.finding("overwrites", f"{fact}, which other closures need: write to a copy.")
        for number, dx in dxs.items():
            slack, gradient = 1e-5 * np.abs(start[number]), f"the gradient of {op.input(number)}"
            lost = np.abs(after[number] - start[number] - dx) > slack
            if lost.any() and (np.abs(after[number] - dx) <= slack)[lost].all():
                harm = "loses the share of any other use of that value: call `accumulate`."
                fact = f"It assigns {gradient} instead of adding to it"
                yield op.finding("assigns", f"{fact}, which {harm}")
            if lost.any():
                why = "it changes what is already there, or draws random numbers again."
                yield op.finding("not added", f"What it adds to {gradient} varies: {why}")

    def not_finite(self, dxs: Values) -> Finding | None:
        """The first NaN or infinity among these gradients of its inputs."""
        for number, dx in dxs.items():
            for flat in np.flatnonzero(~np.isfinite(dx)):
                return self.op.finding(
                    "not finite",
                    f"From a finite dy it makes a gradient of {dx.flat[flat]}, where "
                    f"{self.op.input(number)} is {self._seen[self._live[number]].flat[flat]:.6g}. "
                    "If the op has no slope there, keep that value away from it, even in a branch "
                    "that `where` drops.",
                )
        return None


class Rerun(Float64Graph):
    """A run in which `ops` read `values` in place of their inputs.

    It stops after the last of them, unless it is to be `complete`. It must be if closures are to
    run, as later code may spoil what they have saved, or bind their variables again.

    If `early`, the inputs hold `values` from the moment they exist. That is a second opinion on one
    suspect, which may have read them sooner than it seemed to, as by way of other ops.
    """

    def __init__(
        self, log: RunLog, ops: Iterable[LoggedOp], values: Values, complete: bool = True,
        early: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(log.problem)
        self.isolated: dict[LoggedOp, IsolatedOp] = {}  # one that could not run is missing
        self._log, self._values, self._complete, self._early = log, values, complete, early
        self._wanted, self._coming = set(ops), log.ops[::-1]  # the next op is the last in the list
        self._tensors, self._asks = list(log.problem.tensors), 0  # `operands` calls of the next op
        self._swapped: dict[Tensor, Array] = {}
        point = [values.get(i, x) if early else x for i, x in enumerate(log.point)]
        with contextlib.suppress(_Finished, Exception):  # a nudge may leave an op's domain
            log.problem.run(self, point)

    def __enter__(self) -> Rerun:
        self._nudge()
        return super().__enter__()

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        tensors = super().operands(*values)
        self._asks += 1
        self._nudge()
        return tensors

    def record(self, name: str, value: Any, inputs: tuple[Tensor, ...], backward: Backward) -> Any:
        result = super().record(name, value, inputs, backward)
        op, outputs, logged = self._coming.pop(), as_tuple(result), self._log.values
        if name != op.name or [logged[i].shape for i in op.outputs] != [y.shape for y in outputs]:
            raise _Finished  # the function has taken another branch
        # If its constants are not as logged, the op is not to answer for the rise.
        if op in self._wanted and all(same(inputs[i].data, x) for i, x in op.constants.items()):
            self.isolated[op] = IsolatedOp(op, inputs, outputs, backward, self.problem.names)
        self._wanted.discard(op)
        if not self._wanted and not self._complete:
            raise _Finished
        for x, values in self._swapped.items():
            x.data = values
        for number, y in zip(op.outputs, outputs, strict=True):
            if not self._early or number in self._values:
                y.data = np.array(self._values[number] if self._early else logged[number])
        self._tensors += outputs
        self._swapped, self._asks = {}, 0
        self._nudge()
        return result

    def _nudge(self) -> None:
        """Swap in those inputs of the next op that it is about to read."""
        if self._wanted and not self._early and (op := self._coming[-1]) in self._wanted:
            for number, cue in op.varying.items():
                if cue == self._asks:
                    x = self._tensors[number]
                    self._swapped.setdefault(x, x.data)
                    x.data = np.asarray(self._values[number])


class Nudge(NamedTuple):
    """The `point` that ops read, the `direction` in which it is nudged, and the dy of each op."""

    point: Values
    direction: Values
    dys: dict[LoggedOp, list[Array]]

    def noise(self, alone: IsolatedOp, dxs: Values) -> float:
        """The rounding error of an op's weighted sum, from its results and from its inputs."""
        felt = [dy * y for dy, y in zip(self.dys[alone.op], alone.results, strict=True)]
        return alone.op.epsilon * norm(felt + [dx * self.point[i] for i, dx in dxs.items()])


class Suspect:
    """One op by itself, judged one input after another, up to the first that is wrong.

    That input is `number`, and `sum` a function of it. `found` is what is wrong, at entry `flat`.
    """

    def __init__(
        self, log: RunLog, op: LoggedOp, nudge: Nudge, tolerance: Tolerance, early: bool
    ) -> None:
        self.op, self.dys, self.inputs = op, nudge.dys[op], {i: nudge.point[i] for i in op.varying}
        self._log, self._nudge, self._tolerance, self._early = log, nudge, tolerance, early
        self.verdict, self.has_moved = Verdict.RIGHT, False
        self._verdicts: dict[int, Verdict] = {}
        for number in self.inputs:
            self.number = number
            if (f := self.function(self.inputs, self.dys, number)) is None:
                self.verdict = Verdict.UNRESOLVED
                break
            self.sum, (self.found, self.flat) = f, f.search_along(nudge.direction[number])
            self.has_moved |= f.has_moved
            self._verdicts[number] = self.found.verdict
            if self.found.verdict is not Verdict.RIGHT:
                self.verdict = self.found.verdict
            if self.verdict is Verdict.WRONG:
                break

    def verdicts(self) -> dict[int, Verdict]:
        """One for each input, also for those after the first that is wrong."""
        for number in [i for i in self.inputs if i not in self._verdicts]:
            if f := self.function(self.inputs, self.dys, number):
                found, _ = f.search_along(self._nudge.direction[number])
                self._verdicts[number] = found.verdict
        return self._verdicts

    def rerun(self, changed: Values | None = None, complete: bool = True) -> Rerun:
        return Rerun(self._log, [self.op], self.inputs | (changed or {}), complete, self._early)

    def alone(self, changed: Values | None = None, complete: bool = True) -> IsolatedOp:
        """A new run, with some inputs changed. It raises `KeyError` if the op cannot take them."""
        return self.rerun(changed, complete).isolated[self.op]

    def function(self, inputs: Values, dys: list[Array], number: int) -> WeightedSum | None:
        """The op's weighted sum, as a function of the input `number`."""
        if (start := self.rerun(inputs).isolated.get(self.op)) is None:
            return None
        dxs = start.backward(dys)
        return WeightedSum(
            lambda x: self.alone(inputs | {number: x}, complete=False).results,
            lambda dys: self.alone(inputs).backward(dys)[number],
            inputs[number], start.results, dys, dxs[number],
            self._nudge.noise(start, dxs), self._tolerance.at(self.op.epsilon),
        )  # fmt: skip
