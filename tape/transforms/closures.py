"""Pointing a function at the copies of what it closes over."""

import functools
import types
from typing import Any


def rebound(thing: Any, copies: dict[int, Any]) -> Any:
    """The copy of `thing`, by id. A function that has none is made anew if it refers to any.

    A compiled function then gives way to the plain one, since copies may last for just one step.
    """
    if id(thing) in copies:
        return copies[id(thing)]
    parts: list[Any] = []
    if isinstance(thing, types.MethodType):
        parts = [thing.__self__]
    elif isinstance(thing, functools.partial):
        parts = [thing.func, *thing.args, *thing.keywords.values()]
    elif isinstance(thing, types.FunctionType):
        cells = [cell for cell in thing.__closure__ or () if cell != types.CellType()]
        parts = [*[cell.cell_contents for cell in cells], *(thing.__defaults__ or ())]
    elif callable(thing) and hasattr(thing, "__wrapped__"):
        parts = [thing.__wrapped__]
    inside = {**copies, id(thing): thing} if parts else copies  # it may refer to itself
    new = {id(x): y for x in parts if (y := rebound(x, inside)) is not x}
    if not new:
        return thing

    def part(x: Any) -> Any:
        return new.get(id(x), x)

    if isinstance(thing, types.MethodType):
        return types.MethodType(thing.__func__, part(thing.__self__))
    if isinstance(thing, functools.partial):
        keywords = {name: part(x) for name, x in thing.keywords.items()}
        return functools.partial(part(thing.func), *map(part, thing.args), **keywords)
    if not isinstance(thing, types.FunctionType):
        return part(thing.__wrapped__)
    closure = tuple(
        types.CellType(part(cell.cell_contents))
        if cell != types.CellType() and id(cell.cell_contents) in new
        else cell
        for cell in thing.__closure__ or ()
    )
    defaults = tuple(map(part, thing.__defaults__ or ()))
    function = types.FunctionType(thing.__code__, thing.__globals__, None, defaults, closure)
    function.__kwdefaults__ = thing.__kwdefaults__
    return functools.wraps(thing)(function)
