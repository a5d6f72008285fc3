"""The part of a text that a page holds, as the ids that the network reads."""

from typing import NamedTuple

import numpy as np

from tape.charrnn.data.items import END, Items
from tape.charrnn.data.symbols import LONGEST_WORD, Symbols
from tape.charrnn.data.text import Ids, Text

LONGEST = 2000  # characters


class Excerpt(NamedTuple):
    """Sequences, end to end: one for a long text, or one for each item.

    Each opens with the start symbol or a label, which is read and not predicted. `depths` counts
    the places of a sequence from 0, and so says how many symbols each prediction comes after.
    """

    ids: Ids
    depths: Ids

    def first(self, count: int) -> "Excerpt":
        """At most so many places. Only an item that is alone is cut in the middle."""
        if count < len(self.ids):
            count = count - int(self.depths[count]) or count
        return Excerpt(self.ids[:count], self.depths[:count])


def opening(text: Text, symbols: Symbols) -> Text:
    """Enough of a text to fill a page. What comes later may hold unknown characters."""
    if not len(text):
        raise ValueError(f"{text.name} is empty: there is nothing to inspect")
    if isinstance(text, Items):
        if END not in symbols.characters:
            raise ValueError("the model has seen no line's end, and so cannot read items")
        ends = np.cumsum([len(item) + 1 for item in text.texts[:LONGEST]])
        return text.select([True] * max(1, int((ends <= LONGEST).sum())))
    end = LONGEST + (LONGEST_WORD if symbols.words else 0)  # a word that is cut reads as another
    return Text([next(text.pieces())[:end]], text.name, text.raw)


def excerpt_of(text: Text, symbols: Symbols, label: str | None) -> Excerpt:
    """Up to `LONGEST` characters, all of them known. `label` serves what has none of its own."""
    if not len(text):
        raise ValueError(f"the model knows no character at the start of {text.name}")
    ids = symbols.encode(text).astype(int)
    ids = ids[np.cumsum(symbols.sizes[ids]) <= LONGEST]
    parts, labels = [ids], [""]
    if isinstance(text, Items):
        parts, labels = (
            np.split(ids, np.flatnonzero(ids[:-1] == symbols.id_of[END]) + 1),
            text.labels,
        )
    firsts = [symbols.first_id(own or label) for own in labels]
    return Excerpt(
        np.concatenate([[first, *part] for first, part in zip(firsts, parts, strict=True)]),
        np.concatenate([np.arange(len(part) + 1) for part in parts]),
    )
