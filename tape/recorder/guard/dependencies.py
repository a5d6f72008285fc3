"""All that a function can get at, and the state of it, noted as the function names it."""

import contextlib
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tape.core import Tape, Tensor
from tape.recorder.guard import purity
from tape.recorder.refusal import DRAW_WITH_OPS, MOVE_IT_OUT
from tape.state import places
from tape.state.places import CONTAINERS, MISSING, Attribute, Contents, Item
from tape.state.references import parts
from tape.state.snapshot import Snapshot
from tape.tracing import Traced

# What a tensor has besides its shape and its `.data`. A plan reads none of it anew.
_UNSEEN = {"array", "grad", "has_grad", "zero_grad", "grad_buffer"}
_UNSEEN |= {"accumulate", "accumulate_product", "strided"}
_NO_ATTRIBUTES: dict[str, object] = {}
_Home = tuple[type, str] | None  # of a special method: its class, and its name there


class Dependencies:
    """Notes places in `state`, each labelled with its path and with the `line` that is being read.

    A path is how the function spells a thing. `refuse(did, cure)` must raise.
    """

    def __init__(
        self, state: Snapshot, refuse: Callable[[str, str], NoReturn], graph_type: type[Tape],
        runs_once: bool,
    ) -> None:  # fmt: skip
        self.state, self.line, self.refuse, self._graph_type = state, "", refuse, graph_type
        self.runs_once = runs_once  # so that it does not matter what a cache will hold later
        self.things: dict[int, object] = {}  # by id
        self.paths: dict[int, str] = {}  # of those that have attributes
        self.functions: dict[int, dict[types.FunctionType, _Home]] = {}  # by their code's id
        self.reflects = False  # whether any attribute of any object may be read
        self.asks_kinds = False  # in a way that the stand-in for a number would answer wrongly
        self.catches = False
        self._visited: set[tuple[int, bool]] = set()
        self._unplaced: set[str] = set()  # attributes that were read of we know not what
        self._is_late = False

    def start_again(self, state: Snapshot) -> None:
        """For the closures: whatever they name is noted anew."""
        self.state, self._visited, self._is_late = state, set(), True

    def allow(self, thing: object) -> None:
        """Let the function name this, unwatched: the graph that it records on."""
        self._visited.add((id(thing), False))

    def note(self, kind: type[places.Place], owner: object, name: str, path: str) -> Any:
        return self.state.note(kind, owner, name, places.Label(path, self.line))

    # Attributes

    def chain(
        self, value: object, attributes: Sequence[str], path: str, is_ours: bool = False
    ) -> object:
        """Follow `value.a.b` for as long as no code need run to know what it is. Returns that."""
        for at, name in enumerate(attributes):
            kind = type(value)
            if name in purity.IMPURE_METHODS or self._is_beyond_undoing(value, name):
                self.refuse(f"uses `{path}.{name}`", MOVE_IT_OUT)
            if value is MISSING:
                for name in () if is_ours else attributes[at:]:
                    self._read_of_anything(name)
                break
            if issubclass(kind, Tape):  # an op may have been replaced
                self.attribute(self._graph_type, name, path)
            if purity.is_constant(kind) or issubclass(kind, Tape | Traced | np.ndarray):
                return MISSING
            value = self.attribute(value, name, path, escapes=at == len(attributes) - 1)
            path = f"{path}.{name}"
        if is_ours:  # our layers and transforms would draw from it
            self._require_no_generator(value, path)
        return value

    def _is_beyond_undoing(self, x: Any, name: str) -> bool:
        if issubclass(type(x), type):
            return issubclass(x, Tensor) and name in _UNSEEN
        is_gradient = issubclass(type(x), Tensor) and name in _UNSEEN
        return id(x) in self.things and (is_gradient or (type(x) is set and name == "pop"))

    def _require_no_generator(self, x: object, path: str) -> None:
        if issubclass(type(x), purity.GENERATORS) and id(x) in self.things:
            self.refuse(f"draws from `{path}`", DRAW_WITH_OPS)

    def attribute(self, owner: Any, name: str, path: str, escapes: bool = True) -> object:
        """Note all that `owner.name` depends on. Returns its value, if that is plain to see."""
        kind, is_reached = type(owner), id(owner) in self.things
        if hasattr(kind, name):
            self._require_no_generator(owner, path)
        path = f"{path}.{name}"
        if issubclass(kind, types.ModuleType):
            value = getattr(owner, name, MISSING)  # which may import it
            if not purity.is_pure_module(owner.__name__):
                self.note(Item, vars(owner), name, path)
            self.add(value, path, escapes=escapes)
            return value
        if name == "__dict__":
            self.reflect()
        if issubclass(kind, Tensor) and hasattr(Tensor, name):
            if is_reached and name == "name":
                self.note(Attribute, owner, name, path)
            return None
        is_class = issubclass(kind, type)
        table = _NO_ATTRIBUTES if is_class else attributes_of(owner)
        bases = [*(owner.__mro__ if is_class else ()), *kind.__mro__]
        members = [vars(base)[name] for base in bases if name in vars(base)]
        for base in bases if members or name not in table else ():
            if not purity.is_compiled(base):
                self.add(self.note(places.Member, base, name, path), path, escapes=escapes)
                if name in vars(base) and purity.is_fixed(base):  # it calls no user's `super`
                    break
        if is_reached and members and type(members[0]) is types.MemberDescriptorType:  # a slot
            self.add(self.note(Attribute, owner, name, path), path)
        elif is_reached and not is_class:
            self.add(self.note(Item, table, name, path), path, escapes=escapes)
        if members and hasattr(type(members[0]), "__get__"):
            return MISSING
        return table.get(name, members[0] if members else MISSING)

    def _read_of_anything(self, name: str) -> None:
        if name == "__dict__":
            self.reflect()
        elif name not in self._unplaced or self._is_late:
            self._unplaced.add(name)
            for key, path in list(self.paths.items()):
                self._unplaced_read(self.things[key], name, path)

    def _unplaced_read(self, owner: object, name: str, path: str) -> None:
        if issubclass(type(owner), Tensor) and name in _UNSEEN:
            if not self._is_late:  # a closure reads its op's stand-ins
                self.refuse(f"uses `.{name}`, perhaps of a tensor", MOVE_IT_OUT)
        elif not issubclass(type(owner), types.ModuleType) or name in vars(owner):
            self.attribute(owner, name, path)

    def reflect(self) -> None:
        if not self.reflects or self._is_late:
            self.reflects = self.asks_kinds = True
            for key, path in list(self.paths.items()):
                self.all_attributes(self.things[key], path)

    def all_attributes(self, owner: Any, path: str, only_tensors: bool = False) -> None:
        """With `only_tensors` they are just searched, as a module searches for its parameters."""
        kind, table = type(owner), attributes_of(owner)
        if issubclass(kind, (Tensor, types.FunctionType)) or purity.is_sealed(owner):
            return
        if not issubclass(kind, type):
            self.note(places.Keys, table, "", f"the attributes of {path}")
        bases = () if only_tensors else owner.__mro__ if issubclass(kind, type) else kind.__mro__
        names = [*table, *[x for base in bases if not purity.is_fixed(base) for x in vars(base)]]
        for name in (name for name in names if not name.startswith(("__", "_abc_"))):
            inner = f"{path}.{name}"
            if not only_tensors:
                self.attribute(owner, name, path)
            elif _may_hold_tensors(table[name]):
                self.add(self.note(Item, table, name, inner), inner, only_tensors)
            else:
                self.note(places.TypeOfItem, table, name, inner)

    # Values

    def add(
        self, thing: object, path: str, only_tensors: bool = False, escapes: bool = True
    ) -> None:
        """Note that the function can get at this. A module `escapes` if it is passed around."""
        waiting = [thing] if escapes or not issubclass(type(thing), types.ModuleType) else []
        while waiting:
            thing = waiting.pop()
            if purity.is_constant(type(thing)) or (id(thing), only_tensors) in self._visited:
                continue
            if not only_tensors or _may_hold_tensors(thing):
                self._visited.add((id(thing), only_tensors))
                self.things[id(thing)] = thing
                found = self._parts(thing, path)
                if found is None and not only_tensors:
                    self._refuse_value(thing, path)
                if found and not _are_constants(found):
                    waiting += found

    def _parts(self, thing: Any, path: str) -> list[object] | None:
        """Note one object's state. Returns what else it gives access to, or None for no telling."""
        kind = type(thing)
        if purity.is_impure(thing) or issubclass(kind, Tape):
            return None
        if purity.reflects(thing):
            self.reflect()
        if kind is np.ndarray or kind is np.memmap:
            self.note(places.Values, thing, "", path)
            return None if thing.dtype.hasobject else []
        if (found := purity.compiled_parts(thing, self.runs_once)) is not None:
            return found
        if kind is types.FunctionType:
            found = self._function(thing)
        elif issubclass(kind, type):
            found = self._class(thing)
        elif issubclass(kind, Tensor):
            for name in "requires_grad", "array":
                self.note(Attribute, thing, name, path)
            found = [kind]
        elif issubclass(kind, (types.ModuleType, *purity.GENERATORS)):
            found = []
        elif purity.is_transparent(kind):
            found = self._instance(thing, path)
        if found is not None:
            self.paths[id(thing)] = path
            for name in list(self._unplaced):
                self._unplaced_read(thing, name, path)
            if self.reflects:
                self.all_attributes(thing, path)
        return found

    def _function(self, function: types.FunctionType, home: _Home = None) -> list[object]:
        """It is read only if it is called."""
        module = str(function.__globals__.get("__name__"))
        if not purity.is_pure_module(module) or module.startswith(purity.READING_ATTRIBUTES):
            self.functions.setdefault(id(function.__code__), {}).setdefault(function, home)
            return []
        return [vars(function).get("__wrapped__")]

    def _class(self, kind: type) -> list[object] | None:
        """Python calls its special methods without naming them."""
        self.asks_kinds |= kind.__module__ == "collections.abc"  # `isinstance` goes by methods
        self.catches |= kind is contextlib.suppress
        found: list[object] = []
        for base in (*kind.__mro__, *type(kind).__mro__):
            for name, member in () if purity.is_compiled(base) else vars(base).items():
                if name.startswith("__") and type(member) is types.FunctionType:
                    found += self._function(member, (base, name))
                elif name.startswith("__") and hasattr(type(member), "__get__"):
                    found.append(member)
        return found if purity.is_pure_class(kind) else None

    def _instance(self, thing: Any, path: str) -> list[object]:
        kind, table = type(thing), attributes_of(thing)
        found: list[object] = [kind, *(thing if issubclass(kind, frozenset) else ())]
        if issubclass(kind, CONTAINERS):
            found += self.note(Contents, thing, "", path)
            found += [thing.default_factory] if hasattr(kind, "default_factory") else []
        elif issubclass(kind, tuple) or not hasattr(kind, "values"):
            found += parts(thing)
        if purity.is_machinery(kind):
            found.append(table.get("__wrapped__"))  # as a compiled function has
        elif not purity.is_fixed(kind) or kind.__module__.startswith("tape."):
            for name in ("__class__", "__dict__")[: 1 + (table is not _NO_ATTRIBUTES)]:
                self.note(Attribute, thing, name, path)
            if callable(thing) and not purity.is_fixed(kind):
                self.attribute(kind, "__call__", path)
        elif kind is not types.SimpleNamespace and table:  # its code is not followed
            found += self.note(Contents, table, "", path)
        return found

    def _refuse_value(self, thing: object, path: str) -> NoReturn:
        if thing is type:
            cure = "Ask `isinstance`, as a recording runs on stand-ins of other types"
            self.refuse("asks for a `type`", cure)
        what = f"`{path}`" if callable(thing) else f"a {type(thing).__name__}, through `{path}`"
        self.refuse(f"uses {what}, which may have an effect or give something new", MOVE_IT_OUT)


def attributes_of(owner: object) -> Mapping[str, object]:
    """An object's `__dict__`, without running any of its code."""
    try:
        return object.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return _NO_ATTRIBUTES


def _are_constants(items: Iterable[object]) -> bool:
    return all(map(purity.is_constant, set(map(type, items))))


def _may_hold_tensors(x: object) -> bool:
    """A list of numbers does not, and may be a history that grows."""
    if type(x) is list and x:
        return not _are_constants(x)
    return issubclass(type(x), (Tensor, tuple, *CONTAINERS)) or callable(x)
