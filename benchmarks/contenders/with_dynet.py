"""DyNet: its LSTM builders where they apply, composed cells elsewhere, and autobatching."""

from collections.abc import Callable
from typing import Any

import dynet as dy
import numpy as np
from dynet import affine_transform, cmult, logistic, tanh

from benchmarks.problems import Array, Step, Weights, by_gate, draw
from benchmarks.trees import Tree
from benchmarks.workloads import ADAGRAD_LR, ADAM_LR, Workload

VERSION = dy.__version__
Parameters = dict[str, Any]
Loss = Callable[[Any], Any]  # from a batch to an expression

_models: list[Any] = []  # DyNet crashes if one is collected while its parameters are in use


def build(w: Workload, weights: Weights, way: str) -> Step:
    _models.append(model := dy.ParameterCollection())
    if w.kind == "sample":
        return sample(w, _parameters(model, weights))
    if w.kind == "tree":
        loss = tree_lstm(w, _parameters(model, weights))
    elif w.kind == "by-hand":
        loss = by_hand(w, _parameters(model, by_gate(weights)))
    elif "builder" in way:
        loss = with_builder(w, model, weights, way)
    else:
        loss = composed(w, _parameters(model, weights), way)

    if w.kind == "tree":
        trainer = dy.AdagradTrainer(model, ADAGRAD_LR)
    else:
        trainer = dy.AdamTrainer(model, ADAM_LR)
        trainer.set_sparse_updates(False)  # skipping the idle rows would be another optimizer
    trainer.set_clip_threshold(0)

    def step(batch: Any) -> float:
        dy.renew_cg(autobatching="autobatched" in way)
        total = loss(batch)
        value: float = total.scalar_value()
        total.backward()
        trainer.update()
        return value

    return step


def with_builder(w: Workload, model: Any, weights: Weights, way: str) -> Loss:
    p = _parameters(model, {name: weights[name] for name in ("table", "out", "out_bias")})
    builder = dy.CompactVanillaLSTMBuilder if "compact" in way else dy.VanillaLSTMBuilder
    rnn = builder(w.layers, w.E, w.H, model)
    for layer, parameters in enumerate(rnn.get_parameters()):
        for name, parameter in zip(("ih", "hh", "bias"), parameters, strict=True):
            i, f, u, o = np.split(weights[f"{name}{layer}"], 4)
            f = f - 1 if name == "bias" else f  # the builders add 1 to the forget gate
            parameter.set_value(np.concatenate([i, f, o, u]))

    def loss(batch: tuple[Array, Array]) -> Any:
        xs = [dy.lookup_batch(p["table"], row) for row in batch[0].tolist()]
        return _read_out(p, rnn.initial_state().transduce(xs), batch[1].ravel().tolist())

    return loss


def composed(w: Workload, p: Parameters, way: str) -> Loss:
    def project(xs: list[Any], weight: Any, bias: Any = None) -> list[Any]:
        def product(x: Any) -> Any:
            return weight * x if bias is None else affine_transform([bias, weight, x])

        if "hoisted" not in way:
            return [product(x) for x in xs]
        together = weight * dy.concatenate_cols(xs)
        together = together if bias is None else dy.colwise_add(together, bias)
        return [dy.pick(together, t, 1) for t in range(w.T)]

    def loss(batch: tuple[Array, Array]) -> Any:
        xs = [dy.lookup_batch(p["table"], row) for row in batch[0].tolist()]
        factors = project(xs, p["mx"]) if w.cell == "mlstm" else []
        for layer in range(w.layers):
            inputs, xs = project(xs, p[f"ih{layer}"], p[f"bias{layer}"]), []
            h = c = dy.zeros(w.H, batch_size=w.B)
            for t, x in enumerate(inputs):
                if w.cell == "gru":
                    h = _gru(x, p[f"hh{layer}"] * h, h, w.H)
                else:
                    m = cmult(factors[t], p["mh"] * h) if factors else h
                    h, c = _lstm(affine_transform([x, p[f"hh{layer}"], m]), c, w.H)
                xs.append(h)
        return _read_out(p, xs, batch[1].ravel().tolist())

    return loss


def by_hand(w: Workload, p: Parameters) -> Loss:
    def loss(batch: tuple[Array, Array]) -> Any:
        h, c, total = dy.zeros(w.H), dy.zeros(w.H), dy.zeros(1)
        for word, target in zip(batch[0][:, 0].tolist(), batch[1][:, 0].tolist(), strict=True):
            x = dy.lookup(p["table"], word)
            i = logistic(p["Wi"] * x + p["Ui"] * h + p["bi"])
            f = logistic(p["Wf"] * x + p["Uf"] * h + p["bf"])
            u = tanh(p["Wu"] * x + p["Uu"] * h + p["bu"])
            o = logistic(p["Wo"] * x + p["Uo"] * h + p["bo"])
            c = cmult(f, c) + cmult(i, u)
            h = cmult(o, tanh(c))
            total = total + dy.pickneglogsoftmax(p["out"] * h + p["out_bias"], target)
        return total

    return loss


def tree_lstm(w: Workload, p: Parameters) -> Loss:
    def loss(tree: Tree) -> Any:
        hs, cs = [], []
        for word in tree.words:
            z = affine_transform([p["leaf_bias"], p["leaf"], dy.lookup(p["table"], word)])
            i, o, u = _split(z, 3, w.H)
            cs.append(cmult(logistic(i), tanh(u)))
            hs.append(cmult(logistic(o), tanh(cs[-1])))
        for left, right in tree.joins:
            z = affine_transform([p["join_bias"], p["join"], dy.concatenate([hs[left], hs[right]])])
            i, f, k, o, u = _split(z, 5, w.H)
            kept = cmult(logistic(f), cs[left]) + cmult(logistic(k), cs[right])
            cs.append(cmult(logistic(i), tanh(u)) + kept)
            hs.append(cmult(logistic(o), tanh(cs[-1])))
        return _read_out(p, hs, tree.labels)

    return lambda trees: dy.esum(list(map(loss, trees)))


def sample(w: Workload, p: Parameters) -> Step:
    char, steps = 0, 0
    dy.renew_cg(autobatching=False)
    h, c = dy.zeros(w.H), dy.zeros(w.H)

    def step(uniform: float) -> float:
        nonlocal char, steps, h, c
        steps += 1
        if steps % 100 == 0:  # the graph grows by each character until it is renewed
            state = h.npvalue(), c.npvalue()
            dy.renew_cg()
            h, c = map(dy.inputTensor, state)
        x = dy.lookup(p["table"], char)
        h, c = _lstm(affine_transform([p["bias0"], p["ih0"], x, p["hh0"], h]), c, w.H)
        probabilities = dy.softmax(affine_transform([p["out_bias"], p["out"], h]))
        char, probability = draw(probabilities.npvalue(), uniform)
        return probability

    return step


def _parameters(model: Any, weights: Weights) -> Parameters:
    p = {"table": model.lookup_parameters_from_numpy(weights["table"])}
    return p | {k: model.parameters_from_numpy(v) for k, v in weights.items() if k != "table"}


def _split(z: Any, count: int, H: int) -> list[Any]:
    return [dy.pick_range(z, part * H, (part + 1) * H) for part in range(count)]


def _lstm(z: Any, c: Any, H: int) -> tuple[Any, Any]:
    i, f, u, o = _split(z, 4, H)
    c = cmult(logistic(f), c) + cmult(logistic(i), tanh(u))
    return cmult(logistic(o), tanh(c)), c


def _gru(from_x: Any, from_h: Any, h: Any, H: int) -> Any:
    (xr, xz, xn), (hr, hz, hn) = _split(from_x, 3, H), _split(from_h, 3, H)
    n = tanh(xn + cmult(logistic(xr + hr), hn))
    return n + cmult(logistic(xz + hz), h - n)


def _read_out(p: Parameters, hs: list[Any], targets: list[int]) -> Any:
    logits = affine_transform([p["out_bias"], p["out"], dy.concatenate_to_batch(hs)])
    return dy.sum_batches(dy.pickneglogsoftmax_batch(logits, targets))
