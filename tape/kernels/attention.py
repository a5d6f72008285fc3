"""Attention a block of scores at a time, as in FlashAttention: memory is linear in the length.

A block has a row for each of some keys, and a column for each query of a *strip*. So a lane is a
query, a softmax never adds across lanes, and the widest products do not depend on a head's width.
The forward pass keeps each query's largest score and sum; from those the backward pass makes the
weights again. A head's keys and values are first copied, which makes them contiguous and lets
padding be zeroed.

    q, k, v, y     (outer, time, inner, width), for any time axis: a head is a pair (outer, inner)
    bias, mask     (count, S or 1, T or 1), or empty
    heads          for each head of y, which of q, k, v, the bias and the mask it reads
    scale          one float64, since a compiled program passes only arrays and whole numbers
    offset         query t sees the keys up to t + offset
    softmaxes      (heads, 2, T): each query's largest score, and 1 / Σ exp(score − largest) or 0
"""

import math
from typing import NamedTuple

import numpy as np

from tape.kernels import Array, rows
from tape.kernels.elementary import exp_negative, flushed
from tape.kernels.jit import inlined, kernel
from tape.kernels.products import ADD, ASSIGN, pack
from tape.kernels.tile import tiles
from tape.kernels.vector import (
    BYTES,
    Vector,
    by_dtype,
    entry,
    fits_one_register,
    lanes,
    load,
    load_whole,
    select,
    splat,
    store,
    total,
)

_KEYS, _VECTORS = 64, 4  # the height and width of a block
_UNIT = 2.0**-40  # sizes are kept times this, so that they do not overflow
_HUGE = 1e15 * _UNIT  # steps of a smaller size are finite, and a weight of 0 hides them
_LOWEST_32, _LOWEST_64 = float(np.finfo(np.float32).min), float(np.finfo(np.float64).min)
_PLAIN, _TRANSPOSED = np.False_, np.True_
# The tall ones are for narrow heads and short strips.
_multiply_tile = tiles(((4, 4), (6, 4), (8, 3), (8, 2), (8, 1)), without=((6, 1),))
_Sight = tuple[Array, int, int, int]  # what a head may see: its mask, the offset, T and S
_Flag = bool | np.bool_


class _Side(NamedTuple):
    """Scratch arrays of one width: that of the queries and keys, or that of the values."""

    steps: Array  # (S, width): a head's keys or values
    dsteps: Array
    strip: Array  # (queries, width): of q, y or dy
    panels: Array  # a strip, packed
    columns: Array  # its transpose, packed
    sums: Array  # (width, queries): the transpose of dq or y


def scratch_size(S: int, D: int, E: int) -> int:
    """Enough entries for `_carve`, with keys of width D and values of width E."""
    return 2 * S * (D + E) + 16 * _VECTORS * (4 * (D + E) + 3 * _KEYS + 64)


@kernel
def _take(scratch: Array, shape: tuple[int, int, int]) -> tuple[Array, Array]:
    """An array that starts on a cache line, and the rest of `scratch`."""
    start = -np.intp(scratch.ctypes.data) % BYTES * lanes(scratch) // BYTES
    end = start + shape[0] * shape[1] * shape[2]
    return scratch[start:end].reshape(shape), scratch[end:]


@kernel
def _take_side(scratch: Array, S: int, width: int, queries: int) -> tuple[_Side, Array]:
    step = lanes(scratch)
    steps, scratch = _take(scratch, (2, S, width))
    strip, scratch = _take(scratch, (1, queries, width))
    panels, scratch = _take(scratch, ((width + step - 1) // step, queries, step))
    columns, scratch = _take(scratch, (queries // step, width, step))
    sums, scratch = _take(scratch, (1, width, queries))
    return _Side(steps[0], steps[1], strip[0], panels, columns, sums[0]), scratch


@inlined
def _carve(
    scratch: Array, q: Array, v: Array, offset: int
) -> tuple[_Side, _Side, Array, Array, Array]:
    """Both sides, two blocks, one in panels, and a *state* of three numbers for each query.

    The state is the largest score, the sum or its inverse, and a spare. Keys that come after every
    query get no room.
    """
    step, T = lanes(q), q.shape[1]
    S, vectors = max(min(v.shape[1], T + offset), 0), min(_VECTORS, (T + step - 1) // step)
    keys, scratch = _take_side(scratch, S, q.shape[3], vectors * step)
    values, scratch = _take_side(scratch, S, v.shape[3], vectors * step)
    blocks, scratch = _take(scratch, (2, _KEYS, vectors * step))
    panels, scratch = _take(scratch, (vectors, _KEYS, step))
    return keys, values, blocks, panels, _take(scratch, (1, 3, vectors * step))[0][0]


@kernel
def _gather(x: Array, head: int, first: int, target: Array) -> None:
    """Copy a head's steps, from `first` on."""
    steps, inner = x[head // x.shape[2]], head % x.shape[2]
    for t in range(len(target)):
        rows.copy(steps[first + t, inner], target[t])


@kernel
def _scatter(source: Array, factor: float, x: Array, head: int) -> None:
    """Write all of a head's steps: `source` times a factor, and then zeros."""
    steps, inner = x[head // x.shape[2]], head % x.shape[2]
    for t in range(len(steps)):
        row = steps[t, inner]
        for i in range(0, row.size, lanes(x)):
            store(row, i, load(source[t], i) * factor if t < len(source) else splat(x, 0))


@kernel
def _scatter_sums(sums: Array, panels: Array, factors: Array, x: Array, head: int, t: int) -> None:
    """Write a head's steps from t on: each is a column of `sums`, times its factor."""
    steps, inner, step = x[head // x.shape[2], t:], head % x.shape[2], lanes(x)
    is_worth_packing = len(factors) > 2 and len(sums) >= step // 2
    if is_worth_packing:
        pack(sums, _TRANSPOSED, panels)
    for j in range(len(factors)):
        row, factor = steps[j, inner], factors[j]
        if is_worth_packing:
            for panel in range(len(panels)):
                store(row, panel * step, load_whole(panels[panel], j * step) * factor)
        else:
            for i in range(len(row)):
                row[i] = entry(sums, i * sums.shape[1] + j) * factor


@kernel
def _transpose(strip: Array, to: Array) -> None:
    """`pack`, but quicker for a few rows."""
    step, (count, width) = lanes(to), strip.shape
    whole = count // step if width >= step else 0
    if whole:
        pack(strip, _TRANSPOSED, to[:whole])
    rows.fill(to[whole:], 0.0)
    for j in range(whole * step, count):
        row, column = strip[j], to[j // step, :, j % step]
        for i in range(width):
            column[i] = row[i]


@inlined
def _size(x: Array) -> float:
    """Σ |x|, in `_UNIT`s and a little more."""
    a = b = splat(x, _UNIT)
    for i in range(0, x.size, 2 * lanes(x)):
        a += abs(load(x, i)) * _UNIT
        if i + lanes(x) < x.size:
            b += abs(load(x, i + lanes(x))) * _UNIT
    return np.float64(total(a + b))


@inlined
def _allows_any(mask: Array, s: int, s_end: int, t: int, t_end: int) -> bool:
    """Whether a query in one range may see a key in the other."""
    if s >= s_end or t >= t_end or not mask.size:
        return s < s_end and t < t_end
    for i in range(min(s, len(mask) - 1), min(s_end, len(mask))):
        for j in range(min(t, mask.shape[1] - 1), min(t_end, mask.shape[1])):
            if mask[i, j]:
                return True
    return False


@kernel
def _clean(x: Array, first: int, are_keys: _Flag, sight: _Sight) -> float:
    """The size of some steps, once padding that a weight of 0 would not hide has been zeroed."""
    mask, offset, T, S = sight
    size = _size(x)
    if size < _HUGE:
        return size
    for i in range(first, first + len(x)):
        keys = (i, i + 1) if are_keys else (0, min(S, i + offset + 1))
        queries = (max(0, i - offset), T) if are_keys else (i, i + 1)
        if not _allows_any(mask, keys[0], keys[1], queries[0], queries[1]):
            rows.fill(x[i - first], 0.0)
    return _size(x)


@inlined
def _fetch(x: Array, head: int, first: int, to: Array, are_keys: _Flag, sight: _Sight) -> float:
    _gather(x, head, first, to)
    return _clean(to, first, are_keys, sight)


@kernel
def _pack_queries(strip: Array, size: float, key_size: float, scale: float, to: Array) -> float:
    """Pack scale·qᵀ / stretch. Return the stretch: a power of 2 that keeps the scores finite.

    It is 1 unless q and k are huge. The strip is left scaled.
    """
    stretch, most = 1.0, by_dtype(strip, 2.0**126, 2.0**1022)
    while max(size, key_size) < math.inf and stretch < most:
        if not size / stretch * key_size * abs(scale) > most * _UNIT * _UNIT:
            break
        stretch *= 4
    shrink = 1 / stretch
    for i in range(0, strip.size, lanes(strip)):
        store(strip, i, load(strip, i) * shrink * scale)
    _transpose(strip, to)
    return stretch


@kernel
def _multiply(
    a: Array, transposed: _Flag, panels: Array, depth: int, c: Array, adding: _Flag
) -> None:
    """c (+)= a or its transpose @ panels, over so much of the inner axis. All are in the cache."""
    down, across = (1, a.shape[1]) if transposed else (a.shape[1], 1)
    most, gap = 4 if fits_one_register() else 1, panels.shape[1] * lanes(a)
    for panel in range(0, len(panels), most):
        width, i = min(len(panels) - panel, most), 0
        right = panel * gap, gap, depth, panel * gap
        while i < len(c):
            rest = len(c) - i
            if not fits_one_register():
                height = 6
            elif width == 4:
                height = 6 if rest > 4 and rest != 8 else 4
            else:
                height = 8
            where = i, panel * lanes(a), min(rest, height), adding
            _multiply_tile(width, a, (i * down, down, across), panels, right, c, where)
            i += height


@kernel
def _score(
    keys: Array, queries: Array, bias: Array, stretch: float, sight: _Sight, s: int, t: int,
    scores: Array,
) -> None:  # fmt: skip
    """The block of scores / stretch that starts at key s and query t. Hidden ones are −inf."""
    mask, offset, T, _ = sight
    _multiply(keys, _PLAIN, queries, keys.shape[1], scores, ASSIGN)
    count, shrink = min(T - t, scores.shape[1]), 1 / stretch
    for i in range(len(scores) if bias.size else 0):
        row, given = scores[i], bias[min(s + i, len(bias) - 1)]
        for j in range(0, count, lanes(row)):
            term = load(given, t + j) if given.size > 1 else splat(row, given[0])
            store(row, j, load_whole(row, j) + term * shrink)
    for i in range(len(scores) if mask.size else 0):
        row, allowed = scores[i], mask[min(s + i, len(mask) - 1)]
        if allowed.size > 1:
            allowed = allowed[t:]
            for j in range(count):
                row[j] = row[j] if allowed[j] else -np.inf
        elif not allowed[0]:
            rows.fill(row, -np.inf)
    for i in range(max(0, t + offset + 1 - s), len(scores)):
        rows.fill(scores[i, : s + i - offset - t], -np.inf)


@inlined
def _larger(a: Vector, b: Vector) -> Vector:
    return select(a > b, a, b)


@kernel
def _weigh(scores: Array, stretch: float, unit: float, state: Array, to: Array, y: Array) -> None:
    """Pack unit·exp(score − largest). Where the largest has grown, scale down the sums so far."""
    step, (count, width) = lanes(scores), scores.shape
    for panel in range(len(to)):
        j, weights = panel * step, to[panel]
        top = before = load_whole(state[0], j)
        for i in range(0, count, 2):
            following = load_whole(scores, min(i + 1, count - 1) * width + j)
            top = _larger(_larger(load_whole(scores, i * width + j), following), top)
        mass = splat(scores, 0)
        for i in range(count):
            weight = flushed(exp_negative((load_whole(scores, i * width + j) - top) * stretch))
            store(weights, i * step, weight * unit)
            mass += weight
        fading = flushed(exp_negative((before - top) * stretch))
        store(state[0], j, top)
        store(state[1], j, load_whole(state[1], j) * fading + mass)
        for i in range(j, y.size, width):
            store(y, i, load_whole(y, i) * fading)


@kernel
def forward(
    q: Array, k: Array, v: Array, bias: Array, mask: Array, heads: Array, scale: Array, offset: int,
    softmaxes: Array, y: Array, scratch: Array, first: int, last: int,
) -> None:  # fmt: skip
    """Write y and `softmaxes` for the heads from `first` to `last`."""
    keys, values, blocks, panels, state = _carve(scratch, q, v, offset)
    step, T, S, width = lanes(q), q.shape[1], len(keys.steps), len(keys.strip)
    for head in range(first, last):
        of = heads[head]
        sight = mask[of[4]], offset, T, S
        key_size = _fetch(k, of[1], 0, keys.steps, np.True_, sight)
        is_tame = _fetch(v, of[2], 0, values.steps, np.True_, sight) < _HUGE
        unit = 1.0 if is_tame else 2.0**-20  # the sums are not yet means, and could overflow
        for t in range(0, T, width):
            strip = keys.strip[: T - t]
            vectors = (len(strip) + step - 1) // step
            queries, weights = keys.columns[:vectors], panels[:vectors]
            size = _fetch(q, of[0], t, strip, np.False_, sight)
            stretch = _pack_queries(strip, size, key_size, scale[0], queries)
            rows.fill(state[0], by_dtype(q, _LOWEST_32, _LOWEST_64))  # −inf − −inf would be NaN
            rows.fill(state[1], 0.0)
            # Where a NaN in v goes must not depend on the size of a block.
            end = min(S, t + len(strip) + offset) if is_tame else S
            if end <= 0:
                rows.fill(values.sums, 0.0)
            for s in range(0, end, _KEYS):
                stop = min(s + _KEYS, end)
                scores = blocks[0, : stop - s]
                _score(keys.steps[s:stop], queries, bias[of[3]], stretch, sight, s, t, scores)
                so_far = values.sums if s > 0 else values.sums[:0]
                _weigh(scores, stretch, unit, state, weights, so_far)
                _multiply(values.steps[s:stop], _TRANSPOSED, weights, stop - s, values.sums, s > 0)
            for j in range(0, len(strip), step):
                mass = load_whole(state[1], j)
                inverse = select(mass == 0, 0, 1 / mass)
                store(softmaxes[head, 0], t + j, load_whole(state[0], j))
                store(softmaxes[head, 1], t + j, inverse)
                store(state[2], j, inverse * (1 / unit))
            _scatter_sums(values.sums, values.panels, state[2, : len(strip)], y, head, t)


@kernel
def _slopes(scores: Array, stretch: float, state: Array, slopes: Array, to: Array) -> None:
    """Turn scores into weights, and the weights' gradients into the scores', which are packed."""
    step, (count, width) = lanes(scores), scores.shape
    for panel in range(len(to)):
        j, packed = panel * step, to[panel]
        top, inverse, mean = load(state[0], j), load(state[1], j), load(state[2], j)
        for i in range(count):
            score = load_whole(scores, i * width + j)
            weight = flushed(exp_negative((score - top) * stretch)) * inverse
            slope = weight * (load_whole(slopes, i * width + j) - mean)
            slope = select(score == -np.inf, 0, slope)
            store(scores, i * width + j, weight)
            store(slopes, i * width + j, slope)
            store(packed, i * step, slope)


@kernel
def _add_to_bias(slopes: Array, s: int, t: int, count: int, dbias: Array) -> None:
    for i in range(len(slopes)):
        row, sums = slopes[i, :count], dbias[min(s + i, len(dbias) - 1)]
        if sums.size == 1:
            sums[0] += rows.total(row)
        else:
            sums = sums[t:]
            for j in range(count):
                sums[j] += row[j]


@kernel
def backward(
    q: Array, k: Array, v: Array, bias: Array, mask: Array, heads: Array, scale: Array, offset: int,
    softmaxes: Array, y: Array, dy: Array, dq: Array, dk: Array, dv: Array, dbias: Array,
    scratch: Array, first: int, last: int,
) -> None:  # fmt: skip
    """Write dq, dk and dv, which have y's heads, and add to `dbias`, which is float64 or empty."""
    keys, values, blocks, panels, state = _carve(scratch, q, v, offset)
    step, T, S, width = lanes(q), q.shape[1], len(keys.steps), len(keys.strip)
    E = v.shape[3]
    outputs = values.sums.reshape(values.columns.shape)
    for head in range(first, last):
        of = heads[head]
        sight = mask[of[4]], offset, T, S
        key_size = _fetch(k, of[1], 0, keys.steps, np.True_, sight)
        _fetch(v, of[2], 0, values.steps, np.True_, sight)
        rows.fill(keys.dsteps, 0.0)
        rows.fill(values.dsteps, 0.0)
        for t in range(0, T, width):
            count = min(width, T - t)
            vectors = (count + step - 1) // step
            strip, queries = keys.strip[:count], keys.columns[:vectors]
            dstrip, dys, packed = values.strip[:count], values.columns[:vectors], panels[:vectors]
            size = _fetch(q, of[0], t, strip, np.False_, sight)
            pack(strip, _PLAIN, keys.panels)
            stretch = _pack_queries(strip, size, key_size, scale[0], queries)
            _gather(y, head, t, dstrip)
            _transpose(dstrip, outputs[:vectors])
            _gather(dy, head, t, dstrip)
            _transpose(dstrip, dys)
            pack(dstrip, _PLAIN, values.panels)
            for panel in range(vectors):
                # y·dy is the mean of the weights' gradients. Added up in the same order as those,
                # it cancels exactly where one key has all the weight.
                mean, j = splat(q, 0), panel * step
                for i in range(0, E * step, step):
                    mean += load_whole(outputs[panel], i) * load_whole(dys[panel], i)
                store(state[0], j, load(softmaxes[head, 0], t + j))
                store(state[1], j, load(softmaxes[head, 1], t + j))
                store(state[2], j, mean)
            end = min(S, t + count + offset)
            for s in range(0, end, _KEYS):
                stop = min(s + _KEYS, end)
                scores, slopes = blocks[0, : stop - s], blocks[1, : stop - s]
                _score(keys.steps[s:stop], queries, bias[of[3]], stretch, sight, s, t, scores)
                _multiply(values.steps[s:stop], _PLAIN, dys, E, slopes, ASSIGN)
                _slopes(scores, stretch, state, slopes, packed)
                _multiply(keys.steps[s:stop], _TRANSPOSED, packed, stop - s, keys.sums, s > 0)
                _multiply(slopes, _PLAIN, keys.panels, count, keys.dsteps[s:stop], ADD)
                _multiply(scores, _PLAIN, values.panels, count, values.dsteps[s:stop], ADD)
                if dbias.size:
                    _add_to_bias(slopes, s, t, count, dbias[of[3]])
            rows.fill(state[2], scale[0])
            _scatter_sums(keys.sums, keys.panels, state[2, :count], dq, head, t)
            for j in range(count):
                if end <= 0 or state[1, j] == 0:  # it sees nothing
                    rows.fill(dq[head // dq.shape[2], t + j, head % dq.shape[2]], 0.0)
        _clean(keys.dsteps, 0, np.True_, sight)
        _clean(values.dsteps, 0, np.True_, sight)
        _scatter(keys.dsteps, scale[0], dk, head)
        _scatter(values.dsteps, 1.0, dv, head)
