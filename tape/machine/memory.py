"""Buffers, strided views of them, and their places in an arena."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from tape.kernels import Array, Shape, vector
from tape.kernels.jit.codegen import DType
from tape.tracing.primitives import Key

ARENA, CONSTANTS = 0, 1  # regions; each array that is used where it lies has one more
WHOLE = (None, None, None)  # in a key, the slice that takes all of an axis


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...


def nbytes(x: Shaped) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


@dataclass(eq=False, slots=True)
class Buffer:
    size: int  # in bytes, as is `offset`
    region: int = ARENA
    offset: int = 0
    until: float = -1  # the position of the last node that reads it
    pinned: bool = False  # Python reads or writes it, so its memory is never reused


@functools.lru_cache(1024)
def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class View(NamedTuple):
    """An array within a buffer. `start` and `strides` count entries."""

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    start: int = 0

    @staticmethod
    def new(shape: Shape, dtype: DType, region: int = ARENA) -> View:
        buffer = Buffer(math.prod(shape) * dtype.itemsize, region)
        return View(buffer, dtype, shape, dense_strides(shape))

    @staticmethod
    def like(x: Shaped, region: int = ARENA) -> View:
        return View.new(x.shape, x.dtype, region)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def offset(self) -> int:
        return self.buffer.offset + self.start * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether it is C-contiguous."""
        triples = zip(self.shape, self.strides, dense := dense_strides(self.shape), strict=True)
        return self.strides == dense or all(a == b for size, a, b in triples if size > 1)

    @property
    def T(self) -> View:
        return self.laid_out(self.shape[::-1], self.strides[::-1])

    def laid_out(self, shape: Iterable[int], strides: Iterable[int], skip: int = 0) -> View:
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.start + skip)

    def permuted(self, axes: Sequence[int]) -> View:
        return self.laid_out([self.shape[i] for i in axes], [self.strides[i] for i in axes])

    def rows(self, first: int, last: int) -> View:
        return self.laid_out((last - first, *self.shape[1:]), self.strides, first * self.strides[0])

    def dense(self, *shape: int) -> View:
        """A dense view in another shape."""
        return self.laid_out(shape, dense_strides(shape))

    def reshaped(self, shape: Shape) -> View | None:
        """None if that takes a copy."""
        if self.is_dense:
            return self.dense(*shape)
        long = [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1]
        if [size for size, _ in long] != [size for size in shape if size != 1]:
            return None
        strides = (stride for _, stride in long)
        return self.laid_out(shape, [next(strides) if size != 1 else 0 for size in shape])

    def broadcast(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        own = [step * (size != 1) for size, step in zip(self.shape, self.strides, strict=True)]
        return self.laid_out(shape, [0] * (len(shape) - len(own)) + own)

    def sliced(self, key: Key) -> View:
        """For a key without arrays."""
        shape, strides, skip = [], [], 0
        rest = len(self.shape) - sum(part is not None and part is not Ellipsis for part in key)
        at = key.index(Ellipsis) if Ellipsis in key else len(key)
        axes = zip(self.shape, self.strides, strict=True)
        for part in (*key[:at], *[WHOLE] * rest, *key[at + 1 :]):
            size, stride = (1, 0) if part is None else next(axes)
            if type(part) is int:
                skip += part % size * stride
                continue
            picked = range(size)[slice(*part or (None,))]
            shape.append(len(picked))
            strides.append(stride * picked.step)
            skip += picked.start * stride if picked else 0
        return self.laid_out(shape, strides, skip)

    def array(self, memory: Array) -> Array:
        """As a NumPy array, given its region's memory."""
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, memory, self.offset if self.size else 0, strides)


def collapsed(views: Sequence[View], ndim: int) -> list[View] | None:
    """Views of one shape with their axes merged into `ndim`, or None if they need more."""
    shape: list[int] = []
    strides: list[list[int]] = []  # for each axis, of each view
    for axis, size in enumerate(views[0].shape):
        steps = [view.strides[axis] for view in views]
        if shape and size != 1 and strides[-1] == [step * size for step in steps]:
            shape[-1], strides[-1] = shape[-1] * size, steps
        elif size != 1:
            shape.append(size)
            strides.append(steps)
    if (spare := ndim - len(shape)) < 0:
        return None
    shape, strides = [1] * spare + shape, [[1] * len(views)] * spare + strides
    return [view.laid_out(shape, [axis[i] for axis in strides]) for i, view in enumerate(views)]


def aligned(size: int) -> int:
    return size + -size % vector.BYTES


def place(steps: Sequence[Sequence[Buffer]], pinned: Iterable[Buffer]) -> int:
    """Give an offset to each buffer of the arena that these steps use, and return its size.

    A buffer takes the place of the one of its size that died last, which is likely still cached.
    """
    last_use = {buffer: i for i, buffers in enumerate(steps) for buffer in buffers}
    free: defaultdict[int, list[int]] = defaultdict(list)
    placed: set[Buffer] = set()
    end = 0
    for i, used in enumerate([list(pinned), *steps], -1):
        buffers = [buffer for buffer in dict.fromkeys(used) if buffer.region == ARENA]
        for buffer in buffers:
            if buffer not in placed:
                placed.add(buffer)
                if free[size := aligned(buffer.size)] and not buffer.pinned:
                    buffer.offset = free[size].pop()
                else:
                    buffer.offset, end = end, end + size
        for buffer in buffers:
            if not buffer.pinned and last_use[buffer] == i:
                free[aligned(buffer.size)].append(buffer.offset)
    return end
