"""Keeping Python's cycle collector off a tape that is being recorded.

An op leaves some nine small objects behind, none of them in a cycle. The collector runs after
every 700 new objects, moves the survivors up its generations, and before long walks the whole
heap: for a cell written op by op, that nearly doubles the time of a step. So from a graph's
creation until it has run backward (or is dropped), the collector waits for more objects. It is
never turned off, and its setting is then put back.
"""

import gc

_THRESHOLD = 100_000  # new objects between collections


class GCPause:
    """Raises the collector's first threshold for as long as it lives."""

    __slots__ = ("_found",)

    def __init__(self) -> None:
        found = gc.get_threshold()
        self._found = found if 0 < found[0] < _THRESHOLD else None
        if self._found:
            gc.set_threshold(_THRESHOLD, *found[1:])

    def __del__(self) -> None:
        if self._found and gc.get_threshold()[0] == _THRESHOLD:  # or else the user has set it since
            gc.set_threshold(self._found[0], *gc.get_threshold()[1:])
