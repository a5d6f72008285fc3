"""A whole run of `tape train`, from start to held-out loss."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

from benchmarks.processes import BenchmarkError, python
from benchmarks.race import Settings, fill_cache
from benchmarks.studies import MEDIUM, Finding

OPTIONS = (  # the recipe of docs/char-rnn.md
    "--hidden 288 --embedding 256 --steps 3100 --lr 0.008 --weight-decay 0.12 --dropout 0.1 "
    "--val-every 3100"
)


def run(settings: Settings, text: Path, options: list[str]) -> Iterator[Finding]:
    fill_cache(MEDIUM)
    command = " ".join(["tape train TEXT", *options])
    for threads in settings.threads:
        seconds, loss = _train(text.resolve(), options, threads)
        yield Finding(f"`{command}`, threads: {threads} (s)", {"tape": seconds}, 0)
        yield Finding("Its held-out loss (nats per character)", {"tape": loss}, 3)


def _train(text: Path, options: list[str], threads: int) -> tuple[float, float]:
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
        raise BenchmarkError("tape train held no text out, so it has no loss to report")
    return seconds, last["val_loss"]
