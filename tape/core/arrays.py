"""Turning what users pass into float arrays. A traced array stays one."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tape import tracing
from tape.kernels import Array, workspace
from tape.tracing.trace import DType

Value = Array | np.generic  # NumPy returns scalars in place of 0-d arrays
Arrays = tuple[Array, ...]
Index = Any  # whatever NumPy takes between square brackets

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def float_dtype(dtype: DTypeLike) -> DType:
    """`dtype`, which must be float32 or float64."""
    found = np.dtype(dtype)
    if found not in (FLOAT32, FLOAT64):
        raise TypeError(f"the dtype must be float32 or float64, not {found}")
    return found


def real(data: ArrayLike) -> Array:
    """`data` as an array of real numbers, copied only if it was no array."""
    if issubclass(type(data), np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask: pass `.filled(...)` and a mask")
    array: Array = data if type(data) is np.ndarray else tracing.as_array(data)
    if array.dtype.kind not in "fiub":
        kind = {"c": "complex numbers", "U": "text", "S": "text"}.get(array.dtype.kind)
        what = "None" if data is None else kind or f"{array.dtype} data"
        raise TypeError(f"a tensor holds real numbers, not {what}")
    return array


def own_dtype(data: object) -> DType | None:
    """The dtype of an array or a tensor. Python's numbers and lists have none."""
    return None if getattr(data, "weak", False) else getattr(data, "dtype", None)


def floats(data: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """A C-contiguous copy of `data`. Without a `dtype` it is float32, unless `data` is float64."""
    if type(data) is float and (dtype is FLOAT32 or dtype is FLOAT64):
        return np.array(data, dtype)
    array = real(data)
    if dtype is None:
        is_double = array.dtype.kind == "f" and array.dtype.itemsize >= 8
        dtype = FLOAT64 if is_double and own_dtype(data) is not None else FLOAT32
    elif dtype is not FLOAT32:
        dtype = float_dtype(dtype)
    return array.astype(dtype, "C")


def to_keep(data: ArrayLike, dtype: DTypeLike | None) -> Array:
    """`floats` for a leaf, which is never traced, and which kernels will read many times."""
    return workspace.aligned(np.asarray(floats(data, dtype)))


def result(value: Value) -> Array:
    """An op's result that is no plain array."""
    return np.asarray(value) if isinstance(value, np.floating) else floats(value)


def gradient_like(like: Array, dx: ArrayLike, broadcast: bool) -> Array:
    """`dx` as a plain array of the shape and dtype of `like`."""
    dx = tracing.summed_to(real(dx), like.shape) if broadcast else dx
    return gradient_for(dx, like.shape, "accumulate").astype(like.dtype)


def gradient_for(dx: ArrayLike, shape: tuple[int, ...], caller: str) -> Array:
    """`dx` as a plain array, which must have exactly this shape."""
    return np.asarray(fitting(dx, shape, caller))


def fitting(dx: ArrayLike, shape: tuple[int, ...], caller: str) -> Array:
    """As `gradient_for`, for a tensor whose gradient may be traced."""
    array = real(dx)
    if array.shape != shape:
        raise ValueError(
            f"{caller}: a gradient of shape {array.shape} does not fit a value of shape "
            f"{shape}; sum over any axes that were broadcast"
        )
    return array
