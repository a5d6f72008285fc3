"""The results of calls that a lazy graph has put off."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from tape.core import Tensor
from tape.core.fields import Pass
from tape.kernels import Array
from tape.recorder.symbolic_graph import TensorSpec

_FIELDS = "array", "requires_grad", "name", "_origin", "_grad", "_reached", "_lent"
_SLOTS = {name: getattr(Tensor, name) for name in _FIELDS}
_SETTERS = [slot.__set__ for slot in _SLOTS.values()]


class SharedSpec(TensorSpec):
    """One object for all specs that are equal, which is quick to hash."""

    __slots__ = ("binary", "example", "unary")

    def __init__(self, *facts: Any) -> None:
        super().__init__(*facts)
        self.example = np.broadcast_to(np.zeros((), self.dtype), self.shape)
        # By op, and by the spec on its right: the spec of the result, and the routine's address.
        self.unary: dict[object, tuple[SharedSpec, int]] = {}
        self.binary = defaultdict[object, dict[object, tuple[SharedSpec, int]]](dict)


class Owner(Protocol):
    """What a result needs of the log that owes its values."""

    origin: Pass
    names: dict[int, str | None]

    def run(self) -> None: ...
    def logits_of(self, y: Pending) -> tuple[str, Tensor] | None: ...


def _field(name: str, known: Callable[[Pending, Owner], object] | None = None) -> Any:
    """One of a tensor's own fields. To use it runs the log, unless it is `known` before."""
    read, write = _SLOTS[name].__get__, _SLOTS[name].__set__

    def get(y: Pending) -> object:
        if (log := y.log) is not None:
            if known:
                return known(y, log)
            log.run()
        return read(y)

    def put(y: Pending, value: Any) -> None:
        if (log := y.log) is not None and name == "name":
            log.names[y.slot] = value
            return
        if log is not None:
            log.run()
        write(y, value)

    return property(get, put)


class Pending(Tensor):
    """A result of a lazy graph. While it has a `log`, it has only the shape of its `form`."""

    __slots__ = ("form", "log", "slot")
    __init__: Any = object.__init__  # the quickest way to make one
    form: SharedSpec
    log: Owner | None
    slot: int

    array, _grad, _reached, _lent = map(_field, ("array", "_grad", "_reached", "_lent"))
    strided = array
    requires_grad = _field("requires_grad", lambda y, _: y.form.wanted)
    name = _field("name", lambda y, log: log.names.get(y.slot))
    _origin = _field("_origin", lambda _, log: log.origin)
    _like = _field("array", lambda y, _: y.form.example)

    logits = property(lambda y: y.log and y.log.logits_of(y))

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        _ = self.array
        _, state = self.__getstate__()
        return Tensor, (0,), (None, {k: x for k, x in state.items() if k not in self.__slots__})

    def fill(self, values: Array, name: str | None, origin: Pass) -> None:
        fields = values, self.form.wanted, name, origin, None, False, False
        for write, value in zip(_SETTERS, fields, strict=True):
            write(self, value)
        self.log = None


class PendingArray(NDArrayOperatorsMixin):
    """A result that is a plain array, such as the winners of `maxout`. To use it runs the log."""

    def __init__(self, y: Pending) -> None:
        self._y = y

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` also asks this, and so takes it for what it stands for."""
        return np.ndarray

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self._y.array, dtype) if copy else np.asarray(self._y.array, dtype)

    def __getattr__(self, name: str) -> object:
        is_known = name in ("shape", "ndim", "size", "dtype")
        return getattr(self._y if is_known else self._y.array, name)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return np.array, (self._y.array,)

    def __getitem__(self, key: Any) -> object:
        return self._y.array[key]

    def __setitem__(self, key: Any, values: ArrayLike) -> None:
        self._y.array[key] = values

    def __len__(self) -> int:
        return len(self._y)

    def __iter__(self) -> Iterator[object]:
        return self._y.array.__iter__()  # type: ignore[no-any-return]

    def __bool__(self) -> bool:
        return bool(self._y.array)

    def __index__(self) -> int:
        return operator.index(self._y.array)

    def __repr__(self) -> str:
        return repr(self._y.array)

    def __str__(self) -> str:
        return str(self._y.array)
