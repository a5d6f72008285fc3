"""A program with addresses: the layout of its arena, and its table of instructions."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from tape import deferred
from tape.compiler import batching
from tape.compiler.assembly import Assembler, Buffer, Instruction, Value
from tape.compiler.sources import Sources
from tape.core import Tensor
from tape.kernels import Array, machine, vector
from tape.ops import checks

_INTEGER = np.dtype(np.intp)
_LISTED = 12  # instructions of each pass that a description shows


class Plan:
    """What one recording became. It runs for any arguments of the same shapes and dtypes.

    `seeds` pairs each value that backward starts from with its gradient, and Python reads the
    gradients of `inputs` afterwards. `runners` has the two ways to call a plan.
    """

    def __init__(
        self, sources: Sources, dtype: np.dtype[Any], seeds: list[tuple[Value, Value]],
        inputs: Iterable[Value] = (), deferring: bool = False,
    ) -> None:  # fmt: skip
        batching.merge_products(sources.program, [value for value, _ in seeds])
        assembler = Assembler(dtype, deferring)
        self._forward = sources.program.assemble(assembler, seeds)
        self._instructions, self._dtype = assembler.instructions, dtype
        self._bindings, self._draws, self._checks = sources.bindings, sources.draws, sources.checks
        self._products, self._sparse_rows = assembler.products, assembler.sparse_rows
        self._receivers = [b.value.buffer.region for b in self._bindings if b.value.buffer.gradient]

        shared = [x.buffer.gradient for x in inputs] + [seed for _, seed in seeds]
        shared += [value for values in self._products + self._sparse_rows for value in values]
        for value in filter(None, shared):
            value.buffer.pinned = True
        shared += [*sources.values.values(), *(x for x, *_ in sources.feeds + sources.draws)]
        pinned = [value.buffer for value in shared if value and value.buffer.pinned]
        self._size, constants = _place_buffers(self._instructions, pinned, dtype)
        self._constants = np.zeros(sum(_bytes(one, dtype) for one in constants), np.uint8)
        for buffer in constants:
            with np.errstate(over="ignore"):
                self._view(self._constants, Value(buffer, 0, (buffer.size,)))[...] = buffer.content
        self._constants = self._constants.view(dtype)
        self._table = np.array([self._encode(one) for one in self._instructions], np.int64)
        self._table = self._table.reshape(-1, 8)
        self._factors: list[Any] = [
            (w.buffer.region, *[self._viewer(x.shaped(x.size)) for x in factors])
            for w, *factors in self._products
        ]

        regions = 1 + 2 * len(self._bindings)
        self._arrays: list[Any] = [None] * regions  # keeps alive what `_bases` points to
        self._bases = np.zeros(regions, np.intp)

    def bind(self, args: list[Any]) -> bool:
        """Find the tensors' data. False means that one has changed too much for this plan."""
        for source, value, dtype, requires_grad in self._bindings:
            tensor: Any = args[source] if type(source) is int else source
            data, region = tensor.data, value.buffer.region
            if data.shape != value.shape or data.dtype != dtype:
                return False
            if tensor.requires_grad != requires_grad:
                return False
            if data is not self._arrays[region]:  # a copy made here is made again at each call
                self._point(region, np.asarray(data, self._dtype, order="C"))
        return True

    def _new_arena(self) -> Array:
        arena = np.empty(self._size // self._dtype.itemsize + vector.BYTES, self._dtype)
        if self._size > 1 << 16:  # start on a cache line, where that repays finding one
            arena = arena[-arena.ctypes.data % vector.BYTES // arena.itemsize :]
        arena[: len(self._constants)] = self._constants
        return arena

    def _run_forward(self, arena: Array, args: list[Any], random: Any) -> None:
        """Draw from `random.rng`, run and check. No gradient has changed if this raises."""
        for value, draw, settings in self._draws:
            self._view(arena, value)[...] = draw(random.rng, *settings(args))
        failed = machine.run(self._table, self._bases, arena, 0, self._forward)
        if failed >= 0:
            self._refuse_ids(arena, self._instructions[failed])
        for rule, xs in self._checks:
            rule(*[self._view(arena, x) if type(x) is Value else np.asarray(x(args)) for x in xs])  # type: ignore[operator]

    def _run_backward(self, arena: Array, bases: Array, args: list[Any]) -> None:
        for region in self._receivers:
            grad = self._tensor(region, args)._receive()
            if grad is not self._arrays[region + 1]:
                if (
                    grad.shape != self._bindings[region // 2].value.shape
                    or grad.dtype != self._dtype
                ):
                    raise RuntimeError(
                        "backward: a tensor changed shape or dtype after it was used"
                    )
                self._point(region + 1, grad)
            bases[region + 1] = self._bases[region + 1]
        machine.run(self._table, bases, arena, self._forward, len(self._table))
        for region, left, right in self._factors:
            deferred.add_outer(self._tensor(region, args), left(arena), right(arena))
        for table, ids, rows in self._sparse_rows:
            sparse = self._tensor(table.buffer.region, args)
            sparse.accumulate(self._view(arena, rows), at=self._view(arena, ids))

    def _tensor(self, region: int, args: list[Any]) -> Tensor:
        source = self._bindings[region // 2].source
        return args[source] if isinstance(source, int) else source

    def _point(self, region: int, array: Array) -> None:
        self._arrays[region], self._bases[region] = array, array.ctypes.data

    def _byte(self, value: Value) -> int:
        return value.buffer.offset + value.start * _entries(value.buffer, self._dtype).itemsize

    def _encode(self, instruction: Instruction) -> list[int]:
        op, operands, sizes, _ = instruction
        codes = [x.buffer.region << machine.REGION_SHIFT | self._byte(x) for x in operands]
        return [op.value, *codes, *[0] * (4 - len(codes)), *sizes]

    def _view(self, arena: Array, value: Value) -> Array:
        buffer, start, shape, _ = value
        memory = self._arrays[buffer.region] if buffer.region else arena
        dtype = _INTEGER if buffer.integer else self._dtype
        return np.ndarray(shape, dtype, memory, buffer.offset + start * dtype.itemsize)

    def _viewer(self, value: Value) -> Callable[[Array], Array]:
        """`_view` of one value, for use at every call. A vector is just a slice of the arena."""
        if len(value.shape) != 1 or value.buffer.region or value.buffer.integer:
            return lambda arena: self._view(arena, value)
        start = self._byte(value) // self._dtype.itemsize
        return operator.itemgetter(slice(start, start + value.size))

    def _refuse_ids(self, arena: Array, instruction: Instruction) -> NoReturn:
        mask, ids, _ = (self._view(arena, x) for x in instruction.operands)
        op, what = instruction.about or ("compile", "id")
        checks.ids_below(op, what, ids[mask != 0], instruction.sizes[2])
        raise AssertionError("the machine refused ids that are in range")

    def __str__(self) -> str:
        lines = [
            f"{self._dtype}, {len(self._bindings)} tensors, {len(self._draws)} random draws, "
            f"{len(self._checks)} checks, an arena of {self._size / 1000:,.1f} kB"
        ]
        passes = {"forward": self._instructions[: self._forward]}
        if self._forward < len(self._instructions):
            passes["backward"] = self._instructions[self._forward :]
        for name, instructions in passes.items():
            counts = Counter(one.op.name.lower() for one in instructions).most_common()
            summary = ", ".join(f"{count} {op}" for op, count in counts)
            lines.append(f"{name}: {len(instructions)} instructions ({summary})")
            for op, operands, _, _ in instructions[:_LISTED]:
                lines.append(f"  {op.name.lower():<24}" + "  ".join(map(self._place, operands)))
            if len(instructions) > _LISTED:
                lines.append(f"  ... and {len(instructions) - _LISTED} more")
        for w, left, right in self._products:
            lines.append(f"then {left.shape}.T @ {right.shape} is added for {self._place(w)}")
        return "\n".join(lines)

    def _place(self, value: Value) -> str:
        number, is_gradient = divmod(value.buffer.region - 1, 2)
        home = f"tensor{number}{'.grad' * is_gradient}" if number >= 0 else f"@{self._byte(value)}"
        return f"{home}{list(value.shape)}"


def _entries(buffer: Buffer, dtype: np.dtype[Any]) -> np.dtype[Any]:
    return _INTEGER if buffer.integer else dtype


def _bytes(buffer: Buffer, dtype: np.dtype[Any]) -> int:
    size = buffer.size * _entries(buffer, dtype).itemsize
    return size + -size % vector.BYTES


def _place_buffers(
    instructions: list[Instruction], pinned: list[Buffer], dtype: np.dtype[Any]
) -> tuple[int, list[Buffer]]:
    """Give each buffer its offset, and return the arena's size and the constants that start it.

    A buffer takes the place of the one of its size that died last, which is likely still cached.
    """
    last_use = {x.buffer: row for row, one in enumerate(instructions) for x in one.operands}
    free: defaultdict[int, list[int]] = defaultdict(list)
    sizes: dict[Buffer, int] = {}
    end = 0

    def place(buffer: Buffer) -> None:
        nonlocal end
        if buffer.region or buffer in sizes:
            return
        size = sizes[buffer] = _bytes(buffer, dtype)
        if free[size] and not buffer.pinned:
            buffer.offset = free[size].pop()
        else:
            buffer.offset, end = end, end + size

    constants = [b for b in dict.fromkeys([*pinned, *last_use]) if b.content is not None]
    for buffer in constants + pinned:
        place(buffer)
    for row, instruction in enumerate(instructions):
        buffers = dict.fromkeys(x.buffer for x in instruction.operands)
        for buffer in buffers:
            place(buffer)
        for buffer in buffers:
            if last_use[buffer] == row and not (buffer.pinned or buffer.region):
                free[sizes[buffer]].append(buffer.offset)
    return end, constants
