"""Lowering a forward pass to the primitives that ONNX has. The others give way to their twins."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tape import tracing, trees
from tape.callers import is_built_in, users_line
from tape.core import Tensor, validation
from tape.graph import Graph, Recorder
from tape.kernels import Array
from tape.onnx import loops, nodes, recurrent
from tape.onnx.sizes import Sizes, key_of
from tape.ops.fused import unrolled
from tape.recorder.guard.builder import GuardBuilder
from tape.recorder.refusal import Refusal
from tape.recorder.symbolic_graph import Ops, TensorSpec
from tape.tracing import Traced, Untraceable, foreign, primitives, shapes
from tape.tracing.program import CONSTANT, RESULT, Node, Program
from tape.tracing.trace import Primitive


def _log1p(x: Array) -> Array:
    """The ratio undoes the rounding of 1 + x."""
    u = 1 + x
    return np.where((u == 1) | (u == np.inf), x, np.log(u) * (x / (u - 1)))


def _expm1(x: Array) -> Array:
    """The ratio undoes the rounding of eˣ."""
    u = np.exp(x)
    return np.where(u == 1, x, np.where(np.abs(x) < 1, (u - 1) * (x / np.log(u)), u - 1))


def _logaddexp(a: Array, b: Array) -> Array:
    return np.maximum(a, b) + np.log1p(np.exp(np.where(a == b, 0, -np.abs(a - b))))


def _remainder(a: Array, b: Array) -> Array:
    rest = np.fmod(a, b)
    return np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


_TWINS: dict[str, Callable[..., Any]] = {
    "log1p": _log1p,
    "expm1": _expm1,
    "logaddexp": _logaddexp,
    "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    "normal_cdf": lambda x: 0.5 + 0.5 * tracing.erf(x * 0.5**0.5),
    "log2": lambda x: np.log(x) / np.log(2).item(),
    "log10": lambda x: np.log(x) / np.log(10).item(),
    "exp2": lambda x: 2**x,
    "trunc": lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    "remainder": _remainder,
    "floor_divide": lambda a, b: np.rint((a - a % b) / b),
    "not_equal": lambda a, b: ~(a == b),
    "isnan": lambda x: x != x,
    "isinf": lambda x: np.abs(x) == np.inf,
    "isfinite": lambda x: np.abs(x) < np.inf,
    "invert": lambda x: -x - 1,
}


class _Watcher(Ops):
    is_in_our_op = False  # and not in a user's, or in none

    @property
    def subject(self) -> str:
        """Of an error's sentence."""
        return f"the op {self.running[0]!r}" if self.running else "the function"

    def call(self, function: Callable[..., Any], g: Any, args: Any, kwargs: Any) -> Any:
        before, self.is_in_our_op = self.is_in_our_op, is_built_in(function)
        try:
            return super().call(function, g, args, kwargs)
        finally:
            self.is_in_our_op = before

    def loop(self, g: Any, step: loops.Step, sequences: Sequence[Any], state: Any) -> Any:
        """If the length is fixed, a loop that is no `Scan` can still be unrolled."""
        if shapes.is_size(sequences[0].shape[0]):
            return loops.over_time(g, step, sequences, state)
        try:
            return loops.over_time(g, step, sequences, state)
        except (Refusal, Untraceable, Exception):  # a plain mistake comes up again
            return None

    def call_composite(self, function: Callable[..., Any], g: Any, args: Any, kwargs: Any) -> Any:
        """A recurrent layer stays whole. onnxruntime has its node for float32 alone."""
        if function is inspect.unwrap(unrolled.layer):
            _, source, ids, _, weights, *_ = args
            given = [x for x in (source.array, weights[1].array, ids) if x is not None]
            is_constant = all(g.program.node(x).primitive is CONSTANT for x in given)
            if source.dtype == np.float32 and not is_constant:
                function = recurrent.layer
            elif shapes.is_size(args[3][0]):
                function = recurrent.scanned
        return function(g, *args, **kwargs)


class _Program(Program):
    """A call that has no node is an error only if an output needs it, so it is just noted."""

    runs_kernels = runs_python = False

    def __init__(self, ops: _Watcher) -> None:
        super().__init__()
        self.refusals: dict[Node, str] = {}
        self.writes: list[Callable[[], None]] = []  # how to take each back
        self._ops = ops
        self._sized: dict[object, Any] = {}  # the results of the calls that have a dynamic size

    def note_write(self, undo: Callable[[], None]) -> None:
        self.writes.append(undo)

    def apply(self, primitive: Primitive, inputs: Sequence[Any], params: dict[str, Any]) -> Any:
        name = "" if _is_foreign(primitive.function) else primitive.name
        is_whole = name == "floor_divide" and primitive.infer(*inputs, **params)[1].kind != "f"
        if not is_whole and (twin := primitive.twin or _TWINS.get(name)):
            shape, dtype = primitive.infer(*inputs, **params)
            y = twin(*[self.traced(self.node(x)) for x in inputs], **params)
            return self.traced(self.node(np.broadcast_to(y, shape).astype(dtype)))
        count = len(self.nodes)
        is_sized = shapes.sizes_in([*params.values(), *map(np.shape, inputs)])
        result = (self._apply_sized if is_sized else super().apply)(primitive, inputs, params)
        for node in self.nodes[count:]:
            if node.primitive is primitive and name not in nodes.RULES:
                self.refusals[node] = (
                    f"{users_line() or 'in the model'}, "
                    f"{self._ops.subject} uses {_spelled(node)}, for which ONNX has no node"
                )
        return result

    def _apply_sized(
        self, primitive: Primitive, inputs: Sequence[Any], params: dict[str, Any]
    ) -> Any:
        """A program's own savings would compare sizes, or compute with them."""
        given = tuple(map(self.node, inputs))
        key = primitive, given, key_of([*params.values()])
        if (found := self._sized.get(key)) is None:
            if primitives.changes_nothing(primitive, given, params):
                return self.traced(given[0])
            if type(form := primitive.infer(*inputs, **params)) is list:
                call = Node(primitive, given, params)
                found = [Node(RESULT, (call,), {"position": i}, *x) for i, x in enumerate(form)]
                self.nodes += [call, *found]
            else:
                if primitive is primitives.reshape and given[0].primitive is primitive:
                    given = given[0].inputs
                self.nodes.append(found := Node(primitive, given, params, *form))
            self._sized[key] = found
        return [self.traced(y) for y in found] if isinstance(found, list) else self.traced(found)


def _is_foreign(function: object) -> bool:
    """Whether it is a ufunc from outside NumPy, whose name may mean anything."""
    return isinstance(function, np.ufunc) and getattr(np, function.__name__, None) is not function


def _spelled(node: Node) -> str:
    if node.primitive is foreign.kernel:
        return "a kernel without a composed twin"
    if node.primitive is not foreign.python:
        name = node.primitive.name
        return f"the ufunc {name}" if _is_foreign(node.primitive.function) else f"np.{name}"
    function = inspect.unwrap(node.params["function"])
    function = getattr(function, "func", function)
    is_numpy = str(getattr(function, "__module__", "")).startswith("numpy")
    return ("np." if is_numpy else "the function ") + getattr(function, "__name__", repr(function))


class Exporter(Recorder):
    """Records a forward pass with training off. The `examples` are the dynamic axes' sizes."""

    ops: _Watcher
    program: _Program

    def __init__(self, examples: Mapping[str, int], may_be_empty: set[str]) -> None:
        super().__init__(record=False, training=False)
        self.watcher = self.ops = _Watcher()
        self.program = _Program(self.ops)
        self.sizes = Sizes(self, examples, may_be_empty)
        self.reached: list[object] = []  # by the bodies of loops

    @property
    def is_in_our_op(self) -> bool:
        return self.ops.is_in_our_op

    def loop(
        self, step: shapes.Step, sequences: list[Array], state: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        return loops.scanned(self.program, step, sequences, state)

    def repeatable(self, function: Callable[..., Any], *args: object) -> Any:
        """`function(*args)`, unless it changes something, so that its next call might differ.

        A guard does not look into a traced array. Taking all writes back shows whether one changed.
        """
        builder, writes = GuardBuilder(Graph, runs_once=False), self.program.writes
        builder.found.allow(self)
        results, start = [], len(writes)
        try:
            builder.follow([function, args], lambda: results.append(function(*args)))
            result = trees.mapped(lambda x: copy.copy(x) if type(x) is Traced else x, results[0])
            reached = [*builder.guard.reached.values()]
            arrays = [x for x in reached if type(x) is Traced and len(writes) > start]
            values = [x.value for x in arrays]
        finally:
            while len(writes) > start:
                writes.pop()()
        if values != [x.value for x in arrays]:
            self.refuse("the cell writes to an array from outside it", "Keep that in the state")
        self.reached += reached
        return result

    def ours(self, x: Any) -> Any:
        """Here an earlier graph's result is as good as a parameter."""
        if not isinstance(x, Tensor) or validation.is_result_of(self, x):
            return x
        if x not in self.closed_over:
            self.closed_over[x] = self.tensor(TensorSpec.of(x, False), in_place=True)
        return self.closed_over[x]

    @property
    def rng(self) -> NoReturn:
        self.draw(None)

    def draw(self, function: object, *settings: object) -> NoReturn:
        did = f"{self.ops.subject} draws random numbers"
        self.refuse(did, "Draw them outside, and pass them as an input")
