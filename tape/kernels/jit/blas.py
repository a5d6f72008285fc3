"""`with one_thread:` holds BLAS to the calling thread, and then leaves it as it was found.

Some builds of BLAS have one thread count for the process, and others have one for each thread.
Apple's Accelerate has none that threadpoolctl can reach, and keeps its own threads.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# On an M4, Accelerate sets the CPU's flags for overflow and division by zero in ordinary products
# (numpy/numpy#28687). Our own products are silent about overflow anyway.
matmul: Callable[..., NDArray[Any]] = (
    np.errstate(all="ignore")(np.matmul) if sys.platform == "darwin" else np.matmul
)

Found = list[tuple[Callable[[int], object], int]]  # setters, and the counts to restore


@functools.cache
def _libraries(per_thread: bool) -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return [
        library
        for library in ThreadpoolController().select(user_api="blas").lib_controllers
        if per_thread == _counts_per_thread(library.info())
    ]


def _counts_per_thread(info: dict[str, object]) -> bool:
    kind = info["internal_api"]
    return kind == "mkl" or (kind == "openblas" and info["threading_layer"] == "openmp")


def _hold(per_thread: bool) -> Found:
    found = []
    for library in _libraries(per_thread):
        if library.internal_api == "mkl":
            # This gives back the thread's own count, or 0 if it follows the process's. Setting
            # the count that we can read would cut the thread off from later limits.
            setter = library.dynlib.MKL_Set_Num_Threads_Local
            found.append((setter, setter(1)))
        elif (count := library.get_num_threads()) != 1:
            # From threadpoolctl 3.8 the public setter gives OpenBLAS to the first thread that
            # calls it, and ignores the others: ours, and those of the user's own limits.
            setter = getattr(library, "_real_set_num_threads", library.set_num_threads)
            setter(1)
            found.append((setter, count))
    return found


def _restore(found: Found) -> None:
    for setter, count in found:
        setter(count)


class _OneThread:
    """A process's count is held from the first entry, by any thread, until the last exit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._shared: Found = []
        self._inside: dict[int, Found] = {}  # by thread

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._shared = _hold(per_thread=False)
            self._inside[threading.get_ident()] = _hold(per_thread=True)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            _restore(self._inside.pop(threading.get_ident(), []))
            if not self._inside:
                _restore(self._shared)

    def after_fork(self) -> None:
        """The threads that were inside do not exist in the child."""
        self._lock = threading.Lock()
        if self._inside:
            self._inside.clear()
            _restore(self._shared)


one_thread = _OneThread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=one_thread.after_fork)
