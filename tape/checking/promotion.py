"""Promoting the user's tensors to float64 for a check, and putting them back as they were."""

import weakref
from typing import Any

import numpy as np

from tape.core import Tensor, gradients
from tape.viewing.snapshot import attributes, set_attributes


class Promotion:
    """Until `undo`, each leaf that was added has float64 values and a gradient of its own."""

    def __init__(self) -> None:
        # Weakly held, since a function may make new leaves in each of thousands of evaluations.
        self._saved: dict[int, tuple[weakref.ref[Tensor], dict[str, Any]]] = {}

    def add(self, x: object) -> None:
        """Promote `x`, if it is a leaf that has not been yet."""
        key = id(x)
        if isinstance(x, Tensor) and x.is_leaf and key not in self._saved:
            self._saved[key] = weakref.ref(x, lambda _: self._saved.pop(key, None)), attributes(x)
            # Clearing the gradient must not empty a saved list, as of a sparse gradient's rows.
            set_attributes(x, {k: v.copy() for k, v in attributes(x).items() if type(v) is list})
            x.data = x.data.astype(np.float64, "C")
            gradients.forget(x)

    def undo(self) -> None:
        while self._saved:
            reference, state = self._saved.popitem()[1]
            if (x := reference()) is not None:
                set_attributes(x, state)
