"""What is timed, as data, and how much arithmetic it is."""

from dataclasses import dataclass

GATES = {"tanh": 1, "lstm": 4, "gru": 3, "mlstm": 4, "nested": 4, "norm": 4, "slstm": 4}
SENTIMENTS = 5  # the classes of a tree's node
HEADS, SCAN_STATE = 4, 16  # of a transformer's attention; of each channel of a selective scan
ADAM_LR, ADAGRAD_LR = 0.002, 0.01


@dataclass(frozen=True)
class Workload:
    """One step of work. `kind` says how it is written, and each contender builds it from that."""

    name: str
    kind: str  # such as layers, by-hand, cells or tree
    B: int
    T: int
    H: int
    cell: str = "lstm"
    layers: int = 1
    V: int = 65  # vocabulary
    E: int = 64  # embedding
    peers: tuple[str, ...] = ("torch", "jax", "dynet")
    saturated: bool = False  # as late in training: most gates are stuck at 0 or 1
    trees: str | None = None  # a folder of SST files; without one, the trees are random

    @property
    def derivative(self) -> str:
        """Which one it takes, if that is its kind. As a field, another checkout would lack it."""
        return self.name.removesuffix("-compiled") if self.kind.startswith("derivative") else ""

    @property
    def depth(self) -> int:
        """How many layers' weights it has. A nested LSTM's inner cell counts as the second."""
        return self.layers + (self.cell == "nested")

    @property
    def directions(self) -> tuple[str, ...]:
        """What each direction adds to the names of its weights."""
        return ("", "_reverse") if self.kind == "padded" else ("",)


WORKLOADS = {
    w.name: w
    for w in [
        Workload("online", "layers", B=1, T=25, H=100),
        Workload("char-rnn", "layers", B=50, T=50, H=128, layers=2),
        Workload("wide", "layers", B=64, T=50, H=512),
        Workload("char-rnn-gru", "layers", B=50, T=50, H=128, layers=2, cell="gru"),
        Workload("wide-gru", "layers", B=64, T=50, H=512, cell="gru"),
        Workload("padded", "padded", B=32, T=100, H=128, peers=("torch",)),
        Workload("padded-gru", "padded", B=32, T=100, H=128, cell="gru", peers=("torch",)),
        Workload("by-hand", "by-hand", B=1, T=25, H=100, peers=("torch", "dynet")),
        Workload("compiled", "compiled", B=1, T=25, H=100, peers=("torch", "jax")),
        Workload("mlstm", "mlstm", B=32, T=50, H=256, cell="mlstm"),
        *[
            Workload(f"cells-{cell}-{B}", "cells", B=B, T=50, H=256, cell=cell, peers=("jax",))
            for cell in ("mlstm", "nested", "norm", "slstm")
            for B in (1, 32)
        ],
        # T is the mean number of words, and V the vocabulary, of the random trees.
        Workload("tree", "tree", B=1, T=19, H=128, V=18_000, E=128, peers=("torch", "dynet")),
        Workload("trees", "tree", B=16, T=19, H=128, V=18_000, E=128, peers=("torch", "dynet")),
        Workload("words", "layers", B=20, T=35, H=200, layers=2, V=10_000, E=200, peers=("torch",)),
        Workload(
            "transformer", "transformer", B=16, T=128, H=128, layers=2, E=128, peers=("torch",)
        ),
        Workload("scan", "scan", B=8, T=128, H=64, peers=("torch",)),
        Workload("ctc", "ctc", B=16, T=150, H=0, V=30, peers=("torch",)),
        Workload("sample", "sample", B=1, T=1, H=256),
        *[
            Workload(
                f"{derivative}{suffix}", f"derivative{suffix}", B=32 if "each" in derivative else 1,
                T=20, H=50, E=50, cell="tanh", peers=(peer,),
            )
            for suffix, peer in [("", "torch"), ("-compiled", "jax")]
            for derivative in ("jvp", "jacobian", "hvp", "grad-of-each")
        ],
    ]
}  # fmt: skip
GROUPS = {"cells": [name for name, w in WORKLOADS.items() if w.kind == "cells"]}
GROUPS["derivatives"] = [*[name for name, w in WORKLOADS.items() if w.derivative], "checkpoint"]


def flops(w: Workload, words: float, projects_table: bool) -> float:
    """The operations in a step's matrix products, over `words` tokens.

    A multiply-add is two, and backward is two products for each one of forward. Whoever projects
    the embedding table, and not each token, is credited with the table's rows alone.
    """
    if w.kind == "ctc" or w.derivative:
        return 0
    if w.kind == "tree":
        leaves, joins = 3 * w.H * w.E * words, 5 * w.H * 2 * w.H * (words - w.B)
        return 6 * (leaves + joins + SENTIMENTS * w.H * (2 * words - w.B))
    if w.kind == "transformer":  # attention is causal, so a step sees half of the others
        return 6 * words * w.H * (w.layers * (12 * w.H + w.T) + w.V)
    if w.kind == "scan":
        return 6 * words * w.H * (w.H + 3 * SCAN_STATE + w.V)
    width = (GATES[w.cell] + (w.cell == "mlstm")) * w.H
    first = width * w.E * (min(w.V, words) if projects_table else words)
    rest = (width * w.H * (2 * w.depth - 1) + w.V * w.H) * words
    return (2 if w.kind == "sample" else 6) * len(w.directions) * (first + rest)
