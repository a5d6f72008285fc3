import numpy as np
import pytest

from tape import Graph, nn
from tests.nn.comparing import assert_agree, assert_same_on_every_graph, ours, random

LENGTHS = np.array([5, 0, 3])
REAL = np.arange(5)[:, None] < LENGTHS


def make(**options):
    return nn.MinGRU(2, 4, 2, bidirectional=True, **options, rng=0, dtype=np.float64)


def step_by_step(g, layer, x, state):
    """One example with no padding, by the paper's formula."""
    lasts = []
    for level in range(2):
        outputs = []
        for suffix, order in [("", 1), ("_reverse", -1)]:
            W, b = (getattr(layer, f"{k}_ih_l{level}{suffix}", None) for k in ("weight", "bias"))
            hs = [g.index(state, len(lasts))]
            for row in x[::order]:
                z, u = g.split(g.linear(row, W, b), 2)
                with g:
                    hs.append((1 - g.sigmoid(z)) * hs[-1] + g.sigmoid(z) * u)
            outputs.append(hs[1:][::order])
            lasts.append(hs[-1])
        x = [g.concat(pair) for pair in zip(*outputs, strict=True)]
    return x, g.stack(lasts)


@pytest.mark.parametrize("bias", [False, True])
def test_a_padded_batch_is_its_examples_step_by_step(bias):
    layer, state = make(bias=bias), random((4, 3, 4), seed=2)
    x = np.where(REAL[..., None], random((5, 3, 2)), np.nan)

    def one_by_one(g, x, state):
        ys, lasts = [], []
        for b, length in enumerate(LENGTHS):
            rows = [g.index(x, (t, b)) for t in range(length)]
            y, last = step_by_step(g, layer, rows, g.index(state, np.s_[:, b]))
            ys.append(g.stack(y + [np.zeros(8)] * (5 - length)))
            lasts.append(last)
        return g.stack(ys, 1), g.stack(lasts, 1)

    found = ours(lambda g, x, state: layer(g, x, state, LENGTHS), layer, x, state)
    assert_agree(found, ours(one_by_one, layer, x, state))
    assert (found[1][:, 1] == state[:, 1]).all()


def test_one_example_may_be_read_in_windows():
    layer, x, g = nn.MinGRU(2, 4, 2, rng=0), random((6, 2)), Graph()
    (y, h), (_, middle) = layer(g, x), layer(g, x[:4])
    rest, last = layer(g, x[4:], middle)
    assert_agree([rest.data, last.data], [y.data[4:], h.data])
    assert y.dtype == np.float32


def test_ids_and_a_table_are_an_embedding():
    layer, model = make(), nn.Embedding(4, 2, padding_idx=1, rng=0, dtype=np.float64)
    ids = np.arange(15).reshape(5, 3) % 4
    found = ours(
        lambda g: layer(g, np.where(REAL, ids, -7), None, LENGTHS, table=model.weight), model
    )
    assert_agree(found, ours(lambda g: layer(g, model(g, ids), None, LENGTHS), model))


def test_it_is_the_same_compiled_and_lazy():
    layer, state = make(), random((4, 3, 4))
    assert_same_on_every_graph(
        lambda g, x, lengths: layer(g, x, state, lengths), layer, random((5, 3, 2)), LENGTHS
    )


@pytest.mark.parametrize(
    ("shape", "lengths", "message"),
    [
        ((0, 3, 2), None, "one step"),
        ((5, 3, 1), None, "x has shape"),
        ((5, 2), 6, "from 0 to the 5"),
    ],
)
def test_a_wrong_argument_is_named(shape, lengths, message):
    with pytest.raises(ValueError, match=f"MinGRU: .*{message}"):
        make()(Graph(), np.ones(shape), lengths=lengths)
