"""Right functions pass, however awkward they are for finite differences."""

import numpy as np
import pytest

import tape
from tape import Tensor, losses, nn
from tests.checking.custom import entrywise, failure

X = np.array([0.3, -1.2, 0.8, 2.0])
P = np.abs(X)
METHODS = pytest.mark.parametrize("max_entries", [2000, 0], ids=["entries", "directions"])

AWKWARD = {
    "tiny inputs": (lambda g, x: g.log(x), P * 1e-12),
    "huge inputs": (lambda g, x: g.sqrt(x) * x, P * 1e12),
    "tiny inputs beside a constant": (lambda g, x: g.tanh(x + 0.5), X * 1e-20),
    "inputs of all sizes": (lambda g, x: g.sum(g.log(x)), np.logspace(-30, 30, 13)),
    "reciprocals of all sizes": (lambda g, x: 1 / x, np.logspace(-20, 20, 9)),
    "tiny inputs beside a pole": (lambda g, x: g.sum(_log_square(g, x)) + 1e9, X * 1e-20),
    "huge outputs": (lambda g, x: 1e100 * g.tanh(x), X),
    "tiny outputs": (lambda g, x: 1e-200 * g.tanh(x), X),
    "outputs of all sizes": (lambda g, x: g.exp(x), np.linspace(-200, 200, 11)),
    "a sum of all sizes": (lambda g, x: g.sum(g.exp(x)), np.linspace(-30, 30, 11)),
    "a large offset": (lambda g, x: g.sum(x * x) + 1e9, X),
    "cancellation inside": (lambda g, x: (g.tanh(x) + 1e9) - 1e9, X),
    "an offset input": (lambda g, x: g.tanh(x - 1e7), X + 1e7),
    "steep": (lambda g, x: g.tanh(1e7 * (x - X)), X),
    "fine ripples": (lambda g, x: x + 1e-8 * entrywise("sin", np.sin, _cos)(g, 1e8 * x), X),
    "saturated": (lambda g, x: (g.tanh(x), g.sigmoid(x), g.gelu(x), g.softplus(x)), X * 17),
    "all saturated": (lambda g, x: g.gelu(x), np.array([-8.0, -9.0, -12.0])),
    "confident logits": (lambda g, x: g.softmax_cross_entropy(x, 0), np.array([30.0, 0, -5])),
    "certain logits": (lambda g, x: g.softmax_cross_entropy(x, 0), np.array([60.0, 0, -5])),
    "tiny probabilities": (lambda g, x: g.log(g.softmax(x)), X * 30),
    "near the edge": (lambda g, x: g.log(1 - x), 1 - P * 1e-7),
    "flat at zero": (lambda g, x: (x**2, x**3, g.relu(x) ** 2), np.zeros(3)),
    "a constant sum": (lambda g, x: 1e6 * g.sum(g.softmax(x)), X),
    "paths that cancel": (lambda g, x: x * 1e8 / 3 - x / 3 * 1e8, X),
    "all dead": (lambda g, x: g.relu(x), -P),
    "normalised constants": (lambda g, x: g.instance_norm(x), np.full(4, 7.0)),
    "the variance of equal values": (lambda g, x: g.var(x), np.full((2, 3), 3.8563)),
    "and of copies of one": (lambda g, x: g.var(g.index(x, [0] * 6)), np.array([3.8563])),
    "just off a kink": (lambda g, x: g.abs(x - 1), 1 + np.logspace(-14, -2, 13)),
    "on the edge": (lambda g, x: x**1.5, np.array([0.0, 1.0])),
    "a banned class": (lambda g, x: g.log_softmax(x), np.array([0.5, -np.inf, 1])),
    "NaN padding": (lambda g, x: g.where([1, 0, 1], x, 0) ** 2, np.array([0.5, np.nan, 1])),
    "a harmless cut": (lambda g, x: g.softmax(x - x.data.max()), X),
    "a harmless stop": (lambda g, x: g.softmax(x - g.stop_gradient(g.max(x))), X),
    "a mask from the values": (lambda g, x: g.where(x > 0, x * x, g.exp(x)), X),
    "a branch on the values": (lambda g, x: x * x if x.data[0] > 0 else g.exp(x), X),
    "a dead end that is NaN": (lambda g, x: (g.sqrt(x), g.tanh(x))[1], X),
    "float32 inside an op": (lambda g, x: g.tanh(_single(g, x)) * x, X),
    "the identity": (lambda g, x: x, X),
}
KINKED = {
    "relu": (lambda g, x: g.relu(x), [0.0, 1.0, -1.0]),
    "abs": (lambda g, x: g.abs(x), [0.0, 0.0]),
    "max": (lambda g, x: g.max(x), [4.0, 4.0, 1.0]),
    "maximum": (lambda g, x: g.maximum(x[0], x[1]), [2.0, 2.0]),
    "clip": (lambda g, x: g.clip(x, -1, 1), [-1.0, 1.0, 0.5]),
    "a jump": (lambda g, x: g.where(x > 0, x + 1, x), [0.0, 1.0]),
    "on a curve": (lambda g, x: g.exp(3 * x) + 0.01 * g.relu(x), [0.0, 1.0]),
    "both ways": (lambda g, x: g.relu(x * [1, -1, 2, -3]), 0.0),
}


def _cos(x, dy):
    return np.cos(x) * dy


_single = entrywise("sin32", lambda x: np.sin(x.astype(np.float32)), _cos)
_log_square = entrywise("log_square", lambda x: np.log(x * x), lambda x, dy: 2 / x * dy)


@METHODS
@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_function_passes(name, max_entries):
    assert tape.gradcheck(*AWKWARD[name], max_entries=max_entries).passed


@METHODS
@pytest.mark.parametrize("name", KINKED)
def test_a_kink_passes_and_is_reported(name, max_entries):
    report = tape.gradcheck(*KINKED[name], max_entries=max_entries)
    assert report.rows[0].status == "kink"
    assert "at a kink" in str(report)


def test_kinks_are_counted_and_their_op_is_named():
    report = tape.gradcheck(lambda g, x: g.relu(2 * x), [0.0, 1.0, 0.0, -1.0])
    assert report.rows[0].kinks == 2
    assert "relu (entry 1)" in str(report)


def test_the_edge_of_a_domain_is_checked_just_inside_it():
    assert tape.gradcheck(lambda g, x: x**1.5, [0.0, 1.0]).rows[0].status == "ok nearby"


def test_curvature_is_no_kink():
    assert tape.gradcheck(lambda g, x: 1e4 * x * x, np.zeros(3)).rows[0].status == "ok"


@METHODS
def test_a_relu_network_on_zeros_passes(max_entries):
    first, second = nn.Linear(3, 4, rng=0), nn.Linear(4, 2, rng=1)
    first.bias.data[:] = second.bias.data[:] = 0
    report = tape.gradcheck(
        lambda g, x: g.max(g.relu(second(g, g.relu(first(g, x))))),
        np.zeros((2, 3)),
        params=[first, second],
        max_entries=max_entries,
    )
    assert any(row.kinks for row in report.rows)


@pytest.mark.parametrize("steps", [40, 120])
def test_a_chaotic_recurrence_passes(steps):
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(30, 30))

    def run(g, h):
        for _ in range(steps):
            h = g.tanh(g.matmul(weight, h))
        return h

    report = tape.gradcheck(run, rng.normal(size=30), max_entries=0)
    assert f"and {2 * steps} ops in isolation" in str(report)


def test_dropout_and_noise_are_on_and_repeat():
    masks = set()

    def noisy(g, x):
        masks.add(g.dropout(np.ones(40), 0.5).data.tobytes())
        return g.gaussian_noise(g.dropout(x, 0.5), 0.3) ** 2 * g.random_uniform(4, x.dtype)

    assert tape.gradcheck(noisy, X.astype(np.float32)).passed
    (mask,) = masks
    assert set(np.frombuffer(mask)) == {0, 2}


def _softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "dtypes", ["ff", "df", "fd"], ids=["throughout", "in backward", "rounded and widened"]
)
def test_an_op_in_float32_passes_with_a_note_and_hides_no_bug(dtypes, seed):
    def forward(x):
        y = _softmax(x.astype(dtypes[0]))
        return y if dtypes[1] == "f" else y.astype(float), y.astype(dtypes[1])

    def op(factor):
        return tape.checking.numpy_op(
            forward, lambda dy, y: factor * y * (dy - (dy * y).sum(-1, keepdims=True))
        )

    x = np.random.default_rng(seed).normal(size=(3, 4))
    options = {"seed": seed, "max_entries": 2000 * (seed % 2)}
    assert "works in float32" in str(tape.gradcheck(op(1), x, **options))
    assert failure(op(1.05), x, **options).guilty


def test_a_float32_mask_does_not_loosen_the_check():
    mask = np.float32([2, 0, 2, 2])
    op = tape.checking.numpy_op(lambda x: (x * mask, mask), lambda dy, mask: 1.0001 * dy * mask)
    assert failure(op, X).guilty


def test_a_float32_model_passes():
    table, lstm, head = nn.Embedding(5, 3, rng=0), nn.LSTM(3, 3, rng=1), nn.Linear(3, 5, rng=2)
    ids = np.array([[0, 4], [4, 1], [2, 2]])

    def loss(g, ids):
        return losses.cross_entropy(g, head(g, lstm(g, table(g, ids))[0]), ids[::-1])

    assert tape.gradcheck(loss, ids, params=[table, lstm, head]).passed


def test_a_nudge_may_break_a_rule_on_values():
    def sums_to_one(p):
        if p.sum() != 1:
            raise ValueError("not a distribution")

    def entropy(g, p):
        g.check_values(sums_to_one, p)
        return -g.sum(g.xlogy(p, p))

    assert tape.gradcheck(entropy, [0.25, 0.75]).rows[0].status == "ok"
    with pytest.raises(ValueError, match="not a distribution"):
        tape.gradcheck(entropy, [0.25, 0.25])


def test_an_op_may_compute_its_result_with_other_ops():
    def softplus(g, x):
        (x,) = g.operands(x)
        y = g.log1p(g.exp(x))
        return g.record("mine", y.data, (x,), lambda dy: x.accumulate(dy / (1 + np.exp(-x.data))))

    assert tape.gradcheck(lambda g, x: softplus(g, g.tanh(x)) * x, X).passed


def test_an_op_may_skip_operands_and_use_up_its_buffers():
    def exp(g, x):
        slope = np.exp(x.data)

        def backward(dy):
            x.grad += np.multiply(slope, dy, out=slope)

        return g.record("mine", np.exp(x.data), (x,), backward)

    assert tape.gradcheck(lambda g, x: exp(g, exp(g, x * 0.1)) * x, X).passed


def test_a_closure_may_read_its_results_grad():
    def double(g, x):
        y = g.record("mine", 2 * x.data, (x,), lambda _: x.accumulate(2 * y.grad))
        return y

    assert tape.gradcheck(lambda g, x: g.tanh(double(g, x)), X).passed


def test_a_closure_may_run_a_graph_of_its_own():
    def recomputed(g, x):
        def backward(dy):
            inner, leaf = tape.Graph(), Tensor(x.data)
            inner.backward(inner.softmax(leaf), dy)
            x.accumulate(leaf.grad)

        return g.record("mine", tape.Graph(record=False).softmax(x.data).data, (x,), backward)

    assert tape.gradcheck(lambda g, x: recomputed(g, x * x) * x, X).passed


def test_a_leaf_made_inside_the_function_is_promoted():
    assert tape.gradcheck(lambda g, x: x * Tensor([1, 2, 3, 4]), X).passed


def test_an_approximate_rule_passes_under_a_wider_tolerance():
    rough = entrywise("sin", np.sin, lambda x, dy: np.round(np.cos(x), 4) * dy)
    with pytest.raises(tape.GradientError):
        tape.gradcheck(rough, X)
    assert tape.gradcheck(rough, X, rtol=1e-3).passed
    assert tape.gradcheck(rough, np.linspace(0, 9, 3000), atol=1e-4).passed
