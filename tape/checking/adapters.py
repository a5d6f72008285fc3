"""Ops made of functions that were written in NumPy. Each keeps its author's gradient."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tape.callers import name_of, positional_names
from tape.checking import clipping
from tape.checking.foreign import (
    Arguments,
    Function,
    Gradients,
    Source,
    problem_of,
    require_functions,
)
from tape.checking.problem import Float64Graph, leaves_of, rebuilt
from tape.core import Tensor
from tape.graph import Graph
from tape.kernels import Array
from tape.tracing import Traced, Untraceable


def numpy_op(forward: Function, backward: Function, *, name: str | None = None) -> Function:
    """An op of a pair: `forward(*inputs) -> (y, cache)`, and `backward(dy, cache) -> dx`.

    For several inputs, `backward` returns a tuple of gradients in their order. Ids, and settings
    such as a number or a dict, may get None or be left out. For several results, the pair is
    `forward -> (h, c, cache)` and `backward(dh, dc, cache)`; or y is a tuple, and so is dy.
    `name` is the op's name in a report, by default that of `forward`.

    >>> square = tape.checking.numpy_op(lambda x: (x * x, x), lambda dy, x: 2 * x * dy)
    >>> tape.gradcheck(square, [0.5, -1.0]).passed
    True
    """
    require_functions("numpy_op", forward, backward)
    source = Source(name or name_of(forward), forward, backward, *positional_names(backward)[:1])

    def op(g: Graph, *args: object, **settings: object) -> Tensor | tuple[Tensor, ...]:
        call = source.arguments(g, args)

        def run(dtype: type | None) -> tuple[object, type | None]:
            values = {k: _cast(x.data, dtype) for k, x in call.tensors.items()}
            return forward(*call.filled(values), **settings), dtype

        result, dtype = source.run(call, run)
        if not isinstance(result, tuple) or len(result) < 2:
            raise TypeError(f"{source.name}: forward must return a pair, (y, cache)")
        *ys, cache = result

        def gradients(*given: Array) -> Gradients:
            dys = tuple(_cast(dy, dtype) for dy in given)
            dxs = backward(*((dys,) if type(ys[0]) is tuple else dys), cache)
            return call.matched(source.name, call.owners(dxs)).items()

        y = _own_copies(ys[0] if len(ys) == 1 else tuple(ys))
        return source.record(g, y, call, gradients, {"cache": cache})

    return source.named(op)


def loss_op(
    fn: Function, *, weights: Sequence[Array] | Mapping[str, Array] | None = None,
    name: str | None = None,
) -> Function:  # fmt: skip
    """An op of `fn(*inputs) -> (loss, gradients)`, whose result is the loss.

    The gradients are those of the first input, in its form: an array, a list or a dict. Or they are
    a tuple with one for each input. Those of a list or a dict may also follow the loss one by one,
    as in `return loss, dW, db`. Any further results are ignored.

    If `fn` reads its weights from globals or from an object, give those very arrays as `weights`,
    in a list or a dict. The gradients are then theirs. `gradcheck` writes to them while `fn` runs,
    and puts their values back. It lets entries pass that `fn` has clipped to a bound, and says so.
    `name` is the op's name in a report, by default that of `fn`.

    >>> def ridge(w, strength):
    ...     return strength * np.sum(w * w), 2 * strength * w
    >>> tape.gradcheck(tape.checking.loss_op(ridge), [0.5, -1.0], 0.1).passed
    True
    """
    require_functions("loss_op", fn)
    source = Source(name or name_of(fn), fn, fn)
    _named_weights(weights)

    def op(g: Graph, *args: object, **settings: object) -> Tensor | tuple[Tensor, ...]:
        problem, own = problem_of(g), _named_weights(weights)
        if weights is None and not args:
            raise TypeError(f"{source.name}: it has no input, so give loss_op its `weights=`")
        if own and problem and not isinstance(g, Float64Graph):
            raise Untraceable("weights that are written in place", source.name)
        tensors = [problem.weight(label, x, x) if problem else x for label, x in own]
        call = source.arguments(g, args, weights and rebuilt(weights, iter(tensors)))
        saved: dict[str, object] = {"weights": [x for _, x in own if x.dtype != np.float64]}

        def loss(point: list[Array]) -> tuple[Array, list[Array | None]]:
            def run(dtype: type | None) -> Any:
                values = {
                    k: _cast(x, dtype).copy() for k, x in zip(call.tensors, point, strict=True)
                }
                with _written([x for _, x in own], point) if problem else contextlib.nullcontext():
                    return _own_copies(fn(*call.filled(values)[bool(own) :], **settings))

            result = source.run(call, run)
            if type(result) is not tuple or len(result) < 2 or getattr(result[0], "size", 0) != 1:
                form = "(loss, gradients), where the loss is one number"
                raise TypeError(f"{source.name}: it must return {form}")
            found = call.matched(source.name, _owners(call, result[1:], bool(own)))
            given = set(map(id, found.values()))
            saved.update((k, x) for k, x in leaves_of(result, "results") if id(x) not in given)
            return result[0].reshape(()), [found.get(k) for k in call.tensors]

        point = [x.data for x in call.tensors.values()]
        if not isinstance(g, Float64Graph):
            y, dxs = loss(point)
        else:
            if len(g) not in g.problem.clipped:
                dtypes = [loss(point)[0].dtype, *[x.dtype for _, x in own]]
                epsilon = max(float(np.finfo(dtype).eps) for dtype in dtypes)
                names = [call.names[k] for k in call.tensors]
                g.problem.clipped[len(g)] = clipping.find(loss, names, point, epsilon)
            y, dxs = clipping.without(g.problem.clipped[len(g)], loss, point)

        def gradients(dy: Array) -> Gradients:
            return [(k, dy * dx) for k, dx in zip(call.tensors, dxs, strict=True) if dx is not None]

        return source.record(g, y, call, gradients, saved)

    return source.named(op)


def _owners(call: Arguments, results: tuple[Any, ...], has_weights: bool) -> dict[int, object]:
    """The gradients among the results that follow a loss, by their argument's position."""
    first, dxs = call.args[0], results[0]
    if call.is_container(0) and not isinstance(dxs, dict | list | tuple):
        return {0: results[: len(first)]}
    is_one = has_weights or call.is_one_gradient(dxs, 0)
    return {0: dxs} if is_one or (call.is_container(0) and type(dxs) is list) else call.owners(dxs)


def _named_weights(weights: object) -> list[tuple[str, Array]]:
    if weights is None:
        return []
    found = leaves_of(weights, "" if isinstance(weights, dict) else "weights")
    are_arrays = all(isinstance(x, np.ndarray) and x.dtype.kind == "f" for _, x in found)
    if not (isinstance(weights, dict | list | tuple) and found and are_arrays):
        raise TypeError("loss_op: weights must be a list or dict of the float arrays that fn reads")
    return found


@contextlib.contextmanager
def _written(arrays: list[Array], values: list[Array]) -> Iterator[None]:
    """A block in which the arrays hold the first of these values."""
    before = [x.copy() for x in arrays]
    try:
        for x, new in zip(arrays, values, strict=False):
            x[...] = new
        yield
    finally:
        for x, old in zip(arrays, before, strict=True):
            x[...] = old


def _cast(x: Array, dtype: type | None) -> Array:
    return x if dtype is None else x.astype(dtype)


def _own_copies(y: Any) -> Any:
    """A function may return its input, a buffer that it uses again, or a plain number."""
    if isinstance(y, dict):
        return {key: _own_copies(part) for key, part in y.items()}
    if isinstance(y, tuple | list):
        return (tuple if isinstance(y, tuple) else list)(map(_own_copies, y))
    if isinstance(y, int | float | np.integer):
        return np.array(y, float)
    return y.copy() if isinstance(y, np.ndarray | np.generic | Traced) else y
