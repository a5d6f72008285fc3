"""One loop's steps and states, read from a stretch of the tape that repeats.

The steps must be the same ops, wired in the same way and on the same weights. The first alone may
lack ops, as those on constants are not on the tape.

No tape shows where a step ends: `h = tanh(W @ h)` records the same ops as `a = W @ tanh(a)` with
one more `tanh` after the loop. A step ends on the tensors that have names, or with the call of a
module. Failing that, it ends where the repetition does, and the page says so.
"""

from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import NamedTuple

from tape.core import Tensor
from tape.viewing.labels import is_number
from tape.viewing.page.flow import Flow, is_constant, reached

Series = list[Tensor | None]  # a tensor before the first step, and then its like in each step


class Loop(NamedTuple):
    steps: list[range]  # of entries
    series: dict[Tensor, Series]  # by each result of the last step
    states: list[Tensor]  # those of a kind that a step hands to the next, but for running totals
    rivals: list[Tensor]  # the states if the steps start earlier, where that fits the tape as well

    @property
    def span(self) -> range:
        return range(self.steps[0].start, self.steps[-1].stop)

    @property
    def is_certain(self) -> bool:
        return not self.rivals


class Repetition:
    """The entries from `floor` on, seen as steps that each hold one of `uses`."""

    def __init__(self, flow: Flow, uses: list[int], floor: int) -> None:
        self.flow, self.uses, self.floor = flow, uses, floor
        self.length = length = uses[-1] - uses[-2]  # of a whole step

        def shared(*positions: int) -> set[Hashable]:
            inputs = (x for at in positions if 0 <= at < len(flow.entries) for x in self.inputs(at))
            return {flow.identities[x] for x in inputs if not is_constant(x) or is_number(x)}

        self.weights: set[Hashable] = set()  # the inputs that are the same in every step
        for at in range(uses[-2], uses[-1]):
            self.weights |= shared(at) & shared(at - length, at + length)
        for start, stop in pairwise(uses[1:]):
            self.weights &= shared(*range(start, stop))

    def inputs(self, at: int) -> tuple[Tensor, ...]:
        return self.flow.entries[at].inputs

    def is_weight(self, x: Tensor) -> bool:
        return self.flow.identities[x] in self.weights and not is_number(x)

    def call(self, at: int) -> Hashable:
        """An entry's op and weights."""
        identities = [self.flow.identities[x] for x in self.inputs(at)]
        return self.flow.kinds[at], tuple(x if x in self.weights else None for x in identities)

    def outline(self, at: int) -> Hashable:
        """Likewise, but for its other inputs: a first step may have no state to pass."""
        name, _, *rest = self.flow.kinds[at]
        weights = self.weights & {self.flow.identities[x] for x in self.inputs(at)}
        return name, *rest, frozenset(weights)

    def pattern(self, span: range) -> Iterator[object]:
        """Each entry's op and weights, and which results of the span it reads."""
        places = {
            y: (at - span.start, slot)
            for at in span
            for slot, y in enumerate(self.flow.entries[at].outputs)
        }
        return ((self.call(at), [places.get(x) for x in self.inputs(at)]) for at in span)

    def loop(self) -> Loop | None:
        if not (ends := self.possible_ends()):
            return None
        named = self.named_end(ends)
        end = named or ends[0]

        # Whole steps, from the last one back, and then whatever leads up to them.
        model = [*self.pattern(range(end - self.length, end))]
        steps: list[range] = []
        for stop in range(end, self.floor + self.length - 1, -self.length):
            step = range(stop - self.length, stop)
            if len(steps) == len(self.uses) or self.uses[-1 - len(steps)] not in step:
                break
            if [*self.pattern(step)] != model or not self.can_cut(step.start):
                break
            steps.append(step)
        steps.reverse()
        if len(steps) < 2:
            return None
        lead, is_first_step = self.lead(steps[0])
        if self.uses[0] < lead.start or self.uses[1] < steps[0].start:
            return None

        is_in_doubt = not is_first_step and not named and self.feeds(lead, steps[0])
        if is_first_step:
            steps.insert(0, lead)
        elif self.uses[0] in lead and not is_in_doubt:
            return None
        series, states = self.series(steps), self.states(end)
        if self.goes_on_outside(steps, [series[x][0] for x in states]):
            return None
        rivals = self.states(max(end - len(lead), ends[-1])) if is_in_doubt else []
        return Loop(steps, series, states, [x for x in rivals if x in series])

    def possible_ends(self) -> list[int]:
        """Where the last step may end, latest first."""
        previous, last = self.uses[-2:]
        after = self.pattern(range(last, min(last + self.length, len(self.flow.entries))))
        end = last
        for mine, earlier in zip(after, self.pattern(range(previous, last)), strict=False):
            if mine != earlier:
                break
            end += 1

        # The next loop may start as a step of this one does, by fetching its input.
        oldest: dict[int, int] = {}  # of the loop's entries that each depends on
        for at in range(self.uses[0], end):
            oldest[at] = min([at, *(oldest[x] for x in self.flow.sources(at) if x in oldest)])
        while (at := end - 1) > last and at - oldest[at] < self.length:
            like = at - self.length
            if not self.feeds(range(like, like + 1), range(like + 1, at)):
                break
            end -= 1
        return [at for at in range(end, last, -1) if self.can_cut(at)]

    def named_end(self, ends: list[int]) -> int | None:
        """The latest at which every state has a name."""
        if not any(y.name for e in self.flow.entries[self.uses[-2] : ends[0]] for y in e.outputs):
            return None
        named = (at for at in ends if (xs := self.states(at)) and all(x.name for x in xs))
        return next(named, None)

    def can_cut(self, at: int) -> bool:
        """Whether every call of a module that is open before this entry holds the whole loop."""
        calls = self.flow.within[at] if at < len(self.flow.entries) else []
        return all(
            call.start == at or (call.start <= self.uses[0] and self.uses[-1] < call.stop)
            for call in calls
        )

    def feeds(self, earlier: range, later: range) -> bool:
        return any(source in earlier for at in later for source in self.flow.sources(at))

    def lead(self, whole: range) -> tuple[range, bool]:
        """The entries before a whole step that are part of one, and whether they are a first step.

        A first step uses the loop's weights. If it is no more than the last ops of a step, those
        that it lacks must have been done on constants. Otherwise the steps may as well start there.
        """
        pairs, at = [], whole.start - 1
        for like in reversed(whole):
            if at >= self.floor and self.outline(at) == self.outline(like):
                pairs.append((at, like))
                at -= 1
        while pairs and not self.can_cut(pairs[-1][0]):
            pairs.pop()
        lead = range(whole.start - len(pairs), whole.start)
        inputs = [
            (x, y)
            for at, like in pairs
            for x, y in zip(self.inputs(at), self.inputs(like), strict=False)
        ]
        has_weights = self.uses[0] in lead or any(self.is_weight(x) for x, _ in inputs)
        has_gaps = any(b - a != self.length or self.call(a) != self.call(b) for a, b in pairs)
        lacks_only_constants = not any(
            x.requires_grad and self.flow.maker(x) not in lead and self.flow.maker(y) in whole
            for x, y in inputs
        )
        return lead, has_weights and (has_gaps or lacks_only_constants)

    def goes_on_outside(self, steps: list[range], first_states: Series) -> bool:
        """Whether the recurrence has more to it: an earlier step, or other branches of a tree."""
        flow, whole = self.flow, range(steps[0].start, steps[-1].stop)
        makers = [flow.makers[x] for x in first_states if x in flow.makers]
        weighted = {
            self.outline(at) for at in steps[-1] if any(map(self.is_weight, self.inputs(at)))
        }
        earlier = [at for at in reached(makers, flow.sources) if at >= self.floor]
        if any(self.outline(at) in weighted for at in earlier):
            return True
        clock = self.outline(self.uses[-1])
        related = reached(self.uses, flow.sources) | reached(self.uses, flow.targets)
        others = (at for at in related if at not in whole)
        return bool(first_states) and clock in weighted and clock in map(self.outline, others)

    def states(self, end: int) -> list[Tensor]:
        """The results of the last step whose likes it got from the one before, if it ends here."""
        before = range(end - 2 * self.length, end - self.length)
        read = (x for at in range(before.stop, end) for x in self.inputs(at))
        handed = [x for x in dict.fromkeys(read) if x in self.flow.makers]
        return [
            self.like(x, self.length)
            for x in handed
            if self.flow.maker(x) in before and self.has_like(x) and not self.is_total(x)
        ]

    def has_like(self, x: Tensor) -> bool:
        at = self.flow.makers[x]
        return self.flow.kinds[at] == self.flow.kinds[at + self.length]

    def like(self, x: Tensor, distance: int) -> Tensor:
        """The same result of the entry that is so much later."""
        at, entries = self.flow.makers[x], self.flow.entries
        slot = next(slot for slot, y in enumerate(entries[at].outputs) if y is x)
        return entries[at + distance].outputs[slot]

    def is_total(self, x: Tensor) -> bool:
        """Whether the next step only adds to it, so that its gradient is the same in every step."""
        later = self.like(x, self.length)
        while x is not later:
            readers = self.flow.readers.get(x, [])
            if len(readers) != 1 or self.flow.entries[readers[0]].name != "add":
                return False
            x = self.flow.entries[readers[0]].outputs[0]
        return True

    def series(self, steps: list[range]) -> dict[Tensor, Series]:
        """Each result of the last step, with its likes.

        In the first step, which may lack ops, these are found by the flow: a state is what the
        second step reads in its place, and so on back through the ops that are the same.
        """
        flow, first, last = self.flow, steps[0], steps[-1]
        found: dict[Tensor, Series] = {
            y: [None, None, *(self.like(y, step.start - last.start) for step in steps[1:])]
            for at in last
            for y in flow.entries[at].outputs
        }
        pairs: dict[int, int] = {}  # an entry of the first step, by its like in the last
        if len(first) == len(last):
            pairs = {b: a for a, b in zip(first, last, strict=True) if self.call(a) == self.call(b)}

        def note(x: Tensor, y: Tensor, time: int) -> None:
            """A step reads `x` where the last reads `y`."""
            if is_state := flow.maker(y) in steps[-2]:
                y, time = self.like(y, self.length), time - 1
            if y not in found or time > 1 or (flow.maker(x) in first) != (time == 1):
                return
            is_same_op = time and self.call(flow.maker(x)) == self.call(flow.maker(y))
            if is_same_op:
                pairs.setdefault(flow.maker(y), flow.maker(x))
            if is_same_op or is_state:
                found[y][time] = x

        for at, like in zip(steps[1], last, strict=True):
            for x, y in zip(self.inputs(at), self.inputs(like), strict=True):
                note(x, y, 2)
        for like in reversed(last):
            if like in pairs:
                mine, theirs = flow.entries[pairs[like]], flow.entries[like]
                for x, y in zip(mine.outputs, theirs.outputs, strict=True):
                    note(x, y, 1)
                for x, y in zip(mine.inputs, theirs.inputs, strict=True):
                    note(x, y, 1)
        return found
