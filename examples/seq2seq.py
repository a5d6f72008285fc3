"""Sequence to sequence with attention: reverse a string of digits, of any length up to a limit.

A bidirectional GRU reads the digits. A GRU cell writes the answer, and at each step looks back at
all that was read (Luong et al. 2015). The attention printed at the end shows where it looked.

The decoder is written for one step. `nn.Recurrent` of that step, compiled, runs it over a whole
target without Python, and hands it the encoder's memory as a keyword.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import tape
from tape import Graph, Tensor, losses, nn, optim

Ids = NDArray[np.int64]
State = tuple[Tensor, Tensor, Tensor | None]  # the cell's, what it saw, and where it looked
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


class Decoder(nn.Module):
    """One step: it reads the symbol before, looks at the memory, and scores the next symbol."""

    def __init__(self, H: int, rng: np.random.Generator) -> None:
        self.embedding = nn.Embedding(V, H, rng=rng)
        self.cell = nn.GRUCell(2 * H, H, rng=rng)
        self.read_out = nn.Linear(2 * H, V, rng=rng)

    def forward(
        self, g: Graph, previous: Ids, state: State, memory: Tensor, is_digit: NDArray[np.bool_]
    ) -> tuple[Tensor, State]:
        h, context, _ = state
        h, _ = self.cell(g, g.concat([self.embedding(g, previous), context]), h)
        scores = (memory * h).sum(axis=-1)  # (S, B)
        attention = g.softmax(g.where(is_digit, scores, -np.inf), axis=0)
        context = g.attention(memory, attention)
        return self.read_out(g, g.concat([h, context])), (h, context, attention)


class Seq2Seq(nn.Module):
    def __init__(self, H: int, rng: np.random.Generator) -> None:
        self.embedding = nn.Embedding(V, H, rng=rng)
        self.encoder = nn.GRU(H, H // 2, bidirectional=True, rng=rng)
        self.decoder = nn.Recurrent(tape.compile(Decoder(H, rng)))

    def encode(self, g: Graph, source: Ids, lengths: Ids) -> tuple[State, dict[str, Any]]:
        """The decoder's first state, and what it looks at in each step."""
        memory, last = self.encoder(g, self.embedding(g, source), lengths=lengths)  # (S, B, H)
        h = g.concat([last[0], last[1]])  # both directions: (B, H)
        is_digit = np.arange(len(source))[:, None] < lengths
        return (h, h, None), {"memory": memory, "is_digit": is_digit}

    def forward(self, g: Graph, source: Ids, lengths: Ids, target: Ids) -> Tensor:
        """Logits (T, B, V), where each step reads the target's symbol before it."""
        state, encoded = self.encode(g, source, lengths)
        previous = np.vstack([np.full(len(lengths), STOP), target[:-1]])
        logits: Tensor = self.decoder(g, previous, state, **encoded)[0]
        return logits

    def write(self, source: Ids, lengths: Ids) -> tuple[Ids, NDArray[np.float32]]:
        """Symbols (T, B) and attention (T, S, B), where each step reads what the last one wrote."""
        with Graph(record=False) as g:
            state, encoded = self.encode(g, source, lengths)
        written, attention = [np.full(len(lengths), STOP)], []
        for _ in range(len(source) + 1):
            logits, state = self.decoder.cell(g, written[-1], state, **encoded)
            written.append(logits.data.argmax(-1))
            attention.append(g.data_of(state[2]))
        return np.array(written[1:]), np.array(attention)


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
            logits = model(g, source, lengths, target)
            loss = losses.cross_entropy(g, logits, target, mask=times <= lengths)  # digits and STOP
        g.backward(loss)
        optim.clip_grad_norm(model, 1.0)
        adam.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step:3}  loss {loss:.4f}")

    source, lengths, target = draw(rng, 500, longest)
    (written, attention), shown = model.write(source, lengths), lengths.argmax()
    print("\nread:    ", *source[:, shown])
    for t in range(lengths[shown]):
        shades = [" .:*#"[round(4 * float(weight))] for weight in attention[t, :, shown]]
        print(f"wrote {written[t, shown]:<3}", *shades)
    accuracy = float(((written == target) | (times > lengths)).all(axis=0).mean())
    print(f"\n{accuracy:.1%} of 500 fresh strings are reversed exactly")
    return accuracy


if __name__ == "__main__":
    main()
