"""`Trainer`: the state of a run, and the step that moves it on.

The place in the text, the learning rate and all chance are functions of the seed and the step's
number. So no look at the model can disturb them, a resumed run finds them again, and any number
of ranks agree on them.
"""

import itertools
import time
from typing import TypeVar

import numpy as np

from tape import Graph, optim
from tape.charrnn.checkpoint import Arrays, Header
from tape.charrnn.data.batches import Dataset, Minibatch, dataset
from tape.charrnn.data.items import Items
from tape.charrnn.data.text import Text
from tape.charrnn.inference.scoring import evaluate, surprise
from tape.charrnn.network import Floats, Network
from tape.charrnn.settings import MOST_VALIDATED, OPTIMIZERS
from tape.charrnn.soap import as_state_of
from tape.parallel import Group

_WARM_UP = 30  # steps
_CLIP = 1.0
_FORGET = 1 / 64  # the chance that a passage starts a step from zeros, as sampling will
_HOPELESS = 1000.0  # nats per character
_POINTS = 200  # on the curve of the training loss

T = TypeVar("T")


class Alone:
    """Stands in for a `Group`, so that one process takes the same path as each of many."""

    rank, size = 0, 1

    def portion(self, count: int) -> slice:
        return slice(count)

    def share(self, value: T) -> T:
        return value

    def gather(self, value: T) -> list[T]:
        return [value]

    def average_gradients(self, params: object, weight: float) -> None:
        pass


Ranks = Group | Alone


class Trainer:
    """It trains the network on `data`, which is all of `text` but `held_out`."""

    def __init__(
        self, header: Header, network: Network, text: Text, data: Dataset, held_out: Text,
        ranks: Ranks,
    ) -> None:  # fmt: skip
        self.header, self.network, self.text, self.ranks = header, network, text, ranks
        self.settings = s = header.settings
        self.progress = header.progress
        self.best: Arrays = {}
        self.talking = 0.0  # seconds in which this rank spoke with, or waited for, the others
        self.held = len(held_out.texts if isinstance(held_out, Items) else held_out)
        self._data = data
        self._held_out = dataset(held_out, header.symbols) if self.held else None
        self._share = ranks.portion(s.batch_size)
        self._state = network.zero_state(s.batch_size)[:, self._share].copy()
        self._parameters = network.parameters()
        build = OPTIMIZERS[s.optimizer].build
        self._optimizer = build(network, lr=s.lr, weight_decay=s.weight_decay)
        if isinstance(self._optimizer, optim.SOAP):
            self._optimizer.agree = ranks.share
        warmup = min(_WARM_UP, s.steps // 10)
        self.lr_at = optim.LinearSchedule(self._optimizer, s.steps, warmup=warmup).lr_at

    def step(self, signals: list[int]) -> tuple[float, bool]:
        """Take one step. Returns its loss, and whether any rank has had `signals`."""
        s, step, share = self.settings, self.progress.step, self._share
        rng = np.random.default_rng([s.seed, step + 1])
        forgets = rng.random(s.batch_size)[share] < _FORGET
        if not self.header.text.lines:
            self._state[:, forgets] = 0
        masks = None
        if s.dropout:
            kept = rng.random((s.layers, s.batch_size, s.hidden), np.float32) >= s.dropout
            masks = kept * np.float32(1 / (1 - s.dropout))

        with np.errstate(all="ignore"):  # NaN is caught below
            batches = self._data.training(step, s.batch_size, s.seq_length, s.seed, rng, share)
            sums = [self._learn(batch, masks) for batch in batches]
            began = time.perf_counter()
            self.ranks.average_gradients(self._parameters, weight=self._state.shape[1])
            shares, heard = zip(*self.ranks.gather((sums, signals)), strict=True)
            self.talking += time.perf_counter() - began
        nats, characters = zip(*itertools.chain(*shares), strict=True)
        loss = sum(nats) / sum(characters)
        if not loss < _HOPELESS:
            raise FloatingPointError(f"the loss is {loss:.4g}")
        try:
            optim.clip_grad_norm(self._parameters, _CLIP)
        except FloatingPointError:
            raise FloatingPointError("the gradient is not finite") from None
        self._optimizer.lr = self.lr_at(step)
        self._optimizer.step()
        self.progress.step += 1
        self.progress.loss_sum += loss
        return loss, any(heard)

    def _learn(self, batch: Minibatch, masks: Floats | None) -> tuple[float, int]:
        """Add a batch's gradient. Returns its total loss, and its characters."""
        g, masks = Graph(), None if masks is None else masks[:, batch.lanes]
        mine = batch.lanes - (self._share.start or 0)
        losses, last = surprise(g, self.network, batch, self._state.take(mine, axis=1), masks)
        symbols = self._state.shape[1] * self.settings.seq_length  # of this rank, on average
        g.backward(total := g.sum(losses), 1 / symbols)
        self._state[:, mine] = np.where(batch.goes_on[:, None], last.data[:, : len(mine)], 0)
        return total.item(), int(self.header.symbols.sizes[batch.targets[batch.counted]].sum())

    def record(self) -> dict[str, float] | None:
        """Add a point to the loss curves, if one is due. Only the first rank validates."""
        s, progress, step = self.settings, self.progress, self.progress.step
        validates = self.held and (step == s.steps or step % s.val_every == 0)
        if not (validates or step == s.steps or step % max(1, s.steps // _POINTS) == 0):
            return None
        count = step - (progress.history[-1]["step"] if progress.history else 0)
        entry = {"step": step, "loss": progress.loss_sum / max(count, 1)}
        if validates and self._held_out and self.ranks.rank == 0:
            entry["val_loss"] = self._validate(self._held_out)
        progress.history.append(entry)
        progress.loss_sum = 0.0
        return entry

    def _validate(self, held_out: Dataset) -> float:
        """The weights are kept if the loss is the lowest yet."""
        nats, characters = evaluate(self.network, held_out, MOST_VALIDATED)
        if not (loss := float(nats.sum() / characters.sum())) < _HOPELESS:
            raise FloatingPointError(f"the validation loss is {loss:.4g}")
        if self.progress.best_loss is None or loss < self.progress.best_loss:
            self.progress.best_loss, self.progress.best_step = loss, self.progress.step
            self.best = self.network.state_dict()
        return loss

    def state(self) -> dict[str, Arrays]:
        """The arrays of the model file, with `best` brought up to date. Every rank calls it."""
        latest, optimizer = self.network.state_dict(), self._optimizer.state_dict()
        began = time.perf_counter()
        state = np.concatenate(self.ranks.gather(self._state), axis=1)
        self.talking += time.perf_counter() - began
        arrays = [*latest.values(), *optimizer.values(), state]
        if not all(np.isfinite(array).all() for array in arrays):
            raise FloatingPointError("the weights are not finite")
        if self.progress.best_loss is None:  # nothing has been validated
            self.best, self.progress.best_step = latest, self.progress.step
        return dict(best=self.best, latest=latest, optimizer=optimizer, carried={"state": state})

    def load_state(self, groups: dict[str, Arrays]) -> None:
        self.network.load_state_dict(groups["latest"])
        self.best, shape = groups["best"], self.network.zero_state(self.settings.batch_size).shape
        saved = as_state_of(self._optimizer, self.network, groups["optimizer"])
        self._optimizer.load_state_dict(saved)
        if (state := groups["carried"].get("state")) is None or state.shape != shape:
            raise ValueError(f"it has no carried state of shape {shape}")
        self._state[...] = state[:, self._share]
