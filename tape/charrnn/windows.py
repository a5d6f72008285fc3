"""Cutting a text into batches. Each column is a lane, which reads on through the text."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tape.charrnn.text import Ids

_MOST_LANES = 32
_LEAST_LANE = 2048  # characters
_RUN_UP = 128  # characters that a lane reads unscored, to learn where it is
_MOST_STEPS, MOST_LOGITS = 50, 1 << 22  # in a window that is scored


def training_window(ids: Ids, step: int, batch_size: int, seq_length: int) -> tuple[Ids, Ids]:
    """The inputs and targets (T, B) of a step. Lanes start evenly spaced, and go round the text.

    >>> training_window(np.arange(7), step=1, batch_size=1, seq_length=3)[1].ravel().tolist()
    [4, 5, 6]
    """
    pairs = len(ids) - 1
    starts = np.arange(batch_size, dtype=np.int64) * pairs // batch_size
    places = (starts + step * seq_length + np.arange(seq_length)[:, None]) % pairs
    return ids[places], ids[places + 1]


def scoring_windows(
    ids: Ids, id_of: Ids, start: int, most: int | None = None, classes: int = 1
) -> Iterator[tuple[Ids, Ids, NDArray[np.bool_]]]:
    """Inputs and targets (T, B), translated by `id_of`, and which of the targets count.

    Every character counts once, and the first is predicted from `start`. Of a text that is longer
    than `most`, about that many count, in evenly spaced passages. With many `classes` to
    predict, windows are short, so that their logits stay small.
    """
    lanes = min(max(len(ids) // _LEAST_LANE, 1), _MOST_LANES)
    stride = -(-(len(ids) - _RUN_UP) // lanes)
    length = _RUN_UP + (stride if most is None else min(stride, most // lanes))
    lane = np.arange(lanes, dtype=np.int64)
    steps = min(max(MOST_LOGITS // (lanes * classes), 1), _MOST_STEPS)
    for first in range(0, length, steps):
        along = np.arange(first, min(first + steps, length))[:, None]
        places = lane * stride + along
        counts = (places < len(ids)) & ((along >= _RUN_UP) | (lane == 0))
        places = np.minimum(places, len(ids) - 1)
        yield np.where(places == 0, start, id_of[ids[places - 1]]), id_of[ids[places]], counts
