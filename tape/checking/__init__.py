"""Gradient checks. Start at `check.py`; each file below imports only from later ones.

check        `gradcheck`: which questions are asked, and in what order
blame        Why does the whole function fail, if no op does by itself?
each_op      Is each op's backward right, taken alone?
causes       Which of the usual mistakes does a wrong op make?
whole        Is the whole function's gradient right?
isolation    Running one op on inputs of our choosing
adapters     Ops made of NumPy, PyTorch or JAX functions
log          Writing a run down
problem      The function and its tensors, and running it in float64
differences  Judging a slope by finite differences
report       What was found, as data and as text
"""

from tape.checking.adapters import jax_op, numpy_op, torch_op
from tape.checking.check import gradcheck
from tape.checking.report import Finding, GradientError, Report, Row
from tape.derivatives.functions import grad, jacobian, value_and_grad

__all__ = [
    "Finding",
    "GradientError",
    "Report",
    "Row",
    "grad",
    "gradcheck",
    "jacobian",
    "jax_op",
    "numpy_op",
    "torch_op",
    "value_and_grad",
]
