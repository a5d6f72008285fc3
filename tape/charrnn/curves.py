"""The loss curves, as JSON Lines and as a picture."""

import json
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

from tape.charrnn.reading import PathLike, is_log
from tape.files import atomic_write

_PICTURES = ("png", "svg", "pdf", "jpg", "jpeg")


def open_log(path: PathLike, step: int) -> TextIO:
    """The log of a run that is at `step`, without what a killed run wrote after its last save."""
    if step and os.path.isfile(path):
        lines = Path(path).read_bytes().splitlines(keepends=True)
        while lines and _after(lines[-1], step):
            lines.pop()
        os.truncate(path, sum(map(len, lines)))
    return open(path, "a" if step else "w", encoding="utf-8", buffering=1)


def require_log(path: PathLike | None) -> None:
    """A resumed run adds to its log, which would spoil any other file."""
    if path is not None and os.path.isfile(path) and os.path.getsize(path) and not is_log(path):
        raise FileExistsError(f"--log {path} exists and is not a training log; choose another name")


def _after(line: bytes, step: int) -> bool:
    try:
        return bool(json.loads(line)["step"] > step)
    except (ValueError, TypeError, KeyError):
        return line.startswith(b"{") and not line.endswith(b"\n")  # cut off by the kill


def require_plottable(path: PathLike | None) -> None:
    if path is None:
        return
    if _kind(path) not in _PICTURES:
        raise ValueError(f"--plot {path}: the name must end in .{', .'.join(_PICTURES)}")
    if find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib: pip install matplotlib")


def draw(path: PathLike, history: Sequence[dict[str, float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for key, label, marker in (("loss", "training", ""), ("val_loss", "validation", "o")):
        if points := [(entry["step"], entry[key]) for entry in history if key in entry]:
            axes.plot(*zip(*points, strict=True), marker=marker, markersize=4, label=label)
    if len(history) > 40:  # the first plunge would flatten the rest
        early = len(history) // 40
        top = max(max(entry["loss"], entry.get("val_loss", 0)) for entry in history[early:])
        axes.set_ylim(top=1.05 * top)
    axes.set(xlabel="step", ylabel="nats per character")
    axes.grid(alpha=0.3)
    axes.legend()
    with atomic_write(path) as file:
        figure.savefig(file, format=_kind(path), dpi=120)


def _kind(path: PathLike) -> str:
    return Path(path).suffix[1:].lower()
