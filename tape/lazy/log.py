"""The calls that a lazy graph has put off, and the tensors from outside that they read."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from math import copysign
from typing import Any

import numpy as np

from tape.core import Tensor, interrupts, lending, validation
from tape.core.arrays import FLOAT32, FLOAT64
from tape.core.fields import Pass
from tape.lazy.cache import Cache
from tape.lazy.execution import ClosedLog, Execution, Source
from tape.lazy.pending import Pending, SharedSpec
from tape.lazy.pool import ResultPool
from tape.lazy.recipes import NUMBERS, Recipe, Unsupported, is_numbers
from tape.machine.routine import LARGEST
from tape.ops.indexing import padding_row
from tape.plain_graph import PlainGraph
from tape.recorder.executable import FINISHED
from tape.sparse import SparseTensor

MOST_SLOTS = 1 << 15
_SMALL = 4096  # entries of a constant that is copied at each use
_SETTINGS = bool, str, type, type(None), type(...), np.dtype
_BOUNDS = {int, np.int32, np.int64, type(None)}


class Log:
    """The calls that are pending. See `machine.records` for `words`, slots and `pool`."""

    def __init__(self, origin: Pass, entries: list[object], may_be_planned: bool = True) -> None:
        self._may_be_planned = may_be_planned
        self.origin, self._entries, self.cache = origin, entries, Cache.current(origin.recording)
        self.ready = self.cache.ready
        self.words: list[int] = []
        self.results = ResultPool()
        self.spare = self.results.spare
        self.pool, self.size = bytearray(), 0  # the size of the frames, but for small ones
        self._held: dict[int, weakref.ref[Pending]] | None = None  # by slot, once it is closed
        self._count = 0  # of its slots, likewise
        self.sources: dict[int, Source] = {}  # by the tensor's id, unless it is lent
        self.names: dict[int, str | None] = {}
        self.guarded: set[Recipe] = set()  # the recipes of users' ops
        self._lent: dict[int, Source] = {}
        self._tensors: list[Tensor] = []  # so that those ids stay theirs
        self._lock, self._thread = threading.RLock(), threading.get_ident()
        lending.add_reader(self)

    def describe(
        self, g: PlainGraph, args: Iterable[Any], key: list[object], slots: list[int],
        data: list[object],
    ) -> bool:  # fmt: skip
        """Sort arguments into what a recipe depends on, tensors that it reads, and data.

        Returns whether there are arrays among the data, which then cannot be a key.
        """
        has_arrays = False
        for x in args:
            kind = type(x)
            if kind is Pending and x.log is self:
                key.append(x.form)
                slots.append(x.slot)
            elif kind in NUMBERS:
                key.append(kind)
                data.append(x)
                if not x and copysign(1, x) < 0:  # as a key, −0 would pass for 0
                    has_arrays = True
            elif kind is Tensor or issubclass(kind, Tensor):
                source = self.sources.get(id(x))
                if not source or source.requires_grad is not x.requires_grad:
                    source = self.source(g, x)
                if source:
                    key.append(source.form)
                    slots.append(source.slot)
                else:
                    key += Tensor, x.array.shape, x.array.dtype
                    data.append(x.array)
                    has_arrays = True
            elif kind is list and x and type(x[0]) is not Pending and is_numbers(x):
                data.append(array := np.array(x))
                key += is_numbers, len(x), array.dtype
                has_arrays = True
            elif kind is list or kind is tuple:
                key += kind, len(x)
                has_arrays |= self.describe(g, x, key, slots, data)
            elif kind is np.ndarray and x.dtype.kind in "fiub":
                key += kind, x.shape, x.dtype
                data.append(x)
                has_arrays = True
            elif kind is slice and {type(x.start), type(x.stop), type(x.step)} <= _BOUNDS:
                key.append((x.start, x.stop, x.step))
            elif issubclass(kind, _SETTINGS):
                key.append((x,))
            else:
                raise Unsupported
        return has_arrays

    def source(self, g: PlainGraph, x: Tensor, always: bool = False) -> Source | None:
        """The slot of a tensor from outside. A small constant gets none, unless `always`."""
        if source := self.sources.get(id(x)) or self._lent.get(id(x)):
            is_same = source.values is source.tensor or _are_equal(source.values, x)
            if is_same and source.requires_grad == x.requires_grad:
                return source
            self.run()
            raise Unsupported
        array = x.array
        if type(array) is not np.ndarray or array.dtype not in (FLOAT32, FLOAT64):
            raise Unsupported
        is_ours = validation.is_result_of(g, x)
        wanted = bool((is_ours or validation.admit(g, x)) and x.requires_grad and g.recording)
        if not (always or wanted or array.size > _SMALL or (x.is_leaf and x.requires_grad)):
            return None
        if (is_lent := lending.is_lent(x)) and array.nbytes > LARGEST:  # too large to copy
            raise Unsupported
        # It counts as a leaf: its gradient can wait until all calls have run.
        facts = wanted, True, type(x) is SparseTensor, padding_row(x)
        form = self.cache.spec(array.shape, array.dtype, *facts)
        own = x if is_ours or x.is_leaf else g.constant(x, array.dtype)
        if not self.spare:
            self.results.grow(1)
        source = Source(own, form, self.spare.pop().slot, x.requires_grad)
        self._tensors.append(x)
        if is_lent:
            source.values = FINISHED.wrap(array.copy())
        (self._lent if is_lent else self.sources)[id(x)] = source
        return source

    def before_write(self, x: Tensor) -> None:
        """The pending calls must see the values of now."""
        if id(x) not in self.sources:
            return
        with self._lock:
            if x.array.nbytes > LARGEST and self._thread == threading.get_ident():
                self.run()
            elif source := self.sources.get(id(x)):
                source.values = FINISHED.wrap(x.array.copy())
                self._lent[id(x)] = source
                del self.sources[id(x)]

    def spec_of(self, x: object) -> SharedSpec | None:
        """Of an argument that `describe` has given a slot."""
        if isinstance(x, Pending) and x.log is self:
            return x.form  # type: ignore[no-any-return]
        source = self.sources.get(id(x)) or self._lent.get(id(x))
        return source.form if source else None

    def logits_of(self, y: Pending) -> tuple[str, Tensor] | None:
        """`y.logits`, from the call that made y: an address, its result's slot, and its input's."""
        words, recipes = self.words, self.cache.recipes
        starts = (i for i in range(len(words) - 2)[::-1] if words[i + 1] == y.slot)
        start = next((i for i in starts if words[i] in recipes), None)
        if self.is_closed or start is None or not (link := recipes[words[start]].traced.link):
            return None
        for source in (*self.sources.values(), *self._lent.values()):
            if source.slot == words[start + 2]:
                is_same = source.values is source.tensor or _are_equal(source.values, source.tensor)
                return (link, source.tensor) if is_same else None
        return link, self.results.at(words[start + 2])

    def has_room(self) -> bool:
        """Whether it takes another call, although no result is spare."""
        if has_room := not self.is_closed and self.results.used() < MOST_SLOTS:
            self.results.grow(1)
        return has_room

    @property
    def is_closed(self) -> bool:
        return self._held is not None

    def close(self, for_good: bool = True) -> None:
        """Take no more calls. Unless it is about to run, only its results now keep it alive."""
        if self._held is None:
            count, held = self.results.used(), self.results.held()
            self._count, self._held = count, {slot: weakref.ref(y) for slot, y in held.items()}
            self.spare.clear()
            self.results.recycle(held, count, wipe=for_good)
        self.spare.clear()

    def run(self) -> None:
        """Compute the values, once. If that is interrupted, it starts again at the next call."""
        with self._lock:
            self.close(for_good=False)
            if self.words:
                self._run()
            self._release()

    def _release(self) -> None:
        """Blank results still point here, and must keep nothing alive."""
        self.sources, self._lent, self._tensors, self._entries, self.guarded = {}, {}, [], [], set()
        lending.remove_reader(self)

    def _run(self) -> None:
        held = {slot: y for slot, one in (self._held or {}).items() if (y := one()) is not None}
        sources = [*self.sources.values(), *self._lent.values()]
        if self._lent:
            sources.sort(key=lambda source: source.slot)
        calls = self.words, bytes(self.pool), self._count
        run = Execution(ClosedLog(self.cache, *calls, sources, held, self.names, self.guarded))
        count, values = len(self._entries), run.forward(self._may_be_planned)
        entries = [("lazy", run.inputs, run.outputs, run)]

        def publish() -> None:
            self._entries[count:] = entries * any(source.form.wanted for source in sources)
            for slot, array in values.items():
                held[slot].fill(array, self.names.get(slot), self.origin)
            self.words = []

        interrupts.complete(publish)


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return lending.fingerprint(a.array) == lending.fingerprint(b.array)
