import numpy as np
import pytest

from tape import nn
from tests.nn.comparing import assert_agree, assert_same_on_every_graph, ours, random, theirs


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", [(19,), ((3, 19), 0.1), (19, None, False)])
def test_it_agrees_with_pytorch(options, dtype):
    torch = pytest.importorskip("torch")
    layer = nn.RMSNorm(*options, dtype=dtype)
    peer = torch.nn.RMSNorm(*options, dtype=getattr(torch, dtype.__name__))
    layer.load_state_dict({name: random(x.shape) for name, x in layer.state_dict().items()})
    peer.load_state_dict({name: torch.tensor(x) for name, x in layer.state_dict().items()})
    x = random((2, 3, 19), dtype, seed=5) + 1
    assert_agree(ours(layer, layer, x), theirs(peer, peer, x))


@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 1e30), (np.float64, 1e300)])
def test_no_square_overflows_or_underflows(dtype, scale):
    layer, x = nn.RMSNorm(19, eps=0, dtype=dtype), random((3, 19), dtype, seed=5)
    for factor in (scale, 1 / scale):
        y, dx, dweight = ours(layer, layer, x * factor)
        assert_agree([y, dx * factor, dweight], ours(layer, layer, x))


def test_zeros_stay_zeros():
    layer = nn.RMSNorm(4)
    y, dx, _ = ours(layer, layer, np.zeros(4, np.float32))
    assert not y.any() and np.isfinite(dx).all()


def test_it_is_the_same_compiled_and_lazy():
    layer = nn.RMSNorm(5, dtype=np.float64)
    assert_same_on_every_graph(layer, layer, random((3, 5), seed=5))
