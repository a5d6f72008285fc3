"""Code from a course is checked as it stands, and a slip in it is placed."""

import functools

import numpy as np
import pytest

import tape
from tape import Graph, Tensor
from tape.checking import loss_op, numpy_op
from tests.checking import courses
from tests.checking.custom import blamed, failure

rng = np.random.default_rng(0)
X, LABELS = rng.normal(size=(3, 4)), np.array([1, 3, 1])
GAMMA, BETA, W = rng.normal(size=4), rng.normal(size=4), rng.normal(size=(4, 5))
RNN = [rng.normal(size=shape) / 2 for shape in [(2, 5, 3), (2, 4), (3, 4), (4, 4), 4]]
TEXT = [0, 2, 1, 4, 2, 3], [2, 1, 4, 2, 3, 3], rng.normal(size=(4, 1))
LONG = [0, 1, 2] * 12, [1, 2, 0] * 12, np.zeros((4, 1))  # whose gradients exceed 5
batchnorm = numpy_op(courses.batchnorm, courses.batchnorm_backward)


def checked(report):
    assert report.passed
    return [row.name for row in report.rows]


def slipping(fn, slip, **settings):
    return functools.partial(fn, slip=slip, **settings)


def message(fn, *inputs):
    (finding,) = failure(fn, *inputs).guilty
    return finding.message


@pytest.fixture
def global_generator():
    state = np.random.get_state()
    yield
    np.random.set_state(state)


# Layers


@pytest.mark.parametrize("mode", ["train", "test"])
@pytest.mark.parametrize("running", [{}, {"running_mean": BETA, "running_var": GAMMA**2}])
def test_a_dict_of_settings_passes_through_and_is_left_as_it_was(mode, running):
    settings = {"eps": 1e-5, "mode": mode, **running}
    before = {key: np.copy(x) for key, x in settings.items()}
    report = tape.gradcheck(batchnorm, X, GAMMA, BETA, settings)
    assert checked(report) == ["x", "gamma", "beta"] and "settings.eps" in str(report)
    np.testing.assert_equal(settings, before)


def test_in_training_the_op_keeps_its_running_means_in_the_callers_dict():
    settings = {"mode": "train", "momentum": 0.5, "running_mean": np.zeros(4)}
    batchnorm(Graph(), Tensor(X), GAMMA, BETA, settings)
    np.testing.assert_allclose(settings["running_mean"], X.mean(0) / 2, rtol=1e-5)
    assert "running_var" in settings


def test_settings_keep_their_class():
    class Settings(dict):
        __getattr__ = dict.get

    op = numpy_op(lambda x, s: (s.gain * x, s), lambda dy, s: s.gain * dy)
    assert checked(tape.gradcheck(op, X, Settings(gain=2.0))) == ["x"]


@pytest.mark.usefixtures("global_generator")
def test_dropout_needs_only_its_seed():
    op = numpy_op(courses.dropout, courses.dropout_backward)
    assert checked(tape.gradcheck(op, X, {"p": 0.7, "seed": 3})) == ["x"]
    (finding,) = failure(op, X, {"p": 0.7}).findings
    assert finding.kind == "not deterministic" and "seed" in finding.message


def test_ids_may_come_first():
    op = numpy_op(courses.embedding, courses.embedding_backward)
    assert checked(tape.gradcheck(op, [[0, 2], [2, 2]], X)) == ["table"]


def test_several_results_may_stand_before_the_cache():
    op = numpy_op(courses.leaky_cell, courses.leaky_cell_backward)
    assert checked(tape.gradcheck(op, X, X + 1, -X, 0.9)) == ["x", "h", "c"]


def test_weights_may_come_in_a_dict():
    def backward(dy, cache):
        x, p = cache
        return dy @ p["W"].T, {"b": dy.sum(0), "W": x.T @ dy}

    op = numpy_op(lambda x, p: (x @ p["W"] + p["b"], (x, p)), backward)
    assert checked(tape.gradcheck(op, X, {"W": W, "b": W[0]})) == ["x", "p.W", "p.b"]


def test_a_gradient_that_was_left_at_none_is_missing():
    op = numpy_op(lambda x, b: (x + b, None), lambda dy, _: (dy, None))
    assert blamed(failure(op, GAMMA, BETA)) == [("<lambda>", "missing")]


@pytest.mark.parametrize(("factor", "verdict"), [(1, "are right"), (2, "wrong too.*2 times")])
def test_masking_dout_in_place_is_told_apart_from_the_values(factor, verdict):
    def backward(dout, x):
        dout[x <= 0] = 0
        return factor * dout

    relu = numpy_op(lambda x: (np.maximum(x, 0), x), backward, name="relu")
    with pytest.raises(tape.GradientError, match=rf"(?s)`dout`.*its argument.*{verdict}") as caught:
        tape.gradcheck(relu, X)
    assert blamed(caught.value.report) == [("relu", "overwrites")]
    assert [row.status for row in caught.value.report.rows] == ["ok" if factor == 1 else "WRONG"]


def test_numpy_code_may_insist_on_float32():
    def forward(x):
        assert x.dtype == np.float32
        return np.sin(x), x

    report = tape.gradcheck(numpy_op(forward, lambda dy, x: dy * np.cos(x)), X)
    assert "works in float32" in str(report)


# Floats as settings


def leaky(x, slope):
    return np.where(x > 0, x, slope * x), (x, slope)


def own_leaky(g, x, slope):
    slopes = np.where(x.data > 0, 1, slope)
    return g.record("leaky", slopes * x.data, (x,), lambda dy: x.accumulate(slopes * dy))


@pytest.mark.parametrize(
    "op",
    [
        numpy_op(leaky, lambda dy, cache: np.where(cache[0] > 0, dy, cache[1] * dy)),
        numpy_op(leaky, lambda dy, cache: (np.where(cache[0] > 0, dy, cache[1] * dy), None)),
        own_leaky,
        lambda g, x, slope: g.leaky_relu(x, slope),
        lambda g, x, slope: g.dropout(x, slope),
        lambda g, x, slope: x * float(slope),
    ],
)
def test_a_float_without_a_gradient_is_a_setting_and_is_listed(op):
    report = tape.gradcheck(op, X, 0.1)
    assert checked(report) == ["x"] and "gives no gradient for it: slope" in str(report)


def test_a_float_with_a_gradient_is_checked_beside_one_without():
    def op(gradient):
        return numpy_op(lambda x, a, eps: (a * x + eps, (x, a)), lambda dy, c: gradient(dy, *c))

    right = op(lambda dy, x, a: (a * dy, np.sum(x * dy)))
    assert checked(tape.gradcheck(right, X, 2.0, 1e-5)) == ["x", "a"]
    for gradient, kind in (
        (lambda dy, x, a: (a * dy, 0.0), "missing"),
        (lambda dy, x, a: (a * dy, x * dy), "shape"),
    ):
        assert blamed(failure(op(gradient), X, 2.0, 1e-5)) == [("<lambda>", kind)]


def test_a_pair_of_floats_may_be_a_setting_too():
    op = numpy_op(lambda x, ends: (x.clip(*ends), x == x.clip(*ends)), lambda dy, kept: dy * kept)
    assert checked(tape.gradcheck(op, X, (-0.5, 0.5))) == ["x"]


def test_a_setting_shelters_no_mistake():
    op = numpy_op(leaky, lambda dy, cache: dy * (cache[0] > 0))
    text = message(op, X, 0.1)
    assert "only where x < 0" in text and "in proportion to slope" in text


# Losses


@pytest.mark.parametrize("loss", [courses.softmax_loss, courses.hinge_loss])
def test_a_loss_with_its_gradient_passes(loss):
    assert checked(tape.gradcheck(loss_op(loss), X, LABELS)) == ["scores"]


def test_data_and_settings_of_a_loss_are_listed_as_not_checked():
    report = tape.gradcheck(loss_op(courses.classifier_loss), W, X, LABELS, 0.1)
    assert checked(report) == ["W"] and "gives no gradient for it: X and reg" in str(report)


def test_a_loss_trains_and_refuses_a_tensor_that_it_would_leave_without_a_gradient():
    op, g, w = loss_op(courses.classifier_loss), Graph(), Tensor(W, dtype=float)
    g.backward(g.mul(op(g, w, X, LABELS, 0.1), 3))
    np.testing.assert_allclose(w.grad, 3 * courses.classifier_loss(W, X, LABELS, 0.1)[1])
    with pytest.raises(TypeError, match="no gradient for X"):
        op(Graph(), w, Tensor(X), LABELS, 0.1)
    with pytest.raises(TypeError, match="no gradient for X"):
        tape.gradcheck(lambda g, w, x: op(g, w, g.tanh(x), LABELS, 0.1), W, X)


@pytest.mark.parametrize(
    ("fn", "inputs", "names"),
    [
        (lambda p: (p[0] @ p[1], [p[1], p[0]]), [[GAMMA, BETA]], ["p[0]", "p[1]"]),
        (
            lambda p, k: (k * p[0] @ p[1], (k * p[1], k * p[0])),
            [[GAMMA, BETA], 2],
            ["p[0]", "p[1]"],
        ),
        (lambda p: (p[0] @ p[1], p[1], p[0], "more"), [[GAMMA, BETA]], ["p[0]", "p[1]"]),
        (lambda a, b: (a @ b, (b, a)), [GAMMA, BETA], ["a", "b"]),
        (lambda a, k: (k * a.sum(), (k + 0 * a, float(a.sum()))), [GAMMA, 2.0], ["a", "k"]),
        (lambda p, b: (p["a"] @ b, ({"a": b}, p["a"])), [{"a": GAMMA}, BETA], ["p.a", "b"]),
        (lambda p, b: (p[0] @ b, ([b], p[0])), [[GAMMA], BETA], ["p[0]", "b"]),
        (lambda a, b: (a * b, (b, a)), [2.0, 3.0], ["a", "b"]),
    ],
)
def test_gradients_may_come_in_each_form(fn, inputs, names):
    assert checked(tape.gradcheck(loss_op(fn), *inputs)) == names


def test_a_loss_has_a_second_derivative():
    assert tape.gradcheck(loss_op(lambda x: (np.sum(x**3), 3 * x**2)), X, order=2).passed


@pytest.mark.parametrize(
    ("fn", "error", "words"),
    [
        (lambda p: p["a"].sum(), TypeError, "must return .loss, gradients"),
        (lambda p: (p["a"], p), TypeError, "the loss is one number"),
        (lambda p: (p["a"].sum(), {"da": p["a"]}), ValueError, "among 'a', unlike 'da'"),
        (
            lambda p: (p["a"].sum(), [p["a"]] * 3),
            ValueError,
            "a dict of 1 needs gradients in that form",
        ),
        (lambda p: (p["a"].sum(), {}), tape.GradientError, r"no gradient to its input \(p.a\)"),
        (lambda p: (p["a"].sum(), {"a": X}), tape.GradientError, r"a gradient of shape \(3, 4\)"),
    ],
)
def test_a_loss_of_another_form_is_explained(fn, error, words):
    with pytest.raises(error, match=words):
        tape.gradcheck(loss_op(fn), {"a": GAMMA})


def test_a_character_model_passes_with_its_weights_in_a_dict():
    report = tape.gradcheck(loss_op(courses.text_loss), courses.text_weights(), *TEXT)
    assert checked(report) == [f"weights.{name}" for name in "UWVc"]
    assert "clips" not in str(report)


@pytest.mark.parametrize("text", [TEXT, LONG])
def test_and_with_its_weights_in_globals_which_are_left_as_they_were(text):
    op = loss_op(courses.script_loss, weights={name: getattr(courses, name) for name in "UWVc"})
    report = tape.gradcheck(op, *text)
    assert checked(report) == list("UWVc")
    assert ("clips entries" in str(report) and "to ±5" in str(report)) == (text is LONG)
    for name, x in courses.text_weights().items():
        assert (getattr(courses, name) == x).all()


def test_globals_that_are_passed_as_an_input_get_a_hint():
    op = loss_op(lambda _: courses.script_loss(*TEXT))
    assert "weights=" in message(op, [courses.U, courses.W, courses.V, courses.c])
    with pytest.raises(TypeError, match="float arrays that fn reads"):
        loss_op(courses.script_loss, weights=[[0.5, 1.0]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("slip", [None, "no L2"])
def test_a_model_may_hold_its_own_weights(dtype, slip):
    params = {"W": W.astype(dtype)}

    def loss(X, y):
        value, dW = courses.classifier_loss(params["W"], X, y, 0.1, slip)
        return value, {"W": dW}

    if slip:
        assert "lacks the term 0.2·W" in message(loss_op(loss, weights=params), X, LABELS)
    else:
        assert checked(tape.gradcheck(loss_op(loss, weights=params), X, LABELS)) == ["W"]


def test_clipping_is_recognised_among_many_tiny_weights():
    weights = {name: x / 50 for name, x in courses.text_weights(30, 100).items()}
    report = tape.gradcheck(loss_op(courses.text_loss), weights, *LONG[:2], np.zeros((100, 1)))
    assert "3 of weights.c to ±5" in str(report)


@pytest.mark.parametrize("seed", range(4))
def test_so_is_an_entry_just_beyond_its_bound_in_float32(seed):
    w = np.float32([0.1, -0.2, 0.3, 0.51 * (-1) ** seed])
    op = loss_op(lambda: (np.sum(w * w), np.clip(2 * w, -1, 1)), weights=[w])
    assert "1 of weights[0] to ±1" in str(tape.gradcheck(op, seed=seed))


def test_a_gradient_that_is_scaled_to_a_length_fails_and_is_described():
    op = loss_op(lambda x: (np.sum(x * x), x / np.linalg.norm(x)))
    assert "times the truth here, and another multiple elsewhere" in message(op, X)


def test_a_loss_that_is_not_written_yet_is_noticed():
    assert "did not change" in str(tape.gradcheck(loss_op(lambda x: (0.0, 0 * x)), X))
    with pytest.raises(TypeError, match="the loss is one number"):
        tape.gradcheck(loss_op(lambda x: (None, None)), X)


@pytest.mark.parametrize("slip", ["h[t]", "not reversed"])
def test_clipping_shelters_no_mistake(slip):
    op = loss_op(slipping(courses.text_loss, slip, limit=0.5))
    assert "right for weights." in message(op, courses.text_weights(), *TEXT)


def test_a_gradient_that_is_merely_too_small_is_not_taken_for_a_clipped_one():
    assert failure(loss_op(slipping(courses.hinge_loss, "counted once")), X / 9, LABELS).guilty
    assert failure(loss_op(lambda x: (np.sum(x * x), np.sign(x))), 2 + X**2).guilty
    assert failure(
        loss_op(lambda x: (np.sum(x * x), 2 * x * np.where(x == x.max(), 0.99, 1))), X**2
    ).guilty


# Slips


def test_a_wrong_slope_is_given_as_a_formula():
    op = numpy_op(lambda x: (np.tanh(x),) * 2, lambda dy, y: dy * (1 - y) ** 2)
    assert "by 1 − 2·y + y², and the true slope is 1 − y²" in message(op, X)


def test_a_label_that_is_subtracted_in_every_row_is_placed():
    text = message(loss_op(slipping(courses.softmax_loss, "p[:, y]")), X, LABELS)
    assert "lacks the term 0.3333" in text and "3 entries of scores[:, [1, 3]]" in text
    assert "right with axis 0 of scores and y cut to length 1" in text


@pytest.mark.parametrize("width", [4, 200])
def test_a_forgotten_l2_term_is_named(width):
    data, weights = (np.random.default_rng(1).normal(size=s) / 4 for s in [(3, width), (width, 5)])
    text = message(loss_op(slipping(courses.classifier_loss, "no L2")), weights, data, LABELS, 0.1)
    assert "lacks the term 0.2·W" in text and "in proportion to reg" in text


@pytest.mark.parametrize(
    ("slip", "evidence"),
    [
        (None, []),
        ("h[t]", ["uses y[0, 0, :] where h0[0, :] belongs", "wrong for Wh, and right for x, h0"]),
        ("not reversed", ["Along axis 1 of x it sends dy to later time steps"]),
        ("no carry", ["Along axis 1 of x", "carried on to earlier steps is lost"]),
    ],
)
def test_a_slip_in_a_recurrent_layer_is_placed_in_time(slip, evidence):
    op = numpy_op(courses.rnn, slipping(courses.rnn_backward, slip))
    text = message(op, *RNN) if slip else tape.gradcheck(op, *RNN)
    assert text and all(piece in text for piece in evidence), text


@pytest.mark.parametrize(
    ("slip", "evidence"),
    [
        ("h[t]", ["uses results[2] where start belongs", "wrong for weights.W, and right"]),
        (
            "not reversed",
            ["for weights.U and weights.W, and", "inputs and targets cut to length 1"],
        ),
    ],
)
def test_and_so_is_one_behind_a_single_loss(slip, evidence):
    text = message(loss_op(slipping(courses.text_loss, slip)), courses.text_weights(), *TEXT)
    assert all(piece in text for piece in evidence), text


def test_a_forgotten_factor_is_traced_to_its_setting_or_input():
    op = numpy_op(lambda x, keep: (x / keep, None), lambda dy, _: dy)
    assert "a factor that goes with keep" in message(op, X, 0.8)

    def backward(dout, cache):
        return courses.batchnorm_backward(dout, (*cache[:2], 1, True))

    text = message(numpy_op(courses.batchnorm, backward), X, GAMMA, BETA, {"mode": "train"})
    assert "lacks the factor gamma" in text and "right when all of gamma is 1" in text


def test_a_slip_in_one_gate_is_placed_by_the_entries_of_its_weights():
    def gated(x, w):
        a, b = np.split(x @ w, 2, axis=1)
        return np.sin(a) * b, (x, w, a, b)

    def backward(dy, cache):
        x, w, a, b = cache
        dz = np.hstack([dy * np.cos(a) * b, dy * np.cos(a)])
        return dz @ w.T, x.T @ dz

    assert "wrong only at w[:, 2:4]" in message(numpy_op(gated, backward), X, W[:, :4])


def test_a_backward_that_raises_is_diagnosed_without_reading_the_error():
    def backward(dy, cache):
        x, w = cache
        if w.shape[0] != w.shape[1]:
            raise LookupError("non, non et non")
        return dy @ w, x.T @ dy

    (finding,) = failure(numpy_op(lambda x, w: (x @ w, (x, w)), backward), X, W).guilty
    assert finding.kind == "shape" and "A transpose is missing" in finding.cause
    assert finding.line == backward.__code__.co_firstlineno + 3
