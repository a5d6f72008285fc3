"""Finding the user's lines on the call stack, for a message to point at."""

import linecache
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple


class Place(NamedTuple):
    file: str
    line: int


def is_ours(module: object) -> bool:
    """Whether the module of this name is part of the package. Its file may lie outside it."""
    return str(module).startswith("tape.")


def callers() -> Iterator[tuple[CodeType, Place | None]]:
    """The running functions, innermost first, and the line of each that is the user's."""
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        module = str(frame.f_globals.get("__name__"))
        is_library = is_ours(module) or module.startswith("numpy.")  # it dispatches traced arrays
        yield frame.f_code, None if is_library else Place(frame.f_code.co_filename, line)


def as_traceback(places: Sequence[Place]) -> str:
    """Lines to append to a message, outermost first and laid out so that editors link to them."""
    return "".join(
        f'\n  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}'.rstrip()
        for file, line in reversed(places)
    )
