"""Limiting gradients, between `backward` and `step`."""

import itertools
import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from tape.core import Tensor, gradients
from tape.core.fields import described
from tape.kernels import Array
from tape.kernels import optimizers as kernels
from tape.ops import checks
from tape.optim.parameters import Params, collect, has_gradient, require_floats
from tape.sparse import SparseTensor

T = TypeVar("T")


def clip_grad_norm(params: Params, limit: float) -> float:
    """Scale all gradients alike so that their joint L2 norm is at most `limit`.

    Returns the norm before clipping; with `limit=math.inf` that is all it does. If a gradient
    holds NaN or an infinity, it raises `FloatingPointError` and changes nothing.

    >>> w = Tensor([0.0, 0.0])
    >>> w.grad = [3, 4]
    >>> clip_grad_norm([w], 2.5), w.grad.tolist()
    (5.0, [1.5, 2.0])
    """
    limit = _limit("clip_grad_norm", limit)
    with gradients.lock:
        tensors = _with_gradients("clip_grad_norm", params)
        # A sparse gradient is summed by its rows, so that the rounding is one however it is kept.
        parts = [t.nonzero_rows()[1] if isinstance(t, SparseTensor) else t.grad for t in tensors]
        norm = _norm(parts)
        if not 1e-140 < norm < math.inf:  # float64 squares may have underflowed or overflowed
            norm = _rescaled_norm(tensors, parts)
        if norm > limit:
            ratio = limit / norm  # which may underflow, where its root does not
            root = math.sqrt(limit) / math.sqrt(norm)
            _apply(kernels.scale, tensors, [ratio] if ratio > 1e-300 else [root, root])
    return norm


def clip_grad_value(params: Params, limit: float) -> int:
    """Bring each entry of each gradient within ±`limit`, and return how many were outside.

    An infinity is clipped like any other number. NaN stays NaN.

    >>> w = Tensor([0.0, 0.0, 0.0])
    >>> w.grad = [-7, 0.5, 2]
    >>> clip_grad_value([w], 1), w.grad.tolist()
    (2, [-1.0, 0.5, 1.0])
    """
    limit = _limit("clip_grad_value", limit)
    with gradients.lock:
        tensors = _with_gradients("clip_grad_value", params)
        return sum(_apply(kernels.clamp, tensors, [limit]))


def _limit(caller: str, limit: float) -> float:
    if isinstance(limit, float | np.floating) and limit == math.inf:
        return math.inf
    if checks.setting(caller, "limit", limit, low=0) == 0:
        raise ValueError(f"{caller}: a limit of 0 would erase every gradient; math.inf clips none")
    return float(limit)


def _with_gradients(caller: str, params: Params) -> list[Tensor]:
    tensors = [tensor for tensor in collect(caller, params) if has_gradient(tensor)]
    for tensor in tensors:
        require_floats(caller, tensor)
    return tensors


def _apply(
    kernel: Callable[[Array, float], T], tensors: list[Tensor], values: list[float]
) -> list[T]:
    """Call `kernel(gradient, value)` for each pair: for all of them or, if interrupted, none.

    Python handles no signal within a loop that is all compiled code.
    """
    grads = [(t.stored() if isinstance(t, SparseTensor) else t.grad).ravel() for t in tensors]
    for grad in {grad.dtype: grad for grad in grads}.values():
        kernel(grad[:0], 1.0)  # to have it compiled
    return list(itertools.starmap(kernel, itertools.product(grads, values)))


def _norm(parts: list[Array]) -> float:
    workspace = np.empty(256)
    return math.sqrt(sum([kernels.sum_of_squares(part.ravel(), workspace) for part in parts]))


def _rescaled_norm(tensors: list[Tensor], parts: list[Array]) -> float:
    """The norm, by way of gradients divided by their largest entry."""
    peaks = [float(np.abs(part).max(initial=0)) for part in parts]
    for tensor, peak in zip(tensors, peaks, strict=True):
        if not math.isfinite(peak):
            raise FloatingPointError(
                f"clip_grad_norm: the gradient of {described(tensor)} is not finite: it holds "
                f"{peak}. Lower the learning rate, or find the op with Graph(debug=True)"
            )
    peak = max(peaks, default=0.0)
    norm = peak and peak * _norm([np.divide(part, peak, dtype=np.float64) for part in parts])
    if norm == math.inf:
        raise FloatingPointError("clip_grad_norm: the norm is not finite, being beyond float64")
    return norm
