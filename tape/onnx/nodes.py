"""The walk over a program, which writes each primitive as a few of ONNX's nodes."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial

import numpy as np
from numpy.typing import DTypeLike

from tape.kernels import Array
from tape.onnx.building import INTEGER, Builder, Named, NodeInput, fresh, is_one_number
from tape.onnx.loops import Body
from tape.tracing import shapes
from tape.tracing.primitives import BOOL, Key
from tape.tracing.program import CONSTANT, Node
from tape.tracing.trace import Form, Primitive, Shape

OPSET, FORMAT = 18, 8
_LAST = np.iinfo(INTEGER).max  # a slice's stop, for any size


def _layer_forms(x: Array, *others: Array, **_: object) -> list[Form]:
    states = [(first.shape, first.dtype) for first in others[4:]]
    return [((x.shape[0], *states[0][0]), x.dtype), *states]


layer = Primitive("layer", NotImplemented, _layer_forms)  # RNN, GRU or LSTM, as ONNX takes them


def _wide(x: Node) -> DTypeLike:
    """The dtype to compute in: runtimes have little arithmetic for booleans and small integers."""
    return x.dtype if x.dtype.kind == "f" else INTEGER


def _is_empty(x: Node) -> bool:
    """Whether it is so at every size."""
    return any(type(n) is int and n == 0 for n in x.shape)


def stored_bytes(program: list[Node]) -> int:
    """The size of the constants that the model must hold."""
    constants = [x.params["array"] for x in program if x.primitive is CONSTANT]
    return sum(x.nbytes for x in constants if not is_one_number(x))


class Writer(Builder):
    """It has a rule for each primitive, in which `y` is the node to write."""

    @cached_property
    def results(self) -> dict[Node, list[str]]:
        """The names for the nodes that have several."""
        return {}

    def model(
        self, title: str, program: list[Node], inputs: Named, outputs: Named,
        weights: dict[Node, tuple[str, Array]], metadata: Mapping[str, str],
    ) -> bytes:  # fmt: skip
        """The whole file. The names of the inputs, outputs and weights are among the `taken`."""
        self.names |= {x: name for name, x in inputs} | {x: one[0] for x, one in weights.items()}
        known, zero = len(self.sizes.conditions), self.checked_zero()
        self.names |= {x: self.shaped(x, x.shape) for _, x in inputs if shapes.sizes_in(x.shape)}
        self.write_all(program)
        assert len(self.sizes.conditions) == known, "writing a model compares no sizes"
        for name, y in outputs:
            if zero is None:
                self.node("Identity", y, names=[name])
            else:  # so that no runtime drops the checks
                shape = self.node("Add", self.node("Shape", y), zero)
                self.node("Reshape", y, shape, allowzero=1, names=[name])
        helper = self.onnx.helper
        forms = [[self.form(*pair) for pair in side] for side in (inputs, outputs)]
        stored = [self.onnx.numpy_helper.from_array(x, name) for name, x in weights.values()]
        model = helper.make_model(
            helper.make_graph(self.nodes, title, *forms, stored),
            opset_imports=[helper.make_opsetid("", OPSET)], ir_version=FORMAT, producer_name="tape",
        )  # fmt: skip
        helper.set_model_props(model, dict(metadata))
        return bytes(model.SerializeToString())

    def write_all(self, program: list[Node]) -> None:
        for node in program:
            if node not in self.names:
                self.names[node] = self.write(node)

    def write(self, y: Node) -> str:
        if _is_empty(y) or (y.primitive.name in ("sum", "matmul") and _is_empty(y.inputs[0])):
            return self.zeros(y)
        if y.primitive.name in _SIGNED and y.inputs[0].dtype == np.uint64:
            raise ValueError(
                f"tape.onnx.export: np.{y.primitive.name} of uint64 would be computed in int64, "
                "and so be wrong from 2⁶³. Convert the array with `.astype(np.int64)`"
            )
        return RULES[y.primitive.name](self, y, *y.inputs, **y.params)

    def zeros(self, y: Node, **_: object) -> str:
        return self.node("Expand", self.values(np.zeros((), y.dtype)), y.shape)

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
        a, b = (self.cast(x, INTEGER) for x in operands)
        traps = self.node("Or", self.node("Equal", b, 0), self.node("Equal", b, -1))
        safe = self.node("Where", traps, 1, b)
        quotient = self.node("Div", a, safe)  # rounded towards 0
        rest = self.node("Sub", a, self.node("Mul", quotient, safe))
        if not floor:
            return self.cast(rest, y.dtype)
        is_negative = self.node("Xor", self.node("Less", a, 0), self.node("Less", b, 0))
        is_high = self.node("And", is_negative, self.node("Not", self.node("Equal", rest, 0)))
        quotient = self.node("Sub", quotient, self.cast(is_high, INTEGER))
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
        wide = self.cast(ids, INTEGER)
        picks = self.node("Where", self.node("Less", wide, 0), count, wide)
        return self.arithmetic(y, self.node("Range", 0, count, 1), picks, kind="Gather")

    def index(self, y: Node, x: Node, *arrays: Node, key: Key) -> str:
        return self.shaped(self.picked(self.names[x], x.shape, key, arrays), y.shape)

    def put(self, y: Node, x: Node, values: Node, *arrays: Node, key: Key, how: str) -> str:
        """The key picks from the entries' numbers, which shows where each value goes."""
        if _is_empty(values):
            return self.names[x]
        numbers = self.shaped(self.node("Range", 0, math.prod(x.shape), 1), x.shape)
        places = self.picked(numbers, x.shape, key, arrays)
        flat = [self.shaped(one, [-1]) for one in (x, places, values)]
        return self.shaped(self.node("ScatterElements", *flat, reduction=how), y.shape)

    def picked(self, x: str, shape: Shape, key: Key, arrays: tuple[Node, ...]) -> str:
        """x[key], but for axes of size 1."""
        given = [one.params["array"] if one.dtype == BOOL else one for one in arrays]
        slices, picks = list[Shape](), dict[int, tuple[str, Shape]]()
        for axis, part in shapes.axes_of_key(key, given, len(shape)):
            if type(part) is int:
                slices.append((part, part + 1 or _LAST, axis, 1))
            elif isinstance(part, Node):
                picks[axis] = self.cast(part, INTEGER), part.shape
            elif isinstance(part, np.ndarray):  # from a mask, which is always a constant
                picks[axis] = self.values(part.astype(INTEGER)), part.shape
            elif part is None or all(one is None for one in part):
                continue
            elif (part[2] or 1) > 0:
                start, stop = (
                    0 if part[0] is None else part[0],
                    _LAST if part[1] is None else part[1],
                )
                slices.append((start, stop, axis, part[2] or 1))
            else:  # `Slice` differs from Python for a start that is out of range
                start, count, step = shapes.sliced(shape[axis], *part)
                x, start = (
                    self.node("Slice", x, [-1], [-_LAST], [axis], [-1]),
                    shape[axis] - 1 - start,
                )
                slices.append((start, start - count * step, axis, -step))
        if slices:
            x = self.node("Slice", x, *zip(*slices, strict=True))
        if not picks:
            return x
        at = min(picks) if shapes.picks_stay(key) else 0
        if list(picks) == [at]:
            return self.node("Gather", x, picks[at][0], axis=at)
        common = shapes.common(*[own for _, own in picks.values()])
        columns = [self.shaped(self.node("Expand", i, common), [-1, 1]) for i, _ in picks.values()]
        rest = [axis for axis in range(len(shape)) if axis not in picks]
        x = self.node("Transpose", x, perm=[*picks, *rest])
        x = self.node("GatherND", x, self.node("Concat", *columns, axis=1))
        return self.node("Transpose", x, perm=[*range(1, at + 1), 0, *range(at + 1, len(rest) + 1)])

    def sorting_order(self, y: Node, x: Node) -> str:
        """`TopK` keeps the order of ties. It does not rank a NaN, so a second pass moves those."""

        def order(keys: str) -> str:
            names = [fresh("TopK", self.taken) for _ in range(2)]
            self.node("TopK", keys, x.shape[1:], names=names, largest=0)
            return names[1]

        is_nan, last = self.node("IsNaN", x), self.values(np.array(np.inf, x.dtype))
        ids = order(self.node("Where", is_nan, last, x))
        flags = self.node("GatherElements", self.cast(is_nan, np.float32), ids, axis=1)
        return self.arithmetic(y, ids, order(flags), kind="GatherElements", axis=1)

    def scan(self, y: Node, *inputs: Node, body: Body) -> str:
        """Its inputs are the state, the sequences, and all else that the body reads."""
        inner = Writer(self.onnx, self.taken, self.sizes, self.places, self.root)
        self.names |= {x: fresh("step", self.taken) for x in body.inputs}
        inner.write_all(body.nodes)
        outputs = [inner.form(inner.node("Identity", x), x) for x in body.outputs]
        forms = [inner.form(self.names[x], x) for x in body.inputs]
        graph = self.onnx.helper.make_graph(inner.nodes, fresh("body", self.taken), forms, outputs)
        self.results[y] = [fresh("Scan", self.taken) for _ in outputs]
        return self.node(
            "Scan", *inputs[: len(forms)], names=self.results[y], body=graph,
            num_scan_inputs=len(forms) - body.carried,
        )  # fmt: skip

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
    "sorting_order": Writer.sorting_order,
    "layer": Writer.layer,
    "scan": Writer.scan,
    "arange": lambda w, y, n: w.arithmetic(y, 0, n, 1, kind="Range"),
    "size": lambda w, y, polynomial: w.name(w.sizes.size(polynomial)),
    "truth": lambda w, y, condition: w.truth(condition),
}
