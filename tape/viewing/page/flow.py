"""The data flow of a tape: which entry made each tensor, which read it, and in which layer."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from tape.core import Entry, Tensor
from tape.core.lending import fingerprint
from tape.viewing.labels import is_number

Kind = tuple[str, Hashable, Hashable, Hashable]  # an op, shapes of inputs and results, and modules


class ModuleCall(NamedTuple):
    """A module, and where the entries of one call of it start and stop."""

    module: object
    start: int
    stop: int


class Flow:
    """Entries go by their position on the tape. `calls` are in the order in which they ended."""

    def __init__(self, entries: list[Entry], calls: Iterable[tuple[object, int, int]]) -> None:
        self.entries = entries
        self.calls = [ModuleCall(*call) for call in calls if call[1] < call[2]]
        self.within: list[list[ModuleCall]] = [[] for _ in entries]  # the innermost first
        for call in self.calls:
            for at in range(call.start, call.stop):
                self.within[at].append(call)
        self.makers = {y: at for at, entry in enumerate(entries) for y in entry.outputs}
        self.readers: dict[Tensor, list[int]] = defaultdict(list)
        for at, entry in enumerate(entries):
            for x in entry.inputs:
                self.readers[x].append(at)
        self.kinds = [self._kind(at) for at in range(len(entries))]  # equal for calls of one line
        self.identities = {x: self._identity(x) for x in self.readers}

    def _kind(self, at: int) -> Kind:
        name, inputs, outputs, _ = self.entries[at]
        modules = tuple(id(call.module) for call in self.within[at])
        return str(name), tuple(x.shape for x in inputs), tuple(y.shape for y in outputs), modules

    def _identity(self, x: Tensor) -> Hashable:
        """What is equal in two uses of an input. A constant is wrapped anew for each."""
        if is_constant(x) and (is_number(x) or x.ndim > 1):
            return self.kinds[self.readers[x][0]], fingerprint(x.array)
        return id(x)

    def maker(self, x: Tensor) -> int:
        """-1 for a leaf or a constant."""
        return self.makers.get(x, -1)

    def layer(self, x: Tensor) -> object:
        """The innermost module that made `x`, or None."""
        calls = self.within[self.makers[x]] if x in self.makers else []
        return calls[0].module if calls else None

    def sources(self, at: int) -> list[int]:
        """The entries whose results this one reads."""
        return [self.makers[x] for x in self.entries[at].inputs if x in self.makers]

    def targets(self, at: int) -> list[int]:
        """The entries that read this one's results."""
        return [reader for y in self.entries[at].outputs for reader in self.readers.get(y, ())]

    def chains(self, uses: list[int]) -> list[list[int]]:
        """Split these entries into chains, in which each depends on the one before it."""
        latest: dict[int, int] = {}  # of the uses that an entry is, or depends on
        by_end: dict[int, list[int]] = {}
        wanted = set(uses)
        for at in range(uses[0], uses[-1] + 1):
            latest[at] = max((latest.get(source, -1) for source in self.sources(at)), default=-1)
            if at in wanted:
                by_end[at] = by_end.pop(latest[at], [])
                by_end[at].append(at)
                latest[at] = at
        return list(by_end.values())


def reached(starts: list[int], neighbours: Callable[[int], list[int]]) -> set[int]:
    """These entries, and all that they lead to."""
    found, waiting = set(starts), list(starts)
    while waiting:
        new = set(neighbours(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def is_constant(x: Tensor) -> bool:
    """Whether it is a number or an array that an op has wrapped."""
    return not x.requires_grad and not x.is_leaf
