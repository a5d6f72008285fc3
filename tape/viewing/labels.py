"""What every viewer says about a tensor: its label, its norm and its gradient so far."""

import math
from collections import Counter

import numpy as np

from tape.core import Tape, Tensor
from tape.kernels import Array

_LONGEST_NAME = 60
_JOINERS = {"\u200c", "\u200d", *map(chr, range(0xE0020, 0xE0080))}  # within emoji, flags and words


def printable(name: object) -> str:
    """A user's name on one line, and not too long."""
    text = str(name)
    return escaped(text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 3] + "...")


def escaped(text: object) -> str:
    """Text that can neither break a line nor steer the terminal."""
    return "".join(c if c.isprintable() or c in _JOINERS else ascii(c)[1:-1] for c in str(text))


def label_tensors(tape: Tape) -> dict[Tensor, str]:
    """A label for each tensor on the tape: its name, or else one that says what it is.

    `v3` is the result of entry 3, and `v3.1` the second of several. `p0` is a leaf that wants a
    gradient and `c0` a constant, but a constant number stands for itself.
    """
    labels: dict[Tensor, str] = {}
    seen: Counter[str] = Counter()
    unnamed: Counter[str] = Counter()

    def assign(x: Tensor, label: str) -> None:
        seen[label] += 1
        labels[x] = label if seen[label] == 1 else f"{label}#{seen[label]}"

    for position, entry in enumerate(tape):
        for x in entry.inputs:
            if x in labels:
                continue
            if x.name:
                assign(x, printable(x.name))
            elif is_number(x):
                labels[x] = number(x.item())
            else:
                kind = "p" if x.requires_grad else "c"
                assign(x, f"{kind}{unnamed[kind]}")
                unnamed[kind] += 1
        for slot, y in enumerate(entry.outputs):
            default = f"v{position}.{slot}" if len(entry.outputs) > 1 else f"v{position}"
            assign(y, printable(y.name or default))
    return labels


def is_number(x: Tensor) -> bool:
    """Whether `x` is a plain number, such as the 2 in `2 * x`."""
    return x.ndim == 0 and not x.requires_grad and not x.name


def kind_of_input(x: Tensor) -> str:
    """What a tensor is that no entry made."""
    return "leaf" if x.requires_grad else "constant"


def number(value: float) -> str:
    return f"{value + 0.0:.4g}"  # adding 0.0 turns −0 into 0


def counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}"


def norm(values: Array) -> float:
    """The Euclidean norm, scaled so that neither huge nor vanishing values are lost in squaring."""
    largest = float(np.abs(values).max(initial=0))
    if largest == 0 or not math.isfinite(largest):
        return largest
    with np.errstate(under="ignore"):
        return largest * math.sqrt(np.square(values.astype(np.float64) / largest).sum())


def gradient(x: Tensor) -> Array | None:
    """The gradient, or None if nothing has flowed in and nothing was written by hand."""
    return x.grad if x.has_grad else None
