"""The process of one contender. It answers each line of JSON on its input with another."""

import importlib
import json
import os
import re
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks import ops, problems
from benchmarks.workloads import Workload

CHECKED = 0, 1, 2, 0  # the batches of the first steps; the repeat shows what the updates did


class Commands:
    """What `Process.ask` can call."""

    def load(self, contender: str) -> str:
        self.library = importlib.import_module(f"benchmarks.contenders.with_{contender}")
        return str(self.library.VERSION)

    def build(self, workload: dict[str, Any], way: str) -> dict[str, float]:
        w = Workload(**workload)
        self.problem, self.done = problems.make(w), 0
        start = perf_counter()
        self.step = self.library.build(w, self.problem.weights, way)
        return {"seconds": perf_counter() - start, "words": self.problem.words}

    def check(self) -> dict[str, Any]:
        """The first steps' losses and times. They also warm everything up."""
        losses, seconds = [], []
        for index in CHECKED:
            start = perf_counter()
            losses.append(self.step(self.problem.batches[index]))
            seconds.append(perf_counter() - start)
        return {"losses": losses, "seconds": seconds}

    def run(self, steps: int) -> None:
        batches = self.problem.batches
        for index in range(self.done, self.done + steps):
            loss = self.step(batches[index % len(batches)])
        self.done += steps
        if not np.isfinite(loss):
            raise FloatingPointError(f"the loss is {loss} after {self.done} steps")

    def time(self, seconds: float) -> float:
        """The mean time of a step, over `seconds` or a little more."""
        start, before, steps = perf_counter(), self.done, self.problem.stride
        while True:
            self.run(steps)
            if (spent := perf_counter() - start) >= seconds:
                return spent / (self.done - before)
            if spent < seconds / 10:  # so that this loop costs a short step nothing
                steps *= 2

    def check_op(self, name: str) -> list[float]:
        """The norms of an op's results and gradients, which do not depend on their layout."""
        arrays = self._op(name, ops.Clock())
        return [float(np.linalg.norm(array.astype(np.float64))) for array in arrays]

    def time_op(self, name: str, seconds: float) -> float:
        """The mean time of an op and its backward, over `seconds` or a little more."""
        clock, calls, end = ops.Clock(), 0, perf_counter() + seconds
        self._op(name, ops.Clock())  # the other process has had the caches
        while not calls or perf_counter() < end:
            self._op(name, clock)
            calls += 1
        return clock.seconds / calls

    def _op(self, name: str, clock: ops.Clock) -> Any:
        case = ops.CASES[name]
        arrays = [ops.draw(spec, seed) for seed, spec in enumerate(case.inputs)]
        return self.library.op(case, arrays, clock)

    def memory(self) -> float:
        return _megabytes("VmRSS")

    def peak_memory(self) -> float:
        return _megabytes("VmHWM")

    def peak_gflops(self, seconds: float) -> float:
        """The best GFLOP/s of NumPy's float32 matrix product."""
        size, best = 1536, 0.0
        a, b, out = np.random.default_rng(0).random((3, size, size), np.float32)
        end = perf_counter() + seconds
        while (start := perf_counter()) < end or not best:
            np.matmul(a, b, out=out)
            best = max(best, 2 * size**3 / (perf_counter() - start) / 1e9)
        return best


def _megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+) kB", status)[0]) / 1024


def main() -> None:
    os.setpgrp()  # if the parent dies while we are suspended, the kernel then ends us
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints must not mix with the answers
    commands = Commands()
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(getattr(commands, name)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
