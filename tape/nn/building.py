"""What the layers' constructors share: checks of their options, and new weights."""

import numpy as np
from numpy.typing import DTypeLike

from tape.core import Tensor, arrays
from tape.ops import checks

Seed = int | np.random.Generator | None


class Builder:
    """Makes one layer's weights, from one generator and in one dtype. Errors name the layer.

    Values are drawn in float64, so that a seed gives the same weights in both dtypes.
    """

    def __init__(self, layer: object, rng: Seed, dtype: DTypeLike) -> None:
        self.layer = type(layer).__name__
        self.rng = generator(self.layer, rng)
        try:
            self.dtype = arrays.float_dtype(np.float32 if dtype is None else dtype)
        except TypeError as error:
            raise TypeError(f"{self.layer}: {error}") from None

    def size(self, name: str, value: object, least: int = 1) -> int:
        return checks.whole_number(self.layer, name, value, least)

    def flag(self, name: str, value: object) -> bool:
        return checks.flag(self.layer, name, value)

    def choice(self, name: str, value: object, options: tuple[str, ...]) -> str:
        if not isinstance(value, str) or value not in options:
            known = ", ".join(map(repr, options))
            raise ValueError(f"{self.layer}: {name} must be one of {known}, not {value!r}")
        return value

    def uniform(self, name: str, shape: tuple[int, ...], fan: int) -> Tensor:
        """Uniform within ±1/√fan, as PyTorch starts most weights."""
        bound = fan**-0.5
        return Tensor(self.rng.uniform(-bound, bound, shape), dtype=self.dtype, name=name)

    def full(self, name: str, shape: tuple[int, ...], value: float) -> Tensor:
        return Tensor(np.full(shape, value), dtype=self.dtype, name=name)

    def set_forget_bias(
        self, value: float | None, bias_ih: Tensor | None, bias_hh: Tensor | None
    ) -> None:
        """Make the two biases of an LSTM's forget gate add up to `value`, unless that is None."""
        if value is None:
            return
        if bias_ih is None or bias_hh is None:
            raise ValueError(f"{self.layer}: forget_bias needs bias=True")
        H, value = len(bias_ih) // 4, 1 if value is True else value
        bias_ih.data[H : 2 * H] = checks.setting(self.layer, "forget_bias", value)
        bias_hh.data[H : 2 * H] = 0


def generator(caller: str, rng: Seed) -> np.random.Generator:
    """The generator that an `rng=` argument stands for."""
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{caller}: rng must be a seed of 0 or more, or a NumPy Generator, not {rng!r}"
        ) from None
