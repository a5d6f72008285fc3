"""Where the loops on a tape are.

A recurrence uses one weight again and again, each time on something that came of its last use.
Each such use is one time step. `repetition` marks the steps if they are all alike. A recurrence
that is any less regular is reported, and left as it is.
"""

from bisect import insort
from collections.abc import Hashable
from typing import NamedTuple

from tape.core import Tensor
from tape.viewing.page.flow import Flow, is_constant
from tape.viewing.page.repetition import Loop, Repetition

_FEWEST_ENTRIES = 5  # in a loop. `x * x * x` is none
_FEWEST_REPEATS = 8  # of a loop that carries no state. The four gates of an LSTM are none


class Uses(NamedTuple):
    """The entries that use one tensor in one way."""

    tensor: Tensor
    positions: list[int]

    @property
    def span(self) -> range:
        return range(self.positions[0], self.positions[-1] + 1)


def find_loops(flow: Flow) -> tuple[list[Loop], list[Uses]]:
    """The loops, and the recurrences whose steps cannot be told."""
    repeated, taken = _repeated(flow), _Taken(len(flow.entries))
    loops, unknown, floor = [], [], 0
    for uses in _clocks(flow, repeated, taken):
        if uses.span.start < floor:
            continue
        loop = Repetition(flow, uses.positions, floor).loop()
        if loop and len(loop.span) >= _FEWEST_ENTRIES:
            floor = loop.span.stop
            taken.add(loop.span)
            loops.append(loop)
        elif not loop and len(uses.positions) > 2 and not is_constant(uses.tensor):
            floor = uses.span.stop
            unknown.append(uses)

    for uses in sorted(repeated, key=lambda uses: -len(uses.positions)):  # as in a sum of losses
        free = [at for at in uses.positions if not taken[at]]
        if len(free) >= _FEWEST_REPEATS:
            loop = Repetition(flow, free, taken.rfind(1, 0, free[0]) + 1).loop()
            if loop and not taken.meets(loop.span):
                taken.add(loop.span)
                loops.append(loop)
    return sorted(loops, key=lambda loop: loop.span.start), unknown


class _Taken(bytearray):
    """1 for each entry that belongs to a loop, or to a recurrence."""

    def add(self, span: range) -> None:
        self[span.start : span.stop] = b"\1" * len(span)

    def meets(self, span: range) -> bool:
        return self.find(1, span.start, span.stop) >= 0


def _clocks(flow: Flow, repeated: list[Uses], taken: _Taken) -> list[Uses]:
    """Of all the chains of uses in each stretch of the tape, the longest. It counts the steps."""
    clocks, queue = [], sorted(repeated, key=_rank)
    while queue:
        uses = queue.pop()
        if any(taken[at] for at in uses.positions):
            continue
        chains = flow.chains(uses.positions)
        if len(chains) > 1:
            for chain in (chain for chain in chains if len(chain) > 1):
                insort(queue, Uses(uses.tensor, chain), key=_rank)
        elif not taken.meets(uses.span):
            taken.add(uses.span)
            clocks.append(uses)
    return sorted(clocks, key=lambda uses: uses.span.start)


def _rank(uses: Uses) -> tuple[bool, int]:
    return not is_constant(uses.tensor), len(uses.positions)


def _repeated(flow: Flow) -> list[Uses]:
    found: dict[Hashable, Uses] = {}
    for at, entry in enumerate(flow.entries):
        for slot, x in enumerate(entry.inputs):
            key = str(entry.name), slot, flow.identities[x]
            found.setdefault(key, Uses(x, [])).positions.append(at)
    return [uses for uses in found.values() if len(uses.positions) > 1]
