"""Taking the latest entries off a tape, so that a checkpoint can let go of them or replay them."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from numpy import ndarray, sctypeDict

from tape.callers import is_built_in
from tape.core import gradients, long_sums, validation
from tape.core.arrays import FLOAT32
from tape.core.engine import Tape, Tensor, Tensors
from tape.core.lending import fingerprint
from tape.core.writes import Backward
from tape.kernels import Array
from tape.tracing import Traced, Untraceable

_SETTINGS, _EMPTY = {bool, int, float, slice, *sctypeDict.values()}, CellType()
_DEPTH = 8  # of closures and tuples inside each other, to which settings are looked for

# The commonest ops whose tensors say all, so that no time is spent on their closures.
_NO_SETTINGS = {"add", "sub", "mul", "matmul", "linear", "split", "tanh", "sigmoid", "relu"}


def can_cut(tape: Tape) -> bool:
    """Whether it keeps entries, and nobody else sees or holds them."""
    is_watched = tape.watcher is not None and tape.watcher.inspects
    return tape.recording and not is_watched and type(tape).record is Tape.record


class Stretch:
    """The entries that a tape gets inside `cutting`, which are then no longer on it.

    `outputs` are their results, and `inputs` the other tensors that they read, each in order.
    `digest` fills `holders` with the lists, dicts and objects in users' closures.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape, self.holders = tape, list[object]()
        self.entries: list[tuple[str, Sequence[Tensor], Sequence[Tensor], Any]] = []

    @contextlib.contextmanager
    def cutting(self) -> Iterator[None]:
        tape = self._tape
        repeatably = tape.watcher.repeatably if tape.watcher else contextlib.nullcontext
        with repeatably():
            start, notes = len(tape._entries), tape._writes.notes()
            self._notes = [(table, len(table)) for table in notes]
            yield
        validation.require_unwritten(tape, tape._writes.found(after=self._notes[0][1]))
        self.entries[:], tape._entries[start:] = tape._entries[start:], []
        self._used = list(chain.from_iterable([entry[1] for entry in self.entries]))
        self.outputs = list(chain.from_iterable([entry[2] for entry in self.entries]))
        made = set(self.outputs)
        self.inputs = [x for x in dict.fromkeys(self._used) if x not in made]

    def digest(self) -> int:
        """Of its ops and their settings. A lazy graph's entry holds many, and their constants."""
        names = [entry[0] for entry in self.entries]
        closures = [entry[3] for entry in self.entries if entry[0] not in _NO_SETTINGS]
        names += settings(closures, self.holders)
        if self._tape.watcher is not None:
            names += [entry[3].digest() for entry in self.entries if hasattr(entry[3], "digest")]
        return hash((len(self.inputs), len(self.outputs), *names))

    def backward(self, seeds: Sequence[tuple[Tensor, Array]]) -> None:
        """Run the closures. Nothing is left waiting that would keep their arrays alive.

        A tensor that many of them use gets one share, their sum, so that long sums stay exact.
        """
        uses = Counter(self._used)
        often = [x for x in self.inputs if uses[x] > max(x.size // 256, 1) and x.dtype == FLOAT32]
        with long_sums.apart([x for x in often if x.requires_grad]):
            for y, dy in seeds:
                y.accumulate(dy)
            for _, _, outputs, backward in long_sums.last_to_first(self.entries):
                if dys := gradients.arrived(outputs):
                    backward(*dys)
        gradients.add_waiting_products()

    def release(self) -> None:
        """Let go of all its tensors, and have the tape forget those that nobody else holds."""
        self.entries, self.inputs, self.outputs, self._used = [], [], [], []
        notes = [
            _weakly_popped(table) for table, count in self._notes for _ in range(len(table) - count)
        ]
        for table, reference, note in reversed(notes):
            if (x := reference()) is not None:
                table[x] = note


def settings(things: list[Any], holders: list[object]) -> list[Any]:
    """The numbers, ids and masks in closures. Such may steer a gradient, and yet move no value.

    An index into a table of zeros does, and so does the factor of an op that scales its gradient.
    A user's list, dict or object may be a log, and goes into `holders` instead.
    """
    found: list[Any] = []
    for _ in range(_DEPTH):
        inside: list[Any] = []
        for x in things:
            if (kind := type(x)) in _SETTINGS:
                found.append(repr(x))  # NaN is not equal to itself, and -1 has the hash of -2
            elif kind is ndarray:  # but for ids and masks, it may be scratch space
                found.append(fingerprint(x) if x.dtype.kind in "ib" else x.shape)
            elif issubclass(kind, tuple) or kind is list:
                inside += x
            elif kind is Traced:  # of a transform inside the stretch
                with contextlib.suppress(Untraceable):
                    inside.append(x.value)
            elif kind is FunctionType:
                held = [cell.cell_contents for cell in x.__closure__ or () if cell != _EMPTY]
                if not is_built_in(x):  # in which any array may be a factor
                    found += [fingerprint(one) for one in held if type(one) is ndarray]
                    holders += [one for one in held if items_of(one) is not None]
                    held = [one for one in held if type(one) is not list]
                inside += held
                inside.append(x.__defaults__)
            elif kind is MethodType and not is_built_in(x):
                holders.append(x.__self__)
        things = inside
    return found


def items_of(x: Any) -> list[Any] | None:
    """What a list, a dict or a user's object holds. None is for all else."""
    if issubclass(kind := type(x), list | dict):
        return [*(x.values() if isinstance(x, dict) else x)]
    is_object = not (is_built_in(kind) or issubclass(kind, type | FunctionType | ModuleType))
    return [*vars(x).values()] if is_object and hasattr(x, "__dict__") else None


def _weakly_popped(table: dict[Tensor, Any]) -> tuple[dict[Tensor, Any], weakref.ref[Tensor], Any]:
    x, note = table.popitem()
    return table, weakref.ref(x), note


def enter(tape: Tape, name: str, inputs: Tensors, outputs: Tensors, backward: Backward) -> None:
    """`tape.record`, for results that are tensors already."""
    validation.check_inputs(tape, name, inputs, backward)
    tape._entries.append((name, inputs, outputs, backward))
