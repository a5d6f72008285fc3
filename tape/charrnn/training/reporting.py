"""What a run tells its user on standard error."""

import contextlib
import math
import shutil
import sys
import textwrap
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from tape.charrnn.data.items import LONG, Items, hint, spelled
from tape.charrnn.inference.model import Model
from tape.charrnn.options import flag
from tape.charrnn.training.trainer import Trainer
from tape.files import FilePath

_SILENCE = 10.0  # the most seconds between plain lines
_NOVELTY_CHARACTERS = 10_000  # that are written to see how many items are new
_OVERFIT = 0.05  # nats by which the last validation is worse than the best


class Reporter:
    """On a terminal progress is a bar, and elsewhere plain lines."""

    def __init__(self, trainer: Trainer, quiet: bool) -> None:
        self._trainer, self._quiet = trainer, quiet
        self._settings, self._progress = trainer.settings, trainer.progress
        self._model = Model(trainer.header, trainer.network)  # its weights move with the run's
        self._bar: Any = None
        self._taken = 0  # steps, by this process
        self._began = self._spoke = self._warm = time.perf_counter()
        self._loss = 0.0  # a running mean

    def say(self, line: str) -> None:
        self._spoke = time.perf_counter()
        if self._quiet:
            return
        with contextlib.suppress(OSError):  # a reader that has gone is no reason to lose the run
            if self._bar is None:
                print(line, file=sys.stderr, flush=True)
            else:
                self._bar.write(line, file=sys.stderr)

    def begin(self) -> None:
        trainer, s, step = self._trainer, self._settings, self._progress.step
        text, held, labels = trainer.text, trainer.held, self._model.labels
        unit, share = "bytes" if text.raw else "characters", f"the last {held:,}"
        if (stretches := trainer.header.text.stretches) > 1:
            share = f"{held:,}, from {stretches:,} places,"
        size = f"{len(text):,} {unit} of {len(text.vocabulary):,} kinds"
        if isinstance(text, Items):
            labelled = f" with {len(labels):,} labels" if labels else ""
            size, share = f"{len(text.texts):,} items{labelled}, {size}", f"{held:,} items"
        reason = ", as it is too short" if s.val_fraction else ""
        share = f"{share} are held out" if held else f"none is held out{reason}"
        share = "1 item is held out" if held == 1 and isinstance(text, Items) else share
        self.say(f"text: {text.name}, {size}; {share}")
        if text.folders and (note := text.folders.note()):
            self.say(printable(note))
        if not step and (advice := hint(text)):
            self.say(advice)
        epochs, weights = trainer.header.epochs(s.steps), trainer.network.shape.weight_count()
        ranks = f", on {trainer.ranks.size} ranks" if trainer.ranks.size > 1 else ""
        passes = f"{epochs:.2g}" if epochs < 10 else f"{epochs:,.0f}"
        self.say(f"run: {weights:,} parameters, {s.steps:,} steps, {passes} epochs{ranks}")
        self.say("settings: " + " ".join(f"{flag(k)} {value}" for k, value in asdict(s).items()))
        if step == s.steps:
            self.say("this run has already ended; a larger --steps makes it longer")
        elif step:
            self.say(f"resuming at step {step:,}")

    @contextlib.contextmanager
    def showing_progress(self) -> Iterator[None]:
        step, steps = self._progress.step, self._settings.steps
        if not self._quiet and step < steps and sys.stderr.isatty():
            from tqdm import tqdm

            layout = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {elapsed}<{remaining}{postfix}"
            # Left to itself, tqdm draws nothing on a terminal that reports no size.
            width = min(shutil.get_terminal_size().columns or 80, 120) - 1
            self._bar = tqdm(total=steps, initial=step, bar_format=layout, ncols=width, nrows=24)
        with contextlib.nullcontext() if self._bar is None else self._bar:
            yield
        self._bar = None

    def stepped(self, loss: float) -> None:
        self._taken += 1
        self._loss += (loss - self._loss) * max(0.1, 1 / self._taken)
        if self._taken == 1:  # the first step loads or compiles the kernels
            self._warm = time.perf_counter()
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss {self._loss:.3f}, {self._speed():,} chars/s", False)
            self._bar.update()
        elif time.perf_counter() - self._spoke > _SILENCE:
            self._say_step()

    def recorded(self, entry: dict[str, float]) -> dict[str, float]:
        """Report a new point of the loss curves, and return its line of the log."""
        step = self._progress.step
        if "val_loss" in entry:
            best = " (best)" if self._progress.best_step == step else ""
            self._say_step(f"  validation {entry['val_loss']:.4f}{best}")
        elif step == self._settings.steps and self._bar is None:
            self._say_step()
        return entry | {
            "epoch": self._trainer.header.epochs(step),
            "lr": self._trainer.lr_at(step - 1),
            "seconds": round(time.perf_counter() - self._began, 3),
            "chars_per_second": self._speed(),
        }

    def show_sample(self) -> None:
        if not self._quiet:
            model = self._model
            samples = model.sample("", 200, seed=self._settings.seed, count=5 if model.lines else 1)
            text = b"\n".join(samples).decode(errors="replace") if model.raw else "\n".join(samples)
            self.say(textwrap.indent(printable(text, "\n\t"), "  | ", lambda _: True))

    def say_novelty(self) -> None:
        if not self._quiet and isinstance(items := self._trainer.text, Items):
            count = max(20, min(1000, _NOVELTY_CHARACTERS * len(items.texts) // len(items)))
            samples = self._model.sample("", LONG, seed=self._settings.seed, count=count)
            known = {spelled(one[:LONG], items.raw) for one in items.texts}
            share = sum(one not in known for one in samples) / count
            self.say(f"{share:.0%} of {count:,} samples are new; the rest are in the list")

    def end(self, out: FilePath | None) -> None:
        progress, seconds = self._progress, time.perf_counter() - self._began
        if len(talking := self._trainer.ranks.gather(self._trainer.talking)) > 1:
            share = sum(talking) / len(talking) / seconds
            self.say(f"communication, with waiting: {share:.1%} of the time, on the average rank")
        if progress.step < self._settings.steps:
            cure = f" and saved {out}; add --resume to go on" if out else ""
            self.say(f"stopped at step {progress.step:,}{cure}")
            return
        summary = f"done in {seconds:,.1f} s"
        if progress.best_loss is not None:
            summary += (
                f": validation loss {progress.best_loss:.4f} nats per character "
                f"({progress.best_loss / math.log(2):.3f} bits), at step {progress.best_step:,}"
            )
        self.say(summary + (f"; the model is in {out}" if out else ""))
        if progress.best_loss is None or not progress.history:
            return
        if self._loss > math.log(len(self._model.vocabulary)) + 0.5:
            self.say("the loss is worse than blind guessing: try a lower --lr")
        elif progress.history[-1].get("val_loss", 0) > progress.best_loss + _OVERFIT:
            self.say("later steps overfit: try more --dropout, fewer --steps, or more text")

    def _say_step(self, more: str = "") -> None:
        total = f"{self._settings.steps:,}"
        self.say(
            f"step {self._progress.step:>{len(total)},}/{total}  loss {self._loss:.4f}  "
            f"{self._speed():,} chars/s{more}"
        )

    def _speed(self) -> int:
        steps, since = (self._taken - 1, self._warm) if self._taken > 1 else (1, self._began)
        characters = steps * self._settings.batch_size * self._settings.seq_length
        return round(characters / max(time.perf_counter() - since, 1e-9))


def printable(text: str, kept: str = "") -> str:
    """With its control characters spelled out, but for those that are `kept`."""
    return "".join(c if c.isprintable() or c in kept else repr(c)[1:-1] for c in text)
