"""A word-level LSTM language model, regularised four ways.

The read-out is tied to the embedding; DropConnect drops recurrent weights; one dropout mask serves
all steps of a window; and weights decay while biases do not.

    python examples/word_lm.py              # made-up sentences
    python examples/word_lm.py corpus.txt   # UTF-8 text, with spaces between its words
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tape import Graph, Tensor, losses, nn, optim

Ids = NDArray[np.int64]
State = tuple[Tensor, Tensor]  # the LSTM's h and c
BATCH, WINDOW = 16, 32


def made_up(rng: np.random.Generator) -> str:
    """Sentences whose verb agrees with the first noun, and not with the nearest."""
    nouns, lines = ["cat", "dog", "bird", "fox", "horse", "goat"], []
    for first, second in rng.integers(2, size=(2000, 2)):
        subject, other = rng.choice(nouns) + "s" * first, rng.choice(nouns) + "s" * second
        verb = rng.choice(["sleep", "run", "sing", "wait"]) + "s" * (1 - first)
        lines.append(f"the {subject} {rng.choice(['near', 'behind'])} the {other} {verb}")
    return "\n".join(lines)


def encode(text: str, most: int) -> tuple[Ids, Ids, int]:
    """Ids (T, B) to train on, those of the last tenth, and how many there are. 0 is a rare word."""
    words = [word for line in text.splitlines() for word in [*line.split(), "\n"]]
    if len(words) < 20 * BATCH:
        raise SystemExit(f"the text has {len(words)} words, and needs at least {20 * BATCH}")
    cut = len(words) * 9 // 10
    known = {word: i for i, (word, _) in enumerate(Counter(words[:cut]).most_common(most - 1), 1)}
    parts = np.split(np.array([known.get(word, 0) for word in words]), [cut])
    train, held_out = (x[: len(x) // BATCH * BATCH].reshape(BATCH, -1).T for x in parts)
    return train, held_out, len(known) + 1


class WordModel(nn.Module):
    def __init__(self, V: int, H: int, dropout: float, rng: np.random.Generator) -> None:
        self.dropout = dropout
        self.embedding = nn.Embedding(V, H, rng=rng)
        self.lstm = nn.LSTM(H, H, rng=rng)
        self.read_out = nn.Linear(H, V, rng=rng)
        self.read_out.weight = self.embedding.weight  # tied
        nn.init.normal(self.embedding.weight, std=0.1, rng=rng)  # or the first logits are huge

    def forward(self, g: Graph, ids: Ids, state: State | None) -> tuple[Tensor, State]:
        x = g.dropout(self.embedding(g, ids), self.dropout, shared_axes=(0,))  # axis 0 is time
        dropped = g.dropout(self.lstm.weight_hh_l0, self.dropout)  # DropConnect
        y, state = self.lstm.with_parameters({"weight_hh_l0": dropped})(g, x, state)
        return self.read_out(g, g.dropout(y, self.dropout, shared_axes=(0,))), state


def read(model: WordModel, ids: Ids, rng: np.random.Generator, adam: optim.AdamW | None) -> float:
    """The perplexity over one pass, which trains if it is given an optimizer."""
    state, total = None, 0.0
    for t in range(0, len(ids) - 1, WINDOW):
        window = ids[t : t + WINDOW + 1]
        with Graph(record=adam is not None, rng=rng) as g:  # without a record there is no dropout
            logits, state = model(g, window[:-1], state)
            loss = losses.cross_entropy(g, logits, window[1:])
        if adam is not None:
            g.backward(loss)
            optim.clip_grad_norm(model, 1.0)
            adam.step()
        total += loss.item() * len(logits)
    return float(np.exp(total / (len(ids) - 1)))


def main(
    path: Path | None = None, epochs: int = 25, hidden: int = 64, words: int = 10_000,
    dropout: float = 0.2, seed: int = 0,
) -> float:  # fmt: skip
    """Returns the perplexity of the held-out text."""
    rng = np.random.default_rng(seed)
    train, held_out, V = encode(path.read_text("utf-8-sig") if path else made_up(rng), words)
    model = WordModel(V, hidden, dropout, rng)
    groups = [
        {"params": [w for w in model.parameters() if w.ndim > 1], "weight_decay": 0.05},
        {"params": [w for w in model.parameters() if w.ndim == 1], "weight_decay": 0.0},
    ]
    adam = optim.AdamW(groups, lr=0.01)
    schedule = optim.CosineSchedule(adam, steps=epochs)
    for epoch in range(1, epochs + 1):
        trained, perplexity = read(model, train, rng, adam), read(model, held_out, rng, None)
        schedule.step()
        print(f"epoch {epoch:2}  perplexity {trained:7.2f} in training, {perplexity:7.2f} held out")
    return perplexity


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A regularised word-level language model.")
    parser.add_argument("path", nargs="?", type=Path, help="a text file")
    for name in ("epochs", "hidden", "words", "dropout", "seed"):
        kind = float if name == "dropout" else int
        parser.add_argument(f"--{name}", type=kind, default=argparse.SUPPRESS)
    main(**vars(parser.parse_args()))
