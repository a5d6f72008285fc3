"""Copying and adding up rows, the embedding scatter among them."""

import math
from typing import Any

import numpy as np

from tape.kernels import Array
from tape.kernels.jit import inlined, kernel
from tape.kernels.vector import entry, lanes, load, store

LONG = 4096  # terms. Added one by one in float32, more can drift by over 1e-4 of their sum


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
def _scatter_add(values: Array, ids: Array, table: Array) -> None:
    for i in range(len(ids)):
        add(values[i], table[ids[i]])


def scatter_add(values: Array, ids: Array, table: Array) -> None:
    """table[ids[i]] += values[i], for every i. If an id is frequent, the sums are in float64."""
    if len(ids) <= LONG or (counts := np.bincount(ids)).max() <= LONG:
        _scatter_add(values, ids, table)
        return
    used = np.flatnonzero(counts)
    sums = np.zeros((len(used), table.shape[1]))
    for start in range(0, len(ids), LONG):  # so that the wide copy stays small
        part = slice(start, start + LONG)
        _scatter_add(values[part].astype(float), used.searchsorted(ids[part]), sums)
    table[used] += sums


def _is_ids(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype.kind in "iu"


def add_at(x: Array, key: Any, values: Array) -> None:
    """`np.add.at` for values of the shape of x[key], in float64 if it may pick an entry often."""
    ids = key if type(key) is tuple else (key,)
    if x.flags.carray and x.dtype.kind == "f" and values.size and ids and all(map(_is_ids, ids)):
        leading = x.shape[: len(ids)]  # whole rows are picked
        rows = np.ravel(
            np.arange(math.prod(leading)).reshape(leading)[key] if len(ids) > 1 else key
        )
        if all_below(rows := rows.astype(np.intp), math.prod(leading)):
            values = np.ascontiguousarray(values, x.dtype).reshape(len(rows), -1)
            scatter_add(values, rows, x.reshape(-1, values.shape[1]))
            return
    picks = math.prod(map(np.size, key)) if isinstance(key, tuple) else np.size(key)
    if picks <= LONG or x.dtype != np.float32:
        np.add.at(x, key, values)
        return
    axes = [np.broadcast_to(axis, x.shape)[key] for axis in np.ix_(*map(np.arange, x.shape))]
    used, places = np.unique(np.ravel_multi_index(axes, x.shape), return_inverse=True)
    x.flat[used] += np.bincount(places.ravel(), values.ravel())
