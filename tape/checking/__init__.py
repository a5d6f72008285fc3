"""Gradient checks."""

from tape.checking.check import GradientError, gradcheck

__all__ = ["GradientError", "gradcheck"]
