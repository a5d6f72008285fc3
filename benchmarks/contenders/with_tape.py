"""tape, through its public API and as its manual advises."""

import math
import sys
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

import tape
from benchmarks.ops import Case, Clock, gradients_for
from benchmarks.problems import Array, Step, Weights, by_gate, draw, layer_state, summary
from benchmarks.trees import Tree
from benchmarks.workloads import ADAGRAD_LR, ADAM_LR, HEADS, Workload
from tape import Graph, Tensor, losses, nn, optim
from tape.compiler import repeating
from tape.core import replay

VERSION = tape.__version__
Loss = Callable[..., Tensor]  # of a graph and a batch


def build(w: Workload, weights: Weights, way: str) -> Step:
    if w.kind == "sample":
        return sample(w, weights)
    if w.derivative:
        return derivative(w, weights, way)
    if w.kind == "long":
        return long_sequence(w, weights, way)
    if w.kind == "ctc":
        return ctc
    if w.kind == "tree":
        return tree_lstm(w, weights, way)
    models = {"by-hand": by_hand, "compiled": by_hand, "mlstm": mlstm, "cells": cells}
    models |= {"transformer": transformer, "scan": selective_scan}
    models |= {"layers": layers, "padded": layers}
    loss, parameters = (with_operators if "operators" in way else models[w.kind])(w, weights)
    adam = optim.Adam(parameters, lr=ADAM_LR)

    def on_the_tape(*batch: Array) -> Tensor:
        g = Graph(lazy="lazy" in way)
        total = loss(g, *batch)
        g.backward(total)
        return total

    run = tape.compile(loss) if "compiled" in way else on_the_tape

    def step(batch: tuple[Array, ...]) -> float:
        total = run(batch[0][:, 0], batch[1][:, 0]) if w.B == 1 else run(*batch)
        adam.step()
        return float(total)

    return step


def layers(w: Workload, weights: Weights) -> tuple[Loss, list[Any]]:
    embedding, read_out = nn.Embedding(w.V, w.E), nn.Linear(len(w.directions) * w.H, w.V)
    rnn = (nn.LSTM if w.cell == "lstm" else nn.GRU)(
        w.E, w.H, num_layers=w.layers, bidirectional=w.kind == "padded"
    )
    embedding.load_state_dict({"weight": weights["table"]})
    read_out.load_state_dict({"weight": weights["out"], "bias": weights["out_bias"]})
    rnn.load_state_dict(layer_state(w, weights))
    for name, parameter in rnn.named_parameters().items():
        parameter.requires_grad = "bias_hh" not in name

    def loss(g: Graph, ids: Array, targets: Array) -> Tensor:
        y, _ = rnn(g, ids, table=embedding.weight)
        return losses.cross_entropy(g, read_out(g, y), targets, reduction="sum")

    def padded(g: Graph, ids: Array, targets: Array, lengths: Array) -> Tensor:
        y, _ = rnn(g, ids, lengths=lengths, table=embedding.weight)
        valid = np.flatnonzero(np.arange(w.T)[:, None] < lengths)
        logits = read_out(g, g.lookup(g.reshape(y, (w.T * w.B, -1)), valid))
        return losses.cross_entropy(g, logits, targets.ravel()[valid], reduction="sum")

    return padded if w.kind == "padded" else loss, [embedding, rnn, read_out]


def by_hand(w: Workload, weights: Weights) -> tuple[Loss, list[Any]]:
    p = _parameters(by_gate(weights))

    def loss(g: Graph, ids: Array, targets: Array) -> Tensor:
        h: Any = np.zeros(w.H, np.float32)
        c, total = h, Tensor(0, requires_grad=False)
        for t in range(len(ids)):
            x = g.lookup(p["table"], ids[t])
            i = g.sigmoid(g.add(g.add(g.matmul(p["Wi"], x), g.matmul(p["Ui"], h)), p["bi"]))
            f = g.sigmoid(g.add(g.add(g.matmul(p["Wf"], x), g.matmul(p["Uf"], h)), p["bf"]))
            u = g.tanh(g.add(g.add(g.matmul(p["Wu"], x), g.matmul(p["Uu"], h)), p["bu"]))
            o = g.sigmoid(g.add(g.add(g.matmul(p["Wo"], x), g.matmul(p["Uo"], h)), p["bo"]))
            c = g.add(g.mul(f, c), g.mul(i, u))
            h = g.mul(o, g.tanh(c))
            logits = g.add(g.matmul(p["out"], h), p["out_bias"])
            total = g.add(total, losses.cross_entropy(g, logits, targets[t]))
        return total

    return loss, list(p.values())


def with_operators(w: Workload, weights: Weights) -> tuple[Loss, list[Any]]:
    """`by_hand`, as most people would write it."""
    p = _parameters(by_gate(weights))

    def loss(g: Graph, ids: Array, targets: Array) -> Tensor:
        h: Any = np.zeros(w.H, np.float32)
        c, total = h, 0
        with g:
            for word, target in zip(ids, targets, strict=True):
                x = p["table"][word]
                i = g.sigmoid(p["Wi"] @ x + p["Ui"] @ h + p["bi"])
                f = g.sigmoid(p["Wf"] @ x + p["Uf"] @ h + p["bf"])
                u = g.tanh(p["Wu"] @ x + p["Uu"] @ h + p["bu"])
                o = g.sigmoid(p["Wo"] @ x + p["Uo"] @ h + p["bo"])
                c = f * c + i * u
                h = o * g.tanh(c)
                total = total + losses.cross_entropy(g, p["out"] @ h + p["out_bias"], target)
        return total

    return loss, list(p.values())


def mlstm(w: Workload, weights: Weights) -> tuple[Loss, list[Any]]:
    p = _parameters(weights)

    def loss(g: Graph, ids: Array, targets: Array) -> Tensor:
        factors = g.linear(p["table"], p["mx"])  # as the peers do, project the table once
        inputs = g.linear(p["table"], p["ih0"], p["bias0"])
        h: Any = np.zeros((w.B, w.H), np.float32)
        c, hs = h, []
        for t in range(len(ids)):
            m = g.mul(g.lookup(factors, ids[t]), g.linear(h, p["mh"]))
            i, f, u, o = g.split(g.add(g.lookup(inputs, ids[t]), g.linear(m, p["hh0"])), 4)
            c = g.add(g.mul(g.sigmoid(f), c), g.mul(g.sigmoid(i), g.tanh(u)))
            h = g.mul(g.sigmoid(o), g.tanh(c))
            hs.append(h)
        logits = g.linear(g.stack(hs), p["out"], p["out_bias"])
        return losses.cross_entropy(g, logits, targets, reduction="sum")

    return loss, list(p.values())


def cells(w: Workload, weights: Weights) -> tuple[Loss, list[Any]]:
    p = _parameters(weights)
    cell: Any
    if w.cell == "mlstm":
        cell = _sharing(nn.MultiplicativeLSTMCell(w.E, w.H), p, 0)
        cell.weight_im, cell.weight_hm = p["mx"], p["mh"]
    elif w.cell == "nested":
        cell = nn.NestedLSTMCell(w.E, w.H)
        cell.outer, cell.inner = _sharing(cell.outer, p, 0), _sharing(cell.inner, p, 1)
    else:
        cell = partial(norm if w.cell == "norm" else slstm, p)
    rnn = nn.Recurrent(tape.compile(cell))
    zeros = np.zeros((w.B, w.H) if w.B > 1 else w.H, np.float32)
    state = {"norm": (zeros,) * 2, "slstm": (zeros,) * 4}.get(w.cell)

    def loss(g: Graph, ids: Array, targets: Array) -> Tensor:
        y, _ = rnn(g, g.lookup(p["table"], ids), state)
        logits = g.linear(y, p["out"], p["out_bias"])
        return losses.cross_entropy(g, logits, targets, reduction="sum")

    return loss, list(p.values())


def _sharing(cell: Any, p: dict[str, Tensor], layer: int) -> Any:
    """The cell, with that layer's weights and, like its peer, one bias."""
    cell.weight_ih, cell.weight_hh = p[f"ih{layer}"], p[f"hh{layer}"]
    cell.bias_ih, cell.bias_hh = p[f"bias{layer}"], None
    return cell


def norm(p: dict[str, Tensor], g: Graph, x: Tensor, state: Any) -> tuple[Tensor, Any]:
    """An LSTM with layer norm on both products and on the memory (Ba et al. 2016)."""
    h, c = state
    from_x = g.add(g.mul(g.instance_norm(g.linear(x, p["ih0"])), p["gain_x"]), p["bias0"])
    from_h = g.mul(g.instance_norm(g.linear(h, p["hh0"])), p["gain_h"])
    i, f, u, o = g.split(g.add(from_x, from_h), 4)
    c = g.add(g.mul(g.sigmoid(f), c), g.mul(g.sigmoid(i), g.tanh(u)))
    h = g.mul(g.sigmoid(o), g.tanh(g.add(g.mul(g.instance_norm(c), p["gain_c"]), p["bias_c"])))
    return h, (h, c)


def slstm(p: dict[str, Tensor], g: Graph, x: Tensor, state: Any) -> tuple[Tensor, Any]:
    """An exponential input gate, with a normaliser n and a stabiliser m (Beck et al. 2024)."""
    h, c, n, m = state
    i, f, u, o = g.split(g.add(g.linear(x, p["ih0"], p["bias0"]), g.linear(h, p["hh0"])), 4)
    f = g.sub(m, g.softplus(g.neg(f)))  # m + log σ(f)
    m = g.maximum(f, i)
    i, f = g.exp(g.sub(i, m)), g.exp(g.sub(f, m))
    c, n = g.add(g.mul(f, c), g.mul(i, g.tanh(u))), g.add(g.mul(f, n), i)
    h = g.div(g.mul(g.sigmoid(o), c), n)
    return h, (h, c, n, m)


def transformer(w: Workload, weights: Weights) -> tuple[Loss, list[Any]]:
    p = _parameters(weights)

    def loss(g: Graph, ids: Array, targets: Array) -> Tensor:
        def linear(x: Tensor, name: str) -> Tensor:
            return g.linear(x, p[name], p[f"bias_{name}"])

        def norm(x: Tensor, name: str) -> Tensor:
            return g.instance_norm(x, weight=p[name], bias=p[f"bias_{name}"])

        x = g.add(g.lookup(p["table"], ids), p["position"])
        for i in range(w.layers):
            z = norm(x, f"norm_a{i}")
            pairs = zip(g.split(p[f"qkv{i}"], 3, 0), g.split(p[f"bias_qkv{i}"], 3), strict=True)
            q, k, v = (g.reshape(g.linear(z, *pair), (w.T, w.B, HEADS, -1)) for pair in pairs)
            y = g.dot_product_attention(q, k, v, causal=True)
            x = g.add(x, linear(g.reshape(y, x.shape), f"mix{i}"))
            x = g.add(x, linear(g.gelu(linear(norm(x, f"norm_b{i}"), f"up{i}")), f"down{i}"))
        logits = g.linear(x, p["out"], p["out_bias"])
        return losses.cross_entropy(g, logits, targets, reduction="sum")

    return loss, list(p.values())


def selective_scan(w: Workload, weights: Weights) -> tuple[Loss, list[Any]]:
    """The heart of Mamba (Gu and Dao 2023)."""
    p = _parameters(weights)

    def loss(g: Graph, ids: Array, targets: Array) -> Tensor:
        x = g.lookup(p["table"], ids)
        step = g.softplus(g.linear(x, p["step"]))
        gates = g.exp(g.mul(g.expand_dims(step, -1), g.neg(g.exp(p["decay"]))))
        inputs = g.einsum("tbd,tbn->tbdn", g.mul(step, x), g.linear(x, p["write"]))
        y = g.einsum("tbdn,tbn->tbd", g.linear_scan(gates, inputs), g.linear(x, p["read"]))
        logits = g.linear(y, p["out"], p["out_bias"])
        return losses.cross_entropy(g, logits, targets, reduction="sum")

    return loss, list(p.values())


def tree_lstm(w: Workload, weights: Weights, way: str) -> Step:
    p = _parameters({name: array for name, array in weights.items() if name != "table"})
    embedding = nn.Embedding(len(weights["table"]), w.E, sparse=True)
    embedding.load_state_dict({"weight": weights["table"]})
    adagrad = optim.Adagrad([embedding, *p.values()], lr=ADAGRAD_LR)

    def leaves(g: Graph, words: list[int]) -> list[tuple[Tensor, Tensor]]:
        i, o, u = g.split(g.linear(embedding(g, words), p["leaf"], p["leaf_bias"]), 3)
        c = g.mul(g.sigmoid(i), g.tanh(u))
        h = g.mul(g.sigmoid(o), g.tanh(c))
        return list(zip(*[g.split(g.reshape(x, -1), len(words)) for x in (h, c)], strict=True))

    def join(g: Graph, h0: Tensor, c0: Tensor, h1: Tensor, c1: Tensor) -> tuple[Tensor, Tensor]:
        i, f, k, o, u = g.split(g.linear(g.concat([h0, h1]), p["join"], p["join_bias"]), 5)
        kept = g.add(g.mul(g.sigmoid(f), c0), g.mul(g.sigmoid(k), c1))
        c = g.add(g.mul(g.sigmoid(i), g.tanh(u)), kept)
        return g.mul(g.sigmoid(o), g.tanh(c)), c

    cell = tape.compile(join) if "compiled" in way else join

    def loss(g: Graph, tree: Tree) -> Tensor:
        nodes = leaves(g, tree.words)
        for left, right in tree.joins:
            nodes.append(cell(g, *nodes[left], *nodes[right]))
        logits = g.linear(g.stack([h for h, _ in nodes]), p["out"], p["out_bias"])
        return losses.cross_entropy(g, logits, tree.labels, reduction="sum")

    def step(trees: list[Tree]) -> float:
        g = Graph(lazy="lazy" in way)
        g.backward(total := reduce(g.add, [loss(g, tree) for tree in trees]))
        adagrad.step()
        return float(total)

    return step


def ctc(batch: tuple[Array, ...]) -> float:
    """With no update to show the gradient, its squared norm is added to the loss."""
    g, logits = Graph(), Tensor(batch[0])
    g.backward(loss := losses.ctc(g, g.log_softmax(logits), *batch[1:], reduction="sum"))
    return float(loss) + float(np.square(logits.grad).sum())


def sample(w: Workload, weights: Weights) -> Step:
    p, cell = _parameters(weights), nn.LSTMCell(w.E, w.H)
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in layer_state(w, weights).items()})

    def predict(g: Graph, char: Any, state: Any) -> tuple[Tensor, Any]:
        h, state = cell(g, g.lookup(p["table"], char), state)
        return g.softmax(g.linear(h, p["out"], p["out_bias"])), state

    compiled = tape.compile(predict, backward=False)
    char, state = 0, (np.zeros(w.H, np.float32), np.zeros(w.H, np.float32))

    def step(uniform: float) -> float:
        nonlocal char, state
        probabilities, state = compiled(char, state)
        char, probability = draw(probabilities.data, uniform)
        return probability

    return step


def derivative(w: Workload, weights: Weights, way: str) -> Step:
    W, U, b = (weights[name] for name in ("hh0", "ih0", "bias0"))
    U, b = Tensor(U), Tensor(b)

    def rnn(g: Graph, W: Any, h: Any, xs: Any) -> Tensor:
        for x in xs:
            h = g.tanh(g.matmul(W, h) + U @ x + b)
        return h

    def loss(g: Graph, W: Any, h: Any, xs: Any) -> Tensor:
        return g.sum(rnn(g, W, h, xs) ** 2)

    def take(g: Graph | None, W: Any, xs: Any, h: Any, V: Any) -> Any:
        first = () if g is None else (g,)
        if w.derivative == "jvp":
            return tape.jvp(rnn, (W, h, xs), (V, h, xs), g=g)[1]
        if w.derivative == "jacobian":
            return tape.jacobian(rnn, argnums=1)(*first, W, h, xs)
        if w.derivative == "hvp":
            return tape.hvp(loss)(*first, W, V, h, xs)
        return tape.vmap(tape.grad(loss), in_axes=(None, None, 0))(*first, W, h, xs)

    if way == "compiled":
        compiled = tape.compile(take, backward=False, strict=True)
        return lambda batch: summary(compiled(W, *batch).data)
    if "first call" in way:
        repeating.PATIENCE = sys.maxsize
    return lambda batch: summary(take(None, W, *batch))


def long_sequence(w: Workload, weights: Weights, way: str) -> Step:
    cell, length = nn.GRUCell(w.E, w.H), math.isqrt(w.T)
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in layer_state(w, weights).items()})

    def stretch(g: Graph, h: Any, xs: Array) -> Tensor:
        for x in xs:
            _, h = cell(g, x, h)
        return h

    run = tape.checkpoint(stretch) if way == "checkpointed" else stretch

    def step(batch: tuple[Array, ...]) -> float:
        g, (xs, h, _) = Graph(), batch
        for t in range(0, len(xs), length):
            h = run(g, h, xs[t : t + length])
        cell.zero_grad()
        g.backward(g.sum(h))
        return summary(cell.weight_hh.grad)

    return step


def op(case: Case, arrays: list[Array], clock: Clock) -> list[Array]:
    g = Graph()
    xs = [g.wrap(array, True) if array.dtype == np.float32 else array for array in arrays]
    with clock:
        y = case.tape(g, *xs)
    ys = y if isinstance(y, tuple | list) else (y,)
    results, entries = [y.data for y in ys], list(g)
    for y, dy in zip(ys, gradients_for(results), strict=True):
        y.accumulate(dy)  # as `g.backward` would, but this copy is no part of the op
    with clock:
        for entry in reversed(entries):
            replay(entry.outputs, entry.backward)
        gradients = [x.grad for x in xs if isinstance(x, Tensor) and x.has_grad]
    return results + gradients


def _parameters(weights: Weights) -> dict[str, Tensor]:
    return {name: Tensor(array) for name, array in weights.items()}
