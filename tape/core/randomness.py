"""A tape that has a mode and a source of random numbers, which dropout and noise need."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tape.core.engine import Tape
from tape.kernels import Array
from tape.tracing import Untraceable


class RandomTape(Tape):
    def __init__(self, record: bool, training: bool | None, rng: np.random.Generator | None):
        if rng is not None and not isinstance(rng, np.random.Generator):
            raise TypeError(
                f"Graph: rng must be a NumPy Generator, not {rng!r}. A seed would repeat the same "
                "dropout in every graph: make `np.random.default_rng(seed)` once, and pass that"
            )
        Tape.__init__(self, bool(record))
        self.training = bool(record if training is None else training)
        self._rng = rng

    @property
    def rng(self) -> np.random.Generator:
        """The source of dropout and noise."""
        if self._rng is None:
            self._rng = np.random.default_rng()
        return self._rng

    def draw(self, function: Callable[..., Any], *settings: Any) -> Array:
        """The array `function(self.rng, *settings)`. A compiled function draws it at each call."""
        return function(self.rng, *settings)  # type: ignore[no-any-return]


class GeneratorOf:
    """`g.rng` where one draw is not enough: each of its methods goes through `g.draw`."""

    def __init__(self, g: RandomTape) -> None:
        self._g = g

    def __getattr__(self, name: str) -> Callable[..., Array]:
        def method(*args: Any, **options: Any) -> Array:
            if name == "shuffle" or options.get("out") is not None:
                raise Untraceable(f"g.rng.{name} in place (draw a new array, as permutation does)")
            return self._g.draw(lambda rng, *given: getattr(rng, name)(*given, **options), *args)

        return method
