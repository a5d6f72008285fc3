"""`Trainer`: the state of a run, and the step that moves it on.

The place in the text, the learning rate and all chance are functions of the seed and the step's
number. So no look at the model can disturb them, a resumed run finds them again, and any number
of ranks agree on them.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from tape import Graph, optim
from tape.charrnn import checkpoint, feeds, scoring
from tape.charrnn.network import Network
from tape.charrnn.reading import PathLike
from tape.charrnn.settings import MOST_VALIDATED, OPTIMIZERS
from tape.charrnn.signals import StopRequest
from tape.charrnn.soap import Soap
from tape.charrnn.starting import Start
from tape.charrnn.text import Text
from tape.parallel import Group

_WARM_UP = 30  # steps
_CLIP = 1.0
_FORGET = 1 / 64  # the chance that a lane starts a step from zeros, as sampling will
_HOPELESS = 1000.0  # nats per character


class Trainer:
    def __init__(self, start: Start, text: Text, group: Group | None = None) -> None:
        self.header, self.group = start.header, group
        self.settings = s = start.header.settings
        self.progress = start.header.progress
        self.talking = 0.0  # seconds in which this rank spoke with, or waited for, the others

        self.feed = feeds.feed_for(text, self.header.symbols, s.val_fraction, s.seed)
        self._lanes = group.portion(s.batch_size) if group else slice(0, s.batch_size)

        self.network = Network(self.header.shape, np.random.default_rng(0))
        self.network.load_state_dict(start.arrays["latest"])
        self.best = start.arrays.get("best", {})
        self._parameters = self.network.parameters()
        build = OPTIMIZERS[s.optimizer].build
        self._optimizer = build(self.network, lr=s.lr, weight_decay=s.weight_decay)
        if group and isinstance(self._optimizer, Soap):
            self._optimizer.agree = group.share
        warmup = min(_WARM_UP, s.steps // 10)
        self.lr_at = optim.LinearSchedule(self._optimizer, s.steps, warmup=warmup).lr_at
        state = self.network.zero_state(s.batch_size)
        if self.progress.step:
            self._optimizer.load_state_dict(start.arrays["optimizer"])
            saved = start.arrays["carried"].get("state")
            if saved is None or saved.shape != state.shape:
                raise ValueError(f"it has no carried state of shape {state.shape}")
            state[...] = saved
        self._state = state[:, self._lanes].copy()

    def _learn(self, part: feeds.Part, masks: Any) -> tuple[float, int]:
        """Add a part's gradient. Returns its total loss, and its characters."""
        g, carries = Graph(), self.feed.carries_state
        state = self._state if carries else self.network.zero_state(len(part.lanes))
        masks = None if masks is None else masks[:, part.lanes]
        losses, targets, last = scoring.surprise(g, self.network, part, state, masks)
        share = self._state.shape[1] * self.settings.seq_length  # this rank's symbols, on average
        g.backward(total := g.sum(losses), 1 / share)
        if carries:
            self._state = last.data.copy()
        return total.item(), int(self.header.symbols.sizes[targets].sum())

    def step(self, request: StopRequest) -> tuple[float, int]:
        """Learn from one batch. Returns its loss, and a signal that any rank has had, or 0."""
        s, step, lanes = self.settings, self.progress.step, self._lanes
        rng = np.random.default_rng([s.seed, step + 1])
        self._state[:, rng.random(s.batch_size)[lanes] < _FORGET] = 0
        masks = None
        if s.dropout:
            kept = rng.random((s.layers, s.batch_size, s.hidden), np.float32) >= s.dropout
            masks = kept * np.float32(1 / (1 - s.dropout))

        with np.errstate(all="ignore"):  # NaN is caught below
            parts = self.feed.parts(step, s.batch_size, s.seq_length, lanes, rng)
            sums, signal = [self._learn(part, masks) for part in parts], request.number
            if self.group:
                with self._clock():
                    self.group.average_gradients(self._parameters, weight=self._state.shape[1])
                    shares, signals = zip(*self.group.gather((sums, signal)), strict=True)
                sums, signal = [one for share in shares for one in share], max(signals)
        loss = sum(total for total, _ in sums) / sum(count for _, count in sums)
        if not loss < _HOPELESS:
            raise FloatingPointError(f"the loss is {loss:.4g}")
        try:
            optim.clip_grad_norm(self._parameters, _CLIP)
        except FloatingPointError:
            raise FloatingPointError("the gradient is not finite") from None
        self._optimizer.lr = self.lr_at(step)
        self._optimizer.step()
        self.progress.step += 1
        return loss, signal

    def validate(self) -> float:
        """The loss on the held-out text. The weights are kept if it is the lowest yet."""
        feed = self.feed
        if isinstance(feed, feeds.Stream):
            loss = scoring.mean_loss(
                self.network, feed.held_out, self.header.symbols, MOST_VALIDATED
            )
        else:
            totals = scoring.item_losses(self.network, feed.listed, feed.held_out)
            loss = float(totals.sum() / feed.listed.characters[feed.held_out].sum())
        if not loss < _HOPELESS:
            raise FloatingPointError(f"the validation loss is {loss:.4g}")
        if self.progress.best_loss is None or loss < self.progress.best_loss:
            self.progress.best_loss, self.progress.best_step = loss, self.progress.step
            self.best = self.network.state_dict()
        return loss

    def save(self, path: PathLike | None) -> None:
        """Bring `best` up to date, and write the file if there is a path. Every rank calls it."""
        latest, optimizer = self.network.state_dict(), self._optimizer.state_dict()
        state = self._state
        if self.group:
            with self._clock():
                state = np.concatenate(self.group.gather(state), axis=1)
        if not all(map(_finite, [*latest.values(), *optimizer.values(), state])):
            raise FloatingPointError("the weights are not finite")
        if self.progress.best_loss is None:  # nothing has been validated
            self.best, self.progress.best_step = latest, self.progress.step
        if path is not None:
            groups = {"best": self.best, "latest": latest, "optimizer": optimizer}
            checkpoint.write(path, self.header, groups | {"carried": {"state": state}})

    @contextlib.contextmanager
    def _clock(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.talking += time.perf_counter() - began


def _finite(array: Any) -> bool:
    return bool(np.isfinite(array).all())
