"""Small graphs, and names that try to be more than text."""

import numpy as np

from tape import Graph, Tensor, nn

HOSTILE = [
    '"]; evil -> n0 [label="',
    "</script><script>document.title='broken'</script>",
    "<img src=x onerror=\"document.title='broken'\">",
    "<!--<script>",
    "back\\slash \\N \\G \\",
    "&amp; &lt; #quot; #35;",
    "`**bold**` $$x^2$$ fa:fa-car",
    "%%{init: {}}%% {a|b} $data ${js}",
    "1. _first_",
    "año 日本 🙂",
]


def square_plus(value=3.0, **options):
    """y = x·x + x, in which x gets its gradient in two steps."""
    x = Tensor(value, name="x")
    with Graph(**options) as g:
        y = x * x + x
    return g, x, y


def named(name):
    """A graph with this name on a leaf, on an op and on one of its two results."""
    g, x = Graph(), Tensor(1.0, name=name)

    def backward(da, db):
        x.accumulate(da + db)

    backward.__doc__ = name
    a, b = g.record(name, (x.data.copy(), x.data.copy()), (x,), backward)
    a.name = name + "!"
    g.add(a, b)
    return g


def chain(length):
    g, x = Graph(), Tensor(0.0, name="x")
    y = x
    for _ in range(length):
        y = g.add(y, 1)
    return g, x, y


def recurrence(**options):
    """A matrix times a vector, many times over, so that the matrix's gradient is put off."""
    rng = np.random.default_rng(0)
    W = Tensor(rng.normal(size=(8, 8)) / 2, dtype=np.float32, name="W")
    with Graph(**options) as g:
        h = rng.normal(size=8)
        for _ in range(12):
            h = g.tanh(W @ h)
        loss = g.sum(h)
    return g, W, loss


def long_sum(uses, **options):
    """A float32 leaf that gets a tenth from each use, so that a plain sum of its shares drifts."""
    g, x = Graph(**options), Tensor([1.0], name="x")
    return g, x, g.sum(g.concat([g.mul(x, 0.1) for _ in range(uses)]))


class Cell(nn.Module):
    """An LSTM cell, op by op, with one layer for each gate."""

    def __init__(self, size):
        self.gates = {name: nn.Linear(3 + size, size, rng=k) for k, name in enumerate("ifou")}

    def forward(self, g, x, h, c):
        z = g.concat([x, h])
        i, f, o = (g.sigmoid(self.gates[name](g, z)) for name in "ifo")
        c = f * c + i * g.tanh(self.gates["u"](g, z))
        return o * g.tanh(c), c


class Unrolled(nn.Module):
    def __init__(self, size):
        self.cell, self.head = Cell(size), nn.Linear(size, 5, rng=9)

    def forward(self, g, xs, h, c):
        for x in xs:
            h, c = self.cell(g, x, h, c)
        return self.head(g, h)


def lstm(modules=False, steps=3, size=4, **options):
    """An LSTM written op by op, in which only the leaves and the loss have names."""
    rng = np.random.default_rng(0)

    def leaf(name, *shape):
        return Tensor(rng.normal(size=shape) / 2, dtype=np.float32, name=name)

    h, c, xs = leaf("h0", size), leaf("c0", size), rng.normal(size=(steps, 3))
    leaves = {"h0": h, "c0": c}
    with Graph(**options) as g:
        if modules:
            model = Unrolled(size)
            leaves |= model.named_parameters()
            logits = model(g, xs, h, c)
        else:
            W, U, b = leaf("W", 4 * size, 3), leaf("U", 4 * size, size), leaf("b", 4 * size)
            leaves |= {"W": W, "U": U, "b": b}
            for x in xs:
                i, f, o, u = g.split(W @ x + U @ h + b, 4)
                c = g.sigmoid(f) * c + g.sigmoid(i) * g.tanh(u)
                h = g.sigmoid(o) * g.tanh(c)
            logits = leaf("V", 5, size) @ h
        loss = g.softmax_cross_entropy(logits, 2)
    loss.name = "loss"
    return g, leaves, loss


def vanishing(steps=30, name=None):
    """A plain RNN with 16 units and no first state, and a loss on its last."""
    rng = np.random.default_rng(0)
    W, U = Tensor(rng.normal(size=(16, 16)) / 5, name="W"), Tensor(rng.normal(size=(16, 3)))
    with Graph() as g:
        h, hs = None, []
        for x in rng.normal(size=(steps, 3)):
            h = g.tanh(U @ x if h is None else W @ h + U @ x)
            h.name = name
            hs.append(h)
        loss = g.sum((h - 3) ** 2)
    return g, W, hs, loss
