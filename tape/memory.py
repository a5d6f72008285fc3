"""`memory_report`: what a module needs for inference and for training, layer by layer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tape import optim
from tape.core import Tensor, gradients
from tape.nn.members import members
from tape.nn.metering import Meter
from tape.nn.module import Module
from tape.ops import checks
from tape.sparse import SparseTensor
from tape.viewing.columns import Table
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
    module: Module, *inputs: Any, batch_size: int | None = None, dtype: DTypeLike | None = None,
    optimizer: Any = "adam", show: bool = True,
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

    meter = Meter(module, optimizer if isinstance(optimizer, optim.Optimizer) else None)
    if dtype is not None:
        meter.module.astype(dtype)
    if meter.optimizer is None and optimizer is not None:
        meter.optimizer = _optimizer(optimizer, meter.module)
    dtypes = sorted({p.dtype for p in meter.module.parameters()} or [np.dtype(dtype or np.float32)])

    def measure(batch: int) -> list[dict[str, Usage]]:
        examples = [_example(x, batch, dtypes[-1]) for x in inputs]
        return [_measure(meter, examples, training) for training in (True, False)]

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
    method = "no optimizer" if meter.optimizer is None else type(meter.optimizer).__name__
    title = f"{type(module).__name__} on {', '.join(map(str, shapes))}, {dtypes[-1]}, {method}"
    title += f" (scaled up from a batch of {size})" * (size < wanted)
    report = MemoryReport(title, tables[0].pop(_TOTAL), tables[1].pop(_TOTAL), *tables)
    if show:
        print(report)
    return report


def _optimizer(choice: Any, module: Module) -> Any:
    if isinstance(choice, str):
        kinds = [kind for kind in vars(optim).values() if isinstance(kind, type)]
        known = {k.__name__.lower(): k for k in kinds if optim.Optimizer in k.__mro__[1:]}
        if choice.lower() not in known:
            names = ", ".join(sorted(known))
            raise ValueError(f"memory_report: the optimizer must be one of {names}, not {choice!r}")
        choice = known[choice.lower()]
    if not callable(choice):
        raise TypeError(f"memory_report: {choice!r} is not an optimizer, nor the name of one")
    if not any(p.requires_grad for p in module.parameters()):
        return None
    return choice(module, lr=1e-6) if isinstance(choice, type) else choice(module)


def _is_shape(x: Any) -> bool:
    sizes = isinstance(x, tuple) and all(n is None or isinstance(n, int | np.integer) for n in x)
    return sizes and bool(x)


def _filled(shape: tuple[Any, ...], batch: int) -> tuple[int, ...]:
    sizes = [batch if size is None else size for size in shape]
    return tuple(checks.whole_number("memory_report", "each size", size, 1) for size in sizes)


def _example(x: Any, batch: int, dtype: np.dtype[Any]) -> Any:
    """Ones for a shape: integers as wide as `dtype`, which serve as features and as ids."""
    if _is_shape(x):
        return np.ones(_filled(x, batch), f"i{dtype.itemsize}")
    return x.data if isinstance(x, Tensor) else x


def _measure(meter: Meter, inputs: list[Any], training: bool) -> dict[str, Usage]:
    """A row for each layer, for what no layer holds, and for the total."""
    peak = meter.peak(inputs, training)
    moments = _moments(meter.optimizer) if training else Counter()
    given = sum(getattr(x, "nbytes", 0) for x in inputs)
    rows = {_INPUT: Usage(activations=given)}
    counted: set[Tensor] = set()
    for path, layer in meter.layers.items():
        own = {x for _, x in members(layer, nested=False) if isinstance(x, Tensor)} - counted
        counted |= own
        results = (meter.recorded if training else meter.returned)[path]
        usage = Usage(
            parameters=sum(x.data.nbytes for x in own),
            gradients=sum(x.data.nbytes for x in own if training and _has_dense_gradient(x)),
            optimizer_state=sum(moments[x] for x in own),
            activations=results,
            activation_gradients=meter.gradients[path],
            working=max((meter.kept if training else meter.rise)[path] - results, 0),
        )
        rows[f"{path} ({type(layer).__name__})" if path else type(layer).__name__] = usage
    total = _sum(rows.values())
    if not training:
        results = min(max(meter.returned.values(), default=0), peak)
        total = total._replace(activations=given + results, working=peak - results)
        return rows | {_TOTAL: total}
    held = total.activations - given + total.activation_gradients + total.working
    rows[_TEMPORARIES] = Usage(working=max(peak - held, 0))
    return rows | {_TOTAL: _sum(rows.values())}


def _has_dense_gradient(x: Tensor) -> bool:
    """A sparse gradient's rows come and go within a step, and so count as temporaries."""
    return gradients.stored(x) is not None and not isinstance(x, SparseTensor)


def _moments(optimizer: Any) -> Counter[Tensor]:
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
    return Table("", lines, "<>" + ">" * len(shown)).text()


def _size(count: int) -> str:
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if count >= 1000**power:
            return f"{count / 1000**power:.1f} {unit}"
    return f"{count} B" if count else "-"
