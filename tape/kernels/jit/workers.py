"""Threads that take parts of a job.

Waking a thread that sleeps can take as long as a small part does. So one that waits first polls for
about half a millisecond, without the GIL. Then it sleeps, and so a busy machine is shared well.
"""

import contextlib
import contextvars
import os
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from tape.kernels.jit import codegen, kernel

_POLLS = 15_000


def _emit_pause(builder: ir.IRBuilder) -> None:
    """ARM's `yield` takes no time on most cores, so there `isb` is used, as by Rust's spin_loop."""
    module, word = builder.module, ir.IntType(32)
    if module.triple.startswith("x86_64"):
        name, args = "llvm.x86.sse2.pause", []
    elif module.triple.startswith(("aarch64", "arm64")):
        name, args = "llvm.aarch64.isb", [word(15)]
    else:
        return
    kind = ir.FunctionType(ir.VoidType(), [word] * len(args))
    builder.call(module.declare_intrinsic(name, (), kind), args)


@codegen.intrinsic
def _pause() -> None:
    """Leave the core to its other thread for a moment, and read memory anew afterwards."""
    _emit_pause(codegen.builder())
    codegen.builder().fence("acquire")


@kernel
def _poll(counter: NDArray[np.int64], seen: int) -> None:
    """Wait a while for a change, and then a moment more for its author to let go of the GIL."""
    left = _POLLS
    while left:
        _pause()
        left = left - 1 if counter[0] == seen else min(left - 1, _POLLS // 30)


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
            _poll(self._done, 0)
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
        self._posted, self._size = np.zeros(1, np.int64), 0

    def post(self, parts: list[Part]) -> None:
        if not self._size:
            _poll(self._posted, -1)  # so that no worker is compiling when Python ends or forks
        with contextlib.suppress(RuntimeError):  # no new thread: Python is ending, or has too many
            while self._size < len(parts):
                threading.Thread(target=self._serve, name="tape", daemon=True).start()
                self._size += 1
        for part in parts[: self._size]:
            self._parts.put(part)
        self._posted[0] += 1

    def _serve(self) -> None:
        while True:
            self._parts.get().run()
            seen = self._posted.item()
            if self._parts.empty():
                _poll(self._posted, seen)


pool = _Pool()
if hasattr(os, "register_at_fork"):  # a forked child has none of its parent's threads
    os.register_at_fork(after_in_child=lambda: _Pool.__init__(pool))
