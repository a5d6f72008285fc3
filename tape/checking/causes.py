"""The cause of an op's wrong gradient, in words. Nothing here decides whether it is wrong."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tape.callers import stack
from tape.checking import differences, formulas, jacobians, places
from tape.checking.differences import Verdict, joined, same, signs
from tape.checking.isolation import Suspect
from tape.checking.jacobians import Jacobians
from tape.checking.log import BackwardError, bound_again
from tape.checking.report import Finding, listed
from tape.kernels import Array

_MOST_INPUTS = 8  # whose Jacobians are measured
_SUM = "sum over the axes along which that input was broadcast"
# Our own words, from `Tensor.accumulate`. Another library's are only ever quoted.
_MISFIT = re.compile(r"a gradient of shape \((.*?)\) does not fit a value of shape \((.*?)\)")


def wrong_gradient(suspect: Suspect, rng: np.random.Generator) -> Finding:
    """What is wrong if a pattern fits, where it is wrong, and one derivative that shows it."""
    kind, cause, where = "wrong", "", list[str]()
    with contextlib.suppress(KeyError, BackwardError):  # the op could not take a trial's values
        kind, cause = next(_causes(suspect, rng), (kind, cause))
        where += places.inputs(suspect)
        wrong = [i for i, verdict in suspect.verdicts().items() if verdict is Verdict.WRONG]
        measured = [] if cause else [jacobians.measure(suspect, i) for i in wrong[:_MOST_INPUTS]]
        found = [one for one in measured if one]
        if found and (cause := next(_misplaced(suspect, found[0]), "")):  # which explains all
            cause = " ".join([cause, *itertools.islice(places.steps(found[0]), 1)])
        elif found:
            where += places.entries(found)
            cause = next(filter(None, (_amiss(suspect, one, rng) for one in found)), "")
    lines = [cause or "Its formula does not match its forward pass.", *where, _evidence(suspect)]
    return suspect.op.finding(kind, "\n".join(lines), cause)


def _causes(suspect: Suspect, rng: np.random.Generator) -> Iterator[tuple[str, str]]:
    """The kinds of mistake that a few runs of the closure show, however large its arrays are."""
    op, dys, number, f = suspect.op, suspect.dys, suspect.number, suspect.sum
    gradient, alone = f.backward, suspect.alone()
    if names := alone.closure.rebound():
        alone.closure.restore()
        with contextlib.suppress(BackwardError):
            if not same(alone.backward(dys)[number], f.gradient):
                yield "rebound", bound_again(names)
    run = suspect.rerun()
    state = run.rng.bit_generator.state
    run.isolated[op].backward(dys)
    if run.rng.bit_generator.state != state:
        yield "wrong", "It draws random numbers again. Keep the forward pass's mask, and use that."
    if not any(dx.any() for dx in (f.gradient, gradient([-dy for dy in dys]))):
        data = " If that is data, pass it as `Tensor(x, requires_grad=False)`." * op.is_adapted
        yield "missing", f"It passes no gradient to {op.input(number)}: is a line missing?{data}"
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
    if not jacobians.close(gradient([-2 * dy for dy in dys]), -2 * f.gradient, op.epsilon):
        yield "wrong", "It is not linear in dy. Work the slope out without dy, and then multiply."
    moved = {i: differences.nearby(rng, x) for i, x in suspect.inputs.items()}
    if op.is_adapted and all(map(same, suspect.alone(moved).results, f.results)):
        fact = "The result depends on none of its inputs, which yet get a gradient."
        yield (
            "wrong",
            f"{fact} If a loss reads them from elsewhere, use `loss_op(fn, weights=...)`.",
        )
    alone = suspect.alone()
    if not same(*[alone.backward(dys)[number] for _ in range(2)]):
        yield "wrong", "Each call differs: it draws random numbers again, or spoils what it saved."


def _factor(suspect: Suspect, rng: np.random.Generator) -> float | None:
    """Claim over truth, if that is the same for other values, directions and dy."""
    found = suspect.found

    def ratio(scaling: str) -> float:
        inputs = {i: differences.nearby(rng, x) for i, x in suspect.inputs.items()}
        dys = differences.weights_for(rng, suspect.sum.results)
        if (f := suspect.function(inputs, dys, suspect.number)) is None:
            return math.nan
        there = f.along(differences.direction(rng, f.point, scaling))
        is_usable = there.verdict is Verdict.WRONG and there.claim and there.estimate
        return there.claim / there.estimate if is_usable else math.nan

    for scaling in ("own", "unit"):
        first, second = ratio(scaling), ratio(scaling)
        slack = max(1e-6, 1e3 * suspect.op.epsilon) * abs(first) + 1e-4 * abs(first - 1)
        leeway = abs(first) * found.allowance + slack * abs(found.estimate)
        if abs(first - second) <= slack and abs(found.claim - first * found.estimate) <= leeway:
            return first
    return None


def _amiss(suspect: Suspect, found: Jacobians, rng: np.random.Generator) -> str:
    """Which terms are amiss, and what they are."""
    if cause := next(places.steps(found), None) or next(formulas.outer_factor(found), None):
        return cause
    pattern = next(_patterns(suspect, found), "") if found.is_whole else ""
    formula = next(formulas.terms(suspect, found, rng), "")
    scale = np.vdot(found.claim, found.truth) / np.vdot(found.truth, found.truth)
    if not formula and found.wrong.sum() > 1 and found.close(found.claim, scale * found.truth):
        fact = f"For {found.name} it gives {scale:.6g} times the truth here"
        formula = f"{fact}, and another multiple elsewhere." if scale else ""
    return f"{pattern} {formula}".strip()


def _misplaced(suspect: Suspect, found: Jacobians) -> Iterator[str]:
    """The claim is the truth in another arrangement."""
    op, number, dys = suspect.op, suspect.number, suspect.dys
    x, claim, truth, close = found.x, found.claim, found.truth, found.close
    if not found.is_whole:
        return
    for other in [i for i, one in suspect.inputs.items() if i != number and one.shape == x.shape]:
        if close(claim, jacobians.slopes(suspect, other, suspect.inputs)[0]):
            yield f"It gives {op.input(number)} the gradient that belongs to {op.input(other)}."
    if len(claim) == x.size and close(claim, truth.T):
        if len(op.inputs) > 1:
            yield "A transpose is missing: where y = W @ x, the gradient for x is W.T @ dy."
        yield "It sends dy the same way as the forward pass sends x, and needs the transposed way."
    if close(claim, _swapped(truth, x.shape)):
        ways = "are a product's factors in the wrong order, or is dy spread along the wrong axis?"
        yield f"The gradient is transposed: {ways}"
    if len(dys) == 1 and x.size < len(claim) and close(claim.T, _swapped(truth.T, dys[0].shape)):
        yield "It sums dy over the wrong axis, or uses dy transposed."
    if close(np.sort(claim, 1), np.sort(truth, 1)):
        yield "It puts the right numbers in the wrong places: undo the forward pass's moves."


def _patterns(suspect: Suspect, found: Jacobians) -> Iterator[str]:
    """Which derivatives the claim lacks, or has too many."""
    claim, truth, close, has, needs = found.claim, found.truth, found.close, found.has, found.needs
    x, y = found.x, joined(found.results)
    off_diagonal = ~np.eye(*truth.shape, dtype=np.bool_)
    is_square, mixes, spreads = x.size == y.size, needs[off_diagonal].any(), has[off_diagonal].any()
    is_partial, uses = close(claim, truth * has), needs.sum(0)  # right wherever it gives anything
    if is_partial and has.sum(0).max() == 1 == needs.sum(1).max() and uses.max() > 1:
        if np.ptp(uses) == 0:
            yield f"It keeps only one of the shares of dy that each entry gets: {_SUM}."
        cure = "as with `dx[ids] += dy`. Use `np.add.at`, or `accumulate(dy, at=ids)`."
        yield f"An entry that is picked more than once gets only one of its shares, {cure}"
    if is_square and mixes and not spreads:
        yield "The cross terms are missing: each result depends on other entries of the input too."
    if is_partial:
        yield "Some terms are missing: it gives 0 for derivatives that are not 0."
    if needs.any() and close(claim * needs, truth):
        if needs.any(0).all():
            yield "It mixes entries that the forward pass keeps apart: is a sum on the wrong axes?"
        yield "A mask is missing: it passes dy to entries on which the result does not depend."
    if x.size == 1:  # one number fits too many patterns
        return
    if is_square and not mixes and not spreads and np.ptp(claim.diagonal().round(6)) > 0:
        with contextlib.suppress(KeyError):  # y may lie outside the op's domain
            at_result = suspect.inputs | {found.number: y.reshape(x.shape)}
            if close(claim, jacobians.slopes(suspect, found.number, at_result)[0]):
                yield "Its formula is right, but is given the result where the input belongs."
    lost = truth - claim
    rank = np.linalg.matrix_rank(lost, 1e-4 * np.abs(lost).max())
    if is_square and 2 * rank <= x.size and lost[needs].all():
        yield "The path through a statistic, such as a mean or a variance, is missing or wrong."
    if close(claim @ x.ravel(), y) and not close(truth @ x.ravel(), y):
        yield "For y = x·f(x) it gives only f(x): the product rule adds x·f′(x)."


def _swapped(matrix: Array, shape: tuple[int, ...]) -> Array:
    """Each row, taken as an array of this shape, with its last two axes exchanged, if alike."""
    if len(shape) < 2 or shape[-1] != shape[-2]:
        return matrix
    return matrix.reshape(-1, *shape).swapaxes(-1, -2).reshape(matrix.shape)


def _evidence(suspect: Suspect) -> str:
    op, f, found, flat = suspect.op, suspect.sum, suspect.found, suspect.flat
    slot, at = op.input(suspect.number), "" if flat is None else str(list(f.index(flat)) or "")
    results = [f"y[{k}]" for k in range(len(f.dys))] if len(f.dys) > 1 else ["y"]
    if flat is None or (one := f.derivative(flat, found.step, results)) is None:
        where = ", along a random direction" if flat is None else f", at {at}" * bool(at)
        return f"Under a random dy, for {slot}{where}, {versus(found.claim, found.estimate)}"
    (y, claim, truth), x = one, op.names[op.inputs.index(suspect.number)] or "x"
    where = f"Where {slot}{f' at {at}' * bool(at)} is {f.point.flat[flat]:.6g}"
    return f"{where}, for ∂{y}/∂{x}{at} {versus(claim, truth)}"


def versus(claim: float, truth: float) -> str:
    return f"it gives {claim + 0.0:.6g} where finite differences give {truth + 0.0:.6g}."


def raised(failure: BackwardError) -> Finding:
    """A closure that raises has failed in any case. This only looks for a better way to say so."""
    op, rebound, error = failure.op, failure.rebound, failure.__cause__
    text = str(error).strip()
    said = f"It raises {type(error).__name__}: {text}"
    if set(rebound) & set(op.names):
        return op.finding("rebound", f"{bound_again(rebound)} {said}")
    misfit = _MISFIT.search(text)
    shapes = [tuple(map(int, re.findall(r"\d+", one))) for one in misfit.groups()] if misfit else []
    if not shapes or shapes[1] not in op.shapes:
        sizes = listed(
            [f"{op.short(slot)} has shape {shape}" for slot, shape in enumerate(op.shapes)]
        )
        lines = [bound_again(rebound)] * bool(rebound) + [said, f"Here {sizes}."]
        finding, files = op.finding("raises", "\n".join(lines)), [one.file for one in op.places[:1]]
        line = [place for _, place in stack(error) if place and place.file in files][:1]
        return replace(finding, places=tuple(dict.fromkeys([*line, *op.places])))
    given, wanted = shapes
    is_broadcast = all(n in (1, m) for m, n in zip(given[::-1], wanted[::-1], strict=False))
    if given in (wanted[::-1], wanted[:-2] + wanted[:-3:-1]):
        cure = "It is transposed: are the factors of a product in the wrong order?"
    elif given in op.shapes and not is_broadcast:
        cure = "That is another input's shape: are the gradients in the wrong order?"
    elif math.prod(given) == math.prod(wanted):
        cure = "Reshape it: an axis was added or lost."
    elif math.prod(given) > math.prod(wanted):
        cure = f"{_SUM.capitalize()}."
    else:
        cure = "Each entry needs a gradient: spread it over the axes that the forward pass reduced."
    slot = op.input_in(op.shapes.index(wanted)) if op.shapes.count(wanted) == 1 else "an input"
    fact = f"It gives {slot}, of shape {wanted}, a gradient of shape {given}."
    return op.finding("shape", f"{fact} {cure}")
