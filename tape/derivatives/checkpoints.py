"""`checkpoint`: trading time for memory, by running a stretch of the forward pass twice.

The first run is an ordinary one. Its entries are then cut off the tape, and one entry takes their
place. That entry's results are all those of the stretch that somebody still holds, however they
got out, and its inputs are all the tensors that the stretch read, however they got in.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar

import numpy as np

from tape import callers, trees
from tape.core import Tensor, stretches
from tape.core.lending import fingerprint
from tape.core.stretches import Stretch
from tape.graph import Graph
from tape.kernels import Array
from tape.state.wrappers import Wrapper

P = ParamSpec("P")
R = TypeVar("R")

# So that an array which is passed to every stretch is kept once. The key holds its id and values.
_copies: weakref.WeakValueDictionary[object, Array] = weakref.WeakValueDictionary()


def checkpoint(fn: Callable[P, R]) -> Callable[P, R]:
    """A function that does what `fn(g, ...)` does, but keeps none of the values in between.

    The backward pass runs `fn` again, with the same draws from `g.rng`, and raises if that run
    differs from the first. Results and gradients are those of `fn`, for the weights that it closes
    over too. Inside `tape.compile`, `vmap` or a derivative of a derivative, it just calls `fn`.

    >>> def stretch(g, h):
    ...     for _ in range(100):
    ...         h = g.sin(h)
    ...     return h
    >>> g = Graph()
    >>> h = tape.checkpoint(stretch)(g, Tensor([1.0]))
    >>> len(g)
    1
    """
    if not callable(fn):
        raise TypeError(f"checkpoint: fn must be a function of (g, *inputs), not {fn!r}")

    return Checkpointed(fn)


class Checkpointed(Wrapper):
    def __call__(self, g: Any = None, /, *args: object, **kwargs: object) -> Any:
        fn = self.__wrapped__
        if not isinstance(g, Graph):
            raise TypeError(f"checkpoint: call it as {callers.name_of(fn)} is, with a graph first")
        if not stretches.can_cut(g):
            with g:
                return fn(g, *args, **kwargs)
        again = _Again(g, fn, trees.mapped(_kept, (args, kwargs)))
        result, stretch = _run(g, fn, args, kwargs)
        again.take_over(stretch)
        if again.outputs:
            inputs, outputs = again.inputs.values(), again.outputs.values()
            stretches.enter(g, "checkpoint", (*inputs,), (*outputs,), again)
        return result


def _kept(x: Any) -> Any:
    """The caller may reuse an array."""
    if type(x) is not np.ndarray or x.dtype.hasobject:
        return x
    copy = _copies.get(key := hash((id(x), fingerprint(x))))
    return _copies.setdefault(key, x.copy(order="K")) if copy is None else copy


def _own(x: Any) -> Any:
    """Other stretches may share what was kept."""
    return x.copy(order="K") if type(x) is np.ndarray else x


def _run(g: Graph, fn: Callable[..., R], args: Any, kwargs: Any) -> tuple[R, Stretch]:
    stretch, calls = Stretch(g), len(g.module_calls)
    with stretch.cutting(), g:
        result = fn(g, *args, **kwargs)
    del g.module_calls[calls:]
    return result, stretch


class _Again:
    """The closure of a checkpoint. `inputs` and `outputs` go by their places in the stretch."""

    def __init__(self, g: Graph, fn: Callable[..., object], call: Any) -> None:
        self._graph, self._fn, self._call = weakref.ref(g), fn, call  # the graph holds us
        self._setting = g.training, g.rng.bit_generator.state

    def take_over(self, stretch: Stretch) -> None:
        """Keep what outlives the stretch. Of the rest, keep enough to tell it from another."""
        values = [x.array for x in stretch.inputs]
        references = [list(map(weakref.ref, xs)) for xs in (stretch.inputs, stretch.outputs)]
        ops = stretch.digest()
        self._holders = [(_reference(one), _contents(one)) for one in stretch.holders]
        stretch.release()
        self.inputs, self.outputs = (
            {at: x for at, one in enumerate(some) if (x := one()) is not None}
            for some in references
        )
        self._digest = ops, self._digest_of(values)
        self._flags = [x.requires_grad for x in self.inputs.values()]

    def _digest_of(self, values: Sequence[Array]) -> int:
        return hash((*[fingerprint(x) for at, x in enumerate(values) if at not in self.inputs],))

    def __call__(self, *_: Array) -> None:
        stretch = self._run_again()
        if self._digest != (stretch.digest(), self._digest_of([x.array for x in stretch.inputs])):
            self._refuse("used other ops or other constants")
        for (one, contents), other in zip(self._holders, stretch.holders, strict=False):
            if other is not one() and _contents(other) != contents:  # a log is the same one again
                self._refuse("used other constants")
        for at, x in self.inputs.items():
            if (twin := stretch.inputs[at]) is not x and (x.requires_grad or _differ(x, twin)):
                self._refuse("read other tensors")
        pairs = [(y, stretch.outputs[at]) for at, y in self.outputs.items()]
        if any(_differ(*pair) for pair in pairs):
            self._refuse("gave other values")
        stretch.backward([(twin, y.grad) for y, twin in pairs if y.has_grad])
        for y, twin in pairs:
            if twin.has_grad:  # with the shares from inside the stretch
                y.grad = twin.grad
        stretch.release()

    def _run_again(self) -> Stretch:
        g: Any = self._graph()
        inputs, generator = self.inputs.values(), g.rng.bit_generator
        setting, flags = (g.training, generator.state), [x.requires_grad for x in inputs]
        try:
            g.training, generator.state = self._setting
            for x, flag in zip(inputs, self._flags, strict=True):  # one may have been frozen since
                x.requires_grad = flag
            call = trees.mapped(_own, self._call)  # in new containers too, as it may change them
            return _run(g, self._fn, *call)[1]
        finally:
            g.training, generator.state = setting
            for x, flag in zip(inputs, flags, strict=True):
                x.requires_grad = flag

    def _refuse(self, did: str) -> NoReturn:
        raise RuntimeError(
            f"checkpoint: the second run of {callers.name_of(self._fn)} {did} than the first, so "
            "gradients would be wrong. Pass it what changes, such as a loop's counter, as an "
            "argument, and draw random numbers from g.rng"
        )


def _reference(holder: object) -> Callable[[], object]:
    """One that keeps none of an op's saved values alive."""
    if type(holder).__weakrefoffset__:
        return weakref.ref(holder)
    items = trees.flatten(stretches.items_of(holder))[0]
    kept = None if any(isinstance(x, np.ndarray | Tensor) for x in items) else holder
    return lambda: kept


def _contents(holder: object) -> int:
    items = trees.flatten(stretches.items_of(holder))[0]
    arrays = [fingerprint(x) for x in items if type(x) is np.ndarray]
    return hash((*arrays, *stretches.settings(items, [])))


def _differ(a: Tensor, b: Tensor) -> bool:
    return fingerprint(a.array) != fingerprint(b.array)
