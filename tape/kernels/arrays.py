"""What NumPy does for the plain tape, and the machine must do itself: copies, picks, reductions.

A reduction takes x (a, b, c) and reduces its middle axis into y (a, c).
"""

import numpy as np

from tape.kernels import Array, rows
from tape.kernels.jit import kernel


@kernel
def convert(x: Array, y: Array) -> None:
    for i in range(y.size):
        y[i] = x[i]


@kernel
def copy(x: Array, y: Array) -> None:
    """For four axes, with any strides."""
    for i in range(y.shape[0]):
        for j in range(y.shape[1]):
            for k in range(y.shape[2]):
                for m in range(y.shape[3]):
                    y[i, j, k, m] = x[i, j, k, m]


@kernel
def take(table: Array, ids: Array, y: Array) -> bool:
    """y = table[ids], unless an id is out of range."""
    for i in range(len(ids)):
        if not -len(table) <= ids[i] < len(table):
            return False
        convert(table[ids[i]], y[i])
    return True


@kernel
def add_at(table: Array, ids: Array, values: Array) -> bool:
    for i in range(len(ids)):
        if not -len(table) <= ids[i] < len(table):
            return False
        rows.add(values[i], table[ids[i]])
    return True


def add_many(table: Array, ids: Array, values: Array) -> None:
    """`add_at` from Python, for so many ids that float32 sums could drift."""
    rows.scatter_add(values, np.arange(len(table))[ids], table)


@kernel
def sum(x: Array, y: Array) -> None:
    """y is float64."""
    for i in range(len(x)):
        if x.shape[2] > 1:
            rows.fill(y[i], 0.0)
            rows.add_up(x[i], y[i])
        else:
            y[i, 0] = rows.total(x[i])


@kernel
def max(x: Array, y: Array) -> None:
    for i in range(len(x)):
        for k in range(x.shape[2]):
            top = x[i, 0, k]
            for j in range(1, x.shape[1]):
                value = x[i, j, k]
                top = value if (value > top) | (value != value) else top
            y[i, k] = top


@kernel
def argmax(x: Array, y: Array) -> None:
    """The first largest entry, or the first NaN."""
    for i in range(len(x)):
        for k in range(x.shape[2]):
            best = 0
            for j in range(1, x.shape[1]):
                if x[i, best, k] == x[i, best, k] and not x[i, j, k] <= x[i, best, k]:
                    best = j
            y[i, k] = best
