"""Compiling kernels and running them. This is where we use the insides of Numba and LLVM.

dispatch   compiling a kernel for the types that it is called with
linking    making its machine code, and joining that to other kernels'
cache      compiled code on disk
codegen    writing an intrinsic, which kernels call, as plain arithmetic
addresses  reaching memory and kernels by their addresses
threads    splitting work over the threads of `workers`
team       handing calls from inside a kernel to those threads
denormals  taking tiny numbers for 0 inside a kernel
blas       holding NumPy's BLAS to one thread meanwhile
"""

from collections.abc import Callable
from typing import NoReturn, TypeVar, cast

import numba

from tape.kernels.jit import dispatch

F = TypeVar("F", bound=Callable[..., object])
Kernel = Callable[..., object]


def kernel(function: F) -> F:
    """Compile `function` on its first call with each dtype, and keep the result on disk."""
    return cast(F, _refuse_to_run if numba.config.DISABLE_JIT else dispatch.Kernel(function))


def inlined(function: F) -> F:
    """Mark a helper that only kernels call, and that becomes part of their loops."""
    return cast(F, function if numba.config.DISABLE_JIT else dispatch.Inlined(function))


def _refuse_to_run(*_: object) -> NoReturn:
    raise RuntimeError("tape's kernels exist only in compiled form: unset NUMBA_DISABLE_JIT")
