"""Views are invisible: whatever shares memory behaves as a version that always copies."""

import copy
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tape
from tape import Graph, Tensor
from tape.core import gradients, lending, views
from tape.ops import indexing

SHAPE = 8, 64, 64
VIEWS = {
    "reshape": lambda g, x: g.reshape(x, (-1, 64)),
    "transpose": lambda g, x: g.transpose(x),
    "swapaxes": lambda g, x: g.swapaxes(x, 0, 1),
    "expand_dims": lambda g, x: g.expand_dims(x, 1),
    "squeeze": lambda g, x: g.squeeze(x),
    "broadcast_to": lambda g, x: g.broadcast_to(x, (2, *x.shape)),
    "stop_gradient": lambda g, x: g.stop_gradient(x),
    "rows": lambda g, x: g.index(x, np.s_[1:]),
    "columns": lambda g, x: g.index(x, np.s_[..., ::-2]),
    "split": lambda g, x: g.split(x, 2)[1],
}


def large(seed=0):
    return np.random.default_rng(seed).standard_normal(SHAPE, np.float32)


@pytest.mark.parametrize("is_leaf", [True, False])
@pytest.mark.parametrize("writes_to_input", [True, False])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_shares_memory_until_either_side_is_written_to(view, writes_to_input, is_leaf):
    g = Graph()
    x = Tensor(large()) if is_leaf else g.mul(Tensor(large()), 1)
    y = view(g, x)
    assert np.shares_memory(x.strided, y.strided)
    written, other = (x, y) if writes_to_input else (y, x)
    before = other.strided.copy()
    written.data[...] = 7
    assert_array_equal(other.data, before)
    assert (written.data == 7).all() and y.data.flags.carray
    assert not np.shares_memory(x.data, y.data)


@pytest.mark.parametrize("record", [True, False])
@pytest.mark.parametrize("is_foreign", [True, False])
def test_memory_that_someone_holds_is_not_shared(is_foreign, record):
    x = Graph(record=False).neg(-large()) if is_foreign else Tensor(large())
    alias = x.data[2:]
    y = Graph(record=record).reshape(x, -1)
    alias[...] = 0
    assert_array_equal(y.data, large().ravel())


def test_a_step_leaves_a_view_of_its_weight_as_it_was():
    w, g = Tensor(large()), Graph()
    y, optimizer = g.reshape(w, -1), tape.optim.SGD([w], lr=1)
    g.backward(g.sum(y))
    optimizer.step()
    assert_array_equal(y.data, large().ravel())
    assert_array_equal(w.data, large() - 1)


def test_a_small_slice_does_not_keep_the_whole_alive():
    g = Graph(record=False)
    x = g.neg(large())
    whole, y = weakref.ref(x.array), g.index(x, 0)
    del x
    assert whole() is None and y.shape == SHAPE[1:]


def test_a_product_of_stacks_reads_a_transpose_where_it_lies():
    x, g = Tensor(large()), Graph()
    y = g.swapaxes(x, 1, 2)
    g.backward(g.sum(g.matmul(y, y)))
    assert np.shares_memory(x.strided, y.strided)


@pytest.mark.parametrize("is_held", [False, True])
def test_a_gradient_is_passed_on_unless_someone_holds_it(is_held):
    g = Graph()
    x = g.neg(Tensor(large()))
    y = g.reshape(x, -1)
    held = y.grad if is_held else None
    g.backward(y, large(1).ravel())
    assert np.shares_memory(gradients.stored(x), gradients.stored(y)) != is_held
    (held if is_held else y.grad)[...] = 0
    assert_array_equal(x.grad, large(1))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_view_is_a_plain_tensor(clone):
    y = clone(Graph().transpose(Tensor(large())))
    assert type(y) is Tensor and not y.is_leaf
    assert_array_equal(y.data, large().T)


def _random_program(seed):
    """All that a user could see of it. Every tensor is (4, 4, 4), and holds small numbers."""
    rng, seen, shape = np.random.default_rng(seed), [], (4, 4, 4)
    leaves = [Tensor(rng.uniform(-1, 1, shape)) for _ in range(3)]
    optimizer, aliases, old = tape.optim.SGD(leaves, lr=0.01, momentum=0.5), [], []
    cell = tape.compile(lambda g, a, b: g.tanh(g.swapaxes(a, 0, 2) * b + leaves[1]), strict=True)
    step = tape.compile(lambda g, x: g.mean(g.tanh(g.transpose(leaves[0]) * x)))
    ops = [
        lambda g, a, b: g.reshape(g.reshape(a, -1), shape),
        lambda g, a, b: g.transpose(a, rng.permutation(3).tolist()),
        lambda g, a, b: g.squeeze(g.expand_dims(a, 1)),
        lambda g, a, b: g.broadcast_to(g.index(a, 1), shape),
        lambda g, a, b: g.stop_gradient(a),
        lambda g, a, b: g.index(a, np.s_[::-1]),
        lambda g, a, b: g.index(g.stack([a, b, a]), int(rng.integers(3))),
        lambda g, a, b: g.mean(g.stack([a, b]), 0),
        lambda g, a, b: g.index(g.concat([a, b], 0), np.s_[2:6]),
        lambda g, a, b: g.concat(g.split(a, 2, 0)[::-1], 0),
        lambda g, a, b: g.add(a, b),
        lambda g, a, b: g.tanh(g.mul(a, b)),
        lambda g, a, b: g.tanh(g.matmul(a, b)),
        lambda g, a, b: g.tanh(g.matmul(a, g.transpose(g.index(b, 0)))),
        lambda g, a, b: cell(g, a, b),
    ]

    def pick(xs):
        return xs[rng.integers(len(xs))]

    def meddle(xs, may_write):
        x, choice = pick(xs), rng.integers(9 if may_write else 4)
        if choice == 0:
            seen.append(x.data.copy())
        elif choice == 1:
            seen.append(x.grad.copy())
        elif choice in (2, 3):
            aliases.append((x.data if choice == 2 else x.grad)[1:])
        elif choice == 4:
            x.data[0] += 0.5
        elif choice == 5:
            x.grad[1] -= 0.5
        elif choice == 6:
            x.zero_grad()
        elif choice == 7:
            x.data = rng.uniform(-1, 1, shape)
        elif aliases:
            aliases.pop()[...] *= 0.5

    for _ in range(5):
        kind = rng.integers(5)
        xs = [*leaves, *old[-3:]]
        with Graph(lazy=bool(kind == 0), record=bool(kind != 1)) as g:
            for _ in range(12):
                xs.append(pick(ops)(g, pick(xs), pick(xs[-3:])))
                if rng.random() < 0.15:
                    meddle(xs, may_write=kind == 1)
            loss = g.mean(g.stack([leaves[0], *[pick(xs) for _ in range(3)], xs[-1]]))
        if kind != 1:
            g.backward(loss)
        if rng.random() < 0.5:
            seen.append(step(pick(xs).data).data)
        optimizer.step()
        for _ in range(rng.integers(8)):
            meddle(xs, may_write=True)
        old += xs[len(leaves) :]
        del aliases[: rng.integers(3)]
    return seen + aliases + [one for x in leaves + old for one in (x.data, x.grad)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(60))
def test_a_random_program_cannot_tell_views_from_copies(seed, monkeypatch):
    expected = _random_program(seed)
    for module, name in (lending, "WORTH_SHARING"), (views, "WORTH_SHARING"), (indexing, "_MANY"):
        monkeypatch.setattr(module, name, 1)
    for found, wanted in zip(_random_program(seed), expected, strict=True):
        assert_allclose(found, wanted, rtol=1e-9, atol=1e-12)
