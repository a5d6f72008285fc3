"""The watcher of a lazy graph, which logs each op call in place of running it.

A log that has run is one entry on the tape. A call that has no recipe runs at once, as on the plain
tape. A user's op has one only while its guard holds.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tape.callers import is_built_in, warn
from tape.core import Entry, Watcher
from tape.core.fields import Pass
from tape.lazy.execution import Execution
from tape.lazy.log import Log
from tape.lazy.pending import Pending, PendingArray, SharedSpec
from tape.lazy.recipes import CannotWait, Recipe, Unsupported
from tape.plain_graph import PlainGraph
from tape.recorder.refusal import Failure, Refusal
from tape.recorder.symbolic_graph import SymbolicGraph, drained

_MOST_BYTES, _SMALL_FRAME = 1 << 26, 1 << 13  # of the frames of a log; small ones are not counted
_MOST_READY = 1 << 15  # calls that are remembered with their very numbers, such as ids
_warned: weakref.WeakSet[object] = weakref.WeakSet()


class Lazy(Watcher):
    """`origin` and `entries` are the graph's own. A first call is recorded on a `recorder`."""

    inspects = False
    _plans_logs = True

    def __init__(self, origin: Pass, entries: list[Any], recorder: type[SymbolicGraph]) -> None:
        self._log, self._entries, self._recorder = Log(origin, entries), entries, recorder

    def __del__(self) -> None:
        if hasattr(self, "_log"):  # Ctrl-C may have come first
            self._log.close()

    def call(
        self, function: Callable[..., object], g: PlainGraph, args: Sequence[object],
        kwargs: dict[str, object],
    ) -> object:  # fmt: skip
        log = self._log
        if log.size > _MOST_BYTES or not (log.spare or log.has_room()):
            log.run()
            log = self._log = Log(log.origin, self._entries, self._plans_logs)
        key: list[object] = [function, g.training]
        slots: list[int] = []
        data: list[object] = []
        try:
            has_arrays = log.describe(g, args, key, slots, data)
            if kwargs:
                key += kwargs
                has_arrays |= log.describe(g, kwargs.values(), key, slots, data)
        except Unsupported:
            listed = list(map(drained, args))
            if any(a is not b for a, b in zip(listed, args, strict=True)):
                return self.call(function, g, listed, kwargs)
            return function(g, *args, **kwargs)
        if len(slots) > 1 and len(set(slots)) < len(slots):
            key += map(slots.index, slots)
        whole = None if has_arrays else (*key, *data)
        if ready := log.ready.get(whole):
            recipe, pieces = ready
        elif not slots:  # it waits for nothing, and nothing will share its work
            return function(g, *args, **kwargs)
        else:
            try:
                recipe = log.cache.recipe(tuple(key), args, kwargs, log.spec_of, self._recorder)
                if log.is_closed:  # a user's op has looked at one of its results
                    raise Unsupported
                if recipe.closed_over:
                    slots += _closed_over(log, g, recipe, slots)
                pieces = recipe.prepare(g, data) if recipe.has_data else []
            except Unsupported as reason:
                result = function(g, *args, **kwargs)  # which raises a mistake in its own words
                _report(function, *reason.args)
                return result
            if not recipe.is_built_in:
                log.guarded.add(recipe)
            elif whole and not recipe.varies:
                _remember(log, whole, recipe, pieces)
        for piece in pieces:
            slots.append(~len(log.pool))
            log.pool += piece
        if len(spare := log.spare) < len(recipe.results):
            log.results.grow(len(recipe.results))
        first, results = spare[-1].slot, []
        for form in recipe.results:
            y = spare.pop()
            y.form, y.log = form, log
            results.append(y)
        log.size += recipe.size
        log.words += recipe.address, first, *slots
        if recipe.is_single:
            return y
        if recipe.is_flat:
            return tuple(results)
        arrays = list(map(PendingArray, results[len(recipe.traced.wanted) :]))
        return recipe.traced.rebuilt(results, arrays)

    call_composite = call

    # Most calls are like these two, which do what `call` would in a quarter of its time.

    def call_unary(self, function: Callable[..., Any], g: Any, x: Any) -> Any:
        log = self._log
        if type(x) is Pending and x.log is log:
            found = x.form.unary.get(function)
            if found and log.spare:
                y = log.spare.pop()
                y.form, address = found
                y.log = log
                log.words += address, y.slot, x.slot
                return y
        return self.call(function, g, (x,), {})

    def call_binary(self, function: Callable[..., Any], g: Any, a: Any, b: Any) -> Any:
        log, left, right = self._log, a, b
        if type(a) is not Pending or a.log is not log:
            left = log.sources.get(id(a))
            if left is None or left.requires_grad is not a.requires_grad:
                return self.call(function, g, (a, b), {})
        if type(b) is not Pending or b.log is not log:
            right = log.sources.get(id(b))
            if right is None or right.requires_grad is not b.requires_grad:
                return self.call(function, g, (a, b), {})
        found = left.form.binary[function].get(right.form)
        if found and left is not right and log.spare:
            y = log.spare.pop()
            y.form, address = found
            y.log = log
            log.words += address, y.slot, left.slot, right.slot
            return y
        return self.call(function, g, (a, b), {})

    def before_backward(self, tape: object, output: object, dy: object) -> None:
        self._log.run()

    @contextlib.contextmanager
    def repeatably(self) -> Iterator[None]:
        """A whole log's plan comes only after a while, and rounds otherwise."""
        self._log.run()
        before, self._plans_logs = self._plans_logs, False
        try:
            yield
            self._log.run()
        finally:
            self._plans_logs = before

    def entries(self, g: PlainGraph) -> Iterator[Entry]:
        """The tape with an entry for each op, as a plain one has."""
        self._log.run()
        for entry in map(Entry._make, self._entries):
            yield from entry.backward.entries(g) if type(entry.backward) is Execution else [entry]

    def count(self) -> int:
        self._log.run()
        return sum(len(run) if type(run) is Execution else 1 for *_, run in self._entries)


def _remember(log: Log, key: tuple[Any, ...], recipe: Recipe, pieces: list[bytes]) -> None:
    """The same call again needs no checks."""
    if len(log.ready) > _MOST_READY:
        log.ready.clear()
    log.ready[key] = recipe, pieces
    function, _, *specs = key
    is_quick = recipe.is_single and recipe.size <= _SMALL_FRAME and not recipe.asks_for_mode
    if is_quick and not pieces and len(specs) <= 2 and {*map(type, specs)} == {SharedSpec}:
        table = specs[0].binary[function] if specs[1:] else specs[0].unary
        table[specs[1] if specs[1:] else function] = recipe.results[0], recipe.address


def _closed_over(log: Log, g: PlainGraph, recipe: Recipe, slots: list[int]) -> list[int]:
    own = [log.source(g, x, always=True).slot for x in recipe.closed_over]  # type: ignore[union-attr]
    if not set(slots).isdisjoint(own):  # it may ask whether an argument is that one
        raise Unsupported
    return own


def _report(function: Callable[..., object], refusal: Refusal | None = None) -> None:
    """An op has run at once and without an error, although it could not be recorded."""
    if refusal is None or type(refusal) is CannotWait:
        return
    if is_built_in(function) and type(refusal) is Failure:
        raise RuntimeError(f"{function.__name__}: tape could not record its own op: {refusal}")
    if not is_built_in(function) and function not in _warned:
        _warned.add(function)
        warn(f"Graph(lazy=True): the op {function.__name__} cannot wait, because {refusal}")
