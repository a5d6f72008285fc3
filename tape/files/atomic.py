"""Replacing a file whole or not at all."""

import contextlib
import errno
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO, TypeVar

T = TypeVar("T")
FilePath = str | os.PathLike[str]

_WINDOWS = sys.platform == "win32"


@contextlib.contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` when the block ends without an error.

    Until then `path` is untouched. A file that is replaced keeps its permissions, and a symbolic
    link keeps pointing to it. What killed saves of `path` have left behind is removed.
    """
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    prefix = f".{name[:40]}."
    temporary = os.path.join(folder, f"{prefix}{os.urandom(6).hex()}.tmp")
    mode = _replaceable_mode(path)
    try:
        with (_saving_on_windows if _WINDOWS else _saving)(folder, prefix):
            with open(temporary, "xb") as file:
                if mode is not None:
                    with contextlib.suppress(OSError):  # some file systems have no permissions
                        os.chmod(temporary, mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            _retried(lambda: os.replace(temporary, target))  # Windows refuses while it is open
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        ours = None, temporary, os.path.join(folder, f"{prefix}saving")
        if isinstance(error, OSError) and error.errno and error.filename in ours:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise


def _temporaries(folder: str, prefix: str) -> list[str]:
    pattern = re.compile(re.escape(prefix) + r"[0-9a-f]{12}\.tmp")
    return [os.path.join(folder, name) for name in os.listdir(folder) if pattern.fullmatch(name)]


@contextlib.contextmanager
def _saving(folder: str, prefix: str) -> Iterator[None]:
    """First remove the temporary files of earlier saves, unless a save may be using them.

    Each save holds a shared lock on its folder, which ends with its process.
    """
    import fcntl

    handle = None
    try:
        with contextlib.suppress(OSError):  # some file systems have no locks
            handle = os.open(folder, os.O_RDONLY)
            with contextlib.suppress(OSError):  # another save is under way
                for litter in _temporaries(folder, prefix):
                    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.unlink(litter)
            _retried(lambda: fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB))
        yield
        if handle is not None:
            with contextlib.suppress(OSError):  # make the new name durable too
                os.fsync(handle)
    finally:
        if handle is not None:
            os.close(handle)


@contextlib.contextmanager
def _saving_on_windows(folder: str, prefix: str) -> Iterator[None]:
    """As `_saving`. Windows cannot lock a folder, but it removes no file that is open.

    A temporary file must be closed to be renamed, so each save holds a marker open throughout.
    """
    marker = os.path.join(folder, f"{prefix}saving")
    with contextlib.suppress(OSError):  # another save is under way
        found = _temporaries(folder, prefix)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(marker)  # so all the saves that made those have ended
        for litter in found:
            os.unlink(litter)
    try:
        with _retried(lambda: open(marker, "ab")):
            yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(marker)


def _retried(action: Callable[[], T]) -> T:
    """Give another process that is in the way two seconds to finish."""
    for attempt in range(11):
        with contextlib.suppress(PermissionError, BlockingIOError):
            return action()
        time.sleep(0.001 * 2**attempt)
    return action()


def _replaceable_mode(path: FilePath) -> int | None:
    """The permissions of the file at `path`, if there is one. It must be ours to overwrite."""
    try:
        mode = require_file(path).st_mode
    except FileNotFoundError:
        if os.path.basename(path):
            return None
        raise  # a folder's name, or no name at all
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    return stat.S_IMODE(mode)


def require_file(path: FilePath) -> os.stat_result:
    """The status of what is at `path`, which must be no folder, pipe or device."""
    status = os.stat(os.fspath(path))
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
    return status
