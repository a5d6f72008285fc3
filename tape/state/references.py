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


def cells(function: object) -> dict[str, types.CellType]:
    """Those of a closure that hold something, by the names of their variables."""
    if not isinstance(function, types.FunctionType | types.MethodType):
        return {}
    pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in pairs if cell != EMPTY_CELL}


def variables(function: object) -> dict[str, Any]:
    """What a closure's free variables hold now."""
    return {name: cell.cell_contents for name, cell in cells(function).items()}
