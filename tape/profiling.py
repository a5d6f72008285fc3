"""`tape.profile`: where one step's time and memory go, op by op."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from tape.core import Entry, Operand, Tensor, Watcher, gradients, replay
from tape.graph import Graph
from tape.viewing.columns import Table
from tape.viewing.labels import printable
from tape.viewing.snapshot import restoring

__all__ = ["Cost", "Profile", "profile"]


@dataclass
class Cost:
    """One op's total: calls, seconds forward and backward, and the bytes of its results."""

    calls: int = 0
    forward: float = 0.0
    backward: float = 0.0
    bytes: int = 0


class Profile(dict[str, Cost]):
    """The `Cost` of each op by name, slowest first. It prints as a table."""

    def __init__(self, costs: Mapping[str, Cost]) -> None:
        super().__init__(sorted(costs.items(), key=lambda op: -op[1].forward - op[1].backward))

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def _table(self) -> Table:
        costs = self.values()
        total = Cost(
            sum(cost.calls for cost in costs),
            sum(cost.forward for cost in costs),
            sum(cost.backward for cost in costs),
            sum(cost.bytes for cost in costs),
        )
        seconds = total.forward + total.backward
        rows = [("op", "calls", "forward ms", "backward ms", "share", "bytes")]
        for name, cost in [*self.items(), ("total", total)]:
            times = f"{cost.forward * 1e3:.3f}", f"{cost.backward * 1e3:.3f}"
            share = f"{(cost.forward + cost.backward) / (seconds or 1):.0%}"
            rows.append((printable(name), f"{cost.calls:,}", *times, share, f"{cost.bytes:,}"))
        return Table(f"Profile: {seconds * 1e3:.3f} ms in ops", rows, "<>>>>>")


def profile(
    fn: Callable[..., Any],
    *args: Any,
    backward: bool = True,
    warmup: bool = True,
    training: bool | None = None,
    rng: np.random.Generator | None = None,
) -> Profile:
    """Time each op of `fn(g, *args)`, and of the backward pass from the loss that it returns.

    `fn` returns a scalar, or a tuple that starts with one; with `backward=False` it runs on a graph
    that does not record, and may return anything. `warmup` runs it once before, untimed, so that
    loading kernels does not count. Gradients are left as they were.

    >>> w = Tensor(np.ones((3, 3), np.float32))
    >>> costs = tape.profile(lambda g, x: g.sum(g.tanh(w @ g.tanh(w @ x))), [1, 2, 3])
    >>> costs["matmul"].calls, costs["matmul"].bytes
    (2, 24)
    """
    for _ in range(2 if warmup else 1):
        with _TimedGraph(record=backward, training=training, rng=rng) as g:
            result = fn(g, *args)
        if backward:
            loss = result[0] if isinstance(result, tuple) and result else result
            if not isinstance(loss, Tensor):
                raise TypeError(
                    "profile: fn must return its loss, or a tuple that starts with it, and not "
                    f"{type(loss).__name__}; pass backward=False to time the forward pass alone"
                )
            g.time_backward(loss)
    return Profile(g.stopwatch.costs)


class _Stopwatch(Watcher):
    """Charges each moment inside an op to the innermost one, so that nothing counts twice."""

    def __init__(self) -> None:
        self.costs: defaultdict[str, Cost] = defaultdict(Cost)
        self.running: list[str] = []
        self.mark = perf_counter()

    def charge(self, name: str | None) -> None:
        """Give the time since the mark to this op's forward pass, or to none."""
        now = perf_counter()
        if name is not None:
            self.costs[name].forward += now - self.mark
        self.mark = now

    def recorded(self, entry: Entry) -> Entry:
        if not self.running:  # a user's op, which is not marked
            self.charge(entry.name)
            self.costs[entry.name].calls += 1
        self.costs[entry.name].bytes += sum(y.data.nbytes for y in entry.outputs)
        return entry

    def call(self, function: Callable[..., Any], g: Any, args: Any, kwargs: Any) -> Any:
        self.costs[function.__name__].calls += 1
        self.charge(self.running[-1] if self.running else None)
        self.running.append(function.__name__)
        try:
            return function(g, *args, **kwargs)
        finally:
            self.charge(self.running.pop())

    def before_backward(self, tape: Any, output: Any, dy: Any) -> None:
        raise RuntimeError("profile: fn must return its loss, and leave backward to the profiler")


class _TimedGraph(Graph):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.watcher = self.stopwatch = _Stopwatch()

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        if not self.stopwatch.running:  # the first thing that a user's op does
            self.stopwatch.charge(None)
        return super().operands(*values)

    def time_backward(self, loss: Tensor) -> None:
        costs, self.watcher = self.stopwatch.costs, None
        pending: dict[Tensor, str] = {}  # the op whose product waits in each weight's gradient
        with restoring(self):
            self.start_backward(loss, None)
            for entry in reversed(list(self)):
                start = perf_counter()
                replay(entry.outputs, entry.backward)
                costs[entry.name].backward += perf_counter() - start
                for x in entry.inputs:
                    if x in gradients.waiting:
                        pending.setdefault(x, entry.name)
            for weight, name in pending.items():
                start = perf_counter()
                _ = weight.grad
                costs[name].backward += perf_counter() - start
