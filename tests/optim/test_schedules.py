from pathlib import Path

import numpy as np
import pytest

import tape
from tape import Tensor, optim

CASES = [
    (optim.WarmupSchedule, {"warmup": 4}, [2, 4, 6, 8, 8, 8]),
    (optim.LinearSchedule, {"steps": 4}, [8, 6, 4, 2, 0, 0]),
    (optim.LinearSchedule, {"steps": 4, "warmup": 2, "final_lr": 2}, [4, 8, 8, 5, 2, 2]),
    (optim.LinearSchedule, {"steps": 2, "warmup": 2}, [4, 8, 0, 0, 0, 0]),
    (optim.CosineSchedule, {"steps": 5, "warmup": 2}, [4, 8, 8, 6, 2, 0, 0]),
    (optim.StepSchedule, {"every": 2, "gamma": 0.5, "warmup": 2}, [4, 8, 8, 8, 4, 4, 2]),
]


def sgd(lr=8):
    return optim.SGD([Tensor(0)], lr=lr)


def rates(optimizer, schedule, count):
    seen = []
    for _ in range(count):
        seen.append(optimizer.lr)
        schedule.step()
    return seen


@pytest.mark.parametrize(("kind", "settings", "expected"), CASES)
def test_rates_worked_by_hand(kind, settings, expected):
    optimizer = sgd()
    assert rates(optimizer, kind(optimizer, **settings), len(expected)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda o: optim.CosineSchedule(o, 30, final_lr=1), ("CosineAnnealingLR", 30, 1)),
        (lambda o: optim.LinearSchedule(o, 20, final_lr=2), ("LinearLR", 1.0, 0.25, 20)),
        (lambda o: optim.StepSchedule(o, 7), ("StepLR", 7)),
    ],
)
def test_rates_agree_with_pytorch(ours, theirs):
    torch = pytest.importorskip("torch")
    optimizer, other = sgd(), torch.optim.SGD([torch.zeros(1)], lr=8)
    twin = getattr(torch.optim.lr_scheduler, theirs[0])(other, *theirs[1:])
    for rate in rates(optimizer, ours(optimizer), 30):
        assert rate == pytest.approx(other.param_groups[0]["lr"], rel=1e-12)
        other.step()
        twin.step()


@pytest.mark.parametrize(("kind", "settings", "_"), CASES)
def test_resuming_from_a_file_restores_the_peak_and_the_position(kind, settings, _, tmp_path):
    first, second = sgd(0.3), sgd(5)
    schedule, resumed = kind(first, **settings), kind(second, 100)
    rates(first, schedule, 3)
    tape.save(tmp_path / "schedule", schedule)
    resumed.load_state_dict(tape.load(tmp_path / "schedule"))
    assert resumed.position == 3
    assert rates(second, resumed, 5) == rates(first, schedule, 5)


def test_a_state_of_format_1_loads():
    """It is of a line from 8 to 0 in 4 steps, after one."""
    optimizer = sgd(1)
    schedule = optim.LinearSchedule(optimizer, 1)
    schedule.load_state_dict(tape.load(Path(__file__).with_name("linear-format-1.safetensors")))
    np.testing.assert_equal(rates(optimizer, schedule, 4), [6, 4, 2, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda o: optim.LinearSchedule(o, 0), r"steps must be .* in \[1, "),
        (lambda o: optim.LinearSchedule(o, 10, warmup=0.1), "warmup must be a whole number"),
        (lambda o: optim.CosineSchedule(o, 10, warmup=11), r"warmup \(11\)"),
        (lambda o: optim.StepSchedule(o, 2, gamma=10), r"gamma must be .* in \[0, 1\]"),
        (lambda o: optim.WarmupSchedule(0.1, 5), "pass an optimizer"),
        (lambda o: optim.StepSchedule(o, 2).load_state_dict(o.state_dict()), "belongs to 'SGD'"),
    ],
)
def test_wrong_input_is_named_and_leaves_the_rate_alone(call, message):
    optimizer = sgd()
    with pytest.raises((TypeError, ValueError), match=message):
        call(optimizer)
    assert optimizer.lr == 8


@pytest.mark.parametrize(("steps", "cause"), [(0, "warming up"), (2, "warming up"), (8, "ended")])
def test_a_rate_that_another_schedule_holds_down_is_no_peak(steps, cause):
    optimizer = sgd()
    first = optim.LinearSchedule(optimizer, 8, warmup=4)
    for _ in range(steps):
        first.step()
    with pytest.raises(ValueError, match=f"another schedule.*{cause}.*warmup="):
        optim.CosineSchedule(optimizer, 10)
    assert optimizer.lr == first.lr_at(steps)
    first.step()
    optimizer.lr = 3
    assert optim.CosineSchedule(optimizer, 10).lr_at(0) == 3


def test_two_schedules_run_in_turn_and_not_at_once():
    optimizer = sgd(1)
    first = optim.WarmupSchedule(optimizer, 4)
    assert rates(optimizer, first, 4) == [0.25, 0.5, 0.75, 1]
    assert rates(optimizer, optim.StepSchedule(optimizer, 1, 0.5), 2) == [1, 0.5]
    with pytest.raises(RuntimeError, match=r"another schedule.*warmup="):
        first.step()
    assert (optimizer.lr, first.position) == (0.25, 4)
