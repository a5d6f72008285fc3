"""A closer check of one suspect op, and the names of the usual mistakes."""

from __future__ import annotations

import math

import numpy as np

from tape.checking import differences
from tape.checking.differences import Judgement, Tolerance, Verdict
from tape.checking.isolation import EarlyRerun, Effect, Isolated, Perturbation, Rerun, Values
from tape.checking.log import Call, same
from tape.checking.report import Finding, subscript
from tape.checking.scalar import ScalarFunction
from tape.checking.whole import Backward
from tape.kernels import Array


class Recheck:
    """Gives a `verdict` on an op, and a `finding` if it is wrong. It is run in two ways."""

    def __init__(
        self, run: Backward, call: Call, nudge: Perturbation, tolerance: Tolerance,
        rng: np.random.Generator,
    ) -> None:  # fmt: skip
        self._run, self._call, self._nudge = run, call, nudge
        self._tolerance, self._rng = tolerance, rng
        self._dys = nudge.dys[call.index]
        self.verdict, self.finding = self._judge(EarlyRerun)
        if self.verdict is not Verdict.RIGHT:
            # Nudged early, an op also feels whatever its caller computed from the same `.data`.
            verdict, finding = self._judge(Rerun)
            if verdict is Verdict.RIGHT or (self.finding is None and self._has_moved):
                self.verdict, self.finding = verdict, finding

    def _judge(self, rerun: type[Rerun]) -> tuple[Verdict, Finding | None]:
        self._rerun, self._has_moved = rerun, False
        inputs, verdict = self._nudge.inputs(self._call), Verdict.RIGHT
        for number in inputs:
            if (f := self._function(inputs, number, self._dys)) is None:
                return Verdict.UNRESOLVED, None
            found, flat = f.search_along(self._nudge.direction[number])
            if found.verdict is Verdict.WRONG:
                return found.verdict, self._explain(number, f, found, flat)
            if found.verdict is not Verdict.RIGHT:
                verdict = found.verdict
        return verdict, None

    def _op(self, inputs: Values, complete: bool = False) -> Isolated | None:
        run, call = self._run, self._call
        return self._rerun(run.problem, run.log, [call], inputs, complete).ops.get(call.index)

    def _function(self, inputs: Values, number: int, dys: list[Array]) -> ScalarFunction | None:
        """The op's weighted sum, as a function of one input."""
        if (start := self._op(inputs, complete=True)) is None:
            return None
        gradients = start.backward(dys).gradients

        def rise(values: Array) -> float:
            op = self._op({**inputs, number: values})
            found = math.nan if op is None else op.rise(dys, start)
            self._has_moved |= abs(found) > 0
            return found

        noise = self._nudge.noise(self._call, start, gradients)
        return ScalarFunction(rise, inputs[number], gradients[number], noise, self._tolerance)

    def _explain(
        self, number: int, f: ScalarFunction, found: Judgement, flat: int | None
    ) -> Finding:
        call, slot = self._call, self._call.slot(number)
        where = "along a random direction" if flat is None else f"at {subscript(f.index(flat))}"
        where = f", {where}" if f.point.ndim else ""
        evidence = (
            f"For {slot}{where}, it gives {found.claim + 0.0:.6g} where finite differences give "
            f"{found.estimate + 0.0:.6g}."
        )
        if not f.gradient.any():
            kind, cause = "missing", f"It passes no gradient to {slot}: is an `accumulate` missing?"
        elif self._ignores_dy(number, f.gradient):
            kind, cause = "ignores dy", "It ignores dy: the chain rule multiplies each slope by dy."
        elif (factor := self._factor(number, found)) is None:
            kind, cause = "wrong", "Its formula does not match its forward pass."
        elif math.isclose(factor, -1, rel_tol=1e-4):
            kind, cause = "sign", "It has the wrong sign."
        else:
            kind, cause = "factor", f"It is off by a constant factor: {factor:.6g} times the truth."
        return call.finding(kind, f"{cause} {evidence}")

    def _ignores_dy(self, number: int, gradient: Array) -> bool:
        if (op := self._op(self._nudge.inputs(self._call), complete=True)) is None:
            return False
        others = [3 * dy * differences.signs(self._rng, dy.shape) for dy in self._dys]
        return same(op.backward(others).gradients[number], gradient)

    def _factor(self, number: int, found: Judgement) -> float | None:
        """Claim over truth, if that is the same for other values, directions and dy."""
        for scaling in ("own", "unit"):
            first, second = (self._ratio(number, scaling) for _ in range(2))
            slack = 1e-6 * abs(first) + 1e-4 * abs(first - 1)
            leeway = abs(first) * found.allowance + slack * abs(found.estimate)
            if abs(first - second) <= slack and abs(found.claim - first * found.estimate) <= leeway:
                return first
        return None

    def _ratio(self, number: int, scaling: str) -> float:
        """Claim over truth at a random point nearby, or NaN."""
        rng, values = self._rng, self._run.log.values
        inputs = {i: differences.nearby(rng, x) for i, x in self._nudge.inputs(self._call).items()}
        dys = differences.weights_for(rng, [values[i] for i in self._call.outputs])
        if (f := self._function(inputs, number, dys)) is None:
            return math.nan
        found = f.along(differences.signs(rng, f.point.shape) * f.units(scaling))
        is_usable = found.verdict is Verdict.WRONG and found.claim and found.estimate
        return found.claim / found.estimate if is_usable else math.nan


def side_effects(call: Call, effect: Effect, start: Values, after: Values) -> Finding | None:
    """Compare what a closure does to clear gradients, and to ones that hold `start`."""
    for number in effect.overwritten:
        return call.finding(
            "overwrites",
            f"It overwrites the values of {call.slot(number)}, which other closures still need: "
            "write to a copy.",
        )
    for number, dx in effect.gradients.items():
        slack = 1e-5 * np.abs(start[number])
        lost = np.abs(after[number] - start[number] - dx) > slack
        if lost.any() and (np.abs(after[number] - dx) <= slack)[lost].all():
            return call.finding(
                "assigns",
                f"It assigns the gradient of {call.slot(number)} instead of adding to it, which "
                "loses the share of any other use of that value: call `accumulate`.",
            )
        if lost.any():
            return call.finding(
                "not added",
                f"It does not add the same to the gradient of {call.slot(number)} each time: it "
                "changes what is already there, or draws new random numbers.",
            )
    return None


def not_finite(call: Call, inputs: Values, gradients: Values) -> Finding | None:
    for number, dx in gradients.items():
        if len(bad := np.flatnonzero(~np.isfinite(dx))):
            return call.finding(
                "not finite",
                f"From a finite dy it makes a gradient of {dx.flat[bad[0]]}, where "
                f"{call.slot(number)} is {inputs[number].flat[bad[0]]:.6g}. If the op has no slope "
                "there, keep that value away from it, even in a branch that `where` drops.",
            )
    return None
