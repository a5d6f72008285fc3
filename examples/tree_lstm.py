"""A Tree-LSTM (Tai et al. 2015) rates sentiment, on a graph shaped like each sentence's parse.

With no arguments it learns made-up phrases such as "not (very good)". Given a folder, it trains on
the Stanford Sentiment Treebank (Socher et al. 2013): train.txt and dev.txt, one tree a line, as in
(3 (2 not) (1 bad)), where every phrase is rated from 0, very negative, to 4, very positive.
"""

from __future__ import annotations

import argparse
import codecs
import re
import unicodedata
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tape import Graph, Tensor, losses, nn, optim

State = tuple[Tensor, Tensor]  # h and c, each (H,)
MAX_DEPTH = 200  # the model recurses; the treebank's deepest tree has 30 levels


class Tree(NamedTuple):
    """A rated phrase: a word, or two smaller phrases."""

    label: int
    word: str = ""
    children: tuple[Tree, ...] = ()

    def nodes(self) -> Iterator[Tree]:
        """Children before their parent, so the root comes last."""
        for child in self.children:
            yield from child.nodes()
        yield self


class TreeLSTM(nn.Module):
    def __init__(self, words: list[str], H: int, rng: np.random.Generator) -> None:
        self.ids = {word: row for row, word in enumerate(words, start=1)}  # 0 is any other word
        self.embedding = nn.Embedding(len(words) + 1, H, sparse=True, rng=rng)
        self.embedding.weight.data *= 0.05  # a word says little until it is learned
        self.leaf = nn.Linear(H, 3 * H, rng=rng)
        self.branch = nn.Linear(2 * H, 5 * H, rng=rng)
        self.read_out = nn.Linear(H, 5, rng=rng)

    def forward(self, g: Graph, tree: Tree) -> Tensor:
        """Logits (nodes, 5), in the order of `tree.nodes()`."""
        hs = g.stack([h for h, _ in self.states(g, tree)])
        return self.read_out(g, g.dropout(hs, 0.5))

    def states(self, g: Graph, tree: Tree) -> list[State]:
        """The state of each of `tree.nodes()`."""
        if not tree.children:
            return [self.read(g, tree.word)]
        left, right = (self.states(g, child) for child in tree.children)
        return [*left, *right, self.join(g, left[-1], right[-1])]

    def read(self, g: Graph, word: str) -> State:
        """An LSTM step with no previous state."""
        x = g.dropout(self.embedding(g, self.ids.get(word, 0)), 0.5)
        i, o, u = g.split(self.leaf(g, x), 3)
        c = g.sigmoid(i) * g.tanh(u)
        return g.sigmoid(o) * g.tanh(c), c

    def join(self, g: Graph, left: State, right: State) -> State:
        """An LSTM step with two previous states, and a forget gate for each."""
        (h_left, c_left), (h_right, c_right) = left, right
        i, o, u, f_left, f_right = g.split(self.branch(g, g.concat([h_left, h_right])), 5)
        c = g.sigmoid(f_left) * c_left + g.sigmoid(f_right) * c_right + g.sigmoid(i) * g.tanh(u)
        return g.sigmoid(o) * g.tanh(c), c


def fit(trees: list[Tree], epochs: int, H: int, rng: np.random.Generator) -> TreeLSTM:
    words = sorted({node.word for tree in trees for node in tree.nodes() if node.word})
    model = TreeLSTM(words, H, rng)
    adagrad = optim.Adagrad(model, lr=0.05)
    for epoch in range(1, epochs + 1):
        total, phrases, order = 0.0, 0, rng.permutation(len(trees))
        for start in range(0, len(trees), 10):
            with Graph(lazy=True, rng=rng) as g:  # which runs the ten trees' products together
                loss = 0
                for choice in order[start : start + 10]:
                    tree = trees[choice]
                    labels = [node.label for node in tree.nodes()]
                    loss += losses.cross_entropy(g, model(g, tree), labels, reduction="sum")
                    phrases += len(labels)
            g.backward(loss)
            adagrad.step()
            total += loss.item()
        print(f"epoch {epoch}  loss {total / phrases:.4f} per phrase", flush=True)
    return model


def root_accuracy(model: TreeLSTM, trees: list[Tree]) -> float:
    g = Graph(record=False, lazy=True)
    pairs = [(model(g, tree), tree.label) for tree in trees]  # no value is read until all are there
    return float(np.mean([logits.data[-1].argmax() == label for logits, label in pairs]))


def made_up(rng: np.random.Generator, depth: int = 4) -> Tree:
    """A phrase in which "not" flips a rating, "very" stretches it and "but" prefers its right."""
    if depth == 0 or (depth < 4 and rng.random() < 0.2):
        label = int(rng.integers(5))
        return Tree(label, ["awful", "bad", "okay", "good", "superb"][label])
    word, right = str(rng.choice(["not", "very", "but"])), made_up(rng, depth - 1)
    label = {"not": 4 - right.label, "very": [0, 0, 2, 4, 4][right.label], "but": right.label}[word]
    phrase = Tree(label, children=(Tree(2, word), right))
    return Tree(label, children=(made_up(rng, depth - 1), phrase)) if word == "but" else phrase


def parse(line: str) -> Tree:
    tokens: deque[str] = deque(re.findall(r"[()]|[^()\s]+", unicodedata.normalize("NFC", line)))

    def take(allowed: str, what: str) -> str:
        if not tokens or tokens[0] not in set(allowed):
            found = repr(tokens[0][:20]) if tokens else "the end of the line"
            raise ValueError(f"expected {what}, but found {found}")
        return tokens.popleft()

    def phrase(depth: int) -> Tree:
        if depth > MAX_DEPTH:
            raise ValueError(f"the tree has more than {MAX_DEPTH} levels")
        take("(", "'(' to open a phrase")
        label, words = int(take("01234", "a label from 0 to 4")), []
        while tokens and tokens[0] not in ("(", ")"):  # a few words hold a space, such as "8 1/2"
            words.append(tokens.popleft().lower())
        children = () if words else (phrase(depth + 1), phrase(depth + 1))
        take(")", "')' after a word or two phrases")
        return Tree(label, " ".join(words), children)

    tree = phrase(1)
    if tokens:
        raise ValueError(f"expected one tree on the line, but {tokens[0][:20]!r} follows it")
    return tree


def read_trees(path: Path) -> list[Tree]:
    """The trees in a UTF-8 or UTF-16 file. An error names the file and the line."""
    raw, trees = path.read_bytes(), []
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}, byte {error.start}: cannot decode; save it as UTF-8") from None
    for number, line in enumerate(re.split(r"\r\n?|\n", text.replace("\ufeff", "")), start=1):
        try:
            trees += [parse(line)] if line.strip() else []
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not trees:
        raise ValueError(f"{path} holds no trees")
    return trees


def main(argv: list[str] | None = None) -> float:
    """Returns the share of held-out sentences whose root is rated correctly."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="holds train.txt and dev.txt")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.epochs < 1 or args.hidden < 1 or args.seed < 0:
        parser.error("--epochs and --hidden must be at least 1, and --seed at least 0")

    rng = np.random.default_rng(args.seed)
    if args.folder is None:
        phrases = list(dict.fromkeys(made_up(rng) for _ in range(1000)))  # no phrase twice
        train, dev = phrases[:-100], phrases[-100:]
    else:
        try:
            train, dev = (read_trees(args.folder / name) for name in ("train.txt", "dev.txt"))
        except OSError as error:
            raise SystemExit(
                f"{error.filename}: {error.strerror}. Pass a folder with train.txt and dev.txt"
            ) from None
        except ValueError as error:
            raise SystemExit(str(error)) from None

    print(f"training on {len(train)} sentences", flush=True)
    accuracy = root_accuracy(fit(train, args.epochs, args.hidden, rng), dev)
    print(f"{accuracy:.1%} of {len(dev)} held-out sentences get the right one of five ratings")
    return accuracy


if __name__ == "__main__":
    main()
