"""Blank results, which are used again.

Most results of a log are dropped before it runs. To make each, to watch it by a weak reference and
to free it would take half of all the time of logging. So a log takes them from a pool, and when it
runs, counts the references to each. Those that nobody else has go back, and nobody can tell.
"""

from collections import deque
from collections.abc import Iterable
from sys import getrefcount
from weakref import getweakrefcount

import numpy as np

from tape.lazy.pending import Pending

_FIRST = 64  # results of a new pool
_UNHELD = next(map(getrefcount, [object()]))  # the count of what only a list holds
_idle: deque[list[Pending]] = deque(maxlen=4)  # whose append and pop are atomic


def _blank(slot: int) -> Pending:
    y: Pending = Pending()
    y.slot = slot
    return y


class ResultPool:
    """`spare.pop()` gives the result for the next slot."""

    def __init__(self) -> None:
        try:
            self._all = _idle.pop()
        except IndexError:
            self._all = []
        self.spare = self._all[::-1]

    def used(self) -> int:
        return len(self._all) - len(self.spare)

    def at(self, slot: int) -> Pending:
        return self._all[slot]

    def grow(self, least: int) -> None:
        count = len(self._all)
        more = list(map(_blank, range(count, count + max(least, count // 2, _FIRST))))
        self._all += more
        self.spare[:0] = more[::-1]

    def held(self) -> dict[int, Pending]:
        """Those that anyone else refers to, by slot."""
        counts = np.fromiter(map(getrefcount, self._all), np.intp, self.used())
        if any(map(getweakrefcount, self._all)):
            counts += list(map(getweakrefcount, self._all[: len(counts)]))
        return {slot: self._all[slot] for slot in (counts > _UNHELD).nonzero()[0].tolist()}

    def recycle(self, held: Iterable[int], used: int, wipe: bool) -> None:
        """Leave all others to another log. Unless they are wiped, they still point at this one."""
        everything, self._all = self._all, []
        del everything[2 * used + _FIRST :]
        for slot in held:
            everything[slot] = _blank(slot)
        for y in everything if wipe else ():
            y.log = None
        _idle.append(everything)
