"""Copying and adding up rows, the embedding scatter among them."""

from tape.kernels import Array
from tape.kernels.jit import inlined, kernel
from tape.kernels.vector import entry, lanes, load, store


@inlined
def fill(target: Array, value: float) -> None:
    for i in range(0, target.size, lanes(target)):
        store(target, i, value)


@inlined
def copy(source: Array, target: Array) -> None:
    for i in range(0, target.size, lanes(target)):
        store(target, i, load(source, i))


@inlined
def add(source: Array, target: Array) -> None:
    for i in range(0, target.size, lanes(target)):
        store(target, i, load(target, i) + load(source, i))


@inlined
def total(x: Array) -> float:
    """The sum in float64. Four sums at a time keep the adder busy."""
    a = b = c = d = 0.0
    whole = x.size - x.size % 4
    for i in range(0, whole, 4):
        a, b, c, d = a + entry(x, i), b + entry(x, i + 1), c + entry(x, i + 2), d + entry(x, i + 3)
    for i in range(whole, x.size):
        a += entry(x, i)
    return (a + b) + (c + d)


@kernel
def all_below(ids: Array, count: int) -> bool:
    """Whether every id is in range(count). NumPy's `min` and `max` take ten times as long."""
    wrong = 0
    for i in range(len(ids)):
        wrong += (ids[i] < 0) | (ids[i] >= count)
    return wrong == 0


@kernel
def add_up(values: Array, totals: Array) -> None:
    """Add each row of `values` to `totals`, which may be of a wider dtype."""
    for i in range(len(values)):
        row = values[i]
        for j in range(len(totals)):
            totals[j] += row[j]


@kernel
def scatter_add(values: Array, ids: Array, table: Array) -> None:
    """table[ids[i]] += values[i], for every i: a repeated id gets each of its rows."""
    for i in range(len(ids)):
        add(values[i], table[ids[i]])
