"""The results as Markdown."""

import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.contenders import TITLES
from benchmarks.processes import cpus
from benchmarks.race import Lane
from benchmarks.studies import Finding


def machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    model = names[0] if names else platform.machine()
    return f"{model}, {len(cpus())} CPUs, Python {platform.python_version()}"


@dataclass
class Results:
    machine: str = field(default_factory=machine)
    peak_gflops: dict[int, float] = field(default_factory=dict)  # by thread count
    races: dict[str, list[Lane]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    ops: dict[str, dict[str, float]] = field(default_factory=dict)  # seconds, by contender
    errors: dict[str, str] = field(default_factory=dict)


def best(lanes: list[Lane], contender: str, threads: int | None = None) -> Lane | None:
    """A contender's fastest lane, at one thread count or at any."""
    own = [one for one in lanes if one.contender == contender and threads in (None, one.threads)]
    return min(own, key=lambda lane: lane.median, default=None)


def duration(seconds: float) -> str:
    return f"{_number(seconds * 1e6)} µs" if seconds < 1e-3 else f"{_number(seconds * 1e3)} ms"


def markdown(results: Results) -> str:
    lanes = [lane for race in results.races.values() for lane in race]
    versions = sorted({f"{TITLES[lane.contender]} {lane.version}" for lane in lanes})
    parts = [", ".join([results.machine, *versions]) + "."]
    if lanes:
        peaks = ", ".join(f"{rate:.0f} on {count}" for count, rate in results.peak_gflops.items())
        parts += [
            "A step's median time, and in brackets how many times as fast tape is.",
            "### One thread",
            _ratios(results, 1),
            "### Each at its best thread count",
            _ratios(results, None),
            "### In detail",
            f"The peak is NumPy's best float32 matrix product, in GFLOP/s by CPUs: {peaks}.",
            _details(results),
        ]
    if results.findings:
        names = [name for name in TITLES if any(name in one.values for one in results.findings)]
        rows = [
            [what, *[f"{values[name]:.{decimals}f}" if name in values else "" for name in names]]
            for what, values, decimals in results.findings
        ]
        parts += ["### Other measures", _table(["Measure", *map(TITLES.__getitem__, names)], rows)]
    if results.ops:
        ratios = {case: times["torch"] / times["tape"] for case, times in results.ops.items()}
        rows = [
            [case, *map(duration, results.ops[case].values()), f"{ratios[case]:.2f}×"]
            for case in sorted(ratios, key=ratios.__getitem__)
        ]
        header = ["Op", "tape", "PyTorch", "tape's speed"]
        parts += [
            "### Ops, forward and backward",
            _table(header, rows),
        ]
    if results.errors:
        parts.append(f"**Failed: {', '.join(results.errors)}.**")
    return "\n\n".join(parts)


def _ratios(results: Results, threads: int | None) -> str:
    names = [name for name in TITLES if any(best(race, name) for race in results.races.values())]
    rows = []
    for workload, lanes in results.races.items():
        ours, row = best(lanes, "tape", threads), [f"`{workload}`"]
        for lane in [best(lanes, name, threads) for name in names]:
            if lane is None or ours is None:
                row.append("")
            else:
                ratio = "" if lane is ours else f" ({lane.median / ours.median:.2f}×)"
                row.append(duration(lane.median) + ratio)
        rows.append(row)
    return _table(["Workload", *[TITLES[name] for name in names]], rows)


def _details(results: Results) -> str:
    header = "Workload,Library,Threads,Median,Spread,GFLOP/s,Of peak,First call,Peak memory"
    rows = []
    for workload, lanes in results.races.items():
        for lane in sorted(lanes, key=lambda lane: list(TITLES).index(lane.contender)):
            rate = lane.flops / lane.median / 1e9
            rows.append(
                [
                    f"`{workload}`",
                    f"{TITLES[lane.contender]} ({lane.way})",
                    str(lane.threads),
                    duration(lane.median),
                    f"{lane.spread:.0%}",
                    _number(rate),
                    f"{rate / results.peak_gflops[lane.threads]:.0%}",
                    duration(lane.first_call),
                    f"{lane.peak_memory:.0f} MB",
                ]
            )
    return _table(header.split(","), rows, labels=2)


def _number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:.{1 if abs(value) >= 10 else 2}f}"


def _table(header: list[str], rows: Iterable[list[str]], labels: int = 1) -> str:
    rule = ["---"] * labels + ["---:"] * (len(header) - labels)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])
