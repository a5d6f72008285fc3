"""A log of calls of small programs, and the records that describe them to a kernel.

The log is a row of words for each call: its routine's address, the slot of its first output, and
then for each input a slot, or else ~offset into a pool of bytes. A *slot* is one array and its
gradient. A *routine* is a record that points to those of its passes, inputs, outputs and flags.
Each call has a *frame*, which is the arena of its program, in which its outputs lie. Other
places are words as in the machine's table. Sizes count bytes.
"""

from collections.abc import Callable

from tape.kernels import Array
from tape.kernels.jit import inlined, kernel
from tape.kernels.jit.addresses import record_at
from tape.kernels.jit.codegen import DType
from tape.machine.scheduler import Record, record

# It has so many inputs, outputs and flags, and the addresses of their records and of its passes'.
ROUTINE = record("constants frame in_python inputs outputs flag_count", records=4)
# The bounds of its tables `before` and `after` a product, of which it has none if `matrix` is −1:
# (m, k) at `left` times that input, or its transpose, gives (m, n) at `result`.
PASS = record("matrix transposed m k n left result itemsize multiply", before=2, after=2)
# The outputs whose gradients `reach` it, as a mask; whether backward adds to its gradient
# `directly`; and the shares that wait: the two factors of a product, and ids with their rows.
INPUT = record("reach directly", places=4, sizes=4)
OUTPUT = record("value grad size")  # `grad` is −1 if it has none
FLAG = record("mask place")  # a byte that says whether any of those outputs has a gradient

# `maker` counts calls from 1, and `user` says whether a later call reads it. So many bytes of
# the gradient are `unset`: they are zeroed at its first use, which brings them into the cache.
# A float32 gradient of so many `entries` that has very many `uses` has a `wide` total in float64.
SLOT = record("value grad maker user reached directly unset wide entries uses", groups=2, shares=4)


@inlined
def routine(call: Record) -> Record:
    return record_at(call.routine, ROUTINE)  # type: ignore[no-any-return]


def _records(position: int, dtype: DType) -> Callable[[Record, int], Record]:
    """The function that finds one of a call's records of this kind, by its number."""
    size = dtype.itemsize
    return inlined(lambda call, i: record_at(routine(call).records[position] + i * size, dtype))


pass_of, input_of, output_of, flag_of = map(_records, range(4), (PASS, INPUT, OUTPUT, FLAG))


@kernel
def frames_size(log: Array) -> int:
    at = size = 0
    while at < len(log):
        one = record_at(log[at], ROUTINE)
        at, size = at + 2 + one.inputs, size + one.frame
    return size


@kernel
def read(log: Array, frame: int, calls: Array, slots: Array, edges: Array) -> tuple[int, int, int]:
    """Fill in calls, slots and the scheduler's edges. Returns how many calls, edges and groups."""
    at = count = linked = groups = 0
    while at < len(log):
        call = calls[count]
        call.routine, call.first, call.inputs, call.frame = log[at], log[at + 1], at + 2, frame
        at, frame = at + 2 + routine(call).inputs, frame + routine(call).frame
        for source in log[call.inputs : at]:
            if source >= 0 and slots[source].maker:
                edges[linked, 0], edges[linked, 1] = count, slots[source].maker - 1
                slots[source].user, linked = 1, linked + 1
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
    return count, linked, groups
