"""The walk over a program, which writes each primitive as a few of ONNX's nodes."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType

import numpy as np
from numpy.typing import DTypeLike

from tape.kernels import Array
from tape.tracing.primitives import ARRAY, BOOL, Key
from tape.tracing.program import CONSTANT, Node
from tape.tracing.trace import Form, Primitive, Shape

OPSET, FORMAT = 18, 8
Named = list[tuple[str, Node]]
NodeInput = Node | str | int | Sequence[int]  # a program's node, a name in the model, or integers
_INTEGER = np.dtype(np.int64)


def _layer_forms(x: Array, *others: Array, **_: object) -> list[Form]:
    states = [(first.shape, first.dtype) for first in others[4:]]
    return [((len(x), *states[0][0]), x.dtype), *states]


layer = Primitive("layer", NotImplemented, _layer_forms)  # RNN, GRU or LSTM, as ONNX takes them


def fresh(name: str, taken: set[str]) -> str:
    """The name, with a number if it is taken. Now that one is."""
    choices = itertools.chain([name], (f"{name}_{i}" for i in itertools.count(1)))
    taken.add(found := next(one for one in choices if one not in taken))
    return found


def _wide(x: Node) -> DTypeLike:
    """The dtype to compute in: runtimes have little arithmetic for booleans and small integers."""
    return x.dtype if x.dtype.kind == "f" else _INTEGER


def _is_one_number(array: Array) -> bool:
    """Whether it is the same throughout, and large enough to be written so."""
    return array.size > 8 and not any(array.strides)


def stored_bytes(program: list[Node]) -> int:
    """The size of the constants that the model must hold."""
    constants = [x.params["array"] for x in program if x.primitive is CONSTANT]
    return sum(x.nbytes for x in constants if not _is_one_number(x))


class Writer:
    """Most methods add to `nodes`, and return the name of the result. `y` is the node to write."""

    def __init__(self, onnx: ModuleType, taken: set[str]) -> None:
        self.onnx, self.taken = onnx, taken
        self.code = onnx.helper.np_dtype_to_tensor_dtype
        self.nodes: list[object] = []
        self.names: dict[Node, str] = {}
        self.numbers: dict[str, str] = {}  # the name of each constant of whole numbers, by its text
        self.results: dict[Node, list[str]] = {}  # of the nodes that have several

    def model(
        self, title: str, program: list[Node], inputs: Named, outputs: Named,
        weights: dict[Node, tuple[str, Array]], metadata: Mapping[str, str],
    ) -> bytes:  # fmt: skip
        """The whole file. The names of the inputs, outputs and weights are among the `taken`."""
        self.names = {x: name for name, x in inputs} | {x: name for x, (name, _) in weights.items()}
        for node in program:
            if node not in self.names:
                self.names[node] = self.write(node)
        for name, y in outputs:
            self.node("Identity", y, names=[name])
        helper = self.onnx.helper
        forms = [
            [helper.make_tensor_value_info(name, self.code(x.dtype), x.shape) for name, x in side]
            for side in (inputs, outputs)
        ]
        stored = [self.onnx.numpy_helper.from_array(x, name) for name, x in weights.values()]
        model = helper.make_model(
            helper.make_graph(self.nodes, title, *forms, stored),
            opset_imports=[helper.make_opsetid("", OPSET)], ir_version=FORMAT, producer_name="tape",
        )  # fmt: skip
        helper.set_model_props(model, dict(metadata))
        return bytes(model.SerializeToString())

    def write(self, y: Node) -> str:
        is_empty_sum = y.primitive.name in ("sum", "matmul") and 0 in y.inputs[0].shape
        if 0 in y.shape or is_empty_sum:
            return self.zeros(y)
        if y.primitive.name in _SIGNED and y.inputs[0].dtype == np.uint64:
            raise ValueError(
                f"tape.onnx.export: np.{y.primitive.name} of uint64 would be computed in int64, "
                "and so be wrong from 2⁶³. Convert the array with `.astype(np.int64)`"
            )
        return RULES[y.primitive.name](self, y, *y.inputs, **y.params)

    def node(
        self, kind: str, *inputs: NodeInput, names: Sequence[str] = (), **options: object
    ) -> str:
        given = [self.name(x) for x in inputs]
        outputs = names or [fresh(f"{kind}_{len(self.nodes)}", self.taken)]
        self.nodes.append(self.onnx.helper.make_node(kind, given, outputs, **options))
        return outputs[0]

    def name(self, x: NodeInput) -> str:
        if isinstance(x, Node | str):
            return self.names[x] if isinstance(x, Node) else x
        if repr(x) not in self.numbers:
            self.numbers[repr(x)] = self.values(np.array(x, _INTEGER))
        return self.numbers[repr(x)]

    def values(self, array: Array) -> str:
        if _is_one_number(array):
            return self.node("Expand", self.values(np.array(array.flat[0])), array.shape)
        return self.node("Constant", value=self.onnx.numpy_helper.from_array(array))

    def zeros(self, y: Node, **_: object) -> str:
        return self.values(np.broadcast_to(np.zeros((), y.dtype), y.shape))

    def cast(self, x: Node | str, dtype: DTypeLike) -> str:
        if isinstance(x, Node) and x.dtype == dtype:
            return self.names[x]
        return self.node("Cast", x, to=self.code(np.dtype(dtype)))

    def shaped(self, x: NodeInput, shape: Sequence[int]) -> str:
        return self.node("Reshape", x, shape, allowzero=1)

    def arithmetic(
        self, y: Node, *inputs: NodeInput, kind: str, dtype: DTypeLike | None = None, **options: int
    ) -> str:
        """A node that computes in `dtype`. Of its inputs, the program's nodes are cast to that."""
        dtype = _wide(y) if dtype is None else dtype
        given = [self.cast(x, dtype) if isinstance(x, Node) else x for x in inputs]
        result = self.node(kind, *given, names=(), **options)
        return result if y.dtype == dtype else self.cast(result, y.dtype)

    def comparison(self, y: Node, a: Node, b: Node, kind: str) -> str:
        return self.node(kind, self.cast(a, _wide(a)), self.cast(b, _wide(a)))

    def rounded(self, y: Node, x: Node, kind: str) -> str:
        return self.node(kind, x) if x.dtype.kind == "f" else self.names[x]

    def divided(self, y: Node, *operands: Node, floor: bool) -> str:
        """`fmod`, or `floor_divide` of integers. ONNX's `Mod` has `fmod` for floats alone.

        A divisor of 0 or −1 could trap in the runtime. For those, a·b is NumPy's quotient.
        """
        if y.dtype.kind == "f":
            return self.node("Mod", *operands, fmod=1)
        a, b = (self.cast(x, _INTEGER) for x in operands)
        traps = self.node("Or", self.node("Equal", b, 0), self.node("Equal", b, -1))
        safe = self.node("Where", traps, 1, b)
        quotient = self.node("Div", a, safe)  # rounded towards 0
        rest = self.node("Sub", a, self.node("Mul", quotient, safe))
        if not floor:
            return self.cast(rest, y.dtype)
        is_negative = self.node("Xor", self.node("Less", a, 0), self.node("Less", b, 0))
        is_high = self.node("And", is_negative, self.node("Not", self.node("Equal", rest, 0)))
        quotient = self.node("Sub", quotient, self.cast(is_high, _INTEGER))
        return self.arithmetic(y, traps, self.node("Mul", a, b), quotient, kind="Where")

    def sum(self, y: Node, x: Node, axes: Shape, kind: str = "ReduceSum", **_: object) -> str:
        return self.arithmetic(y, x, axes, kind=kind) if axes else self.cast(x, y.dtype)

    def nans(self, x: Node, axes: Shape) -> tuple[str, str]:
        """1 for each NaN, and whether there is any along the axes. ONNX does not rank a NaN."""
        ones = self.cast(self.node("IsNaN", x), np.float32)
        return ones, self.cast(self.node("ReduceMax", ones, axes), BOOL)

    def max(self, y: Node, x: Node, axes: Shape) -> str:
        result = self.sum(y, x, axes, "ReduceMax")
        if x.dtype.kind != "f" or not axes:
            return result
        nan = self.values(np.array(np.nan, y.dtype))
        return self.node("Where", self.nans(x, axes)[1], nan, result)

    def argmax(self, y: Node, x: Node, axis: int) -> str:
        result = self.arithmetic(y, self.cast(x, _wide(x)), kind="ArgMax", axis=axis)
        if x.dtype.kind != "f":
            return result
        ones, has_nan = self.nans(x, (axis,))
        first_nan = self.arithmetic(y, ones, kind="ArgMax", axis=axis)
        return self.node("Where", has_nan, first_nan, result)

    def in_range(self, y: Node, ids: Node, count: int, **_: object) -> str:
        """A lookup that fails for a wrong id. A negative one would count from the end."""
        wide = self.cast(ids, _INTEGER)
        picks = self.node("Where", self.node("Less", wide, 0), count, wide)
        return self.arithmetic(y, self.node("Range", 0, count, 1), picks, kind="Gather")

    def index(self, y: Node, x: Node, *arrays: Node, key: Key) -> str:
        return self.shaped(self.picked(self.names[x], x.shape, key, arrays), y.shape)

    def put(self, y: Node, x: Node, values: Node, *arrays: Node, key: Key, how: str) -> str:
        """The key picks from the entries' numbers, which shows where each value goes."""
        if 0 in values.shape:
            return self.names[x]
        numbers = self.shaped(self.node("Range", 0, math.prod(x.shape), 1), x.shape)
        places = self.picked(numbers, x.shape, key, arrays)
        flat = [self.shaped(one, [-1]) for one in (x, places, values)]
        return self.shaped(self.node("ScatterElements", *flat, reduction=how), y.shape)

    def picked(self, x: str, shape: Shape, key: Key, arrays: tuple[Node, ...]) -> str:
        """x[key], but for axes of size 1."""
        slices, picks = self._by_axis(shape, key, arrays)
        if slices:
            x = self.node("Slice", x, *zip(*slices, strict=True))
        if not picks:
            return x
        # The arrays' axes stay in place if they and the integers are side by side; else they lead.
        places = [i for i, part in enumerate(key) if part is ARRAY or type(part) is int]
        at = min(picks) if places[-1] - places[0] < len(places) else 0
        if list(picks) == [at]:
            return self.node("Gather", x, picks[at][0], axis=at)
        common = np.broadcast_shapes(*[own for _, own in picks.values()])
        columns = [self.shaped(self.node("Expand", i, common), [-1, 1]) for i, _ in picks.values()]
        rest = [axis for axis in range(len(shape)) if axis not in picks]
        x = self.node("Transpose", x, perm=[*picks, *rest])
        x = self.node("GatherND", x, self.node("Concat", *columns, axis=1))
        return self.node("Transpose", x, perm=[*range(1, at + 1), 0, *range(at + 1, len(rest) + 1)])

    def _by_axis(
        self, shape: Shape, key: Key, arrays: tuple[Node, ...]
    ) -> tuple[list[Shape], dict[int, tuple[str, Shape]]]:
        """Each slice as (start, stop, axis, step), and by axis each array of ids and its shape."""
        slices, picks, axis, rest = list[Shape](), dict[int, tuple[str, Shape]](), 0, iter(arrays)
        for part in key:
            if part is Ellipsis:
                named = [1 for one in key if type(one) in (int, tuple)]
                named += [len(x.shape) if x.dtype == BOOL else 1 for x in arrays]
                axis += len(shape) - sum(named)
            elif part is ARRAY and (array := next(rest)).dtype != BOOL:
                picks[axis], axis = (self.cast(array, _INTEGER), array.shape), axis + 1
            elif part is ARRAY:  # a mask is always a constant
                for ids in np.argwhere(array.params["array"]).T:
                    picks[axis], axis = (self.values(ids.astype(_INTEGER)), ids.shape), axis + 1
            elif part is not None:
                whole = range(shape[axis])
                kept = whole[slice(*part)] if type(part) is tuple else whole[part:][:1]
                if kept != whole:  # a stop of −1 would count from the end
                    stop = kept.stop if kept.stop >= 0 else -len(whole) - 1
                    slices.append((kept.start, stop, axis, kept.step))
                axis += 1
        return slices, picks

    def layer(self, y: Node, *inputs: Node, kind: str, **options: object) -> str:
        """Its inputs are x, W, R, B, the lengths and the states. It gives y and each last state."""
        self.results[y] = [fresh(kind, self.taken) for _ in inputs[4:]]
        return self.node(kind, *inputs, names=self.results[y], **options)


_SAME_NAMES = "add exp log sqrt sin cos tan sinh cosh tanh sigmoid sign reciprocal"
_ARITHMETIC = {name: name.title() for name in _SAME_NAMES.split()} | {
    "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow", "negative": "Neg",
    "positive": "Identity", "absolute": "Abs", "fabs": "Abs", "maximum": "Max", "minimum": "Min",
    "rint": "Round", "arcsin": "Asin", "arccos": "Acos", "arctan": "Atan",
    "arcsinh": "Asinh", "arccosh": "Acosh", "arctanh": "Atanh", "matmul": "MatMul",
}  # fmt: skip
_COMPARISONS = {
    "equal": "Equal", "less": "Less", "less_equal": "LessOrEqual",
    "greater": "Greater", "greater_equal": "GreaterOrEqual",
}  # fmt: skip
# On integers, these depend on whether the highest bit is a sign.
_SIGNED = {*_COMPARISONS, "absolute", "sign", "power", "fmod", "floor_divide"} - {"equal"}
_SIGNED |= {"maximum", "minimum", "max", "argmax"}
_LOGIC = {f"logical_{name}": name.title() for name in ("and", "or", "xor", "not")}

# For each primitive that ONNX has: rule(writer, y, *inputs, **params).
RULES: dict[str, Callable[..., str]] = {
    **{name: partial(Writer.arithmetic, kind=kind) for name, kind in _ARITHMETIC.items()},
    **{name: partial(Writer.arithmetic, kind=kind, dtype=BOOL) for name, kind in _LOGIC.items()},
    **{name: partial(Writer.comparison, kind=kind) for name, kind in _COMPARISONS.items()},
    "erf": partial(Writer.arithmetic, kind="Erf", dtype=np.float32),  # onnxruntime has no wider
    "floor": partial(Writer.rounded, kind="Floor"),
    "ceil": partial(Writer.rounded, kind="Ceil"),
    "fmod": partial(Writer.divided, floor=False),
    "floor_divide": partial(Writer.divided, floor=True),
    "constant": lambda w, y, array: w.values(array),
    "unset": Writer.zeros,
    "result": lambda w, y, call, position: w.results[call][position],
    "cast": lambda w, y, x, dtype: w.cast(x, dtype),
    "reshape": lambda w, y, x, shape: w.shaped(x, shape),
    "transpose": lambda w, y, x, axes: w.node("Transpose", x, perm=axes),
    "broadcast": lambda w, y, x, shape: w.node("Expand", x, shape),
    "concatenate": lambda w, y, *xs, axis: w.node("Concat", *xs, axis=axis),
    "where": lambda w, y, flags, a, b: w.arithmetic(y, w.names[flags], a, b, kind="Where"),
    "cumsum": lambda w, y, x, axis: w.arithmetic(y, x, axis, kind="CumSum"),
    "sum": Writer.sum,
    "max": Writer.max,
    "argmax": Writer.argmax,
    "in_range": Writer.in_range,
    "index": Writer.index,
    "put": partial(Writer.put, how="none"),
    "add_at": partial(Writer.put, how="add"),
    "layer": Writer.layer,
}
