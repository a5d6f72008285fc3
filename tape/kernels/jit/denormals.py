"""Having the CPU take denormal numbers for 0, for the length of one kernel.

An Intel CPU takes a hundred times as long over a number below 1.2e-38 (2.2e-308 in float64), and
late in training the products of tiny gradients and tiny states are full of them. So the kernels
that multiply matrices or run a recurrent layer do this, and leave the CPU as they found it:

    before = flush_denormals()
    ...
    restore(before)

Other kinds of CPU than x86 need nothing, and get nothing.
"""

from collections.abc import Callable

from llvmlite import ir
from numba.core import cgutils

from tape.kernels.jit import kernel
from tape.kernels.jit.codegen import INT32, R, Scalar, builder, call_llvm, intrinsic

_TO_ZERO = 1 << 15 | 1 << 6  # the bits of MXCSR for denormal results and denormal inputs


def _transfer(instruction: str, value: Scalar) -> Scalar:
    """The register is read and written only by way of memory."""
    if not builder().module.triple.startswith("x86_64"):
        return value
    place = cgutils.alloca_once_value(builder(), value.cast(INT32).code)
    pointer = builder().bitcast(place, cgutils.voidptr_t)
    call_llvm(f"llvm.x86.sse.{instruction}", ir.VoidType(), pointer)
    return Scalar(builder().load(place), INT32)


@intrinsic
def flush_denormals() -> Scalar:
    """Returns the setting to `restore`."""
    before = _transfer("stmxcsr", Scalar.of(0))
    _transfer("ldmxcsr", before | _TO_ZERO)
    return before


@intrinsic
def restore(before: Scalar) -> None:
    _transfer("ldmxcsr", before)


@kernel
def _setting() -> int:
    before = flush_denormals()
    restore(before)
    return int(before)


@kernel
def _set(setting: int) -> None:
    restore(setting)


def flushing(function: Callable[..., R], *args: object) -> R:
    """`function(*args)` likewise, for a library's compiled code."""
    before = _setting()
    try:
        _set(before | _TO_ZERO)
        return function(*args)
    finally:
        _set(before)
