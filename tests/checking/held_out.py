"""Model-written slips and right functions on which the checker was not tuned.

`python -m tests.checking.held_out` prints each verdict and the counts. The patterns below were
written before the first run. A slip is

- caught, if the check fails and blames its op alone;
- placed, if besides the message lists exactly the inputs whose gradients are wrong (where there are
  several inputs), and has the entries or the axis (where the slip is confined to some);
- named, if besides being caught, its `cause` says what the mistake is.

Whoever tunes the checker on these must write new ones before giving a new figure.
"""

import functools
import re

import numpy as np

import tape
from tape.checking import loss_op, numpy_op

rng = np.random.default_rng(7)
SLIPS, RIGHT = {}, {}


def normal(*shapes):
    return [rng.normal(size=shape) for shape in shapes]


def add(name, make, inputs, **slips):
    """`make(slip)` is an op. A slip has its wrong inputs, and patterns for its place and cause."""
    RIGHT[name] = make(None), inputs
    SLIPS.update({f"{name}, {slip}": (make(slip), inputs, *rest) for slip, rest in slips.items()})


def layer(forward, backward):
    return lambda slip: numpy_op(forward, functools.partial(backward, slip=slip))


def loss(fn):
    return lambda slip: loss_op(functools.partial(fn, slip=slip))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def layernorm(x, gain, bias, settings):
    spread = np.sqrt(x.var(1, keepdims=True) + settings["eps"])
    z = (x - x.mean(1, keepdims=True)) / spread
    return gain * z + bias, (x, z, spread, gain)


def layernorm_backward(dout, cache, slip):
    x, z, spread, gain = cache
    dz, axis = dout * gain, 0 if slip == "batch_axis" else 1
    dx = dz - dz.mean(axis, keepdims=True) - z * (dz * z).mean(axis, keepdims=True)
    dx = dx / (spread**2 if slip == "variance" else spread)
    return dx, (dout * (x if slip == "raw_x" else z)).sum(0), dout.sum(0)


def conv(x, w, b, settings):
    padded, n = np.pad(x, ((0, 0), (settings["pad"],) * 2)), x.shape[1]
    return sum(w[k] * padded[:, k : k + n] for k in range(3)) + b, (padded, w)


def conv_backward(dout, cache, slip):
    padded, w = cache
    n, dpadded = dout.shape[1], 0 * padded
    for k in range(3):
        kept = 0 if slip == "assigned" else dpadded[:, k : k + n]
        dpadded[:, k : k + n] = kept + w[k] * dout
    taps = [(dout * padded[:, k : k + n]).sum() for k in range(3)]
    dw = np.array([*taps[:2], 0 if slip == "short_loop" else taps[2]])
    return dpadded[:, :n] if slip == "cropped" else dpadded[:, 1:-1], dw, dout.sum().reshape(1)


def gru(x, h, Wz, Wc):
    z, c = sigmoid(x @ Wz), np.tanh(x @ Wc + h)
    return (1 - z) * h + z * c, (x, h, Wz, Wc, z, c)


def gru_backward(dout, cache, slip):
    x, h, Wz, Wc, z, c = cache
    dz = dout * (c if slip == "one_path" else c - h) * z * (1 - z)
    dc = dout * z * (1 - c * c)
    dh = dc + dout * (1 - z) * (slip != "no_direct")
    return dz @ Wz.T + dc @ Wc.T, dh, x.T @ dz, x.T @ dc


def attention(q, k, v):
    odds = np.exp(q @ k.T / np.sqrt(q.shape[1]))
    p = odds / odds.sum(1, keepdims=True)
    return p @ v, (q, k, v, p)


def attention_backward(dout, cache, slip):
    q, k, v, p = cache
    dp = dout @ v.T
    ds = p * (dp - (dp * p).sum(1, keepdims=True))
    ds = ds if slip == "unscaled" else ds / np.sqrt(q.shape[1])
    return ds @ k, ds.T @ q, (p if slip == "untransposed" else p.T) @ dout


def smooth(x, decay):
    h, last = 0 * x, 0
    for t in range(len(x)):
        last = h[t] = decay * last + x[t]
    return h, (h, decay)


def smooth_backward(dout, cache, slip):
    h, decay = cache
    dx, ddecay, carry = 0 * h, 0 * decay, 0
    for t in range(len(h) - 1, 0 if slip == "stops_early" else -1, -1):
        dx[t] = dout[t] + carry
        carry = dx[t] * (1 if slip == "undecayed" else decay)
        if t or slip == "wraps":
            ddecay = ddecay + dx[t] * h[t - 1]
    return dx, ddecay


def elu(x, alpha):
    y = np.where(x > 0, x, alpha * np.expm1(x))
    return y, (x, y, alpha)


def elu_backward(dout, cache, slip):
    x, y, alpha = cache
    return dout * np.where(x > 0, 1, y if slip == "no_alpha" else y + alpha)


def softplus_backward(dout, x, slip):
    return dout / (1 + np.exp(x if slip == "sign_inside" else -x))


def cosine(a, b):
    lengths = np.linalg.norm(a), np.linalg.norm(b)
    y = a @ b / np.prod(lengths)
    return y, (a, b, y, *lengths)


def cosine_backward(dout, cache, slip):
    a, b, y, m, n = cache
    da = b / (m * n) - y * a / m**2 * (slip != "fixed_length")
    return dout * da, dout * (a / (m * n) - y * b / n**2)


def logistic(params, X, y, strength, slip):
    w, b = params
    p = sigmoid(X @ w + b)
    value = -np.mean(y * np.log(p) + (1 - y) * np.log(1 - p)) + strength * np.abs(w).sum()
    dz = (p - y) / len(y) * (p * (1 - p) if slip == "sigmoid_twice" else 1)
    dw = X.T @ dz + strength * (w if slip == "l2_for_l1" else np.sign(w))
    return value, [dw, dz.sum(keepdims=True) + strength * np.sign(b) * (slip == "bias_penalised")]


def masked(scores, y, mask, slip):
    p = np.exp(scores) / np.exp(scores).sum(2, keepdims=True)
    hot = np.eye(scores.shape[2])[y]
    value = -(mask * np.log((p * hot).sum(2))).sum() / len(y)
    dscores = (p - hot) * (1 if slip == "unmasked" else mask[..., None])
    return value, dscores / (y.size if slip == "per_step" else len(y))


def skipgram(vectors, centre, others, signs, slip):
    u, v = vectors["inner"][centre], vectors["outer"][others]
    p = sigmoid(signs * (v @ u))
    grads = {name: 0 * x for name, x in vectors.items()}
    grads["inner"][centre] = ((p - 1) * signs) @ v
    if slip == "repeats":
        grads["outer"][others] += np.outer((p - 1) * signs, u)
    else:
        np.add.at(grads["outer"], others, np.outer((p - 1) * signs, u))
    return -np.log(p).sum(), grads, p


def autoencoder(W, X, slip):
    h = np.tanh(X @ W)
    miss = h @ W.T - X
    encoder = X.T @ (miss @ W * (1 - h * h))
    return 0.5 * np.sum(miss**2), miss.T @ h + encoder * (slip != "tied")


TERM = "lacks the term|[Tt]erms are missing"
# fmt: off
add("layernorm", layer(layernorm, layernorm_backward), [*normal((3, 5), 5, 5), {"eps": 1e-5}],
    batch_axis=("x", "", "wrong ax[ie]s"),
    variance=("x", "", r"lacks the factor cache\[2\]"),
    raw_x=("gain", "", r"x/cache\[1\]|cache\[1\]/x|cache\[1\] − x|x − cache\[1\]|x \+ cache\[1\]"))
add("conv", layer(conv, conv_backward), [*normal((2, 6), 3, 1), {"pad": 1}],
    assigned=("x", "", "terms are missing|only one of"),
    short_loop=("w", r"w\[2\]", "terms are missing"),
    cropped=("x", "", "wrong places"))
add("gru", layer(gru, gru_backward), normal((2, 3), (2, 4), (3, 4), (3, 4)),
    one_path=("x and Wz", "", r"(term|factor).*\bh\b"),
    no_direct=("h", "", r"lacks the term 1 − cache\[4\]|true slope is 1 "))
add("attention", layer(attention, attention_backward), normal((3, 4), (3, 4), (3, 2)),
    unscaled=("q and k", "", ": 2 times"),
    untransposed=("v", "", "transpose"))
add("smooth", layer(smooth, smooth_backward), normal((5, 3), 3),
    stops_early=("x", r"x\[0, :\]", "terms are missing"),
    undecayed=("x and decay", "axis 0", "carried on to earlier steps is wrong"),
    wraps=("decay", "", "time step|term too many"))
add("elu", layer(elu, elu_backward), [*normal((3, 4)), 0.7],
    no_alpha=("", "where x < 0", r"lacks the term 0\.7|true slope is .*0\.7"))
add("softplus", layer(lambda x: (np.log1p(np.exp(x)), x), softplus_backward), normal(6),
    sign_inside=("", "", "sign|exp|1 −"))
add("cosine", layer(cosine, cosine_backward), normal(5, 5),
    fixed_length=("a", "", f"{TERM}|statistic"))
add("logistic", loss(logistic),
    [normal(4, 1), *normal((6, 4)), np.array([0.0, 1, 1, 0, 1, 0]), 0.1],
    sigmoid_twice=(r"params\[0\] and params\[1\]", "", "factor too many"),
    l2_for_l1=(r"params\[0\]", "", r"sign\(params\[0\]\)"),
    bias_penalised=(r"params\[1\]", "", "term too many"))
add("masked", loss(masked),
    [*normal((2, 3, 4)), np.array([[0, 3, 1], [2, 2, 0]]), np.array([[1, 1, 1], [1, 0, 0]], bool)],
    unmasked=("", r"scores\[1, 1:3, :\]", "mask is missing"),
    per_step=("", "", r"0\.333333 times"))
add("skipgram", loss(skipgram),
    [dict(zip(["inner", "outer"], normal((5, 3), (5, 3)), strict=True)),
     1, [0, 3, 4, 3], [1, -1, -1, -1]],
    repeats=("vectors.outer", r"outer\[3, :\]", "more than once|only one of"))
add("autoencoder", loss(autoencoder), normal((4, 2), (5, 4)),
    tied=("", "", TERM))
# fmt: on


def verdict(name):
    """Whether the slip is caught, placed and named, and the message."""
    op, inputs, wrong, place, cause = SLIPS[name]
    try:
        return False, False, False, str(tape.gradcheck(op, *inputs))
    except tape.GradientError as error:
        if len(error.report.findings) != 1 or not error.report.guilty:
            return False, False, False, str(error)
        (found,) = error.report.guilty
    has_inputs = not wrong or re.search(
        rf"is wrong for {wrong}(, and right|\.$)", found.message, re.M
    )
    is_placed = has_inputs and re.search(place, found.message)
    if not wrong and not place:  # there is nothing to place but the op
        is_placed = None
    return True, is_placed and True, bool(re.search(cause, found.cause)), found.message


def passes(name):
    op, inputs = RIGHT[name]
    try:
        return tape.gradcheck(op, *inputs).passed
    except tape.GradientError:
        return False


if __name__ == "__main__":
    verdicts = {name: verdict(name) for name in SLIPS}
    for name, (*marks, text) in verdicts.items():
        print(f"{name}: {[bool(mark) for mark in marks]}\n{text}\n")
    caught, placed, named = (sum(bool(one[k]) for one in verdicts.values()) for k in range(3))
    placeable = sum(bool(wrong or place) for _, _, wrong, place, _ in SLIPS.values())
    print(f"Of {len(SLIPS)} slips, {caught} are caught and {named} named.")
    print(f"Of the {placeable} that have a place within their op, {placed} are placed.")
    print(f"Of {len(RIGHT)} right functions, {sum(map(passes, RIGHT))} pass.")
