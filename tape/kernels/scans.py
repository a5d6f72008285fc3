"""y[t] = a[t]·y[t−1] + b[t] down some columns of matrices, and its gradients.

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
def forward(a: Array, b: Array, carry: Array, y: Array, first: int, last: int) -> None:
    """`carry` comes as y[−1]."""
    h = carry[first:last]
    for t in range(len(y)):
        gates, inputs, row = a[t, first:last], b[t, first:last], y[t, first:last]
        for j in range(len(h)):
            row[j] = h[j] = _flushed(gates[j] * h[j] + inputs[j], y)


@kernel
def backward(
    a: Array, start: Array, y: Array, dy: Array, carry: Array, da: Array, db: Array,
    first: int, last: int,
) -> None:  # fmt: skip
    """`start` is y[−1]. `carry` comes as zeros, and leaves as its gradient."""
    dh = carry[first:last]
    for t in range(len(y) - 1, -1, -1):
        before = y[t - 1, first:last] if t else start[0, first:last]
        gates, arriving = a[t, first:last], dy[t, first:last]
        dgates, dinputs = da[t, first:last], db[t, first:last]
        for j in range(len(dh)):
            d = _flushed(dh[j] + arriving[j], y)
            dgates[j], dinputs[j], dh[j] = d * before[j], d, d * gates[j]
