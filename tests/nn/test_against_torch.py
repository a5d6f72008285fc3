"""Whatever PyTorch also has takes its weights, and gives its values and gradients."""

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, nn
from tests.nn.comparing import assert_agree, nested, ours, random, theirs

torch = pytest.importorskip("torch")
DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])


def pair(name, *args, dtype="float32", **options):
    """Our layer and PyTorch's, with the same random weights."""
    torch.manual_seed(0)
    peer = getattr(torch.nn, name)(*args, **options, dtype=getattr(torch, dtype))
    for parameter in peer.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    layer = getattr(nn, name)(*args, **options, dtype=dtype)
    assert list(layer.named_parameters()) == list(dict(peer.named_parameters()))
    layer.load_state_dict(peer.state_dict())
    return layer, peer


def state_for(name, shape, dtype):
    h, c = random(shape, dtype, 2), random(shape, dtype, 3)
    return (h, c) if name.startswith("LSTM") else h


@DTYPES
@pytest.mark.parametrize("batch", ["one", "batch", "padded"])
@pytest.mark.parametrize(
    ("layers", "bidirectional", "bias", "has_state"),
    [
        (1, False, True, True),
        (1, True, False, False),
        (3, False, True, False),
        (2, True, True, True),
    ],
)
@pytest.mark.parametrize(
    ("name", "options"), [("RNN", {}), ("RNN", {"nonlinearity": "relu"}), ("GRU", {}), ("LSTM", {})]
)
def test_sequence_layers(name, options, layers, bidirectional, bias, has_state, batch, dtype):
    options = {**options, "bidirectional": bidirectional, "bias": bias}
    layer, peer = pair(name, 3, 5, layers, **options, dtype=dtype)
    B, lengths = (() if batch == "one" else (4,)), [2, 6, 1, 5] if batch == "padded" else None
    x = random((7, *B, 3), dtype)
    state = state_for(name, (layers * (1 + bidirectional), *B, 5), dtype) if has_state else None

    def run_peer(x, state):
        if lengths is None:
            return peer(x, state)
        rnn = torch.nn.utils.rnn
        y, state = peer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False), state)
        return rnn.pad_packed_sequence(y, total_length=7)[0], state

    found = ours(lambda g, x, state: layer(g, x, state, lengths), layer, x, state)
    assert_agree(found, theirs(run_peer, peer, x, state))


@DTYPES
@pytest.mark.parametrize("batch", [(), (4,)])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", ["RNNCell", "GRUCell", "LSTMCell"])
def test_cells(name, bias, batch, dtype):
    cell, peer = pair(name, 3, 5, bias, dtype=dtype)
    inputs = random((*batch, 3), dtype), state_for(name, (*batch, 5), dtype)
    found = ours(lambda g, x, state: cell(g, x, state)[1], cell, *inputs)
    assert_agree(found, theirs(peer, peer, *inputs))


@DTYPES
@pytest.mark.parametrize("shape", [(4, 3), (2, 5, 4, 3)])
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Linear", (3, 2)),
        ("Linear", (3, 2, False)),
        ("LayerNorm", (3,)),
        ("LayerNorm", ((4, 3), 0.1)),
        ("LayerNorm", (3, 1e-5, False)),
        ("LayerNorm", (3, 1e-5, True, False)),
    ],
)
def test_layers(name, args, shape, dtype):
    layer, peer = pair(name, *args, dtype=dtype)
    x = random(shape, dtype)
    assert_agree(ours(layer, layer, x), theirs(peer, peer, x))


@DTYPES
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("padding_idx", [None, 0, -2])
def test_embedding(padding_idx, sparse, dtype):
    _, peer = pair("Embedding", 5, 3, padding_idx, dtype=dtype)
    layer = nn.Embedding(5, 3, padding_idx, sparse=sparse, dtype=dtype)
    layer.load_state_dict(peer.state_dict())
    ids = np.array([[0, 3, 3], [1, 1, 0]])
    found = ours(lambda g: layer(g, ids), layer)
    assert_agree(found, theirs(lambda: peer(torch.tensor(ids)), peer))


@DTYPES
@pytest.mark.parametrize(
    ("padding", "stride", "zeros"),
    [("valid", 1, (0, 0)), ("valid", 3, (0, 0)), ("same", 1, (2, 2)), ("causal", 2, (4, 0))],
)
def test_conv1d(padding, stride, zeros, dtype):
    _, peer = pair("Conv1d", 3, 2, 3, stride, dilation=2, dtype=dtype)
    layer = nn.Conv1d(3, 2, 3, stride, dilation=2, padding=padding, dtype=dtype)
    layer.load_state_dict(peer.state_dict())

    def run_peer(x):
        return peer(torch.nn.functional.pad(x.permute(1, 2, 0), zeros)).permute(2, 0, 1)

    x = random((11, 4, 3), dtype)
    assert_agree(ours(layer, layer, x), theirs(run_peer, peer, x))


@pytest.mark.parametrize("name", ["Linear", "Embedding", "LayerNorm", "RNN", "GRU", "LSTM"])
def test_weights_move_both_ways_through_safetensors(name, tmp_path):
    from safetensors.torch import load_file, save_file

    args, options = ((4,) if name == "LayerNorm" else (4, 6)), {}
    if name.isupper():
        options = {"num_layers": 2, "bidirectional": True}
    x = np.array([3, 0]) if name == "Embedding" else random((5, 2, 4), np.float32)
    _, peer = pair(name, *args, **options)
    layer, second = getattr(nn, name)(*args, **options), type(peer)(*args, **options)
    save_file(peer.state_dict(), tmp_path / "theirs.safetensors")
    layer.load_state_dict(tape.load(tmp_path / "theirs.safetensors"))
    tape.save(tmp_path / "ours.safetensors", layer)
    second.load_state_dict(load_file(tmp_path / "ours.safetensors"))
    found = nested(lambda y: y.data, layer(Graph(), x))
    for model in (peer, second):
        expected = nested(lambda y: y.detach().numpy(), model(torch.tensor(x)))
        assert_agree(found[:1], expected[:1])


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Linear", (100, 400)),
        ("Embedding", (100, 100)),
        ("Conv1d", (20, 400, 5)),
        ("LayerNorm", (3,)),
        ("LSTM", (20, 100)),
        ("GRUCell", (20, 130)),
    ],
)
def test_weights_start_with_pytorchs_distribution(name, args):
    torch.manual_seed(0)
    peer = getattr(torch.nn, name)(*args).state_dict()
    for key, values in getattr(nn, name)(*args, rng=0).state_dict().items():
        expected = peer[key].numpy()
        assert values.std() == pytest.approx(expected.std(), rel=0.1)
        assert abs(values).max() == pytest.approx(abs(expected).max(), rel=0.2)


@pytest.mark.parametrize("name", ["xavier_normal", "xavier_uniform", "orthogonal"])
def test_initialisers_have_pytorchs_spread(name):
    torch.manual_seed(0)
    expected = getattr(torch.nn.init, name + "_")(torch.empty(50, 80, 3), gain=2)
    found = getattr(nn.init, name)(Tensor(np.zeros((50, 80, 3))), gain=2, rng=0)
    assert found.data.std() == pytest.approx(float(expected.std()), rel=0.03)


@pytest.mark.parametrize("shape", [(4, 7, 3), (7, 3)])
@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_batch_first(name, shape):
    layer, peer = pair(name, 3, 5, 2, bidirectional=True, batch_first=True, dtype="float64")
    x, state = random(shape), state_for(name, (4, *shape[:-2], 5), "float64")
    found = ours(layer, layer, x, state)
    assert_agree(found, theirs(peer, peer, x, state))
    ids = np.arange(x.size // 3).reshape(shape[:-1]).tolist()
    assert_agree([layer(Graph(), ids, state, table=x.reshape(-1, 3))[0].data], found[:1])
