"""Some places in Python's memory and what each held: to see a change quickly, and to undo it."""

import functools
import sys
import textwrap
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tape.core import Tape, Tensor
from tape.core.fields import attributes
from tape.state.places import CONTAINERS, Attribute, Contents, Label, Place, Values
from tape.state.references import parts

_DEPTH = 6  # references that `keep` follows from a closure
_UNLABELLED = Label()
_compiled = functools.lru_cache(64)(compile)


class Snapshot:
    def __init__(self) -> None:
        self.places: dict[tuple[type, int, str], Place] = {}  # by kind, owner's id and name
        self.renewals = 0  # how often a place was found to hold another thing that is as good
        self._kept: dict[int, object] = {}
        self._is_same: Callable[[], bool] | None = None

    def note(
        self, kind: type[Place], owner: object, name: str = "", label: Label = _UNLABELLED
    ) -> Any:
        """Note a place, unless that has been done. Returns what it held at first."""
        if (key := (kind, id(owner), name)) not in self.places:
            self.places[key], self._is_same = kind(owner, name, label), None
        return self.places[key].before

    def holds(self) -> bool:
        """Whether nothing has changed."""
        try:
            return (self._is_same or self._spelled_out())() or not any(self.changes())
        except (AttributeError, KeyError, ValueError):  # something has been deleted or added
            return False

    def _spelled_out(self) -> Callable[[], bool]:
        """A function that asks of each place whether it holds the very same objects.

        A compiled call may take only microseconds, and a loop over the places would take five times
        as long as this. No text of a user's is in it, but for attributes' names.
        """
        objects: dict[str, Any] = {}

        def named(x: object) -> str:
            objects[name := f"x{len(objects)}"] = x
            return name

        body = "\n".join([*[place.source(named) for place in self._in_order()], "return True"])
        exec(_compiled(f"def f():\n{textwrap.indent(body, ' ')}", "<guard>", "exec"), objects)
        is_same: Callable[[], bool] = objects.pop("f")
        self._is_same = is_same
        return is_same

    def _in_order(self) -> list[Place]:
        """Variables, then containers, then arrays: from the quickest to check to the slowest."""
        return sorted(self.places.values(), key=lambda x: (type(x) is Values, not x.name))

    def changes(self) -> Iterator[Place]:
        """Whatever is as good as before is no change, and is taken over."""
        for place in self._in_order():
            if place.is_same():
                continue
            if place.is_as_good(now := place.read()):
                place.before, self._is_same = now, None
                self.renewals += 1
            else:
                yield place

    def _arrays(self) -> list[Values]:
        return [place for place in self.places.values() if type(place) is Values]

    def changed_arrays(self) -> list[Values]:
        return [place for place in self._arrays() if not place.is_same()]

    def cost(self) -> float:
        """About how many microseconds `holds` takes."""
        items = sum(len(x.before) for x in self.places.values() if isinstance(x, Contents))
        size: int = sum(place.owner.nbytes for place in self._arrays())
        return len(self.places) / 80 + items / 40 + size / 20_000

    def seal(self) -> None:
        """Let go of what only `restore` needs."""
        for place in self._arrays():
            place.copy = None

    def restore(self, is_wanted: Callable[[Place], bool] = bool) -> None:
        """Put back what has changed. Where places overlap, the one that was noted first wins."""
        for place in reversed(self._in_order()):
            if not place.is_same() and is_wanted(place):
                place.restore()

    def keep(
        self, thing: object, depth: int = _DEPTH, is_wanted: Callable[[object], bool] | None = None
    ) -> None:
        """Note `thing` and all that it refers to, so as to restore it after a closure has run."""
        depth = _DEPTH if isinstance(thing, Tensor) else depth
        if depth and id(thing) not in self._kept and (is_wanted is None or is_wanted(thing)):
            self._kept[id(thing)] = thing
            for part in self._kept_parts(thing):
                self.keep(part, depth - 1, is_wanted)

    def kept(self) -> list[object]:
        return list(self._kept.values())

    def _kept_parts(self, thing: Any) -> Iterable[object]:
        kind = type(thing)
        package = str(getattr(thing, "__module__", kind.__module__)).partition(".")[0]
        if issubclass(kind, np.ndarray):
            self.note(Values, thing)
        elif issubclass(kind, CONTAINERS):
            return [*self.note(Contents, thing)]
        elif kind is types.CellType:
            return [self.note(Attribute, thing, "cell_contents")]
        elif kind is np.random.Generator:
            self.note(Attribute, thing.bit_generator, "state")
        elif issubclass(kind, Tensor):  # closures do not write to its values
            found = [self.note(Attribute, thing, name) for name in attributes(thing)]
            return [x for x in found if not isinstance(x, np.ndarray)]
        elif kind is types.FunctionType:
            named = map(thing.__globals__.get, thing.__code__.co_names)
            return [] if package == "tape" else [*parts(thing), *named]
        elif found := list(parts(thing)):
            return found
        elif kind is types.SimpleNamespace or not (
            package in ("numba", *sys.stdlib_module_names)  # whose locks and caches are left alone
            or issubclass(kind, Tape | type | types.ModuleType)
        ):
            return [getattr(thing, "__dict__", None)]
        return []
