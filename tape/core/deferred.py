"""Shares of a gradient that wait, because adding them all at once is quicker or more exact.

The gradient of `W @ x` for W is the outer product of dy and x. Adding it at each time step reads
and writes all of W's gradient each time; stacking the dy and the x and multiplying once is several
times quicker. Rows of a table wait so that the table's other rows are never touched, and part of a
long sum waits in float64. Reading `.grad` adds them all, so nobody can tell.
"""

from collections.abc import Sequence

import numpy as np

from tape import tracing
from tape.kernels import Array

Pair = tuple[Array, Array]


class Deferred:
    """The arrays may be plain or traced."""

    __slots__ = ("products", "rows", "wide")

    def __init__(self) -> None:
        self.products: list[Pair] = []  # each stands for leftᵀ @ right
        self.rows: list[Pair] = []  # ids, and a row for each
        self.wide: Array | None = None

    def __bool__(self) -> bool:
        return bool(self.products or self.rows) or self.wide is not None

    def widen(self, grad: Array) -> None:
        """Take over what has been added to `grad` so far."""
        part = grad.astype(np.float64)
        self.wide = part if self.wide is None else self.wide + part
        grad.fill(0)

    def add_wide(self, grad: Array) -> None:
        wide, self.wide = self.wide, None
        if wide is not None:
            grad += wide

    def add_to(self, grad: Array) -> None:
        """Add all to `grad`, and keep none."""
        products, rows, self.products, self.rows = self.products, self.rows, [], []
        if products:
            add_products(grad, products)
        if rows:
            tracing.add_at(grad, *joined_rows(rows))
        self.add_wide(grad)


def joined_rows(rows: Sequence[Pair]) -> Pair:
    ids, values = map(np.concatenate, zip(*rows, strict=True))
    return ids, values


def joined_products(products: Sequence[Pair], shape: tuple[int, ...]) -> Pair:
    """The two factors of their sum, which has this shape."""
    if len(products) == 1 and products[0][0].ndim == 2:
        return products[0]
    lefts, rights = zip(*products, strict=True)
    m, n = shape
    return np.concatenate(lefts, None).reshape(-1, m), np.concatenate(rights, None).reshape(-1, n)


def add_products(grad: Array, products: Sequence[Pair]) -> None:
    if grad.size:
        left, right = (
            x.astype(grad.dtype, copy=False) for x in joined_products(products, grad.shape)
        )
        tracing.add_product(left.T, right, grad)
