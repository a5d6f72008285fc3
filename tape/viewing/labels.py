"""What every viewer says about a tensor: its label, its norm and its gradient so far."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tape.core import Entry, Tensor, gradients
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


def label_tensors(
    entries: Iterable[Entry], names: Mapping[Tensor, str] = {}, constant: str = "c"
) -> dict[Tensor, str]:
    """A label for each tensor, in order: from `names`, its own name, or one that says what it is.

    `v3` is the result of entry 3, and `v3.1` the second of several. `p0` is a leaf that wants a
    gradient and `c0` a constant, but a constant number stands for itself.
    """
    labels: dict[Tensor, str] = {}
    seen: Counter[str] = Counter()
    unnamed: Counter[str] = Counter()
    for position, entry in enumerate(entries):
        results = result_names(entry, f"v{position}")
        for x in (*entry.inputs, *entry.outputs):
            if x in labels:
                continue
            name = names.get(x) or printable(x.name or results.get(x, ""))
            if not name and not is_number(x):
                kind = "p" if x.requires_grad else constant
                name = f"{kind}{unnamed[kind]}"
                unnamed[kind] += 1
            labels[x] = number(x.item()) if is_number(x) else distinct(name, seen)
    return labels


def result_names(entry: Entry, stem: str) -> dict[Tensor, str]:
    """`stem` for an entry's one result, or `stem.0`, `stem.1` and so on for several."""
    several = len(entry.outputs) > 1
    return {y: f"{stem}.{slot}" if several else stem for slot, y in enumerate(entry.outputs)}


def distinct(name: str, seen: Counter[str]) -> str:
    """The name itself the first time, and then `name#2`, `name#3` and so on."""
    seen[name] += 1
    return name if seen[name] == 1 else f"{name}#{seen[name]}"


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


def largest(values: Array) -> float:
    """The largest magnitude, or NaN if there is one."""
    return float(np.abs(values).max(initial=0))


def largest_finite(values: Array) -> float:
    return largest(values[np.isfinite(values)])


def norm(values: Array) -> float:
    """The Euclidean norm, scaled so that neither huge nor vanishing values are lost in squaring."""
    scale = largest(values)
    if scale == 0 or not math.isfinite(scale):
        return scale
    with np.errstate(under="ignore"):
        return scale * math.sqrt(np.square(values.astype(np.float64) / scale).sum())


def gradient(x: Tensor) -> Array | None:
    """The gradient, or None if nothing has flowed in and nothing was written by hand."""
    return x.grad if x.has_grad else None


def waiting_products(x: Tensor) -> Sequence[tuple[Array, Array]]:
    """The factors of the products that are put off until the gradient is read, oldest first."""
    return gradients.waiting[x].products if x in gradients.waiting else ()
