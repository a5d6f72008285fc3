"""The seeded weights and data of a workload, which every contender starts from."""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks import trees
from benchmarks.workloads import GATES, SCAN_STATE, SENTIMENTS, Workload

Array = NDArray[Any]
Weights = dict[str, Array]  # in PyTorch's shapes and gate order
Step = Callable[[Any], float]  # does the work for one batch, and returns its summed loss


class Problem(NamedTuple):
    weights: Weights
    batches: list[Any]  # (ids, targets), each (T, B), and any lengths; B trees; or numbers to draw
    words: float  # tokens in a mean step
    stride: int = 1  # steps that are timed together, where batches differ in size


def make(w: Workload) -> Problem:
    rng = np.random.default_rng(0)
    if w.kind == "ctc":
        return Problem({}, [_transcripts(w, rng) for _ in range(8)], w.T * w.B)
    if w.derivative or w.kind == "long":
        weights = _weights(w, w.V, _sequence_shapes(w), rng)
        weights["hh0"] *= 2 if w.derivative else 1  # so that the first state still matters
        shapes = (w.B, w.T, w.E), (w.H,), (w.H, w.H)  # inputs, a first state and a direction
        drawn = [[rng.standard_normal(one, np.float32) for one in shapes] for _ in range(3)]
        return Problem(weights, [(xs[0] if w.B == 1 else xs, *rest) for xs, *rest in drawn], w.T)
    if w.kind == "tree":
        forest, V = trees.load(w)
        shapes = {"leaf": (3 * w.H, w.E), "join": (5 * w.H, 2 * w.H), "out": (SENTIMENTS, w.H)}
        biases = {f"{name}_bias": shape[:1] for name, shape in shapes.items()}
        count = len(forest) // w.B
        words = sum(len(tree.words) for tree in forest) / count
        weights = _weights(w, V, shapes | biases, rng)
        # As in training, trees meet others in each pass, so that no step's graph soon repeats.
        orders = [rng.permutation(len(forest)) for _ in range(1 if w.B == 1 else 8)]
        batches: list[Any] = [
            [forest[at] for at in order[i::count]] for order in orders for i in range(count)
        ]
        return Problem(weights, batches, words, count)

    weights = _weights(w, w.V, _sequence_shapes(w), rng)
    if w.saturated:  # gates, gradients and moments then reach down through the denormal numbers
        for layer in range(w.layers):
            weights[f"bias{layer}"] *= 100 * w.H**0.5
    if w.cell == "norm":
        for name in "gain_x", "gain_h", "gain_c":
            weights[name] += 1
    for name in weights:
        weights[name] += name.startswith("norm")
    if w.kind == "sample":
        return Problem(weights, rng.random(1000).tolist(), 1)
    count = max(3, 100_000 // (w.T * w.B))  # too many to learn by heart in a run
    frequency = 1 / np.arange(1, w.V + 1)  # uneven, as in text, so that updates move the loss
    texts = rng.choice(w.V, (count, w.T + 1, w.B), p=frequency / frequency.sum())
    if w.kind == "padded":  # one example fills T, and the rest 4% to 14% of it
        lengths = np.append(w.T, np.linspace(0.04 * w.T, 0.14 * w.T, w.B - 1).round().clip(1))
        # The targets are another text's, since the second direction reads the next token.
        pairs = zip(texts[:, 1:], np.roll(texts[:, 1:], 1, 0), strict=True)
        batches = [(*pair, rng.permutation(lengths.astype(int))) for pair in pairs]
        return Problem(weights, batches, float(lengths.sum()))
    return Problem(weights, [(text[:-1], text[1:]) for text in texts], w.T * w.B)


def draw(probabilities: Array, uniform: float) -> tuple[int, float]:
    """A character and its probability. Every contender draws with this."""
    drawn = int(probabilities.cumsum()[:-1].searchsorted(uniform))
    return drawn, float(probabilities[drawn])


def summary(result: Array) -> float:
    """A number that depends on all parts of a derivative, and is quick to find."""
    some = result.reshape(-1)[:: 1 + 2 * (result.size // 500)]
    return float(some @ some)


def _transcripts(w: Workload, rng: np.random.Generator) -> tuple[Array, ...]:
    """Logits, padded targets of T/6 to T/3 labels, and the lengths of both."""
    logits = rng.standard_normal((w.T, w.B, w.V), np.float32)
    targets = rng.integers(1, w.V, (w.B, w.T // 3))
    return logits, targets, np.full(w.B, w.T), rng.integers(w.T // 6, w.T // 3 + 1, w.B)


def _sequence_shapes(w: Workload) -> dict[str, tuple[int, ...]]:
    width, top = GATES[w.cell] * w.H, len(w.directions) * w.H
    shapes: dict[str, tuple[int, ...]] = {"out": (w.V, top), "out_bias": (w.V,)}
    H = w.H
    if w.kind == "scan":
        state = dict.fromkeys(["write", "read"], (SCAN_STATE, H))
        return shapes | state | {"step": (H, H), "decay": (H, SCAN_STATE)}
    if w.kind == "transformer":
        block = {"qkv": (3 * H, H), "mix": (H, H), "up": (4 * H, H), "down": (H, 4 * H)}
        for name, shape in (block | {"norm_a": (H,), "norm_b": (H,)}).items():
            for layer in range(w.layers):
                bias = f"bias_{name}{layer}"
                shapes |= {f"{name}{layer}": shape, bias: shape[:1]}
        return shapes | {"position": (w.T, 1, H)}
    for layer, suffix in product(range(w.depth), w.directions):
        shapes[f"ih{layer}{suffix}"] = width, top if layer else w.E
        shapes[f"hh{layer}{suffix}"] = width, w.H
        shapes[f"bias{layer}{suffix}"] = (width,)
    if w.cell == "norm":
        shapes |= {"gain_x": (width,), "gain_h": (width,), "gain_c": (w.H,), "bias_c": (w.H,)}
    if w.cell == "mlstm":
        shapes |= {"mx": (w.H, w.E), "mh": (w.H, w.H)}
    return shapes


def _weights(w: Workload, V: int, shapes: dict[str, Any], rng: np.random.Generator) -> Weights:
    weights = {"table": rng.standard_normal((V, w.E), np.float32)}
    for name, shape in shapes.items():
        weights[name] = (2 * rng.random(shape, np.float32) - 1) * np.float32(w.H**-0.5)
    return weights


def layer_state(w: Workload, weights: Weights) -> Weights:
    """The state dict of a fused layer. DyNet's has one bias, so bias_hh is 0 and stays frozen."""
    state = {}
    for layer in [f"{number}{suffix}" for number in range(w.depth) for suffix in w.directions]:
        state[f"weight_ih_l{layer}"] = weights[f"ih{layer}"]
        state[f"weight_hh_l{layer}"] = weights[f"hh{layer}"]
        state[f"bias_ih_l{layer}"] = weights[f"bias{layer}"]
        state[f"bias_hh_l{layer}"] = np.zeros_like(weights[f"bias{layer}"])
    return state


def by_gate(weights: Weights) -> Weights:
    """One LSTM layer with a W, a U and a b for each of the gates i, f, u and o."""
    parts = {name: weights[name] for name in ("table", "out", "out_bias")}
    for letter, name in ("W", "ih0"), ("U", "hh0"), ("b", "bias0"):
        for gate, part in zip("ifuo", np.split(weights[name], 4), strict=True):
            parts[letter + gate] = part
    return parts
