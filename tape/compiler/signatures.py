"""A call's signature: all about its arguments that a plan depends on, as a key for the cache."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tape import rules
from tape.core import Tensor


def describe(args: Any, inputs: list[Any], user: rules.Pass) -> tuple[Any, ...]:
    """The signature of a tuple or list. The values that a plan reads anew are added to `inputs`.

    Switches and names are part of the signature, so a function may branch on them. A list of
    booleans is data.
    """
    key: list[Any] = [type(args)]
    for x in args:
        kind = type(x)
        if issubclass(kind, Tensor):
            origin, data = x._origin, x.data
            wanted = x.requires_grad and (origin is user or not rules.is_foreign(x, user))
            key.append((Tensor, data.shape, data.dtype, wanted, wanted and origin is None))
        elif kind is int or kind is float or (kind is bool and key[0] is list):
            key.append(kind)
        elif kind is np.ndarray or issubclass(kind, (np.generic, np.memmap)):
            key.append((kind, x.shape, x.dtype))
        elif issubclass(kind, (tuple, list)):
            key.append(describe(x, inputs, user))
            continue
        elif x is None or kind is bool or kind is str:
            key.append(x)
            continue
        else:
            raise TypeError(
                "tape.compile: arguments are arrays, numbers, tensors, strings, None or tuples of "
                f"those, not {kind.__name__}. Close over anything else; and inside a compiled "
                "function, call another with `g` first"
            )
        inputs.append(x)
    return tuple(key)


def rebuild(key: Any, inputs: Iterator[Any]) -> Any:
    """The arguments that have this signature and these inputs."""
    if not _is_nested(key):
        return next(inputs) if isinstance(key, tuple | type) else key
    items = [rebuild(part, inputs) for part in key[1:]]
    return key[0](*items) if hasattr(key[0], "_fields") else key[0](items)


def spell(key: Any) -> str:
    if _is_nested(key):
        return f"({', '.join(map(spell, key[1:]))})"
    if isinstance(key, tuple):
        return f"{key[2]}{list(key[1])}"
    return key.__name__ if isinstance(key, type) else repr(key)


def _is_nested(key: Any) -> bool:
    return isinstance(key, tuple) and issubclass(key[0], tuple | list)
