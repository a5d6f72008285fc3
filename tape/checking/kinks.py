"""What can still be asked of an op that sits exactly at a kink, where it has no derivative."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from tape.checking import differences
from tape.checking.differences import Judgement
from tape.checking.isolation import Perturbation, Rerun
from tape.checking.log import Call
from tape.checking.report import Finding
from tape.checking.whole import Backward
from tape.kernels import Array

# Each side twice, by unrelated steps: only an entry-by-entry op shows the same slopes again.
_SIDES = (-1e-7, -1e-8, 1e-7, 1e-8)


def keeping_ties(x: Array) -> Array:
    """A direction in which equal entries stay equal, so that a maximum meets no kink."""
    return np.where(x == 0, 1.0, np.abs(differences.finite(x)))


def unshared_tie(call: Call, found: Judgement) -> Finding:
    return call.finding(
        "at a kink",
        "Where entries are tied, their shares of dy do not add up. When they rise together, it "
        f"gives {found.claim + 0.0:.6g} where finite differences give {found.estimate + 0.0:.6g}.",
    )


def outside_their_sides(
    run: Backward, calls: list[Call], nudge: Perturbation, rng: np.random.Generator
) -> Iterator[tuple[Call, Finding]]:
    """An op that works entry by entry must choose a slope between those on the two sides."""
    rerun = functools.partial(Rerun, run.problem, run.log, calls)
    shifts = [
        {i: size * np.abs(v * differences.signs(rng, v.shape)) for i, v in nudge.direction.items()}
        for size in _SIDES
    ]
    sides = [rerun({i: x + shift[i] for i, x in nudge.point.items()}).ops for shift in shifts]
    start = rerun(nudge.point, complete=True).ops
    for call in calls:
        (i, *others), dys = call.varying, nudge.dys[call.index]
        could_be_entrywise = not others and [dy.shape for dy in dys] == [nudge.point[i].shape]
        if not could_be_entrywise or not all(call.index in ops for ops in (start, *sides)):
            continue
        op = start[call.index]
        left, left_again, right, right_again = (
            np.ravel((ops[call.index].results[0] - op.results[0]) / shift[i])
            for ops, shift in zip(sides, shifts, strict=True)
        )
        claims = np.ravel(op.backward(dys).gradients[i] / dys[0])
        gaps, scatter = abs(right - left), abs(left - left_again) + abs(right - right_again)
        is_outside = (abs(claims - (left + right) / 2) > 0.51 * gaps) & (gaps > 0.01 * gaps.max())
        if is_outside.any() and scatter.max() < 1e-5 * gaps.max():
            k = is_outside.argmax()
            message = (
                f"At the kink at {nudge.point[i].flat[k]:.6g} it gives the slope {claims[k]:.6g}, "
                f"which is not between that on the left, {left[k] + 0.0:.6g}, and that on the "
                f"right, {right[k] + 0.0:.6g}."
            )
            yield call, call.finding("at a kink", message)


def hidden(calls: list[Call]) -> list[Finding]:
    """For a gradient that is wrong at one point alone, although every op is right."""
    message = (
        "This op is exactly at a kink, where it picks one slope. The function as a whole has "
        "another slope there, the same on both sides. Write it without the kink, or, if this "
        "point does not matter, check at another."
    )
    return [call.finding("hidden kink", message) for call in calls]
