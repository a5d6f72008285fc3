"""A weight's outer products, put off during a backward pass and then added as one product.

The gradient of `W @ x` for W is the outer product of dy and x. Adding it at each time step reads
and writes all of W's gradient each time; stacking the dy and the x and multiplying once is several
times quicker. Nobody can tell: the sum is settled when the pass ends or `.grad` is read.

Backward passes take turns, under the one lock here, so that threads lose no update.
"""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING

import numpy as np

from tape.kernels import Array, blas

if TYPE_CHECKING:
    from tape.core import Tensor

pending: dict[Tensor, tuple[list[Array], list[Array]]] = {}  # empty between turns
lock = threading.RLock()


class turn:  # a class, as `contextmanager` costs a small step several per cent
    """The right to change gradients, for one thread at a time."""

    def __enter__(self) -> None:
        lock.acquire()

    def __exit__(self, *_: object) -> None:
        try:
            while pending:
                settle(next(iter(pending)))
        finally:
            lock.release()


def add_outer(weight: Tensor, left: Array, right: Array) -> None:
    """Add leftᵀ @ right to a weight's gradient by the end of this turn. A vector is one row."""
    if not weight.requires_grad:
        return
    if weight._origin is not None or not lock._is_owned():  # type: ignore[attr-defined]
        _add(weight, [left], [right])  # a closure will need it, or no turn will end
        return
    lefts, rights = pending.get(weight) or pending.setdefault(weight, ([], []))
    lefts.append(left)
    rights.append(right)


def settle(weight: Tensor) -> None:
    """Add what was put off for this weight, if anything was."""
    if weight in pending:
        with lock:
            if factors := pending.pop(weight, None):
                _add(weight, *factors)


def _add(weight: Tensor, lefts: list[Array], rights: list[Array]) -> None:
    grad = weight._receive()
    if grad.size:
        left, right = (_piled(rows, grad) for rows in (lefts, rights))
        blas.add_product(left.reshape(-1, len(grad)).T, right.reshape(-1, grad.shape[1]), grad)


def _piled(rows: list[Array], like: Array) -> Array:
    pile = rows[0] if len(rows) == 1 else np.concatenate(rows, None)
    return np.ascontiguousarray(pile, like.dtype)


def _forget_threads() -> None:
    """In a forked child, the thread that held the lock may not exist."""
    global lock
    if not lock.acquire(blocking=False):
        lock = threading.RLock()
        pending.clear()
    else:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
