"""`SOAP`: AdamW in the principal axes of each matrix's gradients.

The units of a layer move together, so a few directions hold most of a gradient, and Adam, which
scales each entry alone, hardly moves along the rest. Turned to those axes, the gradient gets a
scale for each direction.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from types import EllipsisType

import numpy as np

from tape.core import Tensor, gradients, interrupts, lending
from tape.core.sparse import SparseTensor, as_rows
from tape.kernels import Array, matmul
from tape.kernels import optimizers as rules
from tape.kernels.jit import blas
from tape.optim.groups import ParamGroup
from tape.optim.methods import _Method
from tape.optim.parameters import Params, has_gradient
from tape.optim.settings import Settings
from tape.optim.slots import Slot

_LOOK_EVERY, _KEEP = 4, 0.8  # steps between additions to a covariance, and the share of it kept
_DAMPING = 1e-3  # of the mean variance, so that rounding does not choose an axis that has none
_NO_DECAY = 0.0, 0.0, 0.0, 0.0  # for the kernel, which sees the moves and not the weights


@dataclass(eq=False, repr=False, kw_only=True)
class SOAP(_Method):
    """`AdamW` on d·Q, whose move is turned back by Qᵀ. It is a variant of SOAP (Vyas et al. 2024).

    A weight is a matrix with its first axis as rows and all others as n columns. The columns of
    Q (n, n) follow the eigenvectors of a fading sum of dᵀd. They start as the identity, and take a
    step of power iteration at steps 1, 2, 4, ... and then once in `precondition_frequency`. The
    paper also turns the rows' side. Vectors, and matrices of more than `max_precond_dim` columns,
    get plain `AdamW`.

    Processes that train one model must set `optimizer.agree = group.share`, which gives them all
    the first one's axes. On unlike CPUs, rounding would drive their axes and weights apart.

    >>> w = Tensor([[1.0, 1.0]])
    >>> w.grad = [[3.0, 4.0]]
    >>> SOAP([w], lr=0.5, eps=0.1, weight_decay=0).step()  # along the gradient, not its signs
    >>> w.data.astype(float).round(1).tolist()
    [[0.7, 0.6]]
    """

    lr: float = field(default=3e-3, kw_only=False)
    betas: tuple[float, float] = (0.75, 0.99)
    eps: float = 1e-8
    weight_decay: float = 1e-2
    precondition_frequency: int = 32
    max_precond_dim: int = 2048

    def __post_init__(self, params: Params) -> None:
        super().__post_init__(params)
        self.agree: Callable[[Array], Array] | None = None

    def _group(self, s: Settings) -> ParamGroup:
        arguments = s["beta1"], s["beta2"], s["eps"], 0.0
        return ParamGroup(s, rules.adam, arguments, ["exp_avg", "exp_avg_sq"], decoupled=True)

    def _first_extras(self, tensor: Tensor, s: Settings) -> dict[str, Array]:
        n = math.prod(tensor.shape[1:])
        if tensor.ndim < 2 or not tensor.size or n > s["max_precond_dim"]:
            return {}
        return {"axes": np.eye(n, dtype=tensor.dtype), "covariance": np.zeros((n, n), tensor.dtype)}

    def step(self) -> None:
        """Update each tensor that a gradient has reached, and clear the gradients.

        If it is interrupted, all of them have stepped or none has, so it may be called again.
        """
        with gradients.lock:
            gradients.settle_all()
            rates = self._rates.at(self.lr)
            due = [x for x in self._slots if has_gradient(x.tensor)]
            changes = [self._planned(slot, rates[slot.group]) for slot in due]

            def update() -> None:
                lending.mark_changed([slot.tensor for slot in due])
                for change in changes:
                    change()
                for slot in self._slots:
                    slot.tensor.zero_grad()

            interrupts.complete(update)

    def _planned(self, slot: Slot, lr: float) -> Callable[[], None]:
        """Work a tensor's step out on copies. Returns what stores them, which may be repeated."""
        tensor, t = slot.tensor, slot.steps + 1
        s, rule, arguments, _, _ = self._groups[slot.group]
        lending.to_update(tensor)
        slot.fit(self._name)
        data = tensor.array
        rows: Array | EllipsisType = ...
        if isinstance(tensor, SparseTensor):
            rows, d = tensor.nonzero_rows()
            moments = slot.moments.take(rows, axis=1)
        else:
            d, moments = as_rows(np.atleast_2d(tensor.grad)), slot.moments.copy()
        w = data[rows].reshape(d.shape)
        d = -d if s["maximize"] else d
        d = d + s["l1_decay"] * np.sign(w) if s["l1_decay"] else d

        extras = slot.extras if slot.steps else self._first_extras(tensor, s)
        extras = extras and self._followed(extras, d, t, int(s["precondition_frequency"]))
        d = matmul.product(d, extras["axes"]) if extras else d.copy()  # the kernel clears it
        move, flat, first = np.zeros_like(d), (1, d.size), np.zeros(1, np.intp)
        views = move.reshape(flat), d.reshape(flat), moments.reshape(2, *flat)
        rules.update_by(rule)(*views, first, _NO_DECAY, arguments, t, lr)
        new = matmul.product(move, extras["axes"].T) if extras else move
        new += w * (1 - lr * s["weight_decay"])

        def change() -> None:
            data[rows] = new.reshape(moments.shape[1:])
            slot.moments[:, rows] = moments
            slot.extras, slot.steps = extras, t

        return change

    def _followed(self, old: dict[str, Array], d: Array, t: int, every: int) -> dict[str, Array]:
        """The axes and the covariance, once they have seen the gradient of step t."""
        axes, covariance = (
            old[name].astype(d.dtype, copy=False) for name in ("axes", "covariance")
        )
        turns = t % every == 0 or (t < every and t.bit_count() == 1)
        with np.errstate(over="ignore", invalid="ignore"):
            if turns or t < every or t % _LOOK_EVERY == 0:
                summed = _KEEP * covariance + matmul.product(d.T, d)
                if np.isfinite(2 * summed.trace()):  # or one huge gradient would spoil it for good
                    covariance = summed
        if turns:
            axes = _turned(axes, covariance)
            axes = self.agree(axes) if self.agree else axes
        return {"axes": axes, "covariance": covariance}


def _turned(axes: Array, covariance: Array) -> Array:
    """Axes that are nearer to the covariance's eigenvectors, in the same order and directions."""
    damping = max(_DAMPING * float(covariance.diagonal().mean()), 1e-30)
    stretched = matmul.product(covariance, axes) + damping * axes
    with blas.one_thread:  # its idle threads would starve ours
        q, r = np.linalg.qr(stretched)
    turned: Array = q * np.copysign(1, r.diagonal())
    return turned
