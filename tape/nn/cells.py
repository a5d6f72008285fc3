"""Recurrent cells, composed from ops. Each is called as `h, state = cell(g, x, state=None)`.

x is (B, input_size) or (input_size,). A state is a tensor or a tuple of them, each (B, H) or (H,)
to match; None is zeros. Gates lie one under another in each weight, in PyTorch's order.
"""

from typing import ClassVar, Generic

import numpy as np
from numpy.typing import DTypeLike

from tape import tracing
from tape.core import Operand, Tensor
from tape.core.operators import entered
from tape.graph import Graph
from tape.nn.building import Builder, Seed
from tape.nn.inputs import GivenState, State, check_features, parts_of, state_of
from tape.nn.layers import Activation, LayerNorm, activate, checked_activation
from tape.nn.module import Module
from tape.ops import checks
from tape.ops.checks import shape_of

Pair = tuple[Tensor, Tensor]
Triple = tuple[Tensor, Tensor, Tensor]
Quadruple = tuple[Tensor, Tensor, Tensor, Tensor]


class _Cell(Module, Generic[State]):
    """All of a cell but its weights and its equations, which `_step` holds."""

    _state_names: ClassVar[tuple[str, ...]] = ("h",)
    weight_ih: Tensor

    def _begin(self, input_size: int, hidden_size: int, rng: Seed, dtype: DTypeLike) -> Builder:
        build = Builder(self, rng, dtype)
        self.input_size = build.size("input_size", input_size, least=0)
        self.hidden_size = build.size("hidden_size", hidden_size)
        return build

    def forward(
        self, g: Graph, x: Operand | None, state: GivenState = None
    ) -> tuple[Tensor, State]:
        if entered.get()[-1:] != (g,):  # the operators need g, which `cell(g, x)` has entered
            with g:
                return _Cell.forward(self, g, x, state)
        parts = parts_of(self, state, self._state_names)
        if x is None:
            if self.input_size:
                raise TypeError(f"{type(self).__name__}: x may be None only if input_size is 0")
            x = tracing.full((*shape_of(parts[0])[:-1], 0) if parts else (0,), 0.0)
        _, x, *old = g.operands(self._any_weight(), x, *parts)  # constants take the cell's dtype
        check_features(self, shape := x.shape, (self.input_size,))
        needed = (*shape[:-1], self.hidden_size)
        for part in old:
            if part.shape != needed:
                raise ValueError(
                    f"{type(self).__name__}: a state has shape {part.shape}, "
                    f"but x of shape {shape} needs {needed}"
                )
        if not old:
            _, *old = g.operands(x, *[tracing.full(needed, 0.0)] * len(self._state_names))
        new = self._step(g, x, state_of(old))
        for at, made in enumerate(new if isinstance(new, tuple) else (new,)):
            made.name = self._state_names[at]  # type: ignore[attr-defined]
        return new[0] if isinstance(new, tuple) else new, new

    def _any_weight(self) -> Tensor:
        return self.weight_ih

    def _step(self, g: Graph, x: Tensor, state: State, /) -> State:
        raise NotImplementedError


class _AffineCell(_Cell[State]):
    """A cell with PyTorch's four parameters."""

    def _add_weights(self, build: Builder, gates: int, bias: bool) -> None:
        self.bias, H = build.flag("bias", bias), self.hidden_size
        self.weight_ih = build.uniform("weight_ih", (gates * H, self.input_size), H)
        self.weight_hh = build.uniform("weight_hh", (gates * H, H), H)
        self.bias_ih = build.uniform("bias_ih", (gates * H,), H) if bias else None
        self.bias_hh = build.uniform("bias_hh", (gates * H,), H) if bias else None

    def _affine(self, g: Graph, x: Tensor, h: Tensor) -> Tensor:
        """W_ih x + b_ih + W_hh h + b_hh."""
        return g.linear(x, self.weight_ih, self.bias_ih) + g.linear(h, self.weight_hh, self.bias_hh)


class RNNCell(_AffineCell[Tensor]):
    """h = φ(W_ih x + b_ih + W_hh h + b_hh) (Elman 1990). The state is h.

    >>> h, state = tape.nn.RNNCell(3, 4)(Graph(), np.ones(3))
    >>> h.shape, state is h
    ((4,), True)
    """

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True,
        nonlinearity: Activation = "tanh", *, rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = self._begin(input_size, hidden_size, rng, dtype)
        self._add_weights(build, gates=1, bias=bias)
        self.nonlinearity = checked_activation(build, "nonlinearity", nonlinearity)

    def _step(self, g: Graph, x: Tensor, h: Tensor) -> Tensor:
        return activate(g, self.nonlinearity, self._affine(g, x, h))


class GRUCell(_AffineCell[Tensor]):
    """The gated recurrent unit (Cho et al. 2014), with gates in the order r, z, n. The state is h.

        r, z = σ(W_i x + b_i + W_h h + b_h)
        n = tanh(W_in x + b_in + r ⊙ (W_hn h + b_hn))     as in PyTorch, or if not `reset_after`
        n = tanh(W_in x + b_in + W_hn (r ⊙ h) + b_hn)     as in the paper and gortex
        h = z ⊙ h + (1 − z) ⊙ n

    With `input_size=0` it runs on its state alone, and x may be None.

    >>> h, _ = tape.nn.GRUCell(0, 4)(Graph(), None, np.ones((2, 4)))
    >>> h.shape
    (2, 4)
    """

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True,
        *, reset_after: bool = True, rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = self._begin(input_size, hidden_size, rng, dtype)
        self._add_weights(build, gates=3, bias=bias)
        self.reset_after = build.flag("reset_after", reset_after)

    def _step(self, g: Graph, x: Tensor, h: Tensor) -> Tensor:
        xr, xz, xn = g.split(g.linear(x, self.weight_ih, self.bias_ih), 3)
        hr, hz, hn = g.split(g.linear(h, self.weight_hh, self.bias_hh), 3)
        r, z = g.sigmoid(xr + hr), g.sigmoid(xz + hz)
        if self.reset_after:
            hn = r * hn
        else:  # a second product in full, since a slice of the weight would be copied at each step
            _, _, hn = g.split(g.linear(r * h, self.weight_hh, self.bias_hh), 3)
        n = g.tanh(xn + hn)
        return n + z * (h - n)


class LSTMCell(_AffineCell[Pair]):
    """Long short-term memory (Hochreiter and Schmidhuber 1997; Gers et al. 2000). State: (h, c).

        i, f, u, o = σ, σ, tanh, σ of (W_ih x + b_ih + W_hh h + b_hh)
        c = f ⊙ c + i ⊙ u
        h = o ⊙ tanh c

    `forget_bias` starts the bias of f; at 1 or more, the cell begins by remembering.

    >>> h, (_, c) = tape.nn.LSTMCell(3, 4)(Graph(), np.ones((2, 3)))
    >>> h.shape, c.shape
    ((2, 4), (2, 4))
    """

    _state_names = "h", "c"

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True,
        *, forget_bias: float | None = None, rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = self._begin(input_size, hidden_size, rng, dtype)
        self._add_weights(build, gates=4, bias=bias)
        build.set_forget_bias(forget_bias, self.bias_ih, self.bias_hh)

    def _gates(self, g: Graph, x: Tensor, h: Tensor) -> Quadruple:
        """The input gate, forget gate, candidate and output gate."""
        i, f, u, o = g.split(self._affine(g, x, h), 4)
        return g.sigmoid(i), g.sigmoid(f), g.tanh(u), g.sigmoid(o)

    def _step(self, g: Graph, x: Tensor, state: Pair) -> Pair:
        h, c = state
        i, f, u, o = self._gates(g, x, h)
        c = f * c + i * u
        return o * g.tanh(c), c


class MultiplicativeLSTMCell(LSTMCell):
    """An LSTM whose gates read m = (W_im x) ⊙ (W_hm h) in place of h (Krause et al. 2016).

    >>> list(tape.nn.MultiplicativeLSTMCell(3, 4, bias=False).named_parameters())
    ['weight_ih', 'weight_hh', 'weight_im', 'weight_hm']
    """

    def _add_weights(self, build: Builder, gates: int, bias: bool) -> None:
        super()._add_weights(build, gates, bias)
        size, H = build.size("input_size", self.input_size), self.hidden_size  # at 0, m would be 0
        self.weight_im = build.uniform("weight_im", (H, size), H)
        self.weight_hm = build.uniform("weight_hm", (H, H), H)

    def _gates(self, g: Graph, x: Tensor, h: Tensor) -> Quadruple:
        m = g.linear(x, self.weight_im) * g.linear(h, self.weight_hm)
        return super()._gates(g, x, m)


class LayerNormLSTMCell(_AffineCell[Pair]):
    """An LSTM with layer normalisation (Ba et al. 2016). The state is (h, c).

        i, f, u, o = σ, σ, tanh, σ of (norm_ih(W_ih x) + norm_hh(W_hh h))
        c = f ⊙ c + i ⊙ u
        h = o ⊙ tanh norm_c(c)

    Each norm is a `LayerNorm`, the first two over all four gates. Their biases are the gates'.

    >>> list(tape.nn.LayerNormLSTMCell(3, 4, bias=False).named_parameters())
    ['weight_ih', 'weight_hh', 'norm_ih.weight', 'norm_hh.weight', 'norm_c.weight']
    """

    _state_names = "h", "c"

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True,
        *, eps: float = 1e-5, forget_bias: float | None = None,
        rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = self._begin(input_size, hidden_size, rng, dtype)
        self._add_weights(build, gates=4, bias=False)
        self.bias, H = build.flag("bias", bias), self.hidden_size
        eps = checks.setting(build.layer, "eps", eps, low=0)
        self.norm_ih, self.norm_hh, self.norm_c = (
            LayerNorm(size, eps, bias=bias, dtype=dtype) for size in (4 * H, 4 * H, H)
        )
        build.set_forget_bias(forget_bias, self.norm_ih.bias, self.norm_hh.bias)

    def _step(self, g: Graph, x: Tensor, state: Pair) -> Pair:
        h, c = state
        p = self.norm_ih(g, g.linear(x, self.weight_ih))
        q = self.norm_hh(g, g.linear(h, self.weight_hh))
        i, f, u, o = g.split(p + q, 4)
        c = g.sigmoid(f) * c + g.sigmoid(i) * g.tanh(u)
        return g.sigmoid(o) * g.tanh(self.norm_c(g, c)), c


class SLSTMCell(_AffineCell[Quadruple]):
    """The xLSTM's sLSTM, with one head (Beck et al. 2024). The state is (h, c, n, m).

        i, f, u, o = exp, σ, tanh, σ of (W_ih x + b_ih + W_hh h + b_hh)
        c = f ⊙ c + i ⊙ u
        n = f ⊙ n + i
        h = o ⊙ c / n

    With `forget_gate="exp"`, f is an exponential too. So that nothing overflows, c and n are kept
    divided by eᵐ, with the stabiliser m = max(ln f + m, ln i); where n is still 0, m = ln i.

    >>> h, state = tape.nn.SLSTMCell(3, 4)(Graph(), np.full(3, 1e4))
    >>> len(state), bool(abs(h.data).max() <= 1)
    (4, True)
    """

    _state_names = "h", "c", "n", "m"

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True,
        *, forget_gate: str = "sigmoid", forget_bias: float | None = None,
        rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = self._begin(input_size, hidden_size, rng, dtype)
        self._add_weights(build, gates=4, bias=bias)
        self.forget_gate = build.choice("forget_gate", forget_gate, ("sigmoid", "exp"))
        build.set_forget_bias(forget_bias, self.bias_ih, self.bias_hh)

    def _step(self, g: Graph, x: Tensor, state: Quadruple) -> Quadruple:
        h, c, n, m = state
        log_i, f, u, o = g.split(self._affine(g, x, h), 4)
        log_f = (g.log_sigmoid(f) if self.forget_gate == "sigmoid" else f) + m
        m = g.where(n, g.maximum(log_f, log_i), log_i)  # so n is at least 1 from the first step on
        i = g.exp(log_i - m)
        f = g.exp(g.minimum(log_f - m, 40))  # above 1 only for an empty state: no ∞·0
        c = f * c + i * g.tanh(u)
        n = f * n + i
        return g.sigmoid(o) * (c / n), c, n, m


class NestedLSTMCell(_Cell[Triple]):
    """An LSTM whose memory is a second LSTM (Moniz and Krueger 2017). The state is (h, c, d).

        i, f, u, o = the gates of `outer`, as in `LSTMCell`
        c, d = `inner` on the input i ⊙ u, with hidden state f ⊙ c and memory d
        h = o ⊙ tanh c

    u has its tanh, as in gortex; the paper's is linear. With `multiplicative=True` both cells
    are a `MultiplicativeLSTMCell`.

    >>> h, state = tape.nn.NestedLSTMCell(3, 4)(Graph(), np.ones(3))
    >>> [part.shape for part in state]
    [(4,), (4,), (4,)]
    """

    _state_names = "h", "c", "d"

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True,
        *, multiplicative: bool = False, forget_bias: float | None = None,
        rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = self._begin(input_size, hidden_size, rng, dtype)
        H = self.hidden_size
        self.multiplicative = build.flag("multiplicative", multiplicative)
        cell = MultiplicativeLSTMCell if multiplicative else LSTMCell
        self.outer = cell(input_size, H, bias, forget_bias=forget_bias, rng=build.rng, dtype=dtype)
        self.inner = cell(H, H, bias, forget_bias=forget_bias, rng=build.rng, dtype=dtype)

    def _any_weight(self) -> Tensor:
        return self.outer.weight_ih

    def _step(self, g: Graph, x: Tensor, state: Triple) -> Triple:
        h, c, d = state
        i, f, u, o = self.outer._gates(g, x, h)
        _, (c, d) = self.inner(g, i * u, (f * c, d))
        return o * g.tanh(c), c, d


class DeltaRNNCell(_Cell[Tensor]):
    """The Delta-RNN (Ororbia et al. 2017): a gate at almost no cost in weights. The state is h.

        p, q = W_ih x, W_hh h
        s = tanh(α ⊙ p ⊙ q + β₁ ⊙ q + β₂ ⊙ p + b)
        r = σ(p + b_r)
        h = r ⊙ h + (1 − r) ⊙ s

    >>> list(tape.nn.DeltaRNNCell(3, 4).named_parameters())
    ['weight_ih', 'weight_hh', 'alpha', 'beta1', 'beta2', 'bias', 'bias_r']
    """

    def __init__(
        self, input_size: int, hidden_size: int, *, rng: Seed = None, dtype: DTypeLike = np.float32
    ) -> None:
        build = self._begin(input_size, hidden_size, rng, dtype)
        H = self.hidden_size
        self.weight_ih = build.uniform("weight_ih", (H, self.input_size), H)
        self.weight_hh = build.uniform("weight_hh", (H, H), H)
        self.alpha = build.full("alpha", (H,), 1)
        self.beta1 = build.full("beta1", (H,), 1)
        self.beta2 = build.full("beta2", (H,), 1)
        self.bias = build.full("bias", (H,), 0)
        self.bias_r = build.full("bias_r", (H,), 0)

    def _step(self, g: Graph, x: Tensor, h: Tensor) -> Tensor:
        p, q = g.linear(x, self.weight_ih), g.linear(h, self.weight_hh)
        s = g.tanh(self.alpha * p * q + self.beta1 * q + self.beta2 * p + self.bias)
        r = g.sigmoid(p + self.bias_r)
        return s + r * (h - s)


class IndRNNCell(_Cell[Tensor]):
    """h = φ(W_ih x + u ⊙ h + b): each unit sees its own past alone (Li et al. 2018). State: h.

    u is `weight_hh`, and starts uniform on [0, 1). gortex's φ is "bipolar_elu".

    >>> tape.nn.IndRNNCell(3, 4).weight_hh.shape
    (4,)
    """

    def __init__(
        self, input_size: int, hidden_size: int, *, nonlinearity: Activation = "relu",
        rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = self._begin(input_size, hidden_size, rng, dtype)
        H = self.hidden_size
        self.nonlinearity = checked_activation(build, "nonlinearity", nonlinearity)
        self.weight_ih = build.uniform("weight_ih", (H, self.input_size), H)
        self.weight_hh = Tensor(build.rng.random(H), dtype=build.dtype, name="weight_hh")
        self.bias = build.full("bias", (H,), 0)

    def _step(self, g: Graph, x: Tensor, h: Tensor) -> Tensor:
        total = g.linear(x, self.weight_ih, self.bias) + self.weight_hh * h
        return activate(g, self.nonlinearity, total)
