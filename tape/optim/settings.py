"""The range of every setting, checked alike when it is passed and when it is loaded."""

import math
from collections.abc import Mapping

from tape.ops import checks

Settings = Mapping[str, float]  # as a state holds them: a switch is 0 or 1, and `betas` are two

_SWITCHES = ("amsgrad", "centered", "maximize", "nesterov")
_BELOW_ONE = ("beta", "beta1", "beta2", "factor", "momentum")
_UP_TO_ONE = ("dampening", "gamma", "rho")
_COUNTS = ("max_precond_dim", "precondition_frequency")


def count(caller: str, name: str, value: object, *, least: int = 0) -> int:
    """A whole number that may come as a float, as it does in a saved state and in `steps=1e5`."""
    size = checks.setting(caller, name, value, least, 2.0**53)
    if not size.is_integer():
        raise ValueError(f"{caller}: {name} must be a whole number, not {value}")
    return int(size)


def in_range(caller: str, name: str, value: object) -> float:
    """A setting as a number, within the range that goes with its name."""
    if name in _SWITCHES:
        return float(checks.flag(caller, name, value))
    if name in _COUNTS:
        return count(caller, name, value, least=1)
    if name == "best":  # a loss, of either sign
        return checks.setting(caller, name, value)
    size = checks.setting(caller, name, value, 0, 1 if name in _UP_TO_ONE else math.inf)
    if name in _BELOW_ONE and size >= 1:
        raise ValueError(f"{caller}: {name} must be below 1, not {value}")
    return size


def from_keywords(caller: str, given: Mapping[str, object]) -> Settings:
    """The settings in a constructor's keywords, checked."""
    found = dict(given)
    if "betas" in found:
        try:
            found["beta1"], found["beta2"] = found.pop("betas")  # type: ignore[misc]
        except (TypeError, ValueError):
            raise TypeError(f"{caller}: betas must be a pair, not {given['betas']!r}") from None
    return {name: in_range(caller, name, value) for name, value in found.items()}


def as_keywords(settings: Settings) -> dict[str, object]:
    """The settings as a constructor takes them."""
    found: dict[str, object] = {k: bool(x) if k in _SWITCHES else x for k, x in settings.items()}
    if "beta1" in found:
        found["betas"] = found.pop("beta1"), found.pop("beta2")
    return found
