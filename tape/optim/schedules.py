"""Learning-rate schedules. Each sets its optimizer's `lr` when it is made and at each `step()`."""

import math
import sys
from collections.abc import Mapping
from typing import Protocol, SupportsFloat

from numpy.typing import ArrayLike

from tape.core import interrupts
from tape.kernels import Array
from tape.optim import states
from tape.optim.settings import Settings, count, in_range

_LEAST = {"warmup": 0, "steps": 1, "every": 1, "position": 0}  # the settings that are counts
_LEAST |= dict.fromkeys(["patience", "cooldown", "waited", "resting"], 0)


class HasRate(Protocol):
    """An optimizer. A schedule leaves its state there as `_schedule`, for the next one to find."""

    lr: float


class Schedule:
    """The base of the schedules. The optimizer's `lr`, when the schedule is made, is the peak.

    The first `warmup` steps use 1/warmup, 2/warmup, ... of the peak, and then the decay begins.
    Call `step()` after each step of the optimizer.
    """

    def __init__(self, optimizer: HasRate, **settings: float) -> None:
        self._name = type(self).__name__
        if not hasattr(optimizer, "lr"):
            raise TypeError(f"{self._name}: pass an optimizer first, not {optimizer!r}")
        self._optimizer = optimizer
        self._require_peak(settings.get("final_lr", 0))
        self._adopt(self._name, {"peak_lr": optimizer.lr, **settings, "position": 0})

    def _require_peak(self, final_lr: float) -> None:
        """Refuse to take for the peak a rate that an earlier schedule is holding down."""
        if not (earlier := vars(self._optimizer).get("_schedule")) or not earlier["peak_lr"]:
            return
        lr, taken, warmup = self._optimizer.lr, earlier["position"] + 1, earlier["warmup"]
        if taken < warmup and lr == earlier["peak_lr"] * (taken / warmup):
            cause = "is still warming up"
        elif not lr and not final_lr:
            cause = "has ended"
        else:
            return
        raise ValueError(
            f"{self._name}: its optimizer has another schedule, which {cause}, so the peak would "
            f"be {lr:g} and not {earlier['peak_lr']:g}. Use one: every schedule takes `warmup=`. "
            "To replace the other, first assign the new peak to `optimizer.lr`"
        )

    def _adopt(self, caller: str, given: Mapping[str, object]) -> None:
        s = {
            k: count(caller, k, x, least=_LEAST[k]) if k in _LEAST else in_range(caller, k, x)
            for k, x in given.items()
        }
        if s["warmup"] > s.get("steps", math.inf):
            raise ValueError(
                f"{caller}: warmup ({s['warmup']}) is part of steps ({s['steps']}) and exceeds it"
            )

        def adopt() -> None:
            self._state = vars(self._optimizer)["_schedule"] = s
            self._optimizer.lr = self.lr_at(self.position)

        interrupts.complete(adopt)

    def _decayed(self, s: Settings, since: float) -> float:
        """The rate `since` steps after the warm-up."""
        raise NotImplementedError("Schedule is a base class; use LinearSchedule or another")

    @property
    def position(self) -> int:
        """How many times `step` has been called."""
        return int(self._state["position"])

    def lr_at(self, position: int) -> float:
        """The learning rate after `position` calls of `step`."""
        s, position = self._state, count(self._name, "position", position)
        if position < s["warmup"]:
            return s["peak_lr"] * ((position + 1) / s["warmup"])
        return self._decayed(s, position - s["warmup"])

    def step(self) -> None:
        """Set the learning rate of the optimizer's next step."""
        self._require_alone()
        position = self.position + 1  # stored last, so that an interrupted call can be repeated
        self._optimizer.lr, self._state["position"] = self.lr_at(position), position

    def _require_alone(self) -> None:
        if vars(self._optimizer).setdefault("_schedule", self._state) is not self._state:
            raise RuntimeError(
                f"{self._name}: its optimizer has been given another schedule, and each would "
                "overwrite the other's rate. Use one: every schedule takes `warmup=`. To run two "
                "in turn, make the second when the first has ended"
            )

    def state_dict(self) -> dict[str, Array]:
        """The settings and the position, as arrays that `tape.save` can write."""
        return states.pack(self._name, self._state, version=1)

    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        """Take over saved settings and their position, and set the optimizer's `lr` to match."""
        saved = states.Reader(self._name, state)
        given = {name: saved[name] for name in self._state}
        saved.require_all_read()
        self._adopt(saved.caller, given)

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{k}={value}' for k, value in self._state.items())})"


class WarmupSchedule(Schedule):
    """A warm-up, and then the peak for ever."""

    def __init__(self, optimizer: HasRate, warmup: int) -> None:
        super().__init__(optimizer, warmup=warmup)

    def _decayed(self, s: Settings, since: float) -> float:
        return s["peak_lr"]


class _Annealing(Schedule):
    """From the peak to `final_lr`, along a curve that a subclass gives."""

    def __init__(
        self, optimizer: HasRate, steps: int, *, warmup: int = 0, final_lr: float = 0.0
    ) -> None:
        super().__init__(optimizer, steps=steps, warmup=warmup, final_lr=final_lr)

    def _decayed(self, s: Settings, since: float) -> float:
        length = s["steps"] - s["warmup"]
        height = self._height(since / length if since < length else 1.0)
        return height * s["peak_lr"] + (1 - height) * s["final_lr"]

    def _height(self, progress: float) -> float:
        """It falls from 1 to 0 as `progress` goes from 0 to 1."""
        raise NotImplementedError


class LinearSchedule(_Annealing):
    """A straight line from the peak to `final_lr`, reached after `steps` steps in all.

    >>> sgd = tape.optim.SGD([Tensor(0.0)], lr=1.0)
    >>> schedule = LinearSchedule(sgd, steps=6, warmup=2)
    >>> [schedule.lr_at(position) for position in range(8)]
    [0.5, 1.0, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """

    def _height(self, progress: float) -> float:
        return 1 - progress


class CosineSchedule(_Annealing):
    """Half a cosine wave from the peak to `final_lr`, reached after `steps` steps in all."""

    def _height(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class StepSchedule(Schedule):
    """The rate is multiplied by `gamma` once in `every` steps after the warm-up."""

    def __init__(
        self, optimizer: HasRate, every: int, gamma: float = 0.1, *, warmup: int = 0
    ) -> None:
        super().__init__(optimizer, every=every, gamma=gamma, warmup=warmup)

    def _decayed(self, s: Settings, since: float) -> float:
        return s["peak_lr"] * math.pow(s["gamma"], since // s["every"])


class PlateauSchedule(Schedule):
    """The rate is multiplied by `factor` when a loss has stopped falling.

    Call `step(loss)` after each validation. A loss is better if it is below the best so far by more
    than `threshold` times that one's size. Once more than `patience` in a row are not, the rate is
    cut, though not below `min_lr`, and the next `cooldown` calls are not counted. Nor are those of
    a `warmup`. With `mode="max"` it takes a score that should rise.

    >>> sgd = tape.optim.SGD([Tensor(0.0)], lr=1.0)
    >>> schedule = PlateauSchedule(sgd, factor=0.5, patience=1)
    >>> [schedule.step(loss) or sgd.lr for loss in (3, 2, 2, 2, 1)]
    [1.0, 1.0, 1.0, 0.5, 0.5]
    """

    def __init__(
        self, optimizer: HasRate, *, mode: str = "min", factor: float = 0.1, patience: int = 10,
        threshold: float = 1e-4, cooldown: int = 0, min_lr: float = 0.0, warmup: int = 0,
    ) -> None:  # fmt: skip
        if mode not in ("min", "max"):
            raise ValueError(f"PlateauSchedule: mode must be 'min' or 'max', not {mode!r}")
        super().__init__(
            optimizer, maximize=mode == "max", factor=factor, patience=patience,
            threshold=threshold, cooldown=cooldown, min_lr=min_lr, warmup=warmup,
            lr=getattr(optimizer, "lr", 0), best=sys.float_info.max, waited=0, resting=0,
        )  # fmt: skip

    def _decayed(self, s: Settings, since: float) -> float:
        """Later cuts cannot be foreseen."""
        return s["lr"]

    def step(self, loss: SupportsFloat) -> None:  # type: ignore[override]
        """Take note of a loss, which may be a tensor, and cut the rate if that is due."""
        self._require_alone()
        if not isinstance(loss, SupportsFloat) or getattr(loss, "size", 1) != 1:
            raise TypeError(f"{self._name}: step takes one number, the loss, not {loss!r}")
        s = dict(self._state)
        value, is_warm = float(loss) * (-1 if s["maximize"] else 1), s["position"] >= s["warmup"]
        if -math.inf < value < s["best"] - s["threshold"] * abs(s["best"]):
            s["best"], s["waited"] = value, 0
        elif is_warm and not s["resting"]:
            s["waited"] += 1
        s["resting"], s["position"] = max(s["resting"] - 1, 0), s["position"] + 1
        if is_warm:
            s["lr"] = self._optimizer.lr  # which may have been assigned to
        if s["waited"] > s["patience"]:
            s["lr"] = max(s["lr"] * s["factor"], min(s["lr"], s["min_lr"]))
            s["waited"], s["resting"] = 0, s["cooldown"]
        self._adopt(self._name, s)
