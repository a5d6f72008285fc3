"""Watching the allocator while a module runs, to see which of its layers takes what.

Nothing here knows what an op keeps for its backward pass. So the figures stay true for a user's
op, and when a kernel's workspaces change.
"""

import contextlib
import copy
import functools
import tracemalloc
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tape import trees
from tape.core import Tensor
from tape.graph import Graph
from tape.kernels import workspace
from tape.nn.members import members
from tape.nn.module import Module


class Meter:
    """Runs a copy of a module. Its counts are bytes by layer, for the last run.

    A layer is counted for its own ops, and not for those of the layers that it calls.
    """

    def __init__(self, module: Module, optimizer: Any) -> None:
        self.module, self.optimizer = _copies(module, optimizer)
        self.layers: dict[str, Module] = {"": self.module}  # by path, each once
        seen = {id(self.module)}
        for path, part in members(self.module):
            if isinstance(part, Module) and id(part) not in seen:
                seen.add(id(part))
                self.layers[path] = part
        for path, layer in self.layers.items():
            if hasattr(layer, "forward"):
                layer.forward = functools.partial(self._call, path, layer.forward)

    def _reset(self, g: Graph) -> None:
        self._graph = g  # a layer may be given another, inside `tape.grad`
        self.kept: Counter[str] = Counter()  # still allocated when the layer has returned
        self.rise: Counter[str] = Counter()  # the most that was in use above its starting level
        self.returned: Counter[str] = Counter()  # its largest result
        self.recorded: Counter[str] = Counter()  # its results on the tape,
        self.gradients: Counter[str] = Counter()  # and their gradients
        self._level = self._peak = tracemalloc.get_traced_memory()[0]
        self._calls = [("", self._level)]  # who is running, and from what level
        self._owners: list[str] = []  # of each entry on the tape

    def peak(self, inputs: list[Any], training: bool) -> int:
        """The most that a run adds to the parameters, their gradients and the optimizer's state."""
        self._run(inputs, training)  # compiles the kernels, and makes the parameters' gradients
        with _tracing():
            start = tracemalloc.get_traced_memory()[0]
            self._run(inputs, training)
            kept, rise = self.kept, self.rise  # a later run finds its workspaces in the pool,
            self._run(inputs, training)  # but has the peak of every run after it
            self.kept, self.rise = kept, rise
            return max(self._peak, tracemalloc.get_traced_memory()[1]) - start

    def _run(self, inputs: list[Any], training: bool) -> None:
        self._reset(g := Graph(record=training, rng=np.random.default_rng(0)))
        tracemalloc.reset_peak()
        with np.errstate(all="ignore"), g:
            outputs = [y for y in _tensors(self.module(g, *inputs)) if y.requires_grad]
            if outputs:
                _backward(g, outputs, set(self.module.parameters()))
        for path, entry in zip(self._owners, g, strict=False):
            self.recorded[path] += sum(y.data.nbytes for y in entry.outputs)
            self.gradients[path] += sum(y.data.nbytes for y in entry.outputs if y.has_grad)
        if training and self.optimizer is not None:
            self.optimizer.step()
        del self._graph  # so that the next run starts without its results

    def _call(self, path: str, forward: Any, g: Graph, /, *args: Any, **kwargs: Any) -> Any:
        self._charge()
        self._calls.append((path, self._level))
        result = forward(g, *args, **kwargs)
        self._charge()
        self._calls.pop()
        size = sum(y.size * y.dtype.itemsize for y in set(_tensors(result)))  # y may be traced
        self.returned[path] = max(self.returned[path], size)
        return result

    def _charge(self) -> None:
        """Put what has happened since the last time down to the layer that is running."""
        (path, start), (level, peak) = self._calls[-1], tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        self.kept[path] += level - self._level
        self.rise[path] = max(self.rise[path], peak - start)
        self._level, self._peak = level, max(self._peak, peak)
        self._owners += [path] * (len(self._graph) - len(self._owners))


def _backward(g: Graph, outputs: list[Tensor], own: set[Tensor]) -> None:
    """From the sum of the outputs. Leaves that are not our copies get no gradient."""
    loss = functools.reduce(g.add, [g.sum(y) for y in outputs])
    leaves = {x for entry in g for x in entry.inputs if x.is_leaf and x.requires_grad}
    try:
        for x in leaves - own:
            x.requires_grad = False
        g.backward(loss)
    finally:
        for x in leaves - own:
            x.requires_grad = True


def _tensors(value: Any) -> list[Tensor]:
    return [x for x in trees.flatten(value)[0] if isinstance(x, Tensor)]


def _copies(module: Module, optimizer: Any) -> tuple[Module, Any]:
    """Deep copies, which share only attributes that cannot be copied, such as an open file."""
    with contextlib.suppress(TypeError):
        return copy.deepcopy((module, optimizer))
    shared = {}
    for layer in [module, *[part for _, part in members(module) if isinstance(part, Module)]]:
        for value in vars(layer).values():
            if not isinstance(value, Module | Tensor | list | tuple | dict):
                shared[id(value)] = value
    return copy.deepcopy((module, optimizer), shared)


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Trace allocations, from an empty pool of workspaces. Someone else's trace goes on after."""
    ours = not tracemalloc.is_tracing()
    workspace.release()
    if ours:
        tracemalloc.start()
    try:
        yield
    finally:
        if ours:
            tracemalloc.stop()
        workspace.release()
