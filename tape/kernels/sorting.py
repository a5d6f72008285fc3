"""A stable merge sort of each row of a matrix, which puts NaN last, as NumPy does."""

from tape.kernels import Array
from tape.kernels.jit import inlined, kernel


@inlined
def _merge(x: Array, runs: Array, merged: Array, start: int, middle: int, end: int) -> None:
    """Two neighbouring runs of ids, each in the order of its entries of x, become one."""
    left, right = start, middle
    for at in range(start, end):
        takes_right = left == middle
        if left < middle and right < end:
            a, b = x[runs[left]], x[runs[right]]
            takes_right = b < a or (a != a and b == b)
        merged[at] = runs[right if takes_right else left]
        left, right = left + (not takes_right), right + takes_right


@kernel
def argsort(x: Array, ids: Array, scratch: Array) -> None:
    """All have one shape. Each row of `ids` gets the places of x's entries, from the least."""
    n = x.shape[1]
    for row in range(len(x)):
        values, runs, merged, width = x[row], ids[row], scratch[row], 1
        for i in range(n):
            runs[i] = i
        while width < n:
            for start in range(0, n, 2 * width):
                _merge(
                    values, runs, merged, start, min(start + width, n), min(start + 2 * width, n)
                )
            for i in range(n):
                runs[i] = merged[i]
            width *= 2
