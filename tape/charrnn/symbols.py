"""What the network's ids stand for: characters, then whole words, and on its input side labels."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tape.charrnn.reading import PIECE
from tape.charrnn.tables import listed
from tape.charrnn.text import Ids, Text, translation

LONGEST_WORD = 40


class Encoded(NamedTuple):
    """A text's symbols are `id_of[ids]`. So a text of characters needs no second copy."""

    ids: Ids
    id_of: Ids


def is_letter(character: str) -> bool:
    """Whether it can be part of a word. Unlike `\\w`, this takes in the vowel signs of Hindi."""
    return unicodedata.category(character)[0] in "LMN"


@dataclass(frozen=True)
class Symbols:
    """A word is a longest run of letters. One that is not among `words` is spelled."""

    characters: str
    words: tuple[str, ...]
    labels: tuple[str, ...]
    start: str  # the character that the network is shown before any text, if no label is

    def __len__(self) -> int:
        return len(self.characters) + len(self.words)

    @cached_property
    def texts(self) -> list[str]:
        return [*self.characters, *self.words]

    @cached_property
    def id_of(self) -> dict[str, int]:
        return {text: i for i, text in enumerate(self.texts)}

    @cached_property
    def sizes(self) -> NDArray[np.intp]:
        """The characters in each symbol."""
        return np.array(list(map(len, self.texts)))

    def first_id(self, label: str | None) -> int:
        """What an item with this label, or with none, starts from. Letter case may differ."""
        if not label:
            return self.id_of[self.start]
        alike = [one for one in self.labels if one.casefold() == label.casefold()]
        if label not in alike and len(alike) != 1:
            known = f"its labels are {listed(list(self.labels))}" if self.labels else "it has none"
            raise ValueError(f"the model has no label {label!r}; {known}")
        return len(self) + self.labels.index(label if label in alike else alike[0])

    def encoded(self, text: Text, part: slice = slice(None)) -> Encoded:
        id_of = translation(text, self.characters)
        if not self.words:
            return Encoded(text.ids[part], id_of)
        pieces = [np.zeros(0, np.min_scalar_type(len(self)))]
        for ids, starts, ends, words in _words(text, part):
            found = np.array([self.id_of.get(word, -1) for word in words], int)
            starts, ends, found = (x[found >= 0] for x in (starts, ends, found))
            symbols, inside = id_of[ids].astype(pieces[0].dtype), np.zeros(len(ids) + 1, int)
            symbols[starts] = found
            inside[starts + 1] += 1
            inside[ends] -= 1
            pieces.append(symbols[inside.cumsum()[:-1] == 0])
        return Encoded(np.concatenate(pieces), np.arange(len(self)))


def commonest_words(text: Text, part: slice, count: int) -> tuple[str, ...]:
    """Up to so many that have several characters, and come more than once."""
    counts: Counter[str] = Counter()
    for *_, words in _words(text, part):
        counts.update(word for word in words if 1 < len(word) <= LONGEST_WORD)
    return tuple(word for word, times in counts.most_common(count) if times > 1)


def _words(text: Text, part: slice) -> Iterator[tuple[Ids, Ids, Ids, list[str]]]:
    """Pieces of the text that cut no word: the ids, the words' starts and ends, and the words."""
    letters = np.array(list(map(is_letter, text.vocabulary)), bool)
    points, rest = np.array(list(map(ord, text.vocabulary)), "<u4"), text.ids[part]
    while len(rest):
        size = PIECE
        while size < len(rest) and letters[rest[size - 1]] and letters[rest[size]]:
            size += 1
        ids, rest = rest[:size], rest[size:]
        edges = np.flatnonzero(np.diff(letters[ids], prepend=False, append=False))
        spelled = points[ids].tobytes().decode("utf-32-le")
        starts, ends = edges[::2], edges[1::2]
        yield (
            ids,
            starts,
            ends,
            [spelled[i:j] for i, j in zip(starts.tolist(), ends.tolist(), strict=True)],
        )


def last_word(text: str) -> str:
    """The letters at the end, which may be the start of a longer word."""
    letters = itertools.takewhile(is_letter, reversed(text[-LONGEST_WORD - 1 :]))
    return "".join(letters)[::-1]
