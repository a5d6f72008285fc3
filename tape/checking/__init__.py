"""Gradient checks. Start at `check.py`; each file below imports only from later ones.

check        `gradcheck`: which questions are asked, and in what order
variants     On which simpler inputs does a mistake vanish?
blame        Why does the whole function fail, if no op does by itself?
each_op      Is each op's backward right, taken alone?
causes       What is wrong with a wrong op?
formulas     Which term or factor does its gradient lack?
places       For which inputs, entries and time steps is it wrong?
jacobians    Measuring its claimed and true derivatives
whole        Is the whole function's gradient right?
isolation    Running one op on inputs of our choosing
settings     Which floats among the inputs are not to be checked?
adapters     Ops made of NumPy functions
libraries    Ops made of PyTorch or JAX functions
foreign      What those ops share
log          Writing a run down
problem      The function and its tensors, and running it in float64
clipping     Which entries of a loss's gradient were clipped on purpose?
differences  Judging a slope by finite differences
report       What was found, as data and as text
"""

from tape.checking.adapters import loss_op, numpy_op
from tape.checking.check import gradcheck
from tape.checking.libraries import jax_op, torch_op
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
    "loss_op",
    "numpy_op",
    "torch_op",
    "value_and_grad",
]
