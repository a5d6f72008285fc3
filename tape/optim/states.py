"""The `state_dict` of an optimizer or a schedule: a flat mapping of arrays."""

import json
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from tape.callers import some_of
from tape.kernels import Array
from tape.optim.settings import Settings, count

FORMAT = 2  # the newest; it added names and groups


def pack(kind: str, settings: Settings, version: int) -> dict[str, Array]:
    """The start of a state: its format, what it belongs to, and that thing's settings."""
    numbers = {name: np.array(value, np.float64) for name, value in settings.items()}
    return {"format": np.array(version, np.int64), "kind": as_bytes(kind), **numbers}


def as_bytes(text: str) -> Array:
    return np.frombuffer(text.encode(), np.uint8).copy()


class Reader:
    """A state that `pack` began for this `kind` of thing. It refuses what is missing or unread."""

    def __init__(self, kind: str, state: Mapping[str, ArrayLike]) -> None:
        self.caller = caller = f"{kind}.load_state_dict"
        if not isinstance(state, Mapping) or "format" not in state or "kind" not in state:
            raise ValueError(
                f"{caller}: this is not the state_dict() of an optimizer or a schedule"
            )
        self._state, self._unread = state, set(state)
        if (version := count(caller, "format", self["format"], least=1)) > FORMAT:
            raise ValueError(
                f"{caller}: the state has format {version}, and this version of tape reads up to "
                f"{FORMAT}; upgrade tape"
            )
        if (found := np.asarray(self["kind"]).tobytes()[:80].decode(errors="replace")) != kind:
            raise ValueError(f"{caller}: the state belongs to {found!r}")

    def __getitem__(self, key: str) -> ArrayLike:
        if key not in self._state:
            raise ValueError(f"{self.caller}: the state lacks {key!r}")
        self._unread.discard(key)
        return self._state[key]

    def require_all_read(self) -> None:
        if extra := sorted(map(repr, self._unread)):
            raise ValueError(f"{self.caller}: the state holds an unexpected {some_of(extra, 1)}")

    def counts(self, key: str, tensors: int) -> list[int]:
        """An entry with a whole number for each of so many tensors."""
        if (values := np.asarray(self[key])).shape != (tensors,):
            raise ValueError(
                f"{self.caller}: the state is for {values.size} tensors, "
                f"and this optimizer has {tensors}"
            )
        return [count(self.caller, key, value) for value in values]

    def positions(self, own: list[str]) -> list[int]:
        """The state's number for each of the tensors with these names."""
        if "names" not in self._state:
            return list(range(len(own)))
        text = np.asarray(self["names"])
        try:
            saved = json.loads(text.astype(np.uint8).tobytes())
        except ValueError:
            saved = None
        if not isinstance(saved, list) or list(map(type, saved)) != [str] * len(own):
            raise ValueError(f"{self.caller}: 'names' must hold a JSON list of {len(own)} names")
        return _matched(self.caller, saved, own)


def _matched(caller: str, saved: list[str], own: list[str]) -> list[int]:
    """Where each of the names `own` stands among `saved`. Equal names keep their order.

    Where names are missing the order decides, as long as no name speaks against it.
    """
    if _same_but_for_a_prefix(saved, own) or _same_but_for_a_prefix(own, saved):
        pairs = zip(*(np.argsort(names, kind="stable") for names in (own, saved)), strict=True)
        return [int(theirs) for _, theirs in sorted(pairs)]
    shared = set(saved) & set(own) - {""}
    for theirs, ours in zip(saved, own, strict=True):
        short, long = sorted([theirs, ours], key=len)
        is_other = short and not f".{long}".endswith(f".{short}")
        has_moved = long in shared and saved.count(long) == own.count(long) and short != long
        if is_other or has_moved:
            raise ValueError(
                f"{caller}: the state's names are not the parameters': it has {theirs!r} where "
                f"the optimizer has {ours!r}. Give the optimizer a mapping from the saved names "
                "to the tensors; or, if they are in the same order, first `del state['names']`"
            )
    return list(range(len(own)))


def _same_but_for_a_prefix(inner: list[str], outer: list[str]) -> bool:
    """Whether `outer` has the same names, perhaps as a module around their owner has them."""
    prefix = min(outer).removesuffix(min(inner))
    return prefix[-1:] in ("", ".") and [prefix + name for name in sorted(inner)] == sorted(outer)
