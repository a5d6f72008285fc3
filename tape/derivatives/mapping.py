"""`vmap`: from a function of one example to one of a batch, by way of the arguments' axes."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from tape import callers, tracing, trees
from tape.core import Tensor
from tape.derivatives import on_arrays
from tape.derivatives.batched import BatchedGraph
from tape.derivatives.nested import reporting
from tape.graph import Graph
from tape.ops import checks
from tape.state.wrappers import Wrapper
from tape.tracing import Traced

Axes = Any  # an axis or None, or a tuple, list or dict of such, to any depth


def vmap(
    fn: Callable[..., object],
    in_axes: Axes = 0,
    out_axes: Axes = 0,
    *,
    training: bool | None = None,
    rng: np.random.Generator | None = None,
) -> Callable[..., Any]:
    """Turn `fn(g, x, ...)`, which is written for one example, into a function of a whole batch.

    It gives what a loop over the examples would, stacked, but the Python of `fn` runs only once.
    `in_axes` says along which axis of each argument the examples lie; None is for an argument that
    they share. `out_axes` says where they go in each result. Either is one axis for all, or has
    the form of the arguments or results. An array that is passed by keyword is mapped along axis 0.

    Given arrays it returns arrays, and dropout is off unless `training`. Given a graph first, it
    records on that, and follows its mode and generator. Each example draws its own noise.

    >>> slopes = tape.vmap(tape.grad(lambda g, w, x: g.sum(w * x) ** 2), in_axes=(None, 0))
    >>> slopes([1.0, 1.0], [[1.0, 0.0], [1.0, 2.0]]).tolist()
    [[2.0, 0.0], [6.0, 12.0]]
    """
    if not callable(fn):
        raise TypeError(f"vmap: fn must be a function of (g, *inputs), not {fn!r}")
    for name, axes in ("in_axes", in_axes), ("out_axes", out_axes):
        for axis in trees.flatten(axes)[0]:
            if axis is not None and (type(axis) is bool or not isinstance(axis, numbers.Integral)):
                raise TypeError(f"vmap: {name} must hold whole numbers and None, not {axis!r}")
    return Mapped(fn, in_axes, out_axes, training, rng)


class Mapped(Wrapper):
    def __init__(self, fn: Callable[..., object], *settings: Any) -> None:
        super().__init__(fn, *settings)
        self.fn, (self.in_axes, self.out_axes, self.training, self.rng) = fn, settings

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if args and isinstance(args[0], Graph):
            return self._on_graph(*args, **kwargs)
        on_arrays.values_of("vmap", trees.flatten((args, kwargs))[0])
        return on_arrays.run(self._on_graph, args, kwargs, None)

    def _on_graph(self, g: Any, /, *args: object, **kwargs: object) -> Any:
        leaves, structure = trees.flatten((args, kwargs), _is_numbers)
        axes = _for_each_leaf("in_axes", self.in_axes, args, "the arguments")
        axes += [0 if _shape(x) else None for x in leaves[len(axes) :]]
        axes = [None if x is None else axis for x, axis in zip(leaves, axes, strict=True)]
        batch = BatchedGraph(g, self._size(leaves, axes, structure), self.training, self.rng)
        try:
            given = [
                x if axis is None else batch.each_of(_taken(_moved(g, x, axis, 0)))
                for x, axis in zip(leaves, axes, strict=True)
            ]
            args, kwargs = trees.rebuild(structure, iter(given))
            with batch, reporting("vmap"):
                result = self.fn(batch, *args, **kwargs)
            ys, form = trees.flatten(result, _is_numbers)
            axes = _for_each_leaf("out_axes", self.out_axes, result, "what fn returned")
            return trees.rebuild(form, map(_gathered, [batch] * len(ys), ys, axes))
        finally:
            batch.close()

    def _size(self, leaves: list[Any], axes: list[int | None], structure: trees.Structure) -> int:
        """The number of examples, on which all arguments must agree."""
        sizes: dict[int, int] = {}
        for at, (x, axis) in enumerate(zip(leaves, axes, strict=True)):
            if axis is not None:
                if not -len(shape := _shape(x)) <= axis < len(shape):
                    found = f"has shape {shape}" if shape else f"is {type(x).__name__} without axes"
                    raise ValueError(
                        f"vmap: cannot map {self._name(structure, at)} along axis {axis}, as it "
                        f"{found}. If all examples share it, its place in in_axes takes None"
                    )
                sizes[at] = shape[axis]
        if not sizes:
            raise ValueError("vmap: in_axes must give some argument an axis to map along")
        if any(n != sizes[min(sizes)] for n in sizes.values()):
            each = [f"{self._name(structure, at)} has {n}" for at, n in sizes.items()]
            raise ValueError(
                f"vmap: the mapped axes must have one length, but {callers.some_of(each, 8)}. An "
                "argument that all examples share takes None in in_axes"
            )
        return next(iter(sizes.values()))

    def _name(self, structure: trees.Structure, at: int) -> str:
        _, (kind, key), *rest = trees.paths(structure)[at]
        fn = getattr(getattr(self.fn, "__self__", None), "fn", self.fn)  # as inside `grad`
        names, inside = callers.positional_names(fn)[1:], "".join(f"[{k!r}]" for _, k in rest)
        if kind is dict:
            return f"`{key}{inside}`"
        return f"argument {key}" + (f" (`{names[key]}{inside}`)" if key < len(names) else inside)


def _is_numbers(x: object) -> bool:
    """Nested lists of numbers are one array. A tuple or a list of arrays is several, as in JAX."""

    def is_number(entry: object) -> bool:
        return isinstance(entry, numbers.Real) or (type(entry) is Traced and entry.weak)

    return type(x) is list and bool(x) and checks.is_one_array(x, is_number)


def _shape(x: object) -> tuple[int, ...]:
    return checks.shape_of(x) if isinstance(x, Tensor | Traced | np.ndarray | list) else ()


def _for_each_leaf(name: str, axes: Axes, tree: Any, what: str) -> list[int | None]:
    """`axes` has the form of `tree`, but one axis may stand for a whole branch."""
    if not isinstance(axes, tuple | list | dict):
        return [axes] * len(trees.flatten(tree, _is_numbers)[0])
    if isinstance(axes, dict):
        fits, keys = isinstance(tree, dict) and tree.keys() == axes.keys(), tree
    else:
        is_several = isinstance(tree, tuple | list) and not _is_numbers(tree)
        fits, keys = is_several and len(tree) == len(axes), range(len(axes))
    if not fits:
        found = f" of {len(tree)}" if isinstance(tree, tuple | list | dict) else ""
        raise ValueError(
            f"vmap: {name} has {axes!r} where {what} have a {type(tree).__name__}{found}. "
            "It needs an entry for each, not counting g"
        )
    return [axis for key in keys for axis in _for_each_leaf(name, axes[key], tree[key], what)]


def _moved(g: Graph, x: Any, source: int, target: int) -> Any:
    """`np.moveaxis`, for a tensor too."""
    x = x if isinstance(x, Tensor) else tracing.as_array(x)
    order = np.moveaxis(np.empty(tuple(range(x.ndim))), source, target).shape
    if order == tuple(range(x.ndim)):
        return x
    return g.transpose(x, order) if isinstance(x, Tensor) else x.transpose(order)


def _taken(x: Any) -> Any:
    """Its owner may reuse an array, and an op's own copy of a traced array shares its memory."""
    return x.copy() if type(x) is np.ndarray else x


def _gathered(batch: BatchedGraph, y: Any, axis: int | None) -> Any:
    if y is None:
        return None
    if not isinstance(y, Tensor | Traced | np.ndarray | np.generic | numbers.Real | list):
        raise TypeError(f"vmap: fn must return tensors, arrays or numbers, not {type(y).__name__}")
    y = y if isinstance(y, Tensor) else tracing.as_array(y)
    if isinstance(y, Tensor) and not batch.is_ours(y) and batch.is_traced(y.array):
        raise TypeError("vmap: fn has used another graph than the one that it is given")
    if axis is None:
        shared, is_batched = batch.all_of(y)
        if is_batched:
            raise ValueError(
                "vmap: out_axes has None for a result that each example has its own of"
            )
        return shared
    if not -y.ndim - 1 <= axis <= y.ndim:
        raise ValueError(f"vmap: out_axes has {axis} for a result whose examples are {y.shape}")
    stacked = _moved(batch.outer, batch.stacked(y), 0, axis)
    return stacked if isinstance(stacked, Tensor) else stacked.copy()
