"""Finding the entries of a loss's gradient that its author has clipped.

A mistake may also give too small a number, so all of this must hold: when the inputs move, the
entry stays exactly at the largest size in its array, while its true slope lies beyond that and
moves, as do the entries that are not clipped.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tape.checking import differences
from tape.kernels import Array

Loss = Callable[[list[Array]], tuple[Array, list[Array | None]]]  # and a gradient for each array


class Clipped(NamedTuple):
    name: str
    where: Array
    bound: float
    values: Array  # at which the check holds those entries, so that their slope is 0


def find(loss: Loss, names: list[str], point: list[Array], epsilon: float) -> list[Clipped]:
    """One for each array of the point."""
    found = [
        Clipped(name, np.zeros(x.shape, bool), 0.0, x.copy())
        for name, x in zip(names, point, strict=True)
    ]
    (value, here), rng, step = loss(point), np.random.default_rng(0), epsilon ** (1 / 3)
    given = {k: dx for k, dx in enumerate(here) if dx is not None and np.any(dx)}
    claims = {k: dx for k, dx in given.items() if np.shape(dx) == point[k].shape}
    nudges = [
        10 * step * differences.direction(rng, x, "unit") * (k in claims)
        for k, x in enumerate(point)
    ]

    def slope(at: list[Array], k: int, flat: int) -> tuple[float, float]:
        """In the direction of the claim, and its error."""
        shift = np.zeros(point[k].shape)
        shift.flat[flat] = size = step * differences.units(point[k], "unit").flat[flat]
        up, down = (loss([*at[:k], at[k] + s, *at[k + 1 :]])[0] for s in (shift, -shift))
        rise = float(np.sign(claims[k].flat[flat]) * (up - down))
        return rise / (2 * size), float(10 * epsilon * abs(value) / size)

    def is_clipped(near: list[Array], k: int, flat: int) -> bool:
        (a, error), (b, _) = slope(point, k, flat), slope(near, k, flat)
        return bool(a > abs(claims[k].flat[flat]) + error and abs(a - b) > error)

    def bounds(sign: int) -> set[float]:
        near = [np.asarray(x + sign * nudge) for x, nudge in zip(point, nudges, strict=True)]
        there = loss(near)[1]
        stays = {k: dx == there[k] for k, dx in claims.items()}
        stuck = {k: stays[k] & (abs(dx) == largest[k]) for k, dx in claims.items()}
        rest = [stays[k][(dx != 0) & ~stuck[k]] for k, dx in claims.items()]
        if 2 * sum(one.sum() for one in rest) >= sum(one.size for one in rest):
            return set()
        some = {k: np.flatnonzero(one)[:5].tolist() for k, one in stuck.items()}
        return {largest[k] for k in claims if any(is_clipped(near, k, i) for i in some[k])}

    largest = {k: float(abs(dx).max()) for k, dx in claims.items()}
    try:
        seen = bounds(1) | bounds(-1)  # one way may take an entry back within its bound
        for k in [k for k in claims if largest[k] in seen]:
            for flat in np.flatnonzero(abs(claims[k]) == largest[k]).tolist():
                found[k].where.flat[flat] = sum(slope(point, k, flat)) >= largest[k]
            found[k] = found[k]._replace(bound=largest[k])
    except Exception:  # a nudge left the domain
        return [one._replace(where=np.zeros_like(one.where)) for one in found]
    return found


def without(
    found: list[Clipped], loss: Loss, point: list[Array]
) -> tuple[Array, list[Array | None]]:
    """The loss and its gradients, with the clipped entries held constant."""
    held = {k: one for k, one in enumerate(found) if one.where.any()}
    value, dxs = loss([
        np.where(held[k].where, held[k].values, x) if k in held else x for k, x in enumerate(point)
    ])  # fmt: skip
    for k, one in held.items():
        dxs[k] = np.where(one.where, 0.0, dxs[k])  # type: ignore[arg-type]
    return value, dxs
