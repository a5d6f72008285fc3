"""The recordings of one call, for the states that its function has been in."""

from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

from tape.recorder.guard.builder import Guard
from tape.recorder.refusal import Refusal

_MOST = 4  # recordings that are kept, as for the two sides of a switch
_COST = 100  # of a recording, in calls that it must save to pay for itself
_CREDIT = 8 * _COST


class _Guarded(Protocol):
    @property
    def guard(self) -> Guard: ...


T = TypeVar("T", bound=_Guarded)


class Variants(Generic[T]):
    """Finds the recording whose guard holds, or makes one, or has a `refusal`.

    After a refusal it tries again, ever more seldom: a function may fill a cache at its first call,
    and an annealed number may come to rest.
    """

    __slots__ = ("_credit", "_patience", "_wait", "kept", "refusal")

    def __init__(self) -> None:
        self.kept: list[T] = []  # last used first
        self.refusal: Refusal | None = None
        self._credit, self._wait, self._patience = _CREDIT, 0, 1

    def current(self, args: Sequence[object] = ()) -> T | None:
        for variant in self.kept:
            if variant.guard.holds(args):
                if variant is not self.kept[0]:
                    self.kept = [variant, *[one for one in self.kept if one is not variant]]
                self._credit += self._credit < _CREDIT
                return variant
        return None

    def renew(self, record: Callable[[], T], insists: bool = False) -> T | None:
        """A new recording, unless that was refused a short while ago or has not been paying."""
        self._wait -= 1
        if self._wait > 0 and not insists:
            return None
        try:
            if self.kept:
                self._require_credit()
            variant = record()
        except Refusal as refusal:
            self.refusal, self._wait = type(refusal)(*refusal.args), self._patience  # no frames
            self._patience *= 32
            return None
        self.kept, self.refusal = [variant, *self.kept[: _MOST - 1]], None
        return variant

    def forgive(self) -> None:
        self._wait, self._patience = 0, 1

    def _require_credit(self) -> None:
        if self._credit < _COST:
            path, line = self.kept[0].guard.change()
            what = f"reads `{path}`, which" if path else "takes an object that"
            self.kept, self._patience = [], max(self._patience, 32 * 32)
            cure = "Pass that as an argument: a number, an array or a tensor"
            raise Refusal(f"{what} keeps changing", cure, line)
        self._credit -= _COST
