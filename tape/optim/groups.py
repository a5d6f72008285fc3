"""Parameter groups: parts of an optimizer's tensors, each with its own settings and rate."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tape.kernels import optimizers as kernels
from tape.optim.settings import Settings


class ParamGroup(NamedTuple):
    """A group's settings, and how its optimizer updates a tensor with them."""

    settings: Settings
    rule: kernels.Rule
    arguments: kernels.Settings  # the settings that the rule takes
    moments: list[str]  # their names
    decoupled: bool = False  # whether weight decay shrinks the weight and skips the gradient


class Rates:
    """The groups' learning rates, as they were last `given`, when the optimizer's was `base`.

    They are scaled afresh for each `lr`, so that no rounding adds up and a rate of 0 is no end.
    For that, a base of 0 gives way to the first rate that is above it.
    """

    def __init__(self, given: list[float], base: float) -> None:
        self.given, self.base = given, base or next(filter(None, given), 0.0)

    def at(self, lr: float) -> list[float]:
        return [lr if own == self.base else own * (lr / self.base) for own in self.given]


class GroupView(Mapping[str, Any]):
    """One of `optimizer.param_groups`: "params", "lr" and the other settings, as they are now."""

    def __init__(
        self, read: Callable[[], dict[str, object]], set_lr: Callable[[float], None]
    ) -> None:
        self._read, self._set_lr = read, set_lr

    def __getitem__(self, key: str) -> Any:
        return self._read()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def __setitem__(self, key: str, value: float) -> None:
        if key != "lr":
            raise TypeError(f"param_groups: only 'lr' can be changed, not {key!r}")
        self._set_lr(value)

    def __repr__(self) -> str:
        return repr(self._read() | {"params": f"{len(self['params'])} tensors"})
