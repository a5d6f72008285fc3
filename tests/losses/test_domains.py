"""Values outside a loss's domain, and the cross-entropies' own options."""

from math import nan

import pytest

from tape import Graph, losses

LOGITS, PROBABILITIES = {"from_logits": True}, {"from_logits": False}

OUTSIDE = [
    ("mape", 1, 0, {}, "target must be non-zero, but found 0"),
    ("hinge", 1, 0, {}, r"target must be -1 or \+1, but found 0.* 2 \* y - 1"),
    ("hinge", 1, nan, {}, "target .* found nan"),
    ("squared_hinge", 1, 2, {}, r"target must be -1 or \+1, but found 2"),
    ("msle", 1, -1, {}, "target must be above -1"),
    ("msle", -1, 1, {}, "prediction must be above -1"),
    ("poisson", 1, -2, {}, "target must be non-negative, but found -2"),
    ("poisson", -0.5, 2, {}, "prediction must be non-negative, but found -0.5.* g.exp"),
    ("kl_divergence", 0.5, -0.1, {}, "target must be non-negative, but found -0.1$"),
    ("kl_divergence", -0.7, 0.5, {}, "prediction must be non-negative.* logarithm"),
    ("binary_cross_entropy", 0, -1, LOGITS, "target must be between 0 and 1"),
    ("binary_cross_entropy", 0, 255, LOGITS, "target must be between 0 and 1"),
    ("binary_cross_entropy", 1.5, 1, PROBABILITIES, "prediction must be prob.* from_logits=True"),
    ("cross_entropy", -2, 1, PROBABILITIES, "prediction must be prob.* from_logits=True"),
    ("cross_entropy", 0, -1, {}, "dense target must be non-negative"),
]


@pytest.mark.parametrize(("name", "a", "y", "options", "message"), OUTSIDE)
def test_a_value_outside_the_domain_is_an_error_unless_masked(name, a, y, options, message):
    loss, a, y = getattr(losses, name), [[0.5], [a]], [[1], [y]]
    with pytest.raises(ValueError, match=f"^{name}: the {message}"):
        loss(Graph(), a, y, **options)
    alone = loss(Graph(), a[:1], y[:1], reduction="sum", **options)
    assert loss(Graph(), a, y, mask=[1, 0], reduction="sum", **options).item() == alone.item()


def test_a_probability_rounded_just_above_one_is_clipped():
    loss = losses.binary_cross_entropy(Graph(), [1.000001], [1], from_logits=False)
    assert loss.item() == 0


@pytest.mark.parametrize("options", [{}, {"mask": [1, 1]}, {"weights": [1, 1, 1]}, PROBABILITIES])
def test_labels_must_be_integers_below_the_number_of_classes(options):
    prediction = [[0.2, 0.3, 0.5]] * 2
    for label in (3, -1):
        with pytest.raises(IndexError, match=f"label {label} is out of range.* 0 to 2"):
            losses.cross_entropy(Graph(), prediction, [0, label], **options)
    with pytest.raises(TypeError, match="label must be an integer"):
        losses.cross_entropy(Graph(), prediction, [0.0, 1.0], **options)


def test_binary_cross_entropy_must_be_told_what_the_prediction_is():
    with pytest.raises(TypeError, match="from_logits"):
        losses.binary_cross_entropy(Graph(), [0.5], [1])


@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.binary_cross_entropy])
@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("from_logits", None, TypeError),
        ("from_logits", "False", TypeError),
        ("label_smoothing", 1.5, ValueError),
        ("label_smoothing", -0.1, ValueError),
        ("label_smoothing", "0.1", TypeError),
        ("eps", 0.6, ValueError),
    ],
)
def test_a_bad_setting_is_named(loss, option, value, error):
    with pytest.raises(error, match=f"^{loss.__name__}: {option} must be"):
        loss(Graph(), [0.5, 0.5], [1, 0], **{**PROBABILITIES, option: value})


@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.cosine_proximity])
@pytest.mark.parametrize("nothing", [1.0, []])
def test_a_loss_with_one_term_per_example_needs_outputs(loss, nothing):
    with pytest.raises(ValueError, match="needs a last axis of outputs"):
        loss(Graph(), nothing, nothing, reduction="sum")


def test_a_column_against_a_vector_names_both_shapes():
    with pytest.raises(ValueError, match=r"mse: the shapes \(2, 1\) and \(2,\) must be equal"):
        losses.mse(Graph(), [[1], [2]], [1, 2])


def test_the_usual_call_of_cross_entropy_checks_its_eps_too():
    with pytest.raises(ValueError, match="eps must be"):
        losses.cross_entropy(Graph(), [0.5, 0.5], 0, eps=0.6)
