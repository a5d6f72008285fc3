"""A tensor as a value: its data, dtype, gradient and operators."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tape
from tape import Graph, Tensor


def test_a_tensor_copies_its_data():
    source = np.ones((2, 3)).T
    source.flags.writeable = False
    x = Tensor(source)
    assert not np.shares_memory(x.data, source)
    assert (x.shape, x.ndim, x.size, len(x)) == ((3, 2), 2, 6, 3)
    for array in (x.data, x.grad):
        assert (array.shape, array.dtype, array.flags.writeable) == ((3, 2), np.float64, True)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, np.float32),
        ([1, 2], np.float32),
        (True, np.float32),
        (np.arange(2), np.float32),
        (np.ones(2, np.float16), np.float32),
        (np.ones(2, np.float32), np.float32),
        (np.ones(2), np.float64),
        (np.ones(2, ">f8"), np.float64),
        (np.float64(1), np.float64),
    ],
)
def test_only_float64_arrays_become_float64(data, dtype):
    assert Tensor(data).dtype == dtype
    assert Tensor(data, dtype=float).dtype == np.float64
    assert_array_equal(Tensor(data).data, data)


@pytest.mark.parametrize(
    ("data", "words"),
    [(1j, "complex"), ("1", "text"), (None, "None"), ([{}], "object"), (np.ma.ones(2), "mask")],
)
def test_what_is_not_a_real_number_is_refused(data, words):
    with pytest.raises(TypeError, match=words):
        Tensor(data)
    with pytest.raises(TypeError, match=words):
        Graph().add(Tensor(1), data)


@pytest.mark.parametrize("dtype", [int, np.float16, complex])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(TypeError, match="float32 or float64"):
        Tensor(1, dtype=dtype)


def test_a_number_is_not_rounded_to_float32_on_its_way_to_float64():
    assert Graph().mul(Tensor(1, dtype=float), 0.1).item() == 0.1


def test_two_dtypes_that_want_gradients_are_an_error_that_names_both():
    with pytest.raises(TypeError, match=r"w of shape \(2,\) in float32.*float64"):
        Graph().add(Tensor([1, 2], name="w"), Tensor(1, dtype=float))


def test_a_frozen_tensor_takes_the_dtype_of_one_that_wants_a_gradient():
    frozen = Tensor(1, dtype=float, requires_grad=False)
    assert Graph().add(frozen, Tensor(1)).dtype == np.float32
    assert frozen.dtype == np.float64


def test_a_scalar_works_as_a_number():
    x = Tensor(0.5)
    assert (x.item(), float(x), f"{x:.2f}", bool(x)) == (0.5, 0.5, "0.50", True)
    assert f"{x}" == "0.5"
    with pytest.raises(ValueError, match=r"\(2,\) is not one number"):
        float(Tensor([1, 2]))


def test_repr_shows_what_is_not_the_default_and_stays_short():
    frozen = Tensor([1], requires_grad=False, name="b")
    assert repr(frozen) == "Tensor([1.], dtype=float32, requires_grad=False, name='b')"
    large = repr(Tensor(np.zeros((30, 30))))
    assert "shape=(30, 30)" in large
    assert len(large) < 400


def test_comparisons_give_arrays_and_hashing_is_by_identity():
    x, twin = Tensor([1, 2]), Tensor([1, 2])
    found = [x < 2, x <= 2, x > 1, x >= 3, x == twin, x != 1, np.ones(2) < x]
    assert all(type(one) is np.ndarray and one.dtype == bool for one in found)
    assert np.array(found).tolist() == [[1, 0], [1, 1], [0, 1], [0, 0], [1, 1], [0, 1], [0, 1]]
    assert len({x, twin, x}) == 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_a_leaf_of_its_own(clone):
    x = Tensor([1, 2])
    twin, g = clone(x), Graph()
    g.backward(g.vdot(twin, g.tanh([100, 0])))
    assert (twin.grad.tolist(), x.grad.tolist()) == ([1, 0], [0, 0])


@pytest.mark.parametrize(
    "escape",
    [
        np.tanh,
        np.sum,
        np.mean,
        np.asarray,
        Tensor,
        np.ones(2).dot,
        lambda x: np.stack([x, x]),
        lambda x: np.array([x, x], object),
        lambda x: np.where([True, False], x, 0),
        lambda x: np.einsum("i,i", np.ones(2), x),
        lambda x: Graph().sum([x, x]),
    ],
)
def test_a_tensor_cannot_slip_off_the_tape(escape):
    with Graph(), pytest.raises(TypeError, match=r"t\.data"):
        escape(Tensor([1, 2]))


# Gradients


def test_grad_can_be_written_and_cleared():
    x, mine = Tensor([1, 2]), np.float32([3, 4])
    x.grad = mine
    x.grad *= 2
    assert (x.grad.tolist(), mine.tolist()) == ([6, 8], [3, 4])
    with pytest.raises(ValueError, match=r"\(1,\).*\(2,\)"):
        x.grad = [1]
    x.zero_grad()
    assert x.grad.tolist() == [0, 0]
    x.grad, x.grad = mine, None
    assert x.grad.tolist() == [0, 0]


@pytest.mark.parametrize("at", [None, np.s_[:], np.arange(2), [0, 1], np.ones(2, bool)])
def test_accumulate_adds_and_neither_keeps_nor_changes_its_argument(at):
    x, dx = Tensor(np.zeros((2, 3))), np.ones((2, 3))
    x.accumulate(dx, at=at)
    x.accumulate(dx, at=at)
    assert (x.grad == 2).all()
    assert (dx == 1).all()
    for wrong in (1.0, np.ones(3), np.ones((3, 2)), np.ones((1, 2, 3))):
        with pytest.raises(ValueError, match="shape"):
            x.accumulate(wrong, at=at)
    assert (x.grad == 2).all()


def test_accumulate_at_rows_counts_repeats_and_checks_the_range():
    x = Tensor(np.zeros((3, 1)))
    x.accumulate([[1], [2], [4]], at=np.array([2, 0, 2]))
    x.accumulate([[8], [16]], at=np.array([-1, 2]))
    with pytest.raises(IndexError):
        x.accumulate([[1]], at=np.array([3]))
    assert x.grad.ravel().tolist() == [2, 0, 29]


def test_a_constant_ignores_gradients():
    x = Tensor([1, 2], requires_grad=False)
    x.accumulate([1, 1])
    assert not x.grad.any()


@pytest.mark.parametrize("new", [np.ones(3), np.ones((2, 3), np.float32), np.float32(1)], ids=repr)
def test_the_gradient_follows_data_that_was_replaced(new):
    x = Tensor(np.zeros((2, 3)))
    assert not x.grad.any()
    x.data, g = new, Graph()
    g.backward(g.vdot(x, x))
    assert (x.grad.shape, x.grad.dtype) == (new.shape, new.dtype)
    assert (x.grad == 2).all()


def test_integer_data_is_refused_before_gradients_are_rounded():
    x, g = Tensor([0, 0]), Graph()
    x.data = np.array([1, 2])
    with pytest.raises(TypeError, match="int"):
        g.backward(g.mean(g.mul(x, x)))


# Operators

C = np.array([[1.0, 2.0], [3.0, 5.0]])
SPELLINGS = {
    "add": lambda x: x + C,
    "radd": lambda x: C + x,
    "sub": lambda x: x - 2,
    "rsub": lambda x: C - x,
    "mul": lambda x: x * x,
    "rmul": lambda x: np.float64(3) * x,
    "div": lambda x: x / C,
    "rdiv": lambda x: 2 / x,
    "matmul": lambda x: x @ C,
    "rmatmul": lambda x: C @ x,
    "power": lambda x: x**3,
    "rpower": lambda x: C**x,
    "neg": lambda x: -x,
    "abs": lambda x: abs(x),
    "T": lambda x: x.T,
    "index": lambda x: x[::-1, 0],
    "mask": lambda x: x[x > 0],
    "iteration": lambda x: sum(x),
}


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
def test_operators_record_inside_a_graph_and_explain_themselves_outside(spelling):
    values, step = np.array([[0.5, -1.5], [2.0, 0.25]]), 1e-6
    x = Tensor(values)
    with Graph() as g:
        y = spelling(x)
    assert_allclose(y.data, spelling(values))
    dy = np.arange(1.0, y.size + 1).reshape(y.shape)
    g.backward(y, dy)
    nudges = step * np.eye(4).reshape(4, 2, 2)
    slopes = [np.vdot(spelling(values + d) - spelling(values - d), dy) / 2 / step for d in nudges]
    assert_allclose(x.grad.ravel(), slopes, rtol=1e-6, atol=1e-8)
    with pytest.raises(RuntimeError, match=r"with Graph\(\) as g.*`g\.\w+\("):
        spelling(x)


def test_augmented_assignment_makes_a_new_tensor():
    x = total = Tensor([1, 2])
    array = mixed = np.ones(2)
    with Graph() as g:
        total += x
        mixed *= total
    g.backward(mixed, [1, 3])
    assert (x.data.tolist(), array.tolist(), x.grad.tolist()) == ([1, 2], [1, 1], [2, 6])


def test_assigning_to_an_entry_is_refused():
    with Graph(), pytest.raises(TypeError, match="in-place"):
        Tensor([1, 2])[0] = 3


def test_operators_use_the_innermost_graph_and_an_error_leaves_it():
    x = Tensor(1)
    with Graph() as outer:
        with pytest.raises(ZeroDivisionError), Graph() as inner:
            x * 2 + 1 / 0
        x + 2
    assert [[entry.name for entry in g] for g in (outer, inner)] == [["add"], ["mul"]]


# Arrays that a user has put in


def test_integer_data_is_an_error_or_else_a_float_constant():
    w = Tensor([0, 0])
    w.data = np.array([1, 2])
    with pytest.raises(TypeError, match="int64"):
        Graph(record=False).mean(w)
    w.requires_grad = False
    assert Graph().mean(w).item() == 1.5


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("kind", [np.matrix, np.ma.array])
def test_an_array_with_arithmetic_of_its_own_is_refused(kind):
    w = Tensor(np.eye(2))
    w.data = kind(w.data)
    with pytest.raises(TypeError, match="plain array"):
        Graph().mul(w, w)


def test_a_gradient_is_summed_in_the_new_dtype_of_its_data():
    w, g = Tensor([1.0]), Graph()
    g.backward(g.sum(w))
    w.zero_grad()
    w.data, g = w.data.astype(float), Graph()
    g.backward(g.sum(g.mul(w, 1 + 1e-12)))
    assert w.grad.tolist() == [1 + 1e-12]


def test_data_that_is_replaced_before_backward_is_noticed():
    w, g = Tensor(np.ones((2, 2)), name="w"), Graph()
    loss = g.sum(g.matmul(w, Tensor(np.ones(2))))
    w.data = np.ones((3, 3))
    with pytest.raises(RuntimeError, match=r"\.data of w .* since matmul"):
        g.backward(loss)
    w.data = np.zeros((2, 2))
    with pytest.raises(RuntimeError, match=r"\.data of w .* written to since matmul"):
        g.backward(loss)
    w.data = np.ones((2, 2))
    g.backward(loss)
    assert w.grad.tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_that_is_mapped_read_only_gets_a_copy(compiled, tmp_path):
    w = Tensor(np.ones((40, 40)))
    np.save(tmp_path / "grad.npy", np.ones((40, 40)))
    w._grad = np.load(tmp_path / "grad.npy", mmap_mode="r")

    def loss(g):
        return g.add(g.sum(g.matmul(w, np.ones(40))), g.sum(g.lookup(w, np.arange(40))))

    if compiled:
        tape.compile(loss, strict=True)()
    else:
        g = Graph()
        g.backward(loss(g))
    assert (w.grad == 3).all()


def test_calling_a_module_enters_its_graph():
    class Mixed(tape.nn.Module):
        w = Tensor(2.0)

        def forward(self, g, x):
            return g.add(self.w * self.w, g.mul(self.w, x))

    with Graph(record=False):
        g = Graph()
        g.backward(Mixed()(g, 1))
    assert Mixed.w.grad == 5


def test_inputs_without_their_comma_are_named():
    with pytest.raises(TypeError, match=r"sq: .* must be a tuple"):
        Graph().record("sq", np.ones(2), (Tensor([1, 2])), None)


@pytest.mark.parametrize("sign", "+-*/")
@pytest.mark.parametrize("step", ["0.1 * p.grad", "g.mul(0.1, p.grad)", "0.5", "0.1 * v", "v"])
def test_an_update_of_a_weight_by_an_operator_is_refused(sign, step):
    p = Tensor([1.0, 2.0])
    with Graph() as g:
        g.backward(g.sum(p * p))
        with pytest.raises(TypeError, match=f"p.data \\{sign}= "):
            exec(f"p {sign}= {step}", {"p": p, "g": g, "v": Tensor(p.grad)})
    assert p.data.tolist() == [1, 2]


@pytest.mark.parametrize("record", [True, False])
@pytest.mark.parametrize("total", [0, Tensor(0), Tensor(0, requires_grad=False)])
def test_a_running_total_may_be_added_to(total, record):
    with Graph(record=record) as g:
        for _ in range(2):
            total += g.sum(Tensor([1.0, 2.0]))
        total /= 2
    assert total.item() == 3


def test_a_function_that_adds_to_its_argument_can_be_checked():
    def residual(g, x):
        x += g.tanh(x)
        return g.sum(x)

    x = Tensor([0.3, 0.5], dtype=np.float64)
    assert tape.gradcheck(residual, x)
    np.testing.assert_allclose(tape.grad(residual)(x), 2 - np.tanh(x.data) ** 2)


def test_an_op_on_numbers_and_lists_alone_is_float32():
    assert Graph().add(1, 2).dtype == Graph().sqrt([2.0]).dtype == np.float32


def test_a_list_that_was_bound_to_data_is_named_when_it_is_used():
    x = Tensor([1, 2])
    x.data = [3, 4]
    with pytest.raises(TypeError, match="must be a plain array, not list"):
        Graph().tanh(x)
