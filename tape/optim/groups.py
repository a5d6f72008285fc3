"""Parameter groups: runs of an optimizer's tensors, each with its own settings."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tape.optim import settings as checks

Update = tuple[Callable[..., None], tuple[float, ...], list[str]]  # kernel, settings, moment names


class Group(NamedTuple):
    span: slice  # of the optimizer's tensors
    settings: dict[str, float]
    update: Update
    shared: tuple[float, float, float]  # what every kernel takes after the learning rate


class Rates(NamedTuple):
    """The groups' learning rates, as they were last given, when the optimizer's was `base`.

    They are scaled afresh for each `lr`, so that no rounding adds up and a rate of 0 is no end.
    """

    base: float
    given: tuple[float, ...]

    @classmethod
    def of(cls, given: list[float], *preferred: float) -> "Rates":
        """The base is a rate that some group has, and if possible not 0."""
        base = next((lr for lr in (*preferred, *given) if lr and lr in given), 0.0)
        return cls(base, tuple(given))

    @classmethod
    def keeping(cls, base: float, given: list[float]) -> "Rates":
        """With this base, which no group needs to have, unless it is 0."""
        return cls(base, tuple(given)) if base else cls.of(given)

    def at(self, lr: float, group: int) -> float:
        own = self.given[group]
        return lr if own == self.base else own * (lr / self.base)


def keywords(settings: Mapping[str, float]) -> dict[str, Any]:
    """The settings as a constructor takes them."""
    found: dict[str, Any] = {k: bool(x) if k in checks.SWITCHES else x for k, x in settings.items()}
    if "beta1" in found:
        found["betas"] = found.pop("beta1"), found.pop("beta2")
    return found


def overridden(caller: str, defaults: Mapping[str, float], own: dict[str, Any]) -> dict[str, Any]:
    """`defaults`, with a group's own keywords in their place."""
    known = ["params", "lr", *keywords(defaults)]
    if unknown := [key for key in own if key not in known]:
        raise ValueError(f"{caller}: there is no setting {unknown[0]!r}; use {', '.join(known)}")
    betas = checks.betas(caller, own["betas"]) if "betas" in own else {}
    return {name: own.get(name, value) for name, value in defaults.items()} | betas


class GroupView(Mapping[str, Any]):
    """One of `optimizer.param_groups`: "params", "lr" and the other settings, as they are now."""

    def __init__(self, read: Callable[[], dict[str, Any]], set_lr: Callable[[float], None]) -> None:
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
