"""`Traced`: an array that answers NumPy's dispatch with primitives.

It has values, and not memory: a write gives the array a new value. A slice passes a write on to
the array that it came from, and follows that array's writes. Whether any other view would share
memory depends on strides, so after a write to one of the two, using the other is an error.

Dispatch has holes: `np.asarray(traced)`, `plain[traced]`, `plain[key] = traced` and `float(traced)`
ask for the values themselves. They raise `Untraceable`, unless the trace would lose nothing.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tape.tracing import functions, primitives, reductions
from tape.tracing.trace import Shape, Symbol, Trace, Untraceable, as_array

_FUNCTIONS = functions.FUNCTIONS | reductions.REDUCTIONS
_NAMES = "all any argmax argmin argsort clip cumsum diagonal dot max mean min prod ravel repeat"
_METHODS = {*_NAMES.split(), "round", "squeeze", "std", "sum", "swapaxes", "take", "var"}
_REDUCING: dict[Any, Any] = {np.add: np.sum, np.maximum: np.max, np.minimum: np.min}
_REDUCING |= {np.multiply: np.prod, np.logical_or: np.any, np.logical_and: np.all}
_REFLECTED = {"add": "radd", "subtract": "rsub", "multiply": "rmul", "divide": "rtruediv"}
_REFLECTED |= {"power": "rpow", "matmul": "rmatmul", "less": "gt", "less_equal": "ge"}
_REFLECTED |= {"greater": "lt", "greater_equal": "le", "equal": "eq", "not_equal": "ne"}
_TO_PLAIN = (
    "a conversion to a plain array (np.asarray, np.array, np.full, np.ascontiguousarray, or an "
    "index or a write into a plain array, for which start from np.zeros_like(x.data))"
)


class Traced(Symbol, NDArrayOperatorsMixin):
    """An array of `trace`, for which `value` stands."""

    __slots__ = ("_is_scalar", "_key", "_parent", "_seen", "_value", "writable")

    def __init__(self, trace: Trace, value: Any, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.trace, self._value, self.shape, self.dtype = trace, value, shape, dtype
        self.weak, self.writable, self._is_scalar = False, True, not shape
        self._parent: Traced | None = None  # of a view, which was taken from the value `_seen`
        self._key: Any = None  # of a slice
        self._seen: Any = None

    @property
    def value(self) -> Any:
        if self._value is None:
            _refuse("a write through a reshaped or transposed view of an array that is used again")
        if self._parent is not None and self._parent.value is not self._seen:
            if self._key is None:
                _refuse("a reshaped or transposed view of an array that was written to since")
            self._value, self._seen = self._parent[self._key].value, self._parent.value
        return self._value

    def _view(self, view: Traced, key: Any = None) -> Traced:
        view._parent, view._key, view._seen, view._is_scalar = self, key, self.value, False
        return view

    def _write(self, new: Any) -> None:
        is_ready = isinstance(new, Traced) and new.trace is self.trace
        if not (is_ready and (new.shape, new.dtype) == (self.shape, self.dtype)):
            new = functions.full_like(self, new)
        if self._parent is not None and self._key is not None:
            self._parent[self._key] = new
        else:
            self._rebind(new.value)

    def _rebind(self, value: Any) -> None:
        """Take a new value, or None. Whatever this is a view of can no longer be trusted."""
        if not self.writable:
            _refuse("a write to an input or to a broadcast array (write to a copy)")
        self.trace.note_write(functools.partial(self._restore, self.value, self._parent))
        if self._parent is not None:
            self._parent._rebind(None)
        self._value, self._parent = value, None

    def _restore(self, value: Any, parent: Traced | None) -> None:
        self._value, self._parent = value, parent

    def __getitem__(self, given: Any) -> Any:
        key, arrays = primitives.split_key(given)
        y = primitives.index(self, *arrays, key=key)
        return y if arrays or not (y.shape or Ellipsis in key) else self._view(y, (*_parts(given),))

    def __setitem__(self, given: Any, values: Any) -> None:
        if isinstance(values, Traced) and values._parent is self and values._key is not None:
            key, arrays = primitives.split_key(given)
            if not arrays and key == primitives.split_key(values._key)[0]:
                return  # the end of `x[key] += ...`, which the slice has passed on already
        if given is Ellipsis:
            self._write(values)
        elif isinstance(given, Symbol) and given.dtype == bool and not np.ndim(values):
            mask = given.reshape(given.shape + (1,) * (self.ndim - len(given.shape)))  # type: ignore[attr-defined]
            self._write(np.where(mask, functions.cast(values, self.dtype), self))
        else:
            self._update(primitives.put, given, values)

    def _update(self, primitive: Any, given: Any, values: Any) -> None:
        key, arrays = primitives.split_key(given)
        shape, _ = primitives.index.infer(self, *arrays, key=key)
        values = np.broadcast_to(functions.cast(values, self.dtype), shape)
        self._write(primitive(self, values, *arrays, key=key))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        name = f"np.{ufunc.__name__}" + ("" if method == "__call__" else f".{method}")
        if getattr(inputs[-1], "__array_priority__", 0) > 100 and ufunc.__name__ in _REFLECTED:
            return getattr(inputs[1], f"__{_REFLECTED[ufunc.__name__]}__")(inputs[0])  # a tensor
        (out,) = options.pop("out", (None,)) if ufunc.nout == 1 else _refuse(name)
        if method == "at" and ufunc in (np.add, np.subtract):
            target = inputs[0] if isinstance(inputs[0], Traced) else _refuse(_TO_PLAIN)
            values = inputs[2] if ufunc is np.add else np.negative(inputs[2])
            return target._update(primitives.add_at, inputs[1], values)
        if method == "reduce" and ufunc in _REDUCING:
            options = {k: v for k, v in options.items() if v is not None or k == "axis"}
            y = _REDUCING[ufunc](*inputs, **{"axis": 0, **options})
        elif method == "__call__" and options.keys() <= {"dtype", "where"}:
            if options.get("dtype") is not None:
                inputs = tuple(functions.cast(x, options["dtype"]) for x in inputs)
            if ufunc is np.matmul:
                y = reductions.matmul(*inputs)
            else:
                y = _refuse(name) if ufunc.signature else functions.entrywise(ufunc, *inputs)
            if "where" in options:
                y = np.where(options["where"], y, 0 if out is None else out)
        else:
            _refuse(name)
        if out is None or (isinstance(out, Traced) and out._is_scalar):  # `n += 1` makes a number
            return y
        if not np.can_cast(y.dtype, out.dtype, "same_kind"):
            raise TypeError(f"{name}: cannot write {y.dtype} into an array of {out.dtype}")
        out[...] = y
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = f"{function.__module__.replace('numpy', 'np')}.{function.__name__}"
        kwargs = {key: value for key, value in kwargs.items() if key != "out" or value is not None}
        if function not in _FUNCTIONS or not _takes(_FUNCTIONS[function], len(args), *kwargs):
            try:  # on values that lose nothing, any function will do
                return function(*_plain(args), **{k: _plain(v) for k, v in kwargs.items()})
            except Untraceable:
                _refuse(name + " with these arguments" * (function in _FUNCTIONS))
        y = _FUNCTIONS[function](*args, **kwargs)
        if isinstance(y, Traced) and function in reductions.REDUCTIONS:
            y._is_scalar = not y.shape
        elif function is np.broadcast_to:
            y.writable = False
        return y

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(getattr(np, name), self)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        return getattr(self._concrete(f".{name}"), name)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Traced:
        return self.transpose()

    def __len__(self) -> int:
        return len(np.empty(self.shape, np.dtype([])))

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def copy(self, order: str = "C") -> Traced:
        twin = Traced(self.trace, self.value, self.shape, self.dtype)
        twin._is_scalar = False
        return twin

    def __copy__(self, memo: Any = None) -> Traced:
        return self if self._is_scalar else self.copy()

    __deepcopy__ = __copy__

    def astype(self, dtype: Any, order: str = "K", *, copy: bool = True) -> Traced:
        y: Traced = functions.cast(self, np.dtype(dtype))
        return y.copy() if y is self and (copy or self.weak) else y

    def reshape(self, *shape: Any) -> Traced:
        return self._view(functions.reshaped(self, shape[0] if len(shape) == 1 else shape))

    def flatten(self) -> Traced:
        return self.reshape(-1).copy()

    def transpose(self, *axes: Any) -> Traced:
        return self._view(functions.transposed(self, axes[0] if len(axes) == 1 else axes or None))

    def fill(self, value: Any) -> None:
        self._write(value)

    def _concrete(self, call: str) -> Any:
        values = self.trace.concrete(self.value)
        if values is None:
            _refuse(call)
        if isinstance(values, Traced):
            return values._concrete(call)
        frozen = np.asarray(values).view()  # a write to it would be lost
        frozen.flags.writeable = False
        return frozen

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return (np.array if copy else np.asarray)(self._concrete(_TO_PLAIN), dtype)

    @property
    def _numba_type_(self) -> NoReturn:
        _refuse("a Numba kernel")

    def __bool__(self) -> bool:
        return bool(self._concrete("bool(), as in `if`"))

    def __float__(self) -> float:
        return float(self._concrete("float(), which storing it in a plain array calls too"))

    def __int__(self) -> int:
        return int(self._concrete("int()"))

    def __index__(self) -> int:
        return self._concrete("its value as a size, an axis or an index").__index__()  # type: ignore[no-any-return]

    def __hash__(self) -> int:
        return hash(self._concrete("hash()").item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._concrete("round()").item(), digits)

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __format__(self, spec: str) -> str:
        return format(self._concrete("format()"), spec)

    def __str__(self) -> str:
        return str(self._concrete("str()"))

    def __repr__(self) -> str:
        return f"Traced({self.dtype}{list(self.shape)})"


def _refuse(call: str) -> NoReturn:
    raise Untraceable(call)


def _parts(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _plain(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return type(x)(map(_plain, x))
    return np.asarray(as_array(x)) if isinstance(x, Symbol) else x


@functools.cache
def _takes(function: Callable[..., Any], count: int, *names: str) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True
