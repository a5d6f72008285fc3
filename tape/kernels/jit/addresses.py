"""Reaching memory and kernels by their addresses, with no check at all."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array
from numpy.typing import NDArray

from tape.kernels.jit.codegen import (
    BOOL,
    INT8,
    DType,
    Memory,
    Pointer,
    Scalar,
    builder,
    context,
    intrinsic,
    to_numba,
)

_word_at = ctypes.c_size_t.from_address


def address(x: NDArray[Any]) -> int:
    """`x.ctypes.data` in a tenth of the time. NumPy's ABI has it right after Python's header."""
    if not issubclass(type(x), np.ndarray):
        raise TypeError(f"a {type(x).__name__} has no address")
    return _word_at(id(x) + object.__basicsize__).value


class Parameter(NamedTuple):
    """What a kernel is compiled to take: an array, or if it has no `layout`, a number."""

    dtype: DType
    ndim: int = 0
    layout: str = ""  # as Numba calls it: "C", or "A" for any strides

    def kind(self) -> types.Type:
        entry = numba.from_dtype(self.dtype)
        return types.Array(entry, self.ndim, self.layout) if self.layout else entry


@functools.cache
def address_of(kernel: Any, parameters: tuple[Parameter, ...]) -> tuple[int, types.Type]:
    """Of a kernel, which is compiled for these parameters; and the type that it returns.

    The cache keeps the kernel alive, which its address would not.
    """
    kernel.get_call_template(signature := tuple(x.kind() for x in parameters), {})  # compiles it
    found = kernel.overloads[signature]
    start = found.library.get_pointer_to_function(found.fndesc.llvm_func_name)
    return start, found.signature.return_type


def unchecked(kernel: Any, *examples: object) -> Callable[..., None]:
    """A kernel's code for arguments like these, without Numba's look at them, or any Python.

    The look takes longer than a small loop. So each array must have its example's dtype and number
    of axes, and be C-contiguous.
    """
    if numba.config.DISABLE_JIT:
        return kernel  # type: ignore[no-any-return]  # which says that it cannot run
    return kernel.compile(tuple(map(numba.typeof, examples)))  # type: ignore[no-any-return]


class ByDtype(dict[DType, Callable[..., None]]):
    """For each dtype, the `unchecked` code of the kernel `make()`, for arrays of so many axes."""

    def __init__(self, make: Callable[[], object], *ndims: int) -> None:
        self._make, self._ndims = make, ndims

    def __missing__(self, dtype: DType) -> Callable[..., None]:
        examples = [np.empty((0,) * ndim, dtype) for ndim in self._ndims]
        return self.setdefault(dtype, unchecked(self._make(), *examples))


def call(address: Scalar, args: Sequence[Scalar | Memory], result: types.Type = None) -> Scalar:
    """In an intrinsic, call a kernel. Returns whether it neither raised nor gave False.

    By default it is one that returns a boolean.
    """
    kinds, codes = zip(*map(to_numba, args), strict=True)
    convention, result = context().call_conv, result or types.boolean
    form = convention.get_function_type(result, kinds).as_pointer()
    callee = builder().inttoptr(address.code, form)
    status, value = convention.call_function(builder(), callee, result, kinds, codes)
    return Scalar(status.is_ok, BOOL) & (Scalar(value, BOOL) if result == types.boolean else True)


def strided_at(
    address: Scalar, form: Parameter, shape: Sequence[Scalar], strides: Sequence[Scalar]
) -> Memory:
    """In an intrinsic, an array. `numba.carray` would need Numba's runtime."""
    array = context().make_array(form.kind())(context(), builder())
    data, size = Pointer.at(address, form.dtype).code, Scalar.of(form.dtype.itemsize).code
    populate_array(array, data, [x.code for x in shape], [x.code for x in strides], size, None)
    return Memory(array._getvalue(), form.kind())


@intrinsic
def array_at(address: Scalar, shape: tuple[Scalar, ...], dtype: DType) -> Any:
    strides = [Scalar.of(dtype.itemsize)]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return strided_at(address, Parameter(dtype, len(shape), "C"), shape, strides)


@intrinsic
def record_at(address: Scalar, dtype: DType) -> Scalar:
    """To Numba, a record is a pointer."""
    return Scalar(Pointer.at(address, dtype).code, dtype)


@intrinsic
def move(source: Scalar, target: Scalar, size: Scalar) -> None:
    """Copy bytes from one address to another."""
    pointers = Pointer.at(target, INT8).code, Pointer.at(source, INT8).code
    cgutils.raw_memcpy(builder(), *pointers, size.code, 1)


@intrinsic
def zero(target: Scalar, size: Scalar) -> None:
    cgutils.memset(builder(), Pointer.at(target, INT8).code, size.code, 0)
