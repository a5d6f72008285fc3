"""Arrays as the page gets them: the numbers of a small one, and a heat map of a large one."""

from typing import NamedTuple

import numpy as np

from tape.kernels import Array
from tape.viewing.labels import largest_finite, norm, number

_MOST_NUMBERS = 64
_SHADES = 12  # on each side of zero. As letters, "a" is the lowest, "m" zero and "z" not finite


class Picture(NamedTuple):
    """An array as a matrix whose rows run along its last axis."""

    norm: str
    largest: str  # finite magnitude
    columns: int
    cells: str  # numbers with spaces between them, or one letter for each cell of a heat map
    block: tuple[int, int] | None  # the rows and columns that one cell of a heat map stands for


class Pictures:
    """The page's list of pictures. Equal ones are kept once."""

    def __init__(self, side: int) -> None:
        self.side = side  # of the largest heat map
        self.found: dict[Picture, int] = {}

    def add(self, values: Array) -> int:
        return self.found.setdefault(picture(np.asarray(values), self.side), len(self.found))


def picture(values: Array, side: int) -> Picture:
    matrix = values.reshape(-1, values.shape[-1]) if values.size > 1 else values.reshape(-1, 1)
    largest = largest_finite(matrix)
    summary = number(norm(values)), number(largest)
    if values.size <= _MOST_NUMBERS:
        numbers = " ".join(map(number, matrix.ravel().tolist()))
        return Picture(*summary, matrix.shape[1], numbers, None)

    # A cell shows the entry of its block that is furthest from zero, so no non-zero is lost.
    block = -(-matrix.shape[0] // side), -(-matrix.shape[1] // (2 * side))
    high = low = matrix
    for axis, length in enumerate(block):
        if length > 1:
            starts = np.arange(0, matrix.shape[axis], length)
            high = np.maximum.reduceat(high, starts, axis)
            low = np.minimum.reduceat(low, starts, axis)
    cells = np.where(high >= -low, high, low).astype(np.float64)
    shades = np.sign(cells) * np.maximum(1, np.ceil(np.abs(cells) / (largest or 1) * _SHADES))
    letters = np.where(np.isfinite(cells), shades + ord("m"), ord("z")).astype(np.uint8)
    return Picture(*summary, cells.shape[1], letters.tobytes().decode(), block)
