"""Products of vectors and matrices."""

import math

from tape import tracing
from tape.core import Operand, Tape, Tensor, binary_op, op
from tape.core.views import View
from tape.kernels import Array
from tape.ops import checks


@binary_op
def matmul(g: Tape, a: Operand, b: Operand) -> Tensor:
    """a @ b, as in NumPy: vectors, matrices or stacks of them. da = dy @ bᵀ and db = aᵀ @ dy.

    >>> Graph().matmul([[1, 2], [3, 4]], [1, 1]).data.tolist()
    [3.0, 7.0]
    """
    a, b = g.operands(a, b)
    left, right = a.strided, b.strided
    if left.ndim == 2 and right.ndim == 1 and left.shape[1] == right.shape[0]:
        return _linear(g, "matmul", (a, b), b, a)  # W @ x is linear(x, W)
    _check_matmul(a.shape, b.shape)
    if right.ndim <= 2:  # only stacks take any strides, and a matrix on the right a transpose
        left, right = a.array, right if type(b) is View and right.flags.forc else b.array
    left = left[None] if a.ndim == 1 else left  # a vector on the left is a row,
    right = right[:, None] if b.ndim == 1 else right  # and on the right a column
    if right.ndim == 2:  # a stack times one matrix is one tall product
        left = _rows(left)
    y = tracing.product(left, right)

    def backward(dy: Array) -> None:
        dy = dy.reshape(y.shape)
        if a.requires_grad:
            da = tracing.product(dy, right.swapaxes(-1, -2))
            a.accumulate(da.reshape(a.shape) if right.ndim == 2 else da, fresh=True, broadcast=True)
        if b.ndim == 2:
            b.accumulate_product(left, dy)
        elif b.requires_grad:
            db = tracing.product(left.swapaxes(-1, -2), dy)
            b.accumulate(db[:, 0] if b.ndim == 1 else db, fresh=True, broadcast=True)

    if right.ndim == 2:
        return g.record("matmul", y.reshape(a.shape[:-1] + b.shape[1:]), (a, b), backward)
    return g.record("matmul", y[..., 0, :] if a.ndim == 1 else y, (a, b), backward)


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


@op
def linear(g: Tape, x: Operand, weight: Operand, bias: Operand | None = None) -> Tensor:
    """x @ weightᵀ + bias, for x (..., in), weight (out, in) and bias (out,).

    dx = dy @ weight, dweight = dyᵀ @ x, and dbias is the sum of dy over the examples.

    >>> Graph().linear([[1, 2]], [[1, 1], [0, 1]], [10, 20]).data.tolist()
    [[13.0, 22.0]]
    """
    x, weight, *biases = inputs = g.operands(x, weight, *(() if bias is None else (bias,)))
    shape, weights = x.array.shape, weight.array
    if weights.ndim != 2 or shape[-1:] != weights.shape[1:]:
        raise ValueError(
            f"linear: x has shape {shape} and the weight {weights.shape}, "
            "but they must be (..., in) and (out, in)"
        )
    if biases and biases[0].array.shape != weights.shape[:1]:
        raise ValueError(f"linear: the bias has shape {biases[0].shape}, not ({len(weights)},)")
    return _linear(g, "linear", inputs, x, weight, *biases)


def _linear(
    g: Tape, name: str, inputs: tuple[Tensor, ...], x: Tensor, weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    is_stack = x.array.ndim > 2
    rows = _rows(x.array) if is_stack else x.array
    y = tracing.linear(rows, weight.array, None if bias is None else bias.array)

    def backward(dy: Array) -> None:
        dy = _rows(dy) if is_stack else dy
        weight.accumulate_product(dy, rows)
        if x.requires_grad and dy.ndim == 1:  # a new array would cost as much as the work
            tracing.add_vecmat(dy, weight.array, x.grad_buffer())
        elif x.requires_grad:
            x.accumulate(tracing.product(dy, weight.array).reshape(x.shape), fresh=True)
        if bias is not None:
            bias.accumulate(dy, broadcast=True)

    return g.record(name, y.reshape(*x.shape[:-1], y.shape[1]) if is_stack else y, inputs, backward)


@binary_op
def vdot(g: Tape, a: Operand, b: Operand) -> Tensor:
    """Σ a ⊙ b, a scalar, for two equal shapes. da = b·dy and db = a·dy.

    >>> Graph().vdot([[1, 2], [3, 4]], [[1, 0], [0, 1]]).item()
    5.0
    """
    a, b = g.operands(a, b)
    checks.equal_shapes("vdot", (a, b))

    def backward(dy: Array) -> None:
        if a.requires_grad:
            a.accumulate(tracing.times(b.array, dy), fresh=True)
        if b.requires_grad:
            b.accumulate(tracing.times(a.array, dy), fresh=True)

    return g.record("vdot", tracing.dot(a.array, b.array), (a, b), backward)
