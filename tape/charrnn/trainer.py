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

from tape import Graph, Tensor, losses, optim
from tape.charrnn import checkpoint, windows
from tape.charrnn.model import mean_loss
from tape.charrnn.network import Network
from tape.charrnn.reading import PathLike
from tape.charrnn.settings import MOST_VALIDATED, OPTIMIZERS, training_length
from tape.charrnn.signals import StopRequest
from tape.charrnn.soap import Soap
from tape.charrnn.starting import Start
from tape.charrnn.text import Text, translation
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

        length = training_length(len(text), s.val_fraction)
        self.ids, self.held_out = text.ids[:length], text.ids[length:]
        self._id_of = translation(text, self.header.vocabulary)
        self._lanes = group.portion(s.batch_size) if group else slice(0, s.batch_size)

        self.network = Network(s.shape(len(self.header.vocabulary)), np.random.default_rng(0))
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

    def _learn(self, inputs: Any, targets: Any, state: Any, masks: Any) -> tuple[Tensor, Tensor]:
        g = Graph()
        logits, last = self.network(g, inputs, state, masks)
        g.backward(loss := losses.cross_entropy(g, logits, targets))
        return loss, last

    def step(self, request: StopRequest) -> tuple[float, int]:
        """Learn from one batch. Returns its loss, and a signal that any rank has had, or 0."""
        s, step, lanes = self.settings, self.progress.step, self._lanes
        window = windows.training_window(self.ids, step, s.batch_size, s.seq_length)
        inputs, targets = (self._id_of[ids[:, lanes]] for ids in window)
        rng = np.random.default_rng([s.seed, step + 1])
        self._state[:, rng.random(s.batch_size)[lanes] < _FORGET] = 0
        masks = None
        if s.dropout:
            kept = rng.random((s.layers, s.batch_size, s.hidden), np.float32) >= s.dropout
            masks = kept[:, lanes] * np.float32(1 / (1 - s.dropout))

        with np.errstate(all="ignore"):  # NaN is caught below
            result, state = self._learn(inputs, targets, self._state, masks)
            loss, self._state, signal = result.item(), state.data.copy(), request.number
            if self.group:
                count = inputs.shape[1]
                with self._clock():
                    self.group.average_gradients(self._parameters, weight=count)
                    totals, signals = zip(*self.group.gather((loss * count, signal)), strict=True)
                loss, signal = sum(totals) / s.batch_size, max(signals)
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
        start = self.header.vocabulary.index(self.header.start)
        loss = mean_loss(self.network, self.held_out, self._id_of, start, MOST_VALIDATED)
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
