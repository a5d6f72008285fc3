"""Tensors whose values and gradients are traced arrays, which ops get under a transform."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from tape import tracing
from tape.core import arrays
from tape.core.arrays import Index
from tape.core.deferred import Deferred
from tape.core.engine import Tensor
from tape.core.fields import Fields
from tape.kernels import Array


class StandIn(Tensor):
    """Its gradient is `total`, plus the shares that are `deferred`."""

    total: Array | None = vars(Fields)["_grad"]
    defers_rows = False

    @cached_property
    def deferred(self) -> Deferred:
        return Deferred()

    def _deferred(self) -> Deferred:
        return self.deferred

    @property
    def has_grad(self) -> bool:
        return self.total is not None or bool(self.deferred)

    def _whole_gradient(self) -> Array:
        self.deferred.add_to(total := self.grad_buffer())
        return total

    def grad_buffer(self, known: Array | None = None) -> Array:
        if self.total is None:
            self.total = np.zeros_like(self.array)
        return self.total

    def accumulate(
        self, dx: ArrayLike, at: Index = None, fresh: bool = False, broadcast: bool = False
    ) -> None:
        if not self.requires_grad:
            return
        is_rows = type(at) is int or getattr(at, "dtype", np.dtype(float)).kind in "iu"
        if at is None:
            dx = tracing.summed_to(arrays.real(dx), self.shape) if broadcast else dx
            total = self.grad_buffer()
            total += arrays.fitting(dx, self.shape, "accumulate").astype(self.dtype, copy=False)
        elif is_rows and self.defers_rows:
            dx = arrays.fitting(dx, np.shape(at) + self.shape[1:], "accumulate")
            ids = np.ravel(at).copy()
            self.deferred.rows.append((ids, dx.reshape(ids.size, *self.shape[1:]).copy()))
        else:
            total = self.grad_buffer()
            np.add.at(total, at, arrays.fitting(dx, np.shape(total.copy()[at]), "accumulate"))

    def accumulate_product(self, left: Array, right: Array) -> None:
        if self.requires_grad:
            self.deferred.products.append((left.copy(), right.copy()))

    def zero_grad(self) -> None:
        self.grad.fill(0)
