"""Recurrences as people write them, drawn at random, with what only their Python knows."""

from dataclasses import dataclass, field

import numpy as np

from tape import Graph, Tensor, nn

D, H = 3, 4


@dataclass
class Written:
    g: Graph
    loss: Tensor = None
    states: list = field(default_factory=list)  # each state's tensors, from the first step on
    steps: list = field(default_factory=list)  # where each step's entries start and stop
    is_regular: bool = True  # whether its steps are all alike, and the tape shows where they end
    how: dict = field(default_factory=dict)


class Layer:
    """One recurrent layer, in a style of its own."""

    def __init__(self, rng, width, batch, written):
        self.rng, self.batch, self.state, self.seen = rng, batch, None, []
        self.style = pick(rng, "plain", "plain", "concat", "leak", "gru", "lstm", "cell")
        self.start = pick(rng, "leaf", "zeros", "none", "computed")
        self.dropout = pick(rng, None, None, "input", "state", "output")
        self.order, self.has_bias = rng.random() < 0.5, rng.random() < 0.5
        gates = 4 if self.style == "lstm" else 1
        self.W, self.Wz = weight(rng, H, gates * H), weight(rng, H, H)
        self.U, self.Uz = weight(rng, width, gates * H), weight(rng, width, H)
        self.b, self.joint = weight(rng, gates * H), weight(rng, H + width, H)
        kind = pick(rng, nn.RNNCell, nn.GRUCell, nn.LSTMCell, nn.SLSTMCell, nn.LayerNormLSTMCell)
        self.cell = kind(width, H, rng=rng, dtype=np.float64)
        if self.style == "cell":
            self.start, self.dropout = "none", self.dropout if self.dropout == "input" else None
        elif self.start == "none" and self.style not in ("plain", "leak"):
            self.start = "zeros"
        written.is_regular &= self.start != "computed"
        written.how.setdefault("layers", []).append((self.style, self.start, self.dropout))

    def begin(self, g):
        shape = (*self.batch, H)
        first = {
            "leaf": lambda: weight(self.rng, *shape),
            "zeros": lambda: np.zeros(shape),
            "none": lambda: None,
            "computed": lambda: g.tanh(weight(self.rng, *shape)),
        }[self.start]
        self.state = (first(), first()) if self.style == "lstm" else first()

    def __call__(self, g, x):
        x = g.dropout(x, 0.2) if self.dropout == "input" else x
        if self.style == "cell":
            h, self.state = self.cell(g, x, self.state)
        elif self.style == "lstm":
            h, c = self.state
            i, f, o, u = g.split(self.affine(g, x, h), 4)
            c = g.sigmoid(f) * c + g.sigmoid(i) * g.tanh(u)
            h = self.dropped(g, g.sigmoid(o) * g.tanh(c), "output")
            self.state = h, c
        else:
            h = self.state = self.dropped(g, self.update(g, x, self.state), "output")
        self.seen.append(self.state if isinstance(self.state, tuple) else (self.state,))
        return h

    def dropped(self, g, h, where):
        return g.dropout(h, 0.2) if self.dropout == where else h

    def affine(self, g, x, h):
        if h is None:
            total = g.matmul(x, self.U)
        elif self.order:
            total = g.matmul(x, self.U) + g.matmul(self.dropped(g, h, "state"), self.W)
        else:
            total = g.matmul(self.dropped(g, h, "state"), self.W) + g.matmul(x, self.U)
        return total + self.b if self.has_bias else total

    def update(self, g, x, h):
        if self.style == "concat":
            return g.tanh(g.concat([self.dropped(g, h, "state"), x], axis=-1) @ self.joint)
        if self.style == "plain" or h is None:
            return g.tanh(self.affine(g, x, h))
        if self.style == "leak":
            return g.mul(0.9, h) + 0.1 * g.tanh(self.affine(g, x, h))
        z = g.sigmoid(g.matmul(x, self.Uz) + g.matmul(h, self.Wz))
        return z * h + (1 - z) * g.tanh(self.affine(g, x, h))


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def weight(rng, *shape):
    return Tensor(rng.normal(size=shape) / 2, dtype=np.float64)


def written(seed, **options):
    rng = np.random.default_rng(seed)
    g = Graph(rng=np.random.default_rng(seed), **options)
    made = Written(g)
    T, batch = int(rng.integers(5, 9)), pick(rng, (), (2,))
    form = pick(rng, "one", "one", "stacked", "layer by layer", "encoder", "both ways", "examples")
    source = pick(rng, "arrays", "leaves", "index", "lookup")
    losses = pick(rng, "last", "last", "total", "list", "afterwards", "late")
    made.how |= {"form": form, "source": source, "losses": losses}
    xs, table, V = weight(rng, T, *batch, D), weight(rng, 5, D), weight(rng, H, 2)
    leaves, ids = [weight(rng, *batch, D) for _ in range(T)], rng.integers(5, size=(T, *batch))
    fetch = {
        "arrays": lambda t: xs.data[t],
        "leaves": lambda t: leaves[t],
        "index": lambda t: xs[t],
        "lookup": lambda t: g.lookup(table, ids[t]),
    }[source]
    terms = []

    def cost(h):
        return g.sum((h @ V) ** 2)

    def loop(layers, fetch, times, is_scored):
        for layer in layers:
            layer.seen = []
            layer.begin(g)
        outputs, total = [], 0
        for count, t in enumerate(times):
            start, h = len(g), fetch(t)
            for layer in layers:
                h = layer(g, h)
            outputs.append(h)
            if is_scored and losses == "total":
                total = total + cost(h)
            elif is_scored and (losses == "list" or (losses == "late" and count >= len(times) - 2)):
                terms.append(cost(h))
            made.steps.append((start, len(g)))
        if is_scored and losses in ("total", "last", "afterwards"):
            scored = outputs if losses == "afterwards" else outputs[-1:]
            terms.extend([total] if losses == "total" else map(cost, scored))
        made.states += [list(state) for layer in layers for state in zip(*layer.seen, strict=True)]
        return outputs

    made.is_regular = losses != "late"
    first = Layer(rng, D, batch, made)
    with g:
        if form == "one":
            loop([first], fetch, range(T), True)
        elif form == "stacked":
            loop([first, Layer(rng, H, batch, made)], fetch, range(T), True)
        elif form == "examples":
            loop([first], fetch, range(T), True)
            loop([first], fetch, range(T - 1), True)
        elif form == "both ways":
            loop([first], fetch, range(T), True)
            loop([Layer(rng, D, batch, made)], fetch, range(T)[::-1], True)
        else:
            below = loop([first], fetch, range(T), False)
            inputs = below if form == "layer by layer" else below[-1:] * T
            loop([Layer(rng, H, batch, made)], inputs.__getitem__, range(T), True)
        made.loss = g.sum(g.stack(terms))
    return made
