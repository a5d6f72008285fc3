"""The exact shares of single entries of a gradient, which the reader can add up."""

import base64
from collections import defaultdict

import numpy as np

from tape.core import Tensor
from tape.kernels import Array
from tape.viewing.part import Part

_MOST_NUMBERS = 100_000  # on one page
_MOST_ENTRIES = 4096  # of one tensor, since a menu lists them


class ExactShares:
    """For each tensor with several uses, all entries or, if there is no room, the same few."""

    def __init__(self, part: Part) -> None:
        uses: dict[Tensor, int] = defaultdict(int)
        for entry in part.entries.values():
            for x in dict.fromkeys(entry.inputs):
                uses[x] += x.requires_grad
        several = sorted((x for x in uses if uses[x] > 1), key=lambda x: x.size)
        self._room: dict[Tensor, int] = {}  # in entries; what small tensors leave goes to the large
        numbers, shares = _MOST_NUMBERS, sum(uses[x] for x in several)
        for x in several:
            self._room[x] = min(x.size, _MOST_ENTRIES, max(1, numbers // shares))
            numbers, shares = numbers - self._room[x] * uses[x], shares - uses[x]
        self._chosen: dict[Tensor, Array] = {}
        self._shares: dict[Tensor, list[Array]] = defaultdict(list)

    def add(self, x: Tensor, share: Array) -> None:
        if self._room.get(x):
            flat = np.ravel(share)
            if x not in self._chosen:  # those that the first share to come changes most
                self._chosen[x] = np.sort(np.argsort(-np.abs(flat), kind="stable")[: self._room[x]])
            self._shares[x].append(flat[self._chosen[x]].astype(x.dtype.newbyteorder("<")))

    def of(self, x: Tensor) -> dict[str, object] | None:
        """The flat indices, or None for all; and their shares, one after another, in base 64."""
        if len(shares := self._shares.get(x, [])) < 2:
            return None
        chosen = self._chosen[x].tolist() if self._room[x] < x.size else None
        text = base64.b64encode(np.concatenate(shares).tobytes()).decode()
        return {"entries": chosen, "itemSize": x.dtype.itemsize, "shares": text}
