"""y[t] = a[t]·y[t−1] + b[t] down some columns of matrices.

What is carried from row to row is float64, so that a long scan does not drift. What would be a
denormal number becomes 0.
"""

from tape.kernels import Array
from tape.kernels.jit import inlined, kernel
from tape.kernels.vector import by_dtype


@inlined
def _flushed(value: float, like: Array) -> float:
    return 0.0 if abs(value) < by_dtype(like, 1.2e-38, 2.3e-308) else value


@kernel
def scan(a: Array, b: Array, reverse: int, carry: Array, y: Array, first: int, last: int) -> None:
    """`carry` is what comes before the first step. y gets that too, and so has one more row."""
    h, T = carry[first:last], len(a)
    row = y[T * reverse, first:last]
    for j in range(len(h)):
        row[j] = h[j]
    for step in range(T):
        t = T - 1 - step if reverse else step
        gates, inputs, row = a[t, first:last], b[t, first:last], y[t + 1 - reverse, first:last]
        for j in range(len(h)):
            row[j] = h[j] = _flushed(gates[j] * h[j] + inputs[j], y)
