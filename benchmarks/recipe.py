"""A whole run of `tape train` against a whole run of PyTorch, from start to held-out loss."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

from benchmarks.processes import BenchmarkError, Process, python
from benchmarks.race import Settings, fill_cache
from benchmarks.studies import MEDIUM, Finding
from benchmarks.workloads import RECIPE as R

OPTIONS = (
    f"--layers {R.layers} --hidden {R.H} --embedding {R.E} --batch-size {R.B} --seq-length {R.T} "
    f"--steps {R.steps} --lr {R.lr} --dropout {R.dropout} --weight-decay {R.weight_decay}"
)


def run(settings: Settings, text: Path, options: list[str], steps: int) -> Iterator[Finding]:
    """PyTorch runs `steps` of its recipe. Short of all, its time is scaled and it has no loss."""
    fill_cache(MEDIUM)
    command = " ".join(["tape train TEXT", *options])
    for threads in settings.threads:
        seconds, losses, note = {}, {}, ""
        seconds["tape"], losses["tape"] = _tape(text.resolve(), options, threads)
        if "torch" in settings.peers:
            seconds["torch"], loss = _torch(text.resolve(), steps, threads)
            if steps == R.steps:
                losses["torch"] = loss
            else:
                note = f"; PyTorch's is scaled up from {steps} of its {R.steps} steps"
        yield Finding(f"`{command}`, threads: {threads} (s{note})", seconds, 0)
        yield Finding("Its held-out loss (nats per character)", losses, 3)


def _tape(text: Path, options: list[str], threads: int) -> tuple[float, float]:
    from tape import load_metadata

    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.safetensors")
        command = ["-m", "tape", "train", str(text), *options, "--out", str(model)]
        start = perf_counter()
        child = python(command, threads, {}, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        errors = child.communicate()[1]
        seconds = perf_counter() - start
        if child.returncode:
            raise BenchmarkError(f"tape train ended with status {child.returncode}:\n{errors}")
        last = json.loads(load_metadata(model)["progress"])["history"][-1]
    if "val_loss" not in last:
        raise BenchmarkError("tape train held no text out, so it has no loss to compare")
    return seconds, last["val_loss"]


def _torch(text: Path, steps: int, threads: int) -> tuple[float, float]:
    start = perf_counter()
    with Process("PyTorch", threads) as process:
        result = process.ask("recipe", str(text), steps)
        return perf_counter() - start + result["remaining"], result["loss"]
