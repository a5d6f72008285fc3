"""A recorded cell over a whole sequence, as one entry of a graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tape import trees
from tape.core import Tensor
from tape.graph import Graph
from tape.kernels import Array
from tape.machine import motion, passes
from tape.machine.loop import Loop, Pairs
from tape.ops.indexing import padding_row
from tape.recorder.refusal import Refusal
from tape.recorder.symbolic_graph import gradient_mask
from tape.recorder.traced_function import Input, Source, TracedFunction, add_product
from tape.tracing import Traced, foreign, primitives, take_rows
from tape.tracing.program import INPUT, Node

Order = slice | tuple[Array, ...]  # an index that puts steps in reading order, and back again


class _Backward:
    """A backward loop, for when the flags in `certain` are set at each step, as most are."""

    def __init__(
        self, nodes: list[Node], changing: set[Node], known: set[Node], outputs: list[Node],
        carries: Pairs, totals: Pairs, certain: set[Node],
    ) -> None:  # fmt: skip
        twins: dict[Node, Node] = {}
        for x in nodes:
            twin = passes.cloned(x, twins)
            if x.primitive is primitives.where and twin.inputs[0] in certain:
                twins[x] = twin.inputs[1]
            else:
                twins[x] = x if twin.inputs == x.inputs else twin
        self.outputs = {x: twins[x] for x in outputs}
        carries, totals = ([(x, twins[after]) for x, after in one] for one in (carries, totals))
        own = list(dict.fromkeys(twins.values()))
        changing = motion.varying(own, [x for x in changing if x.primitive is INPUT])
        self.loop = Loop(own, changing, known, [*self.outputs.values()], carries, totals, True)


class Scan:
    """The loops, forward and backward, of a traced `cell(g, x, valid, state, context)`.

    The cell returns `(y, state)`. The leaves of `context` are the same at each step, so they count
    as its weights do: they are read where they lie, and their gradients are summed in the loop.

    If the state that it returns has another form than the one that it takes, as when it starts from
    None, it is not `steady`. It then runs for one step alone, and its state is one more sequence.
    """

    def __init__(self, cell: TracedFunction, valid: object, state: object, context: object) -> None:
        result: Any = len(cell.outputs) == len(cell.wanted) and cell.rebuilt(cell.outputs)
        is_pair = type(result) is tuple and len(result) == 2 and type(result[0]) is Node
        if not is_pair or not {*map(type, trees.flatten(result)[0])} <= {Node, type(None)}:
            raise Refusal("does not just return a tensor and a state of tensors")
        if cell.guard.tests_identity:
            raise Refusal("asks whether two things are the same, which may differ between steps")
        if cell.draws and any(x.primitive is foreign.python for x in cell.backward):
            raise Refusal("may draw in its backward pass, which a loop would do in another order")
        self.cell, self.unread, self.new_state = cell, cell.only_looked_up(), result[1]
        self.steady = _form(state) == _form(self.new_state)
        self.weights = [x for x in cell.inputs if isinstance(x, Tensor)]
        self._shared, fed = _shared_and_fed(cell, context)
        self._x, self._state = fed[0], fed[1 + (valid is not None) :]
        self._fed = [x.value for x in fed]
        self._seeds = [
            seed or Node(INPUT, (), {}, y.shape, y.dtype)
            for seed, y in zip(cell.seeds, cell.outputs, strict=True)
        ]

        nodes = list(dict.fromkeys([*self._seeds, *cell.forward, *cell.backward]))
        totals = [x.total for x in self._shared.values() if x.total]
        varying = [*self._fed, *self._seeds, *cell.flags.values(), *[x for x, _ in totals]]
        self._changing = changing = motion.varying(nodes, varying)
        inputs = {x for x in nodes if x.primitive is INPUT}
        self._backward, needed = None, []
        if totals or any(x.handed_on for x in cell.inputs.values()):
            costly = {x for x in cell.forward if x in changing and not motion.is_free(x)}
            known = inputs | costly | {x for x in cell.forward if x.primitive.effect}
            dstate = [node for x in self._state for node in x.handed_on]
            carries, outputs = self._carried(self._seeds[1:], dstate)
            outputs[:0] = [node for x in (self._x, *self._shared.values()) for node in x.handed_on]
            make = functools.partial(_Backward, nodes, changing, known, outputs, carries, totals)
            self._backward = make(set(cell.flags.values()))
            self._careful = functools.cache(lambda: make(set()))
            needed = [x for x in self._backward.loop.inputs if x not in self._seeds]
        carries, outputs = self._carried([x.value for x in self._state], cell.outputs[1:])
        outputs = [cell.outputs[0], *outputs, *needed]
        self._forward = Loop(cell.forward, changing, inputs, outputs, carries, [], False)

    def _carried(self, before: list[Node], after: list[Node]) -> tuple[Pairs, list[Node]]:
        """What a loop carries of a state from step to step, and what it just gives out."""
        return (list(zip(before, after, strict=True)), []) if self.steady else ([], after)

    def _bound(self, context: list[Any]) -> list[tuple[Any, Input]]:
        """What all steps share in a call whose context has these leaves."""
        return [(context[x] if type(x) is int else x, one) for x, one in self._shared.items()]

    def _run(
        self, loop: Loop, known: motion.Values, nodes: list[Node], sequences: list[Array],
        state: list[Array],
    ) -> tuple[motion.Values, list[Array], list[Array]]:  # fmt: skip
        """`nodes` are the inputs for the sequences, and then for the state."""
        given = sequences if self.steady else [*sequences, *[x[None] for x in state]]
        known |= zip(nodes, given, strict=False)
        return loop.run(len(sequences[0]), known, state if self.steady else [])

    def forward(
        self, g: Graph, sequences: list[Array], state: list[Array], context: list[Any]
    ) -> tuple[Array, list[Array], motion.Values]:
        """The outputs, the last state, and all that `backward` needs."""
        if self.cell.draws:
            self.cell.draws.rng = g.rng
        known = {one.value: np.asarray(g.data_of(x)) for x, one in self._bound(context)}
        values, lasts, _ = self._run(self._forward, known, self._fed, sequences, state)
        y, *new = self.cell.outputs
        if not self.steady:
            lasts = [_each_step(values[x], x, 1)[0] for x in new]
        return _each_step(values[y], y, len(sequences[0])), lasts, values

    def backward(
        self, values: motion.Values, dy: Array, dstate: list[Array], mask: int, context: list[Any]
    ) -> tuple[Array | None, list[Array], int]:
        """The gradients of x, if it gets any, and of the first state.

        `mask` has a bit for y and for each part of the last state, which is set if a gradient has
        reached it. The same comes back for the first state.
        """
        masks, mask = self._masks(len(dy), mask)
        if self._backward is None or not masks:
            return None, [np.zeros(x.value.shape, x.value.dtype) for x in self._state], 0
        self.cell.guard.require_late(self.cell.name)
        skipped, T, kinds = len(dy) - len(masks), len(masks), set(masks)
        known = {x: one[skipped:] if x in self._changing else one for x, one in values.items()}
        backward, flags = self._backward, self.cell.flags
        if not all(bits & kind for bits in flags for kind in kinds):
            backward = self._careful()
            known |= {x: np.array([bits & one != 0 for one in masks]) for bits, x in flags.items()}
        results, firsts, sums = self._run(backward.loop, known, self._seeds, [dy[skipped:]], dstate)
        steps = {x: _each_step(results[twin], x, T) for x, twin in backward.outputs.items()}
        totals = dict(zip([x.total for x in self._shared.values() if x.total], sums, strict=True))
        for x, one in self._bound(context):
            if any(one.reach & kind for kind in kinds):
                if one.total:
                    x.accumulate(totals[one.total])
                for add, nodes in one.shares:  # ids and rows may have any axes before them
                    sides = [steps[node] for node in nodes]
                    add(x, *map(_as_matrix, sides) if add is add_product else sides)
        if not self.steady:
            firsts = [steps[x.gradient][0] if x.gradient else np.zeros(0) for x in self._state]
        if not self._x.gradient or not any(self._x.reach & kind for kind in kinds):
            return None, firsts, mask
        dx = steps[self._x.gradient]
        if skipped:
            dx = np.concatenate([np.zeros((skipped, *dx.shape[1:]), dx.dtype), dx])
        return dx, firsts, mask

    def _masks(self, T: int, mask: int) -> tuple[list[int], int]:
        """Each step's mask, from the first that a gradient reaches, and that before the first."""
        masks: list[int] = []
        while mask and len(masks) < T:
            bits = [2 << i for i, x in enumerate(self._state) if x.reach & mask]
            earlier = mask & 1 | sum(bits)
            masks += [mask] * (T - len(masks) if earlier == mask else 1)
            mask = earlier
        return masks[::-1], mask

    def __str__(self) -> str:
        passes = {"forward": self._forward, "backward": self._backward and self._backward.loop}
        return "\n".join(f"{name}: {one}" for name, one in passes.items() if one)


def _shared_and_fed(
    cell: TracedFunction, context: object
) -> tuple[dict[Source, Input], list[Input]]:
    """The inputs that all steps share, by weight or by position in `context`; and the others."""
    arrays = [x.array if isinstance(x, Tensor) else x for x in trees.flatten(context)[0]]
    positions = {x.value: i for i, x in enumerate(arrays) if isinstance(x, Traced)}
    shared, fed = dict[Source, Input](), list[Input]()
    for source, x in cell.inputs.items():
        if isinstance(source, Tensor) or x.value in positions:
            shared[positions.get(x.value, source)] = x
        else:
            fed.append(x)
    return shared, fed


def _form(state: object) -> object:
    leaves, structure = trees.flatten(state)
    return structure, [None if x is None else (x.shape, x.dtype, type(x) is Traced) for x in leaves]


def _each_step(x: Array, node: Node, T: int) -> Array:
    """A value has no time axis if it is the same at each step."""
    return x if x.shape == (T, *node.shape) else np.broadcast_to(x, (T, *node.shape))


def _as_matrix(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _masked(x: Array, valid: Array | None, other: Array | int = 0) -> Array:
    """x where `valid`, which covers its first axes, and `other` elsewhere."""
    if valid is None:
        return x
    return np.where(valid.reshape(valid.shape + (1,) * (x.ndim - valid.ndim)), x, other)


def safely_padded(x: Array, valid: Array) -> Array:
    """A cell still runs on padding, and a NaN there would reach its weights' gradients as 0·NaN.

    It may not be safe on zeros either. So it gets the example's first step, or else another's.
    """
    other = take_rows(x[0], valid[0].argmax(keepdims=True)) if valid.ndim > 1 else x[0]
    other = np.where(valid.any(), other, int(x.dtype.kind == "f"))  # any table has the id 0
    return _masked(x, valid, _masked(x[0], valid[0, ...], other))


def _taken(g: Graph, x: object) -> Any:
    """An argument as an op takes it. An array is copied, since its owner may reuse it."""
    if isinstance(x, Tensor):
        return g.operands(x)[0]
    return x.copy() if isinstance(x, np.ndarray) else x


def _as_weights(leaves: list[Any]) -> list[Any]:
    """A leaf in place of each result, since only a leaf's gradient is recorded as a running sum."""
    twins: dict[int, Tensor] = {}
    for x in leaves:
        if isinstance(x, Tensor) and x.requires_grad and not x.is_leaf:
            twins[id(x)] = Tensor(x.array)
            twins[id(x)].padding_idx = padding_row(x)
    return [twins.get(id(x), x) for x in leaves]


def _parts(
    g: Graph, scan_for: Callable[..., Scan | None], x: Tensor | Array, state: object,
    context: object, valid: Array | None,
) -> list[tuple[Scan, slice]]:  # fmt: skip
    """The scans that cover x, with their steps, or none. A first step may be of its own kind."""

    def starting_from(state: object) -> Scan | None:
        leaves, structure = trees.flatten(state)
        is_bare = all(one is None for one in leaves)  # then there may be no state to keep
        mask = None if valid is None or (is_bare and valid[0].all()) else valid[0, ...]
        examples = (
            g.wrap(np.empty(one.shape, one.dtype), g.recording)
            if isinstance(one, Tensor | Node)
            else one
            for one in leaves
        )
        step = g.wrap(x.array[0], x.requires_grad) if isinstance(x, Tensor) else x[0]
        return scan_for(step, mask, trees.rebuild(structure, examples), context)

    if (first := starting_from(state)) is None:
        return []
    if first.steady or len(x) == 1:
        return [(first, slice(None))]
    rest = starting_from(first.new_state)
    if rest and rest.steady and _form(rest.cell.outputs[0]) == _form(first.cell.outputs[0]):
        return [(first, slice(1)), (rest, slice(1, None))]
    return []


def scan(
    g: Graph, scan_for: Callable[..., Scan | None], x: Tensor | Array, given: Any,
    valid: Array | None, order: Order,
) -> tuple[Tensor, Any] | None:  # fmt: skip
    """`nn.Recurrent`'s result, or None if the cell must run step by step.

    Step t reads `x[order][t]`, and counts where `valid[t]`. An x that is no tensor holds ids.
    `given` is the first state, and the context that each step gets.
    """
    state, context = given
    leaves, structure = trees.flatten(state)
    if not all(one is None or isinstance(one, Tensor | np.ndarray) for one in leaves):
        return None
    if isinstance(x, Tensor):  # ids have no dtype to give, so the cell's first step gets the arrays
        leaves = [g.operands(x, one)[1] if isinstance(one, np.ndarray) else one for one in leaves]
    firsts = [_taken(g, one) for one in leaves if one is not None]
    remaining = iter(firsts)
    state = trees.rebuild(structure, (None if one is None else next(remaining) for one in leaves))
    leaves, structure = trees.flatten(context)
    taken = {id(one): _taken(g, one) for one in leaves}
    shared = [taken[id(one)] for one in leaves]
    context = trees.rebuild(structure, iter(_as_weights(shared)))
    if not (parts := _parts(g, scan_for, x, state, context, valid)):
        return None

    array = g.data_of(x)
    sequences = [array[order]] if valid is None else [safely_padded(array, valid)[order], valid]
    ys, lasts, saved = [], [g.data_of(one) for one in firsts], []
    for part, when in parts:
        y, lasts, values = part.forward(g, [one[when] for one in sequences], lasts, shared)
        ys.append(y)
        saved.append(values)

    def backward(dy: Array, *dlasts: Array) -> None:
        dy, dstate, mask, dxs = _masked(dy[order], valid), list(dlasts), gradient_mask(results), []
        for (part, when), values in zip(parts[::-1], saved[::-1], strict=True):
            dx, dstate, mask = part.backward(values, dy[when], dstate, mask, shared)
            dxs.append((when, dx))
        if isinstance(x, Tensor) and x.requires_grad and any(dx is not None for _, dx in dxs):
            pieces = [np.zeros_like(x.array[when]) if dx is None else dx for when, dx in dxs[::-1]]
            x.accumulate(_masked(np.concatenate(pieces), valid)[order], fresh=True)
        for i, (one, dx) in enumerate(zip(firsts, dstate, strict=True)):
            if mask & 2 << i:
                one.accumulate(dx)

    cell, y = parts[-1][0].cell, np.ascontiguousarray(_masked(np.concatenate(ys), valid)[order])
    read = [one for one in (x, *firsts, *taken.values()) if isinstance(one, Tensor)]
    weights = dict.fromkeys(one for part, _ in parts for one in part.weights)
    backward.unread = set.intersection(*[part.unread for part, _ in parts])  # type: ignore[attr-defined]
    results = g.record(cell.name, (y, *map(np.array, lasts)), (*read, *weights), backward)
    return cell.rebuilt(results)  # type: ignore[no-any-return]
