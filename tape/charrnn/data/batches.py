"""Cutting a text or a list into batches, to train on or to score. A batch's columns are its lanes.

A step's batches are a function of the seed and the step's number alone.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tape.charrnn.data.items import END, Items
from tape.charrnn.data.reading import PIECE
from tape.charrnn.data.symbols import Symbols
from tape.charrnn.data.text import Ids, Text

_MOST_LOGITS = 1 << 22  # of a batch, so that it stays small however many symbols there are
_MOST_LANES, _MOST_STEPS = 32, 50  # in a window of a text that is scored
_LEAST_LANE = 2048  # symbols
_RUN_UP = 128  # symbols that a lane reads unscored, to learn where it is
_UNLABELLED = 0.1  # the chance that an item hides its label, so that the model can do without one
_MOST_CELLS = 1 << 14  # steps of a batch of items, padding included
_SHORT = 16  # symbols, up to which padding is too little to be worth another batch


class Minibatch(NamedTuple):
    """Inputs and targets (T, B), which of the targets count, and the number of each lane.

    Items have `lengths`, and start afresh. Passages have none, and go on from the batch before.
    """

    inputs: Ids
    targets: Ids
    counted: NDArray[np.bool_]
    lanes: Ids
    lengths: Ids | None = None


class Passages:
    """One long text, through which each lane reads on."""

    mean_item = None

    def __init__(self, ids: Ids, symbols: Symbols) -> None:
        self.ids, self.symbols = ids, symbols
        self.length = len(ids)

    def training(
        self, step: int, B: int, T: int, seed: int, rng: Generator, share: slice
    ) -> Iterator[Minibatch]:
        """This rank's `share` of a step. Lanes start evenly spaced, and go round the text."""
        pairs, lanes = self.length - 1, np.arange(B)[share]
        places = (lanes * pairs // B + step * T + np.arange(T)[:, None]) % pairs
        yield self._window(places + 1, np.ones(places.shape, bool), lanes)

    def scoring(self, most: int | None = None) -> Iterator[Minibatch]:
        """Every symbol counts once, or about `most` of them, in evenly spaced passages."""
        B = min(max(self.length // _LEAST_LANE, 1), _MOST_LANES)
        T = min(max(_MOST_LOGITS // (B * len(self.symbols)), 1), _MOST_STEPS)
        lanes, stride = np.arange(B), -(-(self.length - _RUN_UP) // B)
        end = _RUN_UP + (stride if most is None else min(stride, most // B))
        for first in range(0, end, T):
            along = np.arange(first, min(first + T, end))[:, None]
            places = lanes * stride + along
            counted = (places < self.length) & ((along >= _RUN_UP) | (lanes == 0))
            yield self._window(np.minimum(places, self.length - 1), counted, lanes)

    def _window(self, places: Ids, counted: NDArray[np.bool_], lanes: Ids) -> Minibatch:
        """Predict the symbols at these places from those before, and the first from the start."""
        inputs, targets = self.ids[places - 1].astype(int), self.ids[places].astype(int)
        inputs[places == 0] = self.symbols.first_id(None)
        return Minibatch(inputs, targets, counted, lanes)


class Listed:
    """Items, each of which starts from its label and ends with END."""

    def __init__(self, items: Items, symbols: Symbols) -> None:
        self.ids, self.symbols, self._characters = symbols.encode(items), symbols, len(items)
        ends = np.flatnonzero(self.ids == symbols.id_of[END]) + 1
        self._lengths = np.diff(ends, prepend=0)
        self._starts = ends - self._lengths
        firsts = {label: symbols.first_id(label) for label in dict.fromkeys(items.labels)}
        self._firsts = np.array([firsts[label] for label in items.labels])
        self.mean_item = round(self._lengths.mean())
        self.length = len(ends) * self.mean_item + 1  # of a text whose epoch takes as many steps
        self._orders: dict[int, Ids] = {}

    def training(
        self, step: int, B: int, T: int, seed: int, rng: Generator, share: slice
    ) -> Iterator[Minibatch]:
        """This rank's `share` of a step. Each epoch takes the items in a new order."""
        epochs, places = np.divmod(step * B + np.arange(B), len(self._starts))
        parts = [self._order(seed, epoch)[places[epochs == epoch]] for epoch in np.unique(epochs)]
        chosen, unlabelled = np.concatenate(parts), rng.random(B) < _UNLABELLED
        firsts = np.where(unlabelled, self.symbols.first_id(None), self._firsts[chosen])
        return self._batches(chosen, firsts, np.arange(B)[share])

    def scoring(self, most: int | None = None) -> Iterator[Minibatch]:
        """Every item, or evenly spaced ones with about `most` characters. A lane is an item."""
        items, every = np.arange(len(self._starts)), -(-self._characters // most) if most else 1
        return self._batches(items, self._firsts, items[::every])

    def _order(self, seed: int, epoch: int) -> Ids:
        if epoch not in self._orders:
            rng = np.random.default_rng([seed, 0, epoch + 1])
            self._orders = {epoch: rng.permutation(len(self._starts))}
        return self._orders[epoch]

    def _batches(self, items: Ids, firsts: Ids, lanes: Ids) -> Iterator[Minibatch]:
        """These lanes, grouped by length. Lane i reads `items[i]`, starting from `firsts[i]`."""
        lengths, room = self._lengths[items], min(_MOST_CELLS, _MOST_LOGITS // len(self.symbols))
        waiting = lanes[np.argsort(-lengths[lanes], kind="stable")]
        while len(waiting):
            T = int(lengths[waiting[0]])
            lanes = waiting[: max(room // T, 1)]
            lanes = lanes[(2 * lengths[lanes] > T) | (T <= _SHORT)]
            waiting, steps = waiting[len(lanes) :], np.arange(T)[:, None]
            places = self._starts[items[lanes]] + np.minimum(steps, lengths[lanes] - 1)
            targets = self.ids[places].astype(int)
            inputs = np.vstack([firsts[lanes], targets[:-1]])
            yield Minibatch(inputs, targets, steps < lengths[lanes], lanes, lengths[lanes])


Dataset = Passages | Listed


def dataset(text: Text, symbols: Symbols) -> Dataset:
    if isinstance(text, Items):
        return Listed(text, symbols)
    return Passages(symbols.encode(text), symbols)


def symbol_counts(data: Dataset) -> NDArray[np.intp]:
    """How often each symbol comes. It goes by pieces, as `bincount` copies its ids to 64 bits."""
    counts = np.zeros(len(data.symbols), np.intp)
    for start in range(0, len(data.ids), PIECE):
        counts += np.bincount(data.ids[start : start + PIECE], minlength=len(counts))
    return counts


def split(text: Text, val_fraction: float, seed: int) -> tuple[Text, Text]:
    """What is trained on, and what is held out: a text's end, or all copies of random items."""
    if not isinstance(text, Items):
        length = training_length(len(text), val_fraction)
        return text.passage(0, length), text.passage(length, len(text))
    numbers: dict[str, int] = {}
    kinds = np.array([numbers.setdefault(one, len(numbers)) for one in text.texts])
    count = min(round(val_fraction * len(numbers)), len(numbers) - 1)
    is_held = np.random.default_rng([seed, 0, 0]).permutation(len(numbers))[kinds] < count
    return text.select(~is_held), text.select(is_held)


def training_length(characters: int, val_fraction: float) -> int:
    """Where the held-out end starts. A text that is too short to split is trained on whole."""
    length = int(characters * (1 - val_fraction))
    if length < 2 and val_fraction > 0.5:
        raise ValueError(f"--val-fraction {val_fraction} leaves nothing of the text to train on")
    return length if length >= 2 and characters - length >= 2 else characters
