"""What the network's ids stand for: characters, then whole words, and on its input side labels."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tape.charrnn.data.tables import listed
from tape.charrnn.data.text import Ids, Text, id_type

LONGEST_WORD = 40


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

    @cached_property
    def _label_ids(self) -> dict[str, int]:
        return {label: i for i, label in enumerate(self.labels, len(self))}

    @cached_property
    def _alike(self) -> dict[str, list[str]]:
        """The labels that differ only in letter case, under their folded form."""
        alike: dict[str, list[str]] = {}
        for label in self.labels:
            alike.setdefault(label.casefold(), []).append(label)
        return alike

    def first_id(self, label: str | None) -> int:
        """What an item with this label, or with none, starts from. Letter case may differ."""
        if not label:
            return self.id_of[self.start]
        alike = self._alike.get(label.casefold(), [])
        if label not in alike and len(alike) != 1:
            known = f"its labels are {listed(self.labels)}" if self.labels else "it has none"
            raise ValueError(f"the model has no label {label!r}; {known}")
        return self._label_ids[label if label in alike else alike[0]]

    def encode(self, text: Text) -> Ids:
        """The ids of a text, all of whose characters are known."""
        id_of, dtype = self.id_of, id_type(len(self))
        if self.words:
            spellings = ([run] if run in id_of else run for run in _runs(text))
            return np.fromiter((id_of[one] for spelling in spellings for one in spelling), dtype)
        if self.characters == text.vocabulary:  # as in most runs, which then need no second copy
            return text.ids
        return np.array([id_of[character] for character in text.vocabulary], dtype)[text.ids]


def commonest_words(text: Text, count: int) -> tuple[str, ...]:
    """Up to so many that have several characters, and come more than once."""
    letters = set(filter(is_letter, text.vocabulary))
    words = (run for run in _runs(text) if 1 < len(run) <= LONGEST_WORD and run[0] in letters)
    return tuple(word for word, times in Counter(words).most_common(count) if times > 1)


def _runs(text: Text) -> Iterator[str]:
    """The words of a text, and what lies between them."""
    letters, start, last = np.array([*map(is_letter, text.vocabulary)]), 0, ""
    for piece in text.pieces():
        kinds = letters[text.ids[start : start + len(piece) + 1]]  # with the next piece's first
        ends = np.flatnonzero(kinds[1:] != kinds[:-1]) + 1
        runs = [piece[i:j] for i, j in itertools.pairwise([0, *ends.tolist(), len(piece)])]
        runs[0] = last + runs[0]
        start, last = start + len(piece), runs.pop()
        yield from runs
    if last:
        yield last


def last_word(text: str) -> str:
    """The letters at the end, which may be the start of a longer word."""
    letters = itertools.takewhile(is_letter, reversed(text[-LONGEST_WORD - 1 :]))
    return "".join(letters)[::-1]
