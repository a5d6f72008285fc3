"""A table whose gradient is kept as the few rows that a step touches."""

import math
import weakref

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tape.core import arrays, gradients, interrupts
from tape.core.arrays import Index
from tape.core.deferred import Deferred, Pair, joined_rows
from tape.core.engine import Tensor
from tape.kernels import Array, rows

_MOST_PIECES = 1024  # more than this many, or more rows than twice the table's, are added up


class SparseTensor(Tensor):
    """A tensor of which an optimizer updates only the rows whose gradient is not all zero.

    Gradients that arrive by rows, as from `g.lookup`, wait in a list, so that a step costs by the
    rows touched. `.grad` is the whole gradient, as for any tensor; reading it costs by the table.

    >>> table = SparseTensor(np.ones((3, 2)))
    >>> g = Graph()
    >>> g.backward(g.sum(g.lookup(table, [2, 2])))
    >>> tape.optim.SGD([table], lr=0.25, weight_decay=1).step()
    >>> table.data.tolist()
    [[1.0, 1.0], [1.0, 1.0], [0.25, 0.25]]
    """

    __slots__ = ("_count", "_shape", "_shares")

    def __init__(
        self,
        data: ArrayLike,
        *,
        requires_grad: bool = True,
        dtype: DTypeLike | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(data, requires_grad=requires_grad, dtype=dtype, name=name)
        if not self.array.ndim:
            raise ValueError("a SparseTensor needs rows, and a scalar has none")
        self._keep([])

    def _keep(self, pieces: list[Pair]) -> None:
        """Make these the rows that wait: ids, and a flat row of gradient for each."""
        (shares := Deferred()).rows = pieces
        self._shares, self._count = shares, sum(len(ids) for ids, _ in pieces)
        self._shape = self.array.shape  # what the ids were checked against

    def _whole_gradient(self) -> Array:
        with gradients.lock:
            grad = super()._whole_gradient()
            if self._shares:
                ids, values = self._merge()
                totals = as_rows(grad)[ids] + values

                def move() -> None:
                    as_rows(grad)[ids] = totals
                    self._keep([])

                interrupts.complete(move)
        return grad

    @property
    def grad_shape(self) -> tuple[int, ...]:
        """The shape that `data` had when the gradient came."""
        whole = self.array if self._grad is None else self._grad
        return self._shape if self._shares else whole.shape

    def accumulate(
        self, dx: ArrayLike, at: Index = None, fresh: bool = False, broadcast: bool = False
    ) -> None:
        """Add `dx` to the gradient, or to `grad[at]`. A constant ignores it."""
        if not self.requires_grad:
            return
        data = self.array
        if self._grad is not None or not _picks_rows(at, len(data)):
            _ = self.grad  # the pieces come first, so that sums are made in one order
            super().accumulate(dx, at, fresh, broadcast)
            return
        ids = np.array(at, np.intp)
        shape = ids.shape + data.shape[1:]
        if type(dx) is not np.ndarray or dx.shape != shape:
            dx = arrays.gradient_for(dx, shape, "accumulate")
        if self._shape != data.shape:
            self._keep([])
        self._shares.rows.append((ids.ravel(), dx.astype(data.dtype, "C").reshape(ids.size, -1)))
        self._count += ids.size
        self._reached = True
        if len(self._shares.rows) > _MOST_PIECES or self._count > 2 * len(data):
            self._merge()

    def zero_grad(self) -> None:
        """Clear the gradient."""
        self._keep([])
        super().zero_grad()
        if self._grad is not None:
            whole = weakref.ref(self._grad)
            self._grad = None  # go back to pieces,
            self._grad = whole()  # unless someone has kept the array and may yet write to it

    def stored(self) -> Array:
        """The gradient as it is kept, to be changed in place: whole, or its rows once each."""
        return self._merge()[1] if self._grad is None else self.grad

    def nonzero_rows(self) -> Pair:
        """The ids, in order, of the rows whose gradient is not all zero, and a copy of these."""
        if self._grad is None and self not in gradients.waiting:
            ids, values = self._merge()
        else:
            ids, values = np.arange(len(self.array)), as_rows(self.grad)
        keep = values.any(axis=1)
        return ids[keep], values[keep]

    def add_rows(self, ids: Array, values: Array) -> None:
        """Accumulate rows, perhaps none, in the form that `nonzero_rows` gives them."""
        self._reached = True
        if len(ids):
            self.accumulate(values.reshape(len(ids), *self.array.shape[1:]), at=ids)

    def _merge(self) -> Pair:
        """Add the pieces up into one, in which no id is repeated.

        Like any gradient, they follow `data` to a new dtype, but not to a new shape.
        """
        if not self._shares or self._shape != self.array.shape:
            self._keep([])
            return np.empty(0, np.intp), as_rows(self.array[:0]).copy()
        every_id, every_row = joined_rows(self._shares.rows)
        every_row, ids = every_row.astype(self.array.dtype, copy=False), np.unique(every_id)
        values = np.zeros((len(ids), every_row.shape[1]), every_row.dtype)
        rows.scatter_add(every_row, ids.searchsorted(every_id), values)
        self._keep([(ids, values)])
        return ids, values


def as_rows(array: Array) -> Array:
    """An array as a matrix with the same first axis."""
    return array.reshape(len(array), math.prod(array.shape[1:]))


def _picks_rows(key: Index, count: int) -> bool:
    """Whether `key` is an id or an array of ids, each from 0 and below `count`."""
    if type(key) is int or isinstance(key, np.integer):
        return bool(0 <= key < count)
    if not (isinstance(key, np.ndarray) and key.dtype.kind in "iu" and key.size):
        return False
    return rows.all_below(key.astype(np.intp).ravel(), count)
