"""Traced arrays, which turn NumPy code into calls of a few primitives. Nothing here knows an op.

    trace        what a trace is, and how a primitive finds the one that its inputs belong to
    primitives   each primitive's function on plain arrays, and its shape rule
    fused        kernels as primitives: entrywise formulas, products, checks and any other
    along        sums and their kin along axes, by kernels where the arrays are plain
    functions    with `reductions`, NumPy's functions in terms of the primitives
    array        `Traced`, which answers NumPy's dispatch with those
    program      the trace that writes the primitives down, for `tape.machine` to run

The names below work on plain arrays and traced ones alike, which is why ops use them.
"""

from tape.tracing.along import first_largest, largest, running_total, total
from tape.tracing.array import Traced
from tape.tracing.fused import (
    add_product,
    add_vecmat,
    call,
    check,
    checked_ids,
    copied,
    empty,
    erf,
    exp,
    formula,
    launch,
    matvec,
    normal_cdf,
    picked,
    product,
    sigmoid,
    softplus,
    take_rows,
    tanh,
    where,
    zeros,
)
from tape.tracing.trace import Untraceable, as_array, is_traced, runs_kernels

__all__ = [
    "Traced",
    "Untraceable",
    "add_product",
    "add_vecmat",
    "as_array",
    "call",
    "check",
    "checked_ids",
    "copied",
    "empty",
    "erf",
    "exp",
    "first_largest",
    "formula",
    "is_traced",
    "largest",
    "launch",
    "matvec",
    "normal_cdf",
    "picked",
    "product",
    "running_total",
    "runs_kernels",
    "sigmoid",
    "softplus",
    "take_rows",
    "tanh",
    "total",
    "where",
    "zeros",
]
