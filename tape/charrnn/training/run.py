"""`train`: a whole run, from the checks before it to the last save."""

import contextlib
import os
import platform
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Annotated, NoReturn

import tape
from tape.charrnn import checkpoint
from tape.charrnn.data.items import Column, LabelColumn, Layout, Lines, NoHeader
from tape.charrnn.data.text import Include, Source, as_text, refuse_path
from tape.charrnn.inference.model import Model
from tape.charrnn.options import Option, checks_options
from tape.charrnn.settings import checked
from tape.charrnn.training.outputs import Outputs
from tape.charrnn.training.reporting import Reporter
from tape.charrnn.training.starting import new_run, resumed_run
from tape.charrnn.training.trainer import Alone, Ranks, Trainer
from tape.files import FilePath
from tape.parallel import Group

_ECHO = 2.0  # seconds in which a repeat is the same request: launchers send some signals twice


@checks_options
def train(
    text: Source,
    out: FilePath | None = None,
    *,
    resume: Annotated[bool, Option("go on with the run in MODEL, with its saved settings")] = False,
    force: Annotated[bool, Option("overwrite the model, log and plot if they exist")] = False,
    init_from: Annotated[
        FilePath | None, Option("start from another model's weights", metavar="MODEL")
    ] = None,
    extend_vocab: Annotated[bool, Option("with --init-from, add any new characters")] = False,
    log: Annotated[FilePath | None, Option("write the losses to this file, as JSON Lines")] = None,
    plot: Annotated[FilePath | None, Option("draw the loss curves (.png, .svg, .pdf)")] = None,
    sample_every: Annotated[int | None, Option("show a sample once in this many steps")] = None,
    quiet: Annotated[bool, Option("print no progress and no sample")] = False,
    group: Group | None = None,
    lines: Lines = False,
    column: Column = None,
    label_column: LabelColumn = None,
    no_header: NoHeader = False,
    include: Include = None,
    epochs: Annotated[
        float | None, Option("passes over the text, in place of --steps", 0, 1e9, "()")
    ] = None,
    **settings: float | str | None,
) -> Model:
    """Train on `text`, keep the run in the file `out`, and return the model that validated best.

    A `str` or `bytes` is the text itself; for files, pass a `Path` or `read_text(...)`. `settings`
    are the fields of `Settings`; those left out are chosen to suit the text. The other keywords
    are the options of `tape train`. With a `group`, every rank makes this call.

    Ctrl-C and SIGTERM save the run, and then raise `KeyboardInterrupt` and `SystemExit`. A run
    that diverges raises `FloatingPointError`, and leaves its last save as it was.

    >>> model = train("tick tock " * 100, steps=100, quiet=True)
    >>> model.sample("tick t", length=8, temperature=0)
    'tick tock tick'
    """
    given = checked(settings) | ({"epochs": float(epochs)} if epochs else {})
    if epochs and "steps" in given:
        raise ValueError("give --steps or --epochs, not both")
    if resume and (force or out is None):
        raise ValueError("--resume goes on with the file in --out, and so cannot go with --force")
    if extend_vocab and init_from is None:
        raise ValueError("--extend-vocab adds to a model's characters, so it needs --init-from")
    refuse_path("train", text)
    ranks = group or Alone()
    if ranks.size > 1 and not resume:
        given.setdefault("threads", _share_of_cores(ranks))
    given, layout = ranks.share(given), Layout(lines, column, label_column, no_header)
    if ranks.rank:  # only the first rank has files, and a voice
        out, init_from, log, plot, quiet = None, None, None, None, True

    earlier = earlier_text(out, resume, init_from, ranks)
    if resume and earlier and isinstance(text, os.PathLike) and os.path.isdir(text):
        include = include or earlier.include
    text = as_text(text, earlier.bytes if earlier else None, include=include)
    outputs = Outputs(out, log, plot)
    with outputs.claimed(text.files, resume, force):
        path = out if resume else init_from
        saved = ranks.share(None if path is None else checkpoint.read(path))
        if saved and resume:
            trainer = resumed_run(text, layout, given, ranks, saved)
        else:
            trainer = new_run(text, layout, given, ranks, saved, extend_vocab)
        del saved  # its arrays take several times the memory of the network
        reporter, threads = Reporter(trainer, quiet), trainer.settings.threads
        with _threads(threads), _put_off() as signals, outputs.recording(trainer.progress):
            reporter.begin()
            with reporter.showing_progress():
                _loop(trainer, outputs, reporter, signals, sample_every)
    reporter.end(out)
    if heard := max(ranks.gather(signals)):
        _stop(heard[0])
    header, best = ranks.share((trainer.header, trainer.best))
    trainer.network.load_state_dict(best)
    reporter.say_novelty()
    return Model(header, trainer.network)


def earlier_text(
    out: FilePath | None, resume: bool, init_from: FilePath | None, ranks: Ranks
) -> checkpoint.Corpus | None:
    """How the model that a run builds on read its text. Only the first rank needs the file."""
    path, found = out if resume else init_from, None
    if path is not None and ranks.rank == 0:
        if resume and not os.path.exists(path):
            raise FileNotFoundError(f"there is no {out} to resume; start without --resume")
        found = checkpoint.read_header(path).text
    return ranks.share(found)


def _loop(
    trainer: Trainer, outputs: Outputs, reporter: Reporter, signals: list[int],
    sample_every: int | None,
) -> None:  # fmt: skip
    """Step until the end, or until a rank has had a signal."""
    s, progress = trainer.settings, trainer.progress
    saved, stopping = progress.step, False
    try:
        while progress.step < s.steps and not stopping:
            loss, stopping = trainer.step(signals)
            reporter.stepped(loss)
            if entry := trainer.record():
                outputs.log(reporter.recorded(entry))
            if sample_every and progress.step % sample_every == 0:
                reporter.show_sample()
            is_last = stopping or progress.step == s.steps
            if is_last or progress.step % s.save_every == 0:
                try:
                    outputs.save(trainer.header, trainer.state())
                    saved = progress.step
                except PermissionError as error:  # as on Windows, while a program has it open
                    if is_last:
                        raise
                    warnings.warn(f"{error}; the run goes on unsaved for now", stacklevel=4)
    except FloatingPointError as error:
        out = outputs.model
        kept = f"{out} holds the run as of step {saved:,}" if out and saved else "nothing was saved"
        raise FloatingPointError(
            f"training diverged after step {progress.step:,}: {error}, and {kept}. "
            f"Start again with a lower --lr than {s.lr:g}"
        ) from None


@contextlib.contextmanager
def _put_off() -> Iterator[list[int]]:
    """Ctrl-C or SIGTERM only joins this list. If the user asks again, the run stops at once."""
    signals: list[int] = []
    since = 0.0

    def note(number: int, _: object) -> None:
        nonlocal since
        if not signals:
            signals.append(number)
            since = time.monotonic()
        elif time.monotonic() - since > _ECHO:
            _stop(number)

    with contextlib.ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:  # None could not be put back
                    handlers.callback(signal.signal, number, signal.signal(number, note))
        yield signals


def _stop(number: int) -> NoReturn:
    """Do what the signal asked for."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = tape.get_num_threads()
    tape.set_num_threads(count)
    try:
        yield
    finally:
        tape.set_num_threads(None)
        if tape.get_num_threads() != before:  # it had been set, and was not the default
            tape.set_num_threads(before)


def _share_of_cores(ranks: Ranks) -> int:
    """The threads that every rank can have without taking a neighbour's core."""
    neighbours = ranks.gather(platform.node()).count(platform.node())
    mine = min(tape.get_num_threads(), (os.cpu_count() or 1) // neighbours)
    return max(1, min(ranks.gather(mine)))
