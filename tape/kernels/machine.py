"""The kernel behind `tape.compile`: it runs a table of instructions on raw buffers.

A row of the table is an opcode, four operands and three sizes m, n and k. An operand holds a
region's number above `REGION_SHIFT` and a byte offset below it; region 0 is the arena, and
`bases` has the others' addresses.
The comments in `Op` give each instruction's operands, and n is their size unless they say more.
"""

import math
from enum import IntEnum, auto
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from tape.kernels import Array, activations, cross_entropy, products, rows
from tape.kernels.jit import inlined, kernel
from tape.kernels.vector import intrinsic, lanes, load, select, sqrt, store

REGION_SHIFT = 40


class Op(IntEnum):
    # a, b → y
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    LESS = auto()
    EQUAL = auto()
    POWER = auto()
    # x → y, settings
    COPY = auto()
    SQRT = auto()
    LOG = auto()
    LOG1P = auto()
    EXP = auto()
    TANH = auto()
    SIGMOID = auto()
    LEAKY_RELU = auto()
    ELU = auto()
    SOFTPLUS = auto()
    GELU = auto()
    # x or y, dy → dx, settings
    TANH_BACKWARD = auto()
    SIGMOID_BACKWARD = auto()
    LEAKY_RELU_BACKWARD = auto()
    ELU_BACKWARD = auto()
    SOFTPLUS_BACKWARD = auto()
    GELU_BACKWARD = auto()
    ZERO = auto()  # → y
    WHERE = auto()  # condition, a, b → y
    # spread, starts (m,), dense (m, n): dense[i, j] pairs with spread[starts[i] + j·k]
    GATHER = auto()
    GATHER_ADD = auto()
    SCATTER = auto()
    SCATTER_ADD = auto()
    # table (k, n), ids (m,), rows (m, n)
    LOOKUP = auto()
    LOOKUP_BACKWARD = auto()
    CHECK_IDS = auto()  # mask (m,), ids (m,) → ids that are below k, or −1 where the mask is 0
    ONE_HOT = auto()  # y (m, n) ← ids (m,)
    ARGMAX = auto()  # x (m, n) → the flat index of each row's first largest entry
    CROSS_ENTROPY = auto()  # logits (m, n), labels (m,) → losses (m,), slopes (m, n)
    CROSS_ENTROPY_BACKWARD = auto()  # slopes, labels, dlosses → dlogits
    MATVEC = auto()  # matrix (n, k), x → y
    ADD_VECMAT = auto()  # matrix (k, n), x → y
    PACK = auto()  # matrix (k, n), or (n, k) if m is 1 → panels
    MULTIPLY = auto()  # x (m, k), panels → y (m, n)
    ADD_MULTIPLY = auto()
    ADD_OUTER_PRODUCTS = auto()  # left (k, m), panels, y (m, n) ← right (k, n)


@intrinsic
def _at(_: Any, place: Any, shape: Any) -> Any:
    """The C-contiguous array at `place`, a pair: an array with its dtype, and its address."""
    is_tuple = isinstance(shape, types.BaseTuple)
    kind = types.Array(place[0].dtype, len(shape) if is_tuple else 1, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        sizes = cgutils.unpack_tuple(builder, args[1]) if is_tuple else [args[1]]
        strides = [context.get_constant(types.intp, kind.dtype.bitwidth // 8)]
        for size in reversed(sizes[1:]):
            strides.insert(0, builder.mul(strides[0], size))
        data = builder.inttoptr(builder.extract_value(args[0], 1), array.data.type)
        populate_array(array, data, sizes, strides, strides[-1], meminfo=None)
        return array._getvalue()

    return kind(place, shape), emit


@inlined
def _address(arena: Array, bases: Array, operand: int) -> Any:
    region = operand >> REGION_SHIFT
    base = bases[region] if region else np.intp(arena.ctypes.data)
    return base + (operand & ((1 << REGION_SHIFT) - 1))


@kernel
def run(table: Array, bases: Array, arena: Array, first: int, last: int) -> int:
    """Run rows first..last in the arena's dtype. Return −1, or the row that met a bad id."""
    for row in range(first, last):
        op, m, n, k = table[row, 0], table[row, 5], table[row, 6], table[row, 7]
        a = arena, _address(arena, bases, table[row, 1])
        b = arena, _address(arena, bases, table[row, 2])
        c = arena, _address(arena, bases, table[row, 3])
        d = arena, _address(arena, bases, table[row, 4])
        ids = _at((bases, b[1]), m)
        if op <= Op.POWER:
            _binary(op, _at(a, n), _at(b, n), _at(c, n))
        elif op <= Op.GELU:
            _unary(op, _at(a, n), _at(b, n), _at(c, 2))
        elif op <= Op.GELU_BACKWARD:
            _unary_backward(op, _at(a, n), _at(b, n), _at(c, n), _at(d, 2))
        elif op == Op.ZERO:
            rows.fill(_at(a, n), 0.0)
        elif op == Op.WHERE:
            _where(_at(a, n), _at(b, n), _at(c, n), _at(d, n))
        elif op <= Op.SCATTER_ADD:
            for i in range(m):
                spread = _at(a, ids[i] + max((n - 1) * k, 0) + 1)
                _move(op, spread, ids[i], k, _at(c, (m, n))[i])
        elif op == Op.LOOKUP:
            for i in range(m):
                rows.copy(_at(a, (k, n))[ids[i]], _at(c, (m, n))[i])
        elif op == Op.LOOKUP_BACKWARD:
            rows.scatter_add(_at(c, (m, n)), ids, _at(a, (k, n)))
        elif op == Op.CHECK_IDS:
            if not _check_ids(_at(a, m), ids, _at((bases, c[1]), m), k):
                return row
        elif op == Op.ONE_HOT:
            _one_hot(ids, _at(a, (m, n)))
        elif op == Op.ARGMAX:
            _argmax(_at(a, (m, n)), ids)
        elif op == Op.CROSS_ENTROPY:
            cross_entropy.forward(_at(a, (m, n)), ids, _at(c, m), _at(d, (m, n)))
        elif op == Op.CROSS_ENTROPY_BACKWARD:
            cross_entropy.backward(_at(a, (m, n)), ids, _at(c, m), _at(d, (m, n)))
        elif op == Op.MATVEC:
            products.matvec(_at(a, (n, k)), _at(b, k), _at(c, n))
        elif op == Op.ADD_VECMAT:
            products.add_vecmat(_at(b, k), _at(a, (k, n)), _at(c, n))
        else:
            panels = _at(b, ((n + lanes(arena) - 1) // lanes(arena), k, lanes(arena)))
            if op == Op.PACK:
                products.pack(_at(a, (n, k) if m else (k, n)), m == 1, panels)
            elif op == Op.ADD_OUTER_PRODUCTS:
                left, right = _at(a, (k, m)), _at(d, (k, n))
                products.add_outer_products(left, right, panels, _at(c, (m, n)))
            else:
                adding = op == Op.ADD_MULTIPLY
                products.multiply(_at(a, (m, k)), panels, _at(c, (m, n)), adding)
    return -1


@inlined
def _binary(op: int, a: Array, b: Array, y: Array) -> None:
    if op == Op.POWER:
        for i in range(y.size):
            y[i] = a[i] ** b[i]
        return
    for i in range(0, y.size, lanes(y)):
        u, v = load(a, i), load(b, i)
        if op == Op.ADD:
            store(y, i, u + v)
        elif op == Op.MUL:
            store(y, i, u * v)
        elif op == Op.SUB:
            store(y, i, u - v)
        elif op == Op.DIV:
            store(y, i, u / v)
        else:
            store(y, i, select(u < v if op == Op.LESS else u == v, 1, 0))


@inlined
def _unary(op: int, x: Array, y: Array, settings: Array) -> None:
    if op == Op.COPY:
        rows.copy(x, y)
    elif op == Op.TANH:
        activations.tanh(x, y)
    elif op == Op.SIGMOID:
        activations.sigmoid(x, y)
    elif op == Op.EXP:
        activations.exp(x, y)
    elif op == Op.LEAKY_RELU:
        activations.leaky_relu(x, y, np.float64(settings[0]))
    elif op == Op.ELU:
        activations.elu(x, y, np.float64(settings[0]), np.float64(settings[1]))
    elif op == Op.SOFTPLUS:
        activations.softplus(x, y)
    elif op == Op.GELU:
        activations.gelu(x, y)
    elif op == Op.SQRT:
        for i in range(0, y.size, lanes(y)):
            store(y, i, sqrt(load(x, i)))
    else:
        for i in range(y.size):
            y[i] = math.log(x[i]) if op == Op.LOG else math.log1p(x[i])


@inlined
def _unary_backward(op: int, saved: Array, dy: Array, dx: Array, settings: Array) -> None:
    if op == Op.TANH_BACKWARD:
        activations.tanh_backward(saved, dy, dx)
    elif op == Op.SIGMOID_BACKWARD:
        activations.sigmoid_backward(saved, dy, dx)
    elif op == Op.LEAKY_RELU_BACKWARD:
        activations.leaky_relu_backward(saved, dy, dx, np.float64(settings[0]))
    elif op == Op.ELU_BACKWARD:
        activations.elu_backward(saved, dy, dx, np.float64(settings[0]), np.float64(settings[1]))
    elif op == Op.SOFTPLUS_BACKWARD:
        activations.softplus_backward(saved, dy, dx)
    else:
        activations.gelu_backward(saved, dy, dx)


@inlined
def _where(condition: Array, a: Array, b: Array, y: Array) -> None:
    for i in range(0, y.size, lanes(y)):
        store(y, i, select(load(condition, i) == 0, load(b, i), load(a, i)))


@inlined
def _move(op: int, spread: Array, start: int, step: int, dense: Array) -> None:
    """One run of a gather or a scatter. A step of 0 broadcasts one way and sums the other."""
    if step == 1 and dense.size > 4:
        source, target = (spread[start:], dense) if op <= Op.GATHER_ADD else (dense, spread[start:])
        if op == Op.GATHER or op == Op.SCATTER:
            rows.copy(source, target)
        else:
            rows.add(source, target)
    elif step == 0 and op == Op.GATHER:
        rows.fill(dense, np.float64(spread[start]))
    elif step == 0 and op == Op.SCATTER_ADD:
        total = 0.0
        for j in range(dense.size):
            total += dense[j]
        spread[start] += total
    else:
        for j in range(dense.size):
            at = start + j * step
            if op <= Op.GATHER_ADD:
                dense[j] = spread[at] + dense[j] if op == Op.GATHER_ADD else spread[at]
            else:
                spread[at] = spread[at] + dense[j] if op == Op.SCATTER_ADD else dense[j]


@inlined
def _check_ids(mask: Array, ids: Array, checked: Array, count: int) -> bool:
    for i in range(len(ids)):
        if mask[i] != 0 and not 0 <= ids[i] < count:
            return False
        checked[i] = ids[i] if mask[i] != 0 else -1
    return True


@inlined
def _one_hot(ids: Array, y: Array) -> None:
    rows.fill(y, 0.0)
    for i in range(len(ids)):
        if ids[i] >= 0:
            y[i, ids[i]] = 1


@inlined
def _argmax(x: Array, winners: Array) -> None:
    for i in range(len(x)):
        best = 0
        for j in range(x.shape[1]):
            if x[i, j] > x[i, best] or (math.isnan(x[i, j]) and not math.isnan(x[i, best])):
                best = j
        winners[i] = i * x.shape[1] + best
