"""Sequence to sequence with attention: reverse a string of digits, of any length up to a limit.

A bidirectional GRU reads the digits. A GRU cell writes the answer, and at each step looks back at
all that was read (Luong et al. 2015). The attention printed at the end shows where it looked.
"""

import numpy as np
from numpy.typing import NDArray

from tape import Graph, Tensor, losses, nn, optim

Ids = NDArray[np.int64]
STOP = 10  # follows the digits 0 to 9; it also pads, and starts the decoder
V = 11


def draw(rng: np.random.Generator, count: int, longest: int) -> tuple[Ids, Ids, Ids]:
    """Sources (S, B), their lengths (B,), and targets (S + 1, B) that end in STOP."""
    lengths = rng.integers(1, longest + 1, count)
    source, target = np.full((longest, count), STOP), np.full((longest + 1, count), STOP)
    for column, length in enumerate(lengths):
        digits = rng.integers(10, size=length)
        source[:length, column], target[:length, column] = digits, digits[::-1]
    return source, lengths, target


class Seq2Seq(nn.Module):
    def __init__(self, H: int, rng: np.random.Generator) -> None:
        self.embedding = nn.Embedding(V, H, rng=rng)
        self.encoder = nn.GRU(H, H // 2, bidirectional=True, rng=rng)
        self.decoder = nn.GRUCell(2 * H, H, rng=rng)
        self.read_out = nn.Linear(2 * H, V, rng=rng)

    def forward(
        self, g: Graph, source: Ids, lengths: Ids, target: Ids | None = None
    ) -> tuple[Tensor, Tensor]:
        """Logits (T, B, V) and attention (T, S, B). Without a target, it reads its own output."""
        memory, last = self.encoder(g, self.embedding(g, source), lengths=lengths)  # (S, B, H)
        h = context = g.concat([last[0], last[1]])  # both directions: (B, H)
        is_digit = np.arange(len(source))[:, None] < lengths
        previous, logits, attention = np.full(len(lengths), STOP), [], []
        for t in range(len(source) + 1):
            h, _ = self.decoder(g, g.concat([self.embedding(g, previous), context]), h)
            scores = (memory * h).sum(axis=-1)  # (S, B)
            attention.append(g.softmax(g.where(is_digit, scores, -np.inf), axis=0))
            context = g.attention(memory, attention[-1])
            logits.append(self.read_out(g, g.concat([h, context])))
            previous = logits[-1].data.argmax(-1) if target is None else target[t]
        return g.stack(logits), g.stack(attention)


def main(steps: int = 400, longest: int = 8, H: int = 48, seed: int = 0) -> float:
    """Returns the share of fresh strings that come out exactly right."""
    rng = np.random.default_rng(seed)
    model = Seq2Seq(H, rng)
    adam = optim.Adam(model, lr=0.01)
    schedule = optim.LinearSchedule(adam, steps)
    times = np.arange(longest + 1)[:, None]
    for step in range(steps):
        source, lengths, target = draw(rng, 32, longest)
        with Graph() as g:
            logits, _ = model(g, source, lengths, target)
            loss = losses.cross_entropy(g, logits, target, mask=times <= lengths)  # digits and STOP
        g.backward(loss)
        optim.clip_grad_norm(model, 1.0)
        adam.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step:3}  loss {loss:.4f}")

    source, lengths, target = draw(rng, 500, longest)
    logits, attention = model(Graph(record=False), source, lengths)
    written, shown = logits.data.argmax(-1), lengths.argmax()
    print("\nread:    ", *source[:, shown])
    for t in range(lengths[shown]):
        shades = [" .:*#"[round(4 * float(weight))] for weight in attention.data[t, :, shown]]
        print(f"wrote {written[t, shown]:<3}", *shades)
    accuracy = float(((written == target) | (times > lengths)).all(axis=0).mean())
    print(f"\n{accuracy:.1%} of 500 fresh strings are reversed exactly")
    return accuracy


if __name__ == "__main__":
    main()
