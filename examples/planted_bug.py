"""A bug that training would not reveal, found by the gradient checker.

The backward of `swish` lacks one term. The gradient still points roughly downhill, so a network
that uses it learns, only less well than it should. `tape.gradcheck` picks that op out of the whole
network, and says which line recorded it and which term is missing.
"""

import numpy as np

import tape
from tape import losses, nn
from tape.checking import Report


def swish(g, x, planted):
    """x·σ(x), whose slope is σ + x·σ·(1 − σ)."""
    (x,) = g.operands(x)
    s = 1 / (1 + np.exp(-x.data))

    def backward(dy):
        slope = s if planted else s + x.data * s * (1 - s)
        x.accumulate(slope * dy)

    return g.record("swish", x.data * s, (x,), backward)


class Tagger(nn.Module):
    def __init__(self, planted, rng):
        self.planted = planted
        self.embedding = nn.Embedding(6, 4, rng=rng)
        self.gru = nn.GRU(4, 5, rng=rng)
        self.hidden = nn.Linear(5, 5, rng=rng)
        self.head = nn.Linear(5, 3, rng=rng)

    def forward(self, g, ids, labels):
        y, _ = self.gru(g, self.embedding(g, ids))
        h = swish(g, self.hidden(g, g.dropout(y, 0.2)), self.planted)
        return losses.cross_entropy(g, self.head(g, h), labels)


def main(planted: bool = True) -> Report:
    rng = np.random.default_rng(0)
    model = Tagger(planted, rng)
    ids, labels = rng.integers(6, size=(4, 2)), rng.integers(3, size=(4, 2))
    try:
        return tape.gradcheck(model, ids, labels, params=model)
    except tape.GradientError as error:
        return error.report


if __name__ == "__main__":
    print(main(planted=True), "\n\nWith the missing term put back:\n", sep="")
    print(main(planted=False))
