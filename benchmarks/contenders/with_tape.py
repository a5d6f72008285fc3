"""tape, through its public API and as its manual advises."""

from collections.abc import Callable
from typing import Any

import numpy as np

import tape
from benchmarks.problems import Array, Step, Weights, by_gate, draw, layer_state
from benchmarks.trees import Tree
from benchmarks.workloads import ADAGRAD_LR, ADAM_LR, Workload
from tape import Graph, Tensor, losses, nn, optim

VERSION = tape.__version__
Loss = Callable[..., Tensor]  # of a graph and a batch


def build(w: Workload, weights: Weights, way: str) -> Step:
    if w.kind == "sample":
        return sample(w, weights)
    if w.kind == "tree":
        return tree_lstm(w, weights, way)
    model = {"layers": layers, "by-hand": by_hand, "compiled": by_hand, "mlstm": mlstm}[w.kind]
    loss, parameters = model(w, weights)
    adam = optim.Adam(parameters, lr=ADAM_LR)

    def on_the_tape(ids: Array, targets: Array) -> Tensor:
        g = Graph()
        total = loss(g, ids, targets)
        g.backward(total)
        return total

    run = tape.compile(loss) if "compiled" in way else on_the_tape

    def step(batch: tuple[Array, Array]) -> float:
        ids, targets = batch
        total = run(ids[:, 0], targets[:, 0]) if w.B == 1 else run(ids, targets)
        adam.step()
        return float(total)

    return step


def layers(w: Workload, weights: Weights) -> tuple[Loss, list[Any]]:
    embedding, read_out = nn.Embedding(w.V, w.E), nn.Linear(w.H, w.V)
    rnn = (nn.LSTM if w.cell == "lstm" else nn.GRU)(w.E, w.H, num_layers=w.layers)
    embedding.load_state_dict({"weight": weights["table"]})
    read_out.load_state_dict({"weight": weights["out"], "bias": weights["out_bias"]})
    rnn.load_state_dict(layer_state(w, weights))
    for name, parameter in rnn.named_parameters().items():
        parameter.requires_grad = "bias_hh" not in name

    def loss(g: Graph, ids: Array, targets: Array) -> Tensor:
        y, _ = rnn(g, ids, table=embedding.weight)
        return losses.cross_entropy(g, read_out(g, y), targets, reduction="sum")

    return loss, [embedding, rnn, read_out]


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

    def step(tree: Tree) -> float:
        g = Graph()
        nodes = leaves(g, tree.words)
        for left, right in tree.joins:
            nodes.append(cell(g, *nodes[left], *nodes[right]))
        logits = g.linear(g.stack([h for h, _ in nodes]), p["out"], p["out_bias"])
        total = losses.cross_entropy(g, logits, tree.labels, reduction="sum")
        g.backward(total)
        adagrad.step()
        return float(total)

    return step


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


def _parameters(weights: Weights) -> dict[str, Tensor]:
    return {name: Tensor(array) for name, array in weights.items()}
