"""Which op's backward is wrong: screen them all together, then check each suspect by itself."""

import dataclasses
import functools
import math

import numpy as np

from tape.checking import diagnosis, differences
from tape.checking.differences import FiniteDifferences, Judgement, Tolerance, Verdict
from tape.checking.isolation import Nudge, Rerun, Suspect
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
_DECIDED = Verdict.RIGHT, Verdict.WRONG


class OpCheck:
    """The verdicts on the ops between the checked tensors and the outputs."""

    def __init__(self, run: Backward, tolerance: Tolerance, rng: np.random.Generator) -> None:
        self._run, self._tolerance, self._rng = run, tolerance, rng
        self._found: dict[tuple[object, ...], Finding] = {}  # one for each op and line
        self.kinked: list[Call] = []
        self.undecided = list(run.calls)
        for attempt, (where, scaling) in enumerate(_ATTEMPTS):
            skipped = set(self.kinked if where == "here" else ())
            calls = [call for call in self.undecided if call not in skipped]
            verdicts = self._attempt(calls, where, scaling, thorough=attempt == 0)
            if where == "here":
                self.kinked += [call for call, one in verdicts.items() if one is Verdict.KINK]
            self.undecided = [call for call in self.undecided if verdicts.get(call) not in _DECIDED]
        # Steps in proportion to a tiny input may vanish beside the op's other terms.
        tiny = {i for i in run.log.live if differences.typical(run.log.values[i]) < 1e-3}
        self._attempt(self._cleared([c for c in run.calls if tiny & {*c.varying}]), "here", "unit")
        if calls := self._cleared(self.kinked):
            self._check_kinks(calls)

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
            nudge = Nudge({i: run.log.values[i] for i in used}, direction, dys)
            self._run = run
            share = miss / step / (2 * len(run.calls))
            for call, found in self._screen(run.calls, nudge, share=share).items():
                if found.verdict is Verdict.WRONG:  # it matters, even if it is within tolerance
                    self._recheck(call, nudge, Tolerance(1e-3 * self._tolerance.relative, 0))

    def _cleared(self, calls: list[Call]) -> list[Call]:
        return [one for one in calls if one not in self.undecided and one.site not in self._found]

    def _attempt(
        self, calls: list[Call], where: str, scaling: str, thorough: bool = False
    ) -> dict[Call, Verdict]:
        nudge, verdicts = self._nudge(calls, where, scaling), {}
        for call, (verdict, *_) in self._screen(calls, nudge, thorough).items() if calls else ():
            is_suspect = verdict is Verdict.WRONG
            verdicts[call] = self._recheck(call, nudge, self._tolerance) if is_suspect else verdict
        return verdicts

    def _nudge(self, calls: list[Call], where: str, scaling: str) -> Nudge:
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
        return Nudge(point, direction, dys)

    def _screen(
        self, calls: list[Call], nudge: Nudge, thorough: bool = False, share: float | None = None
    ) -> dict[Call, Judgement]:
        """Judge the ops along one line. `share` is the least error that is of interest."""
        rerun = functools.partial(Rerun, self._run.log, calls)
        start = rerun(nudge.point, True).ops
        twins = rerun(nudge.point, True).ops if thorough else {}

        @functools.cache
        def rises(t: float) -> dict[int, float]:  # all the ops share one run for each step
            ops = rerun({i: x + t * nudge.direction[i] for i, x in nudge.point.items()}, False).ops
            pairs = {i: (ops[i].results, start[i].results) for i in ops if i in start}
            return {i: differences.rise(nudge.dys[i], *pair) for i, pair in pairs.items()}

        def rise(call: Call, t: float) -> float:
            return rises(t).get(call.index, math.nan)

        lines, judgements = [], {}
        for call in calls:  # every closure first, before another run can disturb what they saved
            if op := start.get(call.index):
                dys = nudge.dys[call.index]
                dxs = op.backward(dys)
                if twin := twins.get(call.index):
                    self._add(call, diagnosis.side_effect(call, op, twin, dys, dxs, self._rng))
                flaw = diagnosis.not_finite(call, nudge.point, dxs) if op.is_finite() else None
                claim = differences.claim_along([*dxs.values()], [nudge.direction[i] for i in dxs])
                lines.append((call, claim, nudge.noise(call, op, dxs), flaw))
        for call, (slope, size, unit), noise, flaw in lines:
            judge = FiniteDifferences(functools.partial(rise, call), noise).judge
            if math.isfinite(slope):
                tolerance = self._tolerance.at(call.epsilon) if share is None else Tolerance(1, 0)
                judgements[call] = judge(slope, size if share is None else share, unit, tolerance)
            elif flaw and judge(0, 0, unit, Tolerance(0, 0)).verdict in _DECIDED:  # it has a slope
                self._add(call, flaw)
        return judgements

    def _recheck(self, call: Call, nudge: Nudge, tolerance: Tolerance) -> Verdict:
        if (earlier := self._found.get(call.site)) and len(earlier.repeats) >= 2:
            self._add(call, earlier)  # in a long loop, three rechecks of one line are enough
            return Verdict.WRONG
        suspect = Suspect(self._run.log, call, nudge, tolerance, early=True)
        if suspect.verdict is not Verdict.RIGHT:
            # Nudged early, an op also feels whatever its caller computed from the same `.data`.
            late = Suspect(self._run.log, call, nudge, tolerance, early=False)
            is_open = suspect.verdict is not Verdict.WRONG
            if late.verdict is Verdict.RIGHT or (is_open and late.has_moved):
                suspect = late
        if suspect.verdict is Verdict.WRONG:
            self._add(call, earlier or diagnosis.wrong_gradient(suspect, self._rng))
        return suspect.verdict

    def _check_kinks(self, calls: list[Call]) -> None:
        """An op that is right near a kink is free in its choice of slope there, within limits."""
        nudge = self._nudge(calls, "here", "own")
        self._check_sides(calls, nudge)
        for i, x in nudge.point.items():  # equal entries stay equal, so a maximum meets no kink
            nudge.direction[i] = np.where(x == 0, 1.0, np.abs(differences.finite(x)))
        for call, found in self._screen(calls, nudge).items():
            if found.verdict is Verdict.WRONG:
                tie = "Where entries are tied, their shares of dy do not add up. When they rise"
                numbers = diagnosis.versus(found.claim, found.estimate)
                self._add(call, call.finding("at a kink", f"{tie} together, {numbers}"))

    def _check_sides(self, calls: list[Call], nudge: Nudge) -> None:
        """An op that works entry by entry must choose a slope between those on the two sides."""
        rerun = functools.partial(Rerun, self._run.log, calls, complete=False)
        draws = [self._nudge(calls, "here", "own").direction for _ in _SIDES]
        shifts = [{i: _SIDES[k] * abs(v) for i, v in one.items()} for k, one in enumerate(draws)]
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
            claims = np.ravel(op.backward(dys)[i] / dys[0])
            gaps, scatter = abs(right - left), abs(left - left_again) + abs(right - right_again)
            is_outside = (abs(2 * claims - left - right) > 1.02 * gaps) & (gaps > 0.01 * gaps.max())
            if is_outside.any() and scatter.max() < 1e-5 * gaps.max():
                k = is_outside.argmax()
                message = (
                    f"At the kink at {nudge.point[i].flat[k]:.6g} it gives the slope "
                    f"{claims[k]:.6g}, which is not between that on the left, "
                    f"{left[k] + 0.0:.6g}, and that on the right, {right[k] + 0.0:.6g}."
                )
                self._add(call, call.finding("at a kink", message))

    def _add(self, call: Call, finding: Finding | None) -> None:
        """Note a finding. The same op on the same line, as in a loop, joins the earlier one."""
        if finding is None:
            return
        first = self._found.setdefault(call.site, finding)
        if call.position is not None and call.position not in (first.position, *first.repeats):
            repeats = (*first.repeats, call.position)
            self._found[call.site] = dataclasses.replace(first, repeats=repeats)
