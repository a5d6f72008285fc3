"""A step that repeats writes the same log each time, and then runs as a compiled function does.

The calls' programs are joined into one, which goes through the compiler's passes. They are joined
in the order in which a batch ran them, and share their products as they did there. So the plan
gives the very bits that the batch gives, and nobody can tell when it took over.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tape import tracing
from tape.compiler.recorder import Recorder, reached
from tape.compiler.recording import Failure, Recording, Use
from tape.compiler.runner import Runner
from tape.core import Tensor, locks
from tape.kernels import products
from tape.lazy.recipes import Recipe
from tape.machine.batch import Batch
from tape.machine.executor import BACKWARD, FORWARD
from tape.tracing import primitives
from tape.tracing.program import Node

_SIGHTINGS = 3  # at which a log gets its plan
_RECENT, _MOST_PLANS = 16, 32  # logs that are remembered without a plan, and with one
_COST = 100  # of making a plan, in runs of a log
_CREDIT = 16 * _COST


class Sighting:
    """One log, with the results that were held when it ran."""

    def __init__(self, key: Any) -> None:
        self.key, self.count = key, 0
        self.seeded: tuple[int, ...] = ()  # those of them that got a gradient the last time
        self.plan: WholePlan | None = None


class History:
    """The logs that have run lately. Those that come seldom, as trees do, never get a plan."""

    def __init__(self) -> None:
        self._recent: dict[int, Sighting] = {}  # last seen last
        self._planned: dict[int, Sighting] = {}
        self._credit, self._lock = _CREDIT, locks.new_lock()

    def see(self, words: list[int], *facts: Any) -> tuple[Sighting, bool]:
        """Count a log. Also returns whether it is now due a plan."""
        code, key = hash((sum(words), facts)), (words, facts)  # a hash of the words takes long
        with self._lock:
            self._credit += self._credit < _CREDIT
            seen = self._planned.pop(code, None) or self._recent.pop(code, None)
            if seen is None or seen.key != key:
                seen = Sighting(key)
            seen.count += 1
            is_due = seen.plan is None and seen.count >= _SIGHTINGS and self._credit >= _COST
            self._credit -= _COST * is_due
            home = self._planned if is_due or seen.plan else self._recent
            home[code] = seen
            if len(home) > (_RECENT if home is self._recent else _MOST_PLANS):
                del home[next(iter(home))]
            return seen, is_due


def calls_in(words: list[int], recipes: dict[int, Recipe]) -> Iterator[tuple[Recipe, int, Any]]:
    """Each call's recipe, its first output and its inputs."""
    at = 0
    while at < len(words):
        recipe, start = recipes[words[at]], at + 2
        at = start + len(recipe.inputs)
        yield recipe, words[start - 1], words[start:at]


class WholePlan:
    """Its arguments are the sources, and then the pool as an array of each of its `dtypes`."""

    def __init__(
        self, batch: Batch, calls: list[Any], pool: bytes, sources: list[Any], held: list[int],
        seeded: tuple[int, ...],
    ) -> None:  # fmt: skip
        fed = [x.value for recipe, _, _ in calls for x in recipe.inputs[recipe.in_slots :]]
        self.dtypes, self.held, self.seeded = [*dict.fromkeys(x.dtype for x in fed)], held, seeded
        g = _Joiner(batch, [_Call(*call) for call in calls])
        given = [g.tensor(source.form.form, in_place=True) for source in sources]
        g.tensors = {source.slot: x for source, x in zip(sources, given, strict=True)}
        g.pools = {dtype: g.data(np.frombuffer(pool, dtype)) for dtype in self.dtypes}
        given += g.pools.values()
        positions = [held.index(slot) for slot in seeded]
        try:
            found = Recording(g, _Joiner.run, [held], {}, given, Use.LOG, True, seeded=positions)
        except Failure as failure:  # each call has been recorded before, so the fault is ours
            raise failure.__cause__ from None  # type: ignore[misc]
        self.runner = Runner(found, range(len(sources)))


class _Call:
    def __init__(self, recipe: Recipe, first: int, slots: list[int]) -> None:
        self.recipe, self.slots = recipe, slots
        self.outputs = range(first, first + len(recipe.kinds))
        self.values: dict[Node, Any] = {}  # of the recipe's nodes, in the joined program
        self.mask = 0  # of the outputs that have a gradient


class _Joiner(Recorder):
    """Writes down what `machine.executor.execute` does."""

    def __init__(self, batch: Batch, calls: list[_Call]) -> None:
        super().__init__(record=True, training=False)  # each recipe has its own mode
        self._batch, self._calls = batch, calls
        self.tensors: dict[int, Any] = {}  # by slot
        self.pools: dict[Any, Any] = {}

    def run(self, held: list[int]) -> list[Tensor]:
        for members, is_packed in self._batch.runs(FORWARD):
            calls = [self._calls[number] for number in members]
            for call in calls:
                for slot, (x, *_) in zip(call.slots, call.recipe.inputs, strict=True):
                    call.values[x] = self.tensors[slot].array if slot >= 0 else self._fed(~slot, x)
            self._multiply(calls, FORWARD, is_packed)
            for call in calls:
                self._evaluate(call, call.recipe.found.forward)
                outputs = zip(call.outputs, call.recipe.found.outputs, strict=True)
                for (slot, node), kind in zip(outputs, call.recipe.kinds, strict=True):
                    y = call.values[node]
                    if y.value.primitive is primitives.transpose:  # a product would notice a view
                        y = primitives.cast(y, dtype=y.dtype)
                    self.tensors[slot] = self.wrap(y, kind.wanted)
        return [self.tensors[slot] for slot in held]

    def trace_backward(self, seeded: Any) -> dict[Tensor, int]:
        for members, is_packed in self._batch.runs(BACKWARD):
            calls = [call for number in members if self._seed(call := self._calls[number])]
            self._multiply(calls, BACKWARD, is_packed)
            for call in calls:
                self._hand_on(call)
        return {}

    def _fed(self, offset: int, x: Node) -> Any:
        start = offset // x.dtype.itemsize
        return self.pools[x.dtype][start : start + math.prod(x.shape)].reshape(x.shape)

    def _evaluate(self, call: _Call, nodes: list[Node]) -> None:
        values = call.values
        for node in nodes:
            if node in call.recipe.steps and node not in values:
                values[node] = self.program.again(node, [values[x] for x in node.inputs])

    def _seed(self, call: _Call) -> bool:
        found, ys = call.recipe.found, [self.tensors[slot] for slot in call.outputs]
        call.mask = reached(ys)
        for seed, y in zip(found.seeds if call.mask else (), ys, strict=False):
            if seed:
                call.values[seed] = y.grad.copy() if y.has_grad else np.zeros_like(y.array)
        call.values |= {flag: np.bool_(bits & call.mask) for bits, flag in found.flags.items()}
        return call.mask != 0

    def _hand_on(self, call: _Call) -> None:
        tensors = [self.tensors[slot] for slot in call.slots[: call.recipe.in_slots]]
        pairs = list(zip(tensors, call.recipe.inputs, strict=False))
        for x, one in pairs:
            if one.total:
                before = x.grad_buffer() if one.reach & call.mask else np.zeros_like(x.array)
                call.values[one.total[0]] = before.copy()
        self._evaluate(call, call.recipe.found.backward)
        for x, one in pairs:
            if one.total and one.reach & call.mask:
                x.grad_buffer()[...] = call.values[one.total[1]]
            for add, nodes in one.shares if one.reach & call.mask else ():
                add(x, *[call.values[node] for node in nodes])

    def _multiply(self, calls: list[_Call], direction: int, is_packed: bool) -> None:
        cuts = [(call, cut) for call in calls if (cut := call.recipe.cuts[direction])]
        if not cuts:
            return
        for call, cut in cuts:
            self._evaluate(call, cut.before)
        call, cut = cuts[0]
        matrix, n = self.tensors[call.slots[cut.matrix]].array, cut.result.shape[1]
        lefts = [call.values[cut.left] for call, cut in cuts]
        if is_packed:
            rows, start = _packed_product(np.concatenate(lefts), matrix, cut.transposed, n), 0
            for call, cut in cuts:
                call.values[cut.result] = rows[start : (start := start + cut.result.shape[0])]
            return
        for (call, cut), left in zip(cuts, lefts, strict=True):
            ys = [tracing.empty((n,), matrix) for _ in left]
            for x, y in zip(left, ys, strict=True):
                factors = (matrix, x) if cut.transposed else (x, matrix)
                kernel = products.matvec if cut.transposed else products.vecmat
                tracing.launch(kernel, *factors, y, writes=(y,))
            call.values[cut.result] = np.stack(ys)


def _packed_product(left: Any, matrix: Any, transposed: bool, n: int) -> Any:
    """A matrix is packed just once, since a program gives a repeated call the first's result."""
    panels = tracing.empty(products.panels_shape(left.shape[1], n, left.dtype), left)
    tracing.launch(products.pack, matrix, transposed, panels, writes=(panels,))
    y = tracing.empty((len(left), n), left)
    tracing.launch(products.multiply, left, panels, y, products.ASSIGN, writes=(y,))
    return y
