"""Layers without a state. Each is called as `layer(g, x)`."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tape import ops
from tape.core import Operand, Tensor
from tape.graph import Graph
from tape.nn.building import Builder, Seed
from tape.nn.inputs import check_features
from tape.nn.module import Module
from tape.ops import activations, checks, indexing
from tape.ops.checks import shape_of
from tape.ops.convolution import Padding, checked_padding
from tape.sparse import SparseTensor

Activation = str | Callable[[Graph, Tensor], Tensor] | None
_OPS = {name: vars(ops)[name] for name in vars(ops)["__all__"]}
ACTIVATIONS = (
    *[name for name, op in _OPS.items() if op.__module__ == activations.__name__],
    "softmax",
)


def activate(g: Graph, activation: Activation, x: Tensor) -> Tensor:
    """Apply an op given by name, or a function of `(g, x)`, or nothing."""
    if isinstance(activation, str):
        y: Tensor = getattr(g, activation)(x)
        return y
    return x if activation is None else activation(g, x)


def checked_activation(build: Builder, name: str, activation: Activation) -> Activation:
    if activation is None or callable(activation):
        return activation
    return build.choice(name, activation, ACTIVATIONS)


class Linear(Module):
    """x @ weightᵀ + bias, from (..., in_features) to (..., out_features).

    >>> tape.nn.Linear(3, 2, rng=0)(Graph(), np.ones((5, 3))).shape
    (5, 2)
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True,
        *, rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = Builder(self, rng, dtype)
        self.in_features = fan = build.size("in_features", in_features)
        self.out_features = size = build.size("out_features", out_features)
        self.weight = build.uniform("weight", (size, fan), fan)
        self.bias = build.uniform("bias", (size,), fan) if build.flag("bias", bias) else None

    def forward(self, g: Graph, x: Operand) -> Tensor:
        return g.linear(x, self.weight, self.bias)


class Embedding(Module):
    """The rows of a table, for one id or an array of them: (*ids.shape, embedding_dim).

    The row `padding_idx` starts as zeros and gets no gradient from this layer, nor from one that
    takes `table=embedding.weight`. With `sparse=True` an optimizer updates only the rows used.

    >>> tape.nn.Embedding(10, 2, padding_idx=0)(Graph(), [0]).data.tolist()
    [[0.0, 0.0]]
    """

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None,
        *, sparse: bool = False, rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = Builder(self, rng, dtype)
        self.num_embeddings = V = build.size("num_embeddings", num_embeddings)
        self.embedding_dim = build.size("embedding_dim", embedding_dim)
        self.sparse = build.flag("sparse", sparse)
        if padding_idx is not None and not -V <= build.size("padding_idx", padding_idx, -V) < V:
            raise ValueError(f"Embedding: padding_idx must be below {V}, not {padding_idx}")
        self.padding_idx = None if padding_idx is None else int(padding_idx) % V
        values = build.rng.standard_normal((V, self.embedding_dim))
        if self.padding_idx is not None:
            values[self.padding_idx] = 0
        kind = SparseTensor if sparse else Tensor
        self.weight = kind(values, dtype=build.dtype, name="weight")

    @property
    def weight(self) -> Tensor:
        """The table. It is marked as it is handed out, since it may have been tied or copied."""
        table: Tensor = vars(self)["weight"]
        table.padding_idx = self.padding_idx
        return table

    @weight.setter
    def weight(self, table: Tensor) -> None:
        vars(self)["weight"] = table
        table.padding_idx = self.padding_idx

    def forward(self, g: Graph, ids: ArrayLike) -> Tensor:
        return indexing.padded_lookup(g, vars(self)["weight"], ids, self.padding_idx)


class ElementwiseMultiplication(Module):
    """φ(x ⊙ weight + bias), on (..., size). The weight starts as ones and the bias as zeros.

    `activation` is an op's name, such as "tanh", or a function of `(g, x)`.

    >>> tape.nn.ElementwiseMultiplication(2, "relu")(Graph(), [-1, 3]).data.tolist()
    [0.0, 3.0]
    """

    def __init__(
        self, size: int, activation: Activation = None,
        *, rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = Builder(self, rng, dtype)
        self.size = build.size("size", size)
        self.activation = checked_activation(build, "activation", activation)
        self.weight = build.full("weight", (self.size,), 1)
        self.bias = build.full("bias", (self.size,), 0)

    def forward(self, g: Graph, x: Operand) -> Tensor:
        check_features(self, shape_of(x), (self.size,))
        return activate(g, self.activation, g.add(g.mul(x, self.weight), self.bias))


class LayerNorm(Module):
    """(x − mean) / √(variance + eps) ⊙ weight + bias, over the last axes, `normalized_shape`.

    >>> tape.nn.LayerNorm(2, eps=0)(Graph(), [1, 5]).data.tolist()
    [-1.0, 1.0]
    """

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float = 1e-5,
        elementwise_affine: bool = True, bias: bool = True,
        *, rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = Builder(self, rng, dtype)
        self.normalized_shape = shape = _normalized_shape(build, normalized_shape)
        self.eps = checks.setting("LayerNorm", "eps", eps, low=0)
        scaled = build.flag("elementwise_affine", elementwise_affine)
        self.weight = build.full("weight", shape, 1) if scaled else None
        self.bias = build.full("bias", shape, 0) if build.flag("bias", bias) and scaled else None

    def forward(self, g: Graph, x: Operand) -> Tensor:
        check_features(self, shape_of(x), self.normalized_shape)
        axes = tuple(range(-len(self.normalized_shape), 0))
        return g.instance_norm(x, axes, self.eps, self.weight, self.bias)


class RMSNorm(Module):
    """x / √(mean(x²) + eps) ⊙ weight, over the last axes, `normalized_shape`.

    `eps` defaults to the spacing of x's dtype at 1, as in PyTorch. No square overflows.

    >>> tape.nn.RMSNorm(4)(Graph(), [1e30, 0, 0, 0]).data.round(5).tolist()
    [2.0, 0.0, 0.0, 0.0]
    """

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float | None = None,
        elementwise_affine: bool = True, *, rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = Builder(self, rng, dtype)
        self.normalized_shape = shape = _normalized_shape(build, normalized_shape)
        self.eps = None if eps is None else checks.setting("RMSNorm", "eps", eps, low=0)
        scaled = build.flag("elementwise_affine", elementwise_affine)
        self.weight = build.full("weight", shape, 1) if scaled else None

    def forward(self, g: Graph, x: Operand) -> Tensor:
        check_features(self, shape_of(x), self.normalized_shape)
        x = g.operands(x, *[] if self.weight is None else [self.weight])[0]
        eps = float(np.finfo(x.dtype).eps) if self.eps is None else self.eps
        # x beside −x has a mean of 0, so their variance is the mean square.
        both = g.concat([x, g.neg(x)])
        y, _ = g.split(g.instance_norm(both, tuple(range(-len(self.normalized_shape), 0)), eps), 2)
        return y if self.weight is None else g.mul(y, self.weight)


def _normalized_shape(build: Builder, given: int | Sequence[int]) -> tuple[int, ...]:
    if not (sizes := given if isinstance(given, Sequence) else [given]):
        raise ValueError(f"{build.layer}: normalized_shape must name at least one axis")
    return tuple(build.size("normalized_shape", size) for size in sizes)


class Conv1d(Module):
    """A convolution over time, from (T, B, in_channels) or (T, in_channels).

    The weight is (out_channels, in_channels / groups, kernel_size). `padding` is "valid" (none),
    "same" (as in TensorFlow), "causal" (no output sees its future), a number of zeros for each end
    (as in PyTorch), or a pair (before, after).

    >>> tape.nn.Conv1d(4, 8, 3, dilation=2, padding="causal")(Graph(), np.ones((10, 4))).shape
    (10, 8)
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1,
        *, padding: Padding = "valid", dilation: int = 1, groups: int = 1, bias: bool = True,
        rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = Builder(self, rng, dtype)
        self.in_channels = build.size("in_channels", in_channels)
        self.out_channels = size = build.size("out_channels", out_channels)
        self.kernel_size = build.size("kernel_size", kernel_size)
        self.stride = build.size("stride", stride)
        self.padding = checked_padding(build.layer, padding)
        self.dilation = build.size("dilation", dilation)
        self.groups = build.size("groups", groups)
        if self.in_channels % groups or size % groups:
            raise ValueError(
                f"Conv1d: groups={groups} must divide {in_channels} and {size} channels"
            )
        fan = self.in_channels // groups * self.kernel_size
        self.weight = build.uniform("weight", (size, self.in_channels // groups, kernel_size), fan)
        self.bias = build.uniform("bias", (size,), fan) if build.flag("bias", bias) else None

    def forward(self, g: Graph, x: Operand) -> Tensor:
        settings = self.stride, self.dilation, self.padding, self.groups
        return g.conv1d(x, self.weight, self.bias, *settings)
