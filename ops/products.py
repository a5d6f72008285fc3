"""Products of vectors and matrices."""

import math

import numpy as np

from tape import deferred
from tape.core import Operand, Tape, Tensor
from tape.kernels import Array, blas, products
from tape.ops import checks
from tape.ops.broadcasting import accumulate

_ONE_STEP = 128  # a product with no more rows is likely one of many with the same weight


def matmul(g: Tape, a: Operand, b: Operand) -> Tensor:
    """a @ b, as in NumPy: vectors, matrices or stacks of them. da = dy @ bᵀ and db = aᵀ @ dy.

    >>> Graph().matmul([[1, 2], [3, 4]], [1, 1]).data.tolist()
    [3.0, 7.0]
    """
    a, b = g.operands(a, b)
    left, right = a.data, b.data
    if left.ndim == 2 and right.ndim == 1 and left.shape[1] == len(right):
        return _matvec(g, "matmul", (a, b), a, b)
    _check_matmul(a.shape, b.shape)
    left = left[None] if a.ndim == 1 else left  # a vector on the left is a row,
    right = right[:, None] if b.ndim == 1 else right  # and on the right a column
    if right.ndim == 2:  # a stack times one matrix is one tall product
        left = _rows(left)
    y = _product(left, right)

    def backward(dy: Array) -> None:
        dy = dy.reshape(y.shape)
        if a.requires_grad:
            da = _product(dy, right.swapaxes(-1, -2))
            accumulate(a, da.reshape(a.shape) if right.ndim == 2 else da)
        if b.ndim == 2 and len(left) <= _ONE_STEP:
            deferred.add_outer(b, left, dy)
        elif b.requires_grad:
            db = _product(left.swapaxes(-1, -2), dy)
            accumulate(b, db[:, 0] if b.ndim == 1 else db)

    if right.ndim == 2:
        return g.record("matmul", y.reshape(a.shape[:-1] + b.shape[1:]), (a, b), backward)
    return g.record("matmul", y[..., 0, :] if a.ndim == 1 else y, (a, b), backward)


def _matvec(
    g: Tape,
    op: str,
    inputs: tuple[Tensor, ...],
    matrix: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    """The fast path for one vector, which a cell written op by op takes many times a step."""
    weights = np.ascontiguousarray(matrix.data)
    y = np.empty(len(weights), weights.dtype)
    products.matvec(weights, x.data.ravel(), y)
    if bias is not None:
        y += bias.data

    def backward(dy: Array) -> None:
        deferred.add_outer(matrix, dy, x.data)
        if x.requires_grad:
            products.add_vecmat(dy, weights, x._receive())
        if bias is not None:
            bias.accumulate(dy)

    return g.record(op, y, inputs, backward)


def _check_matmul(a: tuple[int, ...], b: tuple[int, ...]) -> None:
    problem = f"matmul: cannot multiply {a} by {b}"
    if not a or not b:
        raise ValueError(f"{problem}: use mul for a scalar")
    if a[-1] != (inner := b[-2] if len(b) > 1 else b[0]):
        raise ValueError(f"{problem}: the inner sizes {a[-1]} and {inner} differ")
    if len(a) > 2 and len(b) > 2:
        checks.common_shape(problem, a[:-2], b[:-2])


def _rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _product(a: Array, b: Array) -> Array:
    return blas.product(a, b) if a.ndim == b.ndim == 2 else blas.on_one_thread(a, b)


def linear(g: Tape, x: Operand, weight: Operand, bias: Operand | None = None) -> Tensor:
    """x @ weightᵀ + bias, for x (..., in), weight (out, in) and bias (out,).

    dx = dy @ weight, dweight = dyᵀ @ x, and dbias is the sum of dy over the examples.

    >>> Graph().linear([[1, 2]], [[1, 1], [0, 1]], [10, 20]).data.tolist()
    [[13.0, 22.0]]
    """
    x, weight, *biases = inputs = g.operands(x, weight, *(() if bias is None else (bias,)))
    shape, weights = x.data.shape, weight.data
    if weights.ndim != 2 or shape[-1:] != weights.shape[1:]:
        raise ValueError(
            f"linear: x has shape {shape} and the weight {weights.shape}, "
            "but they must be (..., in) and (out, in)"
        )
    if biases and biases[0].data.shape != weights.shape[:1]:
        raise ValueError(f"linear: the bias has shape {biases[0].shape}, not ({len(weights)},)")
    if len(shape) == 1:
        return _matvec(g, "linear", inputs, weight, x, *biases)
    rows = _rows(x.data)
    y = blas.product(rows, weights.T)
    if biases:
        y += biases[0].data

    def backward(dy: Array) -> None:
        drows = dy.reshape(y.shape)
        if x.requires_grad:
            x.accumulate(blas.product(drows, weights).reshape(shape))
        if len(rows) <= _ONE_STEP:
            deferred.add_outer(weight, drows, rows)
        elif weight.requires_grad:
            blas.add_product(drows.T, rows, weight._receive())
        if biases:
            accumulate(biases[0], dy)

    return g.record("linear", y.reshape(*shape[:-1], len(weights)), inputs, backward)


def vdot(g: Tape, a: Operand, b: Operand) -> Tensor:
    """Σ a ⊙ b, a scalar, for two equal shapes. da = b·dy and db = a·dy.

    >>> Graph().vdot([[1, 2], [3, 4]], [[1, 0], [0, 1]]).item()
    5.0
    """
    a, b = g.operands(a, b)
    checks.equal_shapes("vdot", (a, b))

    def backward(dy: Array) -> None:
        a.accumulate(b.data * dy)
        b.accumulate(a.data * dy)

    y: Array = np.sum(a.data * b.data, dtype=np.float64).astype(a.dtype)
    return g.record("vdot", y, (a, b), backward)
