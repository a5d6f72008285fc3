"""Matrix products, on plain and traced arrays alike. `kernels.matmul` chooses the method."""

from numpy import ndarray

from tape.kernels import Array, matmul
from tape.tracing import primitives


def product(a: Array, b: Array, out: Array | None = None, bias: Array | None = None) -> Array:
    """a @ b + bias for matrices of one dtype, or stacks of them. `out` offers a matrix's memory."""
    if type(a) is type(b) is ndarray and a.ndim == b.ndim == 2:
        return matmul.product(a, b, out if type(out) is ndarray else None, bias)
    y = primitives.matmul(a, b)
    return y if bias is None else y + bias


plus_product = primitives.updating("plus_product", lambda y, a, b: matmul.add_product(a, b, y))
plus_product.twin = lambda y, a, b: y + product(a, b)


def add_product(a: Array, b: Array, out: Array) -> None:
    """out += a @ b, for matrices."""
    if type(out) is not ndarray:
        out[...] = plus_product(out, a, b)
    else:
        matmul.add_product(a, b, out)
