"""Instructions over buffers that have no address yet, and where each gradient lives."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tape.kernels import Array, blas, products, threads
from tape.kernels.machine import Op


@dataclass(eq=False, slots=True)
class Buffer:
    """Some entries: floats of the plan's dtype, or integers."""

    size: int
    integer: bool = False
    content: Array | None = None  # of a constant
    region: int = 0  # 0 is the plan's own arena; a tensor's data and gradient have one each
    pinned: bool = False  # Python writes or reads it, so its memory is never reused
    shape: tuple[int, ...] | None = None  # of the tensor whose data this is
    sparse: bool = False  # whether that is a `SparseTensor`
    uses: int = 0  # by primitives that will pass it a gradient
    gradient: Value | None = None
    offset: int = 0  # in bytes, once planned


class Value(NamedTuple):
    """A C-contiguous array within a buffer. Several may share entries, and so their gradients."""

    buffer: Buffer
    start: int
    shape: tuple[int, ...]
    wanted: bool = False  # whether a gradient should flow into it

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def fixed(self) -> Value:
        """The same entries as a constant."""
        return Value(self.buffer, self.start, self.shape)

    def part(self, start: int, shape: tuple[int, ...]) -> Value:
        return Value(self.buffer, self.start + start, shape, self.wanted)

    def shaped(self, *shape: int) -> Value:
        return self.part(0, shape)


def new(shape: tuple[int, ...], wanted: bool = False, integer: bool = False) -> Value:
    return Value(Buffer(math.prod(shape), integer), 0, shape, wanted)


class Instruction(NamedTuple):
    op: Op
    operands: tuple[Value, ...]
    sizes: tuple[int, int, int]
    about: tuple[str, str] | None  # for the error of a check: the op, and "id" or "label"


@dataclass
class _Factors:
    """Rows piled up for one weight, whose gradient is leftᵀ @ right."""

    left: Buffer = field(default_factory=lambda: Buffer(0))
    right: Buffer = field(default_factory=lambda: Buffer(0))


class Assembler:
    """Collects instructions. Primitives call it, first to last and then last to first."""

    def __init__(self, dtype: np.dtype[Any], deferring: bool) -> None:
        self.dtype, self._deferring = dtype, deferring
        self.instructions: list[Instruction] = []
        self.products: list[tuple[Value, Value, Value]] = []  # left to `tape.deferred`
        self.sparse_rows: list[tuple[Value, Value, Value]] = []  # left to the table's `accumulate`
        self._panels: dict[tuple[Value, bool], Value] = {}
        self._factors: dict[Buffer, dict[Value, _Factors]] = {}

    def emit(
        self,
        op: Op,
        *operands: Value,
        m: int = 0,
        n: int | None = None,
        k: int = 0,
        about: Any = None,
    ) -> None:
        sizes = m, operands[0].size if n is None else n, k
        self.instructions.append(Instruction(op, operands, sizes, about))

    def computed(self, op: Op, *inputs: Value) -> Value:
        y = new(inputs[0].shape)
        self.emit(op, *inputs, y)
        return y

    def gradient(self, x: Value) -> Value:
        """Where to add to the gradient of `x`. It is zeroed just before it is first needed."""
        buffer = x.buffer
        if buffer.gradient is None:
            buffer.gradient = new((buffer.size,))
            if buffer.region:
                buffer.gradient.buffer.region = buffer.region + 1
            else:
                self.emit(Op.ZERO, buffer.gradient)
        return buffer.gradient.part(x.start, x.shape)

    def give(self, x: Value, dx: Value) -> None:
        """Add `dx` to the gradient of `x`. If nothing else ever will, it just becomes that."""
        if x.buffer.uses == 1 and x.size == x.buffer.size and not x.buffer.region:
            x.buffer.gradient = dx
        else:
            self.emit(Op.ADD, total := self.gradient(x), dx, total)

    def multiply(self, x: Value, w: Value, transposed: bool, y: Value, adding: bool) -> None:
        """y (+)= x @ w, or x @ wᵀ. A matrix is packed once for all the products that use it."""
        (m, k), n = x.shape, y.shape[1]
        if not adding and (k == 0 or (m == 1 and not transposed)):
            self.emit(Op.ZERO, y)
        if m * n * k == 0:
            return
        if m == 1 and transposed:
            self.emit(Op.MATVEC, w, x, result := new(y.shape) if adding else y, n=n, k=k)
            if adding:
                self.emit(Op.ADD, y, result, y)
        elif m == 1:
            self.emit(Op.ADD_VECMAT, w, x, y, n=n, k=k)
        else:
            if (w, transposed) not in self._panels:
                panels = self._panels[w, transposed] = self._new_panels(k, n)
                self.emit(Op.PACK, w, panels, m=int(transposed), n=n, k=k)
            op = Op.ADD_MULTIPLY if adding else Op.MULTIPLY
            self.emit(op, x, self._panels[w, transposed], y, m=m, n=n, k=k)

    def defer_outer_products(self, w: Value, left: Value, right: Value) -> None:
        """Add leftᵀ @ right to the gradient of `w` when it is settled, with all others at once."""
        factors = self._factors.setdefault(w.buffer, {}).setdefault(w, _Factors())
        for rows, pile in ((left, factors.left), (right, factors.right)):
            self.emit(Op.COPY, rows, Value(pile, pile.size, rows.shape))
            pile.size += rows.size

    def settle(self, buffer: Buffer) -> None:
        """Complete the gradient of `buffer`."""
        for w, factors in self._factors.pop(buffer, {}).items():
            m, n = w.shape
            if not (k := w.size and factors.left.size // m):
                continue
            left, right = Value(factors.left, 0, (k, m)), Value(factors.right, 0, (k, n))
            large = left.size > blas.CACHED or k * m * n > threads.WORTH_SPLITTING
            if buffer.shape == w.shape and (large or self._deferring):
                self.products.append((w, left, right))
            else:
                dw = self.gradient(w)
                self.emit(
                    Op.ADD_OUTER_PRODUCTS, left, self._new_panels(k, n), dw, right, m=m, n=n, k=k
                )

    def settle_all(self) -> None:
        for buffer in list(self._factors):
            self.settle(buffer)

    def _new_panels(self, k: int, n: int) -> Value:
        return new(products.panels_shape(k, n, self.dtype))
