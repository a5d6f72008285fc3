"""The graph that a transform makes for itself when it is given arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tape import tracing, trees
from tape.compiler import repeating
from tape.core import Operand, Tensor, arrays, gradients, lending, long_sums, replay, validation
from tape.core.operators import entered
from tape.derivatives import nested
from tape.derivatives.nested import NestedGraph
from tape.graph import Graph, Recorder
from tape.kernels import Array
from tape.tracing.trace import DType

_WITH_A_GRAPH = dict.fromkeys(["vjp", "pullback"], "tape.vjp(f, g, x)")
_WITH_A_GRAPH["jvp"] = "tape.jvp(f, (x,), (v,), g=g)"


class Selective(Graph):
    """A graph to which every leaf but the `chosen` ones is a constant, in `dtype` if it has one."""

    def __init__(self, dtype: DType | None, training: bool | None, rng: Any) -> None:
        super().__init__(training=bool(training), rng=rng)
        self.dtype, self.chosen = dtype, dict[Tensor, None]()
        self._enclosing = [g for g in entered.get() if isinstance(g, Selective)]
        self._repeatable: list[tuple[Any, ...]] | None = None

    def choose(self, values: Iterable[Array]) -> list[Tensor]:
        """New leaves, which get gradients."""
        self.chosen = dict.fromkeys(Tensor(x, dtype=self.dtype) for x in values)
        return list(self.chosen)

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        return super().operands(*map(self._as_operand, values))

    def _as_operand(self, x: Operand) -> Operand:
        if isinstance(x, Tensor) and x.is_leaf and x not in self.chosen:
            if any(x in g.chosen for g in self._enclosing):
                raise TypeError(
                    "grad: an inner derivative uses the outer one's argument, and arrays as a "
                    "result would cut its gradient. Pass the graph first, as in "
                    "`tape.grad(f)(g, x)`, or use `x.data`"
                )
            return self.constant(x, self.dtype or x.dtype)
        return x

    def close(self) -> None:
        """Take no more ops. `pulled_back` may then be called any number of times."""
        self._repeatable = [(*entry[:3], nested.repeatable(entry.backward)) for entry in self]
        self._gc_pause = None

    @gradients.exclusive
    def pulled_back(self, seeds: Sequence[tuple[Tensor, Array]]) -> list[Array]:
        """The gradient of each chosen leaf, given that of some results. None stays in a `.grad`."""
        validation.require_unchanged(self)
        try:
            for y, dy in seeds:
                y.accumulate(dy)
            for _, _, outputs, backward in long_sums.last_to_first(self._repeatable or []):
                replay(outputs, backward)
            return [x.grad.copy() for x in self.chosen]  # a closure may have handed on its own
        finally:
            for x in [*self.chosen, *[y for entry in self._entries for y in entry[2]]]:
                gradients.forget(x)


class _SelectiveRecorder(Recorder):
    """The same for a recording, in which nothing wants a gradient."""

    def __init__(self, dtype: DType | None, record: bool, training: bool) -> None:
        super().__init__(record, training)
        self.dtype = dtype

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        return super().operands(*map(self._as_operand, values))

    def _as_operand(self, x: Operand) -> Operand:
        is_leaf = isinstance(x, Tensor) and x.is_leaf
        return self.constant(self.ours(x), self.dtype) if is_leaf and self.dtype else x


def operand(g: Graph, x: Operand) -> Tensor:
    """Python's numbers and all integers take the dtype of an enclosing transform of arrays."""
    base = g
    while isinstance(base, NestedGraph):
        base = base.outer
    is_float = (dtype := arrays.own_dtype(x)) is not None and dtype.kind == "f"
    if isinstance(base, Selective | _SelectiveRecorder) and not is_float:
        return g.operands(arrays.floats(x, base.dtype or np.float64))[0]
    return g.operands(x)[0]


def values_of(caller: str, leaves: Sequence[Any]) -> list[Any]:
    """These arguments, with its array for each tensor, unless that would cut a gradient."""
    wanted = [x for x in leaves if isinstance(x, Tensor) and x.requires_grad]
    is_inside = len(entered.get()) > 1
    is_traced = any(tracing.is_traced(getattr(x, "array", x)) for x in leaves)
    if is_traced or any(is_inside or not x.is_leaf for x in wanted):
        usage = _WITH_A_GRAPH.get(caller, f"tape.{caller}(f)(g, x)")
        raise TypeError(
            f"{caller}: got a value from a graph, and arrays as a result would cut its "
            f"gradient. Pass the graph first, as in `{usage}`, or `x.data`"
        )
    return [x.array if isinstance(x, Tensor) else x for x in leaves]


def run(
    function: Callable[..., Any], args: Sequence[object], kwargs: dict[str, object],
    dtype: DType | None, plainly: Callable[[], Any] | None = None,
) -> Any:  # fmt: skip
    """`function(g, *args, **kwargs)` on a graph of its own, with arrays for the tensors it gives.

    A call that keeps coming back is compiled. Otherwise `plainly()` gives the same, if it is given.
    """
    is_inside = any(isinstance(g, Selective | NestedGraph) for g in entered.get())
    if not is_inside and lending.recorder.get() is None:
        result = repeating.call(function, args, kwargs, partial(_SelectiveRecorder, dtype))
        if result is not NotImplemented:
            return _arrays_in(result)
    return plainly() if plainly else once(function, args, kwargs, dtype)


def once(
    function: Callable[..., Any], args: Sequence[object], kwargs: dict[str, object],
    dtype: DType | None,
) -> Any:  # fmt: skip
    """As `run`, but the Python runs."""
    with Selective(dtype, False, None) as g:
        return trees.mapped(_copied, _arrays_in(function(g, *args, **kwargs)))


def _arrays_in(result: object) -> Any:
    return trees.mapped(lambda y: y.array if isinstance(y, Tensor) else y, result)


def _copied(y: object) -> object:
    """It may be an argument, a weight, or a view of one."""
    return np.array(y, order="C") if type(y) is np.ndarray else y
