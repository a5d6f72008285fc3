"""From a failure to its cause, in words. Nothing here decides whether a gradient is wrong."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator

import numpy as np

from tape.checking import differences
from tape.checking.differences import Verdict, joined, parted
from tape.checking.isolation import Effect, Rerun, Suspect, Values
from tape.checking.report import Finding, subscript
from tape.checking.runs import BackwardError, Call, RunLog, same
from tape.checking.whole import Backward
from tape.kernels import Array

_MOST_CUTS = 3
_MOST_ENTRIES = 200  # of an input and the results together, for which Jacobians are worked out
_SUM = "sum over the axes along which that input was broadcast"


# A wrong gradient


def wrong_gradient(suspect: Suspect, rng: np.random.Generator) -> Finding:
    """The first of the usual mistakes that fits, and one derivative that shows it."""
    kind, cause = "wrong", "Its formula does not match its forward pass."
    with contextlib.suppress(KeyError, BackwardError):  # the op could not take a trial's values
        kind, cause = next(_causes(suspect, rng), (kind, cause))
    return suspect.call.finding(kind, f"{cause} {_evidence(suspect)}")


def _causes(suspect: Suspect, rng: np.random.Generator) -> Iterator[tuple[str, str]]:
    call, dys, (number, f, _, _) = suspect.call, suspect.dys, suspect.error

    def gradient(dys: list[Array]) -> Array:
        return suspect.op().backward(dys).gradients[number]

    op = suspect.op()
    if names := op.closure.rebound():
        op.closure.restore()
        with contextlib.suppress(BackwardError):
            if not same(op.backward(dys).gradients[number], f.gradient):
                yield "rebound", _rebound(names)
    run = suspect.rerun(suspect.inputs, True)
    state = run.rng.bit_generator.state
    run.ops[call.index].backward(dys)
    if run.rng.bit_generator.state != state:
        yield "wrong", "It draws random numbers again. Keep the forward pass's mask, and use that."
    if not any(dx.any() for dx in (f.gradient, gradient([-dy for dy in dys]))):
        yield "missing", f"It passes no gradient to {call.slot(number)}: is a line missing?"
    if same(gradient([3 * dy * differences.signs(rng, dy.shape) for dy in dys]), f.gradient):
        yield "ignores dy", "It ignores dy: the chain rule multiplies each slope by dy."
    if (factor := _factor(suspect, rng)) is not None:
        if math.isclose(factor, -1, rel_tol=1e-4):
            yield "sign", "It has the wrong sign."
        hint = _count(factor, f.point.size, max(dy.size for dy in dys), f.point.shape)
        yield "factor", f"It is off by a constant factor: {factor:.6g} times the truth.{hint}"
    if not _close(gradient([-2 * dy for dy in dys]), -2 * f.gradient):
        yield "wrong", "It is not linear in dy. Work the slope out without dy, and then multiply."
    if f.point.size + sum(dy.size for dy in dys) <= _MOST_ENTRIES:
        yield from (("wrong", cause) for cause in _from_jacobians(suspect))
    op = suspect.op()
    if not same(*[op.backward(dys).gradients[number] for _ in range(2)]):
        yield "wrong", "Each call differs: it draws random numbers again, or spoils what it saved."


def _factor(suspect: Suspect, rng: np.random.Generator) -> float | None:
    """Claim over truth, if that is the same for other values, directions and dy."""
    (number, _, found, _), results = suspect.error, suspect.op().results

    def ratio(scaling: str) -> float:
        inputs = {i: differences.nearby(rng, x) for i, x in suspect.inputs.items()}
        dys = differences.weights_for(rng, results)
        if (f := suspect.function(inputs, number, dys)) is None:
            return math.nan
        there = f.along(differences.signs(rng, f.point.shape) * f.units(scaling))
        is_usable = there.verdict is Verdict.WRONG and there.claim and there.estimate
        return there.claim / there.estimate if is_usable else math.nan

    for scaling in ("own", "unit"):
        first, second = ratio(scaling), ratio(scaling)
        slack = 1e-6 * abs(first) + 1e-4 * abs(first - 1)
        leeway = abs(first) * found.allowance + slack * abs(found.estimate)
        if abs(first - second) <= slack and abs(found.claim - first * found.estimate) <= leeway:
            return first
    return None


def _count(factor: float, inputs: int, outputs: int, shape: tuple[int, ...]) -> str:
    """A question, if the factor is a number of entries. That may be chance."""
    if outputs > inputs and math.isclose(factor, inputs / outputs, rel_tol=1e-4):
        return " Does it take a mean where a sum is needed?"
    for count in (inputs / outputs, *shape) if inputs > outputs else ():
        if count > 1 and math.isclose(factor, count, rel_tol=1e-4):
            return f" If the forward pass takes a mean, divide by {count:g} here too."
    return ""


def _from_jacobians(suspect: Suspect) -> Iterator[str]:
    """Compare the matrix that the closure multiplies dy by with the true one: (outputs, inputs)."""
    call, dys, number = suspect.call, suspect.dys, suspect.error[0]
    x, y = suspect.inputs[number], joined(suspect.op().results)
    truth, claim = _true_jacobian(suspect, number, x), _claimed_jacobian(suspect, number, x)
    if _close(claim, truth) or not np.isfinite(claim).all():
        return
    has, needs = _nonzero(claim), _nonzero(truth)
    is_square, off_diagonal = x.size == y.size, ~np.eye(*truth.shape, dtype=np.bool_)

    for other, values in suspect.inputs.items():
        is_alike = other != number and values.shape == x.shape
        if is_alike and _close(claim, _true_jacobian(suspect, other, values)):
            yield f"It gives {call.slot(number)} the gradient that belongs to {call.slot(other)}."
    for k, rows in enumerate(parted(np.arange(y.size), dys) if len(dys) > 1 else []):
        if needs[rows].any() and not has[rows].any():
            yield f"It leaves out the dy of its result {k}: add up the shares of all its results."
    if is_square and _close(claim, truth.T):
        if len(call.inputs) > 1:
            yield "A transpose is missing: where y = W @ x, the gradient for x is W.T @ dy."
        yield "It sends dy the same way as the forward pass sends x, and needs the transposed way."
    if _close(claim, _swapped(truth, x.shape)):
        if len(call.inputs) == 1 and x.size > y.size:
            yield "It spreads dy along the wrong axis."
        if len(call.inputs) > 1:
            yield "The gradient is transposed: are a product's factors in the wrong order?"
    if len(dys) == 1 and x.size < y.size and _close(claim.T, _swapped(truth.T, dys[0].shape)):
        yield "It sums dy over the wrong axis, or uses dy transposed."

    if _close(claim, truth * has):  # it is right wherever it gives anything
        uses = needs.sum(0)
        if x.size < y.size and has.sum(0).max() == 1 == needs.sum(1).max() and np.ptp(uses) == 0:
            yield f"It keeps only one of the shares of dy that each entry gets: {_SUM}."
        if has.sum(0).max() == 1 == needs.sum(1).max() and uses.max() > 1:
            yield (
                "An entry that is picked more than once gets only one of its shares, as with "
                "`dx[ids] += dy`. Use `np.add.at`, or `accumulate(dy, at=ids)`."
            )
    is_entrywise = is_square and not (has | needs)[off_diagonal].any()
    if not is_entrywise and _close(np.sort(claim, 1), np.sort(truth, 1)):
        yield "It puts the right numbers in the wrong places: undo the forward pass's moves."
    if is_square and needs[off_diagonal].any() and not has[off_diagonal].any():
        yield (
            "The cross terms are missing. Each result depends on other entries of the input too, "
            "as through a sum or a mean, and it passes dy only to the entry in the same place."
        )
    if _close(claim, truth * has):
        yield "Some terms are missing: it gives 0 for derivatives that are not 0."
    if needs.any() and _close(claim * needs, truth):
        if needs.any(0).all():
            yield "It mixes entries that the forward pass keeps apart: is a sum on the wrong axes?"
        yield "A mask is missing: it passes dy to entries on which the result does not depend."
    if is_entrywise:
        yield from _from_slopes(suspect, y, claim.diagonal(), truth.diagonal())


def _from_slopes(suspect: Suspect, y: Array, claim: Array, truth: Array) -> Iterator[str]:
    """The mistakes of an op that works entry by entry."""
    call, number = suspect.call, suspect.error[0]
    x = suspect.inputs[number]
    if (_nonzero(claim) != _nonzero(truth)).all():
        yield "Its mask is inverted: dy passes where the slope is 0, and nowhere else."
    if x.size == 1:  # one number fits too many formulas
        return
    if _close(abs(claim), abs(truth)):
        yield "It has the wrong sign for some entries."
    if _close(claim, np.ones(x.size)):
        yield "It passes dy on as it is, and must multiply it by the slope."
    with contextlib.suppress(KeyError, BackwardError):  # y may lie outside the op's domain
        if _close(claim, _true_jacobian(suspect, number, y.reshape(x.shape)).diagonal()):
            yield "Its formula is right, but is given the result where the input belongs."
        if _close(_claimed_jacobian(suspect, number, y.reshape(x.shape)).diagonal(), truth):
            yield "Its formula is right, but is given the input where the result belongs."
    factors = {call.slot(i): v.ravel() for i, v in suspect.inputs.items() if v.shape == x.shape}
    for name, values in (factors | {"its result": y}).items():
        if _close(claim, truth * values):
            yield f"It is the truth times {name}: is a power one too high?"
        if _close(claim * values, truth):
            yield f"It lacks a factor, which is {name}."
    if _close(claim, y):
        yield "It multiplies dy by the result, and not by the slope: is an inner derivative lost?"
    if _close(claim * x.ravel(), y):
        yield "For y = x·f(x) it gives only f(x): the product rule adds x·f′(x)."
    if _close(claim * truth, np.ones(x.size)):
        yield "It divides by the slope, and must multiply by it."


def _true_jacobian(suspect: Suspect, number: int, x: Array) -> Array:
    def results(shift: Array) -> Array:
        return joined(suspect.op({number: x + shift.reshape(x.shape)}, complete=False).results)

    steps = differences.STEPS[differences.FIRST] * differences.units(x, "typical").ravel()
    columns = [results(shift) - results(-shift) for shift in np.diag(steps)]
    return differences.finite(np.stack(columns, 1) / (2 * steps))


def _claimed_jacobian(suspect: Suspect, number: int, x: Array) -> Array:
    units = [parted(unit, suspect.dys) for unit in np.eye(joined(suspect.dys).size)]
    rows = [suspect.op({number: x}).backward(dys).gradients[number].ravel() for dys in units]
    return np.stack(rows)


def _swapped(matrix: Array, shape: tuple[int, ...]) -> Array:
    """Each row, taken as an array of this shape, with its last two axes exchanged."""
    if len(shape) < 2:
        return matrix
    return matrix.reshape(-1, *shape).swapaxes(-1, -2).reshape(matrix.shape)


def _close(a: Array, b: Array) -> bool:
    return bool(np.allclose(a, b, rtol=1e-4, atol=1e-7 * np.abs(differences.finite(b)).max()))


def _nonzero(x: Array) -> Array:
    return np.asarray(np.abs(x) > 1e-8 * np.abs(x).max())


def _evidence(suspect: Suspect) -> str:
    call, (number, f, found, flat) = suspect.call, suspect.error
    one, slot = None, call.slot(number)
    if flat is not None:
        with contextlib.suppress(KeyError, BackwardError):
            one = differences.one_derivative(
                lambda x: suspect.op({number: x}, complete=False).results,
                lambda dys: suspect.op().backward(dys).gradients[number],
                f.point, flat, found.step, suspect.dys,
            )  # fmt: skip
    numbers = "it gives {:.6g} where finite differences give {:.6g}."
    if flat is None or one is None:
        where = "along a random direction" if flat is None else f"at {subscript(f.index(flat))}"
        where = f", {where}" if f.point.ndim else ""
        given = numbers.format(found.claim + 0.0, found.estimate + 0.0)
        return f"Under a random dy, for {slot}{where}, {given}"
    which, index, claim, truth = one
    y = "y" + f"[{which}]" * (len(suspect.dys) > 1) + subscript(index) * bool(index)
    name, at = call.names[call.inputs.index(number)] or "x", subscript(f.index(flat))
    return (
        f"Where {slot}{f' at {at}' * bool(f.point.ndim)} is {f.point.flat[flat]:.6g}, for "
        f"∂{y}/∂{name}{at * bool(f.point.ndim)} {numbers.format(claim, truth)}"
    )


# A closure that raises


def raised(failure: BackwardError) -> Finding:
    """NumPy, PyTorch, JAX and we all refuse a gradient of the wrong shape, each in our words."""
    call, error = failure.call, failure.__cause__
    text = str(error).strip()
    said = f"It raises {type(error).__name__}: {text}"
    if set(failure.rebound) & set(call.names):
        return call.finding("rebound", f"{_rebound(failure.rebound)} {said}")
    if re.search("core dimension|not aligned|be multiplied|contracting dim|factors of", text):
        cause = "A matrix product does not fit: likely a transpose is missing, or the order wrong."
        return call.finding("shape", f"{cause} {said}")
    found = re.findall(r"(?:shapes? |got |with |(?<=\)) |float\d\d)[(\[]([\d, ]*)[)\]]", text)
    shapes = [tuple(map(int, re.findall(r"\d+", one))) for one in found]
    if "output operand" in text or ("together" in text and len(shapes) == 3):  # `x.grad += dx`
        shapes = shapes[1::-1]
    elif not re.search("does not fit a value|invalid gradient|bwd rule", text):
        shapes = []
    if len(shapes) != 2 or shapes[1] not in call.shapes:
        hint = f"{_rebound(failure.rebound)} " if failure.rebound else ""
        return call.finding("raises", hint + said)
    given, wanted = shapes
    if given in (wanted[::-1], wanted[:-2] + wanted[:-3:-1]):
        cure = "It is transposed: are the factors of a product in the wrong order?"
    elif math.prod(given) == math.prod(wanted):
        cure = "Reshape it: an axis was added or lost."
    elif math.prod(given) > math.prod(wanted):
        cure = f"{_SUM.capitalize()}."
    else:
        cure = "Each entry needs a gradient: spread it over the axes that the forward pass reduced."
    slot = call.input(call.shapes.index(wanted)) if call.shapes.count(wanted) == 1 else "an input"
    fact = f"It gives {slot}, of shape {wanted}, a gradient of shape {given}."
    return call.finding("shape", f"{fact} {cure}")


def _rebound(names: list[str]) -> str:
    listed = ", ".join(f"`{name}`" for name in names)
    return (
        f"{listed} {'was' if len(names) == 1 else 'were'} bound again after the op was recorded, "
        "and a closure sees a variable's last value. Give the new value another name; in a loop, "
        "move the op into a function of its own."
    )


def _unlisted(call: Call, names: list[str]) -> Finding:
    return call.finding(
        "unlisted",
        f"It leaves {', '.join(names)} out of the inputs that it gives to `record`. List every "
        "tensor that the result depends on: if those listed are constants, backward never runs.",
    )


# What else a closure does


def side_effects(call: Call, effect: Effect, start: Values, after: Values) -> Finding | None:
    """Compare what a closure does to clear gradients, and to ones that hold `start`."""
    if effect.rebound and (effect.unlisted or effect.changes_dy):
        return call.finding("rebound", _rebound(effect.rebound))
    if effect.unlisted:
        return _unlisted(call, effect.unlisted)
    if effect.changes_dy:
        return call.finding(
            "overwrites",
            "It changes `dy`, which is the result's own `.grad` and may be read again. Make a new "
            "array: `dy = dy * 2` in place of `dy *= 2`, or `dy.copy()` before a write.",
        )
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
                "changes what is already there, or draws random numbers again.",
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


# Failures of the function as a whole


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


def sources_of_nan(run: Backward, number: int) -> list[Finding]:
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
        if finding := not_finite(call, values, leaving):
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
        if call.unlisted is not None and not plain:
            held = [label for i, label in call.unlisted.items() if i in moved]
            if held or moved.isdisjoint(call.inputs):
                findings[call.name, call.places] = _unlisted(call, held or [name])
                continue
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


def hidden_kinks(calls: list[Call]) -> list[Finding]:
    """For a gradient that is wrong at one point alone, although every op is right."""
    message = (
        "This op is exactly at a kink, where it picks one slope. The function as a whole has "
        "another slope there, the same on both sides. Write it without the kink, or, if this "
        "point does not matter, check at another."
    )
    return [call.finding("hidden kink", message) for call in calls]
