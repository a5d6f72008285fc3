"""Threads share a plan's large calls, and that changes no result."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tape
from tape import Graph, losses, nn
from tape.kernels import matmul, threads
from tape.kernels.jit import addresses, kernel, team
from tape.kernels.jit.codegen import INT64
from tape.machine import emitting, strips

RNG = np.random.default_rng(0)
IDS = RNG.integers(11, size=(6, 23))


@pytest.fixture(autouse=True)
def _share_even_small_work(monkeypatch):
    monkeypatch.setattr(emitting, "team", SimpleNamespace(WORTH_A_SEAT=1))  # kernels keep theirs
    monkeypatch.setattr(matmul, "CACHED", 1)
    monkeypatch.setattr(strips, "_STRIP", 64)


class Model(nn.Module):
    def __init__(self):
        self.embed, self.cell = nn.Embedding(11, 9, rng=0), nn.MultiplicativeLSTMCell(9, 70, rng=1)
        self.norm, self.read_out = nn.LayerNorm(70), nn.Linear(70, 11, rng=2)

    def forward(self, g, ids):
        state, hs = None, []
        for x in self.embed(g, ids):
            h, state = self.cell(g, x, state)
            hs.append(h)
        logits = self.read_out(g, self.norm(g, g.flip(g.stack(hs).T, -1).T))
        return losses.cross_entropy(g, logits, ids)


def step(model, function, *args, lazy=False):
    """The loss and the gradients."""
    model.zero_grad()
    g = Graph(lazy=lazy)
    g.backward(loss := function(g, *args))
    return [loss.data, *[w.grad.copy() for w in model.parameters()]]


@pytest.mark.parametrize("ids", [IDS, IDS[:, 0], np.tile(IDS, 9)], ids=["batch", "one", "tall"])
@pytest.mark.parametrize("count", [2, 3, 5])
def test_a_compiled_step_gives_the_bits_of_one_thread(set_threads, ids, count):
    compiled = tape.compile(model := Model(), strict=True)
    set_threads(1)
    alone = step(model, compiled, ids)
    assert "threads" not in str(compiled)
    set_threads(count)
    for _ in range(5):
        for found, expected in zip(step(model, compiled, ids), alone, strict=True):
            assert_array_equal(found, expected)
    assert f"on {count} threads" in str(compiled)
    for found, expected in zip(alone, step(model, model, ids), strict=True):
        assert_allclose(found, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("ids", [IDS[:, :3], IDS[:, 0]], ids=["batch", "one"])
def test_a_lazy_step_keeps_its_bits_when_threads_take_it_over(set_threads, ids):
    set_threads(3)
    model = Model()
    first = step(model, model, ids, lazy=True)
    for _ in range(6):
        for found, expected in zip(step(model, model, ids, lazy=True), first, strict=True):
            assert_array_equal(found, expected)


def test_a_loop_over_one_example_shares_its_products(set_threads):
    layer = nn.Recurrent(cell := tape.compile(nn.NestedLSTMCell(9, 70, rng=0), strict=True))
    x, results = RNG.standard_normal((8, 9), np.float32), []
    for count in 1, 3:
        set_threads(count)
        results.append(step(layer, lambda g: g.sum(layer(g, x)[0])))
    assert "on 3 threads" in str(cell)
    for found, expected in zip(*results, strict=True):
        assert_array_equal(found, expected)


def test_fused_ops_are_shared_in_a_plan_as_on_the_plain_tape(set_threads, monkeypatch):
    monkeypatch.setattr(threads, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr(threads, "WORTH_SPLITTING", 2)
    set_threads(2)
    model = nn.Module()
    model.lstm, model.attend = nn.LSTM(5, 8, rng=0), nn.MultiheadAttention(8, 2, rng=0)

    def loss(g, x):
        y, _ = model.lstm(g, x)
        y = model.attend(g, y, y, y)[0]
        return g.sum(g.linear_scan(g.sigmoid(y), y))

    x, compiled = RNG.standard_normal((7, 40, 5), np.float32), tape.compile(loss, strict=True)
    for found, expected in zip(step(model, compiled, x), step(model, loss, x), strict=True):
        assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
    assert "forward on 2 threads" in str(compiled) and "backward on 2 threads" in str(compiled)


def test_plans_in_several_python_threads_share_the_workers(set_threads):
    set_threads(3)

    def losses_of(ids):
        compiled = tape.compile(Model(), backward=False, strict=True)
        return {compiled(ids).item() for _ in range(100)}

    batches = [IDS, IDS[::-1], IDS[:, 0]]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(losses_of, batches))
    assert [len(one) for one in found] == [1, 1, 1]
    expected = [Model()(Graph(), ids).item() for ids in batches]
    assert [one.pop() for one in found] == pytest.approx(expected, rel=1e-5)


def test_a_lazy_graph_shares_the_products_of_a_log_that_never_repeats(set_threads):
    layer, results = nn.Linear(300, 500, rng=0), []
    xs = RNG.standard_normal((100, 300), np.float32)

    def loss(g):
        return g.sum(g.stack([g.tanh(layer(g, g.neg(x))) for x in tensors]))

    for count in 1, 3:
        set_threads(count)
        tensors = [tape.Tensor(x) for x in xs]
        results.append([*step(layer, loss, lazy=True), *[x.grad for x in tensors]])
    for found, expected in zip(*results, strict=True):
        assert_array_equal(found, expected)
    for found, expected in zip(results[1], step(layer, loss), strict=False):
        assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


@kernel
def _meet(part, fails, cells):
    """The first part ends only once the second has run, which another thread must therefore do."""
    cell = addresses.array_at(cells, (1, 16), INT64)
    cell[0, 0] += part
    while not cell[0, 0]:
        team.want(cell, 0)
    return not (part and fails)


@pytest.mark.parametrize("fails", [0, 1])
def test_a_seated_worker_makes_the_call_that_it_is_offered(fails):
    function = addresses.address_of(_meet, (addresses.Parameter(INT64),) * 3)[0]
    board, cells = team.board.copy(), np.zeros(16, np.int64)
    board[:, :2] = board[0, team.POSTED] = 0
    board[0, 1] = 1  # a program wants workers
    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(team.serve, board, 0)
        try:
            while not (board[0, team.SEATED] or served.done()):
                time.sleep(0.001)
            assert team.share(board, 2, function, 0, 1, fails, cells.ctypes.data) != fails
        finally:
            board[0, 1] = 0
    assert cells[0] == 1 and not board[0, team.SEATED]


@pytest.mark.parametrize(("room", "is_shared"), [(1 << 19, True), (1 << 20, False)])
def test_a_mat_vec_is_shared_only_if_the_weights_overflow_a_cores_cache(
    set_threads, monkeypatch, room, is_shared
):
    monkeypatch.setattr(emitting, "team", team)
    monkeypatch.setattr(matmul, "room_in_cache", lambda: room)
    set_threads(2)
    compiled = tape.compile(nn.Linear(256, 640, bias=False, rng=0), backward=False)
    compiled(np.ones(256, np.float32))
    assert ("threads" in str(compiled)) == is_shared
