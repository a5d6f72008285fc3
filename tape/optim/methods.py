"""The entrywise optimizers. In formulas w is a weight, d its gradient and t its count of steps."""

import math
from dataclasses import KW_ONLY, InitVar, dataclass, fields

from tape.kernels import optimizers as rules
from tape.optim.base import Optimizer
from tape.optim.groups import ParamGroup
from tape.optim.parameters import Params
from tape.optim.settings import Settings


@dataclass(eq=False, repr=False)
class _Method(Optimizer):
    """The arguments that all optimizers take. A subclass's fields are its further ones."""

    params: InitVar[Params]
    lr: float = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    l1_decay: float = 0.0
    maximize: bool = False

    def __post_init__(self, params: Params) -> None:
        super().__init__(params, **{one.name: vars(self)[one.name] for one in fields(self)})


@dataclass(eq=False, repr=False)
class SGD(_Method):
    """Gradient descent: w −= lr·d.

    With momentum, b ← momentum·b + (1 − dampening)·d, starting at the first d, and b takes the
    place of d; with `nesterov`, d + momentum·b does.

    >>> w = Tensor([1.0])
    >>> w.grad = [2.0]
    >>> SGD([w], lr=0.25).step()
    >>> w.data.tolist(), w.grad.tolist()
    ([0.5], [0.0])
    """

    momentum: float = 0.0
    _: KW_ONLY
    dampening: float = 0.0
    nesterov: bool = False

    def _group(self, s: Settings) -> ParamGroup:
        if s["nesterov"] and (s["dampening"] or not s["momentum"]):
            raise ValueError(f"{self._name}: nesterov needs a momentum above 0, and no dampening")
        arguments = s["momentum"], s["dampening"], s["nesterov"], s.get("power", 1.0)
        return ParamGroup(s, rules.sgd, arguments, ["momentum_buffer"] if s["momentum"] else [])


@dataclass(eq=False, repr=False, kw_only=True)
class Powerball(SGD):
    """`SGD` on sign(d)·|d|^power."""

    power: float = 0.5
    momentum: float = 0.0  # by keyword, since a third argument could be taken for the power


@dataclass(eq=False, repr=False)
class Adagrad(_Method):
    """v ← v + d², and w −= lr/(1 + (t − 1)·lr_decay) · d/(√(initial value + v) + eps)."""

    lr: float = 1e-2
    _: KW_ONLY
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    def _group(self, s: Settings) -> ParamGroup:
        arguments = s["lr_decay"], s["initial_accumulator_value"], s["eps"]
        return ParamGroup(s, rules.adagrad, arguments, ["sum"])


@dataclass(eq=False, repr=False)
class RMSprop(_Method):
    """v ← alpha·v + (1 − alpha)·d², and w −= lr·d/(√v + eps).

    `centered` takes the square of the average d from v. `momentum` applies to d/(√v + eps).
    """

    lr: float = 1e-2
    _: KW_ONLY
    alpha: float = 0.99
    eps: float = 1e-8
    momentum: float = 0.0
    centered: bool = False

    def _group(self, s: Settings) -> ParamGroup:
        if s["alpha"] >= 1:
            raise ValueError(f"{self._name}: alpha must be below 1, not {s['alpha']}")
        moments = ["square_avg"] + ["momentum_buffer"] * bool(s["momentum"])
        moments += ["grad_avg"] * bool(s["centered"])
        arguments = s["alpha"], s["eps"], s["momentum"], s["centered"]
        return ParamGroup(s, rules.rmsprop, arguments, moments)


@dataclass(eq=False, repr=False)
class Adadelta(_Method):
    """w −= lr·Δ for Δ = d·√(u + eps)/√(v + eps), where v averages d² and u the earlier Δ²."""

    lr: float = 1.0
    _: KW_ONLY
    rho: float = 0.9
    eps: float = 1e-6

    def _group(self, s: Settings) -> ParamGroup:
        if not s["eps"]:
            raise ValueError(f"{self._name}: eps must be above 0, since it sets the first step")
        return ParamGroup(s, rules.adadelta, (s["rho"], s["eps"]), ["square_avg", "acc_delta"])


@dataclass(eq=False, repr=False)
class Adam(_Method):
    """m averages d and v averages d², and w −= lr · m/(1 − β₁ᵗ) / (√(v/(1 − β₂ᵗ)) + eps).

    `amsgrad` uses the largest v so far.
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    _: KW_ONLY
    amsgrad: bool = False

    def _group(self, s: Settings) -> ParamGroup:
        moments = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * bool(s["amsgrad"])
        return ParamGroup(s, rules.adam, (s["beta1"], s["beta2"], s["eps"], s["amsgrad"]), moments)


@dataclass(eq=False, repr=False, kw_only=True)
class AdamW(Adam):
    """`Adam` whose weight decay is not added to d: each step first does w ·= 1 − lr·decay."""

    weight_decay: float = 1e-2

    def _group(self, s: Settings) -> ParamGroup:
        return super()._group(s)._replace(decoupled=True)


@dataclass(eq=False, repr=False, kw_only=True)
class PowerSign(_Method):
    """m ← beta·m + (1 − beta)·d, and w −= lr·exp(sign d · sign m)·d."""

    beta: float = 0.9

    def _group(self, s: Settings) -> ParamGroup:
        arguments = s["beta"], 1 / math.e, 1.0, math.e
        return ParamGroup(s, rules.sign_agreement, arguments, ["exp_avg"])


@dataclass(eq=False, repr=False, kw_only=True)
class AddSign(_Method):
    """m ← beta·m + (1 − beta)·d, and w −= lr·(alpha + sign d · sign m)·d."""

    alpha: float = 1.0
    beta: float = 0.9

    def _group(self, s: Settings) -> ParamGroup:
        alpha = s["alpha"]
        arguments = s["beta"], alpha - 1, alpha, alpha + 1
        return ParamGroup(s, rules.sign_agreement, arguments, ["exp_avg"])
