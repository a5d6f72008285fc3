"""How a tensor behaves as a Python value: operators, comparisons, printing and conversion."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tape import habits
from tape.core import lending
from tape.core.arrays import Index
from tape.core.fields import attributes
from tape.core.gradients import Gradient
from tape.kernels import Array

Self = TypeVar("Self", bound="Operators")
Axes = int | tuple[int, ...] | None

_SPELLINGS = {"add": "a + b", "sub": "a - b", "mul": "a * b", "div": "a / b", "neg": "-a"}
_SPELLINGS |= {"matmul": "a @ b", "power": "a ** b", "abs": "abs(a)", "index": "a[b]"}
_SPELLINGS |= {"reshape": "a.reshape(b)", "transpose": "a.T"}


class _NoGraph:
    """What operators record on outside any `with` block."""

    def __getattr__(self, op: str) -> NoReturn:
        spelling = _SPELLINGS.get(op, f"a.{op}()")
        call = f"g.{op}({'a, b' if spelling.rstrip(')]').endswith('b') else 'a'})"
        raise RuntimeError(
            f"`{spelling}` on a tensor needs a graph to record on: write it inside "
            f"`with Graph() as g:`, or write `{call}`. To work on the values alone, use `a.data`"
        )


# The graphs whose `with` blocks we are inside, innermost last.
entered: ContextVar[tuple[Any, ...]] = ContextVar("entered", default=(_NoGraph(),))
_graphs = entered.get


def _reduce(op: str, x: Self, axis: Axes, keepdims: bool, others: dict[str, object]) -> Self:
    if "out" in others:  # the call is np.sum(x)
        np.asarray(x)
    if others:
        habits.explain_keywords(lambda axis, keepdims: None, others, f"Tensor.{op}")
        raise TypeError(f"Tensor.{op} takes axis= and keepdims=, not {min(others)}=")
    return getattr(_graphs()[-1], op)(x, axis, keepdims)


def _not_an_update(x: Self, sign: str, other: object) -> Self:
    """`x -= other` makes a new tensor, which suits a running total, and would leave a weight be."""
    if not (x.is_leaf and x.requires_grad):
        return x
    if not isinstance(other, Operators) or (not lending.recorder.get() and x.has_grad):
        raise TypeError(
            f"`p {sign}= ...` would make a new tensor, and leave this leaf as it is. To update "
            f"it, write `p.data {sign}= ...`; for a new tensor, write `q = p {sign} ...`"
        )
    return x


def _values(x: object) -> Any:
    if len(graphs := _graphs()) > 1:
        return graphs[-1].data_of(x)
    return x._values() if isinstance(x, Operators) else x


class Operators(Gradient, habits.TensorHabits):
    """The base of `Tensor`. Arithmetic records on the graph of the enclosing `with` block."""

    __slots__ = ()
    __array_priority__ = 1000  # so that `array * tensor` comes here
    __hash__ = object.__hash__

    def __init__(self, array: Array) -> None:
        lending.hold(self, array)
        self._changed, self._lent, self.padding_idx = 0, False, None

    @property
    def data(self) -> Array:
        """The values, to read or to write."""
        return lending.lend(self)

    @data.setter
    def data(self, values: ArrayLike) -> None:
        lending.replace(self, values)

    @property
    def size(self) -> int:
        """The number of entries."""
        if habits.is_calling(sys._getframe(1)):  # which could only fail
            raise TypeError(f"a Tensor's size cannot be called: {habits.CALLS['x.size(0)']}")
        return self._like.size

    def _values(self) -> Array:
        """The values, for a look that keeps no hold of them, and so needs no loan."""
        return self.array if lending.recorder.get() is None else self.data

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        left_out = "array", "logits", "_data", "_lent"
        state = {k: x for k, x in attributes(self).items() if k not in left_out}
        return None, state | {"data": self.data}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for name, value in {"_lent": True, **state[1]}.items():  # a shallow copy shares its memory
            setattr(self, name, value)

    def item(self) -> float:
        """The one number in this tensor."""
        if self.size != 1:
            raise ValueError(f"a tensor of shape {self.shape} is not one number; use `.data`")
        return float(self._values().item())

    def __float__(self) -> float:
        return self.item()

    def __bool__(self) -> bool:
        return bool(self._values())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.ndim else repr(self)

    def __repr__(self) -> str:
        values = np.array2string(self._values(), separator=", ", prefix="Tensor(", threshold=100)
        notes = [f"shape={self.shape}"] * (self.size > 100) + [f"dtype={self.dtype}"]
        notes += ["requires_grad=False"] * (not self.requires_grad)
        notes += [f"name={self.name!r}"] * (self.name is not None)
        return f"Tensor({values}, {', '.join(notes)})"

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "a Tensor cannot become an array, which would cut its gradient. Use the graph's ops "
            "(g.stack joins a list of tensors), or `t.data` for the values alone"
        )

    def __lt__(self, other: Operators | ArrayLike) -> Array:
        return _values(self) < _values(other)

    def __le__(self, other: Operators | ArrayLike) -> Array:
        return _values(self) <= _values(other)

    def __gt__(self, other: Operators | ArrayLike) -> Array:
        return _values(self) > _values(other)

    def __ge__(self, other: Operators | ArrayLike) -> Array:
        return _values(self) >= _values(other)

    def __eq__(self, other: object) -> Any:
        return _values(self) == _values(other)

    def __ne__(self, other: object) -> Any:
        return _values(self) != _values(other)

    def __add__(self: Self, other: Self | ArrayLike) -> Self:
        return _graphs()[-1].add(self, other)

    def __radd__(self: Self, other: Self | ArrayLike) -> Self:
        return _graphs()[-1].add(other, self)

    def __sub__(self: Self, other: Self | ArrayLike) -> Self:
        return _graphs()[-1].sub(self, other)

    def __rsub__(self: Self, other: Self | ArrayLike) -> Self:
        return _graphs()[-1].sub(other, self)

    def __mul__(self: Self, other: Self | ArrayLike) -> Self:
        return _graphs()[-1].mul(self, other)

    def __rmul__(self: Self, other: Self | ArrayLike) -> Self:
        return _graphs()[-1].mul(other, self)

    def __truediv__(self: Self, other: Self | ArrayLike) -> Self:
        return _graphs()[-1].div(self, other)

    def __rtruediv__(self: Self, other: Self | ArrayLike) -> Self:
        return _graphs()[-1].div(other, self)

    def __matmul__(self: Self, other: Self | ArrayLike) -> Self:
        return _graphs()[-1].matmul(self, other)

    def __rmatmul__(self: Self, other: Self | ArrayLike) -> Self:
        return _graphs()[-1].matmul(other, self)

    def __pow__(self: Self, other: Self | ArrayLike) -> Self:
        return _graphs()[-1].power(self, other)

    def __rpow__(self: Self, other: Self | ArrayLike) -> Self:
        return _graphs()[-1].power(other, self)

    def __iadd__(self: Self, other: Self | ArrayLike) -> Self:
        return _not_an_update(self, "+", other) + other

    def __isub__(self: Self, other: Self | ArrayLike) -> Self:
        return _not_an_update(self, "-", other) - other

    def __imul__(self: Self, other: Self | ArrayLike) -> Self:
        return _not_an_update(self, "*", other) * other

    def __itruediv__(self: Self, other: Self | ArrayLike) -> Self:
        return _not_an_update(self, "/", other) / other

    def __neg__(self: Self) -> Self:
        return _graphs()[-1].neg(self)

    def __abs__(self: Self) -> Self:
        return _graphs()[-1].abs(self)

    @property
    def T(self: Self) -> Self:
        return _graphs()[-1].transpose(self)

    def sum(self: Self, axis: Axes = None, keepdims: bool = False, **numpy: object) -> Self:
        """`g.sum` on the entered graph. So with the other methods, which follow NumPy's."""
        return _reduce("sum", self, axis, keepdims, numpy)

    def mean(self: Self, axis: Axes = None, keepdims: bool = False, **numpy: object) -> Self:
        return _reduce("mean", self, axis, keepdims, numpy)

    def max(self: Self, axis: Axes = None, keepdims: bool = False, **numpy: object) -> Self:
        return _reduce("max", self, axis, keepdims, numpy)

    def min(self: Self, axis: Axes = None, keepdims: bool = False, **numpy: object) -> Self:
        return _reduce("min", self, axis, keepdims, numpy)

    def reshape(self: Self, *shape: int | Sequence[int]) -> Self:
        return _graphs()[-1].reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self: Self, *axes: int | Sequence[int]) -> Self:
        if len(axes) == 2 and (self.ndim > 2 or axes in ((0, 1), (-2, -1), (0, -1), (-2, 1))):
            advice = habits.CALLS["x.transpose(1, 2)"].replace("...", f"x, {axes[0]}, {axes[1]}")
            raise ValueError(f"x.transpose{axes}: {advice}")
        order = axes[0] if len(axes) == 1 else axes or None
        return _graphs()[-1].transpose(self, order)

    def __getitem__(self: Self, key: Index) -> Self:
        return _graphs()[-1].index(self, key)

    def __setitem__(self, key: Index, value: object) -> NoReturn:
        raise TypeError(
            "there are no in-place ops on tensors: build a new one with g.where or g.concat, "
            "or write to `t.data[...]` between steps"
        )

    def __iter__(self: Self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))
