import copy
import pickle

import numpy as np
import pytest

import tape
from tape import Graph, nn
from tests.nn.comparing import assert_agree, flatten, ours, random

KINDS = pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])


class Twin(nn.Module):
    """A fused layer's weights in composed cells, which read one unpadded example at a time."""

    def __init__(self, layer):
        self.directions, self.cells = 1 + layer.bidirectional, []
        weights = layer.parameters()
        for row in range(0, len(weights), 4):
            cell = getattr(nn, type(layer).__name__ + "Cell")(weights[row].shape[1], 5)
            cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh = weights[row : row + 4]
            self.cells.append(cell)

    def example(self, g, x, state):
        lasts = []
        for first in range(0, len(self.cells), self.directions):
            outputs = []
            for row, order in zip(range(first, first + self.directions), (1, -1), strict=False):
                start = tuple(part[row] for part in state)
                run = nn.Recurrent(self.cells[row])
                y, last = run(g, x[::order], start if len(start) == 2 else start[0])
                outputs.append(y[::order])
                lasts.append(flatten(last))
            x = g.concat(outputs)
        return x, *[g.stack(part) for part in zip(*lasts, strict=True)]

    def forward(self, g, x, state, lengths):
        with g:
            if x.ndim == 2:
                return self.example(g, x, flatten(state))
            results = []
            for b, length in enumerate(lengths or [len(x)] * x.shape[1]):
                y, *last = self.example(g, x[:length, b], [part[:, b] for part in flatten(state)])
                results.append([g.concat([y, np.zeros((len(x) - length, y.shape[1]))], 0), *last])
            return [g.stack(part, 1) for part in zip(*results, strict=True)]


@KINDS
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("layers", "bidirectional"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize(("batch", "lengths"), [((), None), ((3,), None), ((3,), [4, 6, 1])])
def test_a_fused_layer_agrees_with_its_composed_twin(
    name, dtype, layers, bidirectional, batch, lengths
):
    layer = getattr(nn, name)(3, 5, layers, bidirectional=bidirectional, rng=0, dtype=dtype)
    x, shape = random((6, *batch, 3), dtype), (layers * (1 + bidirectional), *batch, 5)
    for b, length in enumerate(lengths or []):
        x[length:, b] = np.nan
    state = random(shape, dtype, 2)
    state = (state, random(shape, dtype, 3)) if name == "LSTM" else state
    found, expected = [
        ours(lambda g, x, state, run=run: run(g, x, state, lengths), layer, x, state)
        for run in (layer, Twin(layer))
    ]
    assert_agree(found, expected)


@KINDS
@pytest.mark.parametrize("vocabulary", [4, 50])
def test_ids_with_a_table_stand_for_their_rows(name, vocabulary):
    layer = getattr(nn, name)(3, 5, 2, bidirectional=True, rng=0, dtype=np.float64)
    ids, table = np.random.default_rng(0).integers(0, vocabulary, (6, 2)), random((vocabulary, 3))
    padded = np.where(np.arange(6)[:, None] < [6, 2], ids, -1)
    found = ours(lambda g, table: layer(g, padded, lengths=[6, 2], table=table), layer, table)
    expected = ours(lambda g, table: layer(g, g.lookup(table, ids), None, [6, 2]), layer, table)
    assert_agree(found, expected)


@KINDS
def test_a_state_carried_to_a_new_graph_continues_the_sequence(name):
    layer, x = getattr(nn, name)(3, 5, 2, rng=0), random((8, 2, 3), np.float32)
    g = Graph()
    y, state = layer(g, x[:5])
    with pytest.raises(RuntimeError, match="another graph"):
        layer(Graph(), x[5:], state)
    g.backward(g.sum(y))
    assert_agree([layer(Graph(), x[5:], state)[0].data], [layer(Graph(), x)[0].data[5:]])


def test_a_state_may_be_plain_arrays_or_lists():
    layer, x, h = nn.LSTM(3, 2, rng=0, dtype=np.float64), random((4, 3)), random((1, 2))
    y, _ = layer(Graph(), x, (h, h))
    np.testing.assert_array_equal(layer(Graph(), x.tolist(), [h.tolist()] * 2)[0].data, y.data)


def test_dropout_acts_between_layers_and_only_in_training():
    layer, x = nn.GRU(3, 5, 2, dropout=1.0, rng=0), random((4, 2, 3), np.float32)
    plain = nn.GRU(3, 5, 2, rng=0)
    y, h = layer(Graph(), x)
    assert y.data.all()
    np.testing.assert_array_equal(h.data[0], plain(Graph(), x)[1].data[0])
    np.testing.assert_array_equal(y.data, layer(Graph(), 2 * x)[0].data)
    np.testing.assert_array_equal(
        layer(Graph(training=False), x)[0].data, plain(Graph(), x)[0].data
    )


def test_the_tape_has_one_entry_per_layer_however_long_the_sequence():
    g = Graph()
    nn.LSTM(3, 5, 2)(g, np.ones((100, 2, 3)))
    assert [entry.name for entry in g] == ["lstm", "lstm", "stack", "stack"]


def test_forget_bias_sets_the_forget_gates_alone():
    plain = nn.LSTM(3, 2, 2, bidirectional=True, rng=0).state_dict()
    for name, found in (
        nn.LSTM(3, 2, 2, bidirectional=True, forget_bias=1, rng=0).state_dict().items()
    ):
        if name.startswith("bias"):
            plain[name][2:4] = name.startswith("bias_ih")
        np.testing.assert_array_equal(found, plain[name])


def test_a_weight_that_is_replaced_is_the_one_used():
    first, second, x = nn.RNN(3, 2, rng=0), nn.RNN(3, 2, rng=1), np.ones((4, 3))
    for name, tensor in first.named_parameters().items():
        setattr(second, name, tensor)
    np.testing.assert_array_equal(first(Graph(), x)[0].data, second(Graph(), x)[0].data)


H = np.zeros((1, 2, 4))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((6, 2, 3), {}, r"LSTM: x has shape \(6, 2, 3\), but it must be \(time, batch, 5\)"),
        ((5,), {}, "x has shape"),
        ((0, 2, 5), {}, "empty"),
        ((6, 2), {"table": nn.Embedding(3, 5)}, r"embedding\.weight"),
        ((6, 3, 5), {"state": (H, H)}, r"state has shape \(1, 2, 4\).*needs \(1, 3, 4\)"),
        ((6, 2, 5), {"state": (H[0], H[0])}, "a row for each layer"),
        ((6, 2, 5), {"state": H}, r"pair \(h, c\)"),
        ((6, 2, 5), {"lengths": [6, 7]}, "from 0 to the 6 steps"),
        ((6, 2, 5), {"lengths": [6]}, "batch size is 2"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_is_recorded(shape, options, message):
    g = Graph()
    with pytest.raises((TypeError, ValueError), match=message):
        nn.LSTM(5, 4)(g, np.ones(shape), **options)
    assert len(g) == 0


@KINDS
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("V", [3, 20])  # fewer rows than steps, and more
def test_a_table_keeps_its_embeddings_padding_row(name, sparse, V):
    embed = nn.Embedding(V, 2, padding_idx=1, sparse=sparse, rng=0, dtype=float)
    layer = getattr(nn, name)(2, 3, bidirectional=True, rng=0, dtype=float)

    def shortcut(g, ids):
        return layer(g, ids, lengths=[3, 2], table=embed.weight)[0]

    def long_way(g, ids):
        return layer(g, embed(g, ids), lengths=[3, 2])[0]

    def penalty(run):
        return lambda g, ids: tape.grad(lambda g, w: g.sum(g.sin(g.mul(w, run(g, ids)))))(g, 0.5)

    def results(run):
        return ours(lambda g: run(g, np.array([[1, 2], [0, 1], [2, 0]])), embed)

    for form in (lambda run: run, tape.compile, penalty):
        assert_agree(found := results(form(shortcut)), results(form(long_way)))
        assert found[-1][:3].any(1).tolist() == [True, False, True]


def tied_to_another(embed):
    embed.weight = nn.Linear(2, 3, rng=0).weight
    return embed


@pytest.mark.parametrize(
    "changed",
    [
        tied_to_another,
        copy.deepcopy,
        lambda embed: pickle.loads(pickle.dumps(embed)),
        lambda embed: embed.with_parameters({"weight": tape.Tensor(np.ones((3, 2), "f"))}),
    ],
)
def test_the_padding_row_follows_the_weight_and_a_tied_read_out_trains_it(changed):
    embed, layer = changed(nn.Embedding(3, 2, padding_idx=0, rng=0)), nn.LSTM(2, 2, rng=0)
    for is_read_out in (False, True):
        g = Graph()
        y, _ = layer(g, [0, 1], table=embed.weight)
        g.backward(g.sum(g.linear(y, embed.weight) if is_read_out else y))
        assert embed.weight.grad[0].any() == is_read_out


def test_dropout_between_the_layers_of_one_layer_is_loud():
    with pytest.warns(UserWarning, match="num_layers=1"):
        nn.LSTM(2, 2, dropout=0.5)


def test_the_padding_row_follows_a_weight_that_is_an_argument():
    layer = nn.LSTM(2, 2, rng=0)

    def loss(g, table):
        return g.sum(layer(g, [0, 1], table=table)[0])

    step = tape.compile(loss)
    for padding_idx in (0, None, 1):
        weight = nn.Embedding(3, 2, padding_idx, rng=0).weight
        step(weight)
        for grad in (weight.grad, tape.grad(loss)(Graph(), weight).data):
            assert grad.any(1).tolist() == [padding_idx != 0, padding_idx != 1, False]
