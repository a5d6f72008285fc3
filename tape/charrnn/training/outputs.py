"""The files of a run: its model, its log and its plot. No two runs can overwrite each other's."""

import contextlib
import errno
import json
import os
import sys
import tempfile
import zlib
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

import tape
from tape.charrnn import checkpoint
from tape.charrnn.data.reading import is_log
from tape.files import FilePath, atomic_write

_CURE = "give each run files of its own, or start the ranks of one run with mpiexec"
_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_WINDOWS = sys.platform == "win32"


class Outputs:
    """Any of the three paths may be None."""

    def __init__(self, model: FilePath | None, log: FilePath | None, plot: FilePath | None) -> None:
        self.model, self._log, self._plot = model, log, plot
        self._log_file: TextIO | None = None
        self._last_saved: dict[str, str] | None = None

    @contextlib.contextmanager
    def claimed(self, texts: list[str], resume: bool, force: bool) -> Iterator[None]:
        """Keep other runs from these files, once it is seen that writing them destroys nothing."""
        log, plot = self._log, self._plot
        paths = {"--out": self.model, "--log": log, "--plot": plot}
        with contextlib.ExitStack() as locks:
            for option, path in _writable(paths, texts):
                locks.enter_context(_locked(option, path))
                if os.path.exists(path) and not (resume or force):
                    cure = "--resume goes on with it, and " if option == "--out" else ""
                    raise FileExistsError(f"{path} exists; {cure}--force overwrites it")
            if plot is not None and Path(plot).suffix.lower() not in _PICTURES:
                raise ValueError(f"--plot {plot}: the name must end in {', '.join(_PICTURES)}")
            if plot is not None and find_spec("matplotlib") is None:
                raise ImportError("--plot needs matplotlib: pip install matplotlib")
            if resume and log and os.path.isfile(log) and os.path.getsize(log) and not is_log(log):
                raise FileExistsError(f"--log {log} is not a training log; choose another name")
            self._last_saved = self._metadata()
            yield

    @contextlib.contextmanager
    def recording(self, progress: checkpoint.Progress) -> Iterator[None]:
        """Keep the log open, and draw the plot however the run ends."""
        self._log_file = None if self._log is None else _open_log(self._log, progress.step)
        try:
            yield
        finally:
            if self._log_file is not None:
                with contextlib.suppress(BrokenPipeError), piping():
                    self._log_file.close()
            if self._plot is not None and progress.history:
                _draw(self._plot, progress.history)

    def log(self, entry: dict[str, float]) -> None:
        if self._log_file is not None:
            with contextlib.suppress(BrokenPipeError), piping():
                self._log_file.write(json.dumps(entry) + "\n")

    def save(self, header: checkpoint.Header, groups: dict[str, checkpoint.Arrays]) -> None:
        """It looks for another writer first, as a cluster's locks may not reach all its nodes."""
        if self.model is not None:
            if self._metadata() not in (None, self._last_saved):
                raise FileExistsError(f"another run has written --out {self.model}; {_CURE}")
            checkpoint.write(self.model, header, **groups)
            self._last_saved = self._metadata()

    def _metadata(self) -> dict[str, str] | None:
        try:
            return None if self.model is None else tape.load_metadata(self.model)
        except (FileNotFoundError, ValueError):  # no model is there to lose
            return None


@contextlib.contextmanager
def piping() -> Iterator[None]:
    """A closed pipe raises `BrokenPipeError`, even on Windows, which calls it EINVAL."""
    try:
        yield
    except OSError as error:
        if _WINDOWS and error.errno == errno.EINVAL:
            raise BrokenPipeError(errno.EPIPE, "Broken pipe") from error
        raise


def _writable(
    paths: dict[str, FilePath | None], texts: list[str]
) -> Iterator[tuple[str, FilePath]]:
    """The outputs that are files. Each must be one that can be written, and have no other use."""
    taken = {os.path.realpath(file): "the text" for file in texts}
    for option, path in paths.items():
        if path is None:
            continue
        real = os.path.realpath(path)
        if (owner := taken.setdefault(real, option)) != option:
            raise ValueError(f"{option} {path} would overwrite {owner}")
        if os.path.isdir(real) or not os.path.basename(path):
            raise ValueError(f"{option} must name a file, and {os.fspath(path)!r} is a folder")
        if option == "--log" and os.path.exists(path) and not os.path.isfile(path):
            continue  # a pipe or a terminal
        if os.path.exists(real) and not (os.path.isfile(real) and os.access(real, os.W_OK)):
            raise PermissionError(f"cannot write {path}: it is read-only, or no ordinary file")
        try:
            tempfile.TemporaryFile(dir=(folder := os.path.dirname(real))).close()
        except OSError as error:
            raise type(error)(f"cannot write {path} in {folder}: {error.strerror}") from None
        yield option, path


@contextlib.contextmanager
def _locked(option: str, path: FilePath) -> Iterator[None]:
    """Lock a hidden file beside `path`. A lock ends with its process, so none is ever stale."""
    folder, name = os.path.split(os.path.realpath(path))
    lock = os.path.join(folder, f".{name[:40]}.{zlib.crc32(os.fsencode(name)):08x}.lock")
    with contextlib.ExitStack() as held:
        while True:
            file = held.enter_context(open(lock, "ab"))
            if not _try_to_lock(file.fileno()):
                raise FileExistsError(f"another run is writing {option} {path}; {_CURE}")
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), os.stat(lock)):
                    break
            held.close()  # the run that had it removed it before we had the lock
        try:
            yield
        finally:
            if sys.platform == "win32":  # it removes no file that anyone has open
                held.close()
            with contextlib.suppress(OSError):
                os.unlink(lock)


def _try_to_lock(descriptor: int) -> bool:
    """False if another holds the lock. Where there are no locks, `Outputs.save` is the guard."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def _open_log(path: FilePath, step: int) -> TextIO:
    """The log of a run that is at `step`, without what a killed run wrote after its last save."""
    if step and os.path.isfile(path):
        lines = Path(path).read_bytes().splitlines(keepends=True)
        while lines and _is_after(lines[-1], step):
            lines.pop()
        os.truncate(path, sum(map(len, lines)))
    return open(path, "a" if step else "w", encoding="utf-8", buffering=1)


def _is_after(line: bytes, step: int) -> bool:
    try:
        return bool(json.loads(line)["step"] > step)
    except (ValueError, TypeError, KeyError):
        return line.startswith(b"{") and not line.endswith(b"\n")  # cut off by the kill


def _draw(path: FilePath, history: list[dict[str, float]]) -> None:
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
        figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=120)
