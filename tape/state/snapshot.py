"""Some places in Python's memory and what each held: to see a change quickly, and to undo it."""

import functools
import keyword
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from itertools import chain
from operator import contains, eq, getitem, is_
from typing import Any

import numpy as np

from tape.core import Tape, Tensor
from tape.core.fields import attributes
from tape.core.lending import fingerprint
from tape.state.references import EMPTY_CELL, parts

MISSING: Any = object()
CONTAINERS = OrderedDict, dict, list, set, deque, types.MappingProxyType  # that can change
_DEPTH = 6  # references that `keep` follows from a closure
_FEW = 64  # items of a container that are compared without a loop
_SPELLINGS: dict[Any, str] = {getitem: "{0}[{1}]", contains: "({1} in {0})"}
_Reader = Callable[[Any, Any], Any]


def _type_of_item(table: Any, key: Any) -> type:
    return type(table[key])


class Snapshot:
    """Each method notes one place, unless it has already, and returns what that held at first.

    A `label` is what `change` gives for that place.
    """

    def __init__(self) -> None:
        self.labels: dict[Any, Any] = {}  # by a place's key: its owner's id, and its name
        self._facts: dict[Any, list[Any]] = {}  # a reader, what it takes, and what it gave
        self._contents: dict[Any, tuple[Any, list[Any], list[list[Any]]]] = {}  # live views; copies
        self._arrays: dict[Any, tuple[Any, Any]] = {}  # with a fingerprint
        self._copies: dict[Any, Any] = {}
        self._kept: dict[int, Any] = {}
        self._is_same: Any = None
        self.renewals = 0  # how often a tensor was found to have another array of the same form

    def _note(self, key: Any, label: Any, read: _Reader, owner: Any, argument: Any) -> Any:
        if key not in self._facts:
            self._facts[key] = [read, owner, argument, read(owner, argument)]
            self.labels[key], self._is_same = label, None
        read, _, _, value = self._facts[key]
        return value if read is getattr or read is getitem else MISSING

    def attribute(self, owner: Any, name: str, label: Any = None) -> Any:
        read = getattr if hasattr(owner, name) else hasattr
        return self._note((id(owner), name), label, read, owner, name)

    def item(self, table: Any, key: str, label: Any = None) -> Any:
        return self._note(
            (id(table), key), label, getitem if key in table else contains, table, key
        )

    def member(self, kind: type, name: str, label: Any = None) -> Any:
        """What a class itself defines. It can be put back only through the class."""
        self._kept[id(kind)], table = kind, vars(kind)
        return self._note(
            (id(kind), name), label, getitem if name in table else contains, table, name
        )

    def type_of_item(self, table: Any, key: str, label: Any = None) -> None:
        self._note((id(table), key, type), label, _type_of_item, table, key)

    def cell(self, cell: types.CellType, name: str = "", label: Any = None) -> Any:
        fact = (eq, cell, EMPTY_CELL) if cell == EMPTY_CELL else (getattr, cell, "cell_contents")
        return self._note((id(cell), name), label, *fact)

    def contents(self, container: Any, label: Any = None, keys_only: bool = False) -> list[Any]:
        """The items of one of `CONTAINERS`; of a mapping, its keys and then its values."""
        if (key := (id(container), keys_only)) not in self._contents:
            base: Any = _base(container)
            views = [container]
            if hasattr(base, "keys"):
                views = [base.keys(container), base.values(container)][: 2 - keys_only]
            self._contents[key] = container, views, list(map(list, views))
            self.labels[key], self._is_same = label, None
        return list(chain(*self._contents[key][2]))

    def array(self, x: Any, label: Any = None) -> None:
        if (key := (id(x),)) not in self._arrays:
            self._arrays[key], self.labels[key] = (x, fingerprint(x)), label
            if x.flags.writeable:
                self._copies[key] = np.array(x)

    def cost(self) -> float:
        """About how many microseconds `holds` takes."""
        items = sum(len(one) for _, _, copies in self._contents.values() for one in copies)
        size = sum(x.nbytes for x, _ in self._arrays.values())
        return float(len(self._facts) / 80 + items / 40 + size / 20_000)

    def holds(self) -> bool:
        """Whether nothing has changed."""
        try:
            if not (self._is_same or self._spelled_out())():
                return self.change() is None
        except (AttributeError, KeyError, ValueError):  # something has been deleted or added
            return False
        return not self._arrays or not self.changed_arrays()

    def _spelled_out(self) -> Callable[[], bool]:
        """A function that asks of each place whether it holds the very same object.

        A compiled call may take only microseconds, and a loop over the places would take five times
        as long as this one expression. No text of a user's is in it, but for attributes' names.
        """
        objects: dict[str, Any] = {"is_": is_}

        def name(x: Any) -> str:
            objects[text := f"x{len(objects)}"] = x
            return text

        lines, tests = [], ["True"]
        for read, owner, argument, before in self._facts.values():
            if read is getattr and argument.isidentifier() and not keyword.iskeyword(argument):
                now = f"{name(owner)}.{argument}"
            else:
                now = _SPELLINGS.get(read, "{2}({0}, {1})").format(
                    *map(name, (owner, argument, read))
                )
            tests.append(f"{now} is {name(before)}")
        for _, views, copies in self._contents.values():
            for view, copy in zip(map(name, views), copies, strict=True):
                if len(copy) > _FEW:
                    tests += [f"len({view}) == {len(copy)}", f"all(map(is_, {view}, {name(copy)}))"]
                else:
                    lines.append(f"[{', '.join(f'{view}_{i}' for i in range(len(copy)))}] = {view}")
                    tests += [f"{view}_{i} is {name(x)}" for i, x in enumerate(copy)]
        exec(_compiled(f"def f(): {'; '.join([*lines, 'return ' + ' and '.join(tests)])}"), objects)
        self._is_same = objects.pop("f")
        return self._is_same  # type: ignore[no-any-return]

    def change(self) -> Any:
        """The key of a place that has changed, or None."""
        return next(self.changes(), None)

    def changes(self) -> Iterator[Any]:
        """Whatever is as good as before is no change, and is taken over."""
        for key, fact in self._facts.items():
            read, owner, argument, before = fact
            try:
                now = read(owner, argument)
            except (AttributeError, KeyError, ValueError):
                now = MISSING
            if now is not before:
                is_values = argument == "array" and issubclass(type(owner), Tensor)
                if (_is_alike if is_values else _is_equal)(now, before):
                    fact[3], self._is_same = now, None
                    self.renewals += is_values
                else:
                    yield key
        for key, (_, views, copies) in self._contents.items():
            for view, copy in zip(views, copies, strict=True):
                if len(view) != len(copy) or not all(map(_is_equal, view, copy)):
                    yield key
                elif not all(map(is_, view, copy)):
                    copy[:], self._is_same = view, None
        yield from self.changed_arrays()

    def changed_arrays(self) -> list[Any]:
        return [key for key, (x, before) in self._arrays.items() if fingerprint(x) != before]

    def name(self, key: Any) -> str:
        """Of the attribute or the variable at a key. The contents of anything have none."""
        return key[1] if key in self._facts else ""

    def before_and_now(self, key: Any) -> tuple[Any, Any]:
        """Of a place that has changed. A dict that has only grown was missing what it now has."""
        if key in self._facts:
            read, owner, name, before = self._facts[key]
            now = owner.get(name) if read in (getitem, contains) else getattr(owner, name, None)
            return before if read in (getattr, getitem) else MISSING, now
        container, views, copies = self._contents.get(key, (key, [], []))
        pairs = zip(views, copies, strict=True)
        has_grown = type(container) is dict and all(
            len(now) > len(before) and all(map(is_, now, before)) for now, before in pairs
        )
        return MISSING if has_grown else key, container

    def spoil(self, label: Any) -> None:
        """Make it never hold again."""
        self._note((None, "", None), label, _type_of_item, table := {"": 0}, "")
        table.clear()

    def seal(self) -> None:
        """Let go of what only `restore` needs."""
        self._copies.clear()

    def restore(self, is_wanted: Callable[[Any], bool] = bool) -> None:
        """Put back what has changed. A place may have been noted twice: the first time wins."""
        for key in filter(is_wanted, self.changed_arrays()):
            if key in self._copies:
                self._arrays[key][0][...] = self._copies[key]
        for key, (container, views, copies) in self._contents.items():
            pairs = zip(views, copies, strict=True)
            if any(len(a) != len(b) or not all(map(is_, a, b)) for a, b in pairs) and is_wanted(
                key
            ):
                _refill(container, *copies)
        for key, (read, owner, argument, before) in reversed(self._facts.items()):
            is_changed = read is not _type_of_item and not _is_still(read, owner, argument, before)
            if is_changed and is_wanted(key):
                name = "cell_contents" if read is eq else argument
                value = before if read is getattr or read is getitem else MISSING
                _put(self._kept.get(key[0], owner), name, value)

    def keep(self, thing: Any, depth: int = _DEPTH, is_wanted: Any = None) -> None:
        """Note `thing` and all that it refers to, so as to restore it after a closure has run."""
        depth = _DEPTH if isinstance(thing, Tensor) else depth
        if depth and id(thing) not in self._kept and (is_wanted is None or is_wanted(thing)):
            self._kept[id(thing)] = thing
            for part in self._kept_parts(thing):
                self.keep(part, depth - 1, is_wanted)

    def kept(self) -> list[Any]:
        return list(self._kept.values())

    def _kept_parts(self, thing: Any) -> list[Any]:
        kind = type(thing)
        package = str(getattr(thing, "__module__", kind.__module__)).partition(".")[0]
        if issubclass(kind, np.ndarray):
            self.array(thing)
        elif issubclass(kind, CONTAINERS):
            return self.contents(thing)
        elif kind is types.CellType:
            return [self.cell(thing)]
        elif kind is np.random.Generator:
            self.attribute(thing.bit_generator, "state")
        elif issubclass(kind, Tensor):  # closures do not write to its values
            found = [self.attribute(thing, name) for name in attributes(thing)]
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


@functools.lru_cache(64)
def _compiled(source: str) -> types.CodeType:
    return compile(source, "<guard>", "exec")


def _base(container: Any) -> type:
    return next(base for base in CONTAINERS if issubclass(type(container), base))


def _is_equal(a: Any, b: Any) -> bool:
    """Whether no program could tell them apart, but by `is`."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_is_equal, a, b))
    if type(a) is float or issubclass(type(a), np.number):
        return np.asarray(a).tobytes() == np.asarray(b).tobytes()  # −0 is not 0
    return type(a) in (int, str) and a == b


def _is_alike(a: Any, b: Any) -> bool:
    return type(a) is type(b) and np.shape(a) == np.shape(b) and a.dtype == b.dtype


def _is_still(read: _Reader, owner: Any, argument: Any, before: Any) -> bool:
    try:
        return read(owner, argument) is before
    except (AttributeError, KeyError, ValueError):
        return False


def _put(owner: Any, name: str, value: Any) -> None:
    if type(owner) is not dict and not issubclass(type(owner), dict):
        writer: Any = type if isinstance(owner, type) else object  # past any `__setattr__`
        writer.__delattr__(owner, name) if value is MISSING else writer.__setattr__(
            owner, name, value
        )
    elif value is MISSING:
        del owner[name]
    else:
        owner[name] = value


def _refill(container: Any, first: list[Any], values: list[Any] | None = None) -> None:
    base: Any = _base(container)
    if base is types.MappingProxyType:  # which nothing is written through
        return
    if issubclass(base, dict):
        values = [container.get(key) for key in first] if values is None else values
        base.clear(container)
        for key, value in zip(first, values, strict=True):
            base.__setitem__(container, key, value)
    else:
        base.clear(container)
        (base.update if base is set else base.extend)(container, first)
