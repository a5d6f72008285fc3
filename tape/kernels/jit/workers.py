"""Threads that take parts of a job.

Waking a thread that sleeps can take as long as a small part does. So one that waits first polls for
about half a millisecond, without the GIL, and meanwhile takes the calls of `team`. Then it sleeps,
and so a busy machine is shared well.
"""

import contextlib
import contextvars
import os
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

import numpy as np

from tape.kernels.jit import team


class Part:
    """A call that is made once, by the first thread that gets to it.

    It runs in its author's context, which is where NumPy keeps `errstate`.
    """

    def __init__(self, call: Callable[[], object]) -> None:
        self._call: Callable[[], object] | None = partial(contextvars.copy_context().run, call)
        self._lock, self._done = threading.Lock(), np.zeros(1, np.int64)
        self._error: BaseException | None = None

    def run(self) -> None:
        with self._lock:
            call, self._call = self._call, None
            try:
                if call:
                    call()
            except BaseException as error:
                self._error = error
        self._done[0] = 1

    def finish(self) -> None:
        """Make the call if no worker has begun to, or else wait for it. Raises what it raised."""
        if self._lock.locked():
            team.wait_for(team.board, self._done)
        self.run()
        if self._error is not None:
            raise self._error

    def cancel(self) -> None:
        """Return only when it is not running, and never will."""
        self._call = None
        with self._lock:
            pass


class _Pool:
    def __init__(self) -> None:
        self._parts: SimpleQueue[Part] = SimpleQueue()
        self._size = 0

    def post(self, parts: list[Part], size: int) -> None:
        """Hand out parts, with at least `size` workers in the pool."""
        if not self._size:  # so that no worker is compiling when Python ends or forks
            team.serve(team.board, -1)
            team.wait_for(team.board, np.ones(1, np.int64))
        with contextlib.suppress(RuntimeError):  # no new thread: Python is ending, or has too many
            while self._size < size:
                threading.Thread(target=self._serve, name="tape", daemon=True).start()
                self._size += 1
        for part in parts[: self._size]:
            self._parts.put(part)
        team.board[0, team.POSTED] += 1

    def _serve(self) -> None:
        while True:
            self._parts.get().run()
            seen = team.board.item(team.POSTED)
            if self._parts.empty():
                team.serve(team.board, seen)


pool = _Pool()
if hasattr(os, "register_at_fork"):  # a forked child has none of its parent's threads
    os.register_at_fork(after_in_child=lambda: _Pool.__init__(pool))
