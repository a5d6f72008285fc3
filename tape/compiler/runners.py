"""The two ways to call a plan: as a whole training step, or as one entry of a caller's graph."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from tape import deferred, rules
from tape.compiler import arguments
from tape.compiler.arguments import Argument, CompileError
from tape.compiler.assembly import new
from tape.compiler.plan import Plan
from tape.compiler.sources import Sources
from tape.core import Tensor, _wrap
from tape.graph import Graph
from tape.kernels import Array

FINISHED = rules.Pass(finished=True)  # the origin of a step's results: constants to any graph
_Builder = Callable[[list[Any], Any], Any]  # of a call's flattened arguments and result tensors


def _builder(x: Any, tensors: list[Tensor]) -> _Builder:
    """How to rebuild `x`, which the function returned. Its tensors are added to `tensors`."""
    if type(x) is Argument:
        recipe = arguments.recipe(x)
        return lambda args, _: copy.copy(recipe(args))
    if isinstance(x, Tensor):
        position = len(tensors)
        tensors.append(x)
        return lambda _, ys: ys[position]
    if type(x) is tuple:  # the usual case, and quicker than the next
        parts = [_builder(item, tensors) for item in x]
        return lambda args, ys: tuple([part(args, ys) for part in parts])
    if isinstance(x, tuple | list) or type(x) is dict:
        tree = arguments.mapped(lambda item: _builder(item, tensors), x)
        return lambda args, ys: arguments.mapped(lambda part: part(args, ys), tree)
    if x is not None and not isinstance(x, np.ndarray | np.generic | int | float | str):
        raise CompileError(
            f"tape.compile: cannot return a {type(x).__name__}; return tensors, arrays and "
            "numbers, in tuples, lists or dicts"
        )
    frozen = copy.copy(x)
    return lambda *_: copy.copy(frozen)


class WholeStep(Plan):
    """Runs forward and at once backward, so that one arena serves every call."""

    def __init__(
        self, sources: Sources, dtype: np.dtype[Any], result: Any, loss: Tensor | None
    ) -> None:
        tensors: list[Tensor] = []
        self._build = _builder(result, tensors)
        outputs = [(sources.kept(y), y.dtype) for y in tensors]
        self._seeds = [] if loss is None else [(sources.floats(loss), sources.program.constant(1))]
        super().__init__(sources, dtype, self._seeds)
        self._arena = self._new_arena()
        self._feeds = [(self._view(self._arena, x), recipe) for x, recipe in sources.feeds]
        self._results = [(self._viewer(y), dtype) for y, dtype in outputs]

    def run(self, args: list[Any], like: Graph) -> Any:
        arena = self._arena
        for view, recipe in self._feeds:
            view[...] = recipe(args)
        self._run_forward(arena, args, like)
        ys = [_wrap(view(arena).astype(dtype), False, FINISHED) for view, dtype in self._results]
        if self._seeds:
            with deferred.turn():
                self._run_backward(arena, self._bases, args)
        return self._build(args, ys)


class OneEntry(Plan):
    """Runs forward now, and records a closure for backward. Each call has its own arena."""

    def __init__(self, sources: Sources, dtype: np.dtype[Any], result: Any, name: str) -> None:
        tensors: list[Tensor] = []
        self._name, self._build = name, _builder(result, tensors)
        outputs = [(sources.kept(y), y.dtype) for y in tensors]
        dys = [new(y.shape) if y.wanted else None for y, _ in outputs]
        seeds = [(y, dy) for (y, _), dy in zip(outputs, dys, strict=True) if dy]
        super().__init__(sources, dtype, seeds, [x for _, x, _ in sources.inputs], deferring=True)
        self._feeds = [(self._viewer(x), recipe) for x, recipe in sources.feeds]
        self._results = [(self._viewer(y), dtype) for y, dtype in outputs]
        self._seeds = [dy and self._viewer(dy) for dy in dys]
        self._gradients = [
            (position, self._viewer(x.buffer.gradient.shaped(*x.shape)))
            for position, x, _ in sources.inputs
            if x.buffer.gradient
        ]
        self._closed_over = [b.source for b in self._bindings if isinstance(b.source, Tensor)]

    def run(self, args: list[Any], g: Graph) -> Any:
        arena = self._new_arena()
        for view, recipe in self._feeds:
            view(arena)[...] = recipe(args)
        self._run_forward(arena, args, g)
        bound = self._bases.copy(), self._arrays.copy()  # a later call may bind other tensors

        def backward(*dys: Array) -> None:
            for seed, dy in zip(self._seeds, dys, strict=True):
                if seed:
                    seed(arena)[...] = dy
            self._run_backward(arena, bound[0], args)
            for position, view in self._gradients:
                args[position].accumulate(view(arena))

        inputs = (*[x for x in args if isinstance(x, Tensor)], *self._closed_over)
        values = tuple([view(arena).astype(dtype) for view, dtype in self._results])
        ys = g.record(self._name, values, inputs, backward)
        if None in self._seeds:
            for y, seed in zip(ys, self._seeds, strict=True):
                y.requires_grad = seed is not None
        return self._build(args, ys)
