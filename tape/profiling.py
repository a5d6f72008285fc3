"""`tape.profile`: where one step's time and memory go, op by op."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from time import perf_counter
from typing import TypeVar

import numpy as np

from tape.core import Entry, Operand, Tape, Tensor, Watcher
from tape.graph import Graph
from tape.kernels import Array
from tape.viewing.columns import TextTable
from tape.viewing.labels import printable, waiting_products
from tape.viewing.restoring import restoring

__all__ = ["Cost", "Profile", "profile"]

T = TypeVar("T")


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

    def _table(self) -> TextTable:
        total = Cost(*map(sum, zip(*map(astuple, self.values()), strict=True)))
        seconds = total.forward + total.backward
        rows = [("op", "calls", "forward ms", "backward ms", "share", "bytes")]
        for name, cost in [*self.items(), ("total", total)]:
            times = f"{cost.forward * 1e3:.3f}", f"{cost.backward * 1e3:.3f}"
            share = f"{(cost.forward + cost.backward) / (seconds or 1):.0%}"
            rows.append((printable(name), f"{cost.calls:,}", *times, share, f"{cost.bytes:,}"))
        return TextTable(f"Profile: {seconds * 1e3:.3f} ms in ops", rows, "<>>>>>")


def profile(
    fn: Callable[..., object],
    *args: object,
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
        g = _TimedGraph(record=backward, training=training, rng=rng)
        g.watcher = g.stopwatch = _Stopwatch()
        with g:
            result = fn(g, *args)
        if backward:
            loss = result[0] if isinstance(result, tuple) and result else result
            if not isinstance(loss, Tensor):
                raise TypeError(
                    "profile: fn must return its loss, or a tuple that starts with it, and not "
                    f"{type(loss).__name__}; pass backward=False to time the forward pass alone"
                )
            g.stopwatch.time_backward(g, loss)
    return Profile(g.stopwatch.costs)


class _Stopwatch(Watcher):
    """Charges each moment inside an op to the innermost one, so that nothing counts twice."""

    def __init__(self) -> None:
        self.costs: defaultdict[str, Cost] = defaultdict(Cost)
        self.running: list[str] = []
        self._entries: list[Entry] = []  # with their own closures
        self._deferred_by: dict[Tensor, str] = {}  # the op whose products wait for a weight,
        self._deferred_work: dict[Tensor, int] = {}  # and how much work they are
        self._mark = perf_counter()

    def lap(self) -> float:
        """The seconds since the last lap."""
        start, self._mark = self._mark, perf_counter()
        return self._mark - start

    def call(
        self, function: Callable[..., T], g: Tape, args: Sequence[object], kwargs: dict[str, object]
    ) -> T:
        seconds = self.lap()
        if self.running:
            self.costs[self.running[-1]].forward += seconds
        self.costs[function.__name__].calls += 1
        self.running.append(function.__name__)
        try:
            return function(g, *args, **kwargs)
        finally:
            self.costs[self.running.pop()].forward += self.lap()

    def recorded(self, entry: Entry) -> Entry:
        self.costs[self.running[-1] if self.running else entry.name].forward += self.lap()
        cost = self.costs[entry.name]
        cost.calls += not self.running  # a user's op, which is not marked
        cost.bytes += sum(y.array.nbytes for y in entry.outputs)
        if any(y.requires_grad for y in entry.outputs):
            self._entries.append(entry)

        @functools.wraps(entry.backward)
        def timed(*dys: Array) -> None:
            self.lap()
            entry.backward(*dys)
            cost.backward += self.lap()
            for x in entry.inputs:
                self._deferred_work[x] = x.size * len(waiting_products(x))
                if self._deferred_work[x]:
                    self._deferred_by.setdefault(x, entry.name)

        self.lap()  # our own time is nobody's
        return entry._replace(backward=timed)

    def before_backward(self, tape: Tape, output: Tensor, dy: Array) -> None:
        raise RuntimeError("profile: fn must return its loss, and leave backward to the profiler")

    def time_backward(self, g: Tape, loss: Tensor) -> None:
        g.watcher = None
        with restoring(self._entries):
            g.backward(loss)
            seconds = self.lap()  # since the last closure, in which the waiting products were added
        total = sum(self._deferred_work.values()) or 1
        for x, name in self._deferred_by.items():
            self.costs[name].backward += seconds * self._deferred_work[x] / total


class _TimedGraph(Graph):
    stopwatch: _Stopwatch

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        if not self.stopwatch.running:  # the first thing that a user's op does
            self.stopwatch.lap()
        return super().operands(*values)
