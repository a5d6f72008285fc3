"""The gradient of the whole function against finite differences, one tensor at a time."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tape.checking import differences
from tape.checking.differences import Judgement, Tolerance, Verdict, WeightedSum
from tape.checking.log import RunLog
from tape.checking.problem import Float64Graph, as_tuple
from tape.checking.report import Row
from tape.core import Tensor
from tape.core.writes import Backward
from tape.kernels import Array

_SHAKE = 1e-4  # far above rounding, so that a jump at a kink counts for little


class _Shaken(RunLog):
    """A run in which each result is slightly off."""

    def record(self, name: str, value: Any, inputs: tuple[Tensor, ...], backward: Backward) -> Any:
        result, rng = (
            super().record(name, value, inputs, backward),
            np.random.default_rng(len(self)),
        )
        for y in as_tuple(result):
            if y.requires_grad:
                y.data = np.asarray(y.data * (1 + _SHAKE * differences.signs(rng, y.shape)))
        return result


class BackwardPass:
    """That of a logged run, from a randomly weighted sum of its outputs."""

    def __init__(self, log: RunLog, weights: list[Array]) -> None:
        self.log, self.weights, self.gradients = log, weights, log.gradients(weights)
        self.ops = [op for op in log.needed if op.varying]  # from a checked tensor to an output
        self.connected = {log.numbers.get(y) for y in log.outputs}
        self.connected.update(*[[*op.varying, *(op.unlisted or ())] for op in self.ops])

        # Each value is rounded, and its gradient says how much the sum feels that.
        felt = [dy * y for dy, y in zip(weights, log.results, strict=True)]
        felt += [self.gradients[i] * log.values[i] for i in log.live]
        self.epsilon = max([differences.EPSILON, *[op.epsilon for op in log.ops if op.varying]])
        self._noise = self.epsilon * differences.norm(felt)

    @functools.cached_property
    def _doubt(self) -> float:
        """The gradients are rounded too: shake each value, and see how much they feel that."""
        try:
            shaken = _Shaken(self.log.problem, self.log.point).gradients(self.weights)
            felt = [(shaken[i] - self.gradients[i]) * self.log.values[i] for i in self.log.live]
        except Exception:  # the shake left the domain, or led down another branch
            return 0.0
        return differences.EPSILON / _SHAKE * differences.norm(felt)

    def moved(self, number: int, values: Array) -> list[Array]:
        """The point, with new values for one of its tensors."""
        return [values if i == number else x for i, x in enumerate(self.log.point)]

    def function(self, number: int, tolerance: Tolerance) -> WeightedSum:
        """The weighted sum as a function of one checked tensor."""
        problem, point = self.log.problem, self.log.point
        return WeightedSum(
            lambda x: [y.data for y in problem.run(Float64Graph(problem), self.moved(number, x))],
            lambda dys: RunLog(problem, point).gradients(dys)[number],
            point[number], self.log.results, self.weights, self.gradients[number], self._noise,
            tolerance.at(self.epsilon), self._doubt,
        )  # fmt: skip


class Comparison:
    """The verdict on one tensor's gradient: its `row` of the report, and a `line` that fails."""

    def __init__(
        self, run: BackwardPass, number: int, tolerance: Tolerance, by_entry: bool,
        rng: np.random.Generator,
    ) -> None:  # fmt: skip
        self.run, self.number, self._tolerance, self._rng = run, number, tolerance, rng
        self._f, self._by_entry = run.function(number, tolerance), by_entry
        movable = np.isfinite(self._f.point)
        broken = np.flatnonzero(movable & ~np.isfinite(self._f.gradient))
        self.is_finite, self.is_used = not len(broken), number in run.connected
        if self.is_finite:
            self._here = self._judge(np.flatnonzero(movable).tolist() if by_entry else [None])
        else:
            flat = int(broken[0])
            claim = float(self._f.gradient.flat[flat])
            self._here = {flat: Judgement(Verdict.WRONG, claim, self._f.slope(flat), 0, 0)}
        self._found = dict(self._here)  # and what is found nearby, in place of any non-verdict
        self._look_nearby()
        self.is_wrong, self.has_moved = self._has(Verdict.WRONG), self._f.has_moved
        self.is_resolved = self._has(Verdict.RIGHT) and (by_entry or not self._open())
        self.row = self._row(int(movable.sum()), is_nearby=self.run is not run)

    @functools.cached_property
    def line(self) -> tuple[Array, float]:
        """A small shift of the tensor that shows the error, and the error in the sum's rise."""
        flat, found = self._worst()
        if flat is None:
            flat = self._steepest()
            found = self._f.entry(flat)
        shift = np.zeros(self._f.point.shape)
        shift.flat[flat] = found.step
        return shift, abs(found.claim - found.estimate) * found.step

    def shifted(self, sign: int) -> RunLog:
        """A run at one end of that line."""
        point = self.run.moved(self.number, self._f.point + sign * self.line[0])
        return RunLog(self.run.log.problem, point)

    def is_right_nearby(self) -> bool:
        """Whether the error is confined to the very point that was checked."""
        run = next(self._nearby_runs(), None)
        f = run.function(self.number, self._tolerance) if run else None
        return f is not None and f.search(self._rng)[0].verdict is Verdict.RIGHT

    def _steepest(self) -> int:
        return int(np.where(np.isfinite(self._f.point), np.abs(self._f.gradient), -1).argmax())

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
        steepest = self._steepest()
        found[steepest] = f.entry(steepest)
        if found[steepest].verdict is not Verdict.WRONG:
            judgement, where = f.search(self._rng)
            found[where] = judgement
        return found

    def _look_nearby(self) -> None:
        """A kink must not shelter a bug: what had no verdict is checked again a little way off."""
        runs = self._nearby_runs()
        while self._open() and not self._has(Verdict.WRONG) and (run := next(runs, None)):
            first, self._f = self._f, run.function(self.number, self._tolerance)
            there = self._judge(self._open())
            if any(found.verdict is Verdict.WRONG for found in there.values()):
                self.run, self._found = run, there
                return
            self._f = first
            for flat in self._open():
                if flat in there and there[flat].verdict is Verdict.RIGHT:
                    self._found[flat] = there[flat]
                elif not self._by_entry and flat is not None:
                    del self._found[flat]  # the direction speaks for it

    def _nearby_runs(self) -> Iterator[BackwardPass]:
        for upwards in (False, True, True):  # upwards, for a domain that starts at 0
            point = [differences.nearby(self._rng, x, upwards) for x in self.run.log.point]
            try:
                run = BackwardPass(RunLog(self.run.log.problem, point), self.run.weights)
            except Exception:  # outside the domain
                continue
            if np.isfinite(run.gradients[self.number][np.isfinite(point[self.number])]).all():
                yield run

    def _worst(self) -> tuple[int | None, Judgement]:
        """A wrong entry; or else, of those at the user's own point, the closest to being wrong."""

        def rank(item: tuple[int | None, Judgement]) -> tuple[bool, bool, bool, float]:
            flat, (verdict, claim, estimate, _, allowance) = item
            miss = abs(claim - estimate)
            share = miss / allowance if allowance > 0 else float(miss > 0)  # of what is allowed
            return verdict is Verdict.WRONG, flat is not None, verdict is Verdict.RIGHT, share

        return max((self._found if self.is_wrong else self._here).items(), key=rank)

    def _row(self, count: int, is_nearby: bool) -> Row:
        flat, worst = self._worst()
        verdicts = [found.verdict for found in self._here.values()]
        kinks = verdicts.count(Verdict.KINK)
        if self.is_wrong:
            status = "WRONG nearby" if is_nearby else "WRONG"
        elif not self.is_used:
            status = "unused"
        elif kinks or self._open():
            status = "kink" if kinks else "unresolved"
        else:
            status = "ok nearby" if Verdict.UNRESOLVED in verdicts else "ok"
        f, problem, output = self._f, self.run.log.problem, None
        is_scalar = len(f.dys) == 1 and f.dys[0].size == 1
        scale = 1 / f.dys[0].item() if is_scalar else 1.0  # then show the gradient itself
        claim, truth = worst.claim * scale + 0.0, worst.estimate * scale + 0.0
        is_hidden = self.is_wrong and self.is_finite and not is_scalar  # by the random weights
        if is_hidden and flat is not None:
            one = f.derivative(flat, worst.step, problem.output_names)
            output, claim, truth = one or (None, claim, truth)
        return Row(
            problem.names[problem.tensors[self.number]], f.point.shape,
            "entries" if self._by_entry else "directions", count,
            None if flat is None else f.index(flat), claim, truth, status,
            kinks, 0 if self.is_wrong else len(self._open()), output,
        )  # fmt: skip
