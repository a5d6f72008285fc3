"""Small graphs, and names that try to be more than text."""

import numpy as np

from tape import Graph, Tensor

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
