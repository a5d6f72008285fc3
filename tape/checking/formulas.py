"""What a wrong gradient is made of, in terms of the arrays that its op read, made or saved.

A short formula that fits many measured derivatives to six digits is no accident. So the claim, the
truth, their difference and their ratio are each tried as a sum of a few products of those arrays.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np

from tape.checking import differences, jacobians
from tape.checking.differences import joined
from tape.checking.isolation import Suspect
from tape.checking.jacobians import Jacobians
from tape.kernels import Array

_ENOUGH, _MOST = 16, 64  # derivatives to fit
_MOST_ARRAYS, _MAIN_ARRAYS = 16, 5  # only the first few go into long formulas
Product = tuple[str, ...]  # the names of its factors; a divisor's starts with "/"


def terms(suspect: Suspect, found: Jacobians, rng: np.random.Generator) -> Iterator[str]:
    """Formulas for the slope, or for a term or a factor that is missing."""
    points = [found]
    for _ in range(8):
        if len(points) > 1 and sum(one.wrong.sum() for one in points) >= _ENOUGH:
            break
        moved = {
            i: np.asarray(x * rng.uniform(0.6, 1.4, x.shape)) for i, x in suspect.inputs.items()
        }
        points += filter(None, [jacobians.measure(suspect, found.number, moved)])
    if len(points) == 1:
        return
    name, live = found.name, found.has | found.needs
    gives = slope = None
    if found.is_whole and [found.x.shape] == [y.shape for y in found.results]:
        diagonal = np.eye(found.x.size, dtype=bool)
        each = _Samples(points, [diagonal] * len(points), rng)
        gives = None if found.has[~diagonal].any() else each.fit(each.claim, 3)
        slope = None if found.needs[~diagonal].any() else each.fit(each.truth, 3)
    if gives and slope:
        yield f"For {name} it multiplies dy by {gives}, and the true slope is {slope}."
    wrong = _Samples(points, [one.wrong for one in points], rng)
    claim, truth = wrong.claim, wrong.truth
    start = f"Where it is wrong, the slope for {name}"
    start = start if (live & ~found.wrong).any() else f"The slope for {name}"
    for most in (1, 2):
        if term := wrong.fit(truth - claim, most):
            surplus = term.startswith("−") and wrong.fit(claim - truth, most)
            fact = f"has a term too many: {surplus}" if surplus else f"lacks the term {term}"
            yield f"{start} {fact}."
        lacking, surplus = wrong.fit(truth / claim, most), wrong.fit(claim / truth, most)
        if lacking and not (surplus and "/" in lacking and "/" not in surplus):
            yield f"{start} lacks the factor {lacking}."
        if surplus:
            yield f"{start} has a factor too many: {surplus}."
    if slope:
        yield f"The true slope for {name} is {slope}, and it multiplies dy by something else."
    if gives:
        yield f"For {name} it only multiplies dy by {gives}, entry by entry."


class _Samples:
    """Some entries of the Jacobians, and the value of each product at each of them."""

    def __init__(
        self, points: list[Jacobians], masks: list[Array], rng: np.random.Generator
    ) -> None:
        pairs = list(zip(points, masks, strict=True))
        kept = rng.permutation(sum(int(mask.sum()) for mask in masks))[:_MOST]
        self.claim = joined([one.claim[mask] for one, mask in pairs])[kept]
        self.truth = joined([one.truth[mask] for one, mask in pairs])[kept]
        self._is_coarse = points[0].epsilon > differences.EPSILON
        spread = [_spread(one, mask) for one, mask in pairs]
        factors: dict[str, Array] = {}
        for name in [name for name in spread[0] if all(name in one for one in spread)]:
            values = joined([one[name] for one in spread])[kept]
            is_new = not any(np.allclose(values, other) for other in factors.values())
            if is_new and np.ptp(values) > 0 and len(factors) < _MOST_ARRAYS:
                factors[name] = values
        plain, x = set(list(factors)[:_MAIN_ARRAYS]), points[0].name
        rare = set(factors) - plain
        # Two terms can fit any function of a factor that takes just two values.
        few = {name for name, values in factors.items() if 2 <= len(np.unique(values)) < 6}
        few -= {name for name in few if set(factors[name]) == {0, 1}}
        factors |= {f"/{name}": 1 / values for name, values in factors.items()}
        if x in factors:
            factors |= {f"({x} > 0)": 1.0 * (factors[x] > 0), f"sign({x})": np.sign(factors[x])}
        found: dict[bytes, tuple[Product, Array]] = {}  # of those in proportion, the simplest
        for degree in range(4):
            names = [name for name in factors if degree < 3 or name.lstrip("/") not in rare]
            for product in itertools.combinations_with_replacement(names, degree):
                values = np.prod([np.ones(len(kept)), *map(factors.__getitem__, product)], 0)
                if np.isfinite(values).all() and values.any():
                    shape = (values / values[np.abs(values).argmax()]).round(7) + 0.0
                    found.setdefault(shape.tobytes(), (product, values))
        self._products = [product for product, _ in found.values()]
        self._values = np.stack([values for _, values in found.values()], 1)
        self._unsure = {k for k, p in enumerate(self._products) if few & {f.lstrip("/") for f in p}}
        self._simple = [
            k for k, p in enumerate(self._products) if len(p) < 3 and plain - few >= set(p)
        ]

    def fit(self, target: Array, most: int) -> str | None:
        """The simplest sum of up to `most` products that gives the target."""
        if not (np.isfinite(target).all() and target.any()):
            return None
        columns, tolerance = self._values, 1e-3 if self._is_coarse else 1e-6
        distinct = len(np.unique(columns, axis=0)) if columns.shape[1] > 1 else len(target)
        for count in range(1, 1 + min(1 if self._is_coarse else most, (distinct + 1) // 3)):
            fits = [
                sorted([*first, last])
                for first in itertools.combinations(self._simple, count - 1)
                for last in _completions(columns, list(first), target, tolerance)
                if count == 1 or (last not in self._unsure if count == 2 else last in self._simple)
            ]
            if fits:
                best = min(fits, key=lambda ks: sum(_cost(self._products[k]) for k in ks))
                numbers = np.linalg.lstsq(columns[:, best], target)[0]
                text = " + ".join(map(_term, numbers, [self._products[k] for k in best]))
                return text.replace("+ −", "− ")
        return None


def _completions(columns: Array, first: list[int], target: Array, tolerance: float) -> list[int]:
    """Each column that, together with the first ones, can be combined into the target."""
    basis, norm = np.linalg.qr(columns[:, first])[0], functools.partial(np.linalg.norm, axis=0)
    rest, others = (a - basis @ (basis.T @ a) for a in (target, columns))
    misses = norm(rest[:, None] - others * (rest @ others / norm(others) ** 2))
    is_fit = (misses < tolerance * norm(target)) & (norm(others) > 1e-6 * norm(columns))
    return [int(k) for k in np.flatnonzero(is_fit)]


def _spread(found: Jacobians, mask: Array) -> dict[str, Array]:
    """The arrays that line up with the input or with the result, at the Jacobian's entries."""
    rows, columns = np.nonzero(mask)
    sides = [(found.x.shape, found.columns[columns])]
    y = found.results[0]
    sides += (
        [(y.shape, rows % y.size)] if all(one.shape == y.shape for one in found.results) else []
    )
    spread: dict[str, Array] = {}
    for name, values in {found.name: found.x, **found.arrays}.items():
        fitting = [side for side in sides if side[0] == values.shape]
        for shape, index in fitting or [
            side for side in sides if _stretches(values.shape, side[0])
        ]:
            spread.setdefault(name, np.broadcast_to(values, shape).flat[index])
    return spread


def _stretches(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(n in (1, m) for n, m in pairs)


def _cost(product: Product) -> float:
    return sum(1.5 if name.startswith(("/", "sign(")) else 1 for name in product)


def _term(number: float, product: Product) -> str:
    powers = [name + {1: "", 2: "²", 3: "³"}[n] for name, n in Counter(product).items()]
    above = [one for one in powers if not one.startswith("/")]
    size = f"{abs(number):.4g}"
    text = "·".join(above if above and size == "1" else [size, *above])
    return "−" * bool(number < 0) + text + "".join(one for one in powers if one.startswith("/"))


def outer_factor(found: Jacobians) -> Iterator[str]:
    """A matrix's gradient is a sum of outer products. Where there is just one, name its factor."""
    if not found.is_whole or found.x.ndim != 2:
        return
    for row in np.flatnonzero(found.wrong.any(1))[:40]:
        pair = [one[row].reshape(found.x.shape) for one in (found.claim, found.truth)]
        for claim, truth in (pair, [one.T for one in pair]):
            used, right = _first_factor(claim), _first_factor(truth)
            if used is None or right is None or not used.any() or _is_along(used, right):
                continue
            taken, due = (_vector_like(vector, found.arrays) for vector in (used, right))
            if taken and (due or right.any()):
                yield (
                    f"In the outer product for {found.name} it uses {taken} where "
                    f"{due or 'another vector'} belongs: is it the wrong variable or time step?"
                )


def _first_factor(matrix: Array) -> Array | None:
    """u, if the matrix is u·vᵀ."""
    if len(matrix) < 2:
        return None
    left, sizes, _ = np.linalg.svd(matrix)
    return left[:, 0] * (sizes[0] > 0) if sizes[1:].sum() <= 1e-6 * sizes[0] else None


def _is_along(a: Array, b: Array) -> bool:
    if not (a.any() and b.any()):
        return bool(a.any() == b.any())
    return bool(abs(a @ b) > (1 - 1e-11) * np.linalg.norm(a) * np.linalg.norm(b))


def _vector_like(vector: Array, arrays: dict[str, Array]) -> str | None:
    """The name of a row or a column that is a multiple of this vector."""
    if np.count_nonzero(vector.round(9)) == 1:  # any one-hot row would do
        return None
    matches = []
    for name, values in arrays.items():
        for axis in [k for k, n in enumerate(values.shape) if n == len(vector)]:
            lines = np.moveaxis(values, axis, -1)
            for index in itertools.islice(np.ndindex(lines.shape[:-1]), 1000):
                if _is_along(lines[index], vector):
                    where = ", ".join([*map(str, index[:axis]), ":", *map(str, index[axis:])])
                    matches.append(name if values.size == len(vector) else f"{name}[{where}]")
    return (matches[0] if vector.any() else "a vector of zeros") if matches else None
