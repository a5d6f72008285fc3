"""What holds for every loss: its formula under weights, masks and reductions, and its gradient."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tape
from tape import Graph, Tensor, losses
from tests.losses.table import CASES, label, sign, value_and_gradient

REDUCTIONS = ["none", "sum", "mean", "batchmean"]
SHAPE = (2, 3, 4)
WEIGHTS = [0.1, 2.0, 0.0, 1.3]
MASK = np.array([[1, 0, 0.3], [2, 1, 0]])

every_loss = pytest.mark.parametrize("case", CASES, ids=str)


def expected(case, a, y, weights, mask, reduction):
    terms = case.entries(a, y) * (1 if weights is None else np.array(weights))
    if case.per_example:
        terms = terms.sum(-1, keepdims=True)
    mask = np.ones(a.shape[:-1]) if mask is None else mask
    mask = np.broadcast_to(mask if mask.ndim == a.ndim else mask[..., None], terms.shape)
    terms = terms * mask
    if reduction == "none":
        return terms[..., 0] if case.per_example else terms
    divisors = {"sum": 1, "mean": mask.sum(), "batchmean": math.prod(a.shape[:-1])}
    return terms.sum() / divisors[reduction]


def test_the_table_holds_every_exported_loss():
    assert {case.name for case in CASES} == set(losses.__all__) - {"ctc", "ctc_decode"}


@every_loss
@pytest.mark.parametrize("shape", [(4,), (1, 4), (4, 4), SHAPE])
def test_values_follow_the_formula(case, shape):
    a, y = case.draw(shape)
    rng = np.random.default_rng(1)
    rows = np.array(rng.uniform(0.1, 2, shape[:-1]))
    masks = [None, rows, rows[..., None]] + ([] if case.per_example else [rng.random(shape) < 0.7])
    for mask in masks:
        for weights in (None, WEIGHTS):
            for reduction in REDUCTIONS:
                found = case(Graph(), a, y, weights=weights, mask=mask, reduction=reduction)
                wanted = expected(case, a, y, weights, mask, reduction)
                assert found.shape == wanted.shape
                assert_allclose(found.data, wanted, rtol=1e-11)
    assert_allclose(case(Graph(), a, y).data, expected(case, a, y, None, None, case.default))


@every_loss
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_every_argument_gets_the_gradient_of_finite_differences(case, reduction):
    rng = np.random.default_rng(2)
    a, y = case.draw(SHAPE)
    a, weights, mask = Tensor(a), Tensor(np.array(WEIGHTS)), Tensor(MASK)
    y = y if case.draw_target in (label, sign) else Tensor(y)
    g = Graph()
    loss = case(g, a, y, weights=weights, mask=mask, reduction=reduction)
    dy = rng.normal(size=loss.shape)
    g.backward(loss, dy)

    def moved(x, step):
        start, x.data = x.data, x.data + step
        value = case(Graph(record=False), a, y, weights=weights, mask=mask, reduction=reduction)
        x.data = start
        return (value.data * dy).sum()

    for x in [a, weights, mask] + ([y] if isinstance(y, Tensor) else []):
        for _ in range(3):
            step = 1e-6 * rng.normal(size=x.shape) * (MASK != 0 if x is mask else 1)
            slope = (moved(x, step) - moved(x, -step)) / 2
            assert_allclose((x.grad * step).sum(), slope, rtol=1e-5, atol=1e-13)
    assert not mask.grad[MASK == 0].any()


@every_loss
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("padding", [np.nan, np.inf, -np.inf, -7.0, 0.0])
@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_what_lies_under_the_mask_changes_nothing(case, padding, weights):
    a, y = case.draw(SHAPE)
    options = {"mask": MASK, "weights": weights, "reduction": "none"}
    clean = value_and_gradient(case, a, y, **options)
    a[MASK == 0], y[MASK == 0] = padding, -1 if case.draw_target is label else padding
    for found, wanted in zip(value_and_gradient(case, a, y, **options), clean, strict=True):
        assert_array_equal(found, wanted)
        assert not found[MASK == 0].any()


@every_loss
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_batch_that_is_all_masked_gives_exactly_zero(case, reduction):
    a = np.full(SHAPE, np.nan)
    y = np.full(SHAPE[:-1], 99) if case.draw_target is label else a
    mask = np.zeros(SHAPE[:-1], bool)
    value, gradient = value_and_gradient(case, a, y, mask=mask, reduction=reduction)
    assert not value.any()
    assert not gradient.any()


@every_loss
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_prediction_shows_in_the_loss(case):
    a, y = case.draw(SHAPE)
    a[0, 0] = np.nan
    assert np.isnan(case(Graph(), a, y, mask=MASK).item())


@every_loss
def test_lists_meet_a_float64_prediction_at_full_precision(case):
    a, y = case.draw(SHAPE)
    found = case(Graph(), Tensor(a), y.tolist(), weights=WEIGHTS, mask=MASK.tolist())
    assert_allclose(found.data, expected(case, a, y, WEIGHTS, MASK, case.default), rtol=1e-12)


@every_loss
def test_a_float32_prediction_stays_float32(case):
    a, y = case.draw(SHAPE)
    options = {"weights": np.array(WEIGHTS), "mask": MASK}
    single = value_and_gradient(case, a, y, np.float32, **options)
    for found, wanted in zip(single, value_and_gradient(case, a, y, **options), strict=True):
        assert found.dtype == np.float32
        assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)


@every_loss
def test_arguments_are_left_alone_and_may_be_reused_before_backward(case):
    a, y = case.draw(SHAPE)
    _, wanted = value_and_gradient(case, a, y, weights=WEIGHTS, mask=MASK)
    g, x, buffers = Graph(), Tensor(a), [y.copy(), np.array(WEIGHTS), MASK.copy()]
    loss = case(g, x, buffers[0], weights=buffers[1], mask=buffers[2])
    for buffer, original in zip(buffers, [y, WEIGHTS, MASK], strict=True):
        assert_array_equal(buffer, original)
        buffer[...] = 0
    g.backward(loss)
    assert_array_equal(x.data, a)
    assert_array_equal(x.grad, wanted)


@pytest.mark.parametrize("mask", [None, 2.0, [2.0]])
def test_a_scalar_prediction_is_one_example_with_one_output(mask):
    terms = losses.mse(Graph(), 3, 1, weights=[0.5], mask=mask, reduction="none")
    assert terms.shape == ()
    assert terms.item() == (2 if mask is None else 4)


@every_loss
def test_an_empty_batch_has_a_sum_and_no_mean(case):
    a, y = case.draw((0, 4))
    assert case(Graph(), a, y, reduction="sum").item() == 0
    with pytest.raises(ValueError, match="empty"):
        case(Graph(), a, y)


@every_loss
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduction": "avg"}, "reduction must be one of .*'batchmean'.* not 'avg'"),
        ({"reduction": None}, "reduction must be one of"),
        ({"weights": [1, 2]}, r"the weights have shape \(2,\).* needs \(4,\)"),
        ({"weights": 2}, r"the weights have shape \(\)"),
        ({"weights": [1, 1, np.nan, 1]}, "the weights must be finite, but found nan"),
        ({"mask": [1, 1, 1, 1]}, r"the mask has shape \(4,\).* needs \(2, 3\)"),
        ({"mask": MASK.T}, r"the mask has shape \(3, 2\)"),
        ({"mask": MASK - 1}, "the mask must be .*non-negative, but found -1"),
        ({"mask": MASK + np.nan}, "the mask must be .* found nan"),
        ({"mask": MASK + np.inf}, "the mask must be .* found inf"),
    ],
)
def test_a_bad_option_is_named_before_anything_is_recorded(case, options, message):
    g, (a, y) = Graph(), case.draw(SHAPE)
    with pytest.raises(ValueError, match=f"^{case.name}: {message}"):
        case(g, Tensor(a), y, **options)
    assert len(g) == 0


@every_loss
def test_shapes_do_not_broadcast(case):
    with pytest.raises(ValueError, match=rf"^{case.name}: .*\(2, 1\).*\(1, 2\)"):
        case(Graph(), [[1], [1]], [[1, 1]])


@pytest.mark.parametrize("case", [case for case in CASES if case.per_example], ids=str)
def test_a_loss_with_one_term_per_example_refuses_a_per_output_mask(case):
    with pytest.raises(ValueError, match=r"per-output mask .* make one term together"):
        case(Graph(), *case.draw(SHAPE), mask=np.ones(SHAPE))


def test_a_float_mask_with_a_zero_passes_the_gradient_check():
    report = tape.gradcheck(lambda g, a, m: losses.l2(g, a, [0, 0], mask=m), [1.0, 2.0], [1.0, 0.0])
    assert "kink" in str(report)
