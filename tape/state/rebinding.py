"""Pointing functions, containers and modules at the copies of what they refer to."""

import copy
import functools
import types
from collections.abc import Iterable, Mapping
from typing import Any

from tape.state import references
from tape.state.members import ModuleBase


def rebound(thing: Any, copies: dict[int, Any]) -> Any:
    """The copy of `thing`, by id. If it has none and leads to any, it is made anew, and noted.

    A compiled function then gives way to the plain one, since copies may last for just one step.
    """
    if id(thing) in copies or not _leads_to(thing, copies, set()):
        return copies.get(id(thing), thing)

    def parts() -> list[Any]:
        return [rebound(x, copies) for x in _parts(thing)]

    # Every cycle passes through something mutable, which is noted before it is filled.
    new: Any
    if isinstance(thing, types.CellType):
        new = copies[id(thing)] = types.CellType()
        (new.cell_contents,) = parts()
    elif isinstance(thing, types.MethodType):
        new = types.MethodType(*parts())
    elif isinstance(thing, functools.partial):
        function, args, keywords = parts()
        new = functools.partial(function, *args, **keywords)
    elif isinstance(thing, types.FunctionType):
        defaults, keywords, *cells = parts()
        new = types.FunctionType(thing.__code__, thing.__globals__, None, defaults, tuple(cells))
        new.__kwdefaults__ = keywords
        functools.update_wrapper(new, thing)
    elif _is_wrapper(thing):
        (new,) = parts()
        new = thing.around(new) if hasattr(type(thing), "around") else new  # see `Wrapper`
    elif isinstance(thing, ModuleBase):
        new = copies[id(thing)] = object.__new__(type(thing))
        vars(new).update(zip(vars(thing), parts(), strict=True))
    elif isinstance(thing, list | dict):
        new = copies[id(thing)] = copy.copy(thing)
        keys = range(len(thing)) if isinstance(thing, list) else thing
        for key, x in zip(keys, parts(), strict=True):
            new[key] = x
    elif isinstance(thing, Mapping):
        new = type(thing)(dict(zip(thing, parts(), strict=True)))  # type: ignore[call-arg]
    else:
        new = getattr(thing, "_make", type(thing))(parts())  # a named tuple stays one
    return copies.setdefault(id(thing), new)


def _parts(thing: Any) -> Iterable[Any]:
    if _is_wrapper(thing) and not isinstance(thing, types.FunctionType | types.MethodType):
        return [thing.__wrapped__]
    return list(vars(thing).values()) if isinstance(thing, ModuleBase) else references.parts(thing)


def _is_wrapper(thing: Any) -> bool:
    return callable(thing) and hasattr(thing, "__wrapped__")


def _leads_to(thing: Any, copies: dict[int, Any], seen: set[int]) -> bool:
    if id(thing) in copies:
        return copies[id(thing)] is not thing
    if thing is None or isinstance(thing, int | float | str) or id(thing) in seen:
        return False
    seen.add(id(thing))
    return any(_leads_to(x, copies, seen) for x in _parts(thing))
