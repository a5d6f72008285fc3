"""Going on from a prime: the choices for the next symbol, a random walk, and beam search."""

import math
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

import numpy as np

import tape
from tape import Graph
from tape.charrnn.data.items import END
from tape.charrnn.data.symbols import Symbols, last_word
from tape.charrnn.data.text import Text
from tape.charrnn.network import Floats, Network

_NOISE_AT_ONCE = 8192  # numbers; one call for each character would cost more than the draw
_OVERFLOW = "the model's state has overflowed"


class Picker:
    """Draws ids from softmax(logits / temperature), cut down by `top_k` and then by `top_p`.

    The largest of logits + temperature · Gumbel noise has just that distribution. So it takes no
    softmax, and a temperature of 0 is no special case.
    """

    def __init__(
        self,
        size: int,
        rng: np.random.Generator,
        temperature: float,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> None:
        if temperature < 1e-30:  # all but the best have no chance: there is nothing to cut
            top_k = top_p = None
        self._temperature, self._top_k, self._top_p = float(temperature), top_k, top_p or 1
        self._size, self._rng, self._noise = size, rng, self._rows()

    def _draw(self, *shape: int) -> Floats:
        """`rng.gumbel` gives the same distribution, but is several times slower."""
        noise = np.log(self._rng.standard_exponential(shape))
        return (-min(self._temperature, 1e30) * noise).astype(np.float32)

    def _rows(self) -> Iterator[Floats]:
        while True:
            yield from self._draw(_NOISE_AT_ONCE // self._size + 1, self._size)

    def __call__(self, logits: Floats) -> int:
        scores = next(self._noise) if len(logits) == self._size else self._draw(len(logits))
        scores += logits
        if self._top_k is None and self._top_p == 1:
            return int(scores.argmax())
        kept = (-logits).argsort(kind="stable")[: self._top_k]
        if self._top_p < 1:
            best = logits[kept].astype(np.float64)
            mass = np.exp((best - best[0]) / self._temperature).cumsum()
            kept = kept[: mass.searchsorted(self._top_p * mass[-1]) + 1]
        return int(kept[scores[kept].argmax()])


class Choices(NamedTuple):
    """What may come next. Choice i adds `texts[i]`, and shows `ids[i]` to the state `lanes[i]`."""

    log_odds: Floats
    texts: list[str]
    ids: list[int]
    lanes: list[int]
    states: Floats


class Writer:
    """Runs a network one symbol at a time."""

    def __init__(self, network: Network, symbols: Symbols, writes_items: bool) -> None:
        self._network, self._symbols, self._writes_items = network, symbols, writes_items
        self._step = tape.compile(network.forward, backward=False, training=False, strict=True)

    def _after(self, ids: list[int], state: Floats) -> tuple[Floats, Floats]:
        """Read one symbol or more. Returns the log-odds of the next, and the state."""
        for symbol in ids:
            logits, last = self._step(np.array([[symbol]]), state)
            state = last.data
        return _log_softmax(logits.data.ravel()), state

    def choices(self, prime: str, label: str | None) -> Choices:
        """The prime may end inside a word, which is then a symbol not yet chosen, or is spelled."""
        symbols = self._symbols
        fragment = last_word(prime)
        words = [word for word in symbols.words if fragment and word.startswith(fragment)]
        fragment = fragment if words else ""
        known = symbols.encode(Text([prime.removesuffix(fragment)], "the prime")).tolist()
        odds, state = self._after([symbols.first_id(label), *known], self._network.zero_state(1))

        ids = [symbols.id_of[word] for word in words if word != fragment]
        texts = [symbols.texts[i].removeprefix(fragment) for i in ids]
        parts, states, lanes = [odds[ids]], [state], [0] * len(ids)
        for spelling in [list(fragment), [fragment]] if fragment in words else [list(fragment)]:
            chance, next_odds, last = 0.0, odds, state
            for symbol in (symbols.id_of[one] for one in spelling):
                chance += next_odds[symbol]
                next_odds, last = self._after([symbol], last)
            parts.append(chance + next_odds)
            texts += symbols.texts
            ids += range(len(symbols))
            lanes += [len(states)] * len(symbols)
            states.append(last)
        log_odds = np.concatenate(parts)
        if self._writes_items and not prime:  # no item is empty
            log_odds[texts.index(END)] = -np.inf
        log_odds -= np.logaddexp.reduce(log_odds)
        return Choices(log_odds, texts, ids, lanes, np.concatenate(states, axis=1))

    def walk(self, start: Choices, pick: Picker) -> Iterator[str]:
        """Characters without end."""
        first, texts = pick(start.log_odds), self._symbols.texts
        yield from start.texts[first]
        ids = np.array([[start.ids[first]]])
        state: Floats | tape.Tensor = start.states.take([start.lanes[first]], 1)
        while True:
            logits, state = self._step(ids, state)
            row = logits.data.ravel()
            ids[0, 0] = chosen = pick(row)
            if not math.isfinite(row[chosen]):
                raise FloatingPointError(_OVERFLOW)
            yield from texts[chosen]

    def search(
        self, start: Choices, width: int, count: int, ended: Callable[[str, int], str | None],
        unwanted: Container[str],
    ) -> list[str]:  # fmt: skip
        """The `count` likeliest texts that a beam finds, best first.

        `ended(text, new)` is the text as it stands if it has ended within its new characters.
        """
        V, found = len(self._symbols), dict[str, float]()
        # After the first step, each lane of the beam may go on with any symbol.
        any_symbol = self._symbols.texts * width, [*range(V)] * width, sorted([*range(width)] * V)
        scores, added, ids, lanes, states = start
        texts = [""] * states.shape[1]
        while True:
            bar = sorted(found.values())[-count] if len(found) >= count else -np.inf
            kept: dict[int, str] = {}
            for i in map(int, np.argsort(-scores, kind="stable")):
                if len(kept) == width or scores[i] <= bar:
                    break
                text = texts[lanes[i]] + added[i]
                if (whole := ended(text, len(added[i]))) is None:
                    kept[i] = text
                elif whole not in unwanted:
                    found[whole] = max(found.get(whole, -np.inf), scores[i])
            if not kept:
                break
            chosen = np.resize(list(kept), width)  # filled up, so that one recording serves all
            shown = np.array([[ids[i] for i in chosen]])
            logits, last = self._step(shown, states[:, [lanes[i] for i in chosen]])
            scores = (scores[chosen, None] + _log_softmax(logits.data[0]))[: len(kept)].ravel()
            texts, states = list(kept.values()), last.data
            added, ids, lanes = any_symbol
        if len(found) < count:
            raise ValueError(f"the search found only {len(found)} of {count}; widen the --beam")
        return sorted(found, key=found.__getitem__, reverse=True)[:count]


def _log_softmax(logits: Floats) -> Floats:
    if not np.isfinite(logits).all():
        raise FloatingPointError(_OVERFLOW)
    return Graph(record=False).log_softmax(logits.astype(float)).data
