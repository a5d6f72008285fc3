"""The functions that `vjp` returns. Each takes dy, and under another transform a graph first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tape import tracing, trees
from tape.core import Operand, Tensor, arrays, lending, op
from tape.derivatives.linear import Linearized
from tape.derivatives.on_arrays import Selective, values_of
from tape.graph import Graph
from tape.kernels import Array
from tape.ops import checks

Pullback = Callable[..., tuple[Any, ...]]


def in_order(caller: str, what: str, given: Any, like: Any) -> list[Operand]:
    """For each tensor in `like`, the part of `given` that is in its place and has its shape."""
    found, (tensors, structure) = [], trees.flatten(like)
    other = "result" if caller == "pullback" else "argument"
    for tensor, path in zip(tensors, trees.paths(structure), strict=True):
        part, x = given, like
        for _, key in path:
            fits = hasattr(part, "__len__") and len(part) == len(x)
            if not fits or (isinstance(x, dict) and x.keys() != set(part)):
                raise ValueError(f"{caller}: the {what} must have the form of the {other}")
            part, x = part[key], x[key]
        if (shape := checks.shape_of(part)) != tensor.shape:
            article = "a" if other == "result" else "an"
            raise ValueError(
                f"{caller}: {article} {other} has shape {tensor.shape}, its {what} {shape}"
            )
        found.append(part)
    return found


def _graph_and_gradients(args: tuple[object, ...], y: Any) -> tuple[Graph | None, list[Any]]:
    g = args[0] if args and isinstance(args[0], Graph) else None
    if len(args) != 1 + (g is not None):
        raise TypeError("pullback: it takes one argument, dy, in the form of what fn returned")
    return g, in_order("pullback", "gradient", args[-1], y)


def on_graph(g: Graph, linear: Linearized, y: Any, form: trees.Structure) -> tuple[Any, Pullback]:
    """`form` is that of the tuple of primals."""
    held = [x for x in linear.inner.outer_tensors() if type(x.array) is np.ndarray]
    held = list({id(x.array): x for x in held}.values())
    before = [lending.fingerprint(x.array) for x in held]

    def pullback(*args: object) -> Any:
        nested, dys = _graph_and_gradients(args, y)
        if before != [lending.fingerprint(x.array) for x in held]:
            raise RuntimeError(
                "pullback: a tensor that fn used has changed since, so gradients would be wrong. "
                "Call tape.vjp again"
            )
        return trees.rebuild(form, iter(linear.pulled_back(nested or g, dys)))

    return y, pullback


def on_plain_tape(base: Selective, y: Any, form: trees.Structure) -> tuple[Any, Pullback]:
    ys = trees.flatten(y)[0]
    base.close()

    def pulled_back(*dys: Any) -> list[Array]:
        return base.pulled_back(list(zip(ys, map(arrays.real, dys), strict=True)))

    def joined(*dys: Array) -> Array:
        return np.concatenate(pulled_back(*dys), None)

    def pullback(*args: object) -> Any:
        g, dys = _graph_and_gradients(args, y)
        if g is None:
            return trees.rebuild(form, iter(pulled_back(*values_of("pullback", dys))))
        whole, dxs, start = _pullback(g, joined, *dys), [], 0
        for x in base.chosen:
            dxs.append(g.reshape(g.index(whole, slice(start, start := start + x.size)), x.shape))
        return trees.rebuild(form, iter(dxs))

    return trees.mapped(lambda one: one.array.copy(), y), pullback


@op
def _pullback(g: Graph, function: Callable[..., Array], *dys: Operand) -> Tensor:
    """A plain backward pass as an op, which `vmap` runs once for each example."""
    tensors = g.operands(*dys)
    if any(dy.requires_grad for dy in tensors):
        raise TypeError(
            "pullback: that of arrays has no derivative of its own. Pass a graph to tape.vjp, as "
            "in `tape.vjp(fn, g, x)`"
        )
    dx: Array = tracing.call(function, *[dy.array for dy in tensors])
    return g.record("pullback", dx, (), None)
