"""A small program, forward and backward, in the form in which `executor` runs it.

Each pass stops for at most one product with an input, so that many calls can share that product.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tape.machine import executor, memory, passes
from tape.machine.lowering import IN_KERNELS, method_of
from tape.machine.plan import Plan, Stage
from tape.tracing import primitives
from tape.tracing.program import INPUT, Node

# Bytes that one may use. Waiting gains a larger one nothing, and costs it its threads.
LARGEST = 1 << 20


class Argument(NamedTuple):
    """`total` is its gradient before and after. `reach` has a bit for each output that gives any.

    The shares that wait are the two factors of a `product`, and ids with their `rows`.
    """

    value: Node
    total: tuple[Node, Node] | None = None
    reach: int = 0
    product: Sequence[Node] = ()
    rows: Sequence[Node] = ()


class _Product(NamedTuple):
    matrix: int  # among the inputs
    transposed: bool
    factors: tuple[Node, ...]
    result: Node


class Routine:
    """It lives at `address`, which is 0 if the program is too large. Making it spoils the nodes.

    `outputs` pair each result with the input of its gradient, if it takes one. The first inputs lie
    `in_slots`, and so other calls may have the same. A call's frame has `size` bytes. If some step
    has no kernel, Python runs the stages of its `plan`: two forward, and two backward.
    """

    def __init__(
        self, forward: list[Node], backward: list[Node], inputs: list[Argument], in_slots: int,
        outputs: list[tuple[Node, Node | None]], flags: dict[int, Node],
    ) -> None:  # fmt: skip
        values, seeds = [y for y, _ in outputs], [dy for _, dy in outputs if dy]
        updates = [x.total[::-1] for x in inputs if x.total]
        shares = [node for x in inputs for node in (*x.product, *x.rows)]
        needed = passes.needed(forward + backward, [*values, *shares, *[x for x, _ in updates]])
        flags = {mask: flag for mask, flag in flags.items() if flag in needed}
        matrices = {(x.value, t): i for i, x in enumerate(inputs[:in_slots]) for t in (False, True)}
        first = _cut(forward, needed, matrices)
        back = {(inputs[first.matrix].value, not first.transposed): first.matrix} if first else {}
        second = _cut(backward, needed, back)
        regions = []
        for x in inputs:
            regions += [x.value, x.total[0] if x.total else Node(INPUT, (), {})]

        def planned() -> Plan:
            scratch, given = Node(INPUT, (), {}), [*seeds, *flags.values()]
            stages = _stages(forward, first, values, []) + _stages(backward, second, given, shares)
            return Plan(stages, [scratch, *regions], updates, True, scratch=scratch)

        plan = self.plan = planned()
        if first and any(
            map(plan.has_python, range(4))
        ):  # such a call runs by itself, and so waits for none
            for one in (first, second) if second else (first,):
                one.result.primitive, one.result.inputs = primitives.matmul, one.factors
            first = second = None
            plan = self.plan = planned()
        self.products = first, second
        self.size, self.address = memory.aligned(max(plan.size, 1)), 0
        if plan.scratch_size > LARGEST:
            return
        in_python = any(map(plan.has_python, range(4)))
        bounds = [at for stage in range(4) for at in ((0, 0) if in_python else plan.bounds(stage))]
        words = (
            [*_product_words(plan, first), *bounds[:4], *_product_words(plan, second), *bounds[4:]],
            [word for x in inputs for word in _input_words(plan, x)],
            [(plan.place(y), plan.place(dy) if dy else -1, memory.nbytes(y)) for y, dy in outputs],
            [(_folded(mask), plan.place(flag)) for mask, flag in flags.items()],
        )
        self._records = [np.array(one, np.int64) for one in words]
        head = [plan.regions.bases[memory.CONSTANTS], self.size, in_python]
        head += [len(inputs), len(outputs), len(flags), *[x.ctypes.data for x in self._records]]
        self._head = np.array(head, np.int64)
        self.address = self._head.ctypes.data


def _product_words(plan: Plan, product: _Product | None) -> list[int]:
    """The start of a `records.PASS`."""
    if product is None:
        return [-1, *[0] * 8]
    matrix, transposed, (left, _), result = product
    places = plan.place(left), plan.place(result)
    dtype = result.dtype.itemsize, executor.multiplier(result.dtype)
    return [matrix, transposed, *left.shape, result.shape[1], *places, *dtype]


def _input_words(plan: Plan, x: Argument) -> list[int]:
    """A `records.INPUT`."""
    sides = [*(x.product or (None, None)), *(x.rows or (None, None))]
    places = [plan.place(one) if one else 0 for one in sides]
    sizes = [memory.nbytes(one) if one else 0 for one in sides]
    return [_folded(x.reach) if x.total or any(sides) else 0, bool(x.total), *places, *sizes]


def _folded(mask: int) -> int:
    """As one word, whose last bit stands for all later outputs."""
    return mask & (1 << 62) - 1 | (mask >> 62 != 0) << 62


def _cut(
    nodes: list[Node], needed: set[Node], matrices: dict[tuple[Node, bool], int]
) -> _Product | None:
    """Make an input of the first product with one of these matrices, transposed or not."""
    for node in nodes:
        if node in needed and node.primitive is primitives.matmul and method_of(node) in IN_KERNELS:
            left, right = node.inputs
            transposed = right.primitive is primitives.transpose
            matrix = matrices.get((right.inputs[0] if transposed else right, transposed))
            if matrix is not None:
                node.primitive, node.inputs = INPUT, ()
                return _Product(matrix, transposed, (left, right), node)
    return None


def _stages(
    nodes: list[Node], product: _Product | None, outputs: list[Node], shares: list[Node]
) -> list[Stage]:
    """Only what the product needs comes before it: other calls may add to a gradient meanwhile."""
    lefts, results = ([product.factors[0]], [product.result]) if product else ([], [])
    early = passes.needed(nodes, lefts) if product else set()
    return [
        Stage("before", [x for x in nodes if x in early], [], lefts),
        Stage("after", [x for x in nodes if x not in early], outputs + results, shares),
    ]
