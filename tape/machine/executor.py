"""Running a log of calls, forward or backward, in the order that `scheduler` found."""

import functools

import numpy as np

from tape.kernels import Array, Shape, products
from tape.kernels.jit import inlined, kernel, team
from tape.kernels.jit.addresses import Parameter, address_of, array_at, move, zero
from tape.kernels.jit.codegen import FLOAT32, FLOAT64, INT8, INT64, DType
from tape.kernels.matmul import WORTH_PACKING
from tape.kernels.vector import BYTES
from tape.machine.records import flag_of, input_of, output_of, pass_of, routine
from tape.machine.scheduler import Record
from tape.machine.table import locate, run_rows

FORWARD, BACKWARD = 0, 1
DONE, FAILED = -1, -2


@inlined
def _reached(call: Record, slots: Array) -> int:
    """A bit for each of its outputs that has a gradient. The last bit serves all that follow."""
    mask = 0
    for i in range(routine(call).outputs):
        mask |= slots[call.first + i].reached << min(i, 62)
    return mask


@inlined
def _is_due(call: Record, slots: Array, direction: int) -> bool:
    """Backward passes over a call that no gradient has reached."""
    return direction == FORWARD or _reached(call, slots) != 0


@kernel
def clear(log: Array, calls: Array, slots: Array, order: Array) -> None:
    """Forget any earlier backward pass over these calls."""
    for number in order:
        call = calls[number]
        for source in log[call.inputs : call.inputs + routine(call).inputs]:
            if source >= 0:
                slots[source].directly = 0
                slots[source].shares[:] = 0
        for i in range(routine(call).outputs):
            output = output_of(call, i)
            slot = slots[call.first + i]
            slot.reached, slot.grad = 0, call.frame + output.grad
            slot.unset = output.size if output.grad >= 0 else 0


@kernel
def reach(log: Array, calls: Array, slots: Array, order: Array) -> None:
    """Mark the slots that gradients will flow into, and add up the sizes of their shares."""
    for number in order[::-1]:
        call = calls[number]
        mask = _reached(call, slots)
        for i in range(routine(call).inputs if mask else 0):
            one, source = input_of(call, i), log[call.inputs + i]
            if one.directly:  # it is added to even so, if only zeros
                slots[source].directly = 1
                slots[source].reached |= one.reach & mask != 0
            for side in range(4 if one.reach & mask else 0):
                slots[source].shares[side] += one.sizes[side]


@kernel
def reserve(
    calls: Array, groups: Array, order: Array, ends: Array, direction: int
) -> tuple[int, int]:
    """Choose the matrices to pack.

    Returns the bytes for those, after the rows of any one run; and the multiply-adds with them.
    """
    size = work = 0
    for group in groups:
        group.panels = group.is_packed = 0
    for run in range(len(ends) - 1):
        rows = width = 0
        for number in order[ends[run] : ends[run + 1]]:
            one = pass_of(calls[number], direction)
            if one.matrix >= 0:
                rows, width = rows + one.m, (one.k + one.n) * one.itemsize
                if rows >= WORTH_PACKING:
                    panels = (one.n * one.itemsize + BYTES - 1) // BYTES
                    groups[calls[number].group].panels = panels * one.k * BYTES
                    work += one.m * one.k * one.n
        size = max(size, (rows * width // BYTES + 1) * BYTES)
    for group in groups:
        if group.panels:
            group.panels, size = size, size + group.panels
    return size, work


@kernel
def execute(
    log: Array, pool: Array, calls: Array, slots: Array, groups: Array, order: Array, ends: Array,
    direction: int, bases: Array, scratch: Array, board: Array, job: Array, done: int,
) -> int:  # fmt: skip
    """Returns DONE or FAILED; or else the number of a run of one call, which needs Python.

    `bases` are then that call's. Run it, and go on with its number as `done`, which at first is −1.
    A slot's `shares` say where the next go. `job` has room to describe a product, and starts with
    the number of threads that may share one.
    """
    for number in range(max(done, 0), len(ends) - 1):
        run = len(ends) - 2 - number if direction else number
        members = order[ends[run] : ends[run + 1]]
        if calls[members[0]].group:
            for member in members:
                call, one = calls[member], pass_of(calls[member], direction)
                call.left = 0  # unless it takes part in the product
                if one.matrix >= 0 and _is_due(call, slots, direction):
                    _point(log, pool, call, slots, bases, direction)
                    if run_rows(one.before[0], one.before[1], bases, call.frame):
                        return FAILED
                    call.left = locate(one.left, bases.ctypes.data, call.frame)
            _multiply(
                log, calls, slots, groups, members, direction, scratch.ctypes.data, board, job
            )
        for member in members:
            call, one = calls[member], pass_of(calls[member], direction)
            if _is_due(call, slots, direction):
                _point(log, pool, call, slots, bases, direction)
                if routine(call).in_python and number != done:
                    return number
                if run_rows(one.after[0], one.after[1], bases, call.frame):
                    return FAILED
                if direction == BACKWARD:
                    _hand_on(log, call, slots, bases)
    return DONE


@inlined
def _point(
    log: Array, pool: Array, call: Record, slots: Array, bases: Array, direction: int
) -> None:
    """The regions are the arena, constants, scratch, and each input's value and gradient."""
    bases[1] = routine(call).constants
    for i in range(routine(call).inputs):
        source = log[call.inputs + i]
        if source < 0:
            bases[3 + 2 * i] = np.int64(pool.ctypes.data) + ~source
        else:
            bases[3 + 2 * i], bases[4 + 2 * i] = slots[source].value, slots[source].grad
            if direction == BACKWARD and input_of(call, i).directly:
                _start(slots[source])
    for i in range(routine(call).outputs if direction == BACKWARD else 0):
        slot = slots[call.first + i]
        _start(slot)
        if slot.wide:
            grad, wide = _both(slot)
            for j in range(slot.entries):
                grad[j] += wide[j]
            slot.wide = 0
    for i in range(routine(call).flag_count if direction == BACKWARD else 0):
        flag = flag_of(call, i)
        array_at(call.frame + flag.place, (1,), INT8)[0] = flag.mask & _reached(call, slots) != 0


@inlined
def _start(slot: Record) -> None:
    if slot.unset:
        zero(slot.grad, slot.unset)
        slot.unset = 0


@inlined
def _set_aside(slot: Record) -> None:
    """See `core.long_sums`."""
    slot.uses += 1
    if slot.uses > max(64, slot.entries // 256):
        grad, wide = _both(slot)
        for i in range(slot.entries):
            wide[i], grad[i] = wide[i] + grad[i], 0
        slot.uses = 0


@inlined
def _both(slot: Record) -> tuple[Array, Array]:
    shape = (slot.entries,)
    return array_at(slot.grad, shape, FLOAT32), array_at(slot.wide, shape, FLOAT64)


@inlined
def _hand_on(log: Array, call: Record, slots: Array, bases: Array) -> None:
    mask = _reached(call, slots)
    for i in range(routine(call).inputs):
        one = input_of(call, i)
        if one.directly and slots[log[call.inputs + i]].wide:
            _set_aside(slots[log[call.inputs + i]])
        for side in range(4 if one.reach & mask else 0):
            if one.sizes[side]:
                places = slots[log[call.inputs + i]].shares
                start = locate(one.places[side], bases.ctypes.data, call.frame)
                move(start, places[side], one.sizes[side])
                places[side] += one.sizes[side]


@kernel
def _multiply(
    log: Array, calls: Array, slots: Array, groups: Array, members: Array, direction: int,
    scratch: int, board: Array, job: Array,
) -> None:  # fmt: skip
    """The products of a run: one by one, or if the matrix is worth packing, as one."""
    group, start = groups[calls[members[0]].group], np.int64(scratch)
    end, rows, matrix, last = start, 0, 0, pass_of(calls[members[0]], direction)
    for member in members:
        call, one = calls[member], pass_of(calls[member], direction)
        if call.left:
            matrix, last = slots[log[call.inputs + one.matrix]].value, one
            left, result = call.left, call.frame + one.result
            if group.panels:
                move(left, end, one.m * one.k * one.itemsize)
                end, rows = end + one.m * one.k * one.itemsize, rows + one.m
            else:
                _describe(job, one, (left, matrix, result, 0, 0, one.m))
                team.share(board, 1, one.multiply, *_parts(job, 1))
    if not rows:
        return
    _describe(job, last, (start, matrix, end, start + group.panels, group.is_packed, rows))
    count = max(min(job[0], rows * last.k * last.n // team.WORTH_A_SEAT), 1)
    team.share(board, count, last.multiply, *_parts(job, count))
    group.is_packed = 1
    for member in members:
        call, one = calls[member], pass_of(calls[member], direction)
        if call.left:
            move(end, call.frame + one.result, one.m * one.n * one.itemsize)
            end += one.m * one.n * one.itemsize


@inlined
def _describe(job: Array, one: Record, words: tuple[int | np.int64, ...]) -> None:
    for i, word in enumerate((*words, one.k, one.n, one.transposed)):
        job[1 + i] = word


@inlined
def _parts(job: Array, count: int) -> Shape:
    """What makes `team.share` call a `multiplier` with each part's number."""
    return 0, 1, count, np.int64(job.ctypes.data)  # type: ignore[return-value]


@functools.cache
def multiplier(dtype: DType) -> int:
    """The address of the kernel for products in this dtype. No other dtype's is compiled."""
    width = BYTES // dtype.itemsize

    def multiply(part: int, count: int, job: int) -> bool:
        _, left, right, result, packed, is_packed, m, k, n, transposed = array_at(job, (10,), INT64)
        a = array_at(left, (m, k), dtype)
        b = array_at(right, (n, k) if transposed else (k, n), dtype)
        c = array_at(result, (m, n), dtype)
        if packed:
            panels = array_at(packed, ((n + width - 1) // width, k, width), dtype)
            fours = (len(panels) + 3) // 4  # as a tile takes them
            first, last = fours * part // count * 4, fours * (part + 1) // count * 4
            first, last = min(first, len(panels)), min(last, len(panels))
            if not is_packed:
                products.pack_some(b, transposed > 0, panels, first, last)
            products.multiply_some(a, panels, c, products.ASSIGN, first, last)
        for i in range(0 if packed else m):
            if transposed:
                products.matvec(b, a[i], c[i])
            else:
                products.vecmat(a[i], b, c[i])
        return True

    return address_of(kernel(multiply), (Parameter(INT64),) * 3)[0]
