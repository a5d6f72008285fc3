"""Recurrent cells, composed from ops. Each is called as `h, state = cell(g, x, state=None)`.

x is (B, input_size) or (input_size,). A state is a tensor or a tuple of them, each (B, H) or (H,)
to match; None is zeros. Gates lie one under another in each weight, in PyTorch's order.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tape.core import Operand, Tensor
from tape.graph import Graph
from tape.nn.building import Builder, Seed
from tape.nn.layers import Activation, LayerNorm, activate, check_features, checked_activation
from tape.nn.module import Module
from tape.ops import checks
from tape.ops.checks import shape_of

Pair = tuple[Tensor, Tensor]


class _AffineCell(Module):
    """PyTorch's four parameters, and the two products that they make."""

    def __init__(
        self, build: Builder, input_size: int, hidden_size: int, gates: int, bias: bool
    ) -> None:
        self.input_size = build.size("input_size", input_size, least=0)
        self.hidden_size = H = build.size("hidden_size", hidden_size)
        self.bias = build.flag("bias", bias)
        self.weight_ih = build.uniform("weight_ih", (gates * H, self.input_size), H)
        self.weight_hh = build.uniform("weight_hh", (gates * H, H), H)
        self.bias_ih = build.uniform("bias_ih", (gates * H,), H) if bias else None
        self.bias_hh = build.uniform("bias_hh", (gates * H,), H) if bias else None

    def _from_input(self, g: Graph, x: Tensor) -> Tensor:
        return g.linear(x, self.weight_ih, self.bias_ih)

    def _from_hidden(self, g: Graph, h: Tensor) -> Tensor:
        return g.linear(h, self.weight_hh, self.bias_hh)


class RNNCell(_AffineCell):
    """h = φ(W_ih x + b_ih + W_hh h + b_hh) (Elman 1990). The state is h.

    >>> h, state = tape.nn.RNNCell(3, 4)(Graph(), np.ones(3))
    >>> h.shape, state is h
    ((4,), True)
    """

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True,
        nonlinearity: Activation = "tanh", *, rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = Builder(self, rng, dtype)
        super().__init__(build, input_size, hidden_size, 1, bias)
        self.nonlinearity = checked_activation(build, "nonlinearity", nonlinearity)

    def forward(self, g: Graph, x: Operand | None, state: Operand | None = None) -> Pair:
        x, h = _start(g, self, self.weight_ih, x, state)
        h = activate(g, self.nonlinearity, g.add(self._from_input(g, x), self._from_hidden(g, h)))
        return h, h


class GRUCell(_AffineCell):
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
        build = Builder(self, rng, dtype)
        super().__init__(build, input_size, hidden_size, 3, bias)
        self.reset_after = build.flag("reset_after", reset_after)

    def forward(self, g: Graph, x: Operand | None, state: Operand | None = None) -> Pair:
        x, h = _start(g, self, self.weight_ih, x, state)
        xr, xz, xn = g.split(self._from_input(g, x), 3)
        hr, hz, hn = g.split(self._from_hidden(g, h), 3)
        r, z = g.sigmoid(g.add(xr, hr)), g.sigmoid(g.add(xz, hz))
        if self.reset_after:
            hn = g.mul(r, hn)
        else:  # a second product in full, since a slice of the weight would be copied at each step
            _, _, hn = g.split(self._from_hidden(g, g.mul(r, h)), 3)
        h = _blend(g, z, h, g.tanh(g.add(xn, hn)))
        return h, h


class LSTMCell(_AffineCell):
    """Long short-term memory (Hochreiter and Schmidhuber 1997; Gers et al. 2000). State: (h, c).

        i, f, u, o = σ, σ, tanh, σ of (W_ih x + b_ih + W_hh h + b_hh)
        c = f ⊙ c + i ⊙ u
        h = o ⊙ tanh c

    `forget_bias` starts the bias of f; at 1 or more, the cell begins by remembering.

    >>> h, (_, c) = tape.nn.LSTMCell(3, 4)(Graph(), np.ones((2, 3)))
    >>> h.shape, c.shape
    ((2, 4), (2, 4))
    """

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True,
        *, forget_bias: float | None = None, rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = Builder(self, rng, dtype)
        super().__init__(build, input_size, hidden_size, 4, bias)
        build.set_forget_bias(forget_bias, self.bias_ih, self.bias_hh)

    def forward(
        self, g: Graph, x: Operand | None, state: tuple[Operand, Operand] | None = None
    ) -> tuple[Tensor, Pair]:
        x, h, c = _start(g, self, self.weight_ih, x, state, "(h, c)")
        i, f, u, o = self._gates(g, x, h)
        c = g.add(g.mul(f, c), g.mul(i, u))
        h = g.mul(o, g.tanh(c))
        return h, (h, c)

    def _gates(self, g: Graph, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The input gate, forget gate, candidate and output gate."""
        i, f, u, o = g.split(g.add(self._from_input(g, x), self._from_hidden(g, h)), 4)
        return g.sigmoid(i), g.sigmoid(f), g.tanh(u), g.sigmoid(o)


class MultiplicativeLSTMCell(LSTMCell):
    """An LSTM whose gates read m = (W_im x) ⊙ (W_hm h) in place of h (Krause et al. 2016).

    >>> list(tape.nn.MultiplicativeLSTMCell(3, 4, bias=False).named_parameters())
    ['weight_ih', 'weight_hh', 'weight_im', 'weight_hm']
    """

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True,
        *, forget_bias: float | None = None, rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = Builder(self, rng, dtype)
        size, H = build.size("input_size", input_size), build.size("hidden_size", hidden_size)
        super().__init__(size, H, bias, forget_bias=forget_bias, rng=build.rng, dtype=dtype)
        self.weight_im = build.uniform("weight_im", (H, size), H)
        self.weight_hm = build.uniform("weight_hm", (H, H), H)

    def _gates(self, g: Graph, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        m = g.mul(g.linear(x, self.weight_im), g.linear(h, self.weight_hm))
        return super()._gates(g, x, m)


class LayerNormLSTMCell(_AffineCell):
    """An LSTM with layer normalisation (Ba et al. 2016). The state is (h, c).

        i, f, u, o = σ, σ, tanh, σ of (norm_ih(W_ih x) + norm_hh(W_hh h))
        c = f ⊙ c + i ⊙ u
        h = o ⊙ tanh norm_c(c)

    Each norm is a `LayerNorm`, the first two over all four gates. Their biases are the gates'.

    >>> list(tape.nn.LayerNormLSTMCell(3, 4, bias=False).named_parameters())
    ['weight_ih', 'weight_hh', 'norm_ih.weight', 'norm_hh.weight', 'norm_c.weight']
    """

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True,
        *, eps: float = 1e-5, forget_bias: float | None = None,
        rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = Builder(self, rng, dtype)
        super().__init__(build, input_size, hidden_size, 4, bias=False)
        self.bias, H = build.flag("bias", bias), self.hidden_size
        eps = checks.setting(build.layer, "eps", eps, low=0)
        self.norm_ih, self.norm_hh, self.norm_c = (
            LayerNorm(size, eps, bias=bias, dtype=dtype) for size in (4 * H, 4 * H, H)
        )
        build.set_forget_bias(forget_bias, self.norm_ih.bias, self.norm_hh.bias)

    def forward(
        self, g: Graph, x: Operand | None, state: tuple[Operand, Operand] | None = None
    ) -> tuple[Tensor, Pair]:
        x, h, c = _start(g, self, self.weight_ih, x, state, "(h, c)")
        p, q = self.norm_ih(g, self._from_input(g, x)), self.norm_hh(g, self._from_hidden(g, h))
        i, f, u, o = g.split(g.add(p, q), 4)
        c = g.add(g.mul(g.sigmoid(f), c), g.mul(g.sigmoid(i), g.tanh(u)))
        h = g.mul(g.sigmoid(o), g.tanh(self.norm_c(g, c)))
        return h, (h, c)


class SLSTMCell(_AffineCell):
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

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True,
        *, forget_gate: str = "sigmoid", forget_bias: float | None = None,
        rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = Builder(self, rng, dtype)
        super().__init__(build, input_size, hidden_size, 4, bias)
        self.forget_gate = build.choice("forget_gate", forget_gate, ("sigmoid", "exp"))
        build.set_forget_bias(forget_bias, self.bias_ih, self.bias_hh)

    def forward(
        self, g: Graph, x: Operand | None, state: tuple[Operand, ...] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor, Tensor]]:
        x, h, c, n, m = _start(g, self, self.weight_ih, x, state, "(h, c, n, m)")
        log_i, f, u, o = g.split(g.add(self._from_input(g, x), self._from_hidden(g, h)), 4)
        log_f = g.add(g.log_sigmoid(f) if self.forget_gate == "sigmoid" else f, m)
        m = g.where(n, g.maximum(log_f, log_i), log_i)  # so n is at least 1 from the first step on
        i = g.exp(g.sub(log_i, m))
        f = g.exp(g.minimum(g.sub(log_f, m), 40))  # above 1 only for an empty state: no ∞·0
        c, n = g.add(g.mul(f, c), g.mul(i, g.tanh(u))), g.add(g.mul(f, n), i)
        h = g.mul(g.sigmoid(o), g.div(c, n))
        return h, (h, c, n, m)


class NestedLSTMCell(Module):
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

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True,
        *, multiplicative: bool = False, forget_bias: float | None = None,
        rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = Builder(self, rng, dtype)
        self.input_size = build.size("input_size", input_size, least=0)
        self.hidden_size = H = build.size("hidden_size", hidden_size)
        self.multiplicative = build.flag("multiplicative", multiplicative)
        cell = MultiplicativeLSTMCell if multiplicative else LSTMCell
        self.outer = cell(input_size, H, bias, forget_bias=forget_bias, rng=build.rng, dtype=dtype)
        self.inner = cell(H, H, bias, forget_bias=forget_bias, rng=build.rng, dtype=dtype)

    def forward(
        self, g: Graph, x: Operand | None, state: tuple[Operand, Operand, Operand] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        x, h, c, d = _start(g, self, self.outer.weight_ih, x, state, "(h, c, d)")
        i, f, u, o = self.outer._gates(g, x, h)
        _, (c, d) = self.inner(g, g.mul(i, u), (g.mul(f, c), d))
        h = g.mul(o, g.tanh(c))
        return h, (h, c, d)


class DeltaRNNCell(Module):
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
        build = Builder(self, rng, dtype)
        self.input_size = build.size("input_size", input_size, least=0)
        self.hidden_size = H = build.size("hidden_size", hidden_size)
        self.weight_ih = build.uniform("weight_ih", (H, self.input_size), H)
        self.weight_hh = build.uniform("weight_hh", (H, H), H)
        self.alpha = build.full("alpha", (H,), 1)
        self.beta1 = build.full("beta1", (H,), 1)
        self.beta2 = build.full("beta2", (H,), 1)
        self.bias = build.full("bias", (H,), 0)
        self.bias_r = build.full("bias_r", (H,), 0)

    def forward(self, g: Graph, x: Operand | None, state: Operand | None = None) -> Pair:
        x, h = _start(g, self, self.weight_ih, x, state)
        p, q = g.linear(x, self.weight_ih), g.linear(h, self.weight_hh)
        second_order = g.mul(self.alpha, g.mul(p, q))
        first_order = g.add(g.mul(self.beta1, q), g.mul(self.beta2, p))
        s = g.tanh(g.add(g.add(second_order, first_order), self.bias))
        h = _blend(g, g.sigmoid(g.add(p, self.bias_r)), h, s)
        return h, h


class IndRNNCell(Module):
    """h = φ(W_ih x + u ⊙ h + b): each unit sees its own past alone (Li et al. 2018). State: h.

    u is `weight_hh`, and starts uniform on [0, 1). gortex's φ is "bipolar_elu".

    >>> tape.nn.IndRNNCell(3, 4).weight_hh.shape
    (4,)
    """

    def __init__(
        self, input_size: int, hidden_size: int, *, nonlinearity: Activation = "relu",
        rng: Seed = None, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        build = Builder(self, rng, dtype)
        self.input_size = build.size("input_size", input_size, least=0)
        self.hidden_size = H = build.size("hidden_size", hidden_size)
        self.nonlinearity = checked_activation(build, "nonlinearity", nonlinearity)
        self.weight_ih = build.uniform("weight_ih", (H, self.input_size), H)
        self.weight_hh = Tensor(build.rng.random(H), dtype=build.dtype, name="weight_hh")
        self.bias = build.full("bias", (H,), 0)

    def forward(self, g: Graph, x: Operand | None, state: Operand | None = None) -> Pair:
        x, h = _start(g, self, self.weight_ih, x, state)
        total = g.add(g.linear(x, self.weight_ih, self.bias), g.mul(self.weight_hh, h))
        h = activate(g, self.nonlinearity, total)
        return h, h


def _blend(g: Graph, gate: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """gate ⊙ old + (1 − gate) ⊙ new."""
    return g.add(new, g.mul(gate, g.sub(old, new)))


def _start(
    g: Graph, cell: Any, weight: Tensor, x: Any, state: Any, form: str = "h"
) -> tuple[Tensor, ...]:
    """x and each part of a state of the given form, checked, in the dtype of `weight`."""
    name, count = type(cell).__name__, form.count(",") + 1
    if state is None:
        parts = []
    elif count == 1 and not isinstance(state, tuple):
        parts = [state]
    elif count > 1 and isinstance(state, tuple | list) and len(state) == count:
        parts = list(state)
    else:
        found = f"a tuple of {len(state)}" if isinstance(state, tuple) else type(state).__name__
        raise TypeError(f"{name}: the state must be {form}, not {found}")
    if x is None:
        if cell.input_size:
            raise TypeError(f"{name}: x may be None only if input_size is 0")
        x = np.zeros((*(shape_of(parts[0])[:-1] if parts else ()), 0))
    check_features(cell, x, (cell.input_size,))
    shape = (*shape_of(x)[:-1], cell.hidden_size)
    for part in parts:
        if shape_of(part) != shape:
            raise ValueError(
                f"{name}: a state has shape {shape_of(part)}, "
                f"but x of shape {shape_of(x)} needs {shape}"
            )
    return g.operands(weight, x, *(parts or [np.zeros(shape)] * count))[1:]
