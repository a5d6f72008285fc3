"""`Traced`: an array that answers NumPy's dispatch with primitives.

It has values, and not memory: a write gives the array a new value. A slice passes a write on to
the array that it came from, and follows that array's writes. Whether any other view would share
memory depends on strides, so after a write to one of the two, using the other is an error.

Dispatch has holes: `np.asarray(traced)`, `plain[traced]`, `plain[key] = traced` and `float(traced)`
ask for the values themselves. They raise `Untraceable`, unless the trace would lose nothing.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tape.tracing import functions, primitives, reductions, shapes
from tape.tracing.trace import Shape, Symbol, Trace, Untraceable, is_left_over, is_traced

_FUNCTIONS = functions.FUNCTIONS | reductions.REDUCTIONS
_NAMES = "all any argmax argmin argsort clip cumsum diagonal dot max mean min prod ravel repeat"
_METHODS = {*_NAMES.split(), "round", "squeeze", "std", "sum", "swapaxes", "take", "var"}
_REDUCING: dict[Any, Any] = {np.add: np.sum, np.maximum: np.max, np.minimum: np.min}
_REDUCING |= {np.multiply: np.prod, np.logical_or: np.any, np.logical_and: np.all}
_GIVING_NUMBERS = {*reductions.REDUCTIONS, np.clip, np.round, np.around, np.take}  # not 0-d arrays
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
        self.weak, self.writable, self._is_scalar = False, True, False
        self._parent: Traced | None = None  # of a view, which was taken from the value `_seen`
        self._key: Any = None  # of a slice
        self._seen: Any = None

    @property
    def value(self) -> Any:
        if self._value is None:
            _refuse("a write through a reshaped or transposed view of an array that is used again")
        if self._value.shape != self.shape:
            _refuse("an assignment to .shape (call reshape)")
        if self._parent is not None and self._parent.value is not self._seen:
            if self._key is None:
                _refuse("a view, other than a slice, of an array that was written to since")
            self._value, self._seen = self._parent[self._key].value, self._parent.value
        return self._value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` also asks this, and so takes it for what it stands for."""
        if self.trace.depth:  # inside `grad`, only ops see it
            return Traced
        if self.weak:
            return {"b": bool, "i": int}.get(self.dtype.kind, float)
        return self.dtype.type if self._is_scalar else np.ndarray

    def as_number(self) -> Traced:
        """Note that it stands for one of NumPy's numbers, if it has no axes."""
        self._is_scalar = not self.shape
        return self

    @property
    def _is_number(self) -> bool:
        """Whether `+=` would make a new value, and an index would give a view, as for an `int`."""
        return self._is_scalar or self.weak or not (self.shape or self.writable)

    def as_view(self, view: Traced, key: Any = None) -> Traced:
        """Note that in NumPy `view` might share this array's memory."""
        view._parent, view._key, view._seen = self, key, self.value
        return view

    def _write(self, new: Any) -> None:
        is_ready = isinstance(new, Traced) and new.trace is self.trace
        if not (is_ready and new.dtype == self.dtype and shapes.same(new.shape, self.shape)):
            new = functions.full_like(self, new)
        if new.trace is not self.trace:
            _refuse("a write into an array that is left over from another call (assign a new one)")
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
        y: Any = primitives.index(self, *arrays, key=key)
        if not (y.shape or Ellipsis in key):
            return _as_number(y)
        is_slice = all(isinstance(x, Traced) and x._is_number for x in arrays)
        return self.as_view(y, given if isinstance(given, tuple) else (given,)) if is_slice else y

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
        values = functions.cast(values, self.dtype)
        if values.ndim > len(shape):  # NumPy drops leading axes of size 1
            values = values.reshape(values.shape[values.ndim - len(shape) :])
        self._write(primitive(self, np.broadcast_to(values, shape), *arrays, key=key))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        name = f"np.{ufunc.__name__}" + ("" if method == "__call__" else f".{method}")
        if getattr(inputs[-1], "__array_priority__", 0) > 100 and ufunc.__name__ in _REFLECTED:
            return getattr(inputs[1], f"__{_REFLECTED[ufunc.__name__]}__")(inputs[0])  # a tensor
        if method != "at" and any(map(is_left_over, inputs)):
            return getattr(ufunc, method)(*_plain(inputs, is_left_over), **options)
        (out,) = options.pop("out", (None,)) if ufunc.nout == 1 else _refuse(name)
        if method == "at" and ufunc in (np.add, np.subtract):
            target = inputs[0] if isinstance(inputs[0], Traced) else _refuse(_TO_PLAIN)
            values = inputs[2] if ufunc is np.add else np.negative(inputs[2])
            return target._update(primitives.add_at, inputs[1], values)
        if method == "reduce" and ufunc in _REDUCING:
            options = {k: v for k, v in options.items() if v is not None or k == "axis"}
            y = _REDUCING[ufunc](*inputs, **{"axis": 0, **options})
        elif method == "outer" and not options:
            y = ufunc(
                np.reshape(inputs[0], np.shape(inputs[0]) + (1,) * np.ndim(inputs[1])), inputs[1]
            )
        elif method == "__call__" and options.keys() <= {"dtype", "where"}:
            if options.get("dtype") is not None:
                inputs = tuple(functions.cast(x, options["dtype"]) for x in inputs)
            if ufunc is np.matmul:
                y = reductions.matmul(*inputs)
            elif ufunc.signature:
                _refuse(name)
            elif "where" in options:
                y = functions.masked(ufunc, inputs, options["where"], 0 if out is None else out)
            else:
                y = functions.entrywise(ufunc, *inputs)
        else:
            _refuse(name)
        return _stored(_as_number(y), out, name)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = f"{function.__module__.replace('numpy', 'np')}.{function.__name__}"
        if (out := kwargs.get("out")) is not None:
            return _stored(function(*args, **{**kwargs, "out": None}), out, name)
        if self.trace.is_over:
            return function(*_plain(args, is_left_over), **_plain(kwargs, is_left_over))
        kwargs = {key: value for key, value in kwargs.items() if key != "out"}
        if function not in _FUNCTIONS or not _takes(_FUNCTIONS[function], len(args), *kwargs):
            with contextlib.suppress(Untraceable):  # on values that lose nothing, any will do
                return function(*_plain(args), **_plain(kwargs))
            with contextlib.suppress(Untraceable):
                return self.trace.call_unknown(function, args, kwargs)
            _refuse(name + " with these arguments" * (function in _FUNCTIONS))
        y = _FUNCTIONS[function](*args, **kwargs)
        return _as_number(y) if function in _GIVING_NUMBERS else y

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
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def T(self) -> Traced:
        return self.transpose()

    def __len__(self) -> int:
        return len(np.empty(self.shape[:1], np.dtype([])))

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, list | tuple | str) and isinstance(self, int | np.integer):
            return other * self.__index__()  # Python repeats it, and NumPy would multiply
        return super().__mul__(other)

    def __rmul__(self, other: Any) -> Any:
        return self * other if isinstance(other, list | tuple | str) else super().__rmul__(other)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def copy(self, order: str = "C") -> Traced:
        twin = Traced(self.trace, self.value, self.shape, self.dtype)
        twin._is_scalar = self._is_scalar
        return twin

    def __copy__(self, memo: Any = None) -> Traced:
        return self if self.weak else self.copy()

    __deepcopy__ = __copy__

    def astype(self, dtype: Any, order: str = "K", *, copy: bool = True) -> Traced:
        y: Traced = functions.cast(self, np.dtype(dtype))
        y._is_scalar = self._is_scalar
        return y.copy() if y is self and (copy or self.weak) else y

    def reshape(self, *shape: Any) -> Traced:
        return self.as_view(functions.reshaped(self, shape[0] if len(shape) == 1 else shape))

    def flatten(self) -> Traced:
        return self.reshape(-1).copy()

    def transpose(self, *axes: Any) -> Traced:
        return self.as_view(functions.transposed(self, axes[0] if len(axes) == 1 else axes or None))

    def fill(self, value: Any) -> None:
        self._write(value)

    def _concrete(self, call: str) -> Any:
        values = self.trace.concrete(self.value)
        if values is None:
            raise self.trace.refusal(call)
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
        is_shown = self.trace.hides_values or self.trace.concrete(self.value) is not None
        return str(self._concrete("str()")) if is_shown else repr(self)

    def __repr__(self) -> str:
        if self.trace.hides_values:
            return repr(self._concrete("repr()"))
        return f"Traced({self.dtype}{list(self.shape)})"


def _refuse(call: str) -> NoReturn:
    raise Untraceable(call)


def _as_number(y: Any) -> Any:
    return y.as_number() if isinstance(y, Traced) else y


def _stored(y: Any, out: Any, name: str) -> Any:
    if out is None or (isinstance(out, Traced) and out._is_number):
        return y
    if not np.can_cast(y.dtype, out.dtype, "same_kind"):
        raise TypeError(f"{name}: cannot write {y.dtype} into an array of {out.dtype}")
    out[...] = y
    return out


def _plain(x: Any, is_chosen: Callable[[Any], bool] = is_traced) -> Any:
    if isinstance(x, dict):
        return {key: _plain(one, is_chosen) for key, one in x.items()}
    if isinstance(x, list | tuple):
        return type(x)([_plain(one, is_chosen) for one in x])
    return np.asarray(x) if is_chosen(x) else x


@functools.cache
def _takes(function: Callable[..., Any], count: int, *names: str) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True
