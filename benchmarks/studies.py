"""What a race does not show: memory, start-up, late training, sharing, recording and single ops."""

import math
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

from benchmarks.contenders import TITLES, ways
from benchmarks.ops import CASES
from benchmarks.processes import ROOT, BenchmarkError, Process, printed_by, python
from benchmarks.race import Lane, Settings, fill_cache, race
from benchmarks.workloads import WORKLOADS, Workload

SMALL, MEDIUM, LARGE = WORKLOADS["online"], WORKLOADS["char-rnn"], WORKLOADS["wide"]
CELL = WORKLOADS["cells-slstm-1"]
LONG = Workload("long", "long", B=1, T=20_000, H=50, E=50, cell="gru")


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
    for count in settings.threads:
        yield from first_training_step(settings, count)


def first_training_step(settings: Settings, threads: int) -> Iterator[Finding]:
    roots = {"tape": ROOT} | ({"other": settings.against} if settings.against else {})
    rounds = [
        {name: _cold_training(root, threads) for name, root in roots.items()}
        for _ in range(min(settings.rounds, 3))
    ]
    seconds = {name: median(one[name] for one in rounds) for name in roots}
    what = "From starting Python with an empty Numba cache to the first step of `tape train`"
    yield Finding(f"{what}, threads: {threads} (s)", seconds, 1)
    if settings.against:
        ratio = seconds["other"] / seconds["tape"]
        yield Finding("How many times as fast tape is", {"other": ratio})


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


def recording(settings: Settings) -> Iterator[Finding]:
    contenders = ["tape", "jax"] if "jax" in settings.peers else ["tape"]
    fill_cache(CELL)
    for T in 20, 2048:
        w, count = replace(CELL, T=T), min(settings.rounds, 3)
        rounds = [{name: _recording_time(name, w) for name in contenders} for _ in range(count)]
        what = f"The first step of `{w.name}` at T={T}, less a later one (ms)"
        yield Finding(what, {n: 1e3 * median(one[n] for one in rounds) for n in contenders}, 0)


def checkpoint(settings: Settings) -> Iterator[Finding]:
    plain, saving = race([Lane(LONG, "tape", way, 1) for way in ways("tape", LONG)], settings)
    added = [_added_memory("tape", LONG, 1, lane.way) for lane in (plain, saving)]
    what = f"A GRU cell over {LONG.T:,} steps"
    yield Finding(f"{what}: added to the peak (MB)", {"tape": added[0]}, 1)
    yield Finding("The same, checkpointed in stretches (MB)", {"tape": added[1]}, 1)
    yield Finding("Its time, checkpointed over plain (×)", {"tape": saving.median / plain.median})


STUDIES = {one.__name__: one for one in (memory, start, late, sharing, recording, checkpoint)}


def single_ops(settings: Settings, cases: list[str]) -> Iterator[tuple[str, dict[str, float]]]:
    """The median seconds of each case, for tape and PyTorch, at each thread count."""
    for threads in settings.threads:
        for case, times in _single_ops(settings, cases, threads):
            yield f"{case} ({threads} thread{'s' * (threads > 1)})", times


def _single_ops(
    settings: Settings, cases: list[str], threads: int
) -> Iterator[tuple[str, dict[str, float]]]:
    with Process("tape", threads) as ours, Process("PyTorch", threads) as theirs:
        pair = [("tape", ours), ("torch", theirs)]
        for name, process in pair:
            process.ask("load", name)
        for case in cases:
            compare_norms(case, ours.ask("check_op", case), theirs.ask("check_op", case))
            times: dict[str, list[float]] = {"tape": [], "torch": []}
            for number in range(settings.rounds):
                for name, process in reversed(pair) if number % 2 else pair:
                    times[name].append(process.ask("time_op", case, settings.seconds))
            yield case, {name: median(turns) for name, turns in times.items()}


def compare_norms(case: str, ours: list[float], theirs: list[float]) -> None:
    close = partial(math.isclose, rel_tol=CASES[case].tolerance)
    if len(ours) != len(theirs) or not all(map(close, ours, theirs)):
        raise BenchmarkError(
            f"the results and gradients of {case} have norms {ours} in tape, "
            f"but {theirs} in PyTorch: they are not doing the same work"
        )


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


def _added_memory(name: str, w: Workload, threads: int, way: str = "") -> float:
    """The peak over two steps, less what the process held with just the model built."""
    # A tiny model runs first, so that the library's own code is not charged to the step.
    with _ready(name, replace(w, B=min(w.B, 8), T=10, H=16), threads) as process:
        process.ask("run", 2)
        process.build(w, way or ways(name, w)[0])
        before = process.ask("memory")
        process.ask("run", 2)
        return float(process.ask("peak_memory") - before)


def _recording_time(name: str, w: Workload) -> float:
    # A wider model loads the kernels and touches the memory first, and leaves no plan that fits.
    with _ready(name, replace(w, H=w.H + 16), 1) as process:
        process.ask("run", 2)
        process.build(w, ways(name, w)[0])
        first, *later = process.ask("check")["seconds"]
        return float(first - median(later))


def _import_time(name: str, threads: int) -> float:
    code = f"from time import perf_counter as now; t = now(); import {name}; print(now() - t)"
    return float(printed_by(code, threads))


def _cold_training(root: Path, threads: int) -> float:
    """A run of one step, until it reports that step. It has validated by then, but not sampled."""
    with tempfile.TemporaryDirectory() as empty:
        command = ["-m", "tape", "train", "--steps", "1", "--out", f"{empty}/model.safetensors"]
        began, lines = perf_counter(), []
        variables = {"NUMBA_CACHE_DIR": empty}
        with python(command, threads, variables, root, stderr=subprocess.PIPE) as child:
            for line in child.stderr:
                if line.startswith("step 1/1") and "validation" in line:
                    seconds = perf_counter() - began
                    child.kill()
                    return seconds
                lines.append(line)
    raise BenchmarkError(f"tape train in {root} reported no step:\n{''.join(lines)}")


def _first_step(name: str, threads: int, env: dict[str, str]) -> float:
    began = perf_counter()
    with _ready(name, MEDIUM, threads, env) as process:
        process.ask("run", 1)
        return perf_counter() - began
