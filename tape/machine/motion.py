"""Moving work out of a loop over time.

Only what the next step needs must be done step by step. A product that does not depend on the
state is lifted out before the loop, and one that the state does not depend on sinks below it; each
is then one large product over all steps. What depends on no step is computed once.
"""

from collections.abc import Iterable

import numpy as np

from tape.kernels import Array, matmul, workspace
from tape.machine import passes
from tape.machine.memory import WHOLE
from tape.tracing import foreign, primitives
from tape.tracing.program import CONSTANT, Node

Values = dict[Node, Array]  # of a node that varies, the first axis is time
_VIEWS = primitives.reshape, primitives.transpose, primitives.broadcast


def varying(nodes: Iterable[Node], inputs: Iterable[Node]) -> set[Node]:
    """The nodes whose values differ from step to step, as these inputs and any draws do."""
    found = set(inputs)
    for node in nodes:
        if passes.is_draw(node) or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def is_free(node: Node) -> bool:
    """Whether it costs no work, so that each part of a loop may as well have its own."""
    if node.primitive is primitives.index:
        return len(node.inputs) == 1
    return node.primitive in (CONSTANT, foreign.unset, *_VIEWS)


class Partition:
    """Sorts what `outputs` and `carried` need into the nodes `before`, in the `body`, and `after`.

    `nodes` is the whole program. Those in `changing` vary, and those in `known` have values, of
    which it uses `inputs`. `carried` pairs an input with the node that gives it to the next step.
    The body reads the nodes in `given`, and must leave each step's value of those in `stored`.
    """

    def __init__(
        self, nodes: list[Node], changing: set[Node], known: set[Node], outputs: list[Node],
        carried: list[tuple[Node, Node]],
    ) -> None:  # fmt: skip
        self._nodes, self.changing = nodes, changing
        states = {before for before, _ in carried}
        essential = [after for _, after in carried]
        essential += [x for x in nodes if x.primitive.effect and x not in known]
        needed = passes.ancestors(nodes, [*outputs, *essential], known)
        self.inputs = self._in_order(needed & known - states)
        todo = self._in_order(needed - known)
        self.before = self._lifted(todo, known)
        ready = {*self.inputs, *[x for x in self.before if not is_free(x)]}

        sunk = self._sunk(todo, passes.ancestors(nodes, essential, known | ready), ready)
        storable = {x for x in nodes if not is_free(x)} - sunk
        late = passes.ancestors(nodes, outputs, storable)
        self.after = self._in_order(late - storable)
        self.stored = self._in_order(late & storable - ready)

        inside = passes.ancestors(nodes, [*self.stored, *essential], ready | states)
        self.given = self._in_order(inside & ready)
        self.body = self._in_order(inside - ready - states)

    def _lifted(self, todo: list[Node], known: set[Node]) -> list[Node]:
        """Draws, what never varies, and products of what is known for all steps."""
        draws = [x for x in todo if passes.is_draw(x)]
        self._draws = draws if all(self.changing.isdisjoint(x.inputs) for x in draws) else []
        early = {*self.inputs, *self._draws}
        roots = self._draws.copy()
        for node in todo:
            if early.issuperset(node.inputs) and self._is_movable(node):
                early.add(node)
                if self.is_product(node) or not (node in self.changing or is_free(node)):
                    roots.append(node)
        return self._in_order(passes.ancestors(self._nodes, roots, known) - known)

    def _sunk(self, todo: list[Node], stays: set[Node], ready: set[Node]) -> set[Node]:
        """Products that no later step needs, and what follows from them."""
        for node in reversed(todo):
            if node in stays or not self._is_movable(node):
                stays.update([node, *node.inputs])
        sunk: set[Node] = set()
        for node in todo:
            follows = self.is_product(node) or not sunk.isdisjoint(node.inputs)
            if follows and node not in stays and node not in ready:
                sunk.add(node)
        return sunk

    def is_product(self, node: Node) -> bool:
        return passes.is_product(node) and node.inputs[1] not in self.changing

    def _is_movable(self, node: Node) -> bool:
        """Whether `evaluate` can do it for all steps at once."""
        is_entrywise = node.primitive.formula is not None or node.primitive is primitives.cast
        return node not in self.changing or is_entrywise or is_free(node) or self.is_product(node)

    def _in_order(self, chosen: set[Node]) -> list[Node]:
        return [node for node in self._nodes if node in chosen]

    def begin(self, known: Values, T: int) -> Values:
        """The values of `inputs` and of the nodes `before`."""
        values = {x: known[x] for x in self.inputs}
        self.evaluate([x for x in self.before if x not in self.changing], values, T)
        if self._draws:  # in the order of the plain tape
            calls = [(passes.function_of(y), [values[x] for x in y.inputs]) for y in self._draws]
            steps = [[draw(*inputs) for draw, inputs in calls] for _ in range(T)]
            values |= dict(zip(self._draws, map(np.array, zip(*steps, strict=True)), strict=True))
        self.evaluate(self.before, values, T)
        return values

    def evaluate(self, nodes: list[Node], values: Values, T: int) -> None:
        for node in nodes:
            if node in self.changing and node not in values:
                values[node] = self._for_all_steps(node, values, T)
            elif node not in values:
                values[node] = passes.function_of(node)(*[values[x] for x in node.inputs])

    def _for_all_steps(self, node: Node, values: Values, T: int) -> Array:
        primitive, params, first = node.primitive, node.params, values[node.inputs[0]]
        if primitive is primitives.matmul:
            (m, k), n = node.inputs[0].shape, node.shape[1]
            y = workspace.empty((T * m, n), node.dtype)
            matmul.product(first.reshape(T * m, k), values[node.inputs[1]], y)
            return y.reshape(T, m, n)
        if primitive is primitives.reshape:
            return first.reshape(T, *node.shape)
        if primitive is primitives.transpose:
            return first.transpose(0, *[axis + 1 for axis in params["axes"]])
        if primitive is primitives.index:
            return np.asarray(primitive.function(first, key=(WHOLE, *params["key"])))

        def aligned(x: Node) -> Array:
            spare = [1] * (len(node.shape) - len(x.shape))
            return values[x].reshape(T, *spare, *x.shape) if x in self.changing else values[x]

        params = {"shape": (T, *node.shape)} if primitive is primitives.broadcast else params
        return np.asarray(primitive.function(*map(aligned, node.inputs), **params))
