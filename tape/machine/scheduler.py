"""A log of calls of small programs, and an order for them in which products wait for each other.

The log is a row of words for each call: its routine's address, the slot of its first output, and
then for each input a slot, or else ~offset into a pool of bytes. A *slot* is one array and its
gradient. A *routine* is a record that points to those of its passes, inputs, outputs and flags.
Each call has a *frame*, which is the arena of its program, in which its outputs lie. Other
places are words as in the machine's table. Sizes count bytes.
"""

from collections.abc import Callable

import numpy as np

from tape.kernels import Array
from tape.kernels.jit import inlined, kernel
from tape.kernels.jit.addresses import record_at
from tape.kernels.jit.codegen import DType

Record = np.record  # in a kernel, an entry of a structured array has its fields as attributes


def _record(words: str, **arrays: int) -> DType:
    fields = [(name, np.int64, size) for name, size in arrays.items()]
    return np.dtype([*[(name, np.int64) for name in words.split()], *fields])


# It has so many inputs, outputs and flags, and the addresses of their records and of its passes'.
ROUTINE = _record("constants frame in_python inputs outputs flag_count", records=4)
# The addresses of its instructions, which stop in the middle for a product, unless `matrix` is −1:
# (m, k) at `left` times that input, or its transpose, gives (m, n) at `result`.
PASS = _record("start middle end matrix transposed m k n left result itemsize multiply")
# The outputs whose gradients `reach` it, as a mask; whether backward adds to its gradient
# `directly`; and the shares that wait: the two factors of a product, and ids with their rows.
INPUT = _record("reach directly", places=4, sizes=4)
OUTPUT = _record("value grad size")  # `grad` is −1 if it has none
FLAG = _record("mask place")  # a byte that says whether any of those outputs has a gradient

CALL = _record("routine first inputs frame missing height group next left")
# `maker` and `user` count from 1. `user` starts a list of places in the log. So many bytes of
# the gradient are `unset`: they are zeroed at its first use, which brings them into the cache.
# A float32 gradient of so many `entries` that has very many `uses` has a `wide` total in float64.
SLOT = _record("value grad maker user reached directly unset wide entries uses", groups=2, shares=4)
# The products with one matrix: how many are `left`, and the list of those that wait.
GROUP = _record("left count head place urgency panels is_packed")


def _records(position: int, dtype: DType) -> Callable[[Record, int], Record]:
    """The function that finds one of a call's records of this kind, by its number."""
    size = dtype.itemsize
    return inlined(lambda call, i: record_at(routine(call).records[position] + i * size, dtype))


routine: Callable[[Record], Record] = inlined(lambda call: record_at(call.routine, ROUTINE))
RECORDS = PASS, INPUT, OUTPUT, FLAG
pass_of, input_of, output_of, flag_of = map(_records, range(4), RECORDS)


@inlined
def sources(log: Array, call: Record) -> Array:
    """The words of a call's inputs."""
    return log[call.inputs : call.inputs + routine(call).inputs]


@kernel
def frames_size(log: Array) -> int:
    at = size = 0
    while at < len(log):
        one = record_at(log[at], ROUTINE)
        at, size = at + 2 + one.inputs, size + one.frame
    return size


@kernel
def read(log: Array, frame: int, calls: Array, slots: Array, links: Array) -> tuple[int, int]:
    """Fill in calls and slots, which are zeros. Returns how many calls and groups there are.

    For a place in the log, `links` gets its call and the next place that uses the same slot.
    """
    at = count = groups = 0
    while at < len(log):
        call = calls[count]
        call.routine, call.first, call.inputs, call.frame = log[at], log[at + 1], at + 2, frame
        at, frame = at + 2 + routine(call).inputs, frame + routine(call).frame
        for place in range(call.inputs, at):
            if log[place] >= 0 and slots[log[place]].maker:
                slot = slots[log[place]]
                links[place, 0], links[place, 1], slot.user = count, slot.user, place
                call.missing += 1
        count += 1
        for i in range(routine(call).outputs):
            slot = slots[call.first + i]
            slot.value, slot.maker = call.frame + output_of(call, i).value, count
        product = pass_of(call, 0)
        if product.matrix >= 0:
            numbers = slots[log[call.inputs + product.matrix]].groups
            if not numbers[product.transposed]:
                groups += 1
                numbers[product.transposed] = groups
            call.group = numbers[product.transposed]
    return count, groups


@kernel
def schedule(
    log: Array, calls: Array, slots: Array, links: Array, groups: Array, order: Array, ends: Array,
    stack: Array, waiting: Array,
) -> int:  # fmt: skip
    """Put the calls in `order`, as runs that stop at `ends[1:]`. Returns the number of runs.

    A run is one call, or several whose products share a matrix. A product waits as long as anything
    else can run, or until all of its group are there. Then goes the group that the longest chain of
    products waits for.
    """
    ready = _measure(log, calls, slots, groups, stack)
    done = runs = waits = 0
    while ready or waits:
        if ready:
            ready -= 1
            head, call = stack[ready] + 1, calls[stack[ready]]
            if call.group:
                group = groups[call.group]
                if not group.count:
                    group.place, waiting[waits], waits = waits, call.group, waits + 1
                call.next, group.head, group.count = group.head, head, group.count + 1
                group.urgency = max(group.urgency, call.height)
                if group.count < group.left:
                    continue
                head, waits = _take(group, groups, waiting, waits), waits - 1
        else:
            group = groups[waiting[0]]
            for other in waiting[1:waits]:
                group = groups[other] if groups[other].urgency > group.urgency else group
            head, waits = _take(group, groups, waiting, waits), waits - 1
        while head:
            call, order[done], done = calls[head - 1], head - 1, done + 1
            ready, head = _release(call, calls, slots, links, stack, ready), call.next
        runs += 1
        ends[runs] = done
    return runs


@inlined
def _measure(log: Array, calls: Array, slots: Array, groups: Array, stack: Array) -> int:
    """Count the products that follow each call, and stack those that can run at once."""
    ready = 0
    for number in range(len(calls) - 1, -1, -1):
        call = calls[number]
        call.height += call.group > 0
        groups[call.group].left += 1
        for source in sources(log, call):
            if source >= 0 and slots[source].maker:
                maker = calls[slots[source].maker - 1]
                maker.height = max(maker.height, call.height)
        if not call.missing:
            stack[ready], ready = number, ready + 1
    return ready


@inlined
def _take(group: Record, groups: Array, waiting: Array, waits: int) -> int:
    """The list of a group's calls, which wait no longer."""
    last = waiting[group.place] = waiting[waits - 1]
    groups[last].place, head, group.left = group.place, group.head, group.left - group.count
    group.head = group.count = group.urgency = 0
    return int(head)


@inlined
def _release(
    call: Record, calls: Array, slots: Array, links: Array, stack: Array, ready: int
) -> int:
    """Stack the calls that waited for this one alone."""
    for slot in slots[call.first : call.first + routine(call).outputs]:
        place = slot.user
        while place:
            user, place = links[place, 0], links[place, 1]
            calls[user].missing -= 1
            if not calls[user].missing:
                stack[ready], ready = user, ready + 1
    return ready
