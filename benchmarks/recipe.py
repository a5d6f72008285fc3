"""A whole run of `tape train`, from start to held-out loss."""

import json
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

from benchmarks.contenders import TITLES
from benchmarks.processes import ROOT, BenchmarkError, python
from benchmarks.race import Settings
from benchmarks.studies import Finding

_COMMAND = re.compile(r"^tape train tinyshakespeare\.txt --out \S+(.*)", re.MULTILINE)


def options_of(checkout: Path) -> list[str]:
    """The recipe for Tiny Shakespeare, as a checkout's own docs give it."""
    page = checkout / "docs" / "char-rnn.md"
    found = page.is_file() and _COMMAND.search(page.read_text("utf-8").replace("\\\n", " "))
    if not found:
        raise BenchmarkError(f"{page} gives no recipe; pass one as --train='...'")
    return shlex.split(found[1])


def run(settings: Settings, text: Path, options: list[str] | None) -> Iterator[Finding]:
    """Each checkout runs its own recipe, unless there are `options` for both."""
    roots = {"tape": ROOT} | ({"other": settings.against} if settings.against else {})
    recipes = {name: options_of(roots[name]) if options is None else options for name in roots}
    commands = "; ".join(
        f"{TITLES[name]}: `{' '.join(['tape train TEXT', *recipes[name]])}`" for name in roots
    )
    for name, root in roots.items():  # Numba compiles off the clock
        _train(root, text, [*recipes[name], *_briefly(recipes[name])], max(settings.threads))
    for threads in settings.threads:
        seconds, losses = {}, {}
        for name, root in roots.items():
            seconds[name], losses[name] = _train(root, text, recipes[name], threads)
        yield Finding(f"A whole run, threads: {threads} (s). {commands}", seconds, 1)
        yield Finding("Its held-out loss (nats per character)", losses, 3)
        if settings.against:
            ratio = seconds["other"] / seconds["tape"]
            yield Finding("How many times as fast tape is", {"other": ratio})


def _briefly(options: list[str]) -> list[str]:
    """What cuts a run short. The last of two like options counts, but --steps bars --epochs."""
    by_epochs = any(option.startswith("--epochs") for option in options)
    return ["--epochs", "0.01"] if by_epochs else ["--steps", "10"]


def _train(root: Path, text: Path, options: list[str], threads: int) -> tuple[float, float]:
    from tape import load_metadata

    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.safetensors")
        command = ["-m", "tape", "train", str(text.resolve()), *options, "--out", str(model)]
        start = perf_counter()
        child = python(
            command, threads, {}, root, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        errors = child.communicate()[1]
        seconds = perf_counter() - start
        if child.returncode:
            raise BenchmarkError(
                f"tape train in {root} ended with status {child.returncode}:\n{errors}"
            )
        last = json.loads(load_metadata(model)["progress"])["history"][-1]
    if "val_loss" not in last:
        raise BenchmarkError("tape train held no text out, so it has no loss to report")
    return seconds, last["val_loss"]
