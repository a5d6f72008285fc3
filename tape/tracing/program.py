"""The trace that writes primitives down as a straight-line program. It sees shapes, not values.

As it goes, it computes what depends on constants alone, gives a repeated call the first one's
result, and drops calls that change nothing. That removes most of a backward pass's bookkeeping.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tape.kernels import Array
from tape.tracing import foreign, primitives
from tape.tracing.array import Traced
from tape.tracing.trace import Primitive, Shape, Trace, Untraceable

_ADD, _MULTIPLY = primitives.of_ufunc(np.add), primitives.of_ufunc(np.multiply)
_NEUTRAL = {_ADD: 0, _MULTIPLY: 1}
_SAME_IF_SHAPED_SO = {primitives.reshape, primitives.broadcast, primitives.concatenate}
_SAME_IF_SHAPED_SO |= {primitives.sum, primitives.max}
_NO_DTYPE = np.dtype([])


def _nothing(*_: Any, **__: Any) -> Any:
    raise AssertionError("the machine finds this value by itself")


INPUT, CONSTANT = Primitive("input", _nothing, _nothing), Primitive("constant", _nothing, _nothing)
RESULT = Primitive("result", _nothing, _nothing)  # one of several, by its `position`


class Node:
    """One value of a program, and the call that gives it."""

    __slots__ = ("dtype", "inputs", "params", "primitive", "shape")

    def __init__(
        self, primitive: Primitive, inputs: tuple[Node, ...], params: dict[str, Any],
        shape: Shape = (), dtype: np.dtype[Any] = _NO_DTYPE,
    ) -> None:  # fmt: skip
        self.primitive, self.inputs, self.params = primitive, inputs, params
        self.shape, self.dtype = shape, dtype

    def is_all(self, number: float) -> bool:
        """Whether it is a constant with this one number in every entry."""
        array = self.params.get("array")
        return (
            array is not None and array.size and not any(array.strides) and array.flat[0] == number
        )


class Program(Trace):
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._known: dict[Any, Any] = {}

    def input(self, shape: Shape, dtype: np.dtype[Any]) -> Traced:
        """A value that each run is given."""
        self.nodes.append(Node(INPUT, (), {}, shape, dtype))
        return self.traced(self.nodes[-1])

    def traced(self, node: Node) -> Traced:
        return Traced(self, node, node.shape, node.dtype)

    def node(self, x: Any) -> Node:
        """The node of one of our arrays, or a constant with a plain array's values as they are."""
        if isinstance(x, Traced):
            if x.trace is not self:
                raise Untraceable("an array that is left over from another trace")
            return x.value  # type: ignore[no-any-return]
        array = np.asarray(x)
        content = (array.flat[:1] if not any(array.strides) else array).tobytes()
        first = content[: array.itemsize]
        if is_uniform := content == first * (len(content) // max(array.itemsize, 1)):
            content = first
        key = array.dtype, array.shape, content
        if key not in self._known:
            frozen = np.frombuffer(content, array.dtype)
            frozen = frozen.reshape(() if is_uniform and array.size else array.shape)
            params = {"array": np.broadcast_to(frozen, array.shape)}
            self._known[key] = Node(CONSTANT, (), params, array.shape, array.dtype)
            self.nodes.append(self._known[key])
        return self._known[key]  # type: ignore[no-any-return]

    def again(self, node: Node, inputs: list[Any]) -> Any:
        """Another program's node, on these inputs."""
        if node.primitive is CONSTANT:
            return self.traced(self.node(node.params["array"]))
        if node.primitive is RESULT:
            return inputs[0][node.params["position"]]
        return self.apply(node.primitive, inputs, node.params)

    def concrete(self, value: Node) -> Array | None:
        return value.params.get("array")

    def apply(self, primitive: Primitive, inputs: Sequence[Any], params: dict[str, Any]) -> Any:
        nodes = tuple([self.node(x) for x in inputs])
        key = primitive, nodes, *params.values()
        if primitive is foreign.python or (found := self._known.get(key)) is None:
            found = self._known[key] = self._new(primitive, inputs, nodes, params)
        return [self.traced(y) for y in found] if type(found) is list else self.traced(found)

    def _new(
        self, primitive: Primitive, inputs: Any, nodes: tuple[Node, ...], params: dict[str, Any]
    ) -> Any:
        is_constant = nodes and all(x.primitive is CONSTANT for x in nodes)
        form = primitive.infer(*inputs, **params)
        if is_constant and (form == [] or primitive not in (foreign.python, foreign.kernel)):
            result = primitive.function(*[x.params["array"] for x in nodes], **params)
            return self.node(result) if form else []
        if type(form) is list:
            call = Node(primitive, nodes, params)
            results = [Node(RESULT, (call,), {"position": i}, *one) for i, one in enumerate(form)]
            self.nodes += [call, *results]
            return results
        if primitive is primitives.reshape and nodes[0].primitive is primitive:
            nodes = nodes[0].inputs
        node = Node(primitive, nodes, params, *form)
        if (same := _unchanged(node)) is not None:
            return same
        self.nodes.append(node)
        return node


def _unchanged(node: Node) -> Node | None:
    """An earlier node with the very same values, if there plainly is one."""
    primitive, inputs = node.primitive, node.inputs
    candidates: Iterable[Node] = ()
    if primitive in _SAME_IF_SHAPED_SO:
        candidates = inputs
    elif primitive is primitives.transpose:
        x, axes = inputs[0], node.params["axes"]
        if x.primitive is primitive:
            x, axes = x.inputs[0], tuple(x.params["axes"][axis] for axis in axes)
        candidates = [x] if axes == tuple(range(len(axes))) else []
    elif primitive is primitives.cast and inputs[0].primitive is primitive:
        widened = inputs[0].inputs[0]
        candidates = [widened] if np.can_cast(widened.dtype, inputs[0].dtype) else []
    elif primitive in _NEUTRAL:
        candidates = [x for x, other in (inputs, inputs[::-1]) if other.is_all(_NEUTRAL[primitive])]
    elif primitive is primitives.where:
        candidates = [
            x for x, truth in zip(inputs[1:], (1, 0), strict=True) if inputs[0].is_all(truth)
        ]
    return next((x for x in candidates if (x.shape, x.dtype) == (node.shape, node.dtype)), None)
