"""Putting ONNX's nodes together: their names, their constants, and the sizes that they read."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tape.kernels import Array
from tape.onnx.polynomials import Condition, Polynomial
from tape.onnx.sizes import Dynamic, Sizes, key_of
from tape.tracing import shapes
from tape.tracing.program import Node

Named = list[tuple[str, Node]]
NodeInput = Node | str | int | Sequence[int]  # a program's node, a name in the model, or sizes
Places = Mapping[str, list[tuple[str, int]]]  # for each dynamic axis, its inputs and positions
INTEGER = np.dtype(np.int64)


def fresh(name: str, taken: set[str]) -> str:
    """The name, with a number if it is taken. Now that one is."""
    choices = itertools.chain([name], (f"{name}_{i}" for i in itertools.count(1)))
    taken.add(found := next(one for one in choices if one not in taken))
    return found


def is_one_number(array: Array) -> bool:
    """Whether it is the same throughout, and large enough to be written so."""
    return array.size > 8 and not any(array.strides)


class Builder:
    """Most methods add to `nodes`, and return the name of the result.

    The body of a loop has a builder of its own. It leaves all sizes to the outermost, its `root`.
    """

    def __init__(
        self, onnx: ModuleType, taken: set[str], sizes: Sizes, places: Places,
        root: "Builder | None" = None,
    ) -> None:  # fmt: skip
        self.onnx, self.taken, self.sizes, self.places = onnx, taken, sizes, places
        self.root: Builder = root or self
        self.code = onnx.helper.np_dtype_to_tensor_dtype
        self.nodes: list[object] = []
        self.names: dict[Node, str] = root.names if root else {}
        self.numbers: dict[object, str] = {}  # the names of whole numbers, and of lists of them
        self.variables: dict[int, str] = {}

    def node(
        self, kind: str, *inputs: NodeInput, names: Sequence[str] = (), **options: object
    ) -> str:
        given = [self.name(x) for x in inputs]
        outputs = names or [fresh(f"{kind}_{len(self.taken)}", self.taken)]
        self.nodes.append(self.onnx.helper.make_node(kind, given, outputs, **options))
        return outputs[0]

    def name(self, x: NodeInput) -> str:
        if isinstance(x, Node | str):
            return self.names[x] if isinstance(x, Node) else x
        root, key = self.root, key_of(x)
        if key not in root.numbers:
            root.numbers[key] = root._whole_numbers(x)
        return root.numbers[key]

    def _whole_numbers(self, x: Any) -> str:
        if not shapes.sizes_in(x):
            return self.values(np.array(x, INTEGER))
        if type(x) is Dynamic:
            return self._polynomial(x.polynomial)
        if len(x) == 1:
            return self.node("Unsqueeze", x[0], [0])
        return self.node("Concat", *[[n] for n in x], axis=0)

    def values(self, array: Array) -> str:
        if is_one_number(array):
            return self.node("Expand", self.values(np.array(array.flat[0])), array.shape)
        return self.node("Constant", value=self.onnx.numpy_helper.from_array(array))

    def cast(self, x: Node | str, dtype: DTypeLike) -> str:
        if isinstance(x, Node) and x.dtype == dtype:
            return self.names[x]
        return self.node("Cast", x, to=self.code(np.dtype(dtype)))

    def shaped(self, x: NodeInput, shape: NodeInput) -> str:
        return self.node("Reshape", x, shape, allowzero=1)

    def form(self, name: str, x: Node) -> object:
        """How an input or an output is declared. Runtimes take equal names for equal sizes."""
        sizes = [getattr(n, "text", n) for n in x.shape]
        known = [None if isinstance(n, str) and "..." in n else n for n in sizes]
        return self.onnx.helper.make_tensor_value_info(name, self.code(x.dtype), known)

    # Sizes

    def _polynomial(self, p: Polynomial) -> str:
        def joined(kind: str, parts: list[NodeInput]) -> NodeInput:
            return functools.reduce(functools.partial(self.node, kind), parts)

        products = [
            joined("Mul", [*map(self._variable, term), *[factor] * (factor != 1 or not term)])
            for term, factor in p.terms
        ]
        return self.name(joined("Add", products))

    def _variable(self, i: int) -> str:
        if i not in self.variables:
            operation, operands, _ = self.sizes.variables[i]
            given = [self.sizes.size(x) for x in operands]
            if not operands:
                self.variables[i] = self._read(*self.places[operation][0])
            elif operation != "//":
                self.variables[i] = self.node(operation.title(), *given)
            else:  # `Div` rounds towards 0, and would trap on 0
                a, b = given[0], self.node("Max", given[1], 1)
                self.variables[i] = self.node("Div", self.node("Sub", a, self.node("Mod", a, b)), b)
        return self.variables[i]

    def _read(self, name: str, axis: int) -> str:
        return self.node("Gather", self.node("Shape", name), axis)

    def truth(self, condition: Condition) -> str:
        kind = "GreaterOrEqual" if condition.relation == ">=" else "Equal"
        found = self.node(kind, self.sizes.size(condition.polynomial), 0)
        return self.node("Not", found) if condition.relation == "!=" else found

    def checked_zero(self) -> str | None:
        """0, from nodes that fail unless the sizes are as the recording took them to be.

        ONNX cannot raise, but a lookup can miss. Its node is named for what is needed. From now on
        all sizes wait for these nodes, since onnxruntime can crash on a size that makes no sense.
        """
        tests = {}
        for i, (axis, (first, *others)) in enumerate(self.places.items()):
            if self.sizes.variables[i].least:
                tests[f"{axis} >= 1"] = self.node("Greater", self._variable(i), 0)
            for name, at in others:
                need = f"{name}.shape[{at}] == {first[0]}.shape[{first[1]}], which is {axis}"
                tests[need] = self.node("Equal", self._read(name, at), self._variable(i))
        for condition in self.sizes.conditions:
            need = fresh(condition.text(self.sizes.variables), set(tests))
            tests[need] = self.truth(condition)
        zeros = [
            self.node("Gather", [0], self.node("Where", test, 0, 1), name=f"the model needs {need}")
            for need, test in tests.items()
        ]
        if not zeros:
            return None
        zero, axes = self.node("Max", *zeros), range(len(self.places))
        self.variables = {i: self.node("Add", self._variable(i), zero) for i in axes}
        self.numbers = {}
        return zero
