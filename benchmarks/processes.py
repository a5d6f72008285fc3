"""Starting workers, and keeping them off the CPU until they are asked for something."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.workloads import Workload

ROOT = Path(__file__).resolve().parent.parent
# What holds each library to AVX2. DyNet's wheel has no wider code.
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


class BenchmarkError(Exception):
    """A result that cannot be trusted, or could not be had."""


def cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def python(
    arguments: list[str], threads: int, env: dict[str, str], root: Path = ROOT, **streams: Any
) -> Any:
    """Start Python in a checkout, pinned to `threads` CPUs, with every thread pool told so."""
    pools = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"
    allowed = cpus()[-threads:]
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=root,
        env={**os.environ, **dict.fromkeys(pools, str(threads)), **env},
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        text=True,
        **streams,
    )


def printed_by(code: str, threads: int = 1, root: Path = ROOT) -> str:
    child = python(["-c", code], threads, {}, root, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    printed, errors = child.communicate()
    if child.returncode:
        raise BenchmarkError(f"`{code}` failed in {root}:\n{errors}")
    return str(printed)


class Process(contextlib.AbstractContextManager["Process"]):
    """A worker. It is suspended between questions, so its idle threads cannot spin."""

    def __init__(
        self, name: str, threads: int, env: dict[str, str] | None = None, root: Path = ROOT
    ) -> None:
        self.name = name
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._child = python(["-m", "benchmarks.worker"], threads, env or {}, root, **pipes)

    def send(self, command: str, *arguments: Any) -> None:
        self._child.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # `receive` says why it died
            print(json.dumps([command, arguments]), file=self._child.stdin, flush=True)

    def receive(self) -> Any:
        line = self._child.stdout.readline()
        if not line:
            code = self._child.wait()
            self._log.seek(0)
            raise BenchmarkError(f"{self.name} ended with status {code}:\n{self._log.read()}")
        self._child.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def ask(self, command: str, *arguments: Any) -> Any:
        self.send(command, *arguments)
        return self.receive()

    def build(self, w: Workload, way: str) -> Any:
        return self.ask("build", asdict(w), way)

    def __exit__(self, *exception: object) -> None:
        self._child.kill()
        self._child.communicate()
        self._log.close()
