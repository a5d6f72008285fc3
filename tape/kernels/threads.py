"""Splitting work over threads that sleep between jobs, and so share a busy machine well."""

import operator
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import starmap
from threading import Lock
from typing import Any

_WORTH_A_THREAD = 4_000_000  # multiply-adds: about twice the cost of waking one
WORTH_SPLITTING = 2 * _WORTH_A_THREAD
PER_ENTRY = 40  # multiply-adds that take as long as an entry of a pass with exp or sqrt in it
_MOST = 1024

_chosen: int | None = None
_pool = ThreadPoolExecutor(_MOST, "tape")  # starts a thread only when none is idle


def set_num_threads(count: int | None) -> None:
    """Use at most `count` threads in each large op. `None` restores the default.

    Results are the same from run to run for one count, and may differ in rounding between counts.
    """
    global _chosen
    if count is not None:
        if isinstance(count, bool) or not hasattr(count, "__index__"):
            raise TypeError(f"set_num_threads: the count must be a whole number, not {count!r}")
        count = operator.index(count)
        if not 1 <= count <= _MOST:
            raise ValueError(f"set_num_threads: the count must be from 1 to {_MOST}, not {count}")
    _chosen = count


def get_num_threads() -> int:
    """The count that was set, or else the CPUs we may run on, capped by `OMP_NUM_THREADS`."""
    if _chosen is not None:
        return _chosen
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    wish = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(cpus or 1, (int(wish) if wish.isdecimal() else 0) or _MOST)


def split(job: Callable[[int, int], object], count: int, work: int, least: int = 1) -> None:
    """Call `job(start, stop)` on parts of `range(count)` at once, each of `least` items or more.

    `work` is the whole job's multiply-adds. The parts depend on nothing but the arguments and
    the thread count, which keeps results repeatable.
    """
    parts = min(count // least, work // _WORTH_A_THREAD)
    parts = min(parts, get_num_threads()) if parts > 1 else 1
    if parts == 1:
        job(0, count)
        return
    edges = [count * part // parts for part in range(parts + 1)]
    others = []
    try:
        for part in range(1, parts):
            try:
                others.append(_pool.submit(job, edges[part], edges[part + 1]))
            except RuntimeError as error:
                if "shutdown" not in str(error):
                    raise
                job(edges[part], edges[part + 1])  # the pool closes when the main thread ends
        job(0, edges[1])
        for other in others:
            other.result()
    except BaseException:
        wait(others)
        raise


def by_rows(kernel: Callable[..., object], arrays: Sequence[Any], work: int) -> None:
    """`kernel(*arrays)`, for one that treats each row of them all on its own."""
    split(lambda i, j: kernel(*[x[i:j] for x in arrays]), len(arrays[0]), work)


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


def _forget_threads() -> None:
    """A forked child has none of its parent's threads."""
    global _pool
    _pool = ThreadPoolExecutor(_MOST, "tape")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
