"""Drawing the next symbol from the network's logits."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tape.charrnn.settings import number

_NOISE_AT_ONCE = 8192  # numbers; one call for each character would cost more than the draw


class Picker:
    """Draws ids from softmax(logits / temperature), cut down by `top_k` and then by `top_p`.

    The largest of logits + temperature · Gumbel noise has just that distribution. So it takes no
    softmax, and a temperature of 0 is no special case.
    """

    def __init__(
        self,
        size: int,
        rng: np.random.Generator,
        temperature: float,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> None:
        self._temperature = number("temperature", temperature, float, 0, math.inf)
        self._top_k = None if top_k is None else int(number("top_k", top_k, int, 1))
        self._top_p = 1.0 if top_p is None else number("top_p", top_p, float, 0, 1, "(]")
        if self._temperature < 1e-30:  # all but the best have no chance: there is nothing to cut
            self._top_k, self._top_p = None, 1.0
        self._size, self._rng, self._noise = size, rng, self._rows()

    def _draw(self, *shape: int) -> NDArray[np.float32]:
        """`rng.gumbel` gives the same distribution, but is several times slower."""
        noise = np.log(self._rng.standard_exponential(shape))
        return (-min(self._temperature, 1e30) * noise).astype(np.float32)

    def _rows(self) -> Iterator[NDArray[np.float32]]:
        while True:
            yield from self._draw(_NOISE_AT_ONCE // self._size + 1, self._size)

    def __call__(self, logits: NDArray[np.floating]) -> int:
        scores = next(self._noise) if len(logits) == self._size else self._draw(len(logits))
        scores += logits
        if self._top_k is None and self._top_p == 1:
            return int(scores.argmax())
        kept = (-logits).argsort(kind="stable")[: self._top_k]
        if self._top_p < 1:
            best = logits[kept].astype(np.float64)
            mass = np.exp((best - best[0]) / self._temperature).cumsum()
            kept = kept[: mass.searchsorted(self._top_p * mass[-1]) + 1]
        return int(kept[scores[kept].argmax()])
