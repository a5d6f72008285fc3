"""How gradients are stored and added to. A tensor has none until something flows in.

Whatever changes gradients holds `lock`, so that threads which share a weight lose no update. Take
it by `with` or `@exclusive` alone: Ctrl-C can then never leave it held.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import numpy as np
from numpy import ndarray, zeros
from numpy.typing import ArrayLike

from tape import tracing
from tape.core import arrays, locks
from tape.core.arrays import Index
from tape.core.deferred import Deferred, add_products
from tape.core.fields import SHARED, Shaped
from tape.kernels import Array, rows, workspace
from tape.tracing.foreign import by_rows

P = ParamSpec("P")
R = TypeVar("R")

ONE_STEP = 128  # a product of no more rows is likely one of many with the same weight

lock = locks.new_lock()
_holds_lock: Callable[[], bool] = lock._is_owned  # type: ignore[attr-defined]


class Gradient(Shaped):
    """The part of `Tensor` that keeps its gradient."""

    __slots__ = ()

    @property
    def has_grad(self) -> bool:
        """Whether a gradient has flowed in, or was written into `.grad` by hand."""
        if self._reached is not False:
            return True
        return self._grad is not None and bool(np.count_nonzero(self._grad))

    @property
    def grad(self) -> Array:
        """The gradient: a writable array like `data`, of zeros until something flows in."""
        return self._whole_gradient()

    @grad.setter
    def grad(self, value: ArrayLike | None) -> None:
        if value is None:
            self.zero_grad()
        else:
            self.grad[...] = arrays.fitting(value, self.shape, "grad")
            self.grad_buffer()  # which notes that a gradient has come

    def accumulate(self, dx: ArrayLike) -> None:
        raise NotImplementedError  # see the engine

    def _whole_gradient(self) -> Array:
        """Users may replace `.data`, and the gradient follows it to a new dtype or shape."""
        if self._reached is SHARED:
            unshare(self)
        grad, data = self._grad, self._like
        if grad is None and self._origin is not None:  # no other thread adds to a result
            grad = self._grad = zeros(data.shape, data.dtype)
        if grad is not None and _fits(grad, data) and self not in waiting:
            return grad
        with lock:
            if self._grad is None or self._grad.shape != data.shape:
                self._grad = workspace.zeros(data.shape, data.dtype)
            elif not _fits(self._grad, data):  # it may have come read-only, from another process
                self._grad = np.require(self._grad, data.dtype, ["C", "A", "W", "E"])
            if deferred := waiting.pop(self, None):
                deferred.add_to(self._grad)
            return self._grad

    def grad_buffer(self, known: Array | None = None) -> Array:
        """The gradient, for a kernel to add a share to. What it was last time needs no checks."""
        grad, data = self._grad, self._like
        if grad is None:
            is_new_result = self._origin is not None and not self._reached
            grad = self._grad = zeros(data.shape, data.dtype) if is_new_result else self.grad
        elif self._reached is SHARED or (grad is not known and not (  # `_fits`, without the call
            grad.dtype is data.dtype and grad.shape == data.shape and grad.flags.carray
        )):  # fmt: skip
            grad = self.grad
        self._reached = True
        return grad

    def accumulate_product(self, left: Array, right: Array) -> None:
        """Add leftᵀ @ right to a matrix's gradient, which for two vectors is their outer product.

        The work may be put off until the backward pass ends, so leave both as they are.
        """
        if not self.requires_grad:
            return
        if left.ndim == 1 == right.ndim:
            shape, is_small = (left.size, right.size), True
        else:
            (count, m), (other_count, n) = left.shape, right.shape
            shape, is_small = (m, n if count == other_count else -1), count <= ONE_STEP
        if shape != self._like.shape:
            raise ValueError(
                f"accumulate_product: factors of shapes {left.shape} and {right.shape} do not fit "
                f"a matrix of shape {self.shape}; they must be (rows, m) and (rows, n) for (m, n)"
            )
        if is_small and self._origin is None and _holds_lock():  # a result's is soon needed
            self._reached = True
            waiting[self].products.append((left, right))
        else:
            add_products(self.grad_buffer(), [(left, right)])

    def zero_grad(self) -> None:
        """Clear the gradient. Whoever holds its array sees zeros."""
        waiting.pop(self, None)
        if self._grad is not None and self._grad.flags.writeable and self._reached is not SHARED:
            self._grad.fill(0)
        else:
            self._grad = None
        self._reached = False

    def _deferred(self) -> Deferred:
        return waiting[self]


waiting: defaultdict[Gradient, Deferred] = defaultdict(Deferred)  # until the backward pass ends


def _fits(grad: Array, data: Array) -> bool:
    return grad.dtype is data.dtype and grad.shape == data.shape and grad.flags.carray


def unshare(x: Gradient) -> None:
    """Move a gradient that a view has passed on to memory of its own, where it may change."""
    with lock:
        if x._reached is SHARED and x._grad is not None:
            x._grad, x._reached = tracing.copied(x._grad), True


def arrived(outputs: Sequence[Gradient]) -> Sequence[Array]:
    """The gradients of an op's results, or none if nothing has reached any of them."""
    if len(outputs) == 1 and (y := outputs[0])._reached is not False and y._grad is not None:
        return (y._grad,)
    return [y.grad for y in outputs] if any([y.has_grad for y in outputs]) else ()


def replay(outputs: Sequence[Gradient], backward: Callable[..., None]) -> None:
    """One turn of the engine's loop, for the tools that look in between."""
    if dys := arrived(outputs):
        backward(*dys)


def add_at(x: Gradient, key: Index, dx: ArrayLike) -> None:
    """grad[key] += dx, where an entry that `key` picks several times gets every share."""
    grad = x.grad_buffer()
    if type(key) is ndarray and key.dtype.kind in "iu":
        rows.add_at(grad, key, arrays.gradient_for(dx, key.shape + grad.shape[1:], "accumulate"))
        return
    is_large = type(dx) is ndarray and dx.size > rows.LONG  # too large to pick just for its shape
    if is_large and (found := rows.along_one_axis(grad.shape, key)):
        rows.add_at(grad, key, arrays.gradient_for(dx, found[2], "accumulate"))
        return
    part = grad[key]
    if type(dx) is not ndarray or dx.shape != part.shape:
        dx = arrays.gradient_for(dx, part.shape, "accumulate")
    if type(part) is not ndarray:  # one entry
        grad[key] += dx
    elif part.base is (grad if grad.base is None else grad.base):
        if is_large:  # a view, so nothing is picked twice
            by_rows(np.add, part, dx, part)
        else:
            part += dx
    else:
        rows.add_at(grad, key, dx)


def exclusive(function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` in one thread at a time, and then add the shares that it left waiting."""

    @functools.wraps(function)
    def locked(*args: P.args, **kwargs: P.kwargs) -> R:
        with lock:
            try:
                return function(*args, **kwargs)
            finally:
                settle_all()

    return locked


def settle_all() -> None:
    """Add all that is waiting."""
    while waiting:
        next(iter(waiting))._whole_gradient()


def add_waiting_products() -> None:
    """Let go of their factors."""
    for x, deferred in list(waiting.items()):
        products, deferred.products = deferred.products, []
        if products:
            add_products(x.grad_buffer(), products)


def stored(x: Gradient) -> Array | None:
    """The array that holds the gradient, if one has been made."""
    return x._grad


def mark_cleared(x: Gradient) -> None:
    """Note that a kernel has filled the gradient with zeros."""
    x._reached = False


def forget(x: Gradient) -> None:
    """Clear the gradient without writing to the array that held it."""
    x._grad = None
    x.zero_grad()


def _after_fork() -> None:
    """What waits in a forked child is that of another thread's pass, unless ours has the lock."""
    if not _holds_lock():
        waiting.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
