"""A scalar function of one array, and its claimed gradient: by entry, by direction, by halves."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tape.checking import differences
from tape.checking.differences import SCALINGS, FiniteDifferences, Judgement, Tolerance, Verdict
from tape.kernels import Array


class Claim(NamedTuple):
    """A claimed slope along a line, in the terms of `FiniteDifferences.judge`."""

    slope: float
    size: float
    unit: float


def claim_along(gradients: list[Array], directions: list[Array]) -> Claim:
    """The slope is a sum of many terms, to be judged finely enough to feel an error in just one."""
    terms = [np.where(v != 0, dx * v, 0) for dx, v in zip(gradients, directions, strict=True)]
    count, moving = (max(sum(map(np.count_nonzero, xs)), 1) for xs in (terms, directions))
    return Claim(
        slope=float(sum(term.sum() for term in terms)),
        size=differences.norm(terms) / min(math.sqrt(count), 100),
        unit=differences.norm(directions) / math.sqrt(moving),
    )


class ScalarFunction:
    """`rise(x)` is f(x) − f(point), rounded by about `noise`. Entries go by their flat index."""

    def __init__(
        self, rise: Callable[[Array], float], point: Array, gradient: Array, noise: float,
        tolerance: Tolerance,
    ) -> None:  # fmt: skip
        self._rise, self._noise, self._tolerance = rise, noise, tolerance
        self.point, self.gradient = point, gradient
        self.units = functools.cache(functools.partial(differences.units, point))
        self._differences: dict[tuple[int, float], FiniteDifferences] = {}

    def index(self, flat: int) -> tuple[int, ...]:
        return tuple(int(i) for i in np.unravel_index(flat, self.point.shape))

    def slope(self, flat: int) -> float:
        """An entry's slope by one central difference, with no judgement."""
        unit = float(self.units(SCALINGS[0]).flat[flat])
        return self._entry_differences(flat, unit).difference(differences.FIRST).slope / unit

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
        is_rough = found.allowance > 10 * self._tolerance.relative * abs(found.claim)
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
        found = numeric.judge(claim * unit, abs(claim * unit), unit, self._tolerance)
        return Judgement(
            found.verdict, claim, found.estimate / unit, found.step * unit, found.allowance / unit
        )

    def steepest(self) -> int:
        """The entry with the largest claim."""
        return int(np.where(np.isfinite(self.point), np.abs(self.gradient), -1).argmax())

    def search(self, rng: np.random.Generator) -> tuple[Judgement, int | None]:
        """Judge all the entries at once, and if one is wrong, find it."""
        for scaling in SCALINGS:
            direction = differences.signs(rng, self.point.shape) * self.units(scaling)
            found, flat = self.search_along(direction)
            if found.verdict is not Verdict.UNRESOLVED:
                break
        return found, flat

    def search_along(self, direction: Array) -> tuple[Judgement, int | None]:
        """As `search`, for one direction. The entry is None if the error is spread over many."""
        found = self.along(direction)
        if found.verdict is not Verdict.WRONG:
            return found, None
        flat = self._narrow(direction, found)
        if (one := self.entry(flat)).verdict is Verdict.WRONG:
            return one, flat
        # The line was judged far more finely than the user asked: this much is within tolerance.
        relative, absolute = self._tolerance
        allowed = relative * differences.norm([self.gradient * direction])
        allowed += absolute * differences.norm([direction])
        if abs(found.claim - found.estimate) <= 3 * allowed:
            return found._replace(verdict=Verdict.RIGHT), None
        if one.verdict is Verdict.KINK:
            return found._replace(verdict=Verdict.KINK), None
        own = self.units("own")
        if np.abs(direction.flat[flat]) > 100 * own.flat[flat]:  # too coarse for this entry
            return found._replace(verdict=Verdict.UNRESOLVED), None
        return found, None

    def along(self, direction: Array) -> Judgement:
        """Judge the slope in one direction."""
        numeric = FiniteDifferences(lambda t: self._rise(self.point + t * direction), self._noise)
        return numeric.judge(*claim_along([self.gradient], [direction]), self._tolerance)

    def _narrow(self, direction: Array, found: Judgement) -> int:
        """Errors add up, so halve the entries again and again, and keep the half with more."""
        suspects, miss = np.flatnonzero(direction), found.estimate - found.claim
        while len(suspects) > 1:
            first, second = np.array_split(suspects, 2)
            shift = np.zeros(direction.shape)
            shift.flat[first] = found.step * direction.flat[first]
            rise = (self._rise(self.point + shift) - self._rise(self.point - shift)) / 2
            part = (rise - differences.inner(shift, self.gradient)) / found.step
            suspects, miss = (
                (first, part) if abs(part) > abs(miss - part) else (second, miss - part)
            )
        return int(suspects[0])

    def _entry_differences(self, flat: int, unit: float) -> FiniteDifferences:
        def rise(t: float) -> float:
            moved = self.point.copy()
            moved.flat[flat] += t * unit
            return self._rise(moved)

        return self._differences.setdefault((flat, unit), FiniteDifferences(rise, self._noise))
