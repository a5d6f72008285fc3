"""The cause of an op's wrong gradient, in words. Nothing here decides whether it is wrong."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator

import numpy as np

from tape.checking import differences
from tape.checking.differences import Verdict, joined, parted, same, signs
from tape.checking.isolation import Suspect
from tape.checking.log import BackwardError, bound_again
from tape.checking.report import Finding
from tape.kernels import Array

_MOST_ENTRIES = 200  # of an input and the results together, for which Jacobians are worked out
_SUM = "sum over the axes along which that input was broadcast"


def wrong_gradient(suspect: Suspect, rng: np.random.Generator) -> Finding:
    """The first of the usual mistakes that fits, and one derivative that shows it."""
    kind, cause = "wrong", "Its formula does not match its forward pass."
    with contextlib.suppress(KeyError, BackwardError):  # the op could not take a trial's values
        kind, cause = next(_causes(suspect, rng), (kind, cause))
    return suspect.op.finding(kind, f"{cause} {_evidence(suspect)}")


def _causes(suspect: Suspect, rng: np.random.Generator) -> Iterator[tuple[str, str]]:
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
        yield "missing", f"It passes no gradient to {op.input(number)}: is a line missing?"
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
    alone = suspect.alone()
    if not same(*[alone.backward(dys)[number] for _ in range(2)]):
        yield "wrong", "Each call differs: it draws random numbers again, or spoils what it saved."


def _factor(suspect: Suspect, rng: np.random.Generator) -> float | None:
    """Claim over truth, if that is the same for other values, directions and dy."""
    found = suspect.found

    def ratio(scaling: str) -> float:
        inputs = {i: differences.nearby(rng, x) for i, x in suspect.inputs.items()}
        dys = differences.weights_for(rng, suspect.sum.results)
        if (f := suspect.function(inputs, dys)) is None:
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


def _from_jacobians(suspect: Suspect) -> Iterator[str]:
    """Compare the matrix that the closure multiplies dy by with the true one: (outputs, inputs)."""
    op, dys, number = suspect.op, suspect.dys, suspect.number
    x, y = suspect.inputs[number], joined(suspect.sum.results)
    truth, claim = _true_jacobian(suspect, number, x), _claimed_jacobian(suspect, x)
    close = functools.partial(_close, epsilon=op.epsilon)
    if close(claim, truth) or not np.isfinite(claim).all():
        return
    has, needs = (np.abs(one) > 1e-8 * np.abs(one).max() for one in (claim, truth))
    is_square, off_diagonal = x.size == y.size, ~np.eye(*truth.shape, dtype=np.bool_)
    mixes, spreads = needs[off_diagonal].any(), has[off_diagonal].any()

    # Shapes and axes
    alike = {i: values for i, values in suspect.inputs.items() if values.shape == x.shape}
    for other, values in alike.items():
        if other != number and close(claim, _true_jacobian(suspect, other, values)):
            yield f"It gives {op.input(number)} the gradient that belongs to {op.input(other)}."
        if is_square and mixes and close(claim, np.diag(values.ravel())):
            yield "It multiplies entry by entry, and needs a matrix product: `@` for `*`."
    for k, rows in enumerate(parted(np.arange(y.size), dys) if len(dys) > 1 else []):
        if needs[rows].any() and not has[rows].any():
            yield f"It leaves out the dy of its result {k}: add up the shares of all its results."
    if is_square and close(claim, truth.T):
        if len(op.inputs) > 1:
            yield "A transpose is missing: where y = W @ x, the gradient for x is W.T @ dy."
        yield "It sends dy the same way as the forward pass sends x, and needs the transposed way."
    is_swapped = close(claim, _swapped(truth, x.shape))
    if is_swapped and len(op.inputs) > 1:
        yield "The gradient is transposed: are a product's factors in the wrong order?"
    if is_swapped and x.size > y.size:
        yield "It spreads dy along the wrong axis."
    if len(dys) == 1 and x.size < y.size and close(claim.T, _swapped(truth.T, dys[0].shape)):
        yield "It sums dy over the wrong axis, or uses dy transposed."

    # Terms that are missing, misplaced or masked wrongly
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

    # Calculus
    if x.size == 1:  # one number fits too many formulas
        return
    factors = {op.input(i): values.ravel() for i, values in alike.items()}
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
    number, x = suspect.number, suspect.sum.point
    close = functools.partial(_close, epsilon=suspect.op.epsilon)
    if close(abs(claim), abs(truth)):
        yield "It has the wrong sign for some entries."
    if close(claim, np.ones(x.size)):
        yield "It passes dy on as it is, and must multiply it by the slope."
    with contextlib.suppress(KeyError, BackwardError):  # y may lie outside the op's domain
        if close(claim, _true_jacobian(suspect, number, y.reshape(x.shape)).diagonal()):
            yield "Its formula is right, but is given the result where the input belongs."
        if close(_claimed_jacobian(suspect, y.reshape(x.shape)).diagonal(), truth):
            yield "Its formula is right, but is given the input where the result belongs."
    if close((1 - claim) ** 2, 1 - truth):
        yield "A square is missing: it gives 1 − u where the slope is 1 − u²."
    if close(claim, y):
        yield "It multiplies dy by the result, and not by the slope."
    if close(claim * truth, np.ones(x.size)):
        yield "It divides by the slope, and must multiply by it."


def _true_jacobian(suspect: Suspect, number: int, x: Array) -> Array:
    def results(shift: Array) -> Array:
        return joined(suspect.alone({number: x + shift.reshape(x.shape)}, complete=False).results)

    steps = 0.5 * suspect.op.epsilon ** (1 / 3) * differences.units(x, "typical").ravel()
    columns = [results(shift) - results(-shift) for shift in np.diag(steps)]
    return differences.finite(np.stack(columns, 1) / (2 * steps))


def _claimed_jacobian(suspect: Suspect, x: Array) -> Array:
    number = suspect.number
    units = [parted(unit, suspect.dys) for unit in np.eye(joined(suspect.dys).size)]
    return np.stack([suspect.alone({number: x}).backward(dys)[number].ravel() for dys in units])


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
    if re.search("core dimension|not aligned|be multiplied|contracting dim|factors of", text):
        cause = "A matrix product does not fit: likely a transpose is missing, or the order wrong."
        return op.finding("shape", f"{cause} {said}")
    # NumPy, PyTorch, JAX and we all refuse a gradient of the wrong shape, each in our words.
    found = re.findall(r"(?:shapes? |got |with |(?<=\)) |float\d\d)[(\[]([\d, ]*)[)\]]", text)
    shapes = [tuple(map(int, re.findall(r"\d+", one))) for one in found]
    if "output operand" in text or ("together" in text and len(shapes) == 3):  # `x.grad += dx`
        shapes = shapes[1::-1]
    elif not re.search("does not fit a value|invalid gradient|bwd rule", text):
        shapes = []
    if len(shapes) != 2 or shapes[1] not in op.shapes:
        return op.finding("raises", f"{bound_again(rebound)} {said}" if rebound else said)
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
