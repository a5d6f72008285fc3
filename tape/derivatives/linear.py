"""A function that has run once, and the products with its Jacobian, from either side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tape.core import Operand, Tensor, arrays
from tape.derivatives.batched import BatchedGraph
from tape.derivatives.inner import InnerGraph
from tape.derivatives.nested import TracingError
from tape.derivatives.on_arrays import Selective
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
        return self._transposed(g, _like(g, dys, self.ys))

    def pushed_forward(self, g: Graph, dxs: Sequence[Operand]) -> list[Tensor]:
        """The Jacobian times dx, for each result.

        A backward pass is linear in dy, so its own backward pass is the forward derivative.
        """
        ones = [np.ones(y.shape, y.dtype) for y in self.ys]
        tangents = _like(g, dxs, self.xs)
        if isinstance(g, Selective) and not g.chosen:  # nothing will differentiate the result
            plain = Selective(None, False, None)
            pulled = self._transposed(plain, plain.choose(ones), _wants_gradient)
            plain.close()
            found = plain.pulled_back(list(zip(pulled, [x.array for x in tangents], strict=True)))
            return [g.operands(dy)[0] for dy in found]
        middle = InnerGraph(g)
        dys = [middle.argument(g.operands(one)[0]) for one in ones]
        pulled = self._transposed(middle, dys, middle.is_varying)
        middle.close()
        slopes = middle.gradients(list(zip(pulled, tangents, strict=True)), dys)
        values = map(self.inner.outer_tensor, self.ys)
        return [matching.gradient(g, dy, y) for dy, y in zip(slopes, values, strict=True)]

    def _transposed(
        self, g: Graph, dys: list[Tensor], linear_in: Callable[[Any], bool] | None = None
    ) -> list[Tensor]:
        return self.inner.gradients(list(zip(self.ys, dys, strict=True)), self.xs, g, linear_in)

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


def _wants_gradient(x: object) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _like(g: Graph, values: Sequence[Operand], others: Sequence[Tensor]) -> list[Tensor]:
    """The values as tensors of `g`, in the dtypes of the others."""
    tensors = []
    for x, other in zip(values, others, strict=True):
        (x,) = g.operands(x if isinstance(x, Tensor) else arrays.floats(x, other.dtype))
        tensors.append(x if x.dtype == other.dtype else matching.cast(g, x, other.dtype))
    return tensors
