"""One direction of a loop over time, whose body is the program of a single step.

Only what the next step needs must be done step by step. A product that does not depend on the
state is lifted out before the loop, and one that the state does not depend on sinks below it; each
is then one large product over all steps. What depends on no step is computed once. If the rows of
the batch never meet, threads share them, and each runs its own through the whole loop.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tape.kernels import Array, threads, workspace
from tape.machine import rows
from tape.machine.plan import Plan, Stage
from tape.machine.rows import Kind
from tape.tracing import fused, primitives
from tape.tracing.program import CONSTANT, INPUT, RESULT, Node

_ROWS_PER_THREAD = 4  # fewer would not fill a register tile
Values = dict[Node, Any]  # of a varying node, the first axis is time


def varying(nodes: Iterable[Node], inputs: Iterable[Node]) -> set[Node]:
    """The nodes whose values differ from step to step, as these inputs and any draws do."""
    found = set(inputs)
    for node in nodes:
        if _is_draw(node) or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _is_draw(node: Node) -> bool:
    return node.primitive is fused.python and node.params["form"] is not None


def is_free(node: Node) -> bool:
    """Whether it costs no work, so that each part of a loop may as well have its own."""
    if node.primitive is primitives.index:
        return len(node.inputs) == 1
    views = primitives.reshape, primitives.transpose, primitives.broadcast
    return node.primitive in (CONSTANT, fused.unset, *views)


class Loop:
    """Gives each step's value of `outputs`, from the values of `inputs`, which it finds among `known`.

    `nodes` is the whole program, of which those in `changing` vary. Each of `carries` and `totals`
    pairs an input with the node that gives it to the next step. A total starts from zeros. With
    `history` a carry's values are kept for every step, and otherwise it is changed in place.
    """

    def __init__(
        self, nodes: list[Node], changing: set[Node], known: set[Node], outputs: list[Node],
        carries: list[tuple[Node, Node]], totals: list[tuple[Node, Node]], history: bool,
    ) -> None:  # fmt: skip
        self._changing, self._carries, self._totals = changing, carries, totals
        self._history, self._outputs = history, outputs
        passed_on = [after for _, after in carries + totals]
        effects = [node for node in nodes if node.primitive.effect and node not in known]
        needed = _ancestors(nodes, [*outputs, *passed_on, *effects], known)
        carried = {before for before, _ in carries + totals}
        self.inputs = [x for x in nodes if x in needed and x in known and x not in carried]
        todo = [x for x in nodes if x in needed and x not in known]

        # Lift: draws, and products of what is known for all steps, with whatever they need.
        draws = [x for x in todo if _is_draw(x)]
        self._draws = draws if all(changing.isdisjoint(x.inputs) for x in draws) else []
        early = {*self.inputs, *self._draws}
        for node in todo:
            if early.issuperset(node.inputs) and (node not in changing or self._is_batched(node)):
                early.add(node)
        roots = [x for x in todo if x in early and (x not in changing or self._is_product(x))]
        lifted = _ancestors(nodes, [x for x in roots if not is_free(x)] + self._draws, known)
        self._before = [x for x in todo if x in lifted]
        ready = {*self.inputs, *[x for x in self._before if not is_free(x)]}

        # Sink: products that no later step needs, and what follows from them.
        stays = _ancestors(nodes, passed_on + effects, known | ready)
        for node in reversed(todo):
            if node in stays or (node in changing and not self._is_batched(node)):
                stays.update([node, *node.inputs])
        sunk: set[Node] = set()
        for node in todo:
            if node not in stays | ready and (
                self._is_product(node) or not sunk.isdisjoint(node.inputs)
            ):
                sunk.add(node)
        stored = {x for x in nodes if not is_free(x)} - sunk  # they can come out of the loop
        late = _ancestors(nodes, outputs, stored)
        self._after = [x for x in nodes if x in late and x not in stored]
        kept = {x for pair in carries for x in pair} if history else set()
        self._stored = [x for x in nodes if x in late & stored and x not in ready | kept]

        inside = _ancestors(nodes, [*self._stored, *passed_on, *effects], ready | carried)
        self._given = [x for x in nodes if x in inside and x in ready]
        self._body = [x for x in nodes if x in inside and x not in ready | carried]
        self._work = sum(
            np.prod(x.shape) * x.inputs[0].shape[-1]
            for x in self._body
            if x.primitive is primitives.matmul
        )
        self._plans: dict[int | None, Any] = {}
        self._count, self._kinds = self._separate_rows()

    def _is_product(self, node: Node) -> bool:
        is_plain = node.primitive is primitives.matmul and len(node.shape) == 2
        return is_plain and node.inputs[1] not in self._changing

    def _is_batched(self, node: Node) -> bool:
        """Whether `_for_all_steps` takes it."""
        is_entrywise = node.primitive.formula is not None or node.primitive is primitives.cast
        return is_entrywise or is_free(node) or self._is_product(node)

    def _separate_rows(self) -> tuple[int, dict[Node, Kind] | None]:
        sequences = [x for x in self._given if x in self._changing] + [x for x, _ in self._carries]
        widest = max([x.shape for x in sequences], key=len, default=())
        if len(widest) < 2:
            return 0, None
        inputs = dict.fromkeys(self._given, Kind.SHARED) | dict.fromkeys(sequences, Kind.ROWS)
        inputs |= {before: Kind.TOTAL for before, _ in self._totals}
        twins = self._cloned(inputs, None, None)
        found = rows.kinds(
            twins.values(), {twins[x]: kind for x, kind in inputs.items()}, count := widest[0]
        )
        if found is None:
            return 0, None
        kinds = {node: found[twin] for node, twin in twins.items()}
        results = [(x, Kind.ROWS) for x in self._stored + [after for _, after in self._carries]]
        results += [(after, Kind.TOTAL) for _, after in self._totals]
        return (count, kinds) if all(kinds[x] is kind for x, kind in results) else (0, None)

    def _cloned(self, inputs: Iterable[Node], count: int | None, kinds: Any) -> dict[Node, Node]:
        """The body with inputs of its own, for `count` rows of the batch or else for all."""

        def shape(x: Node) -> tuple[int, ...]:
            return (count, *x.shape[1:]) if count and kinds[x] is Kind.ROWS else x.shape

        twins = {x: Node(INPUT, (), {}, shape(x), x.dtype) for x in inputs}
        for x in self._body:
            twins[x] = Node(
                x.primitive, tuple(twins[one] for one in x.inputs), x.params, shape(x), x.dtype
            )
        return twins

    def plan(self, count: int | None) -> Plan:
        """Its regions are those of `_given`, of the carries and totals, and then of the results."""
        if count not in self._plans:
            pairs = self._carries + self._totals
            inputs = self._given + [before for before, _ in pairs]
            twins = self._cloned(inputs, count, self._kinds)
            written = self._stored + [after for _, after in self._carries if self._history]
            targets = [Node(INPUT, (), {}, twins[x].shape, x.dtype) for x in written]
            updates = [(twins[x], target) for x, target in zip(written, targets, strict=True)]
            in_place = self._totals if self._history else pairs
            updates += [(twins[after], twins[before]) for before, after in in_place]
            fixed = [twins[x] for x in self._given if x not in self._changing]
            stage = Stage("each step", [*targets, *twins.values()], [])
            self._plans[count] = Plan(
                [stage], [twins[x] for x in inputs] + targets, updates, fixed=fixed
            )
        return self._plans[count]  # type: ignore[no-any-return]

    def run(self, T: int, known: Values, firsts: Sequence[Array], backwards: bool) -> Any:
        """The outputs' values, each carry's last value, and the totals."""
        values = {x: known[x] for x in self.inputs}
        self._evaluate([x for x in self._before if x not in self._changing], values, T)
        if self._draws:  # in the order of the plain tape
            steps = [[self._value(x, values) for x in self._draws] for _ in range(T)]
            values |= dict(zip(self._draws, map(np.array, zip(*steps, strict=True)), strict=True))
        self._evaluate(self._before, values, T)

        # Each region's array, and whether it has a part for each step.
        memory = [(np.asarray(values[x], order="C"), x in self._changing) for x in self._given]
        results = [(_empty(T, x), True) for x in self._stored]
        values |= {x: array for x, (array, _) in zip(self._stored, results, strict=True)}
        lasts = []
        for (before, after), first in zip(self._carries, firsts, strict=True):
            states = _empty(T + 1 if self._history else 1, before)
            states[0] = first
            lasts.append(states[-1, ...])
            memory.append((states[:-1], True) if self._history else (lasts[-1], False))
            if self._history:
                values[before] = states[:-1]
                values.setdefault(after, states[1:])
                results.append((states[1:], True))
        parts: dict[int, list[Array]] = {}

        def run_rows(first: int, last: int) -> None:
            is_part = last - first < self._count
            own = [np.zeros(x.shape, x.dtype) for x, _ in self._totals]
            shared = [x not in self._changing for x in self._given] + [False] * len(lasts + results)
            cut = [
                (
                    x if is_shared or not is_part else x[:, first:last] if steps else x[first:last],
                    steps,
                )
                for (x, steps), is_shared in zip(memory + results, shared, strict=True)
            ]
            regions = [*cut[: len(memory)], *[(x, False) for x in own], *cut[len(memory) :]]
            regions = [(x[::-1] if steps and backwards else x, steps) for x, steps in regions]
            self.plan(last - first if is_part else None).repeat(T, regions)
            parts[first] = own

        threads.split(run_rows, self._count, int(T * self._work), _ROWS_PER_THREAD)
        self._evaluate(self._after, values, T)
        totals = [sum(each) for each in zip(*map(parts.get, sorted(parts)), strict=True)]  # type: ignore[arg-type]
        return {x: values[x] for x in self._outputs}, lasts, totals

    def _evaluate(self, nodes: list[Node], values: Values, T: int) -> None:
        for node in nodes:
            if node not in values:
                is_changing = node in self._changing
                values[node] = (
                    self._for_all_steps(node, values, T)
                    if is_changing
                    else self._value(node, values)
                )

    def _value(self, node: Node, values: Values) -> Any:
        if node.primitive is CONSTANT:
            return node.params["array"]
        if node.primitive is RESULT:
            return values[node.inputs[0]][node.params["position"]]
        return node.primitive.function(*[values[x] for x in node.inputs], **node.params)

    def _for_all_steps(self, node: Node, values: Values, T: int) -> Array:
        primitive, params, first = node.primitive, node.params, values[node.inputs[0]]
        if primitive is primitives.matmul:
            a, b = node.inputs
            y = _empty(T, node)
            flat = y.reshape(T * a.shape[0], b.shape[1])
            flat[...] = fused.product(first.reshape(T * a.shape[0], a.shape[1]), values[b], flat)
            return y
        if primitive is primitives.reshape:
            return first.reshape(T, *node.shape)  # type: ignore[no-any-return]
        if primitive is primitives.transpose:
            return first.transpose(0, *[axis + 1 for axis in params["axes"]])  # type: ignore[no-any-return]
        if primitive is primitives.index:
            return primitive.function(first, key=((None, None, None), *params["key"]))  # type: ignore[no-any-return]
        xs = [
            values[x].reshape(T, *[1] * (len(node.shape) - len(x.shape)), *x.shape)
            if x in self._changing
            else values[x]
            for x in node.inputs
        ]
        params = {"shape": (T, *node.shape)} if primitive is primitives.broadcast else params
        return primitive.function(*xs, **params)  # type: ignore[no-any-return]

    def __str__(self) -> str:
        lifted, sunk = (sum(map(self._is_product, part)) for part in (self._before, self._after))
        sharing = "threads can share the rows" if self._kinds else "on one thread"
        return f"{lifted} products before the loop and {sunk} after; {sharing}; {self.plan(None)}"


def _empty(T: int, node: Node) -> Array:
    return workspace.empty((T, *node.shape), node.dtype)


def _ancestors(nodes: list[Node], ends: Iterable[Node], stops: set[Node]) -> set[Node]:
    """The ends and all that they need, going no further back than the stops."""
    found = set(ends)
    for node in reversed(nodes):
        if node in found and node not in stops:
            found.update(node.inputs)
    return found
