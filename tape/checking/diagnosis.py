"""From a failure to its cause, in words. Nothing here decides whether a gradient is wrong."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator

import numpy as np

from tape.checking import differences
from tape.checking.differences import Verdict, joined, parted, signs
from tape.checking.isolation import Isolated, Rerun, Suspect, Values
from tape.checking.report import Finding
from tape.checking.runs import BackwardError, Call, RunLog, same
from tape.checking.whole import Comparison
from tape.kernels import Array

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
    gradient, op = f.backward, suspect.op()
    if names := op.closure.rebound():
        op.closure.restore()
        with contextlib.suppress(BackwardError):
            if not same(op.backward(dys)[number], f.gradient):
                yield "rebound", _rebound(names)
    run = suspect.rerun(suspect.inputs, True)
    state = run.rng.bit_generator.state
    run.ops[call.index].backward(dys)
    if run.rng.bit_generator.state != state:
        yield "wrong", "It draws random numbers again. Keep the forward pass's mask, and use that."
    if not any(dx.any() for dx in (f.gradient, gradient([-dy for dy in dys]))):
        yield "missing", f"It passes no gradient to {call.slot(number)}: is a line missing?"
    if same(gradient([3 * dy * signs(rng, dy.shape) for dy in dys]), f.gradient):
        yield "ignores dy", "It ignores dy: the chain rule multiplies each slope by dy."
    if (factor := _factor(suspect, rng)) is not None:
        if math.isclose(factor, -1, rel_tol=1e-4):
            yield "sign", "It has the wrong sign."
        fact = f"It is off by a constant factor: {factor:.6g} times the truth."
        share = f.point.size / max(dy.size for dy in dys)  # a count may also fit by chance
        if share < 1 and math.isclose(factor, share, rel_tol=1e-4):
            yield "factor", f"{fact} Does it take a mean where a sum is needed?"
        for n in (share, *f.point.shape) if share > 1 else ():
            if n > 1 and math.isclose(factor, n, rel_tol=1e-4):
                yield "factor", f"{fact} If the forward pass takes a mean, divide by {n:g} too."
        yield "factor", fact
    if not _close(gradient([-2 * dy for dy in dys]), -2 * f.gradient):
        yield "wrong", "It is not linear in dy. Work the slope out without dy, and then multiply."
    if f.point.size + sum(dy.size for dy in dys) <= _MOST_ENTRIES:
        yield from (("wrong", cause) for cause in _from_jacobians(suspect))
    op = suspect.op()
    if not same(*[op.backward(dys)[number] for _ in range(2)]):
        yield "wrong", "Each call differs: it draws random numbers again, or spoils what it saved."


def _factor(suspect: Suspect, rng: np.random.Generator) -> float | None:
    """Claim over truth, if that is the same for other values, directions and dy."""
    number, here, found, _ = suspect.error

    def ratio(scaling: str) -> float:
        inputs = {i: differences.nearby(rng, x) for i, x in suspect.inputs.items()}
        dys = differences.weights_for(rng, here.results)
        if (f := suspect.function(inputs, number, dys)) is None:
            return math.nan
        there = f.along(signs(rng, f.point.shape) * f.units(scaling))
        is_usable = there.verdict is Verdict.WRONG and there.claim and there.estimate
        return there.claim / there.estimate if is_usable else math.nan

    for scaling in ("own", "unit"):
        first, second = ratio(scaling), ratio(scaling)
        slack = max(1e-6, 1e3 * suspect.call.epsilon) * abs(first) + 1e-4 * abs(first - 1)
        leeway = abs(first) * found.allowance + slack * abs(found.estimate)
        if abs(first - second) <= slack and abs(found.claim - first * found.estimate) <= leeway:
            return first
    return None


def _from_jacobians(suspect: Suspect) -> Iterator[str]:
    """Compare the matrix that the closure multiplies dy by with the true one: (outputs, inputs)."""
    call, dys, number = suspect.call, suspect.dys, suspect.error[0]
    x, y = suspect.inputs[number], joined(suspect.op().results)
    truth, claim = _true_jacobian(suspect, number, x), _claimed_jacobian(suspect, number, x)
    close = functools.partial(_close, epsilon=call.epsilon)
    if close(claim, truth) or not np.isfinite(claim).all():
        return
    has, needs = (np.abs(one) > 1e-8 * np.abs(one).max() for one in (claim, truth))
    is_square, off_diagonal = x.size == y.size, ~np.eye(*truth.shape, dtype=np.bool_)
    mixes, spreads = needs[off_diagonal].any(), has[off_diagonal].any()

    alike = {i: values for i, values in suspect.inputs.items() if values.shape == x.shape}
    for other, values in alike.items():
        if other != number and close(claim, _true_jacobian(suspect, other, values)):
            yield f"It gives {call.slot(number)} the gradient that belongs to {call.slot(other)}."
        if is_square and mixes and close(claim, np.diag(values.ravel())):
            yield "It multiplies entry by entry, and needs a matrix product: `@` for `*`."
    for k, rows in enumerate(parted(np.arange(y.size), dys) if len(dys) > 1 else []):
        if needs[rows].any() and not has[rows].any():
            yield f"It leaves out the dy of its result {k}: add up the shares of all its results."
    if is_square and close(claim, truth.T):
        if len(call.inputs) > 1:
            yield "A transpose is missing: where y = W @ x, the gradient for x is W.T @ dy."
        yield "It sends dy the same way as the forward pass sends x, and needs the transposed way."
    is_swapped = close(claim, _swapped(truth, x.shape))
    if is_swapped and len(call.inputs) > 1:
        yield "The gradient is transposed: are a product's factors in the wrong order?"
    if is_swapped and x.size > y.size:
        yield "It spreads dy along the wrong axis."
    if len(dys) == 1 and x.size < y.size and close(claim.T, _swapped(truth.T, dys[0].shape)):
        yield "It sums dy over the wrong axis, or uses dy transposed."

    is_partial, uses = close(claim, truth * has), needs.sum(0)  # right wherever it gives anything
    if is_partial and has.sum(0).max() == 1 == needs.sum(1).max() and uses.max() > 1:
        if np.ptp(uses) == 0:
            yield f"It keeps only one of the shares of dy that each entry gets: {_SUM}."
        cure = "as with `dx[ids] += dy`. Use `np.add.at`, or `accumulate(dy, at=ids)`."
        yield f"An entry that is picked more than once gets only one of its shares, {cure}"
    is_entrywise = is_square and not mixes and not spreads
    if not is_entrywise and close(np.sort(claim, 1), np.sort(truth, 1)):
        yield "It puts the right numbers in the wrong places: undo the forward pass's moves."
    if is_square and mixes and not spreads:
        yield "The cross terms are missing: each result depends on other entries of the input too."
    if is_partial:
        yield "Some terms are missing: it gives 0 for derivatives that are not 0."
    if needs.any() and close(claim * needs, truth):
        if needs.any(0).all():
            yield "It mixes entries that the forward pass keeps apart: is a sum on the wrong axes?"
        yield "A mask is missing: it passes dy to entries on which the result does not depend."
    if is_entrywise and (has != needs).diagonal().all():
        yield "Its mask is inverted: dy passes where the slope is 0, and nowhere else."
    if x.size == 1:  # one number fits too many formulas
        return
    factors = {call.slot(i): values.ravel() for i, values in alike.items()}
    for name, values in (factors | {"its result": y[:, None]}).items():
        if np.count_nonzero(claim) > 1 and close(claim, _fitted(truth * values, claim)):
            yield f"It has a factor too many, {name}: look at its powers, divisors and masks."
        if np.count_nonzero(claim * values) > 1 and close(_fitted(claim * values, truth), truth):
            yield f"It lacks a factor in proportion to {name}: is an inner derivative lost?"
    if is_entrywise:
        yield from _from_slopes(suspect, y, claim.diagonal(), truth.diagonal())
    lost = np.where(np.abs(truth - claim) > 1e-6 * np.abs(truth).max(), truth - claim, 0)
    if close(lost, np.sign(lost.sum()) * (lost != 0)):
        yield "A term of ±dy is missing, as from a skip connection or a one-hot label."
    rank = np.linalg.matrix_rank(lost, 1e-4 * np.abs(lost).max())
    if 2 * rank <= min(truth.shape) and lost[needs].all():
        yield "The path through a statistic, such as a mean or a variance, is missing or wrong."
    if close(claim @ x.ravel(), y) and not close(truth @ x.ravel(), y):
        yield "For y = x·f(x) it gives only f(x): the product rule adds x·f′(x)."


def _from_slopes(suspect: Suspect, y: Array, claim: Array, truth: Array) -> Iterator[str]:
    """The mistakes of an op that works entry by entry."""
    number, x = suspect.error[0], suspect.error[1].point
    close = functools.partial(_close, epsilon=suspect.call.epsilon)
    if close(abs(claim), abs(truth)):
        yield "It has the wrong sign for some entries."
    if close(claim, np.ones(x.size)):
        yield "It passes dy on as it is, and must multiply it by the slope."
    with contextlib.suppress(KeyError, BackwardError):  # y may lie outside the op's domain
        if close(claim, _true_jacobian(suspect, number, y.reshape(x.shape)).diagonal()):
            yield "Its formula is right, but is given the result where the input belongs."
        if close(_claimed_jacobian(suspect, number, y.reshape(x.shape)).diagonal(), truth):
            yield "Its formula is right, but is given the input where the result belongs."
    if close((1 - claim) ** 2, 1 - truth):
        yield "A square is missing: it gives 1 − u where the slope is 1 − u²."
    if close(claim, y):
        yield "It multiplies dy by the result, and not by the slope."
    if close(claim * truth, np.ones(x.size)):
        yield "It divides by the slope, and must multiply by it."


def _true_jacobian(suspect: Suspect, number: int, x: Array) -> Array:
    def results(shift: Array) -> Array:
        return joined(suspect.op({number: x + shift.reshape(x.shape)}, complete=False).results)

    steps = 0.5 * suspect.call.epsilon ** (1 / 3) * differences.units(x, "typical").ravel()
    columns = [results(shift) - results(-shift) for shift in np.diag(steps)]
    return differences.finite(np.stack(columns, 1) / (2 * steps))


def _claimed_jacobian(suspect: Suspect, number: int, x: Array) -> Array:
    units = [parted(unit, suspect.dys) for unit in np.eye(joined(suspect.dys).size)]
    return np.stack([suspect.op({number: x}).backward(dys)[number].ravel() for dys in units])


def _swapped(matrix: Array, shape: tuple[int, ...]) -> Array:
    """Each row, taken as an array of this shape, with its last two axes exchanged."""
    return matrix.reshape(-1, *shape).swapaxes(-1, -1 - (len(shape) > 1)).reshape(matrix.shape)


def _close(a: Array, b: Array, epsilon: float = differences.EPSILON) -> bool:
    error = max(1e-7, 10 * epsilon ** (2 / 3))  # of a central difference
    return bool(np.allclose(a, b, 1e-4, error * np.abs(differences.finite(b)).max()))


def _fitted(a: Array, b: Array) -> Array:
    """The multiple of a that is closest to b."""
    return np.asarray(a * (np.vdot(a, b) / np.vdot(a, a)))


def _evidence(suspect: Suspect) -> str:
    call, (number, f, found, flat) = suspect.call, suspect.error
    slot, at = call.slot(number), "" if flat is None else str(list(f.index(flat)) or "")
    if flat is None or (one := f.derivative(flat, found.step)) is None:
        where = ", along a random direction" if flat is None else f", at {at}" * bool(at)
        return f"Under a random dy, for {slot}{where}, {versus(found.claim, found.estimate)}"
    which, index, claim, truth = one
    y, x = "y" + f"[{which}]" * (len(f.dys) > 1), call.names[call.inputs.index(number)] or "x"
    where = f"Where {slot}{f' at {at}' * bool(at)} is {f.point.flat[flat]:.6g}"
    return f"{where}, for ∂{y}{index}/∂{x}{at} {versus(claim, truth)}"


def versus(claim: float, truth: float) -> str:
    return f"it gives {claim + 0.0:.6g} where finite differences give {truth + 0.0:.6g}."


# A closure that raises


def raised(failure: BackwardError) -> Finding:
    """NumPy, PyTorch, JAX and we all refuse a gradient of the wrong shape, each in our words."""
    call: Call = failure.args[0]
    rebound, error = failure.args[1], failure.__cause__
    text = str(error).strip()
    said = f"It raises {type(error).__name__}: {text}"
    if set(rebound) & set(call.names):
        return call.finding("rebound", f"{_rebound(rebound)} {said}")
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
        hint = f"{_rebound(rebound)} " if rebound else ""
        return call.finding("raises", hint + said)
    given, wanted = shapes
    is_broadcast = all(n in (1, m) for m, n in zip(given[::-1], wanted[::-1], strict=False))
    if given in (wanted[::-1], wanted[:-2] + wanted[:-3:-1]):
        cure = "It is transposed: are the factors of a product in the wrong order?"
    elif given in call.shapes and not is_broadcast:
        cure = "That is another input's shape: are the gradients in the wrong order?"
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


def side_effect(
    call: Call, op: Isolated, twin: Isolated, dys: list[Array], dxs: Values,
    rng: np.random.Generator,
) -> Finding | None:  # fmt: skip
    """`op` gave `dxs`. Its twin, as a closure may be good for one call only, does the same on
    gradients that are not clear: some mistakes spoil nothing until a value is used twice."""
    start = {i: signs(rng, dx.shape) * (differences.norm([dx]) or 1.0) for i, dx in dxs.items()}
    after = twin.backward(dys, start)
    rebound = [name for name in op.closure.rebound() if name in call.names]
    if rebound and (op.unlisted or op.changes_dy):
        return call.finding("rebound", _rebound(rebound))
    if op.unlisted:
        return _unlisted(call, op.unlisted)
    if op.changes_dy:
        fact = "It changes `dy`, which is the result's own `.grad` and may be read again."
        return call.finding("overwrites", f"{fact} Write `dy = dy * 2` for `dy *= 2`, or copy it.")
    for number in op.overwritten:
        fact = f"It overwrites the values of {call.slot(number)}, which other closures still need"
        return call.finding("overwrites", f"{fact}: write to a copy.")
    for number, dx in dxs.items():
        slack, gradient = 1e-5 * np.abs(start[number]), f"the gradient of {call.slot(number)}"
        lost = np.abs(after[number] - start[number] - dx) > slack
        if lost.any() and (np.abs(after[number] - dx) <= slack)[lost].all():
            harm = "which loses the share of any other use of that value: call `accumulate`."
            return call.finding("assigns", f"It assigns {gradient} instead of adding to it, {harm}")
        if lost.any():
            why = "it changes what is already there, or draws random numbers again."
            return call.finding("not added", f"What it adds to {gradient} varies: {why}")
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
            where = f" at {np.argwhere(np.isnan(y))[0].tolist()}" if y.ndim else ""
            message = f"{which} is NaN{where}, so there is no gradient to check."
            wanted, source = {log.number(log.outputs[position])}, None
            for call in reversed(log.calls):
                if any(i in wanted and np.isnan(log.values[i]).any() for i in call.outputs):
                    source, wanted = call, set(call.inputs)
            if source is None:
                return Finding("NaN", message)
            return source.finding("NaN", f"{message} This is the first op on its way to give one.")
    if not any(np.isfinite(y).any() for y in log.results):
        return Finding("nothing checked", "The output has no finite entry, so nothing was checked.")
    return None


def sources_of_nan(wrong: Comparison) -> list[Finding]:
    """Follow a NaN or an infinity in a tensor's gradient back to the closures that made it."""
    run, gradients, spoiled = wrong.run, wrong.run.gradients, {wrong.number}
    values = {i: x.copy() for i, x in enumerate(run.log.values)}
    rerun = Rerun(run.log, run.calls, values, complete=True)
    findings = {}
    for call in reversed(run.calls):  # in the order of the forward pass
        if spoiled.isdisjoint(call.varying) or call.index not in rerun.ops:
            continue
        if arriving := [i for i in call.outputs if not np.isfinite(gradients[i]).all()]:
            spoiled.update(arriving)
            continue
        dx = rerun.ops[call.index].backward([gradients[i] for i in call.outputs])
        if finding := not_finite(call, values, {i: dx[i] for i in spoiled.intersection(dx)}):
            findings[call.site] = finding
    return list(findings.values())


def _cuts(wrong: Comparison) -> list[Finding]:
    """The places where something that the tape takes for a constant moves with a checked tensor."""
    run, log, number, name = wrong.run, wrong.run.log, wrong.number, wrong.row.name
    try:
        other = RunLog(run.problem, run.moved(number, run.point[number] + wrong.line()[0]))
    except Exception:  # the nudge left the domain
        return []
    moved = {i for i, is_same in enumerate(map(same, log.values, other.values)) if not is_same}
    needed, findings = {log.number(y) for y in log.outputs}, {}
    for call, twin in reversed(list(zip(log.calls, other.calls, strict=False))):
        if needed.isdisjoint(call.outputs):
            continue
        needed.update(call.inputs)
        if call.name != twin.name or moved.isdisjoint(call.outputs):
            continue
        given = [(slot, x) for slot, x in call.constants.items() if call.inputs[slot] is None]
        is_fed = not all(same(x, twin.constants.get(slot, x)) for slot, x in given)
        held = [label for i, label in (call.unlisted or {}).items() if i in moved]
        is_unmoved = moved.isdisjoint(call.inputs)
        if call.unlisted is not None and not is_fed and (held or is_unmoved):
            findings[call.site] = _unlisted(call, held or [name])
        elif call.name == "stop_gradient":
            message = f"stop_gradient hides from the tape that the output depends on {name}."
            findings[call.site] = call.finding("cut", message)
        elif is_fed or is_unmoved:
            message = (
                f"It is given a constant that changes with {name}, and so was computed off the "
                "tape: from `.data`, `float(...)`, `.item()` or on another graph. Use ops on `g`."
            )
            findings[call.site] = call.finding("cut", message)
    return list(findings.values())[::-1][:3]  # the first on the tape


def despite_right_ops(wrong: list[Comparison], kinked: list[Call]) -> list[Finding]:
    """Why gradients are wrong, although each op is right. There is always a finding."""
    finite = [one for one in wrong if one.is_finite]
    if found := [cut for one in finite for cut in _cuts(one)]:
        return found
    if kinked and finite and finite[0].is_right_nearby():
        message = (
            "This op is exactly at a kink, where it picks one slope. The function as a whole has "
            "another slope there, the same on both sides. Write it without the kink, or, if this "
            "point does not matter, check at another."
        )
        return [call.finding("hidden kink", message) for call in kinked]
    message = (
        f"No op's backward was found wrong, so the output seems to depend on {wrong[0].row.name} "
        "by a way that the tape does not see: through `.data`, `float(...)` or another graph."
    )
    is_coarse = wrong[0].run.epsilon > differences.EPSILON
    return [Finding("cut", message + " Or float32 hides which op is slightly off." * is_coarse)]
