"""Calls that a trace cannot look into: of Python, and of kernels that are written by hand.

A program repeats them, but they have no derivative. So an op that needs one has a composed twin.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from tape.kernels import Array, threads, workspace
from tape.tracing.trace import Form, Primitive, Shape, Symbol, deepest

SMALL = 1 << 10  # entries, up to which the cost of a call matters more than that of the work
LARGE = threads.WORTH_SPLITTING // threads.PER_ENTRY  # entries, from which threads share a pass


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


def empty(shape: Shape, like: Array, scratch: bool = False) -> Array:
    """An array for a kernel to fill, of the dtype and trace of `like`. No user sees `scratch`."""
    if type(like) is not ndarray and isinstance(like, Symbol):
        return like.trace.apply(unset, (), {"shape": shape, "dtype": like.dtype})
    return (workspace.empty if scratch else ndarray)(shape, like.dtype)


def zeros(shape: Shape, like: Array) -> Array:
    """In float64, for a kernel to add up in, and of the trace of `like`."""
    return np.zeros(shape) if type(like) is ndarray else np.zeros_like(like, float, shape=shape)


def _run_kernel(*arrays: Array, function: Any, parts: Any, written: Any, **_: Any) -> list[Array]:
    own = [np.array(x, order="C") for x in arrays]
    for arguments in parts:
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
        by_rows(function, *args) if rowwise and args[0].size >= LARGE else function(*args)
        return
    _record(function, [(args, writes)], rowwise)


Launch = tuple[tuple[Any, ...], tuple[Any, ...]]  # a kernel's arguments, and those that it writes


def launch_parts(
    function: Callable[..., None], part: Callable[[int, int], Launch], count: int, work: int,
    like: Array, least: int = 1,
) -> None:  # fmt: skip
    """`launch` a kernel for each `part(first, last)` of range(count), which threads share.

    See `threads.split`. No part may read what another writes.
    """
    if type(like) is ndarray:
        threads.split(lambda first, last: function(*part(first, last)[0]), count, work, least)
    else:
        bounds = threads.bounds(count, threads.part_count(count, work, least))
        _record(function, [part(*one) for one in bounds], False)


def _record(function: Callable[..., None], launches: list[Launch], rowwise: bool) -> None:
    arrays = {id(x): x for args, _ in launches for x in args if isinstance(x, np.ndarray | Symbol)}
    places = {key: at for at, key in enumerate(arrays)}
    parts = tuple(
        tuple((id(x) in places, places.get(id(x), x)) for x in args) for args, _ in launches
    )
    targets = {places[id(x)]: x for _, writes in launches for x in writes}
    params = {"function": function, "parts": parts, "written": (*targets,), "rowwise": rowwise}
    for target, result in zip(targets.values(), kernel(*arrays.values(), **params), strict=True):
        target[...] = result


def by_rows(kernel: Callable[..., object], *args: Any) -> None:
    """`kernel(*args)` on plain arrays, whose rows threads share if the first is large."""
    if args[0].size < LARGE:
        kernel(*args)
    else:
        workspace.keep_the_heap()  # even where no weight is large
        threads.by_rows(kernel, args, args[0].size * threads.PER_ENTRY)
