"""The groups that entries fold into: calls of modules, and the steps of loops.

A graph notes its calls of modules. A loop is found on the tape itself: the same weight or module
is used again and again, with the same ops in between.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

from tape.core import Entry, Tensor

ModuleCall = tuple[object, int, int]  # a module, and where its entries start and stop

_FEWEST_ENTRIES = 5  # in a loop. `x * x * x` is none
_FEWEST_REPEATS = 8  # of a loop that carries no state. The four gates of an LSTM are none


@dataclass(eq=False)
class Span:
    """The entries from `start` up to `stop`: one entry, a call of a module, or a step of a loop."""

    start: int
    stop: int
    children: list["Span"] = field(default_factory=list)
    module: object = None
    step: int | None = None  # from 1
    in_time: bool = False  # whether the steps hand a state on


class Loop(NamedTuple):
    steps: list[Span]
    states: list[list[Tensor | None]]  # each as it is before the first step, and after every one


def fold(entries: list[Entry], calls: Iterable[ModuleCall]) -> tuple[Span, list[Loop]]:
    """The tree of groups, and the loops in it. `calls` are in the order in which they ended."""
    ends = defaultdict(list)
    for module, start, stop in calls:
        if start < stop:
            ends[stop].append((module, start))
    items: list[Span] = []
    for position in range(len(entries)):
        items.append(Span(position, position + 1))
        for module, start in ends[position + 1]:
            inside = []
            while items and items[-1].start >= start:
                inside.append(items.pop())
            if inside:
                items.append(Span(inside[-1].start, position + 1, inside[::-1], module))
    root = Span(0, len(entries), items)
    return root, list(_fold_loops(root, entries))


def _fold_loops(group: Span, entries: list[Entry]) -> Iterator[Loop]:
    """Gather the group's children into steps, and look for more loops in those that remain."""
    items = group.children
    kinds = [id(x.module) if x.children else _kind(entries[x.start]) for x in items]
    uses = defaultdict(list)
    for at, item in enumerate(items):
        weights = [None] if item.children else _weights(entries[item.start])
        for weight in weights:
            uses[kinds[at], weight].append(at)
    repeated = [found for found in uses.values() if len(found) > 1]
    repeated.sort(key=lambda found: (1 - len(found)) * (found[-1] - found[-2]))  # longest first

    owners = list(items)
    for found in repeated:
        if any(owners[at].step for at in found) or not (cuts := _cuts(found, kinds)):
            continue
        if any(owner.step for owner in owners[cuts[0] : cuts[-1]]):
            continue
        steps = [
            Span(items[a].start, items[b - 1].stop, items[a:b], step=t)
            for t, (a, b) in enumerate(pairwise(cuts), 1)
        ]
        states = _states([entries[step.start : step.stop] for step in steps])
        is_long = steps[-1].stop - steps[0].start >= _FEWEST_ENTRIES
        if is_long and (states or len(steps) >= _FEWEST_REPEATS):
            owners[cuts[0] : cuts[-1]] = [step for step in steps for _ in step.children]
            for step in steps:
                step.in_time = bool(states)
                if len(step.children) == 1 and (call := step.children[0]).children:
                    step.module, step.children = call.module, call.children
            yield Loop(steps, states)
    group.children = list(dict.fromkeys(owners))
    for child in group.children:
        if child.children and not child.step:
            yield from _fold_loops(child, entries)


def _kind(entry: Entry) -> Hashable:
    return str(entry.name), len(entry.outputs)


def _weights(entry: Entry) -> Iterator[Hashable]:
    """For each input, what is equal in two uses of it. An array is wrapped anew for each use."""
    for slot, x in enumerate(entry.inputs):
        is_array = not x.requires_grad and not x.is_leaf and x.ndim > 1
        yield slot, hash(x.data.tobytes()) if is_array else id(x)


def _cuts(uses: list[int], kinds: list[Hashable]) -> list[int] | None:
    """Where each step starts and the last one ends, if there is one of `uses` in each."""
    previous, last = uses[-2:]
    length = last - previous
    gaps = Counter(b - a for a, b in pairwise(uses[1:]))

    def alike(a: int, b: int, direction: int, most: int) -> int:
        count = 0
        while count < most and a >= 0 and b < len(kinds) and kinds[a] == kinds[b]:
            a, b, count = a + direction, b + direction, count + 1
        return count

    # The last step ends where it stops being like the one before. The rest comes before the use.
    after = alike(previous, last, 1, length)
    before = alike(previous - 1, last - 1, -1, length - after)
    if after + before < 0.6 * length or 2 * gaps[length] <= gaps.total() > 0:
        return None
    starts = [
        use - alike(use - 1, last - 1, -1, min(length - after, use - earlier - 1))
        for earlier, use in pairwise([-1, *uses])
    ]
    return [*starts, last + after]


def _states(steps: list[list[Entry]]) -> list[list[Tensor | None]]:
    """The tensors that each step hands to the next, but for a running total of the loss."""
    model = [_kind(entry) for entry in steps[-1]]

    def aligned(step: list[Entry]) -> dict[int, Entry]:
        """The entries of a step, by the place of their like in the last. The first has fewer."""
        kinds = [_kind(entry) for entry in step]
        if kinds == model:
            return dict(enumerate(step))
        blocks = SequenceMatcher(None, model, kinds, autojunk=False).get_matching_blocks()
        return {a + i: step[b + i] for a, b, size in blocks for i in range(size)}

    places = list(map(aligned, steps))
    made = {y: (at, slot) for at, e in places[-2].items() for slot, y in enumerate(e.outputs)}
    inside = {y for entry in steps[0] for y in entry.outputs}
    states: dict[Tensor, list[Tensor | None]] = {}
    for at, entry in enumerate(steps[-1]):
        for slot, x in enumerate(entry.inputs):
            if x in made and x not in states and (x.ndim or entry.name != "add"):
                inputs = places[0][at].inputs if at in places[0] else ()
                first = inputs[slot] if len(inputs) == len(entry.inputs) else None
                if first is not None and (first.shape != x.shape or first in inside):
                    first = None
                maker, result = made[x]
                later = [step[maker].outputs[result] if maker in step else None for step in places]
                states[x] = [first, *later]
    return list(states.values())
