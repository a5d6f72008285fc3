"""`Model`: a trained network with its vocabulary, which writes text and scores it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

import tape
from tape import Graph, Tensor, losses
from tape.charrnn import checkpoint, windows
from tape.charrnn.network import Network
from tape.charrnn.reading import PathLike
from tape.charrnn.sampling import Picker
from tape.charrnn.settings import Settings, number, training_length
from tape.charrnn.text import Ids, Source, as_text, refuse_path, translation

Seed = int | np.random.Generator | None


@dataclass(frozen=True)
class Score:
    """How well a model predicts a text. `loss` is in nats per character; lower is better."""

    loss: float
    bits_per_char: float
    perplexity: float
    characters: int


class Model:
    """The best weights of a run, from `train` or `load`.

    A model that was trained on raw bytes writes `bytes`; any other writes `str`.
    """

    def __init__(self, header: checkpoint.Header, network: Network) -> None:
        self._header, self.network = header, network

    @property
    def vocabulary(self) -> str:
        """The characters that it knows, in the order of their ids."""
        return self._header.vocabulary

    @property
    def raw(self) -> bool:
        """Whether its characters stand for bytes."""
        return self._header.text.bytes

    @property
    def settings(self) -> Settings:
        return self._header.settings

    @property
    def history(self) -> list[dict[str, float]]:
        """The loss curves: each entry has a "step", a "loss" and at times a "val_loss"."""
        return [dict(entry) for entry in self._header.progress.history]

    def __repr__(self) -> str:
        s = self.settings
        return f"<Model: {s.cell} {s.layers}x{s.hidden}, {len(self.vocabulary)} symbols>"

    def info(self) -> dict[str, Any]:
        """What `tape info` prints."""
        s, text, progress = self.settings, self._header.text, self._header.progress
        length = training_length(text.characters, s.val_fraction)
        return {
            "format_version": checkpoint.VERSION,
            "parameters": self.network.shape.weight_count(),
            "step": progress.step,
            "epochs": round(progress.step * s.batch_size * s.seq_length / (length - 1), 2),
            "best_step": progress.best_step,
            "val_loss": progress.best_loss,
            **asdict(s),
            "characters": text.characters,
            "bytes": text.bytes,
            "vocabulary_size": len(self.vocabulary),
            "vocabulary": self.vocabulary,
        }

    def sample(
        self, prime: Source = "", length: int = 500, *, temperature: float = 0.8,
        top_k: int | None = None, top_p: float | None = None, stop: Source | None = None,
        seed: Seed = None,
    ) -> Any:  # fmt: skip
        """`prime` and `length` new characters, or fewer if `stop` comes, which ends the text.

        A `temperature` of 1 draws from the model's own odds, and 0 always takes the likeliest.
        `top_k` draws among that many likeliest characters, and `top_p` among the fewest that
        hold that share of the probability.
        """
        pieces = self.stream(
            prime, length, temperature=temperature, top_k=top_k, top_p=top_p, stop=stop, seed=seed
        )
        return (b"" if self.raw else "").join(pieces)

    def stream(
        self, prime: Source = "", length: int | None = None, *, temperature: float = 0.8,
        top_k: int | None = None, top_p: float | None = None, stop: Source | None = None,
        seed: Seed = None,
    ) -> Iterator[Any]:  # fmt: skip
        """As `sample`, but one character at a time; without a `length` it need never end."""
        if length is not None:
            number("length", length, int, 0)
        if seed is not None and not isinstance(seed, np.random.Generator):
            number("seed", seed, int, 0, math.inf)
        pick = Picker(len(self.vocabulary), np.random.default_rng(seed), temperature, top_k, top_p)
        opening = self._ids(prime, "the prime")
        ending = [] if stop is None else self._ids(stop, "--stop")
        if stop is not None and not ending:
            raise ValueError("--stop must have at least one character")
        new = itertools.islice(self._continue(opening, pick, ending), length)
        symbols = [one.encode("latin-1") if self.raw else one for one in self.vocabulary]
        return map(symbols.__getitem__, itertools.chain(opening, new))

    def score(self, text: Source) -> Score:
        """How well the model predicts each character of `text` from those before it."""
        refuse_path("score", text)
        text = as_text(text, self.raw)
        if not len(text):
            raise ValueError(f"{text.name} is empty: there is nothing to score")
        id_of = translation(text, self.vocabulary)
        loss = mean_loss(self.network, text.ids, id_of, self.vocabulary.index(self._header.start))
        if not math.isfinite(loss):
            raise FloatingPointError("the model's state overflows on this text")
        return Score(loss, loss / math.log(2), math.exp(min(loss, 709)), len(text))

    def _ids(self, source: Source, name: str) -> list[int]:
        text = as_text(source, self.raw, name)
        return list(translation(text, self.vocabulary)[text.ids].tolist())

    def _continue(self, opening: list[int], pick: Picker, ending: list[int]) -> Iterator[int]:
        step, state = self._step, self.network.zero_state(1)
        ids = np.array([[self.vocabulary.index(self._header.start)]])
        for known in opening:
            _, state = step(ids, state)
            ids[0, 0] = known
        recent: list[int] = []
        while not ending or recent != ending:
            logits, state = step(ids, state)
            row = logits.data.ravel()
            ids[0, 0] = chosen = pick(row)
            if not math.isfinite(row[chosen]):
                raise FloatingPointError("the model's state has overflowed")
            yield chosen
            if ending:
                recent = [*recent, chosen][-len(ending) :]

    @cached_property
    def _step(self) -> Any:
        return tape.compile(self.network.forward, backward=False, training=False)


def load(path: PathLike) -> Model:
    """The model in a file from `train`, with the weights that validated best."""
    header, network, _ = checkpoint.read(path)
    return Model(header, network)


def mean_loss(network: Network, ids: Ids, id_of: Ids, start: int, most: int | None = None) -> float:
    """Nats per character, over the windows that `scoring_windows` makes of these arguments."""
    total, count, V = 0.0, 0, network.shape.vocabulary
    state: Tensor | None = None
    for inputs, targets, counts in windows.scoring_windows(ids, id_of, start, most, V):
        g = Graph(record=False)
        first = network.zero_state(inputs.shape[1]) if state is None else state
        with np.errstate(all="ignore"):  # the caller looks at the result
            logits, state = network(g, inputs, first)
            total += losses.cross_entropy(g, logits, targets, mask=counts, reduction="sum").item()
        count += int(counts.sum())
    return total / count
