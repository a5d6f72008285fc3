"""The logarithm of the gamma function, and its derivative, the digamma function ψ.

Both come from Stirling's series, which is exact in float64 from 10 on. A smaller argument is
raised by Γ(z + 1) = z·Γ(z), and a negative one is reflected by Γ(x)·Γ(1 − x) = π / sin πx.
They are formulas, so the derivatives of ψ need no code. For their sake, the side that a `where`
does not choose is kept finite.
"""

import math

import numpy as np

from tape.core import Operand, Tape, Tensor, unary_op
from tape.kernels import Array
from tape.tracing import formula, times

_FAR = 10
_BERNOULLI = {14: 7 / 6, 12: -691 / 2730, 10: 5 / 66, 8: -1 / 30, 6: 1 / 42, 4: -1 / 30, 2: 1 / 6}
# Coefficients in 1/w², highest power first.
_LGAMMA_SERIES = tuple(b / (n * (n - 1)) for n, b in _BERNOULLI.items())
_DIGAMMA_SERIES = tuple(b / n for n, b in _BERNOULLI.items())
_LGAMMA_CONSTANT = (math.log(2 * math.pi) - 1) / 2


@formula
def _lgamma(x: Array, offset: Array) -> Array:
    z = np.where(x < 0, 1 - x, x)
    near, w = np.minimum(z, _FAR), np.where(z < _FAR, z + _FAR, z)
    rising, series = near, 0 * near
    for k in range(1, _FAR):
        rising = rising * (near + k)
    for coefficient in _LGAMMA_SERIES:
        series = series / w / w + coefficient
    y = (w - 0.5) * (np.log(w) - 1) + _LGAMMA_CONSTANT + series / w
    y = np.where((z == 1) | (z == 2), 0, y - np.log(np.where(z < _FAR, rising, 1)))
    reflected = math.log(math.pi) - np.log(np.abs(np.sin(math.pi * offset))) - y
    return np.where(offset == 0, np.inf, np.where(x < 0, reflected, y))


@formula
def _digamma(x: Array, offset: Array) -> Array:
    z = np.where(x < 0, 1 - x, x)
    near, w = np.minimum(z, _FAR), np.where(z < _FAR, z + _FAR, z)
    steps, series = 1 / near, 0 * near
    for k in range(1, _FAR):
        steps = steps + 1 / (near + k)
    for coefficient in _DIGAMMA_SERIES:
        series = (series + coefficient) / w / w
    y = np.log(w) - 0.5 / w - series - np.where(z < _FAR, steps, 0)
    reflected = y - math.pi * np.cos(math.pi * offset) / np.sin(math.pi * offset)
    return np.where(offset == 0, np.nan, np.where(x < 0, reflected, y))


def _past_a_pole(x: Array) -> Array:
    """A negative x less the nearest whole number, which is exact where πx would not be; else −½."""
    negative = np.where(x < 0, np.maximum(x, -(2.0**53)), -0.5)  # all beyond are whole
    fraction: Array = negative - negative.astype(np.intp).astype(x.dtype)
    return np.where(fraction < -0.5, fraction + 1, fraction)


@unary_op
def lgamma(g: Tape, x: Operand) -> Tensor:
    """ln |Γ(x)|, so that `lgamma(n + 1)` is ln n!. dx = ψ(x) ⊙ dy, with the digamma function ψ.

    At the poles 0, −1, −2, ... it is +inf. The slope is −inf at 0, and NaN at the others.

    >>> np.exp(Graph().lgamma([1, 5, 0]).data).round(3).tolist()
    [1.0, 24.0, inf]
    """
    (x,) = g.operands(x)
    wide = x.array.astype(np.float64)
    offset = _past_a_pole(wide)

    def backward(dy: Array) -> None:
        x.accumulate(times(_digamma(wide, offset), dy).astype(x.dtype), fresh=True)

    return g.record("lgamma", _lgamma(wide, offset).astype(x.dtype), (x,), backward)
