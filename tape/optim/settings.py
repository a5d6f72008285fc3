"""The range of every setting, checked alike when it is passed and when it is loaded."""

import math
import numbers
from collections.abc import Mapping

import numpy as np

Settings = Mapping[str, float]  # as a state holds them: a switch is 0 or 1, and `betas` are two

_SWITCHES = ("amsgrad", "centered", "maximize", "nesterov")
_BELOW_ONE = ("beta", "beta1", "beta2", "momentum")
_UP_TO_ONE = ("dampening", "gamma", "rho")


def number(caller: str, name: str, value: object, *, below: float = math.inf) -> float:
    """`value` as a float, which is at least 0 and less than `below`."""
    if isinstance(value, np.ndarray) and value.shape == ():
        value = value.item()
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{caller}: {name} must be a number, not {value!r}")
    if not 0 <= float(value) < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{caller}: {name} must be at least 0 and {limit}, not {value}")
    return float(value)


def count(caller: str, name: str, value: object, *, least: int = 0) -> int:
    """`value` as an int, which is at least `least`."""
    size = number(caller, name, value, below=2.0**53)
    if size < least or not size.is_integer():
        raise ValueError(f"{caller}: {name} must be a whole number from {least} up, not {value}")
    return int(size)


def setting(caller: str, name: str, value: object) -> float:
    """A setting as a float, within the range that goes with its name."""
    if name in _SWITCHES:
        if np.asarray(value).ndim or value not in (0, 1):
            raise TypeError(f"{caller}: {name} must be True or False, not {value!r}")
        return float(bool(value))
    size = number(caller, name, value, below=1 if name in _BELOW_ONE else math.inf)
    if name in _UP_TO_ONE and size > 1:
        raise ValueError(f"{caller}: {name} must be from 0 to 1, not {value}")
    return size


def from_keywords(caller: str, given: Mapping[str, object]) -> Settings:
    """The settings in a constructor's keywords, checked."""
    found = dict(given)
    if "betas" in found:
        try:
            found["beta1"], found["beta2"] = found.pop("betas")  # type: ignore[misc]
        except (TypeError, ValueError):
            raise TypeError(f"{caller}: betas must be a pair, not {given['betas']!r}") from None
    return {name: setting(caller, name, value) for name, value in found.items()}


def as_keywords(settings: Settings) -> dict[str, object]:
    """The settings as a constructor takes them."""
    found: dict[str, object] = {k: bool(x) if k in _SWITCHES else x for k, x in settings.items()}
    if "beta1" in found:
        found["betas"] = found.pop("beta1"), found.pop("beta2")
    return found
