"""Every loss has second derivatives, and compiles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tape
from tape import Graph, Tensor
from tests.losses.table import CASES, label, sign

SHAPE, STEP = (3, 4), 1e-6
WEIGHTED = {"mask": np.array([0.5, 0, 2]), "weights": np.array([0.5, 2, 1, 0.1])}

pytestmark = [
    pytest.mark.filterwarnings("error"),
    pytest.mark.parametrize("options", [{}, WEIGHTED], ids=["bare", "weighted"]),
    pytest.mark.parametrize("case", CASES, ids=str),
]


def test_hessian_vector_products_match_finite_differences(case, options):
    a, y = case.draw(SHAPE)
    xs = {"a": a} if case.draw_target in (label, sign) else {"a": a, "y": y}
    rng = np.random.default_rng(1)
    vs = {name: rng.normal(size=SHAPE) for name in xs}

    def loss(g, xs):  # dy depends on the terms, so that a linear loss is tested too
        terms = case(g, xs["a"], xs.get("y", y), reduction="none", **options)
        return g.add(g.vdot(terms, terms), case(g, xs["a"], xs.get("y", y), **options))

    up, down = (tape.grad(loss)({n: xs[n] + t * vs[n] for n in xs}) for t in (STEP, -STEP))
    for name, found in tape.hvp(loss)(xs, vs).items():
        assert_allclose(found, (up[name] - down[name]) / (2 * STEP), rtol=1e-5, atol=1e-6)


def test_it_compiles_and_reads_new_arguments_at_each_call(case, options):
    step = tape.compile(lambda g, a, y, options: case(g, a, y, **options), strict=True)
    for seed in range(2):
        a, y = case.draw(SHAPE, seed)
        given = {name: np.roll(x, seed) for name, x in options.items()}
        g, plain, compiled = Graph(), Tensor(a), Tensor(a)
        g.backward(expected := case(g, plain, y, **given))
        assert step(compiled, y, given).item() == pytest.approx(expected.item(), rel=1e-12)
        assert_allclose(compiled.grad, plain.grad, rtol=1e-10, atol=1e-14)


def test_under_vmap_each_example_has_its_own_targets_and_mask(case, options):
    def loss(g, a, y, options):
        return case(g, a, y, **options)

    examples = [
        (*case.draw(SHAPE, i), {k: np.roll(x, i) for k, x in options.items()}) for i in range(3)
    ]
    a, y, each = zip(*examples, strict=True)
    batch = np.stack(a), np.stack(y), {k: np.stack([one[k] for one in each]) for k in options}
    values, slopes = tape.vmap(tape.value_and_grad(loss))(*batch)
    for value, slope, example in zip(values, slopes, examples, strict=True):
        expected = tape.value_and_grad(loss)(*example)
        assert value == pytest.approx(expected[0], rel=1e-10)
        assert_allclose(slope, expected[1], rtol=1e-10, atol=1e-14)
