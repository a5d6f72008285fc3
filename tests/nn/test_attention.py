import numpy as np
import pytest

import tape
from tape import Graph, nn
from tests.nn.comparing import assert_agree, assert_same_on_every_graph, ours, random, theirs
from tests.ways import every_way, value_and_gradient

LENGTHS = np.array([5, 2, 3])
PADDING = np.arange(5)[:, None] >= LENGTHS


def make(dtype=np.float64, **options):
    layer, rng = nn.MultiheadAttention(6, 2, **options, dtype=dtype), np.random.default_rng(0)
    for parameter in layer.parameters():
        nn.init.normal(parameter, std=0.4, rng=rng)
    return layer


def with_peer(dtype, **options):
    torch = pytest.importorskip("torch")
    layer, peer = make(dtype, **options), torch.nn.MultiheadAttention(6, 2, **options)
    peer.to(getattr(torch, dtype.__name__))
    peer.load_state_dict({name: torch.tensor(x) for name, x in layer.state_dict().items()})
    return torch, layer, peer


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("bias", [False, True])
def test_causal_self_attention_agrees_with_pytorch(bias, batch, dtype):
    torch, layer, peer = with_peer(dtype, bias=bias)
    x, later = random((5, *batch, 6), dtype), torch.ones(5, 5).triu(1).bool()
    found = ours(lambda g, x: layer(g, x, causal=True)[0], layer, x)
    assert_agree(found, theirs(lambda x: peer(x, x, x, attn_mask=later)[0], peer, x))


@pytest.mark.parametrize("sizes", [{}, {"kdim": 2, "vdim": 7}])
def test_cross_attention_with_lengths_a_mask_and_a_bias_agrees_with_pytorch(sizes):
    torch, layer, peer = with_peer(np.float64, **sizes)
    shapes = (4, 3, 6), (5, 3, layer.kdim), (5, 3, layer.vdim), (3, 2, 4, 5)
    inputs = [random(shape, seed=seed) for seed, shape in enumerate(shapes)]
    mask = (random((3, 1, 4, 5)) > 0) | (np.arange(5) == 0)

    def mine(g, q, k, v, bias):
        return layer(g, q, k, v, lengths=LENGTHS, mask=mask, bias=bias)[0]

    def other(q, k, v, bias):
        scores = bias.masked_fill(torch.tensor(~mask), -np.inf).reshape(6, 4, 5)
        padding = torch.tensor(np.where(PADDING.T, -np.inf, 0))
        return peer(q, k, v, key_padding_mask=padding, attn_mask=scores)[0]

    assert_agree(ours(mine, layer, *inputs), theirs(other, peer, *inputs))


@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_steps_through_a_cache_are_the_whole_sequence(lengths):
    layer, x = make(), random((5, 3, 6))

    def in_pieces(g, x):
        ys, cache = [], None
        for start, end in [(0, 2), (2, 3), (3, 5)]:
            so_far = None if lengths is None else np.minimum(lengths, end)
            y, cache = layer(
                g, g.index(x, np.s_[start:end]), causal=True, cache=cache, lengths=so_far
            )
            ys.append(y)
        return g.concat(ys, 0), cache

    whole = ours(lambda g, x: layer(g, x, causal=True, lengths=lengths), layer, x)
    assert_agree(ours(in_pieces, layer, x), whole)


def test_a_cache_of_the_memory_serves_later_queries():
    layer, query, memory = make(), random((1, 3, 6)), random((5, 3, 6), seed=2)

    def cached(g, query, memory):
        _, cache = layer(g, np.ones((1, 3, 6)), memory)
        return layer(g, query, cache=cache, append=False, lengths=LENGTHS)[0]

    direct = ours(lambda g, *xs: layer(g, *xs, lengths=LENGTHS)[0], layer, query, memory)
    assert_agree(ours(cached, layer, query, memory), direct)


@pytest.mark.parametrize("cross", [False, True])
def test_padding_affects_nothing_and_a_length_may_be_zero(cross):
    layer, x, lengths = make(), random((5, 3, 6)), [5, 0, 3]
    padding, queries = np.arange(5)[:, None] >= lengths, [random((2, 3, 6))] * cross

    def run(g, x):
        return layer(g, *queries, x, lengths=lengths)[0]

    found = ours(run, layer, np.where(padding[..., None], np.nan, x))
    assert_agree(found, ours(run, layer, x))
    alone = layer(Graph(), *[q[:, 2] for q in queries], x[:3, 2])[0].data
    assert_agree([found[0][:3, 2]], [alone])
    assert cross or not found[0][padding].any()


@pytest.mark.parametrize("cross", [False, True])
def test_it_is_the_same_compiled_and_lazy(cross):
    layer, cache = make(), (random((1, 3, 2, 3)), random((1, 3, 2, 3), seed=2))

    def run(g, x, lengths):
        xs = [x] * (1 + cross)
        return layer(g, *xs, lengths=lengths, causal=True, cache=cache, mask=np.arange(6) != 1)

    assert_same_on_every_graph(run, layer, random((5, 3, 6)), LENGTHS)


X = np.ones((5, 2, 6))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([X[..., :4]], {}, r"query has shape \(5, 2, 4\), but it needs \(time, 2, 6\)"),
        ([X, X[:, :1]], {}, r"key has shape \(5, 1, 6\)"),
        ([X, None, X], {}, "a value needs its key"),
        ([X], {"mask": np.ones((2, 5, 5), bool)}, "for each example or for each head"),
        ([X], {"mask": np.full((5, 5), -np.inf), "lengths": [5, 2]}, "must be boolean"),
        ([X], {"lengths": [5, 6]}, "from 0 to the 5 steps"),
        ([X], {"lengths": [5]}, "one length for each example"),
        ([X], {"cache": (X, X)}, "pair of keys and values"),
        ([X], {"append": False}, "the cache alone"),
    ],
)
def test_a_wrong_argument_is_named(inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()(Graph(), *inputs, **options)


def test_the_heads_must_divide_the_width():
    with pytest.raises(ValueError, match=r"num_heads \(4\) must divide"):
        nn.MultiheadAttention(6, 4)


@every_way
def test_a_float_mask_is_judged_before_the_lengths_hide_its_ones(way):
    layer, x = nn.MultiheadAttention(2, 1, rng=0), np.ones((2, 1, 2))

    def attend(g, x, mask):
        return layer(g, x, mask=mask, lengths=[1])[0]

    assert not value_and_gradient(way, attend, x, np.array([[0.0, 1], [0, 1]]))[0].any()
    with pytest.raises(ValueError, match="float zeros"):
        value_and_gradient(way, attend, x, np.zeros((2, 2)))


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("batch_first", [False, True])
def test_batch_first_and_each_heads_weights_agree_with_pytorch(batch_first, batch):
    torch, layer, peer = with_peer(np.float64, batch_first=batch_first)
    q, k = (random((*batch, n, 6) if batch_first else (n, *batch, 6), seed=n) for n in (4, 5))
    lengths, padding = (LENGTHS, PADDING.T) if batch else (2, PADDING[:, 1])

    def other(q, k):
        return peer(q, k, k, key_padding_mask=torch.tensor(padding), average_attn_weights=False)

    found = ours(
        lambda g, q, k: layer(g, q, k, lengths=lengths, need_weights=True)[::2], layer, q, k
    )
    assert_agree(found, theirs(other, peer, q, k))
    assert_agree([layer(Graph(), q, k, lengths=lengths)[0].data], found[:1])


def test_dropout_acts_on_the_weights_and_only_in_training():
    layer, x = make(dropout=0.25), random((5, 3, 6))
    plain, _, whole = make()(Graph(), x, lengths=LENGTHS, need_weights=True)
    assert_agree([whole.data.sum(-1)], [np.stack([~PADDING.T] * 2, 1).astype(float)])
    assert_agree([layer(Graph(training=False), x, lengths=LENGTHS)[0].data], [plain.data])

    def run(g, x, **options):
        return layer(g, x, lengths=LENGTHS, **options)

    y, (_, v), weights = run(Graph(rng=np.random.default_rng(0)), x, need_weights=True)
    kept = weights.data > 0
    assert 0.6 < kept[whole.data > 0].mean() < 0.9
    assert_agree([weights.data], [kept * whole.data / 0.75])
    mixed = np.einsum("bhts,sbhd->tbhd", weights.data, v.data).reshape(5, 3, 6)
    assert_agree([y.data[~PADDING]], [layer.out_proj(Graph(), mixed).data[~PADDING]])
    assert_agree(ours(run, layer, x)[:1], [y.data])
    tape.gradcheck(lambda g, x: run(g, x)[0], x)


def test_weights_and_batch_first_are_the_same_on_every_graph():
    layer = make(batch_first=True)

    def run(g, x, lengths):
        return layer(g, x, lengths=lengths, causal=True, need_weights=True)

    assert_same_on_every_graph(run, layer, random((3, 5, 6)), LENGTHS)
    with pytest.raises(ValueError, match=r"key has shape \(5, 3, 6\), but it needs \(3, time, 6\)"):
        layer(Graph(), random((3, 5, 6)), random((5, 3, 6)))
