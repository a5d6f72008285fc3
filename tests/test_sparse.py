import tracemalloc

import numpy as np
import pytest

from tape import Graph, Tensor, nn, optim
from tape.sparse import SparseTensor
from tests.optim.test_methods import NAMES


@pytest.mark.parametrize("shape", [(6,), (6, 3), (6, 2, 2)])
def test_the_gradient_is_bit_for_bit_that_of_a_dense_tensor(shape):
    rng = np.random.default_rng(0)
    rows = [2, np.int64(5), np.array(1), np.array([[1, 1], [4, 0]], np.uint8), np.arange(6)]
    for other in [None, -1, slice(1, 3), np.array([-2, 0]), np.array([], int), np.arange(6) > 3]:
        dense, sparse = Tensor(np.zeros(shape, "f4")), SparseTensor(np.zeros(shape, "f4"))
        for key in [*rows * 3, other, *rows]:
            dx = rng.normal(size=shape if key is None else dense.data[key].shape).astype("f4")
            dense.accumulate(dx, at=key)
            sparse.accumulate(dx, at=key)
        assert sparse.grad.tobytes() == dense.grad.tobytes()


def test_contributions_are_copied_and_checked():
    table, ids, dx = SparseTensor(np.zeros((3, 2))), np.array([1]), np.ones((1, 2))
    table.accumulate(dx, at=ids)
    ids[0], dx[0] = 0, 9
    with pytest.raises(ValueError, match="does not fit"):
        table.accumulate(np.ones(3), at=0)
    assert table.grad.tolist() == [[0, 0], [1, 1], [0, 0]]
    with pytest.raises(IndexError):
        SparseTensor(np.zeros((3, 2))).accumulate(np.ones(2), at=3)
    with pytest.raises(ValueError, match="needs rows"):
        SparseTensor(1.0)


def train(name, look=False, tied=False, kind=SparseTensor, **settings):
    rng = np.random.default_rng(0)
    table = kind(rng.normal(size=(40, 5)), dtype=np.float32)
    optimizer = getattr(optim, name)([table], **settings)
    for _ in range(10):
        g = Graph()
        y = g.mul(g.lookup(table, rng.integers(0, 30, 12)), rng.integers(0, 2, (12, 1)))
        y = g.add(y, g.lookup(table, 3))
        if tied:
            y = g.add(g.linear(y, table), g.matmul(table, g.lookup(table, 4)))
        g.backward(g.sum(g.tanh(y)))
        if look:
            assert table.grad.any()
        optim.clip_grad_value([table], 2)
        optim.clip_grad_norm([table], 1)
        optimizer.step()
    return table.data


@pytest.mark.parametrize("name", NAMES)
def test_reading_the_gradient_changes_no_outcome(name):
    unseen, seen = (train(name, look, weight_decay=0.1) for look in (False, True))
    assert unseen.tobytes() == seen.tobytes()
    assert (seen[30:] == np.random.default_rng(0).normal(size=(40, 5)).astype("f4")[30:]).all()


@pytest.mark.parametrize("name", ["SGD", "Powerball", "Adagrad"])
def test_without_decay_or_momentum_the_result_is_the_dense_one(name):
    np.testing.assert_allclose(train(name, lr=0.1), train(name, kind=Tensor, lr=0.1), atol=1e-6)


def test_a_table_that_is_also_the_output_layer_gets_both_gradients():
    sparse, dense = (train("AdamW", tied=True, kind=k, lr=0.01) for k in (SparseTensor, Tensor))
    np.testing.assert_allclose(sparse, dense, atol=1e-6)


def test_adam_agrees_with_pytorchs_sparse_adam():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    table = SparseTensor(rng.normal(size=(20, 3)))
    twin = torch.tensor(table.data, requires_grad=True)
    ours = optim.Adam([table], lr=0.1, eps=1e-30)  # SparseAdam adds eps before unbiasing
    theirs = torch.optim.SparseAdam([twin], lr=0.1, eps=1e-30)
    for _ in range(30):
        ids, dy = rng.integers(0, 20, 6), rng.normal(size=(6, 3))
        g = Graph()
        g.backward(g.lookup(table, ids), dy)
        torch.nn.functional.embedding(torch.tensor(ids), twin, sparse=True).backward(
            torch.tensor(dy)
        )
        ours.step()
        theirs.step()
        theirs.zero_grad()
    np.testing.assert_allclose(table.data, twin.detach(), atol=1e-12)


def test_a_gradient_array_that_is_kept_stays_the_gradient():
    table = SparseTensor(np.zeros((2, 1)))
    sgd, row = optim.SGD([table], lr=1), table.grad[1]
    for _ in range(2):
        row[0] = 1
        table.accumulate([3], at=0)
        sgd.step()
    assert table.data.tolist() == [[-6], [-2]]


def test_assigning_or_clearing_the_gradient_drops_what_was_pending():
    table = SparseTensor(np.zeros(2))
    table.accumulate(5, at=0)
    table.grad = [0, 1]
    assert table.grad.tolist() == [0, 1]
    table.grad = None
    table.accumulate(5, at=0)
    table.zero_grad()
    assert table.grad.tolist() == [0, 0]


def test_pending_rows_follow_the_data_to_a_new_dtype_but_not_to_a_new_shape():
    table = SparseTensor(np.zeros((4, 1), np.float32))
    table.accumulate([5], at=3)
    table.data = table.data.astype(float)
    table.accumulate([0.1], at=3)
    assert table.grad[3] == 5.1
    table.zero_grad()
    table.accumulate([5], at=3)
    table.data = np.zeros((2, 1))
    table.accumulate([1], at=0)
    assert table.grad.tolist() == [[1], [0]]


def peak_memory(work):
    work()  # compiles
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_step_allocates_by_the_rows_touched_even_after_the_gradient_was_once_read():
    embedding = nn.Embedding(200_000, 4, sparse=True, rng=0)
    adam = optim.Adam(embedding)
    assert not embedding.weight.grad.any()

    def step():
        g = Graph()
        g.backward(g.sum(embedding(g, [5, 199_999, 5])))
        assert optim.clip_grad_norm(embedding, 1) == pytest.approx(20**0.5)
        optim.clip_grad_value(embedding, 0.1)
        adam.step()
        adam.zero_grad()

    assert peak_memory(step) < 50_000


def test_pending_rows_are_bounded():
    table, dx, ids = SparseTensor(np.zeros((10, 100))), np.ones((10, 100)), np.arange(10)
    assert peak_memory(lambda: [table.accumulate(dx, at=ids) for _ in range(200)]) < 20 * dx.nbytes
    assert (table.grad == 400).all()
