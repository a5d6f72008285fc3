"""Judging a claimed slope by finite differences, whatever the scale, and telling kinks from bugs.

No one step suits every function: a large one feels curvature and crosses kinks, and a small one
drowns in rounding. So there is a series of steps. A claim is right as soon as one precise step
confirms it, which is usually the first. It is wrong only where three steps agree on another value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from enum import Enum
from typing import NamedTuple

import numpy as np

from tape.kernels import Array
from tape.viewing import labels

_RATIO = 7.3  # no power of two, or rounding errors would repeat from step to step
STEPS = tuple(0.07 / _RATIO**k for k in range(14))  # relative to the size of an entry
FIRST = 5  # 3.4e-6, near the cube root of EPSILON, where curvature and rounding balance
EPSILON = float(np.finfo(np.float64).eps)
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


class Judgement(NamedTuple):
    verdict: Verdict
    claim: float
    estimate: float
    step: float  # that gave the estimate
    allowance: float  # how far from it the claim may lie

    @property
    def error_ratio(self) -> float:
        """The error as a share of what is allowed."""
        miss = abs(self.claim - self.estimate)
        return miss / self.allowance if self.allowance > 0 else float(miss > 0)


class _Difference(NamedTuple):
    slope: float  # the central difference
    gap: float  # the slope on the right less that on the left
    floor: float  # how much of either may be rounding


class FiniteDifferences:
    """The differences along one line. `rise(t)` is f(x + t·v) − f(x), rounded by about `noise`."""

    def __init__(self, rise: Callable[[float], float], noise: float) -> None:
        self._rise, self._noise = functools.cache(rise), _ROUNDING * noise

    def difference(self, k: int) -> _Difference:
        step = STEPS[k]
        up, down = self._rise(step), self._rise(-step)
        return _Difference((up - down) / (2 * step), (up + down) / step, self._noise / step)

    def judge(self, claim: float, size: float, unit: float, tolerance: Tolerance) -> Judgement:
        """Errors are relative to `size`. A step of 1 moves the entries by about `unit`."""
        allowed = tolerance.relative * size + tolerance.absolute * unit
        negligible = _NEGLIGIBLE * min(unit, 1)
        first = self.difference(FIRST)
        up, down = range(FIRST - 1, -1, -1), range(FIRST + 1, len(STEPS))
        is_noisy = abs(first.slope - claim) <= first.floor and first.floor > allowed
        for k in (FIRST, *up, *down) if is_noisy else (FIRST, *down, *up):
            slope, gap, floor = self.difference(k)
            if abs(slope - claim) <= allowed + floor and floor <= max(allowed, negligible):
                # Curvature opens a gap too, but that one closes with the step.
                is_small = abs(gap) <= 1e-3 * size + 4 * floor
                if is_small or abs(self._next(k).gap) < abs(gap) / 3:
                    return Judgement(Verdict.RIGHT, claim, slope, STEPS[k], allowed + floor)
            if k >= FIRST + 2 and self._is_kink(k - 2):
                return Judgement(Verdict.KINK, claim, slope, STEPS[k], math.inf)
            if k == FIRST + 2 and self._is_plainly_wrong(claim, allowed):
                return Judgement(Verdict.WRONG, claim, first.slope, STEPS[FIRST], allowed)
        return self._weigh(claim, allowed, max(1e-3 * size, allowed, 1e3 * negligible))

    def has_slope(self, unit: float) -> bool:
        """Whether the function is finite and smooth here."""
        found = self.judge(0.0, 0.0, unit, Tolerance(0, 0))
        return found.verdict in (Verdict.RIGHT, Verdict.WRONG)

    def _next(self, k: int) -> _Difference:
        return self.difference(min(k + 1, len(STEPS) - 1))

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


def typical(x: Array) -> float:
    """The median size of the entries that are finite and not zero, or else 1."""
    some = np.abs(x[np.isfinite(x) & (x != 0)])
    some = np.sort(some[:: len(some) // 1000 + 1])
    return float(some[len(some) // 2]) if len(some) else 1.0


SCALINGS = ("typical", "own", "unit")  # in the order to try them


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
