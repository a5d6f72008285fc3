"""A graph whose program has only the primitives that ONNX has. Others give way to their twins."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from tape import tracing
from tape.callers import users_line
from tape.core import Tensor, validation
from tape.graph import Recorder
from tape.kernels import recurrent
from tape.onnx import nodes
from tape.ops import unrolled
from tape.recorder.symbolic_graph import Ops, TensorSpec
from tape.tracing import fused
from tape.tracing.program import CONSTANT, Node, Program
from tape.tracing.trace import Primitive


def _log1p(x: Any) -> Any:
    """The ratio undoes the rounding of 1 + x."""
    u = 1 + x
    return np.where((u == 1) | (u == np.inf), x, np.log(u) * (x / (u - 1)))


def _expm1(x: Any) -> Any:
    """The ratio undoes the rounding of eˣ."""
    u = np.exp(x)
    return np.where(u == 1, x, np.where(np.abs(x) < 1, (u - 1) * (x / np.log(u)), u - 1))


def _logaddexp(a: Any, b: Any) -> Any:
    return np.maximum(a, b) + np.log1p(np.exp(np.where(a == b, 0, -np.abs(a - b))))


def _remainder(a: Any, b: Any) -> Any:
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
    "positive": lambda x: x,
    "fabs": np.abs,
    "trunc": lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    "remainder": _remainder,
    "floor_divide": lambda a, b: np.rint((a - a % b) / b),
    "not_equal": lambda a, b: ~(a == b),
    "isnan": lambda x: x != x,
    "isinf": lambda x: np.abs(x) == np.inf,
    "isfinite": lambda x: np.abs(x) < np.inf,
    "invert": lambda x: -x - 1,
}

# ONNX's node, and where each of its gates is among ours.
_LAYERS: dict[int, tuple[str, list[int], dict[str, Any]]] = {
    recurrent.TANH: ("RNN", [0], {"activations": ("Tanh",)}),
    recurrent.RELU: ("RNN", [0], {"activations": ("Relu",)}),
    recurrent.GRU: ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    recurrent.LSTM: ("LSTM", [0, 3, 1, 2], {}),
}


def _spoiled(x: Any, weights: list[Any], firsts: list[Any], valid: Any, reverse: bool) -> Any:
    """Where a recurrent layer's y (T, B, H) is NaN. A runtime may clip a NaN away in a gate.

    One in x or h reaches all units at once. One in a weight or in c reaches its own unit at the
    first step, and all at the second.
    """
    (T, B, _), H = x.shape, firsts[0].shape[-1]
    real = np.ones((T, B, 1), bool) if valid is None else valid[:, :, None]

    def so_far(flags: Any) -> Any:
        return flags[::-1].cumsum(0)[::-1] if reverse else flags.cumsum(0)

    units = np.isnan(firsts[-1])
    for w in weights:
        units = units | np.isnan(w).reshape(w.shape[1] // H, H, -1).any((0, 2))
    by_input = so_far(real & np.isnan(x).any(-1, keepdims=True)) > 0
    by_state = np.isnan(firsts[0]).any(-1, keepdims=True)
    by_units = (so_far(real) > 1) & units.any(-1, keepdims=True)
    return real & (by_input | by_state | by_units) | real & units


def _subject(ops: Ops) -> str:
    """Of an error's sentence."""
    return f"the op {ops.running[0]!r}" if ops.running else "the function"


class _Program(Program):
    """A call that has no node is an error only if an output needs it, so it is just noted."""

    runs_kernels = runs_python = False

    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self.refusals: dict[Node, str] = {}
        self._ops = ops

    def apply(self, primitive: Primitive, inputs: Sequence[Any], params: dict[str, Any]) -> Any:
        name = "" if _is_foreign(primitive.function) else primitive.name
        is_whole = name == "floor_divide" and primitive.infer(*inputs, **params)[1].kind != "f"
        if not is_whole and (twin := primitive.twin or _TWINS.get(name)):
            shape, dtype = primitive.infer(*inputs, **params)
            y = twin(*[self.traced(self.node(x)) for x in inputs], **params)
            return self.traced(self.node(np.broadcast_to(y, shape).astype(dtype)))
        count = len(self.nodes)
        result = super().apply(primitive, inputs, params)
        for node in self.nodes[count:]:
            if node.primitive is primitive and not nodes.has_node(name):
                self.refusals[node] = (
                    f"{users_line() or 'in the model'}, "
                    f"{_subject(self._ops)} uses {_spelled(node)}, for which ONNX has no node"
                )
        return result


def _is_foreign(function: Any) -> bool:
    """Whether it is a ufunc from outside NumPy, whose name may mean anything."""
    return isinstance(function, np.ufunc) and getattr(np, function.__name__, None) is not function


def _spelled(node: Node) -> str:
    if node.primitive is fused.kernel:
        return "a kernel without a composed twin"
    if node.primitive is not fused.python:
        return (
            "the ufunc " if _is_foreign(node.primitive.function) else "np."
        ) + node.primitive.name
    function = inspect.unwrap(node.params["function"])
    function = getattr(function, "func", function)
    is_numpy = str(getattr(function, "__module__", "")).startswith("numpy")
    return ("np." if is_numpy else "the function ") + getattr(function, "__name__", repr(function))


class Exporter(Recorder):
    """Records a forward pass with training off."""

    program: _Program

    def __init__(self) -> None:
        super().__init__(record=False, training=False)
        self.program = _Program(self.ops)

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

    def draw(self, function: Any, *settings: Any) -> NoReturn:
        did = f"{_subject(self.ops)} draws random numbers"
        self.refuse(did, "Draw them outside, and pass them as an input")

    def recurrent_layer(
        self, kind: int, source: Tensor, ids: Any, steps: tuple[int, ...],
        weights: tuple[Any, ...], states: list[Any], valid: Any, reverse: bool,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        """`unrolled.layer` as one node, which onnxruntime has for float32 alone."""
        given = [
            self.program.node(x) for x in (source.array, weights[1].array, ids) if x is not None
        ]
        if source.dtype != np.float32 or all(x.primitive is CONSTANT for x in given):
            return unrolled.layer(self, kind, source, ids, steps, weights, states, valid, reverse)
        name, gates, attributes = _LAYERS[kind]
        T, B, H = steps[0], steps[1] if len(steps) == 2 else 1, weights[1].shape[1]

        def reordered(w: Tensor | None) -> Any:
            data = np.zeros(len(gates) * H, np.float32) if w is None else w.array
            return data.reshape(len(gates), H, *data.shape[1:])[gates].reshape(1, *data.shape)

        x = source.array if ids is None else tracing.take_rows(source.array, ids)
        W, R, *biases = map(reordered, weights)
        zeros = np.zeros((1, B, H), np.float32)
        firsts = [zeros if one is None else one.array.reshape(1, B, H) for one in states]
        lengths = np.full(B, T) if valid is None else np.maximum(valid.sum(0), 1)
        x = x.reshape(T, B, source.shape[-1])
        y, *lasts = nodes.layer(
            x, W, R, np.concatenate(biases, 1), lengths.astype(np.int32), *firsts,
            node=name, hidden_size=H, direction="reverse" if reverse else "forward", **attributes,
        )  # fmt: skip
        spoiled = _spoiled(x, [W, R, *biases], firsts, valid, reverse)
        y = np.where(spoiled[:, None], np.nan, y)
        lasts = [np.where(spoiled.any(0), np.nan, last) for last in lasts]
        if valid is not None:  # ONNX leaves open what padding and an empty sequence give
            y = np.where(valid[:, None, :, None], y, 0)
            lasts = [np.where(valid[0, :, None], *pair) for pair in zip(lasts, firsts, strict=True)]
        results = y.reshape(*steps, H), *[last.reshape(*steps[1:], H) for last in lasts]
        return tuple(map(self.wrap, results))
