"""Exported models, run in onnxruntime against the plain tape, on other values than the examples."""

import functools
import inspect
import subprocess
import sys

import numba
import numpy as np
import pytest

import tape
from tape import Graph, Tensor, losses, nn, tracing
from tests.losses.table import CASES as LOSSES
from tests.onnx_export.models import CELLS, LAYERS, arrays, built, count, floats, onnx, run
from tests.ops.table import CASES, leaves


def check(fn, *inputs):
    """Export on zeros, so that a frozen value would show, and run on the inputs."""

    def blank(x):
        if isinstance(x, Tensor):
            return Tensor(np.zeros_like(x.data))
        return type(x)(0) if type(x) in (int, float) else x if x is None else np.zeros_like(x)

    tape.onnx.export(fn, *tape.trees.mapped(blank, inputs), path="m.onnx")
    onnx.checker.check_model("m.onnx", full_check=True)
    with Graph(record=False) as g, np.errstate(all="ignore"):
        expected = arrays(fn(g, *inputs))
    for y, wanted in zip(run(*inputs), expected, strict=True):
        assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(y, wanted, rtol=1e-5, atol=1e-5)
    return onnx.load("m.onnx")


# Every op, loss and layer

DRAWING = "random_uniform", "random_normal"
OPS = [case for case in CASES if case.op not in DRAWING]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", OPS, ids=repr)
def test_every_op(case, dtype):
    model = check(case.run, *case.arrays(dtype))
    if case.op in ("rnn", "gru", "lstm") and dtype is np.float32:
        assert count(model, case.op.upper()) == 1


def is_data(case, x):
    """A mask that indexes decides the result's shape, and so cannot be an input."""
    return isinstance(x, np.ndarray) and (x.dtype != bool or case.op not in ("index", "put"))


@pytest.mark.parametrize(
    "case", [c for c in OPS if any(is_data(c, x) for x in leaves(c._call))], ids=repr
)
def test_every_op_with_its_ids_lengths_and_masks_as_inputs(case):
    call = case.arguments(*case.arrays(np.float32))

    def fn(g, *inputs):
        rest = iter(inputs)
        return case.call(
            g, *tape.trees.mapped(lambda x: next(rest) if is_data(case, x) else x, call)
        )

    check(fn, *[x for x in leaves(call) if is_data(case, x)])


@pytest.mark.parametrize("reduction", ["none", "mean", "batchmean"])
@pytest.mark.parametrize("case", LOSSES, ids=str)
def test_every_loss(case, reduction):
    a, y = (x.astype(np.float32) if x.dtype.kind == "f" else x for x in case.draw((2, 3, 4)))
    check(lambda g, a, y: case(g, a, y, reduction=reduction), a, y)
    mask = np.float32([[1, 0, 0.5], [0, 1, 1]])
    check(lambda g, a, y, mask: case(g, a, y, mask=mask, reduction=reduction), a, y, mask)


X, IDS, LENGTHS = floats(5, 3, 4), np.arange(15).reshape(5, 3) % 7, np.array([2, 5, 0])
OTHER_LOSSES = {
    "ctc": (X, np.array([[1, 1], [3, -1], [2, 0]]), np.array([5, 3, 2]), np.array([2, 1, 0]))
}


NO_LOSSES = {"ctc_decode"}  # which takes no graph


@pytest.mark.parametrize("name", sorted({*losses.__all__} - NO_LOSSES - {x.name for x in LOSSES}))
def test_every_loss_that_takes_other_arguments(name):
    check(getattr(losses, name), *OTHER_LOSSES[name])


INPUTS = {"Embedding": (IDS,), "CRF": (X, IDS % 4, LENGTHS), "MultiheadAttention": (X, X, X)}


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer(name):
    layer = built(name)
    model = check(layer, *INPUTS.get(name, [X[0] if name in CELLS else X]))
    assert {x.name for x in model.graph.initializer} == set(layer.named_parameters())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", CELLS)
def test_every_cell_over_a_sequence(name, compiled):
    cell = tape.compile(built(name)) if compiled else built(name)
    _, state = cell(Graph(record=False), X[0], None)
    check(cell, X[1], state)
    check(nn.Recurrent(cell), X)
    model = check(nn.Recurrent(cell, reverse=True), X, state, LENGTHS)
    assert all(x.name.startswith("cell.") for x in model.graph.initializer)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_a_fused_layer_is_a_node_for_each_layer_and_direction(name, bias):
    layer = built(name, num_layers=2, bidirectional=True, dropout=0.5, bias=bias)
    _, state = layer(Graph(record=False), X)
    padded = np.where((np.arange(5)[:, None] < LENGTHS)[..., None], X, np.nan)
    assert count(check(layer, padded, state, LENGTHS), name) == 4
    check(layer, X[:, 0], layer(Graph(record=False), X[:, 1])[1])
    table = Tensor(floats(7, 4))
    ids = np.where(np.arange(5)[:, None] < LENGTHS, IDS, -1)
    check(lambda g, ids, lengths: layer(g, ids, None, lengths, table=table), ids, LENGTHS)


def test_attention_with_lengths_and_with_a_cache():
    layer = built("MultiheadAttention")
    check(lambda g, x, lengths: layer(g, x, lengths=lengths), X, LENGTHS)
    _, cache = layer(Graph(record=False), X[:4], causal=True)
    check(lambda g, x, cache: layer(g, x, causal=True, cache=cache), X[4:], cache)


def test_min_gru_with_a_state_and_lengths():
    layer = built("MinGRU")
    check(layer, X, layer(Graph(record=False), X)[1], LENGTHS)


def test_a_fused_op_of_constants_alone():
    check(lambda g, x: g.add(x, g.gru(X, floats(12, 4), floats(12, 4))[0]), X)


def test_a_gradient_inside_the_function():
    layer = built("GRU")
    check(lambda g, x: tape.grad(lambda g, x: g.sum(layer(g, x)[0]))(g, x), Tensor(X))


# NumPy in a user's op


def as_op(function):
    @tape.op
    def custom(g, x):
        (x,) = g.operands(x)
        return g.record("custom", function(x.data).astype(x.dtype), (x,), None)

    return custom


ROWS, GRID = np.array([1, -1, 0]), np.array([[0], [2]])
KEYS = [
    np.s_[-1, ::-1], np.s_[3:0:-2, ..., None, -4], np.s_[2:2], np.s_[:, ROWS], np.s_[0, :, ROWS],
    np.s_[:, 1, ROWS], np.s_[:, GRID, ROWS], np.s_[GRID, ::-1, ROWS], np.s_[:, ROWS, None, ROWS],
    np.s_[:, ROWS, ..., ROWS], np.s_[..., GRID], np.s_[:, X[0] > 0], np.s_[None, X[..., 0] > 0, 1],
    np.s_[np.array(1), 1:], np.s_[..., np.uint8([3, 0])], np.s_[1, ..., X[0] > 0],
    np.s_[..., None, X[0, :, 0] > 0, 2],
]  # fmt: skip


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_an_index_reads_writes_and_adds_as_in_numpy(key):
    def changed(x):
        y = x.copy()
        y[key] = 2 * x[key]
        np.add.at(y, key, x[key])
        return y

    check(as_op(lambda x: x[key].copy()), X)
    check(as_op(changed), X)


UNARY = "log1p expm1 log2 log10 exp2 positive fabs trunc isnan isinf isfinite sign floor ceil rint"
UNARY += " reciprocal tan sinh cosh arcsin arccos arctan arcsinh arccosh arctanh logical_not"
BINARY = "logaddexp remainder floor_divide fmod not_equal less_equal logical_xor maximum minimum"


@pytest.mark.parametrize("name", UNARY.split() + BINARY.split())
def test_a_ufunc(name):
    ufunc = getattr(np, name)
    x = np.float32([-2.5, -1, -0.3, 0.4, 1, 1.5, 7])
    check(as_op(lambda x: ufunc(*[x, x[:, None]][: ufunc.nin])), x)


def test_integers_and_booleans():
    def fn(g, a, b):
        return a // 3, a % -3, a * a, ~a, a.min(), np.where(b, b, ~b), b + b, b.max(), b.argmax()

    check(fn, np.int8([-7, 0, 5]), np.array([False, True, True]))


def test_integers_are_divided_exactly_and_within_the_specification():
    a, b = np.array([[2**62 + 1], [-(2**63)], [-7], [7], [0]]), np.array([3, -3, 1, -1, 0, 2**60])
    model = check(lambda g, a, b: (a // b, a % b, np.fmod(a, b)), a, b)
    assert count(model, "Mod") == 0
    for found, ufunc in zip(run(a, b), (np.floor_divide, np.remainder, np.fmod), strict=True):
        with np.errstate(all="ignore"):
            assert found.tolist() == ufunc(a, b).tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_nan_wins_among_the_largest_and_the_smallest(dtype):
    x = np.where(np.eye(20, 19), np.nan, floats(20, 19)).astype(dtype)

    def fn(g, x):
        pairs = g.maximum(x, x[::-1]), g.minimum(x, 0), g.clip(x, -1, 1), g.maxout([x, x[::-1]])
        return g.max(x, 1), g.min(x, 1), g.max(x), x.argmax(1), np.sign(x), g.softmax(x), pairs

    check(fn, x)


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("lengths", [None, np.array([5, 2, 0])])
@pytest.mark.parametrize("place", ["x", "h", "c", "weight_hh_l0", "bias_ih_l0_reverse"])
def test_a_nan_spreads_through_a_recurrent_layer_as_on_the_tape(name, lengths, place):
    layer = getattr(nn, name)(3, 4, bidirectional=True, rng=0)
    given = {"x": floats(5, 3, 3), "h": floats(2, 3, 4), "c": floats(2, 3, 4)}
    if place in given:
        given[place][1, :, 1] = np.nan
    else:
        getattr(layer, place).data[1] = np.nan
    state = (given["h"], given["c"]) if name == "LSTM" else given["h"]
    check(lambda g, x, state, lengths: layer(g, x, state, lengths), given["x"], state, lengths)


def test_arrays_that_are_closed_over_count_towards_the_limit_of_size(monkeypatch, tmp_path):
    monkeypatch.setattr(tape.onnx.exporting, "_MOST_BYTES", 4000)
    table = floats(1001)
    with pytest.raises(ValueError, match=r"4,004 bytes.*2 GB"):
        tape.onnx.export(lambda g, x: g.mul(x, table), floats(1), path="m.onnx")
    assert not list(tmp_path.iterdir())


STEEP = "exp expm1 log1p softplus sigmoid tanh erf relu elu softmax log_softmax logsumexp max"


@pytest.mark.parametrize("name", STEEP.split())
def test_extreme_values(name):
    x = np.float32([[-np.inf, -np.inf], [-np.inf, 0], [-200, 80], [-1, 1e30], [1e-20, -1e-9]])
    check(lambda g, x: getattr(g, name)(x), x)


def test_log1p_and_expm1_keep_small_numbers():
    x = np.float32([1e-20, -1e-9, 3e-7, 1e-4])
    check(lambda g, x: (g.div(g.log1p(x), x), g.div(g.expm1(x), x)), x)


# Inputs, outputs and names


class Model(nn.Module):
    def __init__(self):
        self.embed, self.layers = nn.Embedding(7, 4, rng=0), [nn.LSTM(4, 4, rng=1)]
        self.out = nn.Linear(4, 7, rng=2)
        self.out.weight = self.embed.weight

    def forward(self, g, ids, state):
        self.last, state = self.layers[0](g, self.embed(g, ids), state)
        return self.out(g, self.last), {"state": state, "nothing": None}


STATE = floats(1, 3, 4), floats(1, 3, 4, seed=1)


def names(values):
    return [x.name for x in values]


def test_names_follow_the_arguments_the_results_and_the_module():
    graph = check(module := Model(), IDS, STATE).graph
    assert names(graph.input) == ["ids", "state_0", "state_1"]
    assert names(graph.output) == ["output_0", "output_1_state_0", "output_1_state_1"]
    assert sorted(names(graph.initializer)) == sorted(module.named_parameters())


def test_chosen_names_and_metadata():
    inputs, outputs, metadata = ["out.bias", "h", "c"], ["ids", "h2", "c2"], {"letters": "äb\n"}
    tape.onnx.export(
        Model(), IDS, STATE, "m.onnx", input_names=inputs, output_names=outputs, metadata=metadata
    )
    model = onnx.load("m.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert (names(model.graph.input), names(model.graph.output)) == (inputs, outputs)
    assert {x.key: x.value for x in model.metadata_props} == metadata


def test_layers_that_share_names_keep_their_own_weights():
    a, b = nn.Linear(4, 4, rng=0), nn.Linear(4, 4, rng=1)
    earlier = Graph().mul(a.weight, 2)
    check(lambda g, x: b(g, a(g, x)) @ earlier, X)


def test_numbers_are_inputs():
    def fn(g, x, heat, i):
        return g.lookup(x, i + 1) * (1 / heat) + i**2 + i**-1, g.dropout(x, heat), i * 2

    check(fn, X[0], 0.5, 1)


def test_a_list_of_numbers_is_one_input_and_a_switch_is_none():
    layer = built("GRU")
    tape.onnx.export(lambda g, x, n, on: on and layer(g, x, None, n), X, [5, 5, 5], True, "m.onnx")
    expected = layer(Graph(), X, None, LENGTHS)[0].data
    np.testing.assert_allclose(run(X, LENGTHS)[0], expected, atol=1e-5)


def test_results_may_be_inputs_parameters_constants_and_repeats():
    w = Tensor([1, 2])
    check(lambda g, x, unused: (x, w, x, np.arange(3), 2.5, g.maxout([x, -x])), X, X)


def test_the_module_is_left_as_it_was():
    module = Model()
    tape.onnx.export(module, IDS, STATE, path="m.onnx")
    assert not hasattr(module, "last")
    assert not any(x.has_grad for x in module.parameters())


def test_a_cache_may_be_filled_and_a_state_may_not_be_carried():
    class Caching(tape.nn.Module):
        mask, h, carries = None, 0.0, False

        @functools.cached_property
        def scale(self):
            return ramp(1)

        def forward(self, g, x):
            if self.mask is None:
                self.mask = ramp(x.shape[-1])
            if self.carries:
                x = self.h = g.add(x, self.h)
            return g.mul(x, self.mask * self.scale)

    ramp, module = functools.cache(lambda size: 1 + np.arange(size, dtype=np.float32)), Caching()
    tape.onnx.export(module, X, path="m.onnx")
    assert vars(module).keys() <= {"_known"}
    np.testing.assert_allclose(run(X)[0], module(Graph(), X).data)
    module.carries = True
    with pytest.raises(ValueError, match=r"line \d+, changes `self.h`"):
        tape.onnx.export(module, X, path="m.onnx")


@pytest.mark.parametrize("wrong", [-1, 7])
def test_the_model_refuses_an_id_that_is_out_of_range(wrong):
    check(built("Embedding"), 3)
    with pytest.raises(Exception, match="out of data bounds"):
        run(wrong)


# Errors


def unmarked(g, x):
    (x,) = g.operands(x)
    return g.record("cube", x.data**3, (x,), None)


@tape.op
def launching(g, x):
    (x,) = g.operands(x)
    y = tracing.empty(x.shape, x.data)
    tracing.launch(lambda x, y: None, x.data, y, writes=(y,))
    return g.record("launching", y, (x,), None)


@numba.vectorize(["float32(float32)"])
def sigmoid(x):
    return x / (1 + abs(x))


# Each has the function, the text of the line to blame, and what else the error says.
REFUSED = {
    "unmarked": (unmarked, '"cube"', "'unmarked' is not marked"),
    "value": (lambda g, x: x if g.sum(x).item() else -x, ".item()", "value of a tensor"),
    "branch": (lambda g, x: x if x[0, 0, 0] > 0 else -x, "> 0", "bool"),
    "normal": (lambda g, x: g.random_normal(3), "g.random_normal", "'random_normal' draws"),
    "uniform": (lambda g, x: g.random_uniform(3), "g.random_uniform", "'random_uniform' draws"),
    "rng": (lambda g, x: g.rng.random(3), "g.rng", "draws random"),
    "ufunc": (as_op(lambda x: np.cbrt(x)), "np.cbrt", "'custom' uses np.cbrt"),
    "sort": (as_op(lambda x: np.sort(x)), "np.sort", "'custom' uses np.argsort"),
    "function": (as_op(lambda x: np.fft.fft(x)), "np.fft", "'custom' uses np.fft.fft"),
    "namesake": (as_op(lambda x: sigmoid.ufunc(x)), "sigmoid.ufunc", "uses the ufunc sigmoid"),
    "kernel": (launching, "tracing.launch", "'launching' uses a kernel"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_error_names_the_op_and_the_line_and_leaves_the_file(name, tmp_path):
    fn, code, words = REFUSED[name]
    (tmp_path / "m.onnx").write_text("old")
    with pytest.raises(ValueError, match=words) as caught:
        tape.onnx.export(fn, X, path="m.onnx")
    line = int(str(caught.value).split(f"{__file__}, line ")[1].split(",")[0])
    assert code in inspect.getsource(sys.modules[__name__]).splitlines()[line - 1]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_call_that_no_output_needs_is_no_error():
    check(lambda g, x: (as_op(np.cbrt)(g, x), g.tanh(x))[1], X)


@pytest.mark.parametrize(
    ("examples", "options", "words"),
    [
        ([X], {"path": None}, "where to write"),
        ([object()], {}, "not object"),
        ([X * 1j], {}, "not complex64"),
        ([None], {}, "returns no tensor"),
        (["text"], {}, "cannot return a str"),
        ([X], {"metadata": {"a": 1}}, "strings to strings"),
        ([X], {"input_names": "x"}, "list of strings"),
        ([X], {"output_names": ["a", "b"]}, "2 output_names for the 1 outputs"),
        ([X], {"input_names": ["a"], "output_names": ["a"]}, "given twice"),
    ],
)
def test_wrong_arguments(examples, options, words, tmp_path):
    with pytest.raises((TypeError, ValueError), match=words):
        tape.onnx.export(lambda g, x: x, *examples, **{"path": "m.onnx", **options})
    assert not list(tmp_path.iterdir())


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match="pip install onnx"):
        tape.onnx.export(lambda g, x: x, X, path="m.onnx")


def test_only_exporting_imports_the_package(request):
    code = "import sys, tape; tape.onnx.export; assert 'onnx' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=request.config.rootpath)


@pytest.mark.parametrize("function", [lambda n: n > 3, lambda n: n // 2, lambda n: n.max()])
def test_uint64_is_refused_where_its_highest_bit_would_be_a_sign(function, tmp_path):
    with pytest.raises(ValueError, match="uint64"):
        tape.onnx.export(lambda g, n: function(n), np.uint64([1, 2]), path=tmp_path / "m.onnx")
