import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, nn, optim
from tape.sparse import SparseTensor
from tests.optim.test_methods import LIKE_PYTORCH, NAMES


def test_a_tied_weight_moves_once():
    w = Tensor(1.0)
    w.grad = 1
    optim.SGD([w, w], lr=0.1).step()
    assert w.item() == pytest.approx(0.9)


def test_parameters_are_found_in_modules_lists_and_mappings():
    layer, a, b = nn.Linear(2, 3, rng=0), Tensor(1), Tensor(2)
    assert optim.SGD(layer).parameters() == layer.parameters()
    assert optim.SGD(a).parameters() == [a]
    found = optim.SGD({"z": a, "m": [layer, a], "b": b}).parameters()
    assert list(map(id, found)) == list(map(id, [b, *layer.parameters(), a]))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ([], "no parameters"),
        (iter([]), "no parameters"),
        ([np.zeros(3)], "not ndarray"),
        ("weights", "not str"),
        ({Tensor(1)}, "a set has no order"),
        ([Graph().tanh(Tensor(1))], "the result of an op"),
        ([{"param": [Tensor(1)], "lr": 0.1}], "a dict with the key 'params'"),
    ],
)
def test_what_is_no_parameter_is_refused(params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optim.Adam(params)


def test_an_idle_parameter_moves_once_even_if_its_gradient_is_read():
    w = Tensor(0.0)
    adam = optim.AdamW([w], lr=0.5)
    w.grad = 1
    for _ in range(30):
        adam.step()
        assert w.grad == 0
    assert w.item() == pytest.approx(-0.5)


def test_a_gradient_written_in_place_counts_and_so_does_one_of_zeros_that_flowed_in():
    w = Tensor([1.0, 1.0])
    sgd, kept = optim.SGD([w], lr=1, momentum=0.5), w.grad
    for _ in range(2):
        kept[0] = 2
        sgd.step()
    assert w.data.tolist() == [1 - 2 - 3, 1]
    g = Graph()
    g.backward(g.sum(g.mul(w, 0)))
    sgd.step()
    assert w.data.tolist() == [-5.5, 1]


def test_a_frozen_tensor_stays_and_loses_its_gradient():
    w = Tensor(1.0)
    sgd = optim.SGD([w], lr=1)
    w.grad, w.requires_grad = 1, False
    sgd.step()
    w.requires_grad = True
    sgd.step()
    assert w.item() == 1


def test_zero_grad_cancels_the_step():
    w = Tensor(1.0)
    sgd = optim.SGD([w], weight_decay=1)
    w.grad = 1
    sgd.zero_grad()
    sgd.step()
    assert w.item() == 1


def test_a_step_before_backward_is_an_error_only_for_the_tensors_it_moved():
    w, other = Tensor(2.0), Tensor(2.0)
    spoiled, sound = Graph(), Graph()
    losses = spoiled.mul(w, w), sound.mul(other, other)
    w.grad = 1
    optim.SGD([w, other]).step()
    with pytest.raises(RuntimeError, match="optimizer step"):
        spoiled.backward(losses[0])
    sound.backward(losses[1])
    assert other.grad == 4


def test_lr_is_writable_and_checked_and_the_other_settings_are_fixed():
    w = Tensor(0.0)
    sgd = optim.SGD([w], lr=1)
    sgd.lr, w.grad = np.float32(0.25), 1
    with pytest.raises(ValueError, match="lr"):
        sgd.lr = -1
    with pytest.raises(AttributeError, match="momentum is fixed"):
        sgd.momentum = 0.9
    sgd.step()
    assert w.item() == -0.25


def advance(optimizer, seeds):
    for seed in seeds:
        rng = np.random.default_rng(seed)
        for w in optimizer.parameters():
            if rng.random() < 0.8:
                w.grad = rng.normal(size=w.shape) * (rng.random(w.shape) < 0.5)
        optimizer.step()
    return [w.data.copy() for w in optimizer.parameters()]


@pytest.mark.parametrize("kind", [Tensor, SparseTensor])
@pytest.mark.parametrize(
    "rebind",
    [
        np.copy,
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(np.float64),
    ],
)
def test_data_may_be_rebound_between_steps(kind, rebind):
    plain, rebound = (optim.Adam([kind(np.ones((3, 5), np.float32))], lr=0.1) for _ in range(2))
    advance(rebound, range(3))
    (w,) = rebound.parameters()
    array = w.data = rebind(w.data)
    np.testing.assert_allclose(advance(rebound, range(3, 8)), advance(plain, range(8)), 1e-5)
    assert w.data is array


def test_a_scalar_survives_arithmetic_on_its_data():
    w = Tensor(1.0)
    w.data, w.grad = w.data * 3, 1
    optim.SGD([w], lr=1).step()
    assert w.item() == 2


@pytest.mark.parametrize("kind", [Tensor, SparseTensor])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda w: setattr(w, "data", np.ones(2, int)), "holds int"),
        (lambda w: setattr(w, "data", [1.0, 1.0]), "not list"),
        (lambda w: setattr(w, "data", np.ones(1, np.float32)), r"gradient of shape \(2,\)"),
        (lambda w: w.data.setflags(write=False), "read-only"),
    ],
)
def test_data_that_cannot_be_updated_is_refused_before_anything_changes(kind, spoil, message):
    first, second = Tensor([1.0]), kind([1.0, 1.0])
    adam = optim.Adam([first, second])
    first.grad, second.grad = [1], [1, 1]
    adam.step()
    before, first.grad = first.item(), [1]
    second.accumulate(1.0, at=1)
    spoil(second)
    with pytest.raises((TypeError, ValueError), match=message):
        adam.step()
    assert (first.item(), first.grad.item()) == (before, 1)


def test_a_new_shape_is_refused_only_if_there_are_moments_for_the_old_one():
    w = Tensor([0.0])
    adam, sgd = optim.Adam([w], lr=1), optim.SGD([w], lr=1)
    for optimizer, size in [(adam, 2), (sgd, 3), (sgd, 4)]:
        w.data, w.grad = np.zeros(size, np.float32), np.ones(size)
        optimizer.step()
        np.testing.assert_allclose(w.data, -np.ones(size), 1e-6)
    w.grad = np.ones(4)
    with pytest.raises(ValueError, match="make a new optimizer"):
        adam.step()


def tensors():
    return [Tensor(1.0), Tensor(np.ones((2, 19))), SparseTensor(np.ones((9, 2), np.float32))]


@pytest.mark.parametrize(("name", "settings"), LIKE_PYTORCH[6:] + [(name, {}) for name in NAMES])
def test_resuming_from_a_file_is_bit_identical(name, settings, tmp_path):
    first = getattr(optim, name)(tensors(), **settings)
    first.lr *= 0.7
    weights = advance(first, range(5))
    tape.save(tmp_path / "state", first)
    second = getattr(optim, name)(tensors())
    advance(second, [99])
    for w, values in zip(second.parameters(), weights, strict=True):
        w.data[...] = values
    second.load_state_dict(tape.load(tmp_path / "state"))
    for ours, theirs in zip(advance(second, range(5, 9)), advance(first, range(5, 9)), strict=True):
        assert ours.tobytes() == theirs.tobytes()


def test_a_state_shares_no_memory_with_an_optimizer():
    adam = optim.Adam(tensors())
    state = adam.state_dict()
    advance(adam, range(3))
    adam.load_state_dict(state)
    advance(adam, range(3))
    assert not state["1.exp_avg"].any() and not state["steps"].any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_optimizer_updates_its_own_tensors(duplicate):
    adam = optim.Adam(tensors())
    advance(adam, range(3))
    twin = duplicate(adam)
    for ours, theirs in zip(advance(twin, range(3)), advance(adam, range(3)), strict=True):
        assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "upgrade"),
        ({"format": None}, "not the state_dict"),
        ({"kind": np.frombuffer(b"AdamW", np.uint8)}, "belongs to 'AdamW'"),
        ({"eps": None}, "lacks 'eps'"),
        ({"2.exp_avg_sq": None}, "lacks '2.exp_avg_sq'"),
        ({"3.exp_avg": 0}, "unexpected '3.exp_avg'"),
        ({"2.exp_avg": np.zeros(2)}, r"shape \(2,\)"),
        ({"steps": np.zeros(2)}, "for 2 tensors"),
        ({"steps": np.array([1, 1, -1])}, "steps must be"),
        ({"beta1": 1.0}, "beta1 must be"),
        ({"names": np.frombuffer(b"[1, 2, 3]", np.uint8)}, "JSON list of 3 names"),
    ],
)
def test_a_wrong_state_is_refused_before_anything_changes(change, message):
    source, target = optim.Adam(tensors(), lr=0.5), optim.Adam(tensors())
    advance(source, range(2))
    state = {k: v for k, v in (source.state_dict() | change).items() if v is not None}
    with pytest.raises(ValueError, match=message):
        target.load_state_dict(state)
    np.testing.assert_equal(target.state_dict(), optim.Adam(tensors()).state_dict())


def test_a_state_of_format_1_loads():
    """It is of Adam(lr=0.25) after one step with the gradient [1, −2]."""
    w = Tensor([0.0, 0.0])
    adam = optim.Adam([w])
    adam.load_state_dict(tape.load(Path(__file__).with_name("adam-format-1.safetensors")))
    w.grad = [-1, -2]
    adam.step()
    np.testing.assert_allclose(w.data, [0.25 * 0.01 / 0.19, 0.25], 1e-5)


class Pair(nn.Module):
    def __init__(self, order):
        for name in order:
            setattr(self, name, Tensor(0.0, name=name))

    def pull(self, optimizer):
        self.a.grad, self.b.grad = 1, -1
        optimizer.step()
        return [self.a.item(), self.b.item()]


@pytest.mark.parametrize(
    "given",
    [
        lambda m: m,
        lambda m: m.parameters(),
        lambda m: m.named_parameters(),
        lambda m: {"net": [m]},
        lambda m: list(m.parameters()),  # by the tensors' own names
    ],
)
def test_state_is_matched_by_name_in_any_order_of_declaration(given):
    first, second = Pair("ab"), Pair("ba")
    old, new = (optim.SGD(given(m), lr=1, momentum=0.9) for m in (first, second))
    first.pull(old)
    second.load_state_dict(first.state_dict())
    new.load_state_dict(old.state_dict())
    assert second.pull(new) == pytest.approx([-2.9, 2.9])


def test_a_tied_tensor_and_the_counts_of_steps_are_matched_by_name_too():
    models = [nn.Module(), nn.Module()]
    for model, order in zip(models, ["xyz", "zyx"], strict=True):
        tied, other = Tensor([0.0]), Tensor([0.0, 0.0])
        vars(model).update({name: other if name == "y" else tied for name in order[1:] + order[0]})
    models[1].y = vars(models[1]).pop("y")
    old, new = (optim.Adam(model.parameters()) for model in models)
    models[0].y.grad = [1, 2]
    old.step()
    new.load_state_dict(old.state_dict())
    assert [x.state_dict()["steps"].tolist() for x in (old, new)] == [[1, 0], [0, 1]]


def counted(names):
    """An Adam over tensors of these names, which have taken 1, 2, ... steps."""
    tensors = [Tensor(0.0, name=name) for name in names]
    adam = optim.Adam(tensors)
    for first in range(len(tensors)):
        for tensor in tensors[first:]:
            tensor.grad = 1
        adam.step()
    return adam


@pytest.mark.parametrize(
    ("saved", "own", "steps"),
    [
        (["a", "b"], ["net.b", "net.a"], [2, 1]),
        (["net.a", "net.b"], ["b", "a"], [2, 1]),
        (["a", "b"], ["", ""], [1, 2]),
        (["", ""], ["b", "a"], [1, 2]),
        (["w", "w"], ["first.w", "second.w"], [1, 2]),
    ],
)
def test_names_may_have_a_prefix_or_be_missing(saved, own, steps):
    adam = optim.Adam([Tensor(0.0, name=name) for name in own])
    adam.load_state_dict(counted(saved).state_dict())
    assert adam.state_dict()["steps"].tolist() == steps


@pytest.mark.parametrize(
    ("saved", "own"),
    [
        (["a", "b"], ["b", "c"]),
        (["encoder.w", "encoder.b"], ["decoder.w", "decoder.b"]),
        (["a", "", ""], ["", "a", "b"]),
    ],
)
def test_a_state_with_other_names_is_refused_until_they_are_deleted(saved, own):
    state, adam = counted(saved).state_dict(), optim.Adam([Tensor(0.0, name=name) for name in own])
    with pytest.raises(ValueError, match=f"it has '{saved[0]}' where the optimizer has '{own[0]}'"):
        adam.load_state_dict(state)
    assert not adam.state_dict()["steps"].any()
    del state["names"]
    adam.load_state_dict(state)
    assert adam.state_dict()["steps"].tolist() == state["steps"].tolist()


def test_a_state_of_format_2_loads():
    """It is of SGD(lr=1, momentum=0.9) after one step with the gradients a: 1 and b: −1."""
    model = Pair("ba")
    sgd = optim.SGD(model)
    sgd.load_state_dict(tape.load(Path(__file__).with_name("sgd-format-2.safetensors")))
    assert model.pull(sgd) == pytest.approx([-1.9, 1.9])


def mapped_read_only(thing, path):
    """A copy whose arrays lie in read-only memory, as a worker process may get them."""
    buffers = []
    text = pickle.dumps(thing, protocol=5, buffer_callback=buffers.append)
    path.write_bytes(b"".join(buffer.raw() for buffer in buffers))
    ends = np.cumsum([buffer.raw().nbytes for buffer in buffers])
    return pickle.loads(text, buffers=np.split(np.memmap(path, mode="r"), ends[:-1]))


def test_read_only_weights_are_refused_and_read_only_gradients_and_moments_work(tmp_path):
    model = nn.Module()
    model.parts = [Tensor(np.ones((2, 19))), SparseTensor(np.ones((9, 2)))]
    adam = optim.Adam(model)
    advance(adam, range(3))
    model.parts[0].grad = np.ones((2, 19))
    model.parts[1].accumulate([3.0, 4.0], at=5)
    copied, twin = mapped_read_only((model, adam), tmp_path / "arrays")
    assert optim.clip_grad_norm(copied, 1) == optim.clip_grad_norm(model, 1)
    for call in (twin.step, lambda: copied.load_state_dict(model.state_dict())):
        with pytest.raises(ValueError, match="give it a copy"):
            call()
    for w in twin.parameters():
        w.data = w.data.copy()
    np.testing.assert_equal(advance(twin, range(3)), advance(adam, range(3)))


def test_the_settings_are_attributes_that_follow_a_load_and_a_single_group():
    adam = optim.Adam([{"params": tensors(), "eps": 0.5}], betas=[0.1, 0.2])
    assert (adam.eps, adam.betas, adam.amsgrad) == (0.5, (0.1, 0.2), False)
    adam.load_state_dict(optim.Adam(tensors(), amsgrad=True).state_dict())
    assert repr(adam) == "Adam(3 tensors, lr=0.001, eps=1e-08, amsgrad=True, betas=(0.9, 0.999))"
    assert (adam.eps, adam.betas, adam.amsgrad) == (1e-8, (0.9, 0.999), True)


def test_a_pickle_holds_no_compiled_code_and_a_module_may_hold_its_optimizer():
    model = nn.Linear(2, 3, rng=0)
    model.optimizer = optim.Adam(model)
    advance(model.optimizer, range(2))
    assert b"numba" not in pickle.dumps(model.optimizer)
    assert list(model.state_dict()) == ["weight", "bias"]


def test_a_subclass_may_have_a_constructor_of_its_own():
    class Heavy(optim.SGD):
        def __init__(self, params):
            self.note = "heavy"
            super().__init__(params, 1, momentum=0.5)

    w = Tensor(0.0)
    heavy = Heavy(w)
    for _ in range(2):
        w.grad = 1
        heavy.step()
    assert w.item() == -2.5
