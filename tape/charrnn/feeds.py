"""The two ways to batch ids: one long text in lanes, or a list of items.

A step's batch is a function of the seed and the step's number alone.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tape.charrnn import windows
from tape.charrnn.items import END, Items
from tape.charrnn.settings import MOST_VALIDATED, training_length
from tape.charrnn.symbols import Encoded, Symbols
from tape.charrnn.text import Ids, Text

_UNLABELLED = 0.1  # the chance that an item hides its label, so that the model can do without one
_MOST_CELLS = 1 << 14  # steps of a part, padding included
_SHORT = 16  # symbols, up to which padding is too little to be worth another part


class Part(NamedTuple):
    """Some `lanes` of a batch, as inputs and targets (T, B). Beyond `lengths` they are padding."""

    inputs: Ids
    targets: Ids
    lengths: Ids | None
    lanes: Any

    @property
    def real(self) -> Any:
        """Which steps are no padding."""
        return np.arange(len(self.inputs))[:, None] < self.lengths  # type: ignore[operator]


def split(text: Text, val_fraction: float, seed: int) -> tuple[Any, Any]:
    """What is trained on and what is held out: two slices of a text, or two arrays of items.

    All copies of an item go to one side.
    """
    if not isinstance(text, Items):
        length = training_length(len(text), val_fraction)
        return slice(length), slice(length, None)
    numbers: dict[str, int] = {}
    kinds = np.array([numbers.setdefault(one, len(numbers)) for one in text.texts])
    count = min(round(val_fraction * len(numbers)), len(numbers) - 1)
    is_held = np.random.default_rng([seed, 0, 0]).permutation(len(numbers))[kinds] < count
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


class Stream:
    """Each lane reads on through the text, and carries its state from step to step."""

    carries_state = True

    def __init__(self, text: Text, symbols: Symbols, val_fraction: float, seed: int) -> None:
        training, held = split(text, val_fraction, seed)
        self._ids, self.held_out = symbols.encoded(text, training), symbols.encoded(text, held)
        self.length, self.held = len(self._ids.ids), len(text.ids[held])
        self.mean_item: int | None = None
        if self.length < 2:
            raise ValueError(f"{text.name} is one word; training needs at least 2 symbols")

    def parts(self, step: int, B: int, T: int, lanes: slice, _: Any) -> Iterator[Part]:
        window = windows.training_window(self._ids.ids, step, B, T)
        inputs, targets = (self._ids.id_of[ids[:, lanes]] for ids in window)
        yield Part(inputs, targets, None, lanes)


class Listed:
    """Items as ids. Each ends with END, and starts from its label's id."""

    def __init__(self, items: Items, symbols: Symbols) -> None:
        self._ids: Encoded = symbols.encoded(items)
        ends = np.flatnonzero((self._ids.id_of == symbols.id_of[END])[self._ids.ids]) + 1
        self.lengths = np.diff(ends, prepend=0)
        self._starts = ends - self.lengths
        firsts = {label: symbols.first_id(label) for label in dict.fromkeys(items.labels)}
        self.firsts = np.array(list(map(firsts.__getitem__, items.labels)))
        self.characters = np.array(list(map(len, items.texts))) + 1
        self._most = min(_MOST_CELLS, windows.MOST_LOGITS // len(symbols))

    def parts(self, chosen: Ids, firsts: Ids) -> Iterator[Part]:
        """The chosen items in parts of like length, whose `lanes` are places in `chosen`."""
        order = np.argsort(-self.lengths[chosen], kind="stable")
        while len(order):
            T = int(self.lengths[chosen[order[0]]])
            lanes = order[: max(self._most // T, 1)]
            lanes = lanes[(2 * self.lengths[chosen[lanes]] > T) | (T <= _SHORT)]
            order, items = order[len(lanes) :], chosen[lanes]
            steps = np.minimum(np.arange(T)[:, None], self.lengths[items] - 1)
            targets = self._ids.id_of[self._ids.ids[self._starts[items] + steps]]
            yield Part(
                np.vstack([firsts[lanes], targets[:-1]]), targets, self.lengths[items], lanes
            )


class Shuffled:
    """Each epoch takes the items in a new order, and each item starts from a fresh state."""

    carries_state = False

    def __init__(self, items: Items, symbols: Symbols, val_fraction: float, seed: int) -> None:
        self.listed, self._seed, self._plain = Listed(items, symbols), seed, symbols.first_id(None)
        self._training, held = split(items, val_fraction, seed)
        self.mean_item = round(self.listed.lengths[self._training].mean())
        self.length, self.held = len(self._training) * self.mean_item + 1, len(held)
        every = -(-self.listed.characters[held].sum() // MOST_VALIDATED)
        self.held_out = held[:: max(every, 1)]
        self._epoch = -1
        self._order: Ids = self._training

    def parts(self, step: int, B: int, _: int, lanes: slice, rng: Any) -> Iterator[Part]:
        epochs, places = np.divmod(step * B + np.arange(B), len(self._training))
        chosen = np.concatenate([self._shuffled(e)[places[epochs == e]] for e in np.unique(epochs)])
        firsts = np.where(rng.random(B) < _UNLABELLED, self._plain, self.listed.firsts[chosen])
        for part in self.listed.parts(chosen[lanes], firsts[lanes]):
            yield part._replace(lanes=part.lanes + lanes.start)

    def _shuffled(self, epoch: int) -> Ids:
        if epoch != self._epoch:
            rng = np.random.default_rng([self._seed, 0, epoch + 1])
            self._epoch, self._order = epoch, rng.permutation(self._training)
        return self._order


Feed = Stream | Shuffled


def feed_for(text: Text, symbols: Symbols, val_fraction: float, seed: int) -> Feed:
    if isinstance(text, Items):
        return Shuffled(text, symbols, val_fraction, seed)
    return Stream(text, symbols, val_fraction, seed)
