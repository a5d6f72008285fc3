"""What is to blame for a failure of the whole function, if no op is found wrong by itself."""

from collections.abc import Iterator

import numpy as np

from tape.checking.differences import EPSILON, finite, same
from tape.checking.each_op import OpCheck
from tape.checking.isolation import Rerun
from tape.checking.log import LoggedOp, RunLog
from tape.checking.report import Finding
from tape.checking.whole import Comparison
from tape.kernels import Array

# Why nothing can be checked


def unrepeatable(first: RunLog, second: RunLog) -> Finding | None:
    """Two runs at one point must agree, but for rounding, or differences mean nothing."""

    def alike(a: Array, b: Array) -> bool:
        rounding = 1e-13 * np.abs(finite(a)).max(initial=0)
        return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=rounding, equal_nan=True)

    if len(first.results) == len(second.results) and all(map(alike, first.results, second.results)):
        return None
    message = (
        "The function is not deterministic: two runs on the same inputs differ{}. Draw random "
        "numbers from `g.rng`, which repeats in each run, or from a seed that is set in each call, "
        "and keep no state between calls."
    )
    for a, b in zip(first.ops, second.ops, strict=False):
        values = [first.values[i] for i in a.outputs], [second.values[i] for i in b.outputs]
        if a.name != b.name or not all(map(alike, *values)):
            return a.finding("not deterministic", message.format(", first in this op's result"))
    return Finding("not deterministic", message.format(""))


def unusable_output(log: RunLog) -> Finding | None:
    """An infinite entry, such as a banned class, is left out. A NaN is never passed over."""
    for position, y in enumerate(log.results):
        if np.isnan(y).any():
            which = "The output" if len(log.results) == 1 else f"Output {position}"
            where = f" at {np.argwhere(np.isnan(y))[0].tolist()}" if y.ndim else ""
            message = f"{which} is NaN{where}, so there is no gradient to check."
            wanted, source = {log.numbers.get(log.outputs[position])}, None
            for op in log.needed:
                if any(i in wanted and np.isnan(log.values[i]).any() for i in op.outputs):
                    source, wanted = op, set(op.inputs)
            if source is None:
                return Finding("NaN", message)
            return source.finding("NaN", f"{message} This is the first op on its way to give one.")
    if not any(np.isfinite(y).any() for y in log.results):
        return Finding("nothing checked", "The output has no finite entry, so nothing was checked.")
    return None


def unchecked(comparisons: list[Comparison], per_op: OpCheck) -> list[Finding]:
    """Nothing was found wrong, which is only a pass if something was found right."""
    if not any(one.is_used for one in comparisons):
        message = (
            "The output depends on none of the tensors to check, so nothing was checked. "
            "Does fn use its arguments, and are `params` the tensors that it uses?"
        )
        return [Finding("nothing checked", message)]
    hidden = [one.row.name for one in comparisons if not one.is_resolved and one.is_used]
    if hidden and per_op.undecided:
        message = (
            f"Nothing could be checked for {', '.join(hidden)}: rounding or the edge of a domain "
            "hides this op's slope at every step. Check in float64, at values of a moderate size."
        )
        return [per_op.undecided[0].finding("nothing checked", message)]
    return []


# Why a gradient is wrong


def reasons(wrong: list[Comparison], per_op: OpCheck) -> list[Finding]:
    """One for each op and line, the last on the tape first. There is always at least one."""
    findings = [f for one in wrong if not one.is_finite for f in _sources_of_nan(one)]
    for one in wrong:
        if one.is_finite and not per_op.findings:
            per_op.follow(one)
    findings = findings + per_op.findings or _despite_right_ops(wrong, per_op.kinked)
    distinct = {(finding.op, finding.places): finding for finding in reversed(findings)}
    return sorted(distinct.values(), key=lambda finding: -(finding.position or 0))


def _sources_of_nan(wrong: Comparison) -> Iterator[Finding]:
    """Follow a NaN or an infinity in a tensor's gradient back to the closures that made it."""
    run, gradients, spoiled = wrong.run, wrong.run.gradients, {wrong.number}
    isolated = Rerun(run.log, run.ops, {i: x.copy() for i, x in enumerate(run.log.values)}).isolated
    for op, alone in isolated.items():  # in the order of the forward pass
        if spoiled.isdisjoint(op.varying):
            continue
        if arriving := [i for i in op.outputs if not np.isfinite(gradients[i]).all()]:
            spoiled.update(arriving)
            continue
        dxs = alone.backward([gradients[i] for i in op.outputs])
        if finding := alone.not_finite({i: dxs[i] for i in spoiled.intersection(dxs)}):
            yield finding


def _despite_right_ops(wrong: list[Comparison], kinked: list[LoggedOp]) -> list[Finding]:
    finite = [one for one in wrong if one.is_finite]
    if found := [cut for one in finite for cut in _cuts(one)]:
        return found
    if kinked and finite and finite[0].is_right_nearby():
        message = (
            "This op is exactly at a kink, where it picks one slope. The function as a whole has "
            "another slope there, the same on both sides. Write it without the kink, or, if this "
            "point does not matter, check at another."
        )
        return [op.finding("hidden kink", message) for op in kinked]
    message = (
        f"No op's backward was found wrong, so the output seems to depend on {wrong[0].row.name} "
        "by a way that the tape does not see: through `.data`, `float(...)` or another graph."
    )
    is_coarse = wrong[0].run.epsilon > EPSILON
    return [Finding("cut", message + " Or float32 hides which op is slightly off." * is_coarse)]


def _cuts(wrong: Comparison) -> list[Finding]:
    """The places where something that the tape takes for a constant moves with a checked tensor."""
    log, name, findings = wrong.run.log, wrong.row.name, {}
    try:
        other = wrong.shifted(1)
    except Exception:  # the nudge left the domain
        return []
    moved = {i for i, is_same in enumerate(map(same, log.values, other.values)) if not is_same}
    twins = dict(zip(log.ops, other.ops, strict=False))
    for op in log.needed:
        if not (twin := twins.get(op)) or op.name != twin.name or moved.isdisjoint(op.outputs):
            continue
        given = [(slot, x) for slot, x in op.constants.items() if op.inputs[slot] is None]
        is_fed = not all(same(x, twin.constants.get(slot, x)) for slot, x in given)
        held = [label for i, label in (op.unlisted or {}).items() if i in moved]
        is_unmoved = moved.isdisjoint(op.inputs)
        if op.unlisted is not None and not is_fed and (held or is_unmoved):
            findings[op.site] = op.leaves_out(held or [name])
        elif is_fed or is_unmoved:
            findings[op.site] = op.finding(
                "cut",
                f"It {'is given' if op.inputs else 'makes'} a constant that changes with {name}. "
                "The tape does not see through `.data`, `float(...)`, `.item()`, `stop_gradient` "
                "or another graph: use ops on `g`.",
            )
    return list(findings.values())[::-1][:3]  # the first on the tape
