"""Each op's formula in plain NumPy, with the op's own arguments and none of its code."""

import itertools
import math

import numpy as np

SEED = 7  # of the graph's generator, which the references for noise repeat
ALPHA, SCALE = 1.6732632423543772, 1.0507009873554805


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(x))


def selu(x):
    return SCALE * elu(x, ALPHA)


def relu(x):
    return np.maximum(x, 0)


def bipolar(f):
    def mirrored(x, **options):
        even = np.arange(x.shape[-1]) % 2 == 0
        return np.where(even, f(x, **options), -f(-x, **options))

    return mirrored


def logsumexp(x, axis=None, keepdims=False):
    return np.log(np.exp(x).sum(axis, keepdims=keepdims))


def log_softmax(x, axis=-1):
    return x - logsumexp(x, axis, keepdims=True)


def instance_norm(x, axis=-1, eps=1e-5, weight=1, bias=0):
    spread = np.sqrt(x.var(axis, keepdims=True) + eps)
    return (x - x.mean(axis, keepdims=True)) / spread * weight + bias


def split(x, parts=None, axis=-1, sizes=None):
    return tuple(np.split(x, parts or np.cumsum(sizes)[:-1], axis))


def one_hot(labels, classes, mask=True):
    return np.eye(classes)[np.where(mask, labels, 0)] * np.expand_dims(mask, -1)


def dot_product_attention(
    q, k, v, mask=None, causal=False, time_axis=0, bias=0, scale=None, offset=0
):
    q, k, v = (np.moveaxis(x, time_axis, -2) for x in (q, k, v))
    scale = scale or 1 / math.sqrt(q.shape[-1])
    weights = np.exp(np.einsum("...td,...sd->...ts", q, k) * scale + bias)
    weights = np.tril(weights, offset) if causal else weights
    weights = np.where(True if mask is None else mask, weights, 0)
    weights = weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return np.moveaxis(weights @ v, -2, time_axis)


def linear_scan(a, b, h=0):
    return np.array([h := gate * h + x for gate, x in zip(*np.broadcast_arrays(a, b), strict=True)])


def dropout(x, p, shared_axes=()):
    shape = x.sum(shared_axes, keepdims=True).shape
    return x * (np.random.default_rng(SEED).random(shape, np.float32) >= p) / (1 - p)


def gaussian_noise(x, std, mean=0.0):
    return x + mean + std * np.random.default_rng(SEED).standard_normal(x.shape)


def softmax_cross_entropy(logits, target, mask=True):
    if np.shape(target) != logits.shape:
        target = one_hot(target, logits.shape[-1], mask)
    return np.where(mask, -(target * log_softmax(logits)).sum(-1), 0)


def ctc(log_probs, targets, input_lengths, target_lengths, blank=0):
    """By trying every path."""
    if log_probs.ndim == 2:
        return ctc(log_probs[:, None], targets, [input_lengths], [target_lengths], blank)[0]
    rows = targets if targets.ndim == 2 else np.split(targets, np.cumsum(target_lengths))
    masses = np.zeros(len(input_lengths))
    for b, (T, size) in enumerate(zip(input_lengths, target_lengths, strict=True)):
        for path in itertools.product(range(log_probs.shape[2]), repeat=T):
            if [k for k, _ in itertools.groupby(path) if k != blank] == list(rows[b][:size]):
                masses[b] += np.exp(log_probs[range(T), b, path].sum())
    return -np.log(masses)


def conv1d(x, weight, bias=0, stride=1, dilation=1, padding="valid", groups=1):
    if groups > 1:
        pairs = zip(np.split(x, groups, -1), np.split(weight, groups), strict=True)
        return (
            np.concatenate([conv1d(*one, 0, stride, dilation, padding) for one in pairs], -1) + bias
        )
    if not isinstance(padding, str):
        x, padding = np.pad(x, [np.broadcast_to(padding, 2), *[(0, 0)] * (x.ndim - 1)]), "valid"
    T, reach = len(x), (weight.shape[2] - 1) * dilation
    steps = math.ceil((T - reach if padding == "valid" else T) / stride)
    missing = max((steps - 1) * stride + reach + 1 - T, 0)
    before = {"valid": 0, "causal": reach, "same": missing // 2}[padding]
    y = np.zeros((steps, *x.shape[1:-1], len(weight)))
    for t, k in np.ndindex(steps, weight.shape[2]):
        source = t * stride + k * dilation - before
        y[t] += (x[source] if 0 <= source < T else np.zeros(x.shape[1:])) @ weight[:, :, k].T
    return y + bias


def _rnn_step(p, q, h, nonlinearity="tanh"):
    return ((np.tanh if nonlinearity == "tanh" else relu)(p + q),)


def _gru_step(p, q, h):
    (pr, pz, pn), (qr, qz, qn) = np.split(p, 3), np.split(q, 3)
    r, z = sigmoid(pr + qr), sigmoid(pz + qz)
    return ((1 - z) * np.tanh(pn + r * qn) + z * h,)


def _lstm_step(p, q, h, c):
    i, f, u, o = np.split(p + q, 4)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(u)
    return sigmoid(o) * np.tanh(c), c


def recurrent(step, states):
    """A layer that takes one example and one step at a time. It returns y, h and any c."""

    def layer(
        x, weight_ih, weight_hh, bias_ih=None, bias_hh=None, state=None,
        lengths=None, reverse=False, table=None, **options,
    ):  # fmt: skip
        x = x if table is None else table[x]
        (T, *batch), H = x.shape[:-1], weight_hh.shape[1]
        bias_ih, bias_hh = (0 if bias is None else bias for bias in (bias_ih, bias_hh))
        y, last = np.zeros((T, *batch, H)), np.zeros((states, *batch, H))
        last[...] = 0 if state is None else state
        for b in np.ndindex(*batch):
            times = range(T if lengths is None else np.asarray(lengths)[b])
            now = last[(slice(None), *b)]
            for t in reversed(times) if reverse else times:
                p, q = weight_ih @ x[t][b] + bias_ih, weight_hh @ now[0] + bias_hh
                now[...] = step(p, q, *now, **options)
                y[(t, *b)] = now[0]
        return y, *last

    return layer


def put(x, key, values):
    y = x.copy()
    y[key] = values
    return y


REFERENCES = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "power": np.power,
    "exp": np.exp,
    "expm1": np.expm1,
    "sin": np.sin,
    "cos": np.cos,
    "erf": np.vectorize(math.erf, [float]),
    "cumsum": np.cumsum,
    "logcumsumexp": lambda x, axis: np.log(np.exp(x).cumsum(axis)),
    "linear_scan": linear_scan,
    "log_sigmoid": lambda x: np.log(sigmoid(x)),
    "silu": lambda x: x * sigmoid(x),
    "pad": lambda x, widths, value=0, **mode: np.pad(
        x, widths, **mode or {"constant_values": value}
    ),
    "lgamma": np.vectorize(math.lgamma, [float]),
    "norm": lambda x, axis=None, keepdims=False: np.sqrt(np.sum(x * x, axis, keepdims=keepdims)),
    **{op: getattr(np, op) for op in ("std", "prod", "cumprod", "roll", "sort")},
    **{op: getattr(np, op) for op in ("logaddexp", "min", "var", "einsum", "take_along_axis")},
    **{op: getattr(np, op) for op in ("expand_dims", "squeeze", "swapaxes", "flip")},
    "put": put,
    "log": np.log,
    "log1p": np.log1p,
    "xlogy": lambda a, b: a * np.log(b),
    "sqrt": np.sqrt,
    "abs": np.abs,
    "clip": lambda x, low=None, high=None: np.clip(x, low, high),
    "maximum": np.maximum,
    "minimum": np.minimum,
    "where": np.where,
    "stop_gradient": np.copy,
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "relu": relu,
    "leaky_relu": lambda x, negative_slope=0.01: np.where(x > 0, x, negative_slope * x),
    "elu": elu,
    "selu": selu,
    "softplus": lambda x: np.log1p(np.exp(x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, [float])(x / math.sqrt(2))) / 2,
    "bipolar_relu": bipolar(relu),
    "bipolar_elu": bipolar(elu),
    "bipolar_selu": bipolar(selu),
    "matmul": np.matmul,
    "linear": lambda x, weight, bias=0: x @ weight.T + bias,
    "vdot": np.vdot,
    "sum": np.sum,
    "mean": np.mean,
    "max": np.max,
    "logsumexp": logsumexp,
    "softmax": lambda x, axis=-1: np.exp(log_softmax(x, axis)),
    "log_softmax": log_softmax,
    "instance_norm": instance_norm,
    "reshape": np.reshape,
    "transpose": np.transpose,
    "broadcast_to": np.broadcast_to,
    "concat": lambda xs, axis=-1: np.concatenate(xs, axis),
    "stack": np.stack,
    "split": split,
    "index": lambda x, key: x[key],
    "lookup": lambda table, ids: table[ids],
    "one_hot": one_hot,
    "maxout": lambda xs: np.max(xs, axis=0),
    "attention": lambda values, weights: np.einsum("s...d,s...->...d", values, weights),
    "dot_product_attention": dot_product_attention,
    "dropout": dropout,
    "gaussian_noise": gaussian_noise,
    "random_uniform": lambda shape: np.random.default_rng(SEED).random(shape, np.float32),
    "random_normal": lambda shape: np.random.default_rng(SEED).standard_normal(shape),
    "softmax_cross_entropy": softmax_cross_entropy,
    "ctc": ctc,
    "conv1d": conv1d,
    "rnn": recurrent(_rnn_step, states=1),
    "gru": recurrent(_gru_step, states=1),
    "lstm": recurrent(_lstm_step, states=2),
}
