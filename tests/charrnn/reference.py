"""What `tape inspect` should find, by another way: the whole text on one plain tape, in float64."""

import numpy as np

from tape import Graph, Tensor, nn
from tape.charrnn.network import CELLS

PLAIN = {"lstm": nn.LSTMCell, "gru": nn.GRUCell, "rnn": nn.RNNCell}
PARTS = {"slstm": ["cell", "normaliser", "stabiliser"]}


def weights_of(network, prefix):
    mine = {k: v for k, v in network.state_dict().items() if k.startswith(prefix)}
    return {k.removeprefix(prefix).removesuffix("_l0"): v.astype(float) for k, v in mine.items()}


def cell_of(name, w, hidden):
    if name == "mingru":

        def step(g, x, h):
            z, u = g.split(g.linear(x, w["weight_ih"], w["bias_ih"]), 2)
            z = g.sigmoid(z)
            h = g.add(g.mul(z, u), g.mul(g.sub(1, z), np.zeros(hidden) if h is None else h))
            return h, h

        return step
    size = w.get("weight_ih", w.get("outer.weight_ih")).shape[1]
    cell = PLAIN.get(name, CELLS[name].build)(size, hidden, dtype=np.float64)
    cell.load_state_dict(w)
    return cell


def forward(network, ids):
    """The tape, the embeddings, the log-odds after the last id, and each step's (x, state)."""
    g, shape, out = Graph(), network.shape, weights_of(network, "read_out.")
    xs = embedded = [Tensor(row, dtype=float) for row in network.embedding.weight.data[ids]]
    layers = []
    for depth in range(shape.layers):
        cell = cell_of(shape.cell, weights_of(network, f"layers.{depth}."), shape.hidden)
        inputs, xs, state, steps = xs, [], None, []
        for x in inputs:
            h, state = cell(g, x, state)
            xs.append(h)
            steps.append((x.data, [s.data for s in (state if type(state) is tuple else [state])]))
        layers.append(steps)
    return g, embedded, g.log_softmax(g.linear(xs[-1], out["weight"], out["bias"])), layers


def prediction(network, ids, reach=100):
    """The odds at the last id's place, and the shares of its gradient 1, 2, … places back."""
    g, embedded, logs, _ = forward(network, ids[:-1])
    g.backward(g.index(logs, ids[-1]))
    norms = np.array([np.linalg.norm(x.grad) for x in embedded[::-1][:reach]])
    return np.exp(logs.data), norms / norms.sum()


def units(network, ids):
    """For each layer, a dict of each kind's values (T, H)."""
    name, found = network.shape.cell, []
    for depth, steps in enumerate(forward(network, ids)[3]):
        x, new = np.array([x for x, _ in steps]), np.stack([state for _, state in steps], axis=1)
        old = np.concatenate([0 * new[:, :1], new[:, :-1]], axis=1)
        parts = zip(["hidden state", *PARTS.get(name, ["cell", "inner cell"])], new, strict=False)
        found.append(
            dict(parts) | gates(name, weights_of(network, f"layers.{depth}."), x, old, new)
        )
    return found


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def affine(w, x, h, of=""):
    if f"{of}weight_im" in w:
        h = (x @ w[f"{of}weight_im"].T) * (h @ w[f"{of}weight_hm"].T)
    biases = w[f"{of}bias_ih"] + w[f"{of}bias_hh"]
    return x @ w[f"{of}weight_ih"].T + h @ w[f"{of}weight_hh"].T + biases


def lstm_gates(total, prefix=""):
    i, f, _, o = np.split(sigmoid(total), 4, axis=1)
    return {f"{prefix}input gate": i, f"{prefix}forget gate": f, f"{prefix}output gate": o}


def gates(name, w, x, old, new):
    h = old[0]
    if name in ("lstm", "mlstm"):
        return lstm_gates(affine(w, x, h))
    if name in ("gru", "gru-reset-before"):
        r, z, _ = np.split(sigmoid(affine(w, x, h)), 3, axis=1)
        return {"reset gate": r, "update gate": z}
    if name == "mingru":
        return {"update gate": np.split(sigmoid(x @ w["weight_ih"].T + w["bias_ih"]), 2, 1)[0]}
    if name == "delta":
        return {"update gate": sigmoid(x @ w["weight_ih"].T + w["bias_r"])}
    if name == "norm-lstm":
        total = 0
        for of, y in [("ih", x @ w["weight_ih"].T), ("hh", h @ w["weight_hh"].T)]:
            y = (y - y.mean(1, keepdims=True)) / np.sqrt(y.var(1, keepdims=True) + 1e-5)
            total += y * w[f"norm_{of}.weight"] + w[f"norm_{of}.bias"]
        return lstm_gates(total)
    if name == "slstm":
        i, f, _, o = np.split(affine(w, x, h), 4, axis=1)
        i, f = np.exp(i - new[3]), sigmoid(f) * np.exp(old[3] - new[3])
        return {"input gate": i, "forget gate": f, "output gate": sigmoid(o)}
    if name.startswith("nested"):
        outer = lstm_gates(total := affine(w, x, h, "outer."))
        given = outer["input gate"] * np.tanh(np.split(total, 4, axis=1)[2])
        inner = affine(w, given, outer["forget gate"] * old[1], "inner.")
        return outer | lstm_gates(inner, "inner ")
    return {}
