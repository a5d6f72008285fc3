"""A step that repeats writes the same log each time, and then runs as a compiled function does.

The calls' programs are joined into one, which goes through the compiler's passes. They are joined
in the order in which a batch ran them, and share their products as they did there. So the plan
gives the very bits that the batch gives, and nobody can tell when it took over.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tape import tracing
from tape.core import Tensor, locks
from tape.kernels import Array, products
from tape.lazy.pending import SharedSpec
from tape.lazy.recipes import Recipe
from tape.machine.batch import Batch
from tape.machine.executor import BACKWARD, FORWARD
from tape.recorder.executable import Executable
from tape.recorder.refusal import Failure
from tape.recorder.symbolic_graph import SymbolicGraph, gradient_mask
from tape.recorder.traced_function import Purpose, TracedFunction
from tape.tracing import Traced, primitives
from tape.tracing.program import Node

_SIGHTINGS = 3  # at which a log gets its plan
_RECENT, _MOST_PLANS = 16, 32  # logs that are remembered without a plan, and with one
_COST = 100  # of making a plan, in runs of a log
_CREDIT = 16 * _COST


class Sighting:
    """One log, with the results that were held when it ran."""

    def __init__(self, key: object) -> None:
        self.key, self.count = key, 0
        self.seeded: tuple[int, ...] = ()  # those of them that got a gradient the last time
        self.plan: WholePlan | None = None


class History:
    """The logs that have run lately. Those that come seldom, as trees do, never get a plan."""

    def __init__(self) -> None:
        self._recent: dict[int, Sighting] = {}  # last seen last
        self._planned: dict[int, Sighting] = {}
        self._credit, self._lock = _CREDIT, locks.new_lock()

    def see(self, words: list[int], *facts: Hashable) -> tuple[Sighting, bool]:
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


class LoggedCall(NamedTuple):
    recipe: Recipe
    inputs: list[int]  # their slots; a negative one is in the pool of data
    outputs: dict[int, SharedSpec]  # by slot


def calls_in(words: list[int], recipes: dict[int, Recipe]) -> Iterator[LoggedCall]:
    at = 0
    while at < len(words):
        recipe, start = recipes[words[at]], at + 2
        at = start + len(recipe.inputs)
        yield LoggedCall(recipe, words[start:at], dict(enumerate(recipe.results, words[start - 1])))


class WholePlan:
    """Its arguments are the `sources`, and then the pool as an array of each of its `dtypes`.

    It gives the results that are `held`, and takes a gradient for those that are `seeded`.
    """

    def __init__(
        self, batch: Batch, calls: list[LoggedCall], pool: bytes, sources: dict[int, SharedSpec],
        held: list[int], seeded: tuple[int, ...],
    ) -> None:  # fmt: skip
        fed = [x.value for recipe, _, _ in calls for x in recipe.inputs[recipe.in_slots :]]
        self.dtypes, self.held, self.seeded = [*dict.fromkeys(x.dtype for x in fed)], held, seeded
        g = _Joiner(batch, list(map(_Replay, calls)), held, seeded)
        g.tensors = {slot: g.tensor(spec, in_place=True) for slot, spec in sources.items()}
        g.pools = {dtype: g.data(np.frombuffer(pool, dtype)) for dtype in self.dtypes}
        given: list[Tensor | Traced] = [*g.tensors.values(), *g.pools.values()]
        try:
            traced = TracedFunction(g, _Joiner.run, (), {}, given, Purpose.LOG, trusted=True)
        except Failure as failure:  # each call has been recorded before, so the fault is ours
            raise failure.__cause__ from None  # type: ignore[misc]
        self.executable = Executable(traced, list(g.gradients.values()))
        self.gradients = {slot: self.executable.viewer(x) for slot, x in g.gradients.items()}


class _Replay:
    """A call as it is written into the joined program."""

    def __init__(self, call: LoggedCall) -> None:
        self.recipe, self.inputs, self.outputs = call
        self.values: dict[Node, Any] = {}  # of the recipe's nodes
        self.mask = 0  # of the outputs that have a gradient


class _Joiner(SymbolicGraph):
    """Writes down what `machine.executor.execute` does."""

    def __init__(
        self, batch: Batch, calls: list[_Replay], held: list[int], seeded: tuple[int, ...]
    ) -> None:
        super().__init__(record=True, training=False)  # each recipe has its own mode
        self._batch, self._calls, self._held, self._seeded = batch, calls, held, seeded
        self.tensors: dict[int, Tensor] = {}  # by slot
        self._starts: set[Tensor] = set()  # the results that are seeded
        self.pools: dict[object, Traced] = {}  # by dtype
        self.gradients: dict[int, Node] = {}  # of the results that are held and get any

    def run(self) -> list[Tensor]:
        for members, is_packed in self._batch.runs(FORWARD):
            calls = [self._calls[number] for number in members]
            for call in calls:
                for slot, (x, *_) in zip(call.inputs, call.recipe.inputs, strict=True):
                    call.values[x] = self.tensors[slot].array if slot >= 0 else self._fed(~slot, x)
            self._multiply(calls, FORWARD, is_packed)
            for call in calls:
                self._evaluate(call, call.recipe.traced.forward)
                for slot, node in zip(call.outputs, call.recipe.traced.outputs, strict=True):
                    y = call.values[node]
                    if y.value.primitive is primitives.transpose:  # a product would notice a view
                        y = primitives.cast(y, dtype=y.dtype)
                    self.tensors[slot] = self.wrap(y, call.outputs[slot].wanted)
        self._starts = {self.tensors[slot] for slot in self._seeded}
        return [self.tensors[slot] for slot in self._held]

    def seed(self, y: Tensor) -> Node | None:
        return super().seed(y) if y in self._starts else None

    def trace_backward(self, seeded: dict[Tensor, int]) -> dict[Tensor, int]:
        for members, is_packed in self._batch.runs(BACKWARD):
            calls = [call for number in members if self._seed_call(call := self._calls[number])]
            self._multiply(calls, BACKWARD, is_packed)
            for call in calls:
                self._hand_on(call)
        for slot in self._held:
            if (y := self.tensors[slot]).has_grad:
                self.gradients[slot] = self.program.node(y.grad)
        return {}

    def _fed(self, offset: int, x: Node) -> object:
        start = offset // x.dtype.itemsize
        return self.pools[x.dtype][start : start + math.prod(x.shape)].reshape(x.shape)

    def _evaluate(self, call: _Replay, nodes: list[Node]) -> None:
        values = call.values
        for node in nodes:
            if node in call.recipe.computed and node not in values:
                values[node] = self.program.again(node, [values[x] for x in node.inputs])

    def _seed_call(self, call: _Replay) -> bool:
        traced, ys = call.recipe.traced, [self.tensors[slot] for slot in call.outputs]
        call.mask = gradient_mask(ys)
        for seed, y in zip(traced.seeds if call.mask else (), ys, strict=False):
            if seed:
                call.values[seed] = y.grad.copy() if y.has_grad else np.zeros_like(y.array)
        call.values |= {flag: np.bool_(bits & call.mask) for bits, flag in traced.flags.items()}
        return call.mask != 0

    def _hand_on(self, call: _Replay) -> None:
        tensors = [self.tensors[slot] for slot in call.inputs[: call.recipe.in_slots]]
        pairs = list(zip(tensors, call.recipe.inputs, strict=False))
        for x, one in pairs:
            if one.total:
                before = x.grad_buffer() if one.reach & call.mask else np.zeros_like(x.array)
                call.values[one.total[0]] = before.copy()
        self._evaluate(call, call.recipe.traced.backward)
        for x, one in pairs:
            if one.total and one.reach & call.mask:
                x.grad_buffer()[...] = call.values[one.total[1]]
            for add, nodes in one.shares if one.reach & call.mask else ():
                add(x, *[call.values[node] for node in nodes])

    def _multiply(self, calls: list[_Replay], direction: int, is_packed: bool) -> None:
        cuts = [(call, cut) for call in calls if (cut := call.recipe.cuts[direction])]
        if not cuts:
            return
        for call, cut in cuts:
            self._evaluate(call, cut.before)
        call, cut = cuts[0]
        matrix, n = self.tensors[call.inputs[cut.matrix]].array, cut.result.shape[1]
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


def _packed_product(left: Array, matrix: Array, transposed: bool, n: int) -> Array:
    """A matrix is packed just once, since a program gives a repeated call the first's result."""
    panels = tracing.empty(products.panels_shape(left.shape[1], n, left.dtype), left)
    tracing.launch(products.pack, matrix, transposed, panels, writes=(panels,))
    y = tracing.empty((len(left), n), left)
    tracing.launch(products.multiply, left, panels, y, products.ASSIGN, writes=(y,))
    return y
