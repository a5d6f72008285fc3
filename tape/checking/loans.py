"""Borrowing the user's tensors in float64, and giving them back exactly as they were."""

import weakref
from typing import Any

import numpy as np

from tape.core import Tensor, gradients


class Loans:
    """Inside `with`, a borrowed leaf has a float64 copy of its values and a gradient of its own."""

    def __init__(self) -> None:
        # Weakly held, since a function may make new leaves in each of thousands of evaluations.
        self._saved: dict[int, tuple[weakref.ref[Tensor], dict[str, Any]]] = {}

    def __enter__(self) -> "Loans":
        return self

    def __exit__(self, *_: object) -> None:
        while self._saved:
            _key, (reference, state) = self._saved.popitem()
            if (x := reference()) is not None:
                for name, value in state.items():
                    setattr(x, name, value)

    def borrow(self, x: object) -> None:
        """Take `x` if it is a leaf tensor that is not yet on loan."""
        key = id(x)
        if not isinstance(x, Tensor) or not x.is_leaf or key in self._saved:
            return
        slots = [name for cls in type(x).__mro__ for name in vars(cls).get("__slots__", ())]
        names = [*slots, *getattr(x, "__dict__", ())]
        state = {name: getattr(x, name) for name in names if not name.startswith("__")}
        self._saved[key] = weakref.ref(x, lambda _: self._saved.pop(key, None)), state
        for name, value in state.items():
            if isinstance(value, list):  # such as the waiting rows of a sparse gradient
                setattr(x, name, value.copy())
        x.data = x.data.astype(np.float64, "C")
        gradients.forget(x)
