"""What all optimizers share: finding gradients, keeping moments, saving and loading."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from tape.core import Tensor, arrays, gradients, validation
from tape.kernels import Array
from tape.optim import settings as checks
from tape.optim.parameters import (
    Params,
    collect,
    describe,
    has_gradient,
    require_floats,
    require_writable,
)
from tape.sparse import SparseTensor, as_rows

Update = tuple[Callable[..., None], tuple[float, ...], list[str]]  # kernel, settings, moment names
_ONE_ROW = np.zeros(1, np.intp)


class _Slot:
    """One parameter's state, and the kernel's views of it, which last while its arrays do."""

    __slots__ = ("data", "grad", "moments", "steps", "tensor", "views")

    def __init__(self, tensor: Tensor, moments: Array, steps: int = 0) -> None:
        self.tensor, self.moments, self.steps = tensor, moments, steps
        self.data: Array | None = None  # the arrays that `views` look into
        self.grad: Array | None = None
        self.views: tuple[Array, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slot, (self.tensor, self.moments, self.steps)  # a copied view is no view

    def check(self, caller: str) -> None:
        """Refuse a tensor whose `.data` has been replaced by something that cannot be updated."""
        tensor = self.tensor
        require_floats(caller, tensor)
        require_writable(caller, tensor)
        if self.steps and len(self.moments) and self.moments.shape[1:] != tensor.shape:
            raise ValueError(
                f"{caller}: {describe(tensor)} had the shape {self.moments.shape[1:]} at its last "
                "step, so its moments do not fit; make a new optimizer"
            )

    def fitted_moments(self) -> Array:
        """The moments, which follow the tensor to a new shape as long as they are unused."""
        count, shape = len(self.moments), self.tensor.shape
        if self.moments.shape[1:] == shape or (self.steps and count):
            return self.moments
        return np.zeros((count, *shape), self.moments.dtype)

    def update(self, kernel: Callable[..., None], *settings: tuple[float, ...]) -> None:
        """The general step: for a sparse tensor, for any strides, and for new arrays."""
        tensor = self.tensor
        moments = self.moments = self.fitted_moments().astype(tensor.dtype, copy=False)
        data = tensor.data = np.asanyarray(tensor.data)  # arithmetic on a 0-d array gives a scalar
        work = data if data.flags.carray else np.array(data, order="C")
        self.data = self.grad = None
        if isinstance(tensor, SparseTensor):
            (rows, grads), weights = tensor.nonzero_rows(), as_rows(np.asarray(work))
            tensor.zero_grad()
        else:
            rows, grads = _ONE_ROW, tensor.grad.reshape(1, -1)
            weights = np.asarray(work).reshape(1, -1)
        views = weights, grads, moments.reshape(len(moments), *weights.shape), rows
        kernel(*views, self.steps + 1, *settings)
        if work is not data:
            data[...] = work
        elif rows is _ONE_ROW:
            self.data, self.grad, self.views = data, tensor._grad, views


class Optimizer:
    """The base of the optimizers. `params` is a module, or a list or mapping of tensors and such.

    Every optimizer first adds `weight_decay·w + l1_decay·sign(w)` to the gradient d of a weight w.
    `maximize` negates d before that.
    """

    def __init__(self, params: Params, lr: float, **settings: float) -> None:
        self._name = type(self).__name__
        self.lr = lr
        self._adopt(*self._checked(self._name, settings))
        tensors = collect(self._name, params)
        count = len(self._update[2])
        self._slots = [_Slot(t, np.zeros((count, *t.shape), t.dtype)) for t in tensors]

    def _plan(self, s: Mapping[str, float]) -> Update:
        """For the settings `s`: the kernel, its settings, and the names of its moments."""
        raise NotImplementedError("Optimizer is a base class; use SGD, Adam or another")

    def _checked(self, caller: str, given: Mapping[str, Any]) -> tuple[dict[str, float], Update]:
        settings = {name: checks.setting(caller, name, value) for name, value in given.items()}
        return settings, self._plan(settings)

    def _adopt(self, settings: dict[str, float], update: Update) -> None:
        self._settings, self._update = settings, update
        direction = -1.0 if settings["maximize"] else 1.0
        self._shared = direction, settings["weight_decay"], settings["l1_decay"]

    @property
    def lr(self) -> float:
        """The learning rate, which may be changed between steps."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = checks.number(self._name, "lr", value)

    @property
    def settings(self) -> Mapping[str, float]:
        """The other settings, which are fixed."""
        return MappingProxyType(self._settings)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "learning_rate":
            raise AttributeError(f"{self._name}: the learning rate is called lr")
        if name == "betas" or name in getattr(self, "_settings", ()):  # it would have no effect
            raise AttributeError(f"{self._name}: {name} is fixed; only lr can be changed")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        used = {"lr": self._lr} | {name: value for name, value in self._settings.items() if value}
        notes = [f"{k}={True if k in checks.SWITCHES else value}" for k, value in used.items()]
        return f"{self._name}({len(self._slots)} tensors, {', '.join(notes)})"

    def parameters(self) -> list[Tensor]:
        """The tensors that it updates, once each, in the order that its state numbers them."""
        return [slot.tensor for slot in self._slots]

    def step(self) -> None:
        """Update each tensor that a gradient has reached, and clear the gradients."""
        kernel, settings, _ = self._update
        shared = (self._lr, *self._shared)
        with gradients.lock:
            gradients.settle_all()
            usual, unusual, frozen = [], [], []
            for slot in self._slots:  # check them all before any changes
                tensor = slot.tensor
                if not tensor.requires_grad:
                    frozen.append(tensor)
                elif tensor._reached or has_gradient(tensor):
                    data = tensor.data
                    if data is slot.data and tensor._grad is slot.grad and data.flags.writeable:
                        usual.append(slot)
                    else:
                        slot.check(self._name)
                        unusual.append(slot)
            validation.mark_changed([slot.tensor for slot in usual + unusual])
            for slot in unusual:
                slot.update(kernel, shared, settings)
                slot.steps += 1
                slot.tensor._reached = False
            for slot in usual:
                weights, grads, moments, rows = slot.views
                slot.steps += 1
                kernel(weights, grads, moments, rows, slot.steps, shared, settings)
                slot.tensor._reached = False
            for tensor in frozen:
                tensor.zero_grad()

    def zero_grad(self) -> None:
        """Clear the gradients without a step. `step` clears them itself."""
        with gradients.lock:
            for slot in self._slots:
                slot.tensor.zero_grad()

    def state_dict(self) -> dict[str, Array]:
        """Copies of the settings, step counts and moments, as arrays that `tape.save` can write."""
        state = checks.pack(self._name, {"lr": self._lr, **self._settings})
        with gradients.lock:
            state["steps"] = np.array([slot.steps for slot in self._slots], np.int64)
            for position, slot in enumerate(self._slots):
                for name, moment in zip(self._update[2], slot.fitted_moments(), strict=True):
                    state[f"{position}.{name}"] = np.array(moment)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved state, with its `lr` and settings, after checking all of it."""
        caller = f"{self._name}.load_state_dict"
        checks.require_kind(self._name, state)
        scalars = ["lr", "steps", *self._settings]
        checks.require_names(caller, state, scalars, exact=False)
        lr = checks.number(caller, "lr", state["lr"])
        settings, update = self._checked(caller, {name: state[name] for name in self._settings})
        if np.shape(state["steps"]) != (len(self._slots),):
            raise ValueError(
                f"{caller}: the state is for {np.size(state['steps'])} tensors, "
                f"and this optimizer has {len(self._slots)}"
            )
        keys = [[f"{i}.{name}" for name in update[2]] for i in range(len(self._slots))]
        checks.require_names(caller, state, scalars + [k for own in keys for k in own], exact=True)
        slots = [
            _Slot(t, _stacked(caller, t, state, own), checks.count(caller, "steps", steps))
            for t, own, steps in zip(self.parameters(), keys, state["steps"], strict=True)
        ]
        with gradients.lock:
            self._lr, self._slots = lr, slots
            self._adopt(settings, update)


def _stacked(caller: str, tensor: Tensor, state: Mapping[str, Any], keys: list[str]) -> Array:
    """A tensor's saved moments, copied into one array."""
    moments = np.empty((len(keys), *tensor.shape), tensor.dtype)
    for position, key in enumerate(keys):
        saved = arrays.real(state[key])
        if saved.shape != tensor.shape:
            raise ValueError(
                f"{caller}: {key!r} has the shape {saved.shape}, and is for {describe(tensor)}"
            )
        moments[position] = saved
    return moments
