"""Splitting work over threads."""

import operator
import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise, starmap
from threading import Lock
from typing import Any

import numpy as np

from tape.kernels.jit import team
from tape.kernels.jit.workers import Part, pool

_WORTH_A_THREAD = 4_000_000  # multiply-adds: about twice the cost of waking one
WORTH_SPLITTING = 2 * _WORTH_A_THREAD
PER_ENTRY = 40  # multiply-adds that take as long as an entry of a pass with exp or sqrt in it
_MOST = 1024

chosen: int | None = None  # by `set_num_threads`


def set_num_threads(count: int | None) -> None:
    """Use at most `count` threads in each large op. `None` restores the default.

    Results are the same from run to run for one count, and may differ in rounding between counts.
    """
    global chosen
    if count is not None:
        if isinstance(count, bool) or not hasattr(count, "__index__"):
            raise TypeError(f"set_num_threads: the count must be a whole number, not {count!r}")
        count = operator.index(count)
        if not 1 <= count <= _MOST:
            raise ValueError(f"set_num_threads: the count must be from 1 to {_MOST}, not {count}")
    chosen = count


def get_num_threads() -> int:
    """The count that was set, or else the CPUs we may run on, capped by `OMP_NUM_THREADS`."""
    if chosen is not None:
        return chosen
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    wish = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(cpus or 1, (int(wish) if wish.isdecimal() else 0) or _MOST)


def bounds(count: int, parts: int) -> list[tuple[int, int]]:
    """Of so many even parts of range(count)."""
    return list(pairwise(count * part // parts for part in range(parts + 1)))


def part_count(count: int, work: int, least: int = 1) -> int:
    """Into how many parts `split` cuts a job."""
    parts = min(count // least, work // _WORTH_A_THREAD)
    return min(parts, get_num_threads()) if parts > 1 else 1


def gather(count: int) -> None:
    """Wake workers, so that a compiled program soon has `count` threads with the caller's."""
    if (missing := count - 1 - team.board.item(team.SEATED)) > 0:
        pool.post([Part(bool) for _ in range(missing)], count - 1)


def split(job: Callable[[int, int], object], count: int, work: int, least: int = 1) -> None:
    """Call `job(start, stop)` on parts of `range(count)` at once, each of `least` items or more.

    `work` is the whole job's multiply-adds. The parts depend on nothing but the arguments and
    the thread count, which keeps results repeatable.
    """
    if work < WORTH_SPLITTING or (parts := part_count(count, work, least)) == 1:
        job(0, count)
        return
    own, *rest = bounds(count, parts)
    others = [Part(partial(job, *one)) for one in rest]
    try:
        pool.post(others, len(others))
        job(*own)
        for other in others:
            other.finish()
    except BaseException:
        for other in others:
            other.cancel()
        raise


def by_rows(kernel: Callable[..., object], args: Sequence[Any], work: int) -> None:
    """`kernel(*args)`, which treats each row on its own. What has other rows goes to all whole."""
    count = len(args[0])
    is_cut = [isinstance(x, np.ndarray) and x.shape[:1] == (count,) for x in args]

    def part(i: int, j: int) -> None:
        kernel(*[x[i:j] if cut else x for x, cut in zip(args, is_cut, strict=True)])

    split(part, count, work)


def once(calls: list[tuple[Any, ...]], work: int) -> Callable[[], object]:
    """A function that makes these calls, each the `partial` of a compiled kernel and its arguments.

    If it is interrupted, call it again: Python handles no signal within `list(starmap(...))`, so
    each is made just once.
    """
    if work < WORTH_SPLITTING:
        return partial(list, starmap(partial.__call__, calls))
    count = get_num_threads()
    parts = [(Lock(), starmap(partial.__call__, calls[i::count])) for i in range(count)]

    def job(first: int, last: int) -> None:
        for lock, part in parts[first:last]:
            with lock:  # a thread of the interrupted attempt may still be at it
                list(part)

    return partial(split, job, count, work)
