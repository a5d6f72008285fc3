"""A compiled function gives what the plain tape gives, call after call."""

from pathlib import Path

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, losses, nn, optim
from tape.machine import strips
from tape.trees import mapped
from tests.ops.table import CASES, leaves
from tests.programs import Program

pytestmark = pytest.mark.filterwarnings("error:tape.compile")


class Twins:
    """Calls `fn` compiled and on the plain tape, from equal random states, and compares."""

    def __init__(self, fn, params=(), tolerance=1e-10, **options):
        self.fn, self.params, self.tolerance = fn, list(params), tolerance
        self.backward = options.get("backward", True)
        self.rng = np.random.default_rng(5)
        self.step = tape.compile(fn, rng=np.random.default_rng(5), **options)

    def gradients(self, args):
        tensors = self.params + [x for x in leaves(args) if isinstance(x, Tensor)]
        found = [x.grad.copy() for x in tensors]
        for x in tensors:
            x.zero_grad()
        return found

    def __call__(self, *args):
        with Graph(record=self.backward, rng=self.rng) as g:
            expected = self.fn(g, *args)
        if self.backward:
            g.backward(leaves(expected)[0])
        expected = [y.data for y in leaves(expected)] + self.gradients(args)
        result = self.step(*args)
        found = [y.data for y in leaves(result)] + self.gradients(args)
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=self.tolerance * scale)
        return result


def weighted(g, ys):
    """A loss that gives each entry of each y its own dy."""
    rng, total = np.random.default_rng(1), 0.0
    for y in ys:
        total = g.add(total, g.vdot(y, rng.normal(size=y.shape)))
    return total


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_every_op_agrees_with_the_plain_tape(case, dtype):
    def is_input(x):
        shapes_the_result = case.op in ("index", "put") and getattr(x, "dtype", None) == np.bool_
        return isinstance(x, Tensor | np.ndarray) and not shapes_the_result

    def fn(g, *given):
        given = iter(given)
        args, kwargs = mapped(lambda x: next(given) if is_input(x) else x, template)
        ys = case.call(g, args, kwargs)
        return (weighted(g, ys), *ys) if case.differentiable else ys

    twins = Twins(
        fn, tolerance=2e-5 if dtype is np.float32 else 1e-11, backward=case.differentiable
    )
    for seed in range(2):
        template = case.arguments(*map(Tensor, case.arrays(dtype, seed)))
        twins(*[x for x in leaves(template) if is_input(x)])


@pytest.mark.parametrize("seed", range(120))
def test_random_programs_agree_with_the_plain_tape(seed):
    program = Program(seed, steps=8)
    params = [Tensor(x) for x in program.arrays()[1:]]
    twins = Twins(lambda g, x: program(g, x, *params), params)
    for values in range(2):
        x, *rest = program.arrays(seed=values)
        for param, new in zip(params, rest, strict=True):
            param.data[...] = new
        twins(Tensor(x))


EDGES = np.array([-np.inf, -2.0, -0.0, 0.0, 1.0, 1.0, 3.0, np.inf, np.nan])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("op", ["maximum", "minimum", "xlogy", "mul", "sub"])
def test_binary_ops_agree_at_ties_infinities_and_nan(op):
    twins = Twins(lambda g, a, b: (g.sum(y := getattr(g, op)(a, b)), y))
    a, b = np.meshgrid(EDGES, EDGES)
    twins(Tensor(a), Tensor(b))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("op", ["abs", "relu", "selu", "sqrt", "log", "log1p", "exp", "gelu"])
def test_unary_ops_agree_at_kinks_infinities_and_nan(op):
    Twins(lambda g, x: (g.sum(y := getattr(g, op)(x)), y))(Tensor(EDGES))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("op", ["softmax", "log_softmax", "logsumexp", "max"])
def test_rows_with_banned_classes_and_ties_agree(op):
    rows = np.array([[-np.inf] * 3, [0, -np.inf, 0], [4, 4, 1], [1000, 0, -1000], [1, np.nan, 2]])
    Twins(lambda g, x: (weighted(g, [y := getattr(g, op)(x, axis=-1)]), y))(Tensor(rows))


CELLS = [nn.RNNCell, nn.GRUCell, nn.LSTMCell, nn.MultiplicativeLSTMCell, nn.NestedLSTMCell]
CELLS += [nn.DeltaRNNCell, nn.IndRNNCell, nn.LayerNormLSTMCell, nn.SLSTMCell]


def language_model(cell_class, size=7):
    """With tied weights, dropout and a mask."""
    table = Tensor(np.random.default_rng(0).normal(size=(9, size)))
    cell = cell_class(size, size, rng=1, dtype=np.float64)

    def fn(g, ids, targets, mask, state):
        total = 0.0
        for t in range(len(ids)):
            h, state = cell(g, g.dropout(g.lookup(table, ids[t]), 0.2), state)
            total = total + losses.cross_entropy(g, g.linear(h, table), targets[t], mask=mask[t])
        return total, state

    return fn, [table, *cell.parameters()]


@pytest.mark.parametrize("batch", [(), (2,), (13,)])
@pytest.mark.parametrize("cell_class", CELLS)
def test_training_a_cell_agrees_at_every_step(cell_class, batch):
    fn, params = language_model(cell_class)
    twins, rng, state = Twins(fn, params), np.random.default_rng(2), None
    sgd = optim.SGD(params, lr=0.1)
    for _ in range(4):
        ids, targets = rng.integers(0, 9, (2, 8, *batch))
        mask = rng.random(ids.shape) < 0.8
        _, state = twins(ids, np.where(mask, targets, -1), mask, state)
        for p in params:
            p.grad = rng.normal(size=p.shape)
        sgd.step()


def test_large_weight_gradients_agree():
    fn, params = language_model(nn.LSTMCell, size=96)
    twins, ids = Twins(fn, params), np.random.default_rng(0).integers(0, 9, (12, 25))
    twins(ids, ids[::-1], np.ones(ids.shape), None)
    assert "plus_product in Python" in str(twins.step) or "add_outer_products" in str(twins.step)


def test_products_of_one_weight_are_merged_only_where_that_is_safe():
    rng = np.random.default_rng(0)
    w, u = Tensor(rng.normal(size=(4, 4)) / 2), Tensor(rng.normal(size=(4, 4)) / 2)

    def fn(g, xs):
        g.matmul(w, g.mul(xs[0], np.nan))  # leads nowhere, so must add nothing to w's gradient
        ys = [g.matmul(u, g.tanh(g.matmul(w, x))) for x in xs[:7]]
        ys += [g.matmul(w, g.tanh(g.matmul(u, x))) for x in xs[7:]]
        return weighted(g, ys)

    for length in (7, 14):
        twins, xs = Twins(fn, [w, u]), rng.normal(size=(length, 4))
        twins(xs)
        twins.step(xs)
        assert all(grad.any() and np.isfinite(grad).all() for grad in twins.gradients(()))


def test_a_computed_weight_gets_its_gradient_before_passing_it_on():
    w = Tensor(np.random.default_rng(0).normal(size=(5, 5)))

    def fn(g, h):
        weight = g.dropout(g.tanh(w), 0.3)
        for _ in range(4):
            h = g.tanh(h @ weight.T + weight[0])
        return g.sum(h)

    for shape in ((5,), (3, 5)):
        twins = Twins(fn, [w])
        twins(np.ones(shape))
        twins(-np.ones(shape))


def test_an_input_of_width_zero_works():
    cell = nn.GRUCell(0, 3, rng=0, dtype=np.float64)
    twins = Twins(lambda g, x, h: g.sum(cell(g, x, h)[0]), cell.parameters())
    for batch in ((), (4,)):
        twins(np.zeros((*batch, 0)), Tensor(np.ones((*batch, 3))))


def test_stacked_bidirectional_layers_agree():
    lstm = nn.LSTM(3, 4, num_layers=2, dropout=0.3, bidirectional=True, rng=0, dtype=np.float64)
    twins = Twins(lambda g, x: weighted(g, leaves(lstm(g, x))), lstm.parameters())
    for seed in range(2):
        twins(np.random.default_rng(seed).normal(size=(5, 2, 3)))


def test_a_sparse_table_agrees_alone_and_tied():
    table = nn.Embedding(6, 3, sparse=True, rng=0, dtype=np.float64).weight

    def alone(g, ids):
        return weighted(g, [g.tanh(g.lookup(table, i)) for i in ids] + [g.lookup(table, 2)])

    def tied(g, ids):
        return weighted(g, [g.linear(g.lookup(table, ids), table)])

    for fn in (alone, tied):
        twins = Twins(fn, [table])
        twins(np.array([[1, 1], [2, 5]]))
        twins(np.array([[0, 3], [3, 3]]))


def test_ops_inside_a_generator_are_recorded():
    w = Tensor([1.0, 2.0], dtype=float)

    def fn(g, x):
        return weighted(g, [g.stack(g.tanh(h) for h in [w * x, w + x]), g.concat(map(g.exp, [w]))])

    twins = Twins(fn, [w])
    twins(0.0)
    twins(1.0)


def test_lists_stay_lists_and_work_where_arrays_do():
    table = Tensor(np.random.default_rng(0).normal(size=(4, 4)))
    layer = nn.Recurrent(cell := nn.GRUCell(4, 4, rng=0, dtype=np.float64))

    def fn(g, ids, lengths, x):
        y, _ = layer(g, g.lookup(table, [[0, 0]] + ids[:-1]), lengths=lengths)  # noqa: RUF005
        return losses.cross_entropy(g, y, ids) + losses.cross_entropy(g, cell(g, x)[0], x)

    twins = Twins(fn, [table, *layer.parameters()])
    twins([[1, 2], [3, 0], [2, 2]], (3, 2), [0.1, 0.2, 0.3, 0.4])
    twins([[0, 1], [1, 1], [3, 0]], (1, 3), [0.5, 0.0, 0.0, 0.5])


@pytest.mark.parametrize(
    "fn",
    [
        lambda g, z: losses.kl_divergence(g, g.softmax(z), np.float32([1, 0])),
        lambda g, z: g.sum(g.xlogy(p := g.softmax(z), p)),
        lambda g, z: g.sum(g.where([True, False], g.div(1, g.exp(z / 1.5)), 0)),
    ],
)
def test_a_slope_that_alone_would_overflow_makes_no_nan(fn):
    z = Tensor([0.0, -95.0])
    tape.compile(fn)(z)
    assert np.isfinite(z.grad).all()
    Twins(fn, tolerance=1e-6)(Tensor(z.data))


def test_long_sums_and_huge_values_keep_the_plain_tapes_numbers():
    total = tape.compile(lambda g, x: g.sum(x, axis=0), backward=False)
    assert total(np.full((200_000, 2), 0.1, np.float32)).data.tolist() == [20_000] * 2
    normalised = tape.compile(lambda g, x: g.instance_norm(x), backward=False)
    assert normalised(np.float32([1e20, 3e20])).data.tolist() == [-1, 1]


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_agree_when_every_chain_is_cut_into_strips(seed, monkeypatch):
    monkeypatch.setattr(strips, "_STRIP", 8)
    program = Program(seed, steps=8)
    Twins(program)(*map(Tensor, program.arrays()))


@pytest.mark.parametrize("shape", [(96, 400), (97, 401), (40_000,)])
def test_a_long_chain_runs_in_strips_unless_it_reads_across_them(shape):
    rng = np.random.default_rng(0)
    x, gain = Tensor(rng.normal(size=shape)), Tensor(rng.normal(size=shape[-1]))

    def chain(g, x):
        return g.tanh(g.sigmoid(x * gain + 1) * x)

    def crossing(g, x):
        y = g.exp(x)
        return g.tanh(y[1:] * y[:-1] + y[0] * y[::-1][1:])

    for fn in (crossing, chain):
        twins = Twins(lambda g, x, fn=fn: (weighted(g, [y := fn(g, x)]), y), [gain])
        twins(x)
    assert ("1 sigmoid" in str(twins.step)) == (shape == (97, 401))  # a prime has no strips


@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_matrix_that_is_read_in_turns_gives_the_same_bits_at_each_call(batch):
    rng = np.random.default_rng(0)
    w, x = Tensor(rng.normal(size=(301, 301)) / 20), Tensor(rng.normal(size=(*batch, 301)))
    twins = Twins(lambda g, x: g.sum(g.tanh(g.linear(g.tanh(g.linear(g.linear(x, w), w)), w))), [w])
    twins(x)
    assert "_again" in str(twins.step)
    runs = [(twins.step(x).item(), *[d.tobytes() for d in twins.gradients(x)]) for _ in range(3)]
    assert len(set(runs)) == 1


@pytest.mark.parametrize("folder", ["compiler", "recorder", "lazy", "machine", "derivatives"])
def test_the_compiler_holds_no_ops_name(folder):
    paths = list((Path(tape.__file__).parent / folder).rglob("*.py"))
    assert paths
    text = "".join(path.read_text("utf-8") for path in paths)
    assert [op for op in ("lstm", "softmax", "sigmoid", "relu", "conv1d") if op in text] == []
