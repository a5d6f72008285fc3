"""A character-level LSTM, written op by op, learns three lines by heart and recites them."""

import numpy as np

from tape import Graph, Tensor, losses, optim

TEXT = """each op leaves a closure on the tape,
and backward plays them last to first,
until every weight knows its share of the blame.
"""


def main(epochs: int = 60, H: int = 64, window: int = 25, seed: int = 0) -> str:
    """Returns what the model writes, given the first character."""
    rng, chars = np.random.default_rng(seed), sorted(set(TEXT))
    ids, V = [chars.index(char) for char in TEXT], len(chars)
    shapes = [(V, H), (4 * H, 2 * H), (4 * H,), (V, H)]
    E, W, b, R = weights = [Tensor(rng.normal(0, 0.1, shape), dtype="float32") for shape in shapes]
    adam = optim.Adam(weights, lr=0.01)

    def step(g: Graph, char: int, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        i, f, u, o = g.split(g.add(g.matmul(W, g.concat([g.lookup(E, char), h])), b), 4)
        c = g.add(g.mul(g.sigmoid(f), c), g.mul(g.sigmoid(i), g.tanh(u)))  # forget, then write
        h = g.mul(g.sigmoid(o), g.tanh(c))
        return g.matmul(R, h), h, c  # the next character's logits, and the new state

    zeros = Tensor(np.zeros(H, np.float32), requires_grad=False)
    for epoch in range(epochs):
        h, c, total = zeros, zeros, 0.0
        for start in range(0, len(ids) - 1, window):  # h and c carry over; their gradients do not
            g, chunk, rows = Graph(lazy=True), ids[start : start + window + 1], []
            for char in chunk[:-1]:
                logits, h, c = step(g, char, h, c)
                rows.append(logits)
            loss = losses.cross_entropy(g, g.stack(rows), chunk[1:])
            g.backward(loss)
            optim.clip_grad_norm(weights, 1.0)
            adam.step()
            total += loss.item() * len(rows)
        if epoch % 10 == 0:
            print(f"epoch {epoch:3}  {total / (len(ids) - 1):.3f} nats per character")

    g, h, c, written = Graph(record=False), zeros, zeros, ids[:1]
    while len(written) < len(ids):  # feed the model its own likeliest character
        logits, h, c = step(g, written[-1], h, c)
        written.append(int(logits.data.argmax()))
    return "".join(chars[char] for char in written)


if __name__ == "__main__":
    print(main(), end="")
