"""`gradcheck`: the order in which the questions are asked, and what the answers add up to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tape.checking import causes, differences, kinks
from tape.checking.blame import OpCheck
from tape.checking.differences import Tolerance
from tape.checking.log import RunLog
from tape.checking.problem import Float64Graph, Problem
from tape.checking.promotion import Promotion
from tape.checking.report import Finding, GradientError, Report
from tape.checking.whole import Backward, Comparison
from tape.ops import checks
from tape.viewing.labels import counted

_REPEATS = 8  # more runs at the same point, since two flips of a coin often agree


def gradcheck(
    fn: Callable[..., Any],
    *inputs: Any,
    params: Any = (),
    rtol: float = 1e-5,
    atol: float = 0.0,
    max_entries: int = 2000,
    seed: int = 0,
) -> Report:
    """Check the gradients of `fn(g, *inputs)`, and of each op in it, against finite differences.

    Float inputs are checked, as are `params`: a module, or a list or mapping of tensors and
    modules. Other inputs, such as ids, pass through. `fn` returns tensors of any shape. It runs in
    float64 with the same noise each time, and every tensor is left as it was found.

    An entry may be off by `atol + rtol·|gradient|`, and by what rounding hides. Above `max_entries`
    in all, random directions take the place of single entries. `seed` picks those, and the noise.

    Returns the report, or raises `GradientError`, which carries it and names the guilty op.

    >>> tape.gradcheck(lambda g, x, y: g.tanh(x) * y, [0.5, -1.0], 3.0).passed
    True
    """
    tolerance = Tolerance(
        checks.setting("gradcheck", "rtol", rtol, 0, 1),
        checks.setting("gradcheck", "atol", atol, 0),
    )
    max_entries = checks.whole_number("gradcheck", "max_entries", max_entries, least=0)
    seed = checks.whole_number("gradcheck", "seed", seed, least=0)
    promotion = Promotion()
    try:
        with np.errstate(all="ignore"):
            report = _check(Problem(fn, inputs, params, seed, promotion), tolerance, max_entries)
    finally:
        promotion.undo()
    if not report.passed:
        raise GradientError(report)
    return report


def _check(problem: Problem, tolerance: Tolerance, max_entries: int) -> Report:
    # This first run meets the tensors that fn closes over; only later ones are all in float64.
    problem.run(Float64Graph(problem, check_domains=True), problem.point)
    earlier, log = RunLog(problem, problem.point), RunLog(problem, problem.point)
    obstacle = causes.unrepeatable(earlier, log) or log.overwritten
    if obstacle := obstacle or causes.unusable_output(log):
        return Report(findings=(obstacle,))

    rng = np.random.default_rng([problem.seed, 1])  # unrelated to the function's own noise
    run = Backward(problem, log, differences.weights_for(rng, log.results))
    by_entry = sum(x.size for x in problem.point) <= max_entries
    comparisons = [Comparison(run, i, tolerance, by_entry, rng) for i in range(len(problem.point))]
    per_op = OpCheck(run, tolerance, rng)
    wrong = [one for one in comparisons if one.is_wrong]
    findings = _explain(wrong, per_op) if wrong else per_op.findings
    findings = findings or _unchecked(comparisons, per_op)
    for _ in range(_REPEATS if findings or by_entry else 1):
        if obstacle := causes.unrepeatable(earlier, RunLog(problem, problem.point)):
            return Report(findings=(obstacle,))
    rows = tuple(one.row for one in comparisons)
    return Report(rows, tuple(findings), tuple(_notes(run, comparisons, per_op)))


def _explain(wrong: list[Comparison], per_op: OpCheck) -> list[Finding]:
    """The reasons for wrong gradients. There is always at least one."""
    findings = []
    for one in wrong:
        if not one.is_finite:
            findings += causes.not_finite(one.run, one.number)
    finite = [one for one in wrong if one.is_finite]
    for one in finite:
        if not per_op.findings:
            per_op.follow(one.run, one.number, *one.line())
    findings += per_op.findings
    if not findings:
        for one in finite:
            findings += causes.cuts(one.run, one.number, one.line()[0])
    if not findings and finite and finite[0].is_right_nearby():
        findings = kinks.hidden(per_op.kinked)
    distinct = {(finding.op, finding.places): finding for finding in reversed(findings)}
    ordered = sorted(distinct.values(), key=lambda finding: -(finding.position or 0))
    return ordered or [causes.unexplained(wrong[0].row.name)]


def _unchecked(comparisons: list[Comparison], per_op: OpCheck) -> list[Finding]:
    """Nothing was found wrong, which is only a pass if something was found right."""
    if all(one.row.status == "unused" for one in comparisons):
        message = (
            "The output depends on none of the tensors to check, so nothing was checked. "
            "Does fn use its arguments, and are `params` the tensors that it uses?"
        )
        return [Finding("nothing checked", message)]
    hidden = [one.row.name for one in comparisons if not one.is_resolved and one.is_used]
    if hidden and per_op.undecided:
        message = (
            f"Nothing could be checked for {', '.join(hidden)}: rounding or the edge of a domain "
            "hides this op's slope at every step. Check at values of a more moderate size."
        )
        return [per_op.undecided[0].finding("nothing checked", message)]
    return []


def _notes(run: Backward, comparisons: list[Comparison], per_op: OpCheck) -> list[str]:
    rows = [one.row for one in comparisons]
    by_entry, ops = rows[0].method == "entries", len(run.calls)
    entries = counted(sum(row.entries for row in rows), "entry", "entries")
    alone = counted(ops, "op", "ops")
    if per_op.undecided:
        alone = f"{ops - len(per_op.undecided)} of {alone}"
    how = "one by one" if by_entry else "along random directions"
    notes = [f"Checked {entries} {how}, and {alone} in isolation."]
    if sum(dy.size for dy in run.weights) > 1:
        notes.append("The gradients shown are those of a randomly weighted sum of the outputs.")
    if infinite := sum(int(np.isinf(y).sum()) for y in run.log.results):
        notes.append(f"Left out {counted(infinite, 'infinite output', 'infinite outputs')}.")
    for row in rows:
        if row.kinks:
            which = counted(row.kinks, "entry", "entries") if by_entry else "some entries"
            notes.append(f"{row.name} has {which} at a kink, checked a little way off instead.")
        if row.unresolved:
            which = counted(row.unresolved, "entry", "entries") if by_entry else "entries"
            notes.append(f"{row.name} has {which} whose slope finite differences cannot resolve.")
    if per_op.kinked and any(row.kinks for row in rows):
        kinked = [f"{call.name} (entry {call.position})" for call in per_op.kinked[::-1]]
        notes.append(f"At a kink: {', '.join(kinked[:5])}{', ...' * (len(kinked) > 5)}.")
    if per_op.findings and not any(one.is_wrong for one in comparisons):
        notes.append(
            "This function's gradients are right despite the mistake; another's may not be."
        )
    return notes
