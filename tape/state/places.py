"""The kinds of place in Python's memory that can change: how each is read, compared and written."""

import keyword
import types
from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from tape.core import Tensor
from tape.core.lending import fingerprint

MISSING = object()  # what a variable holds while it does not exist
# The containers that can change.
CONTAINERS: tuple[Any, ...] = OrderedDict, dict, list, set, deque, types.MappingProxyType
_FEW = 64  # items of a container that are compared without a loop
Namer = Callable[[object], str]  # gives an object a name, by which generated code may refer to it


class Label(NamedTuple):
    """For a message: how a function spells a place, and the line that does."""

    path: str = ""
    line: str = ""


class Place:
    """Something that can change, and what it held `before`. A bare one is never the same again."""

    def __init__(self, owner: Any, name: str, label: Label) -> None:
        self.owner, self.name, self.label = owner, name, label
        self.before = self.read()

    def read(self) -> Any:
        return object()

    def is_same(self) -> bool:
        return self.read() is self.before

    def is_as_good(self, now: Any) -> bool:
        """Whether no program could tell this from what it held, but by `is`."""
        return _is_equal(now, self.before)

    def was_empty(self) -> bool:
        """Whether its change has only filled it, as one fills a cache."""
        return self.before is None or self.before is MISSING

    def restore(self) -> None:
        pass

    def source(self, named: Namer) -> str:
        """Python that returns False unless `is_same`. It may also raise, if something is gone."""
        return f"if not {named(self.is_same)}(): return False"


class Attribute(Place):
    """An attribute of an object. A cell's variable is its attribute `cell_contents`."""

    def __init__(self, owner: object, name: str, label: Label) -> None:
        self._key = "cell_contents" if type(owner) is types.CellType else name
        super().__init__(owner, name, label)

    def read(self) -> object:
        try:
            return getattr(self.owner, self._key)
        except (AttributeError, KeyError, ValueError):
            return MISSING

    def is_as_good(self, now: Any) -> bool:
        if self._key == "array" and issubclass(type(self.owner), Tensor):  # its values may change
            is_alike = type(now) is type(self.before) and np.shape(now) == np.shape(self.before)
            return is_alike and now.dtype == self.before.dtype
        return super().is_as_good(now)

    def restore(self) -> None:
        writer: Any = type if isinstance(self.owner, type) else object  # past any `__setattr__`
        if self.before is MISSING:
            writer.__delattr__(self.owner, self._key)
        else:
            writer.__setattr__(self.owner, self._key, self.before)

    def source(self, named: Namer) -> str:
        if self.before is MISSING or not self._key.isidentifier() or keyword.iskeyword(self._key):
            return super().source(named)
        return f"if {named(self.owner)}.{self._key} is not {named(self.before)}: return False"


class Item(Place):
    """A variable in a table, such as a module's globals or an object's `__dict__`."""

    def read(self) -> object:
        return self.owner[self.name] if self.name in self.owner else MISSING  # noqa: SIM401

    def restore(self) -> None:
        if self.before is MISSING:
            del self.owner[self.name]
        else:
            self.owner[self.name] = self.before

    def source(self, named: Namer) -> str:
        return _item_source(self.owner, self, named)


class Member(Attribute):
    """What a class itself defines, and does not inherit."""

    def read(self) -> object:
        return vars(self.owner).get(self.name, MISSING)

    def source(self, named: Namer) -> str:
        return _item_source(vars(self.owner), self, named)


def _item_source(table: object, place: Place, named: Namer) -> str:
    if place.before is MISSING:
        return f"if {named(place.name)} in {named(table)}: return False"
    return f"if {named(table)}[{named(place.name)}] is not {named(place.before)}: return False"


class TypeOfItem(Place):
    """Just the type of a variable in a table, which is not put back."""

    def read(self) -> object:
        return type(self.owner[self.name]) if self.name in self.owner else MISSING

    def was_empty(self) -> bool:
        return True

    def source(self, named: Namer) -> str:
        item = f"{named(self.owner)}[{named(self.name)}]"
        return f"if type({item}) is not {named(self.before)}: return False"


class Contents(Place):
    """The items of one of `CONTAINERS`; of a mapping, its keys and then its values."""

    has_values = True

    def __init__(self, owner: Any, name: str, label: Label) -> None:
        base = self._base = next(base for base in CONTAINERS if issubclass(type(owner), base))
        self._views = [owner]  # which stay up to date
        if hasattr(base, "keys"):
            self._views = [base.keys(owner), base.values(owner)][: 1 + self.has_values]
        super().__init__(owner, name, label)

    def read(self) -> tuple[object, ...]:
        return tuple(chain(*self._views))

    def is_same(self) -> bool:
        count = sum(map(len, self._views))
        return count == len(self.before) and all(map(is_, chain(*self._views), self.before))

    def _halves(self) -> list[tuple[object, ...]]:
        """What each view held."""
        count = len(self.before) // len(self._views)
        return [self.before[:count], self.before[count:]][: len(self._views)]

    def was_empty(self) -> bool:
        """A dict that has only grown did not have what it has now."""
        return type(self.owner) is dict and all(
            len(now) > len(before) and all(map(is_, now, before))
            for now, before in zip(self._views, self._halves(), strict=True)
        )

    def restore(self) -> None:
        base, owner, halves = self._base, self.owner, self._halves()
        if issubclass(base, dict):
            values = halves[1] if self.has_values else list(map(owner.get, halves[0]))
            base.clear(owner)
            for key, value in zip(halves[0], values, strict=True):
                base.__setitem__(owner, key, value)
        elif base is not types.MappingProxyType:  # which nothing is written through
            base.clear(owner)
            (base.update if base is set else base.extend)(owner, self.before)

    def source(self, named: Namer) -> str:
        if len(self.before) > _FEW * len(self._views):
            return super().source(named)
        lines = []
        for view, before in zip(self._views, self._halves(), strict=True):
            items = [f"item{i}" for i in range(len(before))]
            lines.append(f"[{', '.join(items)}] = {named(view)}")
            lines += map("if {} is not {}: return False".format, items, map(named, before))
        return "\n".join(lines)


class Keys(Contents):
    has_values = False


class Values(Place):
    """The entries of an array, by a fingerprint. They can be put back while there is a `copy`."""

    def __init__(self, owner: Any, name: str, label: Label) -> None:
        super().__init__(owner, name, label)
        self.copy = np.array(owner) if owner.flags.writeable else None

    def read(self) -> object:
        return fingerprint(self.owner)

    def is_same(self) -> bool:
        return bool(fingerprint(self.owner) == self.before)

    def restore(self) -> None:
        if self.copy is not None:
            self.owner[...] = self.copy


def _is_equal(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_is_equal, a, b))
    if type(a) is float or issubclass(type(a), np.number):
        return np.asarray(a).tobytes() == np.asarray(b).tobytes()  # −0 is not 0
    return type(a) in (int, str) and a == b
