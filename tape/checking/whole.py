"""The gradient of the whole function against finite differences, one tensor at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tape.checking import differences
from tape.checking.differences import Judgement, ScalarFunction, Tolerance, Verdict
from tape.checking.report import Row, subscript
from tape.checking.runs import Call, Float64Graph, Problem, RunLog
from tape.kernels import Array


class Backward:
    """A logged run, and its backward pass from a randomly weighted sum of the outputs."""

    def __init__(self, problem: Problem, log: RunLog, weights: list[Array]) -> None:
        self.problem, self.log, self.weights = problem, log, weights
        self.point = log.values[: len(problem.tensors)]
        outputs = [Float64Graph.operands(log, y)[0] for y in log.outputs]

        def seed(_: Array) -> None:
            for y, dy in zip(outputs, weights, strict=True):
                y.accumulate(dy)

        total = Float64Graph.record(log, "gradcheck", np.zeros(()), tuple(outputs), seed)
        if total.requires_grad:
            log.backward(total)
        self.gradients = [x.grad.copy() for x in log.tensors]

        # Each value is rounded, and its gradient says how much the sum feels that.
        felt = [dy * y for dy, y in zip(weights, log.results, strict=True)]
        felt += [self.gradients[i] * log.values[i] for i in log.live]
        epsilons = [call.epsilon for call in log.calls if call.varying]
        self._noise = max(epsilons, default=differences.EPSILON) * differences.norm(felt)

        # The ops that lead from a checked tensor to an output, whatever their closures did.
        needed = {log.number(y) for y in log.outputs}
        self.calls: list[Call] = []
        for call in reversed(log.calls):
            if call.varying and not needed.isdisjoint(call.outputs):
                self.calls.append(call)
                needed.update(call.varying)
        self.connected = needed.union(*[call.unlisted or () for call in self.calls])

    def moved(self, number: int, values: Array) -> list[Array]:
        """The point, with new values for one of its tensors."""
        return [values if i == number else x for i, x in enumerate(self.point)]

    def results(self, number: int, values: Array) -> list[Array]:
        """The function's results, with new values for one tensor."""
        ys = self.problem.run(Float64Graph(self.problem), self.moved(number, values))
        return [y.data for y in ys]

    def function(self, number: int, tolerance: Tolerance) -> ScalarFunction:
        """The weighted sum as a function of one checked tensor."""

        def rise(values: Array) -> float:
            try:
                ys = self.results(number, values)
                triples = zip(self.weights, ys, self.log.results, strict=True)
                return sum(differences.inner(dy, y - before) for dy, y, before in triples)
            except Exception:  # a nudge may leave the function's domain
                return math.nan

        point, gradient = self.point[number], self.gradients[number]
        return ScalarFunction(rise, point, gradient, self._noise, tolerance)


class Comparison:
    """The verdict on one tensor's gradient: its `row` of the report, and a `line` that fails."""

    def __init__(
        self, run: Backward, number: int, tolerance: Tolerance, by_entry: bool,
        rng: np.random.Generator,
    ) -> None:  # fmt: skip
        self.run, self.number, self._tolerance, self._rng = run, number, tolerance, rng
        self._by_entry = by_entry
        self._f = run.function(number, tolerance)
        movable = np.isfinite(self._f.point)
        broken = np.flatnonzero(movable & ~np.isfinite(self._f.gradient))
        self.is_finite = not len(broken)
        self.is_used = number in run.connected
        if self.is_finite:
            self._here = self._judge(np.flatnonzero(movable).tolist() if by_entry else [None])
        else:
            flat = int(broken[0])
            claim = float(self._f.gradient.flat[flat])
            self._here = {flat: Judgement(Verdict.WRONG, claim, self._f.slope(flat), 0, 0)}
        self._found = dict(self._here)  # and what is found nearby, in place of any non-verdict
        self._look_nearby()
        self.row = self._row(int(movable.sum()))

    @property
    def is_wrong(self) -> bool:
        return self._has(Verdict.WRONG)

    @property
    def is_resolved(self) -> bool:
        return self._has(Verdict.RIGHT) and (self._by_entry or not self._open())

    def line(self) -> tuple[Array, float]:
        """A small shift of the tensor that shows the error, and the error in the sum's rise."""
        flat, found = self._worst()
        if flat is None:
            flat = self._f.steepest()
            found = self._f.entry(flat)
        shift = np.zeros(self._f.point.shape)
        shift.flat[flat] = found.step
        return shift, abs(found.claim - found.estimate) * found.step

    def is_right_nearby(self) -> bool:
        """Whether the error is confined to the very point that was checked."""
        run = next(self._nearby_runs(), None)
        if run is None:
            return False
        found, _ = run.function(self.number, self._tolerance).search(self._rng)
        return found.verdict is Verdict.RIGHT

    def _has(self, verdict: Verdict) -> bool:
        return any(found.verdict is verdict for found in self._found.values())

    def _open(self) -> list[int | None]:
        undecided = Verdict.KINK, Verdict.UNRESOLVED
        return [flat for flat, found in self._found.items() if found.verdict in undecided]

    def _judge(self, entries: Sequence[int | None]) -> dict[int | None, Judgement]:
        """By entry, up to the first that is wrong. The key None stands for a random direction."""
        f, found = self._f, dict[int | None, Judgement]()
        if self._by_entry:
            claims = f.gradient.ravel().tolist()
            misses = {i: abs(f.slope(i) - claims[i]) for i in entries if i is not None}
            for flat in sorted(misses, key=lambda i: -misses[i] if misses[i] > 0 else 0):
                found[flat] = f.entry(flat)
                if found[flat].verdict is Verdict.WRONG:
                    break
            return found
        steepest = f.steepest()
        found[steepest] = f.entry(steepest)
        if found[steepest].verdict is not Verdict.WRONG:
            judgement, where = f.search(self._rng)
            found[where] = judgement
        return found

    def _look_nearby(self) -> None:
        """A kink must not shelter a bug: what had no verdict is checked again a little way off."""
        self._is_nearby = False
        runs = self._nearby_runs()
        while self._open() and not self.is_wrong and (run := next(runs, None)):
            first = self._f
            self._f = run.function(self.number, self._tolerance)
            there = self._judge(self._open())
            if any(found.verdict is Verdict.WRONG for found in there.values()):
                self.run, self._found, self._is_nearby = run, there, True
                return
            self._f = first
            for flat in self._open():
                if flat in there and there[flat].verdict is Verdict.RIGHT:
                    self._found[flat] = there[flat]
                elif not self._by_entry and flat is not None:
                    del self._found[flat]  # the direction speaks for it

    def _nearby_runs(self) -> Iterator[Backward]:
        problem = self.run.problem
        for upwards in (False, True, True):  # upwards, for a domain that starts at 0
            point = [differences.nearby(self._rng, x, upwards) for x in self.run.point]
            try:
                run = Backward(problem, RunLog(problem, point), self.run.weights)
            except Exception:  # outside the domain
                continue
            if np.isfinite(run.gradients[self.number][np.isfinite(point[self.number])]).all():
                yield run

    def _worst(self) -> tuple[int | None, Judgement]:
        """A wrong entry; or else, of those at the user's own point, the closest to being wrong."""

        def rank(item: tuple[int | None, Judgement]) -> tuple[bool, bool, bool, float]:
            flat, found = item
            is_wrong, is_right = found.verdict is Verdict.WRONG, found.verdict is Verdict.RIGHT
            return is_wrong, flat is not None, is_right, found.error_ratio

        return max((self._found if self.is_wrong else self._here).items(), key=rank)

    def _row(self, count: int) -> Row:
        flat, worst = self._worst()
        verdicts = [found.verdict for found in self._here.values()]
        kinks = verdicts.count(Verdict.KINK)
        if self.is_wrong:
            status = "WRONG nearby" if self._is_nearby else "WRONG"
        elif not self.is_used:
            status = "unused"
        elif kinks or self._open():
            status = "kink" if kinks else "unresolved"
        else:
            status = "ok nearby" if Verdict.UNRESOLVED in verdicts else "ok"
        weights = self.run.weights
        is_scalar = len(weights) == 1 and weights[0].size == 1
        scale = 1 / weights[0].item() if is_scalar else 1.0  # then show the gradient itself
        row = Row(
            name=self.run.problem.names[self.number],
            shape=self._f.point.shape,
            method="entries" if self._by_entry else "directions",
            entries=count,
            index=None if flat is None else self._f.index(flat),
            analytic=worst.claim * scale + 0.0,
            numeric=worst.estimate * scale + 0.0,
            status=status,
            kinks=kinks,
            unresolved=0 if self.is_wrong else len(self._open()),
        )
        if self.is_wrong and self.is_finite and not is_scalar and flat is not None:
            return self._for_one_output(row, flat, worst.step)
        return row

    def _for_one_output(self, row: Row, flat: int, step: float) -> Row:
        """The row with one ∂y[i]/∂x[j], which can be worked by hand, in place of a weighted sum."""
        run, number, problem = self.run, self.number, self.run.problem
        found = differences.one_derivative(
            lambda x: run.results(number, x),
            lambda dys: Backward(problem, RunLog(problem, run.point), dys).gradients[number],
            run.point[number], flat, step, run.weights,
        )  # fmt: skip
        if found is None:
            return row
        which, index, claim, truth = found
        output = problem.output_names[which] + subscript(index) * bool(index)
        return dataclasses.replace(row, analytic=claim, numeric=truth, output=output)
