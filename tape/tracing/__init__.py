"""Traced arrays, which turn NumPy code into calls of a few primitives. Nothing here knows an op.

    trace        what a trace is, and how a primitive finds the one that its inputs belong to
    primitives   each primitive's function on plain arrays, and its shape rule
    fused        kernels as primitives: entrywise formulas, products, checks and any other
    along        sums and their kin along axes, by kernels where the arrays are plain
    normalizing  likewise softmax and standardisation
    functions    with `reductions`, NumPy's functions in terms of the primitives
    array        `Traced`, which answers NumPy's dispatch with those
    program      the trace that writes the primitives down, for `tape.machine` to run

The names below work on plain arrays and traced ones alike, which is why ops use them.
"""

# ruff: noqa: F401, I001

from tape.tracing.along import (
    divided_total,
    dot,
    first_largest,
    largest,
    running_total,
    scan,
    total,
)
from tape.tracing.array import Traced
from tape.tracing.fused import (
    add_at, add_product, add_vecmat, at_most, call, check, checked_ids, copied, dense, empty, erf,
    exp, formula, last_picks, launch, linear, normal_cdf, one_hot, picked, product, sigmoid,
    softplus, split, take_rows, tanh, times, where, zeros,
)  # fmt: skip
from tape.tracing.trace import Untraceable, as_array, is_traced, runs_kernels
