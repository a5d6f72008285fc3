"""`Recurrent` with keyword arguments, ids and `batch_first`, against a loop written out."""

import tracemalloc

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, nn
from tests.nn.comparing import assert_agree, assert_same_on_every_graph, ours, random

pytestmark = pytest.mark.filterwarnings("error:tape.compile")
T, B, S, H, V = 4, 3, 5, 6, 7
IDS = np.random.default_rng(0).integers(V, size=(T, B))
SEEN = np.arange(S)[:, None] < [5, 2, 3]


class Decoder(nn.Module):
    def __init__(self, dtype=np.float64, sparse=False):
        self.embedding = nn.Embedding(V, H, padding_idx=1, sparse=sparse, rng=0, dtype=dtype)
        self.cell = nn.GRUCell(H, H, rng=0, dtype=dtype)

    def forward(self, g, ids, h, memory, seen=True, sharpness=1.0):
        h, _ = self.cell(g, self.embedding(g, ids), h)
        scores = g.where(seen, g.mul(memory, h).sum(-1) * sharpness, -np.inf)
        h = g.tanh(h + g.attention(memory, g.softmax(scores, axis=0)))
        return h, h


def written_out(g, cell, xs, h, **context):
    ys = []
    for x in xs:
        y, h = cell(g, x, h, **context)
        ys.append(y)
    return g.stack(ys), h


@pytest.mark.parametrize("wrap", [lambda cell: cell, tape.compile])
@pytest.mark.parametrize("first", ["none", "tensor", "array"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_decoder_with_attention_is_the_loop_written_out(dtype, first, wrap):
    cell, inputs = (
        Decoder(dtype, first == "none"),
        (random((S, B, H), dtype), random((B, H), dtype)),
    )
    layer = nn.Recurrent(wrap(cell))
    for sharpness, seen in (0.5, SEEN), (2.0, SEEN[::-1]):

        def run(loop, g, memory, h, seen=seen, sharpness=sharpness):
            h = {"none": None, "tensor": h, "array": random((B, H))}[first]
            memory, before = g.tanh(memory), len(g)
            result = loop(g, IDS, h, memory=memory, seen=seen, sharpness=sharpness)
            assert (len(g) - before == 1) == (loop is layer and wrap is tape.compile)
            return result

        expected = ours(
            lambda *args: run(lambda g, *a, **k: written_out(g, cell, *a, **k), *args),
            cell,
            *inputs,
        )
        assert_agree(ours(lambda *args: run(layer, *args), cell, *inputs), expected)


WEIGHT = nn.Linear(H, H, rng=0, dtype=np.float64)
HEADS = nn.MultiheadAttention(H, 2, rng=0, dtype=np.float64)
CONTEXTS = {
    "a leaf": (lambda g, x, h, a: x + h @ a, lambda g, m: {"a": m}),
    "a product": (lambda g, x, h, a: x + g.linear(h, a), lambda g, m: {"a": m * 2}),
    "a view": (lambda g, x, h, a: x + h * a, lambda g, m: {"a": m.T[:B]}),
    "rows": (lambda g, x, h, a: h + g.lookup(a, (x[:, 0] > 0) * 2), lambda g, m: {"a": m * 2}),
    "twice": (lambda g, x, h, a, b: h @ a + x @ b, lambda g, m: dict.fromkeys("ab", m * 2)),
    "a weight too": (
        lambda g, x, h, a, b: WEIGHT(g, h) @ a @ b + x, lambda g, m: {"a": WEIGHT.weight, "b": m}
    ),
    "unused": (lambda g, x, h, a, b: h @ b + x, lambda g, m: {"a": m * 3, "b": m * 2}),
    "a constant": (lambda g, x, h, a: h @ a + x, lambda g, m: {"a": g.stop_gradient(m)}),
    "nested": (
        lambda g, x, h, a: getattr(g, a["op"])(h @ a["m"][0]) + x * a["m"][1],
        lambda g, m: {"a": {"op": "relu", "m": (m * 2, 3), "nothing": None}},
    ),
    "a module": (lambda g, x, h, a, b: a(g, h) @ b + x, lambda g, m: {"a": WEIGHT, "b": m}),
    "cached keys": (
        lambda g, x, h, a: HEADS(g, h[None], cache=a, append=False)[0][0] + x,
        lambda g, m: {"a": HEADS(g, g.stack([m[:B], m[B:]]))[1]},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CONTEXTS)
def test_a_compiled_cell_takes_any_context_on_one_thread_and_on_two(name, set_threads, monkeypatch):
    monkeypatch.setattr("tape.kernels.threads._WORTH_A_THREAD", 1)
    monkeypatch.setattr("tape.machine.loop._ROWS_PER_THREAD", 1)
    (formula, context_of), weights = CONTEXTS[name], nn.Module()
    weights.layers = [WEIGHT, HEADS]

    def cell(g, x, h, **context):
        with g:
            return (y := g.tanh(formula(g, x, h, **context))), y

    def outcome(layer, seed):
        def run(g, x, h, m):
            with g:
                context = context_of(g, m)
            before, result = len(g), layer(g, x, h, [4, 0, 2], **context)
            assert len(g) - before == 1 or layer.cell is cell, str(layer.cell)
            return result

        return ours(run, weights, random((T, B, H)), random((B, H)), random((H, H), seed=seed) / 2)

    compiled = nn.Recurrent(tape.compile(cell), reverse=True)
    for seed, count in enumerate([1, 1, 2]):
        set_threads(count)
        assert_agree(outcome(compiled, seed), outcome(nn.Recurrent(cell, reverse=True), seed))


def test_a_computed_table_keeps_its_padding_row():
    embedding, gru = nn.Embedding(V, H, padding_idx=1, rng=0), nn.GRU(H, H, rng=0)
    layer = nn.Recurrent(tape.compile(lambda g, ids, h, table: gru(g, ids[None], h, table=table)))
    g = Graph()
    table = embedding.with_parameters({"weight": g.mul(embedding.weight, 2)}).weight
    g.backward(g.sum(layer(g, np.array([[0, 1], [1, 2]]), table=table)[0]))
    assert len(g) == 3 and embedding.weight.grad.any(1)[:3].tolist() == [True, False, True]


def test_the_memory_is_not_kept_once_for_each_step():
    layer, memory = nn.Recurrent(tape.compile(Decoder())), Tensor(random((300, B, H)))

    def peak(steps):
        g = Graph()
        tracemalloc.start()
        y, _ = layer(g, np.zeros((steps, B), int), memory=g.tanh(memory))
        g.backward(g.sum(y))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(2)
    assert peak(200) < 200 * memory.data.nbytes  # the attention weights alone take a sixth of that


def test_a_context_that_is_written_to_before_backward_is_safe_or_refused():
    layer = nn.Recurrent(tape.compile(lambda g, x, h, a: (y := g.mul(x, a), y)))
    x, a = Tensor(np.ones((2, 1))), np.full(1, 3.0)
    loss = (g := Graph()).sum(layer(g, x, a=a)[0])
    a[:] = 0
    g.backward(loss)
    assert x.grad.tolist() == [[3], [3]]
    loss = (g := Graph()).sum(layer(g, x, a=(w := Tensor(a)))[0])
    w.data += 1
    with pytest.raises(RuntimeError, match="has been written to"):
        g.backward(loss)


@pytest.mark.parametrize("wrap", [lambda cell: cell, tape.compile])
@pytest.mark.parametrize("reverse", [False, True])
def test_padded_ids_may_be_anything_and_batch_first_is_each_example_alone(reverse, wrap):
    cell, lengths = Decoder(), [2, 4, 1]
    ids = np.where(np.arange(T) < np.c_[lengths], IDS.T, -100)
    layer = nn.Recurrent(wrap(cell), reverse, batch_first=True)

    def one_by_one(g, memory):
        alone = [
            layer(g, ids[b, :n].tolist(), memory=g.index(memory, np.s_[:, b]))
            for b, n in enumerate(lengths)
        ]
        ys = [g.concat([y, np.zeros((T - len(y), H))], 0) for y, _ in alone]
        return g.stack(ys), g.stack([h for _, h in alone])

    def together(g, memory, ids=ids):
        return layer(g, ids, lengths=lengths, memory=memory)

    memory = random((S, B, H))
    assert_agree(ours(together, cell, memory), ours(one_by_one, cell, memory))
    assert_same_on_every_graph(together, cell, memory, ids)


def test_batch_first_swaps_the_axes_of_features():
    cell, x = nn.LSTMCell(2, 3, rng=0, dtype=np.float64), random((B, T, 2))

    def by_hand(g, x):
        y, state = nn.Recurrent(cell)(g, g.transpose(x, (1, 0, 2)))
        return g.transpose(y, (1, 0, 2)), state

    assert_agree(ours(nn.Recurrent(cell, batch_first=True), cell, x), ours(by_hand, cell, x))


def test_mistakes_are_named():
    layer = nn.Recurrent(lambda g, x, h: (g.sum(x), h), batch_first=True)
    with pytest.raises(ValueError, match=r"\(2, 0, 3\), but it must be \(batch, time, features\)"):
        layer(Graph(), np.ones((2, 0, 3)))
    with pytest.raises(ValueError, match="output must have the batch axis first"):
        layer(Graph(), np.ones((2, 4, 3)))
    with pytest.raises(TypeError, match="unexpected keyword argument 'length'"):
        layer(Graph(), np.ones((2, 4, 3)), length=[1, 2])
