"""Fusing chains of entrywise calls, so that what one writes is still cached when the next reads it.

The whole chain runs on one strip of its arrays, then on the next. No kernel is compiled for that. A
value that nothing outside the chain reads stays in its first strip's place. Threads share the
strips, and each has a place of its own for such a value.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from tape.kernels.jit.threads import bounds
from tape.machine.emitting import Call, forked
from tape.machine.memory import ARENA, Buffer, View, nbytes

_STRIP = 1 << 16  # bytes of the largest array, so that several fit the second-level cache
_MOST_STRIPS, _LONGEST = 64, 32  # each strip repeats the chain in the table


def fused(stages: list[list[Call]], kept: set[Buffer], threads: int) -> list[list[Call]]:
    """The calls of each stage, with their chains cut into strips. Python uses the `kept`."""
    uses = Counter(x.buffer for calls in stages for call in calls for x in call.views)
    uses.update(kept)
    return [
        [one for chain in _chains(calls) for one in _cut(chain, uses, threads)] for calls in stages
    ]


def _length(x: View) -> tuple[int, int]:
    """Of the axis that is cut, and its stride. An entrywise call's arrays are matrices."""
    axis = int(x.shape[0] == 1)
    return x.shape[axis], x.strides[axis]


def _is_large(call: Call) -> bool:
    return call.is_entrywise and nbytes(call.views[0]) >= 2 * _STRIP


def _chains(calls: list[Call]) -> Iterator[list[Call]]:
    """Runs of calls in which no strip touches memory that another strip writes."""
    chain: list[Call] = []
    for call in calls:
        is_large = _is_large(call)
        if chain and not (is_large and len(chain) < _LONGEST and _strip_count([*chain, call])):
            yield chain
            chain = []
        if is_large:
            chain.append(call)
        else:
            yield [call]
    if chain:
        yield chain


def _strip_count(chain: list[Call]) -> int:
    """Into how many to cut it, or 0 if that would change a result."""
    results = [call.views[0] for call in chain]
    common = math.gcd(*[_length(y)[0] for y in results])
    wish = min(max(map(nbytes, results)) // _STRIP, _MOST_STRIPS)
    count = max(n for n in range(1, wish + 1) if common % n == 0)
    spans: defaultdict[Buffer, list[tuple[int, int, int]]] = defaultdict(list)
    for x in (x for call in chain for x in call.views):
        first = _strip(x, 0, count)
        end = x.start + sum((n - 1) * step for n, step in zip(first.shape, x.strides, strict=True))
        step = _strip(x, 1, count).start - x.start
        spans[x.buffer].append((x.start, end, step if min(x.strides) >= 0 else 0))
    for y in results:
        starts, ends, steps = zip(*spans[y.buffer], strict=True)
        if len(set(steps)) > 1 or max(ends) - min(starts) >= steps[0]:
            return 0
    return count


def _strip(x: View, number: int, count: int) -> View:
    length, stride = _length(x)
    shape = (1, length // count) if x.shape[0] == 1 else (length // count, x.shape[1])
    return x.laid_out(shape, x.strides, number * (length // count) * stride)


def _cut(chain: list[Call], uses: Counter[Buffer], threads: int) -> Sequence[Call]:
    if not _is_large(chain[0]) or len(chain) == threads == 1 or (count := _strip_count(chain)) < 2:
        return chain
    inside = Counter(x.buffer for call in chain for x in call.views)
    written = [call.views[0].buffer for call in chain]
    local = {x for x in written if x.region == ARENA and inside[x] == uses[x]}

    def on_strip(call: Call, number: int, first: int) -> Call:
        views = [_strip(x, first if x.buffer in local else number, count) for x in call.views]
        return call._replace(arguments=tuple(views))

    parts = bounds(count, min(threads, count))
    return forked([[on_strip(x, n, i) for n in range(i, j) for x in chain] for i, j in parts])
