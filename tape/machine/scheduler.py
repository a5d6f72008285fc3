"""An order for calls in which the products with one matrix meet, so that they can run as one.

A mat-vec at each step reads the whole matrix each time. So a product waits as long as anything else
can run, or until all of its *group* are there. Then goes the group that the longest chain of
products waits for. This orders a lazy graph's log, and also the nodes of a program.
"""

import numpy as np

from tape.kernels import Array
from tape.kernels.jit import inlined, kernel
from tape.kernels.jit.codegen import DType

Record = np.record  # in a kernel, an entry of a structured array has its fields as attributes


def record(words: str, **arrays: int) -> DType:
    fields = [(name, np.int64, size) for name, size in arrays.items()]
    return np.dtype([*[(name, np.int64) for name in words.split()], *fields])


# A call's `group` counts from 1, as do the lists that start at `users` and go on at `next`. So many
# of its inputs are `missing`, and `height` products come after it. The rest is for a log's calls.
CALL = record("group users next missing height routine first inputs frame left")
# So many of its products are `left`, and `count` wait in the list at `head`.
GROUP = record("left count head place urgency panels is_packed")


def schedule(calls: Array, edges: Array, groups: Array) -> tuple[Array, Array]:
    """The numbers of the calls in order, and the bounds of the runs among those.

    A run is one call, or several of one group. An edge is a call, an earlier one that it needs, and
    a spare word, and they come sorted by the first. The records are zeros, but for a call's group.
    """
    order, ends, stack, waiting = np.zeros((4, len(calls) + 1), np.int64)
    runs = _schedule(calls, edges, groups, order, ends, stack, waiting)
    return order[:-1], ends[: runs + 1]


@kernel
def _schedule(
    calls: Array, edges: Array, groups: Array, order: Array, ends: Array, stack: Array,
    waiting: Array,
) -> int:  # fmt: skip
    ready = _link(calls, edges, groups, stack)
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
            edge, head = call.users, call.next
            while edge:
                user, edge = edges[edge - 1, 0], edges[edge - 1, 2]
                calls[user].missing -= 1
                if not calls[user].missing:
                    stack[ready], ready = user, ready + 1
        runs += 1
        ends[runs] = done
    return runs


@inlined
def _link(calls: Array, edges: Array, groups: Array, stack: Array) -> int:
    """Find each call's users and height, and stack those that can run at once."""
    for edge in range(len(edges)):
        maker = calls[edges[edge, 1]]
        edges[edge, 2], maker.users = maker.users, edge + 1
    for edge in range(len(edges) - 1, -1, -1):
        user, maker = calls[edges[edge, 0]], calls[edges[edge, 1]]
        user.missing += 1
        maker.height = max(maker.height, user.height + (user.group > 0))
    ready = 0
    for number in range(len(calls) - 1, -1, -1):
        groups[calls[number].group].left += 1
        if not calls[number].missing:
            stack[ready], ready = number, ready + 1
    return ready


@inlined
def _take(group: Record, groups: Array, waiting: Array, waits: int) -> int:
    """The list of a group's calls, which wait no longer."""
    last = waiting[group.place] = waiting[waits - 1]
    groups[last].place, head, group.left = group.place, group.head, group.left - group.count
    group.head = group.count = group.urgency = 0
    return int(head)
