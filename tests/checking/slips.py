"""Sixty wrong ops, written one by one, in the way beginners slip, each with its true cause.

`python -m tests.checking.slips` prints the verdicts.
"""

import re

import numpy as np

import tape
from tape.checking import numpy_op

rng = np.random.default_rng(0)
V, U = np.array([0.3, -1.2, 0.8, 2.0]), np.array([1.5, 0.4, -0.7, 0.9])
WIDE, SQUARE, OTHER = rng.normal(size=(2, 4)), rng.normal(size=(4, 4)), rng.normal(size=(4, 4))
SLIPS = {}  # by the op's name: the op, its inputs, and a pattern for the true cause


def slip(cause, *inputs):
    def note(op):
        SLIPS[op.__name__] = op, inputs, cause
        return op

    return note


def unary(g, name, x, y, gradient):
    return g.record(name, y, (x,), lambda dy: x.accumulate(gradient(dy)))


def binary(g, name, a, b, y, gradients):
    def backward(dy):
        da, db = gradients(dy)
        a.accumulate(da)
        b.accumulate(db)

    return g.record(name, y, (a, b), backward)


# Shapes and axes


@slip("[Ss]um over .*broadcast", WIDE, V)
def bias_not_summed(g, x, b):
    return binary(g, "bias_not_summed", x, b, x.data + b.data, lambda dy: (dy, dy))


@slip("only one of .*sum over .*broadcast", WIDE, V)
def bias_from_first_row(g, x, b):
    return binary(g, "bias_from_first_row", x, b, x.data + b.data, lambda dy: (dy, dy[0]))


@slip("mean where a sum", WIDE, V)
def bias_averaged(g, x, b):
    return binary(g, "bias_averaged", x, b, x.data + b.data, lambda dy: (dy, dy.mean(0)))


@slip("wrong axis", SQUARE, V)
def bias_summed_across(g, x, b):
    return binary(g, "bias_summed_across", x, b, x.data + b.data, lambda dy: (dy, dy.sum(1)))


@slip("transposed", WIDE, V)
def outer_reversed(g, w, x):
    y = w.data @ x.data
    return binary(g, "outer_reversed", w, x, y, lambda dy: (np.outer(x.data, dy), dy @ w.data))


@slip("transposed", SQUARE, V)
def square_outer_reversed(g, w, x):
    def gradients(dy):
        return np.outer(x.data, dy), w.data.T @ dy

    return binary(g, "square_outer_reversed", w, x, w.data @ x.data, gradients)


@slip("transpose is missing", OTHER, SQUARE)
def matmul_untransposed(g, a, b):
    def gradients(dy):
        return dy @ b.data, a.data.T @ dy

    return binary(g, "matmul_untransposed", a, b, a.data @ b.data, gradients)


@slip("transpose is missing", WIDE, V)
def matvec_untransposed(g, w, x):
    def gradients(dy):
        return np.outer(dy, x.data), w.data @ dy

    return binary(g, "matvec_untransposed", w, x, w.data @ x.data, gradients)


@slip("wrong places", WIDE)
def transpose_by_reshape(g, x):
    return unary(g, "transpose_by_reshape", x, x.data.T.copy(), lambda dy: dy.reshape(x.shape))


@slip("spread", WIDE)
def sum_not_spread(g, x):
    return unary(g, "sum_not_spread", x, x.data.sum(0), lambda dy: dy)


@slip("divide by 8", WIDE)
def mean_not_divided(g, x):
    return unary(g, "mean_not_divided", x, x.data.mean(), lambda dy: np.full(x.shape, dy))


@slip("same way as the forward", V)
def cumsum_forwards(g, x):
    return unary(g, "cumsum_forwards", x, np.cumsum(x.data), np.cumsum)


@slip("picked more than once", SQUARE)
def rows_assigned(g, table):
    def gradient(dy):
        dx = np.zeros(table.shape)
        dx[[1, 3, 1]] += dy
        return dx

    return unary(g, "rows_assigned", table, table.data[[1, 3, 1]], gradient)


# Calculus


@slip("cross terms", V)
def softmax_diagonal(g, x):
    y = np.exp(x.data) / np.exp(x.data).sum()
    return unary(g, "softmax_diagonal", x, y, lambda dy: y * (1 - y) * dy)


@slip("cross terms", WIDE)
def norm_with_fixed_statistics(g, x):
    mean, std = x.data.mean(1, keepdims=True), x.data.std(1, keepdims=True)
    return unary(g, "norm_with_fixed_statistics", x, (x.data - mean) / std, lambda dy: dy / std)


@slip("by x − x², and the true slope is y − y²", V)
def sigmoid_of_input(g, x):
    y = 1 / (1 + np.exp(-x.data))
    return unary(g, "sigmoid_of_input", x, y, lambda dy: x.data * (1 - x.data) * dy)


@slip("result where the input belongs", V)
def tanh_twice(g, x):
    y = np.tanh(x.data)
    return unary(g, "tanh_twice", x, y, lambda dy: (1 - np.tanh(y) ** 2) * dy)


@slip("product rule", V)
def swish_one_term(g, x):
    s = 1 / (1 + np.exp(-x.data))
    return unary(g, "swish_one_term", x, x.data * s, lambda dy: s * dy)


@slip("by 3·y, and the true slope is 3·x²", V)
def cube_power_kept(g, x):
    return unary(g, "cube_power_kept", x, x.data**3, lambda dy: 3 * x.data**3 * dy)


@slip("belongs to its input", V, U)
def product_swapped(g, a, b):
    return binary(
        g, "product_swapped", a, b, a.data * b.data, lambda dy: (a.data * dy, b.data * dy)
    )


@slip("wrong sign", V, U)
def quotient_without_minus(g, a, b):
    def gradients(dy):
        return dy / b.data, dy * a.data / b.data**2

    return binary(g, "quotient_without_minus", a, b, a.data / b.data, gradients)


@slip("ignores dy", V)
def loss_without_dy(g, x):
    return unary(g, "loss_without_dy", x, np.sum((x.data - U) ** 2), lambda dy: 2 * (x.data - U))


# Masks


@slip("mask is missing", V)
def clip_unmasked(g, x):
    return unary(g, "clip_unmasked", x, np.clip(x.data, -1, 1), lambda dy: dy)


@slip("not linear in dy", V)
def relu_of_dy(g, x):
    return unary(g, "relu_of_dy", x, np.maximum(x.data, 0), lambda dy: dy * (dy > 0))


@slip(r"by 1 − \(x > 0\), and the true slope is \(x > 0\)", V)
def relu_inverted(g, x):
    return unary(g, "relu_inverted", x, np.maximum(x.data, 0), lambda dy: dy * (x.data < 0))


@slip("random numbers again", SQUARE)
def dropout_drawn_again(g, x):
    def mask():
        return 2.0 * (g.rng.random(x.shape) < 0.5)

    return unary(g, "dropout_drawn_again", x, x.data * mask(), lambda dy: dy * mask())


# Python and the tape


@slip("leaves w out", V, U)
def weight_unlisted(g, x, w):
    def backward(dy):
        x.accumulate(w.data * dy)
        w.accumulate(x.data * dy)

    return g.record("weight_unlisted", x.data * w.data, (x,), backward)


@slip("changes `dy`", V)
def relu_in_place(g, x):
    def backward(dy):
        dy[x.data < 0] = 0
        x.accumulate(dy)

    return g.record("relu_in_place", np.maximum(x.data, 0), (x,), backward)


@slip("`x` was bound again", V)
def result_named_x(g, x):
    def backward(dy):
        x.accumulate(2 * x.data * dy)

    x = g.record("result_named_x", x.data**2, (x,), backward)
    return x


@slip("`k` was bound again", V)
def scales_in_a_loop(g, x):
    ys = []
    for k in (2.0, 3.0):
        y = g.record("scales_in_a_loop", k * x.data, (x,), lambda dy: x.accumulate(k * dy))  # noqa: B023
        ys.append(y)
    return ys


# Pairs of NumPy functions, in which backward is given dy and the inputs


def pair(name, cause, forward, backward, *inputs):
    op = numpy_op(lambda *xs: (forward(*xs), xs), lambda dy, xs: backward(dy, *xs), name=name)
    SLIPS[name] = op, inputs, cause


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def surprise(x):
    return -np.log(softmax(x)[HOT == 1])


def mse(x):
    return np.mean((x - U) ** 2)


def centred(x):
    return x - x.mean(-1, keepdims=True)


HOT, POSITIVE = np.eye(4)[[3, 1]], np.abs(V)
# fmt: off
pair("batch_not_divided", "divide by 2",
     lambda x: surprise(x).mean(), lambda dy, x: dy * (softmax(x) - HOT), WIDE)
pair("label_not_subtracted", r"(?s)term too many: 1\..*only at 2 entries.*\[0, 3\] and \[1, 1\]",
     lambda x: surprise(x).sum(), lambda dy, x: dy * softmax(x), WIDE)
pair("target_minus_guess", "wrong sign", mse, lambda dy, x: dy * (U - x) / 2, V)
pair("mse_without_two", "0.5 times", mse, lambda dy, x: dy * (x - U) / 4, V)
pair("sqrt_without_half", ": 2 times", np.sqrt, lambda dy, x: dy / np.sqrt(x), POSITIVE)
pair("log_times_x", "by x, and the true slope is 1/x",
     np.log, lambda dy, x: dy * x, POSITIVE)
pair("bell_outer_only", "by y, and the true slope is −2·x·y",
     lambda x: np.exp(-x * x), lambda dy, x: dy * np.exp(-x * x), V)
pair("chirp_outer_only", "lacks the factor 2·x",
     lambda x: np.sin(x * x), lambda dy, x: dy * np.cos(x * x), V)
pair("cos_without_minus", "wrong sign", np.cos, lambda dy, x: dy * np.sin(x), V)
pair("tanh_not_squared", "by 1 − y, and the true slope is 1 − y²",
     np.tanh, lambda dy, x: dy * (1 - np.tanh(x)), V)
pair("abs_without_sign", "by 1, and the true slope is sign", np.abs, lambda dy, x: dy, V)
pair("leak_forgotten", "gives 0 for derivatives",
     lambda x: np.maximum(x, 0.1 * x), lambda dy, x: dy * (x > 0), V)
pair("values_as_mask", r"by y, and the true slope is \(x > 0\)",
     lambda x: np.maximum(x, 0), lambda dy, x: dy * np.maximum(x, 0), V)
pair("slope_added", "not linear in dy", np.sin, lambda dy, x: dy + np.cos(x), V)
pair("max_to_all", "mask is missing",
     lambda x: x.max(1), lambda dy, x: dy[:, None] * np.ones(4), WIDE)
pair("maximum_to_the_loser", "belongs to its input",
     np.maximum, lambda dy, a, b: (dy * (a < b), dy * (a > b)), V, U)
pair("pool_not_divided", "divide by 2",
     lambda x: x.reshape(2, 2).mean(1), lambda dy, x: np.repeat(dy, 2), V)
pair("tile_for_repeat", "wrong places",
     lambda x: x.reshape(2, 2).sum(1), lambda dy, x: np.tile(dy, 2), V)
pair("halves_exchanged", "belongs to its input",
     lambda a, b: np.r_[a, b], lambda dy, a, b: (dy[4:], dy[:4]), V, U)
pair("slice_off_by_one", "wrong places", lambda x: x[1:], lambda dy, x: np.r_[dy, 0], V)
pair("filter_not_flipped", "wrong places",
     lambda x: np.convolve(x, [1, 2], "valid"), lambda dy, x: np.convolve(dy, [1, 2]), V)
pair("softmax_over_the_batch", "sum on the wrong axes",
     softmax, lambda dy, x: softmax(x) * (dy - (dy * softmax(x)).sum()), WIDE)
pair("variance_held_constant", "path through a statistic",
     lambda x: centred(x) / x.std(-1, keepdims=True),
     lambda dy, x: centred(dy) / x.std(-1, keepdims=True), WIDE)
pair("skip_forgotten", "lacks the term 1",
     lambda x: x + np.tanh(x), lambda dy, x: dy * (1 - np.tanh(x) ** 2), V)
pair("one_side_of_a_form", "product rule",
     lambda x: x @ SQUARE @ x, lambda dy, x: dy * (SQUARE @ x), V)
pair("star_for_at", "multiplies dy by x1, entry by entry",
     np.matmul, lambda dy, a, b: (dy * b, a.T @ dy), OTHER, SQUARE)
pair("norm_not_divided", "factor too many: y", np.linalg.norm, lambda dy, x: dy * x, V)
pair("gain_summed_whole", "sum on the wrong axes",
     np.multiply, lambda dy, x, w: (dy * w, np.full(4, (dy * x).sum())), WIDE, V)
pair("dropout_not_scaled", "0.5 times",
     lambda x: x * [2, 0, 2, 2], lambda dy, x: dy * [1, 0, 1, 1], V)
pair("returned_in_reverse", "gradients in the wrong order",
     np.matmul, lambda dy, x, w: (x.T @ dy, dy @ w.T), WIDE, SQUARE[:, :3])
# fmt: on


def verdict(name):
    """Whether that op alone is blamed, whether the cause is the true one, and what was said."""
    op, inputs, cause = SLIPS[name]
    try:
        return False, False, str(tape.gradcheck(op, *inputs))
    except tape.GradientError as error:
        guilty = error.report.guilty
        is_named = {one.op for one in guilty} == {name}
        return is_named, is_named and bool(re.search(cause, guilty[0].message)), str(error)


if __name__ == "__main__":
    verdicts = [verdict(name) for name in SLIPS]
    print(*[text for _, _, text in verdicts], sep="\n\n\n")
    named, explained, _ = zip(*verdicts, strict=True)
    print(f"\nOf {len(SLIPS)}, {sum(named)} are named, {sum(explained)} with the true cause.")
