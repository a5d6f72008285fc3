"""A lazy graph's calls once they have run: their closure, and their entries for a look inside."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tape.core import Entry, Tensor, arrays, lending, long_sums
from tape.kernels import Array, threads
from tape.lazy.cache import Cache
from tape.lazy.pending import Pending, SharedSpec
from tape.lazy.plans import LoggedCall, Sighting, WholePlan, calls_in
from tape.lazy.recipes import Recipe
from tape.machine import Regions
from tape.machine.batch import Batch
from tape.plain_graph import PlainGraph
from tape.recorder.executable import RESHAPED

Closure = Callable[[dict[int, Array]], None]


class Source:
    """A tensor from outside a log. The calls read `values`: the tensor itself, or else a copy."""

    __slots__ = ("form", "requires_grad", "slot", "tensor", "values")

    def __init__(self, x: Tensor, form: SharedSpec, slot: int, requires_grad: bool) -> None:
        self.tensor = self.values = x
        self.form, self.slot, self.requires_grad = form, slot, requires_grad


class ClosedLog(NamedTuple):
    """All that a log hands over to be run."""

    cache: Cache
    words: list[int]
    pool: bytes
    slot_count: int
    sources: list[Source]
    held: dict[int, Pending]  # the results that someone holds, by slot
    names: dict[int, str | None]
    guarded: set[Recipe]


class Execution:
    """The closure of a log, which runs as a batch of calls, or by its whole plan if it has one.

    A plan keeps no values but the held ones, and serves one choice of the results that get a
    gradient. For all else the batch runs after all.
    """

    def __init__(self, log: ClosedLog) -> None:
        self._log = log
        self._wanted: dict[int, Tensor] = {at: y for at, y in log.held.items() if y.form.wanted}
        self.inputs = tuple([source.tensor for source in log.sources])
        self.outputs = list(self._wanted.values())
        self.unread = {*map(id, log.held.values())}  # they are copies, so a write does no harm
        self.unread.update(id(one.tensor) for one in log.sources if one.values is not one.tensor)
        self._batch: Batch | None = None
        self._planned: tuple[WholePlan, Array, Regions] | None = None  # with its memory
        self._entries: list[Entry] | None = None
        self._seeds: dict[int, Array] | None = None  # once it has run backward
        self._is_stale = False

    def digest(self) -> int:
        """Of its ops and their constants."""
        words, recipes = self._log.words, self._log.cache.recipes
        calls = [(recipes[word].name, recipes[word].settings) for word in words if word in recipes]
        return hash((*calls, len(words), self._log.pool))

    def _calls(self) -> list[LoggedCall]:
        return list(calls_in(self._log.words, self._log.cache.recipes))

    def forward(self, may_be_planned: bool) -> dict[int, Array]:
        """The values of the results that are held, but for any whose call Ctrl-C has cut short."""
        log = self._log
        specs = {source.slot: source.form for source in log.sources}
        facts = len(log.pool), threads.chosen, *log.held, *specs.items()
        seen, is_due = Sighting(None), False
        if may_be_planned:
            seen, is_due = log.cache.history.see(log.words, *facts)
        self._seen = seen
        if (plan := seen.plan) is None:
            batch = self.batch()
            held = batch.marked("maker", log.held)
            if is_due and not self._heavy():
                seen.plan = WholePlan(batch, self._calls(), log.pool, specs, [*held], seen.seeded)
            views = batch.views("value", {slot: y.form for slot, y in held.items()})
            return {slot: view.copy() for slot, view in zip(held, views, strict=True)}
        pools = [np.frombuffer(log.pool, dtype) for dtype in plan.dtypes]
        values, arena, regions = plan.executable.forward([x.values for x in log.sources] + pools)
        self._planned = plan, arena, regions
        lending.add_reader(self)
        return dict(zip(plan.held, values, strict=True))

    def before_write(self, x: Tensor) -> None:
        self._is_stale = self._is_stale or any(x is one.values for one in self._log.sources)

    def batch(self) -> Batch:
        if self._batch is None:
            cache, words, pool, count, sources, *_ = self._log
            values = {one.slot: np.asarray(one.values.array, order="C") for one in sources}
            self._batch = Batch(words, pool, values, count, cache.plan_at)
        return self._batch

    def __call__(self, *_: Array) -> None:
        frozen = [slot for slot, y in self._wanted.items() if not y.requires_grad]
        if frozen and self.batch().marked("user", dict.fromkeys(frozen)):
            raise RuntimeError(
                "backward: a result of a lazy graph got requires_grad=False after an op had used "
                "it; use g.stop_gradient"
            )
        for recipe in self._log.guarded:
            recipe.guard.require_late(recipe.name)
        seeds = self._seeds = {at: y.grad.copy() for at, y in self._wanted.items() if y.has_grad}
        if self._planned and self._planned[0].seeded == tuple(seeds) and self._entries is None:
            plan, arena, regions = self._planned
            plan.executable.backward(self.inputs, [*map(seeds.get, plan.held)], -1, arena, regions)
            for slot, view in plan.gradients.items():
                self._log.held[slot].grad = view(arena)
            return
        if self._seen.seeded != tuple(seeds) and self._entries is None:
            self._seen.seeded, self._seen.plan = tuple(seeds), None
        sources = {one.slot: one.tensor for one in self._log.sources}
        _closure(self.batch(), sources, heavy=self._heavy())(seeds)
        self._copy_gradients(self._wanted)

    def _heavy(self) -> dict[int, int]:
        """The size of each float32 tensor that very many calls use. No plan adds those up well."""
        if not (slots := self.batch().used_often(long_sums.LONG)):
            return {}
        specs = {one.slot: one.form for one in self._log.sources}
        for call in self._calls():
            specs |= call.outputs
        chosen = {slot: specs[slot].example for slot in slots if specs[slot].wanted}
        return {slot: x.size for slot, x in chosen.items() if x.dtype == np.float32 and x.size}

    def _copy_gradients(self, results: dict[int, Tensor]) -> None:
        reached = self.batch().marked("reached", results)
        for y, grad in zip(reached.values(), self.batch().views("grad", reached), strict=True):
            y.grad = grad

    def __len__(self) -> int:
        return sum(any(call.recipe.traced.wanted) for call in self._calls())

    def entries(self, g: PlainGraph) -> list[Entry]:
        """One for each call that has a gradient. Results that nobody held are made again.

        That cannot be done once a plan's weights may have changed, and then this is the one entry.
        """
        if self._entries is not None:
            return self._entries
        if self._batch is None and self._is_stale and g.finished:
            return [Entry("lazy", self.inputs, tuple(self.outputs), self)]
        log, has_gradients, batch = self._log, self._batch is not None, self.batch()
        entries, made = [], dict[int, Tensor]()
        tensors = {one.slot: one.tensor for one in log.sources} | log.held
        for number, call in enumerate(self._calls()):
            for slot, value in zip(call.outputs, batch.views("value", call.outputs), strict=True):
                if slot not in tensors:
                    y = tensors[slot] = g.wrap(value.copy(), call.outputs[slot].wanted)
                    y.name = log.names.get(slot)
                    made |= {slot: y} if y.requires_grad else {}
            if any(call.recipe.traced.wanted):
                entries.append(_entry(g, batch, number, call, tensors))
        if self._seeds is not None:
            if not has_gradients:
                ignored = {one.slot: g.wrap(one.values.array) for one in log.sources}
                _closure(batch, ignored)(self._seeds)
            self._copy_gradients(made)
        self._wanted |= made
        self.outputs += made.values()
        self._entries = entries
        return entries


def _entry(
    g: PlainGraph, batch: Batch, number: int, call: LoggedCall, tensors: Mapping[int, Tensor]
) -> Entry:
    """One call of a batch, as the plain tape would show it."""
    recipe = call.recipe
    inputs = [
        tensors[at] if at >= 0 else g.wrap(arrays.floats(batch.pooled(at, x.shape, x.dtype)))
        for at, (x, *_) in zip(call.inputs, recipe.inputs, strict=True)
    ]
    results = {slot: tensors[slot] for slot in [*call.outputs][: len(recipe.traced.wanted)]}
    wanted = {slot for slot, y in results.items() if y.requires_grad}
    closure = _closure(batch, {at: tensors[at] for at in call.inputs if at >= 0}, number)

    def backward(*dys: Array) -> None:
        closure({slot: dy for slot, dy in zip(results, dys, strict=True) if slot in wanted})

    in_order = tuple(inputs[at] for at in np.argsort(recipe.places, kind="stable"))
    return Entry(recipe.name, in_order, tuple(results.values()), backward)


def _closure(
    batch: Batch, sources: dict[int, Tensor], only: int | None = None,
    heavy: dict[int, int] | None = None,
) -> Closure:  # fmt: skip
    """Of all the calls or `only` one. It takes the gradients of some results, by slot."""
    forms = {slot: (x.shape, x.dtype) for slot, x in sources.items()}

    def gradient(slot: int, is_reached: bool) -> Array:
        x = sources[slot]  # which may have been frozen since
        return x.grad_buffer() if is_reached and x.requires_grad else np.zeros(x.shape, x.dtype)

    def backward(seeds: dict[int, Array]) -> None:
        if any((x.shape, x.dtype) != forms[slot] for slot, x in sources.items()):
            raise RuntimeError(RESHAPED)
        shares = batch.backward(seeds, list(sources), gradient, only, heavy)
        for slot, are_rows, first, second in shares:
            x = sources[slot]
            if are_rows:
                ids = first.view(np.intp)
                x.accumulate(second.view(x.dtype).reshape(len(ids), *x.shape[1:]), at=ids)
            else:
                left, right = first.view(x.dtype), second.view(x.dtype)
                x.accumulate_product(left.reshape(-1, len(x)), right.reshape(-1, x.shape[1]))

    return backward
