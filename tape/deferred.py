"""A weight's outer products, put off during a backward pass and then added as one product.

The gradient of `W @ x` for W is the outer product of dy and x. Adding it at each time step reads
and writes all of W's gradient each time; stacking the dy and the x and multiplying once is several
times quicker. Nobody can tell: the sum is settled when the pass ends or `.grad` is read.

Backward passes take turns, under the one lock here, so that threads lose no update.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from tape.kernels import Array, blas

if TYPE_CHECKING:
    from tape.core import Tensor

pending: dict[Tensor, tuple[list[Array], list[Array]]] = {}  # empty between turns
lock = threading.RLock()


@contextmanager
def turn() -> Iterator[None]:
    """The right to change gradients, for one thread at a time."""
    with lock:
        try:
            yield
        finally:
            for weight in list(pending):
                settle(weight)


def add_outer(weight: Tensor, left: Array, right: Array) -> None:
    """Add the outer product of two vectors to a weight's gradient, by the end of this turn."""
    if not weight.requires_grad:
        return
    if weight._origin is not None or not lock._is_owned():  # type: ignore[attr-defined]
        weight.accumulate(np.outer(left, right))  # a closure will need it, or no turn will end
        return
    factors = pending.get(weight) or pending.setdefault(weight, ([], []))
    factors[0].append(left)
    factors[1].append(right)


def settle(weight: Tensor) -> None:
    """Add what was put off for this weight, if anything was."""
    if weight in pending:
        with lock:
            if factors := pending.pop(weight, None):
                left, right = (np.array(vectors, weight.dtype) for vectors in factors)
                blas.add_product(left.T, right, weight._receive())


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
