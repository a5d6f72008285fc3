"""Timing the contenders of a workload in alternation, once they agree on its loss."""

import json
import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.contenders import SINGLE_THREADED, TITLES, ways
from benchmarks.processes import ROOT, BenchmarkError, Process, cpus, printed_by
from benchmarks.workloads import Workload, flops

TOLERANCE = 5e-5  # relative: above float32 rounding, and below leaving one tensor untrained
_HOPELESS = 1.5  # a way that is this much slower than its library's best gets no more rounds


@dataclass(frozen=True)
class Settings:
    peers: tuple[str, ...] = ()
    rounds: int = 7
    seconds: float = 0.25  # for each lane in each round
    threads: tuple[int, ...] = field(default_factory=lambda: tuple(sorted({1, len(cpus())})))
    against: Path | None = None  # another checkout of tape


@dataclass
class Lane:
    """One contender, written one way, at one thread count; and what was measured of it."""

    workload: Workload
    contender: str
    way: str
    threads: int
    version: str = ""
    flops: float = 0
    first_call: float = 0  # seconds
    peak_memory: float = 0  # MB
    losses: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # a mean step in each round, in seconds

    def __str__(self) -> str:
        return f"{TITLES[self.contender]} ({self.way}; threads: {self.threads})"

    @property
    def median(self) -> float:
        return median(self.times)

    @property
    def spread(self) -> float:
        return (max(self.times) - min(self.times)) / self.median


def entrants(w: Workload, settings: Settings) -> list[Lane]:
    entries = {"tape": ways("tape", w), "other": _ways_in(settings.against, w)}
    entries |= {peer: ways(peer, w) for peer in w.peers if peer in settings.peers}
    return [
        Lane(w, contender, way, threads)
        for threads in settings.threads
        for contender in entries
        if threads == 1 or contender not in SINGLE_THREADED
        for way in entries[contender]
    ]


def _ways_in(checkout: Path | None, w: Workload) -> list[str]:
    """The ways in which another checkout writes a workload: none, if it has none of that name."""
    code = (
        "import json; from benchmarks.contenders import ways; "
        f"from benchmarks.workloads import WORKLOADS; w = WORKLOADS.get({w.name!r}); "
        "print(json.dumps(ways('tape', w) if w else []))"
    )
    return json.loads(printed_by(code, root=checkout)) if checkout else []


def race(lanes: list[Lane], settings: Settings) -> list[Lane]:
    """Fill the lanes in. Returns all of tape's, and each peer's fastest at each thread count."""
    fill_cache(lanes[0].workload)
    if theirs := [lane.way for lane in lanes if lane.contender == "other"]:
        fill_cache(lanes[0].workload, theirs, settings.against or ROOT)
    with ExitStack() as stack:
        running = []
        for lane in lanes:
            root = settings.against if lane.contender == "other" else None
            process = Process(str(lane), lane.threads, root=root or ROOT)
            running.append((lane, stack.enter_context(process)))
        for lane, process in running:  # imports are not timed, so they can overlap
            process.send("load", "tape" if lane.contender == "other" else lane.contender)
        for lane, process in running:
            lane.version = process.receive()
        for lane, process in running:
            words = process.build(lane.workload, lane.way)["words"]
            lane.flops = flops(lane.workload, words, "table" in lane.way)
            first = process.ask("check")
            lane.losses, lane.first_call = first["losses"], first["seconds"][0]
            compare_losses(next(one for one in lanes if one.workload == lane.workload), lane)
        for number in range(settings.rounds):
            for lane, process in reversed(running) if number % 2 else running:
                lane.times.append(process.ask("time", settings.seconds))
                lane.peak_memory = process.ask("peak_memory")
            if number == 1:
                running = [pair for pair in running if not _is_hopeless(pair[0], lanes)]
    finished = [lane for lane, _ in running]
    return [one for one in finished if one is min(_rivals(one, finished), key=lambda x: x.median)]


def fill_cache(w: Workload, written: list[str] | None = None, root: Path = ROOT) -> None:
    """Have Numba compile tape's kernels in a process that is not measured."""
    with Process("tape", 1, root=root) as process:
        process.ask("load", "tape")
        for way in dict.fromkeys(written or ways("tape", w)):
            process.build(w, way)
            process.ask("run", 2)


def compare_losses(reference: Lane, lane: Lane) -> None:
    for updates, (expected, loss) in enumerate(zip(reference.losses, lane.losses, strict=True)):
        if not math.isclose(expected, loss, rel_tol=TOLERANCE):
            raise BenchmarkError(
                f"at step {updates + 1} the loss of {reference} is {expected}, "
                f"but that of {lane} is {loss}: they are not doing the same work"
            )


def _rivals(lane: Lane, lanes: list[Lane]) -> list[Lane]:
    """The lanes that differ from this one in their way alone, and itself. Ours stand alone."""
    if lane.contender in ("tape", "other"):
        return [lane]
    key = lane.workload, lane.contender, lane.threads
    return [one for one in lanes if (one.workload, one.contender, one.threads) == key]


def _is_hopeless(lane: Lane, lanes: list[Lane]) -> bool:
    return min(lane.times) > _HOPELESS * min(min(one.times) for one in _rivals(lane, lanes))
