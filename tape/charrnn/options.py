"""An option is declared once, as a keyword: `top_k: Annotated[int, Option("what it means")]`.

The command's flag, its help, and the check of its value all come from that declaration.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any, NamedTuple, ParamSpec, TypeVar, get_args

P = ParamSpec("P")
R = TypeVar("R")

_NUMBERS: dict[type, tuple[str, type]] = {int: ("whole number", Integral), float: ("number", Real)}


class Option(NamedTuple):
    """A number lies between `low` and `high`, and `ends` says whether it may be either of them."""

    help: str
    low: float = 1
    high: float = 2**62
    ends: str = "[)"
    choices: Collection[str] = ()
    metavar: str | None = None
    repeats: bool = False  # whether the flag may be given several times, which makes a list
    types: tuple[type, ...] = ()  # from the annotation. The command reads a flag as the first

    def check(self, name: str, value: Any) -> Any:
        """The value, if it is possible. A number comes back as a plain int or float."""
        kind, *others = self.types
        if self.choices and value not in list(self.choices):
            known = ", ".join(self.choices)
            raise ValueError(f"{flag(name)} must be one of {known}, not {value!r}")
        if kind not in _NUMBERS or isinstance(value, tuple(others)):
            return value
        noun, family = _NUMBERS[kind]
        if isinstance(value, bool) or not issubclass(type(value), family):
            raise TypeError(f"{flag(name)} must be a {noun}, not {value!r}")
        above = value >= self.low if self.ends[0] == "[" else value > self.low
        below = value <= self.high if self.ends[1] == "]" else value < self.high
        if not (above and below):
            limits = f"of {self.low} or more" if self.ends[0] == "[" else f"above {self.low}"
            if self.high < 2**62 or value >= self.high:
                limits += f" and {'at most' if self.ends[1] == ']' else 'below'} {self.high}"
            raise ValueError(f"{flag(name)} must be a {noun} {limits}, not {value}")
        return kind(value)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def options_of(owner: Callable[..., object]) -> dict[str, Option]:
    """The options among a function's parameters or a dataclass's fields."""
    options = {}
    for name, annotation in inspect.get_annotations(owner).items():
        match get_args(annotation):
            case (kind, Option() as option):
                options[name] = option._replace(types=get_args(kind) or (kind,))
    return options


def checks_options(function: Callable[P, R]) -> Callable[P, R]:
    """Check the value of each option before the function runs."""
    signature, options = inspect.signature(function), options_of(function)

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            if name in options:
                options[name].check(name, value)
        return function(*args, **kwargs)

    return checked
