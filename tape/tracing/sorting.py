"""The order of the entries in each row of a matrix. Ties keep their order, and NaN comes last."""

import numpy as np

from tape.kernels import Array, sorting
from tape.tracing.foreign import launch
from tape.tracing.moving import dense
from tape.tracing.trace import Symbol


def sorting_order(x: Array) -> Array:
    """`np.argsort(x, kind="stable")`, for a matrix of floats."""
    if not isinstance(x, Symbol) or (x.trace.runs_python and not x.trace.runs_kernels):
        return np.argsort(x, kind="stable")
    if not x.trace.runs_kernels:
        return _by_network(x.T).T
    ids, scratch = np.zeros_like(x, np.intp), np.zeros_like(x, np.intp)
    launch(sorting.argsort, dense(x, x.dtype), ids, scratch, writes=(ids, scratch), rowwise=True)
    return ids


def _by_network(x: Array) -> Array:
    """The same for columns, from primitives alone: a bitonic network, of about log²(n)/2 rounds.

    In a round each place has a partner, and the earlier of the two takes the lesser entry.
    """
    places = np.arange(len(x))
    ids = np.zeros_like(x, np.intp) + places[:, None]
    for level in range((len(x) - 1).bit_length()):
        for bits in (2 << level) - 1, *[1 << lower for lower in reversed(range(level))]:
            partners = np.where(places ^ bits < len(x), places ^ bits, places)
            other, other_ids = x[partners], ids[partners]
            is_tie = (x == other) | (np.isnan(x) & np.isnan(other))
            is_greater = np.where(is_tie, ids > other_ids, (x > other) | np.isnan(x))
            swaps = is_greater == (places < partners)[:, None]
            x, ids = np.where(swaps, other, x), np.where(swaps, other_ids, ids)
    return ids
