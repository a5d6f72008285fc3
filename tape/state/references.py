"""What a function, a method or a container refers to."""

import functools
import types
from collections.abc import Iterable, Mapping
from typing import Any

EMPTY_CELL = types.CellType()


def parts(thing: Any) -> Iterable[Any]:
    """All but its attributes and its globals, in an order from which it can be made again."""
    kind = type(thing)
    if kind is types.CellType:
        return [] if thing == EMPTY_CELL else [thing.cell_contents]
    if kind is types.MethodType:
        return thing.__func__, thing.__self__
    if issubclass(kind, functools.partial):
        return thing.func, thing.args, thing.keywords
    if kind is types.FunctionType:
        return thing.__defaults__, thing.__kwdefaults__, *(thing.__closure__ or ())
    if issubclass(kind, Mapping):
        return list(thing.values())
    return thing if issubclass(kind, list | tuple) else ()
