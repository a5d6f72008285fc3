"""Classify text, character by character, with dilated convolutions and maxout.

Each made-up review says one thing about the film and the opposite about something else, and may
use "not". Counting words cannot tell how good the film was: the model has to connect a subject
with words many characters away. Four layers of width 3, dilated 1, 2, 4 and 8, see 31 characters.
"""

import itertools

import numpy as np
from numpy.typing import NDArray

from tape import Graph, Tensor, losses, nn, optim

Ids = NDArray[np.int64]
ADJECTIVES = [["bad", "dull", "awful", "weak"], ["good", "fine", "great", "fun"]]
OTHERS = ["food", "seat", "book", "trip"]


def reviews() -> list[tuple[str, int]]:
    """Every review, with 1 if it praises the film and 0 if not."""

    def verdicts(good: int) -> list[str]:
        return ADJECTIVES[good] + [f"not {word}" for word in ADJECTIVES[1 - good]]

    found = []
    for good in (0, 1):
        for verdict, other, opposite in itertools.product(
            verdicts(good), OTHERS, verdicts(1 - good)
        ):
            film, rest = f"the film was {verdict}", f"the {other} was {opposite}"
            found += [(f"{film} but {rest}", good), (f"{rest} but {film}", good)]
    return found


def encode(texts: list[str]) -> Ids:
    """Bytes (T, B), padded with 0."""
    rows = itertools.zip_longest(*[text.encode() for text in texts], fillvalue=0)
    return np.array(list(rows))


class Classifier(nn.Module):
    def __init__(self, H: int, rng: np.random.Generator) -> None:
        self.embedding = nn.Embedding(256, H, rng=rng)
        self.layers = [
            nn.Conv1d(H, 2 * H, 3, dilation=2**layer, padding="causal", rng=rng)
            for layer in range(4)
        ]
        self.read_out = nn.Linear(H, 2, rng=rng)

    def forward(self, g: Graph, ids: Ids) -> Tensor:
        x = self.embedding(g, ids)  # (T, B, H)
        for convolution in self.layers:
            larger, _ = g.maxout(g.split(convolution(g, x), 2))  # of each pair of channels
            x = x + larger
        # The convolutions are causal, so padding reaches no real character. Pooling skips it too.
        strongest = g.where(ids[..., None] != 0, x, -np.inf).max(axis=0)  # (B, H)
        return self.read_out(g, strongest)


def main(steps: int = 300, H: int = 24, seed: int = 0) -> float:
    """Returns the accuracy on reviews that were held out of training."""
    rng = np.random.default_rng(seed)
    texts, labels = zip(*reviews(), strict=True)
    ids, classes = encode(list(texts)), np.array(labels)
    held_out, train = np.split(rng.permutation(len(texts)), [200])
    model = Classifier(H, rng)
    adam = optim.Adam(model, lr=0.005)
    for step in range(steps):
        batch = rng.choice(train, 16)
        with Graph() as g:
            loss = losses.cross_entropy(g, model(g, ids[:, batch]), classes[batch])
        g.backward(loss)
        adam.step()
        if step % 50 == 0:
            print(f"step {step:3}  loss {loss:.4f}")

    guesses = model(Graph(record=False), ids[:, held_out]).data.argmax(-1)
    for review, guess in zip(held_out[:4], guesses[:4], strict=True):
        print(f"{('disliked', 'liked')[guess]:>8}: {texts[review]}")
    accuracy = float(np.mean(guesses == classes[held_out]))
    print(f"{accuracy:.1%} of {len(held_out)} held-out reviews are classified correctly")
    return accuracy


if __name__ == "__main__":
    main()
