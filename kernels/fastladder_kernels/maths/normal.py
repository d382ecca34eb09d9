"""The exponential and the normal distribution function on ``Vector``."""

import math

from numpy.polynomial import chebyshev
from scipy import special

from fastladder_kernels.maths.elementary import evaluate_polynomial, log
from fastladder_kernels.runtime.compilation import compile_inline
from fastladder_kernels.runtime.memory import Array
from fastladder_kernels.runtime.simd import Vector, cast_bits, fma, select_less

LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
_INVERSE_SQRT_TWO_PI = math.exp(-LOG_SQRT_TWO_PI)
_LN2 = math.log(2.0)
# Adding this leaves the biased, rounded exponent in the low bits.
_ROUNDING_BIAS = 1.5 * 2.0**52 + 1023
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(13))
_TAIL_OFFSET = 4.0


def _fit_tail_coefficients() -> tuple[float, ...]:
    """Fit (x + a) exp(x^2 / 2) Phi(-x) in powers of (x - a) / (x + a), to 1e-13.

    Here a is ``_TAIL_OFFSET``.
    """

    def compute_scaled_tail(t: Array) -> Array:
        x = _TAIL_OFFSET * (1 + t) / (1 - t)
        return (x + _TAIL_OFFSET) * special.erfcx(x / math.sqrt(2)) / 2

    return tuple(
        map(float, chebyshev.cheb2poly(chebyshev.chebinterpolate(compute_scaled_tail, 19)))
    )


_TAIL_COEFFICIENTS = _fit_tail_coefficients()


@compile_inline
def exp(x: Vector) -> Vector:
    """Return exp(x) for x below 700; x is clipped at -700."""
    x = select_less(x, -700.0, -700.0, x)
    rounded = fma(x, 1 / _LN2, _ROUNDING_BIAS)
    remainder = fma(rounded - _ROUNDING_BIAS, -_LN2, x)
    return evaluate_polynomial(_EXP_SERIES, remainder) * cast_bits(cast_bits(rounded) << 52)


@compile_inline
def _compute_scaled_tail(x: Vector) -> Vector:
    """Return exp(x^2 / 2) Phi(-|x|)."""
    inverse = 1.0 / (select_less(x, 0.0, 0.0 - x, x) + _TAIL_OFFSET)
    return evaluate_polynomial(_TAIL_COEFFICIENTS, fma(inverse, -2 * _TAIL_OFFSET, 1.0)) * inverse


@compile_inline
def compute_cdf(x: Vector) -> tuple[Vector, Vector]:
    """Return Phi(x) and its derivative. Neither reaches zero: both are too large below x = -37."""
    gaussian = exp(-0.5 * x * x)
    tail = gaussian * _compute_scaled_tail(x)
    return select_less(x, 0.0, tail, 1.0 - tail), gaussian * _INVERSE_SQRT_TWO_PI


@compile_inline
def compute_log_cdf(x: Vector) -> tuple[Vector, Vector]:
    """Return ln Phi(x) and its derivative, for any x."""
    exponent = -0.5 * x * x
    tail = _compute_scaled_tail(x)
    gaussian = exp(exponent)
    factor = select_less(x, 0.0, tail, 1.0 - gaussian * tail)
    value = log(factor) + select_less(x, 0.0, exponent, 0.0)
    derivative = select_less(x, 0.0, 1.0, gaussian) * _INVERSE_SQRT_TWO_PI / factor
    return value, derivative
