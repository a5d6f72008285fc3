"""Judging a claimed slope by finite differences, whatever the scale, and telling kinks from bugs.

No one step suits every function: a large one feels curvature and crosses kinks, and a small one
drowns in rounding. So there is a series of steps. A claim is right as soon as one precise step
confirms it, which is usually the first. It is wrong only where three steps agree on another value.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from tape.kernels import Array
from tape.viewing import labels

_RATIO = 7.3  # no power of two, or rounding errors would repeat from step to step
STEPS = tuple(0.07 / _RATIO**k for k in range(14))  # relative to the size of an entry
FIRST = 5  # 3.4e-6, near the cube root of EPSILON, where curvature and rounding balance
EPSILON = float(np.finfo(np.float64).eps)
SCALINGS = ("typical", "own", "unit")  # of `units`, in the order to try them
_ROUNDING = 4  # a margin on the estimated rounding error
_NEGLIGIBLE = 1e-9  # a slope that is confirmed to within this needs no relative precision


class Verdict(Enum):
    RIGHT = "right"
    WRONG = "wrong"
    KINK = "kink"  # the slopes on the two sides differ, so there is no derivative to compare with
    UNRESOLVED = "unresolved"  # rounding, or the edge of a domain, hides the slope


class Tolerance(NamedTuple):
    relative: float
    absolute: float

    def at(self, epsilon: float) -> "Tolerance":
        """No finer than values of this precision can show: for float32, that is 3e-4."""
        return Tolerance(max(self.relative, 2500 * epsilon), self.absolute)


class Judgement(NamedTuple):
    verdict: Verdict
    claim: float
    estimate: float
    step: float  # that gave the estimate
    allowance: float  # how far from it the claim may lie


class _Difference(NamedTuple):
    slope: float  # the central difference
    gap: float  # the slope on the right less that on the left
    floor: float  # how much of either may be rounding


class FiniteDifferences:
    """The differences along one line. `rise(t)` is f(x + t·v) − f(x), rounded by about `noise`.

    A claimed slope is rounded too, by about `doubt`.
    """

    def __init__(self, rise: Callable[[float], float], noise: float, doubt: float = 0.0) -> None:
        self._rise, self._noise, self._doubt = functools.cache(rise), _ROUNDING * noise, doubt

    def difference(self, k: int) -> _Difference:
        step = STEPS[k]
        up, down = self._rise(step), self._rise(-step)
        return _Difference((up - down) / (2 * step), (up + down) / step, self._noise / step)

    def judge(self, claim: float, size: float, unit: float, tolerance: Tolerance) -> Judgement:
        """Errors are relative to `size`. A step of 1 moves the entries by about `unit`."""
        first = self.difference(FIRST)
        # A right claim may be the slope one rounding away, which matters at the bottom of a bowl.
        bend = EPSILON * abs(first.gap) / STEPS[FIRST] if math.isfinite(first.gap) else 0.0
        allowed = tolerance.relative * size + tolerance.absolute * unit
        allowed += _ROUNDING * (bend + self._doubt)
        negligible = _NEGLIGIBLE * min(unit, 1)
        up, down = range(FIRST - 1, -1, -1), range(FIRST + 1, len(STEPS))
        is_noisy = abs(first.slope - claim) <= first.floor and first.floor > allowed
        for k in (FIRST, *up, *down) if is_noisy else (FIRST, *down, *up):
            slope, gap, floor = self.difference(k)
            if abs(slope - claim) <= allowed + floor and floor <= max(allowed, negligible):
                # Curvature opens a gap too, but that one closes with the step.
                is_small, finer = abs(gap) <= 1e-3 * size + 4 * floor, min(k + 1, len(STEPS) - 1)
                if is_small or abs(self.difference(finer).gap) < abs(gap) / 3:
                    return Judgement(Verdict.RIGHT, claim, slope, STEPS[k], allowed + floor)
            if k >= FIRST + 2 and self._is_kink(k - 2):
                return Judgement(Verdict.KINK, claim, slope, STEPS[k], math.inf)
            if k == FIRST + 2 and self._is_plainly_wrong(claim, allowed):
                return Judgement(Verdict.WRONG, claim, first.slope, STEPS[FIRST], allowed)
        resolution = max(1e-3, 30 * tolerance.relative) * size
        return self._weigh(claim, allowed, max(resolution, allowed, 1e3 * negligible))

    def screen(self, claim: float, size: float, unit: float, tolerance: Tolerance) -> Judgement:
        """As `judge`, but wary of the faint trace that a wrong small entry leaves among large ones.

        So WRONG only means that the entries deserve a look.
        """
        found, finer = self.judge(claim, size, unit, tolerance), tolerance.relative / 100
        is_precise = found.verdict is Verdict.RIGHT and finer <= 1e-6
        if is_precise and abs(found.estimate - claim) > finer * size:
            closer = self.judge(claim, size, unit, Tolerance(finer, tolerance.absolute))
            return closer if closer.verdict is Verdict.WRONG else found
        return found

    def _is_kink(self, k: int) -> bool:
        """Whether three steps show one gap between the slopes, or one jump in the value."""
        three = [self.difference(k + i) for i in range(3)]
        gaps = [one.gap for one in three]
        jumps = [gap * STEPS[k + i] for i, gap in enumerate(gaps)]
        if abs(gaps[2]) > 10 * three[2].floor and _alike(gaps, 0.2):
            return True
        return abs(gaps[2]) > 1e3 * three[2].floor and _alike(jumps, 1e-3)

    def _is_plainly_wrong(self, claim: float, allowed: float) -> bool:
        """The usual bug, for which a few steps do: one far down rules out fine detail."""
        slope, error = self._estimate(FIRST)
        miss = abs(slope - claim)
        if not (miss > 1e3 * error + allowed and abs(slope) > 1e3 * error):
            return False
        sharp = [k for k in range(FIRST + 2, len(STEPS)) if self._noise / STEPS[k] < miss / 10]
        return abs(self.difference(max(sharp, default=FIRST)).slope - slope) < miss / 3

    def _estimate(self, k: int) -> tuple[float, float]:
        """The slope from three steps, and a bound on its error from all the ways they differ."""
        a, b, c = (self.difference(k + i) for i in range(3))
        scatter = abs(a.slope - b.slope) + abs(b.slope - c.slope)
        return b.slope, scatter + abs(b.gap - a.gap / _RATIO) + b.floor

    def _is_settled(self, k: int) -> bool:
        """Whether three steps tend to a limit. Over too steep or chaotic a function, they grow."""
        three = [self.difference(k + i) for i in range(3)]
        a, b, c = (abs(one.slope) + abs(one.gap) for one in three)
        is_rounding = c * STEPS[k + 2] <= min(6 * self._noise, 1e-6)
        return is_rounding or a >= 3 * b >= 9 * c or _alike([one.slope for one in three], 0.1)

    def _weigh(self, claim: float, allowed: float, resolution: float) -> Judgement:
        """No single step was decisive, so set the evidence for the claim against the rest."""
        rises = [abs(self._rise(sign * step)) for step in STEPS for sign in (1, -1)]
        grain = min((rise for rise in rises if 0 < rise < math.inf), default=_ROUNDING * EPSILON)
        confirming, refuting = [], []
        for k in range(len(STEPS) - 2):
            slope, error = self._estimate(k)
            step = STEPS[k + 1]
            if self._rise(step) == self._rise(-step) == 0 and abs(claim) * step > 0:
                error += grain / step  # flat, or else too small a step for the function to feel
            if not math.isfinite(error):
                continue
            if abs(slope - claim) <= 3 * error + allowed:
                confirming.append((error, slope, step))
            elif abs(slope - claim) > 10 * error + allowed and self._is_settled(k):
                refuting.append((error, slope, step))
        error, slope, step = min(confirming, default=(math.inf, math.nan, STEPS[FIRST]))
        if refuting and error > abs(min(refuting)[1] - claim) / 10:
            error, slope, step = min(refuting)
            return Judgement(Verdict.WRONG, claim, slope, step, 10 * error + allowed)
        verdict = Verdict.RIGHT if error <= resolution else Verdict.UNRESOLVED
        return Judgement(verdict, claim, slope, step, 3 * error + allowed)


def _alike(values: list[float], share: float) -> bool:
    return all(abs(value - values[-1]) <= share * abs(values[-1]) for value in values)


def same(a: Array, b: Array) -> bool:
    """Whether two arrays are equal, with NaN equal to itself."""
    return a.shape == b.shape and bool((a == b).all() or np.array_equal(a, b, equal_nan=True))


def finite(x: Array) -> Array:
    """`x`, with 0 in place of NaN and the infinities."""
    return np.where(np.isfinite(x), x, 0.0)


def norm(arrays: Iterable[Array]) -> float:
    """The Euclidean norm of all their finite entries together, without overflow or underflow."""
    return math.hypot(*[labels.norm(finite(x)) for x in arrays])


def inner(weights: Array, x: Array) -> float:
    """Σ weights·x, where a weight of 0 also cancels a NaN or an infinity."""
    total = float(np.vdot(weights, x))
    return total if math.isfinite(total) else float(np.where(weights != 0, weights * x, 0).sum())


def rise(dys: list[Array], ys: list[Array], start: list[Array]) -> float:
    """How much the weighted sum of `ys` exceeds that of `start`."""
    return sum(inner(dy, y - before) for dy, y, before in zip(dys, ys, start, strict=True))


def typical(x: Array) -> float:
    """The median size of the entries that are finite and not zero, or else 1."""
    some = np.abs(x[np.isfinite(x) & (x != 0)])
    some = np.sort(some[:: len(some) // 1000 + 1])
    return float(some[len(some) // 2]) if len(some) else 1.0


def units(x: Array, scaling: str) -> Array:
    """How far a step of 1 moves each entry: by its own size, or more. Not at all if not finite."""
    sizes = np.abs(finite(x))
    if scaling == "own":
        sizes = np.where(sizes > 0, sizes, typical(sizes))
    else:
        sizes = np.maximum(sizes, typical(sizes) if scaling == "typical" else 1.0)
    return np.where(np.isfinite(x), sizes, 0.0)


def signs(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Random numbers of either sign, none so small that an entry would go unseen."""
    draws = rng.uniform(-1, 1, shape)
    return np.asarray(draws + np.copysign(0.5, draws))


def direction(rng: np.random.Generator, x: Array, scaling: str) -> Array:
    """A random direction in which to move `x`."""
    return signs(rng, x.shape) * units(x, scaling)


def weights_for(rng: np.random.Generator, ys: list[Array]) -> list[Array]:
    """A random dy for each y. An entry that dwarfs the rest is damped, lest it drown them."""
    sizes = [np.abs(finite(y)) for y in ys]
    limit = 1e3 * max(typical(np.concatenate([size.ravel() for size in sizes])), 1.0)
    return [
        np.where(np.isfinite(y), signs(rng, y.shape) * limit / np.maximum(size, limit), 0.0)
        for y, size in zip(ys, sizes, strict=True)
    ]


def nearby(rng: np.random.Generator, x: Array, upwards: bool = False) -> Array:
    """A point close to `x`, and most likely off any kink that `x` is on."""
    shift = 1e-3 * signs(rng, x.shape) * units(x, "own")
    return np.asarray(x + (np.abs(shift) if upwards else shift))


def claim_along(gradients: list[Array], directions: list[Array]) -> tuple[float, float, float]:
    """The claim, size and unit to `judge`: finely enough to feel an error in one of many terms."""
    terms = [np.where(v != 0, dx * v, 0) for dx, v in zip(gradients, directions, strict=True)]
    count, moving = (max(sum(map(np.count_nonzero, xs)), 1) for xs in (terms, directions))
    size = norm(terms) / min(math.sqrt(count), 100)
    return float(sum(term.sum() for term in terms)), size, norm(directions) / math.sqrt(moving)


@dataclass
class WeightedSum:
    """Σ dys·forward(x), for one op or the whole function. Entries of x go by their flat index."""

    forward: Callable[[Array], list[Array]]
    backward: Callable[[list[Array]], Array]  # the claimed gradient at the point, for any dys
    point: Array
    results: list[Array]  # there
    dys: list[Array]
    gradient: Array
    noise: float  # about how much the sum is rounded
    tolerance: Tolerance
    doubt: float = 0.0  # about how much a claimed slope is rounded

    def __post_init__(self) -> None:
        self.has_moved = False  # whether any nudge has reached the sum
        self.units = functools.cache(functools.partial(units, self.point))
        self._differences: dict[tuple[int, float], FiniteDifferences] = {}

    def _rise(self, x: Array) -> float:
        try:
            found = rise(self.dys, self.forward(x), self.results)
        except Exception:  # a nudge may leave the domain
            return math.nan
        self.has_moved |= abs(found) > 0
        return found

    def index(self, flat: int) -> tuple[int, ...]:
        return tuple(int(i) for i in np.unravel_index(flat, self.point.shape))

    def slope(self, flat: int) -> float:
        """An entry's slope by one central difference, with no judgement."""
        unit = float(self.units(SCALINGS[0]).flat[flat])
        return self._entry_differences(flat, unit).difference(FIRST).slope / unit

    def entry(self, flat: int) -> Judgement:
        """Judge one entry of the gradient."""
        usual, own, large = (float(self.units(scaling).flat[flat]) for scaling in SCALINGS)
        found = self._entry_by(flat, usual)
        if found.verdict is not Verdict.RIGHT and own < usual / 100:
            # A tiny entry may have detail, such as the pole of 1/x, that those steps pass over.
            finer = self._entry_by(flat, own)
            found = found if finer.verdict is Verdict.UNRESOLVED else finer
        if found.verdict is Verdict.UNRESOLVED:
            return self._entry_by(flat, large)
        is_rough = found.allowance > 10 * self.tolerance.relative * abs(found.claim)
        if found.verdict is Verdict.RIGHT and is_rough and usual < large / 100:
            # Tiny steps met rounding. Larger ones may see more, if they see the same slope.
            sharper = self._entry_by(flat, large)
            is_same = abs(sharper.estimate - found.estimate) <= found.allowance
            is_sharper = is_same and sharper.allowance < found.allowance
            return sharper if is_sharper and sharper.verdict is Verdict.WRONG else found
        return found

    def _entry_by(self, flat: int, unit: float) -> Judgement:
        claim = float(self.gradient.flat[flat])
        numeric = self._entry_differences(flat, unit)
        found = numeric.judge(claim * unit, abs(claim * unit), unit, self.tolerance)
        return Judgement(
            found.verdict, claim, found.estimate / unit, found.step * unit, found.allowance / unit
        )

    def search(self, rng: np.random.Generator) -> tuple[Judgement, int | None]:
        """Judge all the entries at once, and if one is wrong, find it."""
        for scaling in SCALINGS:
            found, flat = self.search_along(direction(rng, self.point, scaling))
            if found.verdict is not Verdict.UNRESOLVED:
                break
        return found, flat

    def search_along(self, direction: Array) -> tuple[Judgement, int | None]:
        """As `search`, for one direction. The entry is None if the error is spread over many."""
        line = self._line(lambda t: self.point + t * direction)
        found = line.screen(*claim_along([self.gradient], [direction]), self.tolerance)
        if found.verdict is not Verdict.WRONG:
            return found, None
        flat = self._narrow(direction, found)
        if (one := self.entry(flat)).verdict is Verdict.WRONG:
            return one, flat
        # The line was judged far more finely than the user asked: this much is within tolerance.
        relative, absolute = self.tolerance
        allowed = relative * norm([self.gradient * direction]) + absolute * norm([direction])
        if abs(found.claim - found.estimate) <= 3 * allowed:
            return found._replace(verdict=Verdict.RIGHT), None
        if one.verdict is Verdict.KINK:
            return found._replace(verdict=Verdict.KINK), None
        if np.abs(direction.flat[flat]) > 100 * self.units("own").flat[flat]:  # too coarse for it
            return found._replace(verdict=Verdict.UNRESOLVED), None
        return found, None

    def along(self, direction: Array) -> Judgement:
        """Judge the slope in one direction."""
        numeric = self._line(lambda t: self.point + t * direction)
        return numeric.judge(*claim_along([self.gradient], [direction]), self.tolerance)

    def derivative(
        self, flat: int, step: float, names: list[str]
    ) -> tuple[str, float, float] | None:
        """The one ∂y[i]/∂x[flat] behind a wrong entry, if any: "y[i]", the claim and the truth."""
        weights, outputs = joined(self.dys), parted(np.arange(joined(self.dys).size), self.dys)

        def claim(entries: Array | int, dy: Array) -> float:
            dy = np.where(np.isin(np.arange(dy.size), entries), dy, 0.0)
            return float(self.backward(parted(dy, self.dys)).flat[flat])

        def miss(entries: Array) -> float:
            return claim(entries, weights) - inner(weights[entries], slopes[entries])

        try:
            up, down = (joined(self.forward(self._moved(flat, t))) for t in (step, -step))
            slopes, suspects = finite(up - down) / (2 * step), np.flatnonzero(weights)
            i = _most_wrong(suspects, miss(suspects), miss)
            found, truth = claim(i, np.ones(weights.size)), float(slopes[i])
            if not abs((found - truth) * weights[i]) > abs(miss(suspects)) / (2 * len(suspects)):
                return None
        except Exception:  # the step left the domain
            return None
        which = next(k for k, part in enumerate(outputs) if i in part)
        index = np.argwhere(outputs[which] == i)[0].tolist()
        return names[which] + str(index or ""), found + 0.0, truth + 0.0

    def _narrow(self, direction: Array, found: Judgement) -> int:
        def miss(entries: Array) -> float:
            shift = np.zeros(direction.shape)
            shift.flat[entries] = found.step * direction.flat[entries]
            change = (self._rise(self.point + shift) - self._rise(self.point - shift)) / 2
            return (change - inner(shift, self.gradient)) / found.step

        return _most_wrong(np.flatnonzero(direction), found.estimate - found.claim, miss)

    def _moved(self, flat: int, step: float) -> Array:
        moved = self.point.copy()
        moved.flat[flat] += step
        return moved

    def _line(self, at: Callable[[float], Array]) -> FiniteDifferences:
        return FiniteDifferences(lambda t: self._rise(at(t)), self.noise, self.doubt)

    def _entry_differences(self, flat: int, unit: float) -> FiniteDifferences:
        numeric = self._line(lambda t: self._moved(flat, t * unit))
        return self._differences.setdefault((flat, unit), numeric)


def _most_wrong(suspects: Array, total: float, miss: Callable[[Array], float]) -> int:
    """Errors add up, so halve the entries again and again, and keep the half with more."""
    while len(suspects) > 1:
        first, second = np.array_split(suspects, 2)
        part = miss(first)
        suspects, total = (first, part) if abs(part) > abs(total - part) else (second, total - part)
    return int(suspects[0])


def joined(arrays: list[Array]) -> Array:
    """All their entries in one vector."""
    return np.concatenate([np.ravel(x) for x in arrays])


def parted(entries: Array, like: list[Array]) -> list[Array]:
    """The reverse of `joined`."""
    parts = np.split(entries, np.cumsum([x.size for x in like])[:-1])
    return [part.reshape(x.shape) for part, x in zip(parts, like, strict=True)]
