"""Noticing that a module's attributes are no longer those that a recording saw."""

import argparse
import dataclasses
import operator
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from tape import trees
from tape.core import Tensor

# Each call compares the contents of smaller tables. A larger one is seen only if it is replaced.
MOST_ITEMS, MOST_BYTES = 1000, 1 << 16


def is_module(x: Any) -> bool:
    return hasattr(x, "named_parameters") and hasattr(x, "__dict__")


def _holds_settings(x: Any) -> bool:
    is_record = isinstance(x, types.SimpleNamespace | argparse.Namespace)
    return is_record or (dataclasses.is_dataclass(type(x)) and hasattr(x, "__dict__"))


class Snapshot:
    """What some modules hold, at any depth of modules, lists, dicts, dataclasses and namespaces."""

    def __init__(self, modules: Iterable[Any]) -> None:
        self._contents: list[tuple[Any, list[Any]]] = []  # a live view of each, and a copy
        self._arrays: list[tuple[Any, bytes]] = []
        self._seen: set[int] = set()
        waiting = list(modules)
        while waiting:
            for x in trees.flatten(vars(waiting.pop()), self._note)[0]:
                if (is_module(x) or _holds_settings(x)) and id(vars(x)) not in self._seen:
                    waiting.append(x)
                elif isinstance(x, np.ndarray) and x.nbytes <= MOST_BYTES:
                    self._arrays.append((x, x.tobytes()))

    def _note(self, container: Any) -> bool:
        """Keep a container's contents. True means that there is no need to look inside."""
        items = container.values() if isinstance(container, dict) else container
        is_table = len(items) > MOST_ITEMS and not any(
            isinstance(x, Tensor) or is_module(x) for x in items
        )
        if is_table or id(container) in self._seen:
            return True
        self._seen.add(id(container))
        if not isinstance(container, tuple):
            self._contents.append((items, list(items)))
        return False

    def is_current(self) -> bool:
        for now, before in self._contents:
            if len(now) != len(before) or not (
                all(map(operator.is_, now, before)) or all(map(_is_equal, now, before))
            ):
                return False
        return not self._arrays or all(x.tobytes() == before for x, before in self._arrays)


def _is_equal(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)
