"""Stand-ins for the arrays and numbers that a function gets while it is recorded.

A stand-in remembers how it follows from the arguments, so that each call can work it out anew.
Indexing, arithmetic and comparisons give more stand-ins. Anything that would hand Python the value
itself, to branch on or to keep, stops the recording.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tape import operators
from tape.compiler.program import positions
from tape.core import Tensor
from tape.kernels import Array

Recipe = Callable[[list[Any]], Any]  # from a call's flattened arguments to a value

# Methods whose result has a shape that does not depend on the values.
_METHODS = "all any argmax argmin astype clip copy cumsum flatten max mean min ravel reshape"
_METHODS += " squeeze std sum swapaxes transpose"
_TENSOR_OPS = {np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "div"}
_TENSOR_OPS |= {np.power: "power", np.matmul: "matmul"}  # type: ignore[dict-item]


class CompileError(RuntimeError):
    """A compiled function did something that a recording cannot repeat."""


class Unrecordable(BaseException):
    """Stops a recording, and is not for the user's `except Exception` to catch."""

    def __init__(self, what: str, cure: str) -> None:
        frame = sys._getframe()
        while frame.f_back and package_of(frame).split(".")[0] in ("tape", "numpy"):
            frame = frame.f_back
        super().__init__(
            f"tape.compile: {frame.f_code.co_filename}, line {frame.f_lineno}, {what}, which later "
            f"calls would not repeat. {cure}"
        )


class NotLowered(BaseException):
    """Stops a recording: the function must run on the plain tape, for this reason."""


def package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__package__") or ""  # a script has None


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied to all that is no tuple, list or dict."""
    kind = type(tree)
    if issubclass(kind, tuple | list):
        items = [mapped(function, item) for item in tree]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if kind is dict:
        return {key: mapped(function, item) for key, item in tree.items()}
    return function(tree)


def stand_ins(tree: Any) -> list[Argument]:
    found: list[Argument] = []
    mapped(lambda x: found.append(x) if type(x) is Argument else None, tree)
    return found


def present(tree: Any) -> Any:
    """`tree` with the values of this first call in place of stand-ins."""
    return mapped(lambda x: x._value if type(x) is Argument else x, tree)


def recipe(tree: Any) -> Recipe:
    """How to get `tree` with the values of a later call."""
    if type(tree) is Argument:
        return tree._recipe
    tree = mapped(lambda x: x.copy() if type(x) is np.ndarray else x, tree)
    return lambda args: mapped(lambda x: x._recipe(args) if type(x) is Argument else x, tree)


def derived(function: Callable[..., Any], *inputs: Any) -> Argument:
    """A stand-in for function(*inputs), which Python computes again at each call."""
    values = recipe(inputs)
    return Argument(function(*present(inputs)), lambda args: function(*values(args)))


def require_static(key: Any) -> None:
    """Refuse an index whose result's shape would depend on an argument's value."""
    for part in stand_ins(key):
        if part.dtype == bool:
            part._refuse()


class Argument(NDArrayOperatorsMixin):
    """`_positions` says where in `_root` its entries are, so that `ids[t]` costs a call nothing."""

    def __init__(
        self, value: Any, how: Recipe, root: Argument | None = None, at: Any = None
    ) -> None:
        self._value, self._recipe = value, how
        self._root = self if root is None else root
        self._positions: Array = positions(np.shape(value)) if root is None else np.asarray(at)
        self.shape, self.ndim, self.size = np.shape(value), np.ndim(value), np.size(value)
        self.dtype = np.asarray(value).dtype

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` answers as it would for the value."""
        return type(self._value)

    def __len__(self) -> int:
        return len(self._value)

    def __iter__(self) -> Iterator[Argument]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Argument:
        require_static(key)
        if stand_ins(key):
            return derived(operator.getitem, self, key)
        whole, later_key = self._recipe, recipe(key)
        at = self._positions[key]
        return Argument(self._value[key], lambda args: whole(args)[later_key(args)], self._root, at)

    def __copy__(self) -> Argument:
        return self

    def __deepcopy__(self, _: Any) -> Argument:
        return self

    @property
    def T(self) -> Argument:
        return derived(np.transpose, self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._value, name):
            raise AttributeError(f"{type(self._value).__name__!r} has no attribute {name!r}")
        if name not in _METHODS.split():
            self._refuse()
        return partial(self._call_method, name)

    def _call_method(self, name: str, *args: Any, **options: Any) -> Argument:
        if stand_ins((args, options)) or options.get("out") is not None:
            self._refuse()
        return derived(lambda x: getattr(x, name)(*args, **options), self)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if isinstance(self._value, int | float | np.generic):
            options.pop("out", None)  # `n += 1` makes a new number
        if method != "__call__" or options or ufunc.nout > 1:
            self._refuse()
        if any(isinstance(x, Tensor) for x in inputs):
            if ufunc not in _TENSOR_OPS:
                self._refuse()
            return getattr(operators.entered.get()[-1], _TENSOR_OPS[ufunc])(*inputs)
        if all(type(x) in (bool, int, float) for x in present(inputs)):  # they stay Python's
            return derived(partial(_on_numbers, ufunc), *inputs)
        return derived(ufunc, *inputs)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Unrecordable(
            "uses the value of an argument in Python",
            "Choose with g.where, compute with the graph's ops, or work the value out before the "
            "call and pass it in. For a size or a switch, close over it in place of passing it",
        )

    __array__ = __bool__ = __int__ = __index__ = __float__ = __complex__ = __hash__ = _refuse
    __round__ = __format__ = __str__ = __setitem__ = __contains__ = _refuse


_PYTHON_FORMS: dict[Any, Any] = {np.add: operator.add, np.subtract: operator.sub}
_PYTHON_FORMS |= {np.multiply: operator.mul, np.power: operator.pow, np.negative: operator.neg}


def _on_numbers(ufunc: Any, *numbers: Any) -> Any:
    """Python's arithmetic differs from NumPy's on booleans, large integers and negative powers."""
    return _PYTHON_FORMS[ufunc](*numbers) if ufunc in _PYTHON_FORMS else ufunc(*numbers).item()
