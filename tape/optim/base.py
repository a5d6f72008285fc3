"""What all optimizers share: their groups and rates, the step, saving and loading."""

import json
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType

import numpy as np
from numpy.typing import ArrayLike

from tape.core import Tensor, arrays, gradients, interrupts, lending
from tape.core.fields import described
from tape.kernels import Array, threads
from tape.ops import checks
from tape.optim import states
from tape.optim.groups import GroupView, ParamGroup, Rates
from tape.optim.parameters import Named, Params, collect, collect_groups
from tape.optim.settings import Settings, as_keywords, from_keywords
from tape.optim.slots import Slot, finite_copy


class Optimizer:
    """The base of the optimizers. `params` is a module, or a list or mapping of tensors and such.

    It may also be a list of groups: dicts with "params", and any settings that are their own.
    Every optimizer first adds `weight_decay·w + l1_decay·sign(w)` to the gradient d of a weight w.
    `maximize` negates d before that. `lr` may be changed between steps, which scales every group's.
    """

    lr: float = 0.0
    _settings: Settings = MappingProxyType({})
    _defaults: ParamGroup
    _groups: list[ParamGroup]
    _rates: Rates
    _slots: list[Slot]

    def __init__(self, params: Params, lr: float, **settings: object) -> None:
        self.lr, self._name = lr, type(self).__name__
        defaults = self._group(from_keywords(self._name, settings))
        groups, rates, slots = list[ParamGroup](), list[float](), list[Slot]()
        for tensors, own in collect_groups(self._name, params):
            group, rate, more = self._new_group(len(groups), tensors, own, defaults, slots)
            groups, rates, slots = [*groups, group], [*rates, rate], slots + more
        scaled = Rates(rates, self.lr if self.lr in rates else 0.0)
        self._adopt(scaled.base, scaled, defaults, groups, slots)

    def _new_group(
        self, i: int, tensors: Named, own: dict[str, object], defaults: ParamGroup,
        earlier: list[Slot],
    ) -> tuple[ParamGroup, float, list[Slot]]:  # fmt: skip
        """Group i with its `own` keywords, its rate and its slots."""
        caller, settings = f"{self._name}, group {i}", as_keywords(defaults.settings)
        if unknown := [key for key in own if key not in ("lr", *settings)]:
            known = ", ".join(["params", "lr", *settings])
            raise ValueError(f"{caller}: there is no setting {unknown[0]!r}; use {known}")
        rate = checks.setting(caller, "lr", own.pop("lr", self.lr), low=0)
        group = self._group(from_keywords(caller, settings | own))
        for slot in earlier:
            if slot.tensor in tensors:
                raise ValueError(
                    f"{self._name}: {described(slot.tensor)} is in the parameter groups "
                    f"{slot.group} and {i}. A tensor, also a tied one, belongs to one"
                )
        slots = [
            Slot(x, name, i, np.zeros((len(group.moments), *x.shape), x.dtype), 0)
            for x, name in tensors.items()
        ]
        return group, rate, slots

    def add_param_group(self, group: Mapping[str, object]) -> None:
        """Add a dict with "params" and any settings of their own, such as layers that were frozen.

        Other settings are the constructor's. Its "lr", by default the optimizer's, is its rate now;
        from then on it is scaled with the optimizer's `lr`, and so follows a schedule.

        >>> sgd = tape.optim.SGD([Tensor(0.0)], lr=1.0)
        >>> sgd.add_param_group({"params": [Tensor(0.0)], "lr": 0.5})
        >>> sgd.lr /= 2
        >>> [group["lr"] for group in sgd.param_groups]
        [0.5, 0.25]
        """
        caller = f"{self._name}.add_param_group"
        if not isinstance(group, Mapping) or "params" not in group:
            raise TypeError(f"{caller}: takes a dict with the key 'params', and any settings")
        tensors, own = collect(caller, [group["params"]]), dict(group)  # type: ignore[list-item]
        del own["params"]
        new, rate, slots = self._new_group(
            len(self._groups), tensors, own, self._defaults, self._slots
        )
        if "lr" in group:
            rates = Rates([*self._rates.at(self.lr), rate], self.lr)
        else:  # it keeps in step with `lr`, even if that is 0 now
            rates = Rates([*self._rates.given, self._rates.base], self._rates.base)
        lr = rates.base if "lr" in group else self.lr
        self._adopt(lr, rates, self._defaults, [*self._groups, new], self._slots + slots)

    def _group(self, s: Settings) -> ParamGroup:
        """A group with the settings `s`, which must suit one another."""
        raise NotImplementedError("Optimizer is a base class; use SGD, Adam or another")

    def _first_extras(self, tensor: Tensor, s: Settings) -> dict[str, Array]:
        """What it keeps for a tensor beside the moments, as that is before the first step."""
        return {}

    def _adopt(
        self, lr: float, rates: Rates, defaults: ParamGroup, groups: list[ParamGroup],
        slots: list[Slot],
    ) -> None:  # fmt: skip
        """Take all of these in one call, which Ctrl-C cannot cut. A single group is the default."""
        settings = (defaults if len(groups) > 1 else groups[0]).settings
        parts = {"_settings": settings, "_rates": rates, "_groups": groups, "_slots": slots}
        with gradients.lock:
            vars(self).update(as_keywords(settings) | parts, lr=lr, _defaults=defaults)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "lr":
            value = checks.setting(type(self).__name__, name, value, low=0)
        elif name == "learning_rate":
            raise AttributeError(f"{type(self).__name__}: the learning rate is called lr")
        elif self._settings and name in ("betas", *self._settings):  # it would have no effect
            raise AttributeError(f"{self._name}: {name} is fixed; only lr can be changed")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        notes = [f", {k}={value}" for k, value in as_keywords(self._settings).items() if value]
        groups = f" in {len(self._groups)} groups" if len(self._groups) > 1 else ""
        return f"{self._name}({len(self._slots)} tensors{groups}, lr={self.lr}{''.join(notes)})"

    @property
    def settings(self) -> Settings:
        """The settings other than `lr`, which are fixed. A group may have its own."""
        return MappingProxyType(self._settings)

    @property
    def param_groups(self) -> tuple[GroupView, ...]:
        """For each group its "params", "lr" and other settings. Only "lr" may be assigned to."""
        return tuple(
            GroupView(partial(self._read_group, i), partial(self._set_rate, i))
            for i in range(len(self._groups))
        )

    def _read_group(self, i: int) -> dict[str, object]:
        tensors = [slot.tensor for slot in self._slots if slot.group == i]
        lr = self._rates.at(self.lr)[i]
        return {"params": tensors, "lr": lr, **as_keywords(self._groups[i].settings)}

    def _set_rate(self, i: int, value: float) -> None:
        given = self._rates.at(self.lr)
        given[i] = checks.setting(self._name, "lr", value, low=0)
        is_scheduled = len(given) > 1 and "_schedule" in vars(self)  # which goes on from this `lr`
        rates = Rates(given, self.lr if is_scheduled or self.lr in given else given[i])
        vars(self).update(_rates=rates, lr=rates.base)

    def parameters(self) -> list[Tensor]:
        """The tensors that it updates, once each, in the order that its state numbers them."""
        return [slot.tensor for slot in self._slots]

    def step(self) -> None:
        """Update each tensor that a gradient has reached, and clear the gradients.

        If it is interrupted, all of them have stepped or none has, so it may be called again.
        """
        stored = gradients.stored
        with gradients.lock:
            gradients.settle_all()
            rates = self._rates.at(self.lr)
            due, calls, after, size = [], [], [], 0
            for slot in self._slots:  # check them all before any changes
                tensor = slot.tensor
                if not tensor.requires_grad:
                    after.append(tensor.zero_grad)
                elif tensor.has_grad:
                    data = lending.to_update(tensor)
                    same = data is slot.data and stored(tensor) is slot.grad
                    if not (same and data.flags.writeable):
                        after += slot.prepare(self._name, self._groups[slot.group])
                    due.append((slot, count := slot.steps + 1))
                    for call in slot.calls:
                        calls.append((call, count, rates[slot.group]))
                    size += data.size if len(slot.calls) > 1 else 0
            run_kernels = threads.once(calls, size * threads.PER_ENTRY)

            def update() -> None:
                lending.mark_changed([slot.tensor for slot, _ in due])
                run_kernels()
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
        state = states.pack(self._name, {"lr": self.lr, **self._settings}, version=2)
        state["names"] = states.as_bytes(json.dumps([slot.name for slot in self._slots]))
        if len(self._groups) > 1:  # a single one has the optimizer's own settings
            state["groups"] = np.array([slot.group for slot in self._slots], np.int64)
            state["base_lr"] = np.array(self._rates.base)
            for i, group in enumerate(self._groups):
                for name, value in {"lr": self._rates.given[i], **group.settings}.items():
                    state[f"group{i}.{name}"] = np.array(value)
        with gradients.lock:
            state["steps"] = np.array([slot.steps for slot in self._slots], np.int64)
            for i, slot in enumerate(self._slots):
                group = self._groups[slot.group]
                kept = dict(zip(group.moments, slot.fitted_moments(), strict=True))
                kept |= slot.extras or self._first_extras(slot.tensor, group.settings)
                state |= {f"{i}.{name}": np.array(array) for name, array in kept.items()}
        return state

    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        """Take over a saved state, with its `lr` and settings, after checking all of it.

        Tensors are matched by name, and by position only where there are no names to go by.
        """
        saved = states.Reader(self._name, state)
        caller = saved.caller
        prefixes = [f"group{i}." for i in range(len(state)) if f"group{i}.lr" in state] or [""]
        if (count := len(prefixes)) != len(self._groups):
            raise ValueError(
                f"{caller}: the state has {count} parameter group{'s' * (count > 1)}, and this "
                f"optimizer has {len(self._groups)}; make it with the groups that were saved"
            )
        defaults, *groups = [
            self._group(from_keywords(caller, {k: saved[prefix + k] for k in self._settings}))
            for prefix in ["", *prefixes]
        ]
        lr, *given = [checks.setting(caller, "lr", saved[x + "lr"], low=0) for x in ["", *prefixes]]
        base = checks.setting(caller, "base_lr", saved["base_lr"], low=0) if count > 1 else lr
        slots = self._loaded_slots(saved, groups)
        saved.require_all_read()
        self._adopt(
            lr, Rates(given, base), defaults if count > 1 else self._defaults, groups, slots
        )

    def _loaded_slots(self, saved: states.Reader, groups: list[ParamGroup]) -> list[Slot]:
        slots, size = [], len(self._slots)
        steps = saved.counts("steps", size)
        homes = saved.counts("groups", size) if len(groups) > 1 else [0] * size
        positions = saved.positions([slot.name for slot in self._slots])
        for slot, i in zip(self._slots, positions, strict=True):
            if homes[i] != slot.group:
                raise ValueError(
                    f"{saved.caller}: {described(slot.tensor)} is in the parameter group "
                    f"{slot.group}, and was saved in {homes[i]}; use the groups that were saved"
                )
            tensor, group = slot.tensor, groups[slot.group]
            moments = [_read(saved, f"{i}.{name}", tensor.shape, tensor) for name in group.moments]
            extras = {
                name: _read(saved, f"{i}.{name}", first.shape, tensor).astype(tensor.dtype, "C")
                for name, first in self._first_extras(tensor, group.settings).items()
            }
            stacked = finite_copy(moments, tensor)
            slots.append(Slot(tensor, slot.name, slot.group, stacked, steps[i], extras))
        return slots


def _read(saved: states.Reader, key: str, shape: tuple[int, ...], tensor: Tensor) -> Array:
    if (array := arrays.real(saved[key])).shape != shape:
        raise ValueError(
            f"{saved.caller}: {key!r} has the shape {array.shape}, and is for {described(tensor)}"
        )
    return array
