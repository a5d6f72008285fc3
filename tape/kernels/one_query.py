"""Attention for a single query, as in decoding. The arguments are those of `attention`.

There a lane is a query, which would leave all but one idle. Here keys and values are read where
they lie, a step at a time, and a step that the query may not see is never read. `softmaxes`
(heads, 1, S) keeps the weights themselves, with −1 for a score of −inf.
"""

import numpy as np

from tape.kernels import Array, rows
from tape.kernels.elementary import exp_negative, flushed
from tape.kernels.jit import inlined, kernel
from tape.kernels.vector import (
    by_dtype,
    lanes,
    largest,
    load,
    load_or,
    prefetch,
    select,
    splat,
    store,
    total,
    widened,
)

_BLOCK = 16  # steps that are summed in registers
_AHEAD = 8  # steps, by which memory is asked for early
_ATTEMPTS = 15
_Head = tuple[int, int]  # where its first step starts, and how far apart the steps are


def scratch_size(S: int, D: int, E: int) -> int:
    return 2 * S + D


@inlined
def _head(x: Array, head: int) -> _Head:
    _, steps, inner, width = x.shape
    return (head // inner * steps * inner + head % inner) * width, inner * width


@inlined
def _by_head(x: Array, y: Array) -> tuple[Array, Array]:
    """Arrays of one step, with a row for each head."""
    return x.reshape(len(x) * x.shape[2], x.shape[3]), y.reshape(len(y) * y.shape[2], y.shape[3])


@kernel
def _look(mask: Array, offset: int, seen: Array) -> None:
    """1 for each step that the query may see, and 0 for the others."""
    rows.fill(seen, 0.0)
    for s in range(min(len(seen), offset + 1)):
        seen[s] = not mask.size or mask[min(s, len(mask) - 1), 0]


@kernel
def _dots(row: Array, x: Array, head: int, seen: Array, y: Array) -> None:
    """y[s] = row · x[s], or 0 if the step is not seen."""
    (at, gap), flat, width = _head(x, head), x.reshape(x.size), len(row)
    for s in range(len(y)):
        sums, step = splat(x, 0), flat[at + s * gap : at + s * gap + width]
        for i in range(0, width if seen[s] else 0, lanes(x)):
            prefetch(step, i + _AHEAD * gap)
            sums += load(row, i) * load(step, i)
        y[s] = total(sums)


@kernel
def _mix(weights: Array, x: Array, head: int, seen: Array, y: Array) -> None:
    """y = Σ weights[s]·x[s], over the steps that are seen."""
    at, gap = _head(x, head)
    rows.fill(y, 0.0)
    for first in range(0, len(seen), _BLOCK):
        for i in range(0, len(y), lanes(x)):
            sums = splat(x, 0)
            for s in range(first, min(first + _BLOCK, len(seen))):
                if seen[s]:
                    prefetch(x, at + (s + _BLOCK) * gap + i)
                    sums += weights[s] * load(x, at + s * gap + i)
            store(y, i, load(y, i) + sums)


@kernel
def _outer(weights: Array, row: Array, x: Array, head: int, seen: Array) -> None:
    """x[s] = weights[s]·row, or 0 if the step is not seen."""
    (at, gap), flat, width = _head(x, head), x.reshape(x.size), len(row)
    for s in range(len(seen)):
        step = flat[at + s * gap : at + s * gap + width]
        for i in range(0, width, lanes(x)):
            prefetch(step, i + _AHEAD * gap)
            store(step, i, weights[s] * load(row, i) if seen[s] else splat(x, 0))


@inlined
def _scale(x: Array, factor: float, other: float, y: Array) -> None:
    for i in range(0, len(y), lanes(y)):
        store(y, i, load(x, i) * factor * other)


@inlined
def _is_finite(x: Array) -> bool:
    zeros = splat(x, 0)
    for i in range(0, len(x), lanes(x)):
        zeros += load(x, i) * 0
    return bool(total(zeros) == 0)


@kernel
def _softmax(scores: Array, stretch: float) -> None:
    """Of scores·stretch, in place. A score of −inf gives −1."""
    step, tops = lanes(scores), splat(scores, -np.inf)
    for s in range(0, len(scores), step):
        score = load_or(scores, s, -np.inf)
        tops = select(score > tops, score, tops)
    top, sums = largest(tops), widened(splat(scores, 0))
    for s in range(0, len(scores), step):
        score = load_or(scores, s, -np.inf)
        weight = select(score == -np.inf, 0, flushed(exp_negative((score - top) * stretch)))
        store(scores, s, select(score == -np.inf, -1, weight))
        sums += widened(weight)
    inverse = 1 / total(sums)
    for s in range(0, len(scores), step):
        weight = load(scores, s)
        store(scores, s, select(weight < 0, weight, weight * inverse))


@inlined
def _weights(kept: Array, y: Array) -> None:
    for s in range(0, len(y), lanes(y)):
        store(y, s, select(load(kept, s) < 0, 0, load(kept, s)))


@kernel
def forward(
    q: Array, k: Array, v: Array, bias: Array, mask: Array, heads: Array, scale: Array, offset: int,
    softmaxes: Array, y: Array, scratch: Array, first: int, last: int,
) -> None:  # fmt: skip
    """Write y and `softmaxes` for the heads from `first` to `last`."""
    S, (queries, ys) = k.shape[1], _by_head(q, y)
    seen, weights, query = scratch[:S], scratch[S : 2 * S], scratch[2 * S :]
    for head in range(first, last):
        of, scores, stretch = heads[head], softmaxes[head, 0], 1.0
        _look(mask[of[4]], offset, seen)
        # Scores that overflow are made again, divided by a power of 2. If none helps, 1 will do.
        for attempt in range(_ATTEMPTS + 1):
            stretch = by_dtype(q, 2.0**9, 2.0**73) ** (attempt % _ATTEMPTS)
            _scale(queries[of[0]], 1 / stretch, scale[0], query)
            _dots(query, k, of[1], seen, scores)
            if _is_finite(scores):
                break
        terms, shrink = bias[of[3]], 1 / stretch
        for s in range(S if terms.size else 0):
            scores[s] += terms[min(s, len(terms) - 1), 0] * shrink
        for s in range(0, S, lanes(q)):
            store(scores, s, select(load(seen, s) == 0, -np.inf, load(scores, s)))
        _softmax(scores, stretch)
        _weights(scores, weights)
        _mix(weights, v, of[2], seen, ys[head])


@kernel
def backward(
    q: Array, k: Array, v: Array, bias: Array, mask: Array, heads: Array, scale: Array, offset: int,
    softmaxes: Array, y: Array, dy: Array, dq: Array, dk: Array, dv: Array, dbias: Array,
    scratch: Array, first: int, last: int,
) -> None:  # fmt: skip
    """Write dq, dk and dv, which have y's heads, and add to `dbias`, which is float64 or empty."""
    S, step, (queries, dqs), dys = k.shape[1], lanes(q), _by_head(q, dq), _by_head(dy, dy)[0]
    seen, slopes = scratch[:S], scratch[S : 2 * S]
    for head in range(first, last):
        of, kept = heads[head], softmaxes[head, 0]
        _look(mask[of[4]], offset, seen)
        _weights(kept, slopes)
        _outer(slopes, dys[head], dv, head, seen)
        _dots(dys[head], v, of[2], seen, slopes)
        sums = widened(splat(q, 0))
        for s in range(0, S, step):
            sums += widened(select(load(kept, s) < 0, 0, load(kept, s) * load(slopes, s)))
        mean = total(sums)
        for s in range(0, S, step):
            weight = load(kept, s)
            store(slopes, s, select(weight < 0, 0, weight * (load(slopes, s) - mean)))
        for s in range(S if dbias.size else 0):
            dbias[of[3], min(s, dbias.shape[1] - 1), 0] += slopes[s]
        _scale(slopes, scale[0], 1.0, slopes)
        _mix(slopes, k, of[1], seen, dqs[head])
        _outer(slopes, queries[of[0]], dk, head, seen)
