"""Why a check fails when no op's formula is to blame."""

from __future__ import annotations

import numpy as np

from tape.checking import differences, mistakes
from tape.checking.isolation import Rerun
from tape.checking.log import Call, RunLog, same
from tape.checking.report import Finding, subscript
from tape.checking.whole import Backward
from tape.kernels import Array

_MOST_CUTS = 3


def unrepeatable(first: RunLog, second: RunLog) -> Finding | None:
    """Two runs at one point must agree, but for rounding, or differences mean nothing."""

    def alike(a: Array, b: Array) -> bool:
        if same(a, b) or a.shape != b.shape:
            return a.shape == b.shape
        rounding = 1e-13 * np.abs(differences.finite(a)).max()
        return bool(np.isclose(a, b, rtol=0, atol=rounding, equal_nan=True).all())

    if len(first.results) == len(second.results) and all(map(alike, first.results, second.results)):
        return None
    message = (
        "The function is not deterministic: two runs on the same inputs differ{}. Draw random "
        "numbers from `g.rng`, which repeats in each run, and keep no state between calls."
    )
    for a, b in zip(first.calls, second.calls, strict=False):
        values = [first.values[i] for i in a.outputs], [second.values[i] for i in b.outputs]
        if a.name != b.name or not all(map(alike, *values)):
            return a.finding("not deterministic", message.format(", first in this op's result"))
    return Finding("not deterministic", message.format(""))


def unusable_output(log: RunLog) -> Finding | None:
    """An infinite entry, such as a banned class, is left out. A NaN is never passed over."""
    for position, y in enumerate(log.results):
        if np.isnan(y).any():
            which = "The output" if len(log.results) == 1 else f"Output {position}"
            where = f" at {subscript(np.argwhere(np.isnan(y))[0].tolist())}" if y.ndim else ""
            message = f"{which} is NaN{where}, so there is no gradient to check."
            if (call := _source_of_nan(log, log.number(log.outputs[position]))) is None:
                return Finding("NaN", message)
            return call.finding("NaN", f"{message} This is the first op on its way to give a NaN.")
    if not any(np.isfinite(y).any() for y in log.results):
        return Finding("nothing checked", "The output has no finite entry, so nothing was checked.")
    return None


def _source_of_nan(log: RunLog, number: int | None) -> Call | None:
    source, wanted = None, {number}
    for call in reversed(log.calls):
        if any(i in wanted and np.isnan(log.values[i]).any() for i in call.outputs):
            source, wanted = call, set(call.inputs)
    return source


def not_finite(run: Backward, number: int) -> list[Finding]:
    """Follow a NaN or an infinity in a tensor's gradient back to the closures that made it."""
    calls, gradients, spoiled = run.calls, run.gradients, {number}
    if not calls:
        return []
    values = {i: x.copy() for i, x in enumerate(run.log.values)}
    rerun = Rerun(run.problem, run.log, calls, values, complete=True)
    findings = {}
    for call in reversed(calls):  # in the order of the forward pass
        if spoiled.isdisjoint(call.varying) or call.index not in rerun.ops:
            continue
        if arriving := [i for i in call.outputs if not np.isfinite(gradients[i]).all()]:
            spoiled.update(arriving)
            continue
        dx = rerun.ops[call.index].backward([gradients[i] for i in call.outputs]).gradients
        leaving = {i: dx[i] for i in spoiled.intersection(dx)}
        if finding := mistakes.not_finite(call, values, leaving):
            findings[call.name, call.places] = finding
    return list(findings.values())


def cuts(run: Backward, number: int, shift: Array) -> list[Finding]:
    """The places where something that the tape takes for a constant moves with a checked tensor."""
    log, name = run.log, run.problem.names[number]
    try:
        other = RunLog(run.problem, run.moved(number, run.point[number] + shift))
    except Exception:  # the nudge left the domain
        return []
    moved = {i for i, pair in enumerate(zip(log.values, other.values, strict=False))
             if not same(*pair)}  # fmt: skip
    needed = {log.number(y) for y in log.outputs}
    findings = {}
    for call, twin in reversed(list(zip(log.calls, other.calls, strict=False))):
        if needed.isdisjoint(call.outputs):
            continue
        needed.update(call.inputs)
        if call.name != twin.name or moved.isdisjoint(call.outputs):
            continue
        plain = [
            slot
            for slot, values in call.constants.items()
            if call.inputs[slot] is None and not same(values, twin.constants.get(slot, values))
        ]
        if call.name == "stop_gradient":
            message = f"stop_gradient hides from the tape that the output depends on {name}."
        elif plain or moved.isdisjoint(call.inputs):
            message = (
                f"It is given a constant that changes with {name}, and so was computed off the "
                "tape: from `.data`, `float(...)`, `.item()` or on another graph. Use ops on `g`."
            )
        else:
            continue
        findings[call.name, call.places] = call.finding("cut", message)
    return list(findings.values())[::-1][:_MOST_CUTS]


def unexplained(name: str) -> Finding:
    return Finding(
        "cut",
        f"No op's backward was found wrong, so the output seems to depend on {name} by a way that "
        "the tape does not see: through `.data`, `float(...)` or another graph, or in an op that "
        "does not list it among its inputs.",
    )
