"""Running closures for a look, and then putting back all that they changed.

Besides gradients, that is whatever a user's closure keeps. Many work in place on an array saved
by the forward pass (`probabilities[labels] -= 1`), and would be wrong the second time they ran.
"""

import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tape.core import Tape, Tensor, gradients
from tape.kernels import Array
from tape.viewing.debugging import bare_closure
from tape.viewing.frames import is_ours

_DEPTH = 6  # references followed from a closure


def attributes(x: Tensor) -> dict[str, Any]:
    """All that a tensor holds, whatever its class."""
    slots = [name for kind in type(x).__mro__ for name in vars(kind).get("__slots__", ())]
    found = {name: getattr(x, name) for name in slots if name[:2] != "__" and hasattr(x, name)}
    return found | getattr(x, "__dict__", {})


def set_attributes(thing: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(thing, name, value)


class Snapshot:
    """The state of some objects, and of what they refer to."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._seen: dict[int, object] = {}
        self._arrays: list[tuple[Array, Array]] = []
        self._undo: list[Callable[[], object]] = []

    def keep(self, thing: Any, depth: int = _DEPTH) -> None:
        if isinstance(thing, Tensor):
            depth = _DEPTH
        if depth == 0 or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        for part in self._remember(thing):
            self.keep(part, depth - 1)

    def arrays_changed(self) -> bool:
        return any(array.tobytes() != saved.tobytes() for array, saved in self._arrays)

    def restore(self) -> None:
        for array, saved in self._arrays:
            if array.tobytes() != saved.tobytes():
                array[...] = saved
        for undo in self._undo:
            undo()

    def _remember(self, thing: Any) -> list[Any]:
        """Note how to restore one object, and return its parts."""
        if isinstance(thing, np.ndarray):
            if thing.flags.writeable:
                self._arrays.append((thing, thing.copy()))
        elif isinstance(thing, tuple):
            return list(thing)
        elif isinstance(thing, list):
            self._undo.append(functools.partial(operator.setitem, thing, slice(None), list(thing)))
            return list(thing)
        elif isinstance(thing, dict):
            self._undo.append(functools.partial(_refill, thing, dict(thing)))
            return list(thing.values())
        elif isinstance(thing, np.random.Generator):
            return self._attributes(thing.bit_generator, {"state": thing.bit_generator.state})
        elif isinstance(thing, types.CellType):
            with contextlib.suppress(ValueError):  # an empty cell
                return self._attributes(thing, {"cell_contents": thing.cell_contents})
        elif isinstance(thing, types.FunctionType):
            return [] if is_ours(thing.__module__) else _parts_of_function(thing)
        elif isinstance(thing, types.MethodType):
            return [thing.__func__, thing.__self__]
        elif isinstance(thing, functools.partial):
            return [thing.func, *thing.args, *thing.keywords.values()]
        elif isinstance(thing, Tensor):
            self.tensors.append(thing)
            parts = self._attributes(thing, attributes(thing))
            # Closures do not write to its values, and its gradient's array is set aside.
            return [x for x in parts if x is not thing.data and x is not gradients.stored(thing)]
        elif not isinstance(thing, Tape | type | types.ModuleType) and not _is_machinery(thing):
            return [getattr(thing, "__dict__", None)]
        return []

    def _attributes(self, thing: Any, values: dict[str, Any]) -> list[Any]:
        self._undo.append(functools.partial(set_attributes, thing, values))
        return list(values.values())


@contextlib.contextmanager
def restoring(tape: Tape) -> Iterator[Snapshot]:
    """Inside this block the tape's gradients start from nothing. After it, all is as it was."""
    with gradients.lock:
        gradients.settle_all()
        snapshot = Snapshot()
        for entry in tape:
            for thing in (*entry.inputs, *entry.outputs, bare_closure(entry)):
                snapshot.keep(thing)
        try:
            for x in snapshot.tensors:
                gradients.forget(x)
            yield snapshot
        finally:
            gradients.settle_all()
            snapshot.restore()


def _parts_of_function(function: types.FunctionType) -> list[Any]:
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*(function.__closure__ or ()), *defaults, *named]


def _is_machinery(thing: Any) -> bool:
    """Whether this object belongs to Python or Numba. Their locks and caches are left alone."""
    package = str(type(thing).__module__).partition(".")[0]
    is_plain = isinstance(thing, types.SimpleNamespace)
    return not is_plain and (package == "numba" or package in sys.stdlib_module_names)


def _refill(mapping: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key in [key for key in mapping if key not in saved]:
        del mapping[key]
    dict.update(mapping, saved)
