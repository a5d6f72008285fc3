"""Noticing that a tensor has changed since a tape used it. `lending` says how we hear of that."""

import itertools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from numpy import ndarray

from tape.callers import is_built_in
from tape.core import lending
from tape.core.fields import SHARED, Fields, Pass, Shaped
from tape.core.lending import Fingerprint
from tape.kernels import Array

T = TypeVar("T", bound=Shaped)

Backward = Callable[..., None] | None  # a closure; an op without inputs has none
Leaves = dict[T, tuple[Array, int, bool]]  # each one's array, `_changed` and `requires_grad` at use

# The ops that are linear in their tensors, so that backward needs no values.
_LINEAR = {"add", "sub", "neg", "sum", "mean", "lookup", "index", "concat", "stack", "split"}


def reads(op: str, backward: Backward, x: Fields) -> bool:
    """Whether a closure may need the values of `x`. Ours may list the ids of the `unread`."""
    is_linear = op in _LINEAR and is_built_in(backward)
    return not is_linear and id(x) not in getattr(backward, "unread", ())


class Writes(Generic[T]):
    __slots__ = ("__weakref__", "_leaves", "_pass", "_seen", "_twins", "_written", "has_heard")

    def __init__(self, mine: Pass, leaves: Leaves[T]) -> None:
        self._pass, self._leaves = mine, leaves
        self._seen: dict[T, tuple[Fingerprint, dict[int, Array]]] = {}  # a fingerprint; its arrays
        self._twins: dict[T, T] = {}  # the tape's constants that share others' memory
        self._written: dict[T, bool] = {}  # whether it has kept its shape and dtype
        self.has_heard = False  # of any loan
        if mine.recording:
            lending.add_reader(self)

    def before_write(self, x: T) -> None:
        if (twin := self._twins.pop(x, None)) is not None:
            twin._lent = True
            self._compare(twin)
        if x._origin is self._pass or (x in self._leaves and x._changed == self._leaves[x][1]):
            self._compare(x)

    def note_use(self, x: T, op: str, backward: Backward) -> None:
        """An op has read `x`, which is lent."""
        if lending.is_lent(x) and self._pass.recording and reads(op, backward, x):
            self._compare(x)

    def twin(self, x: T, constant: T) -> T:
        """A constant that was made of `x`, or the like one that is being watched already."""
        if constant.array is not x.array:
            return constant
        is_large = type(x.array) is ndarray and x.array.nbytes >= lending.WORTH_SHARING
        if is_large and lending.share(x):  # as there may be views of either
            constant._lent = SHARED
            return constant
        if not self._pass.recording:
            constant._lent = is_large
            return constant
        constant._lent = lending.is_lent(x)
        return constant if constant._lent else self._twins.setdefault(x, constant)

    def _compare(self, x: T) -> None:
        if x not in self._written:
            self.has_heard = True
            now = lending.fingerprint(x.array)
            first, used = self._seen.setdefault(x, (now, {}))
            used[id(x.array)] = x.array  # a closure may keep one that is then replaced
            if now != first:
                self._written[x] = now[:2] == first[:2]

    def notes(self) -> list[dict[T, Any]]:
        """The tables in which the tape holds on to tensors, of which the first is for `found`."""
        return [self._seen, self._written, self._twins, self._leaves]

    def found(self, after: int = 0) -> dict[T, bool]:
        """The tensors that have not had the same values at each use, and now.

        It does not look again at as many of the earliest as `after` says.
        """
        found, latest = dict(self._written), reversed(self._seen.items())
        for x, (first, used) in [*itertools.islice(latest, len(self._seen) - after)][::-1]:
            for array in ({id(x.array): x.array} | used).values():
                if x not in found and (now := lending.fingerprint(array)) != first:
                    found[x] = now[:2] == first[:2]
        return found
