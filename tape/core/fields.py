"""All that a tensor holds. The files that stand below `Tensor` know it as this."""

from __future__ import annotations

from typing import Any, Final

import numpy as np

from tape.kernels import Array

SHARED: Final = None  # in `_reached` or `_lent`: that memory is another tensor's too; see `views`


class Pass:
    """A graph's forward pass, as its results know it. They must not keep the graph alive."""

    __slots__ = ("finished", "recording")

    def __init__(self, recording: bool) -> None:
        self.recording, self.finished = recording, not recording


class Fields:
    __slots__ = (
        "__weakref__", "_changed", "_data", "_grad", "_lent", "_origin", "_reached", "array",
        "logits", "name", "padding_idx", "requires_grad",
    )  # fmt: skip

    array: Array  # the values as ops read them; nobody writes to them under this name
    requires_grad: bool
    name: str | None
    _grad: Array | None
    _reached: bool | None  # `SHARED` counts as true
    _origin: Pass | None
    _lent: bool | None  # whether someone may be holding its `.data`; `SHARED` counts as false

    # Of a leaf alone
    _data: Any  # whatever `.data` was given
    _changed: int  # how often an optimizer or a load has changed it
    padding_idx: int | None  # the row of an embedding that lookups do not train

    logits: tuple[str, Any] | None  # of the result of sigmoid or softmax alone: the op, its input


class Shaped(Fields):
    __slots__ = ()

    _like: Array = vars(Fields)["array"]  # a lazy graph's result has an example here, for its form
    strided: Array = vars(Fields)["array"]  # `array`, but a view is not first put in C order

    @property
    def shape(self) -> tuple[int, ...]:
        return self._like.shape

    @property
    def ndim(self) -> int:
        return self._like.ndim

    @property
    def size(self) -> int:
        return self._like.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._like.dtype

    @property
    def is_leaf(self) -> bool:
        """Whether it was made by `Tensor(...)`, and is not the result of an op."""
        return self._origin is None

    def __len__(self) -> int:
        return len(self._like)


def described(x: Shaped) -> str:
    return f"{x.name or 'a tensor'} of shape {np.shape(x._like)}"


def attributes(x: Fields) -> dict[str, Any]:
    """All that a tensor holds, whatever its class."""
    slots = [name for kind in type(x).__mro__ for name in vars(kind).get("__slots__", ())]
    found = {name: getattr(x, name) for name in slots if name[:2] != "__" and hasattr(x, name)}
    return found | getattr(x, "__dict__", {})
