"""JAX: one jitted step with donated buffers, and a scan that holds only the recurrent product."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_sigmoid, log_softmax, sigmoid, softmax, standardize

from benchmarks.problems import Step, Weights, draw, summary
from benchmarks.workloads import ADAM_LR, Workload

VERSION = jax.__version__
Parameters = dict[str, Array]

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_enable_async_dispatch", False)  # each step's result is read at once


def build(w: Workload, weights: Weights, way: str) -> Step:
    if w.derivative:
        return derivative(w, weights, way)
    # Matrices are kept as (inputs, outputs), as JAX's own libraries keep them.
    p = {name: jnp.array(array if name == "table" else array.T) for name, array in weights.items()}
    return sample(w, p) if w.kind == "sample" else train(w, p, way)


def train(w: Workload, p: Parameters, way: str) -> Step:
    def loss(p: Parameters, ids: Array, targets: Array) -> Array:
        def embedded(f: Callable[[Array], Array]) -> Array:
            return f(p["table"])[ids] if "table" in way else f(p["table"][ids])

        def project(weight: Array) -> Array:
            return embedded(lambda x: x @ weight)

        if w.B == 1:  # vectors are quicker than one-row matrices
            ids, targets = ids[:, 0], targets[:, 0]
        zeros = jnp.zeros((*ids.shape[1:], w.H))
        y = zeros
        for layer in range(w.layers):
            if w.cell == "norm":  # the input's norm is hoisted with its product
                x = embedded(lambda x: standardize(x @ p["ih0"]) * p["gain_x"])
            else:
                x = y @ p[f"ih{layer}"] if layer else project(p["ih0"])
            x = x + p[f"bias{layer}"]
            cell, parts = CELLS[w.cell]
            _, y = jax.lax.scan(
                partial(cell, p[f"hh{layer}"] if w.cell in ("lstm", "gru") else p),
                (zeros,) * parts if parts > 1 else zeros,
                (x, project(p["mx"])) if w.cell == "mlstm" else x,
                unroll=5 if "unrolled" in way else 1,
            )
        scores = log_softmax(y @ p["out"] + p["out_bias"])
        return -jnp.take_along_axis(scores, targets[..., None], -1).sum()

    @partial(jax.jit, donate_argnums=0)
    def update(state: Any, ids: Array, targets: Array) -> tuple[Array, Any]:
        p, m, v, t = state
        value, d = jax.value_and_grad(loss)(p, ids, targets)
        t = t + 1
        m = {k: 0.9 * m[k] + 0.1 * d[k] for k in p}
        v = {k: 0.999 * v[k] + 0.001 * d[k] ** 2 for k in p}
        rate, scale = ADAM_LR / (1 - 0.9**t), 1 / (1 - 0.999**t)
        p = {k: p[k] - rate * m[k] / (jnp.sqrt(scale * v[k]) + 1e-8) for k in p}
        return value, (p, m, v, t)

    m, v = ({k: jnp.array(np.zeros(p[k].shape, np.float32)) for k in p} for _ in range(2))
    state = p, m, v, jnp.array(np.float32(0))

    def step(batch: Any) -> float:
        nonlocal state
        value, state = update(state, *batch)
        return float(value)

    return step


def lstm(weight: Array, state: Any, x: Array) -> tuple[Any, Array]:
    h, c = state
    i, f, u, o = jnp.split(x + h @ weight, 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(u)
    h = sigmoid(o) * jnp.tanh(c)
    return (h, c), h


def mlstm(p: Parameters, state: Any, inputs: Any) -> tuple[Any, Array]:
    (h, c), (x, factor) = state, inputs
    return lstm(p["hh0"], (factor * (h @ p["mh"]), c), x)


def gru(weight: Array, h: Array, x: Array) -> tuple[Array, Array]:
    (xr, xz, xn), (hr, hz, hn) = jnp.split(x, 3, -1), jnp.split(h @ weight, 3, -1)
    n = jnp.tanh(xn + sigmoid(xr + hr) * hn)
    h = n + sigmoid(xz + hz) * (h - n)
    return h, h


def nested(p: Parameters, state: Any, x: Array) -> tuple[Any, Array]:
    h, c, d = state
    i, f, u, o = jnp.split(x + h @ p["hh0"], 4, -1)
    inner = (sigmoid(i) * jnp.tanh(u)) @ p["ih1"] + p["bias1"]
    (c, d), _ = lstm(p["hh1"], (sigmoid(f) * c, d), inner)
    h = sigmoid(o) * jnp.tanh(c)
    return (h, c, d), h


def norm(p: Parameters, state: Any, x: Array) -> tuple[Any, Array]:
    h, c = state
    i, f, u, o = jnp.split(x + standardize(h @ p["hh0"]) * p["gain_h"], 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(u)
    h = sigmoid(o) * jnp.tanh(standardize(c) * p["gain_c"] + p["bias_c"])
    return (h, c), h


def slstm(p: Parameters, state: Any, x: Array) -> tuple[Any, Array]:
    h, c, n, m = state
    i, f, u, o = jnp.split(x + h @ p["hh0"], 4, -1)
    f = log_sigmoid(f) + m
    m = jnp.maximum(f, i)
    i, f = jnp.exp(i - m), jnp.exp(f - m)
    c, n = f * c + i * jnp.tanh(u), f * n + i
    h = sigmoid(o) * c / n
    return (h, c, n, m), h


CELLS: dict[str, tuple[Any, int]] = {  # each with the number of parts in its state
    "gru": (gru, 1), "lstm": (lstm, 2), "mlstm": (mlstm, 2),
    "nested": (nested, 3), "norm": (norm, 2), "slstm": (slstm, 4),
}  # fmt: skip


def sample(w: Workload, p: Parameters) -> Step:
    @partial(jax.jit, donate_argnums=0)
    def predict(state: Any, char: int) -> tuple[Any, Array]:
        state, h = lstm(p["hh0"], state, p["table"][char] @ p["ih0"] + p["bias0"])
        return state, softmax(h @ p["out"] + p["out_bias"])

    char, state = 0, (jnp.zeros(w.H), jnp.zeros(w.H))

    def step(uniform: float) -> float:
        nonlocal char, state
        state, probabilities = predict(state, char)
        char, probability = draw(np.asarray(probabilities), uniform)
        return probability

    return step


def derivative(w: Workload, weights: Weights, way: str) -> Step:
    W, U, b = (jnp.array(weights[name]) for name in ("hh0", "ih0", "bias0"))

    def rnn(W: Array, h: Array, xs: Array) -> Array:
        def step(h: Array, x: Array) -> tuple[Array, None]:
            return jnp.tanh(W @ h + x), None

        return jax.lax.scan(step, h, xs @ U.T + b, unroll="unrolled" in way)[0]

    def loss(W: Array, h: Array, xs: Array) -> Array:
        return (rnn(W, h, xs) ** 2).sum()

    @jax.jit
    def take(W: Array, xs: Array, h: Array, V: Array) -> Any:
        if w.derivative == "jvp":
            return jax.jvp(rnn, (W, h, xs), (V, h, xs))[1]
        if w.derivative == "jacobian":
            return (jax.jacfwd if "forward" in way else jax.jacrev)(rnn, 1)(W, h, xs)
        if w.derivative == "hvp":
            slope = partial(jax.grad(loss), h=h, xs=xs)
            return jax.jvp(slope, (W,), (V,))[1] if "forward" in way else jax.vjp(slope, W)[1](V)[0]
        return jax.vmap(jax.grad(loss), (None, None, 0))(W, h, xs)

    return lambda batch: summary(np.asarray(take(W, *batch)))
