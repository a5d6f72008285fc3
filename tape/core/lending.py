"""Why a write to `.data` is safe, and costs nothing to those who make none.

Ops read `x.array`, and never write to it. All others ask for `x.data`, which *lends* the values
out: first each graph that still needs them is told, and takes a checksum or a copy. While a tensor
is lent, an alias may change it at any time, so graphs look at all of it at each use. The loan of a
leaf ends when nobody holds its `.data`, or any view of it, any longer.

A tensor that is not lent may share its memory with `views`. It then moves to a copy before a loan.
"""

import weakref
from collections.abc import Collection
from contextvars import ContextVar
from sys import getrefcount
from typing import Any, Protocol

import numpy as np

from tape import tracing
from tape.core import locks
from tape.core.fields import SHARED, Fields, Shaped
from tape.kernels import Array, workspace
from tape.kernels.checksum import checksum

Fingerprint = tuple[object, ...]


class Reader(Protocol):
    def before_write(self, x: Any, /) -> None: ...


# The graph that is writing a function down in this thread, for which nobody may look at values.
recorder: ContextVar[Any] = ContextVar("recorder", default=None)

_readers: set[weakref.ref[Reader]] = set()
_deaf: dict[int, set[object]] = {}  # by the id of a tensor that is set aside: who need not hear
_OWNERS = {np.ndarray: "base", memoryview: "obj"}
_SMALL = 4096  # bytes, up to which a copy is quicker than a checksum
WORTH_SHARING = 1 << 16  # bytes, below which a copy costs no more than a view
_lock = locks.new_lock()  # so that no tensor is lent in one thread while it is shared in another


def add_reader(reader: Reader) -> None:
    """From now on, and for as long as it lives, call `reader.before_write(x)` before each loan."""
    _readers.add(weakref.ref(reader, _readers.discard))


def remove_reader(reader: Reader) -> None:
    _readers.discard(weakref.ref(reader))


def _announce(tensors: Collection[Fields]) -> None:
    for reference in tuple(_readers):
        if (reader := reference()) is not None:
            for x in tensors:
                if not _deaf or reference not in _deaf.get(id(x), ()):
                    reader.before_write(x)


def set_aside(x: Shaped) -> None:
    """Say that `x` will have other arrays for a while, and then its own again, untouched."""
    lend(x)
    _deaf[id(x)] = set(_readers)


def take_back(key: int) -> None:
    """The tensor with this id has its own array again, or has died."""
    _deaf.pop(key, None)


def lend(x: Shaped) -> Any:
    """`x.data`."""
    if (g := recorder.get()) is not None:
        return g.lend(x)
    if not x._lent:
        if _readers:
            _announce((x,))
        with _lock:
            if x._lent is SHARED:
                unshare(x)
            x._lent = True
    return x._data if x._origin is None else x.array


def share(x: Shaped) -> bool:
    """Promise that the memory which `x` has now will never change, if that can be promised."""
    with _lock:
        if x._lent is not SHARED and not is_lent(x) and x.strided.flags.carray:
            x._lent = SHARED
        return x._lent is SHARED


def unshare(x: Shaped) -> None:
    """If its memory is shared, move `x` to a copy in C order."""
    with _lock:
        if x._lent is SHARED:
            if x._origin is None:
                hold(x, workspace.copied(x.strided))
            else:
                x.array = tracing.copied(x.strided)
            x._lent = False


def to_update(x: Shaped) -> Array:
    """The array of a leaf, for an optimizer to write to after `mark_changed`."""
    if x._lent is SHARED:
        unshare(x)
    elif x._lent:
        is_lent(x)  # which sees whether it was made read-only
    return x.array


def replace(x: Shaped, data: Any) -> None:
    """`x.data = data`. The caller may keep the array, so it counts as lent."""
    if (g := recorder.get()) is not None:
        g.refuse("assigns to a tensor's .data", "Do that outside the function")
    if not x._lent:
        lend(x)
    if x._origin is not None:
        x.array = data
    elif data is not getattr(x, "_data", x):  # which it is after `x.data -= ...`
        hold(x, data)


def hold(x: Fields, data: Any) -> None:
    """Give a leaf its values. Ops get a twin of the array, so that they are not among its holders.

    Users may bind anything to `.data`. What is no array of numbers is refused when it is used.
    """
    is_array = type(data) in (np.ndarray, np.memmap) and data.dtype.kind in "fiub"
    x._data, x.array = data, np.asarray(memoryview(data)) if is_array else data


def is_lent(x: Fields) -> bool:
    """Whether its values can change without warning. This ends a loan that is over."""
    if x._lent and x._origin is None and x.array is not x._data:
        if x.array.shape != x._data.shape or x.array.dtype != x._data.dtype:
            raise RuntimeError(
                "the shape or dtype of a tensor's .data was changed in place; assign a new array, "
                "as in `t.data = t.data.reshape(shape)`"
            )
        if x.array.flags.writeable != x._data.flags.writeable:
            hold(x, x._data)
        with _lock:
            x._lent = x._lent and _is_held(x)
    return x._lent is True


def _is_held(x: Fields) -> bool:
    """Whether anything but the leaf refers to its memory. Each count includes `getrefcount`'s."""
    if getrefcount(x._data) > 3:  # the leaf, and the twin
        return True
    link = x._data
    while owner := _OWNERS.get(type(link)):
        if getattr(link, owner) is None:
            return False
        if getrefcount(getattr(link, owner)) > 2:
            return True
        link = getattr(link, owner)
    return type(link) not in (bytes, bytearray)  # a mapped file, say


def mark_changed(tensors: Collection[Fields]) -> None:
    """Say that these are about to get new values, which spoils any graph that has recorded them."""
    for x in tensors:
        x._changed += 1
    _announce(tensors)


def fingerprint(values: Array) -> Fingerprint:
    """What changes if any one of an array's entries does."""
    array = np.asarray(values)
    if array.nbytes <= _SMALL or array.dtype.kind not in "fiub":
        return array.shape, array.dtype, array.tobytes()
    raw = array.ravel().view(np.uint8)
    words = raw[: raw.size - raw.size % 8].view(np.uint64)
    words.flags.writeable = False  # as some are, and one kernel serves all
    return array.shape, array.dtype, checksum(words), raw[words.nbytes :].tobytes()
