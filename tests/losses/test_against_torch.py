"""Value, gradient and second derivative against PyTorch, wherever it has the loss."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tape
from tape import Graph, Tensor, losses
from tests.losses.table import label, positive, probability, real, sign, value_and_gradient

torch = pytest.importorskip("torch")
F = torch.nn.functional

SHAPE = (6, 4)
WEIGHTS = np.array([0.5, 2.0, 1.0, 0.1])
W = torch.tensor(WEIGHTS)


def compare(ours, theirs, draw_prediction, draw_target, **options):
    rng = np.random.default_rng(0)
    a, y = draw_prediction(rng, SHAPE), draw_target(rng, SHAPE)
    value, gradient = value_and_gradient(ours, a, y, **options)
    x = torch.tensor(a, requires_grad=True)
    wanted = theirs(x, torch.tensor(y))
    wanted.sum().backward()
    assert value.shape == tuple(wanted.shape)
    assert_allclose(value, wanted.detach().numpy(), rtol=1e-10)
    assert_allclose(gradient, x.grad.numpy(), rtol=1e-10, atol=1e-14)

    v, start = rng.normal(size=SHAPE), torch.tensor(a)
    product = tape.hvp(lambda g, a: g.sum(g.sin(ours(g, a, y, **options))))(a, v)
    _, wanted = torch.autograd.functional.vhp(
        lambda x: theirs(x, torch.tensor(y)).sin().sum(), start, torch.tensor(v)
    )
    assert_allclose(product, wanted.numpy(), rtol=1e-8, atol=1e-10)


def poisson(a, y, **options):
    return F.poisson_nll_loss(a, y, log_input=False, eps=0, **options)


def hinge(a, y, **options):
    return F.margin_ranking_loss(a, torch.zeros_like(a), y, margin=1, **options)


def nll(p, y, **options):
    return F.nll_loss(p.log(), y, **options)


LOGITS, PROBABILITIES = {"from_logits": True}, {"from_logits": False}
TWINS = [
    ("mse", {}, F.mse_loss, real, real),
    ("mae", {}, F.l1_loss, real, real),
    ("huber", {}, F.huber_loss, real, real),
    ("huber", {"delta": 0.3}, partial(F.huber_loss, delta=0.3), real, real),
    ("poisson", {}, poisson, positive, positive),
    ("hinge", {}, hinge, real, sign),
    ("cross_entropy", {}, F.cross_entropy, real, label),
    ("cross_entropy", {}, F.cross_entropy, real, probability),
    ("cross_entropy", PROBABILITIES, nll, probability, label),
    ("binary_cross_entropy", LOGITS, F.binary_cross_entropy_with_logits, real, probability),
    ("binary_cross_entropy", PROBABILITIES, F.binary_cross_entropy, probability, probability),
]


@pytest.mark.parametrize("how", [{}, {"reduction": "sum"}, {"reduction": "none"}], ids=str)
@pytest.mark.parametrize(("name", "options", "twin", "prediction", "target"), TWINS)
def test_the_same_loss_agrees(name, options, twin, prediction, target, how):
    ours = getattr(losses, name)
    compare(ours, lambda a, y: twin(a, y, **how), prediction, target, **options, **how)


def test_kl_divergence_is_the_batchmean_form():
    def twin(a, y):
        return F.kl_div(a.log(), y, reduction="none").sum(-1).mean()

    compare(losses.kl_divergence, twin, probability, probability)


def test_cosine_proximity_is_minus_the_similarity():
    compare(
        losses.cosine_proximity, lambda a, y: -F.cosine_similarity(a, y, dim=-1).mean(), real, real
    )


def test_gaussian_kl_is_the_divergence_from_a_standard_normal():
    def twin(mean, log_variance):
        normal = torch.distributions.Normal
        q, p = normal(mean, (log_variance / 2).exp()), normal(torch.zeros_like(mean), 1)
        return torch.distributions.kl_divergence(q, p).sum(-1).mean()

    compare(losses.gaussian_kl, twin, real, real)


@pytest.mark.parametrize("target", [label, probability])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_class_weights_and_smoothing_agree_before_the_mean(target, smoothing):
    options = {"label_smoothing": smoothing, "reduction": "none"}

    def twin(z, y):
        return F.cross_entropy(z, y, weight=W, **options)

    compare(losses.cross_entropy, twin, real, target, weights=WEIGHTS, **options)


def test_binary_weights_agree():
    def twin(z, y):
        return F.binary_cross_entropy_with_logits(z, y, weight=W)

    compare(losses.binary_cross_entropy, twin, real, probability, weights=WEIGHTS, **LOGITS)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_mask_does_the_job_of_ignore_index(smoothing):
    labels = np.array([0, -100, 3, 2, -100, 1])

    def twin(z, y):
        return F.cross_entropy(z, y, label_smoothing=smoothing)

    options = {"mask": labels >= 0, "label_smoothing": smoothing}
    compare(losses.cross_entropy, twin, real, lambda *_: labels, **options)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("shape", [SHAPE, (6,), (6, 1), (1, 4)])
def test_gaussian_nll_with_each_shape_of_variance(shape, full):
    rng = np.random.default_rng(0)
    arrays = real(rng, SHAPE), real(rng, SHAPE), positive(rng, shape)
    g, ours = Graph(), list(map(Tensor, arrays))
    theirs = [torch.tensor(x, requires_grad=True) for x in arrays]
    g.backward(found := losses.gaussian_nll(g, *ours, full=full))
    (wanted := F.gaussian_nll_loss(*theirs, full=full)).backward()
    assert_allclose(found.item(), wanted.item(), rtol=1e-12)
    for x, twin in zip(ours, theirs, strict=True):
        assert_allclose(x.grad, twin.grad.numpy(), rtol=1e-10)
