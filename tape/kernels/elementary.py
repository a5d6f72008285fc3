"""exp, tanh, sigmoid and their kin on vectors, without branches or library calls.

All rest on one reduction: x = n·ln 2 + r with n whole and |r| ≤ ln(2)/2, so that
exp x = 2ⁿ·exp r, where a short Taylor series gives exp r to the last place. Results are within a
few ulp in both dtypes. A comparison with NaN is false, so each clamp lets NaN through.
"""

import math

from tape.kernels.jit import inlined
from tape.kernels.vector import Lanes, by_dtype, copysign, select, shift_into_exponent, splat

# Coefficients, highest power first: (expm1(r) − r)/r² in r, and atanh(s)/s in s².
_EXPM1_32, _EXPM1_64 = (tuple(1 / math.factorial(k) for k in range(n, 1, -1)) for n in (7, 13))
_ATANH_32, _ATANH_64 = (tuple(1 / k for k in range(n, 0, -2)) for n in (15, 35))
# ln 2 in two parts. The first has so few bits that its product with n is exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06


@inlined
def _polynomial(x: Lanes, coefficients: tuple[float, ...]) -> Lanes:
    y = splat(x, coefficients[0])
    for k in range(1, len(coefficients)):
        y = y * x + coefficients[k]
    return y


@inlined
def _rounded(x: Lanes) -> Lanes:
    """The nearest whole number: adding a large constant pushes the fraction out."""
    large = by_dtype(x, 1.5 * 2.0**23, 1.5 * 2.0**52)
    return (x + large) - large


@inlined
def _power_of_two(n: Lanes) -> Lanes:
    """2ⁿ for a whole n in the normal range; one below that range gives 0."""
    return shift_into_exponent(n + by_dtype(n, 2.0**23 + 127, 2.0**52 + 1023))


@inlined
def _reduce(x: Lanes) -> tuple[Lanes, Lanes]:
    """n and expm1(r), where x = n·ln 2 + r."""
    n = _rounded(x * 1.4426950408889634)
    r = (x - n * _LN2_HIGH) - n * _LN2_LOW
    return n, r + r * r * _polynomial(r, by_dtype(x, _EXPM1_32, _EXPM1_64))


@inlined
def exp(x: Lanes) -> Lanes:
    limit = by_dtype(x, 110.0, 760.0)
    n, rest = _reduce(select(abs(x) > limit, copysign(splat(x, limit), x), x))
    half = _rounded(n * 0.5)  # scaling in two steps overflows and underflows as exp does
    return (rest + 1) * _power_of_two(half) * _power_of_two(n - half)


@inlined
def exp_negative(x: Lanes) -> Lanes:
    """exp x for x ≤ 0: quicker than `exp`, and 0 where that is well into the denormals."""
    floor = by_dtype(x, -88.0, -709.0)
    n, rest = _reduce(select(x < floor, floor, x))
    scale = _power_of_two(n)
    return rest * scale + scale


@inlined
def expm1_negative(x: Lanes) -> Lanes:
    """exp x − 1 for x ≤ 0, accurate near 0."""
    n, rest = _reduce(select(x < -40, -40, x))
    scale = _power_of_two(n)
    return rest * scale + (scale - 1)


@inlined
def tanh(x: Lanes) -> Lanes:
    e = expm1_negative(-2 * abs(x))
    return copysign(e / (e + 2), x)


@inlined
def sigmoid(x: Lanes) -> Lanes:
    e = exp(-abs(x))
    return select(x > 0, 1, e) / (1 + e)


@inlined
def gate(x: Lanes) -> Lanes:
    """`sigmoid` for a recurrent cell: quicker, and 0 where that would be denormal."""
    e = exp_negative(-abs(x))
    return select(x > 0, 1, e) / (1 + e)


@inlined
def softplus(x: Lanes) -> Lanes:
    e = exp(-abs(x))
    s = 2 * e / (2 + e)  # ln(1 + e) = 2·atanh(s/2)
    return select(x > 0, x, 0) + s * _polynomial(s * s / 4, by_dtype(x, _ATANH_32, _ATANH_64))


@inlined
def flushed(x: Lanes) -> Lanes:
    """x, or 0 if x is so small that products with it would be denormal, which CPUs do slowly."""
    return select(abs(x) < by_dtype(x, 1e-30, 1e-290), 0, x)
