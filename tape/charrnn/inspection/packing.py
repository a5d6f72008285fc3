"""Arrays as text, rounded as far as the page's size demands. `data.js` reads them."""

import base64

import numpy as np
from numpy.typing import ArrayLike

from tape.charrnn.network import Floats

_MOST_BITS, _LEAST_BITS = 8, 4  # of a unit's value
_STEPS = 1024  # of a share, to each halving
_NOTHING = 0xFFFF


def plan(room: int, places: int, units: int, reach: int, expected: int) -> tuple[int, int]:
    """How many places fit in `room` characters, and the bits for a unit's value at each.

    Values are first rounded more coarsely, and only then is the text cut.
    """
    room = room * 3 // 4 - 9 * units  # bytes, but for each unit's range and last, part-filled byte
    besides = 16 + 8 * expected + 2 * reach
    for bits in range(_MOST_BITS, _LEAST_BITS - 1, -1):
        if (count := 8 * room // (8 * besides + bits * units)) >= places:
            return places, bits
    if count < 2:
        raise ValueError(f"a page of 10 MB cannot hold this model's {units:,} units and gates")
    return count, _LEAST_BITS


def text(values: ArrayLike, dtype: str) -> str:
    return base64.b64encode(np.asarray(values).astype(dtype).tobytes()).decode()


def shares(norms: Floats) -> dict[str, object]:
    """Each row's entries as shares of its sum, by their logarithms."""
    with np.errstate(divide="ignore", invalid="ignore"):
        codes = np.rint(-_STEPS * np.log2(norms / norms.sum(1, keepdims=True)))
    return {"steps": _STEPS, "nothing": _NOTHING, "codes": text(np.fmin(codes, _NOTHING), "<u2")}


def units(values: Floats, bits: int) -> dict[str, object]:
    """Each row as 2**bits even levels from its lowest value to its highest, in whole bytes."""
    lows, highs = values.min(1, keepdims=True), values.max(1, keepdims=True)
    spans = np.where(highs > lows, highs - lows, 1)
    levels = np.rint((values - lows) / spans * (2**bits - 1)).astype(np.uint8)
    digits = np.unpackbits(levels[..., None], axis=-1, count=bits, bitorder="little")
    packed = np.packbits(digits.reshape(len(values), -1), axis=-1, bitorder="little")
    ranges = {"lows": text(lows, "<f4"), "highs": text(highs, "<f4")}
    return {"bits": bits, **ranges, "levels": text(packed, "u1")}
