"""Layers and losses as courses have students write them, knowing nothing of our graph.

Those that take a `slip` make that mistake.
"""

import numpy as np


def batchnorm(x, gamma, beta, settings):
    keep = settings.get("momentum", 0.9)
    means = settings.get("running_mean", np.zeros(x.shape[1], x.dtype))
    variances = settings.get("running_var", np.ones(x.shape[1], x.dtype))
    is_training = settings["mode"] == "train"
    mean, variance = (x.mean(0), x.var(0)) if is_training else (means, variances)
    scale = (variance + settings.get("eps", 1e-5)) ** -0.5
    z = (x - mean) * scale
    if is_training:
        means *= keep
        means += (1 - keep) * mean
        settings["running_mean"] = means
        settings["running_var"] = keep * variances + (1 - keep) * variance
    return gamma * z + beta, (z, scale, gamma, is_training)


def batchnorm_backward(dout, cache):
    z, scale, gamma, is_training = cache
    dz = dout * gamma
    if is_training:
        dz = dz - dz.mean(0) - z * (dz * z).mean(0)
    return dz * scale, (dout * z).sum(0), dout.sum(0)


def dropout(x, settings):
    if "seed" in settings:
        np.random.seed(settings["seed"])
    mask = (np.random.rand(*x.shape) < settings["p"]) / settings["p"]
    return x * mask, (settings, mask)


def dropout_backward(dout, cache):
    return dout * cache[1]


def embedding(words, table):
    return table[words], (words, table.shape)


def embedding_backward(dout, cache):
    dtable = np.zeros(cache[1])
    np.add.at(dtable, cache[0], dout)
    return dtable


def leaky_cell(x, h, c, keep):
    c = keep * c + x * h
    return np.tanh(c), c, (x, h, c, keep)


def leaky_cell_backward(dh, dc, cache):
    x, h, c, keep = cache
    dc = dc + dh / np.cosh(c) ** 2
    return dc * h, dc * x, dc * keep


def rnn(x, h0, Wx, Wh, b):
    h, before = np.zeros((*x.shape[:2], len(b))), h0
    for t in range(x.shape[1]):
        before = h[:, t] = np.tanh(x[:, t] @ Wx + before @ Wh + b)
    return h, (x, h0, Wx, Wh, h)


def rnn_backward(dout, cache, slip=None):
    x, h0, Wx, Wh, h = cache
    dx, dWx, dWh, db, carry = 0 * x, 0 * Wx, 0 * Wh, np.zeros(len(Wh)), 0 * h0
    for t in range(x.shape[1])[:: 1 if slip == "not reversed" else -1]:
        before = h[:, t] if slip == "h[t]" else h[:, t - 1] if t else h0
        da = (dout[:, t] + carry * (slip != "no carry")) * (1 - h[:, t] ** 2)
        dx[:, t], carry = da @ Wx.T, da @ Wh.T
        dWx, dWh, db = dWx + x[:, t].T @ da, dWh + before.T @ da, db + da.sum(0)
    return dx, carry, dWx, dWh, db


def softmax_loss(scores, y, slip=None):
    scores -= scores.max(1, keepdims=True)
    p = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    rows = np.arange(y.shape[0])
    loss = -np.log(p[rows, y]).mean()
    p[slice(None) if slip == "p[:, y]" else rows, y] -= 1
    return loss, p / len(y)


def hinge_loss(scores, y, slip=None):
    rows = np.arange(len(y))
    margins = np.maximum(0, scores - scores[rows, y][:, None] + 1)
    margins[rows, y] = 0
    dscores = 1.0 * (margins > 0)
    dscores[rows, y] = -(dscores.max(1) if slip == "counted once" else dscores.sum(1))
    return margins.sum() / len(y), dscores / len(y)


def classifier_loss(W, X, y, reg, slip=None):
    loss, dscores = softmax_loss(X @ W, y)
    return loss + reg * np.sum(W * W), X.T @ dscores + 2 * reg * W * (slip != "no L2")


def text_weights(letters=5, width=4):
    rng = np.random.default_rng(0)
    shapes = {"U": (width, letters), "W": (width, width), "V": (letters, width), "c": (letters, 1)}
    return {name: 0.5 * rng.normal(size=shape) for name, shape in shapes.items()}


def text_loss(weights, inputs, targets, start, limit=5, slip=None):
    """A character model's loss, its clipped gradients, and its last state."""
    U, W, V, c = weights.values()
    letters, h, p, loss = np.eye(len(c))[:, :, None], {-1: start}, {}, 0
    for t, (letter, target) in enumerate(zip(inputs, targets, strict=True)):
        h[t] = np.tanh(U @ letters[letter] + W @ h[t - 1])
        odds = np.exp(V @ h[t] + c)
        p[t] = odds / odds.sum()
        loss -= np.log(p[t][target, 0])
    grads, carry = {name: np.zeros_like(x) for name, x in weights.items()}, 0
    for t in range(len(inputs))[:: 1 if slip == "not reversed" else -1]:
        dscores = p[t] - letters[targets[t]]
        da = (V.T @ dscores + carry) * (1 - h[t] ** 2)
        carry = W.T @ da
        grads["U"] += da @ letters[inputs[t]].T
        grads["W"] += da @ h[t if slip == "h[t]" else t - 1].T
        grads["V"] += dscores @ h[t].T
        grads["c"] += dscores
    for grad in grads.values():
        np.clip(grad, -limit, limit, out=grad)
    return loss, grads, h[len(inputs) - 1]


U, W, V, c = text_weights().values()


def script_loss(inputs, targets, start):
    """The same as a script has it: the weights are globals, and the gradients come one by one."""
    loss, grads, last = text_loss({"U": U, "W": W, "V": V, "c": c}, inputs, targets, start)
    return loss, *grads.values(), last
