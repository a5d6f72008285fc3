"""Every op under `vmap`, `vjp`, `jacobian` and `checkpoint`, against loops on the plain tape."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tape
from tape import Graph, Tensor, trees
from tests.ops.table import CASES, DIFFERENTIABLE, graph
from tests.ops.test_second_order import curved, noisy

every_case = pytest.mark.parametrize("case", [one for one in CASES if one.inputs], ids=repr)
every_gradient = pytest.mark.parametrize("case", DIFFERENTIABLE, ids=repr)
B = 3


def assert_all_close(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert one.shape == other.shape
        assert_allclose(one, other, rtol=1e-9, atol=1e-11)


def batches(case, axes):
    """Each example's inputs, and the batch. An input whose axis is None is the same for all."""
    examples = [
        [case.arrays(seed=0 if axis is None else i)[at] for at, axis in enumerate(axes)]
        for i in range(B)
    ]
    columns = zip(zip(*examples, strict=True), axes, strict=True)
    return examples, [xs[0] if axis is None else np.stack(xs, axis) for xs, axis in columns]


def choices(case):
    """All inputs mapped, then the first alone, then the last alone."""
    others = (None,) * (len(case.inputs) - 1)
    return dict.fromkeys([(0,) * len(case.inputs), (-1, *others), (*others, 0)])


def loss_of(case):
    return lambda g, *xs: curved(case)(g, dict(enumerate(xs)))


@every_case
def test_vmap_gives_what_a_loop_does(case):
    for axes in choices(case):
        examples, batch = batches(case, axes)
        loop = [case.run(Graph(training=False), *xs) for xs in examples]
        expected = [np.stack([y.data for y in ys]) for ys in zip(*loop, strict=True)]
        assert_all_close(tape.vmap(case.run, axes)(*batch), expected)


@every_gradient
def test_gradients_through_vmap_and_for_each_example_are_those_of_a_loop(case):
    loss, argnums = loss_of(case), tuple(range(len(case.inputs)))
    for axes in choices(case):
        examples, batch = batches(case, axes)
        loop = [tape.grad(loss, argnums)(*xs) for xs in examples]
        each = [np.stack(dxs) for dxs in zip(*loop, strict=True)]
        assert_all_close(tape.vmap(tape.grad(loss, argnums), axes)(*batch), each)

        g, xs = Graph(training=False), [Tensor(x) for x in batch]
        g.backward(g.sum(tape.vmap(loss, axes)(g, *xs)))
        pairs = zip(each, axes, strict=True)
        expected = [dx.sum(0) if axis is None else np.moveaxis(dx, 0, axis) for dx, axis in pairs]
        assert_all_close([x.grad for x in xs], expected)


@every_gradient
def test_vmap_compiles_with_its_gradient_and_its_noise(case):
    axes = [*choices(case)][-1]

    def total(g, *xs):
        return g.sum(tape.vmap(loss_of(case), axes)(g, *xs))

    plain, compiled = ([Tensor(x) for x in batches(case, axes)[1]] for _ in range(2))
    g = graph()
    g.backward(loss := total(g, *plain))
    step = tape.compile(total, strict=True, rng=noisy()["rng"])
    assert step(*compiled).item() == pytest.approx(loss.item())
    assert_all_close([x.grad for x in compiled], [x.grad for x in plain])


@every_gradient
def test_ids_labels_masks_and_lengths_may_be_mapped(case):
    args, kwargs = case.arguments(*map(Tensor, case.arrays()))

    def is_ids(x):
        entries = trees.flatten(x)[0] if isinstance(x, np.ndarray | list) else []
        kinds = {np.asarray(one).dtype.kind if type(one) is not Tensor else "f" for one in entries}
        return kinds in ({"i"}, {"b"})

    leaves, structure = trees.flatten((args, kwargs), is_ids)
    places = [i for i, x in enumerate(leaves) if is_ids(x)]
    if case.op in ("index", "put") and any(np.asarray(leaves[i]).dtype == bool for i in places):
        return  # the shape of what it picks would depend on the example
    if not places or case.op in ("split", "pad", "reshape", "transpose"):  # their lists are sizes
        return

    def loss(g, *ids):
        given = [dict(zip(places, ids, strict=True)).get(i, x) for i, x in enumerate(leaves)]
        ys = case.call(g, *trees.rebuild(structure, iter(given)))
        return g.sum(g.stack([g.sum(g.sin(y)) for y in ys]))

    found = []
    for fn, copies in (loss, np.asarray), (tape.vmap(loss), lambda x: np.stack([x, x])):
        g, xs = Graph(training=False), [x for x in leaves if isinstance(x, Tensor)]
        g.backward(total := g.mean(fn(g, *[copies(leaves[i]) for i in places])))
        found.append([total.data, *[x.grad.copy() for x in xs]])
        for x in xs:
            x.zero_grad()
    assert_all_close(*found)


@every_gradient
def test_a_pullback_gives_the_plain_gradient_each_time(case):
    xs, g = [Tensor(x) for x in case.arrays()], graph()
    ys = case.run(g, *xs)
    dys = [np.random.default_rng(1).normal(size=y.shape) for y in ys]
    g.backward(g.sum(g.stack([g.vdot(y, dy) for y, dy in zip(ys, dys, strict=True)])))
    values, pullback = tape.vjp(case.run, *case.arrays(), **noisy())
    _, recording = tape.vjp(case.run, graph(), *case.arrays())
    assert_all_close(values, [y.data for y in ys])
    for _ in range(3):
        assert_all_close(pullback(dys), [x.grad for x in xs])
        assert_all_close([dx.data for dx in recording(dys)], [x.grad for x in xs])


@every_gradient
def test_a_jacobian_is_the_same_by_rows_and_by_columns(case):
    size, argnums = sum(x.size for x in case.arrays()), tuple(range(len(case.inputs)))

    def first(g, *xs):
        return g.reshape(case.run(g, *xs)[0], -1)

    def tall(g, *xs):
        return g.broadcast_to(y := first(g, *xs), (size + 1, y.size))

    y, pullback = tape.vjp(first, *case.arrays(), **noisy())
    rows = [np.stack(dxs) for dxs in zip(*map(pullback, np.eye(y.size)), strict=True)]
    if y.size:
        wide = tape.jacobian(first, graph(), *case.arrays(), argnums=argnums)
        assert_all_close([J.data for J in wide], rows)
        by_columns = tape.jacobian(tall, graph(), *case.arrays(), argnums=argnums)
        assert_all_close([J.data[-1] for J in by_columns], rows)


@every_gradient
def test_a_checkpoint_changes_no_bit(case):
    found = []
    for loss in loss_of(case), tape.checkpoint(loss_of(case)):
        g, xs = graph(), [Tensor(x) for x in case.arrays(np.float32)]
        g.backward(y := loss(g, *xs))
        found.append([y.data, *[x.grad for x in xs], g.rng.random()])
    for one, other in zip(*found, strict=True):
        assert_array_equal(one, other)
