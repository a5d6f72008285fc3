"""The order of the entries in each row of a matrix. Ties keep their order, and NaN comes last."""

import numpy as np

from tape.kernels import Array, sorting
from tape.tracing.foreign import launch
from tape.tracing.moving import dense
from tape.tracing.trace import Primitive, Symbol

_order = Primitive(  # for an exported model
    "sorting_order", lambda x: np.argsort(x, kind="stable"), lambda x: (x.shape, np.dtype(np.intp))
)


def sorting_order(x: Array) -> Array:
    """`np.argsort(x, kind="stable")`, for a matrix of floats."""
    if not isinstance(x, Symbol) or (x.trace.runs_python and not x.trace.runs_kernels):
        return np.argsort(x, kind="stable")
    if not x.trace.runs_kernels:
        return _order(x)
    ids, scratch = np.zeros_like(x, np.intp), np.zeros_like(x, np.intp)
    launch(sorting.argsort, dense(x, x.dtype), ids, scratch, writes=(ids, scratch), rowwise=True)
    return ids
