"""`memory_report`: what a module needs for inference and for training, layer by layer.

It watches the allocator while the module runs, and knows nothing of what an op keeps for its
backward pass. So the figures stay true for a user's op, and when a kernel's workspaces change.
"""

import contextlib
import copy
import functools
import tracemalloc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from tape import optim, trees
from tape.core import Tensor, gradients
from tape.graph import Graph
from tape.kernels import workspace
from tape.nn.module import Module
from tape.ops import checks
from tape.optim import Optimizer
from tape.sparse import SparseTensor
from tape.state.members import members
from tape.viewing.columns import TextTable
from tape.viewing.labels import escaped

__all__ = ["MemoryReport", "Usage", "memory_report"]

_INPUT, _TEMPORARIES, _TOTAL = "(input)", "(temporaries)", "(total)"
_ENOUGH = 1 << 24  # bytes of activations, beside which fixed costs no longer blur the growth


class Usage(NamedTuple):
    """Bytes, by what they hold."""

    parameters: int = 0
    gradients: int = 0
    optimizer_state: int = 0
    activations: int = 0
    activation_gradients: int = 0
    working: int = 0

    @property
    def total(self) -> int:
        return sum(self)


@dataclass(frozen=True, repr=False)
class MemoryReport:
    """The two totals, and the rows behind them by layer. `str` gives the tables."""

    title: str
    training: Usage
    inference: Usage
    training_layers: dict[str, Usage]
    inference_layers: dict[str, Usage]

    def __str__(self) -> str:
        training = _table("Training", self.training_layers, self.training, range(6))
        inference = _table("Inference", self.inference_layers, self.inference, (0, 3, 5))
        note = "In inference the layers take turns, so the total is their peak and not their sum."
        return "\n\n".join([self.title, training, inference, note])

    def __repr__(self) -> str:
        training, inference = _size(self.training.total), _size(self.inference.total)
        return f"<MemoryReport: {training} to train, {inference} for inference>"


def memory_report(
    module: Module, *inputs: object, batch_size: int | None = None, dtype: DTypeLike | None = None,
    optimizer: str | Optimizer | Callable[..., Optimizer] | None = "adam", show: bool = True,
) -> MemoryReport:  # fmt: skip
    """Print and return the memory that `module(g, *inputs)` needs, measured on a copy of it.

    An input is an example, or a shape (a tuple), which stands for an array of ones. Put None for
    a shape's batch axis and give `batch_size`, to measure small batches and scale up to one that
    may not fit. `optimizer` is a name, a class, an instance, a function of the module, or None.

    >>> report = tape.memory_report(tape.nn.Linear(100, 10), (32, 100), show=False)
    >>> report.training.parameters, report.training.optimizer_state
    (4040, 8080)
    """
    if not isinstance(module, Module):
        raise TypeError(f"memory_report: takes a Module, not {type(module).__name__}")
    if any(_is_shape(x) and None in x for x in inputs) != (batch_size is not None):
        raise ValueError("memory_report: None in a shape and batch_size= go together")
    if not inputs:
        raise TypeError("memory_report: give the input's shape, as in memory_report(m, (32, 100))")
    wanted = 1 if batch_size is None else batch_size
    wanted = checks.whole_number("memory_report", "batch_size", wanted, least=1)

    model, stepper = _copies(module, optimizer if isinstance(optimizer, Optimizer) else None)
    if dtype is not None:
        model.astype(dtype)
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        stepper = _new_optimizer(optimizer, model)
    widest = max([p.dtype for p in model.parameters()] or [np.dtype(dtype or np.float32)])
    meter = _Meter(model, stepper)

    def measure(batch: int) -> list[dict[str, Usage]]:
        examples = [_example(x, batch, widest.itemsize) for x in inputs]
        return [meter.rows(examples, training) for training in (True, False)]

    size = min(wanted, 2)
    tables = measure(size)
    while size < wanted:
        before, smaller, size = size, tables, min(4 * size, wanted)
        tables = measure(size)
        if tables[0][_TOTAL].activations >= _ENOUGH:
            reach = (wanted - size) / (size - before)
            tables = [_extended(*pair, reach) for pair in zip(smaller, tables, strict=True)]
            break

    shapes = [_filled(x, wanted) if _is_shape(x) else getattr(x, "shape", "...") for x in inputs]
    method = "no optimizer" if stepper is None else type(stepper).__name__
    title = f"{type(module).__name__} on {', '.join(map(str, shapes))}, {widest}, {method}"
    title += f" (scaled up from a batch of {size})" * (size < wanted)
    report = MemoryReport(title, tables[0].pop(_TOTAL), tables[1].pop(_TOTAL), *tables)
    if show:
        print(report)
    return report


def _copies(module: Module, optimizer: Optimizer | None) -> tuple[Module, Optimizer | None]:
    """Deep copies, which share only attributes that cannot be copied, such as an open file."""
    with contextlib.suppress(TypeError):
        return copy.deepcopy((module, optimizer))
    values = [x for layer in _layers(module).values() for x in vars(layer).values()]
    shared = {id(x): x for x in values if not isinstance(x, Module | Tensor | list | tuple | dict)}
    return copy.deepcopy((module, optimizer), shared)


def _layers(module: Module) -> dict[str, Module]:
    """The module and those in it, each once, by path."""
    first: dict[int, tuple[str, Module]] = {}
    for path, part in [("", module), *members(module)]:
        if isinstance(part, Module):
            first.setdefault(id(part), (path, part))
    return dict(first.values())


def _new_optimizer(choice: str | Callable[..., Optimizer], module: Module) -> Optimizer | None:
    if isinstance(choice, str):
        kinds = [kind for kind in vars(optim).values() if isinstance(kind, type)]
        known = {kind.__name__.lower(): kind for kind in kinds if Optimizer in kind.__mro__[1:]}
        if choice.lower() not in known:
            names = ", ".join(sorted(known))
            raise ValueError(f"memory_report: the optimizer must be one of {names}, not {choice!r}")
        choice = known[choice.lower()]
    if not callable(choice):
        raise TypeError(f"memory_report: {choice!r} is not an optimizer, nor the name of one")
    if not any(p.requires_grad for p in module.parameters()):
        return None
    make: Callable[..., Optimizer] = choice
    return make(module, lr=1e-6) if isinstance(choice, type) else make(module)


def _is_shape(x: object) -> TypeGuard[tuple[int | None, ...]]:
    sizes = isinstance(x, tuple) and all(n is None or isinstance(n, int | np.integer) for n in x)
    return sizes and bool(x)


def _filled(shape: tuple[int | None, ...], batch: int) -> tuple[int, ...]:
    sizes = [batch if size is None else size for size in shape]
    return tuple(checks.whole_number("memory_report", "each size", size, 1) for size in sizes)


def _example(x: object, batch: int, itemsize: int) -> object:
    """Ones for a shape: integers as wide as the weights, which serve as features and as ids."""
    if _is_shape(x):
        return np.ones(_filled(x, batch), f"i{itemsize}")
    return x.data if isinstance(x, Tensor) else x


@dataclass
class _Tally:
    """The bytes that a layer's own ops take in one run, without those of the layers it calls."""

    kept: int = 0  # still allocated when the layer has returned
    rise: int = 0  # the most that was in use above its starting level
    returned: int = 0  # its largest result
    recorded: int = 0  # its results on the tape,
    gradients: int = 0  # and their gradients


class _Meter:
    """Runs a module, which must be a copy, and puts each allocation down to one of its layers."""

    def __init__(self, module: Module, optimizer: Optimizer | None) -> None:
        self.module, self.optimizer, self.layers = module, optimizer, _layers(module)
        for path, layer in self.layers.items():
            if hasattr(layer, "forward"):
                layer.forward = functools.partial(self._call, path, layer.forward)

    def rows(self, inputs: Sequence[object], training: bool) -> dict[str, Usage]:
        """A row for each layer, for what no layer holds, and for the total."""
        self._run(inputs, training)  # compiles the kernels, and makes the parameters' gradients
        with _tracing():
            start = tracemalloc.get_traced_memory()[0]
            tallies = self._run(inputs, training)  # a later run finds its workspaces in the pool,
            self._run(inputs, training)  # but has the peak of every run after it
            peak = max(self._peak, tracemalloc.get_traced_memory()[1]) - start

        moments = _moments(self.optimizer if training else None)
        given = sum(getattr(x, "nbytes", 0) for x in inputs)
        rows = {_INPUT: Usage(activations=given)}
        counted: set[Tensor] = set()
        for path, layer in self.layers.items():
            own = {x for _, x in members(layer, nested=False) if isinstance(x, Tensor)} - counted
            counted |= own
            tally, kind = tallies[path], type(layer).__name__
            results = tally.recorded if training else tally.returned
            rows[f"{path} ({kind})" if path else kind] = Usage(
                parameters=_bytes(own),
                gradients=_bytes(filter(_has_dense_gradient, own)) if training else 0,
                optimizer_state=sum(moments[x] for x in own),
                activations=results,
                activation_gradients=tally.gradients,
                working=max((tally.kept if training else tally.rise) - results, 0),
            )
        total = _sum(rows.values())
        if not training:
            results = min(max(tally.returned for tally in tallies.values()), peak)
            total = total._replace(activations=given + results, working=peak - results)
            return rows | {_TOTAL: total}
        held = total.activations - given + total.activation_gradients + total.working
        rows[_TEMPORARIES] = Usage(working=max(peak - held, 0))
        return rows | {_TOTAL: _sum(rows.values())}

    def _run(self, inputs: Sequence[object], training: bool) -> dict[str, _Tally]:
        # A layer may be given another graph, inside `tape.grad`, whose entries land on this one.
        self._graph = g = Graph(record=training, rng=np.random.default_rng(0))
        self._tallies: dict[str, _Tally] = defaultdict(_Tally)
        self._level = self._peak = tracemalloc.get_traced_memory()[0]
        self._calls = [("", self._level)]  # who is running, and from what level
        self._owners: list[_Tally] = []  # of each entry on the tape
        tracemalloc.reset_peak()
        with np.errstate(all="ignore"), g:
            outputs = [y for y in _tensors(self.module(g, *inputs)) if y.requires_grad]
            if outputs:
                _backward(g, outputs, set(self.module.parameters()))
        for tally, entry in zip(self._owners, g, strict=False):
            tally.recorded += _bytes(entry.outputs)
            tally.gradients += _bytes(y for y in entry.outputs if y.has_grad)
        if training and self.optimizer is not None:
            self.optimizer.step()
        del self._graph  # so that the next run starts without its results
        return self._tallies

    def _call(
        self, path: str, forward: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        self._charge()
        self._calls.append((path, self._level))
        result = forward(*args, **kwargs)
        self._charge()
        self._calls.pop()
        tally = self._tallies[path]
        tally.returned = max(tally.returned, _bytes(set(_tensors(result))))
        return result

    def _charge(self) -> None:
        """Put what has happened since the last time down to the layer that is running."""
        (path, start), (level, peak) = self._calls[-1], tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        tally = self._tallies[path]
        tally.kept += level - self._level
        tally.rise = max(tally.rise, peak - start)
        self._level, self._peak = level, max(self._peak, peak)
        self._owners += [tally] * (len(self._graph) - len(self._owners))


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Trace allocations, from an empty pool of workspaces. Someone else's trace goes on after."""
    with contextlib.ExitStack() as cleanup:
        workspace.release()
        cleanup.callback(workspace.release)
        if not tracemalloc.is_tracing():
            tracemalloc.start()
            cleanup.callback(tracemalloc.stop)
        yield


def _backward(g: Graph, outputs: list[Tensor], own: set[Tensor]) -> None:
    """From the sum of the outputs. Leaves that are not our copies get no gradient."""
    loss = functools.reduce(g.add, [g.sum(y) for y in outputs])
    others = {x for entry in g for x in entry.inputs if x.is_leaf and x.requires_grad} - own
    try:
        for x in others:
            x.requires_grad = False
        g.backward(loss)
    finally:
        for x in others:
            x.requires_grad = True


def _tensors(value: object) -> list[Tensor]:
    return [x for x in trees.flatten(value)[0] if isinstance(x, Tensor)]


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(x.size * x.dtype.itemsize for x in tensors)  # a traced one has no array to ask


def _has_dense_gradient(x: Tensor) -> bool:
    """A sparse gradient's rows come and go within a step, and so count as temporaries."""
    return gradients.stored(x) is not None and not isinstance(x, SparseTensor)


def _moments(optimizer: Optimizer | None) -> Counter[Tensor]:
    """The bytes of state for each tensor, which `state_dict` names as "position.moment"."""
    sizes: Counter[Tensor] = Counter()
    if optimizer is not None:
        tensors = optimizer.parameters()
        for key, array in optimizer.state_dict().items():
            if (position := key.partition(".")[0]).isdecimal():
                sizes[tensors[int(position)]] += array.nbytes
    return sizes


def _sum(rows: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*rows, strict=True)))


def _extended(small: dict[str, Usage], large: dict[str, Usage], reach: float) -> dict[str, Usage]:
    """Each figure continued in a straight line, `reach` times as far as from small to large."""
    return {
        name: Usage(*[max(round(b + reach * (b - a)), b) for a, b in zip(before, row, strict=True)])
        for (name, row), before in zip(large.items(), small.values(), strict=True)
    }


def _table(heading: str, rows: dict[str, Usage], total: Usage, columns: Iterable[int]) -> str:
    titles = "parameters", "gradients", "optimizer", "activations", "their grads", "working"
    shown = list(columns)
    lines = [[heading, *[titles[column] for column in shown], "total"]]
    for name, usage in [*rows.items(), ("total", total)]:
        sizes = [usage[column] for column in shown] + [usage.total]
        lines.append([escaped(name), *map(_size, sizes)])
    return TextTable("", lines, "<>" + ">" * len(shown)).text()


def _size(count: int) -> str:
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if count >= 1000**power:
            return f"{count / 1000**power:.1f} {unit}"
    return f"{count} B" if count else "-"
