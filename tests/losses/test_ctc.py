"""CTC against PyTorch, its twin and finite differences. The table of ops tries every path."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tape
from tape import Graph, Tensor, losses

TARGETS = np.array([[1, 1, 2, 2], [3, 1, 3, 0], [0, 0, 0, 0], [2, 0, 0, 0], [0, 0, 0, 0]])
STEPS, SIZES = np.array([6, 7, 5, 1, 0]), np.array([4, 3, 0, 1, 0])
REAL = np.arange(4) < SIZES[:, None]


def logits(*shape, seed=0):
    return 2 * np.random.default_rng(seed).normal(size=shape or (7, 5, 4))


def curved(g, z, *args, normalize=True, **options):
    y = losses.ctc(g, g.log_softmax(z) if normalize else z, *args, **options)
    return g.vdot(y, 1 + np.arange(y.size).reshape(y.shape))


def plain(z, *args, lazy=False, **options):
    g, z = Graph(lazy=lazy), Tensor(z)
    g.backward(loss := curved(g, z, *args, **options))
    return loss.item(), z.grad


def lazy(z, *args, **options):
    return plain(z, *args, lazy=True, **options)


def compiled(z, *args, **options):
    step, z = tape.compile(lambda g, *xs: curved(g, *xs, **options), strict=True), Tensor(z)
    loss = step(z, *args).item()
    return loss, z.grad


def twin(z, *args, **options):
    both = tape.value_and_grad(lambda g, z: curved(g, z, *args, **options))
    loss, dz = both(Graph(), Tensor(z))
    return loss.item(), dz.data


def pytorch(z, *args, **options):
    torch = pytest.importorskip("torch")
    z = torch.tensor(z, dtype=torch.float64, requires_grad=True)
    y = torch.nn.functional.ctc_loss(z.log_softmax(-1), *map(torch.tensor, args), **options)
    (loss := y.ravel() @ (1 + torch.arange(y.numel()).double())).backward()
    return loss.item(), z.grad.numpy()


def assert_same(found, expected, tolerance=1e-10):
    assert found[0] == pytest.approx(expected[0], rel=tolerance)
    assert_allclose(found[1], expected[1], rtol=tolerance, atol=tolerance, equal_nan=False)


every_way = pytest.mark.parametrize("way", [plain, lazy, compiled, twin])


@every_way
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("blank", [0, 2, 3])
def test_padded_and_concatenated_targets_match_pytorch(way, reduction, blank):
    targets, options = (TARGETS + blank) % 4, {"blank": blank, "reduction": reduction}
    expected = pytorch(logits(), targets, STEPS, SIZES, **options)
    for given in targets, targets[REAL]:
        assert_same(way(logits(), given, STEPS, SIZES, **options), expected)


def test_batchmean_does_not_divide_by_the_lengths():
    loss, dz = plain(logits(), TARGETS, STEPS, SIZES, reduction="sum")
    assert_same(plain(logits(), TARGETS, STEPS, SIZES, reduction="batchmean"), (loss / 5, dz / 5))


@every_way
@pytest.mark.parametrize("lengths", [(5, 3), ([5], [3]), ((5,), (3,))])
def test_one_example_needs_no_batch_axis(way, lengths):
    expected = pytorch(logits(6, 4), [1, 1, 3], 5, 3)
    assert_same(way(logits(6, 4), [1, 1, 3, -1], *lengths), expected)
    assert losses.ctc(Graph(), logits(6, 4), [1, 1, 3], *lengths, reduction="none").shape == ()


@every_way
@pytest.mark.parametrize("targets", [[], np.zeros((2, 0), int)], ids=["concatenated", "padded"])
def test_with_no_labels_at_all_every_step_is_a_blank(way, targets):
    z = logits(3, 2, 4)
    loss, dz = way(z, targets, [3, 2], [0, 0], normalize=False, reduction="sum")
    assert loss == pytest.approx(-z[:, 0, 0].sum() - z[:2, 1, 0].sum())
    assert dz.sum() == pytest.approx(-5)


@pytest.mark.parametrize("size", [1, 3, 4, 7, 8, 9, 17])
def test_targets_on_either_side_of_a_vectors_size_match_pytorch(size):
    targets = np.random.default_rng(size).integers(1, 4, (3, size))
    args = logits(2 * size, 3, 4), targets, [2 * size, 2 * size - 1, size], [size, size, size // 2]
    assert_same(plain(*args), pytorch(*args))


def test_the_gradient_by_log_probs_is_the_true_one():
    def loss(g, x):
        return losses.ctc(g, x, TARGETS, STEPS, SIZES, reduction="none")

    tape.gradcheck(loss, logits())


@every_way
@pytest.mark.parametrize("garbage", [np.nan, np.inf, -np.inf])
def test_padding_may_hold_anything(way, garbage):
    padding = np.arange(7)[:, None] >= STEPS
    z, targets = np.where(padding[..., None], garbage, logits()), np.where(REAL, TARGETS, -100)
    found = way(z, targets, STEPS, SIZES, normalize=False)
    assert_same(found, plain(logits(), TARGETS, STEPS, SIZES, normalize=False))
    assert not found[1][padding].any()


def banning(value):
    z = logits()
    z[1, 1, 0] = z[2, 1, 3] = z[:, 2, 1] = z[0, 0, 2] = value
    return z


@every_way
def test_minus_infinity_bans_a_label_at_a_step(way):
    args = TARGETS, STEPS, SIZES  # PyTorch's gradient is NaN at −inf itself
    assert_same(way(banning(-np.inf), *args), pytorch(banning(-1000), *args))


def test_second_derivatives_match_finite_differences_beside_bans_and_padding():
    z, v, args = banning(-np.inf), logits(seed=1), (TARGETS, STEPS, SIZES)
    z[5:, 2] = np.nan
    up, down = (plain(z + t * v, *args, normalize=False)[1] for t in (1e-6, -1e-6))
    found = tape.hvp(lambda g, z: curved(g, z, *args, normalize=False))(z, v)
    assert_allclose(found, (up - down) / 2e-6, atol=1e-8, equal_nan=False)


@every_way
def test_an_impossible_target_costs_infinity_and_spoils_no_gradient(way):
    z = logits()
    z[:, 1, 3] = -np.inf
    loss, dz = way(z, TARGETS, STEPS, SIZES)
    assert loss == np.inf and not dz[:, 1].any()
    assert_allclose(dz[:, 0], plain(logits(), TARGETS, STEPS, SIZES)[1][:, 0])


@pytest.mark.parametrize("scale", [1, 30])
def test_long_inputs_keep_their_precision_in_float32(scale, set_threads):
    z = (scale * logits(3000, 3, 20)).astype(np.float32)
    args = np.random.default_rng(0).integers(1, 20, (3, 400)), [3000, 2500, 900], [400, 50, 400]
    set_threads(1)
    found = plain(z, *args, reduction="sum")
    assert found[1].dtype == np.float32
    assert_same(found, pytorch(z, *args, reduction="sum"), 1e-4)
    set_threads(3)
    assert_array_equal(plain(z, *args, reduction="sum")[1], found[1])


def test_a_compiled_loss_reads_and_checks_new_targets_and_lengths():
    step = tape.compile(curved)
    for order in [0, 1, 2, 3, 4], [4, 2, 0, 1, 3]:
        z, args = Tensor(logits()), (TARGETS[order][REAL[order]], STEPS[order], SIZES[order])
        assert_same((step(z, *args).item(), z.grad), plain(logits(), *args))
    with pytest.raises(ValueError, match="example 0 has the input length 6000000"):
        step(z, TARGETS[REAL], STEPS * 10**6, SIZES)


@every_way
@pytest.mark.parametrize(
    ("targets", "steps", "sizes", "error", "message"),
    [
        ([[1, 2], [2, 2]], [3, 2], [2, 2], ValueError, "example 1 cannot be aligned.* 3 steps"),
        ([1, 2, 1, 2, 1], [3, 3], [1, 4], ValueError, "example 1 cannot be aligned.* 4 steps"),
        ([[1, 2], [2, 0]], [3, 3], [2, 2], ValueError, "example 1 has the blank, 0,"),
        ([[1, 2], [3, 1]], [3, 3], [2, 2], IndexError, "example 1 has the label 3"),
        ([[1, -1], [2, 1]], [3, 3], [2, 2], IndexError, "example 0 has the label -1"),
        ([[1, 2], [2, 1]], [3, 4], [2, 2], ValueError, "example 1 has the input length 4"),
        ([[1, 2], [2, 1]], [-1, 3], [2, 2], ValueError, "example 0 has the input length -1"),
        ([[1, 2], [2, 1]], [3, 3], [2, 3], ValueError, "example 1 has the target length 3"),
        ([[1, 2], [2, 1]], [3, 3], [-1, -1], ValueError, "example 0 has the target length -1"),
        ([1, 2, 1], [3, 3], [1, 1], ValueError, "add up to 2, but .* hold 3"),
        ([[1], [2], [1]], [3, 3], [1, 1], ValueError, r"targets have shape \(3, 1\)"),
        ([1, 2], [3, 3, 3], [1, 1], ValueError, r"input_lengths has shape \(3,\)"),
        ([1, 2], [3, 3], [1.0, 1.0], TypeError, "each target length must be an integer"),
    ],
)
def test_a_mistake_is_refused_and_names_the_example(way, targets, steps, sizes, error, message):
    with pytest.raises(error, match=f"ctc: .*{message}"):
        way(logits(3, 2, 3), *map(np.array, (targets, steps, sizes)))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3,), {}, "log_probs has shape"),
        ((0, 3), {}, "not empty"),
        ((3, 3), {"blank": 3}, "blank must be one of the classes 0 to 2"),
        ((3, 3), {"blank": -1}, "blank must be at least 0"),
        ((3, 3), {"reduction": "avg"}, "reduction must be one of"),
    ],
)
def test_a_wrong_shape_or_setting_is_refused(shape, options, message):
    with pytest.raises(ValueError, match=message):
        losses.ctc(Graph(), np.zeros(shape), [1], 3, 1, **options)


def test_ragged_targets_are_refused_with_the_cure():
    with pytest.raises(ValueError, match="ctc: the rows of labels differ in length; pad them"):
        losses.ctc(Graph(), np.zeros((4, 2, 3)), [[1, 2], [2]], [4, 4], [2, 1])


@every_way
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize(("T", "steps"), [(7, [5, 2, 5, 0, 0]), (2, [2, 2, 2, 1, 0])])
def test_zero_infinity_drops_what_cannot_be_aligned_as_pytorch_does(way, reduction, T, steps):
    z, options = logits(T, 5, 4), {"zero_infinity": True, "reduction": reduction}
    expected = pytorch(z, TARGETS, steps, SIZES, **options)
    assert not expected[1][:, :2].any()
    for given in TARGETS, TARGETS[REAL]:
        assert_same(way(z, given, np.array(steps), SIZES, **options), expected)


@every_way
def test_zero_infinity_drops_a_target_whose_paths_are_all_banned(way):
    z = np.array([[[0, -np.inf], [np.log(0.5)] * 2]])
    options = {"zero_infinity": True, "reduction": "sum", "normalize": False}
    ones = np.ones(2, int)
    assert_same(way(z, ones, ones, ones, **options), (np.log(2), [[[0, 0], [0, -1]]]))
