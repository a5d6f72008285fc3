"""A function that has run once, and the products with its Jacobian, from either side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tape.core import Operand, Tensor, arrays
from tape.derivatives.batched import BatchedGraph
from tape.derivatives.inner import InnerGraph
from tape.derivatives.nested import TracingError
from tape.graph import Graph
from tape.ops import matching

CHUNK = 1 << 21  # entries of gradients, up to which rows of a Jacobian are worked out together


class Linearized(NamedTuple):
    """The function has run on `inner`, from the arguments `xs` to the results `ys`.

    Each method records on a graph `g`, which is the outer graph of `inner` or is nested in that.
    """

    inner: InnerGraph
    xs: list[Tensor]
    ys: list[Tensor]

    def pulled_back(self, g: Graph, dys: Sequence[Operand]) -> list[Tensor]:
        """dy times the Jacobian, for each argument: one backward pass."""
        return self.inner.gradients(_seeds(g, self.ys, dys), self.xs, g)

    def pushed_forward(self, g: Graph, dxs: Sequence[Operand]) -> list[Tensor]:
        """The Jacobian times dx, for each result.

        A backward pass is linear in dy, so its own backward pass is the forward derivative.
        """
        middle = InnerGraph(g)
        dys = [middle.argument(g.operands(np.ones(y.shape, y.dtype))[0]) for y in self.ys]
        seeds = list(zip(self.ys, dys, strict=True))
        pulled = self.inner.gradients(seeds, self.xs, middle, linear=True)
        middle.close()
        return middle.gradients(_seeds(g, pulled, dxs), dys)

    def jacobians(self, g: Graph) -> list[Tensor]:
        """Of the one result by each argument: by rows, or by columns if those are fewer."""
        (y,) = self.ys
        if sum(x.size for x in self.xs) < y.size:
            try:
                blocks = [self._replace(xs=[x])._by_columns(g) for x in self.xs]
            except TracingError:  # rows ask less of a closure
                blocks = self._on_units(g, self.pulled_back, y)
        else:
            blocks = self._on_units(g, self.pulled_back, y)
        return [g.reshape(J, y.shape + x.shape) for J, x in zip(blocks, self.xs, strict=True)]

    def _by_columns(self, g: Graph) -> Tensor:
        (x,), (y,) = self.xs, self.ys
        (columns,) = self._on_units(g, self.pushed_forward, x)
        return g.transpose(g.reshape(columns, (x.size, y.size)))

    def _on_units(
        self, g: Graph, product: Callable[[Graph, list[Any]], list[Tensor]], like: Tensor
    ) -> list[Tensor]:
        """The products for each array that is `like` this, but 1 in one entry and else 0."""
        count = max(CHUNK // max(self.inner.varying_size(), 1), 1)
        chunks = []
        for first in range(0, like.size or 1, count):
            size = min(count, like.size - first)
            units = np.eye(size, like.size, first, like.dtype).reshape(size, *like.shape)
            batch = BatchedGraph(g, size)
            chunks.append([batch.stacked(y) for y in product(batch, [batch.each_of(units)])])
            batch.close()
        return [
            g.concat(parts, 0) if parts[1:] else parts[0] for parts in zip(*chunks, strict=True)
        ]


def _seeds(g: Graph, ys: Sequence[Tensor], dys: Sequence[Operand]) -> list[tuple[Tensor, Tensor]]:
    """Each result, with its gradient as a tensor of `g` in its dtype."""
    seeds = []
    for y, dy in zip(ys, dys, strict=True):
        (dy,) = g.operands(dy if isinstance(dy, Tensor) else arrays.floats(dy, y.dtype))
        seeds.append((y, dy if dy.dtype == y.dtype else matching.cast(g, dy, y.dtype)))
    return seeds
