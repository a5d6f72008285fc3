"""Every loss, with its terms in plain NumPy and a way to draw inputs from its domain."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tape import Graph, Tensor, losses


def real(rng, shape):
    return rng.normal(size=shape)


def positive(rng, shape):
    return rng.uniform(0.2, 3, shape)


def probability(rng, shape):
    return rng.uniform(0.05, 0.95, shape)


def sign(rng, shape):
    return rng.choice([-1.0, 1.0], shape)


def label(rng, shape):
    return rng.integers(shape[-1], size=shape[:-1])


def log_softmax(z):
    return z - np.log(np.exp(z).sum(-1, keepdims=True))


def one_hot(labels, like):
    return np.eye(like.shape[-1])[labels]


def norm(x):
    return np.linalg.norm(x, axis=-1, keepdims=True)


def coin(p, y):
    return -y * np.log(p) - (1 - y) * np.log(1 - p)


class Case(NamedTuple):
    name: str
    entries: Callable  # each output's share of the loss, from prediction a and target y
    default: str = "mean"
    draw_prediction: Callable = real
    draw_target: Callable = real
    options: tuple = ()

    @property
    def per_example(self):
        return self.name in ("cross_entropy", "cosine_proximity")

    def draw(self, shape, seed=0):
        rng = np.random.default_rng(seed)
        return self.draw_prediction(rng, shape), self.draw_target(rng, shape)

    def __call__(self, g, a, y, **options):
        return getattr(losses, self.name)(g, a, y, **dict(self.options), **options)

    def __str__(self):
        options = [f"{key}={value}" for key, value in self.options]
        return "-".join([self.name, self.draw_target.__name__, *options])


LOGITS, PROBABILITIES = ("from_logits", True), ("from_logits", False)
SMOOTHED = ("label_smoothing", 0.2)

# fmt: off
CASES = [
    Case("mse", lambda a, y: (a - y) ** 2),
    Case("l2", lambda a, y: (a - y) ** 2, "batchmean"),
    Case("mae", lambda a, y: abs(a - y)),
    Case("l1", lambda a, y: abs(a - y), "batchmean"),
    Case("msle", lambda a, y: np.log((1 + a) / (1 + y)) ** 2, "mean", positive, positive),
    Case("mape", lambda a, y: 100 * abs((y - a) / y)),
    Case("huber", lambda a, y: np.where((e := abs(a - y)) < 0.8, e**2 / 2, 0.8 * (e - 0.4)),
         options=(("delta", 0.8),)),
    Case("quantile", lambda a, y: np.maximum(0.9 * (y - a), 0.1 * (a - y)), options=(("q", 0.9),)),
    Case("gaussian_nll", lambda a, y: (np.log(3) + (a - y) ** 2 / 3) / 2,
         options=(("variance", 3),)),
    Case("poisson", lambda a, y: a - y * np.log(a), "mean", positive, positive),
    Case("kl_divergence", lambda a, y: y * np.log(y / a), "batchmean", probability, probability),
    Case("gaussian_kl", lambda m, v: (m**2 + np.exp(v) - 1 - v) / 2, "batchmean"),
    Case("hinge", lambda a, y: np.maximum(0, 1 - y * a), "mean", real, sign),
    Case("squared_hinge", lambda a, y: np.maximum(0, 1 - y * a) ** 2, "mean", real, sign),
    Case("wasserstein", lambda a, y: y * a),
    Case("cosine_proximity", lambda a, y: -y * a / norm(y) / norm(a)),
    Case("binary_cross_entropy", lambda z, y: np.logaddexp(0, z) - y * z,
         "mean", real, probability, (LOGITS,)),
    Case("binary_cross_entropy", coin, "mean", probability, probability, (PROBABILITIES,)),
    Case("binary_cross_entropy", lambda p, y: coin(p, 0.8 * y + 0.1),
         "mean", probability, probability, (PROBABILITIES, SMOOTHED)),
    Case("cross_entropy", lambda z, y: -y * log_softmax(z), "mean", real, positive),
    Case("cross_entropy", lambda z, y: -one_hot(y, z) * log_softmax(z), "mean", real, label),
    Case("cross_entropy", lambda z, y: -(0.8 * one_hot(y, z) + 0.2 / z.shape[-1]) * log_softmax(z),
         "mean", real, label, (SMOOTHED,)),
    Case("cross_entropy", lambda p, y: -y * np.log(p),
         "mean", probability, probability, (PROBABILITIES,)),
    Case("cross_entropy", lambda p, y: -one_hot(y, p) * np.log(p),
         "mean", probability, label, (PROBABILITIES,)),
]
# fmt: on


def value_and_gradient(loss, prediction, target, dtype=float, **options):
    """A loss's value, and the gradient of its sum for the prediction."""
    g, a = Graph(), Tensor(prediction, dtype=dtype)
    value = loss(g, a, target, **options)
    g.backward(value, np.ones(value.shape))
    return value.data, a.grad
