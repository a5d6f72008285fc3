"""Traced arrays, which turn NumPy code into calls of a few primitives. Nothing here knows an op.

    trace         what a trace is, and how a primitive finds the one that its inputs belong to
    shapes        rules for shapes, whose sizes may be known only when an exported model runs
    primitives    each primitive's function on plain arrays, and its shape rule
    functions     with `reductions`, NumPy's functions in terms of the primitives
    array         `Traced`, which answers NumPy's dispatch with those
    program       the trace that writes the primitives down, for `tape.machine` to run
    batching      each primitive on a batch of examples, for `vmap`
    foreign       calls of Python and of hand-written kernels, which a program repeats

    The other files hold the array functions that ops call.

Each of those chooses a kernel for plain arrays, and comes down to primitives on traced ones.
"""

# ruff: noqa: F401

from tape.kernels.matmul import add_vecmat, linear
from tape.tracing.along import (
    divided_total,
    dot,
    first_largest,
    largest,
    running,
    running_largest,
    running_product,
    running_total,
    scan,
    summed_to,
    times,
    total,
)
from tape.tracing.array import Traced
from tape.tracing.foreign import LARGE, Launch, call, check, empty, launch, launch_parts, zeros
from tape.tracing.formulas import (
    absolute,
    cos,
    erf,
    exp,
    expm1,
    formula,
    log,
    log1p,
    minus,
    negative,
    normal_cdf,
    normal_pdf,
    over,
    plus,
    power,
    sigmoid,
    sin,
    softplus,
    sqrt,
    tanh,
    where,
)
from tape.tracing.making import arange, full, indices
from tape.tracing.moving import (
    add_at,
    at_most,
    checked_ids,
    copied,
    dense,
    filled,
    joined,
    last_picks,
    one_hot,
    padded,
    picked,
    scattered,
    take_rows,
)
from tape.tracing.products import add_product, product
from tape.tracing.sorting import sorting_order
from tape.tracing.trace import Untraceable, as_array, is_traced, runs_kernels
