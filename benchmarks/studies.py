"""What a race does not show: memory, start-up, late training, and sharing a machine."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from statistics import median
from time import perf_counter
from typing import NamedTuple

from benchmarks.contenders import TITLES, ways
from benchmarks.processes import BenchmarkError, Process, python
from benchmarks.race import Lane, Settings, fill_cache, race
from benchmarks.workloads import WORKLOADS, Workload

SMALL, MEDIUM, LARGE = WORKLOADS["online"], WORKLOADS["char-rnn"], WORKLOADS["wide"]


class Finding(NamedTuple):
    what: str
    values: dict[str, float]  # by contender
    decimals: int = 2


def memory(settings: Settings) -> Iterator[Finding]:
    fill_cache(LARGE)
    for times in 1, 2, 5, 10:
        w = replace(LARGE, T=times * LARGE.T)
        contenders = _with_torch(settings) if times in (1, 10) else ["tape"]
        added = {name: _added_memory(name, w, max(settings.threads)) for name in contenders}
        yield Finding(f"Added to the peak by `{w.name}` at T={w.T} (MB)", added, 0)
    with _ready("tape", SMALL, 1) as process:
        process.ask("run", 1000)
        before = process.ask("memory")
        process.ask("run", 10_000)
        growth = process.ask("memory") - before
    yield Finding(f"Growth over 10,000 steps of `{SMALL.name}` (MB)", {"tape": growth})


def start(settings: Settings) -> Iterator[Finding]:
    contenders, threads = _with_torch(settings), max(settings.threads)
    fill_cache(MEDIUM)
    rounds = [{name: _import_time(name, threads) for name in contenders} for _ in range(3)]
    yield Finding("Import (s)", {name: median(one[name] for one in rounds) for name in contenders})
    what = f"From starting Python to the end of the first step of `{MEDIUM.name}`"
    yield Finding(f"{what} (s)", {name: _first_step(name, threads, {}) for name in contenders})
    with tempfile.TemporaryDirectory() as empty:
        cold = _first_step("tape", threads, {"NUMBA_CACHE_DIR": empty})
    yield Finding("The same, with an empty Numba cache (s)", {"tape": cold})


def late(settings: Settings) -> Iterator[Finding]:
    contenders = _with_torch(settings)
    for fresh in SMALL, MEDIUM:
        pair = fresh, replace(fresh, saturated=True)
        lanes = [Lane(w, name, ways(name, w)[0], 1) for name in contenders for w in pair]
        times = {(one.contender, one.workload): one.median for one in race(lanes, settings)}
        ratios = {name: times[name, pair[1]] / times[name, fresh] for name in contenders}
        yield Finding(f"A saturated step of `{fresh.name}` over a fresh one (×)", ratios)


def sharing(settings: Settings) -> Iterator[Finding]:
    ratios, threads, seconds = {}, max(settings.threads), 4 * settings.seconds
    fill_cache(MEDIUM)
    for name in _with_torch(settings):
        with ExitStack() as stack:
            both = [stack.enter_context(_ready(name, MEDIUM, threads)) for _ in range(2)]
            for process in both:
                process.ask("check")
            alone, together = [], []
            for _ in range(min(settings.rounds, 3)):
                alone.append(both[0].ask("time", seconds))
                for process in both:
                    process.send("time", seconds)
                together.append(sum(process.receive() for process in both) / 2)
        ratios[name] = median(together) / median(alone)
    what = f"A step of `{MEDIUM.name}` on all cores, beside a second training, over one alone"
    yield Finding(f"{what} (×; 2 is a fair share)", ratios)


STUDIES = {"memory": memory, "start": start, "late": late, "sharing": sharing}


def _with_torch(settings: Settings) -> list[str]:
    return ["tape", "torch"] if "torch" in settings.peers else ["tape"]


@contextmanager
def _ready(
    name: str, w: Workload, threads: int, env: dict[str, str] | None = None
) -> Iterator[Process]:
    with Process(TITLES[name], threads, env) as process:
        process.ask("load", name)
        process.build(w, ways(name, w)[0])
        yield process


def _added_memory(name: str, w: Workload, threads: int) -> float:
    """The peak over two steps, less what the process held with just the model built."""
    # A tiny model runs first, so that the library's own code is not charged to the step.
    with _ready(name, replace(w, B=8, T=10, H=16), threads) as process:
        process.ask("run", 2)
        process.build(w, ways(name, w)[0])
        before = process.ask("memory")
        process.ask("run", 2)
        return float(process.ask("peak_memory") - before)


def _import_time(name: str, threads: int) -> float:
    code = f"from time import perf_counter as now; t = now(); import {name}; print(now() - t)"
    child = python(["-c", code], threads, {}, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    printed, errors = child.communicate()
    if child.returncode:
        raise BenchmarkError(f"import {name} failed:\n{errors}")
    return float(printed)


def _first_step(name: str, threads: int, env: dict[str, str]) -> float:
    began = perf_counter()
    with _ready(name, MEDIUM, threads, env) as process:
        process.ask("run", 1)
        return perf_counter() - began
