"""Keeping the gradient of a tensor that very many ops use as exact as one op's sum.

In float32, adding a share to a large total rounds it, and 100,000 such roundings add up to one part
in a thousand. So on a long tape such a gradient is now and then moved into a float64 total.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tape.core.arrays import FLOAT32
from tape.core.gradients import Gradient, unshare

E = TypeVar("E", bound=tuple[str, Sequence[Gradient], Sequence[Gradient], object])  # an entry

LONG = 1024  # uses of one tensor
BETWEEN = 64  # uses between two moves, or more if a move takes longer than they do


def last_to_first(entries: Sequence[E]) -> Iterator[E]:
    """`reversed`, for a backward pass."""
    if len(entries) <= LONG:
        return reversed(entries)
    uses = Counter([x for entry in entries for x in entry[1]])
    heavy = {x: 0 for x, count in uses.items() if count > LONG and x.dtype == FLOAT32}
    return _with_moves(entries, heavy) if heavy else reversed(entries)


def _with_moves(entries: Sequence[E], heavy: dict[Gradient, int]) -> Iterator[E]:
    for entry in reversed(entries):
        for y in entry[2]:
            if y in heavy:
                _move_back(y)  # for its own closure
        yield entry
        for x in entry[1]:
            if x in heavy:
                heavy[x] += 1
                if heavy[x] > max(BETWEEN, x.size // 256) and x._grad is not None:
                    heavy[x] = 0
                    unshare(x)
                    x._deferred().widen(x._grad)
    for x in heavy:
        _move_back(x)


def _move_back(x: Gradient) -> None:
    if x._grad is not None:
        unshare(x)
        x._deferred().add_wide(x._grad)


@contextlib.contextmanager
def apart(tensors: Sequence[Gradient]) -> Iterator[None]:
    """Add up the shares that come inside this block on their own, and only then to the earlier."""
    earlier = []
    try:
        for x in tensors:
            if x._grad is not None:
                unshare(x)
                earlier.append((x, x._grad.copy()))
                x._grad.fill(0)
        yield
    finally:
        for x, total in earlier:
            x._grad += total
