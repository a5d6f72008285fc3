"""The calls that a lazy graph has put off, and the tensors that wait for them."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from tape.core import Tensor, interrupts, validation
from tape.core.arrays import FLOAT32, FLOAT64
from tape.graph import Graph
from tape.kernels import Array
from tape.machine.batch import Batch
from tape.ops.selection import padding_row
from tape.sparse import SparseTensor
from tape.transforms.recipes import NUMBERS, Book, Form, is_numbers
from tape.transforms.runs import Run

_MOST_SLOTS = 1 << 15
_SMALL = 4096  # entries. Such a constant is copied at each use, and such a leaf is compared whole
_SETTINGS = bool, str, type, type(None), type(...), np.dtype
_BOUNDS = {int, np.int32, np.int64, type(None)}


class Unsupported(Exception):
    """An argument that no recipe can stand for."""


def _computed(name: str) -> Any:
    def get(y: Pending) -> Any:
        y.log.run()
        return getattr(y, name)

    def put(y: Pending, value: Any) -> None:
        y.log.run()
        setattr(y, name, value)

    return property(get, put)


class Pending(Tensor):
    """A result that has only a shape so far. Asking for more runs its log, and makes it a `Tensor`.

    Until then it keeps its own three fields in the room of a tensor's.
    """

    __slots__ = ()
    form: Any = vars(Tensor)["_grad"]
    slot: Any = vars(Tensor)["_reached"]
    log: Any = vars(Tensor)["_changed"]
    data, _grad = _computed("data"), _computed("_grad")
    _reached, _changed = _computed("_reached"), _computed("_changed")
    requires_grad: Any = _computed("requires_grad").getter(lambda y: y.form.wanted)
    _origin: Any = property(lambda y: y.log.origin)
    name: Any = property(
        lambda y: y.log.names.get(y.slot), lambda y, name: y.log.names.update({y.slot: name})
    )

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.log.run()
        return self.__reduce_ex__(protocol)

    def become(self: Any, data: Array, requires_grad: bool, name: Any, origin: Any) -> None:
        self.__class__ = Tensor
        self.data, self.requires_grad, self.name, self._origin = data, requires_grad, name, origin
        self._grad, self._reached, self._changed = None, False, 0


Pending._array = property(lambda y: y.form.example)  # type: ignore[assignment]


class _Source:
    """A tensor from outside a log, which its calls read where it lies."""

    __slots__ = ("_changes", "_sample", "data", "form", "requires_grad", "slot", "tensor")

    def __init__(self, x: Tensor, form: Form, slot: int) -> None:
        self.tensor, self.form, self.slot = x, form, slot
        self.data, self.requires_grad = x.data, x.requires_grad
        self._changes, self._sample = validation.changes(x), _sample(x.data)

    def is_still(self, x: Tensor) -> bool:
        """A quick look at each use, for a change that may be undone before the log runs."""
        return x.data is self.data and x.requires_grad == self.requires_grad

    def unchanged_data(self) -> Array:
        x, data = self.tensor, self.data
        if validation.changes(x) != self._changes:
            cause = "an optimizer step or a weight load"
        elif x.data is not data or _sample(data) != self._sample:
            cause = "a write to its .data"
        else:
            return data if data.flags.c_contiguous else data.copy()
        raise RuntimeError(
            f"Graph(lazy=True): {validation.described(x)} was changed by {cause} while ops that "
            "read it were pending. Before the change, read one of their values or run backward"
        )


def _sample(data: Array) -> bytes:
    return (data if data.size <= _SMALL else data.flat[:: data.size // 16 | 1]).tobytes()


class Log:
    """The calls that are pending. See `kernels.agenda` for `words`, `slots` and `pool`."""

    def __init__(self, origin: Any, entries: list[Any]) -> None:
        self.origin, self._entries, self.book = origin, entries, Book.current(origin.recording)
        self.quick = self.book.quick
        self.words: list[int] = []
        self.slots: list[Any] = []  # a weak reference to each result, and None for each source
        self.pool, self.size = bytearray(), 0  # the size of the frames, but for small ones
        self.most = _MOST_SLOTS  # beyond which it takes no more calls
        self.sources: dict[int, _Source] = {}  # by the tensor's id
        self.names: dict[int, str] = {}
        self._lock = threading.Lock()

    def describe(
        self, g: Graph, args: Any, key: list[Any], slots: list[int], data: list[Any]
    ) -> None:
        """Sort arguments into what a recipe depends on, tensors that it reads, and data."""
        for x in args:
            kind = type(x)
            if kind is Pending and x.log is self:
                key.append(x.form)
                slots.append(x.slot)
            elif kind in NUMBERS:
                key.append(kind)
                data.append(x)
            elif isinstance(x, Tensor):
                if source := self.sources.get(id(x)) or self._admit(g, x):
                    if not source.is_still(x):
                        self.run()
                        raise Unsupported
                    key.append(source.form)
                    slots.append(source.slot)
                else:
                    key += Tensor, x.data.shape, x.data.dtype
                    data.append(x.data)
            elif kind is np.ndarray and x.dtype.kind in "fiub":
                key += kind, x.shape, x.dtype
                data.append(x)
            elif kind is list and x and type(x[0]) is not Pending and is_numbers(x):
                key += is_numbers, len(x), np.asarray(x).dtype
                data.append(x)
            elif kind is list or kind is tuple:
                key += kind, len(x)
                self.describe(g, x, key, slots, data)
            elif kind is slice and {type(x.start), type(x.stop), type(x.step)} <= _BOUNDS:
                key.append((x.start, x.stop, x.step))
            elif isinstance(x, _SETTINGS):
                key.append((x,))
            else:
                raise Unsupported

    def _admit(self, g: Graph, x: Tensor) -> _Source | None:
        """Give a slot to a tensor from outside, unless it is a small constant."""
        data = x.data
        if type(data) is not np.ndarray or data.dtype not in (FLOAT32, FLOAT64):
            raise Unsupported
        wanted = validation.is_result_of(g, x) or validation.admit(g, x)
        wanted = wanted and x.requires_grad and g.recording
        if not wanted and data.size <= _SMALL and not (x.is_leaf and x.requires_grad):
            return None
        facts = wanted, True, isinstance(x, SparseTensor), padding_row(x)
        self.slots.append(None)
        form = self.book.form(data.shape, data.dtype, *facts)
        source = self.sources[id(x)] = _Source(x, form, len(self.slots) - 1)
        return source

    def run(self) -> None:
        """Compute the values, once. If that is refused, it will be again."""
        self.most = -1
        with self._lock:
            if self.words:
                self._run()

    def _run(self) -> None:
        sources = {source.slot: source.tensor for source in self.sources.values()}
        arrays = {source.slot: source.unchanged_data() for source in self.sources.values()}
        batch = Batch(self.words, bytes(self.pool), arrays, len(self.slots))
        held = {y.slot: y for one in self.slots if one and (y := one()) is not None}
        held = batch.marked("maker", held)  # which all have, unless Ctrl-C cut a call short
        values = batch.views("value", {slot: y.form for slot, y in held.items()})
        fields = [
            (y, value.copy(), y.form.wanted, self.names.get(slot), self.origin)
            for (slot, y), value in zip(held.items(), values, strict=True)
        ]
        run, count = Run(batch, self.book, sources, held, self.names), len(self._entries)
        is_wanted = any(source.form.wanted for source in self.sources.values())

        def publish() -> None:
            self._entries[count:] = [("lazy", (*sources.values(),), run.outputs, run)] * is_wanted
            for one in fields:
                Pending.become(*one)
            self.words = []

        interrupts.complete(publish)
