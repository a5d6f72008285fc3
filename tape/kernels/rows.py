"""Copying and adding up rows, the embedding scatter among them."""

import math
from typing import Any

import numpy as np

from tape.kernels import Array, Shape, vector
from tape.kernels.jit import inlined, kernel
from tape.kernels.vector import entry, lanes, load, splat, store, widened

LONG = 4096  # terms. Added one by one in float32, more can drift by over 1e-4 of their sum
_ALL = slice(None)
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)
_FEW = 128  # entries, which NumPy adds in less time than it takes to work out where they go


@inlined
def fill(target: Array, value: float) -> None:
    for i in range(0, target.size, lanes(target)):
        store(target, i, value)


@inlined
def copy(source: Array, target: Array) -> None:
    for i in range(0, target.size, lanes(target)):
        store(target, i, load(source, i))


@inlined
def add(source: Array, target: Array) -> None:
    for i in range(0, target.size, lanes(target)):
        store(target, i, load(target, i) + load(source, i))


@inlined
def total(x: Array, weights: Array | None = None) -> float:
    """Σ x, or Σ x ⊙ weights, in float64. It is a sum of short sums, which drifts less."""
    if x.size < 16:  # combining the lanes would take longer
        few = 0.0
        for i in range(x.size):
            few += entry(x, i) if weights is None else np.float64(entry(x, i)) * entry(weights, i)
        return few
    whole = zeros = widened(splat(x, 0))
    for start in range(0, x.size, 1024):
        part = zeros
        for i in range(start, min(start + 1024, x.size), lanes(x)):
            terms = widened(load(x, i))
            part += terms if weights is None else terms * widened(load(weights, i))
        whole += part
    return vector.total(whole)  # type: ignore[no-any-return]


@kernel
def all_below(ids: Array, count: int) -> bool:
    """Whether every id is in range(count). NumPy's `min` and `max` take ten times as long."""
    wrong = 0
    for i in range(len(ids)):
        wrong += (ids[i] < 0) | (ids[i] >= count)
    return wrong == 0


@kernel
def add_up(values: Array, totals: Array) -> None:
    """Add each row of `values` to `totals`, which may be of a wider dtype."""
    for i in range(len(values)):
        row = values[i]
        for j in range(len(totals)):
            totals[j] += row[j]


@kernel
def add_rows(table: Array, ids: Array, values: Array) -> bool:
    """table[ids[i]] += values[i], for every i, unless an id is out of range."""
    for i in range(len(ids)):
        if not -len(table) <= ids[i] < len(table):
            return False
        if table.shape[1] == 1:  # a masked store is slow
            table[ids[i], 0] += values[i, 0]
        else:
            add(values[i], table[ids[i]])
    return True


def scatter_add(values: Array, ids: Array, table: Array) -> None:
    """table[ids[i]] += values[i], for every i. If an id is frequent, the sums are in float64."""
    if len(ids) <= LONG or (counts := np.bincount(ids)).max() <= LONG:
        add_rows(table, ids, values)
        return
    used = np.flatnonzero(counts)
    sums = np.zeros((len(used), table.shape[1]))
    for start in range(0, len(ids), LONG):  # so that the wide copy stays small
        part = slice(start, start + LONG)
        add_rows(sums, used.searchsorted(ids[part]), values[part].astype(float))
    table[used] += sums


def along_one_axis(shape: Shape, key: object) -> tuple[Shape, Array, Shape] | None:
    """x[key] as x.reshape(blocks).take(ids, 1).reshape(result), if one array does all the picking.

    That is a mask, or ids that are in range and count from the front.
    """
    parts = key if type(key) is tuple else (key,)
    if np.ndarray not in map(type, parts):
        return None
    picking = [at for at, part in enumerate(parts) if type(part) is np.ndarray]
    whole = [part for part in parts if part is Ellipsis or (type(part) is slice and part == _ALL)]
    if len(picking) != 1 or len(whole) != len(parts) - 1 or whole.count(Ellipsis) > 1:
        return None
    (at,), array = picking, parts[picking[0]]
    reach = array.ndim if array.dtype == bool else 1
    if (spare := len(shape) - reach - whole.count(_ALL)) < 0 or array.dtype.kind not in "biu":
        return None
    start = at + spare - 1 if Ellipsis in whole[:at] else at
    before, middle, after = shape[:start], shape[start : start + reach], shape[start + reach :]
    if array.dtype != bool:
        ids, picked = array.astype(np.intp).ravel(), array.shape
        fits = all_below(ids, middle[0])
    else:
        ids = np.flatnonzero(array)
        picked, fits = ids.shape, array.shape == middle
    blocks = math.prod(before), math.prod(middle), math.prod(after)
    return (blocks, ids, before + picked + after) if fits else None


def _picks(shape: Shape, key: Any) -> tuple[Array, int]:
    """What x[key] picks, as rows of some matrix that x can be reshaped to, and their width."""
    is_ids = type(key) is np.ndarray and key.dtype == np.intp  # the commonest, as from a lookup
    if is_ids and all_below(ids := key.ravel(), shape[0]):
        return ids, math.prod(shape[1:])
    if found := along_one_axis(shape, key):
        (count, length, width), ids, _ = found
        return (np.arange(count)[:, None] * length + ids).ravel() if count > 1 else ids, width
    parts = key if type(key) is tuple else (key,)
    leading = shape[: axes_reached(parts, len(shape))]
    if (count := math.prod(leading)) <= 16 * LONG:
        ids = np.arange(count).reshape(leading)[key]
    else:  # at the cost of the picks alone
        places = [np.broadcast_to(axis, leading)[key] for axis in np.indices(leading, sparse=True)]
        ids = np.ravel_multi_index(places, leading)
    return np.ravel(ids), math.prod(shape[len(leading) :])


def axes_reached(parts: tuple[object, ...], ndim: int) -> int:
    """How many leading axes the parts of an index bear on. It takes the others whole."""
    if any(part is Ellipsis for part in parts):
        return ndim
    arrays = [np.asarray(part) for part in parts if part is not None]
    return sum(x.ndim if x.dtype == bool else 1 for x in arrays)


def add_at(x: Array, key: Any, values: Array) -> None:
    """`np.add.at` for values of the shape of x[key], in float64 if it may pick an entry often."""
    if x.dtype not in _FLOATS or values.size <= _FEW:
        np.add.at(x, key, values)
    elif not x.flags.carray:
        add_at(dense := x.copy(), key, values)
        x[...] = dense
    else:
        ids, width = _picks(x.shape, key)
        values = np.ascontiguousarray(values, x.dtype).reshape(len(ids), width)
        # Counting ids by their last bits is quick, and can only overstate.
        if len(ids) > LONG and _most_repeats(key) > LONG and np.bincount(ids & 4095).max() > LONG:
            scatter_add(values, ids, x.reshape(-1, width))
        else:
            add_rows(x.reshape(-1, width), ids, values)


def _most_repeats(key: object) -> int:
    """A bound on how often an index picks one entry. Slices and masks never pick it twice."""
    parts = map(np.asarray, key if type(key) is tuple else (key,))
    return math.prod(part.size for part in parts if part.dtype != bool)
