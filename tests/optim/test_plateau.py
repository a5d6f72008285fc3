import numpy as np
import pytest

import tape
from tape import Tensor, optim

LOSSES = 2 + np.random.default_rng(0).random(60) - np.linspace(0, 1, 60)


def make(**settings):
    sgd = optim.SGD([Tensor(0.0)], lr=1.0)
    return sgd, optim.PlateauSchedule(sgd, **settings)


def rates(sgd, schedule, losses):
    return [schedule.step(loss) or sgd.lr for loss in losses]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"patience": 0, "factor": 0.9},
        {"patience": 2, "factor": 0.5, "cooldown": 3, "threshold": 0.1},
        {"patience": 3, "factor": 0.5, "min_lr": 0.1, "mode": "max"},
        {"patience": 1, "min_lr": 2},
    ],
)
def test_it_agrees_with_pytorch(settings):
    torch = pytest.importorskip("torch")
    other = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    peer = torch.optim.lr_scheduler.ReduceLROnPlateau(other, eps=0, **settings)
    expected = [peer.step(loss) or other.param_groups[0]["lr"] for loss in LOSSES]
    assert rates(*make(**settings), LOSSES) == expected


def test_a_negative_loss_that_stands_still_or_a_nan_is_no_better():
    losses = [-5, -5, Tensor(-6.0), np.nan, -np.inf, -7]
    assert rates(*make(patience=0, factor=0.5), losses) == [1, 0.5, 0.5, 0.25, 0.125, 0.125]


def test_it_waits_for_its_warmup_and_goes_on_from_an_assigned_rate():
    sgd, schedule = make(patience=0, factor=0.5, warmup=4)
    assert [sgd.lr, *rates(sgd, schedule, [1] * 5)] == [0.25, 0.5, 0.75, 1, 1, 0.5]
    sgd.lr = 8
    assert rates(sgd, schedule, [0, 0]) == [8, 4]


@pytest.mark.parametrize("stop", [0, 7, 23])
def test_it_resumes_from_a_file(stop, tmp_path):
    first, second = make(patience=2, cooldown=2, mode="max"), make()
    rates(*first, LOSSES[:stop])
    tape.save(tmp_path / "state", first[1].state_dict())
    second[1].load_state_dict(tape.load(tmp_path / "state"))
    assert rates(*second, LOSSES[stop:]) == rates(*first, LOSSES[stop:])


def test_mistakes_are_named():
    for wrong in {"mode": "least"}, {"factor": 1}, {"patience": -1}, {"cooldown": 0.5}:
        with pytest.raises(ValueError, match=f"PlateauSchedule: {next(iter(wrong))}"):
            make(**wrong)
    sgd, schedule = make()
    for loss in None, "1", np.ones(2):
        with pytest.raises(TypeError, match="takes one number"):
            schedule.step(loss)
    optim.LinearSchedule(sgd, 5)
    with pytest.raises(RuntimeError, match="another schedule"):
        schedule.step(1)
