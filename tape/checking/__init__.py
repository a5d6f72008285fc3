"""Gradient checks.

`check.gradcheck` asks two questions. `whole` asks whether the function's gradient matches finite
differences, and `blame` whether each op's closure does, taken alone by `isolation`. Both leave the
numerical judgement to `differences`.
"""

from tape.checking.check import gradcheck
from tape.checking.report import Finding, GradientError, Report, Row
from tape.transforms.derivatives import grad, jacobian, value_and_grad

__all__ = [
    "Finding",
    "GradientError",
    "Report",
    "Row",
    "grad",
    "gradcheck",
    "jacobian",
    "value_and_grad",
]
