"""Whose code is whose, and the user's lines on a call stack, for a message to point at."""

import linecache
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

_LIBRARIES = {"tape", "numpy", "numba", *sys.stdlib_module_names} - {"__main__"}


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


def is_built_in(function: object) -> bool:
    """Whether this package defines the function or class."""
    return str(getattr(function, "__module__", "")).startswith("tape.")


def is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def stack(
    start: FrameType | BaseException | None = None,
) -> Iterator[tuple[FrameType, Place | None]]:
    """The frames around a frame, an error or the caller, innermost first, with the user's lines."""
    if isinstance(start, BaseException):
        frames = list(traceback.walk_tb(start.__traceback__))[::-1]
    else:
        frames = list(traceback.walk_stack(start or sys._getframe(1)))
    return ((f, Place(f.f_code.co_filename, line) if is_users(f) else None) for f, line in frames)


def users_line(start: FrameType | BaseException | None = None) -> str:
    """The innermost of those lines, or "" if there is none."""
    return next((str(place) for _, place in stack(start) if place), "")


def warn(message: str) -> None:
    """A `UserWarning` on the user's line, however many layers and ops lie between."""
    level = next((level for level, (_, place) in enumerate(stack(), 1) if place), 1)
    warnings.warn(message, stacklevel=level)


def as_traceback(places: Sequence[Place]) -> str:
    """Lines to append to a message, outermost first and laid out so that editors link to them."""
    return "".join(
        f'\n  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}'.rstrip()
        for file, line in reversed(places)
    )
