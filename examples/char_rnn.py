"""A character-level LSTM, written op by op, learns three lines by heart and recites them."""

from itertools import pairwise

import numpy as np

from tape import Graph, Tensor, losses, nn, optim

State = tuple[Tensor, Tensor]  # h and c, each (H,)
TEXT = """each op leaves a closure on the tape,
and backward plays them last to first,
until every weight knows its share of the blame.
"""


class CharRNN(nn.Module):
    def __init__(self, V: int, H: int, rng: np.random.Generator) -> None:
        self.embedding = nn.Embedding(V, H, rng=rng)
        self.gates = nn.Linear(2 * H, 4 * H, rng=rng)
        self.read_out = nn.Linear(H, V, rng=rng)

    def forward(self, g: Graph, char: int, state: State | None) -> tuple[Tensor, State]:
        """The next character's logits, and the new state. In a module, operators record on g."""
        x = self.embedding(g, char)
        h, c = state or (np.zeros(x.shape), np.zeros(x.shape))
        i, f, u, o = g.split(self.gates(g, g.concat([x, h])), 4)
        c = g.sigmoid(f) * c + g.sigmoid(i) * g.tanh(u)  # forget, then write
        h = g.sigmoid(o) * g.tanh(c)
        return self.read_out(g, h), (h, c)


def main(epochs: int = 60, H: int = 64, window: int = 25, seed: int = 0) -> str:
    """Returns what the model writes, given the first character."""
    chars = sorted(set(TEXT))
    ids = [chars.index(char) for char in TEXT]
    model = CharRNN(len(chars), H, np.random.default_rng(seed))
    adam = optim.Adam(model, lr=0.01)
    for epoch in range(epochs):
        state, total = None, 0.0
        for start in range(0, len(ids) - 1, window):  # the state carries over, but no gradient
            with Graph(lazy=True) as g:
                loss = 0
                for char, following in pairwise(ids[start : start + window + 1]):
                    logits, state = model(g, char, state)
                    loss += losses.cross_entropy(g, logits, following)
            g.backward(loss)
            optim.clip_grad_norm(model, 5.0)
            adam.step()
            total += loss.item()
        if epoch % 10 == 0:
            print(f"epoch {epoch:3}  {total / (len(ids) - 1):.3f} nats per character")

    state, written = None, ids[:1]
    while len(written) < len(ids):  # feed the model its own likeliest character
        logits, state = model(Graph(record=False), written[-1], state)
        written.append(int(logits.data.argmax()))
    return "".join(chars[char] for char in written)


if __name__ == "__main__":
    print(main(), end="")
