"""What an op calls for speed. On plain arrays each runs a kernel; on traced ones it is a primitive.

A primitive with a `twin` is taken apart where its derivative is needed. One from `launch` or `call`
cannot be, so an op that uses those needs a composed twin of its own.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy import ndarray

from tape.kernels import Array, elementary, entrywise, matmul, rows, threads, workspace
from tape.kernels.arrays import transpose
from tape.kernels.jit import inlined
from tape.tracing import primitives
from tape.tracing.trace import Form, Primitive, Shape, Symbol, deepest

_empty, _array, _contiguous = np.empty, np.asarray, np.ascontiguousarray  # `np.` is slow
SMALL = 1 << 10  # entries, up to which the cost of a call matters more than that of the work
LARGE = threads.WORTH_SPLITTING // threads.PER_ENTRY  # entries, from which threads share a pass


def _entrywise(name: str, kernel: Any, twin: Any = None) -> Callable[..., Array]:
    """A function of float arrays and numbers that runs as one loop. The first gives the dtype."""
    unary = binary = None

    def function(x: Any, other: Any = None, *rest: Any) -> Array:
        if type(x) is ndarray and x.size < LARGE and not rest:
            y = _empty(shape := x.shape, dtype := x.dtype)
            if other is None:
                (unary or loop(1))(y if len(shape) == 1 else y.ravel(), x.ravel())
                return y
            if type(other) is ndarray and other.shape == shape and other.dtype is dtype:
                (binary or loop(2))(y if len(shape) == 1 else y.ravel(), x.ravel(), other.ravel())
                return y
        return in_general(x, *(() if other is None else (other,)), *rest)

    def loop(arity: int) -> Callable[..., None]:
        nonlocal unary, binary
        found = entrywise.loop(kernel, arity)
        unary, binary = found if arity == 1 else unary, found if arity == 2 else binary
        return found

    def in_general(*given: Any) -> Array:
        dtype, trace = given[0].dtype, deepest(given)
        if trace is None:
            xs = [x if type(x) is float else _array(x, dtype) for x in given]
            return _broadcasting(loop(len(xs)), xs, dtype)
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


def by_rows(kernel: Callable[..., object], *args: Any) -> None:
    """`kernel(*args)` on plain arrays, whose rows threads share if the first is large."""
    if args[0].size < LARGE:
        kernel(*args)
    else:
        threads.by_rows(kernel, args, args[0].size * threads.PER_ENTRY)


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


def where(condition: Any, a: Any, b: Any) -> Array:
    """`np.where` for arrays of one dtype, or one and a float. NumPy's branches on each entry."""
    like = b if type(a) is float else a
    if like.size > SMALL or condition.size > SMALL:
        xs = condition, a, b
        if deepest(xs) is None:
            return _broadcasting(entrywise.loop(np.where, 3), xs, like.dtype)
    return np.where(condition, a, b)  # type: ignore[no-any-return]


def copied(x: Any) -> Array:
    """`x.copy()`, which for a large transposed array would miss the cache at every entry."""
    if x.size <= 16 * SMALL or type(x) is not ndarray or not 2 <= (view := x.squeeze()).ndim <= 4:
        return x.copy()  # type: ignore[no-any-return]
    order = np.argsort(view.strides)[::-1]
    if order[-1] == view.ndim - 1 or not (dense := view.transpose(order)).flags.c_contiguous:
        return x.copy()
    y, padding = _empty(x.shape, x.dtype), (None,) * (4 - view.ndim)
    views = [np.moveaxis(one, order[-1], -2)[padding] for one in (view, y.squeeze())]
    x_steps, y_steps = (tuple(stride // x.itemsize for stride in one.strides) for one in views)
    transpose(dense.ravel(), views[0].shape, x_steps, y_steps, y.ravel())
    return y


def picked(x: Any, key: Any) -> Array:
    """A copy of x[key]."""
    if type(key) is int or type(key) is slice or type(x) is not ndarray:
        return x[key].copy()  # type: ignore[no-any-return]
    if x.size > 16 * SMALL and x.flags.carray and (found := rows.along_one_axis(x.shape, key)):
        blocks, ids, shape = found
        return x.reshape(blocks).take(ids, 1).reshape(shape)
    y = x[key]
    return y if y.base is None and y.flags.carray else y.copy()  # type: ignore[no-any-return]


def product(a: Any, b: Any, out: Any = None, bias: Any = None) -> Array:
    """a @ b + bias for matrices of one dtype, or stacks of them. `out` offers a matrix's memory."""
    if type(a) is type(b) is ndarray and a.ndim == b.ndim == 2:
        return matmul.product(a, b, out if type(out) is ndarray else None, bias)
    y = primitives.matmul(a, b)
    return y if bias is None else y + bias  # type: ignore[no-any-return]


def matvec(matrix: Any, x: Any) -> Array:
    """matrix @ x, with the least overhead. The caller has checked the sizes."""
    if type(matrix) is not ndarray or type(x) is not ndarray:
        return x @ matrix.T  # type: ignore[no-any-return]
    return matmul.matvec(matrix, x)


def add_vecmat(x: Any, matrix: Any, out: Any) -> None:
    """out += x @ matrix, likewise."""
    if type(out) is not ndarray or matrix.shape != x.shape + out.shape:
        out += x @ matrix
    else:
        matmul.add_vecmat(x, matrix, out)


plus_product = primitives.updating("plus_product", lambda y, a, b: matmul.add_product(a, b, y))
plus_product.twin = lambda y, a, b: y + product(a, b)


def add_product(a: Any, b: Any, out: Any) -> None:
    """out += a @ b, for matrices."""
    if type(out) is not ndarray:
        out[...] = plus_product(out, a, b)
    else:
        matmul.add_product(a, b, out)


def take_rows(table: Any, ids: Any) -> Array:
    """A copy of table[ids]. NumPy would not tell us of traced ids into a plain table."""
    if type(table) is type(ids) is ndarray:
        return table.take(ids, 0)
    return primitives.index(table, ids, key=(primitives.ARRAY,))  # type: ignore[no-any-return]


def _in_range(ids: Array, count: int, refuse: Callable[[int], NoReturn]) -> Array:
    if not rows.all_below(ids.ravel(), count):
        refuse(ids[(ids < 0) | (ids >= count)][0])
    return ids


in_range = Primitive("in_range", _in_range, lambda x, **_: (x.shape, x.dtype), effect=True)


def checked_ids(ids: Any, count: int, refuse: Callable[[int], NoReturn]) -> Array:
    """The ids, if all are in range(count). Otherwise `refuse` gets the first that is not."""
    if type(ids) is ndarray:
        return _in_range(ids, count, refuse)
    return in_range(ids, count=count, refuse=refuse)  # type: ignore[no-any-return]


def _run(*arrays: Array, function: Any, form: Form | None) -> Any:
    return function(*arrays)


python = Primitive("python", _run, lambda *_, function, form: form or [], effect=True)


def _on_arrays(function: Callable[..., Any], args: tuple[Any, ...]) -> Callable[..., Any]:
    """`function` of `args`, as a function of arrays for just the symbols among them."""
    weak = {i: x.weak for i, x in enumerate(args) if isinstance(x, Symbol)}
    fixed = [None if i in weak else x for i, x in enumerate(args)]

    @functools.wraps(function, updated=())
    def run(*arrays: Array) -> Any:
        given = fixed.copy()
        for (i, is_number), array in zip(weak.items(), arrays, strict=True):
            given[i] = array.item() if is_number else array
        return function(*given)

    return run


def call(function: Callable[..., Any], *args: Any, trace: Any = None, example: Any = None) -> Any:
    """`function(*args)`, which a compiled function calls again at each run.

    It returns one array or number, whose form must not depend on the values. To find that, a trace
    calls `example` (by default the function itself) on ones.
    """
    symbols = [x for x in args if isinstance(x, Symbol)]
    if (trace := trace or deepest(symbols)) is None:
        return function(*args)
    with np.errstate(all="ignore"):
        y = _on_arrays(example or function, args)(*[np.ones(x.shape, x.dtype) for x in symbols])
    form = np.shape(y), np.asarray(y).dtype
    result = trace.apply(python, symbols, {"function": _on_arrays(function, args), "form": form})
    result.weak = type(y) in (bool, int, float)
    return result


def check(rule: Callable[..., object], *args: Any) -> None:
    """Call `rule(*args)`, which may raise. A compiled function does so before backward."""
    if symbols := [x for x in args if isinstance(x, Symbol)]:
        python(*symbols, function=_on_arrays(rule, args), form=None)
    else:
        rule(*args)


unset = Primitive("unset", np.empty, lambda shape, dtype: (shape, dtype))


def empty(shape: Shape, like: Any, scratch: bool = False) -> Array:
    """An array for a kernel to fill, of the dtype and trace of `like`. No user sees `scratch`."""
    if type(like) is not ndarray and isinstance(like, Symbol):
        return like.trace.apply(unset, (), {"shape": shape, "dtype": like.dtype})  # type: ignore[no-any-return]
    return (workspace.empty if scratch else _empty)(shape, like.dtype)


def zeros(shape: Shape, like: Any) -> Array:
    """In float64, for a kernel to add up in, and of the trace of `like`."""
    return np.zeros(shape) if type(like) is ndarray else np.zeros_like(like, float, shape=shape)


def _run_kernel(*arrays: Array, function: Any, arguments: Any, written: Any) -> list[Array]:
    own = [np.array(x, order="C") for x in arrays]
    function(*[own[at] if is_array else at for is_array, at in arguments])
    return [own[at] for at in written]


def _written_forms(*xs: Any, written: Any, **_: Any) -> list[Form]:
    return [(xs[at].shape, xs[at].dtype) for at in written]


kernel = Primitive("kernel", _run_kernel, _written_forms)


def launch(
    function: Callable[..., None], *args: Any, writes: tuple[Any, ...], rowwise: bool = False
) -> None:
    """Run a kernel on C-contiguous arrays and whole numbers. It changes only those in `writes`.

    Take those from `empty`, so that they are traced whenever anything is. If it is `rowwise`,
    it treats each row of the arrays on its own, and threads may share them.
    """
    if type(writes[0]) is ndarray:
        by_rows(function, *args) if rowwise else function(*args)
        return
    arrays = {id(x): x for x in args if isinstance(x, np.ndarray | Symbol)}
    places = {key: at for at, key in enumerate(arrays)}
    arguments = tuple((id(x) in places, places.get(id(x), x)) for x in args)
    targets = {places[id(x)]: x for x in writes}
    results = kernel(*arrays.values(), function=function, arguments=arguments, written=(*targets,))
    for target, result in zip(targets.values(), results, strict=True):
        target[...] = result
