"""Tensors whose values and gradients are traced arrays, which ops get under a transform."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tape.core import arrays, gradients
from tape.core.engine import Tensor
from tape.kernels import Array


class StandIn(Tensor):
    """Its gradient is `total`, plus the shares that wait to be added all at once."""

    total: Any = None
    wide: Any = None  # the part of a long sum that is set aside
    products: tuple[()] | list[tuple[Array, Array]] = ()
    rows: list[tuple[Array, Array]] | None = None  # ids and their rows, if such shares may wait

    @property
    def has_grad(self) -> bool:
        return self.total is not None or bool(self.products or self.rows)

    @property
    def grad(self) -> Array:
        total = self.start()
        if self.products:
            gradients.add_products(total, list(self.products))
        if self.rows:
            np.add.at(total, *self.piled_rows())
        self.products, self.rows = (), self.rows and []
        return total

    @grad.setter
    def grad(self, value: ArrayLike | None) -> None:
        self.grad[...] = 0 if value is None else arrays.fitting(value, self.shape, "grad")

    def start(self) -> Array:
        """`total`, which is made if this is its first use."""
        if self.total is None:
            self.total = np.zeros_like(self.array)
        return self.total  # type: ignore[no-any-return]

    def accumulate(
        self, dx: ArrayLike, at: Any = None, fresh: bool = False, broadcast: bool = False
    ) -> None:
        if not self.requires_grad:
            return
        if at is None:
            dx = arrays.summed_to(dx, self.shape) if broadcast else dx
            total, dx = self.start(), arrays.fitting(dx, self.shape, "accumulate")
            total += dx.astype(self.dtype, copy=False)
            return
        is_rows = type(at) is int or getattr(at, "dtype", np.dtype(float)).kind in "iu"
        if self.rows is not None and is_rows:
            dx = arrays.fitting(dx, np.shape(at) + self.shape[1:], "accumulate")
            ids = np.ravel(at).copy()
            self.rows.append((ids, dx.reshape(ids.size, *self.shape[1:]).copy()))
        else:
            total = self.start()
            np.add.at(total, at, arrays.fitting(dx, np.shape(total.copy()[at]), "accumulate"))

    def accumulate_product(self, left: Array, right: Array) -> None:
        if self.requires_grad:
            self.products = self.products or []
            self.products.append((left.copy(), right.copy()))

    def grad_buffer(self, known: Array | None = None) -> Array:
        return self.start()

    def zero_grad(self) -> None:
        self.grad = None

    def set_aside(self) -> None:
        if self.total is not None:
            part = self.total.astype(np.float64)
            self.wide = part if self.wide is None else self.wide + part
            self.total = np.zeros_like(self.array)

    def make_whole(self) -> None:
        if self.wide is not None:
            self.total, self.wide = (self.wide + self.total).astype(self.dtype), None

    def piled_rows(self) -> tuple[Array, Array]:
        ids, values = map(np.concatenate, zip(*self.rows or (), strict=True))
        return ids, values
