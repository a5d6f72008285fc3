"""Values and gradients against PyTorch, for each case in the table that it can express."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tape
from tape import Tensor
from tests.ops.table import DIFFERENTIABLE, graph, leaves
from tests.ops.test_second_order import curved, directions
from tests.ways import every_way, value_and_gradient

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def double(x):
    return torch.as_tensor(x, dtype=torch.float64)


def binary(function):
    return lambda a, b: function(double(a), double(b))


def reducing(function):
    def reduce(x, axis=None, keepdims=False):
        return function(x, tuple(range(x.ndim)) if axis is None else axis, keepdims)

    return reduce


def along_one_axis(function):
    def apply(x, axis=-1, **options):
        if not isinstance(axis, int):
            flat = tuple(range(x.ndim)) if axis is None else axis
            last = tuple(range(-len(flat), 0))
            moved = x.movedim(flat, last)
            return apply(moved.flatten(last[0]), **options).reshape(moved.shape).movedim(last, flat)
        return function(x.movedim(axis, -1), **options).movedim(-1, axis)

    return apply


def clip(x, low=None, high=None):
    return torch.clamp(x, *[None if bound is None else double(bound) for bound in (low, high)])


def attention(q, k, v, mask=None, causal=False, time_axis=0, bias=0, scale=None, offset=0):
    q, k, v = (x.movedim(time_axis, -2) for x in (q, k, v))
    allowed = np.tri(q.shape[-2], k.shape[-2], offset if causal else k.shape[-2], bool)
    bias = bias + torch.tensor(np.where(allowed & (True if mask is None else mask), 0, -np.inf))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        y = functional.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    return y.movedim(-2, time_axis)


def linear_scan(a, b, h=0):
    return torch.stack(
        [h := gate * h + x for gate, x in zip(*torch.broadcast_tensors(a, b), strict=True)]
    )


def pad(x, widths, value=0, mode="constant"):
    sides = np.broadcast_to(widths, (x.ndim, 2))[::-1].ravel().tolist()
    if mode == "reflect":
        pytest.skip("PyTorch reflects no further than the axis is long")
    if mode == "edge":
        return functional.pad(x[None], sides, "replicate")[0]
    return functional.pad(x - value, sides) + value


def cross_entropy(logits, target, mask=True):
    rows, target = logits.reshape(-1, logits.shape[-1]), torch.as_tensor(target)
    target = target.reshape(rows.shape if target.shape == logits.shape else -1)
    y = functional.cross_entropy(rows, target, ignore_index=-1, reduction="none")
    return y.reshape(logits.shape[:-1]) * torch.tensor(mask)


def conv1d(x, weight, bias=None, stride=1, dilation=1, padding="valid", groups=1):
    x = x.movedim(0, -1)
    if padding == "causal":
        x, padding = functional.pad(x, ((weight.shape[2] - 1) * dilation, 0)), "valid"
    if isinstance(padding, tuple):
        x, padding = functional.pad(x, padding), "valid"
    if padding == "same" and stride > 1:
        pytest.skip("PyTorch has no strided 'same' padding")
    return functional.conv1d(x, weight, bias, stride, padding, dilation, groups).movedim(-1, 0)


def recurrent(module):
    """Reversal is the second direction of a bidirectional layer; lengths are packed sequences."""

    def layer(
        x, weight_ih, weight_hh, bias_ih=None, bias_hh=None, state=None,
        lengths=None, reverse=False, table=None, **options,
    ):  # fmt: skip
        x, H = x if table is None else table[x], weight_hh.shape[1]
        net = module(x.shape[-1], H, bidirectional=True, dtype=torch.float64, **options)
        biases = [double([0] * len(weight_hh)) if b is None else b for b in (bias_ih, bias_hh)]
        weights = dict(zip(net.state_dict(), [weight_ih, weight_hh, *biases] * 2, strict=True))
        if state is not None:
            state = tuple(torch.stack([one, one]) for one in leaves(state))
            state = state if len(state) == 2 else state[0]
        if lengths is not None and 0 in lengths:
            pytest.skip("PyTorch packs no empty sequence")
        if lengths is not None:
            x = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        y, last = torch.func.functional_call(net, weights, (x, state))
        if lengths is not None:
            y, _ = torch.nn.utils.rnn.pad_packed_sequence(y)
        return y.split(H, -1)[reverse], *[one[int(reverse)] for one in leaves(last)]

    return layer


SAME_NAME = "neg exp expm1 sin cos erf log log1p sqrt abs tanh sigmoid matmul reshape broadcast_to"
SAME_NAME += " einsum swapaxes squeeze lgamma"
FUNCTIONAL = "relu leaky_relu elu selu softplus gelu silu linear"
TWINS = {
    **{name: getattr(torch, name) for name in SAME_NAME.split()},
    **{name: getattr(functional, name) for name in FUNCTIONAL.split()},
    "add": binary(torch.add),
    "sub": binary(torch.sub),
    "mul": binary(torch.mul),
    "div": binary(torch.div),
    "power": binary(torch.pow),
    "xlogy": binary(torch.xlogy),
    "maximum": binary(torch.maximum),
    "minimum": binary(torch.minimum),
    "logaddexp": binary(torch.logaddexp),
    "log_sigmoid": functional.logsigmoid,
    "min": reducing(torch.amin),
    "var": lambda x, axis=None, keepdims=False, ddof=0: x.var(
        axis, correction=ddof, keepdim=keepdims
    ),
    "std": lambda x, axis=None, keepdims=False, ddof=0: x.std(
        axis, correction=ddof, keepdim=keepdims
    ),
    "norm": reducing(lambda x, *how: torch.linalg.vector_norm(x, 2, *how)),
    "cumprod": lambda x, axis: x.cumprod(axis),
    "roll": lambda x, shift, axis=None: torch.roll(x, shift, axis),
    "sort": lambda x, axis=-1: (x.ravel().sort() if axis is None else x.sort(axis)).values,
    "logcumsumexp": lambda x, axis: x.logcumsumexp(axis),
    "linear_scan": linear_scan,
    "expand_dims": lambda x, axis: x.reshape(np.expand_dims(np.empty(x.shape), axis).shape),
    "flip": lambda x, axis: x.flip(axis),
    "pad": pad,
    "take_along_axis": lambda x, ids, axis: x.take_along_dim(
        torch.tensor(ids) % x.shape[axis], axis
    ),
    "clip": clip,
    "cumsum": lambda x, axis: x.cumsum(axis),
    "where": lambda condition, a, b: torch.where(torch.tensor(condition), a, b),
    "vdot": lambda a, b: torch.vdot(a.ravel(), b.ravel()),
    "sum": reducing(torch.sum),
    "mean": reducing(torch.mean),
    "max": reducing(torch.amax),
    "logsumexp": reducing(lambda x, *how: torch.logsumexp(x, *how) if x.ndim else x.logsumexp(0)),
    "softmax": along_one_axis(lambda x: x.softmax(-1)),
    "log_softmax": along_one_axis(lambda x: x.log_softmax(-1)),
    "instance_norm": along_one_axis(lambda x, **eps: functional.layer_norm(x, x.shape[-1:], **eps)),
    "transpose": lambda x, axes=(1, 0): x.permute(axes),
    "concat": lambda xs, axis=-1: torch.cat(xs, axis),
    "stack": lambda xs, axis=0: torch.stack(xs, axis),
    "split": lambda x, parts=0, axis=-1, sizes=None: x.split(sizes or x.shape[axis] // parts, axis),
    "lookup": lambda table, ids: functional.embedding(torch.tensor(ids), table),
    "maxout": lambda xs: torch.stack(xs).amax(0),
    "dot_product_attention": attention,
    "softmax_cross_entropy": cross_entropy,
    "conv1d": conv1d,
    "rnn": recurrent(torch.nn.RNN),
    "gru": recurrent(torch.nn.GRU),
    "lstm": recurrent(torch.nn.LSTM),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", [case for case in DIFFERENTIABLE if case.op in TWINS], ids=repr)
def test_values_and_gradients_match_pytorch(case):
    ours = [Tensor(x) for x in case.arrays()]
    theirs = [torch.tensor(x, requires_grad=True) for x in case.arrays()]
    args, kwargs = case.arguments(*theirs)
    expected = leaves(TWINS[case.op](*args, **kwargs))
    g, rng = graph(), np.random.default_rng(0)
    ys = case.run(g, *ours)
    dys = [rng.normal(size=y.shape) for y in ys]
    g.backward(g.sum(g.stack([g.vdot(y, dy) for y, dy in zip(ys, dys, strict=True)])))
    torch.autograd.backward(expected, [double(dy) for dy in dys])
    for y, twin in zip(ys, expected, strict=True):
        assert y.shape == twin.shape
        assert_allclose(y.data, twin.detach().numpy(), rtol=1e-10, atol=1e-12)
    for x, twin in zip(ours, theirs, strict=True):
        assert_allclose(x.grad, twin.grad.numpy(), rtol=1e-10, atol=1e-12)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", [case for case in DIFFERENTIABLE if case.op in TWINS], ids=repr)
def test_second_derivatives_match_pytorch(case):
    def loss(*xs):
        args, kwargs = case.arguments(*xs)
        rng, ys = np.random.default_rng(1), leaves(TWINS[case.op](*args, **kwargs))
        return sum((double(rng.normal(size=y.shape)) * y.sin()).sum() for y in ys)

    xs, vs = case.arrays(), directions(case)
    _, expected = torch.autograd.functional.vhp(loss, *[tuple(map(double, x)) for x in (xs, vs)])
    found = tape.hvp(curved(case))(dict(enumerate(xs)), dict(enumerate(vs)))
    for ours, theirs in zip(found.values(), expected, strict=True):
        assert_allclose(ours, theirs.numpy(), rtol=1e-9, atol=1e-11)


@every_way
@pytest.mark.parametrize(("padding", "zeros"), [(1, (1, 1)), (4, (4, 4)), ((0, 3), (0, 3))])
def test_a_strided_convolution_takes_numbers_as_padding(way, padding, zeros):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(6, 2, 3)), rng.normal(size=(4, 3, 3))
    layer = tape.nn.Conv1d(3, 4, 3, 2, padding=padding, bias=False, dtype=float)
    layer.weight.data = weight
    y, dx = value_and_gradient(way, layer, x, dtype=float)
    theirs = torch.tensor(x, requires_grad=True)
    padded = torch.nn.functional.pad(theirs.permute(1, 2, 0), zeros)
    expected = torch.nn.functional.conv1d(padded, torch.tensor(weight), stride=2)
    expected.sum().backward()
    assert_allclose(y, expected.detach().permute(2, 0, 1).numpy(), atol=1e-12)
    assert_allclose(dx, theirs.grad.numpy(), atol=1e-12)
