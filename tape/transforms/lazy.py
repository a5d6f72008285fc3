"""`Graph(lazy=True)`: an op call is logged, and the log runs when one of its values is needed.

Such a run is one entry on the tape. Its results that someone still holds become ordinary tensors.
A call that has no recipe runs at once, as on the plain tape.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tape import trees
from tape.core import Entry, Tensor, Watcher
from tape.graph import Graph
from tape.transforms.pending import Log, Pending, Unsupported
from tape.transforms.recipes import Recipe
from tape.transforms.recording import drained
from tape.transforms.runs import Run

_MOST_BYTES, _SMALL_FRAME = 1 << 26, 1 << 13  # of the frames of a log; small ones are not counted
_MOST_VARIANTS = 256  # values of its numbers for which one call is recorded
_new, _ref = object.__new__, weakref.ref


class Lazy(Watcher):
    """The watcher of a lazy graph. `origin` and `entries` are the graph's own."""

    inspects = False

    def __init__(self, origin: Any, entries: list[Any]) -> None:
        self._new_log = functools.partial(Log, origin, entries)
        self._log, self._entries = self._new_log(), entries

    def call(self, function: Callable[..., Any], g: Any, args: Any, kwargs: Any) -> Any:
        log = self._log
        if len(log.slots) > log.most or log.size > _MOST_BYTES:
            log = self._flush()
        key: Any = [function, g.training]
        slots: list[int] = []
        data: list[Any] = []
        try:
            log.describe(g, args, key, slots, data)
            if kwargs:
                key += kwargs
                log.describe(g, kwargs.values(), key, slots, data)
        except Unsupported:
            return self._call_unsupported(function, g, args, kwargs)
        if not slots:  # it waits for nothing, and nothing will share its work
            return self._at_once(function, g, args, kwargs)
        if len(slots) > 1 and len(set(slots)) < len(slots):
            key += map(slots.index, slots)
        key = tuple(key)
        recipe = log.book.get(key) or self._recipe(key, function, g, args, kwargs, data)
        if recipe is None:
            return self._at_once(function, g, args, kwargs)
        if recipe.has_data:
            try:
                pieces = recipe.for_ids(*data) if recipe.for_ids else recipe.prepare(g, *data)
            except Exception:
                return self._at_once(function, g, args, kwargs)  # which raises in its own words
            for piece in pieces:
                slots.append(~len(log.pool))
                log.pool += piece
        elif recipe.structure is None and recipe.size <= _SMALL_FRAME:
            log.quick[key] = recipe.forms[0], recipe.address
        first, results = len(log.slots), []
        for slot, form in enumerate(recipe.forms, first):
            y = _new(Pending)
            y.form, y.slot, y.log = form, slot, log
            log.slots.append(_ref(y))
            results.append(y)
        log.size += recipe.size
        log.words += recipe.address, first, *slots
        if recipe.structure is None:
            return y
        return tuple(results) if recipe.is_flat else trees.rebuild(recipe.structure, iter(results))

    # Most calls are like these two, which do what `call` would in a third of its time.

    def call_unary(self, function: Callable[..., Any], g: Any, x: Any) -> Any:
        log = self._log
        if type(x) is Pending and x.log is log:
            found = log.quick.get((function, g.training, x.form))
            if found and (slot := len(log.slots)) < log.most:
                y = _new(Pending)
                y.form, address = found
                y.slot, y.log = slot, log
                log.slots.append(_ref(y))
                log.words += address, slot, x.slot
                return y
        return self.call(function, g, (x,), {})

    def call_binary(self, function: Callable[..., Any], g: Any, a: Any, b: Any) -> Any:
        log = self._log
        left: Any = a if type(a) is Pending and a.log is log else log.sources.get(id(a))
        right: Any = b if type(b) is Pending and b.log is log else log.sources.get(id(b))
        if left is not None and right is not None and left is not right:
            found = log.quick.get((function, g.training, left.form, right.form))
            is_fresh = (left is a or left.is_still(a)) and (right is b or right.is_still(b))
            if found and is_fresh and (slot := len(log.slots)) < log.most:
                y = _new(Pending)
                y.form, address = found
                y.slot, y.log = slot, log
                log.slots.append(_ref(y))
                log.words += address, slot, left.slot, right.slot
                return y
        return self.call(function, g, (a, b), {})

    def _recipe(
        self, key: Any, function: Any, g: Graph, args: Any, kwargs: Any, data: list[Any]
    ) -> Recipe | None:
        """First for any numbers, as ids and operands are; then for these, as for an axis.

        A user's op may ask for the type of a Python number, and so gets the number itself.
        """
        log = self._log
        numbers = [x for x in data if type(x) is not np.ndarray]
        if recipe := log.book.get(fixed_key := (key, repr(numbers))):
            return recipe  # type: ignore[no-any-return]
        is_builtin = str(function.__module__).startswith("tape.")
        if not is_builtin and not all(isinstance(x, np.generic) for x in numbers):
            log.book[key] = None
        for fixed, one in enumerate([key, fixed_key][: 1 + bool(numbers)]):
            if one not in log.book and fixed and log.book.variants[key] >= _MOST_VARIANTS:
                return None
            if one not in log.book:
                log.book.variants[key] += 1
                tensors: Any = [
                    x for x in trees.flatten((args, kwargs))[0] if isinstance(x, Tensor)
                ]
                forms = {x: x.form for x in tensors if type(x) is Pending}
                forms |= {x: log.sources[id(x)].form for x in tensors if id(x) in log.sources}
                log.book.learn(one, function, g.training, args, kwargs, forms, bool(fixed))
            if recipe := log.book[one]:
                return recipe  # type: ignore[no-any-return]
        return None

    def _call_unsupported(self, function: Any, g: Graph, args: Any, kwargs: Any) -> Any:
        listed = list(map(drained, args))
        if any(a is not b for a, b in zip(listed, args, strict=True)):
            return self.call(function, g, listed, kwargs)
        return self._at_once(function, g, args, kwargs)

    def _at_once(self, function: Any, g: Graph, args: Any, kwargs: Any) -> Any:
        if self._log.sources and not self._log.words:  # nothing is pending, so they may change
            self._log = self._new_log()
        return function(g, *args, **kwargs)

    def _flush(self) -> Log:
        log, self._log = self._log, self._new_log()
        if log.most > 0:
            log.run()
        return self._log

    def recorded(self, entry: Entry) -> Entry:
        """An op that has run at once comes after its inputs, whether or not it has read them."""
        for x in entry.inputs:
            if type(x) is Pending:
                x.log.run()
        return entry

    def before_backward(self, tape: Any, output: Any, dy: Any) -> None:
        self._flush()

    def entries(self, g: Graph) -> Iterator[Entry]:
        """The tape with an entry for each op, as a plain one has."""
        self._flush()
        for entry in map(Entry._make, self._entries):
            yield from entry.backward.entries(g) if type(entry.backward) is Run else [entry]
