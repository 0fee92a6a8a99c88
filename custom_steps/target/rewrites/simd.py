"""Exponentials and logarithms in a form that LLVM can vectorise.

A call to the scalar math library prevents a whole loop from using SIMD instructions. These
polynomials are as accurate, and all their branches can be compiled to select instructions.
"""

import math

import numpy as np
from numba.extending import register_jitable
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import bernoulli

_jit_inline = register_jitable(fastmath={"contract"}, error_model="numpy", forceinline=True)
_ROOT_HALF_BITS = int(np.sqrt(0.5).view(np.int64))
_UNDERFLOW_FACTOR, _OVERFLOW_FACTOR = math.exp(-100), math.e
_LOG_2 = math.log(2)
_EXP_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(13))
_EXPM1_COEFFICIENTS = _EXP_COEFFICIENTS[:0:-1]
# log1p(x) = 2 artanh(s) with s = x / (2 + x); this is artanh(s) / s as a polynomial in s^2.
_ARTANH_COEFFICIENTS = tuple(
    Chebyshev.interpolate(lambda square: np.arctanh(square**0.5) / square**0.5, 9, (0, 1 / 9))
    .convert(kind=Polynomial)
    .coef[::-1]
)
_STIRLING_COEFFICIENTS = tuple(bernoulli(16)[k] / (k * (k - 1)) for k in range(16, 0, -2))
_STIRLING_CONSTANT = (math.log(2 * math.pi) - 1) / 2
_SINC_COEFFICIENTS = tuple(
    (-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(10, -1, -1)
)


@_jit_inline
def _evaluate_polynomial(coefficients: tuple[float, ...], x: float) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@_jit_inline
def simd_exp(x: float) -> float:
    """Compute exp(x), with `x` clamped to [-700, 709]."""
    x = -700.0 if x < -700 else 709.0 if x > 709 else x
    exponent = np.rint(x * (1 / _LOG_2))
    r, c = x - exponent * _LOG_2, _EXP_COEFFICIENTS
    # Estrin's scheme: the CPU evaluates the groups in parallel.
    r2 = r * r
    low = c[0] + c[1] * r + r2 * (c[2] + c[3] * r)
    middle = c[4] + c[5] * r + r2 * (c[6] + c[7] * r)
    high = c[8] + c[9] * r + r2 * (c[10] + c[11] * r + r2 * c[12])
    # Adding 2^52 leaves the integer in the low bits, and a shift moves it to the exponent field.
    bits = np.float64(exponent + (2.0**52 + 1023)).view(np.int64) << 52
    return (low + r2 * r2 * (middle + r2 * r2 * high)) * np.int64(bits).view(np.float64)


@_jit_inline
def small_log1p(x: float) -> float:
    """Compute log(1 + x) for x between -0.5 and 1."""
    ratio = x / (2 + x)
    return 2 * ratio * _evaluate_polynomial(_ARTANH_COEFFICIENTS, ratio * ratio)


@_jit_inline
def exp(x: float) -> float:
    """Compute exp(x), with underflow and overflow."""
    shift = 100.0 if x < -700 else -1.0 if x > 709 else 0.0
    return simd_exp(x + shift) * (
        _UNDERFLOW_FACTOR if x < -700 else _OVERFLOW_FACTOR if x > 709 else 1.0
    )


@_jit_inline
def _compute_log(x: float, x_minus_one: float) -> float:
    """Compute log(x), given also x - 1, which may be known more precisely."""
    is_subnormal = x < 2.0**-1022
    bits = np.float64(x * 2.0**60 if is_subnormal else x).view(np.int64)
    # The power of two that brings x within a factor of sqrt(2) of one.
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    fraction = np.int64(bits - (exponent << 52)).view(np.float64) - 1
    scale = np.int32(exponent) - (60.0 if is_subnormal else 0.0)
    value = scale * _LOG_2 + small_log1p(x_minus_one if scale == 0 else fraction)
    value = value if x < np.inf else x
    return value if x > 0 else -np.inf if x == 0 else np.nan


@_jit_inline
def log(x: float) -> float:
    """Compute log(x) for any x."""
    return _compute_log(x, x - 1)


@_jit_inline
def log1p(x: float) -> float:
    """Compute log(1 + x) for any x."""
    return _compute_log(1 + x, x)


@_jit_inline
def power(x: float, y: float) -> float:
    """Return x ** y, to within the rounding of y log(x). A whole result below 1e13 is exact."""
    magnitude = 1.0 if y == 0 or abs(x) == 1 else exp(y * log(abs(x)))
    magnitude = np.rint(magnitude) if y >= 0 and y == np.rint(y) and x == np.rint(x) else magnitude
    if x < 0 and y != np.rint(y):
        return np.nan if x > -np.inf else magnitude
    is_odd = y == np.rint(y) and y / 2 != np.rint(y / 2)
    return np.copysign(magnitude, x) if is_odd else magnitude


@_jit_inline
def expm1(x: float) -> float:
    """Compute exp(x) - 1."""
    return x * _evaluate_polynomial(_EXPM1_COEFFICIENTS, x) if abs(x) < _LOG_2 / 2 else exp(x) - 1


@_jit_inline
def log1mexp(x: float) -> float:
    """Compute log(1 - exp(x))."""
    return _compute_log(-expm1(x), -exp(x))


@_jit_inline
def softplus(x: float) -> float:
    """Compute log(1 + exp(x))."""
    return (x if x > 0 else 0.0) + small_log1p(exp(-abs(x)))


@_jit_inline
def sigmoid(x: float) -> float:
    """Compute 1 / (1 + exp(-x))."""
    return 1 / (1 + exp(-x))


@_jit_inline
def gammaln(x: float) -> float:
    """Compute log |Gamma(x)|. Near its zeros, the error is about 1e-14 and not relative."""
    z = x if x > 0 else 1 - x
    # Gamma(z + 8) = z (z + 1) ... (z + 7) Gamma(z), with the factors paired from the ends.
    outer_product = z * (z + 7)
    product = (
        outer_product * (outer_product + 6) * (outer_product + 10) * (outer_product + 12)
        if z < 8
        else 1.0
    )
    z = z + 8 if z < 8 else z
    inverse, log_z = 1 / z, log(z)
    series = _evaluate_polynomial(_STIRLING_COEFFICIENTS, inverse * inverse) * inverse
    stirling = (z - 0.5) * (log_z - 1) + (series + _STIRLING_CONSTANT)
    # Below zero, Gamma(x) Gamma(1 - x) = pi / sin(pi x). Scaling avoids subnormal numbers.
    distance = abs(x - np.rint(x))
    correction = log(
        product
        if x > 0
        else distance
        * 2.0**70
        * _evaluate_polynomial(_SINC_COEFFICIENTS, distance * distance)
        / product
    )
    value = stirling - correction if x > 0 else 70 * _LOG_2 - correction - stirling
    return np.inf if z == np.inf else value


@register_jitable
def aligned_empty(size: int) -> np.ndarray:
    """Allocate an array aligned to a cache line, so that no SIMD load spans two lines."""
    buffer = np.empty(size + 8)
    start = -np.int64(buffer.ctypes.data) % 64 // 8
    return buffer[start : start + size]
