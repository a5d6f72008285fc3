"""`gradcheck`: the order in which the questions are asked, and what the answers add up to."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tape import trees
from tape.checking import blame, causes, differences, settings, variants
from tape.checking.differences import Tolerance
from tape.checking.each_op import OpCheck
from tape.checking.log import BackwardError, RunLog
from tape.checking.problem import Float64Graph, Problem, Promotion, as_tuple
from tape.checking.report import GradientError, Report, listed
from tape.checking.whole import BackwardPass, Comparison
from tape.core import Tensor
from tape.derivatives.inner import InnerGraph
from tape.derivatives.nested import reporting
from tape.graph import Graph
from tape.ops import checks, indexing
from tape.optim.parameters import Params
from tape.viewing.labels import counted

_REPEATS = 8  # more runs at the same point, since two flips of a coin often agree


def gradcheck(
    fn: Callable[..., object],
    *inputs: object,
    params: Params | None = (),
    rtol: float = 1e-5,
    atol: float = 0.0,
    max_entries: int = 2000,
    seed: int = 0,
    order: int = 1,
) -> Report:
    """Check the gradients of `fn(g, *inputs)`, and of each op in it, against finite differences.

    Float inputs are checked, as are `params`: a module, or a list or mapping of tensors and
    modules. Other inputs, such as ids, pass through. So does a single float to which `fn` gives no
    gradient: it is a setting, and the report lists it. `fn` returns tensors of any shape. It runs
    in float64 with the same noise each time, and every tensor is left as it was found.

    An entry may be off by `atol + rtol·|gradient|`, and by what rounding hides. Above `max_entries`
    in all, random directions take the place of single entries. `seed` picks those, and the noise.
    With `order=2`, once the gradients have passed, their own gradients are checked too.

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
    if checks.whole_number("gradcheck", "order", order, least=1) > 2:
        raise ValueError(f"gradcheck: order must be 1 or 2, not {order}")
    promotion = Promotion()
    try:
        with np.errstate(all="ignore"):
            problem = settings.settled(Problem(fn, inputs, params, seed, promotion))
            report = _check(problem, tolerance, max_entries)
            if order == 2 and report.passed:
                report = _both(report, _check(_gradient_of(problem), tolerance, max_entries))
    finally:
        promotion.undo()
    if not report.passed:
        raise GradientError(report)
    return report


def _check(problem: Problem, tolerance: Tolerance, max_entries: int) -> Report:
    try:
        return _compare(problem, tolerance, max_entries)
    except BackwardError as error:
        finding = variants.with_equal_axes(causes.raised(error), problem, tolerance)
        raise GradientError(Report(findings=(finding,))) from error.__cause__


def _compare(problem: Problem, tolerance: Tolerance, max_entries: int) -> Report:
    # This first run meets the tensors that fn closes over; only later ones are all in float64.
    problem.run(Float64Graph(problem, check_domains=True), problem.point)
    earlier, log = RunLog(problem, problem.point), RunLog(problem, problem.point)
    obstacle = blame.unrepeatable(earlier, log) or log.overwritten
    if obstacle := obstacle or blame.unusable_output(log):
        return Report(findings=(obstacle,))

    rng = np.random.default_rng([problem.seed, 1])  # unrelated to the function's own noise
    run = BackwardPass(log, differences.weights_for(rng, log.results))
    by_entry = sum(x.size for x in problem.point) <= max_entries
    comparisons = [Comparison(run, i, tolerance, by_entry, rng) for i in range(len(problem.point))]
    per_op = OpCheck(run, tolerance, rng)
    wrong = [one for one in comparisons if one.is_wrong]
    findings = blame.reasons(wrong, per_op) if wrong else per_op.findings
    findings = findings or blame.unchecked(comparisons, per_op)
    for _ in range(_REPEATS if findings or by_entry else 1):
        if obstacle := blame.unrepeatable(earlier, RunLog(problem, problem.point)):
            return Report(findings=(obstacle,))
    rows, notes = tuple(one.row for one in comparisons), tuple(_notes(run, comparisons, per_op))
    if wrong and len(findings) == 1 and findings[0].kind in ("wrong", "factor"):
        names = [one.row.name for one in wrong]
        findings = [variants.narrowed(findings[0], problem, names, tolerance)]
    return Report(rows, tuple(findings), notes)


def _notes(run: BackwardPass, comparisons: list[Comparison], per_op: OpCheck) -> list[str]:
    rows = [one.row for one in comparisons]
    by_entry, ops = rows[0].method == "entries", len(run.ops)
    entries = counted(sum(row.entries for row in rows), "entry", "entries")
    some = f"{ops - len(per_op.undecided)} of " if per_op.undecided else ""
    how = "one by one" if by_entry else "along random directions"
    notes = [f"Checked {entries} {how}, and {some}{counted(ops, 'op', 'ops')} in isolation."]
    if sum(dy.size for dy in run.weights) > 1 and not all(row.output for row in rows):
        shown = "Rows without a ∂ show" if any(row.output for row in rows) else "The rows show"
        notes.append(f"{shown} the gradient of a randomly weighted sum of the outputs.")
    if run.epsilon > differences.EPSILON:
        notes.append("An op works in float32, whose rounding may hide an error of 1% or so.")
    problem = run.log.problem
    if skipped := [problem.labels[i] for i in sorted(problem.settings)]:
        notes.append(f"Not checked, as the function gives no gradient for it: {listed(skipped)}.")
    if clipped := [one for found in problem.clipped.values() for one in found if one.where.any()]:
        parts = [f"{one.where.sum()} of {one.name} to ±{one.bound:g}" for one in clipped]
        rest = "Of those it was only checked that the true slope lies beyond the bound."
        notes.append(f"The function clips entries of its gradient: {listed(parts)}. {rest}")
    if not any(one.has_moved or one.is_wrong for one in comparisons):
        notes.append("The output did not change with any entry, so only slopes of 0 were checked.")
    for x, name in problem.names.items():
        if problem.padding and (padding := indexing.padding_row(x)) is not None:
            notes.append(f"Row {padding} of {name} is padding: a lookup reads it as a constant.")
    if infinite := sum(int(np.isinf(y).sum()) for y in run.log.results):
        notes.append(f"Left out {counted(infinite, 'infinite output', 'infinite outputs')}.")
    for row in rows:
        kink = "at a kink, checked a little way off instead"
        for n, what in (row.kinks, kink), (row.unresolved, "whose slope cannot be resolved"):
            which = counted(n, "entry", "entries") if by_entry else "some entries"
            notes += [f"{row.name} has {which} {what}."] if n else []
    if per_op.kinked and any(row.kinks for row in rows):
        kinked = [f"{op.name} (entry {op.position})" for op in per_op.kinked[::-1]]
        notes.append(f"At a kink: {', '.join(kinked[:5])}{', ...' * (len(kinked) > 5)}.")
    if per_op.findings and not any(one.is_wrong for one in comparisons):
        notes.append("These gradients are right despite the mistake; others may not be.")
    return notes


def _gradient_of(problem: Problem) -> Problem:
    """The backward pass, as a function of the checked tensors and of dy, to check in its turn."""
    names = list(problem.names.values())
    names = [f"{name}#{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]

    def gradient(g: Graph, dy: Tensor | tuple[Tensor, ...]) -> dict[str, Tensor]:
        with InnerGraph(g) as inner, reporting("gradcheck"):
            xs = {x: inner.argument(g.operands(x)[0], everywhere=True) for x in problem.tensors}
            given = problem.arguments()
            inputs = trees.mapped(lambda x: xs.get(x, x) if isinstance(x, Tensor) else x, given)
            ys = [inner.operands(y)[0] for y in problem.outputs_in(problem.fn(inner, *inputs))]
        seeds = list(zip(ys, as_tuple(dy), strict=True))
        dxs = inner.gradients(seeds, list(xs.values()))
        inner.close()
        return {f"d{name}": dx for name, dx in zip(names, dxs, strict=True)}

    rng = np.random.default_rng([problem.seed, 2])
    dys = differences.weights_for(rng, RunLog(problem, problem.point).results)
    dy = tuple(Tensor(one, dtype=float) for one in dys)
    tensors = dict(zip(names, problem.tensors, strict=True))
    inputs = (dy,) if len(dy) > 1 else dy
    second = Problem(gradient, inputs, tensors, problem.seed, problem.promotion)
    second.weights = problem.weights
    return second


def _both(first: Report, second: Report) -> Report:
    rows = [replace(row, order=2) for row in second.rows]
    preface = "The first derivatives pass, and the second do not. "
    findings = tuple(replace(one, message=preface + one.message) for one in second.findings)
    notes = [f"Second order: {note}" for note in second.notes]
    return Report((*first.rows, *rows), findings, (*first.notes, *notes))
