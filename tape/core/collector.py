"""Keeping Python's cycle collector off a tape that is being recorded.

An op leaves some nine small objects behind, none of them in a cycle. The collector runs after
every 700 new objects, moves the survivors up its generations, and before long walks the whole
heap: for a cell written op by op, that nearly doubles the time of a step. So from a graph's
creation until it has run backward (or is dropped), the collector waits for more objects. It is
never turned off, and its setting is then put back.
"""

import gc
import weakref

_THRESHOLD = 100_000  # new objects between collections
_found = 0  # the threshold to put back, if any
_owner: "weakref.ref[GCPause] | None" = None


class GCPause:
    """Raises the collector's first threshold for as long as it lives."""

    def __init__(self) -> None:
        global _found, _owner
        first, *others = gc.get_threshold()
        is_orphaned = first == _THRESHOLD and _found and _owner and _owner() is None  # by Ctrl-C
        if 0 < first < _THRESHOLD or is_orphaned:
            _found, _owner = _found if is_orphaned else first, weakref.ref(self, _resume)
            gc.set_threshold(_THRESHOLD, *others)


def _resume(_: object) -> None:
    global _found
    first, *others = gc.get_threshold()
    if first == _THRESHOLD:  # or else the user has set it since
        gc.set_threshold(_found, *others)
    _found = 0
