"""Handing a call from inside a kernel to a thread that is polling, in well under a microsecond.

A worker that has nothing to do takes a *seat* on the `board`, and watches it. A kernel offers a
call to a seat, does its own share, and then collects: if the worker has not begun by then, the
kernel takes the call back and makes it itself. So nothing ever waits for a thread that is absent.
One seat always gets the same share of a matrix, which then stays in that core's own cache.
"""

import ctypes
import os
import sys

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from tape.kernels.jit import addresses, codegen, inlined, kernel
from tape.kernels.jit.codegen import BOOL, INT64, Pointer, Scalar, intrinsic

SEATS = 63
WORTH_A_SEAT = 250_000  # multiply-adds
_POLLS = 15_000  # about half a millisecond

# The board has a row of two cache lines for each seat. These are its words, and a seat's states.
_STATE, _CALL, _YIELD = 0, 1, 7  # a call is a kernel's address and its three whole numbers
_EMPTY, _READY, _CLAIMED, _OFFERED, _RUNNING, _DONE, _FAILED = range(7)
# Row 0 counts the workers that are seated, the programs that want them, and Python's posts.
SEATED, _WANTING, POSTED = 0, 1, 8

_memory = np.zeros((SEATS + 2) * 16, np.int64)
board = _memory[-_memory.ctypes.data % 128 // 8 :][: (SEATS + 1) * 16].reshape(-1, 16)
Board = NDArray[np.int64]


def _clear() -> None:
    """Each row has the address of the system's call that lets another thread have the core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    board.fill(0)
    board[:, _YIELD] = ctypes.cast(function, ctypes.c_void_p).value or 0


_clear()
if hasattr(os, "register_at_fork"):  # a forked child has none of its parent's threads
    os.register_at_fork(after_in_child=_clear)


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


@intrinsic
def _pause() -> None:
    """Leave the core to its other thread for a moment, and read memory anew afterwards."""
    _emit_pause(codegen.builder())
    codegen.builder().fence("acquire")


@intrinsic
def _call_in_c(function: Scalar) -> None:
    kind = ir.FunctionType(ir.IntType(32), ()).as_pointer()
    codegen.builder().call(codegen.builder().inttoptr(function.code, kind), ())


@inlined
def _wait(row: Board, polls: int) -> None:
    """A moment. On a busy machine, the thread that we wait for may need this very core."""
    _pause()
    if polls % 128 == 127:
        _call_in_c(row[_YIELD])


@intrinsic
def _change(place: Scalar, old: Scalar, new: Scalar) -> Scalar:
    """Atomically, if the word at an address is `old`. Returns whether it was."""
    write, word = codegen.builder(), Pointer.at(place, INT64).code
    return Scalar(write.extract_value(write.cmpxchg(word, old.code, new.code, "seq_cst"), 1), BOOL)


@intrinsic
def _add(place: Scalar, count: Scalar) -> None:
    codegen.builder().atomic_rmw("add", Pointer.at(place, INT64).code, count.code, "seq_cst")


@intrinsic
def _call(function: Scalar, a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    """Call the kernel at an address. Returns whether it succeeded."""
    return addresses.call(function, (a, b, c))


@inlined
def want(board: Board, change: int) -> None:
    """While any program wants them, the seated workers stay."""
    _add(board.ctypes.data + 8 * _WANTING, change)


@inlined
def _offer(seat: Board, function: int, a: int, b: int, c: int) -> bool:
    """Returns whether a worker was there to offer it to. If so, it must be collected."""
    if not _change(seat.ctypes.data, _READY, _CLAIMED):
        return False
    seat[_CALL], seat[_CALL + 1], seat[_CALL + 2], seat[_CALL + 3] = function, a, b, c
    return bool(_change(seat.ctypes.data, _CLAIMED, _OFFERED))


@inlined
def _collect(seat: Board) -> bool:
    """See to it that the offered call has been made. Returns whether it succeeded."""
    function, a, b, c = seat[_CALL], seat[_CALL + 1], seat[_CALL + 2], seat[_CALL + 3]
    if seat[_STATE] == _OFFERED and _change(seat.ctypes.data, _OFFERED, _READY):
        return bool(_call(function, a, b, c))
    polls = 0
    while seat[_STATE] < _DONE:
        _wait(seat, polls)
        polls += 1
    state = seat[_STATE]
    _change(seat.ctypes.data, state, _READY)
    return bool(state == _DONE)


@kernel
def share(board: Board, count: int, function: int, a: int, step: int, b: int, c: int) -> bool:
    """Call `function(a + i·step, b, c)` for each i below `count`. Returns whether all succeed."""
    seats, offered, ok = min(count, SEATS), 0, True
    for i in range(1, seats):
        offered |= _offer(board[i], function, a + i * step, b, c) << i
    for i in range(count):
        if i >= seats or not offered >> i & 1:
            ok &= _call(function, a + i * step, b, c)
    for i in range(1, seats):
        if offered >> i & 1:
            ok &= _collect(board[i])
    return ok


@kernel
def serve(board: Board, posted: int) -> None:
    """Take a seat and make its calls, until there has been none for a while or Python posts."""
    number = 1
    while number <= SEATS and not _change(board[number].ctypes.data, _EMPTY, _READY):
        number += 1
    if number > SEATS:
        return
    seat, left, polls = board[number], _POLLS, 0
    _add(board.ctypes.data + 8 * SEATED, 1)
    while left > 0 or not _change(seat.ctypes.data, _READY, _EMPTY):
        _wait(seat, polls)
        polls += 1
        if seat[_STATE] == _OFFERED and _change(seat.ctypes.data, _OFFERED, _RUNNING):
            ok = _call(seat[_CALL], seat[_CALL + 1], seat[_CALL + 2], seat[_CALL + 3])
            _change(seat.ctypes.data, _RUNNING, _DONE if ok else _FAILED)
            left, polls = _POLLS, 0
        if board[0, POSTED] != posted:  # a moment more, for its author to let go of the GIL
            left = min(left - 1, _POLLS // 30)
        elif not board[0, _WANTING]:
            left -= 1
    _add(board.ctypes.data + 8 * SEATED, -1)


@kernel
def wait_for(board: Board, flag: Board) -> None:
    """Poll a while for it to be set, and then a moment more for its author to let go of the GIL."""
    left = _POLLS
    while left:
        _wait(board[0], left)
        left = min(left - 1, _POLLS // 30) if flag[0] else left - 1
