"""`einsum`, whose gradients are einsums too."""

import numpy as np

from tape import tracing
from tape.core import Operand, Tape, Tensor, op
from tape.kernels import Array
from tape.tracing.reductions import contracted, spelled_out
from tape.tracing.shapes import is_one


@op
def einsum(g: Tape, equation: str, *xs: Operand) -> Tensor:
    """A sum of products, in NumPy's notation. An operand's gradient has dy in that operand's place.

    The operands are multiplied two at a time, from the left.

    >>> Graph().einsum("bi,bi->b", [[1, 2], [3, 4]], [[1, 1], [0, 1]]).data.tolist()
    [3.0, 4.0]
    """
    if not isinstance(equation, str):
        raise TypeError(f"einsum: the equation comes first, as text, not {type(equation).__name__}")
    inputs = g.operands(*xs)
    terms, result = _parsed(equation, inputs)
    values = [x.array for x in inputs]

    def backward(dy: Array) -> None:
        for i, x in enumerate(inputs):
            if x.requires_grad:
                others = [result, *terms[:i], *terms[i + 1 :]]
                _accumulate(x, terms[i], others, [dy, *values[:i], *values[i + 1 :]])

    y = contracted(terms, result, values)
    return g.record("einsum", tracing.copied(y) if len(xs) == 1 else y, inputs, backward)


def _accumulate(x: Tensor, term: str, others: list[str], values: list[Array]) -> None:
    """A letter of x alone was summed over, so dx repeats along it. One used twice is a diagonal."""
    sizes = dict(zip(term, x.shape, strict=True))
    kept = "".join(letter for letter in sizes if letter in "".join(others))
    dx = contracted(others, kept, values)
    dx = dx.reshape([dx.shape[kept.index(letter)] if letter in kept else 1 for letter in sizes])
    shape = tuple(sizes.values())
    if len(others) == 1 or dx.shape != shape:
        dx = tracing.summed_to(
            np.broadcast_to(dx, np.broadcast_shapes(dx.shape, shape)), shape
        ).copy()
    if len(sizes) == len(term):
        x.accumulate(dx, fresh=True)
    else:
        grids = dict(zip(sizes, np.indices(shape), strict=True))
        x.accumulate(dx, at=tuple(grids[letter] for letter in term))


def _parsed(equation: str, xs: tuple[Tensor, ...]) -> tuple[list[str], str]:
    problem = f"einsum: {equation!r} does not fit the shapes {[x.shape for x in xs]}"
    try:
        np.einsum(equation, *[np.zeros((1,) * x.ndim) for x in xs])  # NumPy checks the notation
    except ValueError as error:
        raise ValueError(f"{problem}: {error}") from None
    terms, result = spelled_out(equation, [x.ndim for x in xs])
    sizes: dict[str, int] = {}
    for term, x in zip(terms, xs, strict=True):
        for letter, size in zip(term, x.shape, strict=True):
            known = sizes[letter] = size if is_one(sizes.get(letter, 1)) else sizes[letter]
            fits = is_one(size) or size == known or 1 in (size, known)
            if not fits or size != x.shape[term.index(letter)]:
                what = f"the letter {letter}" if letter in equation else "an axis of ..."
                raise ValueError(f"{problem}: {what} stands for two sizes")
    return terms, result
