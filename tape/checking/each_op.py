"""Which op's backward is wrong: screen them all together, then check each suspect by itself."""

import dataclasses
import functools
import math

import numpy as np

from tape.checking import causes, differences
from tape.checking.differences import FiniteDifferences, Judgement, Tolerance, Verdict, finite
from tape.checking.isolation import Nudge, Rerun, Suspect
from tape.checking.log import LoggedOp
from tape.checking.report import Finding
from tape.checking.whole import BackwardPass, Comparison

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

    def __init__(self, run: BackwardPass, tolerance: Tolerance, rng: np.random.Generator) -> None:
        self._log, self._tolerance, self._rng = run.log, tolerance, rng
        self._found: dict[object, Finding] = {}  # one for each op and line
        self._wrong: dict[object, Finding] = {}  # likewise, about values alone
        self.kinked: list[LoggedOp] = []
        self.undecided = list(run.ops)
        for attempt, (where, scaling) in enumerate(_ATTEMPTS):
            skipped = set(self.kinked if where == "here" else ())
            ops = [op for op in self.undecided if op not in skipped]
            verdicts = self._judge(self._nudge(ops, where, scaling), tolerance, attempt == 0)
            if where == "here":
                self.kinked += [op for op, one in verdicts.items() if one is Verdict.KINK]
            self.undecided = [op for op in self.undecided if verdicts.get(op) not in _DECIDED]
        # Steps in proportion to a tiny input may vanish beside the op's other terms.
        tiny = {i for i in run.log.live if differences.typical(run.log.values[i]) < 1e-3}
        ops = self._cleared([op for op in run.ops if not tiny.isdisjoint(op.varying)])
        self._judge(self._nudge(ops, "here", "unit"), tolerance)
        # One line may be almost level by chance, and the kink is not to take the blame for that.
        self._judge(self._nudge(self._cleared(self.kinked), "nearby", "typical"), tolerance, True)
        if ops := self._cleared(self.kinked):
            self._check_kinks(self._nudge(ops, "here", "own"))

    @property
    def findings(self) -> list[Finding]:
        return [self._with_values(site, finding) for site, finding in self._found.items()]

    def _with_values(self, site: object, finding: Finding) -> Finding:
        """Of a closure that writes where it should not, say whether its values are right."""
        if finding.kind != "overwrites" or any(op.site == site for op in self.undecided):
            return finding
        values = "The values that it gives are right."
        if site in self._wrong:
            values = f"The values that it gives are wrong too. {self._wrong[site].message}"
        return dataclasses.replace(finding, message=f"{finding.message}\n{values}")

    def follow(self, wrong: Comparison) -> None:
        """Look for the source of a known error, with the very nudge and dy that showed it.

        Along that line the whole function's error is the sum of its ops' errors, so one of them
        has a fair share of it, however well it hid among larger terms before.
        """
        run, step = wrong.run, differences.STEPS[differences.FIRST]
        used = {i for op in run.ops for i in op.varying}
        try:
            up, down = wrong.shifted(1).values, wrong.shifted(-1).values
            direction = {i: finite(up[i] - down[i]) / (2 * step) for i in used}
        except Exception:  # the nudge left the domain, or led down another branch
            return
        if run.ops and (miss := wrong.line[1]) > 0:
            dys = {op: [run.gradients[i] for i in op.outputs] for op in run.ops}
            nudge, self._log = Nudge({i: run.log.values[i] for i in used}, direction, dys), run.log
            finer = Tolerance(1e-3 * self._tolerance.relative, 0)  # it matters, however small
            self._judge(nudge, finer, share=miss / step / (2 * len(run.ops)))

    def _cleared(self, ops: list[LoggedOp]) -> list[LoggedOp]:
        return [op for op in ops if op not in self.undecided and op.site not in self._found]

    def _nudge(self, ops: list[LoggedOp], where: str, scaling: str) -> Nudge:
        values, rng = self._log.values, self._rng
        point = {i: values[i] for op in ops for i in op.varying}
        if where != "here":
            point = {i: differences.nearby(rng, x, where == "above") for i, x in point.items()}
        direction = {i: differences.direction(rng, x, scaling) for i, x in point.items()}
        dys = {op: differences.weights_for(rng, [values[i] for i in op.outputs]) for op in ops}
        return Nudge(point, direction, dys)

    def _judge(
        self, nudge: Nudge, tolerance: Tolerance, thorough: bool = False, share: float | None = None
    ) -> dict[LoggedOp, Verdict]:
        """Screen the ops of a nudge, and check those again that seem wrong."""
        screened = self._screen(nudge, thorough, share) if nudge.dys else {}
        return {
            op: self._recheck(op, nudge, tolerance) if verdict is Verdict.WRONG else verdict
            for op, (verdict, *_) in screened.items()
        }

    def _screen(
        self, nudge: Nudge, thorough: bool = False, share: float | None = None
    ) -> dict[LoggedOp, Judgement]:
        """Judge the ops along one line. `share` is the least error that is of interest."""
        start = Rerun(self._log, nudge.dys, nudge.point).isolated
        twins = Rerun(self._log, nudge.dys, nudge.point).isolated if thorough else {}

        @functools.cache
        def rises(t: float) -> dict[LoggedOp, float]:  # all the ops share one run for each step
            point = {i: x + t * nudge.direction[i] for i, x in nudge.point.items()}
            moved = Rerun(self._log, nudge.dys, point, complete=False).isolated
            pairs = {op: (moved[op].results, start[op].results) for op in moved if op in start}
            return {op: differences.rise(nudge.dys[op], *pair) for op, pair in pairs.items()}

        def rise(op: LoggedOp, t: float) -> float:
            return rises(t).get(op, math.nan)

        lines, judgements = [], {}
        for op, dys in nudge.dys.items():  # closures first, before a run disturbs what they saved
            if alone := start.get(op):
                dxs = alone.backward(dys)
                if twin := twins.get(op):
                    self._add(op, next(alone.side_effects(twin, dys, dxs, self._rng), None))
                flaw = alone.not_finite(dxs) if alone.is_finite() else None
                claim = differences.claim_along([*dxs.values()], [nudge.direction[i] for i in dxs])
                lines.append((op, claim, nudge.noise(alone, dxs), flaw))
        for op, (slope, size, unit), noise, flaw in lines:
            line = FiniteDifferences(functools.partial(rise, op), noise)
            judge = line.screen if thorough else line.judge
            if math.isfinite(slope):
                tolerance = self._tolerance.at(op.epsilon) if share is None else Tolerance(1, 0)
                judgements[op] = judge(slope, size if share is None else share, unit, tolerance)
            elif flaw and judge(0, 0, unit, Tolerance(0, 0)).verdict in _DECIDED:  # it has a slope
                self._add(op, flaw)
        return judgements

    def _recheck(self, op: LoggedOp, nudge: Nudge, tolerance: Tolerance) -> Verdict:
        if op.site in self._wrong and len((earlier := self._found[op.site]).repeats) >= 2:
            self._add(op, earlier)  # in a long loop, three rechecks of one line are enough
            return Verdict.WRONG
        suspect = Suspect(self._log, op, nudge, tolerance, early=True)
        if suspect.verdict is not Verdict.RIGHT:
            # Nudged early, an op also feels whatever its caller computed from the same `.data`.
            late = Suspect(self._log, op, nudge, tolerance, early=False)
            is_open = suspect.verdict is not Verdict.WRONG
            if late.verdict is Verdict.RIGHT or (is_open and late.has_moved):
                suspect = late
        if suspect.verdict is Verdict.WRONG:
            if op.site not in self._wrong:
                self._wrong[op.site] = causes.wrong_gradient(suspect, self._rng)
            self._add(op, self._wrong[op.site])
        return suspect.verdict

    def _check_kinks(self, nudge: Nudge) -> None:
        """An op that is right near a kink is free in its choice of slope there, within limits."""
        self._check_sides(nudge)
        for i, x in nudge.point.items():  # equal entries stay equal, so a maximum meets no kink
            nudge.direction[i] = np.where(x == 0, 1.0, np.abs(finite(x)))
        for op, found in self._screen(nudge).items():
            if found.verdict is Verdict.WRONG:
                tie = "Where entries are tied, their shares of dy do not add up. When they rise"
                numbers = causes.versus(found.claim, found.estimate)
                self._add(op, op.finding("at a kink", f"{tie} together, {numbers}"))

    def _check_sides(self, nudge: Nudge) -> None:
        """An op that works entry by entry must choose a slope between those on the two sides."""
        rerun = functools.partial(Rerun, self._log, nudge.dys, complete=False)
        draws = [self._nudge(list(nudge.dys), "here", "own").direction for _ in _SIDES]
        shifts = [{i: _SIDES[k] * abs(v) for i, v in one.items()} for k, one in enumerate(draws)]
        sides = [rerun({i: x + one[i] for i, x in nudge.point.items()}).isolated for one in shifts]
        start = rerun(nudge.point, complete=True).isolated
        for op, dys in nudge.dys.items():
            i, *others = op.varying
            could_be_entrywise = not others and [dy.shape for dy in dys] == [nudge.point[i].shape]
            if not could_be_entrywise or not all(op in run for run in (start, *sides)):
                continue
            left, left_again, right, right_again = (
                np.ravel((side[op].results[0] - start[op].results[0]) / shift[i])
                for side, shift in zip(sides, shifts, strict=True)
            )
            claims = np.ravel(start[op].backward(dys)[i] / dys[0])
            gaps, scatter = abs(right - left), abs(left - left_again) + abs(right - right_again)
            is_outside = (abs(2 * claims - left - right) > 1.02 * gaps) & (gaps > 0.01 * gaps.max())
            if is_outside.any() and scatter.max() < 1e-5 * gaps.max():
                k = is_outside.argmax()
                message = (
                    f"At the kink at {nudge.point[i].flat[k]:.6g} it gives the slope "
                    f"{claims[k]:.6g}, which is not between that on the left, "
                    f"{left[k] + 0.0:.6g}, and that on the right, {right[k] + 0.0:.6g}."
                )
                self._add(op, op.finding("at a kink", message))

    def _add(self, op: LoggedOp, finding: Finding | None) -> None:
        """Note a finding. The same op on the same line, as in a loop, joins the earlier one."""
        if finding is None:
            return
        first = self._found.setdefault(op.site, finding)
        if op.position is not None and op.position not in (first.position, *first.repeats):
            self._found[op.site] = dataclasses.replace(first, repeats=(*first.repeats, op.position))
