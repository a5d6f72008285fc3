"""Compiling kernels and running them. This is where we use the insides of Numba and LLVM.

cache      compiled code on disk
codegen    writing an intrinsic, which kernels call, as plain arithmetic
addresses  reaching memory and kernels by their addresses
threads    splitting work over the threads of `workers`
blas       holding NumPy's BLAS to one thread meanwhile
"""

from collections.abc import Callable
from typing import NoReturn, TypeVar, cast

import numba

from tape.kernels.jit import cache

F = TypeVar("F", bound=Callable[..., object])
Kernel = Callable[..., object]

_FLAGS = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": False,  # it would delete the checks for NaN and infinity
    "_nrt": False,  # kernels never allocate, so they need not count references to arrays
    "no_cfunc_wrapper": True,
}


def kernel(function: F) -> F:
    """Compile `function` on its first call with each dtype, and keep the result on disk."""
    return _cached(function, announces=False)


def large_kernel(function: F) -> F:
    """A kernel that takes so long to compile that the user is told why they wait."""
    return _cached(function, announces=True)


def inlined(function: F) -> F:
    """Mark a helper that only kernels call, and that becomes part of their loops."""
    if function.__closure__:
        cache.name_by_digest(function)
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **_FLAGS)(function))


def _cached(function: F, announces: bool) -> F:
    if numba.config.DISABLE_JIT:
        return cast(F, _refuse_to_run)
    dispatcher = numba.njit(**_FLAGS)(function)
    dispatcher._cache = cache.Cache(function, announces)
    return cast(F, dispatcher)


def _refuse_to_run(*_: object) -> NoReturn:
    raise RuntimeError("tape's kernels exist only in compiled form: unset NUMBA_DISABLE_JIT")
