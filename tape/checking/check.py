"""`gradcheck`: the order in which the questions are asked, and what the answers add up to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tape.checking import causes, differences, kinks
from tape.checking.blame import Audit
from tape.checking.differences import Tolerance
from tape.checking.loans import Loans
from tape.checking.problem import Probe, Problem
from tape.checking.report import Finding, GradientError, Report
from tape.checking.trace import Trace
from tape.checking.whole import Backward, Comparison
from tape.ops import checks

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
    with Loans() as loans, np.errstate(all="ignore"):
        report = _check(Problem(fn, inputs, params, seed, loans), tolerance, max_entries)
    if not report.passed:
        raise GradientError(report)
    return report


def _check(problem: Problem, tolerance: Tolerance, max_entries: int) -> Report:
    # This first run meets the tensors that fn closes over; only later ones are all in float64.
    problem.run(Probe(problem, check_domains=True), problem.point)
    earlier, trace = Trace(problem, problem.point), Trace(problem, problem.point)
    obstacle = causes.unrepeatable(earlier, trace) or trace.overwritten
    if obstacle := obstacle or causes.unusable_output(trace):
        return Report(findings=(obstacle,))

    rng = np.random.default_rng([problem.seed, 1])  # unrelated to the function's own noise
    run = Backward(problem, trace, differences.weights_for(rng, trace.results))
    by_entry = sum(x.size for x in problem.point) <= max_entries
    comparisons = [Comparison(run, i, tolerance, by_entry, rng) for i in range(len(problem.point))]
    audit = Audit(run, tolerance, rng)
    wrong = [one for one in comparisons if one.is_wrong]
    findings = _explain(wrong, audit) if wrong else audit.findings or _unchecked(comparisons, audit)
    for _ in range(_REPEATS if findings or by_entry else 1):
        if obstacle := causes.unrepeatable(earlier, Trace(problem, problem.point)):
            return Report(findings=(obstacle,))
    rows = tuple(one.row for one in comparisons)
    return Report(rows, tuple(findings), tuple(_notes(run, comparisons, audit)))


def _explain(wrong: list[Comparison], audit: Audit) -> list[Finding]:
    """The reasons for wrong gradients. There is always at least one."""
    findings = []
    for one in wrong:
        if not one.is_finite:
            findings += causes.not_finite(one.run, one.number)
    finite = [one for one in wrong if one.is_finite]
    for one in finite:
        if not audit.findings:
            audit.follow(one.run, one.number, *one.line())
    findings += audit.findings
    if not findings:
        for one in finite:
            findings += causes.cuts(one.run, one.number, one.line()[0])
    if not findings and finite and finite[0].is_right_nearby():
        findings = kinks.hidden(audit.kinked)
    distinct = {(finding.op, finding.places): finding for finding in reversed(findings)}
    ordered = sorted(distinct.values(), key=lambda finding: -(finding.position or 0))
    return ordered or [causes.unexplained(wrong[0].row.name)]


def _unchecked(comparisons: list[Comparison], audit: Audit) -> list[Finding]:
    """Nothing was found wrong, which is only a pass if something was found right."""
    if all(one.row.status == "unused" for one in comparisons):
        message = (
            "The output depends on none of the tensors to check, so nothing was checked. "
            "Does fn use its arguments, and are `params` the tensors that it uses?"
        )
        return [Finding("nothing checked", message)]
    hidden = [one.row.name for one in comparisons if not one.is_resolved and one.is_used]
    if hidden and audit.undecided:
        message = (
            f"Nothing could be checked for {', '.join(hidden)}: rounding or the edge of a domain "
            "hides this op's slope at every step. Check at values of a more moderate size."
        )
        return [audit.undecided[0].finding("nothing checked", message)]
    return []


def _notes(run: Backward, comparisons: list[Comparison], audit: Audit) -> list[str]:
    rows = [one.row for one in comparisons]
    by_entry, ops = rows[0].method == "entries", len(run.calls)
    entries = _counted(sum(row.entries for row in rows), "entry", "entries")
    alone = _counted(ops, "op", "ops")
    if audit.undecided:
        alone = f"{ops - len(audit.undecided)} of {alone}"
    how = "one by one" if by_entry else "along random directions"
    notes = [f"Checked {entries} {how}, and {alone} in isolation."]
    if sum(dy.size for dy in run.weights) > 1:
        notes.append("The gradients shown are those of a randomly weighted sum of the outputs.")
    if infinite := sum(int(np.isinf(y).sum()) for y in run.trace.results):
        notes.append(f"Left out {_counted(infinite, 'infinite output', 'infinite outputs')}.")
    for row in rows:
        if row.kinks:
            which = _counted(row.kinks, "entry", "entries") if by_entry else "some entries"
            notes.append(f"{row.name} has {which} at a kink, checked a little way off instead.")
        if row.unresolved:
            which = _counted(row.unresolved, "entry", "entries") if by_entry else "entries"
            notes.append(f"{row.name} has {which} whose slope finite differences cannot resolve.")
    if audit.kinked and any(row.kinks for row in rows):
        kinked = [f"{call.name} (entry {call.position})" for call in audit.kinked[::-1]]
        notes.append(f"At a kink: {', '.join(kinked[:5])}{', ...' * (len(kinked) > 5)}.")
    if audit.findings and not any(one.is_wrong for one in comparisons):
        notes.append(
            "This function's gradients are right despite the mistake; another's may not be."
        )
    return notes


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"
