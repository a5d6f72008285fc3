"""A recorded cell over a whole sequence, as one entry of a graph."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tape import trees
from tape.core import Tensor
from tape.graph import Graph
from tape.kernels import Array
from tape.machine import motion
from tape.machine.loop import Loop
from tape.tracing import take_rows
from tape.tracing.program import INPUT, Node
from tape.transforms.recorded import Recorded, add_whole
from tape.transforms.recording import NotCompilable


class Steps:
    """The loops, forward and backward, of a recording of `(g, x, valid, state) -> (y, state)`.

    If the state that it returns has another form than the one that it takes, as when it starts from
    None, it is not `steady`, and runs for one step alone.
    """

    def __init__(self, found: Recorded, args: list[Any], structure: Any, nones: list[int]) -> None:
        parts: Any = found.structure[2] if found.structure else ()
        is_pair = len(parts) == 2 and parts[0] is None and found.structure[0] is tuple
        if not is_pair or found.kept or any(x is not None or not i for i, x in found.others):
            raise NotCompilable("it does not just return a tensor and a state of tensors")
        self.found, self._flags = found, [x.requires_grad for x in found.leaves]
        self._sequences = [
            x for i, x in found.fed.items() if i == 0 or not isinstance(args[i], Tensor)
        ]
        self._state = list(found.fed.values())[len(self._sequences) :]
        y, *new = found.outputs
        forms = [[(x.shape, x.dtype) for x in side] for side in (self._state, new)]
        own_nones = [position - 1 for position, _ in found.others]
        self.steady = (parts[1], own_nones, forms[0]) == (structure, nones, forms[1])
        self._gradients = {s.source: s.nodes[0] for s in found.shares if s.add is add_whole}
        dstate: Any = [self._gradients.get(i) for i in range(len(self._sequences), len(args))]
        self._seeds = [
            seed or Node(INPUT, (), {}, x.shape, x.dtype)
            for seed, x in zip(found.seeds, found.outputs, strict=True)
        ]

        nodes = [*self._seeds, *found.forward, *found.backward]
        nodes, totals = list(dict.fromkeys(nodes)), list(found.totals.values())
        changing = motion.varying(
            nodes, [*found.fed.values(), *self._seeds, *[x for x, _ in totals]]
        )
        inputs = {x for x in nodes if x.primitive is INPUT}
        self._backward, needed = None, []
        if found.shares or totals:
            saved = {
                x
                for x in found.forward
                if x.primitive.effect or (x in changing and not motion.is_free(x))
            }
            carries = list(zip(self._seeds[1:], dstate, strict=True)) if self.steady else []
            handed_on = [
                x
                for s in found.shares
                if not self._is_state(s.source) or not self.steady
                for x in s.nodes
            ]
            self._backward = Loop(nodes, changing, inputs | saved, handed_on, carries, totals, True)
            needed = [x for x in self._backward.inputs if x not in self._seeds]
        carries = list(zip(self._state, new, strict=True)) if self.steady else []
        outputs = [y, *([] if self.steady else new), *needed]
        self._forward = Loop(found.forward, changing, inputs, outputs, carries, [], False)

    def _is_state(self, source: Any) -> bool:
        return type(source) is int and source > 0

    def bind(self, _: list[Any]) -> bool:
        """Whether the tensors that the cell closes over are still as it was recorded for."""
        pairs = zip(self.found.leaves.items(), self._flags, strict=True)
        return all(
            (x.shape, x.dtype, x.requires_grad) == (n.shape, n.dtype, f) for (x, n), f in pairs
        )

    def forward(self, g: Graph, sequences: list[Array], state: list[Array]) -> Any:
        """The outputs, the last state, and the function that takes the gradients of the two."""
        found, T = self.found, len(sequences[0])
        known = dict(zip(self._sequences, sequences, strict=False))
        known |= {node: x.data for x, node in found.leaves.items()}
        if not self.steady:
            known |= {node: x[None] for node, x in zip(self._state, state, strict=True)}
        found.random.append(g)
        try:
            values, lasts, _ = self._forward.run(T, known, state if self.steady else [])
        finally:
            found.random.clear()
        y, *new = found.outputs

        def backward(dy: Array, dstate: list[Array]) -> tuple[Array | None, list[Array]]:
            if self._backward is None:
                return None, []
            given = [dy] if self.steady else [dy, *[dx[None] for dx in dstate]]
            known = values | dict(zip(self._seeds, given, strict=False))
            results, firsts, totals = self._backward.run(T, known, dstate if self.steady else [])
            for x, total in zip(found.totals, totals, strict=True):
                x.accumulate(total)
            for source, add, nodes in found.shares:
                if type(source) is not int:
                    add(source, *[_piled(self._each_step(results, x, T), add) for x in nodes])
                elif source > 0 and not self.steady:
                    firsts.append(self._each_step(results, nodes[0], T)[0])
            dx = self._gradients.get(0)
            return None if dx is None else self._each_step(results, dx, T), firsts

        if not self.steady:
            lasts = [self._each_step(values, x, T)[0] for x in new]
        return self._each_step(values, y, T), lasts, backward

    def _each_step(self, values: motion.Values, node: Node, T: int) -> Array:
        x: Array = values[node]  # which has no time axis if it is the same at each step
        return x if x.shape == (T, *node.shape) else np.broadcast_to(x, (T, *node.shape))

    def __str__(self) -> str:
        passes = {"forward": self._forward, "backward": self._backward}
        return "\n".join(f"{name}: {one}" for name, one in passes.items() if one)


def _piled(x: Array, add: Callable[..., None]) -> Array:
    """Ids and rows may have any axes before them. The factors of a product are matrices."""
    return (
        x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) if add is Tensor.accumulate_product else x
    )


def _masked(x: Array, valid: Any, other: Any = 0) -> Array:
    """x where `valid`, which covers its first axes, and `other` elsewhere."""
    if valid is None:
        return x
    return np.where(valid.reshape(valid.shape + (1,) * (x.ndim - valid.ndim)), x, other)


def safely_padded(x: Array, valid: Array) -> Array:
    """A cell still runs on padding, and a NaN there would reach its weights' gradients as 0·NaN.

    It may not be safe on zeros either. So it gets the example's first step, or else another's.
    """
    other = take_rows(x[0], valid[0].argmax(keepdims=True)) if valid.ndim > 1 else x[0]
    return _masked(x, valid, _masked(x[0], valid[0, ...], np.where(valid.any(), other, 1)))


def scan(
    g: Graph, steps_for: Callable[..., Steps | None], x: Tensor, state: Any, valid: Array | None,
    order: Any,
) -> tuple[Tensor, Any] | None:  # fmt: skip
    """`nn.Recurrent`'s result, or None if the cell must run step by step.

    Step t reads `x[order][t]`, and counts where `valid[t]`. `order` is its own inverse.
    """
    leaves, structure = trees.flatten(state)
    if not all(one is None or isinstance(one, Tensor | np.ndarray) for one in leaves):
        return None
    firsts = [
        g.operands(one if isinstance(one, Tensor) else g.operands(x, one)[1])[0]
        for one in leaves
        if one is not None
    ]
    parts: list[tuple[Steps, slice]] = []  # a first step may be of its own kind
    forms: Any = firsts
    while not parts or parts[-1][1].stop < len(x):
        start = len(parts)
        examples = (g.wrap(np.empty(one.shape, one.dtype), g.recording) for one in forms)
        state = trees.rebuild(
            structure, (None if one is None else next(examples) for one in leaves)
        )
        is_bare = all(one is None for one in leaves)  # then there may be no state to keep
        mask = None if valid is None or (is_bare and valid[0].all()) else valid[0, ...]
        steps = steps_for(g.wrap(x.data[0], x.requires_grad), mask, state)
        if steps is None or (start and not steps.steady):
            return None
        parts.append((steps, slice(start, len(x) if steps.steady else 1)))
        forms = steps.found.outputs[1:]
        leaves, structure = trees.flatten(steps.found.rebuilt(list(steps.found.outputs), [])[1])
    if (
        len({(steps.found.outputs[0].shape, steps.found.outputs[0].dtype) for steps, _ in parts})
        > 1
    ):
        return None

    sequences = [x.data[order]] if valid is None else [safely_padded(x.data, valid)[order], valid]
    ys, lasts, pullbacks = [], [one.data for one in firsts], []
    for steps, when in parts:
        y, lasts, pullback = steps.forward(g, [one[when] for one in sequences], lasts)
        ys.append(y)
        pullbacks.append((pullback, when))

    def backward(dy: Array, *dlasts: Array) -> None:
        dy, dstate, dxs = _masked(dy[order], valid), list(dlasts), list[Any]()
        for pullback, when in reversed(pullbacks):
            dx, dstate = pullback(dy[when], dstate)
            dxs.insert(0, dx)
        if x.requires_grad:
            x.accumulate(_masked(np.concatenate(dxs), valid)[order], fresh=True)
        for one, dx in zip(firsts, dstate, strict=True):
            one.accumulate(dx)

    found = parts[-1][0].found
    values = np.ascontiguousarray(_masked(np.concatenate(ys), valid)[order]), *map(np.array, lasts)
    closed_over = dict.fromkeys(one for steps, _ in parts for one in steps.found.leaves)
    results = g.record(found.name, values, (x, *firsts, *closed_over), backward)
    return found.rebuilt(list(results), [])  # type: ignore[no-any-return]
