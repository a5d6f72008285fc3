"""Which op's backward is wrong: screen them all together, then check each suspect by itself."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from tape.checking import diagnosis, differences
from tape.checking.differences import Claim, FiniteDifferences, Judgement, Tolerance, Verdict
from tape.checking.isolation import EarlyRerun, Isolated, Perturbation, Rerun, Suspect, Values
from tape.checking.report import Finding
from tape.checking.runs import Call, RunLog
from tape.checking.whole import Backward
from tape.kernels import Array

# Where to look, and with what steps, for as long as an op has no verdict.
_ATTEMPTS = (
    ("here", "typical"), ("here", "own"), ("nearby", "typical"), ("here", "unit"),
    ("above", "own"),
)  # fmt: skip
# Each side twice, by unrelated steps: only an entry-by-entry op shows the same slopes again.
_SIDES = (-1e-7, -1e-8, 1e-7, 1e-8)


class OpCheck:
    """The verdicts on the ops between the checked tensors and the outputs."""

    def __init__(self, run: Backward, tolerance: Tolerance, rng: np.random.Generator) -> None:
        self._run, self._tolerance, self._rng = run, tolerance, rng
        self._found: dict[tuple[object, ...], Finding] = {}  # one for each op and line
        self.kinked: list[Call] = []
        self.undecided = list(run.calls)
        for attempt, (where, scaling) in enumerate(_ATTEMPTS):
            skipped = set(self.kinked if where == "here" else ())
            if calls := [call for call in self.undecided if call not in skipped]:
                self._attempt(calls, where, scaling, thorough=attempt == 0)
        self._check_tiny_inputs()
        self._check_kinks()

    @property
    def findings(self) -> list[Finding]:
        return list(self._found.values())

    def follow(self, run: Backward, number: int, shift: Array, miss: float) -> None:
        """Look for the source of a known error, with the very nudge and dy that showed it.

        Along that line the whole function's error is the sum of its ops' errors, so one of them
        has a fair share of it, however well it hid among larger terms before.
        """
        step = differences.STEPS[differences.FIRST]
        try:
            up, down = (
                RunLog(run.problem, run.moved(number, run.point[number] + sign * shift)).values
                for sign in (1, -1)
            )
            used = {i for call in run.calls for i in call.varying}
            direction = {i: differences.finite(up[i] - down[i]) / (2 * step) for i in used}
        except Exception:  # the nudge left the domain, or led down another branch
            return
        if run.calls and miss > 0:
            dys = {call.index: [run.gradients[i] for i in call.outputs] for call in run.calls}
            nudge = Perturbation({i: run.log.values[i] for i in used}, direction, dys)
            self._run = run
            share = miss / step / (2 * len(run.calls))
            for call, found in self._screen(run.calls, nudge, share=share).items():
                if found.verdict is Verdict.WRONG:  # it matters, even if it is within tolerance
                    self._recheck(call, nudge, Tolerance(1e-3 * self._tolerance.relative, 0))

    def _attempt(self, calls: list[Call], where: str, scaling: str, thorough: bool) -> None:
        nudge, decided = self._perturbation(calls, where, scaling), set()
        for call, found in self._screen(calls, nudge, thorough=thorough).items():
            verdict = found.verdict
            if verdict is Verdict.WRONG:
                verdict = self._recheck(call, nudge, self._tolerance)
            if verdict in (Verdict.RIGHT, Verdict.WRONG):
                decided.add(call)
            elif verdict is Verdict.KINK and where == "here":
                self.kinked.append(call)
        self.undecided = [call for call in self.undecided if call not in decided]

    def _perturbation(self, calls: list[Call], where: str, scaling: str) -> Perturbation:
        values, rng = self._run.log.values, self._rng
        point = {i: values[i] for call in calls for i in call.varying}
        if where != "here":
            point = {i: differences.nearby(rng, x, where == "above") for i, x in point.items()}
        direction = {
            i: differences.signs(rng, x.shape) * differences.units(x, scaling)
            for i, x in point.items()
        }
        dys = {
            call.index: differences.weights_for(rng, [values[i] for i in call.outputs])
            for call in calls
        }
        return Perturbation(point, direction, dys)

    def _screen(
        self, calls: list[Call], nudge: Perturbation, *, thorough: bool = False,
        share: float | None = None,
    ) -> dict[Call, Judgement]:  # fmt: skip
        """Judge the ops along one line. `share` is the least error that is of interest."""
        rerun = functools.partial(Rerun, self._run.problem, self._run.log, calls)
        start = rerun(nudge.point, complete=True)
        twins = rerun(nudge.point, complete=True).ops if thorough else {}
        rise = nudge.rises(rerun, start, calls)
        lines: list[tuple[Call, Claim, FiniteDifferences, Finding | None]] = []
        for call in calls:  # every closure first, before another run can disturb what they saved
            if op := start.ops.get(call.index):
                gradients = self._backward(call, nudge, op, twins.get(call.index))
                noise = nudge.noise(call, op, gradients)
                numeric = FiniteDifferences(functools.partial(rise, call), noise)
                flaw = (
                    diagnosis.not_finite(call, nudge.point, gradients) if op.is_finite() else None
                )
                lines.append((call, nudge.claim(gradients), numeric, flaw))
        judgements = {}
        for call, claim, numeric, flaw in lines:
            if not math.isfinite(claim.slope):
                self._add(call, flaw if flaw and numeric.has_slope(claim.unit) else None)
            elif share is None:
                judgements[call] = numeric.judge(*claim, self._tolerance)
            else:
                judgements[call] = numeric.judge(claim.slope, share, claim.unit, Tolerance(1, 0))
        return judgements

    def _backward(
        self, call: Call, nudge: Perturbation, op: Isolated, twin: Isolated | None
    ) -> Values:
        """The op's gradients. A twin, as a closure may be good for one call only, does the same
        on gradients that are not clear: some mistakes spoil nothing until a value is used twice."""
        effect = op.backward(nudge.dys[call.index])
        if twin is not None:
            start = {
                i: differences.signs(self._rng, dx.shape) * (differences.norm([dx]) or 1.0)
                for i, dx in effect.gradients.items()
            }
            after = twin.backward(nudge.dys[call.index], start).gradients
            self._add(call, diagnosis.side_effects(call, effect, start, after))
        return effect.gradients

    def _recheck(self, call: Call, nudge: Perturbation, tolerance: Tolerance) -> Verdict:
        if (earlier := self._found.get(self._key(call))) and len(earlier.repeats) >= 2:
            self._add(call, earlier)  # in a long loop, three rechecks of one line are enough
            return Verdict.WRONG
        early, late = (
            Suspect(kind, self._run.problem, self._run.log, call, nudge, tolerance)
            for kind in (EarlyRerun, Rerun)
        )
        suspect, verdict = early, early.judge()
        if verdict is not Verdict.RIGHT:
            # Nudged early, an op also feels whatever its caller computed from the same `.data`.
            second = late.judge()
            if second is Verdict.RIGHT or (verdict is not Verdict.WRONG and late.has_moved):
                suspect, verdict = late, second
        if verdict is Verdict.WRONG:
            self._add(call, earlier or diagnosis.wrong_gradient(suspect, self._rng))
        return verdict

    def _check_tiny_inputs(self) -> None:
        """Steps in proportion to a tiny input may vanish beside the op's other terms."""
        values, cleared = self._run.log.values, set(self._run.calls) - set(self.undecided)
        calls = [
            call
            for call in self._run.calls
            if call in cleared
            and self._key(call) not in self._found
            and any(differences.typical(values[i]) < 1e-3 for i in call.varying)
        ]
        if calls:
            nudge = self._perturbation(calls, "here", "unit")
            for call, found in self._screen(calls, nudge).items():
                if found.verdict is Verdict.WRONG:
                    self._recheck(call, nudge, self._tolerance)

    def _check_kinks(self) -> None:
        """An op that is right near a kink is free in its choice of slope there, within limits."""
        calls = [
            call
            for call in self.kinked
            if call not in self.undecided and self._key(call) not in self._found
        ]
        if not calls:
            return
        nudge = self._perturbation(calls, "here", "own")
        for call, finding in _outside_their_sides(self._run, calls, nudge, self._rng):
            self._add(call, finding)
        nudge.direction = {i: _keeping_ties(x) for i, x in nudge.point.items()}
        for call, found in self._screen(calls, nudge).items():
            if found.verdict is Verdict.WRONG:
                self._add(call, _unshared_tie(call, found))

    @staticmethod
    def _key(call: Call) -> tuple[object, ...]:
        return call.name, call.places

    def _add(self, call: Call, finding: Finding | None) -> None:
        """Note a finding. The same op on the same line, as in a loop, joins the earlier one."""
        if finding is None:
            return
        first = self._found.setdefault(self._key(call), finding)
        if call.position is not None and call.position not in (first.position, *first.repeats):
            repeats = (*first.repeats, call.position)
            self._found[self._key(call)] = dataclasses.replace(first, repeats=repeats)


def _keeping_ties(x: Array) -> Array:
    """A direction in which equal entries stay equal, so that a maximum meets no kink."""
    return np.where(x == 0, 1.0, np.abs(differences.finite(x)))


def _unshared_tie(call: Call, found: Judgement) -> Finding:
    return call.finding(
        "at a kink",
        "Where entries are tied, their shares of dy do not add up. When they rise together, it "
        f"gives {found.claim + 0.0:.6g} where finite differences give {found.estimate + 0.0:.6g}.",
    )


def _outside_their_sides(
    run: Backward, calls: list[Call], nudge: Perturbation, rng: np.random.Generator
) -> Iterator[tuple[Call, Finding]]:
    """An op that works entry by entry must choose a slope between those on the two sides."""
    rerun = functools.partial(Rerun, run.problem, run.log, calls)
    shifts = [
        {i: size * np.abs(v * differences.signs(rng, v.shape)) for i, v in nudge.direction.items()}
        for size in _SIDES
    ]
    sides = [rerun({i: x + shift[i] for i, x in nudge.point.items()}).ops for shift in shifts]
    start = rerun(nudge.point, complete=True).ops
    for call in calls:
        (i, *others), dys = call.varying, nudge.dys[call.index]
        could_be_entrywise = not others and [dy.shape for dy in dys] == [nudge.point[i].shape]
        if not could_be_entrywise or not all(call.index in ops for ops in (start, *sides)):
            continue
        op = start[call.index]
        left, left_again, right, right_again = (
            np.ravel((ops[call.index].results[0] - op.results[0]) / shift[i])
            for ops, shift in zip(sides, shifts, strict=True)
        )
        claims = np.ravel(op.backward(dys).gradients[i] / dys[0])
        gaps, scatter = abs(right - left), abs(left - left_again) + abs(right - right_again)
        is_outside = (abs(claims - (left + right) / 2) > 0.51 * gaps) & (gaps > 0.01 * gaps.max())
        if is_outside.any() and scatter.max() < 1e-5 * gaps.max():
            k = is_outside.argmax()
            message = (
                f"At the kink at {nudge.point[i].flat[k]:.6g} it gives the slope {claims[k]:.6g}, "
                f"which is not between that on the left, {left[k] + 0.0:.6g}, and that on the "
                f"right, {right[k] + 0.0:.6g}."
            )
            yield call, call.finding("at a kink", message)
