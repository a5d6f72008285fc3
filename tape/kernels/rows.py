"""Copying and adding up rows, the embedding scatter among them."""

from tape.kernels import Array
from tape.kernels.jit import inlined, kernel
from tape.kernels.vector import lanes, load, store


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


@kernel
def scatter_add(values: Array, ids: Array, table: Array) -> None:
    """table[ids[i]] += values[i], for every i: a repeated id gets each of its rows."""
    for i in range(len(ids)):
        add(values[i], table[ids[i]])
