import copy
import pickle

import numpy as np
import pytest

import tape
from tape import Tensor, nn, optim
from tests.optim.test_base import advance, tensors
from tests.optim.test_methods import LIKE_PYTORCH, NAMES


def rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


def grouped(name="Adam", **settings):
    a, b, sparse = tensors()
    own = {"amsgrad": True, "betas": (0.5, 0.6)} if name == "Adam" else {}
    own = {"momentum": 0.5} if name == "SGD" else own
    groups = [{"params": a, "lr": 0.3}, {"params": [sparse, b], "weight_decay": 0.1, **own}]
    return getattr(optim, name)([*groups, {"params": []}], **settings)


@pytest.mark.parametrize(("name", "settings"), LIKE_PYTORCH)
def test_groups_under_a_schedule_agree_with_pytorch(name, settings):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    ours = [Tensor(rng.normal(size=shape)) for shape in [(3,), (17,), (2, 5), ()]]
    theirs = [torch.tensor(w.data) for w in ours]

    def groups(ws):
        return [{"params": ws[:2], **settings}, {"params": ws[2], "lr": 0.3}, {"params": ws[3:]}]

    defaults = {"lr": 0.02, "weight_decay": 0.2}
    if start := settings.get("initial_accumulator_value"):  # PyTorch ignores a group's own
        defaults["initial_accumulator_value"] = start
    mine = getattr(optim, name)(groups(ours), **defaults)
    other = getattr(torch.optim, name)(groups(theirs), **defaults)
    schedules = (
        optim.CosineSchedule(mine, 12),
        torch.optim.lr_scheduler.CosineAnnealingLR(other, 12),
    )
    for _ in range(12):
        for w, twin in zip(ours, theirs, strict=True):
            w.grad = rng.normal(size=w.shape)
            twin.grad = torch.tensor(w.grad)
        for part in (mine, other, *schedules):
            part.step()
        assert rates(mine) == pytest.approx(rates(other))
    for w, twin in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(w.data, twin.numpy(), rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("name", NAMES)
def test_each_group_steps_as_an_optimizer_of_its_own(name):
    kind, together, apart = getattr(optim, name), tensors(), tensors()
    settings = [{"lr": 0.3}, {"maximize": True}, {"l1_decay": 0.1, "lr": 0.0}]
    groups = [{"params": w, **own} for w, own in zip(together, settings, strict=True)]
    optimizers = [kind(groups), *[kind(w, **own) for w, own in zip(apart, settings, strict=True)]]
    for step in range(3):
        for w in together + apart:
            w.grad = np.random.default_rng(step).normal(size=w.shape)
        for optimizer in optimizers:
            optimizer.step()
    np.testing.assert_equal([w.data for w in together], [w.data for w in apart])


def test_lr_scales_every_group_even_by_way_of_zero():
    sgd = grouped("SGD", lr=0.1)
    assert (sgd.lr, rates(sgd)) == (0.1, [0.3, 0.1, 0.1])
    sgd.lr = 0
    assert rates(sgd) == [0, 0, 0]
    sgd.lr = 0.2
    assert rates(sgd) == [0.6, 0.2, 0.2]


def test_an_unused_lr_gives_way_to_the_first_rate_above_zero():
    sgd = optim.SGD([{"params": Tensor(0), "lr": lr} for lr in (0, 2, 1)])
    schedule = optim.LinearSchedule(sgd, steps=1, final_lr=0.5)
    schedule.step()
    assert rates(sgd) == [0, 0.5, 0.25]


def test_one_groups_rate_may_be_assigned_to_and_nothing_else():
    sgd = grouped("SGD", lr=0.1)
    for group in sgd.param_groups:
        group["lr"] *= 2
    assert (sgd.lr, rates(sgd)) == (0.2, [0.6, 0.2, 0.2])
    sgd.param_groups[1]["lr"] = 1
    sgd.lr = 0.1
    assert rates(sgd) == [0.3, 0.5, 0.1]
    with pytest.raises(TypeError, match="only 'lr'"):
        sgd.param_groups[0]["momentum"] = 0.5
    with pytest.raises(ValueError, match="lr must be"):
        sgd.param_groups[0]["lr"] = -1
    plain = optim.Adam(tensors())
    plain.param_groups[0]["lr"] = 0.5
    assert plain.lr == 0.5 and plain.param_groups[0]["betas"] == (0.9, 0.999)


@pytest.mark.parametrize("rate", [0, 0.01])
def test_a_schedule_keeps_a_rate_that_was_assigned_and_leaves_the_others(rate):
    def made():
        groups = [{"params": Tensor([1.0])}, {"params": Tensor([1.0]), "lr": 0.001}]
        sgd = optim.SGD(groups, lr=0.1)
        return sgd, optim.LinearSchedule(sgd, steps=2)

    (sgd, schedule), (resumed, later) = made(), made()
    sgd.param_groups[0]["lr"] = rate
    resumed.load_state_dict(sgd.state_dict())
    schedule.step()
    later.step()
    for one in sgd, resumed:
        assert [group["lr"] for group in one.param_groups] == pytest.approx([rate / 2, 0.0005])


def test_clipping_takes_the_list_even_if_it_held_generators():
    a, b = Tensor(0.0), Tensor(0.0)
    groups = [{"params": iter([a]), "betas": [0.5, 0.5]}, {"params": iter([b])}]
    adam = optim.Adam(groups)
    a.grad, b.grad = 3, 4
    for params in (groups, adam, adam.parameters(), adam.param_groups):
        assert optim.clip_grad_norm(params, 10) == 5


def test_a_mapping_of_tensors_may_have_the_key_params():
    a, b = Tensor(1), Tensor(2)
    for params in ({"params": [a], "state": b}, [{"params": a, "state": [b]}]):
        (group,) = optim.SGD(params).param_groups
        assert group["params"] == [a, b]


def test_what_stands_beside_the_groups_is_one_more():
    layer, a, b = nn.Linear(1, 1), Tensor(2), Tensor(3)
    sgd = optim.SGD([layer, {"params": a, "lr": 1}, b], lr=2)
    assert [group["params"] for group in sgd.param_groups] == [[*layer.parameters(), b], [a]]


W = Tensor(0, name="w")


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"params": W}, {"params": [W], "lr": 1}], r"w of shape \(\) is in .* groups 0 and 1"),
        ([{"params": W, "momentum": 0.9}], "group 0: there is no setting 'momentum'.*betas"),
        ([{"params": W, "name": "all"}], "no setting 'name'"),
        ([{"params": []}, {"params": W, "lr": -1}], "group 1: lr must be"),
        ([{"params": W, "lr": None}], "lr must be a plain number"),
        ([{"params": W, "betas": 0.9}], "betas must be a pair"),
        ([{"params": W, "betas": (0.9, 1)}], "beta2 must be"),
        ([{"params": [], "lr": 1}], "no parameters"),
        ([[{"params": W, "eps": 1}]], "outermost list"),
    ],
)
def test_a_wrong_group_is_refused(groups, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optim.Adam(groups)


@pytest.mark.parametrize("name", NAMES)
def test_resuming_from_a_file_restores_each_groups_settings(name, tmp_path):
    first = grouped(name, lr=0.07)
    first.lr *= 0.7
    weights = advance(first, range(5))
    tape.save(tmp_path / "state", first)
    a, b, sparse = tensors()
    second = getattr(optim, name)([{"params": ws} for ws in ([a], [sparse, b], [])])
    for w, values in zip(second.parameters(), weights, strict=True):
        w.data[...] = values
    second.load_state_dict(tape.load(tmp_path / "state"))
    first.lr = second.lr = first.lr / 3
    np.testing.assert_equal(advance(second, range(5, 9)), advance(first, range(5, 9)))


def test_a_state_of_other_groups_is_refused_before_anything_changes():
    a, b, sparse = tensors()
    others = optim.Adam([{"params": ws} for ws in ([a, sparse], [b], [])])
    for source, target, message in [
        (grouped(), optim.Adam(tensors()), "has 3 parameter groups, and this optimizer has 1"),
        (optim.Adam(tensors()), grouped(), "has 1 parameter group, and this optimizer has 3"),
        (others, grouped(), "group 1, and was saved in 0"),
    ]:
        before = target.state_dict()
        with pytest.raises(ValueError, match=message):
            target.load_state_dict(source.state_dict())
        np.testing.assert_equal(target.state_dict(), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_its_groups(duplicate):
    adam = grouped()
    advance(adam, range(3))
    np.testing.assert_equal(advance(duplicate(adam), range(3)), advance(adam, range(3)))


def test_a_refused_tensor_in_a_later_group_stops_the_whole_step():
    a, b = Tensor([1.0]), Tensor([1.0])
    sgd = optim.SGD([{"params": a}, {"params": b}], lr=1)
    a.grad, b.grad = [1], [1]
    b.data.setflags(write=False)
    with pytest.raises(ValueError, match="read-only"):
        sgd.step()
    assert a.item() == 1


@pytest.mark.parametrize("own", [{}, {"lr": 0.5, "weight_decay": 0.3}])
def test_a_group_that_is_added_later_agrees_with_pytorch(own):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    ours = [Tensor(rng.normal(size=3)) for _ in range(2)]
    theirs = [torch.tensor(w.data) for w in ours]
    mine = optim.Adam([{"params": ours[:1], "eps": 0.5}], 0.1, betas=(0.5, 0.8))
    other = torch.optim.Adam([{"params": theirs[:1], "eps": 0.5}], 0.1, betas=(0.5, 0.8))
    schedules = optim.StepSchedule(mine, 2, 0.5), torch.optim.lr_scheduler.StepLR(other, 2, 0.5)
    for step in range(9):
        if step == 3:
            mine.add_param_group({"params": iter(ours[1:]), **own})
            other.add_param_group({"params": theirs[1:], "lr": 0.05, **own})  # the rate by now
        for w, twin in zip(mine.parameters(), theirs, strict=False):
            w.grad = rng.normal(size=3)
            twin.grad = torch.tensor(w.grad)
        for one in mine, other, *schedules:
            one.step()
    np.testing.assert_allclose([w.data for w in ours], [w.numpy() for w in theirs], rtol=1e-12)


@pytest.mark.parametrize("name", NAMES)
def test_an_added_group_is_saved_as_if_it_had_been_there_from_the_start(name):
    a, b, kind = nn.Linear(2, 2), nn.Embedding(3, 2), getattr(optim, name)
    grown, whole = kind(a, 0.5), kind([{"params": a}, {"params": b, "lr": 0.1}], 0.5)
    grown.add_param_group({"params": b, "lr": 0.1})
    np.testing.assert_equal(grown.state_dict(), whole.state_dict())


def test_a_group_that_is_added_at_a_rate_of_zero_follows_lr():
    sgd = optim.SGD([Tensor(1.0)], lr=0.5)
    sgd.lr = 0
    sgd.add_param_group({"params": Tensor(1.0)})
    assert [group["lr"] for group in sgd.param_groups] == [0, 0]
    sgd.lr = 2
    assert [group["lr"] for group in sgd.param_groups] == [2, 2]


def test_a_wrong_group_is_not_added():
    sgd = optim.SGD([w := Tensor(1.0)])
    for group, message in [
        ([Tensor(1.0)], "takes a dict with the key 'params'"),
        ({"params": []}, "there are no parameters"),
        ({"params": [Tensor(1.0), w]}, "in the parameter groups 0 and 1"),
        ({"params": Tensor(1.0), "betas": (0, 0)}, "no setting 'betas'"),
        ({"params": Tensor(1.0), "lr": -1}, "group 1: lr"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            sgd.add_param_group(group)
    assert sgd.parameters() == [w] and len(sgd.param_groups) == 1
