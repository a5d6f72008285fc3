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
from tape.viewing.debugging import bare_closure, is_ours

_DEPTH = 6  # references followed from a closure


class Checkpoint:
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
            return self._attributes(thing.bit_generator, ["state"])
        elif isinstance(thing, types.CellType):
            with contextlib.suppress(ValueError):  # an empty cell
                return self._attributes(thing, ["cell_contents"])
        elif isinstance(thing, types.FunctionType):
            return [] if is_ours(thing.__module__) else _parts_of_function(thing)
        elif isinstance(thing, types.MethodType):
            return [thing.__func__, thing.__self__]
        elif isinstance(thing, functools.partial):
            return [thing.func, *thing.args, *thing.keywords.values()]
        elif isinstance(thing, Tensor):
            slots = [
                name for kind in type(thing).__mro__ for name in getattr(kind, "__slots__", ())
            ]
            names = {*slots, *getattr(thing, "__dict__", ())} - {"__weakref__", "data"}
            parts = self._attributes(thing, sorted(names))
            self.tensors.append(thing)
            return [
                part for part in parts if part is not gradients.stored(thing)
            ]  # that one is set aside
        elif not isinstance(thing, Tape | type | types.ModuleType) and not _is_machinery(thing):
            return [getattr(thing, "__dict__", None)]
        return []

    def _attributes(self, thing: Any, names: list[str]) -> list[Any]:
        values = {name: getattr(thing, name) for name in names if hasattr(thing, name)}
        self._undo += [functools.partial(setattr, thing, *pair) for pair in values.items()]
        return list(values.values())


@contextlib.contextmanager
def borrowed(tape: Tape) -> Iterator[Checkpoint]:
    """Inside this block the tape's gradients start from nothing. After it, all is as it was."""
    with gradients.lock:
        gradients.settle_all()
        checkpoint = Checkpoint()
        for entry in tape:
            for thing in (*entry.inputs, *entry.outputs, bare_closure(entry)):
                checkpoint.keep(thing)
        try:
            for x in checkpoint.tensors:
                gradients.forget(x)
            yield checkpoint
        finally:
            gradients.settle_all()
            checkpoint.restore()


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
