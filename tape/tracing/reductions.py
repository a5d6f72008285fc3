"""NumPy's reductions and products on traced arrays, in terms of the primitives."""

import math
import string
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tape.kernels import Array
from tape.tracing import along, making, moving, primitives, shapes
from tape.tracing.functions import axes_of, cast, result_type
from tape.tracing.trace import Axis, Untraceable, as_array


def _reduce(
    primitive: Callable[..., Array], x: Array, axis: Axis, keepdims: bool, **params: object
) -> Array:
    axes = tuple(sorted(axes_of(x, axis)))
    y = primitive(x, axes=axes, **params)
    return y if keepdims else y.reshape([n for i, n in enumerate(y.shape) if i not in axes])


def sum(
    a: Array, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Array:
    dtype = np.zeros(0, a.dtype).sum(dtype=dtype).dtype
    a = a if a.dtype.kind == dtype.kind == "f" else cast(a, dtype)
    return _reduce(primitives.sum, a, axis, keepdims, dtype=dtype)


def _count(a: Array, axis: Axis) -> int:
    return math.prod(a.shape[one] for one in axes_of(a, axis))


def mean(
    a: Array, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Array:
    dtype = dtype or (a.dtype if a.dtype.kind == "f" else np.float64)
    return sum(a, axis, dtype, keepdims=keepdims) / _count(a, axis)


def var(
    a: Array,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: int = 0,
    keepdims: bool = False,
) -> Array:
    centred = a - mean(a, axis, dtype, keepdims=True)
    return sum(centred * centred, axis, keepdims=keepdims) / (_count(a, axis) - ddof)


def max(a: Array, axis: Axis = None, *, keepdims: bool = False) -> Array:
    if not _count(a, axis):
        raise ValueError("an empty array has no largest or smallest entry")
    return _reduce(primitives.max, a, axis, keepdims)


def _reversed(a: Array) -> Array:
    """Entries whose order is the opposite."""
    return -a if a.dtype.kind == "f" else ~a


def min(a: Array, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return _reversed(max(_reversed(a), axis, keepdims=keepdims))


def argmax(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    if axis is None:
        return primitives.argmax(a.ravel(), axis=0).reshape((1,) * a.ndim if keepdims else ())
    y = primitives.argmax(a, axis=axes_of(a, axis)[0])
    return y if keepdims else y.squeeze(axis)


def cumsum(a: Array, axis: int | None = None, dtype: DTypeLike | None = None) -> Array:
    a = cast(a, np.zeros(0, a.dtype).sum(dtype=dtype).dtype)
    a, axis = (a.ravel(), 0) if axis is None else (a, axes_of(a, axis)[0])
    return primitives.cumsum(a, axis=axis)


def prod(a: Array, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """By halves, so that its derivatives hold where an entry is 0."""

    def halve(x: Array, axes: tuple[int, ...]) -> Array:
        for one in axes:
            x = np.moveaxis(x, one, 0)
            while (half := len(x) // 2) > 0:
                x = np.concatenate([x[:half] * x[half : 2 * half], x[2 * half :]])
            x = np.moveaxis(x if len(x) else np.ones_like(x, shape=(1, *x.shape[1:])), 0, one)
        return x

    return _reduce(halve, a * 1, axis, keepdims)


def norm(x: Array, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Array:
    is_vector = len(axes_of(x, axis)) == 1
    if ord not in (None, 2 if is_vector else "fro"):
        raise Untraceable(f"np.linalg.norm with ord={ord!r}")
    return np.sqrt(sum(x * x, axis, keepdims=keepdims))


def matmul(a: Array, b: Array) -> Array:
    dtype = result_type(a, b)
    a, b = cast(a, dtype), cast(b, dtype)
    if not (a.ndim and b.ndim):
        raise ValueError("matmul: an input has no axes")
    rows, columns = a.reshape(1, a.size) if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    y = primitives.matmul(rows, columns)
    return y.reshape(y.shape[:-2] + a.shape[-2:-1] + b.shape[1:][-1:])


def tensordot(a: Array, b: Array, axes: Any = 2) -> Array:
    a, b = as_array(a), as_array(b)
    left, right = (range(-axes, 0), range(axes)) if type(axes) is int else axes
    left, right = axes_of(a, left), axes_of(b, right)
    if [a.shape[i] for i in left] != [b.shape[i] for i in right]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} do not fit along the summed axes")
    n = len(left)
    a, b = np.moveaxis(a, left, range(-n, 0)), np.moveaxis(b, right, range(n))
    outer, inner = a.shape[: a.ndim - n], math.prod(b.shape[:n])
    rows, columns = a.reshape(math.prod(outer), inner), b.reshape(inner, math.prod(b.shape[n:]))
    return matmul(rows, columns).reshape(outer + b.shape[n:])


def dot(a: Array, b: Array) -> Array:
    if not (np.ndim(a) and np.ndim(b)):
        return np.multiply(a, b)
    return tensordot(a, b, (-1, -2 if np.ndim(b) > 1 else 0))


def spelled_out(equation: str, ndims: list[int]) -> tuple[list[str], str]:
    """The letters of each operand of an einsum and of its result, with no "..." left."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    if len(inputs := terms.split(",")) != len(ndims):
        raise ValueError(f"einsum: {equation!r} is for {len(inputs)} operands, not {len(ndims)}")
    extra = [n - len(term) + 3 * ("..." in term) for term, n in zip(inputs, ndims, strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    inputs = [term.replace("...", spare[:n][::-1]) for term, n in zip(inputs, extra, strict=True)]
    return inputs, result.replace("...", spare[: np.max(extra)][::-1])


def einsum(equation: str, *operands: Any, optimize: Any = False) -> Array:
    xs: list[Any] = [as_array(x) for x in operands]
    terms, result = spelled_out(equation, [x.ndim for x in xs])
    y = contracted(terms, result, xs)
    return xs[0].as_view(y) if len(xs) == 1 and len(set(terms[0])) == len(result) > 0 else y


def contracted(terms: list[str], result: str, xs: list[Any]) -> Array:
    """An einsum of plain or traced arrays: two at a time, each pair as one stack of products."""
    y, letters = _reduced_to(xs[0], terms[0], result + "".join(terms[1:]))
    for position in range(1, len(xs)):
        later = result + "".join(terms[position + 1 :])
        x, others = _reduced_to(xs[position], terms[position], later + letters)
        shared = [c for c in letters if c in others]
        batch, summed = [c for c in shared if c in later], [c for c in shared if c not in later]
        left, right = ([c for c in own if c not in shared] for own in (letters, others))
        sizes = dict(zip(letters, y.shape, strict=True))
        sizes |= {c: n for c, n in zip(others, x.shape, strict=True) if c not in sizes}
        sizes |= {c: shapes.common((sizes[c],), (x.shape[others.index(c)],))[0] for c in shared}
        a = _grouped(y, letters, sizes, batch, left, summed)
        b = _grouped(x, others, sizes, batch, summed, right)
        if not summed:
            y = along.times(a, b) if a.dtype.kind == "f" else a * b
        else:
            y = matmul(a, b) if batch else matmul(a[0], b[0])
        letters = "".join(batch + left + right)
        y = y.reshape([sizes[c] for c in letters])
    return y if letters == result else moving.copied(y.transpose(list(map(letters.index, result))))


def _reduced_to(x: Array, term: str, needed: str) -> tuple[Any, str]:
    """The diagonal along letters that occur twice, summed over those that are not needed."""
    if len(term) != x.ndim:
        raise ValueError(f"einsum: the letters {term!r} do not fit the shape {x.shape}")
    letters = "".join(dict.fromkeys(term))
    if letters != term:
        if any(n != x.shape[term.index(c)] for c, n in zip(term, x.shape, strict=True)):
            raise ValueError(f"einsum: the letters {term!r} do not fit the shape {x.shape}")
        grids = making.indices(tuple(x.shape[term.index(c)] for c in letters))
        x = x[tuple(grids[letters.index(c)] for c in term)]
    if axes := tuple(i for i, c in enumerate(letters) if c not in needed):
        x = along.divided_total(x, axes).squeeze(axes) if x.dtype.kind == "f" else x.sum(axes)
    return x, "".join(c for c in letters if c in needed)


def _grouped(x: Array, letters: str, sizes: dict[str, int], *groups: list[str]) -> Array:
    shape = tuple(sizes[c] for c in letters)
    x = x if shapes.same(x.shape, shape) else np.broadcast_to(x, shape).copy()
    x = x.transpose([letters.index(c) for group in groups for c in group])
    return x.reshape([math.prod(sizes[c] for c in group) for group in groups])


def _counting(test: Callable[[Any, int], Any]) -> Callable[..., Any]:
    return lambda a, axis=None, **keep: test(sum(cast(a, bool), axis, **keep), _count(a, axis))


REDUCTIONS: dict[Any, Callable[..., Any]] = {
    np.sum: sum,
    np.mean: mean,
    np.var: var,
    np.std: lambda *args, **options: np.sqrt(var(*args, **options)),
    np.prod: prod,
    np.cumsum: cumsum,
    **dict.fromkeys([np.max, np.amax], max),
    **dict.fromkeys([np.min, np.amin], min),
    np.argmax: argmax,
    np.argmin: lambda a, *args, **options: argmax(_reversed(a), *args, **options),
    np.any: _counting(lambda count, _: count > 0),
    np.all: _counting(lambda count, size: count == size),
    np.count_nonzero: _counting(lambda count, _: count),
    np.linalg.norm: norm,
    np.trace: lambda a: sum(np.diagonal(a), -1),
    np.dot: dot,
    np.vdot: lambda a, b: dot(np.ravel(a), np.ravel(b)),
    np.inner: lambda a, b: tensordot(a, b, (-1, -1)),
    np.outer: lambda a, b: np.ravel(a)[:, None] * np.ravel(b),
    np.tensordot: tensordot,
    np.einsum: einsum,
}
