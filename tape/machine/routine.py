"""A small program, forward and backward, in the form in which `kernels.calls` runs it.

Each pass stops for at most one product with an input, so that many calls can share that product.
"""

from typing import NamedTuple

import numpy as np

from tape.kernels import agenda, blas, calls, threads
from tape.machine import memory, passes
from tape.machine.emitting import FLOATS
from tape.machine.plan import Plan, Stage
from tape.tracing import primitives
from tape.tracing.program import INPUT, Node

# Bytes that one may use. Waiting gains a larger one nothing, and costs it its threads.
LARGEST = 1 << 20
_LARGE = 4 * threads.WORTH_SPLITTING  # multiply-adds of a product that is better off by itself


class Input(NamedTuple):
    """`total` is its gradient before and after. A `share` of some `kind` is two arrays."""

    value: Node
    total: tuple[Node, Node] | None = None
    kind: int = -1
    share: tuple[Node, ...] = ()


class _Product(NamedTuple):
    matrix: int  # among the inputs
    transposed: bool
    left: Node
    result: Node


class Routine:
    """It lives at `address`, which is 0 if the program needs Python or is too large.

    `outputs` pair each result with the input of its gradient, if it takes one. The first inputs lie
    `in_slots`, and so other calls may have the same. A call's frame has `size` bytes.
    """

    def __init__(
        self, forward: list[Node], backward: list[Node], inputs: list[Input], in_slots: int,
        outputs: list[tuple[Node, Node | None]],
    ) -> None:  # fmt: skip
        values, seeds = [y for y, _ in outputs], [dy for _, dy in outputs if dy]
        updates = [x.total[::-1] for x in inputs if x.total]
        shares = [node for x in inputs for node in x.share]
        needed = passes.needed(forward + backward, [*values, *shares, *[x for x, _ in updates]])
        matrices = {(x.value, t): i for i, x in enumerate(inputs[:in_slots]) for t in (False, True)}
        first = _cut(forward, needed, matrices)
        back = {(inputs[first.matrix].value, not first.transposed): first.matrix} if first else {}
        second = _cut(backward, needed, back)
        stages = [*_stages(forward, first, values, []), *_stages(backward, second, seeds, shares)]
        regions = [
            node
            for x in inputs
            for node in (x.value, x.total[0] if x.total else Node(INPUT, (), {}))
        ]
        scratch = Node(INPUT, (), {})
        plan = self._plan = Plan(stages, [scratch, *regions], updates, True, scratch=scratch)
        self.size, self.address = memory.aligned(max(plan.size, 1)), 0
        if (bounds := plan.bounds()) is None or plan.scratch_size > LARGEST:
            return

        def pass_record(bounds: list[int], product: _Product | None) -> list[int]:
            if product is None:
                return [bounds[0], bounds[0], bounds[2], -1, *[0] * 8]
            matrix, transposed, left, result = product
            places = plan.place(left), plan.place(result)
            dtype = result.dtype.itemsize, calls.multiplier(result.dtype)
            return [*bounds, matrix, transposed, *left.shape, result.shape[1], *places, *dtype]

        words = [plan.regions.bases[memory.CONSTANTS], self.size, len(inputs), len(outputs)]
        words += pass_record(bounds[:3], first) + pass_record(bounds[2:], second)
        for x in inputs:
            share = [*map(plan.place, x.share), *map(_size, x.share)]
            words += [x.total is not None, x.kind, *(share or [0] * 4)]
        for y, dy in outputs:
            words += [plan.place(y), plan.place(dy) if dy else -1, _size(y)]
        self._records = np.array(words, agenda.ROUTINE[0])
        self.address = self._records.ctypes.data


def _size(node: Node) -> int:
    return memory.View.new(node.shape, node.dtype).buffer.size


def _cut(
    nodes: list[Node], needed: set[Node], matrices: dict[tuple[Node, bool], int]
) -> _Product | None:
    """Make an input of the first product with one of these matrices, transposed or not."""
    for node in nodes:
        if node in needed and node.primitive is primitives.matmul and len(node.shape) == 2:
            left, right = node.inputs
            transposed = right.primitive is primitives.transpose
            matrix = matrices.get((right.inputs[0] if transposed else right, transposed))
            (m, k), n = left.shape, node.shape[1]
            is_small = 0 < m * k * n < _LARGE and k <= blas.LONG and node.dtype in FLOATS
            if matrix is not None and is_small:
                node.primitive, node.inputs = INPUT, ()
                return _Product(matrix, transposed, left, node)
    return None


def _stages(
    nodes: list[Node], product: _Product | None, outputs: list[Node], shares: list[Node]
) -> list[Stage]:
    """Only what the product needs comes before it: other calls may add to a gradient meanwhile."""
    lefts, results = ([product.left], [product.result]) if product else ([], [])
    early = passes.needed(nodes, lefts)
    return [
        Stage("before", [x for x in nodes if x in early], [], lefts),
        Stage("after", [x for x in nodes if x not in early], outputs + results, shares),
    ]
