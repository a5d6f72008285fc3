"""Entrywise functions that run as one loop on plain arrays, and are primitives on traced ones.

Where its derivative is needed, a formula is taken apart into the NumPy calls that it is made of.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from tape.kernels import Array, elementary, entrywise
from tape.kernels.jit import inlined
from tape.kernels.jit.addresses import ByDtype
from tape.tracing import primitives
from tape.tracing.foreign import LARGE, SMALL, by_rows
from tape.tracing.trace import Form, Primitive, Shape, Symbol, deepest

_empty, _array, _contiguous = np.empty, np.asarray, np.ascontiguousarray  # `np.` is slow


def _entrywise(name: str, kernel: Any, twin: Any = None) -> Callable[..., Array]:
    """A function of float arrays and numbers that runs as one loop. The first gives the dtype."""
    unary = ByDtype(lambda: entrywise.loop(kernel, 1), 1, 1)
    binary = ByDtype(lambda: entrywise.loop(kernel, 2), 1, 1, 1)

    def function(x: Any, a: Any = None, b: Any = None, c: Any = None, d: Any = None) -> Array:
        if type(x) is ndarray and x.size < LARGE and b is None:
            y = _empty(shape := x.shape, dtype := x.dtype)
            if a is None:
                unary[dtype](y if len(shape) == 1 else y.ravel(), x.ravel())
                return y
            if type(a) is ndarray and a.shape == shape and a.dtype is dtype:
                binary[dtype](y if len(shape) == 1 else y.ravel(), x.ravel(), a.ravel())
                return y
        return in_general(*[one for one in (x, a, b, c, d) if one is not None])

    def in_general(*given: Any) -> Array:
        dtype, trace = given[0].dtype, deepest(given)
        if trace is None:
            xs = [x if type(x) is float else _array(x, dtype) for x in given]
            return _broadcasting(entrywise.loop(kernel, len(xs)), xs, dtype)
        xs = [x.astype(dtype) if isinstance(x, Symbol) else _array(x, dtype) for x in given]  # type: ignore[attr-defined]
        return trace.apply(primitive, xs, {})  # type: ignore[no-any-return]

    primitive = Primitive(name, in_general, _first_dtype, kernel, twin)
    function.py_func = kernel  # type: ignore[attr-defined]  # what the cache of kernels watches
    entrywise.define(function, inlined(kernel) if twin is kernel else kernel)
    return function


def _broadcasting(loop: Callable[..., None], xs: Sequence[Any], dtype: Any) -> Array:
    """Run a loop on arrays and Python floats, without stretching any in memory."""
    shape, whole, parts = _merged(*[None if type(x) is float else x.shape for x in xs])
    y = _empty(shape, dtype)
    if len(whole) == 3 and whole[0] == 1 and y.size >= LARGE:  # one row, which threads can share
        xs = [x if type(x) is float or x.size > 1 or x.dtype != dtype else x.item() for x in xs]
        whole = (y.size,) if all(type(x) is float or x.size > 1 for x in xs) else whole
    if len(whole) == 1:
        by_rows(loop, y.ravel(), *[x if type(x) is float else x.ravel() for x in xs])
        return y
    pairs = zip(xs, parts, strict=True)
    views = [x if part is None else _contiguous(x).reshape(part) for x, part in pairs]
    if len(whole) == 3:
        by_rows(loop, y.reshape(whole), *views)
        return y
    for at in np.ndindex(whole[:-3]):
        inner = [x if type(x) is float else x[tuple(np.mod(at, x.shape[:-3]))] for x in views]
        loop(y.reshape(whole)[at], *inner)
    return y


@functools.lru_cache(1024)
def _merged(*shapes: Shape | None) -> tuple[Shape, Shape, list[Shape | None]]:
    """The common shape. Then it and each shape again, with axes that broadcast alike made one.

    That leaves one axis if nothing is stretched, and otherwise at least three.
    """
    common = np.broadcast_shapes(*[shape or () for shape in shapes])
    padded = [(1,) * (len(common) - len(x)) + x for x in (common, *shapes) if x is not None]
    if len(set(padded)) == 1:
        return common, (math.prod(common),), []
    axes = [sizes for sizes in zip(*padded, strict=True) if sizes[0] != 1]
    runs = itertools.groupby(axes, lambda sizes: [size == 1 for size in sizes])
    sizes = [tuple(map(math.prod, zip(*run, strict=True))) for _, run in runs]
    spare = [(1,) * len(padded)] * (3 - len(sizes))  # not first, as threads share the first axis
    merged = zip(*sizes[:-1], *spare, *sizes[-1:], strict=True)
    return common, next(merged), [None if shape is None else next(merged) for shape in shapes]


def _first_dtype(*xs: Any) -> Form:
    return primitives.common_shape(xs), xs[0].dtype


def formula(function: Callable[..., Any]) -> Callable[..., Array]:
    """Fuse a function of up to five inputs into one loop. It is also its own twin.

    It may use operators, other formulas and the NumPy functions of `kernels.entrywise`.

    >>> formula(lambda x, a: np.where(x > 0, x, a * x))(np.float32([-2, 3]), 0.5).tolist()
    [-1.0, 3.0]
    """
    return _entrywise(function.__name__.strip("_<>"), function, twin=function)


exp, tanh = _entrywise("exp", np.exp), _entrywise("tanh", np.tanh)
sigmoid, softplus = (
    _entrywise("sigmoid", elementary.sigmoid),
    _entrywise("softplus", elementary.softplus),
)
erf = _entrywise("erf", elementary.erf)
normal_cdf = _entrywise("normal_cdf", elementary.normal_cdf)
normal_pdf = _entrywise(
    "normal_pdf", elementary.normal_pdf, lambda x: np.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
)


def _unary(ufunc: Any) -> Callable[[Array], Array]:
    """NumPy's `ufunc`, but threads share a large array."""
    return lambda x: ufunc(x) if type(x) is not ndarray or x.size < LARGE else _on_threads(ufunc, x)


def _binary(ufunc: Any) -> Callable[[Array, Array], Array]:
    return lambda a, b: (
        ufunc(a, b) if type(a) is not ndarray or a.size < LARGE else _on_threads(ufunc, a, b)
    )


def _on_threads(ufunc: Any, *xs: Array) -> Array:
    dtype = xs[0].dtype
    if dtype.kind != "f" or not all(type(x) is ndarray and x.dtype == dtype for x in xs):
        return ufunc(*xs)  # type: ignore[no-any-return]
    return _broadcasting(lambda y, *parts: ufunc(*parts, y), xs, dtype)


plus, minus, over, power = map(_binary, (np.add, np.subtract, np.divide, np.power))
negative, absolute, sqrt, sin, cos = map(_unary, (np.negative, np.abs, np.sqrt, np.sin, np.cos))
log, log1p, expm1 = map(_unary, (np.log, np.log1p, np.expm1))


def where(condition: Any, a: Any, b: Any) -> Array:
    """`np.where` for arrays of one dtype, or one and a float. NumPy's branches on each entry."""
    like = b if type(a) is float else a
    if type(like) is type(condition) is ndarray and (like.size > SMALL or condition.size > SMALL):
        xs = condition, a, b
        if deepest(xs) is None:
            return _broadcasting(entrywise.loop(np.where, 3), xs, like.dtype)
    return np.where(condition, a, b)  # type: ignore[no-any-return]
