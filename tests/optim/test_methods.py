import math

import numpy as np
import pytest

from tape import Tensor, optim

NAMES = [
    "SGD",
    "Powerball",
    "Adagrad",
    "RMSprop",
    "Adadelta",
    "Adam",
    "AdamW",
    "PowerSign",
    "AddSign",
    "SOAP",
]
LIKE_PYTORCH = [
    *[(name, {}) for name in ("SGD", "Adagrad", "RMSprop", "Adadelta", "Adam", "AdamW")],
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    ("RMSprop", {"alpha": 0.95, "momentum": 0.5, "weight_decay": 0.1, "eps": 1e-3}),
    ("RMSprop", {"centered": True}),
    ("RMSprop", {"centered": True, "momentum": 0.9, "maximize": True}),
    ("Adadelta", {"lr": 0.5, "rho": 0.8, "eps": 1e-3, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.7), "eps": 1e-2, "weight_decay": 0.1, "amsgrad": True}),
    ("Adam", {"betas": (0.0, 0.0), "maximize": True, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.5, "betas": (0.9, 0.99)}),
]


def run(name, start, grads, dtype=float, **settings):
    """The weight after each of these gradients."""
    w = Tensor(start, dtype=dtype)
    optimizer, path = getattr(optim, name)([w], **settings), []
    for grad in grads:
        w.grad = grad
        optimizer.step()
        assert not w.grad.any()
        path.append(w.data.copy())
    return np.array(path)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "settings"), LIKE_PYTORCH)
def test_thirty_steps_agree_with_pytorch(name, settings, dtype):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    shapes = [(), (15,), (16,), (17,), (5, 7, 3), (0, 2)]
    ours = [Tensor(rng.normal(size=shape), dtype=dtype) for shape in shapes]
    theirs = [torch.tensor(w.data) for w in ours]
    mine, other = (
        getattr(optim, name)(ours, **settings),
        getattr(torch.optim, name)(theirs, **settings),
    )
    for _ in range(30):
        for w, twin in zip(ours, theirs, strict=True):
            if rng.random() < 0.8:  # so that the tensors count different steps
                w.grad = rng.normal(size=w.shape)
                twin.grad = torch.tensor(w.grad)
        mine.step()
        other.step()
        other.zero_grad()
    tolerance = 5e-6 if dtype is np.float32 else 1e-13
    for w, twin in zip(ours, theirs, strict=True):
        assert w.dtype == dtype
        np.testing.assert_allclose(w.data, twin.numpy(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("power", "grad", "step"),
    [
        (0.5, [4, -9, 0], [2, -3, 0]),
        (1 / 3, [8, -27, 0], [2, -3, 0]),
        (0, [1e-35, -5, 0], [1, -1, 0]),
        (2, [3, -2, 0], [9, -4, 0]),
    ],
)
def test_powerball_steps_by_the_signed_power(power, grad, step, dtype):
    path = run("Powerball", np.zeros(21), [grad * 7], dtype, lr=1, power=power)
    np.testing.assert_allclose(-path[0], step * 7, rtol=1e-6)


@pytest.mark.parametrize("power", [0, 0.3, 0.5])
def test_powerball_keeps_a_nan_and_a_zero_at_any_power(power):
    path = run("Powerball", [0, 0, 0], [[np.nan, 0, -1]], np.float32, lr=1, power=power)
    np.testing.assert_equal(path[0], [np.nan, 0, 1])


def test_powerball_adds_decay_before_the_power_and_momentum_after():
    path = run("Powerball", 3, [1, 8], lr=1, weight_decay=1, momentum=0.5)
    assert path.tolist() == [3 - 2, 1 - (0.5 * 2 + 3)]


def test_sign_optimizers_compare_with_the_updated_average():
    grads = [2, -1, -1, 0]  # m is 0.2, 0.08, −0.028, −0.0252
    power, add = [2 * math.e, -1 / math.e, -math.e, 0], [2 * 2, 0, -2, 0]
    np.testing.assert_allclose(run("PowerSign", 0, grads, lr=0.5), -0.5 * np.cumsum(power))
    np.testing.assert_allclose(run("AddSign", 0, grads, lr=0.5), -0.5 * np.cumsum(add))
    assert run("AddSign", 0, [2, -1], lr=1, alpha=3, beta=0.5).tolist() == [-8, -5]  # m ends at 0


@pytest.mark.parametrize("name", NAMES)
def test_decay_is_added_to_the_gradient_first(name):
    start, grad = np.array([2.0, -3, 0]), np.array([-0.6, 0.25, 0])
    decay = 0 if name in ("AdamW", "SOAP") else 0.125
    decayed = run(name, start, [grad], weight_decay=decay, l1_decay=0.5)
    by_hand = run(name, start, [grad + decay * start + [0.5, -0.5, 0]], weight_decay=0)
    np.testing.assert_allclose(decayed, by_hand, rtol=1e-14)
    assert decayed[0, 2] == 0


def test_every_adam_step_on_a_constant_gradient_is_lr_long():
    np.testing.assert_allclose(run("Adam", 0, [1] * 30, lr=0.1), -0.1 * np.arange(1, 31), 1e-7)


def test_rmsprop_skips_no_step():
    steps = -np.diff(run("RMSprop", 0, [1] * 12, lr=1, alpha=0.95), prepend=0)
    np.testing.assert_allclose(steps, (1 - 0.95 ** np.arange(1, 13)) ** -0.5, 1e-6)


def test_centered_rmsprop_stays_finite_when_the_variance_rounds_below_zero():
    grad = np.linspace(0.1, 3, 50)
    assert np.isfinite(
        run("RMSprop", grad, [grad] * 60, np.float32, alpha=0.6, centered=True)
    ).all()


@pytest.mark.parametrize("name", NAMES)
def test_nan_is_passed_on_to_its_own_weight_alone(name):
    assert np.isnan(run(name, [1, 1], [[np.nan, 1]], np.float32))[0].tolist() == [True, False]


@pytest.mark.parametrize("name", NAMES)
def test_moments_never_become_denormal(name):
    fast = {
        "SGD": {"momentum": 0.5},
        "Powerball": {"momentum": 0.5},
        "RMSprop": {"alpha": 0.5, "momentum": 0.5, "centered": True},
        "Adadelta": {"rho": 0.5},
        "Adam": {"betas": (0.5, 0.5)},
        "PowerSign": {"beta": 0.5},
    }
    w = Tensor(np.ones(45), dtype=np.float32)
    optimizer = getattr(optim, name)([w], **fast.get(name, {}))
    for step in range(160):
        w.grad = 10.0 ** -np.arange(45) * (step < 5)
        optimizer.step()
        moments = np.array([x for key, x in optimizer.state_dict().items() if key.startswith("0.")])
        assert moments.size and ((moments == 0) | (abs(moments) >= np.finfo(np.float32).tiny)).all()


@pytest.mark.parametrize("name", ["Adam", "RMSprop", "Adagrad"])
def test_flushing_does_not_change_the_steps_noticeably(name):
    grads = [10.0 ** -np.arange(40)] * 20
    single, double = (run(name, np.zeros(40), grads, d, lr=1, eps=1e-12) for d in ("f4", "f8"))
    np.testing.assert_allclose(single, double, rtol=1e-4, atol=1e-12)


def test_an_eps_of_zero_neither_divides_by_zero_nor_leaps():
    path = run("Adam", np.zeros(4), [[0, 1e-25, 1e-18, 1]], np.float32, lr=1, eps=0)
    assert (abs(path) <= 1.0001).all()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("SGD", {"lr": -1}, r"lr must be a finite number in \[0, inf"),
        ("Adam", {"weight_decay": True}, "weight_decay must be a plain number, not bool"),
        ("SGD", {"lr": math.nan}, "lr must be"),
        ("SGD", {"lr": "1e-3"}, "lr must be a plain number"),
        ("SGD", {"nesterov": True}, "nesterov needs a momentum"),
        ("SGD", {"momentum": 9}, "momentum must be below 1"),
        ("SGD", {"maximize": "no"}, "maximize must be True or False"),
        ("Adam", {"betas": (0.9, 1)}, "beta2 must be"),
        ("Adam", {"betas": 0.9}, "betas must be a pair"),
        ("AdamW", {"weight_decay": -0.1}, "weight_decay must be"),
        ("Adagrad", {"l1_decay": math.inf}, "l1_decay must be"),
        ("RMSprop", {"alpha": 1}, "alpha must be below 1"),
        ("Adadelta", {"rho": 2}, r"rho must be .* in \[0, 1\]"),
        ("Adadelta", {"eps": 0}, "eps must be above 0"),
        ("Powerball", {"power": -1}, "power must be"),
    ],
)
def test_a_wrong_setting_is_named(name, settings, message):
    with pytest.raises((TypeError, ValueError), match=f"{name}: {message}"):
        getattr(optim, name)([Tensor(1)], **settings)


SQUARING = [
    ("Adam", {"betas": (0.5, 0.5)}),
    ("AdamW", {"betas": (0.5, 0.5), "weight_decay": 0}),
    ("RMSprop", {"alpha": 0.5}),
    ("RMSprop", {"alpha": 0.5, "centered": True, "momentum": 0.5}),
    ("Adadelta", {"rho": 0.5}),
]


@pytest.mark.parametrize(("dtype", "huge"), [("f4", 1e21), ("f4", -3e38), ("f8", 1e300)])
@pytest.mark.parametrize(("name", "settings"), SQUARING)
def test_a_weight_recovers_from_a_gradient_too_large_to_square(name, settings, dtype, huge):
    grads = [[huge, 1]] + [[1, 1], [-1, -1]] * 600
    path = run(name, [0, 0], grads, np.dtype(dtype), **settings)
    hit, spared = path[-1] - path[-2]
    assert 0 < spared / 3 < hit < spared * 3  # Adadelta's steps grow with their number


@pytest.mark.parametrize(
    ("name", "settings"),
    [*SQUARING, ("Adam", {}), ("Adam", {"amsgrad": True}), ("RMSprop", {}), ("Adagrad", {})],
)
def test_gradients_too_large_to_square_take_the_steps_of_float64(name, settings):
    grads = [[1e25, 1e25, np.inf], [1, -1e25, 1]] + [[1, 1e25, 1]] * 8
    single = run(name, [0, 0, 0], grads, np.float32, **settings)
    double = run(name, [0, 0, 0], grads, np.float64, **settings)
    np.testing.assert_allclose(single, double, rtol=1e-4, atol=1e-7)
    assert np.isnan(single[:, 2]).all()


@pytest.mark.parametrize("how", ["saved", "narrowed"])
def test_an_average_that_has_overflowed_starts_afresh(how):
    w = Tensor([0, 0], dtype=np.float64)
    rmsprop = optim.RMSprop([w], lr=0.1)
    w.grad = [1e30, 1]
    rmsprop.step()
    if how == "saved":
        rmsprop.load_state_dict(rmsprop.state_dict() | {"0.square_avg": np.array([np.inf, 0.01])})
    else:
        w.data = w.data.astype(np.float32)
    w.grad = [1, 1]
    rmsprop.step()
    np.testing.assert_allclose(w.data, [-2, -1 - 0.1 / math.sqrt(0.0199)], rtol=1e-5)
