"""The command line: `python -m benchmarks --help`."""

import argparse
import json
import math
import os
import shlex
import sys
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks import ops, recipe, trees
from benchmarks.contenders import PEERS
from benchmarks.processes import AVX2, BenchmarkError, Process, cpus
from benchmarks.race import Settings, entrants, race
from benchmarks.report import Results, markdown
from benchmarks.studies import STUDIES, single_ops
from benchmarks.workloads import GROUPS, WORKLOADS

DEFAULT = [*WORKLOADS, *STUDIES]
ON_REQUEST = ["ops", "recipe"]


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        _check(args)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    results, status = Results(), 0
    if args.avx2:
        os.environ.update(AVX2)  # for the workers
        results.machine += ", held to AVX2"
    try:
        _run(args, results)
    except KeyboardInterrupt:  # what has finished is still reported
        status = 130
    print(markdown(results))
    if args.json:
        args.json.write_text(json.dumps({"format": 1, **asdict(results)}, indent=1) + "\n")
    if args.chart and results.races:
        from benchmarks import chart

        chart.draw(results, args.chart)
    return status or int(bool(results.errors))


def _run(args: argparse.Namespace, results: Results) -> None:
    threads = tuple(sorted({1, args.threads}))
    settings = Settings(tuple(args.peers), args.rounds, args.seconds, threads, args.against)
    for name in dict.fromkeys(args.workloads):
        print(f"{name} ...", file=sys.stderr)
        try:
            if name in WORKLOADS:
                w = replace(WORKLOADS[name], trees=args.trees)
                _measure_peak(results, settings)
                results.races[name] = race(entrants(w, settings), settings)
            elif name in STUDIES:
                results.findings += STUDIES[name](settings)
            elif name == "ops":
                results.ops.update(single_ops(settings, ops.cases_of(args.ops)))
            else:
                results.findings += recipe.run(settings, args.text, args.train)
        except BenchmarkError as error:
            results.errors[name] = str(error)
            print(f"{name} failed: {error}", file=sys.stderr)


def _measure_peak(results: Results, settings: Settings) -> None:
    """Raise the known peak. It is tried before each race, so one busy moment cannot lower it."""
    for threads in settings.threads:
        with Process("NumPy", threads) as process:
            rate = process.ask("peak_gflops", settings.seconds)
        results.peak_gflops[threads] = max(rate, results.peak_gflops.get(threads, 0))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Time tape beside PyTorch, JAX and DyNet, and print the results as Markdown.",
    )
    add, usual = parser.add_argument, " (default: %(default)s)"
    add("workloads", nargs="*", metavar="WORKLOAD", default=DEFAULT,
        help=f"by default {', '.join(DEFAULT)}; cells and derivatives name several; "
             f"on request, {', '.join(ON_REQUEST)}")  # fmt: skip
    add("--peers", type=_names, default=[name for name in PEERS if find_spec(name)],
        help=f"none, or some of {','.join(PEERS)} (default: those installed)")  # fmt: skip
    add("--against", type=Path, metavar="FOLDER", help="another checkout of tape, to race too")
    add("--ops", type=_names, help="the ops that ops times, such as gelu,mul (default: all)")
    add("--rounds", type=int, default=Settings.rounds, help="turns for each contender" + usual)
    add("--seconds", type=float, default=Settings.seconds, help="length of a turn" + usual)
    add("--threads", type=int, help="the count to try besides 1 (default: all CPUs)")
    add("--avx2", action="store_true", help="hold every library to AVX2")
    add("--json", type=Path, metavar="FILE", help="also write every measurement here")
    add("--chart", type=Path, metavar="FILE", help="also draw the races, as .svg, .png or .pdf")
    add("--trees", metavar="FOLDER", help="holds SST's train.txt (default: random trees)")
    add("--text", type=Path, metavar="FILE", help="what recipe trains on, in UTF-8")
    add("--train", metavar="'OPTIONS'", type=shlex.split,
        help="for recipe's `tape train`, as --train='...' (default: the docs' recipe)")  # fmt: skip
    return parser


def _names(text: str) -> list[str]:
    return [] if text == "none" else [name.strip() for name in text.split(",")]


def _check(args: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail minutes later, and complete the arguments."""
    if sys.platform != "linux":
        raise ValueError("pinning processes to CPUs and reading their memory needs Linux")
    args.workloads = [one for name in args.workloads for one in GROUPS.get(name, [name])]
    for name in args.workloads:
        if name not in (known := [*DEFAULT, *GROUPS, *ON_REQUEST]):
            raise ValueError(f"there is no workload {name!r}; choose from {', '.join(known)}")
    for name in args.peers:
        if name not in PEERS:
            raise ValueError(f"--peers: there is no peer {name!r}; choose from {', '.join(PEERS)}")
        if not find_spec(name):
            raise ValueError(f"--peers: {name} is not installed; pip install '.[bench]' brings it")
    args.threads = len(cpus()) if args.threads is None else args.threads
    if not 1 <= args.threads <= len(cpus()):
        raise ValueError(f"--threads must be from 1 to the {len(cpus())} CPUs at hand")
    if args.rounds < 1 or not 0 < args.seconds < math.inf:
        raise ValueError("--rounds and --seconds must be above 0")
    for path in filter(None, (args.json, args.chart)):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: name a file in a folder that exists")
    if args.chart and args.chart.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise ValueError("--chart must end in .svg, .png or .pdf")
    if args.chart and not find_spec("matplotlib"):
        raise ValueError("--chart needs matplotlib")
    if args.chart and not set(args.workloads) & set(WORKLOADS):
        raise ValueError(f"--chart needs one of {', '.join(WORKLOADS)} to draw")
    ops.cases_of(args.ops)
    if args.ops and "ops" not in args.workloads:
        raise ValueError("--ops is for the study ops: python -m benchmarks ops --ops ...")
    if "ops" in args.workloads and "torch" not in args.peers:
        raise ValueError("ops needs PyTorch among the peers")
    for part in ("tape/__init__.py", "benchmarks/worker.py") if args.against else ():
        if not (args.against / part).is_file():  # else the installed tape would run in its name
            raise ValueError(f"--against: {args.against} is no checkout of tape: it lacks {part}")
    if args.trees:
        args.trees = str(Path(args.trees).resolve())  # workers run in another folder
        trees.load(replace(WORKLOADS["tree"], trees=args.trees))
    if "recipe" in args.workloads and not (args.text and args.text.is_file()):
        raise ValueError("recipe needs --text, with a text file that exists")


if __name__ == "__main__":
    sys.exit(main())
