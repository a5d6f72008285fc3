"""One direction of a loop over time, whose body is the program of a single step.

If the rows of the batch never meet, threads share them, and each runs its own to the end.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tape.kernels import Array, threads, workspace
from tape.machine import passes, splitting
from tape.machine.motion import Partition, Values
from tape.machine.plan import Plan, Stage
from tape.machine.splitting import Kind
from tape.tracing import primitives
from tape.tracing.program import INPUT, Node

_ROWS_PER_THREAD = 4  # fewer would not fill a register tile
_STRETCH = 256  # steps
Pairs = list[tuple[Node, Node]]


class _Region(NamedTuple):
    array: Array
    is_sequence: bool  # its first axis is time
    has_rows: bool = True

    def part(self, rows: slice | None, backwards: bool) -> tuple[Array, bool]:
        array = self.array
        if rows and self.has_rows:
            array = array[:, rows] if self.is_sequence else array[rows]
        return array[::-1] if backwards and self.is_sequence else array, self.is_sequence


class Loop:
    """Gives each step's value of `outputs`; see `Partition`.

    `carries` and `totals` pair an input with the node that gives it to the next step. A total
    starts from zeros. Going forward, a carry's values are kept for every step. Going `backwards`,
    it is changed in place.
    """

    def __init__(
        self, nodes: list[Node], changing: set[Node], known: set[Node], outputs: list[Node],
        carries: Pairs, totals: Pairs, backwards: bool,
    ) -> None:  # fmt: skip
        parts = self._parts = Partition(nodes, changing, known, outputs, carries + totals)
        self.inputs, self._outputs = parts.inputs, outputs
        self._carries, self._totals, self._backwards = carries, totals, backwards
        kept = set() if backwards else {x for pair in carries for x in pair}
        self._stored = [x for x in parts.stored if x not in kept]
        products = [x for x in parts.body if x.primitive is primitives.matmul]
        self._work = sum(math.prod(x.shape) * x.inputs[0].shape[-1] for x in products)
        self._plans: dict[tuple[int | None, int], Plan] = {}
        self._batch, self._kinds = self._separate_rows()

    def _separate_rows(self) -> tuple[int, dict[Node, Kind]]:
        """The size of the batch and each node's kind, or 0 if threads cannot share it."""
        given = self._parts.given
        sequences = [x for x in given if x in self._parts.changing] + [x for x, _ in self._carries]
        widest = max([x.shape for x in sequences], key=len, default=())
        inputs = dict.fromkeys(given, Kind.SHARED)
        inputs |= {x: Kind.ROWS for x in sequences if x.shape or x not in given}
        inputs |= {before: Kind.TOTAL for before, _ in self._totals}
        kinds = len(widest) > 1 and splitting.kinds(self._parts.body, inputs, widest[0])
        results = [(x, Kind.ROWS) for x in self._stored + [after for _, after in self._carries]]
        results += [(after, Kind.TOTAL) for _, after in self._totals]
        if kinds and all(kinds[x] is kind for x, kind in results):
            return widest[0], kinds
        return 0, {}

    def _cloned(self, inputs: Iterable[Node], count: int | None) -> dict[Node, Node]:
        """The body with inputs of its own, for `count` rows of the batch or else for all."""

        def shape(x: Node) -> tuple[int, ...]:
            return (count, *x.shape[1:]) if count and self._kinds[x] is Kind.ROWS else x.shape

        twins = {x: Node(INPUT, (), {}, shape(x), x.dtype) for x in inputs}
        for x in self._parts.body:
            twins[x] = passes.cloned(x, twins, shape(x))
        return twins

    def _plan(self, count: int | None) -> Plan:
        """Its regions are what is given, the carries, what it stores, and the totals."""
        key = count, 1 if count else threads.get_num_threads()  # or they share the rows already
        if key not in self._plans:
            given, states = self._parts.given, [before for before, _ in self._carries]
            totals = [before for before, _ in self._totals]
            twins = self._cloned(given + states + totals, count)
            written = self._stored + [after for _, after in self._carries if not self._backwards]
            targets = [Node(INPUT, (), {}, twins[x].shape, x.dtype) for x in written]
            updates = [(twins[x], target) for x, target in zip(written, targets, strict=True)]
            for before, after in self._totals + self._carries * self._backwards:
                updates.append((twins[after], twins[before]))
            regions = [*[twins[x] for x in given + states], *targets, *[twins[x] for x in totals]]
            fixed = [twins[x] for x in given if x not in self._parts.changing]
            stage = Stage("each step", [*targets, *twins.values()], [])
            self._plans[key] = Plan([stage], regions, updates, fixed=fixed, thread_count=key[1])
        return self._plans[key]

    def run(
        self, T: int, known: Values, firsts: Sequence[Array]
    ) -> tuple[Values, list[Array], list[Array]]:
        """The outputs' values, each carry's last value, and the totals."""
        parts, values, reads = self._parts, self._parts.begin(known, T), []
        for x in parts.given:
            array, varies = np.asarray(values[x], order="C"), x in parts.changing
            reads.append(_Region(array, varies, has_rows=varies and bool(x.shape)))
        values |= {x: workspace.empty((T, *x.shape), x.dtype) for x in self._stored}
        writes, lasts = [_Region(values[x], True) for x in self._stored], []
        for (before, after), first in zip(self._carries, firsts, strict=True):
            states = workspace.empty((1 if self._backwards else T + 1, *before.shape), before.dtype)
            states[0] = first
            lasts.append(states[-1, ...])
            if self._backwards:
                reads.append(_Region(lasts[-1], False))
            else:
                reads.append(_Region(states[:-1], True))
                writes.append(_Region(states[1:], True))
                values = {after: states[1:], **values, before: states[:-1]}
        totals: dict[int, list[Array]] = {}

        def run_rows(first: int, last: int) -> None:
            rows = slice(first, last) if last - first < self._batch else None
            regions = [region.part(rows, self._backwards) for region in reads + writes]
            totals[first] = self._repeat(self._plan(rows and last - first), T, regions)

        threads.split(run_rows, self._batch, T * self._work, _ROWS_PER_THREAD)
        parts.evaluate(parts.after, values, T)
        shares = zip(*[totals[first] for first in sorted(totals)], strict=True)
        return (
            {x: values[x] for x in self._outputs},
            lasts,
            [functools.reduce(np.add, one) for one in shares],
        )

    def _repeat(self, plan: Plan, T: int, regions: list[tuple[Array, bool]]) -> list[Array]:
        """Returns the totals. A long loop runs in stretches, which are added up in float64."""
        if T > _STRETCH and self._totals:
            sums = [np.zeros(x.shape) for x, _ in self._totals]
            for t in range(0, T, _STRETCH):
                rest = [(x[t:] if is_sequence else x, is_sequence) for x, is_sequence in regions]
                parts = self._repeat(plan, min(_STRETCH, T - t), rest)
                for total, part in zip(sums, parts, strict=True):
                    total += part
            return sums
        own = [np.zeros(x.shape, x.dtype) for x, _ in self._totals]
        plan.repeat(T, regions + [(x, False) for x in own])
        return own

    def __str__(self) -> str:
        parts = self._parts
        lifted, sunk = (sum(map(parts.is_product, x)) for x in (parts.before, parts.after))
        sharing = "threads can share the rows" if self._batch else "on one thread"
        return f"{lifted} products before the loop and {sunk} after; {sharing}; {self._plan(None)}"
