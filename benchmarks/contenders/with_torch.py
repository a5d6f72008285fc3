"""PyTorch: fused layers and fused Adam, and eager ops where the cell is written by hand."""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, func, nn, sigmoid, tanh
from torch.nn.functional import cross_entropy, embedding, linear
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from benchmarks.ops import Case, Clock, gradients_for
from benchmarks.problems import Array, Step, Weights, by_gate, draw, layer_state, summary
from benchmarks.trees import Tree
from benchmarks.workloads import ADAGRAD_LR, ADAM_LR, HEADS, Workload

VERSION = torch.__version__

torch.sparse.check_sparse_tensor_invariants.disable()  # the default, but it warns unless told


def build(w: Workload, weights: Weights, way: str) -> Step:
    builders: dict[str, Callable[..., Step]] = {
        "layers": layers,
        "padded": layers,
        "by-hand": by_hand,
        "compiled": by_hand,
        "mlstm": mlstm,
        "tree": tree_lstm,
        "transformer": transformer,
        "scan": partial(selective_scan, hoisted="hoisted" in way),
        "ctc": lambda *_: ctc,
        "sample": sample,
        "derivative": partial(derivative, forward="forward" in way),
    }
    return builders[w.kind](w, weights)


def layers(w: Workload, weights: Weights) -> Step:
    p = _parameters({name: weights[name] for name in ("table", "out", "out_bias")})
    rnn = (nn.LSTM if w.cell == "lstm" else nn.GRU)(
        w.E, w.H, w.layers, bidirectional=w.kind == "padded"
    )
    rnn.load_state_dict(_parameters(layer_state(w, weights)))
    for name, parameter in rnn.named_parameters():
        parameter.requires_grad = "bias_hh" not in name

    def loss(ids: Tensor, targets: Tensor) -> Tensor:
        return _read_out(p, rnn(embedding(ids, p["table"]))[0], targets)

    def packed(ids: Tensor, targets: Tensor, lengths: Tensor) -> Tensor:
        # The ids are packed, so that no padding is embedded or read out, and nothing is unpacked.
        both = pack_padded_sequence(torch.stack([ids, targets], -1), lengths, enforce_sorted=False)
        x = PackedSequence(embedding(both.data[:, 0], p["table"]), both.batch_sizes)
        return _read_out(p, rnn(x)[0].data, both.data[:, 1])

    return _with_adam(packed if w.kind == "padded" else loss, [*p.values(), *rnn.parameters()])


def by_hand(w: Workload, weights: Weights) -> Step:
    p = _parameters(by_gate(weights))

    def loss(ids: Tensor, targets: Tensor) -> Tensor:
        h, c, total = torch.zeros(w.H), torch.zeros(w.H), torch.zeros(())
        for word, target in zip(ids[:, 0].tolist(), targets[:, 0], strict=True):
            x = p["table"][word]
            i = sigmoid(p["Wi"] @ x + p["Ui"] @ h + p["bi"])
            f = sigmoid(p["Wf"] @ x + p["Uf"] @ h + p["bf"])
            u = tanh(p["Wu"] @ x + p["Uu"] @ h + p["bu"])
            o = sigmoid(p["Wo"] @ x + p["Uo"] @ h + p["bo"])
            c = f * c + i * u
            h = o * tanh(c)
            total = total + cross_entropy(p["out"] @ h + p["out_bias"], target)
        return total

    return _with_adam(loss, p.values())


def mlstm(w: Workload, weights: Weights) -> Step:
    p = _parameters(weights)

    def loss(ids: Tensor, targets: Tensor) -> Tensor:
        factors = embedding(ids, linear(p["table"], p["mx"]))
        inputs = embedding(ids, linear(p["table"], p["ih0"], p["bias0"]))
        h, c, hs = torch.zeros(w.B, w.H), torch.zeros(w.B, w.H), []
        for factor, x in zip(factors.unbind(), inputs.unbind(), strict=True):
            m = factor * linear(h, p["mh"])
            i, f, u, o = linear(m, p["hh0"], x).chunk(4, 1)
            c = torch.addcmul(sigmoid(f) * c, sigmoid(i), tanh(u))
            h = sigmoid(o) * tanh(c)
            hs.append(h)
        return _read_out(p, torch.stack(hs), targets)

    return _with_adam(loss, p.values())


def transformer(w: Workload, weights: Weights) -> Step:
    p, functional = _parameters(weights), nn.functional

    def affine(x: Tensor, name: str) -> Tensor:
        return linear(x, p[name], p[f"bias_{name}"])

    def norm(x: Tensor, name: str) -> Tensor:
        return functional.layer_norm(x, (w.H,), p[name], p[f"bias_{name}"])

    def loss(ids: Tensor, targets: Tensor) -> Tensor:
        x = embedding(ids.T, p["table"]) + p["position"][:, 0]  # batch first, as PyTorch prefers
        for i in range(w.layers):
            heads = affine(norm(x, f"norm_a{i}"), f"qkv{i}").view(w.B, w.T, 3 * HEADS, -1)
            q, k, v = (part.transpose(1, 2) for part in heads.chunk(3, 2))
            y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + affine(y.transpose(1, 2).reshape(x.shape), f"mix{i}")
            x = x + affine(functional.gelu(affine(norm(x, f"norm_b{i}"), f"up{i}")), f"down{i}")
        return _read_out(p, x, targets.T)

    return _with_adam(loss, p.values())


def selective_scan(w: Workload, weights: Weights, hoisted: bool) -> Step:
    p = _parameters(weights)

    def loss(ids: Tensor, targets: Tensor) -> Tensor:
        x = embedding(ids, p["table"])
        step, decay = nn.functional.softplus(linear(x, p["step"])), -p["decay"].exp()
        step, scaled, reads = (
            step[..., None],
            (step * x)[..., None],
            linear(x, p["read"])[..., None],
        )
        writes, h, ys = linear(x, p["write"])[:, :, None], torch.zeros(()), []
        if hoisted:
            for gate, added in zip((step * decay).exp(), scaled * writes, strict=True):
                ys.append(h := torch.addcmul(added, gate, h))
            return _read_out(p, (torch.stack(ys) @ reads)[..., 0], targets)
        for size, value, write, read in zip(step, scaled, writes, reads, strict=True):
            h = torch.addcmul(value * write, (size * decay).exp(), h)
            ys.append(h @ read)
        return _read_out(p, torch.stack(ys)[..., 0], targets)

    return _with_adam(loss, p.values())


def tree_lstm(w: Workload, weights: Weights) -> Step:
    p = _parameters(weights)
    dense = [parameter for name, parameter in p.items() if name != "table"]
    optimizers = [
        torch.optim.Adagrad(dense, lr=ADAGRAD_LR, fused=True),
        torch.optim.Adagrad([p["table"]], lr=ADAGRAD_LR),  # the fused one takes no sparse rows
    ]

    def loss(tree: Tree) -> Tensor:
        x = embedding(torch.tensor(tree.words), p["table"], sparse=True)
        i, o, u = linear(x, p["leaf"], p["leaf_bias"]).chunk(3, 1)
        c = sigmoid(i) * tanh(u)
        hs, cs = list((sigmoid(o) * tanh(c)).unbind()), list(c.unbind())
        for left, right in tree.joins:
            z = torch.addmv(p["join_bias"], p["join"], torch.cat([hs[left], hs[right]]))
            i, f, k, o, u = z.chunk(5)
            cs.append(sigmoid(i) * tanh(u) + sigmoid(f) * cs[left] + sigmoid(k) * cs[right])
            hs.append(sigmoid(o) * tanh(cs[-1]))
        return _read_out(p, torch.stack(hs), torch.tensor(tree.labels))

    return lambda trees: _update(reduce(torch.add, map(loss, trees)), optimizers)


def ctc(batch: tuple[Array, ...]) -> float:
    logits, targets, steps, sizes = map(torch.from_numpy, batch)
    log_probs = logits.requires_grad_().log_softmax(-1)
    loss: Any = nn.functional.ctc_loss(log_probs, targets, steps, sizes, reduction="sum")
    loss.backward()
    assert logits.grad is not None
    return float(loss.item() + logits.grad.square().sum())


def sample(w: Workload, weights: Weights) -> Step:
    p = {name: torch.tensor(array) for name, array in weights.items()}
    rows = p["table"].split(1)
    cell = p["ih0"], p["hh0"], p["bias0"], None
    char, state = 0, (torch.zeros(1, w.H), torch.zeros(1, w.H))
    torch.set_grad_enabled(False)

    def step(uniform: float) -> float:
        nonlocal char, state
        state = torch.lstm_cell(rows[char], state, *cell)
        probabilities = linear(state[0], p["out"], p["out_bias"]).softmax(1)
        char, probability = draw(probabilities.numpy()[0], uniform)
        return probability

    return step


def op(case: Case, arrays: list[Array], clock: Clock) -> list[Array]:
    def arranged(array: Array, is_sequence: bool = True) -> Tensor:
        x = torch.from_numpy(array)
        return x.movedim(0, -1).contiguous() if case.time_last and is_sequence else x

    xs = [arranged(array, not number) for number, array in enumerate(arrays)]
    leaves = [x.requires_grad_() for x in xs if x.is_floating_point()]
    with clock:
        y = case.torch(torch, *xs)
    ys = y if isinstance(y, tuple) else (y,)
    results = [(y.movedim(-1, 0) if case.time_last else y).detach().numpy() for y in ys]
    if ys[0].requires_grad:
        dys = [arranged(dy).clone() for dy in gradients_for(results)]  # tape copies them too
        with clock:
            torch.autograd.backward(ys, dys)
    return results + [x.grad.numpy() for x in leaves if x.grad is not None]


def derivative(w: Workload, weights: Weights, forward: bool) -> Step:
    W, U, b = (torch.tensor(weights[name]) for name in ("hh0", "ih0", "bias0"))

    def rnn(W: Tensor, h: Tensor, xs: Tensor) -> Tensor:
        for x in xs:
            h = tanh(W @ h + U @ x + b)
        return h

    def loss(W: Tensor, h: Tensor, xs: Tensor) -> Tensor:
        return (rnn(W, h, xs) ** 2).sum()

    def take(xs: Tensor, h: Tensor, V: Tensor) -> Any:
        if w.derivative == "jvp":
            return func.jvp(rnn, (W, h, xs), (V, h, xs))[1]
        if w.derivative == "jacobian":
            return (func.jacfwd if forward else func.jacrev)(rnn, 1)(W, h, xs)
        if w.derivative == "hvp":
            slope = partial(func.grad(loss), h=h, xs=xs)
            return func.jvp(slope, (W,), (V,))[1] if forward else func.vjp(slope, W)[1](V)[0]
        return func.vmap(func.grad(loss), (None, None, 0))(W, h, xs)

    return lambda batch: summary(take(*map(torch.from_numpy, batch)).numpy())


def _parameters(weights: Weights) -> dict[str, Tensor]:
    return {name: torch.tensor(array, requires_grad=True) for name, array in weights.items()}


def _read_out(p: dict[str, Tensor], hs: Tensor, targets: Tensor) -> Tensor:
    logits = linear(hs.flatten(0, -2), p["out"], p["out_bias"])
    return cross_entropy(logits, targets.flatten(), reduction="sum")


def _with_adam(loss: Callable[..., Tensor], parameters: Iterable[Tensor]) -> Step:
    adam = torch.optim.Adam([p for p in parameters if p.requires_grad], lr=ADAM_LR, fused=True)

    def step(batch: tuple[Array, ...]) -> float:
        return _update(loss(*map(torch.from_numpy, batch)), [adam])

    return step


def _update(loss: Any, optimizers: Iterable[torch.optim.Optimizer]) -> float:
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return float(loss.item())
