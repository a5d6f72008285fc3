"""One character model around an LSTM, an sLSTM, a minGRU or a transformer: loss and speed.

Each is a residual stack in which only the layer that mixes time differs. All sample a character at
a time from a state, which for the transformer is its cache of keys and values.

    python examples/architectures.py                                  # made-up lines
    python examples/architectures.py corpus.txt --kinds lstm mingru   # UTF-8 text
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tape
from tape import Graph, Tensor, losses, nn, optim

Ids = NDArray[np.int64]
BATCH, WINDOW, HEADS = 16, 48, 4
MIXERS = {
    "lstm": lambda H, rng: nn.LSTM(H, H, rng=rng),
    "slstm": lambda H, rng: nn.Recurrent(tape.compile(nn.SLSTMCell(H, H, rng=rng), strict=True)),
    "mingru": lambda H, rng: nn.MinGRU(H, H, rng=rng),
    "transformer": lambda H, rng: nn.MultiheadAttention(H, HEADS, rng=rng),
}


def made_up(rng: np.random.Generator) -> str:
    """Lines that close the tag that they opened, which takes memory."""
    tags = rng.choice(["b", "em", "li", "td"], 2000)
    words = rng.choice(["red", "green", "blue", "amber", "violet"], 2000)
    return "".join(f"<{tag}>{word}</{tag}> " for tag, word in zip(tags, words, strict=True))


class Block(nn.Module):
    def __init__(self, kind: str, H: int, rng: np.random.Generator) -> None:
        self.norms, self.mixer = [nn.RMSNorm(H), nn.RMSNorm(H)], MIXERS[kind](H, rng)
        self.up, self.down = nn.Linear(H, 2 * H, rng=rng), nn.Linear(2 * H, H, rng=rng)

    def forward(self, g: Graph, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        if isinstance(self.mixer, nn.MultiheadAttention):
            y, state = self.mixer(g, self.norms[0](g, x), causal=True, cache=state)
        else:
            y, state = self.mixer(g, self.norms[0](g, x), state)
        x = x + y
        return x + self.down(g, g.silu(self.up(g, self.norms[1](g, x)))), state


class Model(nn.Module):
    def __init__(self, kind: str, V: int, H: int, rng: np.random.Generator) -> None:
        self.embedding = nn.Embedding(V, H, rng=rng)
        self.positions = nn.Embedding(WINDOW, H, rng=rng) if kind == "transformer" else None
        self.blocks = [Block(kind, H, rng) for _ in range(2)]
        self.norm, self.read_out = nn.RMSNorm(H), nn.Linear(H, V, rng=rng)

    def forward(self, g: Graph, ids: Ids, state: Any = None) -> tuple[Tensor, Any]:
        """Logits (T, B, V) for ids (T, B); and the steps so far, with each block's state."""
        seen, *states = state or [0] + [None] * len(self.blocks)
        x = self.embedding(g, ids)
        if self.positions is not None:  # attention alone has no sense of order
            x = x + self.positions(g, seen + np.arange(len(ids))[:, None])
        for i, block in enumerate(self.blocks):
            x, states[i] = block(g, x, states[i])
        return self.read_out(g, self.norm(g, x)), [seen + len(ids), *states]


def loss_on(g: Graph, model: Model, ids: Ids, starts: Ids) -> Tensor:
    windows = ids[np.arange(WINDOW + 1)[:, None] + starts]
    return losses.cross_entropy(g, model(g, windows[:-1])[0], windows[1:])


def sample(model: Model, first: int, rng: np.random.Generator) -> list[int]:
    g, state, written = Graph(record=False), None, [first]
    while len(written) < WINDOW:
        logits, state = model(g, np.array([written[-1:]]), state)
        written.append(int(np.argmax(logits.data / 0.5 + rng.gumbel(size=logits.shape))))
    return written


def main(
    path: Path | None = None, kinds: Sequence[str] = tuple(MIXERS), steps: int = 300,
    hidden: int = 48, seed: int = 0,
) -> dict[str, float]:  # fmt: skip
    """Returns each kind's loss on the last tenth of the text, in nats per character."""
    text = path.read_text("utf-8-sig") if path else made_up(np.random.default_rng(seed))
    if len(text) < 11 * WINDOW:
        raise SystemExit(f"the text has {len(text)} characters, and needs at least {11 * WINDOW}")
    chars, ids = np.unique(list(text), return_inverse=True)
    (train, held_out), results = np.split(ids, [len(ids) * 9 // 10]), {}
    print(f"{'':12}{'weights':>8}{'loss':>7}{'chars/s':>9}  sample")
    for kind in kinds:
        rng, times = np.random.default_rng(seed), []
        batches = rng.integers(len(train) - WINDOW, size=(steps, BATCH))  # the same for each kind
        model = Model(kind, len(chars), hidden, rng)
        adam = optim.AdamW(model, lr=0.01)
        schedule = optim.CosineSchedule(adam, steps, warmup=steps // 10)
        for starts in batches:
            began = time.perf_counter()
            with Graph() as g:
                loss = loss_on(g, model, train, starts)
            g.backward(loss)
            optim.clip_grad_norm(model, 1.0)
            adam.step()
            schedule.step()
            times.append(time.perf_counter() - began)
        starts = np.linspace(0, len(held_out) - WINDOW - 1, 256, dtype=np.int64)
        results[kind] = loss_on(Graph(record=False), model, held_out, starts).item()
        speed = BATCH * WINDOW / np.median(times)  # the median leaves out compiling
        size, written = sum(w.size for w in model.parameters()), sample(model, ids[0], rng)
        print(f"{kind:12}{size:8,}{results[kind]:7.3f}{speed:9,.0f}  {''.join(chars[written])!r}")
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Four architectures, side by side.")
    parser.add_argument("path", nargs="?", type=Path, help="a text file")
    parser.add_argument("--kinds", nargs="+", choices=MIXERS, default=tuple(MIXERS))
    for name in ("steps", "hidden", "seed"):
        parser.add_argument(f"--{name}", type=int, default=argparse.SUPPRESS)
    main(**vars(parser.parse_args()))
