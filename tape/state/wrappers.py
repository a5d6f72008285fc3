"""What a transform makes of a function or a module, so that it can be kept, copied and saved."""

import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from tape.state.rebinding import rebound


class Wrapper:
    """A module that holds one finds the parameters inside it, and its copies get their own."""

    __wrapped__: Callable[..., Any]

    def __init__(self, fn: Callable[..., Any], *settings: Any) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.settings = settings

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def around(self, fn: Callable[..., Any]) -> "Wrapper":
        """The same transform of another function."""
        return type(self)(fn, *self.settings)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Around a method, it gives the transform of the bound method."""
        if instance is None or not inspect.isfunction(self.__wrapped__):
            return self
        return self.around(types.MethodType(self.__wrapped__, instance))

    def __deepcopy__(self, memo: dict[int, object]) -> "Wrapper":
        return type(self)(copy_of(self.__wrapped__, memo), *copy.deepcopy(self.settings, memo))

    def __reduce__(self) -> str | tuple[object, ...]:
        return global_name(self) or (type(self), (self.__wrapped__, *self.settings))

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.__wrapped__!r}>"


def copy_of(fn: Any, memo: dict[int, object]) -> Any:
    """`copy.deepcopy`, but a function that closes over a copied module gets that copy."""
    twin = copy.deepcopy(fn, memo)
    return rebound(fn, memo) if twin is fn else twin


def global_name(thing: object) -> str:
    """The name under which `pickle` would find it again, as after a decorator; or else ""."""
    name = getattr(thing, "__qualname__", "")
    home: object = sys.modules.get(thing.__module__)
    found = functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), home)
    return name if found is thing else ""
