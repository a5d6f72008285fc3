"""Arrays that are made from sizes alone: plain ones, unless a size is not known yet."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tape.kernels import Array
from tape.tracing import primitives, shapes
from tape.tracing.trace import Primitive, Shape, Untraceable

_count = Primitive("arange", lambda n: np.arange(n), lambda n: ((n,), primitives.INTEGER))


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: DTypeLike | None = None) -> Array:
    """`np.arange`."""
    try:
        return np.arange(start, stop, step, dtype=dtype)
    except Untraceable:
        if not (sizes := shapes.sizes_in([start, stop])):
            raise
    start, stop = map(shapes.whole, (0, start) if stop is None else (start, stop))
    n = shapes.larger(-((start - stop) // step), 0)
    y = sizes[0].trace.apply(_count, (), {"n": n}) * step + start
    return y if dtype is None else y.astype(dtype)  # type: ignore[no-any-return]


def indices(shape: Shape) -> list[Array]:
    """`np.indices(shape, sparse=True)`."""
    return [arange(n).reshape([n if i == at else 1 for i in range(len(shape))])
            for at, n in enumerate(shape)]  # fmt: skip


def full(shape: Any, fill_value: Any, dtype: DTypeLike | None = None) -> Array:
    """`np.full`."""
    try:
        return np.full(shape, fill_value, dtype)
    except Untraceable:
        if not (sizes := shapes.sizes_in([shape, fill_value])):
            raise
    dtype = np.result_type(fill_value) if dtype is None else dtype
    return np.full_like(sizes[0], fill_value, dtype, shape=shape)
