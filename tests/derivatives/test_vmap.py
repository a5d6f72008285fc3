"""`vmap`, against loops and PyTorch. tests/ops/test_transforms.py takes it through every op."""

import copy
import gc
import inspect
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tape
from tape import Graph, Tensor, losses, nn


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def test_the_python_runs_once_and_each_op_is_one_entry():
    shapes, g = [], Graph()
    y = tape.vmap(lambda g, x: shapes.append(x.shape) or g.tanh(x))(g, Tensor(normal(50, 3)))
    assert (shapes, y.shape, len(g)) == ([(3,)], (50, 3), 1)


def test_axes_have_the_form_of_the_arguments_and_of_the_results():
    a, b, c, d = normal(2, 4), normal(4, 2, seed=1), normal(2, seed=2), normal(4, seed=3)

    def fn(g, pair, more, *, scale, name):
        return {"sum": g.add(pair[0], pair[1]) * scale, name: (more["c"] * 2, None, 7)}

    mapped = tape.vmap(fn, ((-1, 0), {"c": None}), {"sum": 1, "rest": (None, 0, 0)})
    found = mapped((a, b), {"c": c}, scale=d, name="rest")
    assert_allclose(found["sum"], (a + b.T) * d)
    assert_allclose(found["rest"][0], 2 * c)
    assert (found["rest"][1], found["rest"][2].tolist()) == (None, [7] * 4)


def test_a_result_shares_no_memory_and_a_shared_one_is_repeated():
    x, w = normal(3, 2), Tensor([1, 2])
    same, weights = tape.vmap(lambda g, x: (x, w))(x)
    assert not np.shares_memory(same, x) and weights.tolist() == [[1, 2]] * 3
    g, leaf = Graph(), Tensor(x)
    y = tape.vmap(lambda g, x: g.reshape(x, (2,)))(g, leaf)
    leaf.data[...] = 0
    assert (y.data == x).all() and not w.has_grad


def test_an_empty_batch():
    assert tape.vmap(lambda g, x: g.tanh(g.matmul(normal(4, 3), x)))(normal(0, 3)).shape == (0, 4)


def test_it_nests_in_itself():
    a, b = normal(3, 4), normal(5, 4, seed=1)
    outer = tape.vmap(tape.vmap(lambda g, x, y: g.vdot(x, y), (None, 0)), (0, None))
    assert_allclose(outer(a, b), a @ b.T)
    closing = tape.vmap(lambda g, x: tape.vmap(lambda g, y: g.vdot(x, y))(g, b))
    assert_allclose(tape.grad(lambda g, a: g.sum(closing(g, a)))(a), np.tile(b.sum(0), (3, 1)))


def cubic(g, w, x):
    return g.vdot(w, x) ** 3


def test_it_nests_over_and_under_each_derivative():
    w, v, xs = normal(3), normal(3, seed=1), normal(4, 3, seed=2)
    s, shared = xs @ w, (None, 0)
    hessians = 6 * s[:, None, None] * xs[:, :, None] * xs[:, None]

    def total(g, w):
        return g.sum(tape.vmap(cubic, shared)(g, w, xs))

    def along(g, x):
        return tape.jvp(lambda g, w: cubic(g, w, x), (w,), (v,), g=g)[1]

    def pulled(g, x):
        return tape.vjp(lambda g, w: cubic(g, w, x), g, w)[1](1.0)[0]

    def norms(g, w):
        return g.sum(tape.vmap(tape.grad(cubic), shared)(g, w, xs) ** 2)

    for _ in range(6):  # the later calls are compiled
        assert_allclose(tape.vmap(tape.hessian(cubic), shared)(w, xs), hessians)
        assert_allclose(tape.vmap(tape.hvp(cubic), (None, None, 0))(w, v, xs), hessians @ v)
        assert_allclose(tape.vmap(along)(xs), 3 * s**2 * (xs @ v))
        assert_allclose(tape.vmap(pulled)(xs), 3 * s[:, None] ** 2 * xs)
        assert_allclose(tape.hessian(total)(w), hessians.sum(0))
        assert_allclose(tape.jvp(total, (w,), (v,))[1], 3 * s**2 @ (xs @ v))
        assert_allclose(tape.grad(norms)(w), 36 * s**3 * (xs**2).sum(1) @ xs)


def test_it_nests_over_and_under_compile_and_runs_lazily():
    w, xs = Tensor(normal(3)), normal(4, 3, seed=2)
    expected = 3 * (xs @ w.data)[:, None] ** 2 * xs
    each = tape.vmap(tape.grad(tape.compile(cubic)), (None, 0))
    assert_allclose(each(w.data, xs), expected)
    assert_allclose(tape.compile(each, backward=False, strict=True)(w.data, xs).data, expected)
    g = Graph(lazy=True)
    g.backward(g.sum(tape.vmap(cubic, (None, 0))(g, g.mul(w, 1), xs)))
    assert_allclose(w.grad, expected.sum(0))


@pytest.mark.parametrize(
    "layer",
    [nn.LSTM, nn.GRU, lambda *sizes, rng: nn.Recurrent(tape.compile(nn.GRUCell(*sizes, rng=rng)))],
)
def test_a_gradient_for_each_example_of_a_language_model(layer):
    rng = np.random.default_rng(0)

    class Model(nn.Module):
        def __init__(self):
            self.table, self.rnn = nn.Embedding(7, 3, rng=0, padding_idx=0), layer(3, 4, rng=1)
            self.out = nn.Linear(4, 7, rng=2)

        def forward(self, g, ids, length):
            return self.out(g, self.rnn(g, self.table(g, ids[:, None]), lengths=length[None])[0])

    model, ids, lengths = Model(), rng.integers(7, size=(5, 6)), np.array([5, 1, 3, 0, 4])

    def loss(g, weights, ids, length):
        logits = model.with_parameters(weights)(g, ids[:-1], length)
        return losses.cross_entropy(g, logits, ids[1:, None])

    weights = {name: w.data for name, w in model.named_parameters().items()}
    for _ in range(5):
        found = tape.vmap(tape.grad(loss), (None, 0, 0))(weights, ids, lengths)
        for i in range(5):
            for name, dw in tape.grad(loss)(weights, ids[i], lengths[i]).items():
                assert found[name].dtype == np.float32
                assert_allclose(found[name][i], dw, atol=2e-6)
    assert not any(w.has_grad for w in model.parameters())


def test_a_sparse_table_gets_only_rows():
    table, ids, g = nn.Embedding(1000, 2, sparse=True), np.array([[3, 3], [9, 3]]), Graph()
    g.backward(g.sum(tape.vmap(lambda g, ids: table(g, ids))(g, ids)))
    rows, values = table.weight.nonzero_rows()
    assert (rows.tolist(), values.tolist()) == ([3, 9], [[3, 3], [1, 1]])


def own_noise(g, x):
    (x,) = g.operands(x)
    kept = g.rng.random(x.shape) < 0.5
    return g.record("noise", 2 * x.data * kept, (x,), lambda dy: x.accumulate(2 * dy * kept))


@pytest.mark.parametrize("noise", [lambda g, x: g.dropout(x, 0.5), own_noise])
def test_each_example_draws_its_own_mask_and_its_gradient_has_the_same(noise):
    def noisy(g, w, _):
        return g.sum(noise(g, w) * np.arange(1, 41))

    def twice(seed):
        rng = np.random.default_rng(seed)
        mapped = tape.vmap(tape.value_and_grad(noisy, training=True, rng=rng), (None, 0))
        return [mapped(np.ones(40), np.zeros(6)) for _ in range(6)]

    runs = twice(0)
    assert len({dw.tobytes() for _, each in runs for dw in each}) == 36
    for (values, each), (again, _) in zip(runs, twice(0), strict=True):
        assert_allclose(values, each.sum(1))
        assert (values == again).all()
    g, w = Graph(rng=np.random.default_rng(0)), Tensor(np.ones(40))
    g.backward(g.sum(y := tape.vmap(lambda g, _: noise(g, w))(g, np.zeros(6))))
    assert len({row.tobytes() for row in y.data}) == 6 and (w.grad == y.data.sum(0)).all()


def clip_gradient(g, x, limit):
    (x,) = g.operands(x)

    def backward(dy):
        x.grad[...] += np.clip(dy, -limit, limit, out=dy)

    return g.record("clip_gradient", x.data.copy(), (x,), backward)


def inverse(g, x):
    (x,) = g.operands(x)
    y = np.linalg.inv(x.data)
    return g.record("inverse", y, (x,), lambda dy: x.accumulate(-y.T @ dy @ y.T))


def pick(g, x, i):
    (x,) = g.operands(x)

    def backward(dy):
        dx = np.zeros_like(x.data)
        dx[i] = dy
        x.accumulate(dx)

    return g.record("pick", x.data[i], (x,), backward)


def test_a_users_closure_sees_each_example_even_on_a_shared_weight():
    w, xs = Tensor(normal(3, 3)), normal(4, 3, 3, seed=1)
    limits, ids = np.array([0.1, 0.2, 5, 0.4]), np.array([2, 0, 2, 1])

    def loss(g, x, limit, i):
        return g.sum(inverse(g, clip_gradient(g, w, limit) + x)) + g.sum(pick(g, w, i))

    with Graph() as g:
        g.backward(sum(loss(g, *one) for one in zip(xs, limits, ids, strict=True)))
    expected, g = w.grad.copy(), Graph()
    w.zero_grad()
    g.backward(g.sum(tape.vmap(loss)(g, xs, limits, ids)))
    assert_allclose(w.grad, expected)


@pytest.mark.parametrize("wrap", [lambda fn: fn, tape.grad])
@pytest.mark.parametrize(
    "ask", [lambda x: x > 0, lambda x: x.item(), lambda x: x, lambda x: np.ones(3)[(x > 0) * 1]]
)
def test_a_branch_on_a_batched_value_names_the_line_and_the_cure(wrap, ask):
    def branching(g, x):
        x = g.tanh(x)
        return x if ask(x) else -x

    lines = {inspect.getsourcelines(branching)[1] + 2, ask.__code__.co_firstlineno}
    with pytest.raises(
        TypeError, match=rf"g\.where.*test_vmap.py, line ({'|'.join(map(str, lines))})$"
    ):
        tape.vmap(wrap(branching))(normal(3))


def test_a_branch_on_a_shared_value_is_fine():
    mapped = tape.vmap(lambda g, s, x: g.neg(x) if g.sum(s) > 0 else x, (None, 0))
    assert [mapped([s], [1, 2]).tolist() for s in (1, -1) * 4] == [[-1, -2], [1, 2]] * 4


def test_an_id_out_of_range_and_a_write_before_backward_are_errors():
    with pytest.raises(IndexError, match="id 5 is out of range"):
        tape.vmap(lambda g, i: g.lookup(normal(3, 2), i))([0, 5])
    g, w = Graph(), Tensor([1.0, 2.0])
    loss = g.sum(tape.vmap(cubic, (None, 0))(g, w, Tensor(np.float32(normal(3, 2)))))
    w.data[0] = 5
    with pytest.raises(RuntimeError, match="has been written to"):
        g.backward(loss)


def test_a_value_that_leaks_is_an_error():
    kept = []
    tape.vmap(lambda g, x: kept.append(g.tanh(x)))(normal(3))
    with pytest.raises(TypeError, match="kept after the call"):
        Graph().exp(kept[0]).item()


def test_it_leaves_no_cycles():
    gc.collect()
    g = Graph()
    g.backward(g.sum(tape.vmap(tape.grad(cubic), (None, 0))(g, Tensor(normal(3)), normal(4, 3))))
    del g
    assert gc.collect() == 0


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda: tape.vmap(cubic)(normal(3), normal(4, 3)),
            ValueError,
            r"0 \(`w`\) has 3.*`x`\) has 4",
        ),
        (
            lambda: tape.vmap(tape.grad(cubic))({"a": normal(3)}, x=normal(4)),
            ValueError,
            r"0 \(`w\['a'\]`\) has 3, `x` has 4",
        ),
        (lambda: tape.vmap(cubic)(2.0, normal(4)), ValueError, "`w`.*float without axes.*None"),
        (lambda: tape.vmap(cubic, 1)(normal(4), normal(4)), ValueError, r"axis 1.*\(4,\)"),
        (lambda: tape.vmap(cubic, (0,))(normal(4), normal(4)), ValueError, "an entry for each"),
        (lambda: tape.vmap(cubic, None)(normal(4), normal(4)), ValueError, "some argument"),
        (lambda: tape.vmap(cubic, 0, None)(normal(4), normal(4)), ValueError, "out_axes has None"),
        (lambda: tape.vmap(cubic, 0, 1)(normal(4), normal(4)), ValueError, "out_axes has 1"),
        (lambda: tape.vmap(cubic, 0.5), TypeError, "whole numbers"),
        (lambda: tape.vmap(3), TypeError, "must be a function"),
        (lambda: tape.vmap(lambda g, x: "x")(normal(4)), TypeError, "not str"),
        (lambda: tape.vmap(cubic)(Graph().exp(Tensor([1])), [1]), TypeError, "graph first"),
    ],
)
def test_a_bad_call_is_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_gradients_for_each_example_match_pytorch():
    torch = pytest.importorskip("torch")
    W, xs = normal(4, 4) / 2, normal(5, 6, 4, seed=1)

    def rnn(tanh, W, xs):
        h = xs[0]
        for x in xs:
            h = tanh(W @ h + x)
        return (h * h).sum()

    theirs = torch.func.vmap(torch.func.grad(rnn, 1), (None, None, 0))
    ours = tape.vmap(tape.grad(lambda g, W, xs: rnn(g.tanh, W, xs)), (None, 0))
    assert_allclose(ours(W, xs), theirs(torch.tanh, torch.tensor(W), torch.tensor(xs)))


class Holder(nn.Module):
    def __init__(self, wrap):
        self.layer = wrap(nn.Linear(2, 1, rng=0))

    @tape.checkpoint
    def forward(self, g, x):
        return g.sum(self.layer(g, x))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: tape.vmap(layer, 1),
        tape.checkpoint,
        lambda x: tape.checkpoint(tape.compile(x)),
    ],
)
@pytest.mark.parametrize(
    "copied",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.with_parameters(
            {k: Tensor(w.data) for k, w in model.named_parameters().items()}
        ),
    ],
)
def test_a_module_keeps_the_weights_of_a_transformed_layer_and_a_copy_has_its_own(wrap, copied):
    model, x = Holder(wrap), np.float32([[1, 2], [3, 5]])
    twin, g = copied(model), Graph()
    g.backward(twin(g, x))
    found = {name: w.grad.ravel().tolist() for name, w in twin.named_parameters().items()}
    weight = [3, 8] if "mapped" in repr(model.layer) else [4, 7]
    assert found == {"layer.weight": weight, "layer.bias": [2]}
    assert len(g) == 1 and not any(w.has_grad for w in model.parameters())


def test_printing_works_and_the_outer_graph_is_refused(capsys):
    tape.vmap(lambda g, x: print(x, g.neg(x)))(np.ones(2))
    assert "Each example of Tensor([-1., -1.]" in capsys.readouterr().out
    g = Graph()
    with pytest.raises(TypeError, match="another graph"):
        tape.vmap(lambda _, x: g.tanh(x))(g, normal(3))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("fn", "values", "slope"),
    [
        (lambda g, w, i: w[i], [0, 1, 1], [1, 2]),
        (lambda g, w, i: g.index(w, (i, None)), [0, 1, 1], [1, 2]),
        (lambda g, w, mask: g.where(mask, w, 0), [[True, False], [True, True]], [2, 1]),
    ],
)
def test_a_mapped_buffer_may_be_reused_before_backward(fn, values, slope, lazy):
    w, buffer, g = Tensor([1.0, 2.0]), np.array(values), Graph(lazy=lazy)
    loss = g.sum(tape.vmap(fn, (None, 0))(g, w, buffer))
    buffer[...] = 0
    g.backward(loss)
    assert w.grad.tolist() == slope


def test_gradients_by_integers_are_in_float64_as_for_one_example():
    slopes = tape.vmap(tape.grad(lambda g, x: g.exp(x)))(np.arange(3))
    assert slopes.dtype == np.float64
    np.testing.assert_allclose(slopes, np.exp(np.arange(3)), rtol=1e-12)


@pytest.mark.parametrize("draw", [lambda rng, a: rng.shuffle(a), lambda rng, a: rng.random(out=a)])
def test_a_draw_in_place_is_refused_and_compiled_it_runs_in_python(draw):
    @tape.op
    def noisy(g, x):
        draw(g.rng, noise := np.arange(5.0))
        return g.mul(x, noise)

    with pytest.raises(TypeError, match="in place"):
        tape.vmap(noisy)(np.ones((2, 5)))
    step, rng = (
        tape.compile(noisy, backward=False, rng=np.random.default_rng(0)),
        np.random.default_rng(0),
    )
    draw(rng, expected := np.arange(5.0))
    with pytest.warns(Warning, match="runs its Python"):
        assert step(np.ones(5)).data.tolist() == expected.tolist()
