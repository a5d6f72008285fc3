"""Labelled binary trees: from the Stanford Sentiment Treebank, or random ones of like size."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import SENTIMENTS, Workload

COUNT = 48  # trees in a pass


class Tree(NamedTuple):
    """Nodes are numbered leaves first, and then in the order of `joins`."""

    words: list[int]
    joins: list[tuple[int, int]]  # each inner node's children
    labels: list[int]  # one for each node


def load(w: Workload) -> tuple[list[Tree], int]:
    """The trees of one pass, and the size of the vocabulary."""
    if w.trees is None:
        rng = np.random.default_rng(0)
        sizes = np.maximum(rng.gamma(4, w.T / 4, COUNT).round(), 2)
        return [_random(int(size), w.V, rng) for size in sizes], w.V
    path = Path(w.trees)
    path = path / "train.txt" if path.is_dir() else path
    vocabulary: dict[str, int] = {}
    trees = []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").split("\n"), 1):
        if line.strip():
            try:
                trees.append(parse(line, vocabulary))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
    if not trees:
        raise ValueError(f"{path} holds no trees")
    trees.sort(key=lambda tree: len(tree.words))  # so that a few have the sizes of them all
    return [trees[len(trees) * (2 * i + 1) // (2 * COUNT)] for i in range(COUNT)], len(vocabulary)


def parse(line: str, vocabulary: dict[str, int]) -> Tree:
    """Read `(3 (2 good) (2 film))`. New words are added to `vocabulary`."""
    problem = "expected a binary tree with labels from 0 to 4, like (3 (2 good) (2 film))"
    leaf = r"\(([0-4])\s+([^()\s][^()]*)\)"
    leaves = re.findall(leaf, line)
    words = [vocabulary.setdefault(word.strip(), len(vocabulary)) for _, word in leaves]
    tree = Tree(words, [], [int(label) for label, _ in leaves])
    unused = iter(range(len(words)))
    stack: list[list[int]] = [[]]  # each open node's label, then its children
    for _, word, label, other in re.findall(rf"{leaf}|\(([0-4])|(\S)", line):
        if word:
            stack[-1].append(next(unused))
        elif label:
            stack.append([int(label)])
        elif other == ")" and len(stack) > 1 and len(stack[-1]) == 3:
            sentiment, left, right = stack.pop()
            stack[-1].append(len(tree.labels))
            tree.joins.append((left, right))
            tree.labels.append(sentiment)
        else:
            raise ValueError(problem)
    if len(stack) != 1 or len(stack[0]) != 1:
        raise ValueError(problem)
    return tree


def _random(size: int, V: int, rng: np.random.Generator) -> Tree:
    roots, joins = list(range(size)), list[tuple[int, int]]()
    while len(roots) > 1:
        i = int(rng.integers(len(roots) - 1))
        joins.append((roots[i], roots[i + 1]))
        roots[i : i + 2] = [size + len(joins) - 1]
    labels = rng.integers(SENTIMENTS, size=2 * size - 1)
    return Tree(rng.integers(V, size=size).tolist(), joins, labels.tolist())
