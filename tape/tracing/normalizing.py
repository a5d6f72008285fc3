"""Softmax and standardisation along some axes: a kernel on plain arrays, and its twin in NumPy."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tape.kernels import Array, normalization, threads
from tape.tracing.along import Blocks, divided_total, has_kernels, largest
from tape.tracing.foreign import LARGE, by_rows
from tape.tracing.formulas import exp, formula
from tape.tracing.trace import Shape

_SHORT = 12  # entries of a row, up to which transposing pays


@formula
def lowered(x: Array, top: Array) -> Array:
    """x − top, for a `top` that is no smaller. ∞ − ∞ is 0, so that infinite scores share all."""
    return np.where(x == np.inf, 0, x - top)


def softmax(x: Array, axes: Shape, log: bool = False) -> list[Array]:
    """softmax(x) or its logarithm; the largest entry; and the mass, Σ exp(x − that entry)."""
    if has_kernels(x):
        blocks = Blocks.of(x.shape, axes, _SHORT)
        kernel = normalization.softmax_of_rows if blocks.sizes[2] == 1 else normalization.softmax
        return _by_kernel(kernel, x, blocks, log, 2)
    top = largest(x, axes)
    banned = top == -np.inf  # such a row has a shift of 0 and a mass of 1
    shifted = lowered(x, np.where(banned, 0, top).astype(x.dtype, copy=False))
    powers = exp(shifted)
    mass = divided_total(powers, axes) + banned
    return [shifted - np.log(mass) if log else powers / mass, top, mass]


def standardized(x: Array, axes: Shape, eps: float) -> list[Array]:
    """(x − mean) / spread, and the spread."""
    if has_kernels(x):
        return _by_kernel(normalization.standardize, x, Blocks.of(x.shape, axes, _SHORT), eps, 1)
    centred = x - x.mean(axes, np.float64, keepdims=True)
    scale: Any = 1.0
    if x.dtype == np.float64:  # no wider dtype holds its squares; a power of 2 scales exactly
        size = np.abs(centred).max(axes, keepdims=True) + math.sqrt(eps)
        scale = np.where(size > 1e100, 2.0**-600, np.where(size < 1e-100, 2.0**600, 1.0))
        centred = centred * scale
    variance = divided_total(centred * centred, axes, math.prod(x.shape[one] for one in axes))
    spread = np.sqrt(variance + eps * scale * scale)
    return [(centred / spread).astype(x.dtype, copy=False), (spread / scale).astype(x.dtype)]


def _by_kernel(
    kernel: Callable[..., None], x: Array, blocks: Blocks, setting: float, count: int
) -> list[Array]:
    """y, and `count` reduced results."""
    y = np.empty(blocks.sizes, x.dtype)
    others = [np.empty(blocks.sizes[::2], x.dtype) for _ in range(count)]
    _shared(kernel, blocks.view(x), setting, y, *others)
    return [blocks.restored(y), *[other.reshape(blocks.kept) for other in others]]


def _shared(kernel: Callable[..., None], x: Array, *others: Any) -> None:
    """Threads share the blocks of a large array, or the columns if there is just one."""
    count, _, width = x.shape
    if x.size < LARGE:
        kernel(x, *others, 0, width)
    elif count > 1:
        by_rows(kernel, x, *others, 0, width)
    else:
        job = functools.partial(_on_columns, kernel, (x, *others))
        threads.split(job, -(-width // 16), x.size * threads.PER_ENTRY)


def _on_columns(kernel: Callable[..., None], args: tuple[Any, ...], first: int, last: int) -> None:
    kernel(*args, 16 * first, min(16 * last, args[0].shape[2]))


def slope(
    rule: Callable[..., Array], y: Array, dy: Array, axes: Shape, saved: Array, count: int = 1,
    uses: str = "both",
) -> Array:  # fmt: skip
    """rule(y, dy, Σ dy / count, Σ y ⊙ dy / count, saved), for a formula; `saved` is reduced too.

    If it `uses` only the "plain" sum or only the "weighted", the other may be anything.
    """
    if not (has_kernels(y) and has_kernels(dy) and y.dtype == dy.dtype):
        plain = saved if uses == "weighted" else divided_total(dy, axes, count)
        weighted = saved if uses == "plain" else divided_total(dy, axes, count, y)
        return rule(y, dy, plain, weighted, saved)
    blocks = Blocks.of(y.shape, axes, _SHORT)
    dx, saved = np.empty(blocks.sizes, y.dtype), saved.reshape(blocks.sizes[::2])
    _shared(normalization.slope(rule), blocks.view(y), blocks.view(dy), count, saved, dx)
    return blocks.restored(dx)
