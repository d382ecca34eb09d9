"""Polynomials, logarithms and linear algebra on ``Vector``."""

import math

import numpy as np

from fastladder_kernels.runtime.compilation import compile_helper, compile_inline
from fastladder_kernels.runtime.memory import Pointer
from fastladder_kernels.runtime.simd import (
    WIDTH,
    Vector,
    broadcast,
    cast_bits,
    fma,
    load,
    store,
    sum_lanes,
)

_MAX_CACHED_COLUMNS = 128  # the widest square matrix that stays in the processor's cache
_LN2 = math.log(2.0)
_MANTISSA_MASK = (1 << 52) - 1
_ONE_BITS = 1023 << 52
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD  # the bits of sqrt(1/2)
_TWO_TO_52_BITS = (1023 + 52) << 52
_ATANH_SERIES = tuple(2.0 / (2 * k + 1) for k in range(10))

type LogProduct = tuple[Vector, Vector]  # mantissas and binary exponents, which cannot overflow


@compile_inline
def evaluate_polynomial(coefficients: tuple[float, ...], x: Vector) -> Vector:
    """Return the polynomial at ``x``; ``coefficients`` begin with the constant term.

    Horner's rule on the even and odd powers separately halves the latency.
    """
    square = x * x
    last = len(coefficients) - 1
    high, low = broadcast(coefficients[last]), broadcast(coefficients[last - 1])
    for k in range(last - 2, -1, -2):  # LLVM unrolls this
        high = fma(high, square, coefficients[k])
        if k:
            low = fma(low, square, coefficients[k - 1])
    return fma(high, x, low) if last % 2 else fma(low, x, high)


@compile_inline
def log(x: Vector) -> Vector:
    """Return the natural logarithm of positive normal numbers, to rounding.

    With x = m 2^e and m within a factor sqrt(2) of 1, ln x = e ln 2 + 2 atanh((m - 1) / (m + 1)).
    """
    shifted = cast_bits(x) + (_ONE_BITS - _SQRT_HALF_BITS)
    exponent = cast_bits((shifted >> 52) | _TWO_TO_52_BITS) - (2.0**52 + 1023.0)
    mantissa = cast_bits((shifted & _MANTISSA_MASK) + _SQRT_HALF_BITS)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    return fma(exponent, _LN2, ratio * evaluate_polynomial(_ATANH_SERIES, ratio * ratio))


@compile_inline
def initialise_product() -> LogProduct:
    """Return a running product equal to 1."""
    return broadcast(1.0), broadcast(0)


@compile_inline
def multiply_product(product: LogProduct, factor: Vector) -> LogProduct:
    """Multiply by factors of about 1 or more. The caller must check for NaN and infinity."""
    bits = cast_bits(product[0] * factor)
    return cast_bits((bits & _MANTISSA_MASK) | _ONE_BITS), product[1] + ((bits >> 52) - 1023)


@compile_inline
def compute_log_product(product: LogProduct) -> float:
    """Return the natural logarithm of the product over all lanes."""
    return sum_lanes(log(product[0])) + _LN2 * np.int64(sum_lanes(product[1]))


@compile_helper
def dot(a: Pointer, b: Pointer, size: int) -> float:
    """Return ``a @ b`` for vectors padded to ``size``, a multiple of ``WIDTH``."""
    sums = broadcast(0.0)
    for i in range(0, size, WIDTH):
        sums = fma(load(a, i), load(b, i), sums)
    return sum_lanes(sums)


@compile_helper
def add_scaled(a: Pointer, scale: float, b: Pointer, size: int, out: Pointer) -> None:
    """Set ``out = a + scale * b``; ``out`` may be ``a`` or ``b``."""
    for i in range(0, size, WIDTH):
        store(out, i, fma(load(b, i), scale, load(a, i)))


@compile_helper
def copy_floats(source: Pointer, size: int, out: Pointer) -> None:
    for i in range(0, size, WIDTH):
        store(out, i, load(source, i))


@compile_helper
def multiply_vector_matrix(
    weights: Pointer, matrix: Pointer, row_count: int, size: int, out: Pointer
) -> None:
    """Set ``out = weights @ matrix``. Both must be zero-padded to a multiple of four rows."""
    # A matrix larger than the cache is read in bands of rows, which the processor can prefetch.
    band = row_count if size <= _MAX_CACHED_COLUMNS else 8
    for first in range(0, max(row_count, 1), max(band, 1)):
        _accumulate_row_band(weights, matrix, first, min(first + band, row_count), size, out)


@compile_inline
def _accumulate_row_band(
    weights: Pointer, matrix: Pointer, first: int, last: int, size: int, out: Pointer
) -> None:
    for i in range(0, size, WIDTH):
        a = load(out, i) if first else broadcast(0.0)
        b = c = d = broadcast(0.0)  # four sums hide the latency of one
        for row in range(first, last, 4):
            start = row * size + i
            a = fma(load(matrix, start), weights[row], a)
            b = fma(load(matrix, start + size), weights[row + 1], b)
            c = fma(load(matrix, start + 2 * size), weights[row + 2], c)
            d = fma(load(matrix, start + 3 * size), weights[row + 3], d)
        store(out, i, (a + b) + (c + d))
