"""What all optimizers share: finding gradients, keeping moments, saving and loading."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from tape.core import Tensor, arrays, gradients, interrupts, validation
from tape.kernels import Array, threads, workspace
from tape.kernels.optimizers import unchecked
from tape.optim import settings as checks
from tape.optim.parameters import (
    Params,
    collect,
    describe,
    positions,
    require_floats,
    require_writable,
)
from tape.sparse import SparseTensor, as_rows

Update = tuple[Callable[..., None], tuple[float, ...], list[str]]  # kernel, settings, moment names
_LARGE, _PIECES = (
    1 << 16,
    16,
)  # a tensor of so many entries is cut into pieces, for threads to share


class _Slot:
    """One parameter's state, and the kernel's views of it, which last while its arrays do."""

    __slots__ = ("data", "grad", "moments", "name", "steps", "tensor", "updates")

    def __init__(self, tensor: Tensor, moments: Array, steps: int = 0, name: str = "") -> None:
        self.tensor, self.moments, self.steps, self.name = tensor, moments, steps, name
        self.data: Array | None = None  # the arrays that `updates` have views of
        self.grad: Array | None = None
        self.updates: list[Any] = []  # calls that still need the step and the settings

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slot, (self.tensor, self.moments, self.steps, self.name)  # a copied view is no view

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

    def prepare(self, kernel: Callable[..., None], settings: int) -> list[Callable[[], None]]:
        """Make `updates`, changing no value. Returns what must follow, if they work on a copy."""
        tensor, self.data = self.tensor, None
        moments = self.fitted_moments()
        if moments.dtype != tensor.dtype or not moments.flags.carray:  # it may have come read-only
            moments = np.array(moments, tensor.dtype, order="C")
        moments = self.moments = workspace.aligned(moments)
        data = tensor.data = np.asanyarray(tensor.data)  # arithmetic on a 0-d array gives a scalar
        work = np.asarray(data) if data.flags.carray else np.array(data, order="C")
        after = [] if data.flags.carray else [lambda: np.copyto(data, work)]
        if isinstance(tensor, SparseTensor):
            (rows, grads), weights = tensor.nonzero_rows(), as_rows(work)
            after.append(tensor.zero_grad)
            pieces = [(grads, rows)]
        else:
            count = math.gcd(data.size, _PIECES) if data.size >= _LARGE else 1
            weights = work.reshape(count, -1)
            rows = np.arange(count)[:, None]
            pieces = list(zip(tensor.grad.reshape(count, 1, -1), rows, strict=True))
        update = unchecked(kernel, data.dtype, settings)
        moments = moments.reshape(len(moments), *weights.shape)
        self.updates = [partial(update, weights, grads, moments, rows) for grads, rows in pieces]
        if after:
            return [*after, lambda: setattr(self, "updates", [])]
        self.grad, self.data = gradients.stored(tensor), data
        return []


class Optimizer:
    """The base of the optimizers. `params` is a module, or a list or mapping of tensors and such.

    Every optimizer first adds `weight_decay·w + l1_decay·sign(w)` to the gradient d of a weight w.
    `maximize` negates d before that.
    """

    def __init__(self, params: Params, lr: float, **settings: float) -> None:
        self._name = type(self).__name__
        self.lr = lr
        self._adopt(*self._checked(self._name, settings))
        count = len(self._update[2])
        self._slots = [
            _Slot(t, np.zeros((count, *t.shape), t.dtype), 0, name)
            for t, name in collect(self._name, params).items()
        ]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_update": None}  # a pickled kernel is code for one Python alone

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._update = self._plan(self._settings)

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
        """Update each tensor that a gradient has reached, and clear the gradients.

        If it is interrupted, all of them have stepped or none has, so it may be called again.
        """
        kernel, settings, _ = self._update
        shared, stored = (self._lr, *self._shared), gradients.stored
        with gradients.lock:
            gradients.settle_all()
            due, calls, after, size = [], [], [], 0
            for slot in self._slots:  # check them all before any changes
                tensor = slot.tensor
                if not tensor.requires_grad:
                    after.append(tensor.zero_grad)
                elif tensor.has_grad:
                    data = tensor.data
                    if not (
                        data is slot.data and stored(tensor) is slot.grad and data.flags.writeable
                    ):
                        slot.check(self._name)
                        after += slot.prepare(kernel, len(settings))
                    due.append((slot, count := slot.steps + 1))
                    for call in slot.updates:
                        calls.append((call, count, shared, settings))
                    size += data.size if len(slot.updates) > 1 else 0
            run_kernels = threads.once(calls, size * threads.PER_ENTRY)

            def update() -> None:
                run_kernels()
                validation.mark_changed([slot.tensor for slot, _ in due])
                for slot, count in due:
                    slot.steps = count
                    gradients.mark_cleared(slot.tensor)
                for finish in after:
                    finish()

            interrupts.complete(update)

    def zero_grad(self) -> None:
        """Clear the gradients without a step. `step` clears them itself."""
        with gradients.lock:
            for slot in self._slots:
                slot.tensor.zero_grad()

    def state_dict(self) -> dict[str, Array]:
        """Copies of the settings, step counts and moments, as arrays that `tape.save` can write."""
        state = checks.pack(self._name, {"lr": self._lr, **self._settings}, version=2)
        state["names"] = checks.as_bytes(json.dumps([slot.name for slot in self._slots]))
        with gradients.lock:
            state["steps"] = np.array([slot.steps for slot in self._slots], np.int64)
            for position, slot in enumerate(self._slots):
                for name, moment in zip(self._update[2], slot.fitted_moments(), strict=True):
                    state[f"{position}.{name}"] = np.array(moment)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved state, with its `lr` and settings, after checking all of it.

        Tensors are matched by name where both sides have the same names, and else by position.
        """
        caller = f"{self._name}.load_state_dict"
        has_names = checks.require_kind(self._name, state) > 1
        scalars = ["lr", "steps", *self._settings] + ["names"] * has_names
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
        names = [slot.name for slot in self._slots]
        saved = checks.saved_names(caller, state["names"], len(names)) if has_names else names
        steps = [checks.count(caller, "steps", count) for count in state["steps"]]
        slots = [
            _Slot(slot.tensor, _stacked(caller, slot.tensor, state, keys[i]), steps[i], slot.name)
            for slot, i in zip(self._slots, positions(caller, saved, names), strict=True)
        ]

        def adopt() -> None:
            self._lr, self._slots = lr, slots
            self._adopt(settings, update)

        with gradients.lock:
            interrupts.complete(adopt)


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
