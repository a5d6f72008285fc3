"""A transform of arrays is compiled once it keeps coming back, and nobody can tell."""

import functools
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tape
from tape import Tensor, nn
from tape.compiler import repeating
from tests.derivatives.test_vmap import normal

CALLS = repeating.PATIENCE + 3
X = normal(3)

# Each gives the slope of an entrywise function at X.
every_transform = pytest.mark.parametrize(
    "slope",
    [
        lambda fn: tape.jvp(fn, (X,), (np.ones(3),))[1],
        lambda fn: tape.jacobian(fn, X).diagonal(),
        lambda fn: tape.vmap(tape.grad(fn))(X),
        lambda fn: tape.hvp(lambda g, x: g.sum(x * fn(g, x)) / 2)(X, np.ones(3)),  # if it is linear
    ],
)


def plans():
    return [seen.compiled._last[1].kept for seen in repeating._seen.values() if seen.compiled]


@pytest.fixture(autouse=True)
def forget():
    repeating._seen.clear()


@every_transform
def test_a_new_lambda_of_the_same_things_is_compiled_and_follows_their_values(slope):
    w = Tensor(2.0)
    for i in range(CALLS):
        w.data[...] = i
        found = slope(lambda g, x: g.mul(w, x))
        assert (found.dtype, found.tolist()) == (np.float64, [i] * 3)
    assert list(map(len, plans())) == [1]


@every_transform
def test_whatever_it_closes_over_may_change(slope):
    scale, array, settings = 1.0, np.ones(()), {"rate": 1}
    for change in range(5):
        scale += change == 1
        array += change == 2
        settings["rate"] += change == 3
        array = array + 1 if change == 4 else array
        for _ in range(CALLS):
            found = slope(lambda g, x: x * scale * array * settings["rate"])  # noqa: B023
            assert_allclose(found, scale * array * settings["rate"])


@every_transform
def test_a_closure_is_not_mistaken_for_an_earlier_one_that_has_changed(slope):
    def scaling(by):
        def set_to(new):
            nonlocal by
            by = new

        return (lambda g, x: x * by), set_to

    first, set_to = scaling(2.0)
    for _ in range(CALLS):
        slope(first)
    set_to(5.0)
    assert slope(scaling(2.0)[0]).tolist() == [2] * 3
    assert slope(first).tolist() == [5] * 3


@every_transform
def test_effects_and_draws_are_repeated_without_a_word(slope, capsys, recwarn):
    count, rng, twin = 0, np.random.default_rng(0), np.random.default_rng(0)

    def counting(g, x):
        nonlocal count
        count += 1
        return x * count

    for i in range(1, CALLS):
        assert slope(counting).tolist() == [i] * 3
        assert_allclose(slope(lambda g, x: x * rng.random()), twin.random())
        slope(lambda g, x: print(end=".") or x * 2)
    assert capsys.readouterr().out == "." * (CALLS - 1) and not recwarn


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("other", [np.float32, np.float64])
def test_results_keep_their_types_and_belong_to_the_caller(dtype, other):
    layer, x = nn.Linear(3, 3, rng=0).astype(other), X.astype(dtype)

    def fn(g, x):
        return g.tanh(layer(g, x)) * g.exp(layer.bias)

    runs = [
        (*tape.jvp(fn, (x,), ([1, 0, 0],)), tape.jacobian(fn, x), tape.vmap(fn)(np.stack([x, x])))
        for _ in range(CALLS)
    ]
    for first, before, last in zip(runs[0], *runs[-2:], strict=True):
        assert (type(last), last.dtype) == (np.ndarray, first.dtype)
        assert_allclose(last, first, rtol=1e-5 if first.dtype == np.float32 else 1e-12)
        assert last.flags.writeable and not np.shares_memory(last, before)
    assert list(map(len, plans())) == [1, 1, 1] and not layer.weight.has_grad


@pytest.mark.parametrize("wrap", [tape.vmap, tape.checkpoint, tape.grad, tape.compile])
def test_the_variables_of_a_transformed_function_are_guarded(wrap):
    scale = 1.0
    inner = wrap(lambda g, x: g.sum(x * x) * scale)
    step = tape.compile(lambda g, x: g.sum(inner(g, x)), backward=False, strict=True)
    first = step(X).item()
    scale = 3.0
    assert step(X).item() == pytest.approx(3 * first)


@pytest.mark.parametrize("wrap", [tape.vmap, tape.checkpoint, tape.jacobian, tape.compile])
def test_so_is_an_array_that_only_our_own_code_reads(wrap):
    scale = np.ones(1)
    inner = wrap(functools.partial(tape.ops.mul, b=scale))
    step = tape.compile(lambda g, x: g.sum(inner(g, x)), backward=False, strict=True)
    first = step(X).item()
    scale *= 3
    assert first != step(X).item() == pytest.approx(inner(tape.Graph(), X).data.sum())


def test_noise_is_drawn_as_it_would_be(monkeypatch):
    def run():
        rng = np.random.default_rng(0)
        slopes = tape.jacobian(lambda g, x: g.dropout(x, 0.5), training=True, rng=rng)
        return [slopes(np.ones(20)).diagonal().tolist() for _ in range(CALLS)]

    compiled = run()
    monkeypatch.setattr(repeating, "PATIENCE", 100)
    assert compiled == run() and len(set(map(tuple, compiled))) == CALLS


def test_changing_shapes_are_not_compiled_and_nothing_is_kept_alive():
    w = Tensor(2.0)
    reference = weakref.ref(w)
    for size in range(1, 2 * CALLS):
        tape.jacobian(lambda g, x, w=w: x * w, np.ones(size))
    del w
    assert (plans(), reference()) == ([], None)


def test_what_only_python_can_work_out_is_left_to_it():
    slopes = tape.jacobian(lambda g, x, n: x * (1.0 * (n * n * n)))
    for n in [2] * CALLS + [10**7]:  # whose cube needs more than 64 bits
        assert slopes(np.ones(1), n).item() == n**3


def test_a_whole_number_repeats_a_list():
    doubled = tape.vmap(lambda g, x, n: g.concat([x] * n), (0, None))
    for _ in range(CALLS):
        assert doubled(np.ones((1, 1)), 2).tolist() == [[1, 1]]


def test_numpy_keeps_its_dtypes_and_its_errors():
    scaled = tape.vmap(lambda g, x, a: (np.exp(a) * x, abs(-a) * x, x / x), (0, None))
    for _ in range(CALLS):
        assert [y.dtype for y in scaled(np.float32([1]), 1.0)] == ["f8", "f4", "f4"]
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        scaled(np.float32([0]), 1.0)
