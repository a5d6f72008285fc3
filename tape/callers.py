"""For messages: whose code is whose, what it is called, and the user's lines on a call stack."""

import functools
import inspect
import linecache
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import NamedTuple

_LIBRARIES = {"tape", "numpy", "numba", *sys.stdlib_module_names} - {"__main__"}


class SourceLine(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


def is_built_in(function: object) -> bool:
    """Whether this package defines the function or class."""
    return str(getattr(function, "__module__", "")).startswith("tape.")


def name_of(fn: object) -> str:
    """Of a function, or of the class of a module or of another object that can be called."""
    fn = fn.func if isinstance(fn, functools.partial) else fn
    if inspect.ismethod(fn) and fn.__name__ == "forward":
        fn = fn.__self__
    return str(getattr(fn, "__name__", type(fn).__name__))


def positional_names(fn: Callable[..., object]) -> list[str]:
    """What a function calls its arguments."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):  # a built-in function has no signature
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def stack(
    start: FrameType | BaseException | None = None,
) -> Iterator[tuple[FrameType, SourceLine | None]]:
    """The frames around a frame, an error or the caller, innermost first, with the user's lines."""
    if isinstance(start, BaseException):
        frames = list(traceback.walk_tb(start.__traceback__))[::-1]
    else:
        frames = list(traceback.walk_stack(start or sys._getframe(1)))
    return (
        (f, SourceLine(f.f_code.co_filename, line) if is_users(f) else None) for f, line in frames
    )


def users_line(start: FrameType | BaseException | None = None) -> str:
    """The innermost of those lines, or "" if there is none."""
    return next((str(place) for _, place in stack(start) if place), "")


def warn(message: str) -> None:
    """A `UserWarning` on the user's line, however many layers and ops lie between."""
    level = next((level for level, (_, place) in enumerate(stack(), 1) if place), 1)
    warnings.warn(message, stacklevel=level)


def as_traceback(places: Sequence[SourceLine]) -> str:
    """Lines to append to a message, outermost first and laid out so that editors link to them."""
    return "".join(
        f'\n  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}'.rstrip()
        for file, line in reversed(places)
    )


def some_of(items: Sequence[object], most: int) -> str:
    """The first few, as in "a, b and 3 more"."""
    listed = ", ".join(map(str, items[:most]))
    return f"{listed} and {len(items) - most} more" if len(items) > most else listed
