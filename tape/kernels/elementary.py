"""exp, log, tanh, erf and their kin on vectors, without branches or library calls.

Most rest on one reduction: x = n·ln 2 + r with n whole and |r| ≤ ln(2)/2, so that
exp x = 2ⁿ·exp r, where a short Taylor series gives exp r to the last place. Results are within a
few ulp in both dtypes. A comparison with NaN is false, so each clamp lets NaN through.
"""

import math

import numpy as np

from tape.kernels.jit.codegen import INT32, intrinsic
from tape.kernels.vector import Vector, by_dtype, copysign, select, splat

# Coefficients, highest power first: (expm1(r) − r)/r² in r, and atanh(s)/s in s².
_EXPM1_32, _EXPM1_64 = (tuple(1 / math.factorial(k) for k in range(n, 1, -1)) for n in (7, 13))
_ATANH_32, _ATANH_64 = (tuple(1 / k for k in range(n, 0, -2)) for n in (15, 35))
# erf(x)/x in x², a Taylor series for |x| < 1.
_ERF_32, _ERF_64 = (
    tuple((-1) ** k / math.factorial(k) / (k + 0.5) / math.sqrt(math.pi) for k in range(n, -1, -1))
    for n in (9, 17)
)
# (a + 4)·exp(a²/2)·Φ(−a) in (a − 4)/(a + 4): Chebyshev fits for a from 0 to 15, and to 39.
_TAIL_32 = (
    -1.25558386e-4, 1.88996519e-4, 1.56688169e-3, -3.52097282e-3, -7.52540242e-3, 0.0604061855,
    -0.186523307, 0.387136683, -0.607896594, 0.755285139,
)  # fmt: skip
_TAIL_64 = (
    -7.262419810409579e-10, -2.5220994578780736e-09, 1.91827702037334e-09, 1.961961086135556e-08,
    1.3280797787310328e-08, -8.540841815685125e-08, -1.549649174224745e-07, 2.7180452962592834e-07,
    1.0215540371961016e-06, -6.296965605815823e-07, -5.9201733230161025e-06, 7.166663245221031e-07,
    3.5144686053003464e-05, -1.9082584797734333e-06, -2.31094935169459e-04, 1.3334431240964574e-04,
    0.0016308184575887011, -0.003479692367393595, -0.007540188966726791, 0.06039657489093656,
    -0.18652185795965726, 0.38713740074221453, -0.6078966419718921, 0.7552851304157515,
)  # fmt: skip
# ln 2 in two parts. The first has so few bits that its product with n is exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06


def _polynomial(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    y = splat(x, coefficients[0])
    for coefficient in coefficients[1:]:
        y = y * x + coefficient
    return y


def _rounded(x: Vector) -> Vector:
    """The nearest whole number: adding a large constant pushes the fraction out."""
    large: float = by_dtype(x, 1.5 * 2.0**23, 1.5 * 2.0**52)
    return (x + large) - large


def _power_of_two(n: Vector) -> Vector:
    """2ⁿ for a whole n in the normal range; one below that range gives 0."""
    biased = n + by_dtype(n, 2.0**23 + 127, 2.0**52 + 1023)  # its lowest bits are the exponent's
    return (_bits(biased) << np.finfo(n.dtype).nmant).view(n.dtype)


def _bits(x: Vector) -> Vector:
    return x.view(np.dtype(f"i{x.dtype.itemsize}"))


def _reduce(x: Vector) -> tuple[Vector, Vector]:
    """n and expm1(r), where x = n·ln 2 + r."""
    n = _rounded(x * 1.4426950408889634)
    r = (x - n * _LN2_HIGH) - n * _LN2_LOW
    return n, r + r * r * _polynomial(r, by_dtype(x, _EXPM1_32, _EXPM1_64))


@intrinsic
def exp(x: Vector) -> Vector:
    limit = by_dtype(x, 110.0, 760.0)
    n, rest = _reduce(select(abs(x) > limit, copysign(splat(x, limit), x), x))
    half = _rounded(n * 0.5)  # scaling in two steps overflows and underflows as exp does
    return (rest + 1) * _power_of_two(half) * _power_of_two(n - half)


@intrinsic
def exp_negative(x: Vector) -> Vector:
    """exp x for x ≤ 0: quicker than `exp`, and 0 where that is well into the denormals."""
    floor = by_dtype(x, -88.0, -709.0)
    n, rest = _reduce(select(x < floor, floor, x))
    scale = _power_of_two(n)
    return rest * scale + scale


@intrinsic
def expm1_negative(x: Vector) -> Vector:
    """exp x − 1 for x ≤ 0, accurate near 0."""
    n, rest = _reduce(select(x < -40, -40, x))
    scale = _power_of_two(n)
    return rest * scale + (scale - 1)


@intrinsic
def expm1(x: Vector) -> Vector:
    limit = by_dtype(x, 110.0, 760.0)
    n, rest = _reduce(select(x < -40, -40, select(x > limit, limit, x)))
    half = _rounded(n * 0.5)
    scale = _power_of_two(half)
    return (rest * scale + (scale - _power_of_two(half - n))) * _power_of_two(n - half)


@intrinsic
def log(x: Vector) -> Vector:
    """From x = m·2ⁿ with m within a factor √2 of 1, and ln m = 2·atanh((m − 1)/(m + 1))."""
    shift = select(x < 1, 64, -64)  # away from the denormals, and from overflow
    scaled = x * _power_of_two(shift)
    exponent = _bits(scaled * math.sqrt(2)) >> np.finfo(x.dtype).nmant
    n = exponent.cast(INT32).cast(x.dtype) - by_dtype(x, 127, 1023)
    m = scaled * _power_of_two(-n)
    s, n = 2 * (m - 1) / (m + 1), n - shift
    small = s * _polynomial(s * s / 4, by_dtype(x, _ATANH_32, _ATANH_64)) + n * _LN2_LOW
    special = select(x == 0, -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), n * _LN2_HIGH + small, special)


@intrinsic
def log1p(x: Vector) -> Vector:
    u = 1 + x
    return log(u) + select((u > 0) & (u < 1e30), (x - (u - 1)) / u, 0)  # what rounding took from u


@intrinsic
def normal_cdf(x: Vector) -> Vector:
    """Φ(x). Far out on the left, the rounding of x² costs about x²/2 ulp."""
    a = select(abs(x) > 40, 40, abs(x))
    inverse = 1 / (a + 4)
    fit = _polynomial((a - 4) * inverse, by_dtype(x, _TAIL_32, _TAIL_64))
    tail = exp_negative(-0.5 * a * a) * (fit * inverse)
    return select(x > 0, 1 - tail, tail)


@intrinsic
def normal_pdf(x: Vector) -> Vector:
    """φ(x). It takes the same exponential as `normal_cdf`, which the compiler then shares."""
    a = select(abs(x) > 40, 40, abs(x))
    return exp_negative(-0.5 * a * a) * (1 / math.sqrt(2 * math.pi))


@intrinsic
def erf(x: Vector) -> Vector:
    far = copysign(1 - 2 * normal_cdf(-math.sqrt(2) * abs(x)), x)
    return select(abs(x) < 1, x * _polynomial(x * x, by_dtype(x, _ERF_32, _ERF_64)), far)


@intrinsic
def tanh(x: Vector) -> Vector:
    e = expm1_negative(-2 * abs(x))
    return copysign(e / (e + 2), x)


@intrinsic
def sigmoid(x: Vector) -> Vector:
    e = exp(-abs(x))
    return select(x > 0, 1, e) / (1 + e)


@intrinsic
def gate(x: Vector) -> Vector:
    """`sigmoid` for a recurrent cell: quicker, and 0 where that would be denormal."""
    e = exp_negative(-abs(x))
    return select(x > 0, 1, e) / (1 + e)


@intrinsic
def softplus(x: Vector) -> Vector:
    e = exp(-abs(x))
    s = 2 * e / (2 + e)  # ln(1 + e) = 2·atanh(s/2)
    return select(x > 0, x, 0) + s * _polynomial(s * s / 4, by_dtype(x, _ATANH_32, _ATANH_64))


@intrinsic
def flushed(x: Vector) -> Vector:
    """x, or 0 if x is so small that products with it would be denormal, which CPUs do slowly."""
    return select(abs(x) < by_dtype(x, 1e-30, 1e-290), 0, x)
