"""A program with addresses: one arena, one table of instructions, and the steps of a call."""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from tape import deferred, rules
from tape.compiler import arguments, batching
from tape.compiler.arguments import Argument, CompileError
from tape.compiler.assembly import Assembler, Buffer, Instruction, Value
from tape.compiler.sources import Sources
from tape.core import Tensor, _wrap
from tape.kernels import Array, blas, machine, vector
from tape.ops import checks

FINISHED = rules.Pass(finished=True)  # the origin of results: they are constants to any graph
_LISTED = 12  # instructions of each pass that a description shows
Reader = Callable[[list[Any]], Any]


class Plan:
    """What one recording became. It runs for any arguments of the same shapes and dtypes."""

    def __init__(
        self, sources: Sources, dtype: np.dtype[Any], result: Any, loss: Tensor | None
    ) -> None:
        start = None if loss is None else sources.floats(loss)
        arguments.mapped(lambda x: sources.kept(x) if isinstance(x, Tensor) else None, result)
        batching.merge_products(sources.program, start)
        assembler = Assembler(dtype)
        self._forward = sources.program.assemble(assembler, start)
        self._instructions, self._dtype = assembler.instructions, dtype
        self._bindings, self._large_products = sources.bindings, assembler.large_products
        self._sparse_rows = assembler.sparse_rows
        self._backward = loss is not None

        outside = [*sources.values.values(), *(v for v, *_ in sources.feeds + sources.draws)]
        outside += [value for values in self._sparse_rows for value in values]
        pinned = [value.buffer for value in outside if value.buffer.pinned]
        size, constants = _place_buffers(self._instructions, pinned, dtype)
        raw = np.zeros(size + vector.BYTES, np.uint8)
        self._arena = raw[-raw.ctypes.data % vector.BYTES :][:size]
        for buffer in constants:
            with np.errstate(over="ignore"):
                self._view(Value(buffer, 0, (buffer.size,)))[...] = buffer.content
        self._table = np.array([self._encode(one) for one in self._instructions], np.int64)
        self._table = self._table.reshape(-1, 8)
        self._like = np.empty(0, dtype)

        regions = 1 + 2 * len(self._bindings)
        self._arrays: list[Any] = [self._arena] + [None] * (regions - 1)  # keeps them alive
        self._bases = np.full(regions, self._arena.ctypes.data, np.intp)
        self._receivers = [b for b in self._bindings if b.value.buffer.gradient is not None]
        self._feeds = [(self._view(value), recipe) for value, recipe in sources.feeds]
        self._draws = [(self._view(value), *rest) for value, *rest in sources.draws]
        self._checks = [(rule, [self._reader(x) for x in xs]) for rule, xs in sources.checks]
        self._result = self._copier(sources, result)

    def bind(self, args: list[Any]) -> bool:
        """Find the tensors' data. False means that one has changed too much for this plan."""
        for source, value, dtype, requires_grad in self._bindings:
            tensor = args[source] if isinstance(source, int) else source
            data, region = tensor.data, value.buffer.region
            if data.shape != value.shape or data.dtype != dtype:
                return False
            if tensor.requires_grad != requires_grad:
                return False
            if data is not self._arrays[region]:  # a copy made here is made again at each call
                self._point(region, np.asarray(data, self._dtype, order="C"))
        return True

    def run(self, args: list[Any], rng: np.random.Generator) -> Any:
        """Forward, the checks, and only then backward, so that an error changes no gradient."""
        for view, recipe in self._feeds:
            view[...] = recipe(args)
        for view, draw, settings in self._draws:
            view[...] = draw(rng, *settings(args))
        failed = machine.run(self._table, self._bases, self._like, 0, self._forward)
        if failed >= 0:
            self._refuse_ids(self._instructions[failed])
        for rule, readers in self._checks:
            rule(*[np.asarray(read(args)) for read in readers])
        result = self._result(args)
        if self._backward:
            with deferred.turn():
                self._run_backward(args)
        return result

    def _run_backward(self, args: list[Any]) -> None:
        for source, value, _, _ in self._receivers:
            grad = (args[source] if isinstance(source, int) else source)._receive()
            if grad is not self._arrays[value.buffer.region + 1]:
                self._point(value.buffer.region + 1, grad)
        machine.run(self._table, self._bases, self._like, self._forward, len(self._table))
        for left, right, dw in self._large_products:
            blas.add_product(self._view(left).T, self._view(right), self._view(dw))
        for table, ids, rows in self._sparse_rows:
            tensor: Any = self._bindings[table.buffer.region // 2].source
            tensor.accumulate(self._view(rows), at=self._view(ids))

    def _point(self, region: int, array: Array) -> None:
        self._arrays[region], self._bases[region] = array, array.ctypes.data

    def _byte(self, value: Value) -> int:
        return value.buffer.offset + value.start * _entries(value.buffer, self._dtype).itemsize

    def _encode(self, instruction: Instruction) -> list[int]:
        op, operands, sizes, _ = instruction
        codes = [x.buffer.region << machine.REGION_SHIFT | self._byte(x) for x in operands]
        return [op.value, *codes, *[0] * (4 - len(codes)), *sizes]

    def _view(self, value: Value) -> Array:
        memory = self._arrays[value.buffer.region] if value.buffer.region else self._arena
        return np.ndarray(
            value.shape, _entries(value.buffer, self._dtype), memory, self._byte(value)
        )

    def _reader(self, x: Value | Reader) -> Reader:
        if not isinstance(x, Value):
            return x
        if x.buffer.region:
            return lambda _: self._view(x)
        view = self._view(x)
        return lambda _: view

    def _copier(self, sources: Sources, x: Any) -> Reader:
        """How to copy out what the function returned."""
        if type(x) is Argument:
            recipe = arguments.recipe(x)
            return lambda args: copy.copy(recipe(args))
        if isinstance(x, Tensor):
            read, dtype = self._reader(sources.floats(x)), x.dtype
            return lambda args: _wrap(read(args).astype(dtype), False, FINISHED)
        if type(x) is tuple:  # the usual case, and quicker than the next
            parts = [self._copier(sources, item) for item in x]
            return lambda args: tuple([part(args) for part in parts])
        if isinstance(x, tuple | list) or type(x) is dict:
            tree = arguments.mapped(lambda item: self._copier(sources, item), x)
            return lambda args: arguments.mapped(lambda part: part(args), tree)
        if x is not None and not isinstance(x, np.ndarray | np.generic | int | float | str):
            raise CompileError(
                f"tape.compile: cannot return a {type(x).__name__}; return tensors, arrays and "
                "numbers, in tuples, lists or dicts"
            )
        frozen = copy.copy(x)
        return lambda _: copy.copy(frozen)

    def _refuse_ids(self, instruction: Instruction) -> NoReturn:
        mask, ids, _ = map(self._view, instruction.operands)
        op, what = instruction.about or ("compile", "id")
        checks.ids_below(op, what, ids[mask != 0], instruction.sizes[2])
        raise AssertionError("the machine refused ids that are in range")

    def __str__(self) -> str:
        lines = [
            f"{self._dtype}, {len(self._bindings)} tensors, {len(self._draws)} random draws, "
            f"{len(self._checks)} checks, an arena of {self._arena.size / 1000:,.1f} kB"
        ]
        passes = {"forward": self._instructions[: self._forward]}
        if self._backward:
            passes["backward"] = self._instructions[self._forward :]
        for name, instructions in passes.items():
            counts = Counter(one.op.name.lower() for one in instructions).most_common()
            summary = ", ".join(f"{count} {op}" for op, count in counts)
            lines.append(f"{name}: {len(instructions)} instructions ({summary})")
            for op, operands, _, _ in instructions[:_LISTED]:
                lines.append(f"  {op.name.lower():<24}" + "  ".join(map(self._place, operands)))
            if len(instructions) > _LISTED:
                lines.append(f"  ... and {len(instructions) - _LISTED} more")
        for left, right, dw in self._large_products:
            lines.append(f"then by BLAS: {self._place(dw)} += {left.shape}.T @ {right.shape}")
        return "\n".join(lines)

    def _place(self, value: Value) -> str:
        number, is_gradient = divmod(value.buffer.region - 1, 2)
        home = f"tensor{number}{'.grad' * is_gradient}" if number >= 0 else f"@{self._byte(value)}"
        return f"{home}{list(value.shape)}"


def _entries(buffer: Buffer, dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.intp) if buffer.integer else dtype


def _place_buffers(
    instructions: list[Instruction], pinned: list[Buffer], dtype: np.dtype[Any]
) -> tuple[int, list[Buffer]]:
    """Give each buffer its offset, and return the arena's size and the constants in it.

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
        size = buffer.size * _entries(buffer, dtype).itemsize
        size = sizes[buffer] = size + -size % vector.BYTES
        if free[size] and not buffer.pinned:
            buffer.offset = free[size].pop()
        else:
            buffer.offset, end = end, end + size

    for buffer in pinned:
        place(buffer)
    for row, instruction in enumerate(instructions):
        buffers = dict.fromkeys(x.buffer for x in instruction.operands)
        for buffer in buffers:
            place(buffer)
        for buffer in buffers:
            if last_use[buffer] == row and not (buffer.pinned or buffer.region):
                free[sizes[buffer]].append(buffer.offset)
    return end, [buffer for buffer in sizes if buffer.content is not None]
