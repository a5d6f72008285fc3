"""The nine optimizers. In their formulas w is a weight, d its gradient and t its count of steps."""

import math
from collections.abc import Mapping

from tape.kernels import optimizers as kernels
from tape.optim import settings as checks
from tape.optim.base import Optimizer
from tape.optim.groups import Update
from tape.optim.parameters import Params


class SGD(Optimizer):
    """Gradient descent: w −= lr·d.

    With momentum, b ← momentum·b + (1 − dampening)·d, starting at the first d, and b takes the
    place of d; with `nesterov`, d + momentum·b does.

    >>> w = Tensor([1.0])
    >>> w.grad = [2.0]
    >>> SGD([w], lr=0.25).step()
    >>> w.data.tolist(), w.grad.tolist()
    ([0.5], [0.0])
    """

    def __init__(
        self, params: Params, lr: float = 1e-3, momentum: float = 0.0, *,
        dampening: float = 0.0, nesterov: bool = False,
        weight_decay: float = 0.0, l1_decay: float = 0.0, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr, momentum=momentum, dampening=dampening, nesterov=nesterov,
            weight_decay=weight_decay, l1_decay=l1_decay, maximize=maximize,
        )  # fmt: skip

    def _plan(self, s: Mapping[str, float]) -> Update:
        return _descent(self._name, s, power=1.0)


class Powerball(Optimizer):
    """`SGD` on sign(d)·|d|^power."""

    def __init__(
        self, params: Params, lr: float = 1e-3, *, power: float = 0.5,
        momentum: float = 0.0, dampening: float = 0.0, nesterov: bool = False,
        weight_decay: float = 0.0, l1_decay: float = 0.0, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr, power=power, momentum=momentum, dampening=dampening, nesterov=nesterov,
            weight_decay=weight_decay, l1_decay=l1_decay, maximize=maximize,
        )  # fmt: skip

    def _plan(self, s: Mapping[str, float]) -> Update:
        return _descent(self._name, s, s["power"])


def _descent(caller: str, s: Mapping[str, float], power: float) -> Update:
    if s["nesterov"] and (s["dampening"] or not s["momentum"]):
        raise ValueError(f"{caller}: nesterov needs a momentum above 0, and no dampening")
    settings = s["momentum"], s["dampening"], s["nesterov"], power
    return kernels.sgd, settings, ["momentum_buffer"] if s["momentum"] else []


class Adagrad(Optimizer):
    """v ← v + d², and w −= lr/(1 + (t − 1)·lr_decay) · d/(√(initial value + v) + eps)."""

    def __init__(
        self, params: Params, lr: float = 1e-2, *,
        lr_decay: float = 0.0, initial_accumulator_value: float = 0.0, eps: float = 1e-10,
        weight_decay: float = 0.0, l1_decay: float = 0.0, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr, lr_decay=lr_decay, initial_accumulator_value=initial_accumulator_value,
            eps=eps, weight_decay=weight_decay, l1_decay=l1_decay, maximize=maximize,
        )  # fmt: skip

    def _plan(self, s: Mapping[str, float]) -> Update:
        return kernels.adagrad, (s["lr_decay"], s["initial_accumulator_value"], s["eps"]), ["sum"]


class RMSprop(Optimizer):
    """v ← alpha·v + (1 − alpha)·d², and w −= lr·d/(√v + eps).

    `centered` takes the square of the average d from v. `momentum` applies to d/(√v + eps).
    """

    def __init__(
        self, params: Params, lr: float = 1e-2, *,
        alpha: float = 0.99, eps: float = 1e-8, momentum: float = 0.0, centered: bool = False,
        weight_decay: float = 0.0, l1_decay: float = 0.0, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr, alpha=alpha, eps=eps, momentum=momentum, centered=centered,
            weight_decay=weight_decay, l1_decay=l1_decay, maximize=maximize,
        )  # fmt: skip

    def _plan(self, s: Mapping[str, float]) -> Update:
        if s["alpha"] >= 1:
            raise ValueError(f"{self._name}: alpha must be below 1, not {s['alpha']}")
        moments = ["square_avg"] + ["momentum_buffer"] * bool(s["momentum"])
        moments += ["grad_avg"] * bool(s["centered"])
        return kernels.rmsprop, (s["alpha"], s["eps"], s["momentum"], s["centered"]), moments


class Adadelta(Optimizer):
    """w −= lr·Δ for Δ = d·√(u + eps)/√(v + eps), where v averages d² and u the earlier Δ²."""

    def __init__(
        self, params: Params, lr: float = 1.0, *, rho: float = 0.9, eps: float = 1e-6,
        weight_decay: float = 0.0, l1_decay: float = 0.0, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr, rho=rho, eps=eps,
            weight_decay=weight_decay, l1_decay=l1_decay, maximize=maximize,
        )  # fmt: skip

    def _plan(self, s: Mapping[str, float]) -> Update:
        if not s["eps"]:
            raise ValueError(f"{self._name}: eps must be above 0, since it sets the first step")
        return kernels.adadelta, (s["rho"], s["eps"]), ["square_avg", "acc_delta"]


class Adam(Optimizer):
    """m averages d and v averages d², and w −= lr · m/(1 − β₁ᵗ) / (√(v/(1 − β₂ᵗ)) + eps).

    `amsgrad` uses the largest v so far.
    """

    _decoupled = False

    def __init__(
        self, params: Params, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, *, amsgrad: bool = False,
        weight_decay: float = 0.0, l1_decay: float = 0.0, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr, **checks.betas(type(self).__name__, betas), eps=eps, amsgrad=amsgrad,
            weight_decay=weight_decay, l1_decay=l1_decay, maximize=maximize,
        )  # fmt: skip

    def _plan(self, s: Mapping[str, float]) -> Update:
        settings = s["beta1"], s["beta2"], s["eps"], s["amsgrad"], float(self._decoupled)
        moments = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * bool(s["amsgrad"])
        return kernels.adam, settings, moments


class AdamW(Adam):
    """`Adam` whose weight decay is not added to d: each step first does w ·= 1 − lr·decay."""

    _decoupled = True

    def __init__(
        self, params: Params, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, *, amsgrad: bool = False,
        weight_decay: float = 1e-2, l1_decay: float = 0.0, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr, betas, eps, amsgrad=amsgrad,
            weight_decay=weight_decay, l1_decay=l1_decay, maximize=maximize,
        )  # fmt: skip


class PowerSign(Optimizer):
    """m ← beta·m + (1 − beta)·d, and w −= lr·exp(sign d · sign m)·d."""

    def __init__(
        self, params: Params, lr: float = 1e-3, *, beta: float = 0.9,
        weight_decay: float = 0.0, l1_decay: float = 0.0, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr, beta=beta, weight_decay=weight_decay, l1_decay=l1_decay, maximize=maximize
        )

    def _plan(self, s: Mapping[str, float]) -> Update:
        return kernels.sign_agreement, (s["beta"], 1 / math.e, 1.0, math.e), ["exp_avg"]


class AddSign(Optimizer):
    """m ← beta·m + (1 − beta)·d, and w −= lr·(alpha + sign d · sign m)·d."""

    def __init__(
        self, params: Params, lr: float = 1e-3, *, alpha: float = 1.0, beta: float = 0.9,
        weight_decay: float = 0.0, l1_decay: float = 0.0, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr, alpha=alpha, beta=beta,
            weight_decay=weight_decay, l1_decay=l1_decay, maximize=maximize,
        )  # fmt: skip

    def _plan(self, s: Mapping[str, float]) -> Update:
        alpha = s["alpha"]
        return kernels.sign_agreement, (s["beta"], alpha - 1, alpha, alpha + 1), ["exp_avg"]
