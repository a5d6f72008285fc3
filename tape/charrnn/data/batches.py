"""Cutting a text or a list into batches, to train on or to score. A batch's columns are its lanes.

A step's batches are a function of the seed and the step's number alone.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tape.charrnn.data.items import END, LONG, Items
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
_PIECE = 64  # symbols of a long item that are read at once
_SEVERAL = 8  # items that a validation reads from at least, however long they are


class Minibatch(NamedTuple):
    """Inputs and targets (T, B), which of the targets count, and the number of each lane.

    Items have `lengths`, and passages none. A lane that `goes_on` hands its last state to its next
    batch, as a passage does and a long item that has not ended. Any other starts afresh.
    """

    inputs: Ids
    targets: Ids
    counted: NDArray[np.bool_]
    lanes: Ids
    goes_on: NDArray[np.bool_]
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

    def in_order(self, T: int) -> Iterator[Minibatch]:
        """The whole text in one lane, T symbols at a time."""
        for first in range(0, self.length, T):
            places = np.arange(first, min(first + T, self.length))[:, None]
            yield self._window(places, np.ones(places.shape, bool), np.arange(1))

    def _window(self, places: Ids, counted: NDArray[np.bool_], lanes: Ids) -> Minibatch:
        """Predict the symbols at these places from those before, and the first from the start."""
        inputs, targets = self.ids[places - 1].astype(int), self.ids[places].astype(int)
        inputs[places == 0] = self.symbols.first_id(None)
        return Minibatch(inputs, targets, counted, lanes, np.ones(len(lanes), bool))


class Listed:
    """Items, each of which starts from its label and ends with END.

    A step takes a whole item for each lane. If any item is long, it takes a piece of one instead,
    so that neither its memory nor its time grows with the items.
    """

    def __init__(self, items: Items, symbols: Symbols) -> None:
        self.ids, self.symbols, self._characters = symbols.encode(items), symbols, len(items)
        ends = np.flatnonzero(self.ids == symbols.id_of[END]) + 1
        self._lengths = np.diff(ends, prepend=0)
        self._starts = ends - self._lengths
        firsts = {label: symbols.first_id(label) for label in dict.fromkeys(items.labels)}
        self._firsts = np.array([firsts[label] for label in items.labels])
        self._in_pieces = self._lengths.max() > LONG + 1
        count = int(self._pieces.sum()) if self._in_pieces else len(ends)
        self.mean_item = round(len(self.ids) / count)  # or the mean piece
        self.length = count * self.mean_item + 1  # of a text whose epoch takes as many steps
        self._orders: dict[int, tuple[Ids, Ids]] = {}

    @property
    def _pieces(self) -> Ids:
        """How many each item has."""
        return -(-self._lengths // _PIECE)

    def training(
        self, step: int, B: int, T: int, seed: int, rng: Generator, share: slice
    ) -> Iterator[Minibatch]:
        """This rank's `share` of a step. Each epoch takes whole items in a new order.

        Pieces keep one order of the items, round which the lanes go as they do round a text.
        """
        if self._in_pieces:
            order, ends = self._order(seed, 0)
            places = (np.arange(B) * ends[-1] // B + step) % ends[-1]
            at = ends.searchsorted(places, "right")
            items, done = order[at], (places - np.where(at, ends[at - 1], 0)) * _PIECE
            lengths = np.minimum(self._lengths[items] - done, _PIECE)
        else:
            epochs, places = np.divmod(step * B + np.arange(B), len(self._starts))
            parts = [self._order(seed, one)[0][places[epochs == one]] for one in np.unique(epochs)]
            items, done = np.concatenate(parts), np.zeros(B, int)
            lengths = self._lengths[items]
        unlabelled = rng.random(B) < _UNLABELLED
        firsts = np.where(unlabelled, self.symbols.first_id(None), self._firsts[items])
        for lanes in self._groups(lengths, np.arange(B)[share]):
            yield self._batch(lanes, items[lanes], firsts[lanes], done[lanes], lengths[lanes])

    def scoring(self, most: int | None = None) -> Iterator[Minibatch]:
        """Every item, or evenly spaced ones with about `most` characters. A lane is an item."""
        lengths, every = self._lengths, 1
        if most:
            lengths = np.minimum(lengths, max(most // _SEVERAL, LONG + 1))
            every = -(-self._characters * int(lengths.sum()) // (len(self.ids) * most))
        for items in self._groups(lengths, np.arange(len(lengths))[::every]):
            yield from self._through(items, lengths[items], _at_once(lengths[items[0]]))

    def in_order(self, T: int) -> Iterator[Minibatch]:
        """One item after another, up to T symbols at a time. A lane is an item."""
        for items in np.arange(len(self._lengths))[:, None]:
            yield from self._through(items, self._lengths[items], T)

    def _order(self, seed: int, epoch: int) -> tuple[Ids, Ids]:
        """The items as an epoch takes them, and the count of pieces up to the end of each."""
        if epoch not in self._orders:
            order = np.random.default_rng([seed, 0, epoch + 1]).permutation(len(self._starts))
            self._orders = {epoch: (order, self._pieces[order].cumsum())}
        return self._orders[epoch]

    def _groups(self, lengths: Ids, lanes: Ids) -> Iterator[Ids]:
        """These lanes, longest first, in groups of like length that each fit in a batch."""
        room = min(_MOST_CELLS, _MOST_LOGITS // len(self.symbols))
        waiting = lanes[np.argsort(-lengths[lanes], kind="stable")]
        while len(waiting):
            T = int(lengths[waiting[0]])
            lanes = waiting[: max(room // _at_once(T), 1)]
            yield (lanes := lanes[(2 * lengths[lanes] > T) | (T <= _SHORT)])
            waiting = waiting[len(lanes) :]

    def _through(self, items: Ids, lengths: Ids, T: int) -> Iterator[Minibatch]:
        """The first `lengths` symbols of these items, T at a time."""
        for done in range(0, lengths.max(), T):
            lanes, left = items[lengths > done], lengths[lengths > done] - done
            batch = self._batch(lanes, lanes, self._firsts[lanes], done, np.minimum(left, T))
            yield batch._replace(goes_on=left > T)

    def _batch(
        self, lanes: Ids, items: Ids, firsts: Ids, done: Ids | int, lengths: Ids
    ) -> Minibatch:
        """`lengths` symbols of each item, after those that are `done`. Before all come `firsts`."""
        starts, steps = self._starts[items] + done, np.arange(lengths.max())[:, None]
        targets = self.ids[starts + np.minimum(steps, lengths - 1)].astype(int)
        inputs = np.vstack([np.where(done, self.ids[starts - 1], firsts), targets[:-1]])
        goes_on = done + lengths < self._lengths[items]
        return Minibatch(inputs, targets, steps < lengths, lanes, goes_on, lengths)


def _at_once(length: int) -> int:
    """How much of an item of this length one batch holds."""
    return length if length <= LONG + 1 else _PIECE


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


def split(text: Text, val_fraction: float, seed: int, stretches: int = 1) -> tuple[Text, Text]:
    """What is trained on, and what is held out.

    That is all copies of random items, or the end of each of so many equal `stretches` of a text.
    """
    if not isinstance(text, Items):
        length = training_length(len(text), val_fraction)
        kept = [i * length // stretches for i in range(stretches + 1)]
        held = [i * (len(text) - length) // stretches for i in range(stretches + 1)]
        cuts = [(kept[i] + held[i], kept[i + 1] + held[i]) for i in range(stretches)]
        ends = [(kept[i + 1] + held[i], kept[i + 1] + held[i + 1]) for i in range(stretches)]
        return text.passages(cuts), text.passages(ends)
    numbers: dict[str, int] = {}
    kinds = np.array([numbers.setdefault(one, len(numbers)) for one in text.texts])
    count = min(round(val_fraction * len(numbers)), len(numbers) - 1)
    is_held = np.random.default_rng([seed, 0, 0]).permutation(len(numbers))[kinds] < count
    return text.select(~is_held), text.select(is_held)


def stretches_for(text: Text, val_fraction: float) -> int:
    """The end of a folder is whichever files sort last, so it is held out from all over.

    More stretches are a fairer sample, and longer ones have fewer seams: both grow with the text.
    """
    if isinstance(text, Items) or text.folders is None or len(text.files) == 1:
        return 1
    return 1 + math.isqrt(len(text) - training_length(len(text), val_fraction)) // 4


def training_length(characters: int, val_fraction: float) -> int:
    """The characters that are not held out. A text too short to split is trained on whole."""
    length = int(characters * (1 - val_fraction))
    if length < 2 and val_fraction > 0.5:
        raise ValueError(f"--val-fraction {val_fraction} leaves nothing of the text to train on")
    return length if length >= 2 and characters - length >= 2 else characters
